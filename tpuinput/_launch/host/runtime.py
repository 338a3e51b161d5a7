"""The service of a `-pod` runtime, which holds the chips and the port that our server needs."""

from __future__ import annotations

import contextlib
import subprocess
from collections.abc import Iterator

from . import LaunchError
from .folder import RemoteFolder

_SERVICE = "tpu-runtime"


@contextlib.contextmanager
def paused(folder: RemoteFolder) -> Iterator[None]:
    """Stops the service if it runs, and starts it again on leaving."""
    try:
        if _is_active():
            folder.runtime_stopped.touch()  # A file, so that the debt outlasts a killed process.
            try:
                _change("stop")
            except LaunchError:
                if _is_active():
                    folder.runtime_stopped.unlink()
                raise
        yield
    finally:
        restore(folder)


def restore(folder: RemoteFolder) -> None:
    """Starts the service, if a launch has stopped it."""
    if folder.runtime_stopped.exists():
        _change("start")
        folder.runtime_stopped.unlink()


def _is_active() -> bool:
    try:
        state = _run("systemctl", "is-active", _SERVICE).stdout.strip()
    except FileNotFoundError:
        return False
    return state in ("active", "activating", "reloading")


def _change(verb: str) -> None:
    done = _run("sudo", "-n", "systemctl", verb, _SERVICE)
    if done.returncode:
        raise LaunchError(f"`sudo systemctl {verb} {_SERVICE}` failed: {done.stderr.strip()}")


def _run(*command: str) -> subprocess.CompletedProcess[str]:
    # In its own session, a signal to the launch cannot leave the service half stopped.
    return subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, start_new_session=True
    )
