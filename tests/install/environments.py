"""Builds tpuinput, and installs it away from the checkout, as a user would."""

import fcntl
import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.conftest import ROOT
from tests.libtpu_envs import UV

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
EXTRAS = PYPROJECT["project"]["optional-dependencies"]
GIT_URL = f"git+{ROOT.as_uri()}"
THIS_PYTHON = "{}.{}".format(*sys.version_info)
# Settings of the test suite that a user does not have. The ones that keep libraries away from a
# cloud's metadata server stay.
_NOT_INHERITED = (
    "JAX_COMPILATION_CACHE_DIR",
    "JAX_DISABLE_MOST_OPTIMIZATIONS",
    "PYTHONDONTWRITEBYTECODE",
    "PYTHONPATH",
    "TF_USE_LEGACY_KERAS",
)


def attempt(*command, cwd=None, **variables):
    inherited = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
    return subprocess.run(
        command, cwd=cwd, env=inherited | variables, capture_output=True, text=True
    )


def run(*command, **options):
    done = attempt(*command, **options)
    assert done.returncode == 0, (done.stdout + done.stderr)[-4000:]
    return done.stdout


def find_python(release):
    """Returns that release's interpreter, or skips the test."""
    if release == THIS_PYTHON:
        return sys.executable
    command = ["bash", "-c", 'source "$0" && find_python', ROOT / "scripts/environment.sh"]
    found = attempt(*command, PYTHON=f"python{release}", PYENV_VERSION=release).stdout.strip()
    return found or pytest.skip(f"needs python{release}, with its venv module and its headers")


def lower_bounds(requirements):
    """Returns the version after `>=`, by package."""
    return {
        canonicalize_name(requirement.name): clause.version
        for requirement in map(Requirement, requirements)
        for clause in requirement.specifier
        if clause.operator == ">="
    }


def build_wheel(source, folder, *options, python=sys.executable):
    run(*UV, "build", "--wheel", "--python", python, "--out-dir", folder, *options, source)
    return next(folder.glob("*.whl"))


def build_checkout(folder):
    """Builds a wheel for this Python, from the objects that scripts/environment.sh kept, if any."""
    objects = Path(sys.prefix, "build")
    if not objects.is_dir() or not objects.is_relative_to(ROOT):
        return build_wheel(ROOT, folder)
    with (objects.parent / "build.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        return build_wheel(ROOT, folder, "--no-build-isolation", f"-Cbuild-dir={objects}")


class Environment:
    """A new virtual environment in `folder`, which is also where its programs run."""

    def __init__(self, folder, release=THIS_PYTHON):
        self.folder, self.python = folder, folder / "env/bin/python"
        run(*UV, "venv", "--no-project", "--python", find_python(release), folder / "env")

    def install(self, *arguments):
        run(*UV, "pip", "install", "--python", self.python, *arguments, cwd=self.folder)

    def run(self, program, *arguments, **variables):
        return run(self.python.with_name(program), *arguments, cwd=self.folder, **variables)

    def versions(self):
        listed = json.loads(run(*UV, "pip", "list", "--python", self.python, "--format=json"))
        return {canonicalize_name(package["name"]): package["version"] for package in listed}
