"""`from_feature_specs`, held to the peer's own stacking and buffers."""

import functools
import pickle
import re

import jax
import numpy as np
import pytest
from jax_tpu_embedding.sparsecore.lib.nn import embedding, embedding_spec, table_stacking

import tpuinput
import tpuinput.jax
from tests.jax.peer import entries
from tpuinput.jax import from_feature_specs


def specs_of(*features):
    tables = {
        name: embedding_spec.TableSpec(
            name=name,
            vocabulary_size=size,
            embedding_dim=8,
            initializer=None,
            optimizer=embedding_spec.SGDOptimizerSpec(),
            combiner="mean",
            max_ids_per_partition=40,
        )
        for name, size in (("items", 500), ("users", 100))
    }
    return [
        embedding_spec.FeatureSpec(
            name=name, table_spec=tables[table], input_shape=shape, output_shape=(shape[0], 8)
        )
        for name, table, shape in features
    ]


def prepared(specs, **stacking):
    if stacking:
        table_stacking.stack_tables(specs, ["users", "items"], 4, 4, **stacking)
    embedding.prepare_feature_specs_for_training(specs, 4, 4)
    return specs


FEATURES = [("a", "items", (32, 3)), ("b", "users", (32, 1)), ("c", "items", (64, 1))]


@pytest.mark.parametrize("stacking", [{}, {"stack_name": "both"}])
def test_the_plan_packs_what_the_peer_does(stacking):
    specs = prepared(specs_of(*FEATURES), **stacking)
    plan = from_feature_specs(specs, "v5p-8", layout="contiguous")
    assert [spec.max_length for spec in plan.features] == [None, None, 2]
    batch = [np.random.default_rng(0).integers(100, size=shape) for _, _, shape in FEATURES]
    theirs, _ = embedding.preprocess_sparse_dense_matmul_input(
        batch, None, specs, 4, 4, num_sc_per_device=4, enable_minibatching=True
    )
    ours = tpuinput.jax.to_input(tpuinput.pack(plan, [*batch[:2], batch[2].reshape(32, 2)]))
    assert ours.lhs_gains.keys() == theirs.lhs_gains.keys()
    for name in plan.stacks:
        assert ours.lhs_gains[name].shape == theirs.lhs_gains[name].shape
        assert entries(ours, name, 4, 4, 4) == entries(theirs, name, 4, 4, 4)


def test_specs_that_are_not_prepared():
    plan = from_feature_specs(specs_of(*FEATURES[:2]), "v6e-4", on_overflow="split")
    assert plan.limits["users"] == tpuinput.Limits(40, 256) and plan.layout == "contiguous"
    assert all(finding.ok for finding in tpuinput.check(plan, "v6e-4"))


@pytest.mark.parametrize(("bad", "setting"), [(500, "on_invalid"), (-1, "padding_id")])
def test_the_drop_ins_advice_works(bad, setting):
    specs, batch = prepared(specs_of(FEATURES[0])), [np.tile([1, 2, bad], (32, 1))]

    def pack(ids):
        function = tpuinput.jax.preprocess_sparse_dense_matmul_input
        return function(ids, None, specs, 4, 4, num_sc_per_device=4, enable_minibatching=True)[0]

    with pytest.raises(tpuinput.BatchError) as caught:
        pack(batch)
    advice = re.search(rf"tpuinput\.to_ids[^;]*{setting}[^;]*batch\)", str(caught.value))[0]
    names = {"tpuinput": tpuinput, "specs": specs, "tpu": "v5p-8", "batch": batch}
    assert len(entries(pack(eval(advice.replace("...", "-1"), names)), "items", 4, 4, 4)) == 64
    with pytest.raises(tpuinput.SpecError, match=r"not jax-tpu-embedding's .*from_feature_specs"):
        tpuinput.to_ids(specs, batch)


def test_what_a_plan_cannot_repeat_is_said():
    with pytest.raises(tpuinput.SpecError, match="Name the slice that the specs were prepared"):
        from_feature_specs(prepared(specs_of(*FEATURES)), "v5p-16")
    with pytest.raises(tpuinput.SpecError, match="without rotation="):
        from_feature_specs(prepared(specs_of(*FEATURES), rotation=1), "v5p-8")
    with pytest.raises(tpuinput.SpecError, match="a separate plan"):
        from_feature_specs(specs_of(FEATURES[0], ("d", "users", (64, 5))), "v5p-8")
    with pytest.raises(tpuinput.SpecError, match="cpu, has no known SparseCores"):
        from_feature_specs(specs_of(*FEATURES))


@pytest.mark.usefixtures("emulation_ends")
@pytest.mark.parametrize("is_prepared", [True, False])
def test_the_users_specs_look_up_what_the_plan_packs(is_prepared):
    specs = specs_of(FEATURES[2], FEATURES[0])  # Their names are not in the order of the list.
    plan = from_feature_specs(prepared(specs) if is_prepared else specs, "v5p-8")
    batch = [np.random.default_rng(0).integers(500, size=(32, width)) for width in (2, 3)]
    plan = pickle.loads(pickle.dumps(tpuinput.fit_limits(plan, [batch], headroom=0)))
    inputs = tpuinput.jax.to_input(tpuinput.pack(plan, batch))

    # Id i is in row i // 16 of SparseCore i % 16, and its vector is all i.
    table = np.arange(512, dtype=np.float32).reshape(32, 16).T.reshape(512, 1).repeat(8, 1)
    variables = {"items": embedding.EmbeddingVariables(table, ())}
    mesh = jax.sharding.Mesh(np.array(tpuinput.jax.emulate("v5p-8")), ("x",))
    for used in (prepared(specs), tpuinput.jax.to_feature_specs(plan)):
        look_up = functools.partial(
            embedding.tpu_sparse_dense_matmul, feature_specs=used, global_device_count=4
        )
        mapped = jax.shard_map(
            look_up, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"), check_vma=False
        )
        sequence, means = jax.jit(mapped)(inputs, variables)
        np.testing.assert_array_equal(sequence[:, 0], batch[0].ravel())
        np.testing.assert_allclose(means[:, 0], batch[1].mean(1), rtol=1e-5)


def test_plans_with_other_sample_orders_differ():
    features = [("a", "items", (32, 1)), ("b", "items", (32, 1))]
    first, second, again = (
        from_feature_specs(prepared(specs_of(*order)), "v5p-8")
        for order in (features, features[::-1], features[::-1])
    )
    assert first != second == again and hash(second) == hash(again)


def test_some_features_of_a_stack_can_be_cleaned_but_not_looked_up():
    specs = prepared(specs_of(("a", "items", (32, 1)), ("b", "items", (32, 1))))
    batch = [np.arange(32)[:, None]]
    plan = tpuinput.fit_limits(from_feature_specs(specs[1:], "v5p-8"), [batch])
    assert tpuinput.to_ids(plan.features, batch)[0].tolist() == batch[0].tolist()
    assert all(finding.ok for finding in tpuinput.check(plan, "v5p-8"))
    for weights in (None, [np.ones((32, 1), np.float32)]):
        with pytest.raises(tpuinput.SpecError, match="only some of its features"):
            tpuinput.jax.to_input(tpuinput.pack(plan, batch, weights=weights))
    tpuinput.jax.to_input(tpuinput.pack(from_feature_specs(specs, "v5p-8"), batch * 2))
