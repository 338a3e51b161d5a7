"""Parses a chunk into rows: each feature's ids and weights, and the numbers beside them."""

from dataclasses import replace

import numpy as np

from tpuinput._batch import runs
from tpuinput._batch.cleaning import clean, first_fault
from tpuinput._batch.id_batch import Array, IdBatch, offsets_of, ragged, row_of, select
from tpuinput._config import model
from tpuinput._config.model import Data, FeatureSource
from tpuinput._parse import faults, split
from tpuinput._parse.chunks import Chunk
from tpuinput._parse.columns import kept_values, side_by_side
from tpuinput._parse.faults import BadCells, rows_holding
from tpuinput._parse.ids import integers_in
from tpuinput._parse.numbers import (
    first_width,
    fixed_numbers,
    numbers_in,
    required_numbers,
    signed_log1p,
)
from tpuinput._parse.rows import Rows, no_rows
from tpuinput._parse.words import Words, ids_of_words, readable_words, words_in
from tpuinput._sources.layouts import ArrowColumn
from tpuinput._spec import rules
from tpuinput._spec.rules import Fault

# A column's raw values, its ids, and the fault of any items that gave none.
_ColumnIds = tuple[Words | IdBatch, IdBatch, faults.Unreadable | None]


def rows_of(chunk: Chunk, *, strict: bool = True, check_ids: bool = True) -> Rows:
    """Unless `strict`, bad ids are left for the caller to count.

    Without `check_ids`, those that only cleaning refuses are left for the kernel to find.
    """
    if not len(chunk.loaded):
        return no_rows(chunk.config).among(chunk.loaded, chunk.take_errors())
    ids, raw = [], dict[str, Words | IdBatch]()  # By column, as its first feature reads it.
    for source in model.sources_of(chunk.config):
        parts = []
        for name in source.columns:
            values, part, error = chunk.read(name, _ids, source, strict, path=source.path)
            if error:
                first = 0, str(chunk.error(error, [name]))
                count, example = chunk.unreadable.get(source.path, first)
                chunk.unreadable[source.path] = count + len(error.rows), example
            if name in chunk.data.split_by:
                raw.setdefault(name, values)
            parts.append(part)
        ids.append(batch := _weighted(chunk, source, side_by_side(parts)))
        may_fail = source.spec.max_length or not source.reads_words  # A word's id is in its table.
        if strict and check_ids and may_fail and (fault := first_fault(source.spec, batch)):
            _refuse_unclean(chunk, source, batch, fault)
    kept = tuple(chunk.read(name, kept_values, chunk.block.unit) for name in chunk.data.keep)
    return Rows(ids, _numbers(chunk, raw), kept).among(chunk.loaded, chunk.take_errors())


def with_widths_of(chunk: Chunk) -> model.Config:
    """Returns the config with dense widths, which the chunk's rows tell unless the config does."""
    found = (first_width(chunk.columns[name], chunk.data) for name in chunk.data.dense)
    return model.with_dense_widths(chunk.config, chunk.config.dense_widths or tuple(found))


def _ids(column: ArrowColumn, data: Data, source: FeatureSource, strict: bool) -> _ColumnIds:
    if source.reads_words:
        words = (readable_words if strict else words_in)(column, data, source)
        return words, ids_of_words(words, data, source), words.unreadable
    try:
        return (ids := integers_in(column, data, source)), ids, None
    except faults.Unreadable as error:
        if strict:
            raise
        return error.rest, error.rest, error


def _refuse_unclean(chunk: Chunk, source: FeatureSource, ids: IdBatch, first: Fault) -> None:
    """Finds all the rows that cleaning refuses, by what milder rules would leave of each."""
    spec, path = source.spec, source.path

    def lengths(on_invalid: str) -> Array:
        uncut = replace(
            spec, max_length=None, sequence=False, truncate="error", on_invalid=on_invalid
        )
        return np.diff(clean(path, uncut, ids).ids.offsets)

    def named(fault: Fault) -> rules.Parts:
        return [f'feature "{path}": ', fault.reason]

    def fault_of(row: int) -> Fault | None:
        fault = first_fault(spec, runs.cut(ids, row, row + 1))
        return fault and Fault(row, named(fault), fault.value)

    left = lengths("mod" if spec.on_invalid == "mod" else "drop")
    bad = left != lengths("mod") if spec.on_invalid == "error" else np.zeros(len(ids), bool)
    if spec.max_length and spec.truncate == "error":
        bad |= left > spec.max_length
    every = BadCells(np.append(first.row, np.flatnonzero(bad)), named(first), first.value)
    chunk.refuse(every, source.columns, path, fault_of)


def _weighted(chunk: Chunk, source: FeatureSource, ids: IdBatch) -> IdBatch:
    """Applies the feature's weights, and removes the values that only kept a place for them."""
    if ids.weights is None and not source.is_weighted:
        return ids
    values = ids.values
    weights = flags = np.ones(len(values), np.float32) if ids.weights is None else ids.weights
    if source.weights and source.path not in chunk.unreadable:
        weights = _weights(chunk, source, source.weights, ragged(values, ids.offsets, flags))
    if (gaps := flags == 0).any():
        if not source.is_weighted:  # The first file decides whether there are weights.
            fault = Fault(row_of(ids.offsets, int(gaps.argmax())), [faults.EMPTY_STEP])
            raise chunk.error(fault, source.columns)
        values = np.where(gaps, int(source.spec.padding_id == 0), values)
    return select(ragged(values, ids.offsets, weights if source.is_weighted else None), flags >= 0)


def _weights(chunk: Chunk, source: FeatureSource, name: str, ids: IdBatch) -> Array:
    """Returns a weight for each value. A row with no real id may have any weights, or none."""
    given, _ = chunk.read(name, numbers_in, source.separator, path=source.path)
    flags = np.asarray(ids.weights)
    real, takes = (np.diff(offsets_of(one)[ids.offsets]) for one in (flags > 0, flags != 0))
    counts, used = np.diff(given.offsets), real > 0

    def uneven(row: int) -> Fault:
        return Fault(row, rules.uneven_weights(takes[row], counts[row]))

    if len(wrong := np.flatnonzero((takes != counts) & used)):
        chunk.refuse(BadCells(wrong, [uneven(wrong[0]).reason]), [name], source.path, uneven)
        used[wrong] = False
    weights, at = np.zeros_like(flags), np.repeat(used, np.diff(ids.offsets)) & (flags != 0)
    weights[at] = given.values[np.repeat(used, counts)]
    if (nan := np.isnan(weights) & (flags > 0)).any():
        fault = BadCells(rows_holding(ids.offsets, nan), rules.infinite_weight(np.nan), np.nan)
        chunk.refuse(fault, [name], source.path)
        weights[nan] = 0
    return weights


def _numbers(chunk: Chunk, raw: dict[str, Words | IdBatch]) -> Array:
    data, widths, size = chunk.data, model.dense_widths(chunk.config), len(chunk.block.numbers)
    wanted: list[tuple[str, int, str | None]] = [
        *((name, width, None) for name, width in zip(data.dense, widths, strict=True)),
        *((name, 1, "the label") for name in data.labels),
        *((name, 1, "the sample weight") for name in [data.sample_weight] if name),
    ]
    shape, at, dense = (sum(one[1] for one in wanted) + bool(data.split_by), size), 0, {}
    # One vector is stored by rows, as the result is.
    numbers = np.empty(shape, np.float32, "F" if len(widths) == 1 else "C")
    for name, width, required in wanted:
        flat = (
            required_numbers(chunk, name, required)
            if required
            else chunk.read(name, fixed_numbers, width)
        )
        dense[name] = flat.reshape(size, width)
        numbers[at : at + width], at = dense[name].T, at + width
    if data.sample_weight and (negative := numbers[at - 1] < 0).any():
        fault = BadCells(np.flatnonzero(negative), [faults.NEGATIVE_WEIGHT])
        chunk.refuse(fault, [data.sample_weight])
    for name in model.binary_labels(chunk.config):
        if (outside := (dense[name] < 0) | (dense[name] > 1)).any():
            chunk.refuse(BadCells(np.flatnonzero(outside), [faults.NOT_BINARY]), [name])
    if data.split_by:
        numbers[at] = split.places_in(chunk, raw, dense)
    if data.dense_transform == "log1p":
        signed_log1p(numbers[: sum(widths)])
    return np.ascontiguousarray(numbers.T)
