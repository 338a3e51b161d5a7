"""What `profile` learns from packing each batch in file order, and from shuffled samples."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import compress
from typing import Any, Self

import numpy as np

from tpuinput._analysis.pools import ALL_ROWS, Pools, as_rows, joined, take
from tpuinput._analysis.run_needs import StackScan
from tpuinput._batch.id_batch import Array, IdBatch, uniform, width_of
from tpuinput._batch.split import pad
from tpuinput._pack.engine import Engine
from tpuinput._pack.fit import fitted_limits, peak
from tpuinput._pack.results import Stats, loads_of
from tpuinput._plan.limits import Coverage, Limits
from tpuinput._plan.plan import FittedLimits, Plan, view_of
from tpuinput._spec.topology import num_sparsecores

HOLD_OUT_EVERY = 5
_TIMELINE_POINTS = 512
_SHUFFLED_BATCHES = 32  # At most, that are measured to be shown.
_WORKING_HEADROOM = 0.25  # Keeps the buffers from being checked again for each new peak.
_IDS_PER_THREAD = 2**18  # With fewer, waking a thread is a large share of the work.


class PackingTally:
    """Measures each batch of clean ids as packing does, and keeps each stack's needs.

    Args:
        threads: The most threads to use. With more than 1, `each` is the `map` of their pool.
    """

    def __init__(
        self,
        plan: Plan,
        headroom: float,
        *,
        seed: int = 0,
        threads: int = 1,
        each: Callable[..., Iterable[None]] = map,
    ) -> None:
        self._plan, self._headroom, self._threads = plan, headroom, threads
        self._each = each if threads > 1 else map
        view = view_of(plan)
        # A clean id that equals the padding id got there by wrapping, and stays.
        specs = (dataclasses.replace(spec, padding_id=None) for spec in view.specs)
        features = view.structure.unflatten(specs)
        self._working = dataclasses.replace(plan, features=features, on_overflow="error", limits={})
        self._checked: dict[str, Limits] = {}  # Limits whose buffers are known to be possible.
        self._pools = Pools(plan, seed)
        # The first and the last rows seen, as many as a SparseCore's share of a batch.
        self._head: list[IdBatch] = []
        self._tail: list[IdBatch] = []
        self._scans = {name: StackScan(plan, stack) for name, stack in plan.stacks.items()}
        # After `finish`: rows drawn from all the data, and what each stack needs for the run, in
        # file order and under a shuffle.
        self._drawn: list[IdBatch] = []
        self.in_order: dict[str, Stats] = {}
        self.shuffled: dict[str, Stats] = {}
        self.batches = 0
        self.needs = {name: Stats(0, 0, 0) for name in plan.stacks}
        self.loads = np.zeros((len(plan.stacks), num_sparsecores(plan.topology)), np.int64)
        # Each point has each stack's fullest partition, over `batches_per_point` batches.
        self.timeline: list[Array] = []
        self.batches_per_point = 1
        self._fitting_needs = dict(self.needs)  # Without the held-out batches.
        self._held_out = 0
        self._overflows: list[dict[str, Stats]] = []  # Held out, and over the limits so far.
        self._prune_at = 64

    def add(self, ids: list[IdBatch]) -> None:
        """Takes the next batch, which is short only if it is the last."""
        samples = list(self._pools.add(ids))
        self._for_each_scan(ids, lambda scan: scan.add(ids, samples))
        self._keep_edges(ids)
        size = self._plan.per_host_batch_size
        padded, mask = (ids, None) if len(ids[0]) == size else pad(ids, size)
        threads = max(1, min(sum(map(_count_ids, ids)) // _IDS_PER_THREAD, self._threads))
        packed = self._measurer.pack(padded, mask, num_threads=threads, with_loads=True)
        stats = {name: packed.stats[name] for name in self.needs}
        self.needs = _peaks(self.needs, stats)
        self._check_buffers(stats)
        by_core = loads_of(packed).entries.reshape(len(self.loads), -1, self.loads.shape[1])
        self.loads += by_core.sum(axis=1)
        self._extend_timeline(np.array([s.max_ids_per_partition for s in stats.values()]))
        if self.batches % HOLD_OUT_EVERY == 1 and mask is None:
            self._held_out += 1
            self._overflows.append(stats)
            if len(self._overflows) > self._prune_at:  # Limits only grow, so what fits now will.
                self._overflows = self._still_over()
                self._prune_at = 64 + 2 * len(self._overflows)
        else:
            self._fitting_needs = _peaks(self._fitting_needs, stats)
        self.batches += 1

    def merge(self, later: Self) -> None:
        """Takes in the tally of the rows that follow. No batch can be added afterwards."""
        seam = joined([self._tail, later._head])
        for name, scan in self._scans.items():
            scan.merge(later._scans[name], seam)
        self._tail = later._tail
        self._pools.merge(later._pools)
        self.needs = _peaks(self.needs, later.needs)
        self._fitting_needs = _peaks(self._fitting_needs, later._fitting_needs)
        self.loads += later.loads
        self._held_out += later._held_out
        self._overflows += later._overflows
        for batch in range(later.batches):
            self._extend_timeline(later.timeline[batch // later.batches_per_point])
            self.batches += 1

    def _keep_edges(self, ids: list[IdBatch]) -> None:
        share = self._plan.global_batch_size // num_sparsecores(self._plan.topology)
        self._head = self._head or as_rows(ids).view(0, share).ids
        if self._tail and len(ids[0]) < share:
            ids = joined([self._tail, ids])
        self._tail = as_rows(ids).view(max(len(ids[0]) - share, 0), len(ids[0])).ids

    def finish(self, steps: int) -> None:
        """Works out the needs of a run of so many steps."""
        ids = self._drawn = self._pools.of_all_rows()
        self._for_each_scan(ids, lambda scan: scan.add_sample(ALL_ROWS, ids))
        for name, scan in self._scans.items():
            in_order, self.shuffled[name] = scan.needs(steps)
            self.in_order[name] = peak(in_order, self.needs[name])

    @cached_property
    def shuffled_batches(self) -> list[dict[str, Stats]]:
        """After `finish`, the needs of some batches drawn from all the rows, for a chart."""
        random, size = np.random.default_rng(0), self._plan.per_host_batch_size
        count = min(_SHUFFLED_BATCHES, 1 + self.batches // 4)
        draws = (random.permutation(len(self._drawn[0]))[:size] for _ in range(count))
        return [self._measurer.pack(take([self._drawn], rows)).stats for rows in draws]

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if not isinstance(value, Engine)}

    @cached_property
    def _measurer(self) -> Engine:
        """Checks, sorts and merges a batch as packing does, but writes no buffers."""
        return Engine(self._plan.topology, [*self._working.stacks.values()], None)

    def _check_buffers(self, stats: dict[str, Stats]) -> None:
        """Raises what packing would, if a batch needs buffers that cannot be had."""
        if self._checked and all(_excess(stats[name], self._checked[name]) <= 1 for name in stats):
            return
        plan, self._checked = self._plan, _fit(self._working, self.needs, _WORKING_HEADROOM)
        stacks = [*plan.stacks.values()]
        # With no ids and lazy tails, the buffers are allocated but hardly written.
        engine = Engine(plan.topology, stacks, self._checked, layout=plan.layout, lazy_tail_bytes=0)
        empty = uniform(np.zeros(0, np.int32), plan.per_host_batch_size, 0)
        engine.pack([empty] * len(view_of(plan).specs), num_threads=1)

    def _for_each_scan(self, ids: list[IdBatch], work: Callable[[StackScan], None]) -> None:
        """Gives the large stacks to the pool, and does the others meanwhile."""
        scans, sizes = self._scans.values(), list(map(_count_ids, ids))
        is_large = [sum(sizes[m.index] for m in one.members) >= _IDS_PER_THREAD for one in scans]
        started = self._each(work, compress(scans, is_large))
        for scan, large in zip(scans, is_large, strict=True):
            if not large:
                work(scan)
        list(started)

    def _extend_timeline(self, fullest: Array) -> None:
        if self.batches % self.batches_per_point:
            self.timeline[-1] = np.maximum(self.timeline[-1], fullest)
            return
        if len(self.timeline) == _TIMELINE_POINTS:
            self.timeline = list(np.maximum(self.timeline[::2], self.timeline[1::2]))
            self.batches_per_point *= 2
        self.timeline.append(fullest)

    def _still_over(self) -> list[dict[str, Stats]]:
        limits = _fit(self._plan, self._fitting_needs, self._headroom)
        over = (
            {name: stats for name, stats in batch.items() if _excess(stats, limits[name]) > 1}
            for batch in self._overflows
        )
        return list(filter(None, over))

    def fitted_plan(self, coverage: Coverage) -> Plan:
        limits = _fit(self._plan, _peaks(self.in_order, self.shuffled), self._headroom)
        return dataclasses.replace(self._plan, limits=FittedLimits(limits, coverage))

    def held_out(self) -> dict[str, str | float | dict[str, int] | None]:
        """How the held-out batches fare, in file order, against the largest needs of the others."""
        over = self._still_over()
        limits = _fit(self._plan, self._fitting_needs, self._headroom)
        excesses = (_excess(stats, limits[name]) for one in over for name, stats in one.items())
        return {
            "order": "file",
            "batches": self._held_out,
            "overflowing_batches": len(over),
            "overflow_rate": len(over) / self._held_out if self._held_out else None,
            "overflowing_batches_by_stack": dict(Counter(name for one in over for name in one)),
            "worst_need_over_limit": max(excesses, default=None),
        }


def _count_ids(ids: IdBatch) -> int:
    return len(ids.values) if width_of(ids) >= 0 else int(ids.offsets[-1] - ids.offsets[0])


def _peaks(a: dict[str, Stats], b: dict[str, Stats]) -> dict[str, Stats]:
    return {name: peak(stats, b[name]) for name, stats in a.items()}


def _fit(plan: Plan, needs: dict[str, Stats], headroom: float) -> dict[str, Limits]:
    return {name: fitted_limits(plan, stats, headroom) for name, stats in needs.items()}


def _excess(stats: Stats, limits: Limits) -> float:
    """Returns the largest ratio of a need to its limit."""
    return float(max(getattr(stats, key) / limit for key, limit in vars(limits).items()))
