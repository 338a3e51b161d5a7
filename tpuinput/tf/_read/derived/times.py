"""Times in TensorFlow ops. `_parse/derived/times.py` and `cells/times.cc` are the definition."""

import numpy as np
import tensorflow as tf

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


def seconds_in(column: Column, source: FeatureSource) -> tuple[tf.RaggedTensor, tf.Tensor]:
    """Returns ragged int64 seconds since 1970 in UTC, and which of them are missing."""
    read = _written_seconds if column.cells.dtype == tf.string else _stored_seconds
    items, seconds, absent = read(column, source)
    absent |= is_in(seconds, times.missing_times(column.data, source.time_unit))
    outside = (seconds < FIRST_SECOND) | (seconds > LAST_SECOND)
    column.refuse(outside & ~absent, times.out_of_range(source.time_unit), items)
    return items.with_values(seconds), absent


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
    is_less = matches(text, r"-\d+[.,]0*[1-9].*")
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
