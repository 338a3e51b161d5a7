"""One host's serialised records, in the order that `tpuinput.read` gives their rows."""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tpuinput._batch.id_batch import offsets_of
from tpuinput._order import shuffle
from tpuinput._order.epoch import Epoch
from tpuinput._order.parts import Run
from tpuinput._order.shuffle import Span
from tpuinput._sources.blocks import seek_points_around
from tpuinput._storage.files import File

_BUFFER_BYTES = 2**20  # For each open file.
_RUN_RECORDS = 256  # Numbering records one by one would take longer than reading them.
_Columns = tuple[tf.Tensor, ...]
_Range = Callable[[tf.Tensor, tf.Tensor], tf.data.Dataset]  # From a start and a stop.


class RecordFile(NamedTuple):
    """A file as TensorFlow opens it."""

    path: str
    codec: str


class _SpanTable:
    """Lists of spans, as the arguments of `_read_span`."""

    def __init__(self, files: Sequence[File], stored: Sequence[RecordFile]) -> None:
        self._numbers, self._stored = {file: n for n, file in enumerate(files)}, stored
        self._rows: list[tuple[str | int, ...]] = []
        self._cuts = [0]

    def add(self, run: Run, spans: Sequence[Span]) -> None:
        corpus = run.part.corpus
        for file, start, stop in spans:
            (first, byte, _), _ = seek_points_around(corpus.index(file).seek_points, start, stop)
            number = self._numbers[corpus.files[file]]
            self._rows.append((*self._stored[number], number, byte, first, start, stop))
        self._cuts.append(len(self._rows))

    def reader(self) -> _Range:
        """Returns a function that reads some of the lists, one after the other."""
        kinds, cuts = (tf.string, tf.string, *[tf.int64] * 5), tf.constant(self._cuts)
        table = [tf.constant([row[i] for row in self._rows], x) for i, x in enumerate(kinds)]

        def read(start: tf.Tensor, stop: tf.Tensor) -> tf.data.Dataset:
            spans = tuple(column[cuts[start] : cuts[stop]] for column in table)
            return tf.data.Dataset.from_tensor_slices(spans).flat_map(_read_span)

        return read


def batches_of_records(
    epoch: Epoch, files: Sequence[File], stored: Sequence[RecordFile]
) -> tf.data.Dataset:
    """Yields the real rows of each batch: records, their places among `files`, and their numbers.

    Tables drive the graph, so its ops do not grow with the periods or the runs.
    """
    periods = list(epoch.schedule.runs_from(epoch.first_step, epoch.host_index))
    runs, table = [run for runs, _ in periods for run in runs], _SpanTable(files, stored)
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


def _read_span(*row: tf.Tensor) -> tf.data.Dataset:
    """Reads records `start` up to `stop`, given that record `first` is at `byte`."""
    path, codec, file, byte, first, start, stop = row
    stored = tf.raw_ops.TFRecordDatasetV2(
        filenames=path, compression_type=codec, buffer_size=_BUFFER_BYTES, byte_offsets=byte
    )
    records = tf.data.experimental.from_variant(stored, tf.TensorSpec([], tf.string))
    records = records.skip(start - first).take(stop - start)
    # A file that has been cut since it was counted must not end quietly.
    records = records.apply(tf.data.experimental.assert_cardinality(stop - start))

    def numbered(index: tf.Tensor, run: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        numbers = start + 1 + index * _RUN_RECORDS + tf.range(tf.size(run, tf.int64))
        return run, tf.fill(tf.shape(run), file), numbers

    return records.batch(_RUN_RECORDS).enumerate().map(numbered)
