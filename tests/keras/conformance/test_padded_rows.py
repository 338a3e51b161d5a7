"""Padded rows stay out of the layers that look at a whole batch."""

import contextlib
import os

import numpy as np
import pytest

from tests.keras.workers import runs_under
from tpuinput import FeatureSpec, TableSpec

DENSE = np.array([[1.0, 2.0], [3.0, 8.0], [8.0, 5.0], *[[100.0, 100.0]] * 5], np.float32)
REAL = 3  # Of two replicas, the second has only padding.


def trained(replicas, synchronized):
    """Returns the loss of one step, which is only a penalty, and the layer that normalized."""
    import tensorflow as tf

    from tests.keras.conformance.models import TPUEmbedding, keras, optimizers

    batch = {
        "features": {name: np.zeros((8, 1), np.int32) for name in "ab"},
        "dense": DENSE,
        "label": np.zeros(8, np.float32),
        "mask": np.arange(8) < REAL,
    }
    data, scope = tf.data.Dataset.from_tensors(batch), contextlib.nullcontext()
    if replicas > 1:
        from tests.tf_devices import mirrored
        from tpuinput.tf import distribute

        strategy = mirrored(replicas)
        data, scope = distribute(data, strategy, global_batch_size=8), strategy.scope()
    with scope:
        ids, dense = {k: keras.Input((1,), dtype="int32") for k in "ab"}, keras.Input((2,))
        features = dict.fromkeys("ab", FeatureSpec(TableSpec("t", 2, 2)))
        vectors = TPUEmbedding(features, None, per_core_batch_size=8 // replicas)(ids)["a"]
        normalize = keras.layers.BatchNormalization(momentum=0.0, synchronized=synchronized)
        hidden = normalize(keras.layers.ActivityRegularization(l2=0.5)(dense)) + vectors
        score = keras.layers.Dense(1, kernel_initializer="zeros")(hidden)
        model = keras.Model({"features": ids, "dense": dense}, score)
        model.compile(optimizers.SGD(0.0), "mse")
    return model.fit(data, steps_per_epoch=1, verbose=0).history["loss"][0], normalize


def check(replicas, synchronized=False):
    loss, normalize = trained(replicas, synchronized)
    rows = DENSE[:REAL]
    if not synchronized:  # With that, Keras 3's replicas mix up their added losses on any input.
        assert loss == pytest.approx(0.5 * np.sum(rows**2) / REAL, 1e-4), loss
    mean, variance = rows.mean(0), rows.var(0)
    if replicas > 1 and not synchronized and os.environ["SETUP"] == "tf_keras":
        # It averages with the idle replica's, still 0 and 1. Keras 3 takes the first replica's.
        mean, variance = mean / 2, (variance + 1) / 2
    np.testing.assert_allclose(normalize.get_weights()[2:], [mean, variance], 1e-4)


@runs_under("tf_keras", "tensorflow", "jax")
def test_batch_normalization_and_activity_regularizers_see_only_real_rows():
    check(1)


@pytest.mark.large
@runs_under("tf_keras", "tensorflow")
@pytest.mark.parametrize("synchronized", [False, True])
def test_a_replica_may_have_only_padding(synchronized):
    check(2, synchronized)
