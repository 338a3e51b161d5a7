"""A list of files as one run of rows."""

import copy
import operator
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache, partial

import numpy as np
from pyarrow import fs

from tpuinput._batch.id_batch import Array
from tpuinput._config.histories.views import as_stored
from tpuinput._config.model import (
    Config,
    detached,
    histories_of,
    is_prepared_log,
    joins_of,
    sources_of,
    with_sources,
)
from tpuinput._order.entry_points import EntryPoint, EntryPoints
from tpuinput._order.held_log import HeldLog
from tpuinput._order.workers import Prefetches, after_fork, thread_pool
from tpuinput._pack.machine import MAX_THREADS, usable_cpus
from tpuinput._parse.features import parse_block, with_widths_of
from tpuinput._parse.histories.sequences import with_types_of
from tpuinput._parse.histories.store_files import PreparedRows
from tpuinput._parse.joins.joined import chunk_of
from tpuinput._parse.joins.side_table import side_files
from tpuinput._parse.rows import Rows
from tpuinput._sources.blocks import NO_SEEK_POINTS, SAMPLE_ROWS, Block, Index, Source, thinned
from tpuinput._sources.digests import sampled_digest, samples_for
from tpuinput._sources.formats import open_source
from tpuinput._sources.layouts import has_steps
from tpuinput._sources.memory import HeldTable
from tpuinput._spec.checks import quoted, whole_number
from tpuinput._spec.errors import BatchError, SpecError
from tpuinput._storage.documents import Files
from tpuinput._storage.files import File, cached_by_file
from tpuinput._storage.listing import Listing, list_files
from tpuinput._storage.remote import REQUESTS_AT_ONCE, downloads

_MAX_DEFAULT_THREADS = 64  # Each holds a block or a batch in memory.
_MOST_SEEK_POINTS = 2**16  # Over all files, unless many. The shuffle's layout depends on it.
_SAMPLED_FILES = 3
_OPEN_SOURCES = 128  # Each keeps its file's footer or dialect.
# A lane opens a remote span when it is a block away, or so many rows, and at most so many spans.
_ROWS_AHEAD, _SPANS_AHEAD = 8192, 3


def seek_points_for(num_files: int) -> int:
    """Returns the most seek points to keep of each file."""
    return max(_MOST_SEEK_POINTS // num_files, 4)


@cached_by_file
def _index(file: File, config: Config, most_seek_points: int) -> Index:
    return open_source(file, config).index(most_seek_points)


def _with_shapes(file: File, config: Config) -> Config | None:
    """Returns None for a file with no rows. A fault is left for the step that holds its row."""
    for rows in (SAMPLE_ROWS, 1):
        with suppress(BatchError):
            blocks = open_source(file, config).blocks(0, rows, NO_SEEK_POINTS, small=True)
            if (block := next(blocks, None)) is None:
                return None
            chunk = chunk_of(as_stored(config), block)
            if not len(chunk.loaded):
                continue
            stepped = {name for name, column in chunk.columns.items() if has_steps(column)}
            found = (
                replace(one, has_steps=one.spec.sequence and not stepped.isdisjoint(one.columns))
                if not one.history
                else one
                for one in sources_of(config)
            )
            chunk.config = with_types_of(chunk, config)
            return with_sources(with_widths_of(chunk), found)
    return config


_with_known_shapes = cached_by_file(_with_shapes)


def _with_first_shapes(config: Config, files: Sequence[File]) -> Config:
    data = config.data
    if not (data.dense or data.sequences or any(one.spec.sequence for one in sources_of(config))):
        return config
    # A cache would give back an equal config, with side tables that may since have changed.
    with_shapes = _with_shapes if joins_of(config.prepared_from or config) else _with_known_shapes
    found = next(filter(None, (with_shapes(file, config) for file in files)), config)
    return with_types_of(None, found)


class Corpus:
    def __init__(
        self,
        config: Config,
        files: Files,
        filesystem: fs.FileSystem | None = None,
        num_threads: int | None = None,
        *,
        history_files: Files | None = None,
        mixes: bool = False,
    ) -> None:
        """`history_files` and `mixes` are those of `HeldLog`, for a raw log with histories."""
        self.given_config, hold = config, partial(HeldTable, as_stored(config))
        self.files = list_files(files, filesystem, hold)
        if history_files is not None and not histories_of(config):
            raise SpecError("history_files is for a config with a [histories.NAME] section.")
        if num_threads is None:
            num_threads = min(usable_cpus(), _MAX_DEFAULT_THREADS)
        self.num_threads = whole_number("num_threads", num_threads, maximum=MAX_THREADS)
        self.is_remote = any(file.is_remote for file in self.files)
        # For work on each file, which in a bucket is mostly waiting.
        self.files_at_once = max(self.num_threads, REQUESTS_AT_ONCE * self.is_remote)
        self.most_seek_points = seek_points_for(len(self.files))
        self.samples = samples_for(len(self.files))
        self.entry_points = EntryPoints()
        # Subsets share these.
        self._counts: dict[File, int] = {}
        self._indexes: dict[tuple[File, int], Index] = {}
        self._digests: dict[tuple[File, int], int] = {}
        self._config = cache(partial(_with_first_shapes, config, self.files))
        self._source = lru_cache(_OPEN_SOURCES)(lambda file: open_source(file, config))
        self._log: HeldLog | None = None
        self._prepared: PreparedRows | None = None
        if is_prepared_log(config):
            self._prepared = PreparedRows(config)
            after_fork(self._prepared, PreparedRows.renew_locks)
        elif histories_of(config):
            others = []
            if history_files is not None:  # `HeldLog` takes each one's events once.
                others = list_files(history_files, filesystem, hold, warns_of_repeats=False)
            self._config = cache(partial(_with_first_shapes, config, [*others, *self.files]))
            threads = self.num_threads
            self._log = HeldLog(
                self._config, self.files, others, self._source, threads, mixes=mixes
            )

    def as_stored(self) -> "Corpus":
        """Returns the same files with no histories, so that each row is read as it stands."""
        if not histories_of(self.given_config):
            return self
        return Corpus(as_stored(self.config), Listing(self.files), None, self.num_threads)

    def parse(self, block: Block, *, check_ids: bool = True) -> Rows:
        """Like `parse_block`. Any histories are left for `cutting.cut_histories`."""
        if parser := self._log or self._prepared:
            return parser.parse(block, check_ids=check_ids)
        return parse_block(self.config, block, check_ids=check_ids)

    def subset(self, files: Sequence[File], most_seek_points: int | None = None) -> "Corpus":
        """Returns some of the files as a run of rows of their own."""
        other = copy.copy(self)
        other.files, other.entry_points = list(files), EntryPoints()
        other.most_seek_points = most_seek_points or self.most_seek_points
        return other

    @property
    def config(self) -> Config:
        """The config, with the shapes that only the first rows tell: widths, steps and types."""
        return self._config()

    def source(self, number: int) -> Source:
        return (self._log.source if self._log else self._source)(self.files[number])

    def input_names(self) -> list[str]:
        """Returns the name of each file that is read, side tables included."""
        return [file.name for file in [*self.files, *side_files(self.given_config)]]

    def empty(self) -> BatchError:
        """Returns the error for files that have no rows."""
        names = quoted((file.name for file in self.files), most=3)
        return BatchError(f"There are no rows in {names}.")

    @property
    def row_bytes(self) -> int:
        """About what a row takes in memory, by a few of the files."""
        filled = np.flatnonzero([index.rows for index in self.indexes()])
        sample = thinned(filled, _SAMPLED_FILES).tolist()
        return max((self.source(number).row_bytes for number in sample), default=0)

    def digest(self, file: File, samples: int) -> int:
        """Digests a file's size, and so many pieces of it from its start to its end."""
        if (file, samples) not in self._digests:
            self.learn_digest(file, samples, sampled_digest(file, samples))
        return self._digests[file, samples]

    def learn_digest(self, file: File, samples: int, digest: int) -> None:
        self._digests[file, samples] = digest

    def index(self, number: int) -> Index:
        file, most = self.files[number], self.most_seek_points
        if (file, most) not in self._indexes:
            if self._log:
                self.learn(number, self._log.source(file).index(most))
            else:
                self.learn(number, _index(file, detached(self.given_config), most))
            if file.is_remote and file.size <= downloads.TINY_BYTES:
                self.digest(file, self.samples)  # A state would fetch its bytes again for that.
        return self._indexes[file, most]

    def learn(self, number: int, index: Index) -> None:
        file = self.files[number]
        self._indexes[file, self.most_seek_points], self._counts[file] = index, index.rows

    def index_all(self, subsets: Iterable["Corpus"]) -> None:
        """Makes the indexes that are missing, on threads."""
        missing = [
            partial(subset.index, number)
            for subset in subsets
            for number, file in enumerate(subset.files)
            if (file, subset.most_seek_points) not in self._indexes
        ]
        if missing:
            with thread_pool(self.files_at_once) as pool:
                list(pool.map(operator.call, missing))

    def indexes(self) -> list[Index]:
        self.index_all([self])
        return list(map(self.index, range(len(self.files))))

    def count(self, number: int) -> int:
        known = self._counts.get(self.files[number])
        return self.index(number).rows if known is None else known

    def count_all(self) -> int:
        self.index_all([self.subset([file for file in self.files if file not in self._counts])])
        return sum(self._counts[file] for file in self.files)

    def rows_up_to(self, rows: int) -> int:
        """Returns `rows`, or all the rows if they are fewer. It counts as few files as it can."""
        point = self.entry_points.before(rows)
        known, number = point.row - point.file_row, point.file
        while max(known, self.entry_points.rows_seen) < rows and number < len(self.files):
            known += self.count(number)
            number += 1
            if number < len(self.files):
                self.entry_points.add(EntryPoint(known, number))
        return min(max(known, self.entry_points.rows_seen), rows)

    def blocks(self, start: int, stop: int) -> Iterator[Block]:
        """Yields the rows from `start` up to `stop` or the end, over all files."""
        point = self.entry_points.before(start)
        first_row = point.row - point.file_row
        hint = np.array([point[2:]]) if point.file_row else NO_SEEK_POINTS
        coming = Prefetches()
        for number in range(point.file, len(self.files)):
            if first_row >= stop:
                return
            self.entry_points.add(EntryPoint(first_row, number))
            known, begin = self._counts.get(self.files[number]), max(start - first_row, 0)
            if known is None or begin < known or not known:
                row, left = begin, stop - first_row
                self._prefetch_after(number, left, coming)
                for block in self._file_blocks(number, begin, left, hint, coming.take(number)):
                    row += len(block.numbers)
                    self.entry_points.note_rows(first_row + row)
                    for inner in block.seek_points.tolist():
                        self.entry_points.add(EntryPoint(first_row + inner[0], number, *inner))
                    yield block
                if first_row + row >= stop:
                    return
                if row > begin or not begin:
                    self._counts[self.files[number]] = row
            first_row, hint = first_row + self.count(number), NO_SEEK_POINTS

    def _prefetch_after(self, number: int, rows: int, coming: Prefetches) -> None:
        """Opens the next few files, of a run that has so many rows from this file's start on."""
        size, last = 0, min(number + REQUESTS_AT_ONCE, len(self.files) - 1)
        for later in range(number + 1, last + 1) if self.is_remote else ():
            rows -= self._counts.get(self.files[later - 1], 0)
            if rows <= 0 or size >= downloads.DEEP_BYTES:
                return
            coming.start(later, partial(self._prefetch, later, 0, rows))
            size += self.files[later].size

    def _prefetch(self, number: int, start: int, stop: int) -> object:
        if not (file := self.files[number]).is_remote:
            return None
        index = self._indexes.get((file, self.most_seek_points))
        seek_points = index.seek_points if index else NO_SEEK_POINTS
        return self.source(number).prefetch(start, stop, seek_points)

    def blocks_of(self, spans: Iterable[tuple[int, int, int]]) -> Iterator[Block]:
        """Yields rows given by file, start and stop, in blocks small enough to hold many.

        The call itself starts the first download, so that those of many lanes run at once.
        """
        listed, coming = list(spans), Prefetches()

        def prefetch(first: int, rows_before: int, lead: int) -> None:
            for place, (number, start, stop) in enumerate(
                listed[first : first + _SPANS_AHEAD], first
            ):
                if not self.is_remote or rows_before >= max(lead, _ROWS_AHEAD):
                    return
                coming.start(place, partial(self._prefetch, number, start, stop))
                rows_before += stop - start

        def blocks() -> Iterator[Block]:
            for place, (number, row, stop) in enumerate(listed):
                found = self._file_blocks(
                    number, row, stop, NO_SEEK_POINTS, coming.take(place), small=True
                )
                for block in found:
                    row += len(block.numbers)
                    prefetch(place + 1, stop - row, len(block.numbers))
                    yield block

        prefetch(0, 0, 0)
        return blocks()

    def _file_blocks(
        self,
        number: int,
        start: int,
        stop: int,
        seek_points: Array,
        prefetched: object,
        *,
        small: bool = False,
    ) -> Iterator[Block]:
        """`seek_points` serve a file that has no index. `prefetched` is held until it is in use."""
        file, row = self.files[number], start
        index, known = self._indexes.get((file, self.most_seek_points)), self._counts.get(file)
        seek_points = index.seek_points if index else seek_points
        for block in self.source(number).blocks(start, stop, seek_points, small=small):
            row, prefetched = row + len(block.numbers), None  # noqa: F841
            yield block
        if row < stop and known is not None and row != max(known, start):
            raise BatchError(f"{file.name} had {known} rows, and changed while being read.")
