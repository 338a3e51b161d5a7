"""Counts the values of each table that has a vocabulary."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tpuinput._analysis.offline import _native
from tpuinput._analysis.runners.pieces import Piece, count_rows, pieces_of
from tpuinput._analysis.runners.runner import Runner
from tpuinput._batch.id_batch import Array, select
from tpuinput._config.model import Config, sources_of, vocabularies_of
from tpuinput._order.corpus import Corpus
from tpuinput._order.workers import ahead, thread_pool
from tpuinput._parse.chunks import Chunk
from tpuinput._parse.words import words_in
from tpuinput._sources.blocks import Block
from tpuinput._sources.layouts import buffers_of, words_array

HOLD_OUT_EVERY = 5  # By a row's number in its file.
_KEYS = 16  # That each table's values are spread over on a cluster.


class Counted(NamedTuple):
    words: Any  # An Arrow array of distinct bytes.
    counts: Array  # [words, 2]: the uses in all rows, and in the held-out ones.


class Counts:
    """Threads may share one."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._tables = {name: _native.Tally() for name in vocabularies_of(config)}

    def add(self, block: Block) -> None:
        chunk, held_out = Chunk(self._config, block), _held_out(block.numbers)
        for source in sources_of(self._config):
            for name in source.columns if source.vocabulary else ():
                rows, _, words, unreadable = chunk.read(name, words_in, source, path=source.path)
                if unreadable:
                    raise chunk.error(unreadable, [name], source.path)
                if rows.weights is not None or rows.values.min(initial=0) < 0:
                    is_real = rows.weights is None or rows.weights > 0
                    rows = select(rows, (rows.values >= 0) & is_real)
                counts = _native.count_numbers(rows.values, rows.offsets, held_out, len(words))
                self.merge(source.spec.table.name, Counted(words, counts.reshape(-1, 2)))

    def merge(self, table: str, counted: Counted) -> None:
        self._tables[table].count(*buffers_of(counted.words), counted.counts.ravel())

    def take(self, table: str) -> Counted:
        """Returns a table's counts, and frees it."""
        data, offsets, counts = self._tables[table].take()
        return Counted(words_array(data, offsets), counts.reshape(-1, 2))


def _held_out(numbers: Any) -> Array:
    if isinstance(numbers, range):
        numbers = np.arange(numbers.start, numbers.stop)
    return np.flatnonzero(np.asarray(numbers) % HOLD_OUT_EVERY == 0)


def count_values(corpus: Corpus, config: Config, runner: Runner | None) -> tuple[Counts, int]:
    """Returns the counts, and the rows."""
    counts, tables = Counts(config), list(vocabularies_of(config))
    if runner is None:
        return counts, _count_blocks(counts, corpus.blocks(0, 2**62), corpus.num_threads)
    rows, pieces = count_rows(corpus, runner), pieces_of(corpus)
    for key, counted in runner.shuffle(partial(_scatter, config), pieces, partial(_gather, config)):
        counts.merge(tables[key // _KEYS], counted)
    return counts, rows


def _count_blocks(counts: Counts, blocks: Iterable[Block], num_threads: int) -> int:
    def add(block: Block) -> int:
        counts.add(block)
        return len(block.numbers)

    with thread_pool(num_threads) as pool:
        futures = (pool.submit(add, block) for block in blocks)
        return sum(future.result() for future in ahead(futures, num_threads + 1))


def _scatter(config: Config, piece: Piece) -> Iterator[tuple[int, Counted]]:
    _count_blocks(counts := Counts(config), piece.blocks(config), 1)
    for number, table in enumerate(vocabularies_of(config)):
        words, uses = counts.take(table)
        data, offsets = buffers_of(words)
        keys = np.diff(np.append(0, np.cumsum(data, dtype=np.uint8))[offsets]) % _KEYS
        for key in np.unique(keys).tolist():
            own = keys == key
            yield number * _KEYS + key, Counted(words.filter(pa.array(own)), uses[own])


def _gather(config: Config, key: int, parts: Iterator[Counted]) -> tuple[int, Counted]:
    counts, table = Counts(config), list(vocabularies_of(config))[key // _KEYS]
    for part in parts:
        counts.merge(table, part)
    return key, counts.take(table)
