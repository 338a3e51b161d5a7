"""Reads runs of blocks into steps: one run in order, or many side by side.

One thread decides which rows a step has, and any thread may put them together.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future
from functools import partial
from typing import NamedTuple

import numpy as np

from tpuinput._batch.id_batch import Array, offsets_of
from tpuinput._config.model import Config
from tpuinput._order import shuffle
from tpuinput._order.corpus import Corpus
from tpuinput._order.workers import ahead
from tpuinput._parse.chunks import Chunk
from tpuinput._parse.features import rows_of
from tpuinput._parse.rows import RowGatherer, Rows, join, no_rows
from tpuinput._sources.blocks import Block
from tpuinput._spec.errors import Error

_FEW_IDS = 2  # The mean length of a feature's rows, by a window's first block.
_Gather = Callable[[int, int], Rows]  # From a start and a stop in the order of a window.


class BlockSlice(NamedTuple):
    """Rows `start` up to `stop` of a block that is being parsed."""

    block: Block | None  # None for rows that a damaged file could not give.
    parsed: Future[Rows]
    start: int
    stop: int


class ShuffleWindow(NamedTuple):
    """Rows that are shuffled together."""

    order: Future[Array]
    gather: Future[_Gather | None]  # From `_gather_of`.


class Step(NamedTuple):
    """All rows of `pieces` in order, or `size` rows of a window's order from `start` on."""

    config: Config
    pieces: Sequence[BlockSlice]
    size: int
    wide: bool = True  # Otherwise ids that were stored as int32 stay so.
    window: ShuffleWindow | None = None
    start: int = 0

    def rows(self) -> Rows:
        """Waits for the rows. A bad row fails its own step, and no other."""
        if not self.size:
            return no_rows(self.config)
        if self.window and (gather := self.window.gather.result()):
            return gather(self.start, self.start + self.size)
        if not self.window and _are_sound(self.pieces):
            parts = [piece.parsed.result().view(piece.start, piece.stop) for piece in self.pieces]
            return join(parts, wide=self.wide)
        return self._one_by_one(again=False)

    def check(self) -> None:
        """Parses the rows again with every check, to raise the error that names file and line."""
        if self.size:
            self._one_by_one(again=True)

    def _one_by_one(self, *, again: bool) -> Rows:
        order = self.window.order.result() if self.window else np.arange(self.size)
        picks = order[self.start : self.start + self.size]
        rising = np.sort(picks)
        firsts = offsets_of([piece.stop - piece.start for piece in self.pieces])
        by_piece = np.split(rising, np.searchsorted(rising, firsts[1:-1]))
        parts = [
            _picked(self.config, piece, rows - first + piece.start, again)
            for piece, rows, first in zip(self.pieces, by_piece, firsts, strict=False)
            if len(rows)
        ]
        return join(parts, wide=self.wide).reordered(np.searchsorted(rising, picks))


def _are_sound(pieces: Sequence[BlockSlice]) -> bool:
    return not any(piece.parsed.exception() for piece in pieces)


def _gather_of(pieces: Sequence[BlockSlice], ordering: Future[Array], wide: bool) -> _Gather | None:
    """Returns None for a window that has a bad row."""
    if not _are_sound(pieces):
        return None
    order = ordering.result()
    gatherer = RowGatherer([(piece.parsed.result(), piece.start, piece.stop) for piece in pieces])
    first = pieces[0].parsed.result()
    if sum(len(ids.values) for ids in first.ids) > _FEW_IDS * len(first) * len(first.ids):
        return lambda start, stop: gatherer.gather(order[start:stop], wide=wide)
    # Short rows share their cache lines, which each step would fetch again.
    whole = gatherer.gather(order, wide=wide)
    return lambda start, stop: whole.view(start, stop).trimmed()


def _picked(config: Config, piece: BlockSlice, rows: Array, again: bool) -> Rows:
    """Returns some rows of a block, which may be sound though others in it are not."""
    block, error = piece.block, piece.parsed.exception()
    if block is None or not (again or isinstance(error, Error)):
        return piece.parsed.result().reordered(rows)
    numbers = np.asarray(block.numbers)[rows]
    if isinstance(error, Error) and error.row is not None and error.row in numbers:
        raise error  # Its advice has seen the whole block.
    starts_file = block.starts_file and rows[0] == 0
    part = block._replace(numbers=numbers, load=partial(block.load, rows), starts_file=starts_file)
    return rows_of(Chunk(config, part))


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
    """One pass of one host over a corpus, on a pool of threads.

    A task waits only for tasks that were submitted before it, so the pool cannot deadlock.

    Args:
        corpus: The files.
        pool: It must start tasks in the order that they are submitted.
        batch_size: The rows of a step. The last may have fewer.
        for_kernel: Whether the kernel will pack the ids. They are then not widened to int64, and
            not checked against their tables; `Step.check` can do that later.
    """

    def __init__(self, corpus: Corpus, pool: Executor, batch_size: int, for_kernel: bool) -> None:
        self._corpus, self._pool = corpus, pool
        self._size, self._wide, self._check_ids = batch_size, not for_kernel, not for_kernel

    def in_order(self, start: int, stop: int) -> Iterator[Step]:
        lane = self._only_lane(start, stop)
        while pieces := lane.take(self._size, fill=True):
            size = sum(piece.stop - piece.start for piece in pieces)
            yield Step(self._corpus.config, pieces, size, self._wide)

    def in_windows(
        self, start: int, stop: int, done: int, window: int, seeds: Sequence[int]
    ) -> Iterator[Step]:
        """Shuffles each `window` rows among themselves, and leaves out the first `done`."""
        number, done = divmod(done, window)
        lane = self._only_lane(start + number * window, stop)
        while pieces := lane.take(window):
            order_of = partial(shuffle.random_order, [*seeds, number])
            yield from self._window_steps(pieces, order_of, done)
            number, done = number + 1, 0

    def shuffled(
        self, spans: Sequence[Sequence[shuffle.Span]], done: int, window: int, salt: int
    ) -> Iterator[Step]:
        """Mixes lanes as `shuffle.py` lays out, and leaves out the first `done` rows."""
        lengths = list(map(shuffle.length, spans))
        if done >= sum(lengths):
            return
        first, done = divmod(done, window)
        rests = map(shuffle.after, spans, shuffle.taken(lengths, first * window))
        lanes = [_Lane(map(self._parsing, self._corpus.blocks_of(rest))) for rest in rests]

        def begin(number: int) -> list[Callable[[], list[BlockSlice]]]:
            before, then = (shuffle.taken(lengths, n * window) for n in (number, number + 1))
            return [
                partial(lane.take, stop - start)
                if lane.holds(stop - start)
                else self._pool.submit(lane.take, stop - start, fill=True).result
                for lane, start, stop in zip(lanes, before, then, strict=True)
                if start < stop
            ]

        coming, number, most_rows = begin(first), first, min(window, sum(lengths))
        while coming:
            pieces = [piece for part in coming for piece in part()]
            order_of = partial(shuffle.mixed, most_rows=most_rows, number=number, salt=salt)
            steps = self._window_steps(pieces, order_of, done)
            yield next(steps)  # It goes ahead of the next window's reading.
            coming, number, done = begin(number + 1), number + 1, 0
            yield from steps

    def _window_steps(
        self, pieces: list[BlockSlice], order_of: Callable[[int], Array], first_row: int
    ) -> Iterator[Step]:
        """Shuffles these rows together. `order_of` gives their order from their number."""
        rows = sum(piece.stop - piece.start for piece in pieces)
        order = self._pool.submit(order_of, rows)
        window = ShuffleWindow(order, self._pool.submit(_gather_of, pieces, order, self._wide))
        for start in range(first_row, rows, self._size):
            size = min(self._size, rows - start)
            yield Step(self._corpus.config, pieces, size, self._wide, window, start)

    def _only_lane(self, start: int, stop: int) -> _Lane:
        pieces = map(self._parsing, self._corpus.blocks(start, stop))
        return _Lane(ahead(pieces, self._corpus.num_threads))

    def _parsing(self, block: Block) -> BlockSlice:
        return BlockSlice(block, self._pool.submit(self._parse, block), 0, len(block.numbers))

    def _parse(self, block: Block) -> Rows:
        return rows_of(Chunk(self._corpus.config, block), check_ids=self._check_ids)
