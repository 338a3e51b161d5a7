"""What a `tf.distribute` strategy says about hosts, cores and SparseCores."""

import reprlib
from typing import NamedTuple

import tensorflow as tf

from tpuinput._spec.errors import SpecError
from tpuinput._spec.topology import Topology
from tpuinput.tf import _compat
from tpuinput.tf._assertions import plain_python

_TPU = (
    tf.distribute.TPUStrategy,
    tf.distribute.experimental.TPUStrategy,
    tf.compat.v1.distribute.experimental.TPUStrategy,
)
_SUPPORTED = (
    *_TPU,
    *_compat.DefaultStrategies,
    tf.distribute.OneDeviceStrategy,
    tf.distribute.MirroredStrategy,
    tf.distribute.MultiWorkerMirroredStrategy,
)
# What TPUEmbeddingV2 assumes of a SparseCore chip that does not give its count.
_DEFAULT_SPARSECORES = 4


class Host(NamedTuple):
    """A host that this process feeds."""

    number: int
    device: str  # Its CPU.
    replicas: tuple[int, ...]  # Its replicas, numbered over all hosts.


@plain_python
def topology_of(strategy: tf.distribute.Strategy | None = None) -> Topology:
    """Returns the `Topology` of a strategy: its hosts, cores and SparseCores.

    The result has SparseCores only if the TPU system is initialized and reports the embedding
    feature `V2`.

    Args:
        strategy: The default, one-device, mirrored, multi-worker mirrored or TPU strategy. None
            means the current strategy.

    Returns:
        A `Topology` with one core for each replica, to give to a `Plan`.

    Raises:
        SpecError: The strategy is of another kind, or its hosts have unequal numbers of replicas.

    Example:
        >>> import tensorflow as tf
        >>> import tpuinput.tf
        >>> tpuinput.tf.topology_of(tf.distribute.OneDeviceStrategy("CPU:0"))
        Topology(num_hosts=1, cores_per_host=1, sparsecores_per_core=0)
    """
    strategy = checked_strategy(strategy)
    cores_per_host = len(local_hosts(strategy)[0].replicas)
    num_hosts = strategy.num_replicas_in_sync // cores_per_host
    return Topology(num_hosts, cores_per_host, _sparsecores(strategy) if is_tpu(strategy) else 0)


def checked_strategy(strategy: tf.distribute.Strategy | None) -> tf.distribute.Strategy:
    """Returns the strategy, or the one in scope for None, and refuses one that cannot be served."""
    if strategy is None:
        strategy = tf.distribute.get_strategy()
    if isinstance(strategy, _SUPPORTED):
        return strategy
    if not hasattr(strategy, "num_replicas_in_sync") or isinstance(strategy, type):
        raise SpecError(f"strategy must be a tf.distribute strategy, not {reprlib.repr(strategy)}.")
    raise SpecError(
        f"{type(strategy).__name__} is not supported. Use the default strategy, OneDeviceStrategy, "
        "MirroredStrategy, MultiWorkerMirroredStrategy or TPUStrategy."
    )


def is_tpu(strategy: tf.distribute.Strategy) -> bool:
    """Tells whether the strategy's replicas are TPU cores."""
    return isinstance(strategy, _TPU)


def local_hosts(strategy: tf.distribute.Strategy) -> list[Host]:
    """Returns the hosts that this process feeds.

    There is one, except for a strategy that drives remote devices from one client, as `TPUStrategy`
    does on a pod.
    """
    if isinstance(strategy, _compat.DefaultStrategies):
        return [Host(0, "/device:CPU:0", (0,))]
    devices = strategy.extended.worker_devices
    replicas = list(range(len(devices)))
    if len(devices) < strategy.num_replicas_in_sync:
        # The only public way to learn which replicas of a multi-worker job are this process's.
        replicas.clear()
        strategy.experimental_distribute_values_from_function(
            lambda context: replicas.append(context.replica_id_in_sync_group)
        )
    by_host: dict[str, list[int]] = {}
    for replica, device in zip(replicas, devices, strict=True):
        cpu = tf.DeviceSpec.from_string(device).replace(device_type="CPU", device_index=0)
        by_host.setdefault(cpu.to_string(), []).append(replica)
    sizes = [len(group) for group in by_host.values()]
    if len(set(sizes)) > 1:
        raise SpecError(
            f"The hosts of this {type(strategy).__name__} have {sizes} replicas. "
            "Give every host the same number."
        )
    first = replicas[0] // sizes[0]
    return [Host(n, cpu, tuple(group)) for n, (cpu, group) in enumerate(by_host.items(), first)]


def _sparsecores(strategy: tf.distribute.Strategy) -> int:
    try:
        hardware = strategy.extended.tpu_hardware_feature
        kind = hardware.embedding_feature
    except AttributeError:  # The resolver has no topology until the TPU system is initialised.
        return 0
    # V1 is the embedding engine of v2, v3 and v4, which takes no SparseCore buffers.
    if kind != tf.tpu.experimental.HardwareFeature.EmbeddingFeature.V2:
        return 0
    # The chips that have SparseCores and run TensorFlow show one core each.
    return int(hardware.num_embedding_devices_per_chip or _DEFAULT_SPARSECORES)
