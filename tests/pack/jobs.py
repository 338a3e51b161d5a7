"""Seeded random jobs, and what the reference expects of them."""

import dataclasses
import functools
from dataclasses import dataclass

import numpy as np
import pytest

from tests.pack import reference
from tpuinput import FeatureSpec, IdBatch, Plan, TableSpec, Topology
from tpuinput._pack import _kernel


@dataclass
class Job:
    plan: Plan
    rows: dict  # For each feature, lists of Python ints.
    row_weights: dict
    mask: np.ndarray | None
    batch: dict  # The same rows, each feature in a random form.
    weights: dict

    def replace(self, **changes):
        return dataclasses.replace(self, plan=dataclasses.replace(self.plan, **changes))

    def samples(self, path):
        spec = self.plan.features[path]
        return reference.samples_of(spec, self.rows[path], self.row_weights[path], self.mask)

    def partitions(self, stack):
        tables, features = list(self.plan.stacks[stack].tables), self.plan.features
        paths = [path for path in sorted(features) if features[path].table in tables]
        samples = [(features[path].table, self.samples(path)) for path in paths]
        return reference.partitions_of(tables, samples, self.plan.topology)


PATHS = [path for path in _kernel.Path if path.value <= _kernel.widest_path().value]


def seeds(quick, total, first=0):
    """Returns `total` seeds as parameters, of which the default run takes `quick`."""
    marks = [()] * quick + [pytest.mark.large] * (total - quick)
    return [pytest.param(seed, marks=mark) for seed, mark in enumerate(marks, first)]


def contents(packed):
    arrays = [array.tobytes() for buffers in packed.buffers.values() for array in buffers]
    return arrays, packed.stats, packed.num_minibatches


def pick(rng, *options):
    return options[rng.integers(len(options))]


def random_spec(rng, table, cleaning):
    if not cleaning or rng.random() < 0.3:
        return FeatureSpec(table)
    max_length = pick(rng, None, 1, 3, 40)
    return FeatureSpec(
        table,
        max_length=max_length,
        sequence=max_length in (1, 3) and rng.random() < 0.5,
        truncate=pick(rng, "keep_first", "keep_last") if max_length else "error",
        padding_id=pick(rng, None, 0, -1, table.vocabulary_size, 2**32 + 1),
        on_invalid=pick(rng, "error", "drop", "mod"),
    )


def random_rows(rng, spec, count):
    size = spec.table.vocabulary_size
    lengths = pick(
        rng,
        np.full(count, pick(rng, 1, 1, 2, 5, 37)),
        rng.geometric(pick(rng, 0.05, 0.5), count) - 1,
    )
    total = lengths.sum()
    ids = pick(rng, rng.integers(size, size=total), rng.zipf(1.3, total) * 7919 % size).tolist()
    odd = [] if spec.padding_id is None else [spec.padding_id]
    if spec.on_invalid != "error":
        odd += pick(rng, [size, size + 7], [-2, -size, 2**31 - 1], [2**32 + 5, -(2**63)])
    if odd:
        for position in np.flatnonzero(rng.random(total) < pick(rng, 0.01, 0.4)):
            ids[position] = pick(rng, *odd)
    ends = np.cumsum(lengths)
    return [ids[end - length : end] for length, end in zip(lengths, ends, strict=True)]


def in_random_form(rng, rows):
    flat = [i for row in rows for i in row]
    low, high = min(flat, default=0), max(flat, default=0)
    types = [np.int16, np.int32, np.uint32, np.int64, np.uint64]
    dtype = pick(rng, *(t for t in types if np.iinfo(t).min <= low and high <= np.iinfo(t).max))
    if len(set(map(len, rows))) == 1 and rng.random() < 0.8:
        return np.array(rows, dtype)
    offsets = np.cumsum([1, *map(len, rows)])
    return pick(rng, rows, IdBatch(np.array([0, *flat, 0], dtype), offsets))


def random_job(seed, *, cleaning=True, layout=None, num_hosts=None):
    """Without `cleaning`, the job uses only what jax-tpu-embedding has too."""
    rng = np.random.default_rng(seed)
    per_core = pick(rng, 1, 2, 4) if cleaning else pick(rng, 2, 4)
    topology = Topology(num_hosts or pick(rng, 1, 1, 2, 8), pick(rng, 1, 2, 4), per_core)
    tables = [
        TableSpec(
            f"t{k}",
            pick(rng, 1, 3, 100, 5000, 70_000, 40_000_000),
            pick(rng, 3, 8, 8, 16),
            pick(rng, "sum", "mean", "mean", "sqrtn"),
        )
        for k in range(rng.integers(1, 5))
    ]
    names = [f"f{k}" for k in rng.permutation(rng.integers(1, 7))]
    features = {name: random_spec(rng, pick(rng, *tables), cleaning) for name in names}
    per_sparsecore = pick(rng, 1, 2, 3, 11, 24)
    plan = Plan(
        features,
        topology,
        global_batch_size=per_sparsecore * topology.num_cores * topology.sparsecores_per_core,
        stacking=pick(rng, None, "auto"),
        layout=layout or pick(rng, "sliced", "contiguous"),
    )
    count = plan.per_host_batch_size
    rows = {name: random_rows(rng, spec, count) for name, spec in features.items()}
    batch = {name: in_random_form(rng, rows[name]) for name in names}
    row_weights, weights = dict.fromkeys(names), {}
    for name in names:
        if rng.random() < 0.3:
            # Multiples of 1/8 add up exactly, so that a divisor is 0 for everyone or for no one.
            low = -8 if cleaning else 1
            row_weights[name] = [(rng.integers(low, 25, len(r)) / 8).tolist() for r in rows[name]]
            dense = isinstance(batch[name], np.ndarray)
            weights[name] = np.array(row_weights[name]) if dense else row_weights[name]
    mask = rng.random(count) < 0.8 if cleaning and rng.random() < 0.3 else None
    return Job(plan, rows, row_weights, mask, batch, weights)


def tables_for(job):
    """Returns tables that share their memory: each is a sliding window over one line of values."""
    tables = {spec.table for spec in job.plan.features.values()}
    return {
        table.name: np.lib.stride_tricks.sliding_window_view(
            _values()[int(table.name[1:]) * 20 :], table.dim
        )[: table.vocabulary_size]
        for table in tables
    }


@functools.cache
def _values():
    return np.random.default_rng(0).random(40_000_200, np.float32)


def assert_buffers(plan, buffers, partitions):
    c = plan.topology.sparsecores_per_core
    assert [a.dtype for a in buffers] == [np.int32, np.int32, np.int32, np.float32]
    for core in range(plan.topology.cores_per_host):
        of_core = partitions[core * c : (core + 1) * c]
        pointers, entries = reference.core_buffers(of_core, plan.layout, buffers.gains.shape[1])
        rows, samples, gains = zip(*entries, strict=True)
        assert buffers.row_pointers[core].tolist() == pointers
        assert buffers.embedding_ids[core].tolist() == list(rows)
        assert buffers.sample_ids[core].tolist() == list(samples)
        np.testing.assert_allclose(buffers.gains[core], gains, rtol=1e-6, atol=1e-12)
