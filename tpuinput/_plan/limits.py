"""The fixed sizes that a SparseCore program is compiled for."""

from dataclasses import dataclass

from tpuinput._spec.checks import INT32_MAX, round_up, whole_number
from tpuinput._spec.errors import CapacityError
from tpuinput._spec.rules import OUR_TERMS, Terms
from tpuinput._spec.topology import Topology, num_sparsecores

ALIGNMENT = 8  # Entries. A SparseCore reads 32 bytes at a time.
NUM_BUCKETS = 64  # A minibatch is a run of these, so this is also the most minibatches.
ORDERS = ("file", "shuffle_buffer_size", "shuffle")


@dataclass(frozen=True)
class Limits:
    """How many ids one stack may bring in one step.

    A partition is the ids that one SparseCore asks another for.

    Attributes:
        max_ids_per_partition: The most entries in a partition. An id that stands twice in one
            sample is one entry.
        max_unique_ids_per_partition: The most distinct ids in a partition.
        buffer_size_per_core: The entries in one core's buffer, rounded up to a multiple of 8 for
            each SparseCore. None leaves room for every partition to be full.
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
    """What limits from `profile` hold for."""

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
            f'stack "{stack}": its limits make a buffer of {size} entries a core, and int32 row '
            f"pointers reach {INT32_MAX}. Set a smaller {terms.buffer_size}"
            f"{terms.finds_buffer_size}.",
            value=size,
        )
    return size


def pointers_per_core(topology: Topology, layout: str) -> int:
    per_sparsecore = max(num_sparsecores(topology), ALIGNMENT) * max_minibatches(layout)
    return per_sparsecore * topology.sparsecores_per_core


def max_minibatches(layout: str) -> int:
    return NUM_BUCKETS if layout == "contiguous" else 1
