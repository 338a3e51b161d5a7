"""Parquet."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache, cached_property, partial
from itertools import repeat

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from tpuinput._batch.id_batch import Array, offsets_of, row_of
from tpuinput._config.model import Config
from tpuinput._sources import blocks, pages
from tpuinput._sources.blocks import Block, Index, thinned
from tpuinput._sources.layouts import TEXT_TYPES, Columns, check_expansion, plain
from tpuinput._sources.names import ArrowTable, Fields
from tpuinput._spec.errors import BatchError
from tpuinput._spec.rules import Fault
from tpuinput._storage.files import File
from tpuinput._storage.remote import ahead, downloads
from tpuinput._storage.remote.downloads import Download

_WHOLE_GROUP_BYTES = 2**26  # A row group up to this size is one block, so many decode at once.
# For each column. With no buffer, Arrow holds a whole row group.
_DIRECT_BUFFER_BYTES, _BUFFER_BYTES = 2**14, 2**17
_SAMPLE_ROWS = 8
_COLUMNS_AT_ONCE = 16  # Whose pages are looked for in a remote file.
_FEW_ROWS = 256  # Among more, a row group's mean would not show one long list.
_NARROW_TYPES = ("BOOLEAN", "INT32", "FLOAT")


class ParquetSource:
    def __init__(self, file: File, config: Config) -> None:
        self._file, self._config = file, config
        self._is_fetched_in_parts = file.is_remote and file.size > downloads.TINY_BYTES
        with file.reading(), file.open() as stream:
            reader = parquet.ParquetFile(stream)
            self._footer, self._schema = reader.metadata, reader.schema_arrow
            groups = list(map(self._footer.row_group, range(self._footer.num_row_groups)))
            self._firsts = offsets_of([group.num_rows for group in groups])
            self._has_lists = any(leaf.max_repetition_level for leaf in self._footer.schema)
            self._sizes = [group.total_byte_size for group in groups]  # Decompressed.
        # Then text is read as a dictionary, whose size is checked before its words repeat.
        self._is_repetitive = sum(self._sizes) > 32 * file.size
        if (np.diff(self._firsts) < 0).any() or self._firsts[-1] != self._footer.num_rows:
            raise file.damaged("its row groups do not add up to its rows")

    def index(self, most_seek_points: int) -> Index:
        """A seek point is the first row of a row group."""
        entries = self._firsts[np.flatnonzero(np.diff(self._firsts))]
        return blocks.index_at(int(self._firsts[-1]), thinned(entries, most_seek_points))

    @cached_property
    def row_bytes(self) -> int:
        """It is taken from the row group whose rows are stored largest."""
        rows, keys = np.diff(self._firsts), self._fields.tops
        number = int(np.argmax(np.where(rows, self._sizes / np.maximum(rows, 1), -np.inf)))
        self._check_size(number)
        with self._open() as reader:
            stored = sum(
                max(chunk.num_values * size, chunk.total_uncompressed_size)
                for chunk in self._chunks(reader, number)
                for size in [4 if chunk.physical_type in _NARROW_TYPES else 8]
            )
        texts = [x.name for x in self._schema if x.name in keys and _holds_words(x.type)]
        try:
            words = self._bytes_of_words(number, texts) if texts else 0
            check_expansion(words * rows[number] * self._is_repetitive, rows[number])
        except Fault as fault:
            raise BatchError(f"{self._file.name}, row group {number}: {fault.reason}") from None
        return int(stored // rows[number] + words)

    def _bytes_of_words(self, group: int, texts: list[str]) -> int:
        """Returns those of a row. Only a sample shows what long words in a dictionary come to."""
        download = None
        if self._is_fetched_in_parts:
            ranges = self._ranges(group, self._leaves_of(texts))
            download = self._file.remote.download(ranges, is_streamed=True).start(is_due=True)
        with self._open(download) as reader:
            if not (sample := next(reader.iter_batches(_SAMPLE_ROWS, [group], texts, False), None)):
                raise self._file.damaged(f"row group {group} has none of its rows")
        return int(sum(plain(sample[name]).nbytes for name in texts)) // len(sample)

    def prefetch(self, start: int, stop: int, seek_points: Array) -> object:
        download = (
            ahead.first_started(self._downloads(start, stop)) if self._is_fetched_in_parts else None
        )
        return download, download and self.row_bytes

    def _groups(self, start: int, stop: int) -> Iterator[int]:
        """Yields the row groups that have some of these rows."""
        for group in range(row_of(self._firsts, start), len(self._firsts) - 1):
            row, end = self._firsts[group : group + 2].tolist()
            if row >= stop:
                return
            if max(start, row) < min(stop, end):
                yield group

    def _downloads(self, start: int, stop: int) -> ahead.Groups[int]:
        def wanted(group: int) -> tuple[int, list[tuple[int, int]]]:
            ranges = self._ranges(group, self._leaves)
            is_large = sum(end - at for at, end in ranges) > ahead.MOST_HELD_BYTES
            is_entered_late = start - self._firsts[group] > blocks.BLOCK_ROWS
            return group, [] if is_large and is_entered_late else ranges  # Its pages decide then.

        groups = map(wanted, self._groups(start, stop))
        return ahead.grouped(self._file.remote, groups, may_stream=True)

    def _ranges(self, group: int, leaves: Sequence[int]) -> list[tuple[int, int]]:
        return list(map(tuple, self._chunk_ranges[group, leaves].tolist()))

    def blocks(self, start: int, stop: int, seek_points: Array, *, small: bool) -> Iterator[Block]:
        keys = self._fields.tops
        groups: Iterator[tuple[int, Download | None]] = zip(self._groups(start, stop), repeat(None))
        if self._is_fetched_in_parts:
            groups = ahead.in_turn(self._downloads(start, stop), is_one_of_many=small)
        for group, download in groups:
            row, end = self._firsts[group : group + 2].tolist()
            first, last = max(start, row), min(stop, end)
            is_at_hand = not download or _is_held(download)
            size = self.row_bytes * (end - row)
            self._check_size(group)
            if size <= _WHOLE_GROUP_BYTES and not small and is_at_hand:
                whole = partial(self._whole, group, download, first - row, last - row)
                yield self._block(first, last, whole)
                continue
            rows = blocks.block_rows(end - row, size)
            if first - row > rows:  # With fewer before it, a row is in the first two blocks.
                for table in self._from_page(group, download, first - row, last - row, rows):
                    yield self._block(first, first + len(table), partial(table.slice, 0))
                    first += len(table)
                if first == last:
                    continue
            # Arrow's threads take a column each, where ours have nothing else to decode.
            use_threads = not small and self._file.is_local
            if not is_at_hand:
                ranges = self._ranges(group, self._leaves)
                download = self._file.remote.download(ranges, is_streamed=True).start(is_due=True)
            with self._open(download) as reader:
                for batch in reader.iter_batches(rows, [group], keys, use_threads):
                    begin, row = row, row + len(batch)
                    if max(first, begin) < min(last, row):
                        part = batch[max(first - begin, 0) : last - begin]
                        yield self._block(max(first, begin), min(last, row), partial(part.slice, 0))
                    if row >= stop:
                        return
            self._check_end(group, row)

    def _from_page(
        self, group: int, download: Download | None, start: int, stop: int, rows: int
    ) -> Iterator[pa.Table]:
        """Yields a group's rows from `start` on, `rows` at a time, and skips the pages before.

        At any doubt it ends early. Decoding from the start then gives the rest, or the error.
        """
        with self._file.reading(), pages.ending_at_doubt(), ExitStack() as stack:
            entries, gaps = self._entries(group, download, start)
            if not any(entries):
                return
            if download and not _is_held(download):
                ranges = [one for gap in gaps for one in (gap[:2], gap[2:])]
                download = self._file.remote.download(ranges, is_streamed=True).start(is_due=True)
            stream = stack.enter_context(self._file.open(download))
            reader = self._reader(pa.PythonFile(pages.GappedFile(stream, gaps), "r")).reader
            runs = [pages.ColumnRun(reader, group, leaves) for leaves in entries.values()]
            for entry, run in zip(entries, runs, strict=True):
                for row in range(entry, start, rows):
                    run.take(min(rows, start - row))
            schema = reader.schema_arrow
            for row in range(start, stop, rows):
                yield pages.joined([run.take(min(rows, stop - row)) for run in runs], schema)

    def _entries(
        self, group: int, download: Download | None, start: int
    ) -> tuple[dict[int, list[int]], list[pages.Gap]]:
        """Returns the leaves by the row that they are decoded from, and the pages before those."""
        rows, is_local = self._footer.row_group(group).num_rows, not download or _is_held(download)
        download = download if is_local else None
        with self._file.open(download) as stream:
            reader = self._reader(stream)
            paths = reader.reader.column_paths
            chunks = dict(zip(self._leaves, self._chunks(reader, group), strict=True))
            indexes = pages.offset_indexes(stream, self._index_places[group], self._leaves)
        if not (indexes or is_local) and start < rows // 4:
            return {}, []  # To see every header, we would fetch far more than decoding does.

        def entry_of(leaf: int) -> tuple[int, pages.Gap]:
            column, index = self._footer.schema.column(leaf), indexes.get(leaf)
            with self._file.open(download) as own:
                found = pages.ChunkPages(own, chunks[leaf], column, index, is_local=is_local)
                return found.entry(start, rows)

        # The name of another leaf may only start like one of ours.
        leaves = [leaf for leaf in chunks if paths[leaf][0] in self._fields.tops]
        with ThreadPoolExecutor(_COLUMNS_AT_ONCE, "tpuinput-pages") as threads:
            found = list((map if is_local else threads.map)(entry_of, leaves))
        entries = dict[int, list[int]]()
        for leaf, (entry, _) in zip(leaves, found, strict=True):
            entries.setdefault(entry, []).append(leaf)
        return entries, [gap for _, gap in found]

    @cached_property
    def _chunk_ranges(self) -> Array:
        return pages.chunk_ranges(self._footer)

    @cached_property
    def _index_places(self) -> Array:
        return pages.index_places(self._footer)

    @cached_property
    def _fields(self) -> Fields:
        return Fields(self._file, self._config, self._schema)

    @cached_property
    def _leaves(self) -> list[int]:
        return self._leaves_of(self._fields.tops)

    def _leaves_of(self, keys: Iterable[str]) -> list[int]:
        starts = tuple(f"{key}." for key in keys)
        return [n for n, one in enumerate(self._footer.schema) if f"{one.path}.".startswith(starts)]

    def _chunks(self, reader: parquet.ParquetFile, group: int) -> list[parquet.ColumnChunkMetaData]:
        # Asked about a damaged column before it has begun to read it, Arrow aborts.
        next(reader.reader.iter_batches(0, [group], self._leaves, False), None)
        return list(map(self._footer.row_group(group).column, self._leaves))

    def _check_size(self, group: int) -> None:
        """Refuses, before it is decoded, a row group whose footer shows that it passes a limit."""
        rows = int(self._firsts[group + 1] - self._firsts[group])
        place = f"{self._file.name}, row group {group}"
        if self._sizes[group] > max(2**28, 10_000 * self._file.size):
            raise BatchError(
                f"{place}: past 256 MiB, a row group may be at most 10,000 times the file's size, "
                f"and this one is {self._sizes[group] >> 20} MiB. Write smaller row groups."
            )
        if rows < _FEW_ROWS and self._has_lists:
            with self._open() as reader:
                most = max((one.num_values for one in self._chunks(reader, group)), default=0)
            if most > rows * blocks.MAX_LIST_VALUES:
                raise BatchError(f"{place}: {blocks.too_many_values(most // rows)}")

    @contextmanager
    def _open(self, download: Download | None = None) -> Iterator[parquet.ParquetFile]:
        with self._file.reading(), self._file.open(download) as stream:
            yield self._reader(stream, is_held=bool(download and _is_held(download)))

    def _reader(self, stream: pa.NativeFile, *, is_held: bool = False) -> parquet.ParquetFile:
        """Of a row group that is held, Arrow takes each column at once, with no copy."""
        is_direct = self._file.is_local and not self._file.verified  # Other reads call Python.
        return parquet.ParquetFile(
            stream,
            metadata=self._footer,
            buffer_size=0 if is_held else _DIRECT_BUFFER_BYTES if is_direct else _BUFFER_BYTES,
            pre_buffer=False,
            read_dictionary=self._leaves if self._is_repetitive else None,
            page_checksum_verification=True,
        )

    def _whole(self, group: int, download: Download | None, start: int, stop: int) -> pa.Table:
        with self._open(download) as reader:
            table = reader.read_row_group(group, self._fields.tops, use_threads=False)
        self._check_end(group, int(self._firsts[group]) + len(table))
        return table[start:stop]

    def _check_end(self, group: int, row: int) -> None:
        if row != (end := self._firsts[group + 1]):
            raise self._file.damaged(f"row group {group} ends at row {row}, not {end}")

    def _block(self, first: int, last: int, decode: Callable[[], ArrowTable]) -> Block:
        decode, fields = cache(decode), self._fields

        def load(rows: Array | None = None) -> Columns:
            return fields.pick(decode(), first, rows)

        self._file.bytes_read = self._file.size * last // int(self._firsts[-1])
        return Block(self._file, "row", range(first + 1, last + 1), load)


def _is_held(download: Download) -> bool:
    return download.size > 0 and not download.is_streamed


def _holds_words(kind: pa.DataType) -> bool:
    return _holds_words(kind.field(0).type) if kind.num_fields else kind.id in TEXT_TYPES
