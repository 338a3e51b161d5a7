"""Parsed rows, cut, joined and reordered into batches."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from tpuinput._batch import _rows, id_batch, runs
from tpuinput._batch.id_batch import Array, IdBatch, offsets_of, ragged, uniform, width_of
from tpuinput._batch.lengths import lengths_by_path, sequences_among
from tpuinput._batch.split import pad
from tpuinput._batch.tables import ColumnTable, TableIds
from tpuinput._config.columns import history_of
from tpuinput._config.model import (
    Config,
    dense_widths,
    has_float_sequences,
    histories_of,
    sources_of,
    structure_of,
)
from tpuinput._parse.derived.ages import as_floats
from tpuinput._spec.errors import BatchError

_SIGNED_TYPES = (np.dtype(np.int32), np.dtype(np.int64))


class Rows:
    """Parsed rows, which never change.

    Args:
        ids: Those of each feature, in leaf order.
        numbers: `[rows, n]`, contiguous: dense values, labels, the sample weight, the split.
        kept: The columns under `keep`, and then `[rows, length]` for each under `sequences`.
        bad: For each row, its error if it was skipped, or None. It may be None if no row was.
    """

    def __init__(
        self,
        ids: Sequence[IdBatch],
        numbers: Array,
        kept: tuple[Array, ...] = (),
        bad: Array | None = None,
    ) -> None:
        self.lazy_ids, self.numbers, self.kept, self.bad = ids, numbers, kept, bad

    @cached_property
    def ids(self) -> list[IdBatch]:
        """Pass `lazy_ids` to the kernel instead, since making these takes time for each feature."""
        return list(self.lazy_ids)

    @staticmethod
    def of(table: ColumnTable, kept: tuple[Array, ...] = (), bad: Array | None = None) -> "Rows":
        """Takes a table whose last column has the numbers."""
        last = table.num_columns - 1
        numbers, _, _, width, size = table.column(last)
        rows = Rows(TableIds(table, last), numbers.reshape(size, width), kept, bad)
        rows.table = table
        return rows

    @cached_property
    def table(self) -> ColumnTable | None:
        """The ids and then the numbers, or None if some ids are Python's integers or unaligned."""
        numbers = uniform(self.numbers.ravel(), *self.numbers.shape)
        return _rows.table_of(list(map(id_batch.held_by, [*self.ids, numbers])))

    def __len__(self) -> int:
        return len(self.numbers)

    def view(self, start: int, stop: int) -> "Rows":
        part = slice(start, stop := min(stop, len(self)))
        if self.table:
            return Rows.of(self.table.view(start, stop), *self._others(part))
        ids = [runs.cut(ids, start, stop) for ids in self.ids]
        return Rows(ids, self.numbers[part], *self._others(part))

    @cached_property
    def skipped(self) -> Array:
        """Which rows are bad, and so empty."""
        return np.zeros(len(self), bool) if self.bad is None else self.bad.astype(bool)

    def errors(self) -> list[BatchError]:
        """Returns an error for each skipped row. Where a block has many, some share one."""
        return [] if self.bad is None else list(self.bad[self.skipped])

    def among(self, places: Array, bad: Array | None) -> "Rows":
        """Puts these rows at their places among those of `bad`, and empties all that it marks."""
        if bad is None:
            return self
        size, is_good = len(bad), ~bad.astype(bool)[places]
        ids = [_spread(ids, is_good, places, size) for ids in self.ids]
        numbers, *kept = (
            _filled(one[is_good], places[is_good], size) for one in (self.numbers, *self.kept)
        )
        return Rows(ids, numbers, tuple(kept), bad)

    def good(self) -> "Rows":
        """Returns the rows that are not skipped."""
        return self if self.bad is None else self.reordered(np.flatnonzero(~self.skipped))

    def reordered(self, order: Array) -> "Rows":
        ids = [runs.take(ids, order) for ids in self.ids]
        return Rows(ids, self.numbers[order], *self._others(order))

    def _others(self, picks: Array | slice) -> tuple[tuple[Array, ...], Array | None]:
        return _picked(self.kept, self.bad, picks)

    def padded(self, size: int) -> tuple["Rows", Array]:
        """Returns the mask too, which is False for padding and for skipped rows."""
        if len(self) == size:
            every = np.frombuffer(bytearray(b"\1") * size, bool)  # np.ones would hand the GIL over.
            return self, every if self.bad is None else ~self.skipped
        (ids, numbers), mask = pad((self.ids, self.numbers), size)
        real = slice(len(self))
        bad = None if self.bad is None else _filled(self.bad, real, size)
        rows = Rows(ids, numbers, tuple(_filled(one, real, size) for one in self.kept), bad)
        return rows, mask & ~rows.skipped

    def batch(self, config: Config, size: int) -> dict[str, Any]:
        """Returns the rows as `read` yields them, padded to `size`."""
        rows, mask = self.padded(size)
        structure, specs = structure_of(config), [source.spec for source in sources_of(config)]
        features = structure.unflatten(rows.ids)
        batch = {"features": features, **rows.numbers_by_key(config), "mask": mask}
        if sequences := sequences_among(structure.paths, specs):  # Masked rows are empty already.
            batch["lengths"] = lengths_by_path(sequences, rows.ids)
        return batch

    def numbers_by_key(self, config: Config) -> dict[str, Any]:
        data = config.data
        widths = sum(dense_widths(config)), len(data.labels), bool(data.sample_weight)
        cuts = [0, *accumulate(widths), self.numbers.shape[1]]
        dense, labels, weight, split = _rows.split_columns(self.numbers, cuts)
        label = labels.ravel() if isinstance(data.label, str) else labels if data.label else None
        found: dict[str, Any] = {"dense": dense, "label": label}
        if data.sample_weight:
            found["sample_weight"] = weight.ravel()
        if data.split_by:
            found["split"] = split.ravel()
        if data.keep:
            found["keep"] = dict(zip(data.keep, map(np.copy, self.kept), strict=False))
        if data.sequences:
            found["sequences"] = dict(zip(data.sequences, self.kept[len(data.keep) :], strict=True))
        if data.sequences and has_float_sequences(config):
            found["sequences"] = as_floats(np, config, found["sequences"])
        if data.skips_bad_rows:
            found["skipped"] = self.skipped.copy()
        return found


RowRun = tuple[Rows, int, int]  # With a start and a stop.


def no_rows(config: Config) -> Rows:
    none = np.zeros(0, np.int64)
    ids = [
        ragged(none, offsets_of(none), np.zeros(0, np.float32) if source.is_weighted else None)
        for source in sources_of(config)
    ]
    data = config.data
    others = len(data.labels) + bool(data.sample_weight) + bool(data.split_by)
    width = sum(dense_widths(config)) + others
    kept, types = [np.zeros(0, object)] * len(data.keep), data.sequence_types or {}
    for name in data.sequences:
        history = history_of(histories_of(config), name)
        kept.append(np.zeros((0, history.length if history else 0), types.get(name, "float32")))
    return Rows(ids, np.zeros((0, width), np.float32), tuple(kept))


def join(parts: Sequence[Rows], *, wide: bool) -> Rows:
    """Returns a copy of the parts' rows. With `wide`, int32 ids become int64."""
    whole = [(part, 0, len(part)) for part in parts]
    if (pieces := _pieces_of(whole)) and (table := _rows.concatenate(pieces, wide)):
        return Rows.of(table, *_joined_others(whole))
    ids = map(runs.join, zip(*(part.ids for part in parts), strict=True))
    numbers = np.concatenate([part.numbers for part in parts])
    return Rows(list(map(widened, ids) if wide else ids), numbers, *_joined_others(whole))


def gathering(parts: Sequence[RowRun], order: Array, *, wide: bool) -> Callable[[int, int], Rows]:
    """Returns a function from a start and a stop in `order` to those rows, among all the parts'.

    Threads may share it. With `wide`, int32 ids become int64.
    """
    if (pieces := _pieces_of(parts)) and (rows := _rows.reorder(pieces, order, wide)):
        others = _joined_others(parts)
        return lambda a, b: Rows.of(rows.take(a, b), *_picked(*others, order[a:b]))
    whole = join([part.view(start, stop) for part, start, stop in parts], wide=wide)
    return lambda start, stop: whole.reordered(order[start:stop])


def _pieces_of(parts: Sequence[RowRun]) -> "_rows.Pieces":
    """Returns an empty tuple if a part has no table."""
    pieces = [(table, start, stop) for rows, start, stop in parts if (table := rows.table)]
    return tuple(pieces) if len(pieces) == len(parts) else ()


def _picked(
    kept: tuple[Array, ...], bad: Array | None, picks: Array | slice
) -> tuple[tuple[Array, ...], Array | None]:
    return kept and tuple(column[picks] for column in kept), None if bad is None else bad[picks]


def _joined_others(parts: Sequence[RowRun]) -> tuple[tuple[Array, ...], Array | None]:
    """Returns the kept columns, and the errors."""
    kept = ([column[a:b] for column in rows.kept] for rows, a, b in parts)
    joined = tuple(map(joined_kept, zip(*kept, strict=True))) if parts[0][0].kept else ()
    if all(rows.bad is None for rows, _, _ in parts):
        return joined, None
    errors = [np.full(b - a, None) if x.bad is None else x.bad[a:b] for x, a, b in parts]
    return joined, np.concatenate(errors)


def joined_kept(parts: Sequence[Array]) -> Array:
    """Files may differ in a column's type, and a common one could round its values."""
    is_mixed = len({part.dtype for part in parts}) > 1
    return np.concatenate(parts, dtype=object if is_mixed else None)


def _filled(values: Array, places: Array | slice, size: int) -> Array:
    """Returns `size` rows with these at their places, and 0 or None elsewhere."""
    shape = (size, *values.shape[1:])
    filled = np.full(shape, None) if values.dtype == object else np.zeros(shape, values.dtype)
    filled[places] = values
    return filled


def _spread(ids: IdBatch, is_good: Array, places: Array, size: int) -> IdBatch:
    ids, width = id_batch.trimmed(ids), width_of(ids)
    lengths = np.diff(ids.offsets)
    keep = is_good if width == 1 else np.repeat(is_good, lengths)
    values, weights = ids.values[keep], None if ids.weights is None else ids.weights[keep]
    if values.dtype not in _SIGNED_TYPES and values.max(initial=0) < 2**63:
        values = values.astype(np.int64)  # Only a bad row had an id past int64.
    return ragged(values, offsets_of(_filled(lengths * is_good, places, size)), weights)


def narrowed(values: Array) -> Array:
    """Returns int64 as int32 where that holds them."""
    if values.dtype != np.int64:
        return values
    return narrow if np.array_equal(narrow := values.astype(np.int32), values) else values


def widened(ids: IdBatch) -> IdBatch:
    is_narrow = ids.values.dtype == np.int32
    return id_batch.with_values(ids, ids.values.astype(np.int64)) if is_narrow else ids
