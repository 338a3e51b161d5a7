"""`pack` against the reference packer, on each of the kernel's paths."""

import pytest

import tpuinput
from tests.pack import reference
from tests.pack.jobs import PATHS, assert_buffers, contents, random_job
from tpuinput import Limits, fit_limits, to_ids
from tpuinput._pack.kernel_caller import KernelCaller


@pytest.fixture
def pack(monkeypatch):
    """Packs on every path. They must give the same bytes, so one check covers them all."""

    def on_each_path(*args, **options):
        results = []
        for path in PATHS:
            monkeypatch.setattr(KernelCaller, "path", path)
            results.append(tpuinput.pack(*args, **options))
            assert contents(results[-1]) == contents(results[0]), path
        return results[0]

    return on_each_path


@pytest.mark.parametrize("seed", range(120))
def test_buffers_and_statistics(seed, pack):
    job = random_job(seed)
    plan = fit_limits(job.plan, [job.batch], headroom=0)
    packed = pack(plan, job.batch, weights=job.weights, mask=job.mask)
    assert packed.num_minibatches == 1
    for name, stats in packed.stats.items():
        partitions = job.partitions(name)
        assert_buffers(plan, packed.buffers[name], partitions)
        assert (
            stats.max_ids_per_partition,
            stats.max_unique_ids_per_partition,
            stats.buffer_size_per_core,
        ) == reference.stats_of(partitions, plan.topology.sparsecores_per_core)


@pytest.mark.parametrize("seed", range(200, 230))
def test_dropping(seed, pack):
    job = random_job(seed, layout="sliced")
    limits = dict.fromkeys(job.plan.stacks, Limits(2 + seed % 11, 1 + seed % 5))
    job = job.replace(limits=limits, on_overflow="drop")
    packed = pack(job.plan, job.batch, weights=job.weights, mask=job.mask)
    for name, buffers in packed.buffers.items():
        kept = [[reference.within(p, limits[name]) for p in row] for row in job.partitions(name)]
        assert_buffers(job.plan, buffers, kept)


@pytest.mark.parametrize("seed", range(300, 340))
def test_numpy_and_the_kernel_clean_alike(seed, pack):
    job = random_job(seed)
    dropped = {}
    ids = to_ids(job.plan.features, job.batch, weights=job.weights, dropped=dropped)
    stats = pack(fit_limits(job.plan, [job.batch]), job.batch).stats
    for path, spec in job.plan.features.items():
        rows, weights = job.rows[path], job.row_weights[path]
        cleaned = [
            reference.clean_row(spec, row, weights[r] if weights else row)
            for r, row in enumerate(rows)
        ]
        assert ids[path].tolist() == [[i for i, _ in row] for row in cleaned]
        if weights:
            assert ids[path].weights.tolist() == [w for row in cleaned for _, w in row]
        given = sum(i != spec.padding_id for row in rows for i in row)
        assert dropped[path] == given - sum(map(len, cleaned))
    assert sum(stack.dropped_ids for stack in stats.values()) == sum(dropped.values())
