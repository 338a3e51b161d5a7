"""Reads one core's buffers, inside a traced program."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from tpuinput._plan.limits import ALIGNMENT, NUM_BUCKETS
from tpuinput._spec.errors import ShapeError

_T = TypeVar("_T")


@dataclasses.dataclass(frozen=True)
class Site:
    """What is fixed when an operation is compiled."""

    axes: tuple[Hashable, ...]  # The mapped axes, over which the cores exchange.
    cores: int
    per_core: int  # SparseCores.
    contiguous: bool
    max_ids: int
    max_unique_ids: int
    rows: int  # Of the table, on one core.
    samples: int  # On one core.

    @property
    def shards(self) -> int:
        return self.cores * self.per_core

    def exchange(self, parts: Array) -> Array:
        """Sends `parts[i]` to core `i`, and returns what each core sent here."""
        return jax.lax.all_to_all(parts, self.axes, 0, 0) if self.cores > 1 else parts

    def maximum(self, values: Array) -> Array:
        return jax.lax.pmax(values, self.axes) if self.cores > 1 else values

    def each_minibatch(self, count: Array, body: Callable[[int | Array, _T], _T], state: _T) -> _T:
        return jax.lax.fori_loop(0, count, body, state) if self.contiguous else body(0, state)


class Partitions(NamedTuple):
    """One minibatch. Arrays are `[asking SparseCore, owner]`, and then one for each entry."""

    sizes: Array  # With the spare pointers. Negative where pointers fall, or leave the buffer.
    real: Array  # False past a partition's end.
    local_rows: Array
    sample_ids: Array
    gains: Array


class Input(NamedTuple):
    """The first five operands of a lookup or an update."""

    pointers: Array
    embedding_ids: Array
    sample_ids: Array
    gains: Array
    minibatches: Array

    def max_minibatches(self, site: Site) -> int:
        """Checks the shapes, and returns how many minibatches there are row pointers for."""
        wanted = site.per_core * max(site.shards, ALIGNMENT)
        most = NUM_BUCKETS if site.contiguous else 1
        sizes = (len(self.gains), site.rows, site.samples)
        room, left_over = divmod(len(self.pointers), wanted)
        if left_over or not 0 < room <= most or any(size % site.per_core for size in sizes):
            raise ShapeError(
                f"A core got {len(self.pointers)} row pointers, {sizes[0]} entries, {site.rows} "
                f"table rows and {site.samples} samples. On {site.cores} cores of {site.per_core} "
                f"SparseCores, with enable_minibatching={site.contiguous}, it needs {wanted} "
                f"pointers a minibatch, for at most {most}, and multiples of {site.per_core} of "
                "the rest. Give the preprocessing the same settings, and run the operation under "
                "jax.shard_map or jax.pmap, over all the devices that the input was packed for."
            )
        return room

    def partitions(self, site: Site, minibatch: int | Array) -> Partitions:
        segment, size = max(site.shards, ALIGNMENT), len(self.gains)
        asker, owner = jnp.indices((site.per_core, segment), sparse=True)
        if site.contiguous:
            index = (asker * self.minibatches + minibatch) * segment + owner
            is_first, base = index == 0, jnp.zeros_like(asker)
        else:
            size //= site.per_core
            index, is_first, base = asker * segment + owner, owner == 0, asker * size
        ends, before = self.pointers[index], jnp.where(is_first, 0, self.pointers[index - 1])
        starts = before + -before % ALIGNMENT
        sizes = jnp.where((ends < before) | (ends > size), -1, jnp.maximum(ends - starts, 0))
        # The chip, too, sets `max_ids` entries aside for each partition.
        along = jnp.arange(min(site.max_ids, size))
        places = (base + starts)[:, : site.shards, None] + along
        columns = (self.embedding_ids, self.sample_ids, self.gains)
        entries = (jnp.take(column, places, mode="clip") for column in columns)
        return Partitions(sizes, along < sizes[:, : site.shards, None], *entries)


class Requests(NamedTuple):
    """One minibatch's entries, as `[owning core, n]`. A gap points one past the last."""

    rows: Array  # In the owning core's part of the table.
    samples: Array  # In this core's activations.
    gains: Array


def requests(site: Site, found: Partitions) -> Requests:
    asker, owner, _ = jnp.indices(found.real.shape, sparse=True)
    rows = owner % site.per_core * (site.rows // site.per_core) + found.local_rows
    samples = asker * (site.samples // site.per_core) + found.sample_ids

    def by_core(values: Array, gap: int) -> Array:
        return jnp.where(found.real, values, gap).swapaxes(0, 1).reshape(site.cores, -1)

    return Requests(
        by_core(rows, site.rows), by_core(samples, site.samples), by_core(found.gains, 0)
    )
