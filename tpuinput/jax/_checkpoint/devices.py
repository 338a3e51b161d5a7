"""Moves one device's part of an array to the host or back, and keeps no copy of it."""

import gc
import math
import mmap
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.layout import Format, Layout
from jax.sharding import Sharding

from tpuinput._batch.id_batch import Array
from tpuinput.jax._checkpoint.leaves import Box, TreeLeaf, shard_shape

_LARGE_BYTES = 1 << 20


def largest_array(leaves: Sequence[TreeLeaf]) -> int:
    """Returns the most bytes that this host's devices hold of one array."""

    def size(value: Any) -> int:
        sharding = getattr(value, "sharding", None)
        parts = len(sharding.addressable_devices) if sharding else 1
        numbers = min(math.prod(shard_shape(value)) * parts, math.prod(value.shape))
        return int(numbers * value.dtype.itemsize)

    return max((size(leaf.value) for leaf in leaves if leaf.shape), default=0)


def on_host(part: jax.Array | Array) -> Array:
    if not isinstance(part, jax.Array):
        return np.asarray(part)
    _free_earlier_parts(part.nbytes)
    # An array keeps its copy on the host for as long as it lives, so a second one takes the copy.
    return np.asarray(jax.make_array_from_single_device_arrays(part.shape, part.sharding, [part]))


def host_buffer(box: Box, dtype: Any) -> Array:
    """A large one has pages of its own: a CPU device takes it with no copy, and they go back."""
    shape, dtype = [part.stop - part.start for part in box], np.dtype(dtype)
    size = math.prod(shape) * dtype.itemsize
    pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY) if size >= _LARGE_BYTES else None
    return np.ndarray(shape, dtype, pages)


def on_device(values: Array, device: jax.Device, whole: Sharding, layout: Any) -> jax.Array:
    """JAX copies in the default layout and then converts, so that is done a part at a time."""
    _free_earlier_parts(values.nbytes)
    with jax.set_mesh(None):  # The caller's mesh, if one is set, has other devices too.
        part = jax.device_put(values, device)
        sharding = part.sharding.with_memory_kind(whole.memory_kind)
        if isinstance(layout, Layout) and part.format.layout != layout:
            part = jax.device_put(part, Format(layout, sharding))
        elif sharding != part.sharding:
            part = jax.device_put(part, sharding)
    return part.block_until_ready()


def _free_earlier_parts(size: int) -> None:
    """JAX lets go of the NumPy arrays that it used only when Python next collects garbage."""
    if size >= _LARGE_BYTES:
        gc.collect(0)
