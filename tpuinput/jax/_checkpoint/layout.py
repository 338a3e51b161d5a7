"""Where each id's row is in the arrays that hold a plan's tables."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from tpuinput._plan.plan import Plan, view_of
from tpuinput._plan.stack import members_of
from tpuinput._spec.checks import round_up
from tpuinput._spec.topology import num_sparsecores


class TablePlace(NamedTuple):
    """A table's part of an array that is cut into `shards` equal runs of rows."""

    array: int
    size: int
    dim: int
    shards: int = 1
    offset: int = 0
    rotation: int = 0

    def rows_of(self, ids: jax.Array, height: int) -> jax.Array:
        shard = (ids + self.rotation) % self.shards
        return shard * (height // self.shards) + ids // self.shards + self.offset

    def ids_of(self, height: int) -> jax.Array:
        """Returns the id in each row of the array. Others' rows get one outside the table."""
        shard, row = jnp.divmod(jnp.arange(height), height // self.shards)
        return (row - self.offset) * self.shards + (shard - self.rotation) % self.shards


@dataclasses.dataclass(frozen=True)
class TableLayout:
    """The arrays that hold a plan's tables: its stacks on SparseCores, then one for each other."""

    places: dict[str, TablePlace]
    shapes: list[tuple[int, int]]
    stacks: list[str]

    @classmethod
    def of(cls, plan: Plan) -> "TableLayout":
        tables, topology = view_of(plan).tables, plan.topology
        stacks = plan.stacks if topology.sparsecores_per_core else {}
        shapes = [(stack.padded_vocabulary_size, stack.padded_dim) for stack in stacks.values()]
        places, shards = {}, num_sparsecores(topology)
        for array, stack in enumerate(stacks.values()):
            for member in members_of(stack):
                table, shift = member.spec.table, (member.row_offset, member.rotation)
                size = table.vocabulary_size
                places[table.name] = TablePlace(array, size, table.dim, shards, *shift)
        for name, table in tables.items():
            if name not in places:
                places[name] = TablePlace(len(shapes), table.vocabulary_size, table.dim)
                shapes.append((round_up(table.vocabulary_size, topology.num_cores), table.dim))
        return cls(places, shapes, list(stacks))

    @property
    def names(self) -> list[str]:
        """Each array's name, which is its stack's or its table's."""
        return self.stacks + [k for k, at in self.places.items() if at.array >= len(self.stacks)]

    def filled(
        self, rows_of: Callable[[str, jax.Array], jax.Array], padding: float
    ) -> list[jax.Array]:
        """Returns the arrays, given `rows_of(table's name, ids)`. Trace it, to shard the work."""
        arrays = [jnp.full(shape, padding, jnp.float32) for shape in self.shapes]
        for name, place in self.places.items():
            height, width = self.shapes[place.array]
            ids = place.ids_of(height)
            rows = rows_of(name, ids.clip(0, place.size - 1))
            rows = jnp.pad(rows, [(0, 0), (0, width - place.dim)], constant_values=padding)
            inside = (ids >= 0) & (ids < place.size)
            arrays[place.array] = jnp.where(inside[:, None], rows, arrays[place.array])
        return arrays
