"""What the launcher runs on every host, with the runtime's own Python."""

from __future__ import annotations

import argparse
import os
from pathlib import Path

from . import LaunchError, hosting, runtime
from .detach import detach
from .folder import RemoteFolder
from .install import install
from .watch import Watch, tell


def _parse(argv: list[str]) -> hosting.HostTask:
    """The arguments after the first `--` are for the trainer."""
    # Not absl, which the runtime's Python may lack.
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("action", choices=["install", "train", "stop"])
    for name in ("launch", "digest", "python", "tpu"):
        parser.add_argument(f"--{name}", default="")
    parser.add_argument("--framework", default="tensorflow")
    parser.add_argument("--servers", type=lambda text: text.split(","), default=[])
    parser.add_argument("--start_timeout", type=float)
    parser.add_argument("--stop_timeout", type=float)
    parser.add_argument("--env", type=lambda pair: pair.split("=", 1), action="append", default=[])
    parser.add_argument("--detach", action="store_true")
    cut = argv.index("--") if "--" in argv else len(argv)
    return parser.parse_args(argv[:cut], hosting.HostTask(arguments=argv[cut + 1 :]))


def _stop(folder: RemoteFolder, launch: str) -> int:
    """Ends a launch, and starts the runtime if a killed launch has left it stopped."""
    if folder.stop(launch):
        tell("Stopped.")
    elif not launch:
        tell(f"No launch is running in {folder.root}.")
    if folder.runtime_stopped.exists() and not folder.holder():
        with folder.held_by("stop"):
            runtime.restore(folder)
    return 0


def _act(task: hosting.HostTask) -> int:
    folder = RemoteFolder(Path(os.path.relpath(Path(__file__).parents[2])))
    if task.action == "stop":
        return _stop(folder, task.launch)
    with folder.held_by(task.launch):
        started = detach(folder.train_log) if task.detach else lambda: None
        watch = Watch(folder, task.launch)
        if task.action == "install":
            install(folder, watch, task.digest, task.framework)
            return 0
        try:
            return hosting.HostJob(task, watch, started).run()
        finally:
            folder.end(task.launch)


def main(argv: list[str]) -> int:
    try:
        return _act(_parse(argv))
    except (LaunchError, OSError) as error:
        tell(f"error: {error}")
        return error.status if isinstance(error, LaunchError) else 1
