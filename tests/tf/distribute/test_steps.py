import numpy as np
import pytest
import tensorflow as tf

import tpuinput
from tests import tf_devices
from tests.tf.samples import all_rows, dense_rows, fake_tpu, rows, shards_of, to_list
from tpuinput import FeatureSpec, Plan, ShapeError, SpecError, TableSpec
from tpuinput.tf import batch, clean, distribute, to_feature_configs, topology_of
from tpuinput.tf._distribute.lockstep import fingerprint_of

Dataset = tf.data.Dataset
Invalid = tf.errors.InvalidArgumentError


@pytest.fixture(scope="module")
def eight():
    return tf_devices.mirrored()


@pytest.fixture(scope="module")
def two():
    return tf_devices.mirrored(2)


def upto(count):
    return list(range(1, count + 1))


def test_each_replica_gets_the_next_run_of_rows(eight):
    steps = distribute(rows(32).batch(16), eight, global_batch_size=16)
    assert isinstance(steps, tf.distribute.DistributedDataset)
    assert steps.cardinality == 2
    assert [shards_of(eight, step, 2) for step in steps] == [
        [[n, n + 1] for n in range(start, start + 16, 2)] for start in (1, 17)
    ]


def test_ten_rows_over_eight_replicas(eight):
    with pytest.raises(ShapeError, match=r"10, which does not divide over 8 replicas.*8 and 16"):
        distribute(rows(10).batch(10), eight, global_batch_size=10)
    batches = dense_rows(10).batch(8)
    with pytest.raises(Invalid, match=r"A batch has 2 rows, not 8. Set remainder=`pad`"):
        list(distribute(batches, eight, global_batch_size=8))
    dropped = distribute(batches, eight, global_batch_size=8, remainder="drop")
    assert all_rows(eight, dropped, 1) == upto(8)
    (step,) = distribute(rows(10).batch(16), eight, global_batch_size=16, remainder="pad")
    assert shards_of(eight, step, 2) == [[1, 2], [3, 4], [5, 6], [7, 8], [9, 10], [], [], []]


@pytest.mark.parametrize(("replicas", "count"), [(8, 15), (2, 3)])
def test_unshard_returns_each_row_of_a_short_last_batch_once(replicas, count):
    strategy, seen = tf_devices.mirrored(replicas), []
    batches = rows(count).batch(replicas)
    for step in distribute(batches, strategy, global_batch_size=replicas, remainder="pad"):
        shards, masks = zip(*strategy.experimental_local_results(step), strict=True)
        seen += tpuinput.unshard(shards, masks)["dense"].tolist()
    assert seen == upto(count)


@pytest.mark.parametrize(
    ("make", "make_rows"),
    [
        (tf.distribute.get_strategy, dense_rows),
        (lambda: tf.distribute.OneDeviceStrategy("/cpu:1"), rows),
        (lambda: tf_devices.mirrored(1), dense_rows),
    ],
)
def test_one_replica_gets_plain_tensors(make, make_rows):
    strategy = make()
    steps = distribute(make_rows(6).batch(4), strategy, global_batch_size=4, remainder="pad")
    assert steps.element_spec[1] == tf.TensorSpec([4], tf.bool)
    assert isinstance(next(iter(steps))[1], tf.Tensor)
    assert all_rows(strategy, steps, 4) == upto(6)


def test_a_function_gives_the_hosts_batches(two):
    def read(context):
        assert (context.num_input_pipelines, context.input_pipeline_id) == (1, 0)
        assert context.get_per_replica_batch_size(4) == 2
        return dense_rows(8).batch(4)

    assert all_rows(two, distribute(read, two, global_batch_size=4), 2) == upto(8)


def test_everything_stays_on_the_host_of_a_tpu():
    strategy = fake_tpu()
    step = next(iter(distribute(rows(8).batch(8), strategy, global_batch_size=8)))
    assert shards_of(strategy, step, 2) == [[1, 2], [3, 4], [5, 6], [7, 8]]
    for tensor in tf.nest.flatten(step, expand_composites=True):
        assert tensor.device.endswith("CPU:0")


@pytest.mark.parametrize("remainder", ["drop", "pad"])
def test_short_batches_in_mid_stream(two, remainder):
    batches = dense_rows(5).batch(4).repeat(2)
    steps = distribute(batches, two, global_batch_size=4, remainder=remainder)
    assert all_rows(two, steps, 2) == upto(5 if remainder == "pad" else 4) * 2


def test_no_data_gives_no_step(two):
    assert not list(distribute(dense_rows(0).batch(4), two, global_batch_size=4, remainder="pad"))


def test_nested_and_higher_rank_components(two):
    deep = tf.ragged.constant([[[1], []], [], [[2, 3]]], row_splits_dtype=tf.int32)
    element = {
        "deep": deep,
        "pairs": tf.ragged.constant([[[1, 2]], [], [[3, 4], [5, 6]]], ragged_rank=1),
        "even": tf.RaggedTensor.from_uniform_row_length(tf.ragged.constant([[1], []] * 3), 2),
        "rest": (tf.constant(["a", "b", "c"]), None, tf.ones([3, 2, 0])),
        "cube": deep.with_row_splits_dtype(tf.int64).to_sparse(),
    }
    steps = distribute(Dataset.from_tensors(element), two, global_batch_size=4, remainder="pad")
    (step,) = steps
    (first, _), (second, _) = two.experimental_local_results(step)
    assert first["deep"].to_list() + second["deep"].to_list() == [*deep.to_list(), []]
    assert second["deep"].row_splits.dtype == tf.int32
    assert second["pairs"].to_list() == [[[3, 4], [5, 6]], []]
    assert second["even"].to_list() == [[[1], []], [[], []]]
    assert second["even"].shape == [2, 2, None]
    assert to_list(second["rest"][0]) == [b"c", b""]
    assert second["rest"][1] is None
    assert second["rest"][2].shape == [2, 2, 0]
    assert to_list(tf.sparse.to_dense(second["cube"])) == [[[2, 3], [0, 0]], [[0, 0], [0, 0]]]
    assert iter(steps).get_next_as_optional().has_value()


def test_unordered_sparse_entries_reach_their_rows(two):
    sparse = tf.SparseTensor([[3, 0], [0, 1], [2, 0], [0, 0]], [4, 2, 3, 1], [4, 2])
    (step,) = distribute(Dataset.from_tensors(sparse), two, global_batch_size=4)
    assert [to_list(shard) for shard in step.values] == [[[1, 2], []], [[3], [4]]]


def test_a_sparse_entry_outside_the_batch_is_not_lost(two):
    sparse = tf.SparseTensor([[0, 0], [4, 0]], [1, 2], [4, 1])
    with pytest.raises(Invalid, match="`input` has an index outside its dense_shape"):
        list(distribute(Dataset.from_tensors(sparse), two, global_batch_size=4))


def test_features_with_16_and_24_rows(eight):
    def zipped(**options):
        return Dataset.zip(
            {k: Dataset.range(48).batch(n, **options) for k, n in (("a", 16), ("b", 24))}
        )

    with pytest.raises(ShapeError, match='"a" has 16 rows but "b" has 24'):
        distribute(zipped(drop_remainder=True), eight, global_batch_size=16)
    with pytest.raises(Invalid, match="`a` has 16 rows but `b` has 24"):
        list(distribute(zipped(), eight, global_batch_size=16))


@pytest.mark.parametrize("remainder", ["error", "drop", "pad"])
@pytest.mark.parametrize("data", [np.arange(8), np.ones((8, 2)), [[1], [2, 3]]])
def test_an_unbatched_dataset_is_told_to_batch(two, data, remainder):
    dataset = Dataset.from_tensor_slices(tf.ragged.constant(data) if type(data) is list else data)
    with pytest.raises(ShapeError, match="Batch the dataset"):
        distribute(dataset, two, global_batch_size=4, remainder=remainder)


def test_batches_of_another_size(two):
    with pytest.raises(ShapeError, match="batched by 2, but global_batch_size is 4"):
        distribute(rows(8).batch(2), two, global_batch_size=4, remainder="drop")
    for remainder in ("drop", "pad"):
        with pytest.raises(Invalid, match=r"8 rows, not 4\. Batch the dataset by 4"):
            list(distribute(dense_rows(8).batch(8), two, global_batch_size=4, remainder=remainder))


def test_wrong_arguments(two):
    batches = rows(4).batch(4)
    with pytest.raises(SpecError, match=r"must be a tf\.data\.Dataset"):
        distribute([1, 2], two, global_batch_size=4)
    with pytest.raises(SpecError, match="The function's result"):
        distribute(lambda context: None, two, global_batch_size=4)
    with pytest.raises(SpecError, match="remainder must be one of"):
        distribute(batches, two, global_batch_size=4, remainder="keep")
    with pytest.raises(ShapeError, match="at least 1"):
        distribute(batches, two, global_batch_size=0)
    with pytest.raises(ShapeError, match="unknown rank"):
        unknown = Dataset.range(4).map(lambda n: tf.numpy_function(np.ones, [n], tf.float64))
        distribute(unknown, two, global_batch_size=4)


def total_of(strategy, step):
    def on_replica(shard, mask):
        assert {tensor.shape[0] for tensor in (*shard.values(), mask)} == {2}
        return tf.reduce_sum(shard["dense"]) + tf.reduce_sum(shard["ragged"])

    return strategy.reduce("SUM", strategy.run(on_replica, step), axis=None)


def test_steps_inside_tf_function(two):
    datasets = [
        distribute(rows(7).batch(4), two, global_batch_size=4, remainder="pad") for _ in range(2)
    ]
    expected = sum(n + n * (n % 3) for n in upto(7))
    one_step = tf.function(lambda iterator: total_of(two, next(iterator)))
    for steps in datasets:
        iterator = iter(steps)
        assert one_step(iterator) + one_step(iterator) == expected
        with pytest.raises(tf.errors.OutOfRangeError):
            one_step(iterator)
    assert one_step.experimental_get_tracing_count() == 1

    @tf.function
    def loop(steps):
        total = tf.constant(0, tf.int64)
        for step in steps:
            total += total_of(two, step)
        return total

    assert loop(steps) == loop(iter(steps)) == expected
    signed = tf.function(lambda *step: total_of(two, step), input_signature=steps.element_spec)
    assert sum(signed(*step) for step in steps) == expected


@pytest.mark.parametrize("remainder", ["error", "drop", "pad"])
def test_a_checkpoint_resumes_with_no_row_lost_or_repeated(two, tmp_path, remainder):
    def start():
        # All modes split ragged and sparse tensors with the same ops.
        make_rows = rows if remainder == "pad" else dense_rows
        batches = make_rows(24 if remainder == "error" else 26).shuffle(10, seed=3).batch(4)
        return iter(distribute(batches, two, global_batch_size=4, remainder=remainder))

    first, second = start(), start()
    before = all_rows(two, [next(first), next(first)], 2)
    path = tf.train.Checkpoint(input=first).write(tmp_path / "input")
    tf.train.Checkpoint(input=second).read(path).assert_consumed()
    after = all_rows(two, second, 2)
    assert after == all_rows(two, first, 2)
    assert len(set(before + after)) == len(before + after) == (26 if remainder == "pad" else 24)


def test_skip_resumes_a_pipeline_that_cannot_be_checkpointed(two):
    numbers = Dataset.from_generator(
        lambda: range(11), output_signature=tf.TensorSpec([], tf.int32)
    )
    steps = distribute(numbers.batch(4), two, global_batch_size=4, remainder="pad")
    rest = [tf.concat(ids.values, 0) for ids, _ in steps.skip(1).skip(1)]
    assert list(map(to_list, rest)) == [[8, 9, 10, 0]]
    assert distribute(dense_rows(12).batch(4), two, global_batch_size=4).skip(1).cardinality == 2


@pytest.mark.parametrize("library", ["keras", "tf_keras"])
def test_keras_fits_on_it(two, library):
    keras = pytest.importorskip(library)
    x = np.arange(8, dtype=np.float32)[:, None] / 8
    # tf-keras reads any distributed dataset through one iterator for all epochs.
    batches = Dataset.from_tensor_slices((x, 2 * x)).batch(4).repeat(1 + (library == "tf_keras"))
    steps = distribute(batches, two, global_batch_size=4)
    with two.scope():
        model = keras.Sequential(
            [keras.Input([1]), keras.layers.Dense(1, kernel_initializer="zeros")]
        )
        model.compile(keras.optimizers.SGD(0.1), "mse", steps_per_execution=2)
    options = {"steps_per_epoch": 2} if library == "tf_keras" else {"shuffle": False}
    model.fit(steps, epochs=2, verbose=0, **options)
    assert model.optimizer.iterations.numpy() == 4
    assert model.get_weights()[0] > 0


def test_embeddings_of_the_shards_equal_those_of_the_whole_batch(two):
    rng = np.random.default_rng(0)
    lengths = rng.integers(0, 4, 16)
    lengths[-1] = 0
    ragged = tf.RaggedTensor.from_row_lengths(rng.integers(0, 50, lengths.sum()), lengths)
    gains = ragged.with_values(rng.uniform(0.5, 2, lengths.sum()).astype(np.float32))
    tables = {name: TableSpec(name, 50, 4, name) for name in ("sum", "mean", "sqrtn")}
    features = {name: FeatureSpec(table) for name, table in tables.items()}
    features["one"] = FeatureSpec(tables["sum"])
    features["sequence"] = FeatureSpec(tables["mean"], max_length=3, sequence=True)
    features["sparse_sequence"] = features["sequence"]
    ids = {**dict.fromkeys(features, ragged), "one": tf.constant(rng.integers(0, 50, 16))}
    ids["sqrtn"] = ids["sparse_sequence"] = ragged.to_sparse()
    weights = {**dict.fromkeys(features), "mean": gains, "sqrtn": gains.to_sparse()}

    embedding = tf.tpu.experimental.embedding
    configs = to_feature_configs(Plan(features, topology_of(two), global_batch_size=16))
    layer = embedding.TPUEmbeddingForServing(configs, None)
    layer.build()
    any_size = {
        name: embedding.FeatureConfig(config.table, config.max_sequence_length)
        for name, config in configs.items()
    }
    whole = embedding.serving_embedding_lookup(ids, weights, layer.embedding_tables, any_size)

    raw = Dataset.from_tensors((ids, weights))
    for batches, used in ((raw, any_size), (raw.apply(clean(features)), configs)):
        (step,) = distribute(batches, two, global_batch_size=16)
        parts = [
            embedding.serving_embedding_lookup(*shard, layer.embedding_tables, used)
            for shard in two.experimental_local_results(step)
        ]
        for name, vectors in tpuinput.unshard(parts).items():
            np.testing.assert_allclose(vectors, whole[name], atol=1e-6)


def test_a_mask_of_the_datasets_own_stays_right(two):
    steps = distribute(
        batch(dense_rows(3), 4, remainder="pad"), two, global_batch_size=4, remainder="pad"
    )
    assert all_rows(two, (inner for inner, _ in steps), 2) == upto(3)


def test_all_sparse_features_get_a_static_batch_size(two):
    def example(*ids):
        feature = {"ids": tf.train.Feature(int64_list={"value": ids})}
        return tf.train.Example(features={"feature": feature}).SerializeToString()

    records = Dataset.from_tensor_slices([example(1, 2), example(), example()]).batch(2)
    parsed = records.map(lambda r: tf.io.parse_example(r, {"ids": tf.io.VarLenFeature(tf.int64)}))
    with pytest.raises(ShapeError, match="No shape has a known batch size"):
        tpuinput.per_core_batch_size(parsed.element_spec)
    steps = distribute(parsed, two, global_batch_size=2, remainder="pad")
    size = tf.function(lambda it: tpuinput.per_core_batch_size(next(it)[0]["ids"].values))
    assert size(iter(steps)) == 1
    shards = [to_list(shard) for step, _ in steps for shard in step["ids"].values]
    assert shards == [[[1, 2]], [[]], [[]], [[]]]


def test_values_of_every_type_are_split_and_fingerprinted(two):
    element = {}
    for values in (np.array([2**64 - 1], np.uint64), np.int8([3]), [True], [b"a"], np.int64([])):
        ragged = tf.RaggedTensor.from_row_lengths(values, [0, 0, len(values)])
        element[ragged.dtype.name] = (ragged, ragged.to_sparse(), tf.zeros([3], ragged.dtype))
    steps = distribute(Dataset.from_tensors(element), two, global_batch_size=4, remainder="pad")
    second, _ = two.experimental_local_results(next(iter(steps)))[1]
    for name, (ragged, sparse, _) in second.items():
        assert to_list(ragged.values) == to_list(sparse.values) == to_list(element[name][0].values)
    whole, part = (fingerprint_of(tf.nest.flatten(value)) for value in (element, second))
    assert whole != part and whole == fingerprint_of(tf.nest.flatten(element))


def test_batches_that_are_all_short_are_not_padded():
    batches = Dataset.range(8).batch(2, drop_remainder=True)
    with pytest.raises(ShapeError, match="first dimension of 2, but global_batch_size is 8"):
        distribute(batches, None, global_batch_size=8, remainder="pad")
