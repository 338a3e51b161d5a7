"""What packing returns."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tpuinput._plan.stack import Stack


class Buffers(NamedTuple):
    """One stack's input to the SparseCores. Each array is `[cores_per_host, n]`."""

    row_pointers: NDArray[np.int32]
    embedding_ids: NDArray[np.int32]
    sample_ids: NDArray[np.int32]
    gains: NDArray[np.float32]


@dataclass(slots=True)
class Stats:
    """What one stack's ids needed in one batch, and what became of those that were not packed.

    Attributes:
        max_ids_per_partition: The limit that would hold the batch whole, in one minibatch.
        max_unique_ids_per_partition: The limit on distinct ids that would hold the batch whole.
        buffer_size_per_core: The buffer that would hold it whole, in the minibatches it was given.
        dropped_ids: The sum of the next three.
        invalid_ids: Removed by `on_invalid="drop"`.
        truncated_ids: Removed by `truncate`.
        overflow_ids: Removed by `on_overflow="drop"`.
    """

    max_ids_per_partition: int
    max_unique_ids_per_partition: int
    buffer_size_per_core: int
    dropped_ids: int = 0
    invalid_ids: int = 0
    truncated_ids: int = 0
    overflow_ids: int = 0


class Loads(NamedTuple):
    """Statistics for each SparseCore, before any drop or split. Each has a row for each stack."""

    # A row of these three is [cores_per_host, SparseCores of the slice], flattened: what each core
    # asks each owner.
    max_ids: NDArray[np.int32]  # In the fullest of the core's partitions.
    max_unique_ids: NDArray[np.int32]
    entries: NDArray[np.int32]  # In all of them.
    padded_totals: NDArray[np.int32]  # For each of this host's SparseCores, its buffer need.


@dataclass(slots=True, eq=False)
class Packed:
    """One host's input to the SparseCores for one step, as `pack` returns it.

    Attributes:
        buffers: The `Buffers` of each stack, by name.
        stats: The `Stats` of each stack, by name. A replicated table has them too, for its drops.
        num_minibatches: 1, unless `on_overflow="split"` had to split the batch.
        replicated: `(ids, weights)` by path, for the tables under `replicate_below`. They are
            clean, int32 and float32, `[per_host_batch_size, max_length or 1]`, and 0 in the gaps.
        lengths: int32 `[per_host_batch_size]` by path, for each sequence feature: the ids of each
            row after cleaning, and 0 for a masked row. Ids lost to `on_overflow` still count.
    """

    buffers: dict[str, Buffers]
    stats: dict[str, Stats]
    num_minibatches: int = 1
    _loads: Loads | None = field(default=None, repr=False)
    _stacks: tuple[Stack, ...] | None = field(default=None, repr=False)  # As they were laid out.
    replicated: dict[str, tuple[NDArray[np.int32], NDArray[np.float32]]] = field(
        default_factory=dict
    )
    lengths: dict[str, NDArray[np.int32]] = field(default_factory=dict)

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        self.replicated, self.lengths = {}, {}  # Older pickles lack them.
        for name, value in state[1].items():
            setattr(self, name, value)


def loads_of(packed: Packed) -> Loads:
    """Returns the loads of a step that was packed `with_loads`."""
    loads = packed._loads  # noqa: SLF001
    assert loads is not None
    return loads
