"""keras-rs's real layer on the JAX backend, made from our configs."""

import keras
import keras_rs
import numpy as np
import pytest

import tpuinput
from tests.keras.workers import runs_under
from tpuinput import FeatureSpec, Plan, TableSpec, Topology
from tpuinput.keras import to_keras_rs_configs


def layer_on_jax(placement, ids, *, on_overflow="error", **options):
    """Returns a layer whose limits just hold `ids`. Each row of a table is filled with its id."""
    features = {
        name: FeatureSpec(TableSpec(name, 200, 8, "mean"), max_length=4, padding_id=0)
        for name in "abc"
    }
    stacking = {"x": ["c", "a"]}
    plan = Plan(
        features,
        Topology(1, 4, 4),
        global_batch_size=32,
        stacking=stacking,
        on_overflow=on_overflow,
    )
    plan = tpuinput.fit_limits(plan, [ids], headroom=0)
    configs = to_keras_rs_configs(plan, optimizer="sgd", placement=placement)
    layer = keras_rs.layers.DistributedEmbedding(configs, **options)
    layer.build(dict.fromkeys("abc", (32, 4)))
    layer.set_embedding_tables(dict.fromkeys("abc", np.mgrid[:200, :8][0].astype(np.float32)))
    return layer


def spread():
    """One id a row, then padding. No two ids of a SparseCore's two rows are in one partition."""
    return dict.fromkeys("abc", np.arange(1, 33)[:, None] * [1, 0, 0, 0])


def weights_of(ids):
    return {name: (one != 0).astype(np.float32) for name, one in ids.items()}


def stacks_of(layer):
    specs = layer._config.feature_specs.values()
    return {spec.table_spec.stacked_table_spec.stack_name for spec in specs}


@runs_under("v5p-8")
def test_the_stacks_are_the_plans_or_those_given_in_any_form():
    assert stacks_of(layer_on_jax("sparsecore", spread())) == {"c_a", "b"}
    for given in ({"s": ("a", "b")}, ("a", "b")):
        assert stacks_of(layer_on_jax("sparsecore", spread(), table_stacking=given)) == {"a_b", "c"}


@runs_under("v5p-8")
def test_padding_counts_towards_no_limit_and_no_id_is_dropped_silently():
    ids = spread() | {"b": spread()["b"] * (np.arange(32) % 3 > 0)[:, None]}  # With empty rows.
    layer = layer_on_jax("sparsecore", ids)
    vectors = layer(layer.preprocess(ids, weights_of(ids)))
    for name in "abc":
        np.testing.assert_allclose(np.array(vectors[name])[:, 0], ids[name][:, 0])
    crowded = ids | {"b": np.tile([16, 32, 48, 64], (32, 1))}
    with pytest.raises(tpuinput.CapacityError, match=r'stack "b".*max_ids_per_partition=8 '):
        layer.preprocess(crowded, weights_of(crowded))
    layer_on_jax("sparsecore", ids, on_overflow="drop").preprocess(crowded, weights_of(crowded))
    growing = layer_on_jax("sparsecore", ids, update_stats=True)
    growing.preprocess(crowded, weights_of(crowded), training=True)
    plain = keras_rs.layers.DistributedEmbedding.from_config(layer.get_config())
    plain.preprocess(crowded, weights_of(crowded))


@runs_under("v5p-8")
@pytest.mark.parametrize("placement", ["sparsecore", "default_device"])
def test_ids_that_keras_rs_would_misread_are_refused(placement):
    layer, ids = layer_on_jax(placement, spread()), spread()
    for bad, message in [(2**32 + 5, "4294967301 is outside"), (-1, "outside"), (0, "padding_id")]:
        given = ids | {"b": np.where(ids["b"] == 7, bad, ids["b"])}
        for call in (layer, layer.preprocess):
            with pytest.raises(tpuinput.BatchError, match=f'"b", row 6: .*{message}'):
                call(given, weights=weights_of(ids))


@runs_under("jax")
def test_a_model_refuses_wide_ids_only_for_a_layer_of_our_configs():
    plan = Plan(
        FeatureSpec(TableSpec("t", 9, 2), max_length=1), Topology(1, 1), global_batch_size=1
    )
    ours = keras_rs.layers.DistributedEmbedding(to_keras_rs_configs(plan))
    plain = keras_rs.layers.FeatureConfig.from_config(to_keras_rs_configs(plan).get_config())
    ids, wide = keras.Input((1,), dtype="int32"), np.array([[2**32 + 5]])
    model = keras.Model(ids, ours(ids))
    for call in (model, model.predict, model.predict_on_batch):
        with pytest.raises(tpuinput.BatchError, match="32 bits"):
            call(wide)
    np.testing.assert_allclose(model.predict(np.array([[5]]))[0], model.get_weights()[0][5])
    keras.Model(ids, keras_rs.layers.DistributedEmbedding(plain)(ids)).predict(wide)
