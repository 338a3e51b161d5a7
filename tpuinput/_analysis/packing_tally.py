"""What `profile` learns from packing each batch in file order, and from shuffled samples."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Self

import numpy as np

from tpuinput._analysis.pools import ALL_ROWS, Pools, join, take
from tpuinput._analysis.run_needs import StackScan
from tpuinput._batch import runs
from tpuinput._batch.id_batch import Array, IdBatch
from tpuinput._batch.split import pad
from tpuinput._pack.fit import fitted_limits, peak
from tpuinput._pack.pack import engine_of, measure
from tpuinput._pack.results import Packed, Stats, loads_of
from tpuinput._plan.limits import Coverage, Limits
from tpuinput._plan.plan import FittedLimits, Plan, view_of
from tpuinput._spec.errors import CapacityError
from tpuinput._spec.topology import num_sparsecores

HOLD_OUT_EVERY = 5
_TIMELINE_POINTS = 512
_SHUFFLED_BATCHES = 32  # At most, that are measured to be shown.
_WORKING_HEADROOM = 0.25  # Keeps the limits that `profile` packs with from being refitted often.


class PackingTally:
    """Packs each batch of clean ids, and keeps each stack's needs. `each` is a pool's `map`."""

    def __init__(
        self, plan: Plan, headroom: float, each: Callable[..., Iterable[None]] = map, seed: int = 0
    ) -> None:
        self._plan, self._headroom, self._each = plan, headroom, each
        view = view_of(plan)
        # A clean id that equals the padding id got there by wrapping, and stays.
        specs = (dataclasses.replace(spec, padding_id=None) for spec in view.specs)
        features = view.structure.unflatten(specs)
        self._working = dataclasses.replace(plan, features=features, on_overflow="error", limits={})
        self._pools = Pools(plan, seed)
        # The first and the last rows seen, as many as a SparseCore's share of a batch.
        self._head: list[IdBatch] = []
        self._tail: list[IdBatch] = []
        self._scans = {name: StackScan(plan, stack) for name, stack in plan.stacks.items()}
        # After `finish`: what each stack needs in file order and under a shuffle, for the run; and
        # each stack's fullest partition in some batches drawn from all the rows.
        self.in_order: dict[str, Stats] = {}
        self.shuffled: dict[str, Stats] = {}
        self.shuffled_batches: list[dict[str, Stats]] = []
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
        list(self._each(lambda scan: scan.add(ids, samples), self._scans.values()))
        self._keep_edges(ids)
        size = self._plan.per_host_batch_size
        padded, mask = (ids, None) if len(ids[0]) == size else pad(ids, size)
        packed = self._pack(padded, mask)
        stats = {name: packed.stats[name] for name in self.needs}
        self.needs = _peaks(self.needs, stats)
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
        seam = join([self._tail, later._head])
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
        self._head = self._head or [runs.cut(one, 0, min(share, len(one))) for one in ids]
        if self._tail and len(ids[0]) < share:
            ids = join([self._tail, ids])
        self._tail = [runs.cut(one, max(len(one) - share, 0), len(one)) for one in ids]

    def finish(self, steps: int) -> None:
        """Works out the needs of a run of so many steps."""
        plan, ids = self._plan, self._pools.of_all_rows()
        list(self._each(lambda scan: scan.add_sample(ALL_ROWS, ids), self._scans.values()))
        for name, scan in self._scans.items():
            in_order, self.shuffled[name] = scan.needs(steps)
            self.in_order[name] = peak(in_order, self.needs[name])
        random, size = np.random.default_rng(0), plan.per_host_batch_size
        for _ in range(min(_SHUFFLED_BATCHES, 1 + self.batches // 4)):
            rows = random.permutation(len(ids[0]))[:size]
            batch = view_of(plan).structure.unflatten(take(ids, rows))
            self.shuffled_batches.append(measure(self._working, batch))

    def _pack(self, ids: list[IdBatch], mask: Array | None) -> Packed:
        if self._working.limits:
            with suppress(CapacityError):
                return engine_of(self._working).pack(ids, mask, with_loads=True)
        batch = view_of(self._plan).structure.unflatten(ids)
        needs = _peaks(self.needs, measure(self._working, batch, mask))
        limits = _fit(self._working, needs, _WORKING_HEADROOM)
        self._working = dataclasses.replace(self._working, limits=limits)
        return engine_of(self._working).pack(ids, mask, with_loads=True)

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


def _peaks(a: dict[str, Stats], b: dict[str, Stats]) -> dict[str, Stats]:
    return {name: peak(stats, b[name]) for name, stats in a.items()}


def _fit(plan: Plan, needs: dict[str, Stats], headroom: float) -> dict[str, Limits]:
    return {name: fitted_limits(plan, stats, headroom) for name, stats in needs.items()}


def _excess(stats: Stats, limits: Limits) -> float:
    """Returns the largest ratio of a need to its limit."""
    return float(max(getattr(stats, key) / limit for key, limit in vars(limits).items()))
