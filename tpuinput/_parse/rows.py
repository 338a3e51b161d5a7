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
from tpuinput._parse import kept

_GATHERED_TYPES = (np.dtype(np.int32), np.dtype(np.int64))


@dataclass(frozen=True)
class Rows:
    ids: list[IdBatch]  # For each feature, in leaf order.
    numbers: Array  # [rows, n], contiguous: dense values, labels, the sample weight, the split.
    kept: tuple[Array, ...] = ()

    def __len__(self) -> int:
        return len(self.numbers)

    def view(self, start: int, stop: int) -> "Rows":
        stop = min(stop, len(self))
        ids, part = [_cut(ids, start, stop) for ids in self.ids], slice(start, stop)
        return Rows(ids, self.numbers[part], tuple(column[part] for column in self.kept))

    def trimmed(self) -> "Rows":
        return Rows(list(map(id_batch.trimmed, self.ids)), self.numbers, self.kept)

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
        ids = [runs.take(ids, order) for ids in self.ids]
        return Rows(ids, self.numbers[order], tuple(column[order] for column in self.kept))

    def padded(self, size: int) -> tuple["Rows", Array]:
        if len(self) == size:
            return self, np.ones(size, bool)
        (ids, numbers), mask = pad((self.ids, self.numbers), size)
        return Rows(ids, numbers, tuple(kept.padded(column, size) for column in self.kept)), mask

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
    others = tuple(map(kept.joined, zip(*(part.kept for part in parts), strict=True)))
    return Rows(ids, np.concatenate([part.numbers for part in parts]), others)


class RowGatherer:
    """Gathers rows from several runs, each given with its start and stop, in one copy."""

    def __init__(self, parts: Sequence[tuple[Rows, int, int]]) -> None:
        self._parts = parts
        runs_of_picks = [np.arange(a, b) + (part << 32) for part, (_, a, b) in enumerate(parts)]
        self._picks = np.concatenate(runs_of_picks)
        self._held = [rows.held for rows, _, _ in parts]
        others = ([column[a:b] for column in rows.kept] for rows, a, b in parts)
        self._kept = list(map(kept.joined, zip(*others, strict=True)))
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
        return Rows(ids, numbers.values.reshape(len(positions), width_of(numbers)), others)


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
