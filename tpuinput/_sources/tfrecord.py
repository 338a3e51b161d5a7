"""TFRecord files of `tf.train.Example` or `SequenceExample`, read without TensorFlow."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from itertools import islice

import numpy as np
import pyarrow as pa

from tpuinput._batch.id_batch import Array, offsets_of
from tpuinput._config.columns import position_in
from tpuinput._config.model import Config
from tpuinput._sources import _decoders, blocks, names
from tpuinput._sources.blocks import MAX_ROW_BYTES, NO_SEEK_POINTS, Block, Index, StoredRows
from tpuinput._sources.layouts import RECORD_STEP, RECORD_VALUE, Columns, lists_of, words_array
from tpuinput._sources.unreadable import UnreadableRows
from tpuinput._spec.errors import BatchError
from tpuinput._storage.files import File

_HEADER_BYTES = 12
_MAX_SEARCH_BYTES = 64 * 2**20  # How far to look for a feature that the first records lack.
_FRAME = np.array([_HEADER_BYTES, -4])  # From a record's ends to its message's.


def is_tfrecord(head: bytes) -> bool:
    _, fault, _ = _decoders.find_records(np.frombuffer(head[:_HEADER_BYTES], np.uint8), 0)
    return len(head) >= _HEADER_BYTES and fault != _decoders.RecordFault.CHECKSUM


class TfrecordSource:
    def __init__(self, file: File, config: Config, compression: str | None) -> None:
        self.file, self.compression, self._config = file, compression, config

    def index(self, most_seek_points: int) -> Index:
        index = blocks.scanned_index(self._runs(), most_seek_points)
        return index._replace(seek_points=NO_SEEK_POINTS) if self.compression else index

    @cached_property
    def row_bytes(self) -> int:
        """The records are held beside their ids, which take about twice as much."""
        count = blocks.SAMPLE_ROWS
        sizes = (size for run in self._runs() for size in np.diff(run.offsets[: count + 1]))
        return 3 * int(np.mean(list(islice(sizes, count))))

    def prefetch(self, start: int, stop: int, seek_points: Array) -> object:
        (_, byte, _), last_byte = blocks.seek_points_around(seek_points, start, stop)
        download = self.file.download_from(byte, last_byte)
        return download and download.start(), self.stored_names

    def blocks(
        self, start: int, stop: int, seek_points: Array = NO_SEEK_POINTS, *, small: bool = False
    ) -> Iterator[Block]:
        (row, byte, record), last_byte = blocks.seek_points_around(seek_points, start, stop)
        for run in self._runs(record, byte, last_byte):
            firsts = row + self._first_rows(run)
            begin, end = max(start, row), min(stop, row := int(firsts[-1]))
            if begin < end:
                a, b = np.searchsorted(firsts, [begin + 1, end]) - [1, 0]
                needed = run._replace(offsets=run.offsets[a : b + 1], numbers=run.numbers[a:b])
                block = self._block(needed, firsts[a : b + 1] - begin, end - begin)
                is_kept = np.diff((firsts[a : b + 1] - 1) // blocks.RESUME_ROWS) > 0
                points = needed.seek_points(firsts[a:b][is_kept], is_kept)
                yield block if self.compression else block._replace(seek_points=points)
            if row >= stop:
                return

    def _first_rows(self, run: StoredRows) -> Array:
        """Returns the offsets that cut the run's rows into records."""
        return np.arange(len(run.offsets))

    def _block(self, run: StoredRows, firsts: Array, rows: int) -> Block:
        """Returns rows 0 up to `rows`, given each record's first row. The first may be negative."""
        return Block(self.file, "record", run.numbers, partial(self._load, self.stored_names, run))

    @cached_property
    def stored_names(self) -> dict[str, str]:
        """The file's name for each of the config's columns."""
        found, searched, optional = set[str](), 0, self._config.data.optional
        for run in self._runs():
            keys, is_whole = _names_in(run)
            if not is_whole and names.lacking(self.file, self._config, found | keys).difference(
                optional
            ):
                keys = _names_in(self._examples_of(run))[0]
            found |= keys
            if not (lacking := names.lacking(self.file, self._config, found)).difference(optional):
                found |= {position_in(name)[0] for name in lacking}  # Later records may have them.
                break  # A bad record is for its own step to refuse or skip.
            # Another message, such as TF-Ranking's, can pass for an Example with bytes for names.
            if any(min(name, default=" ") < " " for name in found):
                raise self._no_example(int(run.numbers[0]))
            if (searched := searched + int(run.offsets[-1])) > _MAX_SEARCH_BYTES:
                break
        return names.stored_names(self.file, self._config, sorted(found))

    def _runs(self, count: int = 0, byte: int = 0, stop: int | None = None) -> Iterator[StoredRows]:
        """Yields the records in a range of bytes, which `count` records lie before."""
        pending = b""
        for piece in self.file.pieces(self.compression, blocks.PIECE_BYTES, byte, stop):
            pending += piece
            data = np.frombuffer(pending, np.uint8)
            offsets, fault, size = _decoders.find_records(data, MAX_ROW_BYTES)
            if len(offsets) > 1:
                yield StoredRows(data, offsets, np.arange(count + 1, count + len(offsets)), byte)
            count, pending = count + len(offsets) - 1, pending[offsets[-1] :]
            byte += int(offsets[-1])
            if fault == _decoders.RecordFault.CHECKSUM:
                raise self.file.damaged(f"the length of record {count + 1} fails its checksum")
            if fault == _decoders.RecordFault.TOO_LONG:
                raise BatchError(
                    f"{self.file.name}, record {count + 1}: a record may be at most "
                    f"{MAX_ROW_BYTES >> 20} MiB, and this one has {size} bytes.",
                    row=count + 1,
                )
        if pending:
            raise self.file.damaged(f"it ends inside record {count + 1}")

    def _examples_of(self, run: StoredRows) -> StoredRows:
        """Returns the records that are Examples. With none, the fault is the file's."""
        bad = _failing(run, lambda some: _kinds_in(some, []) is not None)
        if len(bad) == len(run.numbers):
            raise self._record_error(run, [], 0)
        return run.picked(np.delete(np.arange(len(run.numbers)), bad))

    @cached_property
    def _kinds(self) -> dict[str, pa.DataType]:
        """The type of each feature's values in most of the first records, if they have any."""
        keys, first = sorted(set(self.stored_names.values())), next(self._runs())
        sample = _cut_records(first, 0, blocks.SAMPLE_ROWS)
        if (kinds := _kinds_in(sample, keys)) is not None:
            return kinds
        each = (_kinds_in(_cut_records(sample, n, n + 1), keys) for n in range(len(sample.numbers)))
        counts = Counter(pair for kinds in each for pair in (kinds or {}).items())
        return dict(pair for pair, _ in reversed(counts.most_common()))

    def _odd_keys(self, kinds: dict[str, pa.DataType]) -> list[str]:
        return [key for key, kind in kinds.items() if kind != self._kinds.get(key, kind)]

    def _refuse_records(self, run: StoredRows, keys: list[str]) -> None:
        """Raises for those that are bad, each by itself."""

        def is_sound(names: list[str], some: StoredRows) -> bool:
            return (kinds := _kinds_in(some, names)) is not None and not self._odd_keys(kinds)

        for wanted in ([], keys):  # With no column to build, a try takes far less time.
            if len(bad := _failing(run, partial(is_sound, wanted))):
                raise UnreadableRows(bad, partial(self._record_error, run, keys))

    def _record_error(self, run: StoredRows, keys: list[str], at: int) -> BatchError:
        record, number = _cut_records(run, at, at + 1), int(run.numbers[at])
        if len(_decoders.open_records(record.data, record.offsets)[1]) == 1:
            error = self.file.damaged(f"record {number} fails its checksum")
            error.row = number
            return error
        if (kinds := _kinds_in(record, keys)) is None:
            return self._no_example(number)
        return self._other_kind(number, self._odd_keys(kinds)[0], "the file's first records")

    def _other_kind(self, number: int, key: str, others: str) -> BatchError:
        reason = f'"{key}" is another kind of list than in {others}. Use one kind throughout.'
        return BatchError(f"{self.file.name}, record {number}: {reason}", row=number)

    def _load(self, stored: dict[str, str], run: StoredRows, rows: Array | None = None) -> Columns:
        run = run.picked(rows)
        keys, messages = sorted(set(stored.values())), _decoders.open_records(run.data, run.offsets)
        columns, others, bad_record, bad_column = _decoders.parse_examples(*messages, keys)
        is_sound = bad_record < 0 and len(messages[1]) == len(run.offsets)
        # A block of odd records alone must be skipped too, or it would matter where blocks end.
        if not is_sound or (
            self._config.data.skips_bad_rows and self._odd_keys(_kinds_of(keys, columns))
        ):
            self._refuse_records(run, keys)
            # The first records have no value of it, so nothing says which kind is right.
            raise self._other_kind(
                int(run.numbers[bad_record]), keys[bad_column], "the records before it"
            )
        arrays = {key: _to_arrow(column) for key, column in zip(keys, columns, strict=True)}
        by_plain_name = {names.plain_name(key): key for key in keys}
        for other in (name.decode(errors="replace") for name in others):
            if key := by_plain_name.get(names.plain_name(other)):
                twin = _to_arrow(_decoders.parse_examples(*messages, [other])[0][0])
                ours = np.diff(arrays[key].offsets)[: len(twin)]
                for row in np.flatnonzero((ours == 0) & (np.diff(twin.offsets) > 0)):
                    number = int(run.numbers[row])
                    names.refuse_respelling(f"{self.file.name}, record", number, key, [other])
        return {name: arrays[key] for name, key in stored.items()}

    def _no_example(self, number: int) -> BatchError:
        reason = "is not a tf.train.Example or SequenceExample. Write each row as one."
        return BatchError(f"{self.file.name}, record {number} {reason}", row=number)


class BatchedSource(TfrecordSource):
    """Records that hold many rows each, as MLPerf's Criteo has.

    A record has as many rows as its label has values; with no label, as its first column.
    """

    def index(self, most_seek_points: int) -> Index:
        seek_points, rows = [NO_SEEK_POINTS], 0
        for run in self._runs():
            firsts = rows + self._first_rows(run)
            filled = np.diff(firsts) > 0
            seek_points.append(run.seek_points(firsts[:-1][filled], filled))
            rows = int(firsts[-1])
        found = blocks.thinned(np.concatenate(seek_points), most_seek_points).copy()
        return Index(rows, NO_SEEK_POINTS if self.compression else found)

    @cached_property
    def row_bytes(self) -> int:
        """The records are held beside their ids, which are as large."""
        sizes = ((int(run.offsets[-1]), int(self._first_rows(run)[-1])) for run in self._runs())
        return next(2 * size // rows for size, rows in sizes if rows)

    def _block(self, run: StoredRows, firsts: Array, rows: int) -> Block:
        counts, part = np.diff(firsts), slice(-firsts[0], rows - firsts[0])
        load = partial(self._cut, run, counts, part)
        return Block(self.file, "record", np.repeat(run.numbers, counts)[part], load)

    @cached_property
    def _counted(self) -> str:
        names = self.stored_names
        return next(names[name] for name in (*self._config.data.labels, *names) if name in names)

    def _first_rows(self, run: StoredRows) -> Array:
        counts = np.empty(len(run.numbers), np.int64)
        for index in range(len(counts)):
            ends = run.offsets[index : index + 2] + _FRAME
            ((_, cuts, *_),), _, bad, _ = _decoders.parse_examples(run.data, ends, [self._counted])
            if bad >= 0:  # Its rows cannot be counted, and so cannot be skipped.
                raise self._record_error(run, [self._counted], index)
            counts[index] = cuts[-1]
        return offsets_of(counts)

    def _cut(
        self, run: StoredRows, counts: Array, part: slice, rows: Array | None = None
    ) -> Columns:
        """All the rows of a bad record are bad."""
        owners = np.repeat(np.arange(len(counts)), counts)  # Each row's record.
        picks = np.arange(part.start, part.stop) if rows is None else part.start + rows
        used = counts == 0
        used[owners[picks]] = True
        places = np.cumsum(used) - 1  # Of the records, among those that are loaded.
        try:
            columns = self._rows_of(
                run if used.all() else run.picked(np.flatnonzero(used)), counts[used]
            )
        except UnreadableRows as unreadable:
            records, explain = places[owners[picks]], unreadable.explain
            for record in np.setdiff1d(unreadable.rows, records):  # It has no row to count as bad.
                raise explain(record) from None
            bad = np.flatnonzero(np.isin(records, unreadable.rows))
            raise UnreadableRows(bad, lambda row: explain(records[row])) from None
        if rows is None:
            return {name: column[part] for name, column in columns.items()}
        picks = np.cumsum(used[owners])[picks] - 1
        return {name: column.take(picks) for name, column in columns.items()}

    def _rows_of(self, run: StoredRows, counts: Array) -> Columns:
        def uneven(name: str, sizes: Array, at: int) -> BatchError:
            return BatchError(
                f'{self.file.name}, record {run.numbers[at]}: "{name}" has {sizes[at]} values, '
                f'and "{self._counted}" has {counts[at]}. Under batched_records, every column '
                "needs the same number of values for each row.",
                row=int(run.numbers[at]),
            )

        columns = {}
        for name, lists in self._load(self.stored_names, run).items():
            sizes = np.diff(lists.offsets.to_numpy())
            widths = sizes // np.maximum(counts, 1)
            if len(wrong := np.flatnonzero(widths * counts != sizes)):
                raise UnreadableRows(wrong, partial(uneven, name, sizes))
            columns[name] = lists.values
            if (widths != 1).any():
                columns[name] = lists_of(
                    offsets_of(widths.repeat(counts)), lists.values, RECORD_VALUE
                )
        return columns


def _cut_records(run: StoredRows, start: int, stop: int) -> StoredRows:
    return StoredRows(run.data, run.offsets[start : stop + 1], run.numbers[start:stop], 0)


def _failing(run: StoredRows, is_sound: Callable[[StoredRows], bool]) -> Array:
    """Returns the records that fail alone. Tries grow while they pass, so time stays linear."""
    bad, start, size = [], 0, 1
    while start < len(run.numbers):
        if is_sound(_cut_records(run, start, start + size)):
            start, size = start + size, 2 * size
        elif size > 1:
            size = 1
        else:
            bad.append(start)
            start += 1
    return np.array(bad, np.int64)


def _names_in(run: StoredRows) -> tuple[set[str], bool]:
    """Returns the features' names up to any bad record, and whether there is none."""
    messages = _decoders.open_records(run.data, run.offsets)
    _, keys, bad, _ = _decoders.parse_examples(*messages, [])
    is_whole = bad < 0 and len(messages[1]) == len(run.offsets)
    return {name.decode(errors="replace") for name in keys}, is_whole


def _kinds_in(run: StoredRows, keys: list[str]) -> dict[str, pa.DataType] | None:
    """Returns None unless the records are Examples whose features each keep to one kind."""
    messages = _decoders.open_records(run.data, run.offsets)
    if len(messages[1]) < len(run.offsets):
        return None
    columns, _, bad, _ = _decoders.parse_examples(*messages, keys)
    return _kinds_of(keys, columns) if bad < 0 else None


def _kinds_of(keys: list[str], columns: "list[_decoders.ExampleColumn]") -> dict[str, pa.DataType]:
    return {
        key: pa.binary() if data is not None else pa.float32() if len(floats) else pa.int64()
        for key, (_, offsets, _, floats, data) in zip(keys, columns, strict=True)
        if offsets[-1]
    }


def _to_arrow(column: "_decoders.ExampleColumn") -> pa.LargeListArray:
    steps, offsets, integers, floats, data = column  # `data` is None unless it holds bytes.
    if data is not None:
        values = words_array(data, np.append(0, integers))
    else:
        values = pa.array(floats if len(floats) else integers) if offsets[-1] else pa.nulls(0)
    lists = lists_of(offsets, values, RECORD_VALUE)
    return lists_of(steps, lists, RECORD_STEP) if len(steps) else lists
