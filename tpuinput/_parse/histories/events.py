"""Parses each row of a log twice over: as a row, and as an event in later rows' histories."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import compute

from tpuinput._batch.cleaning import clean
from tpuinput._batch.id_batch import Array, IdBatch, uniform, width_of
from tpuinput._config.columns import columns_behind, needed_columns, sequences_of, user_columns
from tpuinput._config.histories import views
from tpuinput._config.model import (
    Config,
    Data,
    FeatureSource,
    History,
    histories_of,
    inferred_floats,
)
from tpuinput._parse.chunks import Chunk
from tpuinput._parse.faults import BadCells
from tpuinput._parse.features import rows_of
from tpuinput._parse.histories import sequences
from tpuinput._parse.joins.joined import chunk_of
from tpuinput._parse.joins.keys import keys_in
from tpuinput._parse.joins.side_table import side_tables
from tpuinput._parse.rows import Rows
from tpuinput._sources.blocks import Block
from tpuinput._sources.layouts import ArrowColumn, array_of, taken

GAP = -1  # In a sequence's stored ids: an event whose value is empty or was dropped.
TIME = "\0time"
CELLS = "cells/"  # Starts the name of an event's raw column, which `renewal.py` parses again.
EventColumns = dict[str, pa.Array]  # Each has a value, or a list of them, for every event.


def ids_name(source: FeatureSource) -> str:
    return f"ids/{source.path}"


def weights_name(source: FeatureSource) -> str:
    return f"weights/{source.path}"


def numbers_name(column: str) -> str:
    return f"numbers/{column}"


def key_name(by: Sequence[str]) -> str:
    """In a log's table: each row's key, or a null if it lacks one."""
    return "\0".join(["\0key", *by])


def counts_name(history: History) -> str:
    """In a log's table: whether a row is one of the history's events."""
    return f"\0counts\0{history.name}"


def prefix_of(history: History) -> str:
    """In a log's table: what the names of a history's `EventColumns` start with."""
    return f"\0event\0{history.name}\0"


def event_columns(config: Config, history: History, chunk: Chunk) -> tuple[EventColumns, Rows]:
    """Parses a chunk of `views.of_events`. The rows tell which events were skipped.

    `config` is the whole one, with its `sequence_types`.
    """
    types, columns = config.data.sequence_types or {}, {}
    for name in sequences_of(config, history):
        numbers = np.zeros(0, types[name])
        if len(chunk.loaded):
            numbers = sequences.numbers_of(chunk, name, types[name])
        if name in inferred_floats(config):
            sequences.refuse_rounded(chunk, name, numbers)
        columns[numbers_name(name)] = pa.array(numbers)
    rows = rows_of(chunk)
    for source, raw in zip(views.features_of(config, history), rows.ids, strict=True):
        ids = clean(source.path, source.of_event.spec, raw).ids
        found = {ids_name(source): (ids.values, GAP)}
        if source.weights:
            found[weights_name(source)] = np.asarray(ids.weights), 0
        lengths = _one_at_most(chunk, source, ids) if source.spec.sequence else None
        for name, (values, filler) in found.items():
            if not source.spec.sequence:
                columns[name] = pa.LargeListArray.from_arrays(ids.offsets, values)
            elif lengths is None:
                columns[name] = pa.array(values)
            else:
                filled = np.full(len(ids), filler, values.dtype)
                filled[lengths > 0] = values[ids.offsets[:-1][lengths > 0]]
                columns[name] = pa.array(filled)
    return columns, _without(rows, np.arange(len(rows)), chunk.take_errors())


def _one_at_most(chunk: Chunk, source: FeatureSource, ids: IdBatch) -> Array | None:
    """Returns the ids that each event has, or None if that is known to be one."""
    if width_of(ids) == 1:
        return None
    if len(several := np.flatnonzero((lengths := np.diff(ids.offsets)) > 1)):
        names = columns_behind(chunk.config, source)
        chunk.refuse(BadCells(several, [several_ids(chunk.config, source)]), names, source.path)
    return lengths


def several_ids(config: Config, source: FeatureSource) -> str:
    return (
        f'feature "{source.path}" is a sequence, which needs one id for each event, but this has '
        "several. Leave sequence out to pool them, or take the first, as in column = "
        f'"{source.named(columns_behind(config, source)[0])}[0]".'
    )


def _without(rows: Rows, places: Array, errors: Array | None) -> Rows:
    """Skips more rows. `errors` has one or None for each of `places`."""
    if errors is None:
        return rows
    bad = np.full(len(rows), None) if rows.bad is None else rows.bad.copy()
    is_new = errors.astype(bool) & ~rows.skipped[places]
    bad[places[is_new]] = errors[is_new]
    return rows.among(np.arange(len(rows)), bad)


def counted_by_where(chunk: Chunk, history: History) -> Array:
    """Tells which rows have one of the listed values in each column. They compare as keys do."""
    counts = np.ones(len(chunk.loaded), bool)
    for name, values in history.where.items():
        counts &= chunk.read_rows(name, listed_in, name, values).values > 0
    return counts


def listed_in(column: ArrowColumn, data: Data, name: str, values: Sequence[object]) -> IdBatch:
    """Returns 1 for each cell that has one of the values, and 0 for any other."""
    keys, wanted = keys_in(column, data, name), keys_in(array_of(values), data, name)
    is_wanted = compute.is_in(keys.words(), wanted.words()).to_numpy(zero_copy_only=False)
    return uniform(np.maximum(keys.by_row(is_wanted.astype(np.int32)), 0), len(column), 1)


def _keys(chunk: Chunk, by: Sequence[str]) -> pa.Array:
    parts = []
    for name in by:
        keys = chunk.read(name, keys_in, name)
        words, places = keys.words(), keys.places
        parts.append(words if places is None else words.take(pa.array(places, mask=places < 0)))
    between = pa.scalar(b"\0", pa.large_binary())
    return compute.binary_join_element_wise(*parts, between) if parts[1:] else parts[0]


class ParsedLog(NamedTuple):
    rows: Rows  # Those of `views.of_rows`.
    # For each row that is not skipped: `TIME`, and the columns named above. None for no such row.
    table: pa.Table | None


class LogParser:
    """Threads may share one. With no histories in the config, it only adds each row's time.

    With `keeps_cells`, events also have the raw cells that `views.of_lookups` reads.
    """

    def __init__(self, config: Config, *, keeps_cells: bool = False) -> None:
        self._config, self._stored = config, views.as_stored(config)
        self.row_config = views.of_rows(config)
        self._events = {one: views.of_events(config, one) for one in histories_of(config)}
        lookups = views.of_lookups(config)
        self._cells = {
            one: needed_columns(views.of_events(lookups, one)) if keeps_cells else {}
            for one in self._events
        }
        self._keys = {one.by for one in self._events} | {user_columns(config)} - {()}
        side_tables(self._stored)  # Each is read once, with the columns that any part needs.

    def __call__(self, block: Block) -> ParsedLog:
        chunk = chunk_of(self._stored, block)
        if not len(loaded := chunk.loaded):
            chunk.config = self.row_config
            return ParsedLog(rows_of(chunk), None)
        columns = {TIME: pa.array(sequences.times_of(chunk))}
        columns |= {key_name(by): _keys(chunk, by) for by in sorted(self._keys)}
        counted = {one: counted_by_where(chunk, one) for one in self._events}
        chunk.config = self.row_config
        rows = rows_of(chunk)
        for history, counts in counted.items():
            counts &= np.array(columns[key_name(history.by)].is_valid()) & ~rows.skipped[loaded]
            picks = np.flatnonzero(counts)
            events = chunk_of(self._events[history], _part_of(chunk, picks))
            found, parsed = event_columns(self._config, history, events)
            found |= {CELLS + name: events.to_store(name) for name in self._cells[history]}
            rows = _without(rows, loaded[picks], parsed.bad)
            if len(picks) < len(counts):
                places = pa.array(np.cumsum(counts) - 1, mask=~counts)
                found = {name: taken(column, places) for name, column in found.items()}
            columns[counts_name(history)] = pa.array(counts)
            columns |= {prefix_of(history) + name: column for name, column in found.items()}
        table = pa.table(columns)
        return ParsedLog(rows, table if rows.bad is None else table.filter(~rows.skipped[loaded]))


def _part_of(chunk: Chunk, picks: Array) -> Block:
    block, columns = chunk.block, chunk.columns
    if len(picks) == len(chunk.loaded):
        return Block(block.file, block.unit, block.numbers, partial(dict, columns))
    part = {name: taken(column, picks) for name, column in columns.items()}
    return Block(block.file, block.unit, np.asarray(block.numbers)[picks], partial(dict, part))
