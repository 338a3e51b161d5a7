"""What both frameworks build: embeddings, and above them a dense model, called the tower.

The built-in tower is one cross layer and then dense layers. --model gives another. For each label
a tower gives a logit, or the label itself.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tpuinput._batch.id_batch import Array
from tpuinput._config.columns import sequences_of
from tpuinput._config.model import Config, histories_of
from tpuinput._plan.plan import Plan, view_of

INITIAL_STDDEV = 0.05  # Of the tables and the cross layer.
TOWER_ACCUMULATOR = 0.1
# Gradients are means over the global batch, so a table's are tiny. From Adagrad's usual 0.1, the
# tables would hardly move.
TABLE_ACCUMULATOR = 1e-4
# At a ReLU's kink, a rounding error flips a gradient, and 1 and 8 replicas drift apart.
ACTIVATION = "swish"
_MAX_CROSS_RANK = 128
_T = TypeVar("_T")


class TowerSizes(NamedTuple):
    """The shapes of one row's inputs and outputs."""

    num_outputs: int
    num_dense: int
    embedding_shapes: dict[str, tuple[int, ...]]
    sequence_shapes: dict[str, tuple[int, ...]] | None = None  # None for a config with no history.

    def arguments(self) -> dict[str, Any]:
        """Returns what the class or function of --model may take."""
        return self._asdict() | {"sequence_shapes": self.sequence_shapes or {}}

    def history_inputs(
        self, make: Callable[[tuple[int, ...], str], _T]
    ) -> dict[str, dict[str, _T]]:
        """Returns the inputs that only histories bring. `make` takes one row's shape and a type."""
        if self.sequence_shapes is None:
            return {}
        paths = [path for path, shape in self.embedding_shapes.items() if shape[1:]]
        return {
            "sequences": {k: make(shape, "float32") for k, shape in self.sequence_shapes.items()},
            "lengths": {path: make((), "int32") for path in paths},
        }

    def history_inputs_in(self, batch: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
        """Returns those of a batch, in the config's order."""
        each = self.history_inputs(lambda *_: None).items()
        return {key: {name: batch[key][name] for name in names} for key, names in each}


def sequence_shapes(config: Config) -> dict[str, tuple[int, ...]] | None:
    histories = histories_of(config)
    lengths = {name: one.length for one in histories for name in sequences_of(config, one)}
    return {name: (lengths[name],) for name in config.data.sequences} if histories else None


def embedding_shapes(plan: Plan) -> dict[str, tuple[int, ...]]:
    """Returns by feature the shape of one row's vectors."""
    view = view_of(plan)
    return {
        path: (spec.max_length or 1, spec.table.dim) if spec.sequence else (spec.table.dim,)
        for path, spec in zip(view.paths, view.specs, strict=True)
    }


def cross_rank(width: int) -> int | None:
    """Returns the rank of the cross layer's matrix, or None for a full one."""
    return _MAX_CROSS_RANK if width > 2 * _MAX_CROSS_RANK else None


def binary_outputs(task: str, num_labels: int) -> tuple[bool, ...]:
    """Tells which labels are binary. `task` has one kind for all, or one each between commas."""
    kinds = tuple(kind == "binary" for kind in task.split(","))
    return kinds if kinds[1:] else kinds * num_labels


def scores_of(outputs: Array, binary: Sequence[bool]) -> Array:
    """Takes a tower's `[rows, labels]`, and turns each binary label's logit into a probability."""
    return np.where(binary, np.exp(-np.logaddexp(0, -outputs)), outputs)


def score_names(config: Config) -> list[str]:
    labels = config.data.labels
    return [f"{label}/score" for label in labels] if labels[1:] else ["score"]
