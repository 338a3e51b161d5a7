"""Random samples of rows, for the mean number of unique ids under a shuffle.

A shuffle window mixes consecutive rows, so the pools are runs of 1, 4, 16 ... batches in file
order, and then all the rows, for a full shuffle. A pool's sample is drawn from the samples of its
four parts, so memory grows only with the logarithm of the rows. The sample of all the rows is a
reservoir: each row gets a random key, and the lowest keys stay. `run_needs.py` has the method.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np

from tpuinput._batch.id_batch import Array, IdBatch
from tpuinput._parse.rows import Rows, gathering, join
from tpuinput._plan.plan import Plan
from tpuinput._spec.checks import round_up
from tpuinput._spec.topology import num_sparsecores

ALL_ROWS = -1  # The scale of the last pool.
_FAN = 4  # Each scale of pools is this many times the one before.
# The rows drawn from a pool, and from all the data. A noisier mean would only raise the bound.
_DRAWN_ROWS, _KEPT_ROWS = 1024, 8192
_MOST_SURPLUS = 3  # Times the rows to keep, that may be held before the rest are dropped.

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
        self._lower_at = self._most_kept  # The count of keys at which `_highest` is next lowered.

    def add(self, ids: list[IdBatch]) -> Iterator[Sample]:
        """Takes a batch, and yields a sample of each pool that it completes."""
        keys = self._random.random(len(ids[0]))
        if len(low := np.flatnonzero(keys < self._highest)):
            self._keep(ids, low, keys[low])
        parts = [ids]
        for scale in itertools.count() if len(keys) == self._size else ():
            count = sum(len(part[0]) for part in parts)
            drawn = take(parts, self._random.choice(count, self._drawn, replace=False))
            yield scale, drawn
            waiting = self._waiting.setdefault(scale, [])
            waiting.append(as_rows(drawn).view(0, -(-self._drawn // _FAN)).ids)
            if len(waiting) < _FAN:
                return
            parts = self._waiting.pop(scale)

    def merge(self, other: Self) -> None:
        """Takes in another pass's sample of all its rows."""
        self._kept += other._kept
        self._keys = np.append(self._keys, other._keys)
        self._prune()

    def __getstate__(self) -> dict[str, Any]:
        if len(self._keys) > self._most_kept:
            self._prune()
        return vars(self)

    def of_all_rows(self) -> list[IdBatch]:
        """Returns a whole number of batches. If the rows are fewer, some come twice."""
        lowest = self._lowest()
        count = len(lowest)
        turns = [self._random.permutation(count) for _ in range(-(-self._most_kept // count))]
        return take(self._kept, lowest[np.concatenate(turns)[: self._most_kept]])

    def _keep(self, ids: list[IdBatch], rows: Array, keys: Array) -> None:
        self._kept.append(ids if len(rows) == len(ids[0]) else take([ids], rows))
        self._keys = np.append(self._keys, keys)
        # The threshold falls well before the rows are pruned, so few are copied only to be dropped.
        if len(self._keys) >= self._lower_at:
            self._lower_at = len(self._keys) + self._most_kept // 4
            self._highest = np.partition(self._keys, self._most_kept - 1)[self._most_kept - 1]
        if len(self._keys) > _MOST_SURPLUS * self._most_kept or len(self._kept) > 64:
            self._prune()

    def _lowest(self) -> Array:
        """Returns the places of the rows to keep, in order."""
        count = min(self._most_kept, len(self._keys))
        return np.sort(np.argpartition(self._keys, count - 1)[:count])

    def _prune(self) -> None:
        lowest = self._lowest()
        self._kept, self._keys = [take(self._kept, lowest)], self._keys[lowest]
        self._lower_at = self._most_kept


def as_rows(ids: list[IdBatch]) -> Rows:
    return Rows(ids, np.zeros((len(ids[0]), 0), np.float32))


def take(parts: Sequence[list[IdBatch]], rows: Array) -> list[IdBatch]:
    """Returns a copy of the rows at these places among those of all the parts."""
    whole = [(as_rows(ids), 0, len(ids[0])) for ids in parts]
    return gathering(whole, rows, wide=False)(0, len(rows)).ids


def joined(parts: Sequence[list[IdBatch]]) -> list[IdBatch]:
    """Returns the rows of all the parts. A single part is not copied."""
    return parts[0] if len(parts) == 1 else join(list(map(as_rows, parts)), wide=False).ids
