"""Reads a tree, one device's part of one array at a time."""

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import tensorstore as ts
from jax.sharding import AbstractMesh

from tpuinput._batch.id_batch import Array
from tpuinput._spec.errors import SpecError
from tpuinput.jax._checkpoint.arrays import ArrayFiles, StoredArray, Transfers
from tpuinput.jax._checkpoint.devices import host_buffer, largest_array, on_device, on_host
from tpuinput.jax._checkpoint.leaves import ACCUMULATOR, PYTHON_TYPES, Box, TreeLeaf, box_of, is_key
from tpuinput.jax._checkpoint.manifest import StoredDense, StoredTable
from tpuinput.jax._checkpoint.matching import Sources

# Adagrad divides by it. This is its first value in both jax-tpu-embedding and Optax.
_NEW_ACCUMULATOR = 0.1
_CACHE_BYTES = 4 << 20


def check_has_devices(leaves: Sequence[TreeLeaf]) -> None:
    for leaf in leaves:
        if isinstance(leaf.value, jax.Array) and leaf.value.is_deleted():
            raise SpecError(f'"{leaf.path}" was donated or deleted. Make the tree again.')
        if isinstance(getattr(getattr(leaf.value, "sharding", None), "mesh", None), AbstractMesh):
            raise SpecError(
                f'"{leaf.path}" is sharded over an abstract mesh. Give it a sharding with devices.'
            )


class _DevicePart(NamedTuple):
    """The part of an array that some devices hold, and the reads that fill it on the host."""

    values: Array
    reads: list[Callable[[], None]]
    devices: list[jax.Device]


class TreeReader:
    def __init__(self, store: ts.KvStore, leaves: Sequence[TreeLeaf], donate: bool) -> None:
        self._store, self._leaves, self._donate = store, leaves, donate
        self._transfers = Transfers(largest_array(leaves), store)
        self._uses = collections.Counter(id(leaf.value) for leaf in leaves)
        self._values: list[Any] = []
        # Neighbouring devices share a file's index, and some chunks of a small table.
        self._cache = ts.Context({"cache_pool": {"total_bytes_limit": _CACHE_BYTES}})

    def read(self, sources: Sequence[Sources]) -> list[Any]:
        for leaf, source in zip(self._leaves, sources, strict=True):
            self._start(leaf, source)
        self._transfers.finish()
        return self._values

    def _start(self, leaf: TreeLeaf, source: Sources) -> None:
        """Starts a leaf's reads. Small leaves overlap, since a bucket is slow to answer."""
        target, shape = leaf.value, leaf.shape
        if isinstance(source, StoredDense) and source.array:
            shape = tuple(source.array.shape)  # PRNG keys have one more axis.
        boxes = _boxes_of(target, shape)
        if isinstance(source, StoredDense):
            parts = [self._dense_part(target, source, *box) for box in boxes]
        else:
            parts = [self._table_part(leaf, source, *box) for box in boxes]
        sharding = getattr(target, "sharding", None)
        layout = target.format.layout if sharding and not is_key(target) else None
        self._uses[id(target)] -= 1
        if self._donate and isinstance(target, jax.Array) and not self._uses[id(target)]:
            target.delete()
        placed: list[Any] = []

        def place(values: Array, devices: list[jax.Device]) -> None:
            copies = [on_device(values, one, sharding, layout) for one in devices]
            placed.extend(copies or [values])

        def finish() -> None:
            self._values.append(_joined(target, source, shape, placed))

        while parts:  # Each part leaves the host before the next is read.
            values, reads, devices = parts.pop(0)
            while reads:
                reads.pop(0)()
            self._transfers.add(values.nbytes, functools.partial(place, values, devices))
        self._transfers.add(0, finish)

    def _open(self, array: StoredArray) -> ArrayFiles:
        return ArrayFiles(array, self._store, self._transfers, self._cache)

    def _dense_part(
        self, target: Any, source: StoredDense, box: Box, devices: list[jax.Device]
    ) -> _DevicePart:
        if not source.array:
            return _DevicePart(
                np.array(source.value, getattr(target, "dtype", object)), [], devices
            )
        is_cast = hasattr(target, "dtype") and not is_key(target)
        values = host_buffer(box, target.dtype if is_cast else source.array.dtype)
        files = self._open(source.array)
        return _DevicePart(values, [functools.partial(files.read, box, values)], devices)

    def _table_part(
        self, leaf: TreeLeaf, tables: list[StoredTable], box: Box, devices: list[jax.Device]
    ) -> _DevicePart:
        part = _DevicePart(host_buffer(box, leaf.value.dtype), [], devices)
        columns = leaf.columns_in(box)
        matrix = part.values.reshape(-1, columns.stop - columns.start)
        is_new = np.ones((len(matrix), 1), bool)  # The rows that the reads do not fill.
        for table in tables:
            files = self._open(table.array)
            place = leaf.places[table.name]
            stored = slice(columns.start, min(columns.stop, table.array.shape[-1]))
            width = stored.stop - stored.start
            for _, rows, ids in leaf.runs_in(box, place) if width > 0 else ():
                if place.size > table.size:  # The stored padding has the ids of the new rows.
                    ids = range(ids.start, min(ids.stop, table.size), ids.step)
                for run, there, here in _overlaps(table, ids):
                    found = slice(here.start, here.stop, here.step)
                    into = matrix[rows][found, :width]
                    part.reads.append(functools.partial(files.read_run, run, there, stored, into))
                    is_new[rows][found] = width < matrix.shape[1]
        if is_new.any():  # The other rows take no memory until they are read.
            np.copyto(matrix, _kept(leaf, box, devices), "unsafe", where=is_new)
        return part


def _boxes_of(target: Any, shape: tuple[int, ...]) -> list[tuple[Box, list[jax.Device]]]:
    """Returns the distinct parts that this host holds, each with its devices."""
    # An array that is tied to no device can join any computation, and so must its successor.
    if not getattr(target, "sharding", None) or not getattr(target, "committed", True):
        return [(tuple(slice(0, size) for size in shape), [])]
    boxes: dict[str, tuple[Box, list[jax.Device]]] = {}
    for device, index in target.sharding.addressable_devices_indices_map(shape).items():
        boxes.setdefault(str(index), (box_of(index, shape), []))[1].append(device)
    return list(boxes.values())


def _joined(target: Any, source: Sources, shape: tuple[int, ...], parts: list[Any]) -> Any:
    """Returns the parts as a leaf of the target's type."""
    if type(target) in PYTHON_TYPES:
        return parts[0].item()
    if isinstance(target, np.ndarray | np.generic):
        return parts[0] if isinstance(target, np.ndarray) else parts[0][()]
    if parts and isinstance(parts[0], np.ndarray):
        value = jax.device_put(parts[0])
    else:
        dtype = parts[0].dtype if parts else target.dtype
        value = jax.make_array_from_single_device_arrays(shape, target.sharding, parts, dtype=dtype)
    if isinstance(source, StoredDense) and is_key(target):
        return jax.random.wrap_key_data(value, impl=source.key_impl)
    return value


def _kept(leaf: TreeLeaf, box: Box, devices: list[jax.Device]) -> Any:
    """Returns the values for the new rows and the new padding in a device's part."""
    if isinstance(leaf.value, jax.ShapeDtypeStruct):
        return _NEW_ACCUMULATOR if leaf.variable == ACCUMULATOR else 0
    part, columns = leaf.value, leaf.columns_in(box)
    if devices:
        part = next(one.data for one in part.addressable_shards if one.device == devices[0])
    return on_host(part).reshape(-1, columns.stop - columns.start)


def _overlaps(table: StoredTable, ids: range) -> Iterator[tuple[int, range, range]]:
    """Yields each stored run that has some of the ids, with their places in it and in `ids`."""
    runs = range(table.array.shape[0])
    if table.stacked:  # Both steps are powers of two.
        step = min(ids.step, len(runs))
        runs = runs[(ids.start + table.rotation) % step :: step]
    for run in runs:
        stored = table.ids_of(run)
        sparse, low = max(stored, ids, key=lambda one: one.step), max(stored.start, ids.start)
        first = low + (sparse.start - low) % sparse.step
        if shared := range(first, min(stored.stop, ids.stop), sparse.step):
            yield run, _places_in(stored, shared), _places_in(ids, shared)


def _places_in(whole: range, part: range) -> range:
    return range(whole.index(part[0]), whole.index(part[-1]) + 1, part.step // whole.step)
