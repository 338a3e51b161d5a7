"""Ids that are written as numbers: in decimal, in hex, as raw bytes, or stored as such."""

from functools import cache, partial

import numpy as np
import pyarrow as pa

from tpuinput._batch.id_batch import Array, IdBatch, offsets_of, ragged, uniform
from tpuinput._config.model import Data, FeatureSource
from tpuinput._parse import _cells, faults
from tpuinput._parse.columns import Walk, cells_of, checked, stored_numbers, with_missing
from tpuinput._sources import layouts
from tpuinput._sources.layouts import TEXT_TYPES, ArrowColumn, buffers_of, is_list
from tpuinput._spec.rules import Fault


def invalid_id(source: FeatureSource) -> int:
    """Returns an id that `on_invalid="drop"` counts and removes."""
    return -2 if source.spec.padding_id == -1 else -1


def integers_in(column: ArrowColumn, data: Data, source: FeatureSource) -> IdBatch:
    """Gives int32 or int64; or uint64 or Python ints, if some ids are too large for that."""
    if source.parse == "int64_bytes" and data.batched_records is None and is_list(column):
        several = np.diff(layouts.list_offsets(column)) > 1
        if column.type.value_field.name == layouts.RECORD_VALUE and several.any():
            raise Fault(int(several.argmax()), [faults.SEVERAL_ROWS])
    null = invalid_id(source) if source.spec.on_invalid == "drop" else None
    is_hex, why = source.parse == "hex", partial(faults.why_no_id, source, data)

    def read(values: pa.Array, lists: bytes) -> IdBatch:
        nulls = None
        if values.type.id not in TEXT_TYPES:
            ids = stored_ids(values)
        elif source.parse == "int64_bytes":
            ids = _little_endian_ids(values)
        else:
            cells = cells_of(values, lists, source.separator, data)
            parsed, negatives = _cells.parse_ids(cells, is_hex)
            ids, nulls = checked(parsed, _exact(parsed[0], negatives), null, why), parsed[4]
        for value in missing_ids(is_hex, data) if data.missing else ():
            (same := ids.values == value)[[] if nulls is None else nulls] = False
            ids = with_missing(ids, same) if same.any() else ids
        return ids

    return Walk(read, null, source.spec.sequence).rows(column)


@cache
def missing_ids(is_hex: bool, data: Data) -> list[int]:
    """Returns the ids that are missing however they are written."""
    cells = cells_of(pa.array(data.missing, pa.string()), b"\0", "", Data(decimal=data.decimal))
    (values, _, _, nans, *_), negatives = _cells.parse_ids(cells, is_hex)
    return list(map(int, np.delete(_exact(values, negatives), [] if nans is None else nans)))


def stored_ids(values: pa.Array) -> IdBatch:
    """Returns a row for each value that is not text."""
    if pa.types.is_decimal(values.type):
        try:
            values = values.cast(pa.decimal256(76, values.type.scale)).cast(pa.int64())
        except pa.ArrowInvalid:
            bad = [x != int(x) or not -(2**63) <= x < 2**63 for x in values.to_pylist()]
            raise faults.BadCells(np.flatnonzero(bad), [faults.NO_INT64]) from None
    ids, flags = stored_numbers(values), None
    if ids.dtype.kind == "f":
        # pandas stores a column of integers with gaps as floats, with NaN in the gaps.
        if (gaps := np.isnan(ids)).any():
            ids, flags = np.where(gaps, 0, ids), np.where(gaps, np.float32(np.nan), np.float32(1))
        exact = 2 ** (np.finfo(ids.dtype).nmant + 1)
        if (unsafe := (np.abs(ids) >= exact) | (ids != np.floor(ids))).any():
            raise faults.BadCells(np.flatnonzero(unsafe), [faults.rounded(ids.dtype, exact)])
    if ids.dtype != np.int32 and (ids.dtype != np.uint64 or ids.max(initial=0) < 2**63):
        ids = ids.astype(np.int64, copy=False)
    return uniform(ids, len(ids), 1, flags)


def _little_endian_ids(values: pa.Array) -> IdBatch:
    stored, cuts = buffers_of(values)
    sizes, stored = np.diff(cuts), stored[cuts[0] : cuts[-1]]
    if (bad := sizes & 7 != 0).any():
        rest = ragged(stored[np.repeat(~bad, sizes)].view("<i8"), offsets_of(sizes * ~bad >> 3))
        item = values[int(bad.argmax())].as_buffer().to_pybytes().decode(errors="replace")
        raise faults.Unreadable(np.flatnonzero(bad), faults.NO_INT64_BYTES, item, rest)
    ids = np.require(stored.view("<i8"), np.int64, "A")
    if sizes.min() == sizes.max() > 0:
        return uniform(ids, len(sizes), int(sizes[0]) >> 3)
    return ragged(ids, cuts - cuts[0] >> 3)


def _exact(values: Array, negatives: Array | None) -> Array:
    """Takes what `parse_ids` gave. Beside ids past int64, any negative ones have wrapped."""
    if negatives is None:
        return values
    exact = values.astype(object)
    exact[negatives] = values.view(np.int64)[negatives].tolist()
    return exact
