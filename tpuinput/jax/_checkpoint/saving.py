"""Writes a tree, one device's part of one array at a time."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from tpuinput._batch.id_batch import Array
from tpuinput._spec.errors import SpecError
from tpuinput.jax._checkpoint.arrays import ArrayFiles, StoredArray, Transfers, store_at
from tpuinput.jax._checkpoint.devices import largest_array, on_host
from tpuinput.jax._checkpoint.leaves import PYTHON_TYPES, Box, TreeLeaf, box_of, is_key, shard_shape
from tpuinput.jax._checkpoint.manifest import CheckpointManifest, StoredDense, StoredTable


def check_has_values(leaves: Sequence[TreeLeaf]) -> None:
    for leaf in leaves:
        is_deleted = isinstance(leaf.value, jax.Array) and leaf.value.is_deleted()
        if is_deleted or isinstance(leaf.value, jax.ShapeDtypeStruct):
            why = "was donated or deleted" if is_deleted else "is only a shape"
            raise SpecError(f'"{leaf.path}" {why}, so it cannot be saved.', path=leaf.path)


class TreeWriter:
    """This process's share of a save. With `copy`, the tree may change once this is made."""

    def __init__(self, leaves: Sequence[TreeLeaf], runs_per_core: int, copy: bool) -> None:
        self._manifest, self._largest = CheckpointManifest({}, []), largest_array(leaves)
        self._work: list[tuple[TreeLeaf, list[StoredArray], list[tuple[Box, Any]]]] = []
        for number, leaf in enumerate(leaves):
            if type(leaf.value) in PYTHON_TYPES:
                self._manifest.dense[leaf.path] = StoredDense(value=leaf.value)
                continue
            value, impl = leaf.value, None
            if is_key(value):
                value, impl = jax.random.key_data(value), str(jax.random.key_impl(value))
            if leaf.places:
                tables = list(_tables_of(leaf, number, runs_per_core if leaf.stacked else 1))
                self._manifest.tables.extend(tables)
                arrays = [table.array for table in tables]
            else:
                array = StoredArray.dense(str(number), value.dtype, value.shape, shard_shape(value))
                self._manifest.dense[leaf.path] = StoredDense(array, key_impl=impl)
                arrays = [array]
            parts = list(_parts_to_write(value))
            if copy:
                parts = [(box, np.array(on_host(values))) for box, values in parts]
                shape = jax.ShapeDtypeStruct(value.shape, value.dtype)
                leaf = dataclasses.replace(leaf, value=shape)
            self._work.append((leaf, arrays, parts))

    def write(self, directory: str) -> None:
        store = store_at(directory)
        transfers = Transfers(self._largest, store)
        while self._work:
            leaf, arrays, parts = self._work.pop()
            files = [ArrayFiles(array, store, transfers) for array in arrays]
            for box, values in parts:
                _write_part(leaf, files, box, on_host(values))
        transfers.finish()
        if jax.process_index() == 0:
            self._manifest.write(store)


def _write_part(leaf: TreeLeaf, files: list[ArrayFiles], box: Box, values: Array) -> None:
    if not leaf.places:
        files[0].write(box, values)
        return
    columns = leaf.columns_in(box)
    values = values.reshape(-1, columns.stop - columns.start)
    for place, file in zip(leaf.places.values(), files, strict=True):
        file.write_runs({run: values[rows] for run, rows, _ in leaf.runs_in(box, place)}, columns)


def _tables_of(leaf: TreeLeaf, number: int, runs_per_file: int) -> Iterator[StoredTable]:
    (height, width), box = leaf.matrix, tuple(slice(0, size) for size in shard_shape(leaf.value))
    for index, (name, place) in enumerate(leaf.places.items()):
        length = len(next(leaf.runs_in(box, place))[2])
        shape = (place.shards if leaf.stacked else height // length, length, width)
        part = (runs_per_file, length, leaf.columns_in(box).stop)
        yield StoredTable(
            name=name,
            size=place.size,
            dim=place.dim,
            path=leaf.path,
            pattern=leaf.pattern,
            variable=leaf.variable,
            stacked=leaf.stacked,
            rotation=place.rotation,
            run_length=length,
            array=StoredArray.of_runs(f"{number}.{index}", leaf.value.dtype, shape, part),
        )


def _parts_to_write(value: Any) -> Iterator[tuple[Box, Any]]:
    """Of the copies of a part, one is written. So is the first process's of a local array."""
    is_device = isinstance(value, jax.Array)
    is_local = not is_device or value.is_fully_addressable
    if not math.prod(value.shape) or (is_local and jax.process_index()):
        return
    if not is_device:
        yield tuple(slice(0, size) for size in value.shape), value
        return
    for shard in value.addressable_shards:
        if shard.replica_id == 0:
            yield box_of(shard.index, value.shape), shard.data
