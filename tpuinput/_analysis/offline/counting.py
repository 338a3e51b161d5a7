"""Counts the values of each table that has a vocabulary."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tpuinput._analysis.offline import _native
from tpuinput._analysis.runners.pieces import Piece, count_rows, pieces_of
from tpuinput._analysis.runners.runner import Runner
from tpuinput._batch.id_batch import Array, select
from tpuinput._config.model import Config, sources_of, vocabularies_of
from tpuinput._order.corpus import Corpus
from tpuinput._order.workers import map_ahead, thread_pool
from tpuinput._parse.chunks import Chunk
from tpuinput._parse.columns import is_present
from tpuinput._parse.words import words_in
from tpuinput._sources.blocks import Block
from tpuinput._sources.layouts import buffers_of, words_array

HOLD_OUT_EVERY = 5  # By a row's number in its file.
_KEYS = 16  # That each table's values are spread over on a cluster.


class Counted(NamedTuple):
    words: pa.Array  # Distinct bytes.
    counts: Array  # [words, 2]: the uses in all rows, and in the held-out ones.


class ValueCounts:
    """Threads may share one."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._tables = {name: _native.Tally() for name in vocabularies_of(config)}

    def add(self, block: Block) -> int:
        """Returns the block's rows."""
        chunk, held_out = Chunk(self._config, block), _held_out(block.numbers)
        for source in sources_of(self._config):
            for name in source.columns if source.vocabulary else ():
                rows, _, words, unreadable = chunk.read(name, words_in, source, path=source.path)
                if unreadable:
                    raise chunk.error(unreadable, [name], source.path)
                if rows.weights is not None or rows.values.min(initial=0) < 0:
                    rows = select(rows, (rows.values >= 0) & is_present(rows))
                counts = _native.count_numbers(rows.values, rows.offsets, held_out, len(words))
                self.merge(source.spec.table.name, Counted(words, counts.reshape(-1, 2)))
        return len(block.numbers)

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


def count_values(corpus: Corpus, config: Config, runner: Runner | None) -> tuple[ValueCounts, int]:
    """Returns the counts, and the rows."""
    counts, tables = ValueCounts(config), list(vocabularies_of(config))
    if runner is None:
        return counts, _count_blocks(counts, corpus.blocks(0, 2**62), corpus.num_threads)
    rows, pieces = count_rows(corpus, runner), pieces_of(corpus)
    for key, counted in runner.shuffle(partial(_scatter, config), pieces, partial(_gather, config)):
        counts.merge(tables[key // _KEYS], counted)
    return counts, rows


def _count_blocks(counts: ValueCounts, blocks: Iterable[Block], num_threads: int) -> int:
    with thread_pool(num_threads) as pool:
        return sum(map_ahead(pool, counts.add, blocks, num_threads + 1))


def _scatter(config: Config, piece: Piece) -> Iterator[tuple[int, Counted]]:
    _count_blocks(counts := ValueCounts(config), piece.blocks(config), 1)
    for number, table in enumerate(vocabularies_of(config)):
        words, uses = counts.take(table)
        data, offsets = buffers_of(words)
        keys = np.diff(np.append(0, np.cumsum(data, dtype=np.uint8))[offsets]) % _KEYS
        for key in np.unique(keys).tolist():
            chosen = keys == key
            yield number * _KEYS + key, Counted(words.filter(pa.array(chosen)), uses[chosen])


def _gather(config: Config, key: int, parts: Iterator[Counted]) -> tuple[int, Counted]:
    counts, table = ValueCounts(config), list(vocabularies_of(config))[key // _KEYS]
    for part in parts:
        counts.merge(table, part)
    return key, counts.take(table)
