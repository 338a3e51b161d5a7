"""The flags of `train.py`, and how the three scripts talk to their user."""

import math
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from absl import app, flags, logging

import tpuinput

FLAGS = flags.FLAGS

flags.DEFINE_enum("framework", "tensorflow", ["tensorflow", "jax"], "What the model is built in.")
flags.DEFINE_enum(
    "strategy",
    "one_device",
    ["one_device", "mirrored", "multi_worker", "tpu"],
    "Where to run. multi_worker reads its cluster from the environment.",
)
flags.DEFINE_integer(
    "replicas",
    None,
    "For mirrored: the GPUs to use (default: all), or with no GPU the CPU replicas (default: 2).",
    lower_bound=1,
    upper_bound=256,
)
flags.DEFINE_string("tpu", None, "For tpu: the type, such as v5p-8. Default: the config's.")
flags.DEFINE_string("tpu_name", None, "For tpu: the TPU VM's name. Several hosts need it.")
flags.DEFINE_string("zone", None, "For tpu: the TPU VM's zone.")
flags.DEFINE_string("project", None, "For tpu: the TPU VM's project.")
flags.DEFINE_multi_string("limits", [], "For tpu: a limits file from `tpuinput profile`.")

flags.DEFINE_bool(
    "rehearse",
    False,
    "With no TPU: trace the job for --tpu, then train on CPUs from the input that it would get.",
)

flags.DEFINE_multi_string("eval_files", [], "A file or pattern to evaluate on.")
flags.DEFINE_float(
    "holdout", 0.0, "The share of the rows to keep out of training and evaluate on, such as 0.2."
)
flags.DEFINE_bool("eval_only", False, "Evaluate the newest checkpoint, and do not train.")
flags.DEFINE_bool(
    "eval_each_epoch", True, "With --model_dir: evaluate after each epoch, for TensorBoard."
)
flags.DEFINE_integer(
    "global_batch_size", None, "The rows of one step. Default: the config's.", lower_bound=1
)
flags.DEFINE_integer("epochs", 3, "Passes over the training rows.", lower_bound=1)
flags.DEFINE_integer(
    "shuffle_buffer_size",
    None,
    "Shuffle only within windows of so many rows; 0 keeps the order. Default: mix all the files.",
    lower_bound=0,
)
flags.DEFINE_integer(
    "seed", 0, "Fixes the first weights and the shuffle.", lower_bound=0, upper_bound=2**30
)

flags.DEFINE_enum(
    "task",
    "auto",
    ["auto", "binary", "regression"],
    "What the label is. auto means binary if the first labels are all 0 or 1.",
)
flags.DEFINE_list("hidden_units", "64,32", "The widths of the dense layers, or a checkpoint's.")
flags.DEFINE_float("learning_rate", 0.05, "Adagrad's, for the tables and the dense layers.")

flags.DEFINE_string(
    "model_dir", None, "Where checkpoints go. A run resumes from the newest one there."
)
flags.DEFINE_integer(
    "checkpoint_every", 1000, "Steps between checkpoints. Each epoch ends in one.", lower_bound=1
)
flags.DEFINE_integer(
    "steps_per_call", 50, "Steps that run between two reports of progress.", lower_bound=1
)

flags.DEFINE_string(
    "warm_start", None, "An earlier run's --model_dir to start from. Tables may have grown since."
)
flags.DEFINE_enum(
    "trained_on",
    None,
    ["raw", "prepared", "other_rows"],
    "For --holdout, where a checkpoint does not record it: whether it was trained on raw files, on "
    "prepared data, or (for --warm_start) on none of these rows.",
)
flags.DEFINE_multi_string("predict", [], "A file or pattern to score. It needs no label.")
flags.DEFINE_string(
    "predictions", None, "The .csv or .parquet file for the scores. Default: standard output."
)
flags.DEFINE_string(
    "export", None, "A new folder for the tables, their vocabularies and the model to serve."
)

flags.register_validator("holdout", lambda share: 0 <= share < 1, "must be from 0 to under 1")
flags.register_validator("learning_rate", lambda rate: 0 < rate < math.inf, "must be above 0")
flags.register_validator(
    "hidden_units",
    lambda units: all(width.isdecimal() and 0 < int(width) <= 65_536 for width in units),
    "must be whole numbers from 1 to 65536, such as 64,32",
)


def given() -> list[str]:
    """Returns the flags of this module that the command line set, as arguments."""
    arguments = []
    for flag in FLAGS.get_flags_for_module(__name__):
        if not flag.present:
            continue
        if flag.boolean:
            arguments.append(flag.serialize())
        elif isinstance(flag, flags.MultiFlag):
            arguments += [f"--{flag.name}={value}" for value in flag.value]
        else:
            value = ",".join(flag.value) if isinstance(flag.value, list) else flag.value
            arguments.append(f"--{flag.name}={value}")
    return arguments


def say(text: str) -> None:
    """Writes a message to standard error. Control characters from users' data stay text."""
    safe = (char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)
    sys.stderr.write("".join(safe) + "\n")
    sys.stderr.flush()


def wrong_call(text: str) -> NoReturn:
    """Ends the script with exit status 2."""
    say(f"error: {text} See --help.")
    sys.exit(2)


def run(main: Callable[[list[str]], int | None]) -> None:
    """Runs `main` on the positional arguments. Bad input exits with 1 and no traceback."""

    def parse(argv: Sequence[str]) -> list[str]:
        try:
            return FLAGS(argv)
        except flags.Error as error:
            wrong_call(f"{error}.")

    def guarded(argv: list[str]) -> int | None:
        if not FLAGS["verbosity"].present:
            logging.set_verbosity(logging.WARNING)  # TensorFlow says much at INFO.
        try:
            return main(argv[1:])
        except (tpuinput.Error, OSError) as error:
            say(f"error: {error}")
            return 1
        except KeyboardInterrupt:
            return 130

    app.run(guarded, flags_parser=parse)
