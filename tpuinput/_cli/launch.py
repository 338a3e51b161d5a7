"""`tpuinput launch`: runs `tpuinput train` on a TPU VM, on GKE, or as several processes here."""

import dataclasses
import re

from absl import flags

from tpuinput._cli import train
from tpuinput._cli.output import CommandHelp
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
HELP = CommandHelp(
    about="""
Checks a job, and runs `tpuinput train` on a TPU VM, on GKE, or as several processes here.

  On a TPU VM   Give --tpu_name and --zone. It copies the config, the files that the config names,
                --limits and --model's code to every host with gcloud, and trains there. The data
                and --model_dir are URIs, or paths on the hosts from the home folder. Quote globs.
  --local=N     Starts N workers on this machine, which behave as N hosts do.
  --jobset      Prints a Kubernetes JobSet for `kubectl apply`, which trains with JAX on GKE.

In a checkout, scripts/launch_tpu is the same, and scripts/launch_local N is --local=N.
""",
    groups={
        "For a TPU VM": "tpu_name zone project install dry_run detach stop remote_dir python "
        "internal_ip",
        "For --local": "local",
        "For --jobset": "jobset image name namespace service_account spot reservation topology "
        "max_restarts volume secret node_selector label in_pod",
        "For a TPU VM and --jobset": "tpu limits skip_rehearsal env start_timeout",
        "For all three": "stop_timeout",
        **train.GROUPS,
    },
    notes="""
A launch sets --strategy itself. With --local and --framework=jax, --rehearse, --tpu and --limits
make the workers stand for that TPU's hosts. Run --predict and --export with `tpuinput train`.

Exit codes: 0 for success, 1 for bad input or a host that fails, 2 for a wrong command line, 130
after Ctrl-C, 143 after SIGTERM. Otherwise a launch exits with the code of the trainer, or of the
first worker that fails. On a TPU VM, Ctrl-C, SIGTERM and --stop all let the trainer save first.

The pods of a JobSet exit with these codes, and every restart resumes from the newest checkpoint:
  0       Training has ended, and the JobSet completes.
  143     SIGTERM, as at a preemption. The hosts have saved, and the JobSet restarts with no limit.
  2       A wrong flag, config or data file, a bucket that refuses, or a loss that is not finite.
          The JobSet fails at once.
  75      Storage keeps failing, as with 503. The JobSet restarts up to --max_restarts times.
  other   A crash or a lost host. The JobSet restarts up to --max_restarts times.
""",
    example=r"""
tpuinput launch --local=2 configs/movielens.toml ratings.csv --holdout=0.2
tpuinput launch configs/movielens.toml gs://BUCKET/ratings.csv --model_dir=gs://BUCKET/run \
  --tpu=v5p-8 --tpu_name=NAME --zone=ZONE --install --skip_rehearsal --dry_run
tpuinput launch configs/movielens.toml gs://BUCKET/ratings.csv --model_dir=gs://BUCKET/run \
  --tpu=v6e-16 --jobset --image=IMAGE --skip_rehearsal > job.yaml
""",
)
_SWITCHES = {
    "install": "First builds an environment on every host, with Python 3.12, the framework and "
    "this copy of tpuinput. Pass it the first time, and after tpuinput or --framework changes. "
    "With no CONFIG, it does only that.",
    "dry_run": "Checks the job and prints the gcloud commands, quoted for Bash, but runs none. "
    "ADDRESSES stands for a pod's hosts, and a URI's credentials are left out.",
    "detach": "Returns once training starts, which then logs to REMOTE_DIR/train.log. Without it, "
    "the trainer saves and stops if the connection is lost.",
    "stop": "Has the trainer save, and ends the launch that is running in --remote_dir. Give it no "
    "CONFIG or FILE.",
    "internal_ip": "Reaches the hosts by their internal IP addresses.",
    "skip_rehearsal": "Does not trace the steps for the TPU on this machine first. The trace needs "
    "the framework's extra, and no data.",
    "jobset": "Writes the YAML to standard output, or nothing if a check fails. It opens no data "
    "file and contacts no cluster. It needs JobSet 0.10.1 or later, and a --model_dir in a "
    "bucket or on a --volume. It supports v4, v5e, v5p, v6e and TPU7x, and is the only launch for "
    "TPU7x.",
    "spot": "Selects Spot VMs. They give a pod only about 15 seconds to save, so lower "
    "--checkpoint_every.",
    "in_pod": "What the JobSet's pods run, and not for use by hand: `tpuinput train` with the exit "
    "codes below.",
}
_TEXTS = {
    "local": f"The number of workers, 1 to {_MAX_WORKERS}. They talk over loopback, and other "
    "machines cannot connect. If one fails, the others are ended.",
    "image": "Required. The container image, built from tpuinput's Dockerfile.",
    "name": "The JobSet's name, of a-z, 0-9 and -. It may have 47 characters, less one for each "
    "further digit of the last host's number. Default: train-, the last part of --model_dir, and "
    "a hash.",
    "namespace": "The JobSet's Kubernetes namespace. Default: kubectl's.",
    "service_account": "The pods' Kubernetes service account, which needs rights to the buckets. "
    "Default: the namespace's.",
    "reservation": "Selects the nodes of the reservation with this name.",
    "topology": "The node pool's grid of chips, such as 4x4x16. Default: the most compact.",
}
_REPEATED = {
    "env": "NAME=VALUE, an environment variable for the trainer and a pod's TensorFlow servers. "
    "--jobset refuses a name that looks like a credential; use --secret.",
    "volume": "CLAIM:/FOLDER mounts a PersistentVolumeClaim in every pod. Several hosts need "
    "shared storage, such as Filestore.",
    "secret": "A Kubernetes Secret, whose keys become environment variables.",
    "node_selector": "KEY=VALUE, another label that the nodes must have.",
    "label": "KEY=VALUE, a label for the JobSet, such as kueue.x-k8s.io/queue-name=QUEUE.",
}
# These flags of the trainer mean something a little different to a launch.
_OF_TRAINER = {
    "tpu_name": "Required. The TPU VM's name.",
    "zone": "Required. The TPU VM's zone.",
    "project": "The TPU VM's project. Default: gcloud's.",
    "framework": "What trains the model: tensorflow or jax. Default: tensorflow on a TPU VM, "
    "whatever --model_dir holds; jax with --jobset, which takes no other; and with --local, the "
    "checkpoint's, as in `tpuinput train`.",
}


def define_flags(options: flags.FlagValues) -> None:
    for name, what in _SWITCHES.items():
        flags.DEFINE_bool(name, False, what, options)
    for name, what in _TEXTS.items():
        flags.DEFINE_string(name, None, what, options)
    for name, what in _REPEATED.items():
        flags.DEFINE_multi_string(name, [], f"{what} Repeat the flag for more.", options)
    what = "The hosts' Python, which must have tpuinput. Default: that of --install, or python3."
    flags.DEFINE_string("python", "python3", what, options)
    what = "The hosts' folder for the job. It holds one environment, and runs one launch at a time."
    flags.DEFINE_string("remote_dir", "tpuinput-job", what, options)
    what = "The seconds that the hosts wait for each other, and for their servers, to start."
    flags.DEFINE_integer("start_timeout", 600, what, lower_bound=1, flag_values=options)
    what = (
        "The seconds that the trainer has to save when the launch is stopped, before it is killed. "
        "In a JobSet, it is the pods' grace period."
    )
    flags.DEFINE_integer("stop_timeout", 600, what, lower_bound=1, flag_values=options)
    what = "The most restarts after a crash. Restarts after a preemption are not counted."
    flags.DEFINE_integer("max_restarts", 3, what, 0, 2**31 - 1, options)
    train.define_flags(options)
    for name, what in _OF_TRAINER.items():
        options[name].help = what

    def require(name: str, pattern: str, must: str) -> None:
        def matches(value: str | list[str] | None) -> bool:
            texts = [value] if isinstance(value, str) else value or []
            return all(re.fullmatch(pattern, text, re.ASCII | re.DOTALL) for text in texts)

        flags.register_validator(name, matches, must, options)

    # Some versions of scp hand the remote path to a shell and some do not, so no quoting suits all.
    require("remote_dir", r"[\w./][\w./-]*", "may hold only letters, digits and _ . / -")
    require("env", r"[A-Za-z_]\w*=.*", "must be NAME=VALUE")
    require("tpu_name", r"\w[\w-]*", "may hold only letters, digits, _ and -")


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
