"""Serving's lookups in NumPy, beside the trainer's in JAX and their definition."""

import jax.numpy as jnp
import numpy as np
import pytest

from tpuinput import FeatureSpec, TableSpec, to_ids
from tpuinput._batch.runs import cut
from tpuinput._feed.dense import dense_features
from tpuinput._train.jax.tables import combined
from tpuinput.jax._serving.vectors import vectors_of

TABLE = np.random.default_rng(0).normal(size=(9, 3)).astype(np.float32)
ROWS = {
    "ragged": ([[], [1, 2], [3], [], [4, 4, 8], [5, 6], [7], []], [1, 2, 0, 3, -1, 0.5, 2, -2, -3]),
    "single": ([[1], [], [2], [3], [], [], [], [4]], [2, 0, -1, 0.5]),
    "empty": ([[]] * 8, []),
}


def by_definition(combiner, ids, weights):
    weights = np.array(weights, float)
    divisor = {"sum": 1, "mean": weights.sum(), "sqrtn": np.linalg.norm(weights)}[combiner]
    return weights @ TABLE[ids] / divisor if divisor else np.zeros(3)


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("sequence", [False, True])
@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn"])
def test_both_lookups_follow_the_definition(combiner, sequence, is_weighted, rows):
    spec = FeatureSpec(TableSpec("t", 9, 3, combiner), max_length=3, sequence=sequence)
    lists, flat = ROWS[rows][0], iter(ROWS[rows][1])
    weights = [[next(flat) if is_weighted else 1 for _ in row] for row in lists]
    expected = np.zeros((10, 3, 3) if sequence else (10, 3))
    for at, (row, gains) in enumerate(zip(lists, weights, strict=True)):
        if not sequence:
            expected[at] = by_definition(combiner, row, gains)
        for position in range(len(row) * sequence):
            expected[at, position] = by_definition(combiner, [row[position]], [gains[position]])

    ids = to_ids({"f": spec}, {"f": lists}, weights={"f": weights} if is_weighted else None)["f"]
    table = TABLE.copy()
    np.testing.assert_allclose(vectors_of(spec, table, ids, 10), expected, atol=1e-6)
    np.testing.assert_allclose(vectors_of(spec, table, cut(ids, 4, 8), 6), expected[4:], atol=1e-6)
    np.testing.assert_array_equal(table, TABLE)
    (padded,) = dense_features(["f"], [spec], [ids], None)
    in_training = combined(spec, *map(jnp.asarray, (TABLE, *padded)))
    np.testing.assert_allclose(in_training, expected[:8], atol=1e-6)
