import os
import subprocess
import sys

import keras
import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
import tf_keras

import tpuinput
import tpuinput.tf
from tests import tf_devices
from tests.keras.cases import FEATURES, MOVIES, USERS, assert_looked_up, plain_lookup, rows_of
from tpuinput import BatchError, FeatureSpec, ShapeError, SpecError, TableSpec
from tpuinput.keras import TPUEmbedding

# With padding, ids outside the table, an id that wraps to the padding id, and empty rows.
ROWS = [[0, 0, 2, 4], [], [7, 2**32 + 5, -1, 3, 3], [10], [1, 2], [0], []]
# With a negative weight, a weight of 0, and weights that add up to 0.
WEIGHTS = [[1, 2, 0.5, -3], [], [1, 2, 0, 4, 5], [-2], [1, -1], [1], []]
RULES = [
    {"on_invalid": "mod"},
    {"on_invalid": "mod", "padding_id": 0, "max_length": 3, "truncate": "keep_first"},
    {"on_invalid": "drop", "max_length": 2, "truncate": "keep_last"},
    {"on_invalid": "mod", "padding_id": 0, "max_length": 5, "sequence": True},
    {"on_invalid": "drop", "max_length": 2, "truncate": "keep_last", "sequence": True},
]
SPECS = [
    FeatureSpec(TableSpec(combiner, 10, 3, combiner), **rules)
    for combiner in ("sum", "mean", "sqrtn")
    for rules in RULES
]


def ragged(rows, dtype=tf.int64):
    return tf.ragged.constant(rows, dtype, ragged_rank=1)


def tensors_of(rows):
    movie = {key: ragged(ids) for key, ids in rows["movie"].items()}
    return {"user": tf.constant(rows["user"]), "movie": movie}


def assert_follows_the_rules(layer, specs, vectors, rows, weights):
    for spec, found in zip(specs, vectors, strict=True):
        expected = plain_lookup(spec, layer.embedding_tables[spec.table.name], rows, weights)
        assert found.shape == expected.shape
        np.testing.assert_allclose(found, expected, atol=1e-5, err_msg=str(spec))


FORMS = {
    "ragged": ragged,
    "sparse": lambda rows, dtype: ragged(rows, dtype).to_sparse(),
    "lists": lambda rows, dtype: rows,
    "arrow": lambda rows, dtype: pa.array(rows),
}


@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
@pytest.mark.parametrize("form", FORMS)
def test_uneven_rows_follow_the_rules(form, weights):
    layer = TPUEmbedding(SPECS, None)
    gains = weights and [FORMS[form](weights, tf.float32)] * len(SPECS)
    vectors = layer([FORMS[form](ROWS, tf.int64)] * len(SPECS), gains)
    assert_follows_the_rules(layer, SPECS, vectors, ROWS, weights)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("ids", [[[0, 0, 2], [13, -1, 4]], [[6], [10]], [6, 10]], ids=str)
def test_dense_ids_follow_the_rules(ids, weighted):
    ids, layer = np.array(ids), TPUEmbedding(SPECS, None)
    gains = np.linspace(-1, 2, ids.size).reshape(ids.shape)
    vectors = layer([ids] * len(SPECS), [gains] * len(SPECS) if weighted else None)
    rows, weights = ids.reshape(2, -1).tolist(), gains.reshape(2, -1).tolist()
    assert_follows_the_rules(layer, SPECS, vectors, rows, weights if weighted else None)


def test_a_shard_of_an_id_batch():
    layer = TPUEmbedding(SPECS[:1], None)
    shard = tpuinput.shard(tpuinput.IdBatch([1, 2, 3, 4], [0, 1, 4], [1, 2, 3, 4]), 2)[1]
    assert_follows_the_rules(layer, SPECS[:1], layer([shard]), [[2, 3, 4]], [[2, 3, 4]])


@pytest.mark.parametrize("dense", [False, True], ids=["ragged", "dense under XLA"])
def test_cleaned_input_is_not_cleaned_again(dense):
    specs = (SPECS[1], SPECS[7], SPECS[8], SPECS[13])
    element = (ragged(ROWS),) * 4, (ragged(WEIGHTS, tf.float32),) * 4
    dataset = tf.data.Dataset.from_tensors(element).apply(tpuinput.tf.clean(specs, dense=dense))
    layer = TPUEmbedding(specs, None, cleaned=True)
    vectors = tf.function(layer, jit_compile=dense)(*dataset.get_single_element())
    assert_follows_the_rules(layer, specs, vectors, ROWS, WEIGHTS)


def test_ragged_input_in_a_function_has_static_output_shapes():
    layer, rows = TPUEmbedding(FEATURES, "sgd", per_core_batch_size=8), rows_of(8)
    uneven = tf.RaggedTensorSpec([None, None], tf.int64)
    signature = {
        "user": tf.TensorSpec([None, 1], tf.int32),
        "movie": {"history": uneven, "recent": uneven},
    }
    function = tf.function(lambda inputs: layer(inputs), input_signature=[signature])
    shapes = [
        vector.shape
        for vector in tf.nest.flatten(function.get_concrete_function().structured_outputs)
    ]
    assert shapes == [(8, 3), (8, 4, 3), (8, 4)]
    assert_looked_up(function(tensors_of(rows)), layer.embedding_tables, rows)
    with pytest.raises(tf.errors.InvalidArgumentError, match="built for 8 a core"):
        function(tensors_of(rows_of(7)))


@pytest.mark.parametrize("replicas", [1, 8])
def test_fit_changes_the_rows_that_were_looked_up_and_no_others(replicas):
    features = {"user": FeatureSpec(USERS), "history": FeatureSpec(MOVIES, padding_id=0)}

    class Model(tf_keras.Model):
        def __init__(self, optimizer):
            super().__init__()
            self.embedding = TPUEmbedding(features, optimizer, initializer="ones", cleaned=True)

        def call(self, inputs):
            vectors = tf.concat(tf.nest.flatten(self.embedding(inputs)), axis=1)
            return tf.reduce_sum(vectors, axis=1)

    strategy = tf_devices.mirrored(replicas)
    with strategy.scope():
        optimizer = tf_keras.optimizers.legacy.Adagrad(0.1)
        model = Model(optimizer)
        model.compile(optimizer, "mse")
    rows = {"user": np.arange(16), "history": ragged([[0, 5], []] * 8)}
    dataset = tf.data.Dataset.from_tensors((rows, np.zeros(16))).apply(tpuinput.tf.clean(features))
    steps = tpuinput.tf.distribute(dataset, strategy, global_batch_size=16)
    model.fit(steps, steps_per_epoch=1, verbose=0)

    plan = model.embedding.plan
    assert (plan.global_batch_size, plan.per_core_batch_size) == (16, 16 // replicas)
    changed = {
        name: np.flatnonzero((table.numpy() != 1).any(axis=1)).tolist()
        for name, table in model.embedding.embedding_tables.items()
    }
    assert changed == {"users": list(range(16)), "movies": [5]}


def test_functional_model_under_8_replicas():
    with tf_devices.mirrored().scope():
        layer = TPUEmbedding(FeatureSpec(MOVIES, max_length=2), "sgd")
        # A sparse tensor may be wider than its longest row.
        vectors = layer(tf_keras.Input((9,), batch_size=32, dtype="int64", sparse=True))
    assert (layer.plan.global_batch_size, vectors.shape) == (32, (4, 3))
    assert layer.compute_output_shape((4, 9)) == (4, 3)


def test_another_batch_size_is_refused_except_to_serve():
    layer, rows = TPUEmbedding(FEATURES, None), rows_of(3)
    layer(rows_of(8))
    with pytest.raises(ShapeError, match=r'(?s)has 3 rows.*built for 8.*remainder="pad"'):
        layer(rows)
    with pytest.raises(ShapeError, match="has 3 rows"):
        tf.function(layer)(tensors_of(rows))
    assert_looked_up(layer(rows, serving=True), layer.embedding_tables, rows)


@pytest.mark.parametrize(
    ("ids", "weights", "error", "message"),
    [
        (np.array([1, 30]), None, BatchError, "row 1: id 30 is outside.*at least 31 rows"),
        ([[1], [1, 2, 3]], None, BatchError, "row 1: 3 ids are more than max_length=2"),
        (np.ones((2, 3), int), None, ShapeError, "3 ids a row are more than max_length=2"),
        (np.ones((2, 1, 1), int), None, ShapeError, "has shape"),
        (np.array([1.5, 2]), None, BatchError, "ids must be integers"),
        (np.ones((2, 2), int), np.ones((2, 1)), BatchError, "one weight for each id"),
        (np.ones(2, int), np.array([1, np.nan]), BatchError, "row 1: weight nan"),
    ],
)
def test_bad_input_is_named_on_a_cpu(ids, weights, error, message):
    layer = TPUEmbedding({"a": FeatureSpec(MOVIES, max_length=2)}, None)
    with pytest.raises(error, match=f'feature "a".*{message}'):
        layer({"a": ids}, {"a": weights})


def test_a_float_input_of_a_functional_model_is_refused():
    with pytest.raises(BatchError, match="not float32"):
        TPUEmbedding(FeatureSpec(USERS), None)(tf_keras.Input((), batch_size=4))


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        ("rmsprop", "cannot update tables"),
        (tf_keras.optimizers.Adam, "legacy"),
        (keras.optimizers.Adam, "legacy"),
        ({"users": "sgd"}, 'leaves out "movies"'),
    ],
)
def test_optimizers_that_a_tpu_cannot_use_are_refused(optimizer, message):
    with pytest.raises(SpecError, match=message):
        TPUEmbedding(FEATURES, optimizer() if callable(optimizer) else optimizer)


def test_the_plan_needs_a_built_layer():
    with pytest.raises(SpecError, match="not built yet"):
        _ = TPUEmbedding(FEATURES, None).plan


def test_a_keras_3_model_is_refused():
    layer = TPUEmbedding(FeatureSpec(USERS), "sgd")

    class Borrows(keras.Model):
        def call(self, ids):
            return layer(ids)

    class Owns(keras.Model):
        def __init__(self):
            super().__init__()
            self.embedding = TPUEmbedding(FeatureSpec(USERS), "sgd")

    def fit():
        model = Borrows()
        model.compile("sgd", "mse")
        model.fit(np.arange(4), np.zeros((4, 4)), batch_size=4, verbose=0)

    def functional():
        layer(keras.Input((), batch_size=4, dtype="int32"))

    for attempt in (Owns, fit, functional):
        with pytest.raises(SpecError, match=r"never train.*Unset that variable"):
            attempt()


def test_legacy_keras_that_is_asked_for_too_late_is_refused():
    code = """
import os
import tensorflow as tf
tf.keras.Model
os.environ["TF_USE_LEGACY_KERAS"] = "1"
from tpuinput import FeatureSpec, TableSpec
from tpuinput.keras import TPUEmbedding
TPUEmbedding(FeatureSpec(TableSpec("t", 4, 2)), "sgd")
"""
    environment = {key: value for key, value in os.environ.items() if key != "TF_USE_LEGACY_KERAS"}
    result = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True, timeout=300
    )
    last_line = result.stderr.splitlines()[-1]
    assert last_line.startswith("ImportError: ")
    assert "Set TF_USE_LEGACY_KERAS=1" in last_line
