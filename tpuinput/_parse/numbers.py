"""Labels, dense values and weights."""

from collections import Counter
from functools import cache, partial

import numpy as np
import pyarrow as pa

from tpuinput._batch import id_batch
from tpuinput._batch.id_batch import Array, IdBatch, offsets_of, select, uniform, width_of
from tpuinput._config.model import Data
from tpuinput._parse import _cells, faults
from tpuinput._parse.chunks import Chunk
from tpuinput._parse.columns import Walk, cells_of, checked, stored_numbers
from tpuinput._parse.faults import BadCells, rows_holding
from tpuinput._sources.layouts import TEXT_TYPES, ArrowColumn, nulled
from tpuinput._spec.rules import Fault


def numbers_in(column: ArrowColumn, data: Data, separator: str) -> tuple[IdBatch, bool]:
    """Returns rows of float32, where a missing number is NaN; and whether any is."""

    def read(values: pa.Array, lists: bytes) -> IdBatch:
        if values.type.id in TEXT_TYPES:
            parsed = _cells.parse_numbers(cells_of(values, lists, separator, data))
            return checked(parsed, parsed[0], None, partial(faults.why_no_number, data))
        with np.errstate(over="ignore"):
            return uniform(stored_numbers(values).astype(np.float32, copy=False), len(values), 1)

    rows = Walk(read).rows(column)
    values = rows.values.astype(np.float32, copy=False)
    for number in missing_numbers(data) if data.missing else ():
        values = np.where(values == number, np.float32(np.nan), values)
    has_nan = np.count_nonzero(np.isfinite(values)) < len(values)
    if has_nan and (infinite := np.isinf(values)).any():
        raise BadCells(rows_holding(rows.offsets, infinite), [faults.INFINITE])
    return id_batch.with_values(rows, values), bool(has_nan)


@cache
def missing_numbers(data: Data) -> Array:
    """Returns the numbers that are missing however they are written."""
    words = pa.array(data.missing, pa.string())
    return _cells.parse_numbers(cells_of(words, b"\0", "", Data(decimal=data.decimal)))[0]


def fixed_numbers(
    column: ArrowColumn, data: Data, width: int, required: str | None = None
) -> Array:
    """Returns `width` numbers a row, flat. A missing one is 0, or NaN if it is `required`."""
    rows, has_nan = numbers_in(column, data, "")
    if width_of(rows) == width and not has_nan:
        return rows.values
    if has_nan:  # Alone, it stands for a whole list.
        lengths = np.diff(rows.offsets)
        rows = select(rows, ~np.isnan(rows.values) | np.repeat(lengths > 1, lengths))
    starts = rows.offsets[:-1]
    lengths = rows.offsets[1:] - starts
    if np.count_nonzero(lengths) != np.count_nonzero(lengths == width):
        wrong = np.flatnonzero((lengths != width) & (lengths > 0))
        raise BadCells(wrong, faults.wrong_width(lengths[wrong[0]], width, required))
    if width == 1:  # An empty row takes the number at the front. Indexing by a mask is far slower.
        front = np.array([np.nan if required else 0], np.float32)
        numbers: Array = np.concatenate([front, rows.values]).take((starts + 1) * lengths)
        return numbers
    numbers = np.zeros((len(lengths), width), np.float32)
    numbers[lengths > 0] = np.nan_to_num(rows.values).reshape(-1, width)
    return numbers.ravel()


def required_numbers(chunk: Chunk, name: str, role: str) -> Array:
    """Returns a column in which each row must have one number, such as "the label"."""
    numbers = chunk.read(name, fixed_numbers, 1, role)
    if (missing := np.isnan(numbers)).any():
        chunk.refuse(BadCells(np.flatnonzero(missing), [f"{role} is missing."]), [name])
    return numbers


def first_width(column: ArrowColumn, data: Data) -> int:
    """Returns the length of the first cell that is not missing, or 1.

    Where bad rows are skipped, the first may be one, so it is the commonest length.
    """
    try:
        rows, _ = numbers_in(column, data, "")
    except Fault as fault:
        if data.skips_bad_rows and isinstance(fault, BadCells):
            return first_width(nulled(column, fault.rows), data)
        return first_width(column[: fault.row], data)
    lengths = np.diff(rows.offsets)
    is_filled = (lengths > 1) | (np.diff(offsets_of(~np.isnan(rows.values))[rows.offsets]) > 0)
    if data.skips_bad_rows and is_filled.any():
        return int(Counter(lengths[is_filled].tolist()).most_common(1)[0][0])
    return int(next(iter(lengths[is_filled]), 1))


def signed_log1p(values: Array) -> None:
    """Works in place. NumPy vectorises log on more CPUs than log1p."""
    sums = 1 + (sizes := np.abs(values))
    rounding = (sizes - (sums - 1)) / sums
    np.copysign(np.log(sums) + rounding, values, out=values)
