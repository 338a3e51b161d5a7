"""One host's serialised records, in the order that `tpuinput.read` gives their rows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tpuinput._order import shuffle
from tpuinput._order.epoch import Epoch
from tpuinput._order.shuffle import Span
from tpuinput._sources.blocks import seek_points_around

_BUFFER_BYTES = 2**20  # For each open file.
_RUN_RECORDS = 256  # Numbering records one by one would take longer than reading them.
_Columns = tuple[tf.Tensor, ...]


class RecordFile(NamedTuple):
    """A file as TensorFlow opens it."""

    path: str
    codec: str


def batches_of_records(epoch: Epoch, files: Sequence[RecordFile], step: int) -> tf.data.Dataset:
    """Yields the real rows of each batch from `step` on: records, their files and their numbers."""
    size, (start, stop) = epoch.batch_size, epoch.host_rows()
    if not epoch.shuffle:
        whole = [Span(file, 0, epoch.corpus.count(file)) for file in range(len(files))]
        first = start + step * size
        spans = shuffle.before(shuffle.after(whole, first), stop - first)
        return _runs(_table(epoch, files, spans)).rebatch(size)

    lanes, window = epoch.lanes(), epoch.window
    lengths = list(map(shuffle.length, lanes))
    if step * size >= sum(lengths):
        return _runs(_table(epoch, files, []))
    first, done = divmod(step * size, window)
    edges = range(first * window, sum(lengths) + window, window)
    taken = np.array([shuffle.taken(lengths, rows) for rows in edges], np.int64)
    # Each lane gives one element a window, so taking turns among them gives the windows in order.
    rests = list(map(shuffle.after, lanes, taken[0].tolist()))
    table = _table(epoch, files, [span for rest in rests for span in rest])
    cuts, shares = tf.constant(np.cumsum([0, *map(len, rests)])), tf.constant(np.diff(taken.T))

    def slices_of(lane: tf.Tensor) -> tf.data.Dataset:
        runs = _runs(tuple(column[cuts[lane] : cuts[lane + 1]] for column in table))
        sizes = shares[lane]
        # `rebatch` takes only sizes above 0, and a lane may have no row in some window.
        slices = runs.rebatch(tf.concat([sizes[sizes > 0], [1]], 0))
        none = tuple(tf.zeros([0], spec.dtype) for spec in runs.element_spec)
        empty = tf.data.Dataset.from_tensors(none).repeat()
        choices = tf.data.Dataset.from_tensor_slices(tf.cast(sizes > 0, tf.int64))
        return tf.data.Dataset.choose_from_datasets([empty, slices], choices)

    salt, most_rows = shuffle.salt_of(epoch.seed, epoch.host_index), min(window, sum(lengths))

    def mix(number: tf.Tensor, columns: _Columns) -> _Columns:
        rows = tf.size(columns[0], tf.int64)
        order = shuffle.mixed(rows, most_rows, number, salt, lambda n: tf.range(n, dtype=tf.int64))
        order = order[tf.where(number == first, done, 0) :]
        return tuple(tf.gather(column, order) for column in columns)

    slices = tf.data.Dataset.range(len(lanes)).interleave(
        slices_of, len(lanes), num_parallel_calls=len(lanes), deterministic=True
    )
    return slices.rebatch(window).enumerate(first).map(mix).prefetch(1).rebatch(size)


def _table(epoch: Epoch, files: Sequence[RecordFile], spans: Sequence[Span]) -> _Columns:
    """Returns the arguments of `_run` for each span, as tensors."""
    rows = []
    for file, start, stop in spans:
        (first, byte, _), _ = seek_points_around(epoch.corpus.index(file).seek_points, start, stop)
        rows.append((*files[file], file, byte, first, start, stop))
    kinds = (tf.string, tf.string, *[tf.int64] * 5)
    return tuple(tf.constant([row[i] for row in rows], kind) for i, kind in enumerate(kinds))


def _runs(table: _Columns) -> tf.data.Dataset:
    return tf.data.Dataset.from_tensor_slices(table).flat_map(_run)


def _run(*row: tf.Tensor) -> tf.data.Dataset:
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
