"""A TPU VM made of folders and stand-in programs, for the launcher to run against."""

import contextlib
import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.train.jobs import SCRIPTS
from tpuinput._launch.host.peers import PORT_OFFSET

# A file named `runtime` holds the service's state, and one named `no-sudo` takes the right away.
SYSTEMCTL = """
test "$2" = tpu-runtime || exit 5
case $1 in
  is-active) cat runtime ;;
  stop) echo inactive > runtime; echo stop >> changes ;;
  start) echo active > runtime; echo start >> changes ;;
esac
"""
SUDO = """
if test -e no-sudo; then echo "a password is required" >&2; exit 1; fi
test "$1 $2" = "-n systemctl" && shift && exec "$@"
"""
# The hosts' Python. It notes what the trainer or the server is given, and loads no TensorFlow.
PYTHON = """
import json, os, pathlib, signal, sys, time
if sys.argv[1] == "-c":
    if os.path.exists("no-python"):
        sys.exit("It has no tensorflow.")
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
assert sys.argv[1:3] == ["-P", "-m"]
name, seen = "train" if sys.argv[4] == "train" else "server", {"env": dict(os.environ)}
signal.signal(signal.SIGTERM, signal.SIG_IGN if "STUBBORN" in os.environ else signal.SIG_DFL)
def save(*_):  # It outlasts the grace after a failure, and needs every server.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(2.5)
    for server in pathlib.Path("..").glob("host*/server.json"):
        os.kill(json.loads(server.read_text())["pid"], 0)
    pathlib.Path("saved").touch()
    print("saved", file=sys.stderr, flush=True)
    sys.exit(143)
if name == "train" and "SAVES" in os.environ:
    signal.signal(signal.SIGTERM, save)
if name == "train":
    from tpuinput._cli import main, train
    from tpuinput._model import user_model
    from tpuinput._train.job.loading import load_job
    _, flags = main.command_of("train")
    config, *files = flags(sys.argv[4:])[1:]
    seen["files"] = load_job(train.train_options(flags), config, files).files
    seen |= flags.flag_values_dict() | {"made": flags.model and user_model.create(flags.model, {})}
elif os.path.exists("no-chips") or pathlib.Path("runtime").read_text() == "active\\n":
    sys.exit("The chips are busy.")
elif not os.path.exists("hang"):
    pathlib.Path(sys.argv[5]).touch()
pathlib.Path(f"{name}.part").write_text(json.dumps(seen | {"pid": os.getpid()}))
os.rename(f"{name}.part", f"{name}.json")
while name == "server" or os.path.exists("hold"):
    time.sleep(0.05)
sys.exit(int(os.environ.get("STATUS", 0)))
"""


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def find_python(release):
    found = shutil.which(f"python{release}") and subprocess.run(
        [f"python{release}", "-c", "import pip, sys; print(sys.executable, end='')"],
        env=os.environ | {"PYENV_VERSION": release},
        capture_output=True,
        text=True,
    )
    if not found or found.returncode:
        pytest.skip(f"needs Python {release} with pip")
    return found.stdout


def free_ports(count):
    """Ports for the servers, the first of which leaves room for the hosts' own connections."""
    while True:
        with contextlib.ExitStack() as stack, contextlib.suppress(OSError, OverflowError):
            held = [
                stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
            ]
            ports = [server.getsockname()[1] for server in held]
            socket.create_server(("127.0.0.1", ports[0] + PORT_OFFSET)).close()
            return ports


class Cloud(contextlib.AbstractContextManager):
    def __init__(self, folder, num_hosts):
        self.folder, self.hosts = folder, [folder / f"host{n}" for n in range(num_hosts)]
        self.ports = free_ports(num_hosts)
        endpoints = [{"ipAddress": "127.0.0.1", "port": port} for port in self.ports]
        node = {"acceleratorType": f"v5p-{8 * num_hosts}", "networkEndpoints": endpoints}
        (folder / "node.json").write_text(json.dumps(node))
        for host in self.hosts:
            host.mkdir()
            (host / "runtime").write_text("active\n")
        self.libtpu = folder / "site/libtpu/libtpu.so"  # Empty: only its path is asked for.
        self.libtpu.parent.mkdir(parents=True)
        self.libtpu.touch()
        self.libtpu.with_name("__init__.py").write_text("raise ImportError")
        self.bin = folder / "bin"
        self.bin.mkdir()
        self.program("systemctl", SYSTEMCTL)
        self.program("sudo", SUDO)
        self.alias("gcloud", sys.executable, Path(__file__).with_name("gcloud.py"))
        self.alias("python3", sys.executable, "-S", "-E")  # With no package, as a runtime's.
        self.python = self.alias("host python", sys.executable, "-c", PYTHON)
        paths = filter(None, [str(folder / "site"), os.environ.get("PYTHONPATH")])
        self.environment = os.environ | {
            "PATH": f"{self.bin}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": os.pathsep.join(paths),
            "STAND_IN_CLOUD": str(folder),
        }
        self.launcher = [sys.executable, SCRIPTS / "launch_tpu"]

    def program(self, name, shell):
        (self.bin / name).write_text(f"#!/bin/sh\n{shell}\n")
        (self.bin / name).chmod(0o755)
        return self.bin / name

    def alias(self, name, *command):
        return self.program(name, f'exec {shlex.join(map(str, command))} "$@"')

    def start(self, *arguments, python=True):
        command = [*self.launcher, "--tpu_name=pod", "--zone=us-east5-a", "--skip_rehearsal"]
        return subprocess.Popen(
            [*command, *[f"--python={self.python}"] * python, *arguments],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env=self.environment,
            cwd=self.folder,
            start_new_session=True,
        )

    def launch(self, *arguments, python=True, timeout=300):
        process = self.start(*arguments, python=python)
        output = process.communicate(timeout=timeout)
        return subprocess.CompletedProcess(process.args, process.returncode, *output)

    def calls(self):
        path = self.folder / "calls"
        return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []

    def seen(self, name, host=0):
        """What "train" or "server" was given, once it has started."""
        path = self.hosts[host] / f"{name}.json"
        wait_until(path.exists)
        return json.loads(path.read_text())

    def processes(self):
        """All that this cloud has started and that still runs."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("STAND_IN_CLOUD") == str(self.folder):
                    found.append(process)
        return found

    def runtimes(self):
        return [(host / "runtime").read_text().strip() for host in self.hosts]

    def __exit__(self, *_):
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
