"""One client that drives two hosts, as TPUStrategy does on a pod. The hosts are real servers."""

import tensorflow as tf

from tests.processes import FORKED
from tests.tf.distribute.test_hosts import free_addresses
from tests.tf.samples import fake_tpu, rows, shards_of
from tpuinput.tf import distribute


def drive():
    cluster = tf.train.ClusterSpec({"worker": free_addresses(2)})
    servers = [tf.distribute.Server(cluster, "worker", task) for task in range(2)]
    tf.config.experimental_connect_to_cluster(cluster)
    strategy = fake_tpu([f"/job:worker/replica:0/task:{n}" for n in range(len(servers))], cores=2)

    def host_batches(context):
        host = context.input_pipeline_id
        return rows(3 + 3 * host, start=1 + 100 * host).batch(4)

    result = {}
    for name, dataset in (("function", host_batches), ("dataset", rows(10).batch(8))):
        steps = list(distribute(dataset, strategy, global_batch_size=8, remainder="pad"))
        result[name] = [shards_of(strategy, step, 2) for step in steps]
        tasks = [tf.DeviceSpec.from_string(t.backing_device).task for t in steps[0][1].values]
        result[f"tasks of {name}"] = tasks
    return result


def test_each_host_feeds_its_own_cores():
    with FORKED.Pool(1) as child:
        result = child.apply_async(drive).get(timeout=400)
    assert result["function"] == [[[1, 2], [3], [101, 102], [103, 104]], [[], [], [105, 106], []]]
    assert result["tasks of function"] == [0, 0, 1, 1]
    assert result["dataset"] == [[[1, 2], [3, 4], [5, 6], [7, 8]], [[9, 10], [], [], []]]
