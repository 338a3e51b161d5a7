"""Leaves none of the launcher's child processes behind."""

import signal
import subprocess
import time
from collections.abc import Callable, Sequence


def on_signals(act: Callable[[int], object]) -> None:
    """Has SIGTERM and SIGHUP call a function with their number."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, lambda number, _: act(number))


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
