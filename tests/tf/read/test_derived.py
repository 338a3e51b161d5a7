"""Buckets, time parts, crosses and standard scaling in `read_dataset`, against `read`."""

import numpy as np
import pytest
import tensorflow as tf

import tpuinput
from tests.meaning.graphs import unoptimized  # noqa: F401
from tests.samples import config_of, example, one_feature, tfrecord, written
from tpuinput.tf import read_dataset

pytestmark = pytest.mark.filterwarnings("ignore:Skipped a bad row")
JOB = """
tables.t = { vocabulary_size = 1000, dim = 4 }
[features]
price = { table = "t", quantiles = 4 }
ages = { table = "t", boundaries = [18, 35], weights = "w" }
day = { table = "t", time_part = "day" }
items = { table = "t" }
both = { table = "t", cross = ["ages", "items", "day"] }
last = { table = "t", cross = ["price", "items"], max_length = 300, sequence = true }
[data]
time = "at"
time_unit = "ms"
dense = ["price", "v", "count"]
dense_transform = { v = "standard", price = "standard", count = "log1p" }
statistics = "statistics.json"
split_by = ["ages", "at", "count", "price"]
missing = ["-1"]
"""
FAULTS = [
    ({"at": [2**60]}, "outside the years"),
    ({"ages": [float("inf")], "w": [1.0]}, "finite"),
    ({"ages": [20.0], "w": [float("nan")]}, "weight"),
    ({"ages": [20.0] * 300, "w": [1.0] * 300, "items": [1] * 300, "at": [5]}, "90000 combinations"),
    ({"items": [1] * 301, "price": [3]}, "max_length"),
    ({"items": [1000]}, "1001 rows"),
    ({"v": [1.0]}, "holds 2 numbers"),
]


def random_rows(count):
    rng, rows = np.random.default_rng(count), []
    for number in range(count):
        ages = rng.choice([-1, -0.0, 18, 34.5, 70, np.nan], rng.integers(4)).tolist()
        row = {
            "price": [int(rng.integers(-1, 30))],
            "at": [int(rng.integers(-(2**42), 2**42))],
            "items": rng.integers(1000, size=rng.integers(1, 4)).tolist(),
            "v": rng.choice([0.5, 2, 7, np.nan], 2).tolist(),
            "count": [int(rng.integers(-5, 50))],
        }
        row = {name: cell for name, cell in row.items() if not number or rng.random() < 0.85}
        rows.append(row | {"ages": ages, "w": rng.choice([0, 1.5], len(ages)).tolist()})
    return rows


def stored(folder, rows, name="rows.tfrecord"):
    filled = ({name: cell for name, cell in row.items() if cell} for row in rows)
    return written(folder, tfrecord(example(**row) for row in filled), name)


@pytest.fixture
def job(tmp_path):
    (tmp_path / "config.toml").write_text(JOB)
    tpuinput.build_statistics(tmp_path / "config.toml", stored(tmp_path, random_rows(50)))
    return lambda more="": config_of(tmp_path, JOB + more)


def check(config, files, **options):
    """Returns the rows that were skipped."""
    dataset, skipped = read_dataset(config, files, per_host_batch_size=16, **options), []
    plain = tpuinput.read(config, files, per_host_batch_size=16)
    for found, expected in zip(dataset, plain, strict=True):
        (ids, weights), features = found.pop("features"), expected.pop("features")
        assert {k: x.to_list() for k, x in ids.items()} == {
            k: x.tolist() for k, x in features.items()
        }
        np.testing.assert_equal(weights["ages"].values.numpy(), features["ages"].weights)
        np.testing.assert_allclose(found.pop("dense"), expected.pop("dense"), rtol=1e-6)
        del expected["label"]
        np.testing.assert_equal(tf.nest.map_structure(np.asarray, found), expected)
        skipped += list(expected.get("skipped", []))
    return np.flatnonzero(skipped).tolist()


def test_ops_give_the_batches_of_read(tmp_path, job):
    floats = [row | {"price": [float(x) for x in row.get("price", [])]} for row in random_rows(9)]
    files = [tmp_path / "rows.tfrecord", stored(tmp_path, floats, "floats.tfrecord")]
    check(job(), files, allow_python=False)


@pytest.mark.parametrize("allow_python", [False, True])
def test_the_same_rows_are_skipped(tmp_path, job, allow_python):
    rows, places = random_rows(40), list(range(3, 38, 5))
    for place, (cells, _) in zip(places, FAULTS, strict=True):
        rows[place] |= cells
    config = job('on_bad_row = "skip"\nmax_bad_rows = 0.5')
    assert (
        check(config, stored(tmp_path, rows, "bad.tfrecord"), allow_python=allow_python) == places
    )


@pytest.mark.large
@pytest.mark.parametrize(("cells", "message"), FAULTS)
def test_a_bad_record_is_named(tmp_path, job, cells, message):
    rows = random_rows(5)
    rows[3] |= cells
    config, path = job(), stored(tmp_path, rows, "bad.tfrecord")
    with pytest.raises(tpuinput.BatchError, match=f"record 4.*{message}"):
        list(tpuinput.read(config, path, per_host_batch_size=8))
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"record 4.*{message}"):
        list(read_dataset(config, path, per_host_batch_size=8, allow_python=False))


@pytest.mark.parametrize(
    ("feature", "cell", "message", "expected"),
    [
        ("column = 'side.y'", 7, r"\[joins.side\] needs Python.*prepare", 3),
        ("time_part = 'month'", b"2024-05-01", "need Python.*prepare", 4),
        ("boundaries = [1, 2]", b"1.5", "need Python.*prepare", 1),
    ],
)
def test_what_needs_python_is_read_by_ops_once_prepared(tmp_path, feature, cell, message, expected):
    def ids_in(config, files, **options):
        (batch,) = read_dataset(config, files, per_host_batch_size=1, **options)
        return batch["features"]["x"].to_list()

    (tmp_path / "side.csv").write_text("x,y\n7,3\n")
    config = one_feature(tmp_path, feature, "[joins.side]\nfiles = 'side.csv'\nkey = 'x'")
    path, out = stored(tmp_path, [{"x": [cell]}]), tmp_path / "prepared"
    assert ids_in(config, path) == [[expected]]
    with pytest.raises(tpuinput.SpecError, match=message):
        ids_in(config, path, allow_python=False)
    tpuinput.prepare(config, path, out, format="tfrecord")
    assert ids_in(out / "config.toml", out / "data", allow_python=False) == [[expected]]
