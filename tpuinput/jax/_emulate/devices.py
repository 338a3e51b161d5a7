"""`emulate`: CPU devices that stand for a TPU's cores."""

import warnings

import jax
from jax_tpu_embedding.sparsecore.utils import utils

from tpuinput._spec.errors import SpecError
from tpuinput._spec.topology import Topology, num_sparsecores
from tpuinput.jax import _compat
from tpuinput.jax._emulate import lowering
from tpuinput.jax._emulate.programs import watch_programs
from tpuinput.jax._meshes import check_one_slice

MAX_DEVICES = 256  # In one process. Each takes a thread for every exchange.


def emulate(tpu: str | Topology) -> list[jax.Device]:
    """Makes jax-tpu-embedding's operations run on CPU devices, for the rest of the process.

    Called before JAX starts, it makes one CPU device for each of the slice's cores. With several
    processes, call `jax.distributed.initialize` first, and they share the cores out. Called later,
    it uses the CPU devices that there are, and warns if they are fewer than the cores.

    Args:
        tpu: A slice with SparseCores, such as `"v5p-8"`, or its `Topology`.

    Returns:
        The devices that stand for the cores, of all processes.

    Raises:
        SpecError: The TPU has no SparseCores, JAX's devices cannot stand for it, or the job
            has several slices.
    """
    topology = tpu if isinstance(tpu, Topology) else Topology.from_name(tpu)
    shards, per_core = num_sparsecores(topology), topology.sparsecores_per_core
    if per_core not in utils.NUM_SC_PER_DEVICE_MAP.values() or shards & (shards - 1):
        raise SpecError(
            f"{tpu} has {shards} SparseCores that jax-tpu-embedding can use, {per_core} a core. "
            'Emulate a v5p, v6e or TPU7x slice with a power of two of them, such as "v5p-8".'
        )
    check_one_slice()
    if not _compat.has_started():
        _make_devices(tpu, topology.num_cores)
    devices = _devices_there_are(tpu, topology.num_cores)
    check_one_slice(devices)
    watch_programs(jax.devices())
    if utils.NUM_SC_PER_DEVICE_MAP.get(devices[0].device_kind) != per_core:
        utils.NUM_SC_PER_DEVICE_MAP[devices[0].device_kind] = per_core
        lowering.register(per_core)
        jax.clear_caches()  # They may hold programs for another number of SparseCores.
        _compat.tell_keras_rs_of_sparsecores()
    return devices


def _make_devices(tpu: str | Topology, cores: int) -> None:
    processes = _compat.num_processes()
    if cores % processes:
        raise SpecError(f"The {cores} cores of {tpu} do not divide over {processes} processes.")
    if cores // processes > MAX_DEVICES:
        raise SpecError(
            f"{tpu} has {cores} cores, and one process emulates at most {MAX_DEVICES}. Emulate a "
            "smaller slice of that kind, with the same batch a core."
        )
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", cores // processes)


def _devices_there_are(tpu: str | Topology, cores: int) -> list[jax.Device]:
    early = f"Call emulate before any other use of JAX, and it makes the {cores} devices of {tpu}."
    if jax.default_backend() != "cpu":
        raise SpecError(f"JAX has started on a {jax.default_backend().upper()}. {early}")
    devices: list[jax.Device] = jax.devices()[:cores]
    if len(devices) & (len(devices) - 1):
        raise SpecError(f"JAX has {len(devices)} devices, which is no power of two. {early}")
    if len({device.process_index for device in devices}) < jax.process_count():
        raise SpecError(f"The first {cores} devices leave a process out. {early}")
    if len(devices) < cores:
        warnings.warn(
            f"JAX has started with {len(devices)} CPU device(s), so a slice of that many cores is "
            f"emulated. {early}",
            stacklevel=3,
        )
    return devices
