"""`distribute(plan=)` into `TPUEmbedding(plan=)`, on CPUs."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import tpuinput
from tests import tf_devices
from tests.keras.cases import FEATURES, assert_looked_up, plain_lookup, rows_of
from tests.keras.test_layer import ragged
from tests.tf.sparsecore.jobs import job_and_dataset
from tpuinput import FeatureSpec, Limits, Plan, ShapeError, SpecError, TableSpec, Topology
from tpuinput.keras import TPUEmbedding
from tpuinput.tf import clean, distribute

LIMITS = {"users": Limits(16, 16), "movies": Limits(48, 24)}
PLAN = Plan(FEATURES, Topology(2, 2, 2), global_batch_size=16, limits=LIMITS)
ITEMS = FeatureSpec(TableSpec("items", 100, 2, "sum"))


def tensors(rows):
    movie = {key: ragged(value) for key, value in rows["movie"].items()}
    return {"user": np.array(rows["user"]), "movie": movie}


def steps_of(element, plan=PLAN, strategy=None, **options):
    dataset = tf.data.Dataset.from_tensors(element)
    return distribute(
        dataset, strategy, global_batch_size=plan.global_batch_size, plan=plan, **options
    )


def plan_of(features, **options):
    options = {"limits": {"items": Limits(8, 8)}} | options
    return Plan(features, Topology(1, 2, 2), global_batch_size=4, **options)


@pytest.mark.parametrize("seed", [0, 1, 2, 3, 5, 11, 13, 15])
def test_random_jobs_give_the_vectors_of_the_definition(seed):
    plan, rows, weights, dataset = job_and_dataset(seed)
    hosts = plan.topology.num_hosts
    whole = tf.nest.map_structure(
        lambda rows: tf.tile(rows, [hosts, 1]), dataset.get_single_element()
    )
    dataset = tf.data.Dataset.from_tensors(whole)
    (step,) = distribute(dataset, None, global_batch_size=plan.global_batch_size, plan=plan)
    # Seed 15 has a huge table, for which the default initializer is slow.
    names = sorted({spec.table.name for spec in plan.features.values()})
    uniform = {name: tf.keras.initializers.RandomUniform(-1, 1, n) for n, name in enumerate(names)}
    layer = TPUEmbedding(plan.features, None, plan=plan, initializer=uniform)
    vectors = layer(*step["features"]) if weights else layer(step["features"])
    tables = {name: table.numpy() for name, table in layer.embedding_tables.items()}
    for path, spec in plan.features.items():
        expected = plain_lookup(spec, tables[spec.table.name], rows[path], weights.get(path))
        np.testing.assert_allclose(vectors[path], np.concatenate([expected] * hosts), atol=1e-4)


def trained_tables(plan, replicas):
    rows = rows_of(40)
    data = tf.data.Dataset.from_tensor_slices(tensors(rows) | {"label": np.arange(40.0) / 40})

    class Model(tf.keras.Model):
        def __init__(self, plan):
            super().__init__()
            first = tf.keras.initializers.RandomNormal(seed=1)
            self.embedding = TPUEmbedding(
                FEATURES, None, plan=plan, cleaned=True, initializer=first
            )

        def train_step(self, element):
            batch, mask = element
            with tf.GradientTape() as tape:
                vectors = tf.nest.flatten(self.embedding({key: batch[key] for key in FEATURES}))
                score = sum(tf.reduce_sum(tf.reshape(v, [mask.shape[0], -1]), 1) for v in vectors)
                errors = (score - tf.cast(batch["label"], tf.float32)) * tf.cast(mask, tf.float32)
                loss = tf.reduce_sum(errors**2) / 16
            self.optimizer.minimize(loss, self.trainable_variables, tape=tape)
            return {"loss": loss}

    strategy = tf_devices.mirrored(replicas)
    with strategy.scope():
        model = Model(plan)
        model.compile(tf.keras.optimizers.legacy.Adagrad(0.1))
    batches = data.batch(16).apply(clean(FEATURES)).repeat()
    steps = distribute(batches, strategy, global_batch_size=16, remainder="pad", plan=plan)
    model.fit(steps, epochs=2, steps_per_epoch=3, verbose=0)
    return model.embedding.embedding_tables


@pytest.fixture(scope="module")
def plain():
    """The tables after training with no plan."""
    return trained_tables(None, 1)


@pytest.mark.parametrize("replicas", [2, 4])
def test_two_changed_lines_train_a_keras_model_to_the_same_weights(plain, replicas):
    packed = trained_tables(PLAN, replicas)
    for name, table in plain.items():
        np.testing.assert_allclose(packed[name], table, atol=1e-6)
        assert not np.allclose(table, tf.keras.initializers.RandomNormal(seed=1)(table.shape))


def test_a_split_step_loses_no_id():
    ids = np.arange(100).reshape(4, 25)
    plan = plan_of(ITEMS, limits={"items": Limits(4, 4)}, on_overflow="split", layout="contiguous")
    (step,), layer = steps_of(ids, plan), TPUEmbedding(ITEMS, None, plan=plan)
    assert next(iter(step.values()))[0, 0] == tpuinput.pack(plan, ids).num_minibatches > 1
    np.testing.assert_allclose(
        layer(step), layer.embedding_tables["items"].numpy()[ids].sum(1), atol=1e-5
    )


def test_ids_that_were_cleaned_are_not_cleaned_twice():
    spec = dataclasses.replace(ITEMS, on_invalid="mod", padding_id=0)
    plan, ids = plan_of(spec), tf.data.Dataset.from_tensors([[100], [0], [1], [101]])
    (step,) = distribute(ids.apply(clean(spec)), None, global_batch_size=4, plan=plan, cleaned=True)
    layer = TPUEmbedding(spec, None, plan=plan, cleaned=True)
    vectors, table = layer(step), layer.embedding_tables["items"].numpy()
    np.testing.assert_allclose(vectors, [table[0], [0, 0], table[1], table[1]])
    with pytest.raises(SpecError, match="the same plan= and cleaned="):
        TPUEmbedding(spec, None, plan=plan)(step)


def test_masks_leave_rows_out():
    plan, mask = plan_of(ITEMS), np.array([True, False, True, True])
    layer = TPUEmbedding(ITEMS, None, plan=plan)
    (beside,) = steps_of({"features": [1, 999, 3, 4], "mask": mask}, plan)
    ((paired, _),) = steps_of(([1, 999, 3, 4], mask), plan, masked=True)
    for step in (beside["features"], paired):
        assert layer(step).numpy().any(axis=1).tolist() == mask.tolist()


def test_a_layer_with_a_plan_still_serves_ids_and_saves(tmp_path):
    layer, rows = TPUEmbedding(FEATURES, None, plan=PLAN), rows_of(16)
    (step,) = steps_of(tensors(rows))
    assert_looked_up(layer(step), layer.embedding_tables, rows)
    assert_looked_up(layer(rows_of(3), serving=True), layer.embedding_tables, rows_of(3))
    assert layer.plan == PLAN

    module = tf.Module()
    module.layer, specs = layer, tf.nest.map_structure(tf.type_spec_from_value, tensors(rows))
    module.serve = tf.function(lambda ids: layer(ids, serving=True), input_signature=[specs])
    tf.saved_model.save(module, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    assert_looked_up(loaded.serve(tensors(rows)), layer.embedding_tables, rows)


def test_a_saved_layer_of_format_2_takes_the_same_buffers():
    saved = json.loads(Path(__file__).with_name("saved_layer_v2.json").read_text())
    assert TPUEmbedding(FEATURES, "adagrad", plan=PLAN, name="saved").get_config() == saved
    layer, rows = TPUEmbedding.from_config(saved), rows_of(16)
    (step,) = steps_of(tensors(rows))
    assert_looked_up(layer(step), layer.embedding_tables, rows)


def test_what_does_not_fit_together_is_refused():
    plan = plan_of(ITEMS)
    (step,) = steps_of([1, 2, 3, 4], plan)
    with pytest.raises(SpecError, match="the layer has no plan"):
        TPUEmbedding(ITEMS, None)(step)
    with pytest.raises(SpecError, match="not packed for this layer"):
        TPUEmbedding(ITEMS, None, plan=plan_of(ITEMS, limits={"items": Limits(8, 7)}))(step)
    with pytest.raises(SpecError, match="weights come too late"):
        TPUEmbedding(ITEMS, None, plan=plan)(step, tf.ones([4]))
    with pytest.raises(SpecError, match="other features"):
        TPUEmbedding(FEATURES, None, plan=plan)
    with pytest.raises(SpecError, match="has no limits"):
        steps_of([1, 2, 3, 4], plan_of(ITEMS, limits=None))
    with pytest.raises(SpecError, match="2 cores do not divide over this strategy's 4"):
        steps_of([1, 2, 3, 4], plan, tf_devices.mirrored(4))
    with pytest.raises(ShapeError, match="the plan's is 4"):
        distribute(tf.data.Dataset.range(8).batch(8), None, global_batch_size=8, plan=plan)
