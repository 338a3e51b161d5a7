"""The Python side of the kernel: feeds it arrays, and turns its statuses into errors."""

from collections.abc import Sequence
from typing import NamedTuple, NoReturn

import numpy as np

from tpuinput._batch.cleaning import clean
from tpuinput._batch.forms import Leaf, checked
from tpuinput._batch.id_batch import Array, Held, IdBatch, held_by
from tpuinput._batch.tables import ColumnTable, TableIds
from tpuinput._pack import _kernel
from tpuinput._pack.machine import memory_limit
from tpuinput._pack.results import Buffers, Loads, Packed, Stats
from tpuinput._plan.stack import Stack, in_leaf_order, members_of
from tpuinput._spec import rules
from tpuinput._spec.checks import INT32_MAX
from tpuinput._spec.errors import BatchError, CapacityError, ShapeError
from tpuinput._spec.rules import Terms
from tpuinput._spec.specs import FeatureSpec

_FLOAT32 = np.dtype(np.float32)
_ID_TYPES = frozenset(map(np.dtype, (np.int32, np.uint32, np.int64, np.uint64)))


class Counts(NamedTuple):
    """The kernel's `Stats` for one stack."""

    max_ids: int
    max_unique_ids: int
    max_padded_total: int
    invalid_ids: int
    truncated_ids: int
    over_limits: int
    over_buffer: int
    bucket_ids: int
    bucket_unique_ids: int


class KernelInput(NamedTuple):
    """One step. The binding reads these fields by their places."""

    batches: Sequence[IdBatch]  # By leaf.
    arrays: list[Held] | ColumnTable  # By member, as the kernel reads them.
    mask: Array | None
    num_threads: int  # For 0 the kernel counts the CPUs.
    block: Array | None  # From `allocate`, or None only to measure.
    fill_tails: bool


class Outcome(NamedTuple):
    """What one run of the kernel found."""

    counts: Array  # A row for each stack, with the fields of `Counts`.
    fits: bool  # Whether all are within their limits.
    max_ends: bytes  # For each bucket, the latest end of a minibatch that starts there.
    loads: Loads | None


class KernelCaller:
    """Stacks in the kernel's form, and the one block of memory that holds all their buffers.

    `setup` and `sizes` come from `setup_of`. A setup with no limits can only measure.
    """

    path = _kernel.widest_path()  # Tests and benchmarks set a narrower one.

    def __init__(
        self, stacks: Sequence[Stack], setup: _kernel.Setup, sizes: dict[str, int], terms: Terms
    ) -> None:
        self.stacks = tuple(stacks)
        self.members = in_leaf_order(stacks)
        self._setup, self.sizes, self._terms = setup, sizes, terms
        self.names, self._leaves = list(sizes), [member.index for member in self.members]
        self._skips_leaves = self._leaves != list(range(len(self._leaves)))
        self.words = self._setup.place_buffers()
        self._kinds = self.names, Buffers, Stats, IdBatch, held_by

    def pack_plain(
        self, leaves: list[object], num_threads: int, with_loads: bool = False
    ) -> Packed | None:
        """Packs arrays or `IdBatch`es in one call, if they need no conversion and all goes well."""
        try:
            found = self._setup.pack_plain(
                leaves, self.words, self._kinds, with_loads, num_threads, memory_limit(), self.path
            )
        except MemoryError:
            return None
        if not found:
            return None
        buffers, stats, loads = found
        return Packed(buffers, stats, 1, Loads(*loads) if loads else None, self.stacks, {}, {})

    def allocate(self, zeroed: bool) -> Array:
        """Returns a block for `run` to fill and `buffers` to cut up."""
        try:
            if 4 * self.words > memory_limit():
                raise MemoryError
            return _kernel.allocate(self.words, zeroed)
        except MemoryError:
            name, size = max(self.sizes.items(), key=lambda stack: stack[1])
            raise CapacityError(
                f"The buffers take {4 * self.words / 2**30:.1f} GiB, more than this process can "
                f'have ({memory_limit() / 2**30:.1f} GiB at most). The largest is stack "{name}", '
                f"with {size} entries per core. Set a smaller {self._terms.buffer_size}"
                f"{self._terms.finds_buffer_size}."
            ) from None

    def buffers(self, block: Array) -> dict[str, Buffers]:
        return self._setup.buffers_in(block, self.names, Buffers)

    def stats(self, whole: Array, final: Array) -> dict[str, Stats]:
        """Takes the counts of the step as one minibatch, and as it was packed."""
        return self._setup.stats_of(whole, final, self.names, Stats)

    def inputs(self, batches: Sequence[IdBatch]) -> list[Held] | ColumnTable:
        """Returns each feature's arrays as the kernel reads them, copying only those it cannot."""
        if type(batches) is TableIds:
            table = batches.table.select(self._leaves) if self._skips_leaves else batches.table
            if self._setup.takes(table):
                return table
        inputs = list(map(held_by, map(batches.__getitem__, self._leaves)))
        if self._setup.takes(inputs):
            return inputs
        inputs = []
        for member in self.members:
            batch = batches[member.index]
            ids, weights, offsets, width, rows = held_by(batch)
            if rows != member.per_host_batch_size:
                raise wrong_rows(member.path, rows, member.per_host_batch_size)
            if ids.dtype not in _ID_TYPES or not _is_plain(ids):
                ids = _readable_ids(member.spec, ids)
            if weights is not None and (weights.dtype != _FLOAT32 or not _is_plain(weights)):
                with np.errstate(over="ignore"):
                    weights = weights.astype(_FLOAT32, order="C")
            if width >= 0:
                offsets = None
            elif offsets is not None and not _is_plain(offsets):
                offsets = offsets.copy()
            inputs.append((ids, weights, offsets, width, rows))
        return inputs

    def run(
        self,
        steps: list[KernelInput],
        *,
        with_loads: bool = False,
        cuts: int = 0,
        find_max_ends: bool = False,
    ) -> list[Outcome]:
        """Packs each step into its block, or only measures it."""
        try:
            results = self._setup.run(
                steps, with_loads, cuts, find_max_ends, memory_limit(), self.path
            )
        except MemoryError:
            raise CapacityError(
                "There is not enough memory to sort this batch. Use a smaller batch, fewer ids per "
                "row, or fewer threads."
            ) from None
        outcomes = []
        for given, (status, stack, counts, fits, ends, loads) in zip(steps, results, strict=True):
            if status is not None:
                self._explain(status, self.stacks[stack], given)
            outcomes.append(Outcome(counts, fits, ends, Loads(*loads) if loads else None))
        return outcomes

    def _explain(self, status: _kernel.Status, stack: Stack, given: KernelInput) -> NoReturn:
        batches = given.batches
        if status == _kernel.Status.TOO_LARGE:
            ids = sum(len(batches[member.index].values) for member in members_of(stack))
            raise CapacityError(
                f'stack "{stack.name}": this batch, with {ids} ids, is too large to pack. One '
                f"SparseCore may take at most {INT32_MAX} ids, and sorting needs about 50 bytes "
                f"per id, with {memory_limit() / 2**30:.1f} GiB of memory here. Use a smaller "
                "batch, or fewer ids per row."
            )
        if status == _kernel.Status.BAD_GAIN:
            paths = [m.path for m in members_of(stack) if batches[m.index].weights is not None]
            path = paths[0] if len(paths) == 1 else None
            raise BatchError(rules.gain_too_large(paths), path=path)
        # The kernel only says that something is wrong. The NumPy rules find and describe it.
        for member in self.members:
            batch = batches[member.index]
            checked(Leaf(member.path), batch.values, batch.offsets)
            clean(member.path, member.spec, batch, given.mask, self._terms)
        if status == _kernel.Status.BAD_SETUP:
            raise RuntimeError(f'The kernel refused the layout of stack "{stack.name}".')
        raise BatchError(
            f'stack "{stack.name}": the batch changed while it was being packed. Give pack arrays '
            "that no other thread writes to."
        )


def _is_plain(array: Array) -> bool:
    flags = array.flags
    return flags.c_contiguous and flags.aligned


def _readable_ids(spec: FeatureSpec, ids: Array) -> Array:
    if ids.dtype.kind != "O":
        return ids.astype(f"={ids.dtype.kind}{max(ids.dtype.itemsize, 4)}", order="C")
    # Python integers that no one NumPy type holds. Each id outside the table is replaced by a small
    # one that cleaning treats alike: also outside, with the same remainder, and not the padding id.
    size, padding_id = spec.table.vocabulary_size, spec.padding_id
    outside = ids % size + size
    outside[outside == padding_id] += size
    keep = (ids == padding_id) | ((ids >= 0) & (ids < size))
    return np.where(keep, ids, outside).astype(np.int64 if (padding_id or 0) < 0 else np.uint64)


def wrong_rows(path: str, rows: int, size: int) -> ShapeError:
    remedy = (
        f"For a short batch, use pad(batch, {size}) and pass its mask."
        if rows < size
        else "Pass this host's share of the global batch; shard(batch, num_hosts) cuts it."
    )
    return ShapeError(
        f'feature "{path}" has {rows} rows, but per_host_batch_size is {size}. {remedy}',
        path=path,
        value=rows,
    )
