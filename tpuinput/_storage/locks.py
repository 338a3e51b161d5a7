"""Lets one run at a time write in a folder. A run that is killed never leaves it locked for good.

On a disk the lock is `flock` on the file `.lock`, which the system releases when a process ends.

Arrow offers no conditional write, so in a bucket, and on a mount without `flock`, the lock is a
lease. A run writes an object `.lock-ID` and then lists the folder. GCS and S3 list every finished
write, so of two runs at least one sees the other's object. The holder rewrites its object every
`RENEW_SECONDS`. A run that finds another's object withdraws its own and watches. It is refused if
that object is renewed, and removes it once it is `LEASE_SECONDS` old by the store's clock.

A holder that is stalled for that long can lose its lease, so it asks again before its last writes.
"""

import fcntl
import logging
import os
import random
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from tpuinput._spec.errors import SpecError
from tpuinput._storage import objects
from tpuinput._storage.places import Place

RENEW_SECONDS, LEASE_SECONDS = 5.0, 60.0
LEASE_PREFIX = ".lock-"
_UNWRITABLE = " cannot be written"
_log = logging.getLogger("tpuinput")


@contextmanager
def locked(folder: Place) -> Iterator[Callable[[], None]]:
    """Refuses a folder that another run has locked. On a disk, the folder must exist.

    Yields:
        A function that confirms the lock. If the lease may have run out, it takes it again.
    """
    with ExitStack() as stack:
        with objects.naming(folder, _UNWRITABLE):
            has_flock = folder.is_local and stack.enter_context(_flock(folder))
        if has_flock:
            yield lambda: None
            return
        lease = _Lease(folder)
        stack.callback(lease.release)
        lease.confirm()
        yield lease.confirm


def _in_use(folder: Place) -> SpecError:
    return SpecError(f"Another run is writing in {folder}. Run this one again when it has ended.")


@contextmanager
def _flock(folder: Place) -> Iterator[bool]:
    """Yields False if the file system has no locks."""
    path = (folder / ".lock").path
    with open(path, "ab") as file:  # NFS locks only a file that is open for writing.
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The last holder may have removed the file since it was opened here.
            is_ours, is_supported = os.path.samestat(os.fstat(file.fileno()), os.stat(path)), True
        except (BlockingIOError, FileNotFoundError):
            is_ours, is_supported = False, True
        except OSError:
            is_ours, is_supported = False, False
        if is_supported and not is_ours:
            raise _in_use(folder)
        try:
            yield is_supported
        finally:
            with suppress(OSError):
                os.remove(path)


class _Lease:
    def __init__(self, folder: Place) -> None:
        self._folder, self._place = folder, folder / f"{LEASE_PREFIX}{uuid.uuid4().hex}"
        self._renewed: float | None = None  # When the last write began. None if it is not held.
        self._writing, self._ended = threading.Lock(), threading.Event()
        threading.Thread(target=self._keep_renewing, name="tpuinput-lease", daemon=True).start()

    def confirm(self) -> None:
        with self._writing, objects.naming(self._folder, _UNWRITABLE):
            while not self._is_held():
                self._renewed, started = None, time.monotonic()
                objects.put(self._place, b"")
                others = self._leases()
                now = others.pop(self._place.name, 0.0)
                if not others:
                    self._renewed = started
                    return
                objects.remove(self._place)
                self._outwait(others, now)

    def release(self) -> None:
        self._ended.set()
        with self._writing, suppress(OSError):  # Then it runs out by itself.
            objects.remove(self._place)

    def _is_held(self) -> bool:
        """Half of the lease is left as a margin for the writes that follow."""
        return self._renewed is not None and time.monotonic() - self._renewed < LEASE_SECONDS / 2

    def _keep_renewing(self) -> None:
        while not self._ended.wait(RENEW_SECONDS):
            with self._writing, suppress(OSError):
                if self._is_held() and not self._ended.is_set():
                    started = time.monotonic()
                    objects.put(self._place, b"")
                    self._renewed = started if self._is_held() else None

    def _leases(self) -> dict[str, float]:
        times = objects.times_in(self._folder)
        return {name: at for name, at in times.items() if name.startswith(LEASE_PREFIX)}

    def _outwait(self, others: dict[str, float], now: float) -> None:
        """Returns when these leases are gone or have run out. `now` is by the store's clock."""
        left = LEASE_SECONDS - max(now - max(others.values()), 0)
        if left > 0:
            _log.warning("%s is locked. Waiting up to %.0f s for the lock.", self._folder, left)
        deadline = time.monotonic() + left
        while others and time.monotonic() < deadline:
            time.sleep(random.uniform(0.1, 0.3) * RENEW_SECONDS)  # Two runs must not stay in step.
            times = self._leases()
            others = {name: at for name, at in others.items() if name in times}
            if any(times[name] != at for name, at in others.items()):
                raise _in_use(self._folder)
        objects.for_each(objects.remove, [self._folder / name for name in others])
