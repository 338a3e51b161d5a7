"""`tpuinput train`: trains and evaluates a ranking model, scores files, and exports."""

import dataclasses
import math
import os
import sys

from absl import flags

from tpuinput._train.job.options import TrainOptions
from tpuinput._train.main import train


def define_flags(options: flags.FlagValues) -> None:
    del options.global_batch_size, options.num_hosts, options.json

    def text(name: str, what: str) -> None:
        flags.DEFINE_string(name, None, what, options)

    def repeated(name: str, what: str) -> None:
        flags.DEFINE_multi_string(name, [], f"{what} Repeat the flag for more.", options)

    def count(
        name: str, default: int | None, what: str, least: int = 1, most: int | None = None
    ) -> None:
        flags.DEFINE_integer(name, default, what, least, most, options)

    def choice(name: str, default: str | None, values: str, what: str) -> None:
        flags.DEFINE_enum(name, default, values.split(), what, options)

    what = "What the model is built in. A checkpoint's outranks the default."
    choice("framework", "tensorflow", "tensorflow jax", what)
    text("model", "MODULE:NAME of your own dense model, in place of the built-in one.")
    what = "Where to run. multi_worker reads its cluster from the environment."
    choice("strategy", "one_device", "one_device mirrored multi_worker tpu", what)
    what = "For mirrored: the GPUs to use (all by default), or with no GPU the CPU replicas (2)."
    count("replicas", None, what, most=256)
    text("tpu_name", "For tpu: the TPU VM's name. Several hosts need it.")
    text("zone", "For tpu: the TPU VM's zone.")
    text("project", "For tpu: the TPU VM's project.")
    repeated("limits", "For tpu: a limits file from `tpuinput profile`.")
    what = "With no TPU: traces the job for --tpu, then trains on CPUs from the same input."
    flags.DEFINE_bool("rehearse", False, what, options)

    repeated("eval_files", "A file or pattern to evaluate on.")
    what = "The share of the rows to keep out of training and evaluate on, such as 0.2."
    flags.DEFINE_float("holdout", 0.0, what, flag_values=options)
    what = "With --order_by: keeps its last so many values out of training, and evaluates on them."
    count("holdout_periods", 0, what, least=0)
    what = "Evaluates the newest checkpoint, and does not train."
    flags.DEFINE_bool("eval_only", False, what, options)
    what = "With --model_dir: evaluates after each epoch, for TensorBoard."
    flags.DEFINE_bool("eval_each_epoch", True, what, options)
    count("global_batch_size", None, "The rows of one step, in place of the config's.")
    count("epochs", 3, "Passes over the training rows.")
    what = "Shuffles only within windows of so many rows, not over all files. 0 keeps the order."
    count("shuffle_buffer_size", None, what, least=0)
    what = "A column that folders give, such as day. Trains in its order, and on days that arrive."
    flags.DEFINE_list("order_by", [], what, options)
    count("seed", 0, "Fixes the first weights and the shuffle.", least=0, most=2**30)

    what = "What the label is. auto means binary if the first labels are all 0 or 1."
    choice("task", "auto", "auto binary regression", what)
    what = "The widths of the dense layers. A checkpoint's outrank the default."
    flags.DEFINE_list("hidden_units", "64,32", what, options)
    what = "Adagrad's, for the tables and the dense layers."
    flags.DEFINE_float("learning_rate", 0.05, what, flag_values=options)

    text("model_dir", "The folder or URI for checkpoints. A run resumes from the newest one there.")
    count("checkpoint_every", 1000, "Steps between checkpoints. Each epoch ends in one.")
    count("steps_per_call", 50, "Steps that run between two reports of progress.")
    text("warm_start", "An earlier run's --model_dir to start from. Tables may have grown since.")
    what = "For a holdout: what a checkpoint was trained on, where an error asks for it."
    choice("trained_on", None, "raw prepared other_rows", what)
    repeated("predict", "A file or pattern to score. It needs no label.")
    text("predictions", "The .csv or .parquet file for the scores, in place of standard output.")
    text("export", "A new folder for the tables, their vocabularies and the model to serve.")

    must = "must be from 0 to under 1"
    flags.register_validator("holdout", lambda share: 0 <= share < 1, must, options)
    must = "must be above 0"
    flags.register_validator("learning_rate", lambda rate: 0 < rate < math.inf, must, options)
    flags.register_validator(
        "hidden_units",
        lambda units: all(width.isdecimal() and 0 < int(width) <= 65_536 for width in units),
        "must be whole numbers from 1 to 65536, such as 64,32",
        options,
    )


def train_options(options: flags.FlagValues) -> TrainOptions:
    names = [field.name for field in dataclasses.fields(TrainOptions) if field.name != "given"]
    given = frozenset(name for name in names if options[name].present)
    return TrainOptions(**{name: options[name].value for name in names}, given=given)


def run(options: flags.FlagValues, config: str, *files: str) -> int:
    with os.fdopen(os.dup(1), "wb") as results:
        os.dup2(2, 1)  # JAX's collectives print as they connect, and so may a user's model.
        try:
            train(train_options(options), config, files, results)
        finally:
            sys.stdout.flush()
            os.dup2(results.fileno(), 1)
    return 0
