"""Labels, dense values and weights."""

from collections import Counter
from functools import cache, partial

import numpy as np
import pyarrow as pa

from tpuinput._batch import id_batch
from tpuinput._batch.id_batch import Array, IdBatch, offsets_of, select, uniform, width_of
from tpuinput._config.model import Config, Data, dense_widths, statistics_of
from tpuinput._parse import _cells, faults
from tpuinput._parse.chunks import Chunk
from tpuinput._parse.columns import Walk, cells_of, checked, stored_numbers
from tpuinput._parse.faults import BadCells, rows_holding
from tpuinput._sources.layouts import TEXT_TYPES, ArrowColumn, nulled
from tpuinput._spec.errors import BatchError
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


def number_rows(column: ArrowColumn, data: Data, separator: str) -> IdBatch:
    return numbers_in(column, data, separator)[0]


def fixed_numbers(
    column: ArrowColumn, data: Data, width: int, keeps_nan: bool, role: str | None = None
) -> IdBatch:
    """Returns `width` numbers a row. A missing one is 0, or NaN with `keeps_nan`."""
    rows, has_nan = numbers_in(column, data, "")
    if width_of(rows) == width and not has_nan:
        return rows
    if has_nan:  # Alone, it stands for a whole list.
        lengths = np.diff(rows.offsets)
        rows = select(rows, ~np.isnan(rows.values) | np.repeat(lengths > 1, lengths))
    starts, missing = rows.offsets[:-1], np.nan if keeps_nan else 0
    lengths = rows.offsets[1:] - starts
    if np.count_nonzero(lengths) != np.count_nonzero(lengths == width):
        wrong = np.flatnonzero((lengths != width) & (lengths > 0))
        raise BadCells(wrong, faults.wrong_width(lengths[wrong[0]], width, role))
    if width == 1:  # An empty row takes the number at the front. Indexing by a mask is far slower.
        front = np.array([missing], np.float32)
        numbers = np.concatenate([front, rows.values]).take((starts + 1) * lengths)
    else:
        numbers = np.full((len(lengths), width), missing, np.float32)
        numbers[lengths > 0] = np.nan_to_num(rows.values, nan=missing).reshape(-1, width)
    return uniform(numbers.ravel(), len(lengths), width)


def required_numbers(chunk: Chunk, name: str, role: str) -> Array:
    """Returns a column in which each row must have one number, such as "the label"."""
    numbers = chunk.read_rows(name, fixed_numbers, 1, True, role).values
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


def transform_dense(config: Config, numbers: Array) -> None:
    """Works in place on `[rows, n]`, whose first columns are the dense ones."""
    if (data := config.data).dense_transform == "none":
        return
    cuts = offsets_of(dense_widths(config)).tolist()
    if data.dense_transform == "log1p":
        _signed_log1p(numbers[:, : cuts[-1]])
        return
    for name, transform, start, stop in zip(
        data.dense, data.transforms, cuts, cuts[1:], strict=False
    ):
        values = numbers[:, start:stop]
        if transform == "log1p":
            _signed_log1p(values)
        elif transform == "standard":
            mean, scale = standard_scaling(config, name, stop - start)
            with np.errstate(over="ignore"):
                values[:] = np.nan_to_num((values - mean) / scale)


def standard_scaling(config: Config, name: str, width: int) -> tuple[Array, Array]:
    """Returns what "standard" subtracts and divides by. A constant column is divided by 1."""
    statistics = statistics_of(config)
    assert statistics is not None
    _, mean, deviation = statistics.moments(name)
    if len(mean) != width:
        raise BatchError(
            f'Dense column "{name}" has {width} numbers here, and {len(mean)} in '
            f"{statistics.name}. Set dense_widths under [data], or write the statistics again."
        )
    scale = np.array(deviation, np.float32)
    return np.array(mean, np.float32), np.where(scale < np.finfo(np.float32).tiny, 1, scale)


def _signed_log1p(values: Array) -> None:
    """Works in place. NumPy vectorises log on more CPUs than log1p."""
    sums = 1 + (sizes := np.abs(values))
    rounding = (sizes - (sums - 1)) / sums
    np.copysign(np.log(sums) + rounding, values, out=values)
