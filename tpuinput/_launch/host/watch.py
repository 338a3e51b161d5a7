"""Runs processes on a host for only as long as their launch is wanted."""

from __future__ import annotations

import contextlib
import ctypes
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from . import LaunchError
from .folder import RemoteFolder

# -P keeps a folder named tpuinput, in the working directory, from hiding the installed one.
TRAIN = ("-P", "-m", "tpuinput", "train")
STOPPED = 128 + signal.SIGTERM  # The status of a trainer that has saved after SIGTERM.
GRACE_SECONDS = 2  # For a process with nothing to save, or whose job has failed.
_REPEAT_SECONDS = 5  # TensorFlow swallows a SIGTERM that comes while it connects to its cluster.
_POLL_SECONDS = 0.05
_PR_SET_PDEATHSIG = 1


class StopError(LaunchError):
    """The launch must end, but nothing has failed, so the trainer gets time to save."""


def tell(text: str) -> None:
    """Writes a message to standard error, which a lost connection may have closed."""
    safe = (char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)
    with contextlib.suppress(OSError):
        os.write(2, "".join(safe).encode() + b"\n")


def tail(log: Path) -> str:
    return "\n".join(log.read_text(errors="replace").splitlines()[-20:])


def exit_status(returncode: int) -> int:
    """Returns a process's status as a shell would report it."""
    return returncode if returncode >= 0 else 128 - returncode


def die_with_parent() -> None:
    """Has Linux kill this process if its parent is killed before it can do so."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def let_save(
    trainers: Sequence[subprocess.Popen[bytes]], seconds: float, done: Callable[[], bool]
) -> None:
    """Sends SIGTERM, at which trainers save and exit, and waits so long for `done`."""
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        for trainer in trainers:
            trainer.terminate()
        if wait(done, min(left, _REPEAT_SECONDS)):
            return
    tell(f"warning: The trainer did not stop within {seconds:g} seconds (--stop_timeout).")


def wait(done: Callable[[], bool], seconds: float | None) -> bool:
    """Waits for `done`. Returns False if the time runs out."""
    start = time.monotonic()
    while not done():
        if seconds is not None and time.monotonic() - start > seconds:
            return False
        time.sleep(_POLL_SECONDS)
    return True


class Watch:
    """Notices a signal, a request to stop, and a lost connection.

    Only `check` acts on them, so that nothing can interrupt the cleaning up.
    """

    def __init__(self, folder: RemoteFolder, launch: str) -> None:
        self.folder, self._launch, self._signal = folder, launch, 0
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, self._note)
        # ssh with no terminal sends no signal when it is lost. It only closes our output.
        self._output = select.poll()
        self._output.register(1, 0)

    def _note(self, number: int, _: object) -> None:
        self._signal = number

    def check(self) -> None:
        """Raises if the launch must end."""
        if self._signal:
            raise StopError(f"Ended by signal {self._signal}.", 128 + self._signal)
        if self.folder.has_ended(self._launch):
            raise StopError("Stopped by the launcher.", STOPPED)
        if self._output.poll(0):
            raise StopError("The connection to the launcher was lost.", 128 + signal.SIGHUP)

    def until(
        self,
        done: Callable[[], bool],
        seconds: float | None = None,
        check: Callable[[], None] = lambda: None,
    ) -> bool:
        """Waits for `done`, while `check` may raise. Returns False if the time runs out."""

        def checked() -> bool:
            self.check()
            if done():
                return True
            check()
            return False

        return wait(checked, seconds)


@contextlib.contextmanager
def child(command: Sequence[str | Path], **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    """Starts a process, and on leaving ends it with all that it started."""
    process = subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        start_new_session=True,
        preexec_fn=die_with_parent,
        **options,
    )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS)
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
