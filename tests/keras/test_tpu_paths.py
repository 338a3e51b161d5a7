"""The layer under TensorFlow's real classes, for each kind of TPU, as far as the TPU bridge."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf

import tpuinput
import tpuinput.tf
from tests.keras.cases import FEATURES, MOVIES, assert_looked_up, rows_of
from tests.keras.test_layer import ragged
from tests.keras.tpus import on_sparsecores, program_of, scope_of, traced
from tests.tf.sparsecore.test_packing import activations
from tpuinput import FeatureSpec, Limits, Plan, ShapeError, SpecError, TableSpec, Topology, to_ids
from tpuinput.keras import TPUEmbedding
from tpuinput.tf._sparsecore import planned

SHAPES = {"user": (4,), "movie": {"history": (4, None), "recent": (4, None)}}
LIMITS = {"users": Limits(16, 8), "movies": Limits(48, 24)}
PLAN = Plan(FEATURES, Topology(1, 4, 4), global_batch_size=16, limits=LIMITS)
LEGACY = tf.keras.optimizers.legacy


def clean_tensors(rows):
    ids = to_ids(FEATURES, rows)
    movie = {key: ragged(value.tolist(), tf.int32) for key, value in ids["movie"].items()}
    return {"user": tf.constant(ids["user"].values), "movie": movie}


def attributes(step, op, name):
    functions = step.graph.as_graph_def().library.function
    nodes = [*step.graph.as_graph_def().node, *(n for f in functions for n in f.node_def)]
    return [node.attr[name].i for node in nodes if node.op == op]


@pytest.mark.parametrize(
    ("hardware", "plan", "operation"),
    [
        ("UNSUPPORTED", None, "GatherV2"),
        ("V1", None, "XlaSendTPUEmbeddingGradients"),
        ("V2", None, "XlaSparseDenseMatmulGradWithAdagradAndStaticBufferSize"),
        ("V2", PLAN, "XlaSparseDenseMatmulGradWithAdagradAndStaticBufferSize"),
    ],
    ids=["no hardware", "older engine", "enqueue", "buffers"],
)
def test_a_step_with_a_sequence_has_no_round_trip_and_no_unbounded_shape(hardware, plan, operation):
    with scope_of(hardware) as strategy:
        layer = TPUEmbedding(FEATURES, LEGACY.Adagrad(), cleaned=True, plan=plan)
        layer.build(SHAPES)
    program = program_of(strategy, layer, clean_tensors(rows_of(16)), 16, plan=plan, cleaned=True)
    assert operation in program.operations
    assert (program.round_trips, program.unbounded) == (0, [])
    assert ("ConvertToListOfSparseCoreCooTensors" in program.text) == (
        hardware == "V2" and not plan
    )


def test_the_bridge_shows_a_round_trip_and_an_unbounded_shape():
    class Wasteful(tf.keras.layers.Layer):
        def call(self, ids):
            return (
                tf.compat.v1.tpu.outside_compilation(tf.sin, tf.cast(ids.values, tf.float32) * 2)
                * 2
            )

    with scope_of("UNSUPPORTED") as strategy:
        layer = Wasteful()
    program = program_of(strategy, layer, ragged([[1], [], [2, 3], [4]]), 4)
    assert program.round_trips and program.unbounded


@pytest.mark.parametrize(
    ("optimizer", "update"),
    [
        (LEGACY.Ftrl(), "Ftrl"),
        (LEGACY.Adam(), "Adam"),
        (LEGACY.SGD(), "Sgd"),
        ("adagrad", "Adagrad"),
        ("adagrad_momentum", "AdagradMomentum"),
    ],
)
def test_each_optimizer_updates_tables_under_the_plans_limits(optimizer, update):
    with scope_of("V2") as strategy:
        layer = TPUEmbedding(FEATURES, optimizer, plan=PLAN)  # It is built at its first call.
    step = traced(strategy, layer, clean_tensors(rows_of(16)), 16, plan=PLAN)
    op = f"XlaSparseDenseMatmulGradWith{update}AndStaticBufferSize"
    assert sorted(attributes(step, op, "max_ids_per_sparse_core")) == [16, 48]
    assert sorted(attributes(step, op, "max_unique_ids_per_sparse_core")) == [8, 24]


def test_the_buffers_point_at_the_right_rows_of_a_stack_that_is_not_in_name_order():
    tables = [TableSpec(name, rows, 3, "sum") for name, rows in (("z", 200), ("a", 30), ("m", 70))]
    features = {t.name: FeatureSpec(t, max_length=3, sequence=t.name == "a") for t in tables}
    random = np.random.default_rng(0)
    batch = {t.name: random.integers(t.vocabulary_size, size=(16, 3)) for t in tables}
    plan = Plan(
        features, Topology(1, 4, 2), global_batch_size=16, stacking={"all": ["z", "a", "m"]}
    )
    plan = tpuinput.fit_limits(plan, [batch], headroom=0)  # No other rotation is sure to fit.
    with scope_of("V2", sparsecores=2) as strategy:
        layer = TPUEmbedding(features, "sgd", plan=plan, initializer="random_normal")
        layer.build(dict.fromkeys(features))
    dataset = tf.data.Dataset.from_tensors(batch)
    (step,) = tpuinput.tf.distribute(dataset, strategy, global_batch_size=16, plan=plan)
    blocks, values = step["a"][planned.key_of(plan, False)], on_sparsecores(layer)
    form, embedding = planned.format_of(plan, 1, False), layer._embedding._tpu_embedding
    cores = [activations(embedding, plan, form.for_dequeue(one), values) for one in blocks.values]
    for name, ids in batch.items():
        expected = values[name][ids] if name == "a" else values[name][ids].sum(axis=1)
        np.testing.assert_allclose(np.concatenate([c[name] for c in cores]), expected, atol=1e-6)


@pytest.mark.parametrize("plan", [None, PLAN], ids=["enqueue", "buffers"])
def test_a_seeded_initializer_gives_the_rows_that_it_gives_on_a_cpu(plan):
    def initializer():
        return tf.keras.initializers.RandomNormal(seed=7)

    with scope_of("V2"):
        layer = TPUEmbedding(FEATURES, "sgd", cleaned=True, plan=plan, initializer=initializer())
        layer.build(SHAPES)
    for table in on_sparsecores(layer).values():
        np.testing.assert_array_equal(table, initializer()(table.shape))
        assert len(np.unique(table, axis=0)) == len(table)


def test_enqueue_gets_room_for_more_than_64_ids_a_row():
    features, rows = FeatureSpec(TableSpec("items", 5000, 8)), np.arange(16 * 200).reshape(16, 200)
    limits = tpuinput.fit_limits(Plan(features, PLAN.topology, global_batch_size=16), [rows]).limits
    with scope_of("V2") as strategy:
        layer = TPUEmbedding(features, "sgd", limits=limits)
    step = traced(strategy, layer, tf.RaggedTensor.from_tensor(rows), 16)
    (room,) = attributes(
        step, "ConvertToSparseCoreCsrWrappedCooTensor", "max_ids_per_chip_per_sample"
    )
    assert (
        limits["items"].buffer_size_per_core <= 4 * room < 2 * limits["items"].buffer_size_per_core
    )


def test_limits_without_a_plan_go_by_table():
    with scope_of("V2") as strategy:
        layer = TPUEmbedding(FEATURES, "sgd", cleaned=True, limits=LIMITS)
    step = traced(strategy, layer, clean_tensors(rows_of(16)), 16)
    op = "XlaSparseDenseMatmulWithStaticBufferSize"
    assert sorted(attributes(step, op, "max_ids_per_sparse_core")) == [16, 48]
    assert layer.embedding_tables.keys() == LIMITS.keys()


def test_a_sequence_is_enqueued_as_a_row_for_each_position():
    from tpuinput.keras._legacy.inputs import _row_a_position

    ids, weights = _row_a_position(3, ragged([[5, 6], []]), ragged([[1, 2], []], tf.float32))
    assert ids.to_list() == [[5], [6], [], [], [], []]
    assert weights.to_list() == [[1], [2], [], [], [], []]


def test_a_tpu_without_embedding_hardware_follows_the_rules():
    with scope_of("UNSUPPORTED"):
        layer, rows = TPUEmbedding(FEATURES, None, cleaned=True), rows_of(4)
        assert_looked_up(layer(clean_tensors(rows)), layer.embedding_tables, rows)
    assert len(layer.trainable_variables) == 2


def test_a_tpu_without_embedding_hardware_refuses_rows_of_any_length():
    def program(spec):
        with scope_of("UNSUPPORTED") as strategy:
            layer = TPUEmbedding(spec, None)
        return program_of(strategy, layer, ragged([[1], [], [2, 3], [4]], tf.int32), 4)

    with pytest.raises(ShapeError, match="Give the feature a max_length"):
        program(FeatureSpec(MOVIES))
    assert not program(FeatureSpec(MOVIES, max_length=2)).unbounded


def test_what_would_differ_from_a_cpu_is_refused():
    with scope_of("V2", cores=2, sparsecores=2):
        with pytest.raises(SpecError, match=r'"movie/history" has rules.*cleaned=True'):
            TPUEmbedding(FEATURES, "sgd").build(SHAPES)
        with pytest.raises(SpecError, match="has no optimizer"):
            TPUEmbedding(FEATURES, None, cleaned=True).build(SHAPES)
        with pytest.raises(
            SpecError, match=r"but this TPU is Topology\(num_hosts=1, cores_per_host=2"
        ):
            TPUEmbedding(FEATURES, "sgd", plan=PLAN).build(SHAPES)
        layer = TPUEmbedding(FeatureSpec(MOVIES), "sgd")
        with pytest.raises(ShapeError, match="2 SparseCores"):
            layer(np.arange(3))
        with pytest.raises(ShapeError, match="one unweighted id a row"):
            layer(np.ones((4, 2), int))
        with pytest.raises(SpecError, match="restore a checkpoint"):
            layer(np.arange(4), serving=True)


def test_a_stack_has_one_optimizer():
    features = [FeatureSpec(TableSpec(name, 9, 8)) for name in "ab"]
    plan = dataclasses.replace(
        PLAN, features=features, stacking="auto", limits={"a_b": Limits(8, 8)}
    )
    with scope_of("V2"), pytest.raises(SpecError, match="different optimizers"):
        TPUEmbedding(features, {"a": "sgd", "b": "adam"}, plan=plan).build([None, None])
