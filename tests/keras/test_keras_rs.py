import keras
import keras_rs
import numpy as np
import pytest
import tensorflow as tf
from keras_rs.src.layers.embedding.tensorflow import config_conversion

import tpuinput.tf
from tests import tf_devices
from tests.keras.cases import FEATURES, assert_looked_up, rows_of
from tests.keras.tpus import scope_of
from tpuinput import FeatureSpec, Limits, Plan, SpecError, TableSpec, Topology
from tpuinput.keras import to_keras_rs_configs

PLAN = Plan(FEATURES, Topology(1, 8), global_batch_size=16)


def dataset_of(rows):
    movie = {key: tf.ragged.constant(ids) for key, ids in rows["movie"].items()}
    dataset = tf.data.Dataset.from_tensors({"user": rows["user"], "movie": movie})

    def by_position(*nests):
        for nest in nests:
            nest["movie"]["recent"] = nest["movie"]["recent"][..., None]
        return nests

    return dataset.apply(tpuinput.tf.clean(FEATURES, dense=True)).map(by_position)


def test_the_real_layer_on_8_replicas_looks_up_and_trains():
    strategy, rows = tf_devices.mirrored(), rows_of(16)
    batch = next(iter(tpuinput.tf.distribute(dataset_of(rows), strategy, global_batch_size=16)))
    with strategy.scope():
        layer = keras_rs.layers.DistributedEmbedding(to_keras_rs_configs(PLAN))
        optimizer = keras.optimizers.SGD(0.1)

    def step(ids, weights):
        with tf.GradientTape() as tape:
            vectors = layer(ids, weights)
            loss = tf.add_n([tf.reduce_sum(vector) for vector in tf.nest.flatten(vectors)])
        optimizer.apply(tape.gradient(loss, layer.trainable_weights), layer.trainable_weights)
        return vectors

    with strategy.scope():
        layer(*dataset_of(rows).get_single_element())
    before = {name: table.numpy() for name, table in layer.get_embedding_tables().items()}
    vectors = tf.function(lambda: strategy.run(step, batch))()
    vectors = tf.nest.map_structure(lambda vector: strategy.gather(vector, axis=0), vectors)
    assert_looked_up(vectors, before, rows)
    assert len(layer.trainable_weights) == 2
    for name, table in layer.get_embedding_tables().items():
        assert not np.allclose(table.numpy(), before[name])


def test_shapes_are_global_and_keras_rs_turns_them_into_tensorflows():
    configs = to_keras_rs_configs(PLAN)
    shapes = [(c.name, c.input_shape, c.output_shape) for c in keras.tree.flatten(configs)]
    assert shapes == [
        ("movie/history", (16, 3), (16, 3)),
        ("movie/recent", (16, 4, 1), (16, 4, 3)),
        ("user", (16, None), (16, 4)),
    ]
    ours = tf.nest.flatten(tpuinput.tf.to_feature_configs(PLAN))
    for config, expected in zip(keras.tree.flatten(configs), ours, strict=True):
        theirs = config_conversion.keras_to_tf_tpu_feature_config(config, {}, 8)
        assert theirs.output_shape == expected.output_shape
        assert expected.output_shape[0] == 2


def test_tables_get_their_stacks_limits_and_their_own_settings():
    features = [FeatureSpec(TableSpec(name, 64, 8)) for name in "abc"]
    plan = Plan(
        features,
        Topology.from_name("v5p-8"),
        global_batch_size=64,
        stacking={"ab": ["a", "b"]},
        limits={"ab": Limits(40, 24)},
    )
    tables = [c.table for c in to_keras_rs_configs(plan, optimizer={"c": "sgd"}, placement="auto")]
    found = [(t.max_ids_per_partition, t.max_unique_ids_per_partition, t.optimizer) for t in tables]
    assert found == [(40, 24, "adam"), (40, 24, "adam"), (256, 256, "sgd")]


@pytest.mark.parametrize(
    ("plan", "keywords", "message"),
    [
        (FEATURES, {}, "plan must be a Plan"),
        (PLAN, {"optimizer": {"user": "sgd"}}, 'Did you mean "users"'),
        (PLAN, {"placement": "tpu"}, "placement must be one of"),
    ],
)
def test_refusals(plan, keywords, message):
    with pytest.raises(SpecError, match=message):
        to_keras_rs_configs(plan, **keywords)


@pytest.mark.parametrize("stacking", ["auto", [["a", "b"]]])
def test_tensorflow_gets_the_limits_of_our_configs_alone(stacking):
    features = {name: FeatureSpec(TableSpec(name, 64, 8)) for name in "ab"}
    options = {"stacking": {"s": ["a", "b"]}, "limits": {"s": Limits(400, 300)}}
    configs = to_keras_rs_configs(
        Plan(features, Topology(1, 4, 4), global_batch_size=64, **options)
    )
    plain = {k: keras_rs.layers.FeatureConfig.from_config(configs[k].get_config()) for k in "ab"}
    with scope_of("V2"):
        ours = keras_rs.layers.DistributedEmbedding(configs, table_stacking=stacking)._tpu_embedding
        theirs = keras_rs.layers.DistributedEmbedding(plain)._tpu_embedding
        ours.build(), theirs.build()
    assert ours._table_to_max_ids_per_sparse_core == {"a": 400, "b": 400}
    assert ours._table_to_max_unique_ids_per_sparse_core == {"a": 300, "b": 300}
    assert set(theirs._table_to_max_ids_per_sparse_core.values()) == {256}
