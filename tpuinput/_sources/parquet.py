"""Parquet."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
from pyarrow import parquet

from tpuinput._batch.id_batch import Array, offsets_of, row_of
from tpuinput._config.model import Config
from tpuinput._parse.columns import TEXT_TYPES
from tpuinput._sources import blocks
from tpuinput._sources.blocks import NO_MARKS, Block, Index, thinned
from tpuinput._sources.fields import Fields
from tpuinput._storage.files import File

_WHOLE_GROUP_BYTES = 2**26  # A row group up to this size is one block, so many decode at once.
# For each column. With no buffer, Arrow holds a whole row group.
_LOCAL_BUFFER_BYTES, _REMOTE_BUFFER_BYTES = 2**14, 2**17
_SAMPLE_ROWS = 8
_NARROW_TYPES = ("BOOLEAN", "INT32", "FLOAT")


class ParquetSource:
    def __init__(self, file: File, config: Config) -> None:
        self._file, self._config = file, config
        with file.reading(), file.open() as stream:
            reader = parquet.ParquetFile(stream)
            self._footer, self._schema = reader.metadata, reader.schema_arrow
            groups = map(self._footer.row_group, range(self._footer.num_row_groups))
            self._firsts = offsets_of([group.num_rows for group in groups])
        if (np.diff(self._firsts) < 0).any() or self._firsts[-1] != self._footer.num_rows:
            raise file.damaged("its row groups do not add up to its rows")

    def index(self, most_marks: int) -> Index:
        """A mark is the first row of a row group."""
        marks = np.pad(self._firsts[np.flatnonzero(np.diff(self._firsts)), None], ((0, 0), (0, 2)))
        return Index(int(self._firsts[-1]), thinned(marks, most_marks))

    @cached_property
    def row_bytes(self) -> int:
        """It is taken from the row group whose rows are stored largest."""
        keys = self._fields.tops
        starts = tuple(f"{key}." for key in keys)
        with self._open() as reader:
            groups = list(map(self._footer.row_group, range(self._footer.num_row_groups)))
            sizes = [
                one.total_byte_size / one.num_rows if one.num_rows else -np.inf for one in groups
            ]
            number = int(np.argmax(sizes))
            # Reading must come first: asked about a damaged column before that, Arrow aborts.
            sample = next(reader.iter_batches(_SAMPLE_ROWS, [number], keys, False), None)
            if not sample:
                raise self._file.damaged(f"row group {number} has none of its rows")
            stored = sum(
                max(chunk.num_values * size, chunk.total_uncompressed_size)
                for place, leaf in enumerate(self._footer.schema)
                if f"{leaf.path}.".startswith(starts)
                for chunk in [groups[number].column(place)]
                for size in [4 if leaf.physical_type in _NARROW_TYPES else 8]
            )
        # Only the sample shows what long words in a dictionary come to.
        words = sum(one.nbytes for one in sample.columns if _holds_words(one.type)) // len(sample)
        return int(stored // groups[number].num_rows + words)

    def blocks(
        self, start: int, stop: int, marks: Array = NO_MARKS, *, small: bool = False
    ) -> Iterator[Block]:
        keys = self._fields.tops
        for group in range(row_of(self._firsts, start), len(self._firsts) - 1):
            row, end = self._firsts[group : group + 2].tolist()
            if row >= stop:
                return
            first, last = max(start, row), min(stop, end)
            if first >= last:
                continue
            size = self.row_bytes * (end - row)
            if size <= _WHOLE_GROUP_BYTES and not small:
                yield self._block(first, last, partial(self._whole, group, first - row, last - row))
                continue
            # Arrow's threads take a column each, where ours have nothing else to decode.
            use_threads = not small and self._file.is_local
            with self._open() as reader:
                rows = blocks.block_rows(end - row, size)
                for batch in reader.iter_batches(rows, [group], keys, use_threads):
                    begin, row = row, row + len(batch)
                    if max(first, begin) < min(last, row):
                        part = batch[max(first - begin, 0) : last - begin]
                        yield self._block(max(first, begin), min(last, row), partial(_same, part))
                    if row >= stop:
                        return
            self._check_end(group, row)

    @cached_property
    def _fields(self) -> Fields:
        return Fields(self._file, self._config, self._schema)

    @contextmanager
    def _open(self) -> Iterator[Any]:
        with self._file.reading(), self._file.open() as stream:
            yield parquet.ParquetFile(
                stream,
                metadata=self._footer,
                buffer_size=_LOCAL_BUFFER_BYTES if self._file.is_local else _REMOTE_BUFFER_BYTES,
                pre_buffer=False,
                page_checksum_verification=True,
            )

    def _whole(self, group: int, start: int, stop: int) -> Any:
        with self._open() as reader:
            table = reader.read_row_group(group, self._fields.tops, use_threads=False)
        self._check_end(group, int(self._firsts[group]) + len(table))
        return table[start:stop]

    def _check_end(self, group: int, row: int) -> None:
        if row != (end := self._firsts[group + 1]):
            raise self._file.damaged(f"row group {group} ends at row {row}, not {end}")

    def _block(self, first: int, last: int, decode: Callable[[], Any]) -> Block:
        decode, fields = cache(decode), self._fields

        def load(rows: Array | None = None) -> dict[str, Any]:
            return fields.pick(decode(), first, rows)

        self._file.bytes_read = self._file.size * last // int(self._firsts[-1])
        return Block(self._file, "row", range(first + 1, last + 1), load)


def _holds_words(kind: Any) -> bool:
    return _holds_words(kind.field(0).type) if kind.num_fields else kind.id in TEXT_TYPES


def _same(value: Any) -> Any:
    return value
