"""`pack` against jax-tpu-embedding's C++, which runs on a CPU."""

import numpy as np
import pytest

from tests.pack.jobs import random_job, seeds, tables_for
from tpuinput import Limits, fit_limits, lookup, pack
from tpuinput._pack.results import Packed

peer = pytest.importorskip("tests.pack.peer")


def assert_equal_to_peer(job):
    plan, c = job.plan, job.plan.topology.sparsecores_per_core
    packed = pack(plan, job.batch, weights=job.weights)
    result, stats = peer.run(job)
    assert set(packed.buffers) == set(result.lhs_gains)
    for name, ours in packed.buffers.items():
        theirs, needs = peer.buffers_of(result, name), packed.stats[name]
        assert needs.max_ids_per_partition == stats.max_ids_per_partition[name].max()
        assert needs.max_unique_ids_per_partition == stats.max_unique_ids_per_partition[name].max()
        assert needs.buffer_size_per_core == c * stats.required_buffer_size_per_sc[name].max()
        assert needs.dropped_ids == stats.id_drop_counters[name]
        assert [a.shape for a in ours] == [a.shape for a in theirs]

        # The peer leaves all past the last pointer uninitialised.
        used = c * max(8, c * plan.topology.num_cores)
        np.testing.assert_array_equal(ours.row_pointers[:, :used], theirs.row_pointers[:, :used])
        lines = plan.topology.cores_per_host * (c if plan.layout == "sliced" else 1)
        for line, end in enumerate(ours.row_pointers[:, :used].reshape(lines, -1)[:, -1]):
            a, b = ([x.reshape(lines, -1)[line, :end] for x in side[1:]] for side in (ours, theirs))
            np.testing.assert_array_equal(a[:2], b[:2])
            np.testing.assert_allclose(a[2], b[2], rtol=1e-5)


def one_host_job(seed, **options):
    """The peer's contiguous layout needs a network all-reduce on several hosts."""
    return random_job(seed, cleaning=False, num_hosts=1, **options)


def fitted(job):
    return job.replace(limits=fit_limits(job.plan, [job.batch], headroom=0).limits)


@pytest.mark.parametrize("seed", seeds(30, 60))
def test_sliced(seed):
    assert_equal_to_peer(fitted(random_job(seed, cleaning=False, layout="sliced")))


@pytest.mark.parametrize("seed", seeds(15, 30))
def test_contiguous(seed):
    assert_equal_to_peer(fitted(one_host_job(seed, layout="contiguous")))


@pytest.mark.parametrize("layout", ["sliced", "contiguous"])
@pytest.mark.parametrize("seed", range(4))
def test_default_buffer_size(seed, layout):
    job = fitted(one_host_job(seed, layout=layout))
    limits = {
        name: Limits(fit.max_ids_per_partition, fit.max_unique_ids_per_partition)
        for name, fit in job.plan.limits.items()
    }
    assert_equal_to_peer(job.replace(limits=limits))


@pytest.mark.parametrize("seed", seeds(20, 40))
def test_dropping_over_the_limits(seed):
    job = random_job(seed, cleaning=False, layout="sliced")
    limits = dict.fromkeys(job.plan.stacks, Limits(2 + seed % 13, 1 + seed % 7))
    assert_equal_to_peer(job.replace(limits=limits, on_overflow="drop"))


@pytest.mark.parametrize("layout", ["sliced", "contiguous"])
@pytest.mark.parametrize("seed", seeds(8, 15))
def test_dropping_over_the_buffer(seed, layout):
    job = fitted(one_host_job(seed, layout=layout))
    limits = {
        name: Limits(fit.max_ids_per_partition, 2**20, fit.buffer_size_per_core // 2)
        for name, fit in job.plan.limits.items()
    }
    assert_equal_to_peer(job.replace(limits=limits, on_overflow="drop"))


def test_minibatches_give_the_same_lookup():
    both_split = 0
    for seed in range(25):
        job = fitted(one_host_job(seed, layout="contiguous"))
        # Loose enough for any one bucket under either hash, since the peer would abort.
        limits = {
            name: Limits(fit.max_ids_per_partition, max(12, fit.max_unique_ids_per_partition // 3))
            for name, fit in job.plan.limits.items()
        }
        job = job.replace(limits=limits, on_overflow="split")
        ours = pack(job.plan, job.batch, weights=job.weights)
        result, _ = peer.run(job)
        buffers = {name: peer.buffers_of(result, name) for name in limits}
        theirs = Packed(buffers, {}, int(result.num_minibatches.flat[0]))
        both_split += ours.num_minibatches > 1 and theirs.num_minibatches > 1
        tables = tables_for(job)
        expected = lookup(job.plan, theirs, tables)
        for path, found in lookup(job.plan, ours, tables).items():
            np.testing.assert_allclose(found, expected[path], rtol=1e-5)
    assert both_split >= 8
