"""A saved Keras 3 model on other devices, and in other processes."""

import json
import socket
import subprocess
import sys
import warnings
from pathlib import Path

import keras
import numpy as np
import pytest

import tpuinput.keras
from tests.keras.conformance import job
from tests.keras.workers import runs_under
from tpuinput import FeatureSpec, ShapeError, SpecError, TableSpec

ROOT = Path(__file__).parents[3]  # Importing tests.conftest would make a worker's layer tf-keras's.
STORED = ROOT / "tests/released/keras3"


def train(folder, path, start=None):
    """Trains for an epoch on this process's slice, saves, and returns the weights."""
    from tests.keras.conformance import models

    case = models.Case(folder)
    if start is None:
        model = case.model(lambda: keras.optimizers.Adam(0.05))
    else:
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            model = keras.saving.load_model(start)
        if models.TPU != "v5p-8":
            with pytest.raises(SpecError, match="plan for this slice"):
                model.evaluate(case.data(job.plan_of(folder)), verbose=0)
    model.fit(case.data(), verbose=0)
    model.save(path)
    return models.weights_of(model)


def load(path):
    """Returns a file's weights, after checking that it scores plain ids with them."""
    from tests.keras.conformance import models

    model = keras.saving.load_model(path, compile=False)
    models.assert_scores_plain_ids(model, weights := models.weights_of(model))
    return weights


def assert_same(found, expected, atol=1e-6):
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, atol=atol, err_msg=name)


def test_a_model_loads_anywhere_and_goes_on_with_another_slice(under, folder, tmp_path):
    first, later = tmp_path / "first.keras", tmp_path / "later.keras"
    trained = under("v5p-8", train, folder, first)
    for setup in ("jax", "tensorflow", "v6e-4"):
        assert_same(under(setup, load, first), trained, atol=0)
    # Adam's slots and its count of steps came along, or these would differ.
    stayed, moved = (under(setup, train, folder, later, first) for setup in ("v5p-8", "v6e-4"))
    assert_same(moved, stayed, atol=1e-5)
    on_a_laptop = under("tensorflow", train, folder, first)
    assert_same(under("v5p-8", load, first), on_a_laptop, atol=0)


@pytest.mark.parametrize("setup", ["jax", "v5p-8"])
def test_a_stored_model_opens(under, setup):
    with np.load(STORED / "weights.npz") as expected:
        assert_same(under(setup, load, STORED / "layer_v3.keras"), expected, atol=0)


def test_two_processes_train_evaluate_predict_and_save(under, folder, tmp_path):
    pytest.importorskip("jax_tpu_embedding")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "tests.keras.keras3.host", str(port)]
    hosts = [subprocess.Popen([*command, index, folder, tmp_path], cwd=ROOT) for index in "01"]
    try:
        assert [host.wait(300) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()
    # Each host has 35 rows, and a step takes 16 of each.
    steps = [[*range(n, min(n + 16, 35)), *range(35 + n, min(51 + n, 70))] for n in (0, 16, 32)]
    for index in "01":
        found = dict(np.load(tmp_path / f"{index}.npz"))
        first = {name: found[name] for name in ("users", "films", "kernel", "bias")}
        trained = under("jax", load, tmp_path / f"{index}.keras")
        assert_same(trained, job.after_an_epoch(first, steps), atol=1e-5)
        np.testing.assert_allclose(found["scores"], job.scores(trained), atol=1e-5)
        square = np.mean((job.scores(trained) - job.columns()["rating"]) ** 2)
        assert [found["loss"], found["rmse"]] == pytest.approx([square, square**0.5], 1e-4)


@runs_under("jax")
def test_weights_of_other_tables_or_of_a_later_release_are_refused(tmp_path):
    import h5py

    def model_of(name, size):
        layer = tpuinput.keras.TPUEmbedding(FeatureSpec(TableSpec(name, size, 2)), None)
        return keras.Sequential([keras.Input((), dtype="int32"), layer])

    model_of("a/b", 9).save_weights(path := tmp_path / "model.weights.h5")
    with pytest.raises(ValueError, match='has no table "c"'):
        model_of("c", 9).load_weights(path)
    with pytest.raises(ValueError, match=r'"a/b" has shape \(8, 2\), and its values \(9, 2\)'):
        model_of("a/b", 8).load_weights(path)
    with h5py.File(path, "a") as file:
        file["layers/tpu_embedding/vars/format_version"][()] = 2
    with pytest.raises(ValueError, match="Upgrade tpuinput"):
        model_of("a/b", 9).load_weights(path)
    with pytest.raises(ShapeError):
        model_of("c", 9).layers[0].set_embedding_tables({"c": np.ones((9, 3))})


@runs_under("jax")
def test_a_layer_of_tf_keras_names_the_keras_that_loads_it():
    config = json.loads((ROOT / "tests/keras/saved_layer_v2.json").read_text())
    with pytest.raises(SpecError, match="TF_USE_LEGACY_KERAS=1"):
        tpuinput.keras.TPUEmbedding.from_config(config)
