"""Cuts a batch's histories from their stores, after the shuffle has chosen its rows.

Until then a row carries only its store and the bounds of its events there. They travel as two more
columns at the end of `Rows.kept`.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tpuinput._batch.id_batch import Array, IdBatch, offsets_of, ragged, uniform
from tpuinput._config.columns import history_of
from tpuinput._config.model import Config, FeatureSource, histories_of
from tpuinput._parse.derived.crosses import crossed, ids_to_cross
from tpuinput._parse.histories import _histories
from tpuinput._parse.histories.events import GAP, ids_name, numbers_name, weights_name
from tpuinput._parse.histories.grouping import Events
from tpuinput._parse.rows import Rows, widened
from tpuinput._sources.layouts import is_list, list_offsets

# For each row: its store's number, and a start and a stop there.
_Runs = tuple[Array, Array, Array]


class _StoredColumn(NamedTuple):
    values: Array
    offsets: Array | None  # They cut the values by event. None for one each.
    has_gaps: bool


def _stored(name: str, column: pa.Array) -> _StoredColumn:
    if not is_list(column):
        values = column.to_numpy()
        return _StoredColumn(values, None, name.startswith("ids/") and values.min(initial=0) == GAP)
    offsets = list_offsets(column)
    is_single = (np.diff(offsets) == 1).all()
    return _StoredColumn(column.flatten().to_numpy(), None if is_single else offsets, False)


class EventStore:
    """The events of some users, for each history. It never changes, so threads may share it."""

    def __init__(self, histories: Mapping[str, Events]) -> None:
        self._offsets = {name: events.offsets for name, events in histories.items()}
        self.columns = {
            k: _stored(k, x) for one in histories.values() for k, x in one.columns.items()
        }
        arrays = [array for one in self.columns.values() for array in one[:2]]
        self.nbytes = sum(getattr(one, "nbytes", 0) for one in [*arrays, *self._offsets.values()])

    def size(self, history: str) -> int:
        return int(self._offsets[history][-1])

    def attached_to(self, rows: Rows, config: Config, ends: Sequence[Array]) -> Rows:
        """Takes for each history the rows' ends, as `grouping.rows_in` gives them."""
        bounds = [np.full(len(rows), id(self))]
        for history, stops in zip(histories_of(config), ends, strict=True):
            offsets = self._offsets[history.name]
            firsts = offsets[np.searchsorted(offsets, np.maximum(stops, 1)) - 1]
            bounds += [np.maximum(firsts, stops - history.length), stops]
        kept = (*rows.kept, np.full(len(rows), self, object), np.stack(bounds, axis=1))
        return Rows(rows.lazy_ids, rows.numbers, kept, rows.bad)


def cut_histories(config: Config, rows: Rows, *, wide: bool) -> Rows:
    """Returns rows from `EventStore.attached_to` with all the config's features and sequences.

    With `wide` they are for a user: the ids are int64, and a sequence always has weights. Otherwise
    it has them only where the stores have gaps, since the kernel is faster without.
    """
    *kept, of_rows, bounds = rows.kept
    _, firsts, which = np.unique(bounds[:, 0], return_index=True, return_inverse=True)
    stores, histories, cuts = of_rows[firsts].tolist(), histories_of(config), bounds.T.copy()
    runs = {one.name: (which, cuts[2 * n + 1], cuts[2 * n + 2]) for n, one in enumerate(histories)}
    row_ids, sources, ids = iter(rows.ids), config.sources, dict[str, IdBatch]()
    for one in sorted(sources.values(), key=lambda one: one.crosses_history):
        if one.crosses_history:
            cross = crossed(None, one, [ids_to_cross(sources[k], ids[k]) for k in one.cross])
            ids[one.path] = widened(cross) if wide else cross
        elif one.history:
            ids[one.path] = _ids(one, stores, runs[one.history], wide)
        else:
            ids[one.path] = next(row_ids)
    for name in config.data.sequences:
        history = history_of(histories, name)
        assert history
        parts = [store.columns[numbers_name(name)] for store in stores]
        numbers = _copied(parts, runs[history.name], history.length)
        kept.append(numbers.reshape(len(rows), history.length))
    return Rows([ids[path] for path in sources], rows.numbers, tuple(kept), rows.bad)


def _ids(source: FeatureSource, stores: list[EventStore], runs: _Runs, wide: bool) -> IdBatch:
    parts, (which, starts, stops) = [store.columns[ids_name(source)] for store in stores], runs
    if any(part.offsets is not None for part in parts):
        starts, stops = starts.copy(), stops.copy()
        for number, part in enumerate(parts):
            if part.offsets is not None:
                rows = np.flatnonzero(which == number)
                starts[rows], stops[rows] = part.offsets[starts[rows]], part.offsets[stops[rows]]
    runs, has_gaps = (which, starts, stops), any(part.has_gaps for part in parts)
    values, weights, lengths = _copied(parts, runs), None, stops - starts
    if source.weights:
        weights = _copied([store.columns[weights_name(source)] for store in stores], runs)
    elif has_gaps or (wide and source.spec.sequence):
        weights = (values != GAP).astype(np.float32)
    if has_gaps:
        np.maximum(values, 0, out=values)
    values = values.astype(np.int64) if wide else values
    if len(values) and lengths.min() == lengths.max():
        return uniform(values, len(lengths), int(lengths[0]), weights)
    return ragged(values, offsets_of(lengths), weights)


def _copied(parts: list[_StoredColumn], runs: _Runs, width: int = 0) -> Array:
    dtype, stored = parts[0].values.dtype, [part.values.view(np.uint8) for part in parts]
    return _histories.cut(stored, dtype.itemsize, *runs, width).view(dtype)
