"""The flags of `tpuinput train`, as plain data. `_cli/train.py` says what each one means."""

import dataclasses
from collections.abc import Collection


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
    eval_only: bool
    eval_each_epoch: bool
    global_batch_size: int | None
    epochs: int
    shuffle_buffer_size: int | None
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

    def with_framework(self, name: str) -> "TrainOptions":
        return dataclasses.replace(self, framework=name, given=self.given | {"framework"})

    def as_arguments(self, without: Collection[str] = ()) -> list[str]:
        """Returns the given flags, for the command line of another process."""
        arguments = []
        for name in sorted(self.given.difference(without)):
            value = getattr(self, name)
            if isinstance(value, bool):
                arguments.append(f"--{name}" if value else f"--no{name}")
            elif name == "hidden_units":
                arguments.append(f"--{name}={','.join(value)}")
            else:
                values = value if isinstance(value, list) else [value]
                arguments += [f"--{name}={one}" for one in values]
        return arguments
