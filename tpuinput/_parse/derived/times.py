"""A column of times, and a part of each, such as its hour."""

import re
from functools import cache, partial

import numpy as np
import pyarrow as pa

from tpuinput._batch.id_batch import Array, IdBatch, uniform, with_values
from tpuinput._config.model import TIME_UNITS, Data, FeatureSource
from tpuinput._parse import _cells, faults
from tpuinput._parse.columns import (
    Walk,
    cells_of,
    checked,
    is_present,
    stored_numbers,
    with_missing,
)
from tpuinput._parse.faults import BadCells, rows_holding
from tpuinput._sources.layouts import TEXT_TYPES, ArrowColumn

DAY = 24 * 3600
# Of the years 1 to 9999. Milliseconds that are misread as seconds fall after them.
FIRST_SECOND, LAST_SECOND = -62_135_596_800, 253_402_300_799
NO_UNIT = (
    'a time that is a number needs its unit. Under [data], set time_unit = "s", "ms", "us" or '
    '"ns", counted from 1970. A date such as 20240131 must be written as 2024-01-31.'
)
NO_TIME = "is not a time. Write it in ISO 8601, as 2024-01-31 or 2024-01-31T18:30:00+01:00."
ROUNDED = "a float32 is too coarse for a time. Store it as an integer or a timestamp."


def out_of_range(unit: str | None, years: str = "1 to 9999") -> str:
    advice = f' If it is a number, its unit may be finer than time_unit = "{unit}".'
    return f"the time is outside the years {years}.{advice if unit else ''}"


def holds_no_times(kind: object) -> str:
    return f"the column holds {kind}. Store timestamps, ISO 8601 text or integers."


def seconds_in(column: ArrowColumn, data: Data, source: FeatureSource) -> IdBatch:
    """Returns each time as whole seconds since 1970 in UTC, with the missing flagged."""
    rows = _times_in(column, data, source, exact=False)
    return _within(rows, FIRST_SECOND, LAST_SECOND, out_of_range(source.time_unit))


def nanoseconds_in(column: ArrowColumn, data: Data, source: FeatureSource) -> IdBatch:
    """Like `seconds_in`, in nanoseconds. In that unit, int64 covers fewer years."""
    rows = _times_in(column, data, source, exact=True)
    first, last = np.array(["1678", "2262"], "M8[ns]").view(np.int64).tolist()
    return _within(rows, first, last - 1, out_of_range(source.time_unit, "1678 to 2261"))


def _within(rows: IdBatch, first: int, last: int, reason: str) -> IdBatch:
    outside = (rows.values < first) | (rows.values > last)
    if outside.any() and (bad := outside & is_present(rows)).any():
        raise BadCells(rows_holding(rows.offsets, bad), [reason])
    return rows


def _times_in(column: ArrowColumn, data: Data, source: FeatureSource, exact: bool) -> IdBatch:
    unit = source.time_unit

    def read(values: pa.Array, lists: bytes) -> IdBatch:
        if values.type.id not in TEXT_TYPES:
            return _stored_times(values, unit, exact)
        cells = cells_of(values, lists, source.separator, data)
        parsed = _cells.parse_times(cells, TIME_UNITS[unit] if unit else 0, exact)
        try:
            return checked(parsed, parsed[0], None, partial(_why_no_time, source, data))
        except faults.Unreadable as fault:  # `profile` goes on past those, but only in ids.
            raise BadCells(fault.rows, [fault.reason], fault.value) from None

    rows = Walk(read).rows(column)
    if data.missing and (absent := np.isin(rows.values, missing_times(data, unit, exact))).any():
        rows = with_missing(rows, absent)
    return rows


@cache
def missing_times(data: Data, unit: str | None, exact: bool = False) -> Array:
    """Returns the times that are missing however they are written."""
    cells = cells_of(pa.array(data.missing, pa.string()), b"\0", "", Data(decimal=data.decimal))
    values, _, _, nans, *_ = _cells.parse_times(cells, TIME_UNITS[unit] if unit else 0, exact)
    return np.delete(values, [] if nans is None else nans)


def time_parts(seconds: IdBatch, source: FeatureSource) -> IdBatch:
    values = seconds.values
    if source.time_part == "hour":
        parts = values // 3600 - values // DAY * 24
    elif source.time_part == "weekday":
        parts = (values // DAY + 3) % 7  # 1970 began on a Thursday.
    else:
        days = (values // DAY).astype("M8[D]")
        months = days.astype("M8[M]")
        parts = days - months if source.time_part == "day" else months.view(np.int64) % 12
    return with_values(seconds, parts.astype(np.int32))


def _converted(counts: Array, unit: str, exact: bool) -> Array:
    """From a unit to seconds or to nanoseconds. As in text, too many become the largest int64."""
    if not exact:
        return counts // TIME_UNITS[unit]
    factor, most = TIME_UNITS["ns"] // TIME_UNITS[unit], np.iinfo(np.int64).max
    return np.where(np.abs(counts) < most // factor, counts * factor, most)


def _stored_times(values: pa.Array, unit: str | None, exact: bool) -> IdBatch:
    kind, size = values.type, len(values)
    if pa.types.is_date(kind):
        values = values.cast(kind := pa.timestamp("ms"))
    if pa.types.is_timestamp(kind):  # With a zone or without, it is stored as UTC.
        return uniform(_converted(values.view(pa.int64()).to_numpy(), kind.unit, exact), size, 1)
    if not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)):
        raise faults.WrongType(np.arange(size), [holds_no_times(kind)])
    numbers = stored_numbers(values)
    gaps = numbers != numbers  # Pandas stores integers with gaps as floats.
    if not unit and not gaps.all():
        raise faults.WrongType(np.flatnonzero(~gaps), [NO_UNIT])
    fractions = None
    if numbers.dtype.kind == "f":
        given = np.where(gaps, 0, numbers)
        numbers = np.floor(given)
        fractions = given.astype(float) - numbers if exact and np.isfinite(given).all() else None
        if numbers.itemsize < 8 and (coarse := np.abs(numbers.astype(float)) >= 2**24).any():
            raise BadCells(np.flatnonzero(coarse), [ROUNDED])
    if numbers.dtype.kind != "i" and (huge := np.abs(numbers.astype(float)) >= 2**63).any():
        raise BadCells(np.flatnonzero(huge), [out_of_range(unit)])
    times = _converted(numbers.astype(np.int64, copy=False), unit or "s", exact)
    if fractions is not None:  # A float64 holds today's time to the microsecond, and then noise.
        micros = np.round(fractions * TIME_UNITS["us"] / TIME_UNITS[unit or "s"]).astype(np.int64)
        times += 1000 * micros
    rows = uniform(times, size, 1)
    return with_missing(rows, gaps) if gaps.any() else rows


def _why_no_time(source: FeatureSource, data: Data, item: str) -> str:
    if re.fullmatch(rf"-?\d+(\{data.decimal}\d*)?", item, re.ASCII):
        return out_of_range(source.time_unit) if source.time_unit else NO_UNIT
    if item.rstrip().endswith(("]", ")", "}")) and item.lstrip()[:1] in "[({":
        return faults.why_no_words(source.separator, item).removesuffix(f" {faults.AS_TEXT}")
    return f"{item[:60]!r} {NO_TIME} {faults.if_it_means_missing(item) or ''}".rstrip()
