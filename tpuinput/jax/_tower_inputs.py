"""What a tower is called on. A tower that was exported as a program needs this, and no Flax."""

from typing import TypedDict

import jax
import numpy as np

from tpuinput._model.architecture import TowerSizes


class TowerInputs(TypedDict):
    embeddings: dict[str, jax.Array]
    dense: jax.Array
    mask: jax.Array


def abstract_inputs(sizes: TowerSizes, rows: int) -> TowerInputs:
    def of(*shape: int, dtype: type = np.float32) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((rows, *shape), dtype)

    embeddings = {path: of(*shape) for path, shape in sizes.embedding_shapes.items()}
    return TowerInputs(embeddings=embeddings, dense=of(sizes.num_dense), mask=of(dtype=bool))
