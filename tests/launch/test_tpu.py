"""The launcher's checks and commands, against a stand-in gcloud whose hosts are folders."""

import dataclasses
import os
import re
import shlex
import shutil
import signal
import subprocess

import pytest

import tpuinput
from tests.launch.cloud import Cloud, wait_until
from tests.launch.gke.printed import WORDS_CONFIG
from tests.train.jobs import CONFIG, loaded_job
from tpuinput._cli.main import main

ODD = """a  b 'c' "d" $HOME `id` ; * \\ é"""


@pytest.fixture
def cloud(tmp_path):
    with Cloud(tmp_path, 1) as cloud:
        yield cloud


def test_the_job_arrives_with_its_arguments_unchanged(job_files, tmp_path):
    config = shutil.copy(job_files[0], tmp_path / f"{ODD}.toml")
    plan = tpuinput.load_config(config).plan("v5p-16")
    batches = tpuinput.read(config, job_files[1], per_host_batch_size=plan.per_host_batch_size)
    tpuinput.save_limits(tpuinput.fit_limits(plan, batches), tmp_path / "my limits.json")
    arguments = ["--tpu=v5p-16", "--limits", "my limits.json", "--project=p", "--internal_ip"]
    run = ODD.replace("\\", "")  # A TensorFlow pod could not resume there.
    arguments += [f"--model_dir={run}", "--eval_files=x,y", f"--eval_files={ODD}", "--noeval_only"]
    arguments += ["--hidden_units=8,4", f"--env=NOTE={ODD}", "--", config, ODD, "-data-*"]

    with Cloud(tmp_path, 2) as cloud:
        dry = cloud.launch("--dry_run", *arguments)
        assert (dry.returncode, cloud.calls()) == (0, []), dry.stderr
        result = cloud.launch(*arguments)
        assert result.returncode == 0, result.stderr
    servers = [f"127.0.0.1:{port}" for port in cloud.ports]
    launch = re.search(r"--launch=\w+", result.stderr)[0]
    printed = re.sub(r"--launch=\w+", launch, dry.stdout).replace("ADDRESSES", ",".join(servers))
    assert list(map(shlex.split, printed.splitlines())) == [["gcloud", *c] for c in cloud.calls()]
    assert all({"--project=p", "--internal-ip"} < set(call) for call in cloud.calls()[1:])
    expected = {
        "strategy": "tpu",
        "tpu_name": f"grpc://{servers[0]},grpc://{servers[1]}",
        "files": [ODD, "-data-*"],
        "eval_files": ["x,y", ODD],
        "model_dir": run,
        "hidden_units": ["8", "4"],
        "limits": ["tpuinput-job/my limits.json"],
    }
    seen = cloud.seen("train")
    assert {key: seen[key] for key in expected} == expected
    assert seen["env"]["NOTE"] == cloud.seen("server", 1)["env"]["NOTE"] == ODD


def test_control_characters_are_printed_quoted(cloud, job_files, tmp_path):
    name = "a\x1b[2J\n\u202e\udcff'\\é"
    config = shutil.copy(job_files[0], tmp_path / f"{name}.toml")
    dry = cloud.launch("--dry_run", config, name)
    lines = dry.stdout.split("\n")
    assert len(lines) == 5 and all(line.isprintable() for line in lines), dry.stderr
    subprocess.run(["bash", "-ec", dry.stdout], env=cloud.environment, check=True, timeout=120)
    assert cloud.seen("train")["files"] == [name]


def test_one_host_gives_train_the_chips(cloud, job_files):
    cloud.environment |= {"TF_XLA_FLAGS": "--own", "TPU_LIBRARY_PATH": "/lib/other.so"}
    assert cloud.launch(*job_files, "--env=STATUS=3").returncode == 3
    expected = {
        "PJRT_DEVICE": "TPU",
        "NEXT_PLUGGABLE_DEVICE_USE_C_API": "true",
        "TF_PLUGGABLE_DEVICE_LIBRARY_PATH": str(cloud.libtpu),
        "TPU_LIBRARY_PATH": str(cloud.libtpu),
        "TF_XLA_FLAGS": "--tf_mlir_enable_mlir_bridge=true --own",
    }
    assert {name: cloud.seen("train")["env"][name] for name in expected} == expected
    assert not (cloud.hosts[0] / "changes").exists()


def test_a_python_without_libtpu_uses_the_runtimes_and_env_has_the_last_word(cloud, job_files):
    own = shutil.move(cloud.libtpu, cloud.folder / "runtime.so")
    cloud.environment["TF_PLUGGABLE_DEVICE_LIBRARY_PATH"] = str(own)
    assert cloud.launch(*job_files, "--env=PJRT_DEVICE=").returncode == 0
    found = cloud.seen("train")["env"]
    assert (found["TPU_LIBRARY_PATH"], found["PJRT_DEVICE"]) == (str(own), "")


def test_a_detached_job_logs_on_its_host_and_runs_until_stopped(cloud, job_files):
    (cloud.hosts[0] / "hold").touch()
    assert cloud.launch(*job_files, "--detach", "--env=SAVES=1").returncode == 0
    pid = cloud.seen("train")["pid"]

    second = cloud.launch(*job_files, "--detach")
    assert second.returncode == 1 and "end it with `tpuinput launch --stop`" in second.stderr
    assert pid in [process.pid for process in cloud.processes()]
    assert "32 rows a step on v5p-8" in (cloud.hosts[0] / "tpuinput-job/train.log").read_text()

    assert cloud.launch("--stop").returncode == 0
    assert (cloud.hosts[0] / "saved").exists()
    assert pid not in [process.pid for process in cloud.processes()]
    wait_until(lambda: not cloud.processes())


def test_an_interrupted_job_does_not_keep_the_chips(cloud, job_files):
    (cloud.hosts[0] / "hold").touch()
    launcher = cloud.start(*job_files)
    pid = cloud.seen("train")["pid"]
    launcher.terminate()
    assert launcher.wait(60) == 128 + signal.SIGTERM
    assert pid not in [process.pid for process in cloud.processes()]


@pytest.mark.parametrize("flags", [[], ["--detach"]])
def test_a_host_without_an_environment_advises_install(cloud, job_files, flags):
    result = cloud.launch(*job_files, *flags, python=False)
    assert result.returncode == 1
    assert 'Cannot train with "python3". It has no tpuinput. Launch with --install' in result.stderr


def test_the_job_is_traced_before_anything_starts(cloud, job_files):
    result = cloud.launch(job_files[0], "only-on-the-hosts-*", "--noskip_rehearsal", "--dry_run")
    assert (result.returncode, cloud.calls()) == (0, []), result.stderr
    assert "ok: TensorFlow's TPU bridge takes" in result.stderr


def test_a_failure_of_gcloud_ends_the_launch(cloud, job_files):
    assert cloud.launch(*job_files, "--zone=nowhere").returncode == 7
    assert len(cloud.calls()) == 1


def test_a_pod_launch_with_no_key_in_the_agent_says_what_to_run(job_files, tmp_path):
    with Cloud(tmp_path, 2) as cloud:
        (tmp_path / "no-key").touch()
        result = cloud.launch(*job_files, "--tpu=v5p-16", "--framework=jax")
    assert (result.returncode, cloud.calls()[-1][3]) == (1, "scp")
    assert "`ssh-add ~/.ssh/google_compute_engine`" in result.stderr.splitlines()[-1]


@pytest.mark.parametrize("flags", [["--tpu=tpu7x-8"], ["--framework=jax", "--dry_run"], []])
def test_tpu7x_is_refused_before_any_other_advice(tmp_path, capsys, flags):
    (tmp_path / "job.toml").write_text(CONFIG.replace("v5p-8", "TPU7x-8"))
    paths = [] if "--tpu=tpu7x-8" in flags else [str(tmp_path / "job.toml"), "day-*"]
    assert main(["launch", *flags, *paths]) == 1
    printed, told = capsys.readouterr()
    assert not printed and "with --jobset" in told


def test_the_trainer_itself_refuses_tensorflow_on_tpu7x(job_files):
    with pytest.raises(tpuinput.SpecError, match="TensorFlow does not run on tpu7x-8"):
        loaded_job(*job_files, "--strategy=tpu", "--tpu=tpu7x-8")


def test_a_flag_of_a_jobset_is_refused(job_files, capsys):
    assert main(["launch", *job_files, "--image=i"]) == 2
    assert "--image is for --jobset. Add --jobset" in capsys.readouterr().err


def test_a_config_its_vocabulary_and_limits_in_a_bucket_are_not_copied(gcs, tmp_path):
    (tmp_path / "job.toml").write_text(WORDS_CONFIG)
    (tmp_path / "users.txt").write_text("a\nb\n")
    plan = tpuinput.load_config(tmp_path / "job.toml").plan()
    limits = dict.fromkeys(plan.stacks, tpuinput.Limits(64, 64))
    tpuinput.save_limits(dataclasses.replace(plan, limits=limits), tmp_path / "limits.json")
    gcs.upload(tmp_path)
    with Cloud(tmp_path, 1) as cloud:
        arguments = [gcs.uri("job.toml"), "s3://me:hush@b/x", f"--limits={gcs.uri('limits.json')}"]
        dry = cloud.launch("--dry_run", *arguments)
        result = cloud.launch(*arguments)
    assert "s3://b/x" in dry.stdout and "hush" not in dry.stdout + dry.stderr
    assert result.returncode == 0, result.stderr
    assert os.listdir(cloud.hosts[0] / "tpuinput-job") == [".tpuinput"]
    seen = cloud.seen("train")
    assert (seen["limits"], seen["files"]) == ([gcs.uri("limits.json")], ["s3://me:hush@b/x"])
    assert "s3://b/x" in result.stderr and "hush" not in result.stderr


@pytest.mark.large
def test_a_local_config_may_have_its_vocabulary_in_a_bucket(gcs, tmp_path):
    gcs.put({"users.txt": "a\nb\n"})
    (tmp_path / "job.toml").write_text(WORDS_CONFIG.replace("users.txt", gcs.uri("users.txt")))
    with Cloud(tmp_path, 1) as cloud:
        result = cloud.launch("job.toml", "day-*")
    assert result.returncode == 0, result.stderr
    assert set(os.listdir(cloud.hosts[0] / "tpuinput-job")) == {".tpuinput", "job.toml"}


def test_a_slice_of_another_size_is_refused(cloud, job_files):
    result = cloud.launch(job_files[0], "day-*", "--tpu=v5p-16")
    assert (result.returncode, [call[3] for call in cloud.calls()]) == (1, ["describe"])
    assert "v5p-16 has 2 hosts, but pod has 1. Give its type with --tpu=v5p-8." in result.stderr


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--global_batch_size=40"], 1, "nearest sizes that do are 32 and 48"),
        (["--tpu=tpu7x-8"], 1, "does not offer tpu7x-8. Launch it on GKE, with --jobset"),
        (["--tpu=v5p-16", "--shuffle_buffer_size=100"], 1, "cannot shuffle"),
        (["--tpu=v5p-16", "--eval_files=test.csv"], 1, 'cannot read "test.csv"'),
        (["--remote_dir=a b"], 2, "remote_dir"),
        (["--strategy=mirrored"], 2, "always uses --strategy=tpu"),
        (["--install"], 2, "Leave out --python"),
        (["--rehearse"], 2, "Give it to `tpuinput train`"),
        (["--stop"], 2, "--stop starts nothing"),
    ],
)
def test_an_unfit_job_is_not_launched(cloud, job_files, arguments, status, message):
    result = cloud.launch(job_files[0], "day-*", *arguments)
    assert (result.returncode, cloud.calls()) == (status, [])
    assert message in result.stderr
    assert "Traceback" not in result.stderr


def test_the_hosts_get_the_model_and_what_it_imports_from_beside_it(cloud, job_files):
    modules = {
        "models/dlrm.py": "import numpy, tpuinput, sizes\nfrom .parts import cross\nDLRM = cross.f",
        "models/parts/__init__.py": "",
        "models/parts/cross.py": "from sizes import f",
        "sizes.py": "def f(): return 7",
    }
    others = {"models/unused.py": "", "models/weights.bin": "", "tpuinput/__init__.py": ""}
    for name, text in (modules | others).items():
        (cloud.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (cloud.folder / name).write_text(text)
    (cloud.hosts[0] / "models").mkdir()
    (cloud.hosts[0] / "models/dlrm.py").write_text("DLRM = 'an old copy'")
    result = cloud.launch(*job_files, "--model=models.dlrm:DLRM")
    assert result.returncode == 0, result.stderr
    copy = cloud.hosts[0] / "tpuinput-job/.tpuinput/model"
    assert {
        str(path.relative_to(copy)) for path in copy.rglob("*.*") if path.suffix != ".pyc"
    } == set(modules)
    assert cloud.seen("train")["made"] == 7
