"""Environments with libtpu or an older TensorFlow for the large tests, apart from pytest's own."""

import fcntl
import functools
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import tpuinput

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
# What uv installs besides the project's dependencies.
REQUIREMENTS = {
    "compile": ["--extra=compile"],
    # For what it depends on; see python_of. TensorFlow cannot be imported on NumPy 2.6.
    "tensorflow-tpu": ["tensorflow==2.20.0", "numpy<2.6", "pytest"],
    # What the TPU hosts run, but without libtpu.
    "tensorflow-2.19": [
        *("--extra=tf", "--extra=keras-rs"),
        *("tensorflow==2.19.1", "tf-keras==2.19.*", "protobuf==5.29.*"),
        *("google-crc32c", "hypothesis", "jax", "pandas", "polars", "psutil", "pytest"),
        *("flask", "flask-cors", "gcp-storage-emulator", "moto[s3]", "trustme"),
    ],
}
# Packages that some registries do not serve.
MAY_BE_REFUSED = {"compile": "libtpu", "tensorflow-tpu": "tensorflow-tpu"}
UV = [sys.executable, "-m", "uv", "--quiet"]
OFFLINE = ["unshare", *(["--map-root-user"] if os.geteuid() else []), "--net"]
# A new network has its loopback down. 0x8914 is SIOCSIFFLAGS, and flag 1 is IFF_UP.
_LOOPBACK_UP = """
import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))
os.execv(sys.argv[1], sys.argv[1:])
"""


@functools.cache
def refusal_of(package):
    """Returns why the registry does not give `package`, or an empty string if it does."""
    command = [*UV, "pip", "compile", "--no-deps", "--python", sys.executable, "-"]
    done = subprocess.run(command, input=package, capture_output=True, text=True)
    return " ".join(done.stderr.split()) if done.returncode else ""


def python_of(name):
    """Builds .venvs/NAME unless it is up to date, and returns its interpreter."""
    folder, package = ROOT / ".venvs" / name, MAY_BE_REFUSED.get(name)
    python, stamp = folder / "bin/python", folder / "installed.txt"
    text = repr([sys.version, PROJECT, REQUIREMENTS[name]])

    def pip(command, *arguments):
        subprocess.run([*UV, "pip", command, "--python", python, *arguments], check=True)

    folder.parent.mkdir(exist_ok=True)
    with (folder.parent / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not stamp.exists() or stamp.read_text() != text:
            if package and (refusal := refusal_of(package)):
                pytest.skip(f"needs {package}, which could not be had: {refusal}")
            subprocess.run([*UV, "venv", "--clear", "--python", sys.executable, folder], check=True)
            pip("install", "--requirements", ROOT / "pyproject.toml", *REQUIREMENTS[name])
            if name == "tensorflow-tpu":  # Its input kernels run without its libtpu.
                pip("uninstall", "tensorflow")
                pip("install", "--no-deps", "tensorflow-tpu==2.20.0")
            stamp.write_text(text)
    return python


def offline():
    """Returns what to put before a command to cut off its network, or skips the test."""
    if not shutil.which("unshare") or subprocess.run([*OFFLINE, "true"]).returncode:
        pytest.skip("this runs only with the network cut off, and `unshare --net` failed")
    return OFFLINE


def on_loopback_only():
    """As `offline`, but the command's processes can reach each other."""
    return [*offline(), sys.executable, "-c", _LOOPBACK_UP]


def copy_code(folder):
    """Copies the library as it is compiled here, with the tests and what they use."""
    # An editable install keeps the compiled modules in another folder than the sources.
    for source in tpuinput.__path__:
        shutil.copytree(source, folder / "tpuinput", dirs_exist_ok=True)
    for part in ("tests", "benchmarks", "configs", "scripts"):
        shutil.copytree(ROOT / part, folder / part, dirs_exist_ok=True)
    shutil.copy(ROOT / "pyproject.toml", folder)


def run_offline(name, folder, *arguments, timeout=1200):
    """Runs that environment's Python in `folder`, on this copy of the code and with no network."""
    command = [*offline(), python_of(name), *arguments]
    copy_code(folder)
    settings = {"TPU_SKIP_MDS_QUERY": "1", "TPU_LOAD_LIBRARY": "0", "PYTHONPATH": str(folder)}
    return subprocess.run(
        command,
        cwd=folder,
        env=os.environ | settings | {"TF_USE_LEGACY_KERAS": "0"},
        capture_output=True,
        text=True,
        timeout=timeout,
    )
