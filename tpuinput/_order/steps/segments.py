"""The rows of a step, as slices of blocks. Any thread may put them together."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

import numpy as np

from tpuinput._batch.id_batch import Array, offsets_of
from tpuinput._config.model import Config, histories_of
from tpuinput._parse.histories.cutting import cut_histories
from tpuinput._parse.rows import RowRun, Rows, gathering, join, no_rows
from tpuinput._sources.blocks import Block
from tpuinput._spec.errors import Error


class ParsedBlock:
    """A block that is being parsed. It is None for rows that a damaged file could not give."""

    __slots__ = ("block", "future", "parse", "rows")

    def __init__(
        self,
        block: Block | None,
        future: Future[Rows],
        parse: Callable[[Block], Rows] | None = None,
    ) -> None:
        self.block, self.future, self.parse = block, future, parse
        self.rows: Rows | None = None  # Once they are known. Asking a future takes a lock.

    def wait(self) -> Rows | None:
        """Returns None if the block has a fault."""
        if not self.future.exception():
            self.rows = self.future.result()
        return self.rows


BlockSlice = tuple[ParsedBlock, int, int]  # With a start and a stop.


def _sound_runs(pieces: Sequence[BlockSlice]) -> list[RowRun] | None:
    runs = []
    for parsed, start, stop in pieces:
        if (rows := parsed.rows) is None and (rows := parsed.wait()) is None:
            return None
        runs.append((rows, start, stop))
    return runs


class ShuffleWindow:
    """Rows that are shuffled together. The first step that wants some puts them in order."""

    def __init__(
        self, pieces: Sequence[BlockSlice], order: Callable[[], Array], wide: bool
    ) -> None:
        self.order, self._pieces, self._wide = order, pieces, wide
        self._lock = threading.Lock()
        self._gather: Callable[[int, int], Rows] | None = None

    def rows(self, start: int, stop: int) -> Rows | None:
        """Returns None if the window has a bad row."""
        with self._lock:
            if not self._gather and (runs := _sound_runs(self._pieces)):
                self._gather = gathering(runs, self.order(), wide=self._wide)
        return self._gather(start, stop) if self._gather else None


class Segment(NamedTuple):
    """All rows of `pieces` in order, or `size` rows of a window's order from `start` on."""

    pieces: Sequence[BlockSlice]
    size: int
    window: ShuffleWindow | None = None
    start: int = 0


class Step(NamedTuple):
    """One host's rows of one step. It has several segments only on another slice than the first."""

    config: Config
    segments: Sequence[Segment] = ()
    wide: bool = True  # Otherwise ids that were stored as int32 stay so.

    @property
    def size(self) -> int:
        return sum(segment.size for segment in self.segments)

    @property
    def is_columnar(self) -> bool:
        """Whether it starts with rows that were stored as columns, the quickest to read."""
        block = self.segments[0].pieces[0][0].block if self.segments else None
        return block is not None and block.load_batch is not None

    def rows(self, *, copy: bool = False) -> Rows:
        """Waits for the rows. A bad row fails its own step, and no other.

        Unless they are `wide` or `copy` is set, they may be a block's own, and only to be read.
        """
        if not (parts := [self._rows_of(segment, copy) for segment in self.segments]):
            return no_rows(self.config)
        rows = join(parts, wide=self.wide) if parts[1:] else parts[0]
        has_histories = histories_of(self.config)
        return cut_histories(self.config, rows, wide=self.wide) if has_histories else rows

    def check(self) -> None:
        """Parses the rows again with every check, to raise the error that names file and line."""
        for segment in self.segments:
            self._one_by_one(segment, again=True)

    def _rows_of(self, segment: Segment, copy: bool) -> Rows:
        pieces, size, window, start = segment
        if window and (rows := window.rows(start, start + size)) is not None:
            return rows
        if not window and (runs := _sound_runs(pieces)):
            parts = [rows.view(start, stop) for rows, start, stop in runs]
            return join(parts, wide=self.wide) if copy or self.wide or parts[1:] else parts[0]
        return self._one_by_one(segment, again=False)

    def _one_by_one(self, segment: Segment, *, again: bool) -> Rows:
        pieces, size, window, start = segment
        picks = (window.order() if window else np.arange(size))[start : start + size]
        rising = np.sort(picks)
        firsts = offsets_of([stop - begin for _, begin, stop in pieces])
        by_piece = np.split(rising, np.searchsorted(rising, firsts[1:-1]))
        parts = [
            _picked(parsed, rows - first + begin, again)
            for (parsed, begin, _), rows, first in zip(pieces, by_piece, firsts, strict=False)
            if len(rows)
        ]
        return join(parts, wide=self.wide).reordered(np.searchsorted(rising, picks))


def _picked(parsed: ParsedBlock, rows: Array, again: bool) -> Rows:
    """Returns some rows of a block, which may be valid though others in it are not."""
    block, error = parsed.block, parsed.future.exception()
    if block is None or parsed.parse is None or not (again or isinstance(error, Error)):
        return parsed.future.result().reordered(rows)
    numbers = np.asarray(block.numbers)[rows]
    if isinstance(error, Error) and error.row is not None and error.row in numbers:
        raise error  # Its advice has seen the whole block.
    starts_file = block.starts_file and rows[0] == 0
    part = Block(block.file, block.unit, numbers, partial(block.load, rows), starts_file)
    return parsed.parse(part)
