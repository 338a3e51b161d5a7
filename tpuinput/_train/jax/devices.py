"""Starts JAX on the devices that the flags ask for."""

import os

import jax
import numpy as np
from jax.sharding import AxisType, Mesh
from jax_tpu_embedding.sparsecore.utils import utils

import tpuinput.jax
from tpuinput import SpecError, Topology
from tpuinput._train.jax._compat import bind_cpu_collectives
from tpuinput._train.job.frameworks import JAX_CLUSTER
from tpuinput._train.job.job import DEFAULT_CPU_REPLICAS, Job
from tpuinput._train.stopping import keeping_handler
from tpuinput.jax._meshes import check_one_slice

AXIS = "cores"
_LOOPBACK = "127.0.0.1"


def join_processes(job: Job) -> None:
    """Joins the cluster that the environment describes, or else a pod's."""
    if job.tpu:
        check_one_slice()
    # The service would take SIGTERM for itself. The trainer's processes tell each other of it.
    jax.config.update("jax_enable_preemption_service", False)
    if JAX_CLUSTER.keys() <= os.environ.keys():
        address, count, index = (os.environ[name] for name in JAX_CLUSTER)
        jax.distributed.initialize(
            address,
            int(count),
            int(index),
            cluster_detection_method="deactivate",
            initialization_timeout=int(os.environ.get("TPUINPUT_START_TIMEOUT", 300)),
            coordinator_bind_address=os.environ.get("JAX_COORDINATOR_BIND_ADDRESS", address),
        )
        if address.rpartition(":")[0] == _LOOPBACK:  # All processes are on this machine.
            bind_cpu_collectives(_LOOPBACK)
    elif job.tpu and not job.options.rehearse and job.plan.topology.num_hosts > 1:
        jax.distributed.initialize()


@keeping_handler()
def live(job: Job) -> tuple[Mesh, Topology]:
    """Returns a mesh of the strategy's devices, and their topology."""
    options = job.options
    if options.strategy == "mirrored":
        _ask_for_cpus(options.replicas or DEFAULT_CPU_REPLICAS)
    devices = jax.devices()
    if options.strategy == "tpu" and devices[0].platform != "tpu":
        raise SpecError(
            'JAX finds no TPU. On a TPU machine, pip install "jax[tpu]"; elsewhere, use --rehearse.'
        )
    if options.strategy in ("one_device", "mirrored"):
        many = DEFAULT_CPU_REPLICAS if devices[0].platform == "cpu" else len(devices)
        count = 1 if options.strategy == "one_device" else options.replicas or many
        if count > len(devices):
            raise SpecError(f"--replicas is {count}, but there are {len(devices)} devices.")
        devices = devices[:count]
    if job.tpu:
        check_one_slice(devices)
    kind = devices[0].device_kind
    return mesh_of(devices, utils.NUM_SC_PER_DEVICE_MAP.get(kind, 0) if job.tpu else 0)


def standing_in(topology: Topology) -> tuple[Mesh, Topology]:
    """Returns a mesh of CPU devices for a TPU's cores, and their topology."""
    if topology.sparsecores_per_core:
        return mesh_of(tpuinput.jax.emulate(topology), topology.sparsecores_per_core)
    processes = int(os.environ.get("JAX_NUM_PROCESSES", 1))
    _ask_for_cpus(max(topology.num_cores // processes, 1))
    return mesh_of(jax.devices("cpu")[: max(topology.num_cores, processes)])


def _ask_for_cpus(count: int) -> None:
    if jax.config.jax_num_cpu_devices < count:
        jax.config.update("jax_num_cpu_devices", count)


def mesh_of(devices: list[jax.Device], sparsecores: int = 0) -> tuple[Mesh, Topology]:
    hosts = jax.process_count()
    if hosts > 1 and devices[0].platform == "cpu":
        # Only the first process finds a step in JAX's cache, and then their collectives deadlock.
        jax.config.update("jax_enable_compilation_cache", False)
    topology = Topology(hosts, len(devices) // hosts, sparsecores)
    return Mesh(np.array(devices), (AXIS,), (AxisType.Auto,)), topology
