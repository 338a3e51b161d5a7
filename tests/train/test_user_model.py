"""--model: the guide's two models, models with state, and a user's mistakes."""

import csv
import importlib
import io
import json
import shutil
import sys

import jax
import numpy as np
import pytest
import tensorflow as tf
from flax import traverse_util

import tpuinput
import tpuinput.jax
from tests.conftest import ROOT
from tests.docs.test_pages import save_modules
from tests.jax_devices import emulation_ends  # noqa: F401
from tests.train.jobs import CONFIG, ROWS
from tests.train.runs import ONE_FEATURE, near, script, weights_in
from tpuinput._cli.main import main

pytestmark = pytest.mark.usefixtures("emulation_ends")
IN_KERAS = """
import keras as keras3
import tensorflow as tf
import tf_keras as keras

class Stateful(keras.layers.Layer):
    def __init__(self):
        super().__init__()
        self.steps = self.add_weight("steps", [], initializer="zeros", trainable=False)
        self.rows = self.add_weight("rows", [], initializer="zeros", trainable=False)
        self.spare = self.add_weight("spare", [], initializer="ones", regularizer="l2")

    def call(self, inputs, training):
        if training:
            self.steps.assign_add(1)
            self.rows.assign_add(tf.reduce_sum(tf.cast(inputs["mask"], tf.float32)))
        return tf.reduce_sum(inputs["embeddings"]["row"], axis=1)

def wide():
    return keras.Sequential([keras.layers.Lambda(lambda inputs: inputs["embeddings"]["row"])])

def newer():
    return keras3.layers.Dense(1)

def typo():
    return keras.layers.Lambda(lambda inputs: inputs["embedings"])

def fixed():
    rows = lambda inputs: tf.reshape(inputs["embeddings"]["row"][:, 0], [len(inputs["mask"]), 1])
    return keras.layers.Lambda(rows)

def blind():
    return keras.layers.Lambda(lambda inputs: tf.cast(inputs["mask"], tf.float32))

def needy(depth):
    pass
"""
IN_FLAX = """
import flax.linen as nn
import jax.numpy as jnp
from flax import nnx

class InNnx(nnx.Module):
    def __init__(self, embedding_shapes, rngs):
        (dim,) = embedding_shapes["row"]
        first = nnx.Linear(dim, 8, use_bias=False, rngs=rngs)
        self.layers = nnx.List([first, nnx.Linear(8, 1, rngs=rngs)])
        self.norm, self.drop = nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.2, rngs=rngs)
        self.steps = nnx.Variable(jnp.zeros(()))
        self.noise, self.seen = rngs.normal((8,)), nnx.Variable(jnp.zeros(8))

    def __call__(self, inputs, training):
        self.steps[...] += training
        self.seen[...] += self.noise * training
        x = self.norm(self.layers[0](inputs["embeddings"]["row"]), mask=inputs["mask"][:, None])
        return self.layers[1](self.drop(x))

class InLinen(nn.Module):
    @nn.compact
    def __call__(self, inputs, train):
        steps = self.variable("counts", "steps", jnp.zeros, ())
        steps.value += train and not self.is_initializing()
        self.sow("losses", "rows", inputs["mask"].sum())
        return inputs["embeddings"]["row"].sum(axis=1)

class Summed(nn.Module):
    def __call__(self, inputs):
        return inputs["embeddings"]["row"].sum(axis=1)

class OnDense(nn.Module):
    @nn.compact
    def __call__(self, inputs):
        return nn.Dense(1)(inputs["dense"])
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """The working folder, with the models and a job of one feature."""
    folder, before = tmp_path_factory.mktemp("models"), set(sys.modules)
    save_modules(ROOT / "docs/guides/own-model.md", folder)
    (folder / "in_keras.py").write_text(IN_KERAS)
    (folder / "in_flax.py").write_text(IN_FLAX)
    (folder / "one_dim.toml").write_text(CONFIG.replace("dim = 3", "dim = 4"))
    (folder / "job.toml").write_text(ONE_FEATURE)
    (folder / "rows.csv").write_text("row,label\n" + "".join(f"{i},{i % 2}\n" for i in range(50)))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(sys, "path", list(sys.path))
        yield folder
    for name in {path.stem for path in folder.glob("*.py")} - before:
        sys.modules.pop(name, None)
    tf.random.set_seed(None)


def columns_in(path):
    header, *rows = csv.reader(io.StringIO(path.read_text()))
    return dict(zip(header, zip(*rows, strict=True), strict=True))


def rehearsed(train, home, rows, *flags):
    """Rehearses, scores and exports. Returns the scores, which give the rehearsal's metrics."""
    outputs = f"--predict={rows}", "--predictions=scores.csv", "--export=export"
    shutil.rmtree(home / "export", ignore_errors=True)
    metrics = train("one_dim.toml", rows, "--rehearse", "--epochs=2", *flags, *outputs)
    scores = np.float32(columns_in(home / "scores.csv")["score"])
    labels = np.loadtxt(rows, delimiter=",", skiprows=1, usecols=5)
    assert metrics["rmse"] == pytest.approx(np.sqrt(np.mean((scores - labels) ** 2)), rel=1e-4)
    assert metrics["rmse"] < labels.std() / 2
    return scores


def test_the_guides_dlrm_is_rehearsed_scored_and_served(train, home, job_files, capsys):
    scores = rehearsed(train, home, job_files[1], "--model=dlrm:DLRM", "--tpu=v6e-1")
    assert "ok: TensorFlow's TPU bridge takes" in capsys.readouterr().err
    cells = columns_in(home / job_files[1])
    serve = tf.saved_model.load("export/saved_model").signatures["serving_default"]
    found = serve(**{name: tf.constant(cells[name][:7]) for name in cells if name != "label"})
    np.testing.assert_allclose(found["score"], scores[:7], atol=1e-5)


def test_the_guides_transformer_is_rehearsed_scored_and_exported(train, home, job_files):
    flag = "transformer:Transformer"
    scores = rehearsed(train, home, job_files[1], f"--model={flag}", "--framework=jax")
    assert json.loads((home / "export/export.json").read_text())["model"] == flag

    # The user's module on the exported arrays, with lookups by their definition.
    items, users = (np.load(f"export/tables/{name}.npy") for name in ("items", "users"))
    cells = columns_in(home / job_files[1])
    seen, tags = np.zeros((ROWS, 3, 4), np.float32), np.zeros((ROWS, 4), np.float32)
    for row in range(ROWS):
        history, ids = (
            np.int64(cells[name][row].replace("|", " ").split()) for name in ("seen", "tags")
        )
        seen[row, : len(history)] = items[history]
        if len(ids := ids[ids != 0]):
            tags[row] = np.average(items[ids], axis=0, weights=1 + ids % 3)
    embeddings = {"seen": seen, "tags": tags, "user": users[np.int64(cells["user"])]}
    inputs = {"embeddings": embeddings, "dense": np.float32(cells["age"])[:, None]}
    params = traverse_util.unflatten_dict(dict(np.load("export/tower.npz")), sep="/")
    model = importlib.import_module("transformer").Transformer(1)
    found = jax.jit(model.apply, static_argnums=2)({"params": params}, inputs, False)
    np.testing.assert_allclose(found[:, 0], scores, atol=1e-4)
    np.testing.assert_allclose(tpuinput.jax.load_model("export")(cells), scores, atol=1e-4)


@pytest.fixture(scope="module")
def stateful(train, home):
    flags = "job.toml", "rows.csv", "--holdout=0.25", "--model_dir=keras", "--noeval_each_epoch"
    train(*flags, "--model=in_keras:Stateful", "--epochs=1")
    return flags, train(*flags, f"--model={home}/in_keras.py:Stateful", "--epochs=2")


def test_a_keras_model_keeps_its_state_and_gets_the_mask_and_its_penalty(stateful, home):
    found = {
        key.split("/")[1]: one
        for key, one in weights_in(home / "keras").items()
        if "SLOT" not in key
    }
    assert (found["steps"], found["rows"]) == (8, 2 * (50 - stateful[1]["rows"]))
    spare, accumulator = 1.0, 0.1
    for _ in range(8):  # Adagrad on 0.01 * spare**2.
        accumulator += (0.02 * spare) ** 2
        spare -= 0.05 * 0.02 * spare / accumulator**0.5
    assert found["spare"] == pytest.approx(spare, rel=1e-5)


@pytest.mark.parametrize(
    "change", [("spare", "other"), ('"spare", []', '"spare", [2]'), ("self.spare =", "#")]
)
def test_a_checkpoint_is_refused_for_other_variables(train, stateful, tmp_path, change):
    path = tmp_path / f"{tmp_path.name}.py"
    path.write_text(IN_KERAS.replace(*change))
    with pytest.raises(tpuinput.SpecError, match="has other variables than --model="):
        train(*stateful[0], f"--model={path}:Stateful")


def test_a_checkpoint_asks_for_its_model_and_runs_none_by_itself(train, stateful):
    for flags in ([], ["--model=in_keras:wide"]):
        with pytest.raises(tpuinput.SpecError, match=r"with --model=in_keras:Stateful\. Pass that"):
            train("job.toml", "--model_dir=keras", "--predict=rows.csv", *flags)


def test_an_nnx_model_resumes_to_the_same_weights_with_dropout(train, home, tmp_path):
    flags = "job.toml", "rows.csv", "--framework=jax", "--epochs=2", "--noeval_each_epoch"
    flags += "--model=in_flax:InNnx", "--model_dir=nnx", "--checkpoint_every=3"
    unbroken = train(*flags)
    shutil.rmtree(home / "nnx/jax-8")
    assert train(*flags, f"--export={tmp_path}/export") == unbroken
    tower = np.load(tmp_path / "export/tower.npz")
    assert tower["state/steps"] == 8 and tower["layers/0/kernel"].shape == (2, 8)
    assert (tower["state/norm/var"] < 1).all()
    np.testing.assert_allclose(tower["state/seen"], 8 * tower["state/noise"], rtol=1e-5)

    (tmp_path / "wider.py").write_text(IN_FLAX.replace("8", "9"))
    with pytest.raises(tpuinput.SpecError, match="has other variables than --model="):
        train(*flags, f"--model={tmp_path}/wider:InNnx")


def test_a_linen_model_may_have_state_and_no_parameters(train, home):
    flags = "--framework=jax", "--model=in_flax:InLinen", "--learning_rate=0.5", "--export=linen"
    assert train("job.toml", "rows.csv", *flags)["auc"] > 0.99
    assert dict(np.load("linen/tower.npz")) == {"counts/steps": 12}


def test_a_model_with_no_variables_saves_and_resumes(train, home):
    flags = "job.toml", "rows.csv", "--framework=jax", "--epochs=2", "--noeval_each_epoch"
    flags += "--model=in_flax:Summed", "--model_dir=summed"
    unbroken = train(*flags)
    shutil.rmtree(home / "summed/jax-8")
    assert train(*flags) == unbroken


@pytest.mark.parametrize(
    ("model", "framework", "message"),
    [
        ("absent:Model", "jax", r"there is no absent\.py in"),
        ("in_keras:Statefull", "tensorflow", 'no class or function "Statefull".*Stateful'),
        ("in_keras:needy", "tensorflow", 'needs "depth", and the trainer gives only'),
        ("in_keras:newer", "tensorflow", "Keras 3. Write `import tf_keras as keras`"),
        ("in_keras:wide", "tensorflow", r"must return \[16, 1\].*returns the shape \[16, 2\]"),
        ("in_keras:wide", "jax", "Pass --framework=tensorflow"),
        ("in_keras:typo", "tensorflow", r'(?s)in_keras\.py", line \d+.*KeyError.*embedings'),
        ("in_keras:blind", "tensorflow", "(?s)failed:.*No gradients"),
        ("in_flax:InLinen", "tensorflow", "Pass --framework=jax"),
        ("in_flax:InNnx", "tensorflow", "Pass --framework=jax"),
        ("in_flax:OnDense", "jax", "has an empty variable.*no dense columns"),
    ],
)
def test_a_mistake_in_the_model_is_named(train, home, model, framework, message):
    with pytest.raises(tpuinput.Error, match=message):
        train("job.toml", "rows.csv", f"--model={model}", f"--framework={framework}")


def test_a_model_that_cannot_be_exported_is_refused_before_it_trains(train, home, capsys):
    with pytest.raises(tpuinput.SpecError, match=r'(?s)in_keras\.py", line \d+.*len'):
        train("job.toml", "rows.csv", "--model=in_keras:fixed", "--export=fixed")
    assert "epoch 1" not in capsys.readouterr().err


def test_a_module_that_python_already_has_is_refused(train, home, tmp_path):
    (tmp_path / "json.py").write_text(IN_KERAS)
    with pytest.raises(tpuinput.SpecError, match='Python has another "json"'):
        train("job.toml", "rows.csv", f"--model={tmp_path}/json.py:Stateful")


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--model=dlrm"], "must be MODULE:NAME"), (["--model=a:B", "--hidden_units=4"], "built-in")],
)
def test_wrong_calls(capsys, flags, message):
    assert main(["train", "job.toml", "rows.csv", *flags]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.large
@pytest.mark.parametrize(
    "flags",
    [["--model=dlrm:DLRM"], ["--model=transformer:Transformer", "--framework=jax"]],
    ids=["keras", "flax"],
)
def test_two_workers_train_the_model_that_one_evaluates(train, home, job_files, tmp_path, flags):
    arguments = ["one_dim.toml", job_files[1], *flags, f"--model_dir={tmp_path}"]
    done = script("launch_local", 2, *arguments, "--epochs=1")
    assert done.returncode == 0, done.stderr
    assert train(*arguments, "--eval_only") == near(json.loads(done.stdout))
