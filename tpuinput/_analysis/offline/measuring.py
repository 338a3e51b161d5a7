"""One pass that measures the dense columns, and those that are cut at quantiles."""

from collections.abc import Callable, Iterable
from functools import partial, reduce
from typing import Any, NamedTuple, Self

import datasketches
import numpy as np

from tpuinput._analysis.runners.pieces import Piece, count_rows, pieces_of
from tpuinput._analysis.runners.runner import Runner
from tpuinput._batch.id_batch import Array
from tpuinput._config.model import Config, FeatureSource, dense_widths, sources_of
from tpuinput._config.statistics import Moments
from tpuinput._order.corpus import Corpus
from tpuinput._order.workers import map_ahead, thread_pool
from tpuinput._parse.bad_rows import BadRows
from tpuinput._parse.joins.joined import chunk_of
from tpuinput._parse.numbers import fixed_numbers, number_rows
from tpuinput._sources.blocks import Block
from tpuinput._spec.errors import BatchError

SKETCH_SIZE = 8192  # KLL's k. A sketch holds about three times as many values.
# For all of a column's quantiles at once, 99 times in 100.
RANK_ERROR: float = datasketches.kll_floats_sketch.get_normalized_rank_error(SKETCH_SIZE, True)


class _Spread(NamedTuple):
    """Of the values at each position of a dense column."""

    size: Array
    mean: Array
    squares: Array  # The sum of the squared distances from the mean.

    @staticmethod
    def of(values: Array) -> "_Spread":
        """Takes `[rows, width]`, where a missing value is NaN."""
        values = values.T.astype(np.float64, order="C")
        is_missing = np.isnan(values)
        size = values.shape[1] - np.count_nonzero(is_missing, axis=1)
        values[is_missing] = 0
        mean = values.sum(axis=1) / np.maximum(size, 1)
        values -= mean[:, None]
        values[is_missing] = 0
        return _Spread(size, mean, np.einsum("ij,ij->i", values, values))

    def merged(self, other: "_Spread") -> "_Spread":
        """Sums of squares from 0 would cancel, for large values that vary little."""
        size, gap = self.size + other.size, other.mean - self.mean
        share = other.size / np.maximum(size, 1)
        squares = self.squares + other.squares + gap**2 * self.size * share
        return _Spread(size, self.mean + gap * share, squares)


class _Measured(NamedTuple):
    """A block's figures."""

    rows: int
    errors: list[BatchError]
    spreads: dict[str, _Spread]
    values: dict[str, Array]  # To sketch.


def cut_columns(config: Config) -> dict[str, FeatureSource]:
    """Returns the columns that need quantiles, each with the first feature that reads it."""
    return {one.columns[0]: one for one in reversed(sources_of(config)) if one.quantiles}


def _measure(config: Config, block: Block) -> _Measured:
    """It reads no other column."""
    chunk, dense, lists = chunk_of(config, block), {}, {}
    if size := len(chunk.loaded):
        for name, width in zip(config.data.dense, dense_widths(config), strict=True):
            dense[name] = chunk.read_rows(name, fixed_numbers, width, True).values.reshape(size, -1)
        for name, source in cut_columns(config).items():
            lists[name] = chunk.read_rows(name, number_rows, source.separator, path=source.path)
    values = {name: rows.values for name, rows in lists.items()}
    if (errors := chunk.take_errors()) is not None:
        good = ~errors[chunk.loaded].astype(bool)
        dense = {name: numbers[good] for name, numbers in dense.items()}
        values = {k: one.values[np.repeat(good, np.diff(one.offsets))] for k, one in lists.items()}
    return _Measured(
        len(block.numbers),
        [] if errors is None else list(filter(None, errors)),
        {name: _Spread.of(numbers) for name, numbers in dense.items()},
        {name: numbers[~np.isnan(numbers)] for name, numbers in values.items()},
    )


class Measurements:
    """What some consecutive rows hold, in memory that does not grow with them. It pickles."""

    def __init__(self, config: Config, *, quiet: bool = False) -> None:
        self.rows, self.bad = 0, BadRows(config.data, quiet=quiet)
        widths = zip(config.data.dense, dense_widths(config), strict=True)
        self._spreads = {name: _Spread.of(np.zeros((0, width))) for name, width in widths}
        self._sketches = {
            k: datasketches.kll_floats_sketch(SKETCH_SIZE) for k in cut_columns(config)
        }

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_sketches": {k: one.serialize() for k, one in self._sketches.items()}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        load = datasketches.kll_floats_sketch.deserialize
        vars(self).update(state, _sketches={k: load(one) for k, one in state["_sketches"].items()})

    def add(self, blocks: Iterable[_Measured], count_all: Callable[[], int]) -> Self:
        """`count_all` gives the rows that `max_bad_rows` is a share of."""
        for block in blocks:
            self.rows += block.rows
            self.bad.add(block.errors)
            self.bad.check(self.bad.count, count_all, at_least=self.rows)
            self._spreads |= {k: self._spreads[k].merged(x) for k, x in block.spreads.items()}
            for name, values in block.values.items():
                self._sketches[name].update(values)
        return self

    def merge(self, later: Self) -> Self:
        self.rows += later.rows
        self.bad.merge(later.bad)
        self._spreads = {k: one.merged(later._spreads[k]) for k, one in self._spreads.items()}
        for name, sketch in self._sketches.items():
            sketch.merge(later._sketches[name])
        return self

    def moments(self, column: str) -> Moments:
        size, mean, squares = self._spreads[column]
        return Moments(
            size.tolist(), mean.tolist(), np.sqrt(squares / np.maximum(size, 1)).tolist()
        )

    def quantiles(self, column: str, count: int) -> list[float]:
        """Returns `count + 1` of its values, from the least to the greatest, if it has any."""
        if (sketch := self._sketches[column]).is_empty():
            return []
        # Half a value up, so that rounding cannot take the one below where a rank is whole.
        ranks = [(sketch.n * part // count + 0.5) / sketch.n for part in range(1, count)]
        return [sketch.get_min_value(), *sketch.get_quantiles(ranks), sketch.get_max_value()]


def measure(corpus: Corpus, runner: Runner | None) -> Measurements:
    config, threads = corpus.config, corpus.num_threads
    found = Measurements(config)
    if runner is None:
        with thread_pool(threads) as pool:
            blocks = map_ahead(
                pool, partial(_measure, config), corpus.blocks(0, 2**62), threads + 1
            )
            found.add(blocks, corpus.count_all)
    else:
        rows = count_rows(corpus, runner)
        with runner.shared(config) as shared:
            pieces = runner.map(partial(_measure_piece, shared, rows), pieces_of(corpus))
            reduce(Measurements.merge, pieces, found)
    if not found.rows:
        raise corpus.empty()
    found.bad.check_all(found.rows)
    return found


def _measure_piece(config: Config, rows: int, piece: Piece) -> Measurements:
    blocks = map(partial(_measure, config), piece.blocks(config))
    return Measurements(config, quiet=True).add(blocks, lambda: rows)
