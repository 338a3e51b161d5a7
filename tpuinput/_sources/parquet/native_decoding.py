"""Decodes a row group's numbers, text and lists of either in one native call for all the columns.

It is faster than Arrow's decoder, and can hold to a budget of memory. At anything odd or damaged it
gives up, and Arrow decodes the rows or reports the fault.
"""

from contextlib import suppress

import numpy as np
import pyarrow as pa
from pyarrow import parquet, types

from tpuinput._batch.tables import DecodedBatch
from tpuinput._sources.layouts import NUMBER_FORMATS
from tpuinput._sources.parquet import _pages, pages
from tpuinput._sources.parquet.footer import GroupRun, ParquetFooter, is_at_hand
from tpuinput._storage.remote.ahead import MOST_HELD_BYTES

# How values are stored, by their letters in Arrow's C data interface.
_LETTERS = {"INT32": "cCsSiI", "INT64": "lL", "FLOAT": "f", "DOUBLE": "g", "BYTE_ARRAY": "UZ"}
_TEXT = {kind().id: "U" for kind in (pa.string, pa.large_string, pa.string_view)}
_TEXT |= {kind().id: "Z" for kind in (pa.binary, pa.large_binary, pa.binary_view)}
_ZSTD, _STREAMED_CODECS = 6, {2: "gzip", 4: "brotli"}  # By their numbers in parquet.thrift.
_SPARE_BYTES = 4096  # Between the columns, for them to be read as one range.


class NativeLeaves:
    """Those of a file's needed columns that the native decoder takes."""

    def __init__(self, footer: ParquetFooter) -> None:
        self.footer, self.leaves, kinds = footer, list[int](), []
        fields = {field.name: field for field in footer.schema if field.name in footer.fields.tops}
        for leaf in footer.leaves:
            field = fields.get(footer.tops[leaf])
            if field and (kind := _kind_of(field, footer.metadata.schema.column(leaf))):
                if footer.is_repetitive and kind[1] in _TEXT.values():
                    continue  # Arrow checks how far its dictionary would expand.
                self.leaves.append(leaf)
                kinds.append(kind)
        self.names = tuple(kind[0] for kind in kinds)
        self.has_text = any(kind[1] in _TEXT.values() for kind in kinds)
        self.other_names = footer.fields.tops.difference(self.names)
        self.columns = _pages.StoredColumns(kinds)
        # The fields of `Chunk` in page_reader.h, with no page left out.
        self.chunks = footer.chunk_places[:, self.leaves][:, :, [0, 0, 0, 1, 2, 3, 3]].copy("C")
        self.chunks[:, :, -1] = 0

    def held_bytes(self, group: int) -> int:
        """Returns about what a decoder of a local file keeps of dictionaries and pages."""
        reader = self.columns.open(self.chunks[group], self.footer.rows_in(group), 0)
        return (reader and reader.measure(self.footer.file.local_path)) or 0


def _kind_of(
    field: pa.Field, leaf: parquet.ColumnSchema
) -> tuple[str, str, str, bool, bool, int] | None:
    kind = field.type
    is_list = types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)
    item = kind.value_field if is_list else field
    stored = item.type.value_type if types.is_dictionary(item.type) else item.type
    letter = _TEXT.get(stored.id) or NUMBER_FORMATS.get(item.type.id, "?")
    levels = is_list, field.nullable + is_list * (1 + item.nullable)
    if (leaf.max_repetition_level, leaf.max_definition_level) != levels or "\0" in field.name:
        return None
    if letter not in _LETTERS.get(leaf.physical_type, ""):
        return None
    size = getattr(kind, "list_size", -1)
    return field.name, letter, "+L" * is_list, field.nullable, item.nullable, size


class NativeDecoder:
    """Gives the rows from the group's row `start` on."""

    def __init__(self, native: NativeLeaves, run: GroupRun, start: int) -> None:
        footer, group, download = native.footer, run.group, run.download
        chunks, gaps = native.chunks[group], []
        self._file, self._rows, self._run = footer.file, footer.rows_in(group), run
        if start > run.step:  # With fewer before it, a row is in the first two steps.
            with pages.ending_at_doubt():
                if found := footer.entries(group, download, start, native.leaves):
                    chunks, gaps = chunks.copy(), [gap for _, gap in found]
                    chunks[:, :4], chunks[:, -1] = gaps, [row for row, _ in found]
        self._chunks, self._download = chunks, footer.streamed(group, download, gaps)
        self._reader = native.columns.open(chunks, self._rows, start)

    def take(self, rows: int) -> DecodedBatch | None:
        """Call it within `File.reading`. After a None or an error, it is of no more use."""
        if self._reader is None:
            return None
        settings = _decompressed, rows, self._run.most_held, 0 if self._run.use_threads else 1
        if not self._file.is_remote and not self._file.verified:
            return self._reader.read(self._file.local_path, *settings)
        with self._file.open(self._download) as stream:
            first, last = int(self._chunks[:, 0].min()), int(self._chunks[:, 3].max())
            stored = int(np.sum(self._chunks[:, 3] - self._chunks[:, 0]))
            is_one_range = last - first <= min(stored + _SPARE_BYTES, MOST_HELD_BYTES)
            if last > self._file.size:
                return None
            if rows == self._rows and is_one_range and is_at_hand(self._download):
                stream.seek(first)
                return self._reader.read((first, stream.read_buffer(last - first)), *settings)
            return self._reader.read(stream.read_at, *settings)


def _decompressed(codec: int, stored: memoryview, size: int) -> pa.Buffer | bytes:
    """Gives other than `size` bytes if it cannot."""
    with suppress(OSError, pa.ArrowException):
        if codec == _ZSTD:
            return pa.decompress(stored, size, "zstd")
        if codec in _STREAMED_CODECS:
            stream = pa.CompressedInputStream(pa.py_buffer(stored), _STREAMED_CODECS[codec])
            return stream.read_buffer(size + 1)
    return b""
