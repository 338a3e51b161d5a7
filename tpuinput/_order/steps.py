"""Reads runs of blocks into steps: one run in order, or many side by side.

One thread decides which rows a step has, and any thread may put them together.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from tpuinput._batch.id_batch import Array, offsets_of
from tpuinput._config.model import Config
from tpuinput._order import shuffle
from tpuinput._order.corpus import Corpus
from tpuinput._order.parts import Run
from tpuinput._order.workers import ahead
from tpuinput._parse.bad_rows import parse_block
from tpuinput._parse.rows import Rows, gathering, join, no_rows
from tpuinput._sources.blocks import Block
from tpuinput._spec.checks import round_up
from tpuinput._spec.errors import Error

_Gather = Callable[[int, int], Rows]  # From a start and a stop in the order of a window.


class BlockSlice(NamedTuple):
    """Rows `start` up to `stop` of a block that is being parsed."""

    block: Block | None  # None for rows that a damaged file could not give.
    parsed: Future[Rows]
    start: int
    stop: int


class ShuffleWindow(NamedTuple):
    """Rows that are shuffled together."""

    order: Callable[[], Array]
    gather: Future[_Gather | None]  # From `_gather_of`.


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

    def rows(self) -> Rows:
        """Waits for the rows. A bad row fails its own step, and no other."""
        parts = list(map(self._rows_of, self.segments)) or [no_rows(self.config)]
        return join(parts, wide=self.wide) if parts[1:] else parts[0]

    def check(self) -> None:
        """Parses the rows again with every check, to raise the error that names file and line."""
        for segment in self.segments:
            self._one_by_one(segment, again=True)

    def _rows_of(self, segment: Segment) -> Rows:
        pieces, size, window, start = segment
        if window and (gather := window.gather.result()):
            return gather(start, start + size)
        if not window and _are_sound(pieces):
            parts = [piece.parsed.result().view(piece.start, piece.stop) for piece in pieces]
            return join(parts, wide=self.wide) if self.wide or parts[1:] else parts[0]
        return self._one_by_one(segment, again=False)

    def _one_by_one(self, segment: Segment, *, again: bool) -> Rows:
        pieces, size, window, start = segment
        picks = (window.order() if window else np.arange(size))[start : start + size]
        rising = np.sort(picks)
        firsts = offsets_of([piece.stop - piece.start for piece in pieces])
        by_piece = np.split(rising, np.searchsorted(rising, firsts[1:-1]))
        parts = [
            _picked(self.config, piece, rows - first + piece.start, again)
            for piece, rows, first in zip(pieces, by_piece, firsts, strict=False)
            if len(rows)
        ]
        return join(parts, wide=self.wide).reordered(np.searchsorted(rising, picks))


def _are_sound(pieces: Sequence[BlockSlice]) -> bool:
    return not any(piece.parsed.exception() for piece in pieces)


def _gather_of(pieces: Sequence[BlockSlice], order: Callable[[], Array], wide: bool) -> _Gather | None:
    """Returns None for a window that has a bad row."""
    try:
        parts = [(parsed.result(), start, stop) for _, parsed, start, stop in pieces]
    except Exception:
        return None
    return gathering(parts, order(), wide=wide)


def _picked(config: Config, piece: BlockSlice, rows: Array, again: bool) -> Rows:
    """Returns some rows of a block, which may be sound though others in it are not."""
    block, error = piece.block, piece.parsed.exception()
    if block is None or not (again or isinstance(error, Error)):
        return piece.parsed.result().reordered(rows)
    numbers = np.asarray(block.numbers)[rows]
    if isinstance(error, Error) and error.row is not None and error.row in numbers:
        raise error  # Its advice has seen the whole block.
    starts_file = block.starts_file and rows[0] == 0
    part = Block(block.file, block.unit, numbers, partial(block.load, rows), starts_file)
    return parse_block(config, part)


class _Lane:
    """Hands out the rows of its blocks, so many at a time. One thread uses it at a time."""

    def __init__(self, blocks: Iterator[BlockSlice]) -> None:
        self._blocks = blocks
        self._rest: BlockSlice | None = None

    def holds(self, rows: int) -> bool:
        """Tells whether so many can be taken with no reading."""
        return self._rest is not None and rows <= self._rest.stop - self._rest.start

    def take(self, rows: int, *, fill: bool = False) -> list[BlockSlice]:
        """Returns fewer only at the end. With `fill`, an error stands in for the rows it hides."""
        pieces = []
        while rows:
            try:
                piece = self._rest or next(self._blocks, None)
            except Error as error:
                if not fill:
                    raise
                piece = BlockSlice(None, Future(), 0, 2**62)
                piece.parsed.set_exception(error)
            if piece is None:
                break
            stop = min(piece.start + rows, piece.stop)
            pieces.append(piece._replace(stop=stop))
            rows -= stop - piece.start
            self._rest = piece._replace(start=stop) if stop < piece.stop else None
        return pieces


class StepReader:
    """One pass of one host over some runs, on a pool of threads.

    A task waits only for tasks that were submitted before it, so the pool cannot deadlock.

    Args:
        corpus: All the files.
        pool: It must start tasks in the order that they are submitted.
        batch_size: The rows of a step. The last may have fewer.
        for_kernel: Whether the kernel will pack the ids. They are then not widened to int64, and
            not checked against their tables; `Step.check` can do that later.
    """

    def __init__(self, corpus: Corpus, pool: Executor, batch_size: int, for_kernel: bool) -> None:
        self._corpus, self._pool = corpus, pool
        self._size, self._wide, self._check_ids = batch_size, not for_kernel, not for_kernel
        self._room = batch_size  # In the step that is being filled.

    def steps(self, runs: Iterable[Run], seed: int, *, mixes_files: bool) -> Iterator[Step]:
        read = self._shuffled if mixes_files else self._in_file_order
        held, self._room = [], self._size
        for segment in (segment for run in runs for segment in read(run, seed)):
            held.append(segment)
            self._room -= segment.size
            if not self._room:
                yield Step(self._corpus.config, held, self._wide)
                held, self._room = [], self._size
        if held:
            yield Step(self._corpus.config, held, self._wide)

    def _in_file_order(self, run: Run, seed: int) -> Iterator[Segment]:
        """With a window, it shuffles each window's rows among themselves."""
        if not (window := run.part.layout.window):
            lane = self._only_lane(run, run.start, run.stop)
            while pieces := lane.take(self._room, fill=True):
                yield Segment(pieces, sum(piece.stop - piece.start for piece in pieces))
            return
        number = run.start // window
        lane = self._only_lane(run, number * window, round_up(run.stop, window))
        while pieces := lane.take(window):
            order_of = partial(shuffle.random_order, [seed, run.host, number])
            yield from self._window_segments(run, number, pieces, order_of)
            number += 1

    def _shuffled(self, run: Run, seed: int) -> Iterator[Segment]:
        """Mixes lanes as `shuffle.py` lays out."""
        spans, window, corpus = run.lanes(seed), run.part.layout.window, run.part.corpus
        lengths, number = list(map(shuffle.length, spans)), run.start // window
        rests = map(shuffle.after, spans, shuffle.taken(lengths, number * window))
        lanes = [_Lane(map(self._parsing, corpus.blocks_of(rest))) for rest in rests]

        def begin(number: int) -> list[Callable[[], list[BlockSlice]]]:
            before, then = (shuffle.taken(lengths, n * window) for n in (number, number + 1))
            return [
                partial(lane.take, stop - start)
                if lane.holds(stop - start)
                else self._pool.submit(lane.take, stop - start, fill=True).result
                for lane, start, stop in zip(lanes, before, then, strict=True)
                if start < stop and number * window < run.stop
            ]

        coming, bits = begin(number), shuffle.bits_for(min(window, sum(lengths)))
        salt = shuffle.salt_of(seed, run.host)
        while coming:
            pieces = [piece for part in coming for piece in part()]
            order_of = partial(shuffle.mixed, bits=bits, number=number, salt=salt)
            segments = self._window_segments(run, number, pieces, order_of)
            yield next(segments)  # It goes ahead of the next window's reading.
            coming, number = begin(number + 1), number + 1
            yield from segments

    def _window_segments(
        self, run: Run, number: int, pieces: list[BlockSlice], order_of: Callable[[int], Array]
    ) -> Iterator[Segment]:
        """Shuffles a window's rows, and yields the run's. `order_of` takes their number."""
        rows = sum(piece.stop - piece.start for piece in pieces)
        order = cache(partial(order_of, rows))
        window = ShuffleWindow(order, self._pool.submit(_gather_of, pieces, order, self._wide))
        first = number * run.part.layout.window
        start, stop = max(run.start - first, 0), min(run.stop - first, rows)
        while start < stop:
            size = min(self._room, stop - start)
            yield Segment(pieces, size, window, start)
            start += size

    def _only_lane(self, run: Run, start: int, stop: int) -> _Lane:
        stop = min(run.host_start + stop, run.host_stop)
        blocks = run.part.corpus.blocks(run.host_start + start, stop)
        return _Lane(ahead(map(self._parsing, blocks), self._corpus.num_threads))

    def _parsing(self, block: Block) -> BlockSlice:
        return BlockSlice(block, self._pool.submit(self._parse, block), 0, len(block.numbers))

    def _parse(self, block: Block) -> Rows:
        return parse_block(self._corpus.config, block, check_ids=self._check_ids)
