"""Times in TensorFlow ops. `_parse/derived/times.py` and `cells/times.cc` are the definition."""

from dataclasses import replace

import numpy as np
import tensorflow as tf

from tpuinput._config.columns import one_word
from tpuinput._config.model import TIME_UNITS, FeatureSource
from tpuinput._parse.derived import times
from tpuinput._parse.derived.times import DAY, FIRST_SECOND, LAST_SECOND
from tpuinput._spec.rules import Parts
from tpuinput.tf._read import numerals
from tpuinput.tf._read.columns import Column
from tpuinput.tf._read.numerals import is_in, matches, replaced, selected, shared

# Its groups are the year, month, day, hour, minute and second, and the zone's hours and minutes.
_ISO = (
    r"(\d{{4}}){dash}(\d\d){dash}(\d\d)"
    r"(?:[Tt ](\d\d)(?:{colon}(\d\d)(?:{colon}(\d\d)(?:[.,]\d+)?)?)?"
    r"(?: ?(?:[Zz]|UTC|([+-]\d\d)(?::?(\d\d))?))?)?"
)
_EXTENDED, _BASIC = _ISO.format(dash="-", colon=":"), _ISO.format(dash="", colon="")
_EITHER = f"^{_ISO.format(dash='-?', colon=':?')}$"
# The calendar repeats after 400 years, so one table of its months' first days serves all years.
_CYCLE_MONTHS, _CYCLE_DAYS = 400 * 12, 146_097
_FIRST_DAYS = np.arange(_CYCLE_MONTHS + 1).astype("M8[M]").astype("M8[D]").astype(np.int64)
_BELOW_WHOLE = r"-\d+[.,]0*[1-9].*"  # A number that is less than its whole part.
_NANOSECONDS = TIME_UNITS["ns"]
_FIRST_EXACT, _END_EXACT = np.array(["1678", "2262"], "M8[s]").view(np.int64)


def seconds_in(column: Column, source: FeatureSource) -> tuple[tf.RaggedTensor, tf.Tensor]:
    """Returns ragged int64 seconds since 1970 in UTC, and which of them are missing."""
    read = _written_seconds if column.cells.dtype == tf.string else _stored_seconds
    items, seconds, absent = read(column, source)
    absent |= is_in(seconds, times.missing_times(column.data, source.time_unit))
    outside = (seconds < FIRST_SECOND) | (seconds > LAST_SECOND)
    column.refuse(outside & ~absent, times.out_of_range(source.time_unit), items)
    return items.with_values(seconds), absent


def nanoseconds_in(column: Column) -> tuple[tf.RaggedTensor, tf.Tensor]:
    """Is `seconds_in` in nanoseconds, for the column of `data.time`."""
    unit, is_text = column.data.time_unit, column.cells.dtype == tf.string
    source = replace(one_word(""), parse="time", time_unit=unit)
    read = _written_seconds if is_text else _stored_seconds
    items, seconds, absent = read(column, source)
    rest = (_written_rest if is_text else _stored_rest)(items.values, TIME_UNITS[unit or "s"])
    outside = (seconds < _FIRST_EXACT) | (seconds >= _END_EXACT)
    values = seconds * _NANOSECONDS + rest
    coarse, exact = (times.missing_times(column.data, unit, one) for one in (False, True))
    absent |= tf.where(outside, is_in(seconds, coarse), is_in(values, exact))
    column.refuse(outside & ~absent, times.out_of_range(unit, "1678 to 2261"), items)
    return items.with_values(values), absent


@shared
def _written_rest(text: tf.Tensor, per_second: int) -> tf.Tensor:
    """Returns the nanoseconds that each time lies after its whole second."""
    in_unit, digits = _NANOSECONDS // per_second, replaced(text, r"^[^.,]*[.,]?(\d*).*", r"\1")
    fraction = numerals.integers(tf.strings.substr(digits + "0" * 9, 0, 9), False, ".")[0]
    of_unit = fraction // per_second
    of_unit = tf.where(matches(text, _BELOW_WHOLE), in_unit - tf.maximum(of_unit, 1), of_unit)
    of_number = _whole_units(text)[0] % per_second * in_unit + of_unit
    is_leap = matches(text, r".*[Tt ]\d\d:?\d\d:?60.*")  # It follows all of second 59.
    of_iso = tf.where(is_leap, np.int64(_NANOSECONDS - 1), fraction)
    return tf.where(matches(text, r"-?\d+([.,]\d*)?"), of_number, of_iso)


def _stored_rest(numbers: tf.Tensor, per_second: int) -> tf.Tensor:
    """Is `_written_rest` for numbers. A float's fraction counts to the microsecond."""
    micros = tf.zeros_like(numbers, tf.int64)
    if numbers.dtype.is_floating:
        given = tf.cast(tf.where(tf.math.is_finite(numbers), numbers, 0), tf.float64)
        numbers = tf.floor(given)
        micros = tf.cast(tf.round((given - numbers) * TIME_UNITS["us"] / per_second), tf.int64)
    return tf.cast(numbers, tf.int64) % per_second * (_NANOSECONDS // per_second) + 1000 * micros


def time_parts(seconds: tf.Tensor, source: FeatureSource) -> tf.Tensor:
    if source.time_part == "hour":
        return seconds // 3600 % 24
    if source.time_part == "weekday":
        return (seconds // DAY + 3) % 7  # 1970 began on a Thursday.
    months, days = _months_and_days(seconds // DAY)
    return days if source.time_part == "day" else months


@shared
def _months_and_days(days: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Takes days since 1970. Returns the month of the year and the day of the month, from 0."""
    days, firsts = days % _CYCLE_DAYS, tf.constant(_FIRST_DAYS)
    months = tf.searchsorted(firsts, days, "right", tf.int64) - 1
    return months % 12, days - tf.gather(firsts, months)


def _written_seconds(
    column: Column, source: FeatureSource
) -> tuple[tf.RaggedTensor, tf.Tensor, tf.Tensor]:
    """Returns the items, the seconds of each, and which are missing."""
    unit, data = source.time_unit, column.data
    items = column.items(source.separator, nulls=False, of_words=True)
    items = items.with_values(tf.strings.strip(items.values))
    text = (items := selected(items, items.values != "")).values
    absent = is_in(text, [word.encode().strip() for word in data.missing])
    absent |= matches(text, "(?i)na[nt]")
    seconds, ok = _iso_seconds(text)
    number = rf"-?\d+([{data.decimal}]\d*)?"
    if unit:
        units, fits = _whole_units(text)
        is_number = matches(text, number) & fits
        seconds, ok = tf.where(is_number, units // TIME_UNITS[unit], seconds), ok | is_number

    def reason(at: tf.Tensor) -> Parts:
        of_number = times.out_of_range(unit) if unit else times.NO_UNIT
        return [tf.where(matches(text[at], number), of_number, f"it {times.NO_TIME}")]

    column.refuse(~ok & ~absent, reason, items)
    return items, seconds, absent


@shared
def _whole_units(text: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns decimal numbers rounded down, and which of those fit int64."""
    units, wrapped, ok = numerals.integers(replaced(text, "[.,].*", ""), False, ".")
    is_less = matches(text, _BELOW_WHOLE)
    return units - tf.cast(is_less, tf.int64), ok & ~wrapped & ~(is_less & (units == -(2**63)))


@shared
def _iso_seconds(text: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the seconds of ISO 8601 times, and which items are such."""
    # Eight digits alone are an integer.
    ok = matches(text, f"{_EXTENDED}|{_BASIC}") & (tf.strings.length(text) > 8)
    fields = replaced(tf.where(ok, text, ""), _EITHER, r"\1\2\3\4\5\6/\7\8")
    century, year, month, day, hour, minute, second = _pairs(replaced(fields, "/.*", ""), 7)
    zone_hours, zone_minutes = _pairs(replaced(fields, ".*/[+-]?", ""), 2)
    east = 60 * zone_hours + zone_minutes
    east = tf.where(matches(fields, ".*-.*"), -east, east)
    months, firsts = (100 * century + year - 1970) * 12 + month - 1, tf.constant(_FIRST_DAYS)
    first, following = (tf.gather(firsts, months % _CYCLE_MONTHS + n) for n in (0, 1))
    ok &= (month >= 1) & (month <= 12) & (day >= 1) & (day <= following - first)
    ok &= (tf.maximum(hour, zone_hours) < 24) & (tf.maximum(minute, zone_minutes) < 60)
    days = months // _CYCLE_MONTHS * _CYCLE_DAYS + first + day - 1
    minutes = (days * 24 + hour) * 60 + minute - east
    return minutes * 60 + tf.minimum(second, 59), ok & (second <= 60)  # 60 is a leap second.


def _pairs(digits: tf.Tensor, count: int) -> list[tf.Tensor]:
    """Returns the first numbers of two digits each, and 0 for those that the text lacks."""
    codes = tf.io.decode_raw(digits, tf.uint8, fixed_length=2 * count)
    values = tf.reshape(tf.cast(codes, tf.int64) % 16, [-1, count, 2])  # "0" is 0x30.
    return list(tf.unstack(10 * values[:, :, 0] + values[:, :, 1], count, axis=1))


def _stored_seconds(
    column: Column, source: FeatureSource
) -> tuple[tf.RaggedTensor, tf.Tensor, tf.Tensor]:
    """Is `_written_seconds` for numbers."""
    unit, numbers = source.time_unit, (items := column.cells).values
    absent = tf.zeros_like(numbers, tf.bool)
    if (dtype := numbers.dtype).is_floating:
        absent = tf.math.is_nan(numbers := tf.cast(numbers, tf.float64))
        numbers = tf.floor(tf.where(absent, tf.zeros_like(numbers), numbers))
    if dtype == tf.bool:
        column.refuse(~absent, times.holds_no_times("bool"), items)
    elif not unit:
        column.refuse(~absent, times.NO_UNIT, items)
    if dtype.is_floating and dtype != tf.float64:
        column.refuse(tf.abs(numbers) >= 2**24, times.ROUNDED, items)
    if dtype in (tf.float64, tf.uint64):
        is_huge = tf.abs(tf.cast(numbers, tf.float64)) >= 2.0**63
        column.refuse(is_huge, times.out_of_range(unit), items)
    return items, tf.cast(numbers, tf.int64) // TIME_UNITS[unit or "s"], absent
