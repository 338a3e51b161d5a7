"""How much of `feed`'s CPU time holds the GIL, by py-spy."""

import os
import signal
import subprocess
import time
from pathlib import Path

_RATE = 500  # Samples a second.
_SECONDS = 10  # Of CPU time, at least.


def share(epoch, folder: Path) -> float | None:
    """Returns None where py-spy may not read this process, as for most users but root."""
    samples = folder / "samples.txt"
    command = ["py-spy", "record", "--gil", "--nonblocking", "--format=raw", f"--rate={_RATE}"]
    command += [f"--output={samples}", f"--pid={os.getpid()}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as spy:
        if not spy.stdout.readline():
            return None
        start = time.process_time()
        while (cpu := time.process_time() - start) < _SECONDS:
            for _ in epoch():
                pass
        spy.send_signal(signal.SIGINT)
        spy.communicate()
    return sum(int(line.split()[-1]) for line in samples.read_text().splitlines()) / _RATE / cpu
