"""Whole models under TensorFlow's real TPU classes: their files, their weights and their steps."""

import contextlib

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from tests.conftest import ROOT
from tests.keras.tpus import on_sparsecores, scope_of
from tpuinput import FeatureSpec, Limits, Plan, SpecError, TableSpec, Topology
from tpuinput._train.tf.rehearsal import bridge
from tpuinput.keras import TPUEmbedding
from tpuinput.tf import distribute

# Not in the order of their names, or of their stack.
TABLES = {"a": TableSpec("users", 150, 3), "b": TableSpec("items", 41, 3)}
FEATURES = {key: FeatureSpec(table, max_length=2) for key, table in TABLES.items()}
FEATURES["c"] = FeatureSpec(TableSpec("days", 7, 3), max_length=2, sequence=True)
IDS = {
    key: np.arange(32).reshape(16, 2) % spec.table.vocabulary_size for key, spec in FEATURES.items()
}


def plan_for(cores, sparsecores, **options):
    options = {"stacking": {"s": ["items", "users"]}, **options}
    limits = dict.fromkeys(["s"] if "replicate_below" in options else ["s", "days"], Limits(32, 32))
    return Plan(
        FEATURES, Topology(1, cores, sparsecores), global_batch_size=16, limits=limits, **options
    )


PLACES = {
    "cpu": (contextlib.nullcontext, None),
    "slice": (lambda: scope_of("V2"), plan_for(4, 4)),
    "small slice": (lambda: scope_of("V2", 2, 2), plan_for(2, 2, replicate_below=8)),
    "no hardware": (lambda: scope_of("UNSUPPORTED"), None),
}


def head(vectors):
    pooled = tf_keras.layers.GlobalAveragePooling1D()(vectors["c"])
    return tf_keras.layers.Dense(1)(vectors["a"] * vectors["b"] + pooled)


def functional(plan, **options):
    inputs = {key: tf_keras.Input((2,), dtype="int64") for key in FEATURES}
    options = {"plan": plan} if plan else {"per_core_batch_size": 4} | options
    model = tf_keras.Model(
        inputs, head(TPUEmbedding(FEATURES, "adagrad", name="lookup", **options)(inputs))
    )
    model.compile(tf_keras.optimizers.legacy.Adagrad(), "mse", metrics=["mae"])
    return model


def tables_of(model, slot="parameters"):
    layer = model.get_layer("lookup")
    whole = {
        name: v.numpy()
        for name, v in layer.embedding_tables.items()
        if type(v).__name__ != "TPUEmbeddingShardedVariable"
    }
    return whole | (on_sparsecores(layer, slot) if hasattr(layer._embedding, "layouts") else {})


def randomize(model):
    for slots in model.get_layer("lookup")._embedding._tpu_embedding._variables.values():
        for variable in slots.values():
            for part in getattr(variable, "values", [variable]):
                part.assign(tf.random.uniform(part.shape))


def model_in(place):
    scope, plan = PLACES[place]
    with scope():
        model = functional(plan)
    randomize(model)
    return model


@pytest.mark.parametrize(
    ("source", "target"),
    [("slice", "cpu"), ("cpu", "small slice"), ("small slice", "cpu"), ("slice", "small slice")],
)
def test_a_weights_file_holds_the_tables_by_id(source, target, tmp_path):
    saved, other = model_in(source), model_in(target)
    saved.save_weights(tmp_path / "model.weights.h5")
    other.load_weights(tmp_path / "model.weights.h5")
    np.testing.assert_equal(tables_of(other), tables_of(saved))
    if "cpu" not in (source, target):
        slots = [on_sparsecores(m.get_layer("lookup"), "accumulators") for m in (other, saved)]
        np.testing.assert_equal(slots[0]["users"], slots[1]["users"])


@pytest.mark.parametrize(
    ("source", "target", "warning"),
    [
        ("slice", "cpu", None),
        ("cpu", "slice", None),
        ("slice", "small slice", "limits that were not fitted here"),
        ("slice", "no hardware", "has no plan"),
    ],
)
def test_a_keras_file_loads_elsewhere(source, target, warning, tmp_path):
    saved = model_in(source)
    saved.save(tmp_path / "model.keras")
    expecting = pytest.warns(UserWarning, match=warning) if warning else contextlib.nullcontext()
    with PLACES[target][0](), expecting:
        loaded = tf_keras.models.load_model(tmp_path / "model.keras")
    np.testing.assert_equal(tables := tables_of(loaded), tables_of(saved))
    if target == "cpu":
        users, items, days = (tables[FEATURES[k].table.name][IDS[k][:3]].mean(1) for k in "abc")
        kernel, bias = saved.layers[-1].get_weights()
        found = loaded({key: ids[:3] for key, ids in IDS.items()})
        np.testing.assert_allclose(found, (users * items + days) @ kernel + bias, atol=1e-5)


@tf_keras.utils.register_keras_serializable("tests")
class OneTable(tf_keras.Model):
    def __init__(self):
        super().__init__()
        self.embedding = TPUEmbedding(FEATURES["a"], "sgd", name="lookup")

    def call(self, ids):
        return self.embedding(ids)


def test_a_subclassed_model_moves_to_sparsecores_and_back_without_the_optimizers_state(tmp_path):
    model, path = OneTable(), tmp_path / "model.keras"
    model.compile(tf_keras.optimizers.Adagrad(), "mse")
    model.fit(IDS["a"], np.ones((16, 3)), batch_size=16, verbose=0)
    expected = tables_of(model)
    for scope in (scope_of("V2"), contextlib.nullcontext()):
        model.save(path)
        with scope, pytest.warns(UserWarning, match="starts afresh"):
            model = tf_keras.models.load_model(path)
        np.testing.assert_equal(tables_of(model), expected)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_stored_keras_file_opens(version):
    """The second is a `OneTable` from SparseCores, with its signature."""
    path = ROOT / f"tests/released/tf_keras/weights_v{version}.keras"
    found = tf_keras.models.load_model(path).predict(IDS["a"], verbose=0)
    np.testing.assert_allclose(found, np.arange(450).reshape(150, 3)[IDS["a"]].mean(1))


@pytest.mark.parametrize("way", ["get_weights", "model.h5"])
def test_the_tables_are_among_the_weights(way, tmp_path):
    model = model_in("small slice")
    expected, kept = tables_of(model), model.get_weights()
    model.save_weights(tmp_path / "model.h5")
    randomize(model)
    model.set_weights(kept) if way == "get_weights" else model.load_weights(tmp_path / way)
    np.testing.assert_equal(tables_of(model), expected)
    assert model.count_params() == (150 + 41 + 7) * 3 + 4 + 1  # The last is the update's hook.
    model.summary(print_fn=(lines := []).append)
    assert any(line.startswith("Non-trainable params: 573") for line in lines)


def test_a_file_of_other_tables_is_refused(tmp_path):
    ids = tf_keras.Input((), batch_size=4, dtype="int32")
    smaller = FeatureSpec(TableSpec("users", 41, 3))
    tf_keras.Model(ids, TPUEmbedding(smaller, None)(ids)).save_weights(tmp_path / "a.weights.h5")
    with scope_of("V2"):
        model = tf_keras.Model(ids, TPUEmbedding(FEATURES["a"], "sgd")(ids))
    with pytest.raises(
        SpecError, match=r'"users" is \[150, 3\], and was given values of \[41, 3\]'
    ):
        model.load_weights(tmp_path / "a.weights.h5")


def test_the_older_engine_refuses_what_would_leave_its_tables_out(tmp_path):
    with scope_of("V1"):
        model = functional(None)
    for attempt in (model.get_weights, lambda: model.save(tmp_path / "model.keras")):
        with pytest.raises(SpecError, match=r"Use tf\.train\.Checkpoint"):
            attempt()


@contextlib.contextmanager
def policy(name):
    tf_keras.mixed_precision.set_global_policy(name)
    try:
        yield
    finally:
        tf_keras.mixed_precision.set_global_policy("float32")


def test_keras_own_step_in_bfloat16_lowers_with_no_round_trip():
    scope, plan = PLACES["slice"]
    with scope() as strategy, policy("mixed_bfloat16"):
        model = functional(plan)
    assert model.get_layer("lookup").output["c"].dtype == tf.bfloat16
    data = tf.data.Dataset.from_tensors(
        {"features": IDS, "label": np.ones(16, np.float32), "mask": np.arange(16) < 9}
    )
    steps = distribute(data, strategy, global_batch_size=16, plan=plan)
    with strategy.scope():
        step = model.make_train_function().get_concrete_function(iter(steps))
    program = bridge.program_of(step, 4)
    assert "XlaSparseDenseMatmulGradWithAdagradAndStaticBufferSize" in program.operations
    assert (program.round_trips, program.unbounded) == (0, [])


def test_scaled_gradients_cannot_reach_the_hardware():
    with scope_of("V2"):
        with (
            policy("mixed_float16"),
            pytest.raises(ValueError, match="Mixed precision is not supported"),
        ):
            functional(None)
        with pytest.raises(ValueError, match="Loss scaling is not supported with TPUStrategy"):
            tf_keras.mixed_precision.LossScaleOptimizer(tf_keras.optimizers.legacy.SGD())


def test_scaled_gradients_elsewhere_give_the_update_of_float32():
    def change(name):
        with policy(name):
            layer = TPUEmbedding(FEATURES["c"], None, initializer="ones")
            layer = TPUEmbedding.from_config(layer.get_config())
            model = tf_keras.Sequential([layer, tf_keras.layers.GlobalAveragePooling1D()])
            model.compile(tf_keras.optimizers.legacy.SGD(1.0), "mse")
        model.fit(IDS["c"], np.full((16, 3), 0.75), batch_size=16, verbose=0)
        return layer.embedding_tables["days"].numpy() - 1

    expected = change("float32")
    np.testing.assert_allclose(change("mixed_float16"), expected, rtol=0.01)
    assert expected.all()
