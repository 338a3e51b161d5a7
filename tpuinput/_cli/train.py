"""`tpuinput train`: trains and evaluates a ranking model, scores files, and exports."""

import dataclasses
import math
import os
import sys
from collections.abc import Callable
from typing import Any

from absl import flags

from tpuinput._cli.output import CommandHelp
from tpuinput._train.job.options import TrainOptions
from tpuinput._train.main import train

# The flags that a launch passes on unchanged.
GROUPS = {
    "Training": "framework epochs global_batch_size learning_rate seed shuffle_buffer_size "
    "order_by steps_per_call",
    "The model": "task hidden_units model",
    "Evaluation": "holdout holdout_periods eval_files eval_only eval_each_epoch trained_on",
    "Checkpoints": "model_dir checkpoint_every warm_start",
}
HELP = CommandHelp(
    about="""
Trains and evaluates a ranking model on your data, then scores files or exports the model.

The config needs global_batch_size, a label under [data], tables and features. The built-in model
concatenates the embeddings and the dense columns, and passes them through one cross layer and some
dense layers. It needs tpuinput[tf] or tpuinput[jax]. In a checkout, scripts/train.py is the same.
""",
    groups={
        **GROUPS,
        "Devices": "strategy replicas rehearse tpu limits tpu_name zone project",
        "Scoring and exporting, on one machine": "predict predictions export",
    },
    notes="""
The metrics go to standard output as one line of JSON: step, rows, split (the flag that chose the
evaluated rows, or "files" for the FILEs), then rmse or auc and log_loss, and label_mean. With
several labels, each metric's key starts with its label, as in click/auc. With on_bad_row = "skip",
bad_rows counts the skipped rows of the evaluated files. Progress goes to standard error.

`tensorboard --logdir MODEL_DIR` shows these scalars. In a bucket, they arrive with each checkpoint.
  train/loss              The loss, at each report of progress.
  eval/METRIC             Each metric, after each epoch.
  input/rows_per_second   The rate of training.
  input/share_waited      The share of the time spent waiting for input. Near 0 is good.
  input/bad_rows          The rows skipped since the last report, if the config skips any.
  limits/STACK            The largest share of any of the stack's limits that a step has needed.

Exit codes: 0 for success, 1 for bad input, 2 for a wrong command line, 143 after SIGTERM. At
SIGTERM, as at a preemption, the trainer first saves to --model_dir, and the same command resumes.
""",
    example="""
tpuinput train configs/movielens.toml ratings.csv --holdout=0.2 --model_dir=run
tpuinput train configs/movielens.toml --model_dir=run --predict=ratings.csv --predictions=out.csv
""",
)
_FLAG_HELP = {
    "framework": "tensorflow or jax. A --model_dir belongs to one framework. Default: that of the "
    "checkpoint in --model_dir or --warm_start; else jax if only its extra is installed; else "
    "tensorflow.",
    "epochs": "The passes over the training rows, counting those of earlier runs in --model_dir. "
    "With none left, the trainer only evaluates.",
    "global_batch_size": "The rows of one step, over all hosts. Default: the config's.",
    "learning_rate": "The rate of Adagrad, which trains both the tables and the dense layers.",
    "seed": "Fixes the initial weights and the shuffle.",
    "shuffle_buffer_size": "Shuffles only within windows of this many rows. 0 keeps the files' "
    "order. Files that a resumed run has begun keep their old window. Default: each epoch mixes "
    "all the files.",
    "order_by": "A column that comes from folder names, such as day for day=7/, or several between "
    "commas. Each epoch takes its values in order, and a finished run continues with new files.",
    "steps_per_call": "The steps between two updates of the progress bar and of TensorBoard. A "
    "TPU runs them without returning to Python, for up to two seconds at a time.",
    "task": "binary, regression, or auto, which makes a label binary if its first 4096 values are "
    "all 0 or 1. Default: the checkpoint's, or else auto.",
    "hidden_units": "The widths of the built-in model's dense layers, between commas. Default: the "
    "checkpoint's, or else 64,32.",
    "model": "Your own dense model, as MODULE:NAME or PATH.py:NAME. NAME is a class or function "
    "that gives a tf-keras model, or in JAX a Flax module. Pass it again whenever you use its "
    "checkpoint. Default: the built-in model.",
    "holdout": "The share of the rows to keep out of training and evaluate on, such as 0.2. A hash "
    "of a row's raw values picks its side, or of the config's split_by columns. With histories, it "
    "holds out whole users. With no --holdout, --holdout_periods or --eval_files, the training "
    "rows are evaluated.",
    "holdout_periods": "With --order_by: keeps this many of the last periods, such as days, out of "
    "training, and evaluates on them.",
    "eval_files": "A file, glob or folder to evaluate on. Repeat the flag for more.",
    "eval_only": "Evaluates the newest checkpoint in --model_dir, and does not train. With "
    "--eval_files it needs no FILE, except for the earlier events of raw histories.",
    "eval_each_epoch": "With --model_dir: evaluates after each epoch, for TensorBoard. Default: "
    "on. --noeval_each_epoch evaluates only at the end.",
    "trained_on": "For a holdout: what a checkpoint was trained on, where it does not record that. "
    "Pass it only when an error asks for it. raw and prepared say which kind of files; other_rows "
    "promises that the model has seen none of the held-out rows.",
    "model_dir": "The folder or URI for checkpoints, of which the newest three are kept. A run "
    "resumes from the newest one. Default: nothing is saved.",
    "checkpoint_every": "The steps between checkpoints. Each epoch also ends in one.",
    "warm_start": "The --model_dir of an earlier run, whose weights and optimizer state start this "
    "one at step 0. Tables may have grown since. It is ignored once --model_dir has a checkpoint.",
    "strategy": "Where to run. one_device: the first GPU, or the CPU. mirrored: several GPUs, or "
    "CPU replicas. multi_worker: the cluster in TF_CONFIG, or in JAX_COORDINATOR_ADDRESS, "
    "JAX_NUM_PROCESSES and JAX_PROCESS_ID, whose workers must share --model_dir. tpu: a TPU VM.",
    "replicas": "For --strategy=mirrored, or a rehearsal in TensorFlow: the number of GPUs or CPU "
    "replicas. Default: all GPUs, or else 2 CPU replicas; in a rehearsal, up to 8.",
    "rehearse": "Tries the job for --tpu with no TPU. It runs the checks of a launch, traces the "
    "steps for that TPU, and then trains on CPUs from the same packed input. A line that starts "
    '"left out:" names each thing that it scales down.',
    "limits": "On a TPU or in a rehearsal: a limits file from `tpuinput profile --out`. Repeat the "
    "flag to merge several. Default: the trainer fits limits on a sample, and raises them when a "
    "batch exceeds them.",
    "tpu_name": "For --strategy=tpu: the TPU VM's name. TensorFlow needs it on several hosts.",
    "zone": "For --strategy=tpu: the TPU VM's zone.",
    "project": "For --strategy=tpu: the TPU VM's project.",
    "predict": "A file, glob or folder to score with the newest checkpoint. It needs no label. "
    "Each row is written once, in order, with the config's keep columns and a score, which for a "
    "binary label is a probability. Repeat the flag for more.",
    "predictions": "The .csv or .parquet file or URI for the scores. In CSV, a kept cell that a "
    "spreadsheet would run, such as =1+1, gets an apostrophe first. Default: CSV on standard "
    "output.",
    "export": "A new folder or URI for the model to serve, with its config, tables, vocabularies "
    "and side tables. Like --predict, it follows any training, and needs memory for about three "
    "copies of the tables.",
}


def define_flags(options: flags.FlagValues) -> None:
    del options.global_batch_size, options.num_hosts, options.json

    def define(kind: Callable[..., Any], name: str, default: Any = None, **more: Any) -> None:
        kind(name, default, help=_FLAG_HELP[name], flag_values=options, **more)

    def count(name: str, default: int | None, least: int = 1, most: int | None = None) -> None:
        define(flags.DEFINE_integer, name, default, lower_bound=least, upper_bound=most)

    def choice(name: str, default: str | None, values: str) -> None:
        define(flags.DEFINE_enum, name, default, enum_values=values.split())

    for name in ("model", "model_dir", "warm_start", "predictions", "export"):
        define(flags.DEFINE_string, name)
    for name in ("tpu_name", "zone", "project"):
        define(flags.DEFINE_string, name)
    for name in ("limits", "eval_files", "predict"):
        define(flags.DEFINE_multi_string, name, [])
    for name in ("rehearse", "eval_only"):
        define(flags.DEFINE_bool, name, False)
    define(flags.DEFINE_bool, "eval_each_epoch", True)
    define(flags.DEFINE_float, "holdout", 0.0)
    define(flags.DEFINE_float, "learning_rate", 0.05)
    define(flags.DEFINE_list, "order_by", [])
    define(flags.DEFINE_list, "hidden_units", "64,32")
    choice("framework", "tensorflow", "tensorflow jax")
    choice("strategy", "one_device", "one_device mirrored multi_worker tpu")
    choice("task", "auto", "auto binary regression")
    choice("trained_on", None, "raw prepared other_rows")
    count("replicas", None, most=256)
    count("holdout_periods", 0, least=0)
    count("global_batch_size", None)
    count("epochs", 3)
    count("shuffle_buffer_size", None, least=0)
    count("seed", 0, least=0, most=2**30)
    count("checkpoint_every", 1000)
    count("steps_per_call", 50)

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
