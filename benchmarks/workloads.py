"""The batches that the packing benchmarks run on. All are synthetic and seeded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tpuinput import FeatureSpec, IdBatch, Plan, TableSpec, Topology, fit_limits

# The tables of MLPerf's DLRM-DCNv2, and the ids a row of its multi-hot features.
# fmt: off
MLPERF_ROWS = (
    40000000, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, 40000000, 3067956, 405282, 10, 2209,
    11938, 155, 4, 976, 14, 40000000, 40000000, 40000000, 590152, 12973, 108, 36,
)
MLPERF_WIDTHS = (3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1)
# fmt: on
SEQUENCE_ROWS = (10_000_000, 100_000, 1000)  # Such as a history's items, brands and categories.
ONE_HOST = Topology(1, 4, 4)
ZIPF_EXPONENT = 1.05
_SCATTER = 2654435761  # A prime larger than any table, so multiplying by it permutes the rows.

Ids = NDArray[np.int64]
Draw = Callable[[np.random.Generator, int, int], Ids]


@dataclass
class Workload:
    plan: Plan  # With limits fitted to the batch.
    batch: dict[str, Any]
    rows_apart: bool = False  # Whether each of the peer's rows has its own memory, or is a view.
    num_ids: int = field(init=False)

    def __post_init__(self) -> None:
        self.plan = fit_limits(self.plan, [self.batch])
        self.num_ids = sum(getattr(ids, "values", ids).size for ids in self.batch.values())

    def arrays(self) -> list[NDArray[Any]]:
        """Returns all that a packer must read."""
        return [
            array
            for ids in self.batch.values()
            for array in (
                [ids.values, ids.offsets, ids.weights] if isinstance(ids, IdBatch) else [ids]
            )
            if array is not None
        ]


def zipf(rng: np.random.Generator, size: int, count: int) -> Ids:
    """Rank k of `size` has weight k ** -1.05, and the ranks are scattered over the table."""
    head = min(size, 2**16)
    # Past the head, the sum of the weights is as good as their integral, which can be inverted.
    power = 1 - ZIPF_EXPONENT
    start, end = (head + 0.5) ** power, (size + 0.5) ** power
    cumulative = np.cumsum(np.arange(1, head + 1) ** -ZIPF_EXPONENT)
    draws = rng.random(count) * (cumulative[-1] + (end - start) / power)
    ranks = np.searchsorted(cumulative, draws)
    tail = ranks == head
    ranks[tail] = (start + (draws[tail] - cumulative[-1]) * power) ** (1 / power) - 0.5
    return (ranks * _SCATTER + rng.integers(size)) % size


def uniform(rng: np.random.Generator, size: int, count: int) -> Ids:
    return rng.integers(size, size=count)


def one_id(rng: np.random.Generator, size: int, count: int) -> Ids:
    return np.full(count, rng.integers(size))


def dense(
    sizes: Sequence[int] = MLPERF_ROWS,
    widths: Sequence[int] = MLPERF_WIDTHS,
    rows: int = 16384,
    topology: Topology = ONE_HOST,
    *,
    dim: int = 128,
    draw: Draw = zipf,
    dtype: type = np.int32,
    **options: Any,
) -> Workload:
    rng = np.random.default_rng(0)
    features, batch = {}, {}
    for k, (size, width) in enumerate(zip(sizes, widths, strict=True)):
        table = TableSpec(f"t{k:03}", size, dim, "sum")
        features[f"f{k:03}"] = FeatureSpec(table)
        batch[f"f{k:03}"] = draw(rng, size, rows * width).astype(dtype).reshape(rows, width)
    size = rows * topology.num_hosts
    return Workload(Plan(features, topology, global_batch_size=size, **options), batch)


def ragged(rows: int = 4096, rows_apart: bool = False) -> Workload:
    rng = np.random.default_rng(0)
    features, batch = {}, {}
    for k in range(8):
        offsets = np.cumsum([0, *rng.geometric(1 / 20, rows)])
        ids = zipf(rng, 10**6, offsets[-1]).astype(np.int32)
        weights = rng.uniform(0.5, 1.5, len(ids)).astype(np.float32)
        features[f"f{k}"] = FeatureSpec(TableSpec(f"t{k // 2}", 10**6, 128, "mean"))
        batch[f"f{k}"] = IdBatch(ids, offsets, weights)
    return Workload(Plan(features, ONE_HOST, global_batch_size=rows), batch, rows_apart)


def sequences(rows: int = 1024, length: int = 4096, *, full: bool = True) -> Workload:
    """Three features whose every position is a sample. Unless `full`, rows have any length."""
    rng = np.random.default_rng(0)
    features, batch = {}, {}
    for k, size in enumerate(SEQUENCE_ROWS):
        table = TableSpec(f"t{k}", size, 128, "sum")
        features[f"f{k}"] = FeatureSpec(table, sequence=True, max_length=length)
        lengths = np.full(rows, length) if full else rng.integers(length + 1, size=rows)
        ids = zipf(rng, size, lengths.sum()).astype(np.int32)
        offsets = np.cumsum([0, *lengths])
        batch[f"f{k}"] = ids.reshape(rows, length) if full else IdBatch(ids, offsets)
    return Workload(Plan(features, ONE_HOST, global_batch_size=rows), batch)


MAIN: dict[str, Callable[[], Workload]] = {
    "multihot": dense,
    "onehot": lambda: dense(widths=[1] * 26),
    "pod": lambda: dense(rows=4096, topology=Topology(32, 4, 4)),
    "ragged": ragged,
    "stacked": lambda: dense(dim=8, stacking="auto"),
    "small": lambda: dense(MLPERF_ROWS[:4], [4] * 4, rows=512),
}

# In the same table as the six above, but outside their geometric mean.
BESIDE_MAIN: dict[str, Callable[[], Workload]] = {"sequences": sequences}

# Each changes one thing about one of the six above, to show that the speed is not tuned to them.
VARIED: dict[str, Callable[[], Workload]] = {
    "uniform ids": lambda: dense(draw=uniform),
    "one id": lambda: dense(draw=one_id),
    "int64 ids": lambda: dense(dtype=np.int64),
    "200 small tables": lambda: dense([50 + 5 * k for k in range(200)], [1] * 200, rows=4096),
    "one wide feature": lambda: dense([40_000_000], [1000], rows=4096),
    "2 SparseCores": lambda: dense(topology=Topology(1, 4, 2)),
    "12000 rows": lambda: dense(rows=12000),
    "contiguous": lambda: dense(layout="contiguous"),
    "ragged, rows apart": lambda: ragged(rows_apart=True),
}


def one_task() -> Workload:
    """One table on a host with one SparseCore, which threads can share only by cutting it."""
    return dense([40_000_000], [100], rows=4096, topology=Topology(16, 1, 1))
