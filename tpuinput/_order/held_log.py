"""A raw log with histories, parsed whole and held in memory."""

import sys
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tpuinput._batch.id_batch import Array, offsets_of
from tpuinput._config.model import Config, histories_of
from tpuinput._order.shuffle import random_order
from tpuinput._order.workers import after_fork, map_ahead, thread_pool
from tpuinput._pack.machine import memory_limit
from tpuinput._parse.bad_rows import BadRows
from tpuinput._parse.histories import grouping
from tpuinput._parse.histories.cutting import EventStore
from tpuinput._parse.histories.events import TIME, LogParser, ParsedLog
from tpuinput._parse.rows import Rows, join
from tpuinput._sources import blocks
from tpuinput._sources.blocks import NO_SEEK_POINTS, Block, Index, Source
from tpuinput._spec.errors import CapacityError
from tpuinput._storage.files import File

_MEMORY_SHARE = 4  # Grouping takes about three times the parsed log again.


class _FileRows(NamedTuple):
    """A `Source` of the rows that `min_length` leaves of one file."""

    file: File
    picks: Array  # Their places among all the log's rows, in the order that they are read in.
    checksum: int
    row_bytes: int

    def index(self, most_seek_points: int) -> Index:  # type: ignore[override]
        found = blocks.random_access_index(len(self.picks), most_seek_points)
        return found._replace(checksum=self.checksum)

    def prefetch(self, start: int, stop: int, seek_points: Array) -> None:
        return None

    def blocks(self, start: int, stop: int, seek_points: Array, *, small: bool) -> Iterator[Block]:
        """A block has no cells. Its numbers are places among `picks`, for `HeldLog.parse`."""
        for first in range(start, stop := min(stop, len(self.picks)), blocks.BLOCK_ROWS):
            yield Block(self.file, "row", range(first, min(first + blocks.BLOCK_ROWS, stop)), dict)


class _Grouped(NamedTuple):
    rows: Rows
    store: EventStore
    ends: list[Array]  # For each history.
    files: dict[File, _FileRows]


class HeldLog:
    """It reads the files at its first use. Threads may share one.

    Args:
        config: Gives the config, with the shapes that the first rows tell.
        files: Those whose rows are read.
        history_files: Those that only give events. Between equal times, theirs come first.
        open_file: Gives the source of a file as it is stored.
        num_threads: The threads that parse.
        mixes: Whether each file's rows come in a fixed random order. A log is often sorted by user,
            and a shuffle of 32 runs of it would then give batches of a few users.
    """

    def __init__(
        self,
        config: Callable[[], Config],
        files: Sequence[File],
        history_files: Sequence[File],
        open_file: Callable[[File], Source],
        num_threads: int,
        *,
        mixes: bool,
    ) -> None:
        self._config, self._open_file, self._threads = config, open_file, num_threads
        # A file that is in both lists, perhaps through a link, gives its events once.
        same = {file.real_path or file: file for file in [*history_files, *files]}
        others = (same[file.real_path or file] for file in history_files)
        self._files, self._all = set(files), list(dict.fromkeys([*others, *files]))
        self._mixes, self._lock = mixes, threading.Lock()
        self._grouped: _Grouped | None = None
        after_fork(self, HeldLog._renew_lock)

    def _renew_lock(self) -> None:
        self._lock = threading.Lock()

    def source(self, file: File) -> Source:
        return self._loaded().files[file]

    def parse(self, block: Block, *, check_ids: bool = True) -> Rows:
        """Returns the rows of a block from `source`, whose ids have all been checked."""
        rows, store, ends, files = self._loaded()
        picks = files[block.file].picks[np.asarray(block.numbers)]
        return store.attached_to(rows.reordered(picks), self._config(), [x[picks] for x in ends])

    def _loaded(self) -> _Grouped:
        if self._grouped is None:
            with self._lock:
                self._grouped = self._grouped or self._group()
        return self._grouped

    def _group(self) -> _Grouped:
        config = self._config()
        parts, counts, size = self._parsed(config)
        tables = [one.table for one in parts if one.table is not None]
        rows = (
            join([one.rows for one in parts], wide=False) if parts else Rows([], np.zeros((0, 0)))
        )
        del parts
        is_good = ~rows.skipped
        is_used = np.ones(len(rows), bool)  # A bad row stays, to be counted.
        stored, ends = {}, []
        log = pa.concat_tables(tables) if tables else pa.table({})
        for history in histories_of(config) if log else ():
            events, users = grouping.grouped(history, log)
            if not len(events.times):
                raise grouping.no_events(history)
            stops, are_long = grouping.rows_in(history, events, users, log[TIME].to_numpy())
            stored[history.name] = events
            ends.append(np.zeros(len(rows), np.int64))
            ends[-1][is_good] = stops
            is_used[is_good] &= are_long
        if len(rows) and not log:
            (bad := BadRows(config.data, quiet=True)).add(rows.errors())
            bad.check_all(len(rows))
        if log and not is_used[is_good].any():
            raise grouping.no_rows_left(histories_of(config))

        files, firsts = {}, offsets_of(counts)
        for file, start, stop in zip(self._all, firsts, firsts[1:], strict=False):
            picks = start + np.flatnonzero(is_used[start:stop])
            picks = picks[random_order(len(picks), len(picks))] if self._mixes else picks
            checksum = zlib.crc32(is_used[start:stop].tobytes())
            files[file] = _FileRows(file, picks, checksum, size // max(len(rows), 1))
        return _Grouped(rows, EventStore(stored), ends, files)

    def _parsed(self, config: Config) -> tuple[list[ParsedLog], list[int], int]:
        """Returns each block's rows, the number in each file, and their bytes but for events."""
        parser, counts = LogParser(config), dict.fromkeys(self._all, 0)
        read = partial(self._open_blocks, counts)
        parts, row_bytes, event_bytes, others = [], 0, 0, BadRows(config.data)
        with thread_pool(self._threads) as pool:
            each = map_ahead(pool, lambda x: (x.file, parser(x)), read(), self._threads + 1)
            for file, parsed in each:
                parts.append(parsed)
                row_bytes += _bytes_in(parsed.rows)
                event_bytes += 0 if parsed.table is None else parsed.table.nbytes
                if file not in self._files:  # No step will count these.
                    others.add(parsed.rows.errors())
                if row_bytes + event_bytes > (most := memory_limit() // _MEMORY_SHARE):
                    raise CapacityError(
                        "Histories from raw files need the whole log in memory, and this one takes "
                        f"over {most / 2**30:.1f} GiB, a quarter of the machine's. Run `tpuinput "
                        "prepare`, which needs far less memory, and read its output."
                    )
        others.check(others.count, lambda: sum(counts.values()))
        return parts, list(counts.values()), row_bytes

    def _open_blocks(self, counts: dict[File, int]) -> Iterator[Block]:
        for file in self._all:
            for block in self._open_file(file).blocks(0, sys.maxsize, NO_SEEK_POINTS, small=False):
                counts[file] += len(block.numbers)
                yield block


def _bytes_in(rows: Rows) -> int:
    """It counts int64 for each id, so that the shuffle's window is the same for every format."""
    ids = sum(8 * (len(one.values) + len(rows)) for one in rows.ids)
    return int(ids + rows.numbers.nbytes + 32 * len(rows) * (len(rows.kept) + 1))
