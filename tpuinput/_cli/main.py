"""Picks the command, parses its flags, and turns errors into exit codes."""

import importlib
import os
import re
import sys
import warnings
from collections.abc import Sequence
from types import ModuleType

from absl import flags

from tpuinput import __version__
from tpuinput._cli.output import show_help
from tpuinput._console import UsageError, tell
from tpuinput._launch.credentials import hidden
from tpuinput._launch.host import LaunchError
from tpuinput._spec.checks import suggest
from tpuinput._spec.errors import Error
from tpuinput._storage import retries
from tpuinput._train.stopping import StoppedError

_COMMANDS = {
    "plan": ("CONFIG", "Shows how the batch and the tables are split over a TPU."),
    "vocabulary": ("CONFIG FILE...", "Counts the values, and writes the vocabulary files."),
    "statistics": ("CONFIG FILE...", "Measures means, deviations and quantiles, and writes them."),
    "prepare": ("CONFIG FILE...", "Parses and shuffles the data once, for faster training."),
    "profile": ("CONFIG FILE...", "Checks and measures every row, and fits the limits."),
    "check": ("CONFIG", "Says whether the job is ready to launch."),
    "train": ("CONFIG [FILE...]", "Trains, evaluates, scores and exports a ranking model."),
    "launch": ("[CONFIG FILE...]", "Runs train on a TPU VM, on GKE, or as local processes."),
}
_ABOUT = "Checks your data, packs it for the embedding hardware of TPUs, and trains a model on it."
_NOTES = """\
CONFIG is a TOML file that names the tables and features. Each FILE is a path, a glob or a folder.
Any path except that of --model may also be a URI, such as gs://BUCKET/data. Only train and launch
need TensorFlow or JAX. `python -m tpuinput` is the same program, and --version prints the release.

A flag takes its value as --flag=VALUE or --flag VALUE. A switch, such as --json, takes none.
Results go to standard output, and progress and messages to standard error.

Exit codes: 0 for success, 1 for bad input or a failed check, 2 for a wrong command line.

Example:
  tpuinput plan configs/movielens.toml
  tpuinput profile configs/movielens.toml ratings.csv --out=limits.json
  tpuinput check configs/movielens.toml --limits=limits.json"""
_HELP = ("-h", "--help", "--helpfull", "--helpshort")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command. Returns 0; 1 for bad input; 2 for wrong flags; or 143 after SIGTERM."""
    if sys.stdout is None:  # It was closed, as by `>&-`, and its number must not go to a data file.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        sys.stdout = os.fdopen(1, "w")
    try:
        with warnings.catch_warnings(), retries.ended_by_ctrl_c():
            warnings.showwarning = lambda message, *_, **__: tell(f"warning: {message}")
            code = _run(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
        return code
    except (Error, UsageError, LaunchError) as error:
        tell(f"error: {hidden(str(error))}")  # It may quote a URI that was put in the wrong place.
        return 1 if isinstance(error, Error) else error.status
    except StoppedError as stopped:
        tell(str(stopped))
        return stopped.status
    except KeyboardInterrupt:
        tell("interrupted")
        return 130
    except BrokenPipeError:  # As after `| head`.
        _drop_output()
        return 141
    except OSError as error:  # Such as a full disk under standard output.
        _drop_output()
        tell(f"error: {error}")
        return 1


def _drop_output() -> None:
    # Python flushes once more at exit, and that must not fail too.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _run(args: list[str]) -> int:
    lines = [f"  tpuinput {name:11}{usage:17}{does}" for name, (usage, does) in _COMMANDS.items()]
    overview = "\n".join(["Usage:", *lines, "`tpuinput COMMAND --help` describes a command."])
    if args[:1] == ["--version"]:
        print(f"tpuinput {__version__}")
        return 0
    if args and args[0] in (*_HELP, "help"):
        print(_ABOUT, overview, _NOTES, sep="\n\n")
        return 0
    if not args or args[0] not in _COMMANDS:
        wrong = f'There is no command "{args[0]}".{suggest(args[0], _COMMANDS)}' if args else ""
        raise UsageError(f"{wrong or 'Give a command.'}\n{overview}")

    name, (operands, _) = args[0], _COMMANDS[args[0]]
    command, options = command_of(name)
    if "runner" in options and "--" in args and any(arg.startswith("--runner") for arg in args):
        args, options["beam_flags"].value = args[: args.index("--")], args[args.index("--") + 1 :]
    usage = f"Usage: tpuinput {name} {operands} [flags]"
    if any(arg in _HELP for arg in args):
        show_help(usage, command.HELP, options)
        return 0
    try:
        end = args.index("--") if "--" in args else len(args)
        paths = options([name, *map(_with_underscores, args[1:end]), *args[end:]])[1:]
    except flags.Error as error:
        raise UsageError(f"{error}\n{usage}") from None
    required = operands.partition("[")[0].split()
    if len(paths) < len(required) or (len(paths) > 1 and "..." not in operands):
        raise UsageError(f"{name} takes {operands}, and was given {len(paths)} paths.\n{usage}")
    code: int = command.run(options, *paths)
    return code


def command_of(name: str) -> tuple[ModuleType, flags.FlagValues]:
    # Not absl's global flags: a program that calls `main` may have flags of these names.
    options = flags.FlagValues()
    what = "The TPU type, such as v5p-32 or v6e-16. Default: the config's."
    flags.DEFINE_string("tpu", None, what, options)
    for key, what in {
        "global_batch_size": "The rows of one step, over all hosts. Default: the config's.",
        "num_hosts": "The number of hosts, for a TPU type that comes in several, such as v6e-8. "
        "Default: the config's, or else the usual number.",
    }.items():
        flags.DEFINE_integer(key, None, what, flag_values=options)
    flags.DEFINE_bool("json", False, "Prints the result as JSON.", options)
    # Imported one at a time, so that `check` does not wait for what `profile` needs.
    command = importlib.import_module(f"tpuinput._cli.{name}")
    command.define_flags(options)
    return command, options


def _with_underscores(arg: str) -> str:
    return re.sub(r"(?<=^--)\w[\w-]*", lambda name: name[0].replace("-", "_"), arg)
