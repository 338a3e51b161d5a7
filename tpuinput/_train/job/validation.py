"""Which flags go together."""

import dataclasses
from collections.abc import Sequence

from tpuinput._console import UsageError
from tpuinput._train.job.options import TrainOptions

_FLAGS_OF_STRATEGY = {
    "mirrored": ("replicas",),
    "tpu": ("tpu", "tpu_name", "zone", "project", "limits"),
}
_FLAGS_OF_TRAINING = ("holdout", "eval_files", "eval_only", "warm_start", "rehearse")


def check_flags(options: TrainOptions, files: Sequence[str]) -> None:
    """Refuses flags that contradict each other, or the data files."""
    given = options.given
    if not files and not options.serves:
        raise UsageError("Give at least one data file after the config.")
    if options.holdout and options.eval_files:
        raise UsageError("Give --holdout or --eval_files, not both.")
    if options.trained_on and not options.holdout:
        raise UsageError("--trained_on is for --holdout.")
    if options.eval_only and not options.model_dir:
        raise UsageError("--eval_only needs the --model_dir of a trained model.")
    if options.eval_only and options.warm_start:
        raise UsageError("--warm_start is for training. Leave it or --eval_only out.")
    if options.model and "hidden_units" in given:
        raise UsageError("--hidden_units is for the built-in model. Leave it or --model out.")
    if options.rehearse and "strategy" in given and options.strategy != "tpu":
        raise UsageError("--rehearse stands in for --strategy=tpu. Leave --strategy out.")
    if options.rehearse and options.replicas and options.uses_jax:
        raise UsageError("The emulator has one device for each core. Leave --replicas out.")
    for strategy, names in _FLAGS_OF_STRATEGY.items():
        for name in names:
            if name in given and options.strategy != strategy and not options.rehearse:
                raise UsageError(f"--{name} is for --strategy={strategy}, or --rehearse.")
    if options.predictions and not options.predict:
        raise UsageError("--predictions takes the scores of --predict FILE.")
    if options.serves:
        _check_serving(options, has_files=bool(files))


def with_strategy(options: TrainOptions, name: str) -> TrainOptions:
    """Sets --strategy for a launcher, which serves only one."""
    if "strategy" in options.given and options.strategy != name:
        raise UsageError(f"This launch always uses --strategy={name}.")
    return dataclasses.replace(options, strategy=name, given=options.given | {"strategy"})


def refuse_serving(options: TrainOptions) -> None:
    """Refuses to serve as well as train on several hosts or a TPU."""
    if options.serves:
        raise UsageError(
            "--predict and --export run on one machine. Leave them out here, and afterwards run: "
            "tpuinput train CONFIG --model_dir=DIR --predict=FILE --export=DIR."
        )


def _check_serving(options: TrainOptions, has_files: bool) -> None:
    if options.strategy in ("tpu", "multi_worker") and not options.rehearse:
        refuse_serving(options)
    if not has_files and not options.model_dir:
        raise UsageError("Give the --model_dir of a trained model, or data files to train on.")
    training = [name for name in _FLAGS_OF_TRAINING if getattr(options, name)]
    training += ["strategy"] * (options.strategy != "one_device")
    if training and not has_files:
        raise UsageError(
            f"--{training[0]} needs data files after the config. To serve, leave it out."
        )
    if has_files and options.predict and not options.predictions:
        raise UsageError("The metrics go to standard output, so name a file with --predictions.")
    if options.predictions and not options.predictions.lower().endswith((".csv", ".parquet")):
        raise UsageError("--predictions must end in .csv or .parquet.")
    for name, path in (("predictions", options.predictions), ("export", options.export)):
        if path and "://" in path:
            raise UsageError(
                f"--{name} writes to this machine's disk. Copy it to the bucket afterwards."
            )
