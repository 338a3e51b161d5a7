"""Leaves none of the launcher's child processes behind."""

import signal
import subprocess
import sys
import time
from collections.abc import Sequence


def exit_on_signals() -> None:
    """Makes SIGTERM and SIGHUP unwind the launcher, so that it cleans up."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, lambda number, _: sys.exit(128 + number))


def end(processes: Sequence[subprocess.Popen[bytes]], seconds: float) -> None:
    """Asks the processes to end, and kills those that have not after so many seconds."""
    for process in processes:
        process.terminate()
    deadline = time.monotonic() + seconds
    for process in processes:
        try:
            process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
