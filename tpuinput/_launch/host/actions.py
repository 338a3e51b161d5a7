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


def _parse(argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """Returns our own arguments, and those after the first `--`, which are for the trainer."""
    # Not absl, which the runtime's Python may lack.
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("action", choices=["install", "train", "stop"])
    for name in ("launch", "digest", "python", "tpu"):
        parser.add_argument(f"--{name}")
    parser.add_argument("--framework", default="tensorflow")
    parser.add_argument("--servers", type=lambda text: text.split(","), default=[])
    parser.add_argument("--start_timeout", type=float)
    parser.add_argument("--env", action="append", default=[])
    parser.add_argument("--detach", action="store_true")
    cut = argv.index("--") if "--" in argv else len(argv)
    return parser.parse_args(argv[:cut]), argv[cut + 1 :]


def _stop(folder: RemoteFolder, launch: str | None) -> int:
    """Ends a launch, and starts the runtime if a killed launch has left it stopped."""
    if folder.stop(launch):
        tell("Stopped.")
    elif launch is None:
        tell(f"No launch is running in {folder.root}.")
    if folder.runtime_stopped.exists() and not folder.holder():
        with folder.held_by("stop"):
            runtime.restore(folder)
    return 0


def _act(call: argparse.Namespace, arguments: list[str]) -> int:
    folder = RemoteFolder(Path(os.path.relpath(Path(__file__).parents[2])))
    if call.action == "stop":
        return _stop(folder, call.launch)
    with folder.held_by(call.launch):
        started = detach(folder.train_log) if call.detach else lambda: None
        watch = Watch(folder, call.launch)
        if call.action == "install":
            install(folder, watch, call.digest, call.framework)
            return 0
        endpoints = (server.rpartition(":") for server in call.servers)
        task = hosting.HostTask(
            launch=call.launch,
            digest=call.digest,
            framework=call.framework,
            python=call.python,
            env=dict(pair.split("=", 1) for pair in call.env),
            arguments=arguments,
            tpu=call.tpu,
            servers=[(address, int(port)) for address, _, port in endpoints],
            start_timeout=call.start_timeout,
        )
        try:
            return hosting.run(task, folder, watch, started)
        finally:
            folder.end(call.launch)


def main(argv: list[str]) -> int:
    """Does the action, and returns the exit status."""
    try:
        return _act(*_parse(argv))
    except (LaunchError, OSError) as error:
        tell(f"error: {error}")
        return error.status if isinstance(error, LaunchError) else 1
