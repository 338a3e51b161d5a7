"""How `parse` holds a side table. tests/meaning holds its results to Python's."""

import gc
import shutil
import tempfile

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
from pyarrow import parquet

import tpuinput
import tpuinput.tf
from tests import tf_devices
from tests.meaning.graphs import unoptimized  # noqa: F401
from tests.samples import config_of, one_feature, tfrecord
from tpuinput.tf._read.joins import assets, stored

JOB = """
joins.users = { files = "users.parquet", key = "id" }
joins.unused = { files = "absent.csv", key = "id" }
data = { dense = ["users.v"], keep = ["users.email"], label = "unused.label" }
tables.t = { vocabulary_size = 1000, dim = 4 }
features.tags = { table = "t", column = "users.tags" }
"""
KEYS = tf.TensorSpec([None], tf.int64, "id")


def users(folder, count):
    """User 3n has n % 3 tags, each n % 1000, and the vector (n, -n)."""
    numbers = np.arange(count)
    cuts = np.append(0, np.cumsum(numbers % 3))
    table = {
        "id": 3 * numbers,
        "tags": pa.LargeListArray.from_arrays(cuts, np.repeat(numbers % 1000, numbers % 3)),
        "v": pa.FixedSizeListArray.from_arrays(np.outer(numbers, [1.0, -1]).ravel(), 2),
        "email": pa.repeat("private@example.com", count),
    }
    parquet.write_table(pa.table(table), folder / "users.parquet")
    return config_of(folder, JOB)


def outputs_of(parse, keys):
    batch = parse({"id": keys})
    return {"tags": batch["features"]["tags"].to_tensor(-1, shape=[None, 2]), "v": batch["dense"]}


def check(call, count=50):
    last = (count - 1) // 3 * 3 - 1
    found = call(tf.constant([3 * last, 1, 12, 0], tf.int64))
    assert np.asarray(found["tags"]).tolist() == [[last % 1000] * 2, [-1, -1], [4, -1], [-1, -1]]
    assert np.asarray(found["v"]).tolist() == [[last, -last], [0, 0], [4, -4], [0, 0]]


def save(config, folder):
    module = tf.Module()
    module.parse = parse = tpuinput.tf.parse(config)
    module.call = tf.function(lambda keys: outputs_of(parse, keys), [KEYS], autograph=False)
    tf.saved_model.save(module, str(folder), module.call)
    return folder


@pytest.mark.parametrize("count", [20_000, pytest.param(2_000_000, marks=pytest.mark.large)])
def test_a_saved_model_has_the_used_columns_as_assets(tmp_path, monkeypatch, count):
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    monkeypatch.setattr(assets, "_PIECE_BYTES", 4 * count)
    folder = shutil.move(save(users(tmp_path, count), tmp_path / "first"), tmp_path / "model")
    (tmp_path / "users.parquet").unlink()
    gc.collect()
    assert not list(temporary.glob("tpuinput-*"))
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert not any(b"private@" in path.read_bytes() for path in files)
    assert sum(path.stat().st_size for path in files if path.parent.name != "assets") < 150_000
    assert len(list(folder.glob("assets/*keys*"))) > 2

    signature = tf.saved_model.load(str(folder)).signatures["serving_default"]
    gc.collect()
    check(lambda keys: signature(id=keys), count)

    # TensorFlow Serving loads a model into a session.
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        graph = tf.compat.v1.saved_model.load(session, ["serve"], str(folder))
        about = graph.signature_def["serving_default"]
        wanted = {name: one.name for name, one in about.outputs.items()}

        def run(keys):
            return session.run(wanted, {about.inputs["id"].name: tf.get_static_value(keys)})

        check(run, count)


def test_two_loaded_models_keep_their_own_tables_and_can_be_saved_again(tmp_path):
    loaded = [tf.saved_model.load(save(users(tmp_path, n), tmp_path / str(n))) for n in (50, 9)]
    tf.saved_model.save(loaded[0], tmp_path / "again")
    check(loaded[0].call, 50)
    check(loaded[1].call, 9)
    check(tf.saved_model.load(tmp_path / "again").call, 50)


@pytest.mark.parametrize("package", ["tf_keras", "keras"])
def test_in_a_keras_model_under_a_strategy(tmp_path, package):
    keras = pytest.importorskip(package)

    class Served(keras.Model):
        def __init__(self, config):
            super().__init__()
            self.parse = tpuinput.tf.parse(config)

        def call(self, keys):
            return outputs_of(self.parse, keys)

    with (strategy := tf_devices.mirrored(2)).scope():
        check(model := Served(users(tmp_path, 50)))
    checkpoint = tf.train.Checkpoint(model=model).write(str(tmp_path / "checkpoint"))
    assert not model.weights and len(tf.train.list_variables(checkpoint)) == 1  # Its object graph.
    step = tf.function(lambda keys: strategy.run(model, [keys]), autograph=False)
    check(lambda keys: strategy.experimental_local_results(step(keys))[1])
    check(lambda keys: next(iter(tf.data.Dataset.from_tensors(keys).map(model))))
    (archive := keras.export.ExportArchive()).track(model)
    archive.add_endpoint("serve", model.call, [KEYS])
    archive.write_out(str(tmp_path / "model"))
    check(tf.saved_model.load(tmp_path / "model").serve)


def test_a_bad_cell_is_refused_by_its_key(tmp_path, monkeypatch):
    monkeypatch.setattr(stored, "_WORDED_CELLS", 1)
    (tmp_path / "side.csv").write_text("a,b,x\n,k,bad\n1,k,5\n2,k,NULL\n3,k,oops\n4,k,1000\n")
    text = 'joins.side = { files = "side.csv", key = ["a", "b"] }\n'
    text += "tables.t = { vocabulary_size = 1000, dim = 4 }\n"
    text += 'features.x = { table = "t", column = "side.x" }'
    parse = tpuinput.tf.parse(config_of(tmp_path, text))
    assert parse.columns == ("a", "b")
    assert parse({"a": [1, 9], "b": ["k", "k"]})["features"]["x"].to_list() == [[5], []]
    for key, reason in ((2, "set missing"), (3, "tpuinput.parse tells"), (4, "1001 rows")):
        place = rf"row 1, column `side.x` \(key `{key}`, `k` of \[joins.side\]\)"
        with pytest.raises(tf.errors.InvalidArgumentError, match=f"{place}: .*{reason}"):
            parse({"a": [1, key], "b": ["k", "k"]})
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"row 0.*write `a\[0\]`"):
        parse({"a": [[1, 2]], "b": ["k"]})


def test_an_empty_step_is_refused(tmp_path):
    def record(key, *steps):
        message = tf.train.SequenceExample()
        message.context.feature["id"].int64_list.value.append(key)
        for ids in steps:
            message.feature_lists.feature_list["x"].feature.add().int64_list.value.extend(ids)
        return message.SerializeToString()

    (tmp_path / "side.tfrecord").write_bytes(tfrecord([record(1, [5], [6]), record(2, [5], [])]))
    feature = "column = 'side.x'\nsequence = true\nmax_length = 2"
    config = one_feature(tmp_path, feature, "[joins.side]\nfiles = 'side.tfrecord'\nkey = 'id'")
    parse = tpuinput.tf.parse(config)
    assert parse({"id": [1]})["features"]["x"].to_list() == [[5, 6]]
    for one in (parse, tpuinput.parse(config)):
        with pytest.raises((tpuinput.BatchError, tf.errors.OpError), match=r"a step .*is empty"):
            one({"id": [1, 2]})


def test_a_side_table_in_which_no_row_has_a_key(tmp_path):
    table = {"id": pa.nulls(1, pa.int64()), "tags": [[1]], "v": [[1.0, 2.0]]}
    parquet.write_table(pa.table(table), tmp_path / "users.parquet")
    found = outputs_of(tpuinput.tf.parse(config_of(tmp_path, JOB)), ["", "0"])
    assert found["tags"].numpy().tolist() == [[-1, -1]] * 2 and not found["v"].numpy().any()


def test_a_request_of_no_rows_outside_a_graph(tmp_path):
    batch = tpuinput.tf.parse(one_feature(tmp_path))({"x": tf.constant([], tf.string)})
    assert batch["features"]["x"].to_list() == []
