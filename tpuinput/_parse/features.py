"""Parses a chunk into rows: each feature's ids and weights, and the numbers beside them."""

from dataclasses import replace
from functools import cache

import numpy as np

from tpuinput._batch import runs
from tpuinput._batch.cleaning import clean, first_fault
from tpuinput._batch.id_batch import Array, IdBatch, offsets_of, ragged, row_of, select, with_values
from tpuinput._config import model
from tpuinput._config.columns import columns_behind
from tpuinput._config.model import Data, FeatureSource
from tpuinput._parse import faults, split
from tpuinput._parse.chunks import Chunk
from tpuinput._parse.columns import side_by_side
from tpuinput._parse.derived import buckets, crosses, times
from tpuinput._parse.faults import BadCells, rows_holding
from tpuinput._parse.ids import integers_in
from tpuinput._parse.joins.joined import chunk_of
from tpuinput._parse.numbers import (
    first_width,
    fixed_numbers,
    number_rows,
    required_numbers,
    transform_dense,
)
from tpuinput._parse.plain.parser import plain_rows
from tpuinput._parse.rows import Rows, no_rows
from tpuinput._parse.words import Words, ids_of_words, readable_words, words_in
from tpuinput._sources.blocks import Block
from tpuinput._sources.layouts import ArrowColumn
from tpuinput._spec import rules
from tpuinput._spec.rules import Fault

# A column's raw values, its ids, and the fault of any items that gave none.
_ColumnIds = tuple[Words | IdBatch, IdBatch, faults.Unreadable | None]


def parse_block(config: model.Config, block: Block, *, check_ids: bool = True) -> Rows:
    """Returns all the block's rows. One that is skipped is empty, and has its error beside it.

    Without `check_ids`, and unless rows are skipped, the kernel is left to find the ids that only
    cleaning refuses.
    """
    check_ids = check_ids or config.data.skips_bad_rows
    rows = plain_rows(config, block, check_ids=check_ids)
    return rows_of(chunk_of(config, block), check_ids=check_ids) if rows is None else rows


def rows_of(chunk: Chunk, *, strict: bool = True, check_ids: bool = True) -> Rows:
    """Unless `strict`, bad ids are left for the caller to count.

    Without `check_ids`, those that only cleaning refuses are left for the kernel to find.
    """
    if not len(chunk.loaded):
        return no_rows(chunk.config).among(chunk.loaded, chunk.take_errors())
    sources, ids = chunk.config.sources, dict[str, IdBatch]()
    raw: dict[str, Words | IdBatch] = {}  # By column, as its first feature reads it.
    to_cross = cache(lambda path: crosses.ids_to_cross(sources[path], ids[path]))
    for source in sorted(sources.values(), key=lambda one: bool(one.cross)):
        if source.cross:
            batch = crosses.crossed(chunk, source, list(map(to_cross, source.cross)))
        else:
            parts = [_column_ids(chunk, source, name, strict, raw) for name in source.columns]
            batch = _weighted(chunk, source, side_by_side(parts))
        ids[source.path] = batch
        may_fail = source.spec.max_length or source.reads_integers  # Other ids are in their table.
        if strict and check_ids and may_fail and (fault := first_fault(source.spec, batch)):
            _refuse_unclean(chunk, source, batch, fault)
    kept = tuple(map(chunk.kept, chunk.data.keep))
    rows = Rows([ids[path] for path in sources], _numbers(chunk, raw), kept)
    return rows.among(chunk.loaded, chunk.take_errors())


def with_widths_of(chunk: Chunk) -> model.Config:
    """Returns the config with dense widths, which the chunk's rows tell unless the config does."""
    data = chunk.data
    found = (chunk.known_width(k) or first_width(chunk.columns[k], data) for k in data.dense)
    return model.with_dense_widths(chunk.config, chunk.config.dense_widths or tuple(found))


def strict_ids(column: ArrowColumn, data: Data, source: FeatureSource) -> IdBatch:
    """Returns a column's ids, with the flags of `columns.py`, and refuses any bad cell."""
    return _ids(column, data, source, True)[1]


def _column_ids(
    chunk: Chunk, source: FeatureSource, name: str, strict: bool, raw: dict[str, Words | IdBatch]
) -> IdBatch:
    """Adds the column's values to `raw` if the split needs them."""
    if (known := chunk.already_parsed(name, strict_ids, source)) is not None:
        return known
    values, ids, error = chunk.read(name, _ids, source, strict, path=source.path)
    if error:
        count, example = chunk.unreadable.get(source.path, (0, str(chunk.error(error, [name]))))
        chunk.unreadable[source.path] = count + len(error.rows), example
    if name in chunk.data.split_by:
        raw.setdefault(name, values)
    return ids


def _ids(column: ArrowColumn, data: Data, source: FeatureSource, strict: bool) -> _ColumnIds:
    if source.parse == "buckets":
        numbers = buckets.bucketed_numbers(column, data, source)
        bits = (numbers.values + 0).view(np.int32)  # Adding 0 makes -0 the same as 0.
        return with_values(numbers, bits), buckets.buckets_in(numbers, source), None
    if source.parse == "time":
        seconds = times.seconds_in(column, data, source)
        return seconds, times.time_parts(seconds, source), None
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
    chunk.refuse(every, columns_behind(chunk.config, source), path, fault_of)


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
    given = chunk.read_rows(name, number_rows, source.separator, path=source.path)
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
    required = [(name, "the label") for name in data.labels]
    required += [(name, "the sample weight") for name in [data.sample_weight] if name]
    shape, at, dense = (sum(widths) + len(required) + bool(data.split_by), size), 0, {}
    # One vector is stored by rows, as the result is.
    numbers = np.empty(shape, np.float32, "F" if len(widths) == 1 else "C")
    for name, width, transform in zip(data.dense, widths, data.transforms, strict=True):
        rows = chunk.read_rows(name, fixed_numbers, width, transform == "standard")
        dense[name] = rows.values.reshape(size, width)
        numbers[at : at + width], at = dense[name].T, at + width
    for name, role in required:
        dense[name] = required_numbers(chunk, name, role).reshape(size, 1)
        numbers[at], at = dense[name][:, 0], at + 1
    if data.sample_weight and (negative := numbers[at - 1] < 0).any():
        fault = BadCells(np.flatnonzero(negative), [faults.NEGATIVE_WEIGHT])
        chunk.refuse(fault, [data.sample_weight])
    for name in model.binary_labels(chunk.config):
        if (outside := (dense[name] < 0) | (dense[name] > 1)).any():
            chunk.refuse(BadCells(np.flatnonzero(outside), [faults.NOT_BINARY]), [name])
    if data.split_by:
        numbers[at] = split.places_in(chunk, raw, dense)
    transform_dense(chunk.config, numbers.T)
    return np.ascontiguousarray(numbers.T)
