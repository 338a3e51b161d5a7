"""One run at a time in a folder: `flock` on a disk, and a lease in a bucket."""

import errno
import fcntl
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tpuinput import SpecError
from tpuinput._storage import locks, objects
from tpuinput._storage.places import Place


@pytest.fixture(autouse=True)
def short_leases(monkeypatch):
    monkeypatch.setattr(locks, "RENEW_SECONDS", 0.1)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 20.0)


def check_one_at_a_time(folder):
    with locks.locked(folder), pytest.raises(SpecError, match="Another run"), locks.locked(folder):
        pass
    with locks.locked(folder) as confirm:
        confirm()
    assert not objects.files_in(folder)


def test_on_a_disk(tmp_path):
    check_one_at_a_time(Place.of(tmp_path))


def test_in_a_bucket(bucket):
    check_one_at_a_time(Place.of(bucket.uri("out")))


def test_on_a_mount_without_flock(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", unsupported)
    check_one_at_a_time(Place.of(tmp_path))


def test_a_process_that_dies_frees_a_disk_at_once(tmp_path):
    script = (
        "import os, sys; from tpuinput._storage import locks, places\n"
        "with locks.locked(places.Place.of(sys.argv[1])): os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    assert os.listdir(tmp_path)
    check_one_at_a_time(Place.of(tmp_path))


def test_a_dead_runs_lease_is_waited_for_and_removed(gcs, monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 1.0)
    start = time.monotonic()
    gcs.put({"out/.lock-dead": b""})
    with locks.locked(Place.of(gcs.uri("out"))):
        assert time.monotonic() - start > 0.9
    assert not gcs.objects()


def test_of_runs_that_start_together_only_one_holds_the_lease(gcs):
    folder, start, inside = Place.of(gcs.uri("out")), threading.Barrier(3), threading.Lock()

    def run(_):
        start.wait()
        try:
            with locks.locked(folder):
                assert inside.acquire(blocking=False)
                time.sleep(0.3)
                inside.release()
        except SpecError:
            return False
        return True

    with ThreadPoolExecutor(3) as pool:
        assert any(list(pool.map(run, range(3))))


def test_a_holder_that_was_stalled_finds_that_it_lost_the_lease(gcs, monkeypatch):
    folder = Place.of(gcs.uri("out"))
    monkeypatch.setattr(locks, "RENEW_SECONDS", 1000.0)  # So it never renews.
    with locks.locked(folder) as confirm:
        monkeypatch.setattr(locks, "RENEW_SECONDS", 0.1)
        monkeypatch.setattr(locks, "LEASE_SECONDS", 1.5)
        with locks.locked(folder), pytest.raises(SpecError, match="Another run"):
            monkeypatch.setattr(locks, "LEASE_SECONDS", 2.9)  # The first has been idle for half.
            confirm()
