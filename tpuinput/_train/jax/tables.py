"""How the model's tables are split over the devices, and lookups that need no SparseCore."""

import jax
import jax.numpy as jnp
from jax.experimental.layout import Format
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jax_tpu_embedding.sparsecore.utils import utils

from tpuinput import FeatureSpec
from tpuinput.jax._checkpoint.layout import TableLayout


def table_shardings(layout: TableLayout, mesh: Mesh | AbstractMesh) -> list[NamedSharding | Format]:
    """Returns each array's. Beside stacks the other tables are small, and every core has them."""
    whole, by_rows = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in ((), [mesh.axis_names]))
    count, tiled = len(layout.stacks), by_rows
    if count and not isinstance(mesh, AbstractMesh):  # A tiling needs devices.
        tiled = utils.embedding_table_format(mesh, PartitionSpec(mesh.axis_names, None))
    return [tiled] * count + [whole if count else by_rows] * (len(layout.shapes) - count)


def combined(spec: FeatureSpec, table: jax.Array, ids: jax.Array, weights: jax.Array) -> jax.Array:
    """Looks up `[batch, width]` ids, whose gaps have the weight 0."""
    if spec.sequence:
        ids, weights = ids[..., None], weights[..., None]
    if spec.table.combiner != "sum":
        mean = spec.table.combiner == "mean"
        divisor = weights.sum(-1) if mean else jnp.linalg.norm(weights, axis=-1)
        weights = jnp.where(divisor[..., None] == 0, 0, weights / divisor[..., None])
    return (table[ids] * weights[..., None]).sum(-2)
