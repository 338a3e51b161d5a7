"""Stored arrays: chunks in Zarr 3's encoding with a CRC-32C each, read and written by TensorStore.

Nothing here uses Orbax's own arrays, which have no checksum, and which it takes all at once.
"""

import collections
import dataclasses
import functools
import itertools
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar
from urllib.parse import unquote

import numpy as np
import tensorstore as ts

from tpuinput._batch.id_batch import Array
from tpuinput._spec.checks import round_up
from tpuinput._spec.errors import BatchError
from tpuinput._storage import retries
from tpuinput.jax._checkpoint.leaves import Box

FILE_BYTES = 4 << 20
_MOST_RESIDUES = 256  # Of a core's rows.
_MOST_BANDS = 32
_LEAST_CHUNK_BYTES = 1 << 10
_LEAST_CHUNK_ROWS = 8
_MOST_TRANSFERS = 128
_FILES_AT_ONCE = 16  # At least, in a bucket, where each waits long for its answer.
_T = TypeVar("_T")
_CHECKED = [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}]
# TensorStore raises a ValueError for all, with a status first and the layer below's code in a note.
_DAMAGE = re.compile("DATA_LOSS|NOT_FOUND|FAILED_PRECONDITION|INVALID_ARGUMENT|OUT_OF_RANGE")
_FROM_STORE = re.compile(r"\[(curl\w*_code|os_error_code|http_response_code(?!='416'))")
_REFUSED = ("PERMISSION_DENIED", "UNAUTHENTICATED")


def store_at(directory: str) -> ts.KvStore:
    spec: Any = {"driver": "file", "path": f"{os.path.abspath(directory)}/"}
    if directory.startswith("gs://"):  # In a URL, TensorStore would take "%" and "?" as syntax.
        bucket, _, path = f"{directory}/".removeprefix("gs://").partition("/")
        # About as patient as our other requests. By default it tries for 15 minutes, in silence.
        first, longest = (f"{max(retries.WAITS[at], 0.001)}s" for at in (1, -1))
        tries = {
            "max_retries": len(retries.WAITS) + 1,
            "initial_delay": first,
            "max_delay": longest,
        }
        spec = {"driver": "gcs", "bucket": bucket, "path": path, "gcs_request_retries": tries}
    elif "://" in directory:
        spec = f"{directory}/"
    return ts.KvStore.open(spec).result()


def name_of(store: ts.KvStore) -> str:
    return unquote(store.url).removeprefix("file://")


def _is_local(store: ts.KvStore) -> bool:
    return store.url.startswith("file:")


def damaged(store: ts.KvStore, reason: object) -> BatchError:
    return BatchError(f'The checkpoint "{name_of(store)}" is damaged: {reason}', value=reason)


def result_of(future: "ts.Future[_T]", store: ts.KvStore, is_read: bool = True) -> _T:
    """Waits for a transfer. Damage is a `BatchError`, and a store that fails an `OSError`."""
    try:
        return future.result()
    except ValueError as error:
        text = str(error)
    reason = " ".join(text.partition(" [")[0].split())  # The notes have its source's lines.
    if is_read and _DAMAGE.match(text) and not _FROM_STORE.search(text):
        raise damaged(store, reason)
    if text.startswith(_REFUSED):
        raise PermissionError(reason)
    raise (OSError if _is_local(store) else retries.StoreFailure)(reason)


class Transfers:
    """Reads or writes in flight. They finish in order, and hold a bounded number of bytes."""

    def __init__(self, largest_array: int, store: ts.KvStore) -> None:
        least = FILE_BYTES * (1 if _is_local(store) else _FILES_AT_ONCE)
        # TensorStore holds up to three copies of each, so this keeps well under one array.
        self._room = min(max(largest_array // 32, least), 1 << 30)
        self._waiting: collections.deque[tuple[int, Callable[[], object]]] = collections.deque()

    def add(self, size: int, finish: Callable[[], object]) -> None:
        self._waiting.append((size, finish))
        self._room -= size
        while self._room < 0 or len(self._waiting) > _MOST_TRANSFERS:
            self._finish_one()

    def finish(self) -> None:
        while self._waiting:
            self._finish_one()

    def _finish_one(self) -> None:
        size, finish = self._waiting.popleft()
        self._room += size
        finish()


@dataclasses.dataclass(frozen=True)
class StoredArray:
    """An array's Zarr metadata, which the manifest holds. One process writes each file, whole."""

    folder: str
    dtype: str
    shape: Sequence[int]
    file: Sequence[int]
    chunk: Sequence[int]  # The least that can be read.

    @classmethod
    def dense(cls, folder: str, dtype: Any, shape: Sequence[int], part: Sequence[int]) -> Self:
        """Returns one whose files divide `part`, which is what a device holds of it."""
        file = [max(size, 1) for size in part]
        for axis in range(len(file)):
            while file[axis] % 2 == 0 and math.prod(file) * dtype.itemsize > FILE_BYTES:
                file[axis] //= 2
        return cls(folder, dtype.name, shape, file, file)

    @classmethod
    def of_runs(cls, folder: str, dtype: Any, shape: Sequence[int], part: Sequence[int]) -> Self:
        """Returns one for `[runs, rows, columns]`, stored as `[runs, rows / K, K, columns]`.

        On a slice with t times the SparseCores, one of them needs every t-th row of a run. So a
        chunk holds rows that are equal modulo K, which is a power of two. With no SparseCores a
        device needs a range of rows, so a chunk also keeps to one band of the run.
        """
        (runs, rows, columns), row_bytes = part, part[2] * dtype.itemsize
        files = -(-runs * rows * row_bytes // FILE_BYTES)
        chunks = rows // max(_LEAST_CHUNK_ROWS, _LEAST_CHUNK_BYTES // row_bytes)  # At most.
        most = min(_MOST_RESIDUES // runs, chunks // files, math.isqrt(2 * chunks))
        modulus = 1 << max(most, 1).bit_length() - 1
        bands = max(min(chunks // modulus, _MOST_BANDS) // files, 1)  # In a file.
        height = -(-rows // (files * bands * modulus))
        shape = [shape[0], round_up(-(-rows // modulus), bands * height), modulus, shape[2]]
        file, chunk = [runs, bands * height, modulus, columns], [1, height, 1, columns]
        return cls(folder, dtype.name, shape, file, chunk)

    def open(self, store: ts.KvStore, context: ts.Context | None) -> ts.TensorStore:
        chunks = {"chunk_shape": list(self.chunk), "codecs": _CHECKED, "index_codecs": _CHECKED}
        indexed = [{"name": "sharding_indexed", "configuration": chunks}]
        metadata = {
            "shape": list(self.shape),
            "data_type": self.dtype,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": list(self.file)}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "codecs": _CHECKED if self.chunk == self.file else indexed,
        }
        # By default a chunk of zeros is left out, and so a lost file would be read as zeros.
        strict = {"store_data_equal_to_fill_value": True, "fill_missing_data_reads": False}
        spec = {"driver": "zarr3", "metadata": metadata, "recheck_cached_data": False, **strict}
        folder = (store / f"{self.folder}/").spec(retain_context=True)
        return ts.open(
            spec, kvstore=folder, context=context, open=True, assume_metadata=True
        ).result()


class ArrayFiles:
    """A stored array that is open. No transfer is larger than one of its files."""

    def __init__(
        self,
        stored: StoredArray,
        store: ts.KvStore,
        transfers: Transfers,
        context: ts.Context | None = None,
    ) -> None:
        self._store, self._transfers = store, transfers
        self._file, self._array = stored.file, stored.open(store, context)

    def write(self, box: Box, values: Array) -> None:
        for there, here in self._by_file(box):
            self._write(there, values[here])

    def read(self, box: Box, into: Array) -> None:
        for there, here in self._by_file(box):
            self._read(there, functools.partial(into.__setitem__, here))

    def write_runs(self, runs: Mapping[int, Array], columns: slice) -> None:
        """Writes the runs of whole cores, by their numbers."""
        count, height, modulus, width = self._file
        step, numbers = height * modulus, list(runs)
        for first in numbers[::count]:
            for start in range(0, len(runs[first]), step):
                block = np.zeros((count, height, modulus, width), runs[first].dtype)
                for run, target in enumerate(block, first):
                    rows = runs[run][start : start + step]
                    target[_places(range(len(rows)), modulus)] = rows
                heights = slice(start // modulus, start // modulus + height)
                self._write((slice(first, first + count), heights, slice(None), columns), block)

    def read_run(self, run: int, rows: range, columns: slice, into: Array) -> None:
        """Reads some rows of a run, whose step is a power of two."""
        _, height, modulus, _ = self._file
        done, step = 0, height * modulus
        while done < len(rows):
            wanted = range(rows[done], min(round_up(rows[done] + 1, step), rows.stop), rows.step)
            heights = slice(wanted[0] // modulus, wanted[-1] // modulus + 1)
            chunks = _reversed_bits(modulus)[wanted[0] % rows.step % modulus :: rows.step]
            box = (run, heights, slice(int(chunks.min()), int(chunks.max()) + 1), columns)
            target, corner = into[done : done + len(wanted)], (heights.start, int(chunks.min()))
            self._read(box, functools.partial(_copy_rows, target, wanted, modulus, corner))
            done += len(wanted)

    def _by_file(self, box: Box) -> Iterator[tuple[Box, Box]]:
        """Yields each file's share of a box, as an index of the array and as one of the box."""
        axes = []
        for part, size in zip(box, self._file, strict=True):
            cuts = [part.start, *range(round_up(part.start + 1, size), part.stop, size), part.stop]
            axes.append([slice(*ends) for ends in itertools.pairwise(cuts) if ends[0] < ends[1]])
        for there in itertools.product(*axes):
            pairs = zip(there, box, strict=True)
            yield there, tuple(slice(a.start - b.start, a.stop - b.start) for a, b in pairs)

    def _write(self, box: Box, values: Array) -> None:
        future = self._array[box].write(values).commit
        self._transfers.add(values.nbytes, functools.partial(result_of, future, self._store, False))

    def _read(self, box: tuple[int | slice, ...], use: Callable[[Array], None]) -> None:
        part = self._array[box]
        future = part.read()
        size = part.size * part.dtype.numpy_dtype.itemsize
        self._transfers.add(size, lambda: use(result_of(future, self._store)))


def _copy_rows(into: Array, rows: range, modulus: int, corner: Sequence[int], block: Array) -> None:
    heights, chunks = _places(rows, modulus)
    into[...] = block[heights - corner[0], chunks - corner[1]]


def _places(rows: range, modulus: int) -> tuple[Array, Array]:
    heights, residues = np.divmod(np.arange(rows.start, rows.stop, rows.step), modulus)
    return heights, _reversed_bits(modulus)[residues]


@functools.cache
def _reversed_bits(modulus: int) -> Array:
    """Each residue's place in a band. Every t-th row is then one range of bytes, for any t."""
    bits = modulus.bit_length() - 1
    return np.array([int(f"{residue:0{bits}b}"[::-1], 2) for residue in range(modulus)])
