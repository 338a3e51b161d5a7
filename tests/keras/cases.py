"""Features, rows, and the plain definition of a lookup."""

import numpy as np

from tpuinput import FeatureSpec, TableSpec

USERS = TableSpec("users", 50, 4)
MOVIES = TableSpec("movies", 30, 3, "sqrtn")
FEATURES = {
    "user": FeatureSpec(USERS),
    "movie": {
        "history": FeatureSpec(MOVIES, max_length=3, truncate="keep_last", padding_id=0),
        "recent": FeatureSpec(MOVIES, max_length=4, sequence=True),
    },
}


def rows_of(count, seed=0):
    """Returns ids for FEATURES, as lists."""
    random = np.random.default_rng(seed)

    def some(most):
        return [random.integers(0, 30, random.integers(most + 1)).tolist() for _ in range(count)]

    return {
        "user": random.integers(0, 50, (count, 1)).tolist(),
        "movie": {"history": some(6), "recent": some(4)},
    }


def plain_lookup(spec, table, rows, weights=None):
    table = np.asarray(table)
    size = len(table)

    def combine(pairs):
        gains = np.array([weight for _, weight in pairs])
        divisors = {"sum": 1, "mean": gains.sum(), "sqrtn": np.sqrt((gains**2).sum())}
        divisor = divisors[spec.table.combiner]
        vectors = (table[i].astype(float) * weight for i, weight in pairs)
        total = sum(vectors, np.zeros(table.shape[1]))
        return total / divisor if divisor else 0 * total

    result = []
    for number, row in enumerate(rows):
        pairs = zip(row, weights[number] if weights else [1] * len(row), strict=True)
        pairs = [(i, weight) for i, weight in pairs if i != spec.padding_id]
        if spec.on_invalid == "mod":
            pairs = [(i % size, weight) for i, weight in pairs]
        pairs = [(i, weight) for i, weight in pairs if 0 <= i < size]
        if length := spec.max_length:
            pairs = pairs[-length:] if spec.truncate == "keep_last" else pairs[:length]
        if spec.sequence:
            result.append([combine(pairs[place : place + 1]) for place in range(length)])
        else:
            result.append(combine(pairs))
    return np.array(result)


def assert_looked_up(vectors, tables, rows):
    """Compares vectors for FEATURES with the definition."""
    pairs = [(FEATURES["user"], vectors["user"], rows["user"])] + [
        (spec, vectors["movie"][key], rows["movie"][key]) for key, spec in FEATURES["movie"].items()
    ]
    for spec, found, ids in pairs:
        expected = plain_lookup(spec, tables[spec.table.name], ids)
        np.testing.assert_allclose(found, expected, atol=1e-5)
