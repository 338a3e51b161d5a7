"""The layer, as the users of TensorFlow Recommenders call it."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_recommenders as tfrs
import tf_keras

import tpuinput
import tpuinput.tf
from tests import tf_devices  # noqa: F401
from tests.keras.cases import FEATURES, MOVIES, USERS, assert_looked_up, plain_lookup, rows_of
from tpuinput import FeatureSpec, Plan, ShapeError, TableSpec, Topology
from tpuinput.keras import TPUEmbedding

SEEN = {"seen": FeatureSpec(MOVIES, max_length=4, sequence=True, padding_id=0)}
PAIR = {"user": FeatureSpec(USERS), "item": FeatureSpec(TableSpec("items", 30, 4))}


@pytest.mark.parametrize("packed", [False, True])
def test_a_recurrent_layer_stops_at_the_end_of_a_left_padded_row(packed):
    ids = {"seen": np.array([[0, 0, 3, 5], [0, 0, 0, 9], [1, 2, 3, 4], [0, 0, 0, 0]])}
    plan = tpuinput.fit_limits(Plan(SEEN, Topology(1, 1, 2), global_batch_size=4), [ids])
    layer, gru = TPUEmbedding(SEEN, "sgd", plan=plan if packed else None), tf_keras.layers.GRU(2)
    if packed:
        batches, strategy = tf.data.Dataset.from_tensors(ids), tf.distribute.get_strategy()
        ids = next(iter(tpuinput.tf.distribute(batches, strategy, global_batch_size=4, plan=plan)))
    found = gru(layer(ids)["seen"])
    table = layer.embedding_tables["movies"].numpy()
    for row, real in enumerate([[3, 5], [9], [1, 2, 3, 4]]):
        np.testing.assert_allclose(found[row], gru(table[real][None])[0], atol=1e-6)


def test_one_tower_is_served_alone():
    layer = TPUEmbedding(FEATURES, None)
    layer(rows_of(4))
    found = layer({"user": [3, 4, 5]}, serving=True)
    assert list(found) == ["user"]
    np.testing.assert_allclose(found["user"], layer.embedding_tables["users"][3:6])
    with pytest.raises(ShapeError, match="missing"):
        layer({"user": [3, 4, 5, 6]})


def test_an_exported_function_and_predict_take_any_size():
    class Model(tf_keras.Model):
        def __init__(self):
            super().__init__()
            self.embedding = TPUEmbedding({"user": FeatureSpec(USERS)}, None)

        def call(self, ids):
            return self.embedding({"user": ids})["user"]

    model = Model()
    model.compile("sgd", "mse")
    model.fit(np.arange(8), np.ones((8, 4)), batch_size=4, verbose=0)
    table = model.embedding.embedding_tables["users"].numpy()
    exported = tf.function(model).get_concrete_function(tf.TensorSpec([None], tf.int64))
    np.testing.assert_allclose(exported(tf.constant([1, 2, 3], tf.int64)), table[1:4])
    np.testing.assert_allclose(model.predict(np.arange(7), batch_size=5, verbose=0), table[:7])
    with pytest.raises((ShapeError, tf.errors.InvalidArgumentError), match="built for 4"):
        model.evaluate(np.arange(7), np.ones((7, 4)), batch_size=4, verbose=0)


def test_the_pair_from_dense_cleaning_is_one_argument():
    rows = rows_of(4)
    ragged = {key: tf.ragged.constant(ids, tf.int64) for key, ids in rows["movie"].items()}
    batches = tf.data.Dataset.from_tensors({"user": np.array(rows["user"]), "movie": ragged})
    pair = batches.apply(tpuinput.tf.clean(FEATURES, dense=True)).get_single_element()
    layer = TPUEmbedding(FEATURES, None, cleaned=True)
    assert_looked_up(layer(pair), layer.embedding_tables, rows)


@pytest.mark.parametrize(
    "optimizer", ["adagrad_momentum", tf.tpu.experimental.embedding.AdagradMomentum(0.3)]
)
def test_adagrad_momentum_is_taken_and_saved(optimizer, tmp_path):
    config = TPUEmbedding(PAIR, optimizer).get_config()
    again = TPUEmbedding.from_config(config)
    assert again.get_config() == config
    found = again({"user": [1, 2], "item": [3, 4]})["item"]
    np.testing.assert_allclose(
        found, plain_lookup(PAIR["item"], again.embedding_tables["items"], [[3], [4]])
    )
    saved = tf.train.list_variables(tf.train.Checkpoint(layer=again).write(str(tmp_path / "c")))
    assert sum("momenta" in key for key, _ in saved) == 2


def test_the_retrieval_loss_on_a_padded_batch_is_that_of_its_real_rows():
    rows = {"user": np.arange(11), "item": np.arange(11) * 2}
    batches = tf.data.Dataset.from_tensor_slices(rows)
    batch, mask = tpuinput.tf.batch(batches, 16, remainder="pad").get_single_element()
    layer, task = TPUEmbedding(PAIR, None), tfrs.tasks.Retrieval()
    vectors = layer(batch)
    users, items = vectors["user"], vectors["item"]
    weights = tf.cast(mask, tf.float32)
    padded = task(users, items, sample_weight=weights, score_mask=mask[None, :])
    real = layer(rows, serving=True)
    assert padded.numpy() == pytest.approx(task(real["user"], real["item"]).numpy(), rel=1e-5)
    assert task(users, items, sample_weight=weights) > 1.05 * padded


def test_a_warm_start_fills_the_first_rows_of_a_larger_table(tmp_path):
    small, large = (
        TPUEmbedding({"user": FeatureSpec(TableSpec("users", size, 2))}, None) for size in (5, 8)
    )
    small({"user": [0]}), large({"user": [0]})
    before = large.embedding_tables["users"].numpy()
    large.warm_start(tf.train.Checkpoint(layer=small).write(str(tmp_path / "small")))
    expected = np.concatenate([small.embedding_tables["users"], before[5:]])
    np.testing.assert_array_equal(large.embedding_tables["users"], expected)
    with pytest.raises(tpuinput.Error, match="users"):
        small.warm_start(tf.train.Checkpoint(layer=large).write(str(tmp_path / "large")))
