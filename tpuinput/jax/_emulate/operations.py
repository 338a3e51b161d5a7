"""What each SparseCore operation computes on one core, in `jax.numpy`."""

from collections.abc import Callable, Sequence
from itertools import accumulate

import jax
import jax.numpy as jnp
from jax import Array

from tpuinput._spec.checks import INT32_MAX
from tpuinput.jax._emulate.guard import checked
from tpuinput.jax._emulate.partitions import Input, Site, requests

# From one row's gradient, and that row of the table and of each slot, to their new rows.
RowUpdate = Callable[[Array, Sequence[Array]], Sequence[Array]]


def lookup(
    site: Site, given: Input, table: Array, quantization: tuple[float, float, int] | None
) -> Array:
    given, dim = checked(site, given), table.shape[1:]

    def add(minibatch: int | Array, activations: Array) -> Array:
        asked = requests(site, given.partitions(site, minibatch))
        vectors = site.exchange(_take(table, site.exchange(asked.rows)))
        if quantization:
            vectors = _quantized(vectors, *quantization)
        return activations.at[asked.samples].add(_scaled(vectors, asked.gains), mode="drop")

    return site.each_minibatch(given.minibatches, add, jnp.zeros((site.samples, *dim), jnp.float32))


def update(
    site: Site,
    given: Input,
    variables: Sequence[Array],
    gradients: Array,
    row_update: RowUpdate,
) -> list[Array]:
    """Updates each row that a minibatch names once, with the sum of its entries' gradients."""
    given, gradients = checked(site, given), gradients.reshape(-1, *variables[0].shape[1:])

    def apply(minibatch: int | Array, variables: list[Array]) -> list[Array]:
        asked = requests(site, given.partitions(site, minibatch))
        shares = site.exchange(_scaled(_take(gradients, asked.samples), asked.gains))
        named = site.exchange(asked.rows).ravel()
        most = min(len(named), site.per_core * site.shards * site.max_unique_ids, site.rows) + 1
        rows, places = jnp.unique(named, return_inverse=True, size=most, fill_value=site.rows)
        sums = jax.ops.segment_sum(shares.reshape(len(named), *gradients.shape[1:]), places, most)

        # The optimizer is a function of one row, and may mix that row's columns.
        def one_row(index: Array, values: list[Array]) -> list[Array]:
            results = row_update(sums[index], [part[index] for part in old])
            return [part.at[index].set(row) for part, row in zip(values, results, strict=True)]

        old = [_take(variable, rows) for variable in variables]
        new = jax.lax.fori_loop(0, (rows < site.rows).sum(), one_row, old)
        return [_put(variable, rows, part) for variable, part in zip(variables, new, strict=True)]

    return site.each_minibatch(given.minibatches, apply, list(variables))


def unstack(per_core: int, sizes: Sequence[int], dims: Sequence[int], whole: Array) -> list[Array]:
    """Each SparseCore's samples are adjacent, and within them the features follow each other."""
    cuts = list(accumulate(size // per_core for size in sizes[:-1]))
    parts = jnp.split(whole.reshape(per_core, len(whole) // per_core, -1), cuts, axis=1)
    return [part[..., :dim].reshape(-1, dim) for part, dim in zip(parts, dims, strict=True)]


def stack(per_core: int, parts: Sequence[Array], dim: int) -> Array:
    runs = [part.reshape(per_core, len(part) // per_core, -1) for part in parts]
    padded = [jnp.pad(run, [(0, 0), (0, 0), (0, dim - run.shape[-1])]) for run in runs]
    return jnp.concatenate(padded, axis=1).reshape(-1, dim)


def _take(array: Array, rows: Array) -> Array:
    return jnp.take(array, rows, axis=0, mode="fill", fill_value=0)


def _put(array: Array, rows: Array, values: Array) -> Array:
    """Replaces rows, through a reshape that hides the array's layout from the scatter.

    Tables may come in the TPU's tiled layout. JAX 0.10 then gives a CPU's scatter a fresh buffer
    and never copies the table into it, so the other rows hold whatever that memory held.
    """
    width = array.size // len(array)
    if array.size + width > INT32_MAX:  # Too large for flat indices. This way copies a tiled table.
        return array[:, None].at[rows].set(values[:, None], mode="drop")[:, 0]
    places = (rows[:, None] * width + jnp.arange(width)).reshape(values.shape)
    return array.ravel().at[places].set(values, mode="drop").reshape(array.shape)


def _scaled(vectors: Array, gains: Array) -> Array:
    return vectors * (gains if vectors.ndim == gains.ndim else gains[..., None])


def _quantized(values: Array, low: float, high: float, buckets: int) -> Array:
    """Rounds to the nearest of evenly spaced values, as TensorFlow's QuantizationConfig defines."""
    step = (high - low) / (buckets - 1)
    return jnp.floor((jnp.clip(values, low, high) - low) / step + 0.5) * step + low
