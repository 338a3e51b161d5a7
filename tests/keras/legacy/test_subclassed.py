"""A subclassed model is saved for plain ids, whatever it was trained on."""

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from tests import tf_devices
from tests.conftest import ROOT
from tests.keras.test_layer import ragged
from tpuinput import FeatureSpec, Limits, Plan, ShapeError, TableSpec, Topology
from tpuinput.keras import TPUEmbedding
from tpuinput.tf import distribute

FILMS = TableSpec("films", 20, 2, "sum")
FEATURES = {"film": FeatureSpec(FILMS), "seen": FeatureSpec(FILMS, max_length=3, sequence=True)}
PLAN = Plan(FEATURES, Topology(1, 2, 2), global_batch_size=4, limits={"films": Limits(16, 16)})
FILM, SEEN, GAINS = [1, 2, 3, 4], [[5], [6, 7], [8, 9, 10], [11]], [2.0, 3.0, 4.0, 5.0]


@tf_keras.utils.register_keras_serializable("tests")
class MeanOfSeen(tf_keras.Model):
    def __init__(self, packed, extra=None):
        super().__init__()
        self.embedding = TPUEmbedding(FEATURES, None, plan=PLAN if packed else None)
        self.pool, self.extra = tf_keras.layers.GlobalAveragePooling1D(), extra

    def call(self, batch):
        vectors = self.embedding(batch)
        scores = tf.reduce_sum(vectors["film"] * self.pool(vectors["seen"]), axis=1)
        return scores + tf.cast(batch[self.extra], tf.float32) if self.extra else scores


def request(rows):
    ids = {"film": tf.constant(FILM[:rows]), "seen": ragged(SEEN[:rows])}
    return {"features": (ids, {"film": tf.constant(GAINS[:rows])})}


def batches():
    others = {"label": tf.ones(4), "mask": tf.ones(4, tf.bool), "dense": tf.zeros([4, 0])}
    ids, weights = request(4)["features"]
    return tf.data.Dataset.from_tensors({"features": (ids, weights | {"seen": None}), **others})


def trained(packed, extra=None, replicas=1):
    strategy = tf_devices.mirrored(replicas) if replicas > 1 else tf.distribute.get_strategy()
    with strategy.scope():
        model = MeanOfSeen(packed, extra)
        model.compile("sgd", "mse")
    plan = PLAN if packed else None
    model.fit(distribute(batches(), strategy, global_batch_size=4, plan=plan), verbose=0)
    return model


def plain_scores(model, rows):
    table = model.embedding.embedding_tables["films"].numpy()
    scores = [
        gain * table[i] @ table[seen].mean(0)
        for i, seen, gain in zip(FILM, SEEN, GAINS, strict=True)
    ]
    return scores[:rows]


@pytest.fixture(scope="module")
def packed():
    return trained(True)


@pytest.mark.parametrize("is_packed", [False, True])
def test_a_keras_file_of_two_replicas_loads_and_trains_on_one(is_packed, tmp_path):
    model = trained(is_packed, replicas=2)
    model.save(tmp_path / "model.keras")
    loaded = tf_keras.models.load_model(tmp_path / "model.keras")
    np.testing.assert_allclose(loaded(request(3)), plain_scores(model, 3), atol=1e-5)
    loss = np.mean((np.array(plain_scores(model, 4)) - 1) ** 2)
    assert loaded.fit(batches(), verbose=0).history["loss"] == pytest.approx([loss], 1e-4)
    with pytest.raises(ShapeError, match="built for 4"):
        loaded.evaluate(tf.data.Dataset.from_tensors((request(3), tf.ones(3))), verbose=0)


def test_a_saved_model_after_packed_input_takes_plain_ids(packed, tmp_path):
    packed.save(tmp_path)
    expected = plain_scores(packed, 3)
    served = tf.saved_model.load(tmp_path)
    np.testing.assert_allclose(served(request(3)), expected, atol=1e-5)
    loaded = tf_keras.models.load_model(tmp_path)
    np.testing.assert_allclose(loaded(request(3)), expected, atol=1e-5)
    assert isinstance(loaded, MeanOfSeen)


def test_tensorflows_own_save(packed, tmp_path):
    tf.saved_model.save(packed, tmp_path)
    served = tf.saved_model.load(tmp_path)
    np.testing.assert_allclose(served(request(1)), plain_scores(packed, 1), atol=1e-5)


def test_an_export(packed, tmp_path):
    packed.export(tmp_path)
    served = tf.saved_model.load(tmp_path)
    np.testing.assert_allclose(served.serve(request(2)), plain_scores(packed, 2), atol=1e-5)


def test_a_model_that_reads_more_keys_is_saved_with_them_and_no_label():
    model = MeanOfSeen(False, "mask")
    model(batches().get_single_element())
    ((signature,), _) = model.save_spec()
    assert sorted(signature) == ["dense", "features", "mask"]


@pytest.mark.parametrize("name", ["model.weights.h5", "model.h5", "model"])
def test_each_format_of_weights(packed, name, tmp_path):
    packed.save_weights(tmp_path / name)
    other = MeanOfSeen(False)
    if name == "model.h5":  # Keras reads that format only into a model that is built.
        other(request(4))
    status = other.load_weights(tmp_path / name)
    if status:
        status.expect_partial()
    np.testing.assert_allclose(other(request(4)), plain_scores(packed, 4), atol=1e-5)


@tf_keras.utils.register_keras_serializable("tests")
class Films(tf_keras.Model):
    def __init__(self):
        super().__init__()
        self.embedding = TPUEmbedding(FEATURES, None, plan=PLAN)

    def call(self, ids):
        return self.embedding(ids)["film"]


def test_a_file_that_has_the_shapes_of_buffers_and_no_signature_opens():
    model = tf_keras.models.load_model(ROOT / "tests/released/tf_keras/weights_v1_packed.keras")
    found = model({"film": tf.constant([7]), "seen": ragged([[1]])})
    assert found.numpy().tolist() == [[14, 15]]
