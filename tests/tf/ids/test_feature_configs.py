import numpy as np
import pytest
import tensorflow as tf

from tests import tf_devices
from tpuinput import FeatureSpec, Plan, SpecError, TableSpec
from tpuinput.tf import from_feature_configs, to_feature_configs, topology_of

embedding = tf.tpu.experimental.embedding
MOVIES = TableSpec("movies", 100, 8, "sqrtn")
FEATURES = {
    "movie": FeatureSpec(MOVIES),
    "user": [
        FeatureSpec(TableSpec("users", 10, 4)),
        FeatureSpec(MOVIES, max_length=5, sequence=True),
    ],
}


@pytest.fixture(scope="module")
def plan():
    return Plan(FEATURES, topology_of(tf_devices.mirrored()), global_batch_size=32)


def test_shapes_are_per_replica_and_tables_stay_shared(plan):
    configs = to_feature_configs(plan)
    movie, (user, history) = configs["movie"], configs["user"]
    assert movie.table is history.table is not user.table
    assert (movie.table.vocabulary_size, movie.table.dim, movie.table.combiner) == (100, 8, "sqrtn")
    assert (movie.output_shape, history.output_shape) == ([4], [4, 5])
    assert (history.name, history.max_sequence_length) == ("user/1", 5)
    assert len(embedding.TPUEmbeddingForServing(configs, None).embedding_tables) == 2
    assert from_feature_configs(configs) == FEATURES


def test_initializers_and_optimizers(plan):
    sgd, zeros = embedding.SGD(), tf.zeros_initializer()
    configs = to_feature_configs(plan, initializer=zeros, optimizer={"users": sgd})
    movies, users = configs["movie"].table, configs["user"][0].table
    assert movies.initializer is users.initializer is zeros
    assert (movies.optimizer, users.optimizer) == (None, sgd)
    with pytest.raises(SpecError, match='Did you mean "users"'):
        to_feature_configs(plan, optimizer={"user": sgd})
    with pytest.raises(SpecError, match="must be a Plan"):
        to_feature_configs(FEATURES)


def config(name=None, **options):
    return embedding.FeatureConfig(embedding.TableConfig(10, 4, name=name), **options)


def with_table(**settings):
    return embedding.FeatureConfig(embedding.TableConfig(10, 4, **settings))


def test_tables_that_look_alike_stay_apart():
    specs = from_feature_configs([config(), config("table_0"), config(max_sequence_length=3)])
    assert [spec.table.name for spec in specs] == ["table_1", "table_0", "table_2"]
    assert (specs[2].sequence, specs[2].max_length) == (True, 3)
    with pytest.raises(SpecError, match='"a" and "b" use different TableConfigs'):
        from_feature_configs({"a": config("same"), "b": config("same")})


def test_configs_with_no_equivalent():
    for wrong, words in [
        ({"a": config(output_shape=[2, 3, 4])}, '"a" has output_shape'),
        ({"a": MOVIES}, '"a" must be a FeatureConfig'),
        ({}, "no configs"),
        (with_table(initializer=tf.ones_initializer()), "has an initializer.*settings=settings"),
        (with_table(optimizer=embedding.SGD()), "has an optimizer.*settings=settings"),
        (with_table(quantization_config=embedding.QuantizationConfig(4, 0, 1)), "quantization"),
    ]:
        with pytest.raises(SpecError, match=words):
            from_feature_configs(wrong)


def test_settings_reach_to_feature_configs():
    ones, fast, slow = tf.ones_initializer(), embedding.SGD(1.0), embedding.SGD(0.25)
    configs = [with_table(initializer=ones, optimizer=fast), with_table()]
    features = from_feature_configs(configs, settings=(settings := {"optimizer": slow}))
    plan = Plan(features, topology_of(), global_batch_size=4)
    first, second = (one.table for one in to_feature_configs(plan, **settings))
    assert (first.initializer, first.optimizer, second.optimizer) == (ones, fast, slow)
    assert second.initializer.get_config() == configs[1].table.initializer.get_config()


def test_settings_reach_the_layer():
    pytest.importorskip("tf_keras")
    from tpuinput.keras import TPUEmbedding

    configs = {
        "a": with_table(initializer=tf.ones_initializer(), optimizer=embedding.SGD(1.0), name="a"),
        "b": with_table(initializer=tf.zeros_initializer(), name="b"),
    }
    features = from_feature_configs(configs, settings=(settings := {}))
    with pytest.raises(SpecError, match='optimizer leaves out "b"'):
        TPUEmbedding(features, **settings)

    slow = embedding.SGD(0.25)
    features = from_feature_configs(configs, settings=(settings := {"optimizer": slow}))
    layer = TPUEmbedding(features, **settings)
    vectors = layer({"a": np.array([3]), "b": np.array([3])})
    assert [vectors[name].numpy().tolist() for name in "ab"] == [[[1] * 4], [[0] * 4]]
    assert [layer._settings.optimizers[name].learning_rate for name in "ab"] == [1.0, 0.25]
