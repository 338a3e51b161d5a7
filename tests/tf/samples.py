"""Data whose every component tells which row it belongs to, and ways to read it back."""

import functools

import numpy as np
import tensorflow as tf


def history(row):
    return [row] * (row % 3)


@functools.cache
def rows(count, start=1):
    """Rows count from 1, so that a padded 0 is never taken for one."""
    numbers = np.arange(start, start + count)
    ragged = tf.RaggedTensor.from_row_lengths(np.repeat(numbers, numbers % 3), numbers % 3)
    return tf.data.Dataset.from_tensor_slices(
        {"dense": numbers, "ragged": ragged, "sparse": ragged.to_sparse()}
    )


def dense_rows(count, start=1):
    """Like `rows`, with a third of the ops to trace: for tests in which the form plays no part."""
    return tf.data.Dataset.range(start, start + count)


def to_list(tensor):
    if isinstance(tensor, tf.SparseTensor):
        lists = [[] for _ in range(int(tensor.dense_shape[0]))]
        for index, value in zip(tensor.indices.numpy(), tensor.values.numpy(), strict=True):
            lists[index[0]].append(value.item())
        return lists
    return tensor.to_list() if isinstance(tensor, tf.RaggedTensor) else tensor.numpy().tolist()


def numbers_of(batch, mask=None):
    """Returns the real rows of a batch of `rows`, having checked that its components line up."""
    numbers = to_list(batch if tf.is_tensor(batch) else batch["dense"])
    if not tf.is_tensor(batch):
        assert to_list(batch["ragged"]) == to_list(batch["sparse"]) == list(map(history, numbers))
    assert mask is None or to_list(mask) == [n > 0 for n in numbers]
    return [n for n in numbers if n]


def shards_of(strategy, step, per_core):
    """Returns the real rows of each local replica, having checked their static shapes."""
    shards = strategy.experimental_local_results(step)
    for shard in shards:
        assert {tensor.shape[0] for tensor in tf.nest.flatten(shard)} == {per_core}
    return [
        numbers_of(*shard) if isinstance(shard, tuple) else numbers_of(shard) for shard in shards
    ]


def all_rows(strategy, steps, per_core):
    return [n for step in steps for shard in shards_of(strategy, step, per_core) for n in shard]


def fake_tpu(hosts=("/job:localhost/replica:0/task:0",), cores=4, hardware=None, kind=None):
    """TensorFlow's real TPUStrategy, over a resolver that describes devices which do not exist."""
    devices = [
        type("Device", (), {"name": f"{host}/device:TPU:{core}"})
        for host in hosts
        for core in range(cores)
    ]

    class Resolver:
        tpu_hardware_feature = hardware

        def get_tpu_system_metadata(self):
            return tf.tpu.experimental.TPUSystemMetadata(
                len(devices), len(hosts), cores, None, devices
            )

    return (kind or tf.distribute.TPUStrategy)(Resolver())
