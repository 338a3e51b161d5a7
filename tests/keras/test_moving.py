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


def test_a_table_of_another_size_is_refused_and_a_new_one_is_named(saved):
    path, _ = saved("plan")

    def restore(table):
        model = Model([*FEATURES[1:], FeatureSpec(table)])
        model.embedding.build(SHAPES)
        tf.train.Checkpoint(model=model).read(path).expect_partial()

    with pytest.raises(SpecError, match=r'"users" is \[150, 3\] in the checkpoint, and \[151, 3\]'):
        restore(TableSpec("users", 151, 3))
    with pytest.warns(UserWarning, match='has no "shops"'):
        restore(TableSpec("shops", 7, 3))
