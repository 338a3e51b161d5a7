"""Downloads the ranges that a reader will need, in large pieces, in parallel and ahead of it.

Ranges less than 128 KiB apart share a request, of up to 16 MiB, and up to 64 requests run at once.
A file of up to 16 MiB is fetched whole once most of it is wanted, or once it has taken 12 requests.

A piece lives as long as the `Download` that asked for it. What nobody announced, such as a footer,
is fetched when it is read and kept for a while. So a process's memory has three parts:

- What is being decoded, for each thread or each of a shuffle's 32 runs: 32 MiB, or two steps of 1
  to 4 MiB for each column of a larger row group. A compressed Arrow batch is held whole.
- What is ahead of the readers: `AHEAD_BYTES`, 768 MiB.
- Footers and small files, in case they are read again: `KEPT_BYTES`, 128 MiB.
"""

import os
import threading
import weakref
from bisect import bisect
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple, TypeAlias

import pyarrow as pa

from tpuinput._spec.checks import round_up
from tpuinput._storage.remote import REQUESTS_AT_ONCE
from tpuinput._storage.remote.connections import Connection

Ranges: TypeAlias = Sequence[tuple[int, int]]  # Each a start and a stop, in bytes.
AHEAD_BYTES, KEPT_BYTES = 3 * 2**28, 2**27  # For the process.
DEEP_BYTES = 2**26  # How far ahead one reader may get, while half of AHEAD_BYTES is free.
TINY_BYTES = 2**19  # Such a file is fetched whole.
# So is such a file, once most of it is wanted, or more readers or requests than these are on it.
SMALL_BYTES, FEW_READERS, FEW_REQUESTS = 2**24, 3, 12
GAP_BYTES = 2**17  # Ranges that are closer share a request.
MOST_PIECE_BYTES = 2**24
STEP_BYTES = 2**20, 2**22  # The least and the most of a piece of a range that is streamed.
MISS_BYTES = 2**16  # The least of a piece that nobody announced.
_PAGE_BYTES = 4096  # Checksums are verified by so many.
_MOST_TAIL_BYTES = 2**18


class _FetchedPiece:
    def __init__(self, connection: Connection, start: int, stop: int) -> None:
        self.start, self.stop, self._connection = start, stop, connection
        self._lock, self._is_asked_for = threading.Lock(), False
        self._data: pa.Buffer | None = None
        self._unread = _shared[-1].unread

    def request(self, most_ahead: float) -> None:
        """Starts to fetch it, unless that would put the process further ahead than this."""
        size = self.stop - self.start
        if not self._is_asked_for and sum(self._unread.values()) + size <= most_ahead:
            self._is_asked_for, self._unread[id(self)] = True, size
            with suppress(RuntimeError):  # The program is ending.
                _shared[-1].pool.submit(_FetchedPiece._fetch_ahead, weakref.ref(self))

    @staticmethod
    def _fetch_ahead(wanted: "weakref.ref[_FetchedPiece]") -> None:
        """It tries once. A reader that finds the piece missing retries, and gets the error."""
        if self := wanted():
            with self._lock, suppress(Exception):
                if self._data is None:
                    self._data = self._connection.fetch_once(self.start, self.stop)

    def cut(self, start: int, stop: int) -> pa.Buffer:
        """Returns the bytes from `start` on, as far as it has them."""
        self._is_asked_for = True
        self._unread.pop(id(self), None)
        with self._lock:
            if self._data is None:
                self._data = self._connection.fetch(self.start, self.stop)
        return self._data.slice(start - self.start, min(stop, self.stop) - start)

    def __del__(self) -> None:
        self._unread.pop(id(self), None)


class _SharedByProcess:
    def __init__(self) -> None:
        self.pool = ThreadPoolExecutor(REQUESTS_AT_ONCE, "tpuinput-download")
        self.lock = threading.RLock()
        self.unread: dict[int, int] = {}  # The bytes of each piece that is ahead, by its id.
        self.kept = OrderedDict[_FetchedPiece, list[_FetchedPiece]]()  # With its object's list.
        self.kept_bytes = 0

    def keep(self, piece: _FetchedPiece, of_object: list[_FetchedPiece]) -> None:
        of_object.append(piece)
        self.kept[piece] = of_object
        self.kept_bytes += piece.stop - piece.start
        while self.kept_bytes > KEPT_BYTES:
            oldest, its_list = self.kept.popitem(last=False)
            its_list.remove(oldest)
            self.kept_bytes -= oldest.stop - oldest.start


_shared = [_SharedByProcess()]  # A forked child has none of the threads, and locks may be held.
os.register_at_fork(after_in_child=lambda: _shared.append(_SharedByProcess()))


class RemoteObject:
    """The pieces of one object, for the threads of one process."""

    def __init__(self, connection: Connection, size: int) -> None:
        self.connection, self.size, self.process = connection, size, os.getpid()
        self._kept: list[_FetchedPiece] = []
        self._downloads = weakref.WeakValueDictionary[object, Download]()
        self._requests, self._shared = 0, _shared[-1]

    def download(self, ranges: Ranges, *, is_streamed: bool) -> "Download":
        """While it is held, the same ranges give the same one, which may have been started."""
        key = tuple(ranges), is_streamed
        with self._shared.lock:
            if (download := self._downloads.get(key)) is None or download.is_taken:
                runs = _runs(_aligned(ranges, self.size), is_streamed)
                if is_streamed and key[0] == ((0, self.size),) and 0 < self.size <= SMALL_BYTES:
                    runs = [_RangeRun(0, self.size, self.size, 1)]
                download = self._downloads[key] = Download(self, runs, is_streamed)
            return download

    def kept(self, start: int, stop: int) -> _FetchedPiece | None:
        with self._shared.lock:
            for piece in reversed(self._kept):
                if piece.start <= start and stop <= piece.stop:
                    self._shared.kept.move_to_end(piece)
                    return piece
        return None

    def pieces(self, ranges: Ranges, *, keep: bool = False) -> list[_FetchedPiece]:
        """Returns a piece that covers each range. It asks for none of them."""
        with self._shared.lock:
            found = [self.kept(*one) for one in ranges]
            if not self._kept and not self.connection.is_open:
                self._requests = 0
            missing = [stop - at for one, (at, stop) in zip(found, ranges, strict=True) if not one]
            self._requests += len(missing)
            is_busy = self._requests > FEW_REQUESTS or len(self._downloads) > FEW_READERS
            is_cheaper = self.size <= SMALL_BYTES and (is_busy or 4 * sum(missing) > 3 * self.size)
            if missing and (is_cheaper or self.size <= TINY_BYTES):
                self._requests, whole = 0, self._new(0, self.size, keep=True)
                return [one or whole for one in found]
            return [one or self._new(*at, keep=keep) for one, at in zip(found, ranges, strict=True)]

    def unannounced(self, start: int, stop: int) -> _FetchedPiece:
        """Returns a piece that has byte `start`. Pieces grow while a reader reads in order."""
        with self._shared.lock:
            if piece := self.kept(start, start + 1):
                return piece
            # It has room for a footer, and for checksums of a thousandth of the file.
            tail = self.size - MISS_BYTES - min(self.size // 1000, _MOST_TAIL_BYTES) - _PAGE_BYTES
            before = (x.stop - x.start for x in self._kept if 0 <= start - x.stop <= GAP_BYTES)
            size = max(min(4 * max(before, default=0), STEP_BYTES[1]), MISS_BYTES)
            stop = min(max(stop, start + size), start + MOST_PIECE_BYTES)
            wanted = (tail, self.size) if start >= tail > 0 else (start, stop)
            return self.pieces(_aligned([wanted], self.size), keep=True)[0]

    def _new(self, start: int, stop: int, *, keep: bool) -> _FetchedPiece:
        piece = _FetchedPiece(self.connection, start, stop)
        if keep:
            self._shared.keep(piece, self._kept)
        return piece


class _RangeRun(NamedTuple):
    start: int
    stop: int
    step: int  # The size of its pieces.
    depth: int  # How many of them may be ahead.

    def piece(self, number: int) -> tuple[int, int]:
        start = self.start + number * self.step
        return start, min(start + self.step, self.stop)

    @property
    def num_pieces(self) -> int:
        return -(-(self.stop - self.start) // self.step)


def _aligned(ranges: Ranges, size: int) -> list[tuple[int, int]]:
    """They may come from damaged metadata."""
    within = ((max(start, 0), min(stop, size)) for start, stop in ranges)
    return sorted(
        (start - start % _PAGE_BYTES, min(round_up(stop, _PAGE_BYTES), size))
        for start, stop in within
        if start < stop
    )


def _runs(ranges: Ranges, is_streamed: bool) -> list[_RangeRun]:
    """Joins close ranges. Long ones that are streamed stay apart, as each has its own reader."""
    joined: list[list[int]] = []
    most = 2 * STEP_BYTES[0] if is_streamed else MOST_PIECE_BYTES
    for start, stop in ranges:
        if joined and start - joined[-1][1] <= GAP_BYTES and stop - joined[-1][0] <= most:
            joined[-1][1] = max(joined[-1][1], stop)
        else:
            joined.append([start, stop])
    runs, total = [], sum(stop - start for start, stop in joined)
    for start, stop in joined:
        step, share = most, DEEP_BYTES * (stop - start) // total
        if is_streamed and stop - start > most:
            step = round_up(min(max(share // 4, STEP_BYTES[0]), STEP_BYTES[1]), _PAGE_BYTES)
        runs.append(_RangeRun(start, stop, step, max(share // step, 1)))
    return runs


class Download:
    """Ranges of an object that are about to be read.

    It holds all of them, unless they are streamed. Then each is read once from its start to its
    end, and it holds the piece that is being read and some after that.
    """

    def __init__(self, remote: RemoteObject, runs: list[_RangeRun], is_streamed: bool) -> None:
        self._remote, self._runs, self.is_streamed = remote, runs, is_streamed
        self._starts = [run.start for run in runs]
        self._lock, self._held = threading.Lock(), [dict[int, _FetchedPiece]() for _ in runs]
        self.size = sum(run.stop - run.start for run in runs)
        self.is_taken = False  # Two readers of one stream would drop each other's pieces.

    def start(self, *, is_due: bool = False) -> "Download":
        """Asks for what is read first. Unless that is due, it may be left for lack of room."""
        places = [
            (index, number)
            for index, run in enumerate(self._runs)
            for number in range(1 if self.is_streamed else run.num_pieces)
        ]
        for piece in self._pieces(places):
            piece.request(float("inf") if is_due else AHEAD_BYTES)
        return self

    def piece_at(self, start: int, stop: int) -> _FetchedPiece | None:
        index = bisect(self._starts, start) - 1
        if index > 0 and stop <= self._runs[index - 1].stop:  # Neighbours share a page.
            index -= 1
        if index < 0 or start >= (run := self._runs[index]).stop:
            return None
        number = (start - run.start) // run.step
        piece = self._held[index].get(number) or self._pieces([(index, number)])[0]
        if self.is_streamed:
            self.is_taken = True
            self._advance(index, number)
        return piece

    def _advance(self, index: int, number: int) -> None:
        """It gets further ahead as it goes, since a reader may want only a file's first rows."""
        run, held = self._runs[index], self._held[index]
        with self._lock:
            for passed in [one for one in held if one < number]:
                del held[passed]
        depth = min(2 * number + bool(run.start), run.depth, run.num_pieces - 1 - number)
        coming = self._pieces([(index, number + 1 + ahead) for ahead in range(depth)])
        for ahead, piece in enumerate(coming):
            piece.request(AHEAD_BYTES // 2 if ahead else AHEAD_BYTES)

    def _pieces(self, places: Sequence[tuple[int, int]]) -> list[_FetchedPiece]:
        with self._lock:
            if new := [(index, n) for index, n in places if n not in self._held[index]]:
                ranges = [self._runs[index].piece(number) for index, number in new]
                # A file's first rows are read again each time that it is opened.
                keep = self.is_streamed and len(self._runs) == 1 and not ranges[0][0]
                found = self._remote.pieces(ranges, keep=keep)
                for (index, number), piece in zip(new, found, strict=True):
                    self._held[index][number] = piece
            return [self._held[index][number] for index, number in places]


def read_range(remote: RemoteObject, download: Download | None, start: int, stop: int) -> pa.Buffer:
    """Returns bytes of the object. They are not copied, if they are in one piece."""
    # A look at the head, which tells the format, must not start a stream.
    if (not download or stop <= MISS_BYTES) and (kept := remote.kept(start, stop)):
        return kept.cut(start, stop)

    def parts(start: int) -> Iterator[pa.Buffer]:
        while start < stop:
            piece = download.piece_at(start, stop) if download else None
            yield (part := (piece or remote.unannounced(start, stop)).cut(start, stop))
            start += len(part)

    return _joined(parts(start), stop - start)


def _joined(parts: Iterable[pa.Buffer], size: int) -> pa.Buffer:
    parts = iter(parts)
    if len(first := next(parts)) == size:
        return first
    whole = pa.allocate_buffer(size)
    with pa.FixedSizeBufferWriter(whole) as writer:
        writer.write(first)
        for part in parts:
            writer.write(part)
    return whole
