"""What the launcher keeps in --remote_dir on a host, and which launch is using it."""

from __future__ import annotations

import contextlib
import fcntl
import time
from collections.abc import Iterator
from pathlib import Path

from . import LaunchError

STATE = ".tpuinput"
SOURCE = f"{STATE}/source"
MODEL = f"{STATE}/model"
_CLEANUP_SECONDS = 300  # Starting the runtime again may pull its container.


class RemoteFolder:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.train_log = root / "train.log"
        self.server_log = root / "server.log"
        self.source = root / SOURCE
        self.state = root / STATE
        self.environment = self.state / "env"  # A link, made only to a whole environment.
        self.python = self.environment / "bin/python"
        self.installed_digest = self.environment / "checkout.sha256"
        self.server_ready = self.state / "server-ready"
        self.runtime_stopped = self.state / "runtime-stopped"
        self.stop_timeout = self.state / "stop-timeout"  # The seconds that the trainer has to save.
        self._lock = self.state / "lock"
        self._ended = self.state / "ended"
        self._ended.mkdir(parents=True, exist_ok=True)

    def has_ended(self, launch: str) -> bool:
        """Whether this launch has run here, or has been told to stop."""
        return (self._ended / launch).exists()

    @contextlib.contextmanager
    def held_by(self, launch: str) -> Iterator[None]:
        """Keeps other launches out. The system frees the lock however this process ends."""
        with self._lock.open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise LaunchError(
                    f"A launch is still running in {self.root}. Wait for it, or end it with "
                    "`tpuinput launch --stop`."
                ) from None
            lock.truncate(0)
            print(launch, end="", file=lock, flush=True)
            # gcloud runs a command again when it loses its connection.
            if self.has_ended(launch):
                raise LaunchError("This launch has ended, and is not started again.")
            yield

    def end(self, launch: str) -> None:
        """Tells a launch to stop, and keeps it from starting again."""
        (self._ended / launch).touch()

    def stop(self, launch: str) -> bool:
        """Ends a launch, by default the running one, and waits. Returns whether it was running."""
        launch = launch or self.holder()
        if not launch:
            return False
        was_running = self.holder() == launch
        self.end(launch)
        seconds: float = _CLEANUP_SECONDS
        with contextlib.suppress(OSError, ValueError):  # The launch may not be that far.
            seconds += float(self.stop_timeout.read_text())
        deadline = time.monotonic() + seconds
        while self.holder() == launch:
            if time.monotonic() > deadline:
                raise LaunchError(f"The launch did not end within {seconds:g} seconds.")
            time.sleep(0.1)
        return was_running

    def holder(self) -> str:
        """Returns the launch that is running, or ""."""
        with self._lock.open("a+") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                lock.seek(0)
                return lock.read()
        return ""
