"""What an event's cells mean: its time, its key, its ids and its numbers."""

from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import tpuinput
from tests.parse.derived.tables import WRITERS, read_all, saved
from tpuinput import BatchError, CapacityError, SpecError
from tpuinput._order import held_log

SEQUENCE = 'past = { table = "items", column = "seen.item", sequence = true }'


def config_of(folder, data='time_unit = "s"', history="", features=SEQUENCE, tables=""):
    (folder / "job.toml").write_text(
        f'[data]\ntime = "at"\n{data}\n[histories.seen]\nby = "user"\nlength = 3\n{history}\n'
        f"[tables]\nitems = {{ vocabulary_size = 50, dim = 8 }}\n{tables}\n[features]\n{features}"
    )
    return folder / "job.toml"


def log_of(**columns):
    count = len(next(iter(columns.values())))
    return pa.table(
        {"user": [1] * count, "at": range(count), "item": range(1, count + 1)} | columns
    )


def first_batch(config, files):
    return next(tpuinput.read(config, files, per_host_batch_size=4))


SECOND = 1_700_000_000
MOMENTS = [SECOND * 10**6 + micros for micros in (500_000, 1, 500_000, 0)]


@pytest.mark.parametrize(
    ("times", "unit"),
    [
        (pa.array(MOMENTS, pa.timestamp("us", "UTC")), None),
        (pa.array([one * 1000 for one in MOMENTS], pa.timestamp("ns")), None),
        ([datetime.fromtimestamp(one / 1e6, UTC).isoformat() for one in MOMENTS], None),
        (MOMENTS, "us"),
        ([one / 1e6 for one in MOMENTS], "s"),
        ([f"{one // 10**6}.{one % 10**6:06}" for one in MOMENTS], "s"),
        ([f"{one // 1000}.{one % 1000:03}" for one in MOMENTS], "ms"),
        (["-0.5", "-0.999999", "-0.50", "-1"], "s"),
    ],
)
def test_parts_of_a_second_decide_the_order(tmp_path, times, unit):
    config = config_of(tmp_path, f'time_unit = "{unit}"' if unit else "")
    assert read_all(config, log_of(at=times))["past"] == [[4, 2], [4], [4, 2], []]


def test_a_time_and_a_key_mean_the_same_in_every_spelling(tmp_path):
    tables = [
        log_of(user=[7], at=[SECOND + 0.123], item=[1]),
        log_of(user=["7"], at=["2023-11-14T23:13:20.123+01:00"], item=[2]),
        log_of(user=[7.0], at=pa.array([SECOND * 1000 + 124], pa.timestamp("ms")), item=[3]),
        log_of(user=["07"], at=[SECOND + 9], item=[4]),
    ]
    assert read_all(config_of(tmp_path), tables)["past"] == [[], [], [1, 2], []]


@pytest.mark.parametrize(
    ("times", "data", "message"),
    [
        ([1, None], 'time_unit = "s"', 'row 2, column "at".*the time is missing'),
        ([1, 2], "", "needs its unit"),
        ([1, SECOND * 1000], 'time_unit = "s"', "row 2.*1678 to 2261.*finer"),
        (["2024-01-01", "9999-12-31"], "", "row 2.*1678 to 2261"),
        ([[1], [2, 3]], 'time_unit = "s"', "row 2.*one time"),
    ],
)
def test_bad_times(tmp_path, times, data, message):
    with pytest.raises(BatchError, match=message):
        read_all(config_of(tmp_path, data), log_of(at=times))


@pytest.mark.parametrize("format", WRITERS)
def test_integers_stay_int64_and_other_numbers_are_float32(tmp_path, format):
    config = config_of(tmp_path, 'time_unit = "s"\nsequences = ["seen.big", "seen.stars"]')
    log = log_of(big=[2**53 + 1, None, -5, 0], stars=[4.0, 3.0, None, 1.0])
    found = first_batch(config, saved(log, tmp_path, format))["sequences"]
    assert (found["seen.big"].dtype, found["seen.stars"].dtype) == (np.int64, np.float32)
    assert found["seen.big"][3].tolist() == [2**53 + 1, 0, -5]
    assert found["seen.stars"].tolist() == [[0, 0, 0], [4, 0, 0], [4, 3, 0], [4, 3, 0]]


def test_a_late_fraction_is_never_rounded_or_skipped(tmp_path):
    path = saved(log_of(item=[1] * 300, stars=["4"] * 298 + ["3.5", "4"]), tmp_path, "csv")
    data = 'time_unit = "s"\nsequences = ["seen.stars"]\non_bad_row = "skip"\n'
    with pytest.raises(BatchError, match=r"line 300.*set sequence_types") as caught:
        first_batch(config_of(tmp_path, data), path)
    config = config_of(tmp_path, data + str(caught.value).partition("set ")[2].rstrip("."))
    *_, last = tpuinput.read(config, path, per_host_batch_size=4)
    assert last["sequences"]["seen.stars"][3].tolist() == [4, 4, 3.5]


def test_a_large_integer_saved_as_a_float_is_never_rounded_or_skipped(tmp_path):
    cells = ["1200.0"] * 298 + ["16777217.0", "4.0"]
    path = saved(log_of(item=[1] * 300, views=cells), tmp_path, "csv")
    data = 'time_unit = "s"\nsequences = ["seen.views"]\non_bad_row = "skip"\n'
    with pytest.raises(BatchError, match=r"line 300.*float32 would round"):
        first_batch(config_of(tmp_path, data), path)
    with pytest.raises(BatchError, match=r"line 300.*float32 would round"):
        target = {"tpu": "v5p-8", "global_batch_size": 16}
        tpuinput.prepare(config_of(tmp_path, data), path, tmp_path / "out", **target)
    for kind, last_value in (("int64", 16777217), ("float32", 16777216)):
        config = config_of(tmp_path, f'{data}sequence_types = {{ "seen.views" = "{kind}" }}')
        *_, last = tpuinput.read(config, path, per_host_batch_size=4)
        assert last["sequences"]["seen.views"][3].tolist() == [1200, 1200, last_value]


def test_a_stored_time_comes_in_the_configs_unit(tmp_path):
    log = pd.DataFrame({"user": 1, "at": pd.to_datetime([1500, 2500, 3500], unit="ms"), "item": 1})
    for unit, wanted in (("", [1, 2, 0]), ('time_unit = "ms"', [1500, 2500, 0])):
        config = config_of(tmp_path, f'sequences = ["seen.at"]\nkeep = ["item"]\n{unit}')
        batch = first_batch(config, log)
        assert batch["sequences"]["seen.at"][2].tolist() == wanted
        assert batch["keep"]["item"].tolist() == [1, 1, 1, 0]


def test_padding_keeps_its_place_and_a_wrapped_id_is_no_padding(tmp_path):
    features = SEQUENCE.replace("}", ', padding_id = 0, on_invalid = "mod" }')
    config = tpuinput.load_config(config_of(tmp_path, features=features))
    batch = first_batch(config, log_of(item=[0, 50, 51, 1]))
    ids = tpuinput.to_ids(config.features, batch["features"])["past"]
    assert (ids.tolist()[3], ids.weights[-3:].tolist()) == ([0, 0, 1], [0, 1, 1])
    assert batch["lengths"]["past"].tolist() == [0, 1, 2, 3]


def test_a_cross_of_a_history_has_each_events_own_cross(tmp_path):
    features = "\n".join(
        f'{name}_a = {{ table = "items", column = "{prefix}item"{more} }}\n'
        f'{name}_b = {{ table = "items", column = "{prefix}shop", parse = "hash"{more} }}\n'
        f'{name} = {{ table = "items", cross = ["{name}_a", "{name}_b"]{more} }}'
        for name, prefix, more in (("now", "", ""), ("past", "seen.", ", sequence = true"))
    )
    found = read_all(config_of(tmp_path, features=features), log_of(shop=["a", None, "b", "c"]))
    assert found["now"][1] == []
    assert found["past"][3] == [*found["now"][0], 0, *found["now"][2]]


def test_rows_that_share_a_history_are_on_one_side_of_a_split(tmp_path):
    data = 'time_unit = "s"\nsplit_by = ["user"]\nhash_floats = "as_written"'
    features = SEQUENCE + '\nuser = { table = "items", parse = "hash" }'
    config = config_of(tmp_path, data, features=features)
    batch = first_batch(config, log_of(user=["7", "7.0", "2024-01-31", "2024-01-31T00:00:00"]))
    assert batch["features"]["past"].tolist() == [[], [1], [], [3]]
    assert batch["split"][0] == batch["split"][1] != batch["split"][2] == batch["split"][3]

    users = log_of(user=[7, -3, 2**62, None])
    places = first_batch(config_of(tmp_path, data), users)["split"].tolist()
    text = '[data]\nsplit_by = ["user"]\n[tables.items]\nvocabulary_size = 50\ndim = 8\n'
    config.write_text(text + '[features]\nitem.table = "items"')
    assert first_batch(config, users)["split"].tolist() == places


def test_several_ids_at_a_position_are_refused_with_advice_that_works(tmp_path):
    log = log_of(item=[[1], [2, 3], [], [4]])
    with pytest.raises(BatchError, match=r'row 2.*one id for each event.*"seen.item\[0\]"'):
        read_all(config_of(tmp_path), log)
    config = config_of(tmp_path, features=SEQUENCE.replace('item"', 'item[0]"'))
    assert read_all(config, log)["past"][3] == [1, 2, 0]


def test_a_bad_event_names_its_line_or_is_skipped_everywhere(tmp_path):
    path = saved(log_of(item=["1", "99", "3", "x", "5"]), tmp_path, "csv")
    with pytest.raises(BatchError, match=r'rows.csv, line 5, column "item"'):
        read_all(config_of(tmp_path), path)
    config = config_of(tmp_path, 'time_unit = "s"\non_bad_row = "skip"')
    with pytest.warns(UserWarning, match="Skipped a bad row"):
        assert read_all(config, path)["past"] == [[], [1], [1, 3]]
        found = tpuinput.prepare(config, path, tmp_path / "ready", tpu="v5e-4", global_batch_size=4)
    assert (found["rows"], found["bad_rows"]) == (3, 2)
    ready = read_all(tmp_path / "ready/config.toml", tmp_path / "ready/data")
    assert sorted(ready["past"]) == [[], [1], [1, 3]]


def test_only_the_events_that_count_are_parsed(tmp_path):
    config = config_of(tmp_path, history="where = { liked = true, stars = [4, 4.5] }")
    log = log_of(item=[1, 999, 999, 4, 5], liked=[1, 0, 1, 1, 0], stars=[4.0, 4.0, 3.0, 4.5, 1.0])
    for format in ("csv", "parquet"):
        assert read_all(config, saved(log, tmp_path, format))["past"][4] == [1, 4]


@pytest.mark.parametrize("is_prepared", [False, True])
@pytest.mark.parametrize(
    ("history", "message"),
    [
        ('where.kind = "Buy"', r"no row has .*one of \['Buy'\] in \"kind\""),
        ("min_length = 2", r"as many earlier events.*2 in \[histories.seen\]"),
    ],
)
def test_a_log_that_gives_nothing_is_refused(tmp_path, history, message, is_prepared):
    config, log = config_of(tmp_path, history=history), log_of(kind=["buy", "buy"])
    with pytest.raises(BatchError, match=message):
        if is_prepared:
            tpuinput.prepare(config, log, tmp_path / "ready", tpu="v5e-4", global_batch_size=4)
        else:
            read_all(config, log)
    assert not (tmp_path / "ready").exists()


def test_a_vocabulary_counts_each_event_once(tmp_path):
    features = SEQUENCE.replace("items", "words") + '\nitem.table = "words"'
    tables = 'words = { vocabulary = "words.txt", min_count = 2, dim = 8 }'
    config, log = config_of(tmp_path, features=features, tables=tables), log_of(item=list("abbc"))
    tpuinput.build_vocabularies(config, log)
    assert (tmp_path / "words.txt").read_text() == "b\n"
    assert read_all(config, log)["past"][3] == [0, 1, 1]


def test_a_log_that_is_sorted_by_user_gives_batches_of_many_users(tmp_path):
    config = config_of(tmp_path, features=SEQUENCE + '\nuser.table = "items"')
    users = np.repeat(np.arange(50), 2000)
    log = log_of(user=users, at=np.arange(len(users)), item=users)
    reader = tpuinput.read(
        config, log, per_host_batch_size=500, shuffle=True, shuffle_buffer_size=500
    )
    assert min(len(set(batch["features"]["user"].values)) for batch in reader) >= 48


def test_a_state_notices_that_min_length_leaves_other_rows(tmp_path):
    config = config_of(tmp_path, history="min_length = 1")
    files = [saved(log_of(at=[5, 6, 7]), tmp_path, "csv")]
    next(reader := tpuinput.read(config, files, per_host_batch_size=1))
    files.append(saved(log_of(at=[1]), tmp_path, "csv", "earlier"))
    with pytest.raises(SpecError, match=r"rows\.csv .*reads different rows"):
        tpuinput.read(config, files, per_host_batch_size=1, state=reader.get_state())


def test_a_log_that_is_too_large_for_memory_is_sent_to_prepare(tmp_path, monkeypatch):
    monkeypatch.setattr(held_log, "memory_limit", lambda: 1000)
    with pytest.raises(CapacityError, match=r"whole log in memory.*tpuinput prepare"):
        read_all(config_of(tmp_path), log_of(item=[1] * 100))
