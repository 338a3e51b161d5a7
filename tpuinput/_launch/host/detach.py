"""Lets a launch outlive its connection, once it has shown that it starts."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

from .watch import tail, tell


def detach(log: Path) -> Callable[[], None]:
    """Carries on in a process of its own session that writes to `log`.

    The first process exits with 0 when the returned function is called. If the launch ends
    before that, it shows the log and exits with 1.
    """
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
    reader, writer = os.pipe()
    if os.fork():
        os.close(writer)
        started = os.read(reader, 1)
        if not started:
            tell(tail(log))
        os._exit(0 if started else 1)  # The cleaning up is now the other process's.
    os.setsid()
    os.close(reader)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(output, 1)
    os.dup2(output, 2)

    def release() -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(writer, b".")

    return release
