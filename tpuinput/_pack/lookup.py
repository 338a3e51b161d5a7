"""Computes activations from packed buffers alone, as the SparseCores would."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tpuinput._batch.id_batch import Array, offsets_of
from tpuinput._pack.pack import check_packable
from tpuinput._pack.results import Buffers, Packed
from tpuinput._plan.limits import ALIGNMENT, max_minibatches, pointers_per_core
from tpuinput._plan.plan import Plan, view_of
from tpuinput._plan.stack import Stack, members_of
from tpuinput._spec.checks import whole_number
from tpuinput._spec.errors import BatchError, ShapeError, SpecError
from tpuinput._spec.specs import FeatureSpec, TableSpec, samples_per_row
from tpuinput._spec.topology import num_sparsecores

_CHUNK_VALUES = 2**22  # The most table values gathered at once.


def lookup(plan: Plan, packed: Packed, tables: Mapping[str, ArrayLike]) -> Any:
    """Returns the vectors that the SparseCores would compute from one host's buffers.

    Use it for tests and debugging. It runs in NumPy and needs no TPU.

    Args:
        plan: The `Plan` that the batch was packed with.
        packed: The `Packed` that `pack` returned.
        tables: `{table name: array}`. Each array is `[vocabulary_size, dim]`, with the vector of
            id `i` in row `i`. Do not stack, pad or shard them.

    Returns:
        An array for each feature, in the structure of `plan.features`. Its shape is
        `[per_host_batch_size, dim]`, or `[per_host_batch_size, max_length, dim]` for a sequence.
        It is float64 if its table is, and otherwise float32.

    Raises:
        SpecError: A table, or a stack's buffers, are missing.
        ShapeError: A table has the wrong shape, or the buffers were packed with another plan.
        BatchError: The buffers point outside a table or outside the batch.

    Example:
        >>> import tpuinput
        >>> from tpuinput import FeatureSpec, Plan, TableSpec, Topology
        >>> features = {"movie": FeatureSpec(TableSpec("movies", vocabulary_size=3, dim=1))}
        >>> plan = Plan(features, Topology(1, 1, 2), global_batch_size=2)
        >>> batch = {"movie": [[0, 2], []]}
        >>> plan = tpuinput.fit_limits(plan, [batch])
        >>> tables = {"movies": [[10.0], [20.0], [40.0]]}
        >>> tpuinput.lookup(plan, tpuinput.pack(plan, batch), tables)["movie"].tolist()
        [[25.0], [0.0]]
    """
    check_packable(plan, needs_limits=False)
    if not hasattr(packed, "buffers"):
        raise SpecError(f"packed must be the result of pack, not {type(packed).__name__}.")
    packed_for = getattr(packed, "_stacks", None)  # Buffers made elsewhere do not say.
    if packed_for not in (None, tuple(plan.stacks.values())):
        raise ShapeError("The buffers were not packed with this plan: its stacks or rows differ.")
    most = max_minibatches(plan.layout)
    minibatches = whole_number("num_minibatches", packed.num_minibatches, maximum=most)
    results: dict[int, Array] = {}
    for stack in plan.stacks.values():
        if stack.name not in packed.buffers:
            raise SpecError(f'There are no buffers for stack "{stack.name}". Pack with this plan.')
        entries = _entries(plan, stack.name, packed.buffers[stack.name], minibatches)
        results.update(_activations(plan, stack, tables, entries))
    for leaf, path, spec in view_of(plan).replicated:
        if path not in getattr(packed, "replicated", ()):
            raise SpecError(f'There are no ids for feature "{path}". Pack with this plan.')
        results[leaf] = _gathered(spec, _table(tables, spec.table), *packed.replicated[path])
    return view_of(plan).structure.unflatten(results[index] for index in range(len(results)))


def _entries(plan: Plan, name: str, buffers: Buffers, minibatches: int) -> tuple[Array, ...]:
    """Returns the entries' asking SparseCores, owners, local rows, sorted sample ids and gains."""
    topology = plan.topology
    cores, per_core = topology.cores_per_host, topology.sparsecores_per_core
    pointers = np.asarray(buffers.row_pointers)
    columns = [np.asarray(a) for a in (buffers.embedding_ids, buffers.sample_ids, buffers.gains)]
    local_rows, sample_ids, _ = columns
    size = local_rows.shape[-1]
    if pointers.shape != (cores, pointers_per_core(topology, plan.layout)) or any(
        column.shape != (cores, size) for column in columns
    ):
        raise ShapeError(f'The buffers of stack "{name}" were not packed with this plan.')

    # One line for each run of pointers that counts from the same place.
    segment = max(num_sparsecores(topology), ALIGNMENT)
    lines = cores if plan.layout == "contiguous" else cores * per_core
    ends = pointers[:, : per_core * minibatches * segment].reshape(lines, -1).astype(np.int64)
    starts = np.zeros_like(ends)
    starts[:, 1:] = -(-ends[:, :-1] // ALIGNMENT) * ALIGNMENT
    line_size = cores * size // lines
    if (ends < starts).any() or (ends > line_size).any():
        raise BatchError(f'The row pointers of stack "{name}" decrease, or point past the buffer.')
    sizes = (ends - starts).ravel()
    starts += np.arange(lines)[:, None] * line_size
    offsets = offsets_of(sizes)
    partition = np.repeat(np.arange(len(sizes)), sizes)
    positions = np.arange(offsets[-1]) + (starts.ravel() - offsets[:-1])[partition]
    order = np.argsort(sample_ids.ravel()[positions], kind="stable")
    partition, positions = partition[order], positions[order]
    asker, owner = partition // (minibatches * segment), partition % segment
    return asker, owner, *(column.ravel()[positions] for column in columns)


def _activations(
    plan: Plan, stack: Stack, tables: Mapping[str, ArrayLike], entries: Sequence[Array]
) -> Iterator[tuple[int, Array]]:
    shards = num_sparsecores(plan.topology)
    rows = plan.per_core_batch_size // plan.topology.sparsecores_per_core
    asker, owner, local_row, sample, gain = entries
    claimed = 0
    for member in members_of(stack):
        spec, samples = member.spec, rows * samples_per_row(member.spec)
        table = _table(tables, spec.table)
        bounds = member.sample_offset, member.sample_offset + samples
        span = slice(*np.searchsorted(sample, bounds))
        ids = (local_row[span].astype(np.int64) - member.row_offset) * shards
        ids += (owner[span] - member.rotation) % shards
        if len(ids) and (ids.min() < 0 or ids.max() >= len(table)):
            raise BatchError(
                f'feature "{member.path}": the buffers point outside table "{spec.table.name}". '
                "They were not packed with this plan."
            )
        targets = asker[span] * samples + (sample[span] - member.sample_offset)
        total = np.zeros((plan.per_host_batch_size * samples_per_row(spec), spec.table.dim))
        step = max(1, _CHUNK_VALUES // spec.table.dim)
        for start in range(0, len(ids), step):
            part = slice(start, start + step)
            np.add.at(total, targets[part], table[ids[part]] * gain[span][part, None].astype(float))
        shape = (plan.per_host_batch_size, *([-1] if spec.sequence else []), spec.table.dim)
        dtype = np.float64 if table.dtype == np.float64 else np.float32
        claimed += len(ids)
        yield member.index, total.astype(dtype).reshape(shape)
    if claimed != len(sample):
        raise BatchError(f'The buffers of stack "{stack.name}" hold sample ids of no feature.')


def _gathered(spec: FeatureSpec, table: Array, ids: Array, weights: Array) -> Array:
    if spec.sequence:
        ids, weights = ids[..., None], weights[..., None]
    gains = weights.astype(float)[..., None]
    if spec.table.combiner != "sum":
        total = np.sum if spec.table.combiner == "mean" else np.linalg.norm
        divisors = total(gains, axis=-2, keepdims=True)
        gains = np.divide(gains, divisors, np.zeros_like(gains), where=divisors != 0)
    vectors: Array = (table[ids] * gains).sum(-2)
    return vectors.astype(np.float64 if table.dtype == np.float64 else np.float32)


def _table(tables: Mapping[str, ArrayLike], spec: TableSpec) -> Array:
    if not isinstance(tables, Mapping) or spec.name not in tables:
        raise SpecError(f'tables must be {{table name: array}}, and "{spec.name}" is not in it.')
    table = np.asarray(tables[spec.name])
    if table.shape != (spec.vocabulary_size, spec.dim):
        raise ShapeError(
            f'table "{spec.name}" has shape {table.shape}, but its spec says '
            f"{(spec.vocabulary_size, spec.dim)}."
        )
    return table
