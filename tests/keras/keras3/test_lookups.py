"""The vectors of the Keras 3 layer, beside the plain definition."""

import itertools

import keras
import numpy as np
import pytest

import tpuinput.keras
from tests.keras.cases import FEATURES, USERS, assert_looked_up, plain_lookup, rows_of
from tests.keras.workers import runs_under
from tpuinput import BatchError, FeatureSpec, Plan, ShapeError, SpecError, TableSpec, Topology


def layer_for(features, optimizer=None, **options):
    return tpuinput.keras.TPUEmbedding(features, optimizer, **options)


def compiled(function):
    if keras.config.backend() == "jax":
        import jax

        return jax.jit(function)
    import tensorflow as tf

    return tf.function(function, autograph=False)


def mask_of(vectors):
    return np.array(keras.src.backend.common.masking.get_keras_mask(vectors))


@runs_under("jax", "tensorflow")
def test_dense_ids_follow_every_rule():
    random, features = np.random.default_rng(0), {}
    rules = itertools.product(("drop", "mod"), ("keep_first", "keep_last"), (False, True))
    combiners, paddings = itertools.cycle(("sum", "mean", "sqrtn")), (None, 0, -1, 2**40, 3)
    for number, (on_invalid, truncate, sequence) in enumerate(rules):
        features[str(number)] = FeatureSpec(
            TableSpec(f"t/{number}", 9, 2, next(combiners)),
            max_length=3,
            sequence=sequence,
            truncate=truncate,
            padding_id=paddings[number % 5],
            on_invalid=on_invalid,
        )
    layer, ids = layer_for(features), random.integers(-2, 12, (40, 5), np.int32)
    weights = random.random((40, 5), np.float32) + 0.1
    given = [dict.fromkeys(features, values) for values in (ids, weights)]
    on_host = layer(*given)
    in_graph = compiled(layer)(*keras.tree.map_structure(keras.ops.array, given))
    for name, spec in features.items():
        table = layer.get_embedding_tables()[spec.table.name]
        expected = plain_lookup(spec, table, ids.tolist(), weights.tolist())
        np.testing.assert_allclose(on_host[name], expected, atol=1e-5)
        np.testing.assert_allclose(in_graph[name], expected, atol=1e-5)


@runs_under("jax", "tensorflow", "v5p-8")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"stacking": {"all": ["users", "others"]}, "replicate_below": 40},
        {"layout": "contiguous", "on_overflow": "split"},
    ],
    ids=["sliced", "stacked", "split"],
)
def test_buffers_give_the_vectors_of_plain_ids(options):
    features = FEATURES | {"other": FeatureSpec(TableSpec("others", 700, 4))}
    many = np.random.default_rng(1).integers(700, size=(32, 40))
    rows = rows_of(32) | {"other": many.tolist()}
    plan = Plan(features, Topology.from_name("v5p-8"), global_batch_size=32, **options)
    plan = tpuinput.fit_limits(plan, [rows])
    if "layout" in options:
        limits = {**plan.limits, "others": tpuinput.Limits(5, 4, 20_000)}
        plan = Plan(features, plan.topology, global_batch_size=32, limits=limits, **options)
    layer, packed = layer_for(features, plan=plan), tpuinput.pack(plan, rows)
    assert (packed.num_minibatches > 1) == ("layout" in options)
    lengths = np.array([len(row) for row in rows["movie"]["recent"]])
    for vectors in (layer(packed), layer(rows)):
        tables = layer.get_embedding_tables()
        assert_looked_up(vectors, tables, rows)
        np.testing.assert_allclose(vectors["other"], tables["others"][many].mean(1), atol=1e-5)
        assert (mask_of(vectors["movie"]["recent"]) == (np.arange(4) < lengths[:, None])).all()


@runs_under("jax", "v5p-8")
def test_the_mask_follows_the_lengths_in_a_table_of_zeros():
    feature = FeatureSpec(USERS, sequence=True, max_length=2, padding_id=0)
    rows = np.array([[0, 7], [0, 0], [3, 4], [5, 0]] * 4)
    plan = Plan(feature, Topology.from_name("v5p-8"), global_batch_size=16)
    plan = tpuinput.fit_limits(plan, [rows])
    layer = layer_for(feature, plan=plan, initializer="zeros")
    for given in (tpuinput.pack(plan, rows), rows, keras.ops.array(rows)):
        assert mask_of(layer(given)).sum(1).tolist() == [1, 0, 2, 1] * 4


@runs_under("tensorflow")
def test_ragged_and_sparse_tensors():
    import tensorflow as tf

    layer, rows = layer_for(FEATURES), rows_of(6)
    ragged = keras.tree.map_structure_up_to(FEATURES, tf.ragged.constant, rows)
    assert_looked_up(layer(ragged), layer.get_embedding_tables(), rows)
    sparse = keras.tree.map_structure(lambda ids: ids.to_sparse(), ragged)
    assert_looked_up(compiled(layer)(sparse), layer.get_embedding_tables(), rows)


@runs_under("jax", "tensorflow")
def test_an_id_keeps_its_64_bits_or_is_refused():
    feature, ids = FeatureSpec(USERS, on_invalid="mod"), np.array([2**32 + 5, 5])
    layer = layer_for(feature)
    np.testing.assert_allclose(layer(ids), layer.get_embedding_tables()["users"][ids % 50])
    model = keras.Sequential([keras.Input((), dtype="int64"), layer])
    for call in (model, lambda ids: model.predict(ids, verbose=0)):
        if keras.config.backend() == "tensorflow":
            np.testing.assert_allclose(call(ids), layer(ids))
        else:
            with pytest.raises(BatchError, match=r"4294967301.*32 bits"):
                call(ids)


@runs_under("jax", "tensorflow")
def test_a_bad_id_is_an_error_that_costs_no_weights():
    layer, bad = layer_for(FeatureSpec(USERS)), np.array([1, 2, 50, 3], np.int32)
    for given in (bad, keras.ops.array(bad)):
        with pytest.raises(BatchError, match="row 2: id 50 is outside"):
            layer(given)
    model = keras.Sequential([keras.Input((), dtype="int32"), layer, keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    for call in (model.predict, lambda ids, **more: model.fit(ids, np.ones(4), **more)):
        with pytest.raises(Exception, match=r"id 50 is outside|\[\[50\]\]"):
            call(bad, verbose=0)
        assert np.isfinite(model.predict(bad % 50, verbose=0)).all()


@runs_under("jax")
def test_a_bad_id_gives_nan_in_a_program_that_cannot_raise():
    layer = layer_for(FeatureSpec(USERS))
    layer.build()
    found = compiled(layer)(keras.ops.array([1, -1, 50]))
    assert np.isnan(found).all(1).tolist() == [False, True, True]


@runs_under("jax")
def test_the_build_hook_checks_the_shapes():
    features = {"user": FeatureSpec(USERS), "friends": FeatureSpec(USERS, max_length=2)}
    ids = {"user": keras.ops.zeros(6, "int32"), "friends": keras.ops.zeros((6, 2), "int32")}
    layer = layer_for(features)
    layer(ids)
    assert layer.plan.per_core_batch_size == 6
    assert layer({"user": [3]}, serving=True).keys() == {"user"}
    for change, error, message in [
        ({"friends": keras.Input((3,), dtype="int32")}, ShapeError, "max_length=2"),
        ({"friends": keras.ops.zeros((5, 2), "int32")}, ShapeError, "has 5 rows"),
        ({"user": keras.Input(())}, BatchError, 'dtype="int32"'),
        ({"extra": ids["user"]}, ShapeError, "not expected"),
    ]:
        with pytest.raises(error, match=message):
            layer_for(features)(ids | change)


@runs_under("jax")
@pytest.mark.parametrize(
    ("name", "options", "message"),
    [("RMSprop", {}, "SGD, Adagrad"), ("SGD", {"momentum": 0.9}, "momentum")],
)
def test_an_optimizer_that_a_tpu_would_refuse_is_refused_anywhere(name, options, message):
    with pytest.raises(SpecError, match=message):
        layer_for(FEATURES, getattr(keras.optimizers, name)(**options))
