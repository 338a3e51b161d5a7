"""Where the Keras 3 layer refuses to run, and what it leaves alone."""

import os
import subprocess
import sys
import warnings

import numpy as np
import pytest

import tpuinput.keras
from tests.keras.cases import FEATURES
from tests.keras.workers import runs_under
from tpuinput import SpecError


@runs_under("tensorflow")
def test_tensorflow_is_refused_on_a_tpu():
    from tpuinput._train.tf.rehearsal import stand_in

    with stand_in.strategy(4, "V2", 4).scope(), pytest.raises(SpecError, match="KERAS_BACKEND=jax"):
        tpuinput.keras.TPUEmbedding(FEATURES, "sgd")


@runs_under("tensorflow")
def test_a_tf_keras_model_is_refused():
    import tf_keras

    class Model(tf_keras.Model):
        def __init__(self):
            super().__init__()
            self.embedding = tpuinput.keras.TPUEmbedding(FEATURES, "sgd")

    with pytest.raises(SpecError, match="TF_USE_LEGACY_KERAS=1"):
        Model()


@runs_under("v5p-8")
def test_a_mesh_in_another_order_is_refused(folder):
    import jax
    import keras

    from tests.keras.conformance import job

    plan = job.plan_of(folder)
    layer = tpuinput.keras.TPUEmbedding(plan.features, "sgd", plan=plan)
    backwards = keras.distribution.DataParallel(devices=jax.devices()[::-1])
    with backwards.scope(), pytest.raises(SpecError, match=r"devices=jax\.devices\(\)"):
        layer.build()


@pytest.mark.large
def test_another_backend_is_refused():
    environment = os.environ | {"KERAS_BACKEND": "numpy", "TF_USE_LEGACY_KERAS": "0"}
    command = [sys.executable, "-c", "from tpuinput.keras import TPUEmbedding"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert "numpy backend. Set KERAS_BACKEND=jax" in done.stderr


@runs_under("tf_keras", "tensorflow", "jax")
def test_a_model_without_the_layer_trains_and_loads_as_before(tmp_path):
    from tests.keras.conformance.models import keras

    inputs = {key: keras.Input((1,), name=key) for key in ("features", "mask")}
    score = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
    model = keras.Model(inputs, score(inputs["features"]))
    model.compile(keras.optimizers.SGD(0.25), "mse")
    x = {"features": np.ones((2, 1)), "mask": np.zeros((2, 1))}  # Like a batch of padding.
    model.save(path := str(tmp_path / "model.keras"))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*compile.*")
        loaded = keras.models.load_model(path)
    loaded.fit(x, np.zeros((2, 1)), verbose=0)
    assert loaded.predict(x, verbose=0).tolist() == [[0.5], [0.5]]
