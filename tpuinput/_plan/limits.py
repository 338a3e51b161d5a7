"""The fixed sizes that a SparseCore program is compiled for."""

from dataclasses import dataclass

from tpuinput._spec.checks import INT32_MAX, round_up, whole_number
from tpuinput._spec.errors import CapacityError
from tpuinput._spec.rules import OUR_TERMS, Terms
from tpuinput._spec.topology import Topology, num_sparsecores

ALIGNMENT = 8  # Entries. A SparseCore reads 32 bytes at a time.
NUM_BUCKETS = 64  # A minibatch is a range of these, so this is also the most minibatches.
ORDERS = ("file", "shuffle_buffer_size", "shuffle")


@dataclass(frozen=True)
class Limits:
    """The most ids that one stack may have in one step. The TPU program is compiled for them.

    Each table is spread over all SparseCores of the slice. A partition is the ids that one
    SparseCore requests from one SparseCore, for one stack and one step. An entry is one id in one
    sample: an id that appears twice in a sample is one entry.

    `profile` finds limits for a whole training run, and `fit_limits` for given batches.
    `tpuinput.jax.compile_check` tells whether the chip can hold them.

    Args:
        max_ids_per_partition: The most entries in a partition.
        max_unique_ids_per_partition: The most distinct ids in a partition.
        buffer_size_per_core: The number of entries in one core's buffer, which holds all of the
            core's partitions and the gaps between them. It is rounded up to a multiple of 8 for
            each SparseCore. None leaves room for every partition to be full.

    Raises:
        SpecError: A limit is not an integer from 1 to 2³¹ - 1.

    Example:
        >>> import tpuinput
        >>> from tpuinput import FeatureSpec, Limits, Plan, TableSpec, Topology
        >>> feature = FeatureSpec(TableSpec("movies", 100, 8))
        >>> limits = {"movies": Limits(16, 8, buffer_size_per_core=32)}
        >>> plan = Plan(feature, Topology(1, 1, 2), global_batch_size=2, limits=limits)
        >>> tpuinput.pack(plan, [[2, 4], [7]]).buffers["movies"].embedding_ids.shape
        (1, 32)
    """

    max_ids_per_partition: int
    max_unique_ids_per_partition: int
    buffer_size_per_core: int | None = None

    def __post_init__(self) -> None:
        for key, value in vars(self).items():
            if value is not None or key != "buffer_size_per_core":
                object.__setattr__(self, key, whole_number(key, value))


@dataclass(frozen=True)
class Coverage:
    """The runs that limits from `profile` are valid for."""

    orders: tuple[str, ...]  # Of `ORDERS`.
    steps: int
    rows: int  # Those that were profiled,
    total_rows: int  # of these in the files.


def full_buffer_size(max_ids_per_partition: int, topology: Topology, layout: str) -> int:
    """Returns the entries a core needs when every partition of every minibatch is full."""
    partitions = num_sparsecores(topology) * topology.sparsecores_per_core
    return round_up(max_ids_per_partition, ALIGNMENT) * partitions * max_minibatches(layout)


def buffer_size(
    stack: str, limits: Limits, topology: Topology, layout: str, terms: Terms = OUR_TERMS
) -> int:
    """Returns the entries in one core's buffer."""
    size = limits.buffer_size_per_core or full_buffer_size(
        limits.max_ids_per_partition, topology, layout
    )
    size = round_up(size, ALIGNMENT * topology.sparsecores_per_core)
    if size > INT32_MAX:
        raise CapacityError(
            f'stack "{stack}": its limits make a buffer of {size} entries per core, but int32 '
            f"row pointers allow at most {INT32_MAX}. Set a smaller {terms.buffer_size}"
            f"{terms.finds_buffer_size}.",
            value=size,
        )
    return size


def pointers_per_core(topology: Topology, layout: str) -> int:
    per_sparsecore = max(num_sparsecores(topology), ALIGNMENT) * max_minibatches(layout)
    return per_sparsecore * topology.sparsecores_per_core


def max_minibatches(layout: str) -> int:
    return NUM_BUCKETS if layout == "contiguous" else 1
