"""Crosses, against Keras's HashedCrossing and tf.sparse.cross_hashed."""

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
import tf_keras

import tpuinput
from tests import tf_devices  # noqa: F401
from tests.parse.derived.tables import WRITERS, read_all, saved
from tests.samples import config_of


def crossed_by_tensorflow(features, size):
    sparse = [tf.ragged.constant(rows, tf.int64, 1).to_sparse() for rows in features]
    return tf.RaggedTensor.from_sparse(tf.sparse.cross_hashed(sparse, size)).to_list()


@pytest.mark.parametrize("seed", range(5))
def test_single_ids_cross_as_in_keras(tmp_path, seed):
    random = np.random.default_rng(seed)
    size, ids = int(random.integers(1, 2**31)), random.integers(0, 2**31 - 1, (2, 200))
    config = config_of(
        tmp_path,
        f"tables.t = {{ vocabulary_size = {2**31 - 1}, dim = 1 }}\n"
        f"tables.c = {{ vocabulary_size = {size}, dim = 1 }}\n"
        '[features]\nab = { table = "c", cross = ["a", "b"] }\na.table = "t"\nb.table = "t"',
    )
    expected = tf_keras.layers.HashedCrossing(size)(tuple(ids)).numpy()
    found = read_all(config, pa.table({"a": ids[0], "b": ids[1]}))
    assert found["ab"] == expected[:, None].tolist()


LISTS = """
tables.t = { vocabulary_size = 20, dim = 4 }
tables.c = { vocabulary_size = 1000003, dim = 4 }
[features]
a = { table = "t", separator = "|", padding_id = 0, on_invalid = "drop" }
b = { table = "t", separator = "|", on_invalid = "mod", max_length = 2, truncate = "keep_last" }
c = { table = "t", boundaries = [0.5] }
abc = { table = "c", cross = ["a", "b", "c"] }
ca = { table = "c", cross = ["c", "a"] }
"""


@pytest.mark.parametrize("format", WRITERS)
def test_lists_cross_after_cleaning(tmp_path, format):
    random = np.random.default_rng(len(format))
    a, b = (
        [random.integers(-2, 25, random.integers(5)).tolist() for _ in range(200)] for _ in "ab"
    )
    c = [None if x < 0.1 else x for x in random.random(200).round(2).tolist()]
    table = pa.table({"a": a, "b": b, "c": c, "row": range(200)})
    found = read_all(config_of(tmp_path, LISTS), saved(table, tmp_path, format))
    a = [[x for x in row if 0 < x < 20] for row in a]
    b = [[x % 20 for x in row[-2:]] for row in b]
    c = [[] if x is None else [int(x >= 0.5)] for x in c]
    assert found["abc"] == crossed_by_tensorflow([a, b, c], 1000003)
    assert found["ca"] == crossed_by_tensorflow([c, a], 1000003)


def test_a_cross_has_no_weights_and_leaves_out_ids_of_weight_0(tmp_path):
    config = config_of(tmp_path, LISTS.replace("padding_id = 0", 'weights = "w"'))
    cells = {"a": ["3|4|5"], "w": ["2|0|1"], "b": ["1"], "c": [0]}
    rows = tpuinput.parse(config)(cells)["features"]["ca"]
    assert rows.tolist() == crossed_by_tensorflow([[[0]], [[3, 5]]], 1000003)
    assert rows.weights is None


WIDE = """
tables.t = { vocabulary_size = 1000, dim = 4 }
[features]
a = { table = "t" }
b = { table = "t" }
ab = { table = "t", cross = ["a", "b"] }
"""


def test_a_row_has_at_most_65536_combinations(tmp_path):
    table = pa.table({"a": [[1] * 256, [1] * 257, [1]], "b": [[2] * 256] * 3})
    with pytest.raises(tpuinput.BatchError, match=r'row 2, column "a", "b".*65792 combinations'):
        read_all(config_of(tmp_path, WIDE), table)
    with pytest.warns(UserWarning, match="65792 combinations"):
        found = read_all(config_of(tmp_path, f'data.on_bad_row = "skip"\n{WIDE}'), table)
    assert list(map(len, found["ab"])) == [65536, 256]
    advised = WIDE.replace(
        'a = { table = "t"', 'a = { table = "t", max_length = 9, truncate = "keep_last"'
    )
    assert list(map(len, read_all(config_of(tmp_path, advised), table)["ab"])) == [2304, 2304, 256]


def test_a_cross_past_its_max_length_names_its_columns(tmp_path):
    config = config_of(
        tmp_path, 'tpu = "v5p-8"\n' + WIDE.replace('"b"] }', '"b"], max_length = 3 }')
    )
    table = pa.table({"a": [[1], [1, 2]], "b": [[3, 4]] * 2})
    with pytest.raises(tpuinput.BatchError, match=r'row 2, column "a", "b".*max_length=3'):
        read_all(config, table)
    with pytest.raises(tpuinput.BatchError, match=r'max_length=3.*row 2, column "a", "b"'):
        tpuinput.profile(config, table, config.plan(global_batch_size=16))
