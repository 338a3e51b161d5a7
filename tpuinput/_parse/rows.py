"""Parsed rows, cut, joined and reordered into batches."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from tpuinput._batch import _rows, id_batch, runs
from tpuinput._batch.id_batch import Array, Held, IdBatch, offsets_of, ragged, uniform, width_of
from tpuinput._batch.split import pad
from tpuinput._config.model import Config, dense_widths, sources_of, structure_of
from tpuinput._spec.errors import BatchError

_GATHERED_TYPES = (np.dtype(np.int32), np.dtype(np.int64))


@dataclass(frozen=True)
class Rows:
    ids: list[IdBatch]  # For each feature, in leaf order.
    numbers: Array  # [rows, n], contiguous: dense values, labels, the sample weight, the split.
    kept: tuple[Array, ...] = ()
    # The error of each skipped row, and None for each other. With none skipped it may be None.
    bad: Array | None = None

    def __len__(self) -> int:
        return len(self.numbers)

    def view(self, start: int, stop: int) -> "Rows":
        stop = min(stop, len(self))
        ids, part = [_cut(ids, start, stop) for ids in self.ids], slice(start, stop)
        return self._with(ids, part)

    def trimmed(self) -> "Rows":
        return Rows(list(map(id_batch.trimmed, self.ids)), self.numbers, self.kept, self.bad)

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

    @cached_property
    def held(self) -> tuple[Held, ...]:
        """The columns as `_rows.gather` takes them, with the numbers last."""
        numbers = uniform(self.numbers.ravel(), *self.numbers.shape)
        return tuple(map(id_batch.held_by, [*self.ids, numbers]))

    @cached_property
    def past_int64(self) -> list[int]:
        """The features whose ids `_rows.gather` cannot take."""
        return [n for n, ids in enumerate(self.ids) if ids.values.dtype not in _GATHERED_TYPES]

    def reordered(self, order: Array) -> "Rows":
        return self._with([runs.take(ids, order) for ids in self.ids], order)

    def _with(self, ids: list[IdBatch], picks: Array | slice) -> "Rows":
        bad = None if self.bad is None else self.bad[picks]
        return Rows(ids, self.numbers[picks], tuple(column[picks] for column in self.kept), bad)

    def padded(self, size: int) -> tuple["Rows", Array]:
        """Returns the mask too, which is False for padding and for skipped rows."""
        if len(self) == size:
            return self, ~self.skipped
        (ids, numbers), mask = pad((self.ids, self.numbers), size)
        real = slice(len(self))
        bad = None if self.bad is None else _filled(self.bad, real, size)
        rows = Rows(ids, numbers, tuple(_filled(one, real, size) for one in self.kept), bad)
        return rows, mask & ~rows.skipped

    def batch(self, config: Config, size: int) -> dict[str, Any]:
        """Returns the rows as `read` yields them, padded to `size`."""
        rows, mask = self.padded(size)
        features = structure_of(config).unflatten(rows.ids)
        return {"features": features, **rows.numbers_by_key(config), "mask": mask}

    def numbers_by_key(self, config: Config) -> dict[str, Any]:
        data, first = config.data, sum(dense_widths(config))
        labels = self.numbers[:, first : first + len(data.labels)].copy()
        label = labels[:, 0] if isinstance(data.label, str) else labels if data.label else None
        found: dict[str, Any] = {"dense": self.numbers[:, :first].copy(), "label": label}
        if data.sample_weight:
            found["sample_weight"] = self.numbers[:, first + len(data.labels)].copy()
        if data.split_by:
            found["split"] = self.numbers[:, -1].copy()
        if data.keep:
            found["keep"] = dict(zip(data.keep, map(np.copy, self.kept), strict=True))
        if data.skips_bad_rows:
            found["skipped"] = self.skipped.copy()
        return found


def no_rows(config: Config) -> Rows:
    none = np.zeros(0, np.int64)
    ids = [
        ragged(none, offsets_of(none), np.zeros(0, np.float32) if source.is_weighted else None)
        for source in sources_of(config)
    ]
    data = config.data
    others = len(data.labels) + bool(data.sample_weight) + bool(data.split_by)
    width = sum(dense_widths(config)) + others
    return Rows(ids, np.zeros((0, width), np.float32), (np.zeros(0, object),) * len(data.keep))


def regroup(parts: Iterable[Rows], size: int) -> Iterator[Rows]:
    """Yields the same rows `size` at a time. The last group may be short, and is never empty."""
    held: list[Rows] = []
    room = size
    for part in parts:
        at = 0
        while at < len(part):
            held.append(part.view(at, at + room))
            at, room = at + room, room - len(held[-1])
            if not room:
                yield join(held, wide=True)
                held, room = [], size
    if held:
        yield join(held, wide=True)


def join(parts: Sequence[Rows], *, wide: bool) -> Rows:
    """Returns a copy of the parts' rows. With `wide`, int32 ids become int64."""
    columns = zip(*(part.ids for part in parts), strict=True)
    ids = [_joined(column, wide) for column in columns]
    others = tuple(map(_joined_kept, zip(*(part.kept for part in parts), strict=True)))
    bad = _joined_errors([(part, 0, len(part)) for part in parts])
    return Rows(ids, np.concatenate([part.numbers for part in parts]), others, bad)


class RowGatherer:
    """Gathers rows from several runs, each given with its start and stop, in one copy."""

    def __init__(self, parts: Sequence[tuple[Rows, int, int]]) -> None:
        self._parts = parts
        runs_of_picks = [np.arange(a, b) + (part << 32) for part, (_, a, b) in enumerate(parts)]
        self._picks = np.concatenate(runs_of_picks)
        self._held = [rows.held for rows, _, _ in parts]
        others = ([column[a:b] for column in rows.kept] for rows, a, b in parts)
        self._kept = list(map(_joined_kept, zip(*others, strict=True)))
        self._bad = _joined_errors(parts)
        # Ids past int64 may stand beside negative ones, so such a feature needs one type for all.
        self._joined = {
            number: runs.join([_cut(rows.ids[number], a, b) for rows, a, b in parts])
            for number in sorted({number for rows, _, _ in parts for number in rows.past_int64})
        }
        if self._joined:
            self._held = [
                tuple(one for number, one in enumerate(held) if number not in self._joined)
                for held in self._held
            ]

    def gather(self, positions: Array, *, wide: bool) -> Rows:
        """Returns the rows at these places among all. With `wide`, int32 ids become int64."""
        # Arrow's pool hands the same memory out again, which spares the faults of fresh pages.
        columns = _rows.gather(self._held, self._picks.take(positions), wide, pa.allocate_buffer)
        if columns is None:  # Some array is not aligned.
            views = [rows.view(start, stop) for rows, start, stop in self._parts]
            return join(views, wide=wide).reordered(positions)
        *ids, numbers = map(id_batch.holding, columns)
        for number, whole in self._joined.items():
            picked = runs.take(whole, positions)
            ids.insert(number, widened(picked) if wide else picked)
        others = tuple(column[positions] for column in self._kept)
        bad = None if self._bad is None else self._bad[positions]
        return Rows(ids, numbers.values.reshape(len(positions), width_of(numbers)), others, bad)


def _joined_kept(parts: Sequence[Array]) -> Array:
    """Files may differ in a column's type, and a common one could round its values."""
    is_mixed = len({part.dtype for part in parts}) > 1
    return np.concatenate(parts, dtype=object if is_mixed else None)


def _joined_errors(parts: Sequence[tuple[Rows, int, int]]) -> Array | None:
    if all(rows.bad is None for rows, _, _ in parts):
        return None
    return np.concatenate(
        [np.full(b - a, None) if x.bad is None else x.bad[a:b] for x, a, b in parts]
    )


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
    if values.dtype not in _GATHERED_TYPES and values.max(initial=0) < 2**63:
        values = values.astype(np.int64)  # Only a bad row had an id past int64.
    return ragged(values, offsets_of(_filled(lengths * is_good, places, size)), weights)


def _cut(ids: IdBatch, start: int, stop: int) -> IdBatch:
    width = width_of(ids)
    if width < 0 or ids.weights is not None:
        return runs.cut(ids, start, stop)
    return uniform(ids.values[start * width : stop * width], stop - start, width)


def _joined(parts: Sequence[IdBatch], wide: bool) -> IdBatch:
    width, dtype = width_of(parts[0]), parts[0].values.dtype
    differ = any(width_of(one) != width or one.values.dtype != dtype for one in parts)
    if width < 0 or differ or dtype not in _GATHERED_TYPES or parts[0].weights is not None:
        return widened(runs.join(parts)) if wide else runs.join(parts)
    dtype = np.dtype(np.int64) if wide and dtype == np.int32 else dtype
    size = sum(len(one.values) for one in parts)
    values = np.frombuffer(pa.allocate_buffer(size * dtype.itemsize), dtype)
    np.concatenate([one.values for one in parts], out=values)
    return uniform(values, sum(map(len, parts)), width)


def widened(ids: IdBatch) -> IdBatch:
    is_narrow = ids.values.dtype == np.int32
    return id_batch.with_values(ids, ids.values.astype(np.int64)) if is_narrow else ids
