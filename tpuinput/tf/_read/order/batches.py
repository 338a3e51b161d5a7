"""One host's serialised records, in the order that `tpuinput.read` gives their rows."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from tpuinput._batch.id_batch import Array, offsets_of
from tpuinput._order import shuffle
from tpuinput._order.epoch import MAX_SEED, Epoch
from tpuinput._order.parts import Part, Run
from tpuinput._order.shuffle import Span
from tpuinput._storage.files import File
from tpuinput.tf._assertions import plain_python
from tpuinput.tf._passes import ReadPass
from tpuinput.tf._read.order import lanes, pcg64
from tpuinput.tf._read.pinning import PinnedRecords

_Columns = tuple[tf.Tensor, ...]
# The records of some runs, from a start and a stop among them, and the seed.
_ReadRuns = Callable[[tf.Tensor, tf.Tensor, tf.Tensor], tf.data.Dataset]


def batches_of_records(
    epochs: Sequence[Epoch], files: Sequence[File], records: PinnedRecords
) -> ReadPass:
    """Returns a function from the number of a pass to the real rows of each of its batches.

    Those are records, their places among `files`, and their numbers. The last of `epochs` serves
    all later passes too. Tables drive the graph, so its ops do not grow with the periods or runs.
    """
    first, numbers = epochs[0], {file: number for number, file in enumerate(files)}
    by_epoch = [list(one.schedule.runs_from(one.first_step, one.host_index)) for one in epochs]
    periods = [period for some in by_epoch for period in some]
    runs = [run for some, _ in periods for run in some]
    read = (_shuffled if first.settings.shuffle and runs else _in_order)(runs, numbers, records)
    cuts = offsets_of([len(some) for some, _ in periods])
    table = _columns_of(np.stack([cuts[:-1], cuts[1:], [steps for _, steps in periods]], axis=1))
    first_periods = tf.constant(offsets_of(list(map(len, by_epoch))))

    @plain_python
    def read_pass(number: tf.Tensor) -> tf.data.Dataset:
        seed, epoch = (first.seed + number) & MAX_SEED, tf.minimum(number, len(epochs) - 1)

        @plain_python
        def period(start: tf.Tensor, stop: tf.Tensor, steps: tf.Tensor) -> tf.data.Dataset:
            batches = read(start, stop, seed).rebatch(first.settings.batch_size)
            # Other hosts may have one row more, and so a step for which this one has none.
            return batches.concatenate(_no_records(batches)).take(steps)

        return _slices(table, first_periods[epoch], first_periods[epoch + 1]).flat_map(period)

    return read_pass


def _columns_of(rows: Array) -> _Columns:
    return tuple(map(tf.constant, rows.astype(np.int64).T))


def _slices(table: _Columns, start: tf.Tensor, stop: tf.Tensor) -> tf.data.Dataset:
    return tf.data.Dataset.from_tensor_slices(tuple(column[start:stop] for column in table))


def _no_records(like: tf.data.Dataset) -> tf.data.Dataset:
    return tf.data.Dataset.from_tensors(tuple(tf.zeros([0], x.dtype) for x in like.element_spec))


def _in_order(
    runs: Sequence[Run], numbers: Mapping[File, int], records: PinnedRecords
) -> _ReadRuns:
    rows, ends = [], [0]
    for run in runs:
        corpus = run.part.corpus
        whole = [Span(n, 0, index.rows) for n, index in enumerate(corpus.indexes())]
        rest = shuffle.after(whole, run.host_start + run.start)
        for file, start, stop in shuffle.before(rest, run.stop - run.start):
            number, seek_points = numbers[corpus.files[file]], corpus.index(file).seek_points
            rows.append(records.span(number, seek_points, start, stop))
        ends.append(len(rows))
    table, cuts = _columns_of(np.array(rows).reshape(-1, 5)), tf.constant(ends)
    return lambda start, stop, _: _slices(table, cuts[start], cuts[stop]).flat_map(records.read)


class _SpanTable:
    """The spans of some parts, and the seek points of their files."""

    def __init__(
        self, parts: Sequence[Part], numbers: Mapping[File, int], records: PinnedRecords
    ) -> None:
        # With the files laid end to end, one search finds a seek point in any of them.
        spans, points, end = [], [], 0
        for part in parts:
            indexes, (files, starts, stops) = part.corpus.indexes(), part.spans.T
            origins = end + offsets_of([index.rows for index in indexes])
            for origin, index in zip(origins, indexes, strict=False):
                rows, places = np.concatenate([[[0, 0]], index.seek_points[:, :2]]).T
                points.append(np.stack([origin + rows, rows, places], axis=1))
            listed, end = np.array([numbers[file] for file in part.corpus.files]), origins[-1]
            spans.append(np.stack([listed[files], origins[files], starts, stops], axis=1))
        cuts = offsets_of(list(map(len, spans))).tolist()
        self.bounds = {part: cuts[number : number + 2] for number, part in enumerate(parts)}
        self._files, self._origins, self.starts, self.stops = _columns_of(np.concatenate(spans))
        self._points, self._records = _columns_of(np.concatenate(points)), records
        self.jumps = tf.constant(pcg64.jumps_for(max(map(len, spans))))

    def arguments(self, spans: tf.Tensor, starts: tf.Tensor, stops: tf.Tensor) -> _Columns:
        """Is `PinnedRecords.span`, for some rows of each of these spans."""
        keys, rows, places = self._points
        wanted = tf.gather(self._origins, spans) + self._records.run_start(starts)
        at = tf.searchsorted(keys, wanted, side="right") - 1
        files = tf.gather(self._files, spans)
        return files, tf.gather(places, at), tf.gather(rows, at), starts, stops


def _shuffled(
    runs: Sequence[Run], numbers: Mapping[File, int], records: PinnedRecords
) -> _ReadRuns:
    table = _SpanTable(list(dict.fromkeys(run.part for run in runs)), numbers, records)

    def settings_of(run: Run) -> list[int]:
        window = run.part.layout.window
        bits = shuffle.bits_for(min(window, run.host_stop - run.host_start))
        return [*table.bounds[run.part], *run[1:], window, bits]

    settings = tf.constant(list(map(settings_of, runs)), tf.int64)

    def read_run(run: tf.Tensor, seed: tf.Tensor) -> tf.data.Dataset:
        first_span, end, host, *bounds, start, stop, window, bits = tf.unstack(settings[run])
        starts, stops = table.starts[first_span:end], table.stops[first_span:end]
        spans = lanes.assign_lanes(starts, stops, seed, table.jumps, *bounds)
        edges = tf.range(start // window * window, stop + window, window)
        taken, salt = lanes.taken(spans.lengths, edges), lanes.salt_of(seed, host)
        shares, lane_starts = taken[:, 1:] - taken[:, :-1], spans.starts - spans.places
        starts = tf.maximum(spans.starts, lane_starts + tf.gather(taken[:, 0], spans.lanes))
        stops = tf.minimum(spans.stops, lane_starts + tf.gather(taken[:, -1], spans.lanes))
        arguments = table.arguments(first_span + tf.cast(spans.numbers, tf.int64), starts, stops)

        @plain_python
        def slices_of(lane: tf.Tensor) -> tf.data.Dataset:
            wanted, sizes = tf.where((spans.lanes == lane) & (starts < stops))[:, 0], shares[lane]
            listed = tuple(tf.gather(column, wanted) for column in arguments)
            found = tf.data.Dataset.from_tensor_slices(listed).flat_map(records.read)
            # `rebatch` takes only sizes above 0, and a lane may have no row in some window.
            slices = found.rebatch(tf.concat([sizes[sizes > 0], [1]], 0))
            choices = tf.data.Dataset.from_tensor_slices(tf.cast(sizes > 0, tf.int64))
            both = [_no_records(found).repeat(), slices]
            return tf.data.Dataset.choose_from_datasets(both, choices)

        @plain_python
        def mix(number: tf.Tensor, columns: _Columns) -> _Columns:
            rows, first = tf.size(columns[0], tf.int64), number * window
            order = shuffle.mixed(rows, bits, number, salt, tf.range)
            order = order[tf.maximum(start - first, 0) : stop - first]
            return tuple(tf.gather(column, order) for column in columns)

        # Each lane gives one element a window, so taking turns among them gives the windows.
        width = tf.math.count_nonzero(spans.lengths)
        slices = tf.data.Dataset.range(width).interleave(
            slices_of, width, num_parallel_calls=width, deterministic=True
        )
        return slices.rebatch(window).enumerate(start // window).map(mix).prefetch(1)

    def read(start: tf.Tensor, stop: tf.Tensor, seed: tf.Tensor) -> tf.data.Dataset:
        return tf.data.Dataset.range(start, stop).flat_map(
            plain_python(lambda n: read_run(n, seed))
        )

    return read
