"""`tpuinput launch`: runs `tpuinput train` on a TPU VM, on GKE, or as several processes here."""

import dataclasses
import re

from absl import flags

from tpuinput._cli import train
from tpuinput._console import UsageError
from tpuinput._launch.gke.jobset import print_jobset
from tpuinput._launch.gke.options import JobSetOptions
from tpuinput._launch.gke.pod import run_in_pod
from tpuinput._launch.local import launch_local
from tpuinput._launch.tpu_vm import LaunchOptions, launch_on_tpu_vm

_MAX_WORKERS = 64
_TPU_VM = "a TPU VM"
# Each kind of launch, and the flags that it takes besides the trainer's.
_FLAGS_OF = {
    _TPU_VM: [field.name for field in dataclasses.fields(LaunchOptions)],
    "--jobset": [field.name for field in dataclasses.fields(JobSetOptions)],
    "--local": ["stop_timeout"],
    "--in_pod": [],
}


def define_flags(options: flags.FlagValues) -> None:
    what = "Runs so many worker processes on this machine, and uses no TPU VM."
    flags.DEFINE_string("local", None, what, options)
    for name, what in {
        "install": "First makes an environment on every host, with this copy of tpuinput.",
        "dry_run": "Checks the job and prints the commands, but runs none.",
        "detach": "Returns once training starts. It logs to REMOTE_DIR/train.log.",
        "stop": "Ends the launch that is running in REMOTE_DIR, and starts none.",
        "skip_rehearsal": "Does not trace the job here before it starts.",
        "internal_ip": "Reaches the hosts by their internal addresses.",
    }.items():
        flags.DEFINE_bool(name, False, what, options)
    what = "The hosts' Python that has tpuinput. That of --install outranks the default."
    flags.DEFINE_string("python", "python3", what, options)
    what = "Seconds that the hosts of a pod wait for each other."
    flags.DEFINE_integer("start_timeout", 600, what, lower_bound=1, flag_values=options)
    what = "Seconds that the trainer has to save when the launch is stopped, before it is killed."
    flags.DEFINE_integer("stop_timeout", 600, what, lower_bound=1, flag_values=options)
    flags.DEFINE_string("remote_dir", "tpuinput-job", "The hosts' folder for the job.", options)
    what = "NAME=VALUE, to set for the trainer and a pod's servers. Repeat the flag for more."
    flags.DEFINE_multi_string("env", [], what, options)
    _define_jobset_flags(options)
    train.define_flags(options)

    def require(name: str, pattern: str, must: str) -> None:
        def matches(value: str | list[str] | None) -> bool:
            texts = [value] if isinstance(value, str) else value or []
            return all(re.fullmatch(pattern, text, re.ASCII | re.DOTALL) for text in texts)

        flags.register_validator(name, matches, must, options)

    # Some versions of scp hand the remote path to a shell and some do not, so no quoting suits all.
    require("remote_dir", r"[\w./][\w./-]*", "may hold only letters, digits and _ . / -")
    require("env", r"[A-Za-z_]\w*=.*", "must be NAME=VALUE")
    require("tpu_name", r"\w[\w-]*", "may hold only letters, digits, _ and -")


def _define_jobset_flags(options: flags.FlagValues) -> None:
    for name, what in {
        "jobset": "Checks the job and prints a JobSet for GKE, and uses no TPU VM.",
        "in_pod": "What a JobSet's pods run: train, with exit codes for its failure policy.",
        "spot": "For --jobset: runs on Spot VMs.",
    }.items():
        flags.DEFINE_bool(name, False, what, options)
    for name, what in {
        "image": "the container image, built from tpuinput's Dockerfile.",
        "name": "its name. By default it follows from --model_dir.",
        "namespace": "its namespace, in place of kubectl's.",
        "service_account": "the Kubernetes service account that has rights to the buckets.",
        "reservation": "the reservation that the nodes come from.",
        "topology": "the node pool's grid of chips, such as 4x4x16, if not the most compact.",
    }.items():
        flags.DEFINE_string(name, None, f"For --jobset: {what}", options)
    for name, what in {
        "node_selector": "KEY=VALUE, another label that the nodes must have.",
        "label": "KEY=VALUE, a label for the JobSet, such as Kueue's queue.",
        "volume": "CLAIM:/FOLDER, a PersistentVolumeClaim to mount in every pod.",
        "secret": "a Kubernetes Secret whose keys become the pods' variables.",
    }.items():
        what = f"For --jobset: {what} Repeat the flag for more."
        flags.DEFINE_multi_string(name, [], what, options)
    what = "For --jobset: restarts after a crash. Those after a preemption are not counted."
    flags.DEFINE_integer("max_restarts", 3, what, 0, 2**31 - 1, options)


def run(options: flags.FlagValues, *paths: str) -> int:
    training, kind = train.train_options(options), _kind_of_launch(options)
    values = {name: options[name].value for name in _FLAGS_OF[kind]}
    if training.rehearse and kind in (_TPU_VM, "--jobset"):
        raise UsageError("--rehearse needs no TPU. Give it to `tpuinput train`.")
    if kind == _TPU_VM:
        values["python"] = options.python if options["python"].present else None
        launch_on_tpu_vm(LaunchOptions(**values), training, paths)
        return 0
    if kind == "--local" and not (
        options.local.isdecimal() and 0 < int(options.local) <= _MAX_WORKERS
    ):
        raise UsageError(f'Give the number of workers, 1 to {_MAX_WORKERS}, not "{options.local}".')
    if not paths:
        raise UsageError("Give a config and at least one data file.")
    if kind == "--local":
        return launch_local(int(options.local), training, paths[0], paths[1:], **values)
    if kind == "--in_pod":
        return run_in_pod(training, paths[0], paths[1:])
    print_jobset(JobSetOptions(**values), training, paths[0], paths[1:])
    return 0


def _kind_of_launch(options: flags.FlagValues) -> str:
    """Returns a key of `_FLAGS_OF`, and refuses the flags of the other kinds."""
    asked = {
        "--local": options.local is not None,
        "--jobset": options.jobset,
        "--in_pod": options.in_pod,
    }
    kinds = [flag for flag in asked if asked[flag]]
    if len(kinds) > 1:
        raise UsageError(f"Give {kinds[0]} or {kinds[1]}, not both.")
    kind = kinds[0] if kinds else _TPU_VM
    for other, names in _FLAGS_OF.items():
        for name in names:
            if options[name].present and name not in _FLAGS_OF[kind]:
                remedy = f"Leave it or {kind} out." if kinds else f"Add {other}, or leave it out."
                raise UsageError(f"--{name} is for {other}. {remedy}")
    return kind
