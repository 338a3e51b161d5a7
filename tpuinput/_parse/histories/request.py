"""Parses the histories that a request brings as lists, as `events.py` parses a log's events."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from tpuinput._batch.id_batch import Array, offsets_of
from tpuinput._config import model
from tpuinput._config.columns import position_in
from tpuinput._config.histories import requests, views
from tpuinput._config.model import Config, History, histories_of
from tpuinput._parse.faults import BadCells
from tpuinput._parse.histories.cutting import EventStore, cut_histories
from tpuinput._parse.histories.events import counted_by_where, event_columns
from tpuinput._parse.histories.grouping import Events
from tpuinput._parse.histories.sequences import times_of
from tpuinput._parse.joins.joined import JoinedChunk
from tpuinput._parse.rows import Rows, no_rows
from tpuinput._sources.blocks import Block
from tpuinput._sources.layouts import (
    ArrowColumn,
    Columns,
    array_of,
    is_list,
    list_offsets,
    plain,
    taken,
)
from tpuinput._spec.errors import BatchError
from tpuinput._storage.files import File


class RequestHistories:
    """Threads may share one.

    Attributes:
        columns: Those that a request has, or may have, for the histories.
    """

    def __init__(self, config: Config) -> None:
        self._config = requests.with_request_types(config)
        self._each = [_HistoryLists(config, history) for history in histories_of(config)]
        self.columns = [name for one in self._each for name in one.columns]

    def added_to(self, rows: Rows, config: Config, file: File, columns: Columns) -> dict[str, Any]:
        """Returns the batch, from the rows' own part and the config that it was parsed by."""
        data = self._config.data
        data = replace(config.data, sequences=data.sequences, sequence_types=data.sequence_types)
        whole = model.with_dense_widths(
            replace(self._config, data=data), model.dense_widths(config)
        )
        events = {one.history.name: one.events(file, columns, len(rows)) for one in self._each}
        if not len(rows):
            return no_rows(whole).batch(whole, 0)
        ends = [np.where(np.diff(x.offsets) > 0, x.offsets[1:], 0) for x in events.values()]
        rows = EventStore(events).attached_to(rows, whole, ends)
        return cut_histories(whole, rows, wide=True).batch(whole, len(rows))


class _EventChunk(JoinedChunk):
    """A row for each event. Its errors name the request's rows and columns."""

    def __init__(self, config: Config, block: Block, history: History, positions: Array) -> None:
        self._history, self._positions = history, positions
        super().__init__(config, block, never_skips=True)

    def row_name(self, row: int) -> str:
        return f"{super().row_name(row)}, event {self._positions[row] + 1}"

    def column_name(self, name: str) -> str:
        return f"{self._history.name}.{name}"


class _HistoryLists:
    def __init__(self, config: Config, history: History) -> None:
        config = replace(config, data=replace(config.data, on_bad_row="error"))
        self.history, self._config = history, requests.with_request_types(config)
        self._of_events = views.of_events(config, history)
        self._required = requests.required_lists(config, history)
        names = requests.all_lists(config, history)
        self.columns = [f"{history.name}.{name}" for name in names]
        self.columns += [requests.length_column(history)] * bool(names)

    def events(self, file: File, columns: Columns, size: int) -> Events:
        """Returns the latest events that count, with each row as a user."""
        history, prefix = self.history, f"{self.history.name}."
        lists = {k: _lists(file, k, one) for k, one in columns.items() if k.startswith(prefix)}

        def has(name: str) -> bool:
            return prefix + name in lists or prefix + position_in(name)[0] in lists

        for name in self._required:
            if not has(name) and name not in self._config.data.optional:
                raise BatchError(
                    f'{file.name} has no column "{prefix}{name}", for [histories.{history.name}]. '
                    f"It takes {requests.LISTS}, and [] for a row with none."
                )
        offsets = {name: list_offsets(one) for name, one in lists.items()}
        lengths = self._lengths(file, offsets, columns.get(requests.length_column(history)), size)
        rows = np.repeat(np.arange(size), lengths)
        positions = np.arange(len(rows)) - offsets_of(lengths)[rows]

        def chunk_of(config: Config, picks: Array) -> _EventChunk:
            of_rows, at = rows[picks], positions[picks]
            cells = {
                history.own_name(name): _items(one, offsets[name][of_rows] + at)
                for name, one in lists.items()
            }
            block = Block(file, "row", of_rows + 1, partial(dict, cells))
            chunk = _EventChunk(config, block, history, at)
            chunk.data = model.value_rules(config.data, is_text=True)
            return chunk

        picks, time = np.arange(len(rows)), requests.listed_time(self._config)
        times = [time] if time and has(time) else []
        is_unfiltered = requests.is_unfiltered(self._config, history, has, BatchError)
        if len(rows) and (checked := [*times, *(history.where if is_unfiltered else ())]):
            every = chunk_of(requests.of_checks(self._config, history, checked), picks)
            if times and (falls := (np.diff(times_of(every)) < 0) & (positions[1:] > 0)).any():
                every.refuse(BadCells(np.flatnonzero(falls) + 1, [requests.FALLING_TIME]), times)
            picks = picks[counted_by_where(every, history)] if is_unfiltered else picks
        counts = np.bincount(rows[picks], minlength=size)
        picks = picks[np.cumsum(counts)[rows[picks]] - np.arange(len(picks)) <= history.length]
        found, _ = event_columns(self._config, history, chunk_of(self._of_events, picks))
        cuts = offsets_of(np.minimum(counts, history.length))
        return Events(found, cuts, keys=pa.nulls(size), times=picks)

    def _lengths(
        self, file: File, offsets: dict[str, Array], given: ArrowColumn | None, size: int
    ) -> Array:
        """Returns the events of each row. Without `given` lengths, all its lists have as many."""
        each = {name: np.diff(cuts) for name, cuts in offsets.items()}
        first, lengths = next(iter(each.items()), ("", np.zeros(size, np.int64)))
        if given is not None and size:
            first = requests.length_column(self.history)
            is_whole = pa.types.is_integer(given.type) and not given.null_count
            if not is_whole or (lengths := np.asarray(given, np.int64)).min() < 0:
                raise BatchError(f'{file.name}, column "{first}": {requests.NO_LENGTH}')
        for name, found in each.items():
            for row in np.flatnonzero(found != lengths if given is None else found < lengths)[:1]:
                counts = (first, lengths[row]), (name, found[row])
                reason = "".join(map(str, requests.uneven_lists(*counts, given is not None)))
                raise BatchError(f"{file.name}, row {row + 1}: {reason}", row=int(row) + 1)
        return lengths


def _lists(file: File, name: str, column: ArrowColumn) -> pa.Array:
    """Refuses any cell but a list or a null. In text, an event's own list would be ambiguous."""
    if is_list(column := plain(column)):
        return column
    cells = column.take(np.arange(len(column))).to_pylist()
    for row, cell in enumerate(cells):
        if not isinstance(cell, list | None) and cell == cell:  # NaN is pandas' null.
            raise BatchError(
                f'{file.name}, row {row + 1}, column "{name}", cell {cell!r:.80}: this is not a '
                f"list. A history takes {requests.LISTS}.",
                row=row + 1,
                value=cell,
            )
    return array_of([[], *(x if isinstance(x, list) else [] for x in cells)])[1:]


def _items(lists: pa.Array, places: Array) -> ArrowColumn:
    """`places` rise, and count the items of all rows."""
    items = lists.flatten()
    return items if len(places) == len(items) else taken(plain(items), places)
