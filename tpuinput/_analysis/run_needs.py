"""The limits that a stack needs over a whole run, in any order, from one pass in file order.

Each SparseCore takes `r` rows of a step, and sends each id to the SparseCore that owns its row of
the table. The ids from one sender to one owner are a partition. A limit is the larger of two needs,
plus the headroom.

In file order the need is counted. A window of `r` rows slides over the data one row at a time, so
it sees a burst wherever a host's share or a batch starts. Unique ids are counted through a hash
table, where a collision can only raise the count. `packing_tally.py` also sends each batch through
the packing kernel, for the needs of the batches as the files cut them.

Under a shuffle, a partition's load is a sum over `r` rows drawn from some pool, and `tails.py`
bounds it. `CHANCE` is split equally over the three limits of every stack. Their pools are:

- Ids: each half of a host's batch, in file order. Any shuffle window of one batch contains an
  aligned half batch, so these are the smallest pools, and the worst for sorted data. A larger
  window or a full shuffle mixes them. The bound is convex, so mixing only lowers it.
- Buffer: the same pools, for all of a row's entries; then the most that alignment can add.
- Unique ids: those of `pools.py`, since mixing raises this count. Random rows of each pool give its
  mean, and the longest rows are assumed to bring all the new ids.

No limit exceeds what is possible: `r` times the longest row, or the table rows that one SparseCore
owns. The tallies are sums and maxima of a fixed size, so memory is flat and passes can be merged.

The method assumes that:

- The run's rows are like the profiled ones. Nothing but the headroom covers a row longer than any
  seen, or an id that becomes more frequent. A few thousand rows show little of a long tail.
- The order is that of the files or one of our shuffles. Sorting or bucketing rows afterwards is not
  covered, and nor is another order of the files, for a window that spans two of them.
- A shuffle window's rows are independent draws from it. Drawing without replacement only narrows
  the tail.
- A window that cuts through a pool gets an even share of it.
- Samples give the mean of the unique ids, so that limit is not a strict bound.

`tests/analysis/test_run_limits.py` compares the bound with the exact binomial tail, and with
simulated runs.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

import tpuinput._analysis._counters as _counters
from tpuinput._analysis.pools import ALL_ROWS, Sample
from tpuinput._analysis.tails import GRID, Tail, growth_of, usable
from tpuinput._batch.id_batch import Array, IdBatch, held_by
from tpuinput._pack.results import Stats
from tpuinput._plan.limits import ALIGNMENT
from tpuinput._plan.plan import Plan
from tpuinput._plan.stack import Stack, members_of
from tpuinput._spec.checks import round_up
from tpuinput._spec.topology import num_sparsecores

CHANCE = 0.01  # Of any overflow in the run.
# Pools wait to be added to a tail together, as one alone is too small to pay for NumPy's calls.
_WAITING_NUMBERS = 2**15  # In the largest array that they need.


class _Pool(NamedTuple):
    histogram: Array  # [bin, owner], as a window gives it.
    rows: int


class _Drawn(NamedTuple):
    pool: _Pool
    new_ids: Array  # [owner]: the unique ids that so many rows bring.


class StackScan:
    """One stack's tallies of clean host batches, in file order. Those of several passes merge."""

    def __init__(self, plan: Plan, stack: Stack) -> None:
        self._plan, self._stack, self.members = plan, stack, members_of(stack)
        # The most of any run of a SparseCore's rows: ids and unique ids in a partition, and entries
        # in all; then the most of one row, in a partition and in all.
        self._peaks: tuple[int, ...] = (0,) * 5
        self._ids, self._entries = Tail(), Tail()
        self._unique = defaultdict[int, Tail](Tail)  # By the scale of the pools.
        self._shards = num_sparsecores(plan.topology)
        self._rows = plan.global_batch_size // self._shards
        # A window of one batch contains an aligned half batch, so those are the smallest pools.
        self._pool_rows = max(plan.per_host_batch_size // 2, 1)
        self._in_order = _counters.Window(self._shards, self._rows)
        self._mixed = _counters.Window(self._shards, self._rows)
        self._pools: list[_Pool] = []  # Waiting. A short pool joins the last.
        self._drawn = defaultdict[int, list[_Drawn]](list)  # Waiting, by scale.
        self._whole, self._count = self._in_order.take_histogram(), 0  # Of all the rows.

    def add(self, ids: Sequence[IdBatch], samples: Sequence[Sample]) -> None:
        """Takes the next rows, of every feature of the plan, and samples of the pools they end."""
        columns, count = self._columns(ids), len(ids[self.members[0].index])
        for start in range(0, count, self._pool_rows):
            rows = min(self._pool_rows, count - start)
            self._in_order.add(columns, start, start + rows)
            histogram = self._in_order.take_histogram()
            if self._pools and rows < self._pool_rows:
                last = self._pools.pop()
                histogram, rows = _plus(histogram, last.histogram), rows + last.rows
            elif _are_enough(len(self._pools), histogram):
                self._add_pools()
            self._pools.append(_Pool(histogram, rows))
        self._peaks = self._in_order.peaks()
        for sample in samples:
            self.add_sample(*sample)

    def add_sample(self, scale: int, ids: Sequence[IdBatch]) -> None:
        """Takes rows drawn at random from one pool: a whole number of SparseCores' shares."""
        drawn = len(ids[0])
        self._mixed.add(self._columns(ids), 0, drawn)
        pool, new_ids = _Pool(self._mixed.take_histogram(), drawn), self._mixed.take_unique_sums()
        if scale == ALL_ROWS:  # A sample misses the rarest rows.
            self._add_pools()
            pool, new_ids = _Pool(self._whole, self._count), new_ids * self._count / drawn
        self._drawn[scale].append(_Drawn(pool, new_ids[0]))
        if _are_enough(len(self._drawn[scale]), pool.histogram):
            self._add_drawn(scale)

    def merge(self, later: Self, seam: Sequence[IdBatch]) -> None:
        """Takes in a scan of the next rows. `seam` has the rows on both sides of their border."""
        self._add_waiting()
        later._add_waiting()
        self._ids.merge(later._ids)
        self._entries.merge(later._entries)
        for scale, tail in later._unique.items():
            self._unique[scale].merge(tail)
        small, large = sorted((self._whole, later._whole), key=len)
        self._whole, self._count = _plus(large, small), self._count + later._count
        window = _counters.Window(self._shards, self._rows)
        window.add(self._columns(seam), 0, len(seam[0]))
        self._peaks = tuple(map(max, self._peaks, later._peaks, window.peaks()))

    def __getstate__(self) -> dict[str, Any]:
        """A scan that was pickled can merge and take samples, but no further rows."""
        return {k: v for k, v in vars(self).items() if not isinstance(v, _counters.Window)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _mixed=_counters.Window(state["_shards"], state["_rows"]))

    def needs(self, steps: int) -> tuple[Stats, Stats]:
        """Returns what the stack needs in file order, and under any shuffle."""
        self._add_waiting()
        shards, rows, plan = self._shards, self._rows, self._plan
        ids, unique, entries, in_a_row, longest = self._peaks
        # Each of three limits of each stack gets an equal share of the chance.
        odds = steps * shards, CHANCE / (3 * len(plan.stacks))
        # A load is whole, so one that is under the bound is at most its floor.
        most_entries = min(int(self._entries.bound(*odds, usable(longest))), rows * longest)
        most_ids = min(int(self._ids.bound(*odds, usable(in_a_row))), rows * in_a_row, most_entries)
        most_unique = max(int(one.bound(*odds, usable(in_a_row))) for one in self._unique.values())
        owned = sum(-(-table.vocabulary_size // shards) for table in self._stack.tables)

        def stats(ids: int, unique: int, entries: int) -> Stats:
            padded = entries + (ALIGNMENT - 1) * min(entries, shards)
            size = min(padded, shards * round_up(ids, ALIGNMENT))
            return Stats(ids, min(unique, ids, owned), size * plan.topology.sparsecores_per_core)

        return stats(ids, unique, entries), stats(most_ids, most_unique, most_entries)

    def _add_waiting(self) -> None:
        self._add_pools()
        for scale in list(self._drawn):
            self._add_drawn(scale)

    def _add_pools(self) -> None:
        if self._pools:
            (histograms, rows), self._pools = _stacked(self._pools), []
            self._whole = _plus(histograms.sum(axis=1), self._whole)
            self._count += int(rows.sum())
            growth = _growth(histograms, rows)
            self._ids.add(growth[..., :-1], self._rows, rows)
            self._entries.add(growth[..., -1:], self._rows, rows)

    def _add_drawn(self, scale: int) -> None:
        pools, new_ids = zip(*self._drawn.pop(scale), strict=True)
        histograms, rows = _stacked(pools)
        # A row brings no more new ids than entries. At worst, the longest rows bring them all.
        sizes = _bin_sizes(len(histograms))[:, None, None]
        entries = histograms[..., :-1] * sizes
        in_longer_rows = entries.sum(axis=0) - entries.cumsum(axis=0)
        bringing = np.clip(np.array(new_ids) - in_longer_rows, 0, entries) / sizes
        self._unique[scale].add(_growth(bringing, rows), self._rows, np.ones(len(rows)))

    def _columns(
        self, ids: Sequence[IdBatch]
    ) -> list[tuple[Array, Array | None, int, int, int, bool]]:
        columns = []
        for member in self.members:
            values, _, offsets, width, _ = held_by(ids[member.index])
            place = member.rotation, member.row_offset * self._shards, member.spec.sequence
            columns.append((values, offsets if width < 0 else None, width, *place))
        return columns


def _are_enough(count: int, histogram: Array) -> bool:
    bins, owners = histogram.shape
    return bool(count * max(bins, len(GRID)) * owners >= _WAITING_NUMBERS)


def _stacked(pools: Sequence[_Pool]) -> tuple[Array, Array]:
    """Returns `[bin, pool, owner]`, and each pool's rows. The last pool has the most bins."""
    bins, owners = pools[-1].histogram.shape
    histograms = np.zeros((bins, len(pools), owners), np.int64)
    for number, (histogram, _) in enumerate(pools):
        histograms[: len(histogram), number] = histogram
    return histograms, np.array([pool.rows for pool in pools])


def _growth(histograms: Array, rows: Array) -> Array:
    used = np.flatnonzero(histograms.any(axis=(1, 2)))
    return growth_of(histograms[used], _bin_sizes(len(histograms))[used], rows)


def _plus(later: Array, earlier: Array) -> Array:
    """Adds two histograms of one window. It only ever gains bins."""
    total = later.copy()
    total[: len(earlier)] += earlier
    return total


@functools.cache
def _bin_sizes(count: int) -> Array:
    return np.array([_counters.largest_in(number) for number in range(count)], float)
