"""One host's serialised records, in the order that `tpuinput.read` gives their rows."""

from collections.abc import Callable, Sequence
from itertools import zip_longest

import numpy as np
import tensorflow as tf

from tpuinput._batch.id_batch import offsets_of
from tpuinput._order import shuffle
from tpuinput._order.epoch import Epoch
from tpuinput._order.parts import Run
from tpuinput._order.shuffle import Span
from tpuinput._storage.files import File
from tpuinput.tf._read.pinning import PinnedRecords

_Columns = tuple[tf.Tensor, ...]
_Range = Callable[[tf.Tensor, tf.Tensor], tf.data.Dataset]  # From a start and a stop.


class _SpanTable:
    """Lists of spans, as the arguments of `PinnedRecords.read`."""

    def __init__(self, files: Sequence[File], records: PinnedRecords) -> None:
        self._numbers, self._records = {file: n for n, file in enumerate(files)}, records
        self._rows: list[tuple[int, ...]] = []
        self._cuts = [0]

    def add(self, run: Run, spans: Sequence[Span]) -> None:
        corpus = run.part.corpus
        for file, start, stop in spans:
            number, seek_points = self._numbers[corpus.files[file]], corpus.index(file).seek_points
            self._rows.append(self._records.span(number, seek_points, start, stop))
        self._cuts.append(len(self._rows))

    def reader(self) -> _Range:
        """Returns a function that reads some of the lists, one after the other."""
        table = list(map(tf.constant, np.array(self._rows, np.int64).reshape(-1, 5).T))
        cuts = tf.constant(self._cuts)

        def read(start: tf.Tensor, stop: tf.Tensor) -> tf.data.Dataset:
            spans = tuple(column[cuts[start] : cuts[stop]] for column in table)
            return tf.data.Dataset.from_tensor_slices(spans).flat_map(self._records.read)

        return read


def batches_of_records(
    epoch: Epoch, files: Sequence[File], records: PinnedRecords
) -> tf.data.Dataset:
    """Yields the real rows of each batch: records, their places among `files`, and their numbers.

    Tables drive the graph, so its ops do not grow with the periods or the runs.
    """
    periods = list(epoch.schedule.runs_from(epoch.first_step, epoch.host_index))
    runs, table = [run for runs, _ in periods for run in runs], _SpanTable(files, records)
    mixes = epoch.settings.shuffle and runs
    read = _shuffled(runs, table, epoch.seed) if mixes else _in_order(runs, table)

    def period(start: tf.Tensor, stop: tf.Tensor, steps: tf.Tensor) -> tf.data.Dataset:
        batches = read(start, stop).rebatch(epoch.settings.batch_size)
        # Other hosts may have one row more, and so a step for which this one has none.
        return batches.concatenate(_no_records(batches)).take(steps)

    cuts = offsets_of([len(runs) for runs, _ in periods])
    steps = np.array([steps for _, steps in periods], np.int64)
    return tf.data.Dataset.from_tensor_slices((cuts[:-1], cuts[1:], steps)).flat_map(period)


def _no_records(like: tf.data.Dataset) -> tf.data.Dataset:
    return tf.data.Dataset.from_tensors(tuple(tf.zeros([0], x.dtype) for x in like.element_spec))


def _in_order(runs: Sequence[Run], table: _SpanTable) -> _Range:
    for run in runs:
        whole = [Span(n, 0, index.rows) for n, index in enumerate(run.part.corpus.indexes())]
        rest = shuffle.after(whole, run.host_start + run.start)
        table.add(run, shuffle.before(rest, run.stop - run.start))
    return table.reader()


def _shuffled(runs: Sequence[Run], table: _SpanTable, seed: int) -> _Range:
    every = [run.lanes(seed) for run in runs]
    width, shares, settings = max(map(len, every)), [], []
    for run, lanes in zip(runs, every, strict=True):
        lengths, window = list(map(shuffle.length, lanes)), run.part.layout.window
        edges = range(run.start // window * window, run.stop + window, window)
        taken = np.zeros((len(edges), width), np.int64)
        taken[:, : len(lanes)] = [shuffle.taken(lengths, rows) for rows in edges]
        for lane, first, last in zip_longest(lanes, *taken[[0, -1]].tolist(), fillvalue=()):
            table.add(run, shuffle.after(shuffle.before(lane, last), first))
        shares.append(np.diff(taken, axis=0))
        bits, salt = shuffle.bits_for(min(window, sum(lengths))), shuffle.salt_of(seed, run.host)
        settings.append((window, run.start, run.stop, bits, salt))
    read_lanes, cuts = table.reader(), tf.constant(offsets_of(list(map(len, shares))))
    all_shares, all_settings = tf.constant(np.concatenate(shares)), tf.constant(settings, tf.int64)

    def read_run(run: tf.Tensor) -> tf.data.Dataset:
        window, start, stop, bits, salt = tf.unstack(all_settings[run])

        def slices_of(lane: tf.Tensor) -> tf.data.Dataset:
            records = read_lanes(run * width + lane, run * width + lane + 1)
            sizes = all_shares[cuts[run] : cuts[run + 1], lane]
            # `rebatch` takes only sizes above 0, and a lane may have no row in some window.
            slices = records.rebatch(tf.concat([sizes[sizes > 0], [1]], 0))
            choices = tf.data.Dataset.from_tensor_slices(tf.cast(sizes > 0, tf.int64))
            both = [_no_records(records).repeat(), slices]
            return tf.data.Dataset.choose_from_datasets(both, choices)

        def mix(number: tf.Tensor, columns: _Columns) -> _Columns:
            rows, first = tf.size(columns[0], tf.int64), number * window
            order = shuffle.mixed(rows, bits, number, salt, tf.range)
            order = order[tf.maximum(start - first, 0) : stop - first]
            return tuple(tf.gather(column, order) for column in columns)

        # Each lane gives one element a window, so taking turns among them gives the windows.
        slices = tf.data.Dataset.range(width).interleave(
            slices_of, width, num_parallel_calls=width, deterministic=True
        )
        return slices.rebatch(window).enumerate(start // window).map(mix).prefetch(1)

    return lambda start, stop: tf.data.Dataset.range(start, stop).flat_map(read_run)
