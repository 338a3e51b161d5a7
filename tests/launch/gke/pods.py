"""Runs a printed JobSet's pods as local processes. Only the chips, names and mounts are faked."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

from tests.launch.cloud import free_ports, wait_until

# The cores of a chip and the SparseCores of a core, by the nodes' label.
CHIPS = {"tpu-v5p-slice": (1, 4), "tpu-v6e-slice": (1, 2), "tpu7x": (2, 2)}
# The trainer finds the emulator's devices where it looks for a TPU's.
HARDWARE = """
from tpuinput import Topology
from tpuinput._train.jax import devices
devices.live = lambda job: devices.standing_in(Topology({}, {}, {}))
"""
# A sitecustomize module. The pod's first process runs as it is.
IN_THE_TRAINER = 'import sys\nif "--multiprocessing-fork" in sys.orig_argv:\n    exec({!r})\n'


class Pods(contextlib.ExitStack):
    """`claims` gives each PersistentVolumeClaim's folder. Each trainer first runs `prelude`."""

    def __init__(self, printed, folder, claims, prelude="", with_chips=True):
        super().__init__()
        self.printed, self.folder, self._mounts = printed, folder, {}
        self.count = printed.job["parallelism"]
        folder.mkdir()
        volumes = {volume["name"]: volume for volume in printed.pod.get("volumes", [])}
        for mount in printed.container.get("volumeMounts", []):
            volume = volumes[mount["name"]]
            if "configMap" in volume:
                source = self._project(printed.files(volume), folder / mount["name"])
            else:
                source = claims[volume["persistentVolumeClaim"]["claimName"]]
            self._mounts[mount["mountPath"]] = str(source)
        cores, sparse = CHIPS[printed.pod["nodeSelector"]["cloud.google.com/gke-tpu-accelerator"]]
        cores *= int(printed.container["resources"]["limits"]["google.com/tpu"])
        hardware = HARDWARE.format(self.count, cores, sparse)
        (folder / "sitecustomize.py").write_text(
            IN_THE_TRAINER.format(hardware * with_chips + prelude)
        )

    @staticmethod
    def _project(files, folder):
        """As the kubelet does, it links each name to a hidden folder."""
        for path, content in files.items():
            (folder / "..data" / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / "..data" / path).write_bytes(content)
        for name in os.listdir(folder / "..data"):
            (folder / name).symlink_to(Path("..data", name))
        return folder

    def start(self):
        """Starts every pod anew, each in an empty folder of its own."""
        (port,) = free_ports(1)
        names = "|".join(map(re.escape, map(self.printed.host_name, range(self.count))))

        def local(text):
            for path, source in self._mounts.items():
                text = re.sub(rf"(^|=){re.escape(path)}(?=/|$)", rf"\g<1>{source}", text)
            return re.sub(rf"^({names}):\d+$", f"127.0.0.1:{port}", text)

        image = os.environ | {"PYTHONPATH": str(self.folder), "JAX_PLATFORMS": "cpu"}
        image["PATH"] = os.path.dirname(sys.executable)
        self.processes = []
        for index in range(self.count):
            variables = {name: local(text) for name, text in self.printed.variables(index).items()}
            address = variables.get("JAX_COORDINATOR_ADDRESS", "127.0.0.1")
            assert address.startswith("127.0.0.1"), "no pod has that name"
            (home := self.folder / f"pod-{port}-{index}").mkdir()
            with (self.folder / f"{index}.log").open("w") as log:
                process = subprocess.Popen(
                    list(map(local, self.printed.command(index))),
                    env=image | variables,
                    cwd=home,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            self.processes.append(process)
            self.callback(self.kill, process)

    def kill(self, process):
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    def log(self, index=0):
        return (self.folder / f"{index}.log").read_text()

    def wait_for(self, text, index=0):
        wait_until(lambda: text in self.log(index) or self.statuses() != [None] * self.count, 600)
        assert text in self.log(index), [self.log(index) for index in range(self.count)]

    def statuses(self):
        polled = [process.poll() for process in self.processes]
        return [status and (128 - status if status < 0 else status) for status in polled]

    def outcome(self):
        """Waits for the Job to end. Returns "Completed", or what JobSet then does."""
        wait_until(lambda: any(self.statuses()) or None not in self.statuses(), 600)
        first = next(filter(None, self.statuses()), 0)
        for process in self.processes:  # A Job that has failed deletes its pods.
            process.terminate()
        wait_until(lambda: None not in self.statuses(), 600)
        return self.printed.action(*self.printed.job_failure(first)) if first else "Completed"
