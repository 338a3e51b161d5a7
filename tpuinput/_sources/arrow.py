"""Arrow's IPC formats, the file (Feather) and the stream. Local ones are mapped, and not copied."""

import os
import re
from collections.abc import Iterator
from functools import cached_property, partial
from itertools import islice
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from tpuinput._batch.id_batch import Array, offsets_of
from tpuinput._config.model import Config
from tpuinput._sources import blocks
from tpuinput._sources.blocks import NO_SEEK_POINTS, Block, Index, thinned
from tpuinput._sources.layouts import Columns
from tpuinput._sources.names import Fields
from tpuinput._spec.errors import BatchError
from tpuinput._storage.files import File

_IpcReader: TypeAlias = pa.RecordBatchStreamReader | pa.RecordBatchFileReader
_LARGER_BLOCKS = 4
_FILE_MAGIC = b"ARROW1"
# A stream opens with a marker, and the size of its schema, which is under 16 MiB.
_STREAM_START = re.compile(rb"\xff{4}...\0", re.DOTALL)


def is_arrow(head: bytes) -> bool:
    return head.startswith(_FILE_MAGIC + b"\0") or bool(_STREAM_START.match(head))


class ArrowSource:
    def __init__(self, file: File, config: Config, head: bytes) -> None:
        self._file, self._config = file, config
        self._is_stream = not head.startswith(_FILE_MAGIC)

    def index(self, most_seek_points: int) -> Index:
        """A seek point is a row, the number of its record batch, and that batch's first row."""
        with self._file.reading():
            counts = list(map(len, self._batches(self._open(), 0)))
        firsts = offsets_of(counts)
        total = int(firsts[-1])
        # Reading can begin anywhere in a batch that needs no decoding.
        anywhere = blocks.random_access_index(total, most_seek_points).seek_points[:, 0]
        rows = anywhere if self._is_mapped else np.unique(firsts[firsts < total])
        numbers = np.searchsorted(firsts, rows, side="right") - 1
        seek_points = np.stack([rows, numbers, firsts[numbers]], axis=1)
        can_seek = self._is_mapped or not self._is_stream
        return Index(total, thinned(seek_points, most_seek_points) if can_seek else NO_SEEK_POINTS)

    @cached_property
    def row_bytes(self) -> int:
        with self._file.reading():
            batch = next(filter(len, self._batches(self._open(), 0)))
        return int(batch.get_total_buffer_size()) // len(batch)

    def blocks(self, start: int, stop: int, seek_points: Array, *, small: bool) -> Iterator[Block]:
        (_, number, row), _ = blocks.seek_points_around(seek_points, start, stop)
        with self._file.reading():
            stored = self._open()
            for batch in self._batches(stored, number):
                # Each block costs time in Python, and none of these costs memory.
                counted = batch.get_total_buffer_size() // _LARGER_BLOCKS
                size = blocks.block_rows(len(batch), counted)
                for first in range(max(start, row), min(stop, row + len(batch)), size):
                    last = min(first + size, stop, row + len(batch))
                    load = partial(self._load, batch.slice(first - row, last - first), first)
                    yield Block(self._file, "row", range(first + 1, last + 1), load)
                row += len(batch)
                self._file.bytes_read = stored.tell()
                if row >= stop:
                    return

    @cached_property
    def _fields(self) -> tuple[Fields, list[int]]:
        """The config's columns, and the places of those at the file's top."""
        schema = self._reader(self._open(), []).schema
        fields = Fields(self._file, self._config, schema)
        return fields, sorted(map(schema.names.index, fields.tops))

    def _open(self) -> pa.NativeFile:
        if not self._file.is_local:
            return self._file.open()
        # The mapping lasts while any array of it does, so memory does not grow with the file.
        with pa.memory_map(self._file.path) as mapped:
            self._file.check_size(mapped.size())
            return pa.BufferReader(mapped.read_buffer())

    def _reader(self, stored: pa.NativeFile, places: list[int]) -> _IpcReader:
        options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=places)
        open_reader = pa.ipc.open_stream if self._is_stream else pa.ipc.open_file
        try:
            return open_reader(stored, options=options)
        except TypeError:  # From pandas' type for intervals, once pandas has registered it.
            raise BatchError(
                f"{self._file.name} has a column that cannot be read back, such as one from "
                'pd.cut. Store that column as text, with .astype("string").'
            ) from None

    def _batches_of(self, reader: _IpcReader, first: int) -> Iterator[pa.RecordBatch]:
        if self._is_stream:
            return islice(reader, first, None)
        return map(reader.get_batch, range(first, reader.num_record_batches))

    def _batches(self, stored: pa.NativeFile, first: int) -> Iterator[pa.RecordBatch]:
        # Arrow copies the fields that are asked for by name, so a mapped file is asked for all.
        places, is_whole = self._fields[1], self._is_mapped
        reader = self._reader(stored, [] if is_whole else places)
        self._check_size()
        for batch in self._batches_of(reader, first):
            batch = batch.select(places) if is_whole else batch
            batch.validate()
            yield batch
            self._check_size()

    @cached_property
    def _is_mapped(self) -> bool:
        """Whether the record batches are used where they lie, as local, uncompressed ones are."""
        if not self._file.is_local:
            return False
        stored = self._open()
        batch = next(filter(len, self._batches_of(self._reader(stored, []), 0)), None)
        stored.seek(0)
        whole = stored.read_buffer()
        buffers = (one for column in batch.columns for one in column.buffers()) if batch else ()
        return all(0 <= one.address - whole.address < whole.size for one in buffers if one)

    def _check_size(self) -> None:
        """Touching a mapped page that a file has lost would end the process."""
        if self._file.is_local:
            self._file.check_size(os.stat(self._file.path).st_size)

    def _load(self, batch: pa.RecordBatch, first: int, rows: Array | None = None) -> Columns:
        with self._file.reading():
            self._check_size()
            batch.validate(full=True)  # Nothing else has looked at the offsets.
            return self._fields[0].pick(batch, first, rows)
