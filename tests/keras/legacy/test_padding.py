"""Padded steps give what Keras gives for the real rows alone, on one replica."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_recommenders as tfrs
import tf_keras
from tensorflow.python.autograph.impl import api as autograph

from tests import tf_devices
from tpuinput import FeatureSpec, Limits, Plan, SpecError, TableSpec, Topology
from tpuinput.keras import TPUEmbedding
from tpuinput.tf import distribute

ROWS, BATCH = 21, 16  # Of 8 replicas, the last step leaves one half full and five empty.
SEEN = FeatureSpec(TableSpec("films", 20, 2), max_length=3, sequence=True, padding_id=0)
PLAN = Plan(SEEN, Topology(1, 8, 2), global_batch_size=BATCH, limits={"films": Limits(8, 8)})
_random = np.random.default_rng(0)
IDS = _random.integers(1, 20, (ROWS, 3)) * (np.arange(3) < _random.integers(1, 4, (ROWS, 1)))
LABELS = {"flat": _random.random(ROWS) + 3, "each": _random.random((ROWS, 3, 1)) + 3}
WEIGHTS = _random.random(ROWS)


class Scorer(tf_keras.Model):
    """Gives a number a row, with no last axis, and one for each position, with a mask."""

    def __init__(self, embed):
        super().__init__()
        self.embed, self.pool = embed, tf_keras.layers.Flatten()
        self.each = tf_keras.layers.Dense(1, kernel_initializer="ones", kernel_regularizer="l2")

    def call(self, ids):
        vectors = self.embed(ids)
        flat = tf.reduce_sum(self.pool(vectors), axis=1)
        return {"flat": flat, "each": self.each(vectors)}


def compiled(model):
    model.compile(
        tf_keras.optimizers.SGD(0.01),
        {"flat": "mse", "each": "mae"},
        metrics={"flat": "mae", "each": "mse"},
        weighted_metrics={"flat": tf_keras.metrics.RootMeanSquaredError(), "each": []},
    )
    return model


def first_values():
    return tf_keras.initializers.RandomNormal(seed=1)


@pytest.fixture(scope="module")
def peer():
    """What Keras's own `Embedding` gives, on a short last batch."""

    class Peer(Scorer):
        def call(self, ids):
            outputs = super().call(ids)
            return outputs | {"flat": outputs["flat"][:, None]}

    class Lookup(tf_keras.layers.Embedding):
        def call(self, ids):
            return super().call(ids) * tf.cast(ids != 0, tf.float32)[..., None]

    model = compiled(Peer(Lookup(20, 2, first_values(), mask_zero=True)))
    data = tf.data.Dataset.from_tensor_slices((IDS, LABELS, WEIGHTS)).batch(BATCH)
    return results(model, data)


def results(model, data):
    history = model.fit(data, epochs=2, verbose=0).history
    scores = model.evaluate(data, verbose=0, return_dict=True)
    return history, scores, model.predict(data, verbose=0), model.get_weights()


@pytest.mark.parametrize(("replicas", "plan"), [(1, None), (8, PLAN)], ids=["1", "8, packed"])
def test_padded_steps_of_any_batch(peer, replicas, plan):
    strategy = tf_devices.mirrored(replicas)
    with strategy.scope():
        model = compiled(Scorer(TPUEmbedding(SEEN, None, plan=plan, initializer=first_values())))
    data = tf.data.Dataset.from_tensor_slices((IDS, LABELS, WEIGHTS)).batch(BATCH)
    steps = distribute(data, strategy, global_batch_size=BATCH, remainder="pad", plan=plan)
    found = results(model, steps)
    for one, expected in zip(*map(tf.nest.flatten, (found, peer)), strict=True):
        np.testing.assert_allclose(np.squeeze(one), np.squeeze(expected), rtol=1e-4, atol=1e-6)


def padded_batches():
    def padded(values):
        return np.concatenate(
            [values, np.zeros((2 * BATCH - ROWS, *values.shape[1:]), values.dtype)]
        )

    rows = {"features": IDS, "label": LABELS["flat"], "mask": np.ones(ROWS, bool)}
    rows = tf.data.Dataset.from_tensor_slices(tf.nest.map_structure(padded, rows))
    return rows.batch(BATCH, drop_remainder=True)


def functional(**options):
    ids = tf_keras.Input((None,), dtype="int32")
    layer = TPUEmbedding(SEEN, None, name="lookup", **options)
    return tf_keras.Model(ids, tf.reduce_sum(layer(ids), axis=[1, 2]) + 1)


def plain_scores(model):
    table = model.get_layer("lookup").embedding_tables["films"].numpy()
    return (table[IDS].sum(2) * (IDS > 0)).sum(1) + 1


@pytest.mark.parametrize("reduction", ["sum_over_batch_size", "sum"])
def test_batches_with_a_mask_that_keras_distributes(reduction):
    with tf_devices.mirrored(2).scope():
        model = functional(per_core_batch_size=BATCH // 2)
        loss = tf_keras.losses.MeanSquaredError(reduction)
        model.compile("sgd", loss if reduction == "sum" else "mse", metrics=["mae"])
    errors = plain_scores(model) - LABELS["flat"]
    loss = np.mean(errors**2)
    if reduction == "sum":  # Keras reports the steps' sums, each weighted by its rows.
        loss = sum(len(part) * np.sum(part**2) for part in np.split(errors, [BATCH])) / ROWS
    found = model.evaluate(padded_batches(), verbose=0)
    assert found == pytest.approx([loss, np.mean(abs(errors))], 1e-5)


def test_a_functional_model_takes_buffers_in_any_step():
    model = functional(plan=PLAN)
    model.compile("sgd", "mse")
    data = tf.data.Dataset.from_tensors((IDS[:BATCH], LABELS["flat"][:BATCH]))
    steps, expected = (
        distribute(data, None, global_batch_size=BATCH, plan=PLAN),
        plain_scores(model),
    )
    np.testing.assert_allclose(model(next(iter(steps))[0]), expected[:BATCH], atol=1e-5)
    loss = np.mean((expected - LABELS["flat"])[:BATCH] ** 2)
    assert model.evaluate(steps, verbose=0) == pytest.approx(loss, 1e-5)

    leaky = tf_keras.Model(model.input, [model.output, model.input * 2])
    with pytest.raises(SpecError, match="holds buffers, not ids"):
        leaky(next(iter(steps))[0])


def test_a_label_of_booleans_is_no_mask():
    model, labels = functional(per_core_batch_size=BATCH), np.arange(BATCH) < 3
    model.compile("sgd", "mse")
    steps = distribute(
        tf.data.Dataset.from_tensors((IDS[:BATCH], labels)), None, global_batch_size=BATCH
    )
    assert len(model.predict(steps, verbose=0)) == BATCH


def test_a_step_of_the_models_own_gets_the_data_as_it_is():
    class Own(tfrs.Model):
        def __init__(self):
            super().__init__()
            self.embedding = TPUEmbedding(SEEN, None)

        def compute_loss(self, step, training=False):
            batch, mask = step
            seen.append((sorted(batch), mask.dtype))
            return tf.reduce_sum(self.embedding(batch))

    seen, model = [], Own()
    model.compile("sgd")
    model.fit(
        distribute(padded_batches(), None, global_batch_size=BATCH, remainder="pad"), verbose=0
    )
    assert seen[0] == (["features", "label", "mask"], tf.bool)


def test_a_mean_over_the_positions_of_a_padded_row_is_no_nan():
    ids = tf_keras.Input((None,), dtype="int32")
    layer = TPUEmbedding(SEEN, None, per_core_batch_size=BATCH, initializer="ones")
    model = tf_keras.Model(ids, tf_keras.layers.GlobalAveragePooling1D()(layer(ids)))
    model.compile("sgd", "mae")
    assert model.evaluate(padded_batches(), verbose=0) == pytest.approx(LABELS["flat"].mean() - 1)


def test_a_model_may_create_the_layer_in_its_build():
    class Late(tf_keras.Model):
        def build(self, _):
            self.embedding = TPUEmbedding(SEEN, None, initializer="zeros")

        def call(self, batch):
            return tf.reduce_sum(self.embedding(batch), axis=[1, 2])

    model = Late()
    model.compile("sgd", "mae")
    assert model.evaluate(padded_batches(), verbose=0) == pytest.approx(LABELS["flat"].mean())


def test_a_loss_with_no_label_is_refused():
    model = functional(per_core_batch_size=BATCH)
    model.compile("sgd", "mse")
    unlabelled = padded_batches().map(lambda batch: {k: batch[k] for k in ("features", "mask")})
    with pytest.raises(SpecError, match=r"Set data\.label"):
        model.fit(unlabelled, verbose=0)


def test_autograph_converts_the_model_and_leaves_the_layer_alone(monkeypatch):
    class Branching(tf_keras.Model):
        def __init__(self):
            super().__init__()
            self.embedding = TPUEmbedding(SEEN, None, plan=PLAN)

        def call(self, batch):
            scores = tf.reduce_sum(self.embedding(batch), axis=[1, 2])
            if tf.reduce_any(batch["mask"]):
                scores += 1
            return scores

    # "AutoGraph could not transform" is printed only once a process, so look at what it is given.
    converted, convert = set(), autograph._convert_actual

    def record(entity, context):
        if entity.__module__.startswith("tpuinput.keras"):
            converted.add(entity.__name__)
        return convert(entity, context)

    monkeypatch.setattr(autograph, "_convert_actual", record)
    monkeypatch.setenv("AUTOGRAPH_STRICT_CONVERSION", "1")
    model = Branching()
    model.compile("sgd", "mse")
    steps = distribute(padded_batches(), None, global_batch_size=BATCH, plan=PLAN)
    first, second = model.fit(steps, epochs=2, verbose=0).history["loss"]
    assert second < first
    assert converted == {"call"}
