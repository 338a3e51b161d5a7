"""`lookup` of packed buffers equals a plain gather."""

import dataclasses

import numpy as np
import pytest

from tests.pack.jobs import random_job, seeds, tables_for
from tpuinput import BatchError, Limits, ShapeError, SpecError, fit_limits, lookup, pack


def assert_gathers(job, packed):
    tables = tables_for(job)
    for path, found in lookup(job.plan, packed, tables).items():
        spec = job.plan.features[path]
        table, zero = tables[spec.table.name], np.zeros(spec.table.dim)
        expected = [sum((table[i] * g for i, g in pairs), zero) for pairs in job.samples(path)]
        positions = (spec.max_length,) if spec.sequence else ()
        assert found.shape == (job.plan.per_host_batch_size, *positions, spec.table.dim)
        np.testing.assert_allclose(found.reshape(len(expected), -1), expected, rtol=1e-4, atol=1e-4)


def fitted_job(seed):
    job = random_job(seed)
    return job.replace(limits=fit_limits(job.plan, [job.batch]).limits)


@pytest.mark.parametrize("seed", seeds(30, 60))
def test_one_minibatch(seed):
    job = fitted_job(seed)
    assert_gathers(job, pack(job.plan, job.batch, weights=job.weights, mask=job.mask))


def test_several_minibatches():
    counts = []
    for seed in range(60):
        job = random_job(seed, layout="contiguous", num_hosts=1)
        needs = fit_limits(job.plan, [job.batch], headroom=0).limits
        limits = {
            name: Limits(fit.max_ids_per_partition, max(6, fit.max_unique_ids_per_partition // 4))
            for name, fit in needs.items()
        }
        job = job.replace(limits=limits, on_overflow="split")
        packed = pack(job.plan, job.batch, weights=job.weights, mask=job.mask)
        assert_gathers(job, packed)
        counts.append(packed.num_minibatches)
    assert sum(count > 1 for count in counts) > 20


def test_wrong_tables_and_buffers_are_refused():
    job = fitted_job(0)
    packed, tables = pack(job.plan, job.batch), tables_for(job)
    with pytest.raises(SpecError, match="is not in it"):
        lookup(job.plan, packed, {})
    with pytest.raises(ShapeError, match="its spec says"):
        lookup(job.plan, packed, {name: table[:, 1:] for name, table in tables.items()})
    with pytest.raises(SpecError, match="the result of pack"):
        lookup(job.plan, job.batch, tables)
    with pytest.raises(ShapeError, match="not packed with this plan"):
        lookup(job.replace(global_batch_size=2 * job.plan.global_batch_size).plan, packed, tables)
    other = "sliced" if job.plan.layout == "contiguous" else "contiguous"
    with pytest.raises(ShapeError, match="not packed with this plan"):
        lookup(dataclasses.replace(job.plan, layout=other), packed, tables)
    next(iter(packed.buffers.values())).row_pointers[0, 0] = 2**30
    with pytest.raises(BatchError, match="row pointers"):
        lookup(job.plan, packed, tables)
