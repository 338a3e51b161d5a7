"""Arrow's IPC formats, the file (Feather) and the stream.

Of an uncompressed one, a block reads only its own rows' bytes. No file is mapped: a change to
it would alter rows that have been handed out, or end the process.
"""

import re
import struct
from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from itertools import islice
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from tpuinput._batch.id_batch import Array, offsets_of, row_of
from tpuinput._batch.tables import DecodedBatch
from tpuinput._config.model import Config
from tpuinput._sources import blocks
from tpuinput._sources.blocks import NO_SEEK_POINTS, Block, Index, thinned
from tpuinput._sources.ipc.messages import IpcMessage, Outline, StoredBatch
from tpuinput._sources.ipc.numbers import NumberSlicer
from tpuinput._sources.ipc.slicing import (
    BatchSlicer,
    Reading,
    StoredField,
    WholeParts,
    stored_fields,
)
from tpuinput._sources.layouts import Columns, PlacedBatch, unwrapped
from tpuinput._sources.names import Fields
from tpuinput._spec.errors import BatchError
from tpuinput._storage.files import File, cached_by_file
from tpuinput._storage.remote import ahead
from tpuinput._storage.remote.downloads import MOST_PIECE_BYTES, Download, Ranges

_IpcReader: TypeAlias = pa.RecordBatchStreamReader | pa.RecordBatchFileReader
_Batch: TypeAlias = pa.RecordBatch | DecodedBatch
# A record batch's rows, those of a block, and a function from a start and a stop to those rows.
_Part: TypeAlias = tuple[int, int, Callable[[int, int], _Batch]]
# Times the usual size, since each block costs time in Python. A decoded batch is held whole anyway.
_PLAIN_BLOCKS, _DECODED_BLOCKS = 2, 4
_SMALL_BATCH_BYTES = 2**21  # Reading all of such a batch is faster than finding its parts.
_FILE_MAGIC = b"ARROW1"
# A stream opens with a marker, and the size of its schema, which is under 16 MiB.
_STREAM_START = re.compile(rb"\xff{4}...\0", re.DOTALL)


class _BatchRows(NamedTuple):
    """Rows `start` up to `stop` of the file, all in one record batch."""

    number: int
    first_row: int  # The batch's.
    start: int
    stop: int


def is_arrow(head: bytes) -> bool:
    return head.startswith(_FILE_MAGIC + b"\0") or bool(_STREAM_START.match(head))


class ArrowSource:
    def __init__(self, file: File, config: Config, head: bytes) -> None:
        self._file, self._config = file, config
        self._is_stream = not head.startswith(_FILE_MAGIC)
        self._outline, self._shared = Outline(file, is_stream=self._is_stream), WholeParts()
        with self._open() as stored:
            self._schema = self._reader(stored, []).schema

    def index(self, most_seek_points: int) -> Index:
        """A seek point is a row, the number of its record batch, and that batch's first row."""
        firsts, rows = self._firsts, self.entries(most_seek_points)
        total = int(firsts[-1])
        if self._outline.listed_rows and self._is_plain and len(rows) > 1:
            # A shard's batches have a power of two of rows, and the shuffle then cuts between them.
            rows = np.arange(0, total, 2 ** int(rows[1] - 1).bit_length())
        numbers = np.searchsorted(firsts, rows, side="right") - 1
        seek_points = np.stack([rows, numbers, firsts[numbers]], axis=1)
        return Index(total, thinned(seek_points, most_seek_points))

    def entries(self, most: int) -> Array:
        """Returns rows where reading can begin: anywhere, if no batch needs decoding."""
        if not self._is_plain:
            return self.batch_starts(most)
        return blocks.random_access_index(int(self._firsts[-1]), most).seek_points[:, 0]

    def batch_starts(self, most: int) -> Array:
        """Returns the rows where reading can begin if it decodes whole record batches."""
        rows = np.unique(self._firsts[self._firsts < self._firsts[-1]])
        return rows[:0] if self._is_stream else thinned(rows, most)

    @cached_property
    def _firsts(self) -> Array:
        """The offsets that cut the rows into record batches."""
        with self._open() as stored:
            _ = self._fields  # A file that lacks a column is refused when it is counted.
            counts = self._outline.listed_rows
            if not counts and self._file.is_remote and not self._is_stream:
                counts = _fetched_counts(self._file)
            return offsets_of(counts or _counts(self._file, self._outline, stored))

    @cached_property
    def row_bytes(self) -> int:
        """Stored states depend on it, through the size of the shuffle's window."""
        with self._open() as stored:
            if not self._is_plain:
                whole = next(filter(len, self._decoded_batches(stored, 0)))
                return int(whole.get_total_buffer_size()) // len(whole)
            batch = next(one for one in self._outline.batches(stored, 0) if one.rows)
            return self._slicer(stored, batch, {}).bytes_of(self._needed) // batch.rows

    def prefetch(self, start: int, stop: int, seek_points: Array) -> object:
        if self._is_stream:
            return (download := self._file.download_from(0, None)) and download.start()
        return ahead.first_started(self._downloads(start, stop))

    def blocks(self, start: int, stop: int, seek_points: Array, *, small: bool) -> Iterator[Block]:
        held: dict[Hashable, object] = {}
        if self._is_stream or not self._file.is_remote:
            (_, number, row), _ = blocks.seek_points_around(seek_points, start, stop)
            download = self._file.download_from(0, None)
            yield from self._blocks(_BatchRows(number, row, start, stop), download, held, small)
            return
        for rows, download in ahead.in_turn(self._downloads(start, stop), is_one_of_many=small):
            yield from self._blocks(rows, download, held, small)

    def _downloads(self, start: int, stop: int) -> ahead.Groups[_BatchRows]:
        return ahead.grouped(self._file.remote, self._wanted(start, stop), may_stream=False)

    def _wanted(self, start: int, stop: int) -> Iterator[tuple[_BatchRows, Ranges]]:
        """Cuts rows of a remote file into parts that are downloaded whole."""
        firsts, places = self._firsts.tolist(), self._outline.places
        numbers = range(row_of(self._firsts, start), min(bisect_left(firsts, stop), len(places)))
        parts = [
            _BatchRows(n, firsts[n], max(start, firsts[n]), min(stop, firsts[n + 1]))
            for n in numbers
        ]
        parts = [part for part in parts if part.start < part.stop]
        sliced = {one.number for one in parts if not self._is_mostly_needed(one)}
        with self._open() if sliced else nullcontext() as stored:
            self._outline.fetch_headers(sorted(sliced))
            for part in parts:
                if part.number in sliced:
                    yield from self._column_ranges(stored, part)
                else:
                    yield part, [places[part.number][::2]]

    def _is_mostly_needed(self, part: _BatchRows) -> bool:
        """Tells whether to fetch the whole record batch, which takes one request."""
        (at, _, end), rows = self._outline.places[part.number], part.stop - part.start
        if end - at <= _SMALL_BATCH_BYTES or self._stored_fields is None:
            return True
        is_most = 4 * rows >= self._firsts[part.number + 1] - part.first_row or not self._is_plain
        return is_most and self._needs_most_columns and end - at <= MOST_PIECE_BYTES

    @cached_property
    def _needs_most_columns(self) -> bool:
        """A shard has a small one for the holdout. In other files, one may be most of the bytes."""
        spare = len(self._schema) // 4 if self._outline.listed_rows else 0
        return len(self._fields[1]) >= len(self._schema) - spare

    def _column_ranges(
        self, stored: pa.NativeFile, part: _BatchRows
    ) -> Iterator[tuple[_BatchRows, Ranges]]:
        batch = self._outline.batch(stored, part.number)
        slicer, rows = self._slicer(stored, batch, {}), _rows_of(self._file, batch)
        if not self._is_plain:
            header = batch.message.start, batch.message.body
            yield part, [header, *slicer.ranges_of(self._needed, 0, rows)]
            return
        size = slicer.bytes_of(self._needed, dictionaries=False)
        step = max(rows * MOST_PIECE_BYTES // max(size, 1), 1)
        for start in range(part.start, part.stop, step):
            stop = min(start + step, part.stop)
            ranges = slicer.ranges_of(self._needed, start - part.first_row, stop - part.first_row)
            yield part._replace(start=start, stop=stop), ranges

    def _blocks(
        self,
        wanted: _BatchRows,
        download: Download | None,
        held: dict[Hashable, object],
        small: bool,
    ) -> Iterator[Block]:
        """The rows may continue into later record batches."""
        number, row, start, stop = wanted
        with self._open(download) as stored:
            listed = self._outline.listed_rows
            if self._is_plain:
                parts = self._plain_parts(stored, number, download, held, small)
            else:
                parts = self._decoded_parts(stored, number)
            for rows, step, cut in parts:
                self._file.check()
                if listed and listed[number] != rows:
                    raise self._file.damaged("its footer has other rows than its record batches")
                is_kept = -row % blocks.RESUME_ROWS < rows
                points = np.array([[row, number, row]]) if is_kept else NO_SEEK_POINTS
                for first in range(max(start, row), min(stop, row + rows), step):
                    last = min(first + step, stop, row + rows)
                    yield self._block(first, last, partial(cut, first - row, last - row), points)
                number += 1
                if (row := row + rows) >= stop:
                    return

    def _plain_parts(
        self,
        stored: pa.NativeFile,
        first: int,
        download: Download | None,
        held: dict[Hashable, object],
        small: bool,
    ) -> Iterator[_Part]:
        for batch in self._outline.batches(stored, first):
            rows, size = _rows_of(self._file, batch), batch.message.end - batch.message.start
            read = partial(self._read, batch, download, held)
            if size <= _SMALL_BATCH_BYTES and not batch.dictionaries:
                whole = partial(self._read_whole, batch.message, download)
                yield rows, blocks.block_rows(rows, size), whole
            elif small and self._numbers and not any(batch.table.integers(1, 2)[1::2]):  # No nulls.
                if not self._needs_most_columns:
                    size = self._slicer(stored, batch, held).bytes_of(self._needed)
                yield rows, blocks.native_block_rows(rows, size), read
            else:
                size = self._slicer(stored, batch, held).bytes_of(self._needed, dictionaries=False)
                yield rows, blocks.block_rows(rows, size // _PLAIN_BLOCKS), read
            self._file.bytes_read = batch.message.end

    def _decoded_parts(self, stored: pa.NativeFile, first: int) -> Iterator[_Part]:
        for batch in self._decoded_batches(stored, first):
            size = batch.get_total_buffer_size() // _DECODED_BLOCKS
            yield len(batch), blocks.block_rows(len(batch), size), partial(_rows_between, batch)
            self._file.bytes_read = stored.tell()

    @contextmanager
    def _open(self, download: Download | None = None) -> Iterator[pa.NativeFile]:
        with self._file.reading(), self._file.open(download) as stored:
            try:
                yield stored
            except (struct.error, IndexError):
                raise self._file.damaged("its metadata cannot be read") from None

    @cached_property
    def _fields(self) -> tuple[Fields, list[int]]:
        """The config's columns, and the places of those at the file's top."""
        fields = Fields(self._file, self._config, self._schema)
        places = sorted(map(self._schema.names.index, fields.tops))
        for place in places:
            _check_names(self._schema.field(place))
        return fields, places

    @cached_property
    def _stored_fields(self) -> list[StoredField] | None:
        """None for a big-endian file, whose bytes Arrow must swap."""
        with self._open() as stored:
            schema = self._outline.schema(stored)
            is_swapped = schema.number(0, "<h")
            return None if is_swapped else stored_fields(self._schema.types, schema.tables(1))

    @cached_property
    def _needed(self) -> list[StoredField]:
        assert self._stored_fields is not None
        return [self._stored_fields[place] for place in self._fields[1]]

    @cached_property
    def _is_plain(self) -> bool:
        """Whether rows can be read by range. Seek points, and so stored states, depend on it."""
        # A remote stream would have to be walked from its start, a request for each record batch.
        if (self._is_stream and not self._file.is_local) or (fields := self._stored_fields) is None:
            return False
        with self._open() as stored:
            if self._outline.listed_rows:  # Then we wrote it, and know without a request.
                return True
            batch = next((one for one in self._outline.batches(stored, 0) if one.rows), None)
            return not batch or not self._slicer(stored, batch, {}).is_compressed(fields)

    def _slicer(
        self, stored: pa.NativeFile, batch: StoredBatch, held: dict[Hashable, object]
    ) -> BatchSlicer:
        return BatchSlicer(Reading(self._file, stored, self._outline, self._shared, held), batch)

    def _read(
        self,
        batch: StoredBatch,
        download: Download | None,
        held: dict[Hashable, object],
        start: int,
        stop: int,
    ) -> _Batch:
        if self._numbers and (numbers := self._numbers.read(batch, start, stop)):
            return numbers
        if stop - start == batch.rows and not batch.dictionaries and self._needs_most_columns:
            return self._read_whole(batch.message, download, start, stop)
        with self._open(download) as stored:
            slicer = self._slicer(stored, batch, held)
            columns = [slicer.column(field, start, stop) for field in self._needed]
        return pa.RecordBatch.from_arrays(columns, list(self._names))

    def _read_whole(
        self, message: IpcMessage, download: Download | None, start: int, stop: int
    ) -> pa.RecordBatch:
        with self._open(download) as stored:
            stored.seek(message.start)
            whole = stored.read_buffer(message.end - message.start)
            batch = pa.ipc.read_record_batch(whole, self._schema).select(self._fields[1])
            batch.validate()
        return _rows_between(batch, start, stop)

    @cached_property
    def _numbers(self) -> NumberSlicer | None:
        return NumberSlicer.of(self._file, self._names, self._needed)

    @cached_property
    def _names(self) -> tuple[str, ...]:
        return tuple(self._schema.field(place).name for place in self._fields[1])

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

    def _decoded_batches(self, stored: pa.NativeFile, first: int) -> Iterator[pa.RecordBatch]:
        reader = self._reader(stored, self._fields[1])
        if self._is_stream:
            batches: Iterator[pa.RecordBatch] = islice(reader, first, None)
        else:
            batches = map(reader.get_batch, range(first, reader.num_record_batches))
        for batch in batches:
            batch.validate()
            yield batch

    def _block(
        self, first: int, last: int, read: Callable[[], _Batch], seek_points: Array
    ) -> Block:
        fields, held = self._fields[0], list[_Batch]()

        def valid() -> _Batch:
            if not held:
                with self._file.reading():
                    if isinstance(batch := read(), pa.RecordBatch):
                        batch.validate(full=True)  # Nothing else has seen the offsets.
                held.append(batch)
            return held[0]

        def load(rows: Array | None = None) -> Columns:
            with self._file.reading():
                return fields.pick(pa.record_batch(valid()), first, rows)

        def load_batch() -> PlacedBatch | None:
            return fields.placed(valid(), self._names)

        numbers = range(first + 1, last + 1)
        return Block(self._file, "row", numbers, load, False, seek_points, load_batch)


def _rows_of(file: File, batch: StoredBatch) -> int:
    if set(batch.table.integers(1, 2)[:1]) - {batch.rows} or batch.rows < 0:
        raise file.damaged("a column has other rows than its record batch")
    return batch.rows


def _counts(file: File, outline: Outline, stored: pa.NativeFile) -> list[int]:
    return [_rows_of(file, batch) for batch in outline.batches(stored, 0)]


@cached_by_file
def _fetched_counts(file: File) -> list[int]:
    outline = Outline(file, is_stream=False)
    outline.fetch_headers(range(len(outline.places)))
    with file.open() as stored:
        return _counts(file, outline, stored)


def _rows_between(batch: pa.RecordBatch, start: int, stop: int) -> pa.RecordBatch:
    return batch.slice(start, stop - start)


def _check_names(field: pa.Field) -> None:
    """Arrow decodes a name only when asked. A damaged one must not wait for the parser."""
    kind = unwrapped(field.type)
    field.name.encode()
    for number in range(kind.num_fields):
        _check_names(kind.field(number))
