import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import tpuinput
import tpuinput.tf
from tests import tf_devices
from tests.keras.cases import MOVIES, USERS
from tpuinput import FeatureSpec, Plan, ShapeError, Topology
from tpuinput.keras import plan_for_build

FEATURES = {"user": FeatureSpec(USERS), "history": FeatureSpec(MOVIES, max_length=5)}
both_keras = pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras3", "tf_keras"])


def probe(library, **keywords):
    class Probe(library.layers.Layer):
        def build(self, input_shape):
            self.plan = plan_for_build(FEATURES, input_shape, **keywords)

        def call(self, inputs):
            return inputs["user"]

    return Probe()


def inputs_of(library, batch_size):
    return {
        "user": library.Input((), batch_size, name="user", dtype="int32"),
        "history": library.Input((5,), batch_size, name="history", dtype="int32"),
    }


def test_the_hook_imports_no_framework():
    code = """
import sys, tpuinput, tpuinput.keras
feature = tpuinput.FeatureSpec(tpuinput.TableSpec("t", 4, 2))
assert tpuinput.keras.plan_for_build(feature, (8, None)).global_batch_size == 8
frameworks = {"keras", "tf_keras", "keras_rs", "tensorflow", "tensorflow_recommenders", "jax"}
assert not frameworks & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)


@both_keras
def test_functional_model(library):
    layer, inputs = probe(library), inputs_of(library, 32)
    library.Model(inputs, layer(inputs))
    assert layer.plan == Plan(FEATURES, Topology(1, 1), global_batch_size=32)


@both_keras
def test_subclassed_model_on_8_replicas(library):
    class Model(library.Model):
        def __init__(self):
            super().__init__()
            self.probe = probe(library)

        def call(self, inputs):
            return self.probe(inputs)

    strategy = tf_devices.mirrored()
    with strategy.scope():
        model = Model()
    rows = {"user": np.zeros(32, np.int32), "history": np.zeros((32, 5), np.int32)}
    steps = tpuinput.tf.distribute(
        tf.data.Dataset.from_tensors(rows), strategy, global_batch_size=32
    )
    tf.function(lambda batch: strategy.run(model, (batch,)))(next(iter(steps)))
    assert model.probe.plan == Plan(FEATURES, Topology(1, 8), global_batch_size=32)


def test_a_batch_size_that_keras_has_divided_is_not_divided_again():
    with tf_devices.mirrored().scope():
        layer = probe(tf_keras)
        layer(inputs_of(tf_keras, 32))
    assert (layer.plan.per_core_batch_size, layer.plan.global_batch_size) == (4, 32)


def test_keras_3_does_not_divide_so_its_batch_size_is_a_cores():
    with tf_devices.mirrored().scope():
        layer = probe(keras)
        layer(inputs_of(keras, 4))
    assert (layer.plan.per_core_batch_size, layer.plan.global_batch_size) == (4, 32)


@both_keras
def test_an_unknown_batch_size_needs_the_keyword(library):
    with pytest.raises(ShapeError, match="per_core_batch_size="):
        probe(library)(inputs_of(library, None))
    layer = probe(library, per_core_batch_size=16)
    layer(inputs_of(library, None))
    assert layer.plan.per_core_batch_size == 16


def test_a_strategy_may_be_passed():
    shapes = {"user": tf.TensorShape(None), "history": (2, None)}
    assert plan_for_build(FEATURES, shapes, strategy=tf_devices.mirrored()).global_batch_size == 16


@pytest.mark.parametrize(
    ("shapes", "keywords", "message"),
    [
        ({"user": (16,), "history": (24, 5)}, {}, '"history" has a batch size of 24 but "user"'),
        ({"user": (8,), "history": (8, 6)}, {}, '"history".*6 ids a row.*max_length=5'),
        ({"user": (8, 2, 2), "history": (8, 5)}, {}, r'"user" has shape \(8, 2, 2\)'),
        ({"user": (), "history": (8, 5)}, {}, '"user" has rank 0'),
        ({"user": (8,)}, {}, '"history" is missing'),
        ({"user": (8,), "history": (8, 5)}, {"per_core_batch_size": 4}, "4 per core was"),
        ({"user": (8,), "history": (8, 5)}, {"per_core_batch_size": 0}, "per_core_batch_size must"),
        (
            {"user": (6,), "history": (6, 5)},
            {"strategy": Topology.from_name("v5p-8")},
            "per_core_batch_size is 6.*4 SparseCores.*4 and 8",
        ),
    ],
)
def test_refusals(shapes, keywords, message):
    with pytest.raises(ShapeError, match=message):
        plan_for_build(FEATURES, shapes, **keywords)


@pytest.mark.parametrize(
    "rule", [{"padding_id": 0}, {"on_invalid": "drop"}, {"truncate": "keep_last"}]
)
def test_wide_input_passes_if_a_rule_can_shorten_it(rule):
    assert plan_for_build(FeatureSpec(MOVIES, max_length=5, **rule), (8, 9)).global_batch_size == 8


def test_keras_3_fits_mirrored_on_ragged_ids_made_dense():
    class Model(keras.Model):
        def build(self, input_shape):
            self.plan = plan_for_build(FEATURES, input_shape[0])
            self.table = keras.layers.Embedding(30, 1, embeddings_initializer="zeros")

        def call(self, inputs):
            ids, weights = (part["history"] for part in inputs)
            return keras.ops.sum(self.table(ids) * weights[..., None], 1)

    rows = {"user": np.arange(16), "history": tf.ragged.constant([[1, 2], [3]] * 8)}
    dataset = tf.data.Dataset.from_tensors((rows, np.ones((16, 1), np.float32)))
    dataset = dataset.apply(tpuinput.tf.clean(FEATURES, dense=True))
    strategy = tf_devices.mirrored()
    with strategy.scope():
        model = Model()
        model.compile("sgd", "mse")
    model.fit(
        tpuinput.tf.distribute(dataset, strategy, global_batch_size=16), shuffle=False, verbose=0
    )
    assert model.plan == Plan(FEATURES, Topology(1, 8), global_batch_size=16)
    assert np.flatnonzero(model.table.embeddings.numpy()).tolist() == [1, 2, 3]
