"""Environments with libtpu or an older TensorFlow for the large tests, apart from pytest's own."""

import fcntl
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
REQUIREMENTS = {
    "compile": [*PROJECT["optional-dependencies"]["jax"], "jax[tpu]"],
    "tensorflow-tpu": ["tensorflow==2.20.0"],  # For what it depends on; see python_of.
    # What the TPU hosts run, but without libtpu. Going through the extra tests its lower bounds.
    "tensorflow-2.19": [
        *PROJECT["optional-dependencies"]["tf"],
        *("tensorflow==2.19.1", "tf-keras==2.19.*", "protobuf==5.29.*"),
        *("google-crc32c", "hypothesis", "jax", "keras-rs", "pandas", "polars", "pytest"),
    ],
}
OFFLINE = ["unshare", *(["--map-root-user"] if os.geteuid() else []), "--net"]
# A new network has its loopback down. 0x8914 is SIOCSIFFLAGS, and flag 1 is IFF_UP.
_LOOPBACK_UP = """
import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))
os.execv(sys.argv[1], sys.argv[1:])
"""


def python_of(name):
    """Builds .venvs/NAME unless it is up to date, and returns its interpreter."""
    folder = ROOT / ".venvs" / name
    wanted = [*PROJECT["dependencies"], *REQUIREMENTS[name]]
    stamp, text = folder / "installed.txt", "\n".join([sys.version, *wanted])
    folder.parent.mkdir(exist_ok=True)
    with (folder.parent / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not stamp.exists() or stamp.read_text() != text:
            subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
            subprocess.run([folder / "bin/python", "-m", "pip", "install", *wanted], check=True)
            if name == "tensorflow-tpu":  # Its input kernels run without its libtpu.
                pip = [folder / "bin/python", "-m", "pip"]
                subprocess.run([*pip, "uninstall", "--yes", "tensorflow"], check=True)
                subprocess.run([*pip, "install", "--no-deps", "tensorflow-tpu==2.20.0"], check=True)
            stamp.write_text(text)
    return folder / "bin/python"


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
