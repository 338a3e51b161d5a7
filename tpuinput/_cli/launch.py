"""`tpuinput launch`: runs `tpuinput train` on a TPU VM, or as several processes here."""

import dataclasses
import re

from absl import flags

from tpuinput._cli import train
from tpuinput._console import UsageError
from tpuinput._launch.local import launch_local
from tpuinput._launch.tpu_vm import LaunchOptions, launch_on_tpu_vm

_MAX_WORKERS = 64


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


def run(options: flags.FlagValues, *paths: str) -> int:
    training = train.train_options(options)
    values = {field.name: options[field.name].value for field in dataclasses.fields(LaunchOptions)}
    if options.local is None:
        values["python"] = options.python if options["python"].present else None
        launch_on_tpu_vm(LaunchOptions(**values), training, paths)
        return 0
    if not options.local.isdecimal() or not 0 < int(options.local) <= _MAX_WORKERS:
        raise UsageError(f'Give the number of workers, 1 to {_MAX_WORKERS}, not "{options.local}".')
    stop_timeout = values.pop("stop_timeout")
    if misplaced := [name for name in values if options[name].present]:
        raise UsageError(f"--{misplaced[0]} is for a TPU VM. Leave it or --local out.")
    if not paths:
        raise UsageError("Give a config and at least one data file.")
    return launch_local(int(options.local), training, paths[0], paths[1:], stop_timeout)
