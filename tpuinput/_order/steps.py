"""A step's rows. One thread decides which they are, and any thread may put them together."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

import numpy as np

from tpuinput._batch.id_batch import Array, offsets_of
from tpuinput._config.model import Config
from tpuinput._parse.chunks import Chunk
from tpuinput._parse.features import rows_of
from tpuinput._parse.rows import RowGatherer, Rows, join, no_rows
from tpuinput._sources.blocks import Block
from tpuinput._spec.errors import Error

_FEW_IDS = 2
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
    gather: Future[_Gather | None]  # From `gather_of`.


class Step(NamedTuple):
    """All rows of `pieces` in order, or `size` rows of a window's order from `start` on."""

    config: Config
    pieces: Sequence[BlockSlice]
    size: int
    wide: bool = True  # Otherwise ids that were stored as int32 stay so.
    window: ShuffleWindow | None = None
    start: int = 0

    def rows(self) -> Rows:
        """Waits for the rows. A bad row fails its by_piece step, and no other."""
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

    def _picks(self) -> Array:
        if self.window is None:
            return np.arange(self.size)
        return self.window.order.result()[self.start : self.start + self.size]

    def _one_by_one(self, *, again: bool) -> Rows:
        picks = self._picks()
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


def gather_of(pieces: Sequence[BlockSlice], ordering: Future[Array], wide: bool) -> _Gather | None:
    """Returns None for a window that has a bad row."""
    if not _are_sound(pieces):
        return None
    order = ordering.result()
    gatherer = RowGatherer([(piece.parsed.result(), piece.start, piece.stop) for piece in pieces])
    if gatherer.ids_per_cell > _FEW_IDS:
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
