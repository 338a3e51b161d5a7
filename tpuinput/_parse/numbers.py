"""Labels, dense values and weights."""

import re

import numpy as np
import pyarrow as pa

from tpuinput._batch.id_batch import Array, IdBatch, ragged, row_of, select
from tpuinput._parse.columns import Column
from tpuinput._parse.faults import if_it_means_missing
from tpuinput._spec.rules import Fault
from tpuinput._storage.encodings import narrow_text


def numbers_of(column: Column, separator: str, decimal: str) -> IdBatch:
    """Returns a column's numbers as float32, in rows. NaN stays; infinity is refused."""
    if column.is_text:
        values, offsets, num_bad, row, item = column.parse_numbers(separator, decimal)
        if num_bad:
            text = narrow_text(item)
            raise Fault(row, [_why_no_number(text[:60], decimal)], text)
    else:
        stored = column.stored_numbers()
        values, offsets = stored.values, stored.offsets
    with np.errstate(over="ignore"):
        narrow = values.astype(np.float32)
    if (infinite := np.isinf(narrow)).any():
        position = int(infinite.argmax())
        value = float(values[position])
        raise Fault(row_of(offsets, position), [value, " is not a finite float32."], value)
    return ragged(narrow, offsets)


def vectors_of(column: Column, decimal: str, width: int) -> Array:
    """Returns `[width, rows]`. An empty cell or NaN is 0."""
    if (stored := _as_stored(column, width)) is not None:
        return stored.reshape(-1, width).T
    numbers = numbers_of(column, "", decimal)
    lengths = np.diff(numbers.offsets)
    if (wrong := (lengths != width) & (lengths > 0)).any():
        row = int(wrong.argmax())
        raise Fault(row, [f"it has {lengths[row]} numbers, and the first rows have {width}."])
    vectors = np.zeros((len(lengths), width), np.float32)
    vectors[lengths > 0] = np.nan_to_num(numbers.values).reshape(-1, width)
    return vectors.T


def scalars_of(column: Column, decimal: str, required: str | None) -> Array:
    """Returns one float32 a row. An empty cell or NaN is 0, unless `required` names the column."""
    if (stored := _as_stored(column, 1)) is not None:
        return stored
    numbers = numbers_of(column, "", decimal)
    if (nan := np.isnan(numbers.values)).any():
        numbers = select(numbers, ~nan)
    starts = numbers.offsets[:-1]
    lengths = numbers.offsets[1:] - starts
    if lengths.max() > 1:
        row = int((lengths > 1).argmax())
        reason = f"{required or 'this dense column'} holds one number, not {lengths[row]}."
        if required:
            reason += " If a record holds many rows, set batched_records = true under [data]."
        raise Fault(row, [reason])
    if len(numbers.values) == len(lengths):
        return numbers.values
    if required:
        raise Fault(int(lengths.argmin()), [f"{required} is missing. Remove the row."])
    # An empty row takes the 0 at the front. Indexing by a mask is several times slower.
    scalars: Array = np.append(np.float32(0), numbers.values).take((starts + 1) * lengths)
    return scalars


def _as_stored(column: Column, width: int) -> Array | None:
    """The usual case: every row has `width` numbers, and all are finite."""
    is_number = pa.types.is_integer(column.flat.type) or pa.types.is_floating(column.flat.type)
    if column.offsets is not None or column.width != width or not is_number:
        return None
    with np.errstate(over="ignore"):
        stored: Array = column.flat.to_numpy().astype(np.float32, copy=False)
    return stored if np.isfinite(stored).all() else None


def _why_no_number(item: str, decimal: str) -> str:
    way_out = "Write it in digits, with no unit and nothing between the thousands."
    if hint := if_it_means_missing(item):
        way_out = hint
    elif (mark := re.fullmatch(r"[+-]?\d*([.,])\d+", item)) and mark[1] != decimal:
        way_out += f' If "{mark[1]}" is its decimal mark, set decimal = "{mark[1]}" under [data].'
    return f"{item!r} is not a number. {way_out}"
