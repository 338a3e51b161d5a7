"""Makes, shows and runs the `gcloud compute tpus tpu-vm` commands."""

import json
import os
import shlex
import shutil
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from tpuinput import Error, SpecError
from tpuinput._console import tell
from tpuinput._launch import credentials
from tpuinput._launch.host import LaunchError
from tpuinput._launch.host.watch import exit_status
from tpuinput._launch.processes import end

Command = list[str]
_PREFIX = ("gcloud", "compute", "tpus", "tpu-vm")
_SERVER_PORT = 8470
_GRACE_SECONDS = 5
_KEY_ADVICE = (
    " To copy to several hosts, it needs its key in ssh-agent. If it says so above, run "
    "`ssh-add ~/.ssh/google_compute_engine`, and launch again."
)


class TpuVm(NamedTuple):
    name: str
    zone: str
    project: str | None
    internal_ip: bool

    def ssh(self, line: str) -> Command:
        """Returns the command that runs a line of shell on every host."""
        return self._on_hosts("ssh", self.name, f"--command={line}")

    def scp(self, paths: Sequence[Path], folder: str) -> Command:
        """Returns the command that copies files and folders to every host."""
        names, whole = [path.name for path in paths], [str(path.absolute()) for path in paths]
        for name, path in zip(names, whole, strict=True):
            if ":" in path:
                raise Error(f'gcloud takes the ":" in "{path}" to mark a host. Move or rename it.')
            if names.count(name) > 1:
                raise Error(f'Two files named "{name}" would go into one folder. Rename one.')
        return self._on_hosts("scp", *whole, f"{self.name}:{folder}", "--recurse")

    def describe(self) -> Command:
        return self._command("describe", self.name, "--format=json")

    def servers(self, tpu: str, num_hosts: int) -> list[str]:
        """Returns each host's ADDRESS:PORT, in the order of the workers."""
        description = run(self.describe(), capture=True)
        try:
            node = json.loads(description)
            found = [
                f"{endpoint['ipAddress']}:{endpoint.get('port') or _SERVER_PORT}"
                for endpoint in node["networkEndpoints"]
            ]
        except (KeyError, TypeError, ValueError):
            raise Error(
                f"gcloud gives no addresses for {self.name}. Wait until its state is READY."
            ) from None
        if len(found) != num_hosts:
            raise SpecError(
                f"{tpu} has {num_hosts} hosts, but {self.name} has {len(found)}. Give its type "
                f"with --tpu={node.get('acceleratorType', 'TYPE')}."
            )
        return found

    def _on_hosts(self, verb: str, *arguments: str) -> Command:
        internal = ["--internal-ip"] * self.internal_ip
        return self._command(verb, *arguments, "--worker=all", *internal)

    def _command(self, verb: str, *arguments: str) -> Command:
        command = [*_PREFIX, verb, *arguments, f"--zone={self.zone}"]
        return [*command, f"--project={self.project}"] if self.project else command


def shown(command: Command) -> str:
    """Returns one line that Bash reads as this command, with no control character or credential."""
    return " ".join(_quoted(credentials.hidden(word)) for word in command)


def _quoted(word: str) -> str:
    if word.isprintable():
        return shlex.quote(word)
    parts = (
        char
        if char.isprintable() and char not in "'\\"
        else "".join(f"\\x{byte:02x}" for byte in os.fsencode(char))
        for char in word
    )
    return f"$'{''.join(parts)}'"


def run(
    command: Command, *, capture: bool = False, before_ending: Callable[[], None] = lambda: None
) -> bytes:
    """Runs a command, which must succeed. It is ended if this process is interrupted.

    `before_ending` is called if it fails or is interrupted, while its output can still be seen.
    """
    if shutil.which("gcloud") is None:
        raise Error("gcloud is not on PATH. Install the Google Cloud CLI.")
    tell(f"+ {shown(command)}")
    process = subprocess.Popen(command, stdout=subprocess.PIPE if capture else None)
    try:
        output = process.communicate()[0]
    finally:
        try:
            if process.returncode != 0:
                before_ending()
        finally:
            end([process], _GRACE_SECONDS)
    if status := process.returncode:
        advice = _KEY_ADVICE if command[: len(_PREFIX) + 1] == [*_PREFIX, "scp"] else ""
        raise LaunchError(f"gcloud exited with {status}.{advice}", exit_status(status))
    return output
