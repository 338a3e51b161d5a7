"""What both frameworks build: embeddings, and above them a dense model, called the tower.

The built-in tower is one cross layer and then dense layers. --model gives another. For each label
a tower gives a logit, or the label itself.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tpuinput._batch.id_batch import Array
from tpuinput._config.model import Config
from tpuinput._plan.plan import Plan, view_of

INITIAL_STDDEV = 0.05  # Of the tables and the cross layer.
TOWER_ACCUMULATOR = 0.1
# Gradients are means over the global batch, so a table's are tiny. From Adagrad's usual 0.1, the
# tables would hardly move.
TABLE_ACCUMULATOR = 1e-4
# At a ReLU's kink, a rounding error flips a gradient, and 1 and 8 replicas drift apart.
ACTIVATION = "swish"
_MAX_CROSS_RANK = 128


class TowerSizes(NamedTuple):
    """The class or function of --model may take each field, as an argument of that name."""

    num_outputs: int
    num_dense: int
    embedding_shapes: dict[str, tuple[int, ...]]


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
