"""TensorFlow's real `TPUStrategy` over CPUs. It builds variables and traces steps only."""

import contextlib
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from unittest import mock

import tensorflow as tf
from tensorflow.core.protobuf.tpu import topology_pb2


class _CoreName(str):
    """A CPU's name that passes the strategy's test for a TPU core."""

    def __contains__(self, part: object) -> bool:
        return part == "device:TPU:" or super().__contains__(str(part))


def strategy(cores: int, hardware: str, sparsecores: int = 0) -> tf.distribute.TPUStrategy:
    """Returns a strategy on the logical CPUs 1 to `cores`. CPU 0 is their host.

    `hardware` is "V2" for so many SparseCores a core, "V1" for the older engine, or "UNSUPPORTED".
    """
    names = (f"/job:localhost/replica:0/task:0/device:CPU:{core + 1}" for core in range(cores))
    system = SimpleNamespace(
        devices=[SimpleNamespace(name=_CoreName(name)) for name in names],
        num_cores=cores,
        num_hosts=1,
        num_of_cores_per_host=cores,
        topology=None,
    )
    feature = topology_pb2.TPUHardwareFeature(
        embedding_feature=hardware, num_embedding_devices_per_chip=sparsecores
    )
    return tf.distribute.TPUStrategy(
        SimpleNamespace(
            get_tpu_system_metadata=lambda: system, tpu_hardware_feature=feature, environment=""
        )
    )


@contextlib.contextmanager
def without_engine() -> Iterator[None]:
    """Leaves out the calls that set up the older engine and fill it, which need the hardware."""
    engine = tf.tpu.experimental.embedding.TPUEmbedding
    module = sys.modules[engine.__module__]
    with (
        mock.patch.object(module.tpu_ops, "is_tpu_embedding_initialized", lambda: False),
        mock.patch.object(module.tpu, "initialize_system_for_tpu_embedding", lambda _: None),
        mock.patch.object(engine, "_load_variables"),
    ):
        yield
