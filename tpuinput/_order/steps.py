"""A step's rows: named by the thread that leads, and put together on any other."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future
from functools import partial
from typing import NamedTuple

import numpy as np

from tpuinput._batch.id_batch import Array, offsets_of
from tpuinput._config.model import Config
from tpuinput._parse.chunks import Chunk
from tpuinput._parse.features import rows_of
from tpuinput._parse.rows import Deck, Rows, join, no_rows
from tpuinput._sources.blocks import Block
from tpuinput._spec.errors import Error

_FEW_IDS = 2


class Piece(NamedTuple):
    """Rows `start` up to `stop` of a block that is being parsed."""

    block: Block | None  # None for rows that a damaged file could not give.
    parsed: Future[Rows]
    start: int
    stop: int


class Window:
    """Rows that are shuffled together. `order_of` gives their order from their number."""

    def __init__(
        self, pieces: Sequence[Piece], order_of: Callable[[int], Array], pool: Executor, wide: bool
    ) -> None:
        self.pieces, self.size = pieces, sum(piece.stop - piece.start for piece in pieces)
        self.order, self._wide = pool.submit(order_of, self.size), wide
        self.dealer = pool.submit(_dealer_of, pieces, self.order, wide)

    def steps(self, config: Config, first_row: int, size: int) -> Iterator["Step"]:
        for start in range(first_row, self.size, size):
            yield Step(config, self.pieces, min(size, self.size - start), self._wide, self, start)


class Step(NamedTuple):
    """All rows of `pieces` in order, or `size` rows of a window's order from `start` on."""

    config: Config
    pieces: Sequence[Piece]
    size: int
    wide: bool = True  # Otherwise ids that were stored as int32 stay so.
    window: Window | None = None
    start: int = 0

    def rows(self) -> Rows:
        """Waits for the rows. A bad row fails its own step, and no other."""
        if not self.size:
            return no_rows(self.config)
        if self.window and (deal := self.window.dealer.result()):
            return deal(self.start, self.start + self.size)
        if not self.window and _are_sound(self.pieces):
            parts = [piece.parsed.result().view(piece.start, piece.stop) for piece in self.pieces]
            return join(parts, wide=self.wide)
        return self._one_by_one(again=False)

    def check(self) -> None:
        """Parses the rows again with every check, to raise the error that names file and line."""
        if self.size:
            self._one_by_one(again=True)

    def _picks(self) -> Array:
        if self.window is None:
            return np.arange(self.size)
        return self.window.order.result()[self.start : self.start + self.size]

    def _one_by_one(self, *, again: bool) -> Rows:
        picks = self._picks()
        rising = np.sort(picks)
        firsts = offsets_of([piece.stop - piece.start for piece in self.pieces])
        own = np.split(rising, np.searchsorted(rising, firsts[1:-1]))
        parts = [
            _picked(self.config, piece, rows - first + piece.start, again)
            for piece, rows, first in zip(self.pieces, own, firsts, strict=False)
            if len(rows)
        ]
        return join(parts, wide=self.wide).reordered(np.searchsorted(rising, picks))


def _are_sound(pieces: Sequence[Piece]) -> bool:
    return not any(piece.parsed.exception() for piece in pieces)


def _dealer_of(
    pieces: Sequence[Piece], ordering: Future[Array], wide: bool
) -> Callable[[int, int], Rows] | None:
    """Returns a function that gives a run of a window's order, or None if it has a bad row."""
    if not _are_sound(pieces):
        return None
    order = ordering.result()
    deck = Deck([(piece.parsed.result(), piece.start, piece.stop) for piece in pieces])
    if deck.ids_per_cell > _FEW_IDS:
        return lambda start, stop: deck.deal(order[start:stop], wide=wide)
    # Short rows share their cache lines, which each step would fetch again.
    whole = deck.deal(order, wide=wide)
    return lambda start, stop: whole.view(start, stop).trimmed()


def _picked(config: Config, piece: Piece, rows: Array, again: bool) -> Rows:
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
