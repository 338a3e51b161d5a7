"""Each id keeps its vector, whatever the slice, the stacking and the size of its table."""

import shutil

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.experimental.layout import Format, Layout
from jax_tpu_embedding.sparsecore.lib.nn.embedding import EmbeddingVariables

from tests.conftest import ROOT
from tests.jax.checkpoint.trees import (
    OLD,
    SIZES,
    abstract,
    assert_ids_keep_their_vectors,
    by_id,
    plan_for,
    restore,
    rows_of,
    save,
    tree_of,
    vectors,
)
from tpuinput import BatchError, ShapeError, SpecError
from tpuinput.jax import Restore
from tpuinput.jax._checkpoint import arrays, manifest

STACKED = plan_for("v5p-8", stacking="auto")
PLANS = {
    "stacked": STACKED,
    "larger": plan_for("v5p-16"),
    "replicated": plan_for("v6e-4", stacking={"big": ["users", "films"]}, replicate_below=8),
    "tpu7x": plan_for("tpu7x-8", stacking={"users": ["users", "days"]}),
    "no SparseCores": plan_for("v5e-4"),
    "on the host": plan_for("v5p-64", stacking="auto"),
}
GROWN = SIZES | {"users": (1030, 8), "days": (90, 3)}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return save(tmp_path_factory.mktemp("saved") / "0", tree_of(STACKED), STACKED)


@pytest.mark.parametrize("name", PLANS)
def test_there_and_back(saved, tmp_path, name, monkeypatch):
    monkeypatch.setattr(arrays, "FILE_BYTES", 30_000)  # A device's rows fill several files.
    monkeypatch.setattr(arrays, "_LEAST_CHUNK_BYTES", 1)
    plan = PLANS[name]
    tree = restore(saved, tree_of(plan, filled=False), plan)
    assert_ids_keep_their_vectors(tree, plan)
    back = restore(save(tmp_path / "0", tree, plan), abstract(tree_of(STACKED)), STACKED)
    assert_ids_keep_their_vectors(back, STACKED)


@pytest.mark.large
@pytest.mark.parametrize("seed", range(25))
def test_random_plans(tmp_path, monkeypatch, seed):
    random = np.random.default_rng(seed)
    monkeypatch.setattr(arrays, "FILE_BYTES", int(random.choice([2000, 30_000, 1 << 23])))
    monkeypatch.setattr(arrays, "_LEAST_CHUNK_BYTES", 1)
    sizes = {name: (int(random.integers(1, 5000)), int(random.integers(1, 12))) for name in SIZES}
    tpus, plans = ["v5p-8", "v5p-16", "v5p-64", "v6e-1", "v6e-8", "v5e-1", "v5e-8"], []
    for more in (0, int(random.choice([0, 1, 700]))):
        own = {name: (size + more, dim) for name, (size, dim) in sizes.items()}
        least = int(random.choice([0, *(size for size, _ in own.values())]))
        stacking = "auto" if random.random() < 0.7 else None
        plans.append(
            plan_for(str(random.choice(tpus)), own, stacking=stacking, replicate_below=least)
        )
    path = save(tmp_path / "0", tree_of(plans[0]), plans[0])
    for table, found in by_id(restore(path, tree_of(plans[1], False), plans[1]), plans[1]).items():
        expected = np.array([vectors(table), vectors(table, 1)])
        expected[:, sizes[table.name][0] :] = OLD
        np.testing.assert_array_equal(found, expected)


def test_on_the_same_slice_even_the_padding_is_restored(saved):
    tree = tree_of(STACKED)
    jax.tree.map(np.testing.assert_array_equal, restore(saved, abstract(tree), STACKED), tree)


@pytest.mark.parametrize("options", [{"stacking": "auto"}, {"replicate_below": 100}], ids=str)
def test_new_ids_keep_the_trees_values_or_start_at_zero(saved, options):
    plan = plan_for("v6e-8", GROWN, **options)
    target = tree_of(plan, filled=False)
    for tree, new in ((target, [OLD, OLD]), (abstract(target), [0, 0.1])):
        for table, found in by_id(restore(saved, tree, plan), plan).items():
            expected = np.array([vectors(table), vectors(table, 1)])
            expected[:, SIZES[table.name][0] :] = np.reshape(new, (2, 1, 1))
            np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("index", [np.s_[:, 0], np.s_[:, :1]], ids=["one axis", "one column"])
def test_a_row_wise_slot(saved, tmp_path, index):
    def row_wise(tree):
        return {k: EmbeddingVariables(v.table, (v.slot[0][index],)) for k, v in tree.items()}

    plan = plan_for("v6e-4", GROWN, replicate_below=100)
    path = save(tmp_path / "0", row_wise(jax.device_get(tree_of(STACKED))), STACKED)
    tree = restore(path, row_wise(jax.device_get(tree_of(plan, filled=False))), plan)
    for name, (_, own) in rows_of(plan).items():
        for table, rows in own.items():
            expected = vectors(table, 1)
            expected[SIZES[table.name][0] :] = OLD
            np.testing.assert_array_equal(tree[name].slot[0][rows], expected[index], strict=True)
    whole = {k: EmbeddingVariables(v.table, tuple(v.slot)) for k, v in tree_of(STACKED).items()}
    with pytest.raises(ShapeError, match="the checkpoint has 1"):
        restore(path, whole, STACKED)


def test_the_three_axes_of_pmap(saved, tmp_path):
    plan = PLANS["larger"]
    cut = jax.tree.map(lambda a: np.zeros((8, len(a) // 8, 8), np.float32), tree_of(plan))
    tree = restore(saved, jax.device_put(cut, tree_of(plan)["users"].table.sharding), plan)
    assert_ids_keep_their_vectors(
        jax.tree.map(lambda a: np.reshape(a, (-1, 8)), jax.device_get(tree)), plan
    )
    back = restore(save(tmp_path / "0", tree, plan), tree_of(STACKED, filled=False), STACKED)
    assert_ids_keep_their_vectors(back, STACKED)


@pytest.mark.parametrize(
    "layout", [Layout((1, 0), ()), Layout((0, 1), ((8,),))], ids=["by columns", "tiled"]
)
def test_a_layout_is_restored_and_a_donated_tree_is_freed(saved, tmp_path, layout):
    def laid_out(array):
        return jax.ShapeDtypeStruct(array.shape, "float32", sharding=Format(layout, array.sharding))

    shapes = jax.tree.map(laid_out, tree_of(STACKED))
    with jax.set_mesh(jax.tree.leaves(shapes)[0].sharding.mesh):
        first = restore(saved, shapes, STACKED)
        path = save(tmp_path / "0", first, STACKED)
    assert not any(
        s.data._npy_value is not None for a in jax.tree.leaves(first) for s in a.addressable_shards
    )
    second = restore(path, first, STACKED, donate=True)
    assert all(array.is_deleted() for array in jax.tree.leaves(first))
    assert [a.format for a in jax.tree.leaves(second)] == [
        a.format for a in jax.tree.leaves(shapes)
    ]
    assert_ids_keep_their_vectors(second, STACKED)
    with pytest.raises(SpecError, match="donated or deleted"):
        Restore(first, STACKED)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        (SIZES | {"users": (1023, 8)}, r'"users" has 1024 ids of dim 8 .* and 1023 of dim 8'),
        (SIZES | {"films": (9000, 7)}, r'"films" has 9000 ids of dim 6 .* of dim 7'),
        (SIZES | {"towns": (5, 2)}, 'no table "towns"'),
        ({"users": SIZES["users"]}, 'table "days" .* partial_restore=True'),
    ],
    ids=["smaller", "wider", "added", "removed"],
)
def test_tables_that_do_not_agree(saved, sizes, message):
    plan = plan_for("v5e-1", sizes)
    tree = tree_of(plan, filled=False)
    with pytest.raises((SpecError, ShapeError), match=message):
        restore(saved, tree, plan, donate=True)
    if len(sizes) == 1:
        assert_ids_keep_their_vectors(restore(saved, tree, plan, partial_restore=True), plan)
    assert not any(array.is_deleted() for array in jax.tree.leaves(tree))


@pytest.mark.parametrize("harm", ["flipped", "cut", "lost"])
def test_damage_to_any_file_is_an_error(tmp_path, harm):
    plan, random = plan_for("v6e-1", {"users": SIZES["users"]}), np.random.default_rng(0)
    tree = {"tables": tree_of(plan), "zeros": np.zeros(9), "step": 5}
    path = save(tmp_path / "0", tree, plan)
    files = [*path.glob("*/*"), path / "tpuinput.json"]
    assert len(files) == 4
    for file in sorted(files):
        whole = file.read_bytes()
        for at in [*random.integers(len(whole), size=5), len(whole) - 1][
            -6 * (harm != "lost") - 1 :
        ]:
            flipped = whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :]
            file.write_bytes(flipped if harm == "flipped" else whole[:at])
            if harm == "lost":
                file.unlink()
            with pytest.raises(BatchError, match="is damaged"):
                restore(path, tree, plan)
        file.write_bytes(whole)


def test_a_later_format_is_refused(tmp_path, monkeypatch):
    plan = plan_for("v6e-1", {"days": SIZES["days"]})
    with monkeypatch.context() as patch:
        patch.setattr(manifest, "FORMAT_VERSION", manifest.FORMAT_VERSION + 1)
        save(tmp_path / "0", tree_of(plan), plan)
    with pytest.raises(SpecError, match="Upgrade tpuinput"):
        restore(tmp_path / "0", tree_of(plan), plan)


def test_a_plain_orbax_checkpoint_is_refused_until_it_is_saved_again(tmp_path):
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(0, args=ocp.args.Composite(params=ocp.args.StandardSave(tree_of(STACKED))))
    parts = ocp.args.Composite(params=Restore(tree_of(STACKED), STACKED))
    with pytest.raises(SpecError, match="plain Orbax checkpoint"):
        ocp.CheckpointManager(tmp_path).restore(0, args=parts)
    with ocp.PyTreeCheckpointer() as reader:  # As in the guide.
        shapes = reader.metadata(tmp_path / "0/params").item_metadata.tree
        as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), shapes)
        plain = reader.restore(tmp_path / "0/params", restore_args=as_numpy)
    plan = PLANS["larger"]
    tree = restore(save(tmp_path / "new", plain, STACKED), tree_of(plan, filled=False), plan)
    assert_ids_keep_their_vectors(tree, plan)


def test_the_released_format_opens(tmp_path):
    """It was saved for v6e-4, with `days` replicated and the others in one stack."""
    path = shutil.copytree(ROOT / "tests/released/jax_tables_v1", tmp_path / "moved")
    plan = plan_for("v5p-16", {"users": (1024, 8), "films": (90, 6), "days": (7, 3)})
    others = {"step": 0, "key": jax.random.key(0), "bias": np.zeros(3, "bfloat16")}
    tree = restore(path, {"tables": tree_of(plan, filled=False), **others}, plan)
    assert_ids_keep_their_vectors(tree["tables"], plan)
    assert (tree["step"], tree["key"], tree["bias"].tolist()) == (7, jax.random.key(3), [0, 1, 2])
