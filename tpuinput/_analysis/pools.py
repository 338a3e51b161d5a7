"""Random samples of rows, for the mean number of unique ids under a shuffle."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np

from tpuinput._batch import runs
from tpuinput._batch.id_batch import Array, IdBatch
from tpuinput._parse.rows import RowGatherer, Rows
from tpuinput._plan.plan import Plan
from tpuinput._spec.checks import round_up
from tpuinput._spec.topology import num_sparsecores

ALL_ROWS = -1  # The scale of the last pool.
_FAN = 4  # Each scale of pools is this many times the one before.
# The rows drawn from a pool, and from all the data. A noisier mean would only raise the bound.
_DRAWN_ROWS, _KEPT_ROWS = 1024, 8192

Sample = tuple[int, list[IdBatch]]  # A scale, and rows in random order.


class Pools:
    """Draws rows at random from each pool of 1, 4, 16 ... batches, and from all the rows.

    Unique ids are no sum over rows: the more a pool mixes, the more of them a SparseCore may see.
    """

    def __init__(self, plan: Plan, seed: int = 0) -> None:
        size = plan.per_host_batch_size
        share = plan.global_batch_size // num_sparsecores(plan.topology)
        self._size, self._drawn = size, min(round_up(_DRAWN_ROWS, share), size)
        self._most_kept = round_up(_KEPT_ROWS, size)
        self._random = np.random.default_rng(seed)
        self._waiting: dict[int, list[list[IdBatch]]] = {}  # Parts of each scale's next pool.
        self._kept: list[list[IdBatch]] = []  # The rows with the lowest keys, in parts.
        self._keys, self._highest = np.zeros(0), 1.0

    def add(self, ids: list[IdBatch]) -> Iterator[Sample]:
        """Takes a batch, and yields a sample of each pool that it completes."""
        keys = self._random.random(len(ids[0]))
        if len(low := np.flatnonzero(keys < self._highest)):
            self._kept.append(take(ids, low))
            self._keys = np.append(self._keys, keys[low])
            if len(self._keys) > 2 * self._most_kept or len(self._kept) > 64:
                self._prune()
        for scale in itertools.count() if len(keys) == self._size else ():
            drawn = take(ids, self._random.choice(len(ids[0]), self._drawn, replace=False))
            yield scale, drawn
            parts = self._waiting.setdefault(scale, [])
            parts.append([runs.cut(one, 0, -(-self._drawn // _FAN)) for one in drawn])
            if len(parts) < _FAN:
                return
            ids = join(self._waiting.pop(scale))

    def merge(self, other: Self) -> None:
        """Takes in another pass's sample of all its rows."""
        self._kept += other._kept
        self._keys = np.append(self._keys, other._keys)
        self._prune()

    def of_all_rows(self) -> list[IdBatch]:
        """Returns a whole number of batches. If the rows are fewer, some come twice."""
        self._prune()
        count = len(self._keys)
        turns = [self._random.permutation(count) for _ in range(-(-self._most_kept // count))]
        return take(self._kept[0], np.concatenate(turns)[: self._most_kept])

    def _prune(self) -> None:
        lowest = np.sort(np.argsort(self._keys)[: self._most_kept])
        self._kept, self._keys = [take(join(self._kept), lowest)], self._keys[lowest]
        if len(lowest) == self._most_kept:
            self._highest = float(self._keys.max())


def take(ids: list[IdBatch], rows: Array) -> list[IdBatch]:
    count = len(ids[0])
    gatherer = RowGatherer([(Rows(ids, np.zeros((count, 0), np.float32)), 0, count)])
    return gatherer.gather(rows, wide=False).ids


def join(parts: Sequence[Sequence[IdBatch]]) -> list[IdBatch]:
    return [runs.join(column) for column in zip(*parts, strict=True)]
