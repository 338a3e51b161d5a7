"""`read_dataset` and `distribute` with histories, against their plain definition."""

import numpy as np
import pytest
import tensorflow as tf

import tpuinput
import tpuinput.tf
from tests import tf_devices  # noqa: F401
from tests.parse.histories.logs import expected, found_in, random_log, write_config, write_log

pytestmark = pytest.mark.filterwarnings("ignore:.*have no match in")
LOG = random_log(0)


@pytest.fixture(scope="module", params=["raw", "prepared"])
def job(request, tmp_path_factory):
    """The raw files are records, which TensorFlow ops would read if there were no history."""
    folder = tmp_path_factory.mktemp("log")
    config, files = write_config(folder), write_log(folder, LOG, ["tfrecord"] * 2)
    if request.param == "prepared":
        tpuinput.prepare(config, files, folder / "ready", steps=10, shards=2)
        config, files = folder / "ready/config.toml", folder / "ready/data"
    return tpuinput.load_config(config), files


def as_read(element):
    def rows(ids, weights):
        weights = None if weights is None else weights.values.numpy()
        return tpuinput.IdBatch(ids.values.numpy(), ids.row_splits.numpy(), weights)

    element = dict(element)
    features = tf.nest.map_structure(rows, *element.pop("features"))
    return tf.nest.map_structure(np.asarray, element) | {"features": features}


def test_a_dataset_has_each_rows_history(job):
    dataset = tpuinput.tf.read_dataset(*job, per_host_batch_size=16, shuffle=True)
    assert dataset.element_spec["sequences"] == {
        "seen.time": tf.TensorSpec([16, 4], tf.int64),
        "seen.rating": tf.TensorSpec([16, 4], tf.float32),
        "bought.number": tf.TensorSpec([16, 3], tf.int64),
    }
    assert found_in(job[0], map(as_read, dataset)) == expected(LOG)


def test_each_replica_gets_the_histories_of_its_rows(job):
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    steps = tpuinput.tf.distribute(
        lambda _: tpuinput.tf.read_dataset(*job, per_host_batch_size=16),
        strategy,
        global_batch_size=16,
    )
    shares = (share for step in steps for share in strategy.experimental_local_results(step))
    assert found_in(job[0], map(as_read, shares)) == expected(LOG)


def test_a_dataset_of_ops_alone_is_refused(job):
    with pytest.raises(tpuinput.SpecError, match=r"\[histories.seen\] needs Python.*jax"):
        tpuinput.tf.read_dataset(*job, per_host_batch_size=16, allow_python=False)
