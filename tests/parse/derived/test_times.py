"""Parts of a time, against Python's datetime."""

import random
from datetime import UTC, date, datetime, timedelta, timezone

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import tpuinput
from tests.parse.derived.tables import WRITERS, read_all, saved
from tests.samples import config_of

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
PARTS = ("hour", "weekday", "day", "month")
PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


def config_for(folder, data=""):
    features = (f'{part} = {{ table = "t", time_part = "{part}" }}' for part in PARTS)
    lines = ["tables.t.dim = 4", "[data]", 'time = "at"', data, "[features]", *features]
    return config_of(folder, "\n".join(lines))


def expected_of(times):
    utc = [time and time.astimezone(UTC) for time in times]
    each = [x and (x.hour, x.weekday(), x.day - 1, x.month - 1) for x in utc]
    return {part: [[x[at]] if x else [] for x in each] for at, part in enumerate(PARTS)}


def found_in(config, files):
    return {part: rows for part, rows in read_all(config, files).items() if part in PARTS}


def some_times(seed, first=1700, last=2250):
    """Many lie a moment from the end of an hour or of February, and in a zone of their own."""
    chance, times = random.Random(seed), []
    for _ in range(300):
        day = chance.choice([(3, 1), (1, 1), (chance.randint(1, 12), chance.randint(1, 28))])
        year = chance.choice([1900, 1970, 2000, chance.randint(first, last)])
        shift = chance.choice([0, -1, 1, chance.randrange(86400 * 10**6)])
        time = datetime(year, *day, tzinfo=UTC) + timedelta(microseconds=shift)
        zone = timezone(timedelta(minutes=chance.choice([0, 60, -330, 765])))
        times.append(None if chance.random() < 0.1 else time.astimezone(zone))
    return times


@pytest.mark.parametrize("seed", range(5))
def test_iso_text(tmp_path, seed):
    times = some_times(seed, 2, 9998)
    styles = [
        datetime.isoformat,
        str,
        lambda x: x.astimezone(UTC).replace(tzinfo=None).isoformat(timespec="minutes"),
        lambda x: x.astimezone(UTC).isoformat().replace("+00:00", "Z"),
        lambda x: str(x.astimezone(UTC)).replace("+00:00", " UTC"),
        lambda x: f" {x.year:04}{x:%m%dT%H%M%S,%f%z} ",
    ]
    texts = [time and styles[at % len(styles)](time) for at, time in enumerate(times)]
    path = saved(pa.table({"at": texts, "row": range(300)}), tmp_path, list(WRITERS)[seed])
    assert found_in(config_for(tmp_path), path) == expected_of(times)


@pytest.mark.parametrize("unit", PER_SECOND)
@pytest.mark.parametrize("format", WRITERS)
def test_integers_and_stored_timestamps(tmp_path, unit, format):
    times = some_times(len(unit + format))
    micros = [time and (time - EPOCH) // timedelta(microseconds=1) for time in times]
    numbers = pa.array([None if x is None else x * PER_SECOND[unit] // 10**6 for x in micros])
    config = config_for(tmp_path, f'time_unit = "{unit}"')
    table = pa.table({"at": numbers, "row": range(300)})
    assert found_in(config, saved(table, tmp_path, format)) == expected_of(times)
    for zone in (None, "Etc/GMT+5"):
        stamps = table.set_column(0, "at", numbers.cast(pa.timestamp(unit, zone)))
        assert found_in(config_for(tmp_path), saved(stamps, tmp_path, format)) == expected_of(times)


def test_a_request_may_spell_a_time_in_any_way(tmp_path):
    parse = tpuinput.parse(config_for(tmp_path, 'time_unit = "s"\nmissing = ["0", "0001-01-01"]'))
    east = timezone(timedelta(hours=5))
    day = [date(2024, 2, 29), "2024-02-29", datetime(2024, 2, 29), 1709164800, "1709164800.75"]
    day += [1709164800.5, datetime(2024, 2, 29, 5, tzinfo=east), pd.Timestamp("2024-02-29")]
    none = [None, "", "NaT", float("nan"), 0, "0.0", datetime(1, 1, 1), "0001-01-01T00:00:00Z"]
    for cells in (day + none, *([cell] for cell in day), np.array(["2024-02-29"], "M8[D]")):
        found = {part: rows.tolist() for part, rows in parse({"at": cells})["features"].items()}
        times = [datetime(2024, 2, 29, tzinfo=UTC)] * len(day) + [None] * len(none)
        assert found == expected_of(times[: len(cells)])
    assert (
        parse({"at": ["2016-12-31T23:59:60Z", "-0.5"]})["features"]["hour"].tolist() == [[23]] * 2
    )


@pytest.mark.parametrize(
    ("cell", "data", "message"),
    [
        (1709164800, "", "needs its unit"),
        ("20240229", "", "needs its unit"),
        (1709164800000, 'time_unit = "s"', 'finer than time_unit = "s"'),
        ("1709164800000", 'time_unit = "s"', 'finer than time_unit = "s"'),
        (np.float32(1709164800), 'time_unit = "s"', "too coarse"),
        (float("inf"), 'time_unit = "s"', "outside the years"),
        ("02/03/2024", "", "ISO 8601"),
        ("2023-02-29", "", "ISO 8601"),
        ("2024-02-29T24:00", "", "ISO 8601"),
        ("2024-02-29 10:00 PST", "", "ISO 8601"),
        ("NULL", "", "set missing"),
        (True, "", "holds bool"),
        (timedelta(1), "", "holds duration"),
    ],
)
def test_what_is_no_time_is_refused(tmp_path, cell, data, message):
    with pytest.raises(tpuinput.BatchError, match=f"row 2.*{message}"):
        tpuinput.parse(config_for(tmp_path, data))({"at": ["2024-01-01", cell]})


def test_a_bad_time_can_be_skipped_but_a_missing_unit_cannot(tmp_path):
    config = config_for(tmp_path, 'on_bad_row = "skip"')
    with pytest.warns(UserWarning, match="Skipped a bad row"):
        found = found_in(config, pa.table({"at": ["2024-01-01T05", "soon", "2024-01-01T07"]}))
    assert found["hour"] == [[5], [7]]
    with pytest.raises(tpuinput.BatchError, match="needs its unit"):
        found_in(config, pa.table({"at": [None, 17]}))
