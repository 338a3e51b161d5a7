"""Seeks to a row inside a Parquet row group, without decoding the pages before it.

pyarrow can only decode a column from its first page. So we find the page that holds the row, and
show Arrow a file in which that page follows the column's dictionary.

Neither page headers nor offset indexes have checksums, and a wrong count would pair one row's ids
with another's label. So their counts are checked against the footer, or against each other.
Whatever is in doubt raises ValueError, and the caller then decodes from the start.
"""

import io
from bisect import bisect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from tpuinput._batch.id_batch import Array
from tpuinput._sources.parquet import _pages
from tpuinput._spec.errors import Error
from tpuinput._storage.files import RangedFile

# Fields of parquet.thrift, as `find_integers` names them.
# PageHeader: type, decompressed and stored size, checksum; then, for versions 1 and 2, the number
# of values, and the encoding or the size of the repetition levels.
_HEADER = [0x01, 0x02, 0x03, 0x04, 0x0501, 0x0504, 0x0801, 0x0806]
_INDEX_PLACES = [0x040104, 0x040105]  # FileMetaData: each chunk's offset index, and its size.
# Each chunk's size, data, dictionary, codec and number of values.
_CHUNK_PLACES = [0x04010307, 0x04010309, 0x0401030B, 0x04010304, 0x04010305]
_INDEX = [0x0101, 0x0102, 0x0103]  # OffsetIndex: each page's offset, size and first row.
_DATA_PAGE, _DICTIONARY_PAGE, _DATA_PAGE_V2, _RLE = 0, 2, 3, 3
_USUAL_HEADER_BYTES, _MOST_HEADER_BYTES = 2**8, 2**15  # Statistics make the difference.
# The least that a remote request fetches: for one page's header and levels, and for all pages'.
_PAGE_REQUEST_BYTES, _CHUNK_REQUEST_BYTES = 2**15, 2**22


class Gap(NamedTuple):
    """Places in the file: a chunk's start, the data pages to leave out, and the chunk's end."""

    chunk_start: int
    start: int
    stop: int
    chunk_stop: int


class _PageHeader(NamedTuple):
    kind: int
    start: int
    body: int  # Where the header ends.
    stop: int
    decompressed_size: int
    has_checksum: bool
    values: int
    levels: int  # In version 1 their encoding, and in version 2 their size.


class _FilePart:
    """Part of a file, which is fetched at least `ahead` bytes at a time."""

    def __init__(self, stream: pa.NativeFile, stop: int, ahead: int) -> None:
        self._stream, self._stop, self._ahead = stream, min(stop, stream.size()), ahead
        self._start, self._held = 0, b""

    def read(self, at: int, size: int) -> bytes:
        _require(0 <= at <= self._stop and size >= 0)
        size = min(size, self._stop - at)
        if not self._start <= at <= self._start + len(self._held) - size:
            fetched = min(max(size, self._ahead), self._stop - at)
            self._start, self._held = at, self._stream.read_at(fetched, at)
        return self._held[at - self._start : at - self._start + size]


class ChunkPages:
    """The pages of one leaf column in one row group, and their offset index if there is one."""

    def __init__(
        self,
        stream: pa.NativeFile,
        chunk: parquet.ColumnChunkMetaData,
        leaf: parquet.ColumnSchema,
        index: bytes | None,
        *,
        is_local: bool,
    ) -> None:
        self._start = min(chunk.data_page_offset, chunk.dictionary_page_offset or 2**63)
        self._stop = self._start + chunk.total_compressed_size
        ahead = _PAGE_REQUEST_BYTES if index else _CHUNK_REQUEST_BYTES
        self._bytes = _FilePart(stream, self._stop, 0 if is_local else ahead)
        self._index, self._values, self._codec = index, chunk.num_values, chunk.compression
        self._width, self._is_local = leaf.max_repetition_level.bit_length(), is_local

    def entry(self, row: int, rows: int) -> tuple[int, Gap]:
        """Finds the last page that starts with a whole row, up to `row` of the group's `rows`.

        Returns:
            The row that it starts with, and the data pages before it.
        """
        if self._index:
            firsts = self._listed(self._index, row, rows)
        elif self._width and self._is_local:  # Remote pages would be fetched twice.
            firsts = self._counted_from_nearer_end(row, rows)
        else:
            firsts = self._counted(rows)
        first = max(one for one in firsts if one <= row)
        return first, Gap(self._start, firsts[0], firsts[first], self._stop)

    def _listed(self, index: bytes, row: int, rows: int) -> dict[int, int]:
        """Returns where the pages start, by their first rows."""
        _, (starts, sizes, firsts) = _integers(index, _INDEX)
        counts = np.diff([*firsts, rows]).tolist()
        _require(firsts[:1] == [0] and min(counts + sizes) > 0 and len(firsts) == len(starts))
        _require(np.diff([*starts, self._stop]).tolist() == sizes)
        wanted = bisect(firsts, row) - 1
        # The last page exposes a writer that counted a list's values as rows.
        for number in {wanted, len(starts) - 1} if self._width else {wanted}:
            _require(self._rows(self._header(starts[number])) == (counts[number], True))
        return dict(zip(firsts, starts, strict=True))

    def _counted(self, rows: int) -> dict[int, int]:
        """As `_listed`, by counting the rows of every page."""
        firsts, first = dict[int, int](), 0
        for page in self._data_pages():
            count, starts_row = self._rows(page)
            if starts_row:
                firsts[first] = page.start
            first += count
        _require(first == rows and 0 in firsts)
        return firsts

    def _counted_from_nearer_end(self, row: int, rows: int) -> dict[int, int]:
        """As `_listed`, for the first page and those near `row`. A list is slow to count."""
        pages = list(self._data_pages())
        if any(page.has_checksum for page in pages):  # Then damage must show, as a wrong total.
            return self._counted(rows)
        firsts = {0: pages[0].start}
        if row < rows // 2 and len(pages) > 1:
            first = 0
            for page in pages:
                count, starts_row = self._rows(page)
                if starts_row:
                    firsts[first] = page.start
                if (first := first + count) > row:
                    break
        else:
            first = rows
            for page in reversed(pages[1:]):
                count, starts_row = self._rows(page)
                if 0 < (first := first - count) <= row and starts_row:
                    return firsts | {first: page.start}
        return firsts

    def _data_pages(self) -> Iterator[_PageHeader]:
        at, values = self._start, 0
        while at < self._stop:
            page = self._header(at)
            if page.kind != _DICTIONARY_PAGE or at != self._start:
                _require(page.values > 0)
                yield page
            at, values = page.stop, values + page.values
        _require(values == self._values > 0)

    def _header(self, at: int) -> _PageHeader:
        size, fields = _pages.find_integers(self._bytes.read(at, _USUAL_HEADER_BYTES), _HEADER)
        if size < 0:
            size, fields = _integers(self._bytes.read(at, _MOST_HEADER_BYTES), _HEADER)
        (kind,), (decompressed,), (stored,), checksum = fields[:4]
        counts = {_DATA_PAGE: fields[4:6], _DATA_PAGE_V2: fields[6:]}.get(kind, [[0], [0]])
        (values,), (levels,) = counts
        body = at + size
        _require(0 <= stored <= self._stop - body and 0 <= decompressed < 2**31)
        return _PageHeader(
            kind, at, body, body + stored, decompressed, bool(checksum), values, levels
        )

    def _rows(self, page: _PageHeader) -> tuple[int, bool]:
        """Returns how many rows start in a data page, and whether its first value starts one."""
        _require(0 < page.values < 2**31)
        if not self._width:
            return page.values, True
        if page.kind == _DATA_PAGE_V2:  # Its header has a count of rows, which some got wrong.
            levels = self._bytes.read(page.body, page.levels)
        else:
            content = self._content(page)
            size = int.from_bytes(content.read(4), "little")
            _require(page.levels == _RLE and size < page.decompressed_size)
            levels = content.read(size)
        rows = _pages.count_zero_levels(levels, self._width, page.values)
        _require(rows >= 0)
        return rows, _pages.count_zero_levels(levels, self._width, 1) == 1

    def _content(self, page: _PageHeader) -> pa.NativeFile:
        """Opens a page of version 1, at least as far as its levels, which follow their size."""
        if self._codec in ("UNCOMPRESSED", "SNAPPY"):
            size = 4 + int.from_bytes(self._head(page, 4), "little")
            return pa.BufferReader(self._head(page, size))
        stored = pa.py_buffer(self._bytes.read(page.body, page.stop - page.body))
        if self._codec == "LZ4":
            return pa.BufferReader(pa.decompress(stored, page.decompressed_size, "lz4_raw"))
        return pa.CompressedInputStream(stored, self._codec)

    def _head(self, page: _PageHeader, size: int) -> bytes:
        # Snappy adds a sixth at worst, and a few bytes.
        stored = self._bytes.read(page.body, min(2 * size + 64, page.stop - page.body))
        return _pages.snappy_head(stored, size) if self._codec == "SNAPPY" else stored


def chunk_places(footer: parquet.FileMetaData) -> Array:
    """Returns each chunk's start, stop, codec and values: `[groups, leaves, 4]`, or zeros in doubt.

    It reads the footer's bytes, since Arrow aborts if it is asked about a damaged chunk.
    """
    found = np.zeros((footer.num_row_groups * footer.num_columns, 4), np.int64)
    with ending_at_doubt():
        numbers = (np.array(x, np.int64) for x in _in_footer(footer, _CHUNK_PLACES))
        sizes, starts, words, codecs, values = numbers
        _require(len(sizes) == len(starts) == len(found))
        order = np.argsort(starts)  # Only some have a dictionary. It lies just before their data.
        words = np.sort(words[(words > 0) & (words < starts.max(initial=0))])
        starts[order[np.searchsorted(starts[order], words)]] = words
        found = np.stack([starts, starts + sizes, codecs, values], axis=1)
    return found.reshape(footer.num_row_groups, footer.num_columns, 4)


def _in_footer(footer: parquet.FileMetaData, paths: list[int]) -> list[list[int]]:
    footer.write_metadata_file(sink := io.BytesIO())
    return _integers(sink.getvalue()[len(b"PAR1") :], paths)[1]


def index_places(footer: parquet.FileMetaData) -> Array:
    """Returns the start and size of each offset index: `[groups, leaves, 2]`, or no leaves."""
    starts, sizes = _in_footer(footer, _INDEX_PLACES)  # pyarrow has no property for them.
    if len(starts) == len(sizes) == footer.num_row_groups * footer.num_columns:
        return np.stack([starts, sizes], axis=1).reshape(footer.num_row_groups, -1, 2)
    return np.zeros((footer.num_row_groups, 0, 2), np.int64)


def offset_indexes(stream: pa.NativeFile, places: Array, leaves: list[int]) -> dict[int, bytes]:
    """Reads the indexes of one row group. They lie together, so one request fetches them."""
    if not len(places):
        return {}
    part = _FilePart(stream, int(places[leaves].sum(axis=1).max()), _CHUNK_REQUEST_BYTES)
    return {leaf: part.read(*places[leaf].tolist()) for leaf in leaves}


@contextmanager
def ending_at_doubt() -> Iterator[None]:
    """Suppresses what odd or damaged pages cause, and no error of the storage."""
    try:
        yield
    except (ValueError, OSError, pa.ArrowException) as error:
        if isinstance(error, Error) or getattr(error, "errno", None):
            raise


class GappedFile(RangedFile):
    """A file in which some chunks lack their first data pages, and so end early."""

    def __init__(self, stream: pa.NativeFile, gaps: Sequence[Gap]) -> None:
        super().__init__(stream.size())
        self._stream, self._gaps = stream, sorted(gaps)

    def _range(self, start: int, size: int) -> bytes:
        """Arrow reads nothing but these chunks, and takes a short read for a chunk's end."""
        gap = self._gaps[bisect(self._gaps, start, key=lambda one: one.chunk_start) - 1]
        stop, shift = start + size, gap.stop - gap.start
        before = start, min(stop, gap.start)
        after = max(start, gap.start) + shift, min(stop + shift, gap.chunk_stop)
        parts = (before, after) if shift else [(start, after[1])]
        return b"".join(self._stream.read_at(end - at, at) for at, end in parts if at < end)


class ColumnRun:
    """Columns that are decoded together, from the same row on.

    Several runs may share a reader, and each call asks it for its own number of rows.
    """

    def __init__(self, reader: parquet.ParquetReader, group: int, leaves: list[int]) -> None:
        self._reader, self._group, self._leaves = reader, group, leaves
        self._batches: Iterator[pa.RecordBatch] | None = None

    def take(self, rows: int) -> pa.Table:
        self._reader.set_batch_size(rows)
        if self._batches is None:
            self._batches = self._reader.iter_batches(rows, [self._group], self._leaves, False)
        parts = []
        for batch in self._batches:  # Arrow cuts a batch where a dictionary changes.
            parts.append(batch)
            if (rows := rows - len(batch)) <= 0:
                break
        _require(not rows)
        return pa.Table.from_batches(parts)


def joined(tables: Sequence[pa.Table], schema: pa.Schema) -> pa.Table:
    """Puts together tables of the same rows, which have different leaves of `schema`."""
    parts: dict[str, list[pa.ChunkedArray]] = {}
    for table in tables:
        for name, column in zip(table.column_names, table.columns, strict=True):
            parts.setdefault(name, []).append(column)
    columns = {
        name: _merged(schema.field(name).type, [one.combine_chunks() for one in pieces])
        for name, pieces in parts.items()
        if len(pieces) > 1
    }
    return pa.table({name: pieces[0] for name, pieces in parts.items()} | columns)


def _merged(kind: pa.DataType, parts: Sequence[pa.Array]) -> pa.Array:
    """Returns the array of structs, or lists of them, of which each part has some fields."""
    first, *others = parts
    if not others:
        _require(first.type == kind)
        return first
    _require(all(one.type.id == kind.id for one in parts))
    if pa.types.is_struct(kind):
        _require(len(set(kind.names)) == kind.num_fields)
        children = [
            _merged(field.type, [x.field(field.name) for x in parts if field.name in x.type.names])
            for field in kind
        ]
        return pa.StructArray.from_arrays(children, fields=list(kind), mask=first.is_null())
    _require(pa.types.is_list(kind) or pa.types.is_large_list(kind))
    _require(all(one.offsets.equals(first.offsets) for one in others))
    values = _merged(kind.value_type, [one.values for one in parts])
    return type(first).from_arrays(first.offsets, values, kind, mask=first.is_null())


def _integers(data: bytes, paths: list[int]) -> tuple[int, list[list[int]]]:
    size, values = _pages.find_integers(data, paths)
    _require(size > 0)
    return size, values


def _require(holds: bool) -> None:
    if not holds:
        raise ValueError("The pages are not as they are described.")
