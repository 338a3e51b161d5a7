"""Parses a chunk into rows: each feature's ids and weights, and the numbers beside them."""

import numpy as np

from tpuinput._batch.cleaning import first_fault
from tpuinput._batch.id_batch import Array, IdBatch, offsets_of, ragged, row_of, select
from tpuinput._config import model
from tpuinput._config.model import Data, FeatureSource
from tpuinput._parse import faults, split
from tpuinput._parse.chunks import Chunk
from tpuinput._parse.columns import side_by_side
from tpuinput._parse.ids import integers_in
from tpuinput._parse.kept import kept_values
from tpuinput._parse.numbers import first_width, fixed_numbers, numbers_in, signed_log1p
from tpuinput._parse.rows import Rows
from tpuinput._parse.words import Words, ids_of_words, words_in
from tpuinput._sources.layouts import ArrowColumn
from tpuinput._spec import rules
from tpuinput._spec.rules import Fault

# A column's raw values, its ids, and the fault of any items that gave none.
_ColumnIds = tuple[Words | IdBatch, IdBatch, faults.Unreadable | None]


def rows_of(chunk: Chunk, *, strict: bool = True, check_ids: bool = True) -> Rows:
    """Unless `strict`, bad ids are left for the caller to count.

    Without `check_ids`, those that only cleaning refuses are left for the kernel to find.
    """
    ids, raw = [], dict[str, Words | IdBatch]()  # By column, as its first feature reads it.
    for source in model.sources_of(chunk.config):
        parts = []
        for name in source.columns:
            values, part, error = chunk.read(name, _ids, source, strict, path=source.path)
            if error:
                first = 0, str(chunk.error(error, [name]))
                count, example = chunk.unreadable.get(source.path, first)
                chunk.unreadable[source.path] = count + error.count, example
            if name in chunk.data.split_by:
                raw.setdefault(name, values)
            parts.append(part)
        ids.append(batch := _weighted(chunk, source, side_by_side(parts)))
        may_fail = source.spec.max_length or not source.reads_words  # A word's id is in its table.
        if strict and check_ids and may_fail and (fault := first_fault(source.spec, batch)):
            fault.reason = f'feature "{source.path}": {fault.reason}'
            raise chunk.error(fault, source.columns, source.path)
    kept = tuple(chunk.read(name, kept_values, chunk.block.unit) for name in chunk.data.keep)
    return Rows(ids, _numbers(chunk, raw), kept)


def with_widths_of(chunk: Chunk) -> model.Config:
    """Returns the config with dense widths, which the chunk's rows tell unless the config does."""
    found = (first_width(chunk.columns[name], chunk.data) for name in chunk.data.dense)
    return model.with_dense_widths(chunk.config, chunk.config.dense_widths or tuple(found))


def _ids(column: ArrowColumn, data: Data, source: FeatureSource, strict: bool) -> _ColumnIds:
    if source.reads_words:
        if (words := words_in(column, data, source)).unreadable and strict:
            raise words.unreadable
        return words, ids_of_words(words, data, source), words.unreadable
    try:
        return (ids := integers_in(column, data, source)), ids, None
    except faults.Unreadable as error:
        if strict:
            raise
        return error.rest, error.rest, error


def _weighted(chunk: Chunk, source: FeatureSource, ids: IdBatch) -> IdBatch:
    """Applies the feature's weights, and removes the values that only kept a place for them."""
    if ids.weights is None and not source.is_weighted:
        return ids
    values = ids.values
    weights = flags = np.ones(len(values), np.float32) if ids.weights is None else ids.weights
    if source.weights and source.path not in chunk.unreadable:
        flagged = ragged(values, ids.offsets, flags)
        weights = chunk.read(source.weights, _weights, source.separator, flagged, path=source.path)
    if (gaps := flags == 0).any():
        if not source.is_weighted:  # The first file decides whether there are weights.
            fault = Fault(row_of(ids.offsets, int(gaps.argmax())), [faults.EMPTY_STEP])
            raise chunk.error(fault, source.columns)
        values = np.where(gaps, int(source.spec.padding_id == 0), values)
    return select(ragged(values, ids.offsets, weights if source.is_weighted else None), flags >= 0)


def _weights(column: ArrowColumn, data: Data, separator: str, ids: IdBatch) -> Array:
    """Returns a weight for each value. A row with no real id may have any weights, or none."""
    (given, _), flags = numbers_in(column, data, separator), np.asarray(ids.weights)
    real, takes = (np.diff(offsets_of(one)[ids.offsets]) for one in (flags > 0, flags != 0))
    counts, used = np.diff(given.offsets), real > 0
    if (wrong := (takes != counts) & used).any():
        row = int(wrong.argmax())
        raise Fault(row, rules.uneven_weights(takes[row], counts[row]))
    weights, at = np.zeros_like(flags), np.repeat(used, np.diff(ids.offsets)) & (flags != 0)
    weights[at] = given.values[np.repeat(used, counts)]
    if (nan := np.isnan(weights) & (flags > 0)).any():
        raise Fault(row_of(ids.offsets, int(nan.argmax())), rules.infinite_weight(np.nan), np.nan)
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
        dense[name] = chunk.read(name, fixed_numbers, width, required).reshape(size, width)
        numbers[at : at + width], at = dense[name].T, at + width
    if data.sample_weight and (negative := numbers[at - 1] < 0).any():
        fault = Fault(int(negative.argmax()), [faults.NEGATIVE_WEIGHT])
        raise chunk.error(fault, [data.sample_weight])
    if data.split_by:
        numbers[at] = split.places_in(chunk, raw, dense)
    if data.dense_transform == "log1p":
        signed_log1p(numbers[: sum(widths)])
    return np.ascontiguousarray(numbers.T)
