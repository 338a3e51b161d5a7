"""TFRecord files whose records hold many rows each, as MLPerf's Criteo does."""

from functools import cached_property, partial

import numpy as np

from tpuinput._batch.id_batch import Array, offsets_of
from tpuinput._sources import _decoders, blocks
from tpuinput._sources.blocks import NO_SEEK_POINTS, Block, Index
from tpuinput._sources.layouts import RECORD_VALUE, Columns, lists_of
from tpuinput._sources.tfrecord import RecordRun, TfrecordSource
from tpuinput._spec.errors import BatchError

_FRAME = np.array([12, -4])  # From a record's ends to its message's.


class BatchedSource(TfrecordSource):
    """A record has as many rows as its label has values; with no label, as its first column."""

    def index(self, most_seek_points: int) -> Index:
        seek_points, rows, size = [NO_SEEK_POINTS], 0, 0
        for run in self._runs():
            firsts = rows + self._first_rows(run)
            records = np.stack([firsts[:-1], size + run.offsets[:-1], run.numbers - 1], axis=1)
            seek_points.append(records[np.diff(firsts) > 0])
            rows, size = int(firsts[-1]), size + int(run.offsets[-1])
        found = blocks.thinned(np.concatenate(seek_points), most_seek_points).copy()
        return Index(rows, NO_SEEK_POINTS if self.compression else found)

    @cached_property
    def row_bytes(self) -> int:
        """The records are held beside their ids, which are as large."""
        sizes = ((int(run.offsets[-1]), int(self._first_rows(run)[-1])) for run in self._runs())
        return next(2 * size // rows for size, rows in sizes if rows)

    def _block(self, run: RecordRun, firsts: Array, rows: int) -> Block:
        counts, part = np.diff(firsts), slice(-firsts[0], rows - firsts[0])
        load = partial(self._cut, run, counts, part)
        return Block(self.file, "record", np.repeat(run.numbers, counts)[part], load)

    @cached_property
    def _counted(self) -> str:
        names = self.stored_names
        return next(names[name] for name in (*self._config.data.labels, *names) if name in names)

    def _first_rows(self, run: RecordRun) -> Array:
        counts = np.empty(len(run.numbers), np.int64)
        for index, number in enumerate(run.numbers.tolist()):
            ends = run.offsets[index : index + 2] + _FRAME
            ((_, cuts, *_),), _, bad, _ = _decoders.parse_examples(run.data, ends, [self._counted])
            if bad >= 0:
                self._messages(run)  # If it is damaged, say that.
                raise self._no_example(number)
            counts[index] = cuts[-1]
        return offsets_of(counts)

    def _cut(
        self, run: RecordRun, counts: Array, part: slice, rows: Array | None = None
    ) -> Columns:
        columns = {}
        for name, lists in self._load(self.stored_names, run).items():
            sizes = np.diff(lists.offsets.to_numpy())
            widths = sizes // np.maximum(counts, 1)
            if (wrong := widths * counts != sizes).any():
                at = int(wrong.argmax())
                raise BatchError(
                    f'{self.file.name}, record {run.numbers[at]}: "{name}" has {sizes[at]} values, '
                    f'and "{self._counted}" has {counts[at]}. Under batched_records, every column '
                    "needs the same number of values for each row.",
                    row=int(run.numbers[at]),
                )
            column = lists.values
            if (widths != 1).any():
                column = lists_of(offsets_of(widths.repeat(counts)), column, RECORD_VALUE)
            columns[name] = column[part] if rows is None else column[part].take(rows)
        return columns
