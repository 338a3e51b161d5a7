"""Picks the command, parses its flags, and turns errors into exit codes."""

import importlib
import os
import re
import sys
import textwrap
import warnings
from collections.abc import Sequence
from types import ModuleType

from absl import flags

from tpuinput import __version__
from tpuinput._cli.output import WIDTH
from tpuinput._console import UsageError, tell
from tpuinput._launch.credentials import hidden
from tpuinput._launch.host import LaunchError
from tpuinput._spec.checks import suggest
from tpuinput._spec.errors import Error
from tpuinput._storage import retries
from tpuinput._train.stopping import StoppedError

_COMMANDS = {
    "plan": ("CONFIG", "Shows how the batch splits, the stacks, and memory a chip."),
    "vocabulary": ("CONFIG FILE...", "Counts the values, and writes the vocabulary files."),
    "statistics": ("CONFIG FILE...", "Measures means, deviations and quantiles, and writes them."),
    "prepare": ("CONFIG FILE...", "Writes shuffled shards of ids, with their config and limits."),
    "profile": ("CONFIG FILE...", "Reads, checks and measures every row, and fits limits."),
    "check": ("CONFIG", "Says whether the job is fit to launch."),
    "train": ("CONFIG [FILE...]", "Trains, evaluates, scores and exports a ranking model."),
    "launch": ("[CONFIG FILE...]", "Runs train on a TPU VM or here, or prints a JobSet."),
}
_HELP = ("-h", "--help", "--helpfull", "--helpshort")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command. Returns 0; 1 for bad input; 2 for a wrong call; or 143 after SIGTERM."""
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
    overview = "\n".join(["Usage:", *lines, "`tpuinput COMMAND --help` lists a command's flags."])
    if args[:1] == ["--version"]:
        print(f"tpuinput {__version__}")
        return 0
    if args and args[0] in (*_HELP, "help"):
        print(f"Checks, splits and packs embedding input for TPUs.\n\n{overview}")
        return 0
    if not args or args[0] not in _COMMANDS:
        wrong = f'There is no command "{args[0]}".{suggest(args[0], _COMMANDS)}' if args else ""
        raise UsageError(f"{wrong or 'Give a command.'}\n{overview}")

    name, (operands, does) = args[0], _COMMANDS[args[0]]
    command, options = command_of(name)
    if "runner" in options and "--" in args and any(arg.startswith("--runner") for arg in args):
        args, options["beam_flags"].value = args[: args.index("--")], args[args.index("--") + 1 :]
    usage = f"Usage: tpuinput {name} {operands} [flags]"
    if any(arg in _HELP for arg in args):
        described = [_described(options[key]) for key in options if options[key].help]
        print("\n".join([usage, "", does, "", *described]))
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
    flags.DEFINE_string("tpu", None, "A TPU such as v5p-32, in place of the config's.", options)
    for key, what in (
        ("global_batch_size", "The rows of one step, in place of the config's."),
        ("num_hosts", "The TPU's hosts, where its name allows several numbers."),
    ):
        flags.DEFINE_integer(key, None, what, flag_values=options)
    flags.DEFINE_bool("json", False, "Prints the result as JSON.", options)
    # Imported one at a time, so that `check` does not wait for what `profile` needs.
    command = importlib.import_module(f"tpuinput._cli.{name}")
    command.define_flags(options)
    return command, options


def _described(flag: flags.Flag) -> str:
    text = flag.help.partition(";\n")[0]  # absl adds its own words on a flag that repeats.
    if flag.default and "Default" not in text:
        text += f" Default {flag.default_unparsed}."
    return textwrap.fill(f"  --{flag.name:20}{text}", WIDTH, subsequent_indent=" " * 24)


def _with_underscores(arg: str) -> str:
    return re.sub(r"(?<=^--)\w[\w-]*", lambda name: name[0].replace("-", "_"), arg)
