"""What a Parquet file's footer says, and Arrow's readers of that file."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from tpuinput._batch.id_batch import Array, offsets_of
from tpuinput._config.model import Config
from tpuinput._sources.names import Fields
from tpuinput._sources.parquet import pages
from tpuinput._storage.files import File
from tpuinput._storage.remote.downloads import Download

# For each column. With no buffer, Arrow holds a whole row group.
_DIRECT_BUFFER_BYTES, _BUFFER_BYTES = 2**14, 2**17
_COLUMNS_AT_ONCE = 16  # Whose pages are looked for in a remote file.


class GroupRun(NamedTuple):
    """How some rows of one row group are decoded."""

    group: int
    download: Download | None
    stop: int  # The row of the group that it ends before.
    step: int  # The rows of a block.
    # The bytes of dictionaries and pages to keep from block to block. The others are read again.
    most_held: int
    use_threads: bool  # Whether several threads take a column each.


class ParquetFooter:
    """Threads may share it. A leaf is the number of a stored column.

    Attributes:
        firsts: The offsets that cut the rows into row groups.
        sizes: The bytes of each row group, decompressed.
        tops: For each leaf, the name of the field at the schema's top that it belongs to.
        is_repetitive: Whether text is read as a dictionary, to check its size before it expands.
    """

    def __init__(self, file: File, config: Config) -> None:
        self.file, self._config = file, config
        with file.reading(), file.open() as stream:
            reader = parquet.ParquetFile(stream)
            self.metadata, self.schema = reader.metadata, reader.schema_arrow
            self.tops: list[str] = [path[0] for path in reader.reader.column_paths]
            groups = list(map(self.metadata.row_group, range(self.metadata.num_row_groups)))
            self.firsts: list[int] = offsets_of([group.num_rows for group in groups]).tolist()
            self.has_lists = any(leaf.max_repetition_level for leaf in self.metadata.schema)
            self.sizes: list[int] = [group.total_byte_size for group in groups]
        self.is_repetitive = sum(self.sizes) > 32 * file.size
        if (np.diff(self.firsts) < 0).any() or self.firsts[-1] != self.metadata.num_rows:
            raise file.damaged("its row groups do not add up to its rows")

    def rows_in(self, group: int) -> int:
        return self.firsts[group + 1] - self.firsts[group]

    @cached_property
    def fields(self) -> Fields:
        return Fields(self.file, self._config, self.schema)

    @cached_property
    def leaves(self) -> list[int]:
        """Those that Arrow reads for the config's columns."""
        return self.leaves_of(self.fields.tops)

    def leaves_of(self, keys: Iterable[str]) -> list[int]:
        starts = tuple(f"{key}." for key in keys)
        paths = (f"{leaf.path}." for leaf in self.metadata.schema)
        return [number for number, path in enumerate(paths) if path.startswith(starts)]

    @cached_property
    def chunk_places(self) -> Array:
        return pages.chunk_places(self.metadata)

    def ranges(self, group: int, leaves: Sequence[int]) -> list[tuple[int, int]]:
        return list(map(tuple, self.chunk_places[group, leaves, :2].tolist()))

    def chunks(self, reader: parquet.ParquetFile, group: int) -> list[parquet.ColumnChunkMetaData]:
        # Asked about a damaged column before it has begun to read it, Arrow aborts.
        next(reader.reader.iter_batches(0, [group], self.leaves, False), None)
        return list(map(self.metadata.row_group(group).column, self.leaves))

    def entries(
        self, group: int, download: Download | None, start: int, leaves: Sequence[int]
    ) -> list[tuple[int, pages.Gap]]:
        """Returns for each leaf the row to decode from, up to `start`, and the pages before that.

        The list is empty if no page can be left out. Call it within `pages.ending_at_doubt`.
        """
        rows, at_hand = self.rows_in(group), is_at_hand(download)
        download = download if at_hand else None
        with self.file.open(download) as stream:
            chunks = dict(zip(self.leaves, self.chunks(self.reader(stream), group), strict=True))
            indexes = pages.offset_indexes(stream, self._index_places[group], self.leaves)
        if not (indexes or at_hand) and start < rows // 4:
            return []  # To see every header, we would fetch far more than decoding does.

        def entry_of(leaf: int) -> tuple[int, pages.Gap]:
            column, index = self.metadata.schema.column(leaf), indexes.get(leaf)
            with self.file.open(download) as file:
                found = pages.ChunkPages(file, chunks[leaf], column, index, is_local=at_hand)
                return found.entry(start, rows)

        with ThreadPoolExecutor(_COLUMNS_AT_ONCE, "tpuinput-pages") as threads:
            found = list((map if at_hand else threads.map)(entry_of, leaves))
        return found if any(row for row, _ in found) else []

    def streamed(
        self, group: int, download: Download | None, gaps: Sequence[pages.Gap]
    ) -> Download | None:
        """Returns a download that has the row group, or all but these gaps of some leaves."""
        if is_at_hand(download):
            return download
        ranges = [one for gap in gaps for one in (gap[:2], gap[2:])]
        ranges = ranges or self.ranges(group, self.leaves)
        return self.file.remote.download(ranges, is_streamed=True).start(is_due=True)

    @contextmanager
    def open(self, download: Download | None = None) -> Iterator[parquet.ParquetFile]:
        with self.file.reading(), self.file.open(download) as stream:
            yield self.reader(stream, is_held=download is not None and is_at_hand(download))

    def reader(self, stream: pa.NativeFile, *, is_held: bool = False) -> parquet.ParquetFile:
        """Of a row group that is held, Arrow takes each column at once, with no copy."""
        is_direct = self.file.is_local and not self.file.verified  # Other reads call Python.
        return parquet.ParquetFile(
            stream,
            metadata=self.metadata,
            buffer_size=0 if is_held else _DIRECT_BUFFER_BYTES if is_direct else _BUFFER_BYTES,
            pre_buffer=False,
            read_dictionary=self.leaves if self.is_repetitive else None,
            page_checksum_verification=True,
        )

    @cached_property
    def _index_places(self) -> Array:
        return pages.index_places(self.metadata)


def is_at_hand(download: Download | None) -> bool:
    """Tells whether a row group's bytes can be read in any order with no further request."""
    return not download or (download.size > 0 and not download.is_streamed)
