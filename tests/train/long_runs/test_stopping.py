"""SIGTERM: the trainer saves at once, exits with 143, and goes on to an unbroken run's weights."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.jax_devices import emulation_ends  # noqa: F401
from tests.train.jobs import RUN, SCRIPTS
from tests.train.runs import assert_same_weights, near, script
from tpuinput._train import passes, stopping
from tpuinput._train.stopping import StoppedError
from tpuinput._train.tf.backend import TfBackend, TfStepRunner

pytestmark = pytest.mark.usefixtures("emulation_ends")
STOPPED = 128 + signal.SIGTERM


@pytest.fixture
def signal_in(monkeypatch):
    """Has this process get SIGTERM, twice, as a method starts a call that `when` chooses."""
    monkeypatch.setattr(stopping, "_PATIENCE_ALONE", 3600)  # Or a busy machine would end pytest.

    def arrange(owner, name, when=lambda *_: True):
        method = getattr(owner, name)

        def signalled(self, *arguments):
            if when(*arguments):
                monkeypatch.setattr(owner, name, method)
                signal.raise_signal(signal.SIGTERM)
                signal.raise_signal(signal.SIGTERM)
            return method(self, *arguments)

        monkeypatch.setattr(owner, name, signalled)

    return arrange


@pytest.fixture
def slow_steps(monkeypatch):
    """Every step then counts as too slow to share a call with another."""
    monkeypatch.setattr(passes, "_CALL_MICROSECONDS", 0)


@pytest.mark.usefixtures("slow_steps")
def test_tensorflow_saves_at_the_step_of_the_signal(train, trained, job_files, tmp_path, signal_in):
    arguments, before = [*job_files, *RUN, f"--model_dir={tmp_path}"], signal.getsignal(15)
    signal_in(TfStepRunner, "take", lambda done, *_: done == 6)
    with pytest.raises(StoppedError, match=f'at step 7. It is saved in "{tmp_path}"'):
        train(*arguments)
    assert [path.name for path in tmp_path.glob("*.index")] == ["ckpt-7.index"]
    assert signal.getsignal(signal.SIGTERM) == before
    with ThreadPoolExecutor(1) as other_thread:  # Which can have no handler.
        assert other_thread.submit(train, *arguments).result() == trained[1]
    assert_same_weights(tmp_path, trained[0], tolerance=0)


@pytest.mark.usefixtures("slow_steps")
def test_jax_saves_at_the_step_of_the_signal(train, job_files, tmp_path, signal_in):
    from tpuinput._train.jax.backend import JaxStepRunner

    arguments = [*job_files, *RUN, "--framework=jax", "--epochs=1", "--hidden_units=4"]
    signal_in(JaxStepRunner, "take", lambda done, *_: done == 6)
    with pytest.raises(StoppedError, match="at step 7"):
        train(*arguments, f"--model_dir={tmp_path}")
    assert [path.name for path in tmp_path.glob("jax-*")] == ["jax-7"]
    assert train(*arguments, f"--model_dir={tmp_path}") == train(*arguments)


@pytest.mark.large
@pytest.mark.parametrize(
    ("owner", "name", "when", "saved"),
    [
        (TfBackend, "__init__", lambda *_: True, []),
        (TfBackend, "build", lambda *_: True, []),
        (TfBackend, "save", lambda *_: True, [32]),
        (TfStepRunner, "take", lambda done, count, training, totals: not training, [32, 64]),
    ],
    ids=["start", "build", "save", "evaluation"],
)
def test_a_signal_outside_the_training_steps(
    train, trained, job_files, tmp_path, signal_in, owner, name, when, saved
):
    arguments = [*job_files, *RUN, f"--model_dir={tmp_path}"]
    signal_in(owner, name, when)
    with pytest.raises(StoppedError, match="It is saved" if saved else "nothing to save"):
        train(*arguments)
    assert {path.stem for path in tmp_path.glob("*.index")} == {f"ckpt-{step}" for step in saved}
    assert train(*arguments) == trained[1]


@pytest.mark.large
@pytest.mark.parametrize("serves", [False, True])
def test_with_no_folder_it_says_that_nothing_is_saved(
    train, job_files, tmp_path, signal_in, serves
):
    signal_in(TfStepRunner, "take")
    with pytest.raises(StoppedError, match="Nothing is saved, since there is no --model_dir"):
        train(*job_files, *RUN, *[f"--export={tmp_path / 'export'}"] * serves)
    assert not list(tmp_path.iterdir())


def test_a_start_that_is_busy_outside_python_is_not_waited_for(job_files, tmp_path):
    (tmp_path / "tensorflow.py").write_text(
        "import hashlib, sys\n"
        "print('busy', file=sys.stderr, flush=True)\n"
        "hashlib.pbkdf2_hmac('sha256', b'', b'', 2**31 - 1)\n"
    )
    with start("train.py", *job_files, env=os.environ | {"PYTHONPATH": str(tmp_path)}) as run:
        read_until(run, "busy")
        run.terminate()
        assert run.wait(60) == STOPPED
        assert "stopped by SIGTERM, with nothing to save" in run.stderr.read()


def start(name, *arguments, **keywords):
    command = [sys.executable, SCRIPTS / name, *map(str, arguments)]
    pipes = dict.fromkeys(["stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen(command, text=True, **pipes, **keywords)


def read_until(run, pattern):
    log = ""
    while not re.search(pattern, log):
        line = run.stderr.readline()
        assert line, log
        log += line
    return log


def stopped_step(arguments, count, target, after):
    """Sends SIGTERM to a launch, and returns the one step at which all its workers stopped."""
    with start("launch_local", count, *arguments, start_new_session=True) as run:
        workers = re.findall(r"worker \d+: process (\d+)", read_until(run, after))
        pids = {"launcher": run.pid, "all": -run.pid, "last worker": int(workers[-1])}
        time.sleep(0.05)  # Or it would always come before the step after a save.
        os.kill(pids[target], signal.SIGTERM)
        output, log = run.communicate(timeout=300)
    assert (run.returncode, output) == (STOPPED, ""), log
    steps = re.findall(r"stopped by SIGTERM at step (\d+)\. It is saved", log)
    assert steps == steps[:1] * count and "error" not in log, log
    return int(steps[0])


@pytest.mark.large
@pytest.mark.parametrize("framework", ["tensorflow", "jax"])
def test_two_processes_stop_together_whichever_gets_the_signal(job_files, tmp_path, framework):
    arguments = [*job_files, *RUN, f"--framework={framework}", "--epochs=5", "--steps_per_call=3"]
    broken, step = [*arguments, f"--model_dir={tmp_path / 'broken'}"], 0
    for target in ("last worker", "launcher", "all"):
        step, before = stopped_step(broken, 2, target, "saved "), step
        assert step > before
    resumed = script("launch_local", 2, *broken)
    assert re.search(rf"restored \S+-{step}:", resumed.stderr)
    assert json.loads(resumed.stdout) == json.loads(script("launch_local", 2, *arguments).stdout)


@pytest.mark.large
@pytest.mark.parametrize("framework", ["tensorflow", "jax"])
def test_a_worker_that_is_signalled_as_it_starts_stops_the_other(job_files, tmp_path, framework):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, signal\n"
        "from tpuinput._train import main, stopping\n"
        "stopping._PATIENCE_AMONG_OTHERS, prepare = 3600, main.prepare_framework\n"
        "def signalled(*arguments, **keywords):\n"
        "    place = os.environ.get('TF_CONFIG', '') + os.environ.get('JAX_PROCESS_ID', '')\n"
        "    if place.endswith(('1}}', '1')):\n"
        "        signal.raise_signal(signal.SIGTERM)\n"
        "    prepare(*arguments, **keywords)\n"
        "main.prepare_framework = signalled\n"
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    result = script("launch_local", 2, *job_files, f"--framework={framework}", env=environment)
    assert (result.returncode, result.stderr.count("nothing to save")) == (STOPPED, 2), result


@pytest.mark.large
def test_movielens_is_stopped_in_two_processes_and_resumes_in_four(data_dir, tmp_path):
    config, ratings = SCRIPTS.parent / "configs/movielens.toml", data_dir / "movielens/ratings.csv"
    job = [config, ratings, "--framework=jax", "--rehearse", "--holdout=0.2", "--noeval_each_epoch"]
    kept = [f"--model_dir={tmp_path}", "--checkpoint_every=30"]
    step = stopped_step([*job, "--tpu=v5p-16", *kept], 2, "launcher", "30 steps into epoch 1")
    assert 30 <= step < 99  # The steps of an epoch.
    result = script("launch_local", 4, *job, "--tpu=v6e-16", *kept)
    assert f"{step} steps into epoch 1" in result.stderr and not result.returncode, result.stderr
    resumed = json.loads(result.stdout)
    unbroken = json.loads(script("launch_local", 2, *job, "--tpu=v5p-16").stdout)
    print(f"stopped at step {step}; resumed: {resumed}; unbroken: {unbroken}")
    assert resumed == near(unbroken) | {
        "rmse": pytest.approx(unbroken["rmse"], abs=0.01),
        "step": pytest.approx(unbroken["step"], abs=1),
    }
    assert resumed["rmse"] < 0.92
