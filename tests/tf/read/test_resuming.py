import pytest
import tensorflow as tf

import tpuinput.tf
from tests import tf_devices  # noqa: F401
from tests.order.logs import run, write_rows
from tests.samples import on_hosts, one_feature

pytestmark = pytest.mark.filterwarnings("ignore:shuffle=True can draw")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shuffle": True, "shuffle_buffer_size": 8},
        {"order_by": "day", "shuffle_buffer_size": 8},
    ],
    ids=str,
)
def test_tensorflow_ops_give_the_batches_of_read_on_another_slice(tmp_path, small_blocks, options):
    config, log = one_feature(tmp_path), tmp_path / "log"
    for day, rows in {1: 9, 2: 70}.items():
        write_rows(log / f"day={day}" / "a.tfrecord", range(100 * day, 100 * day + rows))
    _, state = run(config, log, 3, 2, None, 4, **options)
    _, state = run(config, log, 4, 1, state, 2, **options)
    for day in (2, 10):
        write_rows(log / f"day={day}" / "b.tfrecord", range(300 + 20 * day, 311 + 20 * day))
    steps, end = run(config, log, 2, 5, state, **options)

    def ids(host, state):
        more = {"num_hosts": 2, "host_index": host, "state": state, "allow_python": False}
        dataset = tpuinput.tf.read_dataset(config, log, per_host_batch_size=5, **more, **options)
        return [batch["features"]["x"].values.numpy().tolist() for batch in dataset]

    assert list(zip(ids(0, state), ids(1, state), strict=True)) == steps
    assert ids(0, end) == []


def test_hosts_that_share_the_counting_read_the_listed_records(tmp_path):
    config = one_feature(tmp_path)
    paths = [write_rows(tmp_path / f"{n}.tfrecord", range(4 * n, 4 * n + 4)) for n in range(3)]

    def host(index, agree):
        options = {"num_hosts": 2, "host_index": index, "agree": agree, "allow_python": False}
        return tpuinput.tf.read_dataset(config, paths, per_host_batch_size=6, **options)

    first, second = (done.result() for done in on_hosts(2, host))
    write_rows(paths[2], range(20, 24))
    assert next(iter(first))["features"]["x"].values.numpy().tolist() == list(range(6))
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"2\.tfrecord has changed"):
        list(second)
