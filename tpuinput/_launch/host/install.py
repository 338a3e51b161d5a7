"""Builds a host's environment, REMOTE_DIR/.tpuinput/env, from the pinned list and our sources.

A host needs `python3` 3.8 or later with pip, a C++ compiler, and access to a package index. If it
has no Python 3.12 with headers, uv downloads one. The runtime's packages are not touched. The new
environment replaces the old one only after it has imported tpuinput and the framework.

To build one by hand, run this in a checkout with Python 3.12. Do not install `tpuinput[tf]` on a
TPU machine: it brings `tensorflow`, whose files overwrite those of `tensorflow-tpu`.

    pip install --no-deps -r tpuinput/_launch/host/requirements.txt
    pip install --no-deps .
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from . import LaunchError, variables
from .folder import RemoteFolder
from .watch import Watch, child, exit_status, tell

PYTHON = "3.12"
REQUIREMENTS = {
    "tensorflow": Path(__file__).resolve().with_name("requirements.txt"),
    "jax": Path(__file__).resolve().with_name("requirements-jax.txt"),
}
_CAN_COMPILE = (
    "import os, sys, sysconfig; "
    "sys.exit(not os.path.exists(sysconfig.get_path('include') + '/Python.h'))"
)
_IMPORTS = {
    "tensorflow": "import tpuinput._train.tf.backend",
    "jax": "import tpuinput._train.jax.backend, grain",
}


def install(folder: RemoteFolder, watch: Watch, digest: str, framework: str) -> None:
    """Builds beside the environment in use, which is replaced only by one that works."""
    if not shutil.which(os.environ.get("CXX", "c++").split()[0]):
        raise LaunchError(
            "This host has no C++ compiler. Run `sudo apt-get update && sudo apt-get install -y "
            "g++` on every host, then --install again."
        )
    builds = folder.state.absolute() / "builds"
    builds.mkdir(exist_ok=True)
    try:
        # Not renamed afterwards, since an environment's programs hold its path.
        build = Path(tempfile.mkdtemp(dir=builds))
        _build(build, folder, watch, framework)
        (build / "env" / folder.installed_digest.name).write_text(digest)
        (build / "link").symlink_to(build / "env")
        (build / "link").replace(folder.environment)
    finally:
        for build in builds.iterdir():
            if build.resolve() != folder.environment.resolve().parent:
                shutil.rmtree(build, ignore_errors=True)
    tell(f"Installed. The hosts' Python is {folder.python}.")


def _build(build: Path, folder: RemoteFolder, watch: Watch, framework: str) -> None:
    python = build / "env/bin/python"
    environment = variables.for_import(os.environ)
    environment["PATH"] = f"{python.parent}{os.pathsep}{os.environ['PATH']}"  # CMake and Ninja.

    def step(what: str, command: Sequence[str | Path]) -> None:
        tell(f"{what}...")
        with child(command, env=environment, cwd=build) as process:
            watch.until(lambda: process.poll() is not None)
        if status := exit_status(process.returncode):
            raise LaunchError(
                f"{what} failed with status {status}. This host's environment is as it was."
            )

    # With --target, pip needs no venv module and changes nothing of the runtime's Python.
    pins = REQUIREMENTS[framework]
    pin = next(line for line in pins.read_text().split() if line.startswith("uv=="))
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--target", f"{build}/uv"]
    step("Fetching uv", [*pip, pin])
    uv = [f"{build}/uv/bin/uv", "--quiet"]
    step(f"Setting up Python {PYTHON}", [*uv, "venv", "--no-project", *_interpreter(), "env"])
    # The list is complete. tf-keras and Recommenders would add `tensorflow` to it, whose files
    # overwrite those of `tensorflow-tpu`.
    add = [*uv, "pip", "install", "--python", str(python), "--no-deps"]
    step("Installing the pinned packages", [*add, "--requirements", pins])
    source = folder.source.absolute()
    for module in source.rglob("*.so"):  # Compiled for the user's machine.
        module.unlink()
    step("Compiling tpuinput", [*add, "--no-build-isolation", "--no-cache", source])
    step(f"Importing tpuinput and {framework}", [python, "-c", _IMPORTS[framework]])


def _interpreter() -> list[str]:
    """Returns uv's flags for the host's own Python if it will do, or else for one of uv's."""
    found = shutil.which(f"python{PYTHON}")
    if found and not subprocess.run([found, "-c", _CAN_COMPILE], capture_output=True).returncode:
        return ["--python", found]
    return ["--python", PYTHON, "--managed-python"]
