"""A row's feature crossed with a history, against TensorFlow's cross of the written-out lists."""

import numpy as np
import pyarrow as pa
import pytest

from tests import tf_devices  # noqa: F401

# isort: split
import tensorflow as tf

import tpuinput
import tpuinput.tf
from tests.parse.derived.tables import read_all
from tests.parse.histories import logs

CONFIG = """
global_batch_size = 16
tpu = "v5p-8"
data = { time = "time", time_unit = "ms", keep = ["number"] }
histories.seen = { by = "user", length = 4 }
tables.items = { vocabulary_size = 40, dim = 8 }
tables.pairs = { vocabulary_size = 1009, dim = 8 }

[features]
pairs = { table = "pairs", cross = ["tags", "past"] }
tags = { table = "items" }
past = { table = "items", column = "seen.item", sequence = true, on_invalid = "drop" }
"""
LOG = logs.random_log(0, 60)
ITEMS = [[one["item"] for one in logs.earlier(LOG, row, ["user"])[-4:]] for row in LOG]
TAGS = [row["tags"] for row in LOG]


@pytest.fixture
def config(tmp_path):
    (tmp_path / "job.toml").write_text(CONFIG)
    return tpuinput.load_config(tmp_path / "job.toml")


@pytest.fixture(scope="module")
def crossed():
    valid = [[item for item in items if item is not None and item < 40] for items in ITEMS]
    parts = [tf.ragged.constant(rows, tf.int64) for rows in (TAGS, valid)]
    return tf.ragged.cross_hashed(parts, 1009).to_list()


def test_in_raw_and_in_prepared_data(config, crossed, tmp_path):
    log, folder = pa.Table.from_pylist(LOG), tmp_path / "ready"
    assert read_all(config, log)["pairs"] == crossed
    tpuinput.prepare(config, log, folder, shards=2, steps=100)
    found = read_all(ready := tpuinput.load_config(folder / "config.toml"), folder / "data")
    assert [found["pairs"][place] for place in np.argsort(found["number"])] == crossed

    plan = tpuinput.load_limits(ready.plan(), folder / "limits.json")
    fed = next(tpuinput.feed(ready, folder / "data", plan, shuffle=False))
    read = next(tpuinput.read(ready, folder / "data", per_host_batch_size=16))
    packed = tpuinput.pack(plan, read["features"])
    np.testing.assert_equal(dict(fed["packed"].buffers), dict(packed.buffers))


def test_in_both_parsers_of_requests(config, crossed):
    request = {"tags": TAGS, "seen.item": ITEMS}
    assert tpuinput.parse(config)(request)["features"]["pairs"].tolist() == crossed
    texts = [["" if item is None else str(item) for item in items] for items in ITEMS]
    request = {"tags": tf.ragged.constant(TAGS), "seen.item": tf.ragged.constant(texts)}
    ids, _ = tf.function(tpuinput.tf.parse(config))(request)["features"]
    assert ids["pairs"].to_list() == crossed


def test_too_many_combinations_are_refused(config):
    with pytest.raises(tpuinput.BatchError, match=r'"pairs" has 80000 combinations'):
        tpuinput.parse(config)({"tags": [[1] * 20_000], "seen.item": [[1, 2, 3, 4]]})
