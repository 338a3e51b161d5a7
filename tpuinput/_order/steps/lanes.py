"""Reads runs of blocks into steps: one run in order, or many side by side.

One thread decides which rows a step has.
"""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from functools import partial
from operator import sub

from tpuinput._batch.id_batch import Array
from tpuinput._order import shuffle
from tpuinput._order.corpus import Corpus
from tpuinput._order.parts import Run
from tpuinput._order.steps.segments import BlockSlice, ParsedBlock, Segment, ShuffleWindow, Step
from tpuinput._order.workers import ahead
from tpuinput._sources.blocks import Block
from tpuinput._spec.checks import round_up
from tpuinput._spec.errors import Error


class _Lane:
    """Hands out the rows of its blocks, so many at a time. One thread uses it at a time."""

    def __init__(self, blocks: Iterator[BlockSlice]) -> None:
        self._blocks = blocks
        self.parsed: ParsedBlock | None = None
        self.start = self.stop = 0  # Its rows that are left.

    def take(self, rows: int, *, fill: bool = False) -> list[BlockSlice]:
        """Returns fewer only at the end. With `fill`, an error stands in for the rows it hides."""
        pieces = []
        while rows:
            try:
                if self.start == self.stop:
                    self.parsed, self.start, self.stop = next(self._blocks, (None, 0, 0))
            except Error as error:
                if not fill:
                    raise
                self.parsed, self.start, self.stop = ParsedBlock(None, Future()), 0, 2**62
                self.parsed.future.set_exception(error)
            if self.parsed is None:
                break
            stop = min(self.start + rows, self.stop)
            pieces.append((self.parsed, self.start, stop))
            rows, self.start = rows - (stop - self.start), stop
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
                yield Segment(pieces, _rows_in(pieces))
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
        taken = shuffle.taken(lengths, number * window)
        rests = map(shuffle.after, spans, taken)
        lanes = [_Lane(map(self._parsing, corpus.blocks_of(rest))) for rest in rests]

        def begin(number: int) -> list[BlockSlice | Future[list[BlockSlice]]]:
            if number * window >= run.stop:
                return []
            before, taken[:] = taken[:], shuffle.taken(lengths, (number + 1) * window)
            parts: list[BlockSlice | Future[list[BlockSlice]]] = []
            for lane, rows in zip(lanes, map(sub, taken, before), strict=True):
                if (stop := lane.start + rows) > lane.stop:
                    parts.append(self._pool.submit(lane.take, rows, fill=True))
                elif rows and lane.parsed:
                    parts.append((lane.parsed, lane.start, stop))
                    lane.start = stop
            return parts

        coming, bits = begin(number), shuffle.bits_for(min(window, sum(lengths)))
        salt = shuffle.salt_of(seed, run.host)
        while coming:
            pieces = list[BlockSlice]()
            for part in coming:
                pieces += (part,) if isinstance(part, tuple) else part.result()
            order_of = partial(shuffle.natively_mixed, bits=bits, number=number, salt=salt)
            segments = self._window_segments(run, number, pieces, order_of)
            yield next(segments)  # It goes ahead of the next window's reading.
            coming, number = begin(number + 1), number + 1
            yield from segments

    def _window_segments(
        self, run: Run, number: int, pieces: list[BlockSlice], order_of: Callable[[int], Array]
    ) -> Iterator[Segment]:
        """Shuffles a window's rows, and yields the run's. `order_of` takes their number."""
        rows = _rows_in(pieces)
        window = ShuffleWindow(pieces, partial(order_of, rows), self._wide)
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
        parse = self._corpus.parse
        parsing = self._pool.submit(parse, block, check_ids=self._check_ids)
        return ParsedBlock(block, parsing, parse), 0, len(block.numbers)


def _rows_in(pieces: list[BlockSlice]) -> int:
    return sum([stop - start for _, start, stop in pieces])
