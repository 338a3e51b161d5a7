import gzip
import re
import zlib

import numpy as np
import pytest
import tensorflow as tf

import tpuinput
from tests import tf_devices
from tests.samples import config_of, example, one_feature, rows_of, tfrecord, written, xs_of
from tpuinput import BatchError
from tpuinput.tf import clean, distribute, read_dataset

CONFIG = """
[data]
label = "y"
dense = ["d", "n"]
dense_transform = "log1p"
[tables]
t = { vocabulary_size = 50, dim = 8 }
[features]
ids = { table = "t", weights = "w", padding_id = -1, max_length = 3 }
more.words = { table = "t", parse = "hash" }
more.n = { table = "t", parse = "hash" }
"""
# For tests of the rows' order. It reads the same files, with a graph that is quicker to trace.
SMALL_CONFIG = """
[data]
label = "y"
[tables]
t = { vocabulary_size = 50, dim = 8 }
[features]
ids = { table = "t", weights = "w", on_invalid = "mod" }
more.words = { table = "t", column = "y", on_invalid = "mod" }
more.n = { table = "t", on_invalid = "mod" }
"""


def records(path, rows):
    def feature(values):
        if not values:
            return tf.train.Feature()
        kind = {int: "int64_list", float: "float_list", bytes: "bytes_list"}[type(values[0])]
        return tf.train.Feature(**{kind: {"value": values}})

    with tf.io.TFRecordWriter(str(path)) as writer:
        for row in rows:
            features = {"feature": {name: feature(values) for name, values in row.items()}}
            writer.write(tf.train.Example(features=features).SerializeToString())
    return path


def row(i):
    ids = [i % 50, -1, 3, 4][: i % 5]
    words = [b"", "é".encode(), b"\xff%d" % i][: i % 4]
    weights = [0.5 * i] * max(len(ids), 1)
    dense = [i - 9.5] * (i % 3 > 0)
    return {"y": [i], "d": dense, "n": [-i], "ids": ids, "w": weights, "words": words}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("records")
    parts = [range(9), range(0), range(9, 20), range(20, 25)]
    paths = [records(folder / f"{n}.tfrecord", map(row, part)) for n, part in enumerate(parts)]
    paths[2].write_bytes(gzip.compress(paths[2].read_bytes()))
    paths[3].write_bytes(zlib.compress(paths[3].read_bytes(), 1))
    return config_of(folder, CONFIG), paths


def ops_of(dataset):
    graph = tf.compat.v1.GraphDef.FromString(dataset._as_serialized_graph().numpy())
    return {
        node.op
        for part in [graph.node, *(f.node_def for f in graph.library.function)]
        for node in part
    }


@pytest.fixture(scope="module")
def small(job, tmp_path_factory):
    return config_of(tmp_path_factory.mktemp("config"), SMALL_CONFIG), job[1]


@pytest.mark.parametrize(
    ("which", "options", "step"),
    [
        ("job", {}, 0),
        ("small", {"remainder": "drop"}, 2),
        ("small", {"num_hosts": 2, "host_index": 1}, 1),
        ("small", {"num_hosts": 2}, 4),
        ("job", {"num_hosts": 2, "host_index": 1, "shuffle_buffer_size": 8}, 1),
        ("small", {"shuffle": True, "seed": 5}, 0),
        ("small", {"shuffle": True, "shuffle_buffer_size": 8, "remainder": "drop"}, 3),
        (
            "small",
            {"shuffle": True, "num_hosts": 2, "host_index": 1, "shuffle_buffer_size": 4},
            1,
        ),
        ("small", {"shuffle": True, "num_hosts": 2, "host_index": 1}, 3),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:shuffle=True can draw")
def test_the_dataset_gives_the_batches_of_read(request, which, options, step):
    job = request.getfixturevalue(which)
    reader = tpuinput.read(*job, per_host_batch_size=4, **options)
    dataset = read_dataset(*job, per_host_batch_size=4, state=reader.get_state(step), **options)
    assert bool({"EagerPyFunc", "PyFunc"} & ops_of(dataset)) == (
        "shuffle_buffer_size" in options and "shuffle" not in options
    )
    assert {
        spec.shape[0]
        for spec in tf.nest.flatten(dataset.element_spec)
        if spec.value_type in (tf.Tensor, tf.RaggedTensor)
    } == {4}
    for element, batch in zip(dataset, list(reader)[step:], strict=True):
        ids, weights = element["features"]
        assert tf.nest.map_structure(lambda rows: rows.to_list(), ids) == tf.nest.map_structure(
            lambda rows: rows.tolist(), batch["features"]
        )
        assert weights["more"] == {"words": None, "n": None}
        np.testing.assert_array_equal(weights["ids"].values, batch["features"]["ids"].weights)
        for key in ("dense", "label", "mask"):
            np.testing.assert_allclose(element[key], batch[key], rtol=1e-6, strict=True)


def test_a_shuffle_in_ops_enters_a_file_in_the_middle_and_can_be_checkpointed(tmp_path):
    config = one_feature(tmp_path, size=9000)
    path = written(tmp_path, tfrecord(example(x=[i]) for i in range(9000)))
    options = {"per_host_batch_size": 250, "num_hosts": 2, "host_index": 1, "seed": 3}
    options |= {"shuffle": True, "shuffle_buffer_size": 1000}
    reader = tpuinput.read(config, path, **options)
    dataset = read_dataset(config, path, allow_python=False, state=reader.get_state(5), **options)
    expected, batches = [batch["features"]["x"].tolist() for batch in reader][5:], iter(dataset)
    assert next(batches)["features"]["x"].to_list() == expected[0]
    saved, resumed = tf.train.Checkpoint(at=batches).write(str(tmp_path / "at")), iter(dataset)
    tf.train.Checkpoint(at=resumed).read(saved)
    assert [batch["features"]["x"].to_list() for batch in resumed] == expected[1:]


def test_files_that_differ_in_types_and_names_give_the_batches_of_read(tmp_path):
    config, nan = one_feature(tmp_path, "parse='hash'", "dense=['d']"), float("nan")
    parts = [
        [example(x=[7], d=[3]), example(x=[8])],
        [example(X=[b"7"], d=[0.5]), example(X=[b"a"], d=[nan]), example(d=[2.0])],
    ]
    paths = [written(tmp_path, tfrecord(part), f"{n}.tfrecord") for n, part in enumerate(parts)]
    (batch,) = tpuinput.read(config, paths, per_host_batch_size=6)
    (element,) = read_dataset(config, paths, per_host_batch_size=6, allow_python=False)
    assert element["dense"].numpy().ravel().tolist() == [3, 0, 0.5, 0, 2, 0]
    assert element["features"]["x"].to_list() == batch["features"]["x"].tolist()


def test_a_feature_that_changes_its_spelling_is_refused(tmp_path, small_blocks):
    config = one_feature(tmp_path)
    path = written(tmp_path, tfrecord([example(x=[1])] * 300 + [example(X=[2])]))
    with pytest.raises(BatchError, match='record 301 has "X" in place of "x"'):
        read_dataset(config, path, per_host_batch_size=4, allow_python=False)


def test_hashes_equal_those_of_tensorflow(tmp_path):
    # FarmHash has a routine of its own for each of several lengths.
    words = ["x" * length for length in range(1, 140)] + ["a b", "é", "東京", "007", "1.5", "NA"]
    path = written(tmp_path, "x,y\n" + "".join(f"{word},1\n" for word in words))
    expected = tf.strings.to_hash_bucket_fast(words, 2**31 - 1).numpy()[:, None].tolist()
    assert xs_of(one_feature(tmp_path, "parse='hash'", size=2**31 - 1), path) == expected


@pytest.mark.parametrize(
    "rules", ["on_invalid='mod'", "on_invalid='drop'\npadding_id=" + str(2**63)]
)
def test_ids_past_int64_clean_to_the_same_ids(tmp_path, rules):
    config = one_feature(tmp_path, "parse='hex'\n" + rules)
    path = written(tmp_path, "x\nffffffffffffffff\n8000000000000000\n5\n")
    (element,) = read_dataset(config, path, per_host_batch_size=4).apply(clean(config.features))
    (batch,) = tpuinput.read(config, path, per_host_batch_size=4)
    expected = tpuinput.to_ids(config.features, batch["features"])["x"].tolist()
    assert element["features"]["x"].to_list() == expected and "label" not in element


def test_cleaned_and_distributed_each_row_comes_once(small):
    config, strategy = small[0], tf_devices.mirrored(4)
    dataset = read_dataset(*small, per_host_batch_size=8).apply(clean(config.features))
    labels = []
    for step in distribute(dataset, strategy, global_batch_size=8):
        for part in strategy.experimental_local_results(step):
            labels += part["label"][part["mask"]].numpy().tolist()
    assert labels == list(range(25))


BAD_RECORDS = [
    ({"ids": [50], "w": [1.0]}, "outside table"),
    ({"ids": [1, 2, 3, 4], "w": [1.0] * 4}, "max_length=3"),
    ({"ids": [1, 2], "w": [1.0]}, "one weight for each id"),
    ({"ids": [1], "w": [float("nan")]}, "not a finite"),
    ({"y": []}, "label is missing"),
    ({"d": [1.0, 2.0]}, "holds one number"),
    ({"d": [float("inf")]}, "not a finite"),
]


def test_both_readers_refuse_the_same_records(job, tmp_path):
    paths = [
        records(tmp_path / f"{number}.tfrecord", [row(7), row(7) | bad])
        for number, (bad, _) in enumerate(BAD_RECORDS)
    ]
    # Each file is one batch, and an iterator goes on after an error.
    batches = iter(read_dataset(job[0], paths, per_host_batch_size=2, allow_python=False))
    for path, (_, message) in zip(paths, BAD_RECORDS, strict=True):
        expected = f"{re.escape(path.name)}, record 2, .*{message}"
        with pytest.raises(BatchError, match=expected):
            rows_of(job[0], path)
        with pytest.raises(tf.errors.InvalidArgumentError, match=expected):
            next(batches)


def test_a_bad_file_is_our_error_before_the_first_step(job, tmp_path):
    cut = written(tmp_path, job[1][0].read_bytes() + b"\1\0\0", "cut.tfrecord")
    with pytest.raises(BatchError, match="truncated"):
        read_dataset(job[0], cut, per_host_batch_size=4)
    with pytest.raises(BatchError, match="no column"):
        read_dataset(job[0], written(tmp_path, "a,b\n1,2\n"), per_host_batch_size=4)
