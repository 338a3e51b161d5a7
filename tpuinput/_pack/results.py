"""What packing returns."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tpuinput._plan.stack import Stack


class Buffers(NamedTuple):
    """One stack's input to the SparseCores: a named tuple of arrays with one row per core.

    Attributes:
        row_pointers: Where each partition ends in the other three arrays, as int32.
        embedding_ids: For each entry, the id's row on the SparseCore that holds it, as int32.
        sample_ids: For each entry, the sample that its vector is added to, as int32.
        gains: For each entry, the id's weight divided by the combiner's divisor, as float32.
    """

    row_pointers: NDArray[np.int32]
    embedding_ids: NDArray[np.int32]
    sample_ids: NDArray[np.int32]
    gains: NDArray[np.float32]


@dataclass(slots=True)
class Stats:
    """The limits that one stack needed for one batch, and the ids that were not packed.

    Attributes:
        max_ids_per_partition: The smallest such limit that holds the batch in one minibatch.
        max_unique_ids_per_partition: The smallest limit on distinct ids that holds the batch in
            one minibatch.
        buffer_size_per_core: The smallest buffer that holds the batch, in the minibatches that
            it was split into.
        dropped_ids: The sum of `invalid_ids`, `truncated_ids` and `overflow_ids`.
        invalid_ids: The number of ids that `on_invalid="drop"` removed.
        truncated_ids: The number of ids that `truncate` removed.
        overflow_ids: The number of ids that `on_overflow="drop"` removed, counted as
            jax-tpu-embedding counts them: an entry past the end of the buffer counts once, even
            if its id appeared several times in the sample.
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
        buffers: The `Buffers` of each stack, by stack name.
        stats: The `Stats` of each stack, by stack name. Each replicated table also has `Stats`,
            under its name, which count its dropped ids.
        num_minibatches: 1, unless `on_overflow="split"` had to split the batch.
        replicated: `(ids, weights)` by path, for the features of tables under `replicate_below`.
            They are cleaned int32 and float32 arrays, `[per_host_batch_size, max_length or 1]`.
            Both are 0 after a row's last id.
        lengths: An int32 array `[per_host_batch_size]` by path, for each sequence feature. It
            gives the number of ids in each row after cleaning, so later positions are padding. A
            masked row has 0. An id that `on_overflow="drop"` removed keeps its position, and so
            still counts.

    Example:
        >>> import tpuinput
        >>> from tpuinput import FeatureSpec, Limits, Plan, TableSpec, Topology
        >>> movies, limits = TableSpec("movies", 100, 8), {"movies": Limits(8, 8)}
        >>> seen = FeatureSpec(movies, sequence=True, max_length=3, truncate="keep_last")
        >>> plan = Plan({"seen": seen}, Topology(1, 1, 2), global_batch_size=2, limits=limits)
        >>> packed = tpuinput.pack(plan, {"seen": [[1, 2, 3, 4], [5]]})
        >>> packed.lengths["seen"].tolist(), packed.stats["movies"].truncated_ids
        ([3, 1], 1)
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
