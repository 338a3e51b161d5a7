"""Counts the values of each table that has a vocabulary."""

from bisect import bisect
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tpuinput._analysis.offline import _native
from tpuinput._analysis.runners.pieces import Piece, count_rows, pieces_at, pieces_of
from tpuinput._analysis.runners.runner import Runner
from tpuinput._batch.id_batch import Array, offsets_of, select
from tpuinput._config.model import Config, sources_of, vocabularies_of
from tpuinput._order.corpus import Corpus
from tpuinput._order.workers import map_ahead, thread_pool
from tpuinput._parse.bad_rows import BadRows, merged
from tpuinput._parse.columns import is_present
from tpuinput._parse.joins.joined import chunk_of
from tpuinput._parse.words import readable_words
from tpuinput._sources.blocks import Block
from tpuinput._sources.layouts import buffers_of, words_array
from tpuinput._spec.errors import BatchError

HOLD_OUT_EVERY = 5  # By a row's number in its file.
_KEYS = 16  # That each table's values are spread over on a cluster. One more has the bad rows.


class Counted(NamedTuple):
    words: pa.Array  # Distinct bytes.
    counts: Array  # [words, 2]: the uses in all rows, and in the held-out ones.


class ValueCounts:
    """Threads may share one."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._tables = {name: _native.Tally() for name in vocabularies_of(config)}

    def add(self, block: Block) -> tuple[int, list[BatchError]]:
        """Returns the block's rows, and the errors of those skipped. It reads no other column."""
        chunk = chunk_of(self._config, block)
        columns = [
            (source.spec.table.name, chunk.read(name, readable_words, source, path=source.path))
            for source in sources_of(self._config)
            for name in source.columns
            if source.vocabulary
        ]
        errors, held_out = chunk.take_errors(), _held_out(chunk.block.numbers)
        for table, (rows, _, words, _) in columns:
            if errors is not None:
                rows = select(
                    rows, np.repeat(~errors[chunk.loaded].astype(bool), np.diff(rows.offsets))
                )
            if rows.weights is not None or rows.values.min(initial=0) < 0:
                rows = select(rows, (rows.values >= 0) & is_present(rows))
            counts = _native.count_numbers(rows.values, rows.offsets, held_out, len(words)).reshape(
                -1, 2
            )
            if errors is not None:  # A word of skipped rows alone must not enter the vocabulary.
                words, counts = words.filter(counts[:, 0] > 0), counts[counts[:, 0] > 0]
            self.merge(table, Counted(words, counts))
        return len(block.numbers), [] if errors is None else list(filter(None, errors))

    def merge(self, table: str, counted: Counted) -> None:
        self._tables[table].count(*buffers_of(counted.words), counted.counts.ravel())

    def take(self, table: str) -> Counted:
        """Returns a table's counts, and frees it."""
        data, offsets, counts = self._tables[table].take()
        return Counted(words_array(data, offsets), counts.reshape(-1, 2))


def _held_out(numbers: Sequence[int] | Array) -> Array:
    if isinstance(numbers, range):
        numbers = np.arange(numbers.start, numbers.stop)
    return np.flatnonzero(np.asarray(numbers) % HOLD_OUT_EVERY == 0)


def count_values(
    corpus: Corpus, config: Config, runner: Runner | None
) -> tuple[ValueCounts, int, BadRows]:
    """Returns the counts, all the rows, and those that were skipped."""
    counts, bad = ValueCounts(config), BadRows(config.data)
    if runner is None:
        blocks = corpus.blocks(0, 2**62)
        rows = _count_blocks(counts, bad, blocks, corpus.count_all, corpus.num_threads)
    else:
        rows = count_rows(corpus, runner)
        _count_pieces(counts, bad, config, runner, pieces_of(corpus), rows)
    bad.check_all(rows)
    return counts, rows, bad


def count_new_values(
    corpus: Corpus, config: Config, runner: Runner | None, repeated: Sequence[int]
) -> ValueCounts:
    """Counts again, without the first `repeated` rows of each file. Call `count_values` first."""
    counts, total = ValueCounts(config), corpus.count_all()
    starts = offsets_of(list(map(corpus.count, range(len(repeated))))).tolist()
    runs = [(a + n, b) for (a, b), n in zip(pairwise(starts), repeated, strict=True) if a + n < b]
    if runner is None:
        blocks = (block for run in runs for block in corpus.blocks(*run))
        bad = BadRows(config.data, quiet=True)
        _count_blocks(counts, bad, blocks, lambda: total, corpus.num_threads)
    elif runs:
        cuts = [piece.first_row for piece in pieces_of(corpus)]
        parts = (pairwise([a, *cuts[bisect(cuts, a) : bisect(cuts, b - 1)], b]) for a, b in runs)
        pieces = pieces_at(corpus, list(chain.from_iterable(parts)))
        _count_pieces(counts, BadRows(config.data, quiet=True), config, runner, pieces, total)
    return counts


def _count_pieces(
    counts: ValueCounts,
    bad: BadRows,
    config: Config,
    runner: Runner,
    pieces: Sequence[Piece],
    rows: int,
) -> None:
    tables = list(vocabularies_of(config))
    with runner.shared(config) as shared:
        scatter, gather = partial(_scatter, shared, rows), partial(_gather, shared)
        for key, found in runner.shuffle(scatter, pieces, gather):
            if isinstance(found, BadRows):
                bad.merge(found)
            else:
                counts.merge(tables[key // _KEYS], found)


def _count_blocks(
    counts: ValueCounts,
    bad: BadRows,
    blocks: Iterable[Block],
    count_all: Callable[[], int],
    num_threads: int,
) -> int:
    total = 0
    with thread_pool(num_threads) as pool:
        for rows, errors in map_ahead(pool, counts.add, blocks, num_threads + 1):
            bad.add(errors)
            bad.check(bad.count, count_all, at_least=(total := total + rows))
    return total


def _scatter(config: Config, rows: int, piece: Piece) -> Iterator[tuple[int, Counted | BadRows]]:
    counts, bad = ValueCounts(config), BadRows(config.data, quiet=True, first_row=piece.first_row)
    _count_blocks(counts, bad, piece.blocks(config), lambda: rows, 1)
    if bad.count:
        yield len(vocabularies_of(config)) * _KEYS, bad
    for number, table in enumerate(vocabularies_of(config)):
        words, uses = counts.take(table)
        data, offsets = buffers_of(words)
        keys = np.diff(np.append(0, np.cumsum(data, dtype=np.uint8))[offsets]) % _KEYS
        for key in np.unique(keys).tolist():
            chosen = keys == key
            yield number * _KEYS + key, Counted(words.filter(pa.array(chosen)), uses[chosen])


def _gather(config: Config, key: int, parts: Iterator[Any]) -> tuple[int, Counted | BadRows]:
    counts, tables = ValueCounts(config), list(vocabularies_of(config))
    if key == len(tables) * _KEYS:
        return key, merged(parts)
    for part in parts:
        counts.merge(tables[key // _KEYS], part)
    return key, counts.take(tables[key // _KEYS])
