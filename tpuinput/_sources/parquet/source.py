"""A Parquet file as blocks of rows."""

import zlib
from bisect import bisect
from collections.abc import Iterator
from functools import cached_property
from itertools import repeat
from os.path import basename

import numpy as np
import pyarrow as pa

from tpuinput._batch.id_batch import Array
from tpuinput._config.model import Config
from tpuinput._sources import blocks
from tpuinput._sources.blocks import Block, Index, thinned
from tpuinput._sources.layouts import TEXT_TYPES, check_expansion, plain
from tpuinput._sources.parquet.decoding import GroupDecoder
from tpuinput._sources.parquet.footer import GroupRun, ParquetFooter, is_at_hand
from tpuinput._sources.parquet.native_decoding import NativeLeaves
from tpuinput._spec.errors import BatchError
from tpuinput._spec.rules import Fault
from tpuinput._storage.files import File
from tpuinput._storage.remote import ahead, downloads
from tpuinput._storage.remote.downloads import Download

_WHOLE_GROUP_BYTES = 2**26  # A row group up to this size is one block, so many decode at once.
_LANE_BYTES = 16 * 2**20  # For the block and the pages of each of a shuffle's runs.
_MOST_REREAD = 6  # Blocks grow past that until the pages read for one are at most so many times it.
_NO_LIMIT = 2**62
_SAMPLE_ROWS = 8
_FEW_ROWS = 256  # Among more, a row group's mean would not show one long list.
_NARROW_TYPES = ("BOOLEAN", "INT32", "FLOAT")


class ParquetSource:
    def __init__(self, file: File, config: Config) -> None:
        self._file, self._footer = file, ParquetFooter(file, config)
        self._firsts, self._sizes = self._footer.firsts, self._footer.sizes
        self._is_fetched_in_parts = file.is_remote and file.size > downloads.TINY_BYTES

    def index(self, most_seek_points: int) -> Index:
        """A seek point is the first row of a row group."""
        entries = np.array(self._firsts)[np.flatnonzero(np.diff(self._firsts))]
        return blocks.index_at(self._firsts[-1], thinned(entries, most_seek_points))

    @cached_property
    def row_bytes(self) -> int:
        """It is taken from the row group whose rows are stored largest."""
        rows, keys = np.diff(self._firsts), self._footer.fields.tops
        number = int(np.argmax(np.where(rows, self._sizes / np.maximum(rows, 1), -np.inf)))
        self._check_size(number)
        with self._footer.open() as reader:
            stored = sum(
                max(chunk.num_values * size, chunk.total_uncompressed_size)
                for chunk in self._footer.chunks(reader, number)
                for size in [4 if chunk.physical_type in _NARROW_TYPES else 8]
            )
        texts = [x.name for x in self._footer.schema if x.name in keys and _holds_words(x.type)]
        try:
            words = self._bytes_of_words(number, texts) if texts else 0
            check_expansion(words * rows[number] * self._footer.is_repetitive, rows[number])
        except Fault as fault:
            raise BatchError(f"{self._file.name}, row group {number}: {fault.reason}") from None
        return int(stored // rows[number] + words)

    def _bytes_of_words(self, group: int, texts: list[str]) -> int:
        """Returns those of a row. Only a sample shows what long words in a dictionary come to."""
        download = None
        if self._is_fetched_in_parts:
            ranges = self._footer.ranges(group, self._footer.leaves_of(texts))
            download = self._file.remote.download(ranges, is_streamed=True).start(is_due=True)
        with self._footer.open(download) as reader:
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
        for group in range(bisect(self._firsts, start) - 1, len(self._firsts) - 1):
            row, end = self._firsts[group : group + 2]
            if row >= stop:
                return
            if max(start, row) < min(stop, end):
                yield group

    def _downloads(self, start: int, stop: int) -> ahead.Groups[int]:
        def wanted(group: int) -> tuple[int, list[tuple[int, int]]]:
            ranges = self._footer.ranges(group, self._footer.leaves)
            is_large = sum(end - at for at, end in ranges) > ahead.MOST_HELD_BYTES
            is_entered_late = start - self._firsts[group] > blocks.BLOCK_ROWS
            return group, [] if is_large and is_entered_late else ranges  # Its pages decide then.

        groups = map(wanted, self._groups(start, stop))
        return ahead.grouped(self._file.remote, groups, may_stream=True)

    def blocks(self, start: int, stop: int, seek_points: Array, *, small: bool) -> Iterator[Block]:
        _ = self._footer.fields  # A file that lacks a column is refused, even with no rows.
        groups: Iterator[tuple[int, Download | None]] = zip(self._groups(start, stop), repeat(None))
        if self._is_fetched_in_parts:
            groups = ahead.in_turn(self._downloads(start, stop), is_one_of_many=small)
        for group, download in groups:
            row, end = self._firsts[group : group + 2]
            first, last = max(start - row, 0), min(stop, end) - row
            run = self._run(group, download, last, small)
            decoder = GroupDecoder(self._native, run)
            # Runs that all took a large block at the same time would each hold two.
            shift = 0 if run.most_held else zlib.crc32(basename(self._file.local_path), row)
            while first < last:
                cut = min(first + run.step - (first + shift) % run.step, last)
                self._file.bytes_read = self._file.size * (row + cut) // self._firsts[-1]
                yield decoder.block(first, cut)
                first = cut

    def _run(self, group: int, download: Download | None, stop: int, small: bool) -> GroupRun:
        rows = self._footer.rows_in(group)
        size, most_held = self.row_bytes * rows, _NO_LIMIT
        self._check_size(group)
        if size <= _WHOLE_GROUP_BYTES and not small and is_at_hand(download):
            return GroupRun(group, download, stop, rows, most_held, False)
        step = blocks.block_rows(rows, size)
        if small and step < rows and not self._file.is_remote and (native := self._native).names:
            if not native.other_names and not native.has_text:
                step = blocks.native_block_rows(rows, size)
            held = native.held_bytes(group)
            most_held = _LANE_BYTES
            if held + size * step // rows > _LANE_BYTES:  # Then larger blocks are the better use.
                count = -(-size // max(_LANE_BYTES, held // _MOST_REREAD))
                step, most_held = -(-rows // max(count, 1)), 0
        return GroupRun(group, download, stop, step, most_held, not small and self._file.is_local)

    @cached_property
    def _native(self) -> NativeLeaves:
        with self._file.reading():
            return NativeLeaves(self._footer)

    def _check_size(self, group: int) -> None:
        """Refuses, before it is decoded, a row group whose footer shows that it passes a limit."""
        rows = self._footer.rows_in(group)
        place = f"{self._file.name}, row group {group}"
        if self._sizes[group] > max(2**28, 10_000 * self._file.size):
            raise BatchError(
                f"{place}: past 256 MiB, a row group may be at most 10,000 times the file's size, "
                f"and this one is {self._sizes[group] >> 20} MiB. Write smaller row groups."
            )
        if rows < _FEW_ROWS and self._footer.has_lists:
            with self._footer.open() as reader:
                most = max(
                    (one.num_values for one in self._footer.chunks(reader, group)), default=0
                )
            if most > rows * blocks.MAX_LIST_VALUES:
                raise BatchError(f"{place}: {blocks.too_many_values(most // rows)}")


def _holds_words(kind: pa.DataType) -> bool:
    return _holds_words(kind.field(0).type) if kind.num_fields else kind.id in TEXT_TYPES
