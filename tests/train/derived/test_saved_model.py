"""The TensorFlow trainer on derived features and joins, from raw and from prepared rows."""

import csv
import io
import json
import subprocess
import sys
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import tpuinput

JOB = """
global_batch_size = 16
tpu = "v5p-8"
joins.films = { files = "films.parquet", key = { "film id" = "id" } }
[data]
label = "rating"
dense = ["age", "films.vector", "films.year"]
dense_transform = { age = "standard", "films.vector" = "log1p", "films.year" = "standard" }
statistics = "statistics.json"
time = "at"
time_unit = "s"
[tables]
bands = { vocabulary_size = 24, dim = 3 }
genres = { vocabulary = "genres.txt", oov_buckets = 1, dim = 3 }
crosses = { vocabulary_size = 101, dim = 3 }
[features]
age = { table = "bands", quantiles = 3 }
prices = { table = "bands", boundaries = [2, 5], separator = "|" }
hour = { table = "bands", time_part = "hour" }
decade = { table = "bands", column = "films.year", boundaries = [1980, 1990] }
genres = { table = "genres", column = "films.genres", separator = "|", weights = "films.shares" }
both = { table = "crosses", cross = ["prices", "genres", "hour"] }
"""
SERVE = """
import json, sys
sys.modules["tpuinput"] = None
import tensorflow as tf
signatures = tf.saved_model.load(sys.argv[1]).signatures
found = [
    signatures[key](**{name: tf.constant(cells) for name, cells in columns.items()})["score"]
    for key, columns in json.load(sys.stdin).items()
]
print(json.dumps([scores.numpy().tolist() for scores in found]))
"""


def write_data(folder):
    """Returns the rows' cells. Some are empty, and some films are in no side table."""
    rng, rows = np.random.default_rng(0), []
    genres = [rng.choice(list("ABCD"), rng.integers(3)).tolist() for _ in range(20)]
    films = {"id": range(20), "genres": genres, "vector": rng.random((20, 2)).tolist()}
    films["shares"] = [rng.integers(3, size=len(one)).tolist() for one in genres]
    films["year"] = [None, *rng.integers(1970, 2000, 19).tolist()]
    parquet.write_table(pa.table(films), folder / "films.parquet")
    for number in range(120):
        seconds = int(rng.integers(2**31))
        row = {
            "film id": rng.integers(24),
            "age": rng.integers(15, 70),
            "prices": "|".join(map(str, rng.integers(9, size=rng.integers(3)))),
            "at": seconds if number % 2 else datetime.fromtimestamp(seconds, UTC).isoformat(),
        }
        row = {name: str(cell) * (rng.random() < 0.9) for name, cell in row.items()}
        rows.append(row | {"rating": 1 + number % 5})
    with (folder / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    return {name: [row[name] for row in rows] for name in rows[0]}


def scores_in(text):
    return np.float32([row["score"] for row in csv.DictReader(io.StringIO(text))])


@pytest.mark.large
@pytest.mark.parametrize("format", [None, "tfrecord", "parquet"])
def test_the_saved_model_gives_the_scores_of_predict(train, tmp_path, format):
    cells, config, files = write_data(tmp_path), tmp_path / "job.toml", tmp_path / "rows.csv"
    config.write_text(JOB)
    tpuinput.build_vocabularies(config, files)
    tpuinput.build_statistics(config, files)
    if format:
        tpuinput.prepare(config, files, out := tmp_path / "prepared", format=format)
        config, files = out / "config.toml", out / "data"
        for name in ("films.parquet", "statistics.json", "genres.txt"):
            (tmp_path / name).unlink()
    flags = "--framework=tensorflow", f"--model_dir={tmp_path}/run"
    metrics = train(config, files, *flags, "--rehearse", "--holdout=0.25", "--hidden_units=6")
    assert np.isfinite(metrics["rmse"])
    scored = files if format else tmp_path / "rows.csv"
    expected = scores_in(train(config, *flags, f"--predict={scored}", f"--export={tmp_path}/out"))
    assert len(set(expected)) > 100

    names = json.loads((tmp_path / "out/export.json").read_text())["inputs"]
    assert set(names) == {"film id", "age", "prices", "at"}
    lists = {name: [[*cell.split("|"), ""][:2] for cell in cells[name]] for name in names}
    requests = {"serving_default": cells, "lists": lists | {"age": cells["age"]}}
    text = json.dumps({k: {names[name]: x[name] for name in names} for k, x in requests.items()})
    command = [sys.executable, "-c", SERVE, tmp_path / "out/saved_model"]
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    order = np.sort if format else np.asarray  # `prepare` shuffles.
    for found in json.loads(done.stdout):
        np.testing.assert_allclose(order(found), order(expected), atol=1e-5)
