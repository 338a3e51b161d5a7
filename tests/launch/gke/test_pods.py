"""The command of a printed JobSet, run with the variables and the files that its pods would get."""

import json
import os
import re
import shutil
import socket

import psutil
import pytest

from tests.launch.gke.pods import Pods
from tests.launch.gke.printed import COUNTED, FAIL, FREE, ROWS, printed_by
from tests.train.jobs import parsed
from tpuinput._cli.main import main
from tpuinput._launch.gke import pod

# In the trainer's place, for what a pod makes of each way that it can end.
STAND_IN = """
import os, time
from tpuinput._train import main
def train(*_):
    print("training", flush=True)
    {}
main.train = train
"""
FAILS_TO_SAVE = """
import os
from tpuinput._storage.retries import StoreFailure
from tpuinput.jax._checkpoint.args import TablesHandler
def save(*arguments, real=TablesHandler.save):
    real(*arguments)
    if os.environ["JAX_PROCESS_ID"] == "1":
        raise StoreFailure("503")
TablesHandler.save = save
"""


@pytest.fixture
def shared(job_files, tmp_path):
    (tmp_path / "shared").mkdir()
    shutil.copy(job_files[1], tmp_path / "shared")
    return tmp_path / "shared"


@pytest.fixture
def pods_of(capfd, job_files, shared, tmp_path):
    def make(*arguments, config=job_files[0], name="pods", **fakes):
        printed = printed_by(capfd, config, *arguments)
        return Pods(printed, tmp_path / name, {"shared": shared}, **fakes)

    return make


def metrics_of(pods):
    return json.loads(re.search(r'(?m)^\{"step.*', pods.log())[0])


def test_bad_input_fails_the_set_at_once(pods_of, shared):
    (shared / "rows.csv").write_text("other,columns\n1,2\n")
    with pods_of(ROWS, with_chips=False) as pods:
        pods.start()
        assert pods.outcome() == FAIL
    assert re.search(r"error: .*rows\.csv", pods.log()) and "Traceback" not in pods.log()


@pytest.mark.large
def test_a_bucket_that_is_down_is_worth_a_restart_and_one_that_refuses_is_not(
    pods_of, job_files, gcs
):
    gcs.upload(os.path.dirname(job_files[0]))
    hasty = "from tpuinput._storage import retries\nretries.WAITS = (0,) * 4\n"
    hasty += "retries.CLIENT_SECONDS = 0.001"
    with pods_of(gcs.uri("rows.csv"), prelude=hasty, with_chips=False) as pods:
        for status, action in [(503, COUNTED), (403, FAIL)]:
            gcs.mend()
            gcs.fail(status)
            pods.start()
            assert pods.outcome() == action, pods.log()
            assert gcs.uri("rows.csv") in pods.log()


def test_a_host_that_crashes_waits_for_the_one_that_was_preempted(pods_of):
    lose_other = "time.sleep(600) if os.environ['JAX_PROCESS_ID'] == '1' else os._exit(1)"
    with pods_of(
        ROWS, "--tpu=v5p-16", prelude=STAND_IN.format(lose_other), with_chips=False
    ) as pods:
        pods.start()
        pods.wait_for("exiting with 1 in 60 seconds")
        pods.wait_for("training", 1)
        pods.processes[1].terminate()
        assert (pods.outcome(), pods.statuses()) == (FREE, [143, 143])


@pytest.mark.large
@pytest.mark.parametrize(
    ("ending", "status"), [("raise RuntimeError('no chip')", 1), ("os.kill(os.getpid(), 9)", 137)]
)
def test_a_crash_is_a_restart_that_counts(pods_of, ending, status):
    with pods_of(ROWS, prelude=STAND_IN.format(ending), with_chips=False) as pods:
        pods.start()
        assert (pods.outcome(), pods.statuses()) == (COUNTED, [status])


@pytest.mark.large
def test_one_host_whose_storage_fails_restarts_all_though_the_other_reports_an_error(pods_of):
    with pods_of(ROWS, "--tpu=v5p-16", prelude=FAILS_TO_SAVE) as pods:
        pods.start()
        assert (pods.outcome(), pods.statuses()) == (COUNTED, [143, 75]), pods.log(1)
    assert "error: " in pods.log(0) and "503" in pods.log(1)


@pytest.mark.large
def test_bad_input_on_two_hosts_fails_the_set(pods_of, shared):
    with (shared / "rows.csv").open("a") as rows:
        rows.write("no id,,,,0,0\n")
    with pods_of(ROWS, "--tpu=v5p-16") as pods:
        pods.start()
        assert pods.outcome() == FAIL, pods.log(1)
    assert "no id" in pods.log(0) + pods.log(1)


def test_a_pod_waits_for_the_name_of_the_first(monkeypatch, job_files, capsys):
    asked = []

    def look_up(host, _):
        asked.append(host)
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    monkeypatch.setattr(pod, "on_signals", lambda _: None)
    monkeypatch.setattr(pod, "_SECONDS_BETWEEN_LOOKUPS", 0)
    monkeypatch.setenv("JAX_COORDINATOR_ADDRESS", "localhost:1")
    monkeypatch.setenv("TPUINPUT_START_TIMEOUT", "1")
    assert pod.run_in_pod(*parsed(*job_files)) == 1
    assert asked[:2] == ["localhost"] * 2 and "--start_timeout" in capsys.readouterr().err


@pytest.mark.large
def test_one_host_of_tpu7x_trains_with_the_limits_and_the_model_of_this_machine(
    pods_of, job_files, tmp_path, capfd
):
    limits, model = tmp_path / "limits.json", tmp_path / "mine.py"
    assert main(["profile", *job_files, "--tpu=tpu7x-8", f"--out={limits}"]) == 0
    capfd.readouterr()
    model.write_text(
        "from flax import nnx\nclass Model(nnx.Module):\n"
        "    def __init__(self, rngs):\n"
        "        self.top = nnx.Linear(4, 1, rngs=rngs)\n"
        "    def __call__(self, inputs, training):\n"
        "        return self.top(inputs['embeddings']['user'])\n"
    )
    flags = ["--tpu=tpu7x-8", f"--limits={limits}", f"--model={model}:Model", "--epochs=1"]
    with pods_of(ROWS, *flags) as pods:
        limits.unlink()
        model.unlink()
        pods.start()
        assert pods.outcome() == "Completed", pods.log()
    assert "fitted the limits" not in pods.log() and "4 a core" in pods.log()
    assert metrics_of(pods)["step"] == 32


@pytest.mark.large
@pytest.mark.parametrize("storage", ["volume", "bucket"])
def test_two_hosts_resume_after_a_preemption_and_a_crash(pods_of, job_files, request, storage):
    config, root = job_files[0], "/mnt/shared"
    if storage == "bucket":
        gcs = request.getfixturevalue("gcs")
        gcs.upload(os.path.dirname(config))
        config, root = gcs.uri("job.toml"), gcs.uri().rstrip("/")
    flags = [f"{root}/rows.csv", "--tpu=v5p-16", "--epochs=12", "--noeval_each_epoch"]
    flags += ["--steps_per_call=5", "--holdout=0.25"]

    with pods_of(*flags, f"--model_dir={root}/whole", config=config, name="whole") as whole:
        whole.start()
        assert whole.outcome() == "Completed", whole.log()
    assert "32 rows a step, 16 a host, 4 a core" in whole.log()

    with pods_of(*flags, f"--model_dir={root}/cut", config=config) as pods:
        pods.start()
        pods.wait_for("saved ")
        pods.processes[1].terminate()
        assert (pods.outcome(), pods.statuses()) == (FREE, [143, 143]), pods.log()
        stopped_at = re.search(r"stopped by SIGTERM at step (\d+)", pods.log())[1]

        pods.start()
        pods.wait_for("saved ")
        assert re.search(rf"restored .*/jax-{stopped_at}\b", pods.log())
        trainers = psutil.Process(pods.processes[1].pid).children()
        pods.kill(pods.processes[1])
        assert pods.outcome() == COUNTED and not psutil.wait_procs(trainers, 60)[1]

        pods.start()
        assert pods.outcome() == "Completed", pods.log()
    assert int(re.search(r"restored .*/jax-(\d+)", pods.log())[1]) > int(stopped_at)
    assert metrics_of(pods) == metrics_of(whole)
