"""How the launcher treats its workers. test_train.py has a run that succeeds."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.train.jobs import SCRIPTS
from tpuinput._launch.host.watch import GRACE_SECONDS


@pytest.fixture
def launched(job_files, tmp_path, request):
    """A launcher with two workers that wait for ever and outlast SIGTERM."""
    (tmp_path / "tensorflow.py").write_text(
        "import signal, sys, time\n"
        "signal.signal(signal.SIGTERM, signal.SIG_IGN)\n"
        "sys.stderr.write('waiting\\n')\n"
        "sys.stderr.flush()\n"
        "time.sleep(600)\n"
    )
    command = [sys.executable, SCRIPTS / "launch_local", "2", *job_files]
    command += getattr(request, "param", [])
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as launcher:
        log = "".join(launcher.stderr.readline() for _ in range(4))
        workers = list(map(int, re.findall(r"process (\d+)", log)))
        assert (len(workers), log.count("waiting")) == (2, 2), log
        yield launcher, workers
        launcher.kill()


def assert_ended(workers):
    def running(pid):
        try:
            return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
        except (FileNotFoundError, ProcessLookupError):
            return False

    deadline = time.monotonic() + 60
    while any(map(running, workers)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_dead_worker_ends_the_others(launched):
    launcher, workers = launched
    os.kill(workers[1], signal.SIGKILL)
    assert launcher.wait(60) == 128 + signal.SIGKILL
    assert_ended(workers)
    assert "worker 1 was killed by signal 9" in launcher.stderr.read()


def test_stopped_workers_get_time_to_save_until_one_dies(launched):
    launcher, workers = launched
    launcher.terminate()
    assert "600 seconds to save" in launcher.stderr.readline()
    launcher.terminate()
    with pytest.raises(subprocess.TimeoutExpired):
        launcher.wait(GRACE_SECONDS + 0.5)
    os.kill(workers[1], signal.SIGKILL)
    assert launcher.wait(60) == 128 + signal.SIGKILL
    assert_ended(workers)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a child of its parent's end")
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("launched", [["--stop_timeout=1"]], indirect=True, ids=["short"])
def test_no_worker_outlives_the_launcher(launched, number):
    launcher, workers = launched
    launcher.send_signal(number)
    assert launcher.wait(60) != 0
    assert_ended(workers)


@pytest.mark.parametrize(
    ("count", "status", "message"),
    [("0", 2, "number of workers"), ("3", 1, "nearest sizes that do are 30 and 33")],
)
def test_a_bad_count_starts_no_worker(job_files, count, status, message):
    command = [sys.executable, SCRIPTS / "launch_local", count, *job_files]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == status
    assert message in result.stderr
    assert "process" not in result.stderr
