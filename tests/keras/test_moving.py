"""Checkpoints that move between a CPU and SparseCores, slices and stackings."""

import functools

import numpy as np
import pytest
import tensorflow as tf

from tests import tf_devices
from tests.keras.tpus import on_sparsecores, scope_of
from tpuinput import FeatureSpec, Limits, Plan, SpecError, TableSpec, Topology
from tpuinput.keras import TPUEmbedding

TABLES = [TableSpec("users", 150, 3), TableSpec("items", 41, 5), TableSpec("a/b", 9, 12)]
FEATURES = [FeatureSpec(table) for table in TABLES]
SHAPES = [(8,)] * 3


def plan_for(cores, sparsecores, stacking):
    topology = Topology(1, cores, sparsecores)
    stacks = Plan(FEATURES, topology, global_batch_size=8 * cores, stacking=stacking).stacks
    limits = dict.fromkeys(stacks, Limits(8, 8))
    return Plan(FEATURES, topology, global_batch_size=8 * cores, stacking=stacking, limits=limits)


PLACES = {
    "cpu": (lambda: tf.distribute.get_strategy().scope(), {}),
    "mirrored": (lambda: tf_devices.mirrored(2).scope(), {}),
    "no hardware": (lambda: scope_of("UNSUPPORTED"), {}),
    "enqueue": (lambda: scope_of("V2"), {}),
    "limits": (lambda: scope_of("V2"), {"limits": {t.name: Limits(8, 8) for t in TABLES}}),
    "plan": (lambda: scope_of("V2"), {"plan": plan_for(4, 4, {"s": ["users", "items"]})}),
    "small slice": (lambda: scope_of("V2", 2, 2), {"plan": plan_for(2, 2, None)}),
}


class Model(tf.keras.Model):
    def __init__(self, features=FEATURES, **options):
        super().__init__()
        self.updater = tf.keras.optimizers.legacy.Adagrad()
        self.embedding = TPUEmbedding(features, self.updater, **options)
        self.bias = tf.Variable(tf.random.normal([]))

    def state(self):
        tables = self.embedding.embedding_tables
        if hasattr(self.embedding._embedding, "layouts"):
            slots = (on_sparsecores(self.embedding, s) for s in ("parameters", "accumulators"))
            return [*slots, self.bias.numpy()]
        slots = {
            name: self.updater.get_slot(t, "accumulator").numpy() for name, t in tables.items()
        }
        return [{name: table.numpy() for name, table in tables.items()}, slots, self.bias.numpy()]


def saved_in(place, folder):
    """Returns a checkpoint whose tables and slots are all random, and those values."""
    scope, options = PLACES[place]
    with scope():
        model = Model(**options)
        model.embedding.build(SHAPES)
    for slots in model.embedding._embedding._tpu_embedding._variables.values():
        for variable in slots.values():
            values = tf.random.uniform(variable.shape)
            for part in getattr(variable, "values", [variable]):
                part.assign(values if part.shape == values.shape else tf.random.uniform(part.shape))
    return tf.train.Checkpoint(model=model).write(str(folder / "saved")), model.state()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda place: saved_in(place, tmp_path_factory.mktemp("saved")))


@pytest.mark.parametrize("built_first", [True, False])
@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("cpu", "plan"),
        ("cpu", "enqueue"),
        ("no hardware", "small slice"),
        ("plan", "cpu"),
        ("plan", "mirrored"),
        ("plan", "plan"),
        ("plan", "small slice"),
        ("enqueue", "no hardware"),
        ("enqueue", "limits"),
        ("limits", "enqueue"),
        ("enqueue", "enqueue"),
        ("enqueue", "plan"),
    ],
)
def test_the_tables_and_the_optimizers_state_arrive(saved, source, target, built_first):
    path, expected = saved(source)
    scope, options = PLACES[target]
    with scope():
        model = Model(initializer="ones", **options)
        if built_first:
            model.embedding.build(SHAPES)
        tf.train.Checkpoint(model=model).read(path).expect_partial()
        model.embedding.build(SHAPES)
    np.testing.assert_equal(model.state(), expected)


def test_a_table_of_another_size_is_refused(saved):
    model = Model([*FEATURES[1:], FeatureSpec(TableSpec("users", 151, 3))])
    model.embedding.build(SHAPES)
    with pytest.raises(SpecError, match=r'"users" is \[150, 3\] in the checkpoint, and \[151, 3\]'):
        tf.train.Checkpoint(model=model).read(saved("plan")[0]).expect_partial()


SHOPS = FeatureSpec(TableSpec("shops", 7, 3))


@pytest.mark.parametrize("source", ["cpu", "plan"])
@pytest.mark.parametrize("built_first", [True, False])
@pytest.mark.parametrize("features", [[*FEATURES[1:], SHOPS], [SHOPS] * 3])
def test_a_checkpoint_that_lacks_a_table_is_refused(saved, source, built_first, features):
    model = Model(features)
    if built_first:
        model.embedding.build(SHAPES)
    with pytest.raises(SpecError, match='has no table "shops"'):
        tf.train.Checkpoint(model=model).read(saved(source)[0]).expect_partial()


@pytest.mark.parametrize(("source", "target"), [("plan", "cpu"), ("cpu", "enqueue")])
def test_a_warm_start_skips_only_the_tables_that_are_named_as_new(saved, source, target):
    path, (expected, *_) = saved(source)
    with PLACES[target][0]():
        model = Model([*FEATURES[1:], SHOPS], initializer="ones")
        model.embedding.build(SHAPES)
    with pytest.raises(SpecError, match=r"new_tables=\['shops'\]"):
        model.embedding.warm_start(path)
    with pytest.raises(SpecError, match="new_tables must list"):
        model.embedding.warm_start(path, new_tables=["shop"])
    model.embedding.warm_start(path, new_tables=["shops"])
    kept = {name: expected[name] for name in ("items", "a/b")}
    np.testing.assert_equal(model.state()[0], kept | {"shops": np.ones((7, 3))})


def test_a_checkpoint_of_recommenders_own_layer_is_restored(tmp_path):
    import tensorflow_recommenders as tfrs

    library = tf.tpu.experimental.embedding
    table = library.TableConfig(7, 3, tf.random_normal_initializer(), name="shops")
    theirs = tfrs.layers.embedding.TPUEmbedding(library.FeatureConfig(table), library.SGD())
    expected = theirs(tf.range(7))
    path = tf.train.Checkpoint(layer=theirs).write(str(tmp_path / "theirs"))
    ours = TPUEmbedding(SHOPS, None)
    tf.train.Checkpoint(layer=ours).read(path).expect_partial()
    np.testing.assert_array_equal(ours(np.arange(7)), expected)


@pytest.mark.parametrize("names", ["ac", "ba", "abc"])
def test_a_weights_file_of_other_tables_of_the_same_shape_is_refused(names, tmp_path):
    def model_of(names):
        ids = [tf.keras.Input((), batch_size=4, dtype="int32") for _ in names]
        layer = TPUEmbedding([FeatureSpec(TableSpec(name, 5, 2)) for name in names], None)
        return tf.keras.Model(ids, layer(ids))

    model_of("ab").save_weights(tmp_path / "model.weights.h5")
    with pytest.raises(SpecError, match="The file has the tables"):
        model_of(names).load_weights(tmp_path / "model.weights.h5")
