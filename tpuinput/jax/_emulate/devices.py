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

    A model written for SparseCores then trains with no other change. That includes eager calls,
    `jit`, `shard_map` and `pmap`, `tpuinput.keras.TPUEmbedding`, jax-tpu-embedding's Linen and NNX
    layers, and keras-rs with `placement="sparsecore"`. Programs compiled for a TPU are not
    affected. A chip adds numbers in another order, so expect the last bits of a result to differ.

    Call it before any other use of JAX, and it creates one CPU device for each core, up to 256 in a
    process. With several processes, call `jax.distributed.initialize` first, and the cores are
    divided among them. If JAX has already started on CPUs, `emulate` uses those devices. If they
    are too few, it warns and emulates a smaller slice, which refuses buffers packed for the full
    one.

    The emulator reads only the packed buffers, in either layout, one minibatch at a time:

    - A lookup gives each sample the sum of its rows, each times its gain. A table may be 1-D.
    - Quantization clips a row's values and rounds them to the nearest of `num_buckets` even levels,
      before the sum. jax-tpu-embedding defines no rule, so this is the rule of TensorFlow's
      `QuantizationConfig`.
    - An update sums the gradients for each row, and updates that row once. Rows that the step does
      not use keep their values and their optimizer slots.
    - An optimizer runs as the same function that jax-tpu-embedding writes for the chip, so all
      built-in and custom optimizers work, with clipping.

    A step's time and scratch memory depend on the limits, and not on the table's size. As on a TPU,
    pass `donate_argnums` for the tables, or JAX copies them in each step.

    A chip does not check its buffers, but the emulator does. Buffers of the wrong shape raise
    `ShapeError` when the step is compiled. These faults stop the running step on every device, with
    a JAX runtime error whose last line is tpuinput's message:

    - A partition exceeds the `max_ids_per_partition` or `max_unique_ids_per_partition` that the
      step was compiled for.
    - An id or a sample id is out of range, or the row pointers decrease or point past the buffer.
    - The cores have different numbers of minibatches, or a minibatch has no row pointers.

    A program with a lookup or an update raises `SpecError` when it is compiled for a mesh that
    would give wrong vectors on a TPU. Other programs may use any mesh. The wrong meshes are these:

    - The devices are in another order than `jax.devices()`. `jax.make_mesh` reorders only a TPU's
      devices, so it passes here and is refused on the TPU. Use `jax.sharding.Mesh` directly.
    - The `axis_names` of a `shard_map` leave an axis out.
    - A table is not split as `PartitionSpec(mesh.axis_names, None)`. This check needs `jax.jit`
      around the `shard_map`, since an eager call does not show its `in_specs`.

    Args:
        tpu: A slice with SparseCores, such as `"v5p-8"`, or its `Topology`.

    Returns:
        The devices that stand for the cores, from all processes.

    Raises:
        SpecError: The TPU has no SparseCores, or its cores do not divide over the processes or
            exceed 256 in each. JAX has started on a GPU or a TPU, or with too few CPU devices whose
            number is not a power of two. The job has several slices; CPU devices on several
            machines count as one.

    Example:
        >>> import tpuinput.jax
        >>> devices = tpuinput.jax.emulate("v5p-16")
        >>> len(devices), devices[0].platform
        (8, 'cpu')
    """
    topology = tpu if isinstance(tpu, Topology) else Topology.from_name(tpu)
    shards, per_core = num_sparsecores(topology), topology.sparsecores_per_core
    if per_core not in utils.NUM_SC_PER_DEVICE_MAP.values() or shards & (shards - 1):
        raise SpecError(
            f"{tpu} has {shards} SparseCores that jax-tpu-embedding can use, {per_core} per core. "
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
            "smaller slice of that kind, with the same batch size per core."
        )
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", cores // processes)


def _devices_there_are(tpu: str | Topology, cores: int) -> list[jax.Device]:
    early = f"Call emulate before any other use of JAX, and it makes the {cores} devices of {tpu}."
    if jax.default_backend() != "cpu":
        raise SpecError(f"JAX has started on a {jax.default_backend().upper()}. {early}")
    devices: list[jax.Device] = jax.devices()[:cores]
    if len(devices) & (len(devices) - 1):
        raise SpecError(f"JAX has {len(devices)} devices, which is not a power of two. {early}")
    if len({device.process_index for device in devices}) < jax.process_count():
        raise SpecError(f"The first {cores} devices leave a process out. {early}")
    if len(devices) < cores:
        warnings.warn(
            f"JAX has started with {len(devices)} CPU device(s), so the emulated slice has only "
            f"that many cores. {early}",
            stacklevel=3,
        )
    return devices
