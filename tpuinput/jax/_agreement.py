"""`agree` over JAX's own collectives."""

import functools
import threading

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tpuinput._batch.id_batch import Array
from tpuinput._spec.errors import ShapeError, SpecError

_lock = threading.Lock()
_maximum = jax.jit(lambda rows: rows.max(axis=0), out_shardings=PartitionSpec())


def agree(array: Array) -> Array:
    """Returns the element-wise maximum of a small array over all JAX processes.

    All hosts must split a step into the same minibatches, and this function is how they agree on
    the split. Pass it to `tpuinput.pack` as `agree`, or to `preprocess_sparse_dense_matmul_input`
    as `all_reduce_interface`. They then use the fewest minibatches that fit every host. If one host
    cannot pack its rows, all hosts raise, so none is left waiting. `feed` uses it automatically.

    Every process must make its calls in the same order, with arrays of the same length. The
    exchange runs on the hosts' CPUs, so an input thread may call it while a training step runs on
    the TPU. It uses the connections that `jax.distributed.initialize` sets up, and starts no server
    itself.

    Args:
        array: A 1-D int32 array.

    Returns:
        A new int32 array of the same length. With one process, it is a copy of `array`.

    Raises:
        ShapeError: The array is not 1-D int32.
        SpecError: The job has several processes, but `jax.distributed.initialize` was not called
            first, or `JAX_PLATFORMS` leaves out `cpu`.

    Example:
        >>> import numpy as np
        >>> import tpuinput.jax
        >>> tpuinput.jax.agree(np.array([3, 0], np.int32)).tolist()
        [3, 0]
    """
    values = np.asarray(array)
    if values.ndim != 1 or values.dtype != np.int32:
        raise ShapeError(
            f"agree takes a 1-D int32 array, not {values.dtype} of shape {values.shape}."
        )
    if jax.process_count() == 1 or not len(values):
        return values.copy()
    with _lock:
        mesh = _hosts()
        with jax.set_mesh(mesh):  # The caller's mesh, if one is set, is of other devices.
            rows = NamedSharding(mesh, PartitionSpec(*mesh.axis_names))
            pooled = jax.make_array_from_process_local_data(rows, values[None])
            return np.array(_maximum(pooled).addressable_data(0))


@functools.cache
def _hosts() -> Mesh:
    """Returns a mesh of one CPU device from each process."""
    try:
        devices = {device.process_index: device for device in jax.devices("cpu")}
    except RuntimeError:
        devices = {}
    if len(devices) != jax.process_count():
        raise SpecError(
            f"agree runs on the CPUs of all {jax.process_count()} processes, and JAX has joined "
            f"{len(devices)}. Call jax.distributed.initialize() before any other use of JAX, and "
            'keep "cpu" in JAX_PLATFORMS if you set it.'
        )
    return Mesh(np.array([devices[index] for index in sorted(devices)]), ("hosts",))
