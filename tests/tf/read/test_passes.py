"""Each pass over `read_dataset` has the rows of `read` with the next seed, and a known length."""

from itertools import islice

import numpy as np
import pytest
import tensorflow as tf

import tpuinput
from tests import tf_devices
from tests.order.logs import write_rows
from tests.samples import one_feature
from tests.tf.read.test_dataset import ops_of
from tpuinput.tf import clean, distribute, read_dataset

pytestmark = pytest.mark.filterwarnings("ignore:shuffle=True can draw")
each_path = pytest.mark.parametrize("kind", ["csv", "tfrecord"])


def job_in(folder, kind):
    """Returns a config, and 30 rows of two days."""
    for number, (day, rows) in enumerate([(1, range(9)), (2, range(9, 16)), (2, range(16, 30))]):
        write_rows(folder / f"log/day={day}/{number}.{kind}", rows)
    return one_feature(folder, data="label='y'"), folder / "log"


def of_read(job, seeds, **options):
    readers = (tpuinput.read(*job, per_host_batch_size=4, seed=seed, **options) for seed in seeds)
    return [batch["features"]["x"].values.tolist() for reader in readers for batch in reader]


def ids(batches):
    return [batch["features"]["x"].values.numpy().tolist() for batch in batches]


@each_path
@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": True},
        {"shuffle": True, "num_hosts": 2, "host_index": 1, "shuffle_buffer_size": 8},
        {"shuffle_buffer_size": 8, "remainder": "drop"},
        {"order_by": "day"},
    ],
    ids=str,
)
def test_each_iterator_and_each_round_has_the_next_seed(tmp_path, small_blocks, kind, options):
    job = job_in(tmp_path, kind)
    dataset = read_dataset(*job, per_host_batch_size=4, seed=7, **options)
    iter(dataset.prefetch(1))  # It is never read, so it is no pass.
    first, second = ids(dataset), ids(dataset)
    assert first != second and len(dataset) == len(first)
    assert first + second + ids(dataset.repeat(2)) == of_read(job, range(7, 11), **options)
    next(iter(dataset))
    assert ids(dataset) == of_read(job, [12], **options)


@each_path
def test_an_order_that_is_kept_can_be_split(tmp_path, kind):
    job = job_in(tmp_path, kind)
    kept = read_dataset(*job, per_host_batch_size=4, shuffle=True, reshuffle_each_iteration=False)
    assert ids(kept.take(2)) + ids(kept.skip(2)) == of_read(job, [0], shuffle=True)


@pytest.mark.parametrize("options", [{"shuffle": True}, {"shuffle_buffer_size": 8}], ids=str)
def test_an_order_that_changes_cannot_be_split(tmp_path, options):
    job = job_in(tmp_path, "csv")
    dataset = read_dataset(*job, per_host_batch_size=4, **options)
    cleaned = dataset.apply(clean(job[0].features)).apply(
        tf.data.experimental.assert_cardinality(8)
    )
    for whole in (dataset, cleaned.prefetch(1), dataset.map(as_examples).unbatch().take(20)):
        with pytest.raises(tpuinput.SpecError, match="reshuffle_each_iteration=False"):
            whole.skip(2)
    resumed = dataset.apply(lambda batches: batches.repeat(2)).skip(3)
    assert ids(resumed) == of_read(job, [0, 1], **options)[3:]


def test_distribute_refuses_a_zip_whose_rows_would_not_match(tmp_path):
    job = job_in(tmp_path, "csv")

    def steps(**options):
        dataset = read_dataset(*job, per_host_batch_size=4, shuffle=True, **options)
        branches = (dataset.map(lambda batch: as_examples(batch)[0]) for _ in range(2))
        return distribute(tf.data.Dataset.zip(*branches), None, global_batch_size=4)

    with pytest.raises(tpuinput.SpecError, match="Two branches of a zip"):
        steps()
    np.testing.assert_array_equal(*zip(*steps(reshuffle_each_iteration=False), strict=True))


@each_path
def test_the_largest_seed_is_followed_by_0(tmp_path, kind):
    job = job_in(tmp_path, kind)
    dataset = read_dataset(*job, per_host_batch_size=4, shuffle=True, seed=2**63 - 1)
    assert ids(dataset.repeat(2)) == of_read(job, [2**63 - 1, 0], shuffle=True)


@each_path
def test_without_a_shuffle_all_passes_are_alike(tmp_path, kind):
    job = job_in(tmp_path, kind)
    dataset = read_dataset(*job, per_host_batch_size=4, remainder="drop")
    assert ids(dataset.repeat(2)) == np.arange(28).reshape(7, 4).tolist() * 2
    assert len(dataset) == len(dataset.apply(clean(job[0].features))) == 7


@each_path
@pytest.mark.parametrize("options", [{}, {"order_by": "day"}], ids=str)
def test_a_state_resumes_the_first_pass_and_later_ones_are_whole(tmp_path, kind, options):
    job = job_in(tmp_path, kind)
    reader = tpuinput.read(*job, per_host_batch_size=4, seed=3, **options)

    def resumed(step):
        state = reader.get_state(step)
        return read_dataset(*job, per_host_batch_size=4, seed=3, state=state, **options)

    dataset = resumed(5)
    assert ids(dataset.repeat(3)) == of_read(job, [3, 4, 5], **options)[5:]
    assert dataset.cardinality() == tf.data.UNKNOWN_CARDINALITY
    assert len(resumed(0)) == reader.num_steps


@each_path
def test_a_look_at_one_batch_does_not_lose_the_place_to_resume_from(tmp_path, kind):
    job = one_feature(tmp_path), write_rows(tmp_path / f"rows.{kind}", range(1000))
    state = tpuinput.read(*job, per_host_batch_size=4).get_state(3)
    dataset = read_dataset(*job, per_host_batch_size=4, state=state)
    assert ids(dataset.take(1)) == [[12, 13, 14, 15]]
    assert ids(dataset.repeat(2)) == of_read(job, [0, 0])[3:]


@pytest.mark.parametrize("data", ["", "on_bad_row='skip'"])
def test_a_restored_iterator_goes_on_with_the_same_orders(tmp_path, data):
    job = one_feature(tmp_path, data=data), job_in(tmp_path, "tfrecord")[1]
    expected = of_read(job, range(5), shuffle=True)

    def endless():
        dataset = read_dataset(*job, per_host_batch_size=4, shuffle=True, allow_python=False)
        assert not {"EagerPyFunc", "PyFunc"} & ops_of(dataset)
        # Near the end of a pass, these two have read all of it.
        return dataset.apply(clean(job[0].features)).prefetch(4).repeat()

    batches, other = iter(endless()), endless()
    for step in range(1, 18):
        next(batches)
        tf.train.Checkpoint(at=batches).write(str(tmp_path / f"at_{step}"))
    for step in (17, 7, 16, 8, 15, 10):
        tf.train.Checkpoint(at=(restored := iter(other))).read(str(tmp_path / f"at_{step}"))
        assert ids(islice(restored, 18)) == expected[step : step + 18]


def test_a_tf_data_service_gives_new_orders_too(tmp_path):
    job, service = job_in(tmp_path, "tfrecord"), tf.data.experimental.service
    dispatcher = service.DispatchServer()
    worker = service.WorkerServer(service.WorkerConfig(dispatcher.target.removeprefix("grpc://")))
    dataset = read_dataset(*job, per_host_batch_size=4, shuffle=True).repeat(2)
    served = dataset.apply(service.distribute("parallel_epochs", dispatcher.target))
    assert ids(served) == of_read(job, [0, 1], shuffle=True)
    worker.stop()


@each_path
def test_distribute_knows_the_steps(tmp_path, kind):
    config, files = job_in(tmp_path, kind)
    plan = config.plan(topology=tpuinput.Topology(1, 2, 2), global_batch_size=4)
    plan = tpuinput.fit_limits(plan, tpuinput.read(config, files, per_host_batch_size=4))
    dataset = read_dataset(config, files, per_host_batch_size=4, shuffle=True)
    for given, options in [
        (dataset.apply(clean(config.features)), {"remainder": "drop"}),
        (dataset, {"plan": plan}),
        (lambda _: dataset, {"remainder": "pad"}),
    ]:
        steps = distribute(given, tf_devices.mirrored(2), global_batch_size=4, **options)
        assert steps.cardinality == len(list(steps)) == 8
        assert [steps.skip(count).cardinality for count in (3, 9)] == [5, 0]


def as_examples(batch):
    x = tf.cast(batch["features"]["x"].to_tensor(shape=[4, 1]), tf.float32)
    return x, batch["label"], tf.cast(batch["mask"], tf.float32)


@each_path
@pytest.mark.parametrize("library", ["keras", "tf_keras"])
def test_fit_needs_no_steps_per_epoch_and_each_epoch_is_a_pass(tmp_path, kind, library):
    keras, strategy = pytest.importorskip(library), tf_devices.mirrored(2)
    job = job_in(tmp_path, kind)
    dataset = read_dataset(*job, per_host_batch_size=4, shuffle=True).map(as_examples)
    steps = distribute(dataset, strategy, global_batch_size=4)
    with strategy.scope():
        dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        model = keras.Sequential([keras.Input([1]), dense])
        model.compile(keras.optimizers.SGD(0.001), "mse", weighted_metrics=[])
    model.fit(steps, epochs=3, verbose=0, shuffle=False)
    assert model.optimizer.iterations.numpy() == 3 * 8

    weight = 0  # It depends on the order of the batches.
    first = library == "keras"  # Keras 3 reads a batch to build the model.
    for x in map(np.array, of_read(job, range(first, first + 3), shuffle=True)):
        weight -= 0.001 * 2 * ((weight * x - 1) @ x) / 4
    np.testing.assert_allclose(model.get_weights()[0], [[weight]], rtol=1e-4)
    assert model.evaluate(steps, verbose=0) > 0


def test_tf_keras_still_asks_for_steps_that_are_not_known(tmp_path):
    keras, job = pytest.importorskip("tf_keras"), job_in(tmp_path, "csv")
    state = tpuinput.read(*job, per_host_batch_size=4).get_state(2)
    dataset = read_dataset(*job, per_host_batch_size=4, state=state).map(as_examples)
    model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    with pytest.raises(ValueError, match="steps_per_epoch"):
        model.fit(distribute(dataset, None, global_batch_size=4), epochs=2, verbose=0)
