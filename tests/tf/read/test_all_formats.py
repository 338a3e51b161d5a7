"""Every format, through every reader, gives the same rows."""

import csv
import gzip
import json

import farmhash
import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
from pyarrow import feather, parquet

import tpuinput
import tpuinput.tf
from tests.samples import config_of, example, tfrecord

CONFIG = """
global_batch_size = 32
[data]
label = ["click", "buy"]
dense = ["age", "counts"]
sample_weight = "weight"
keep = ["request"]
batched_records = {batched}
[tables]
t = {{ vocabulary_size = 1000, dim = 1, combiner = "sum" }}
[features]
seen = {{ table = "t", parse = "{parse}" }}
both = {{ table = "t", column = ["a", "b"] }}
word = {{ table = "t", parse = "hash", padding = "w0" }}
"""
COUNT = 150
N = np.arange(COUNT)
COLUMNS = {
    "click": N % 2,
    "buy": N % 3 * 0.5,
    "age": N * 0.25,
    "counts": np.stack([N, N + 0.5, -N], axis=1),
    "weight": 1.0 + N % 4,
    "request": np.array([f"r{n}" for n in N]),
    "seen": np.stack([N, 2 * N], axis=1),
    "a": N + 1,
    "b": N + 2,
    "word": np.array([f"w{n % 5}" for n in N]),
}
ROWS = [{name: values[n].tolist() for name, values in COLUMNS.items()} for n in N]
EXPECTED = [
    {
        "keep": row["request"],
        "label": [row["click"], row["buy"]],
        "dense": [row["age"], *row["counts"]],
        "sample_weight": row["weight"],
        "seen": row["seen"],
        "both": [row["a"], row["b"]],
        "word": [farmhash.fingerprint64(row["word"]) % 1000] * (row["word"] != "w0"),
    }
    for row in ROWS
]


def listed(value):
    return [x.encode() if isinstance(x, str) else x for x in np.ravel(value).tolist()]


def write_csv(path):
    with path.open("w") as file:
        csv.writer(file).writerows([COLUMNS, *(row.values() for row in ROWS)])


def write_npz(path, save, order):
    with path.open("wb") as file:
        save(file, **{name: np.asarray(values, order=order) for name, values in COLUMNS.items()})


def examples(raw):
    for row in ROWS:
        lists = {name: listed(value) for name, value in row.items()}
        yield example(**lists | ({"seen": [np.int64(row["seen"]).tobytes()]} if raw else {}))


def sequence_examples():
    for row, message in zip(ROWS, examples(False), strict=True):
        whole = tf.train.SequenceExample.FromString(message)
        del whole.context.feature["seen"]
        for item in row["seen"]:
            whole.feature_lists.feature_list["seen"].feature.add().int64_list.value.append(item)
        yield whole.SerializeToString()


def batched():
    for part in np.split(N, [1, 1, 40, 47, 110]):
        lists = {name: listed(values[part]) for name, values in COLUMNS.items()}
        yield example(**lists | {"seen": [row.tobytes() for row in COLUMNS["seen"][part]]})


LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
WRITERS = {
    "csv": write_csv,
    "parquet": lambda path: parquet.write_table(
        pa.Table.from_pylist(ROWS), path, row_group_size=20
    ),
    "arrow": lambda path: feather.write_feather(pa.Table.from_pylist(ROWS), path, chunksize=20),
    "jsonl": lambda path: path.write_text(LINES),
    "jsonl.gz": lambda path: path.write_bytes(gzip.compress(LINES.encode())),
    "npz": lambda path: write_npz(path, np.savez, "C"),
    "npz by columns": lambda path: write_npz(path, np.savez, "F"),
    "npz compressed": lambda path: write_npz(path, np.savez_compressed, "F"),
    "example": lambda path: path.write_bytes(tfrecord(examples(False))),
    "example with raw ids": lambda path: path.write_bytes(tfrecord(examples(True))),
    "sequence example": lambda path: path.write_bytes(tfrecord(sequence_examples())),
    "batched with raw ids": lambda path: path.write_bytes(tfrecord(batched())),
}


def rows_in(batches):
    rows = []
    for batch in batches:
        columns = {
            key: np.asarray(batch[key]).tolist() for key in ("label", "dense", "sample_weight")
        }
        kept = np.asarray(batch["keep"]["request"])
        columns["keep"] = [x.decode() if isinstance(x, bytes) else x for x in kept]
        for name, ids in batch.get("features", {}).items():
            columns[name] = ids.to_list() if hasattr(ids, "to_list") else ids.tolist()
        rows += [{k: v[n] for k, v in columns.items()} for n in np.flatnonzero(batch["mask"])]
    return rows


def in_order(rows):
    return sorted(rows, key=lambda row: row["dense"][0])


@pytest.mark.filterwarnings("ignore:shuffle=True can draw")
@pytest.mark.parametrize("name", WRITERS)
def test_the_same_rows(tmp_path, name):
    WRITERS[name](path := tmp_path / "data")
    options = {
        "batched": str("batched" in name).lower(),
        "parse": "int64_bytes" * ("raw" in name) or "int",
    }
    config = config_of(tmp_path, CONFIG.format(**options))
    assert rows_in(tpuinput.read(config, path, per_host_batch_size=16)) == EXPECTED
    in_ops = name.startswith("example")
    dataset = tpuinput.tf.read_dataset(
        config, path, per_host_batch_size=64, allow_python=not in_ops
    )
    assert rows_in(dataset) == EXPECTED

    plan = tpuinput.profile(config, path, config.plan(topology=tpuinput.Topology(2, 1, 2))).plan
    found, table = [], {"t": np.arange(1000.0)[:, None]}
    for host in range(2):
        first, second = (tpuinput.feed(config, path, plan, host_index=host) for _ in range(2))
        batches = [next(first), next(first)]
        second.set_state(first.get_state())
        for batch in [*batches, *second]:
            sums = tpuinput.lookup(plan, batch["packed"], table)
            found += rows_in([batch | {"features": sums}])
    summed = [row | {key: [sum(row[key])] for key in config.features} for row in EXPECTED]
    assert in_order(found) == summed
