"""A launch on two hosts: the servers start, serve, and are gone however the launch ends."""

import itertools
import json
import os
import shutil
import signal
import sys

import psutil
import pytest

from tests.conftest import ROOT
from tests.launch.cloud import Cloud, find_python, wait_until
from tests.libtpu_envs import on_loopback_only
from tpuinput._launch.host import LaunchError, peers, variables

SERVER = "tpuinput._launch.host.server"


@pytest.fixture
def cloud(tmp_path):
    with Cloud(tmp_path, 2) as cloud:
        yield cloud


@pytest.fixture
def job(job_files):
    return [job_files[0], "day-*", "--tpu=v5p-16"]


@pytest.fixture
def running(cloud, job):
    (cloud.hosts[0] / "hold").touch()
    launcher = cloud.start(*job)
    cloud.seen("train")
    assert cloud.runtimes() == ["inactive", "inactive"]
    return launcher


def assert_as_before(cloud):
    """Right after the launcher returns, only a process that is about to exit may be left."""
    assert cloud.runtimes() == ["active", "active"]
    assert not [one for one in cloud.processes() if runs(one, SERVER) or runs(one, "tpuinput")]
    wait_until(lambda: not cloud.processes(), 10)


def runs(process, module):
    try:
        return ("-m", module) in itertools.pairwise(process.cmdline())
    except psutil.Error:
        return False


def test_a_client_gets_packed_batches_from_real_servers(cloud, job):
    shutil.rmtree(cloud.libtpu.parent)
    cloud.launcher = [*on_loopback_only(), *cloud.launcher]
    client = f'exec "{sys.executable}" "{ROOT}/tests/launch/pod_client.py" "$5"'
    cloud.python = cloud.program(
        "real", f'case $4 in train) {client} ;; esac; exec "{sys.executable}" "$@"'
    )
    result = cloud.launch(*job)
    assert result.returncode == 0, result.stderr[-4000:]
    found = json.loads(result.stdout)
    assert found["tasks"] == [0, 1] and found["packed"] == found["expected"]
    assert found["packed"][0] != found["packed"][1]
    assert_as_before(cloud)


def test_the_servers_get_the_chips_and_the_first_host_drives_them(cloud, job):
    (cloud.hosts[1] / "runtime").write_text("inactive\n")
    cloud.environment["PJRT_DEVICE"] = "TPU"
    assert cloud.launch(*job, "--env=TPU_LOAD_LIBRARY=0", "--env=STATUS=3").returncode == 3
    for host in range(2):
        server = cloud.seen("server", host)["env"]
        assert server["TF_PLUGGABLE_DEVICE_LIBRARY_PATH"] == str(cloud.libtpu)
        assert server["CLOUD_TPU_TASK_ID"] == str(host) and "TPU_LOAD_LIBRARY" not in server
    client = cloud.seen("train")["env"]
    assert client["TPU_LOAD_LIBRARY"] == "0" and "PJRT_DEVICE" not in client
    assert not (cloud.hosts[1] / "train.json").exists()
    assert (cloud.runtimes(), cloud.processes()) == (["active", "inactive"], [])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_launcher_cleans_up_before_it_exits(cloud, running, number):
    (os.killpg if number == signal.SIGINT else os.kill)(running.pid, number)
    assert running.wait(60) == 128 + number
    assert_as_before(cloud)


@pytest.mark.parametrize(
    ("framework", "target"),
    [
        ("tensorflow", "launcher"),
        pytest.param("tensorflow", "second host", marks=pytest.mark.large),
        pytest.param("jax", "launcher", marks=pytest.mark.large),
    ],
)
def test_a_stopped_pod_lasts_until_the_trainer_has_saved(cloud, job, framework, target):
    trainers = cloud.hosts if framework == "jax" else cloud.hosts[:1]
    for host in trainers:
        (host / "hold").touch()
    launcher = cloud.start(*job, f"--framework={framework}", "--env=SAVES=1")
    for host in range(len(trainers)):
        cloud.seen("train", host)
    if target == "launcher":
        launcher.terminate()
    else:
        psutil.Process(cloud.seen("server", 1)["pid"]).parent().terminate()
    assert launcher.communicate(timeout=60)[1].count("saved\n") == len(trainers)
    assert launcher.returncode == 128 + signal.SIGTERM
    assert_as_before(cloud)


@pytest.mark.large
def test_a_server_that_dies_ends_the_wait_for_a_save(cloud, job):
    (cloud.hosts[0] / "hold").touch()
    launcher = cloud.start(*job, "--env=STUBBORN=1")
    cloud.seen("train")
    launcher.terminate()
    while "seconds to save" not in launcher.stderr.readline():
        assert launcher.poll() is None
    psutil.Process(cloud.seen("server", 1)["pid"]).kill()
    assert "Host 1: The server exited with 137" in launcher.communicate(timeout=60)[1]
    assert_as_before(cloud)


def test_the_hosts_clean_up_when_the_launcher_vanishes(cloud, job):
    (cloud.hosts[0] / "hold").touch()
    launcher = cloud.start(*job, "--env=STUBBORN=1", "--stop_timeout=1")
    cloud.seen("train")
    os.killpg(launcher.pid, signal.SIGKILL)
    wait_until(lambda: not cloud.processes(), 60)
    assert_as_before(cloud)


def test_one_lost_connection_ends_the_launch_and_its_retry_starts_nothing(cloud, running):
    (cloud.hosts[1] / "drop").touch()
    assert "Host 1: The connection to the launcher was lost." in running.communicate(timeout=60)[1]
    assert running.returncode == 128 + signal.SIGTERM
    assert (cloud.hosts[1] / "changes").read_text() == "stop\nstart\n"
    assert_as_before(cloud)


@pytest.mark.parametrize(
    ("victim", "message"),
    [("server", "Host 1: The server exited with 137"), ("its parent", "Host 1 has left")],
)
def test_a_killed_process_ends_the_launch(cloud, running, victim, message):
    server = psutil.Process(cloud.seen("server", 1)["pid"])
    (server if victim == "server" else server.parent()).kill()
    assert message in running.communicate(timeout=60)[1]
    assert running.returncode == 1
    assert_as_before(cloud)


@pytest.mark.parametrize(
    ("fault", "flags", "message"),
    [
        ("no-chips", [], "server.log ends:\nThe chips are busy."),
        ("no-chips", ["--detach"], "Host 1: The server exited with 1."),
        ("no-sudo", [], "`sudo systemctl stop tpu-runtime` failed: a password is required"),
        ("no-python", [], "Host 1: Cannot train with"),
        ("hang", ["--start_timeout=3"], "3 seconds (--start_timeout)"),
    ],
)
def test_a_host_that_fails_to_start_ends_the_others(cloud, job, fault, flags, message):
    (cloud.hosts[1] / fault).touch()
    result = cloud.launch(*job, *flags)
    assert result.returncode == 1 and message in result.stderr, result.stderr
    assert not (cloud.hosts[0] / "train.json").exists()
    assert_as_before(cloud)


@pytest.mark.parametrize("host", [0, 1])
def test_nothing_is_stopped_until_every_host_is_there(cloud, job, host):
    cloud.program("python3", f'test $TPU_WORKER_ID != {host} && exec "{sys.executable}" "$@"')
    result = cloud.launch(*job, "--start_timeout=1")
    assert result.returncode == 1 and f"for host {host} to connect" in result.stderr
    assert not list(cloud.folder.glob("host*/changes"))


def test_a_detached_pod_keeps_others_out_and_cleans_up_at_its_end(cloud, job):
    (cloud.hosts[0] / "hold").touch()
    assert cloud.launch(*job, "--detach").returncode == 0
    other = cloud.launch(*job, "--remote_dir=other")
    assert other.returncode == 1 and "Another launch is running on this TPU." in other.stderr
    assert sum(runs(process, SERVER) for process in cloud.processes()) == 2
    (cloud.hosts[0] / "hold").unlink()
    wait_until(lambda: not cloud.processes(), 60)
    assert_as_before(cloud)


def test_the_hosts_code_runs_on_python_3_8(cloud, job):
    cloud.alias("python3", find_python("3.8"), "-S", "-E")
    result = cloud.launch(*job)
    assert result.returncode == 0, result.stderr
    assert cloud.seen("train")["files"] == ["day-*"]


def test_a_host_knows_itself_by_its_address(monkeypatch):
    monkeypatch.delenv("TPU_WORKER_ID", raising=False)
    monkeypatch.setattr(peers, "_is_local", lambda address: address == "b")
    assert peers.host_index(["a", "b"]) == 1
    with pytest.raises(LaunchError, match="Cannot tell which"):
        peers.host_index(["a", "c"])


@pytest.mark.parametrize(
    ("tpu", "hosts", "bounds"),
    [("v2-32", 4, "2,2,1"), ("v3-64", 8, "2,4,1"), ("v3-1024", 128, "8,16,1"), ("v6e-16", 4, None)],
)
def test_old_slices_are_told_their_shape(tpu, hosts, bounds):
    assert variables.of_place(tpu, ["a"] * hosts, 0).get("TPU_HOST_BOUNDS") == bounds


def test_every_host_of_a_jax_job_trains_and_knows_its_place(cloud, job_files):
    result = cloud.launch(*job_files, "--framework=jax", "--tpu=v5p-16")
    assert result.returncode == 0, result.stderr
    for host in range(2):
        seen = cloud.seen("train", host)
        place = [seen["env"][f"JAX_{key}"] for key in ("COORDINATOR_ADDRESS", "PROCESS_ID")]
        assert place == [f"127.0.0.1:{cloud.ports[0]}", str(host)]
        assert (seen["framework"], seen["files"]) == ("jax", job_files[1:])
        assert not (cloud.hosts[host] / "server.json").exists()
    assert_as_before(cloud)


def test_a_jax_host_that_fails_ends_the_others(cloud, job):
    (cloud.hosts[0] / "hold").touch()
    result = cloud.launch(*job, "--framework=jax", "--env=STATUS=3")
    assert result.returncode and "Host 1: The trainer exited with 3" in result.stderr
    assert_as_before(cloud)
