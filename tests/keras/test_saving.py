import collections
import json
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from tests import tf_devices
from tests.keras.cases import FEATURES, MOVIES, USERS, assert_looked_up, rows_of
from tests.keras.test_layer import tensors_of
from tpuinput import FeatureSpec, Limits, SpecError, TableSpec
from tpuinput.keras import TPUEmbedding

embedding = tf.tpu.experimental.embedding
SAMPLE = Path(__file__).with_name("saved_layer_v1.json")
Pair = collections.namedtuple("Pair", ["left", "right"])


def through_json(layer):
    return TPUEmbedding.from_config(json.loads(json.dumps(layer.get_config())))


def with_every_argument():
    schedule = tf_keras.optimizers.schedules.ExponentialDecay(0.1, 100, 0.5)
    return TPUEmbedding(
        FEATURES,
        {
            "users": tf_keras.optimizers.legacy.Adam(schedule, beta_1=0.5),
            "movies": embedding.Adagrad(0.25, clipvalue=2.0),
        },
        per_core_batch_size=8,
        cleaned=True,
        initializer={"users": tf_keras.initializers.Constant(3)},
        limits={"movies": Limits(16, 8)},
        pipeline_execution_with_tensor_core=True,
        sparse_core_embedding_config=embedding.SparseCoreEmbeddingConfig(allow_id_dropping=True),
        name="lookup",
    )


def test_every_argument_survives_the_config():
    layer = with_every_argument()
    copy = through_json(layer)
    assert copy.get_config() == layer.get_config()
    assert copy._settings.optimizers["movies"] == embedding.Adagrad(0.25, clipvalue=2.0)


def test_a_layer_saved_in_format_1_loads():
    layer = TPUEmbedding.from_config(json.loads(SAMPLE.read_text()))
    layer.build({"user": (None,), "movie": {"history": (None, None), "recent": (None, None)}})
    assert (layer.plan.features, layer.plan.per_core_batch_size) == (FEATURES, 8)
    assert dict(layer.plan.limits) == {"movies": Limits(16, 8)}
    assert (layer.embedding_tables["users"].numpy() == 3).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [({"format_version": 4}, "Upgrade tpuinput"), ({"tables": []}, "damaged")],
)
def test_a_newer_or_damaged_config_is_refused(change, message):
    with pytest.raises(SpecError, match=message):
        TPUEmbedding.from_config(json.loads(SAMPLE.read_text()) | change)


@pytest.mark.parametrize(
    "features",
    [
        FeatureSpec(TableSpec("a b/é", np.int64(10), 2)),
        [FeatureSpec(USERS), (FeatureSpec(USERS, padding_id=2**64 - 1),)],
        {2: Pair(FeatureSpec(USERS), FeatureSpec(MOVIES)), 1: FeatureSpec(MOVIES)},
        {"class_name": FeatureSpec(USERS), "config": FeatureSpec(MOVIES)},
    ],
)
def test_any_nest_survives_the_config(features):
    copy = through_json(TPUEmbedding(features, "adam"))
    copy(tf.nest.map_structure(lambda _: np.arange(4), features))
    assert repr(copy.plan.features) == repr(features)


def test_a_size_given_as_a_tensor_is_saved_as_an_int():
    layer = TPUEmbedding(FeatureSpec(TableSpec("t", tf.constant(10), 2)), None)
    assert through_json(layer).get_config()["tables"][0]["spec"]["vocabulary_size"] == 10


def test_a_checkpoint_moves_from_8_replicas_to_a_layer_not_yet_built(tmp_path):
    with tf_devices.mirrored().scope():
        layer = TPUEmbedding(FEATURES, "adagrad")
    layer.build({"user": (1,), "movie": {"history": (1, None), "recent": (1, None)}})
    assert layer.plan.global_batch_size == 8
    path = tf.train.Checkpoint(layer=layer).save(tmp_path / "checkpoint")

    copy, rows = TPUEmbedding(FEATURES, "adagrad"), rows_of(8)
    status = tf.train.Checkpoint(layer=copy).restore(path)
    tables = {name: table.numpy() for name, table in layer.embedding_tables.items()}
    assert_looked_up(copy(rows), tables, rows)
    status.assert_existing_objects_matched().expect_partial()
    assert len(copy.trainable_variables) == 2


@pytest.fixture(scope="module")
def model():
    def uneven():
        return tf_keras.Input((None,), batch_size=8, dtype="int64", ragged=True)

    user = tf_keras.Input((1,), batch_size=8, dtype="int32")
    inputs = {"user": user, "movie": {"history": uneven(), "recent": uneven()}}
    return tf_keras.Model(inputs, TPUEmbedding(FEATURES, "adagrad", name="lookup")(inputs))


@pytest.mark.parametrize("name", ["model.keras", "saved_model"])
def test_keras_loads_a_saved_model_with_its_shared_table(model, tmp_path, name):
    model.save(tmp_path / name)
    loaded, rows = tf_keras.models.load_model(tmp_path / name, compile=False), rows_of(8)
    assert_looked_up(loaded(tensors_of(rows)), model.get_layer("lookup").embedding_tables, rows)
    assert loaded.get_layer("lookup").plan == model.get_layer("lookup").plan
    assert len(loaded.trainable_variables) == 2


def test_a_saved_model_serves_any_batch_size_and_cleans_its_ids(tmp_path):
    class Model(tf_keras.Model):
        def __init__(self):
            super().__init__()
            # A function cannot be written to a config, which must not stop the export.
            self.embedding = TPUEmbedding(FEATURES, embedding.SGD(lambda: 0.1))

        def call(self, inputs):
            return self.embedding(inputs)

    model, rows = Model(), rows_of(3)
    model(tensors_of(rows_of(8)))
    tf.saved_model.save(model, tmp_path)
    loaded = tf.saved_model.load(tmp_path)
    assert_looked_up(loaded(tensors_of(rows)), model.embedding.embedding_tables, rows)
