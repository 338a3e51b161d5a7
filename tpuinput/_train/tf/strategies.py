"""Makes the `tf.distribute` strategy that the flags ask for."""

import math
import os
import socket

import tensorflow as tf

from tpuinput import SpecError
from tpuinput._console import tell
from tpuinput._train.job.job import DEFAULT_CPU_REPLICAS, MAX_REHEARSED, Job, fits_memory
from tpuinput._train.stopping import keeping_handler
from tpuinput._train.tf import firewall


@keeping_handler()
def create(job: Job) -> tf.distribute.Strategy | None:
    """Returns the strategy, or None on a TPU host that another host drives."""
    options = job.options
    if options.strategy == "tpu":
        return _tpu(job)
    if options.strategy == "multi_worker":
        _close_local_cluster()
        return tf.distribute.MultiWorkerMirroredStrategy()
    gpus = tf.config.list_physical_devices("GPU")
    if options.strategy == "one_device":
        return tf.distribute.OneDeviceStrategy("GPU:0" if gpus else "CPU:0")
    if gpus:
        count = options.replicas or len(gpus)
        if count > len(gpus):
            raise SpecError(f"--replicas is {count}, but there are {len(gpus)} GPUs.")
        return tf.distribute.MirroredStrategy([f"GPU:{index}" for index in range(count)])
    return _on_cpus(options.replicas or DEFAULT_CPU_REPLICAS)


def for_rehearsal(job: Job) -> tf.distribute.Strategy:
    """Returns CPU replicas that stand for the job's cores, and says what they leave out."""
    topology = job.plan.topology
    count = math.gcd(topology.num_cores, MAX_REHEARSED)
    while count > 1 and not fits_memory(job, count):
        count //= 2
    count = job.options.replicas or count
    if count != topology.num_cores:
        tell(f"left out: {count} CPU replicas stand for the {topology.num_cores} cores.")
    if job.reading_hosts < topology.num_hosts:
        tell(
            f"left out: one host reads all the rows, so the {topology.num_hosts} hosts would "
            "get other batches."
        )
    return _on_cpus(count)


def logical_cpus(count: int) -> int:
    """Asks for so many, and returns how many there are. Only the first request counts."""
    cpu = tf.config.list_physical_devices("CPU")[0]
    if tf.config.get_logical_device_configuration(cpu) is None:
        devices = [tf.config.LogicalDeviceConfiguration()] * count
        tf.config.set_logical_device_configuration(cpu, devices)
    return len(tf.config.get_logical_device_configuration(cpu))


def _close_local_cluster() -> None:
    """If every task of TF_CONFIG is on loopback, keeps other machines from this one's server."""
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    tasks = resolver.cluster_spec().as_dict()
    hosts = {address.rpartition(":")[0] for job in tasks.values() for address in job}
    if hosts == {firewall.LOOPBACK} and resolver.task_type in tasks:
        port = tasks[resolver.task_type][resolver.task_id].rpartition(":")[2]
        firewall.allow_only(hosts, int(port))


def _on_cpus(count: int) -> tf.distribute.Strategy:
    logical_cpus(count)
    # The replicas share their memory, so the default ring of collectives would only cost time.
    names = [f"CPU:{index}" for index in range(count)]
    return tf.distribute.MirroredStrategy(names, tf.distribute.ReductionToOneDevice())


def _tpu(job: Job) -> tf.distribute.Strategy | None:
    options, resolvers = job.options, tf.distribute.cluster_resolver
    if job.plan.topology.num_hosts == 1:
        resolver = resolvers.TPUClusterResolver("local")
    else:
        # One Python process drives a whole slice, through the server that each host runs.
        resolver = resolvers.TPUClusterResolver(options.tpu_name, options.zone, options.project)
        if not _is_first_host(resolver):
            return None
    tf.config.experimental_connect_to_cluster(resolver)
    tf.tpu.experimental.initialize_tpu_system(resolver)
    return tf.distribute.TPUStrategy(resolver)


def _is_first_host(resolver: tf.distribute.cluster_resolver.ClusterResolver) -> bool:
    if worker := os.environ.get("TPU_WORKER_ID"):
        return worker == "0"
    address = resolver.cluster_spec().task_address("worker", 0).rpartition(":")[0]
    with socket.socket() as probe:
        try:
            probe.bind((address, 0))  # Works only for an address of this machine; sends nothing.
        except OSError:
            return False
    return True
