"""A list of files as one run of rows."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache, partial

import numpy as np
from pyarrow import fs

from tpuinput._config.model import Config, sources_of, with_sources
from tpuinput._order.workers import thread_pool
from tpuinput._pack.machine import MAX_THREADS, usable_cpus
from tpuinput._parse.chunks import Chunk
from tpuinput._parse.features import with_widths_of
from tpuinput._sources.blocks import NO_SEEK_POINTS, SAMPLE_ROWS, Block, Index, thinned
from tpuinput._sources.formats import open_source
from tpuinput._sources.layouts import has_steps
from tpuinput._sources.memory import HeldTable
from tpuinput._spec.checks import quoted, whole_number
from tpuinput._spec.errors import BatchError
from tpuinput._storage.documents import Files
from tpuinput._storage.files import File, cached_by_file
from tpuinput._storage.listing import fingerprint, list_files

_MAX_DEFAULT_THREADS = 64  # Each holds a block or a batch in memory.
_MOST_SEEK_POINTS = 2**16  # Over all files, unless many. The shuffle's layout depends on it.
_SAMPLED_FILES = 3
_OPEN_SOURCES = 128  # Each keeps its file's footer or dialect.


@cached_by_file
def _index(file: File, config: Config, most_seek_points: int) -> Index:
    return open_source(file, config).index(most_seek_points)


@cached_by_file
def _with_shapes(file: File, config: Config) -> Config | None:
    """Returns None for a file with no rows. A fault is left for the step that holds its row."""
    for rows in (SAMPLE_ROWS, 1):
        with suppress(BatchError):
            blocks = open_source(file, config).blocks(0, rows, NO_SEEK_POINTS, small=True)
            if (block := next(blocks, None)) is None:
                return None
            chunk, sources = Chunk(config, block), sources_of(config)
            stepped = {name for name, column in chunk.columns.items() if has_steps(column)}
            found = (
                replace(one, has_steps=one.spec.sequence and not stepped.isdisjoint(one.columns))
                for one in sources
            )
            return with_sources(with_widths_of(chunk), found)
    return config


class Corpus:
    def __init__(
        self,
        config: Config,
        files: Files,
        filesystem: fs.FileSystem | None = None,
        num_threads: int | None = None,
    ) -> None:
        self._config, self.files = config, list_files(files, filesystem, partial(HeldTable, config))
        if num_threads is None:
            num_threads = min(usable_cpus(), _MAX_DEFAULT_THREADS)
        self.num_threads = whole_number("num_threads", num_threads, maximum=MAX_THREADS)
        self.first_rows = {0: 0}  # By file, for those whose place is known.
        self._counts: list[int | None] = [None] * len(self.files)
        self._indexes: list[Index | None] = [None] * len(self.files)
        listed = self.files
        self.source = lru_cache(_OPEN_SOURCES)(lambda file: open_source(listed[file], config))

    @cached_property
    def config(self) -> Config:
        """The config, with the shapes that only the first rows tell: dense widths, and steps."""
        config = self._config
        if not config.data.dense and not any(one.spec.sequence for one in sources_of(config)):
            return config
        return next(filter(None, (_with_shapes(file, config) for file in self.files)), config)

    def empty(self) -> BatchError:
        """Returns the error for files that have no rows."""
        names = quoted((file.name for file in self.files), most=3)
        return BatchError(f"There are no rows in {names}.")

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.files)

    @cached_property
    def row_bytes(self) -> int:
        """About what a row takes in memory, by a few of the files."""
        filled = np.flatnonzero([index.rows for index in self.indexes()])
        sample = thinned(filled, _SAMPLED_FILES).tolist()
        return max((self.source(number).row_bytes for number in sample), default=0)

    def index(self, number: int) -> Index:
        known, file = self._indexes[number], self.files[number]
        if known is None:
            known = _index(file, self._config, max(_MOST_SEEK_POINTS // len(self.files), 4))
            self.learn(number, known)
        return known

    def learn(self, number: int, index: Index) -> None:
        self._indexes[number], self._counts[number] = index, index.rows

    def indexes(self, numbers: Sequence[int] | None = None) -> list[Index]:
        """Returns the indexes of these files, or of all, and makes those missing on threads."""
        numbers = range(len(self.files)) if numbers is None else numbers
        if missing := [number for number in numbers if self._indexes[number] is None]:
            with thread_pool(self.num_threads) as pool:
                list(pool.map(self.index, missing))
        return list(map(self.index, numbers))

    def count(self, number: int) -> int:
        known = self._counts[number]
        return self.index(number).rows if known is None else known

    def count_all(self) -> int:
        self.indexes([number for number, known in enumerate(self._counts) if known is None])
        return sum(map(self.count, range(len(self.files))))

    def nearest_file(self, row: int) -> tuple[int, int]:
        """Returns the last file known to start before `row`, and its first row."""
        known = self.first_rows.copy()  # Another thread may be adding to it.
        return max(item for item in known.items() if item[1] < row or item[0] == 0)

    def blocks(self, start: int, stop: int) -> Iterator[Block]:
        """Yields the rows from `start` up to `stop` or the end, over all files."""
        first_file, first_row = self.nearest_file(start)
        for number in range(first_file, len(self.files)):
            if first_row >= stop:
                return
            self.first_rows[number] = first_row
            known, begin = self._counts[number], max(start - first_row, 0)
            if known is None or begin < known or not known:
                row = yield from self._file_blocks(number, begin, stop - first_row, small=False)
                if first_row + row >= stop:
                    return
                if row > begin or not begin:
                    self._counts[number] = row
            first_row += self.count(number)

    def blocks_of(self, spans: Iterable[tuple[int, int, int]]) -> Iterator[Block]:
        """Yields rows given by file, start and stop, in blocks small enough to hold many."""
        for number, start, stop in spans:
            yield from self._file_blocks(number, start, stop, small=True)

    def _file_blocks(
        self, number: int, start: int, stop: int, *, small: bool
    ) -> Generator[Block, None, int]:
        """Returns the row that it stopped at."""
        index, known, row = self._indexes[number], self._counts[number], start
        seek_points = index.seek_points if index else NO_SEEK_POINTS
        for block in self.source(number).blocks(start, stop, seek_points, small=small):
            row += len(block.numbers)
            yield block
        if row < stop and known is not None and row != max(known, start):
            name = self.files[number].name
            raise BatchError(f"{name} had {known} rows, and changed while being read.")
        return row
