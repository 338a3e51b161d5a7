"""One feature's ids, from its columns."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tpuinput._batch import runs
from tpuinput._batch.id_batch import (
    Array,
    IdBatch,
    offsets_of,
    ragged,
    row_of,
    select,
    uniform,
    width_of,
)
from tpuinput._config.model import FeatureSource
from tpuinput._parse.columns import Column, list_offsets, plain
from tpuinput._parse.faults import Unreadable
from tpuinput._parse.parsers import PADDING, PARSERS, Origin, invalid_id
from tpuinput._spec import rules
from tpuinput._spec.rules import Fault


def ids_in(array: Any, source: FeatureSource, origin: Origin) -> IdBatch:
    """Parses one column. Under `on_invalid="drop"`, a null in a list is an invalid id."""
    array = plain(array)
    if (found := _items_with_nulls(array, source)) is None:
        return PARSERS[source.parse].ids_of(Column.of(array), source, origin)
    items, cuts = found
    try:
        each = PARSERS[source.parse].ids_of(Column.of(items), source, origin)
    except Fault as fault:
        fault.row = row_of(cuts, fault.row)
        if isinstance(fault, Unreadable):
            fault.rest = ragged(fault.rest.values, fault.rest.offsets[cuts])
        raise
    nulls = items.is_null().to_numpy(zero_copy_only=False)
    values = each.values.astype(object) if each.values.dtype == np.uint64 else each.values
    values = np.insert(values, each.offsets[:-1][nulls], invalid_id(source))
    return ragged(values, (each.offsets + offsets_of(nulls))[cuts])


def without_nulls(array: Any, source: FeatureSource) -> Any:
    """Removes the nulls from a column's lists, where `ids_in` would count them as invalid."""
    if (found := _items_with_nulls(plain(array), source)) is None:
        return array
    items, cuts = found
    valid = offsets_of(items.is_valid().to_numpy(zero_copy_only=False))
    return pa.LargeListArray.from_arrays(valid[cuts], items.drop_null())


def _items_with_nulls(array: Any, source: FeatureSource) -> tuple[Any, Array] | None:
    may_drop = source.spec.on_invalid == "drop" and hasattr(array, "value_lengths")
    if not may_drop or pa.types.is_map(array.type) or not (items := array.flatten()).null_count:
        return None
    return items, list_offsets(array)


def side_by_side(parts: Sequence[IdBatch]) -> IdBatch:
    """Joins each row of several columns."""
    rows = len(parts[0])
    if len(parts) == 1:
        return parts[0]
    whole = runs.take(runs.join(parts), np.arange(len(parts) * rows).reshape(-1, rows).T.ravel())
    if min(widths := list(map(width_of, parts))) > 0:
        return uniform(whole.values, rows, sum(widths))
    return ragged(whole.values, np.ascontiguousarray(whole.offsets[:: len(parts)]))


def with_weights(ids: IdBatch, weights: IdBatch) -> IdBatch:
    counts, weight_counts = np.diff(ids.offsets), np.diff(weights.offsets)
    wrong = (counts != weight_counts) & (counts > 0)
    if wrong.any():
        row = int(wrong.argmax())
        raise Fault(row, rules.uneven_weights(counts[row], weight_counts[row]))
    weights = select(weights, np.repeat(counts > 0, weight_counts))
    if (nan := np.isnan(weights.values)).any():
        raise Fault(row_of(ids.offsets, int(nan.argmax())), rules.infinite_weight(np.nan), np.nan)
    return ragged(ids.values, ids.offsets, weights.values)


def without_padding(ids: IdBatch, source: FeatureSource) -> IdBatch:
    may_have = source.reads_words and (source.padding or source.spec.padding_id is not None)
    return select(ids, ids.values != PADDING) if may_have else ids
