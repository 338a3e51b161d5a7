"""Calls jax-tpu-embedding, or our drop-in for it, on a workload."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from jax_tpu_embedding.sparsecore.lib.nn import embedding
from workloads import Workload

import tpuinput
import tpuinput.jax


def calls(workload: Workload) -> tuple[Callable[[], Any], Callable[[], Any]]:
    """Returns the peer's call and the drop-in's, with the same arguments.

    The peer gets fitted limits and its fastest input: int32 matrices with no weights array. It
    takes ragged ids with weights only as arrays of rows, which are made here, outside the timing.
    A sequence is one row for each position, with one id.
    """
    plan, topology = workload.plan, workload.plan.topology
    ids, weights = {}, {}
    for path, rows in workload.batch.items():
        if isinstance(rows, tpuinput.IdBatch):
            ids[path] = _object_rows(rows.values, rows.offsets, workload.rows_apart)
            weights[path] = _object_rows(rows.weights, rows.offsets, workload.rows_apart)
        else:
            width = 1 if plan.features[path].sequence else rows.shape[1]
            ids[path] = rows.astype(np.int32, copy=False).reshape(-1, width)
    specs = tpuinput.jax.to_feature_specs(plan)
    peer, drop_in = (
        partial(
            module.preprocess_sparse_dense_matmul_input,
            *(ids, weights or None, specs, topology.cores_per_host, topology.num_cores),
            num_sc_per_device=topology.sparsecores_per_core,
            has_leading_dimension=True,
            enable_minibatching=plan.layout == "contiguous",
        )
        for module in (embedding, tpuinput.jax)
    )
    return peer, drop_in


def check_equal(plan: tpuinput.Plan, ours: Any, theirs: Any) -> None:
    """Compares two `PreprocessedInput`s up to their last pointers; the peer writes no further."""
    topology = plan.topology
    per_core = topology.sparsecores_per_core
    used = per_core * max(8, per_core * topology.num_cores)
    lines = topology.cores_per_host * (per_core if plan.layout == "sliced" else 1)
    for stack in plan.stacks:
        a, b = ([part[stack] for part in x.sparse_dense_matmul_input] for x in (ours, theirs))
        np.testing.assert_array_equal(a[0][:, :used], b[0][:, :used])
        ends = a[0][:, :used].reshape(lines, -1)[:, -1:]
        written = (np.arange(a[1].size // lines) < ends).reshape(a[1].shape)
        np.testing.assert_array_equal(a[1][written], b[1][written])
        np.testing.assert_array_equal(a[2][written], b[2][written])
        np.testing.assert_allclose(a[3][written], b[3][written], rtol=1e-5)


def _object_rows(values: Any, offsets: Any, apart: bool) -> Any:
    rows = np.split(values, offsets[1:-1])
    return np.fromiter(map(np.copy, rows) if apart else rows, object)
