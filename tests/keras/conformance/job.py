"""A small job, and its model as plain NumPy."""

import dataclasses
import functools
from pathlib import Path

import numpy as np

import tpuinput

ROWS, BATCH, RATE = 70, 32, 0.05  # The last batch has 6 real rows.
CONFIG = """
global_batch_size = 32
tpu = "v5p-8"
stacking = "auto"
data = { label = "rating", dense = ["age"] }
tables.users = { vocabulary_size = 21, dim = 4 }
tables.films = { vocabulary_size = 150, dim = 3 }
features.user = { table = "users" }
features.liked = { table = "films", separator = "|", padding_id = 0 }
features.seen = {table = "films", separator = "|", padding_id = 0, sequence = true, max_length = 3}
"""


@functools.cache
def columns():
    """Rows of ids are padded with 0, as a request to a served model would have them."""
    random = np.random.default_rng(0)

    def lists(least):
        real = np.arange(3) < random.integers(least, 4, (ROWS, 1))
        return random.integers(1, 150, (ROWS, 3)) * real

    user = random.integers(21, size=(ROWS, 1))
    numbers = {"age": random.random((ROWS, 1), np.float32), "rating": 1.0 + user % 3}
    return {"user": user, "liked": lists(0), "seen": lists(1), **numbers}


def request(rows=slice(None)):
    ids = {name: columns()[name][rows].astype(np.int32) for name in ("user", "liked", "seen")}
    return {"features": ids, "dense": columns()["age"][rows]}


def write(folder):
    cells = (["|".join(map(str, row)) for row in values] for values in columns().values())
    lines = map(",".join, [columns(), *zip(*cells, strict=True)])
    Path(folder, "rows.csv").write_text("\n".join(lines) + "\n")
    Path(folder, "job.toml").write_text(CONFIG)


@functools.cache
def plan_of(folder, tpu="v5p-8", **changes):
    config = tpuinput.load_config(Path(folder, "job.toml"))
    plan = dataclasses.replace(config.plan(), topology=tpuinput.Topology.from_name(tpu), **changes)
    return tpuinput.profile(config, Path(folder, "rows.csv"), plan).plan


def _shares(name, size, rows):
    """Returns the share that each of a table's rows has in each sample's mean."""
    ids = columns()[name][rows]
    counts = (ids[..., None] == np.arange(size)).sum(1) * (
        np.arange(size) > 0 if name != "user" else 1
    )
    return counts / np.maximum(counts.sum(1, keepdims=True), 1)


def _forward(weights, rows):
    tables = {"user": "users", "liked": "films", "seen": "films"}
    shares = [(t, _shares(name, len(weights[t]), rows)) for name, t in tables.items()]
    inputs = np.hstack(
        [*(share @ weights[table] for table, share in shares), columns()["age"][rows]]
    )
    return inputs @ weights["kernel"] + weights["bias"], inputs, shares


def scores(weights, rows=slice(None)):
    return _forward(weights, rows)[0]


def after_an_epoch(weights, steps=None):
    """Descends the mean squared error of each step's rows, by default in the file's order."""
    weights = {name: np.array(values, float) for name, values in weights.items()}
    for rows in steps or [slice(start, start + BATCH) for start in range(0, ROWS, BATCH)]:
        found, inputs, shares = _forward(weights, rows)
        slope = 2 * (found - columns()["rating"][rows]) / len(found)
        by_input = np.split(slope @ weights["kernel"].T, [4, 7, 10], axis=1)
        for (table, share), part in zip(shares, by_input, strict=False):
            weights[table] -= RATE * share.T @ part
        weights["kernel"] -= RATE * inputs.T @ slope
        weights["bias"] -= RATE * slope.sum(0)
    return weights
