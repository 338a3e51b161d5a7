"""Cuts files into tasks that any worker can read by itself."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from tpuinput._analysis.runners.runner import LocalRunner, Runner
from tpuinput._batch.id_batch import Array, offsets_of, row_of
from tpuinput._config.model import Config
from tpuinput._order.corpus import Corpus
from tpuinput._order.workers import Prefetches
from tpuinput._sources.blocks import Block, Index
from tpuinput._sources.formats import open_source
from tpuinput._sources.memory import HeldTable
from tpuinput._spec.errors import BatchError, SpecError
from tpuinput._storage.files import File
from tpuinput._storage.places import Place

_MOST_SEEK_POINTS = 4096  # Of one file.
_FILES_AHEAD = 32  # In a bucket, that a piece opens before it needs them.
_PIECES = 16  # At least, where the rows and the formats allow.
_MOST_PIECE_BYTES = 2**30  # In memory, were it held whole.


class FileSpan(NamedTuple):
    file: File
    start: int
    stop: int
    seek_points: Array  # The two around it.

    def prefetch(self, config: Config) -> object:
        return open_source(self.file, config).prefetch(self.start, self.stop, self.seek_points)


class Piece(NamedTuple):
    """Consecutive rows, of one file or several."""

    first_row: int  # Among the rows of all the files.
    spans: list[FileSpan]

    def blocks(self, config: Config) -> Iterator[Block]:
        coming = Prefetches()
        for place, (file, start, stop, seek_points) in enumerate(self.spans):
            for later in range(place + 1, min(place + 1 + _FILES_AHEAD, len(self.spans))):
                if self.spans[later].file.is_remote:
                    coming.start(later, partial(self.spans[later].prefetch, config))
            _held_while_read = coming.take(place)
            for block in open_source(file, config).blocks(start, stop, seek_points, small=True):
                start += len(block.numbers)
                yield block
            if start != stop:
                raise BatchError(f"{file.name} has changed while being read.")


def count_rows(corpus: Corpus, runner: Runner, out: Place | None = None) -> int:
    """Counts the rows. As the first step of any work, it checks that workers can write in `out`."""
    if not isinstance(runner, LocalRunner) and any(isinstance(f, HeldTable) for f in corpus.files):
        raise SpecError(
            "A runner's workers cannot reach a table in memory. Leave runner out, or write the "
            "table as Parquet."
        )
    runner.check_workers(corpus.files, out)
    if isinstance(runner, LocalRunner):
        runner = LocalRunner(corpus.files_at_once, None)
    for number, index in enumerate(runner.map(partial(_index, corpus.config), corpus.files)):
        corpus.learn(number, index)
    if not corpus.count_all():
        raise corpus.empty()
    return corpus.count_all()


def _index(config: Config, file: File) -> Index:
    return open_source(file, config).index(_MOST_SEEK_POINTS)


def pieces_of(corpus: Corpus, fewest_rows: int = 1024) -> list[Piece]:
    """Cuts counted files at their seek points."""
    total, indexes = corpus.count_all(), corpus.indexes()
    size = max(min(total // _PIECES, _MOST_PIECE_BYTES // max(corpus.row_bytes, 1)), fewest_rows)
    firsts = offsets_of([index.rows for index in indexes])
    inside = (first + one.seek_points[:, 0] for first, one in zip(firsts, indexes, strict=False))
    cuts = [0]
    for row in np.unique(np.concatenate([firsts, *inside])).tolist():
        if row - cuts[-1] >= size and total - row >= fewest_rows:
            cuts.append(row)
    return pieces_at(corpus, list(zip(cuts, [*cuts[1:], total], strict=True)))


def pieces_at(corpus: Corpus, runs: Sequence[tuple[int, int]]) -> list[Piece]:
    """Returns a piece for each start and stop, which count over all the files."""
    indexes = corpus.indexes()
    firsts = offsets_of([index.rows for index in indexes])

    def spans(start: int, stop: int) -> Iterator[FileSpan]:
        for number in range(row_of(firsts, start), np.searchsorted(firsts, stop)):
            (rows, seek_points, _), first = indexes[number], int(firsts[number])
            begin, end = max(start - first, 0), min(stop - first, rows)
            before, after = np.searchsorted(seek_points[:, 0], [begin + 1, end])
            if begin < end:
                around = np.concatenate([seek_points[:before][-1:], seek_points[after:][:1]])
                yield FileSpan(corpus.files[number], begin, end, around)

    return [Piece(start, list(spans(start, stop))) for start, stop in runs]
