"""Where a stack's tables and features are placed on the SparseCores."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tpuinput._plan.limits import ALIGNMENT
from tpuinput._spec.checks import INT32_MAX, round_up
from tpuinput._spec.errors import SpecError
from tpuinput._spec.specs import FeatureSpec, TableSpec, samples_per_row
from tpuinput._spec.topology import Topology, num_sparsecores


@dataclass(frozen=True)
class Member:
    """One feature's place in its stack.

    With N SparseCores, id `i` lives on SparseCore `(i + rotation) % N`, at local row
    `i // N + row_offset`.
    """

    path: str
    spec: FeatureSpec
    index: int  # Among the leaves of the feature nest.
    per_host_batch_size: int
    rotation: int
    row_offset: int
    sample_offset: int  # The sample id of the feature's first row on each SparseCore.


@dataclass(frozen=True)
class Stack:
    """Tables that the SparseCores look up as one table.

    Attributes:
        name: The key of the stack's limits, buffers and statistics.
        tables: The `TableSpec`s, in the order of their rows.
        combiner: The combiner that the tables share.
        padded_vocabulary_size: The stack's rows, with each table padded to a multiple of 8 rows
            per SparseCore.
        padded_dim: The length of a row. For SparseCores it is padded to a multiple of 8.
    """

    name: str
    tables: tuple[TableSpec, ...]
    combiner: str
    padded_vocabulary_size: int
    padded_dim: int
    _members: tuple[Member, ...]

    def __repr__(self) -> str:
        return f"Stack({self.name!r}, tables={[table.name for table in self.tables]})"


class Replicated(NamedTuple):
    """A feature whose table is copied to every core. Its spec's `max_length` is its width."""

    leaf: int
    path: str
    spec: FeatureSpec


def replicated_features(
    paths: Sequence[str], specs: Sequence[FeatureSpec], least: int
) -> tuple[Replicated, ...]:
    """Returns the features of the tables that have fewer than `least` rows."""
    largest = max(spec.table.vocabulary_size for spec in specs)
    if largest < least:
        raise SpecError(
            f"replicate_below={least} leaves no table for the SparseCores. Lower it to {largest}."
        )
    return tuple(
        Replicated(leaf, path, replace(spec, max_length=spec.max_length or 1))
        for leaf, (path, spec) in enumerate(zip(paths, specs, strict=True))
        if spec.table.vocabulary_size < least
    )


def members_of(stack: Stack) -> tuple[Member, ...]:
    """Returns a stack's features, in the order of their samples."""
    return stack._members  # noqa: SLF001


def in_leaf_order(stacks: Sequence[Stack]) -> list[Member]:
    """Returns the features of all these stacks, in the order of the kernel's inputs."""
    return sorted((m for stack in stacks for m in members_of(stack)), key=lambda m: m.index)


def padded_rows(table: TableSpec, topology: Topology) -> int:
    return round_up(table.vocabulary_size, ALIGNMENT * num_sparsecores(topology) or 1)


def padded_dim(table: TableSpec, topology: Topology) -> int:
    return round_up(table.dim, ALIGNMENT) if topology.sparsecores_per_core else table.dim


def lay_out(
    name: str,
    tables: Sequence[TableSpec],
    features: Sequence[tuple[int, str, FeatureSpec]],
    topology: Topology,
    per_core_batch_size: int,
) -> Stack:
    """Places `tables`, and their `features` as (index, path, spec), each in the order given."""
    shards = num_sparsecores(topology) or 1
    places: dict[str, tuple[int, int]] = {}
    rows = 0
    for position, table in enumerate(tables):
        places[table.name] = (position * topology.sparsecores_per_core % shards, rows // shards)
        rows += padded_rows(table, topology)
    if rows > INT32_MAX:
        raise SpecError(
            f'stack "{name}" has {rows} rows after padding, and ids are int32, which holds '
            f"{INT32_MAX}. Stack fewer tables together, or use a smaller table."
        )

    members = []
    samples = 0
    per_host = per_core_batch_size * topology.cores_per_host
    per_sparsecore = per_core_batch_size // (topology.sparsecores_per_core or 1)
    for index, path, spec in features:
        members.append(Member(path, spec, index, per_host, *places[spec.table.name], samples))
        samples += per_sparsecore * samples_per_row(spec)
    if samples > INT32_MAX:
        raise SpecError(
            f'stack "{name}" has {samples} samples per SparseCore, and sample ids are int32, '
            f"which holds {INT32_MAX}. Use a smaller batch or a smaller max_length."
        )
    dim = padded_dim(tables[0], topology)
    return Stack(name, tuple(tables), tables[0].combiner, rows, dim, tuple(members))
