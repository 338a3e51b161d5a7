"""The flags of `tpuinput train`, and which go together. `_cli/train.py` says what each means."""

import dataclasses
from collections.abc import Collection

from tpuinput._console import UsageError
from tpuinput._storage.places import shown

_FLAGS_OF_STRATEGY = {
    "mirrored": ("replicas",),
    "tpu": ("tpu", "tpu_name", "zone", "project", "limits"),
}
_SPLITS = ("holdout", "holdout_periods", "eval_files")
_FLAGS_OF_TRAINING = (*_SPLITS, "eval_only", "warm_start", "rehearse", "order_by")


@dataclasses.dataclass(frozen=True)
class TrainOptions:
    framework: str
    strategy: str
    replicas: int | None
    tpu: str | None
    tpu_name: str | None
    zone: str | None
    project: str | None
    limits: list[str]
    rehearse: bool
    eval_files: list[str]
    holdout: float
    holdout_periods: int
    eval_only: bool
    eval_each_epoch: bool
    global_batch_size: int | None
    epochs: int
    shuffle_buffer_size: int | None
    order_by: list[str]
    seed: int
    task: str
    model: str | None
    hidden_units: list[str]
    learning_rate: float
    model_dir: str | None
    checkpoint_every: int
    steps_per_call: int
    warm_start: str | None
    trained_on: str | None
    predict: list[str]
    predictions: str | None
    export: str | None
    given: frozenset[str]  # The flags that are not left to their defaults.

    @property
    def uses_jax(self) -> bool:
        return self.framework == "jax"

    @property
    def serves(self) -> bool:
        return bool(self.predict or self.export)

    @property
    def split(self) -> str:
        """What is evaluated, as the metrics name it."""
        return next((name for name in _SPLITS if getattr(self, name)), "files")

    def with_framework(self, name: str) -> "TrainOptions":
        return dataclasses.replace(self, framework=name, given=self.given | {"framework"})

    def as_arguments(self, without: Collection[str] = ()) -> list[str]:
        """Returns the given flags, for the command line of another process."""
        arguments = []
        for name in sorted(self.given.difference(without)):
            value = getattr(self, name)
            if isinstance(value, bool):
                arguments.append(f"--{name}" if value else f"--no{name}")
            elif name in ("hidden_units", "order_by"):
                arguments.append(f"--{name}={','.join(value)}")
            else:
                values = value if isinstance(value, list) else [value]
                arguments += [f"--{name}={one}" for one in values]
        return arguments

    def check(self, has_files: bool) -> None:
        """Refuses flags that contradict each other, or the data files."""
        if not has_files and not self.serves:
            raise UsageError("Give at least one data file after the config.")
        splits = [name for name in _SPLITS if getattr(self, name)]
        if splits[1:]:
            raise UsageError(f"Give --{splits[0]} or --{splits[1]}, not both.")
        if self.holdout_periods and not self.order_by:
            raise UsageError(
                "--holdout_periods needs --order_by: the column of folders such as day=7, or "
                "period for those of `tpuinput prepare --period=1d`."
            )
        if not all(self.order_by):
            raise UsageError("--order_by takes a column, such as day, or several between commas.")
        is_by_time = self.holdout_periods and self.trained_on == "other_rows"
        if self.trained_on and not (self.holdout or is_by_time):
            raise UsageError(
                "--trained_on is for --holdout, or as other_rows for --holdout_periods."
            )
        if self.eval_only and not self.model_dir:
            raise UsageError("--eval_only needs the --model_dir of a trained model.")
        if self.eval_only and self.warm_start:
            raise UsageError("--warm_start is for training. Leave it or --eval_only out.")
        if self.model and "hidden_units" in self.given:
            raise UsageError("--hidden_units is for the built-in model. Leave it or --model out.")
        if self.rehearse and "strategy" in self.given and self.strategy != "tpu":
            raise UsageError("--rehearse stands in for --strategy=tpu. Leave --strategy out.")
        if self.rehearse and self.replicas and self.uses_jax:
            raise UsageError("The emulator has one device for each core. Leave --replicas out.")
        for strategy, names in _FLAGS_OF_STRATEGY.items():
            for name in names:
                if name in self.given and self.strategy != strategy and not self.rehearse:
                    raise UsageError(f"--{name} is for --strategy={strategy}, or --rehearse.")
        if self.predictions and not self.predict:
            raise UsageError("--predictions takes the scores of --predict FILE.")
        if self.serves:
            self._check_serving(has_files)

    def with_strategy(self, name: str) -> "TrainOptions":
        """Sets --strategy for a launcher, which serves only one."""
        if "strategy" in self.given and self.strategy != name:
            raise UsageError(f"This launch always uses --strategy={name}.")
        return dataclasses.replace(self, strategy=name, given=self.given | {"strategy"})

    def refuse_serving(self) -> None:
        """Refuses to serve as well as train on several hosts or a TPU."""
        if self.serves:
            raise UsageError(
                "--predict and --export run on one machine. Leave them out here, and afterwards "
                "run: tpuinput train CONFIG --model_dir=DIR --predict=FILE --export=DIR."
            )

    def _check_serving(self, has_files: bool) -> None:
        if self.strategy in ("tpu", "multi_worker") and not self.rehearse:
            self.refuse_serving()
        if not has_files and not self.model_dir:
            raise UsageError("Give the --model_dir of a trained model, or data files to train on.")
        training = [name for name in _FLAGS_OF_TRAINING if getattr(self, name)]
        training += ["strategy"] * (self.strategy != "one_device")
        if training and not has_files:
            raise UsageError(
                f"--{training[0]} needs data files after the config. To serve, leave it out."
            )
        if has_files and self.predict and not self.predictions:
            raise UsageError(
                "The metrics go to standard output, so name a file with --predictions."
            )
        name = shown(self.predictions or "").lower()
        if name and not name.endswith((".csv", ".parquet")):
            raise UsageError("--predictions must end in .csv or .parquet.")
