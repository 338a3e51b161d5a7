"""The shape of a TPU slice, and what a TPU's name says about it."""

import re
import reprlib
from dataclasses import dataclass

from tpuinput._spec.checks import quoted, suggest, whole_number
from tpuinput._spec.errors import SpecError

MAX_CORES = 2**16
MAX_SPARSECORES_PER_CORE = 16
_CHIPS_PER_HOST = 4


@dataclass(frozen=True)
class Generation:
    """The facts about one kind of TPU."""

    name: str
    count_per_chip: int  # The number in a slice's name counts chips (1) or TensorCores (2).
    cores_per_chip: int
    sparsecores_per_core: int
    hbm_bytes_per_chip: int
    chips: tuple[int, ...]  # The number of chips in each available slice.


def _cubes(most: int) -> tuple[int, ...]:
    """A 3-D slice is a power of two of hosts, or a box of 4x4x4 cubes, 64 at most on a side."""
    boxes = {1}
    for _ in range(3):
        boxes = {box * side for box in boxes for side in range(1, 65) if box * side * 64 <= most}
    return (4, 8, 16, 32, *(64 * count for count in sorted(boxes)))


_SQUARES = (1, 4, 8, 16, 32, 64, 128, 256)
_V5E = Generation("v5e", 1, 1, 0, 16 * 10**9, _SQUARES)
_GENERATIONS = {
    "v2": Generation("v2", 2, 2, 0, 16 * 10**9, (4, 16, 32, 64, 128, 256)),
    "v3": Generation("v3", 2, 2, 0, 32 * 2**30, (4, 16, 32, 64, 128, 256, 512, 1024)),
    # Its SparseCores read another format.
    "v4": Generation("v4", 2, 1, 0, 32 * 2**30, _cubes(4096)),
    "v5e": _V5E,
    "v5litepod": _V5E,
    # XPK lists the whole pod. Google's docs say that a job gets at most 6,144 of its chips.
    "v5p": Generation("v5p", 2, 1, 4, 95 * 2**30, _cubes(8960)),
    "v6e": Generation("v6e", 1, 1, 2, 32 * 2**30, _SQUARES),
    "tpu7x": Generation("tpu7x", 2, 2, 2, 192 * 2**30, (1, *_cubes(9216))),
}


def parse_tpu(name: str) -> tuple[Generation, int]:
    """Returns the generation and the number of chips of a slice such as `v5p-32`."""
    found = isinstance(name, str) and re.fullmatch(r"(\w+)-([0-9]{1,6})", name.strip().lower())
    if not found or found[1] not in _GENERATIONS:
        raise SpecError(
            f'{reprlib.repr(name)} is not a TPU name. Write a type and a size, as in "v5p-8". '
            f"The types are {quoted(_GENERATIONS)}."
            + (suggest(found[1], _GENERATIONS) if found else "")
        )
    generation, size = _GENERATIONS[found[1]], int(found[2])
    sizes = [chips * generation.count_per_chip for chips in generation.chips]
    if size not in sizes:
        nearest = sorted(sorted(sizes, key=lambda other: abs(other - size))[:2])
        raise SpecError(
            f'There is no "{name}". The nearest sizes are {found[1]}-{nearest[0]} and '
            f"{found[1]}-{nearest[1]}."
        )
    return generation, size // generation.count_per_chip


@dataclass(frozen=True)
class Topology:
    """The numbers of hosts, cores and SparseCores that a job runs on.

    A job runs on one TPU slice. `Topology.from_name` knows the Cloud TPU slices, and the
    constructor describes anything else. Under a TensorFlow strategy, prefer
    `tpuinput.tf.topology_of(strategy)`, which counts the real devices.

    Args:
        num_hosts: The number of machines. Each feeds the cores that are attached to it.
        cores_per_host: The number of model replicas on one machine. All hosts together may have
            at most 65,536.
        sparsecores_per_core: The number of SparseCores beside one core, at most 16. It is 0 where
            there are none. A `Plan` needs the slice's total to be 0 or a power of two.

    Raises:
        SpecError: A number is not an integer, or is out of range.

    Example:
        >>> import tpuinput
        >>> tpuinput.Topology(num_hosts=2, cores_per_host=4, sparsecores_per_core=2).num_cores
        8
    """

    num_hosts: int
    cores_per_host: int
    sparsecores_per_core: int = 0

    def __post_init__(self) -> None:
        for key, least, most in (
            ("num_hosts", 1, MAX_CORES),
            ("cores_per_host", 1, MAX_CORES),
            ("sparsecores_per_core", 0, MAX_SPARSECORES_PER_CORE),
        ):
            number = whole_number(key, getattr(self, key), minimum=least, maximum=most)
            object.__setattr__(self, key, number)
        whole_number("num_hosts * cores_per_host", self.num_cores, maximum=MAX_CORES)

    @property
    def num_cores(self) -> int:
        """The number of cores on all hosts together."""
        return self.num_hosts * self.cores_per_host

    @classmethod
    def from_name(cls, name: str, *, num_hosts: int | None = None) -> "Topology":
        """Returns the topology of a Cloud TPU slice, such as `v5p-32`.

        | Name | N counts | Cores/chip | SparseCores/core | Chips/host | Memory/chip |
        |---|---|---|---|---|---|
        | `v2-N` | TensorCores | 2 | 0 | 4 | 16 GB |
        | `v3-N` | TensorCores | 2 | 0 | 4 | 32 GiB |
        | `v4-N` | TensorCores, 2 per chip | 1 | 0 | 4 | 32 GiB |
        | `v5e-N`, `v5litepod-N` | chips | 1 | 0 | N up to 8, else 4 | 16 GB |
        | `v5p-N` | TensorCores, 2 per chip | 1 | 4 | 4 | 95 GiB |
        | `v6e-N` | chips | 1 | 2 | N up to 8, else 4 | 32 GiB |
        | `tpu7x-N` | TensorCores | 2 | 2 | 4; `tpu7x-2` has 1 | 192 GiB |

        A v4 has SparseCores, but they read another format than `pack` writes, so they count as 0.
        A v4 can also be set up to show two cores per chip, which its name does not tell.

        For v4 and later, the valid sizes are those that Google's XPK 1.16 lists. For v5p they go
        up to the whole pod, though Google's docs give one job at most 6,144 chips.

        Args:
            name: The accelerator type, as in the table.
            num_hosts: The number of hosts, where the name does not determine it. An 8-chip v5e or
                v6e slice is assumed to be one host. Pass 2 if yours has two.

        Raises:
            SpecError: There is no such slice, and the message gives the two nearest sizes. Or the
                chips cannot be divided evenly over `num_hosts`.

        Example:
            >>> import tpuinput
            >>> tpuinput.Topology.from_name("v5p-32")
            Topology(num_hosts=4, cores_per_host=4, sparsecores_per_core=4)
        """
        generation, chips = parse_tpu(name)
        if num_hosts is None:
            one_host = generation.count_per_chip == 1 and chips <= 8
            num_hosts = 1 if one_host else -(-chips // _CHIPS_PER_HOST)
        num_hosts = whole_number("num_hosts", num_hosts)
        if chips % num_hosts:
            raise SpecError(
                f'"{name}" has {chips} chips, which do not divide over num_hosts={num_hosts}.'
            )
        cores_per_host = chips // num_hosts * generation.cores_per_chip
        return cls(num_hosts, cores_per_host, generation.sparsecores_per_core)


def num_sparsecores(topology: Topology) -> int:
    """Returns the SparseCores of the whole slice."""
    return topology.num_cores * topology.sparsecores_per_core
