"""A tower that is compiled for a few numbers of rows, to which requests are cut and padded."""

import bisect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from tpuinput._batch.id_batch import Array
from tpuinput._model.architecture import TowerSizes
from tpuinput.jax._tower import TowerInputs, abstract_inputs, tower_inputs

# Each takes time to compile. Past the last, a call's overhead is small beside its work.
PADDED_ROWS = (8, 32, 128, 512)

NamedVariables = dict[str, jax.Array]  # By their names in tower.npz.
TowerFunction = Callable[[NamedVariables, TowerInputs], jax.Array]  # It gives `[rows, labels]`.


class CompiledTower:
    """It runs on JAX's default device. Another shape is an error, and is never compiled."""

    def __init__(
        self,
        by_rows: Mapping[int, TowerFunction],
        variables: Mapping[str, Array],
        sizes: TowerSizes,
    ) -> None:
        self.sizes = sizes
        self._variables, self._rows = jax.device_put(dict(variables)), sorted(by_rows)
        self._compiled = {
            rows: jax.jit(function).lower(self._variables, abstract_inputs(sizes, rows)).compile()
            for rows, function in by_rows.items()
        }

    def chunks(self, rows: int) -> Iterator[tuple[int, int, int]]:
        """Yields the start, the stop and the padded size of each part of a request."""
        for start in range(0, rows, most := self._rows[-1]):
            stop = min(start + most, rows)
            yield start, stop, self._rows[bisect.bisect_left(self._rows, stop - start)]

    def __call__(self, embeddings: dict[str, Array], batch: Mapping[str, Any]) -> Array:
        inputs = tower_inputs(self.sizes, embeddings, batch)
        return np.asarray(self._compiled[len(batch["mask"])](self._variables, inputs))


def as_expected(stored: Mapping[str, Array], expected: NamedVariables) -> dict[str, Array]:
    """Gives back their types to the arrays that NumPy stores as plain bytes, such as bfloat16."""
    return {
        name: one.view(expected[name].dtype) if one.dtype.kind == "V" else one
        for name, one in stored.items()
    }


def first_difference(stored: Mapping[str, Array], expected: NamedVariables) -> str:
    """Describes a variable that only one side has, or that has two shapes. Returns "" for none."""
    for name in sorted(stored.keys() | expected.keys()):
        then, now = (
            f"the shape {list(side[name].shape)}" if name in side else "no such variable"
            for side in (stored, expected)
        )
        if then != now:
            return f'for "{name}", the export has {then}, and the model has {now}'
    return ""
