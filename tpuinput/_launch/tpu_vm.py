"""Checks a job, copies it to a TPU VM through gcloud, and runs the trainer there.

Every command runs with `--worker=all`. They make --remote_dir, copy the `host` package, the config,
the files that it names, the limits and the code of --model, and start `host.actions`. A file that
is given as a URI is not copied: this machine and the hosts each read it there. Data is never
copied.

For a pod, the launcher asks gcloud for the hosts' addresses, and refuses a slice whose number of
hosts is not that of --tpu. `host/hosting.py` says what the hosts do, and how a launch ends.
"""

import dataclasses
import secrets
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from tpuinput import SpecError, load_config
from tpuinput._console import UsageError, tell
from tpuinput._launch import gcloud, sources
from tpuinput._launch.gcloud import Command, TpuVm
from tpuinput._launch.host import LaunchError, folder
from tpuinput._launch.processes import on_signals
from tpuinput._model import user_model
from tpuinput._spec.topology import parse_tpu
from tpuinput._storage.places import Place
from tpuinput._train.job.job import Job
from tpuinput._train.job.loading import load_job
from tpuinput._train.job.options import TrainOptions
from tpuinput._train.main import trace


@dataclasses.dataclass(frozen=True)
class LaunchOptions:
    """The flags for a TPU VM. `_cli/launch.py` says what each one means."""

    dry_run: bool
    detach: bool
    internal_ip: bool
    install: bool
    skip_rehearsal: bool
    stop: bool
    python: str | None
    start_timeout: int
    stop_timeout: int
    remote_dir: str
    env: list[str]


def launch_on_tpu_vm(options: LaunchOptions, training: TrainOptions, paths: Sequence[str]) -> None:
    """Prints or runs the commands. `paths` are CONFIG FILE..."""
    _refuse_tpu7x(training.tpu, paths)
    if not training.tpu_name or not training.zone:
        raise UsageError(
            "Name the TPU VM with --tpu_name and --zone, or pass --jobset or --local=N."
        )
    if options.install and options.python:
        raise UsageError("--install brings its own Python. Leave out --python.")
    if options.stop and (options.install or paths):
        raise UsageError("--stop starts nothing. Give it no config, files or --install.")
    if not (paths or options.stop or options.install):
        raise UsageError("Give a config and at least one data file.")
    machine = TpuVm(training.tpu_name, training.zone, training.project, options.internal_ip)
    launch = _Launch(options, training.framework, machine)
    if options.stop:
        commands = [launch.on_hosts("stop")]
    elif not paths:
        commands = launch.preparation([])
    else:
        training.refuse_serving()
        # The hosts are set up for this framework, so their trainer may not choose another.
        training = training.with_strategy("tpu").with_framework(training.framework)
        job = load_job(training, paths[0], paths[1:])
        if not options.skip_rehearsal:
            trace(job)
        commands = launch.of_job(job, paths[0])
    launch.carry_out(commands)


class _Launch:
    def __init__(self, options: LaunchOptions, framework: str, machine: TpuVm) -> None:
        self._options, self._framework, self._machine = options, framework, machine
        self._root, self._which = options.remote_dir, f"--launch={secrets.token_hex(8)}"

    def of_job(self, job: Job, config: str) -> list[Command]:
        """Returns all the commands. For a pod, it first asks gcloud for the hosts."""
        options, limits = self._options, job.options.limits
        local = [Path(Place.of(one).path) for one in (config, *limits) if not _is_uri(one)]
        if _is_uri(config):
            sources.refuse_unseen_files(job, _is_uri)
        else:
            names = sources.files_beside(job, local[0].parent, _is_uri)
            local += sorted({local[0].parent / name.parts[0] for name in names})
        commands = self.preparation(local)
        for_host = self._identity() + [f"--python={options.python}"] * bool(options.python)
        for_host += [f"--env={pair}" for pair in options.env] + ["--detach"] * options.detach
        for_host.append(f"--stop_timeout={options.stop_timeout}")
        replaced = ["limits", "model"]
        if (num_hosts := job.plan.topology.num_hosts) > 1:
            if options.dry_run:
                print(gcloud.shown(self._machine.describe()))
                servers = ["ADDRESSES"]
            else:
                servers = self._machine.servers(job.tpu, num_hosts)
            for_host += [f"--tpu={job.tpu}", f"--servers={','.join(servers)}"]
            for_host.append(f"--start_timeout={options.start_timeout}")
            replaced.append("tpu_name")
        for_trainer = job.options.as_arguments(without=replaced)
        for_trainer += [f"--limits={self._on_host(place)}" for place in limits]
        if job.options.model:
            location = user_model.locate(job.options.model)
            commands += self._model_copies(location)
            module = f"{self._root}/{folder.MODEL}/{location.module}"
            for_trainer.append(f"--model={module}:{location.name}")
        paths = [self._on_host(config), *job.files]
        return [*commands, self.on_hosts("train", *for_host, "--", *for_trainer, "--", *paths)]

    def preparation(self, files: list[Path]) -> list[Command]:
        """Returns the commands that make the folder, fill it, and with --install build there."""
        state, source = f"{self._root}/{folder.STATE}", f"{self._root}/{folder.SOURCE}"
        machine, install = self._machine, self._options.install
        make = f"rm -rf {source} && mkdir -p {source}" if install else f"mkdir -p {state}"
        commands = [machine.ssh(make), machine.scp([sources.HOST_CODE], state)]
        if files:
            commands.append(machine.scp(files, self._root))
        if install:
            commands.append(machine.scp(sources.project_files(), source))
            commands.append(self.on_hosts("install", *self._identity()))
        return commands

    def _on_host(self, place: str) -> str:
        return place if _is_uri(place) else f"{self._root}/{Place.of(place).name}"

    def _model_copies(self, location: user_model.ModelLocation) -> list[Command]:
        target = f"{self._root}/{folder.MODEL}"
        by_folder: dict[str, list[Path]] = {}
        for file in sources.model_files(location):
            below = file.parent.relative_to(location.folder).parts
            by_folder.setdefault("/".join([target, *below]), []).append(file)
        clear = self._machine.ssh(f"rm -rf {target} && mkdir -p {shlex.join(by_folder)}")
        return [clear, *(self._machine.scp(files, path) for path, files in by_folder.items())]

    def _identity(self) -> list[str]:
        """Returns the arguments that tell a host which launch this is, and of what code."""
        digest = sources.digest(self._framework)
        return [self._which, f"--digest={digest}", f"--framework={self._framework}"]

    def on_hosts(self, *arguments: str) -> Command:
        """Returns the command that runs `host.actions` on every host."""
        code = f"{self._root}/{folder.STATE}/{sources.HOST_CODE.name}"
        return self._machine.ssh(shlex.join(["python3", code, *arguments]))

    def carry_out(self, commands: list[Command]) -> None:
        """Prints or runs the commands. If one is cut short, has the hosts end this launch."""
        if self._options.dry_run:
            print("\n".join(map(gcloud.shown, commands)))
            return
        on_signals(lambda number: sys.exit(128 + number))  # It unwinds, and so cleans up.
        for command in commands:
            if any(self._which in word for word in command):
                # The hosts also notice a lost connection, but ssh can outlive its gcloud.
                gcloud.run(command, before_ending=self._stop)
            else:
                gcloud.run(command)

    def _stop(self) -> None:
        """Waits until the trainer has saved, and every host has cleaned up."""
        try:
            gcloud.run(self.on_hosts("stop", self._which))
        except LaunchError:
            tell("error: Not every host confirmed that it stopped. Run `tpuinput launch --stop`.")


def _is_uri(place: str) -> bool:
    return not Place.of(place).is_local


def _refuse_tpu7x(tpu: str | None, paths: Sequence[str]) -> None:
    tpu = tpu or (load_config(paths[0]).tpu if paths else None)
    if tpu and parse_tpu(tpu)[0].name == "tpu7x":
        raise SpecError(
            f"`gcloud compute tpus tpu-vm` does not offer {tpu}. Launch it on GKE, with --jobset "
            "--image=IMAGE in place of --tpu_name and --zone."
        )
