"""The trees that models have, and the ways in which Orbax is called."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jax_tpu_embedding.sparsecore.lib.flax.linen import embed
from jax_tpu_embedding.sparsecore.lib.flax.nnx import embed as nnx_embed
from jax_tpu_embedding.sparsecore.lib.nn import embedding_spec

import tpuinput
import tpuinput.jax
from tests.jax.checkpoint.trees import (
    SIZES,
    abstract,
    assert_ids_keep_their_vectors,
    checkpointer,
    mesh_of,
    plan_for,
    restore,
    save,
    tree_of,
    vectors,
)
from tpuinput import ShapeError, SpecError
from tpuinput.jax import Restore, Save
from tpuinput.jax._checkpoint import arrays

pytestmark = pytest.mark.usefixtures("emulation_ends")
SMALL = {"users": SIZES["users"], "days": SIZES["days"]}
PLAN, OTHER = plan_for("v6e-4", SMALL, stacking="auto"), plan_for("v6e-8", SMALL)
REPLICATED = plan_for("v6e-4", SMALL, replicate_below=8)
(STACK,) = PLAN.stacks


def emulated(tpu):
    topology = tpuinput.Topology.from_name(tpu)
    one_host = dataclasses.replace(topology, num_hosts=1, cores_per_host=topology.num_cores)
    plan = plan_for(one_host, SMALL, stacking="auto")
    tpuinput.jax.emulate(tpu)
    specs = tpuinput.jax.to_feature_specs(plan, optimizer=embedding_spec.AdagradOptimizerSpec())
    ids = {"users": np.arange(1024), "days": np.arange(1024) % 7}
    return plan, specs, tpuinput.jax.to_input(tpuinput.pack(plan, ids))


def test_the_tutorials_model_keeps_all_1024_ids_from_v5p_8_to_v5p_16(tmp_path):
    found = []
    for seed, tpu in enumerate(["v5p-8", "v5p-16"]):
        plan, specs, packed = emulated(tpu)
        model = embed.SparseCoreEmbed(specs, "x", mesh_of(plan))
        params = jax.jit(model.init)(jax.random.key(seed), packed)
        with ocp.CheckpointManager(tmp_path) as manager:
            if tpu == "v5p-8":
                manager.save(0, args=Save(nn.unbox(params), plan))
            else:
                params = manager.restore(0, args=Restore(params, plan))
        found.append(jax.jit(model.apply)(params, packed))
    assert len(np.unique(found[0]["users"], axis=0)) > 100
    jax.tree.map(np.testing.assert_array_equal, *found)


@pytest.mark.large
def test_an_nnx_model_and_its_optimizer(tmp_path):
    class Model(nnx.Module):
        def __init__(self, specs, mesh, rngs):
            self.embed = nnx_embed.SparseCoreEmbed(specs, "x", mesh, rngs)
            self.users, self.dropout = nnx.Linear(8, 2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

        def __call__(self, packed):
            return self.dropout(self.users(self.embed(packed)["users"]))

    found = []
    for seed, tpu in enumerate(["v5p-8", "v6e-8"]):
        plan, specs, packed = emulated(tpu)
        model = Model(specs, mesh_of(plan), nnx.Rngs(seed))
        both = model, nnx_embed.PartitionedOptimizer(model, optax.adam(0.1))
        if seed:
            nnx.update(both, restore(tmp_path / "0", nnx.state(both), plan))
        else:
            save(tmp_path / "0", nnx.state(both), plan)
        found.append(nnx.jit(Model.__call__)(model, packed))
    np.testing.assert_array_equal(*found)


def test_every_kind_of_leaf(tmp_path):
    def state_of(plan, n):
        split = NamedSharding(mesh_of(plan), P(None, "x") if n else P("x"))
        params = {"users": {"kernel": jax.device_put(np.arange(64.0).reshape(8, 8) * n, split)}}
        keys = jax.device_put(
            jax.random.split(jax.random.key(n), 8), NamedSharding(split.mesh, P("x"))
        )
        return {
            "tables": tree_of(plan, filled=bool(n)),
            "state": TrainState.create(apply_fn=None, params=params, tx=adam).replace(step=n),
            "keys": (jax.random.key(n, impl="rbg"), keys, jax.random.PRNGKey(n)),
            "plain": [n * 2**70, n / 3, bool(n), "é" * n, None, np.float64(n / 3), jnp.int32(n)],
            "arrays": {1: np.full(3, n, "bfloat16"), 2: jnp.zeros((0, 4)), 3: np.full(2, n > 0)},
        }

    adam = optax.adam(0.1)
    saved, target = state_of(PLAN, 3), state_of(OTHER, 0)
    found = restore(save(tmp_path / "0", saved, PLAN), target, OTHER)
    assert_ids_keep_their_vectors(found.pop("tables"), OTHER)
    del saved["tables"], target["tables"]
    for ours, then, like in zip(*map(jax.tree.leaves, (found, saved, target)), strict=True):
        assert type(ours) is type(like)
        if isinstance(like, jax.Array):
            assert (ours.dtype, ours.sharding) == (like.dtype, like.sharding)
            assert ours.committed == like.committed
            if "key" in like.dtype.name:
                ours, then = map(jax.random.key_data, (ours, then))
        np.testing.assert_array_equal(ours, then)


def test_shapes_from_eval_shape_explicit_axes_and_host_memory(tmp_path):
    def dense(n):
        return {"key": jax.random.key(n), "kernel": jnp.full((4, 4), n, "float32")}

    path = save(tmp_path / "0", {"tables": tree_of(PLAN), **dense(3)}, PLAN)
    mesh = jax.make_mesh((8,), ("x",), (jax.sharding.AxisType.Explicit,))
    rows = NamedSharding(mesh, P("x", None), memory_kind="pinned_host")
    tables = jax.tree.map(lambda a: a.update(sharding=rows), abstract(tree_of(OTHER)))
    target = {"tables": tables, **jax.eval_shape(lambda: dense(0))}
    with jax.set_mesh(mesh):
        found = restore(path, target, OTHER)
    assert_ids_keep_their_vectors(found["tables"], OTHER)
    assert {array.sharding for array in jax.tree.leaves(found.pop("tables"))} == {rows}
    assert jax.tree.all(jax.tree.map(lambda a, b: (a == b).all(), found, dense(3)))


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("way", ["alone", "composite", "manager"])
def test_the_tree_may_be_donated_once_an_asynchronous_save_returns(tmp_path, way, background):
    tree, path = tree_of(PLAN), tmp_path / "0"
    args = Save(tree, PLAN, background=background), Restore(abstract(tree_of(OTHER)), OTHER)
    writer = checkpointer(ocp.AsyncCheckpointer)
    if way != "alone":
        others = ocp.args.JsonSave({"a": 1}), ocp.args.JsonRestore()
        args = [ocp.args.Composite(ours=a, other=b) for a, b in zip(args, others, strict=True)]
        writer = ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler())
    if way == "manager":
        writer, path = ocp.CheckpointManager(tmp_path), 0
    with writer:
        writer.save(path, args=args[0])
        jax.jit(lambda tree: jax.tree.map(jnp.negative, tree), donate_argnums=0)(tree)
        writer.wait_until_finished()
        found = writer.restore(path, args=args[1])
    assert_ids_keep_their_vectors(found if way == "alone" else found.ours, OTHER)


def test_a_save_that_is_cut_short_leaves_the_last_one_newest(tmp_path, monkeypatch):
    def disk_is_full(self):
        raise OSError("No space left on device")

    manager = ocp.CheckpointManager(tmp_path)
    manager.save(1, args=Save(tree_of(PLAN), PLAN))
    manager.wait_until_finished()
    monkeypatch.setattr(arrays.Transfers, "finish", disk_is_full)
    with pytest.raises(OSError, match="No space"):
        manager.save(2, args=Save(tree_of(PLAN), PLAN))
    assert ocp.CheckpointManager(tmp_path).all_steps() == [1]


def with_optax(filled):
    tables = tree_of(REPLICATED, filled)
    days = tables.pop("days")
    state = optax.ScaleByRssState({"days": {"embedding": days.slot[0]}})
    return {"embed": tables, "params": {"days": {"embedding": days.table}}, "optimizer": (state,)}


def test_a_table_and_its_slot_move_between_a_stack_and_optax(tmp_path):
    path = save(tmp_path / "0", {"embed": tree_of(PLAN)}, PLAN)
    moved = restore(path, with_optax(filled=False), REPLICATED)
    days = REPLICATED.features["days"].table
    np.testing.assert_array_equal(moved["params"]["days"]["embedding"][:7], vectors(days))
    np.testing.assert_array_equal(jax.tree.leaves(moved["optimizer"])[0][:7], vectors(days, 1))
    path = save(tmp_path / "1", moved, REPLICATED)
    back = restore(path, {"embed": tree_of(OTHER, filled=False)}, OTHER)
    assert_ids_keep_their_vectors(back["embed"], OTHER)


def test_a_move_that_could_swap_a_table_and_its_slot_needs_their_names(tmp_path):
    tables = tree_of(REPLICATED)
    days = tables.pop("days")
    tree = {"embed": tables, "x": {"days": days.slot[0]}, "y": {"days": days.table}}
    path, target = save(tmp_path / "0", tree, REPLICATED), {"embed": tree_of(PLAN, filled=False)}
    with pytest.raises(SpecError, match=r'"x/\*", "y/\*"\. If.*renamed=\{"embed/\*/table"'):
        restore(path, target, PLAN)
    renamed = {"embed/*/table": "y/*", "embed/*/slot/accumulator": "x/*"}
    assert_ids_keep_their_vectors(restore(path, target, PLAN, renamed=renamed)["embed"], PLAN)


def test_arrays_with_no_names_are_refused_until_they_are_given_them(tmp_path):
    tree = list(tree_of(PLAN).values())
    with pytest.raises(SpecError, match=r'tables=\{"0": NAME\}'):
        Save(tree, PLAN)
    with pytest.raises(SpecError, match=f'no array of the shape .* under the key "{STACK}"'):
        Save(jax.tree.leaves(tree), PLAN)
    path = save(tmp_path / "0", tree, PLAN, tables={"0": STACK})
    target = tree_of(OTHER, filled=False)
    names = {str(index): name for index, name in enumerate(target)}
    found = restore(path, list(target.values()), OTHER, tables=names)
    assert_ids_keep_their_vectors(dict(zip(target, found, strict=True)), OTHER)


@pytest.mark.parametrize(
    ("path", "is_split", "is_clear"),
    [
        ("hidden/kernel", True, True),
        ("hidden", False, True),
        ("hidden", True, False),
        (f"{STACK}/kernel", True, False),
        (STACK, False, False),
    ],
)
def test_a_dense_weight_with_a_stacks_shape_is_never_reordered(tmp_path, path, is_split, is_clear):
    def tree_for(plan, values):
        node = jax.device_put(values, NamedSharding(mesh_of(plan), P("x" if is_split else None)))
        for key in reversed(path.split("/")):
            node = {key: node}
        return {"dense": node, "tables": tree_of(plan)}

    values = np.arange(1088 * 8, dtype=np.float32).reshape(tree_of(PLAN)[STACK].table.shape)
    tables = None if is_clear else {f"dense/{path}": None}
    if not is_clear:
        with pytest.raises(SpecError, match=f'pass tables={{"dense/{path}": None}}'):
            Save(tree_for(PLAN, values), PLAN)
    folder = save(tmp_path / "0", tree_for(PLAN, values), PLAN, tables=tables)
    found = restore(folder, tree_for(OTHER, values * 0), OTHER)
    np.testing.assert_array_equal(jax.tree.leaves(found["dense"])[0], values)


def test_mistakes_are_refused_before_anything_is_written():
    users = {"users": SIZES["users"]}
    eight, sixteen = (plan_for(tpu, users) for tpu in ("v5p-8", "v5p-16"))
    tree = tree_of(eight)
    for arguments, tables, error, message in [
        (
            (tree, sixteen),
            None,
            ShapeError,
            "splits its rows over 8 cores",
        ),  # The shapes are equal.
        ((tree, plan_for("v5p-8", {"users": (5000, 8)})), None, ShapeError, r'"users" has \(5120'),
        ((tree, PLAN), None, SpecError, "no stack of the plan"),
        ((tree, "v5p-8"), None, SpecError, "plan must be a Plan"),
        ((abstract(tree), eight), None, SpecError, "only a shape"),
        (([tree, len], eight), None, SpecError, '"1" is <built-in'),
        (({"a/b": 1, "a": {"b": 2}}, eight), None, SpecError, "Two leaves"),
        ((tree, eight), {"user": "users"}, SpecError, 'Did you mean "users"'),
        ((tree, eight), {"users": "films"}, SpecError, 'named "films"'),
    ]:
        with pytest.raises(error, match=message):
            Save(*arguments, tables=tables)


def test_dense_leaves_that_do_not_agree(tmp_path):
    tables = tree_of(PLAN)
    path = save(tmp_path / "0", {"bias": np.ones(3), **tables}, PLAN)
    with pytest.raises(ShapeError, match=r"is \(3,\) in the checkpoint, and \(4,\)"):
        restore(path, {"bias": np.zeros(4), **tables}, PLAN)
    tree = {"biases": np.zeros(3), **tables}
    with pytest.raises(SpecError, match='Did you mean "bias"'):
        restore(path, tree, PLAN)
    assert restore(path, tree, PLAN, renamed={"biases": "bias"})["biases"].tolist() == [1, 1, 1]
