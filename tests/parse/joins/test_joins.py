"""Joins, against reading a table that Polars has joined."""

import pickle
import re

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import tpuinput
from tests.parse.derived.tables import WRITERS, read_all, saved
from tests.samples import config_of
from tpuinput._parse import features
from tpuinput._parse.joins import side_table

MODEL = """
[data]
dense = ["films.year", "row"]
keep = ["films.title"]
time_unit = "s"
[tables]
t = { vocabulary_size = 10007, dim = 4 }
[features]
genres = { table = "t", column = "films.genres", parse = "hash", separator = "|" }
first = { table = "t", column = "films.genres[0]", parse = "hash", separator = "|" }
cast = { table = "t", column = ["films.cast", "row"], separator = "|" }
decade = { table = "t", column = "films.year", boundaries = [1980, 1990] }
month = { table = "t", column = "films.released", time_part = "month" }
both = { table = "t", cross = ["genres", "decade"] }
"""


def films_and_rows(seed, spell):
    random = np.random.default_rng(seed)

    def some(make, count=40):
        return [None if random.random() < 0.15 else make() for _ in range(count)]

    ids = random.permutation(60)[:40] - 5
    films = {
        "id": [spell(int(one)) for one in ids[:-2]] + [None, None],
        "land": [f"land {one % 2}" for one in ids],
        "title": some(lambda: f"film {random.integers(99)}"),
        "genres": some(lambda: random.choice(["a", "b", "café"], random.integers(1, 4)).tolist()),
        "cast": some(lambda: random.integers(0, 99, random.integers(1, 4)).tolist()),
        "year": some(lambda: int(random.integers(1970, 2000))),
        "released": some(lambda: int(random.integers(10**9))),
    }
    rows = {"film": some(lambda: spell(int(random.integers(-5, 55))), 150), "row": range(150)}
    rows["land"] = some(lambda: f"land {random.integers(2)}", 150)
    return pa.table(films), pa.table(rows)


def joined_by_polars(folder, films, rows, keys):
    side = pl.from_arrow(films).rename(lambda name: f"films.{name}")
    on = {"left_on": list(keys), "right_on": [f"films.{name}" for name in keys.values()]}
    table = pl.from_arrow(rows).join(side, **on, how="left", maintain_order="left")
    return all_rows(config_of(folder, MODEL), table)


def all_rows(config, files):
    found = read_all(config, files)  # A text file has no nulls, and keeps an empty cell as "".
    return found | {"films.title": [title or None for title in found["films.title"]]}


@pytest.mark.parametrize("spell", [int, "f{}".format], ids=["integers", "words"])
@pytest.mark.parametrize("side_format", WRITERS)
@pytest.mark.parametrize("format", ["csv", "parquet"])
def test_a_join_is_polars_left_join(tmp_path, small_blocks, spell, side_format, format):
    films, rows = films_and_rows(len(side_format + format), spell)
    name = saved(films, tmp_path, side_format, "films").name
    for keys in ({"film": "id"}, {"film": "id", "land": "land"}):
        listed = ", ".join(f'{left} = "{right}"' for left, right in keys.items())
        join = f'joins.films = {{ files = "{name}", key = {{ {listed} }} }}\n'
        config = config_of(tmp_path, join + MODEL)
        found = all_rows(config, saved(rows, tmp_path, format))
        assert found == joined_by_polars(tmp_path, films, rows, keys)
        served = pickle.loads(pickle.dumps(tpuinput.parse(config)))(rows.to_pydict())
        assert {k: one.tolist() for k, one in served["features"].items()}.items() <= found.items()


def test_a_side_table_may_be_files_of_several_formats(tmp_path):
    films, rows = films_and_rows(0, int)
    (tmp_path / "films").mkdir()
    for number, format in enumerate(["csv", "jsonl", "parquet", "arrow"]):
        saved(films[10 * number : 10 * number + 10], tmp_path / "films", format)
    config = config_of(tmp_path, 'joins.films = { files = "films", key.film = "id" }\n' + MODEL)
    assert all_rows(config, rows) == joined_by_polars(tmp_path, films, rows, {"film": "id"})


def small(folder, side, data="", join="", feature='column = "films.x"'):
    (folder / "films.csv").write_text(side)
    return config_of(
        folder,
        f'tpu = "v5p-8"\nglobal_batch_size = 16\ntables.t = {{ vocabulary_size = 100, dim = 4 }}\n'
        f'[features.x]\ntable = "t"\n{feature}\n[data]\n{data}\n'
        f'[joins.films]\nfiles = "films.csv"\nkey = "id"\n{join}',
    )


def ids_for(config, *keys):
    return tpuinput.parse(config)({"id": list(keys)})["features"]["x"].tolist()


def test_a_key_is_a_word(tmp_path):
    side = f"id,x\n7,1\n007,2\n8.0,3\nNA,4\n-1,5\n{2**63 - 1},6\n{2**63},7\ntrue,8\n,9\n,10\n"
    config = small(tmp_path, side, 'missing = ["NA", "-1"]')
    for key in (7, "7", " 7 ", 7.0, "7.0", np.int8(7), [7]):
        assert ids_for(config, key) == [[1]]
    assert ids_for(config, "007", 8, "NA", None, "", "9") == [[2], [3], [], [], [], []]
    assert ids_for(config, -1, 2**63 - 1, 1, None) == [[], [6], [8], []]
    assert ids_for(config, 2**63, True) == [[7], [8]]
    with pytest.raises(tpuinput.BatchError, match=re.escape('write "id[0]"')):
        ids_for(config, [7, 8])


def test_a_repeated_key_is_named_with_both_its_lines(tmp_path):
    config = small(tmp_path, "id,x\n7,1\n8,2\n9,3\n8.0,2\n", 'on_bad_row = "skip"')
    expected = r"films.csv, line 5, column \"id\", cell '8.0': .*films.csv, line 3 has the same key"
    with pytest.raises(tpuinput.BatchError, match=expected):
        read_all(config, pa.table({"id": [7]}))
    with pytest.raises(tpuinput.BatchError, match=expected):
        tpuinput.parse(config)


@pytest.mark.parametrize("cell", ["oops", "100"])
def test_a_bad_cell_spoils_only_the_rows_that_match_it(tmp_path, cell):
    side = f"id,x\n7,1\n8,{cell}\n"
    assert read_all(small(tmp_path, side), pa.table({"id": [7, 9]}))["x"] == [[1], []]
    rows = pa.table({"id": [7, 8, 9]})
    message = rf"row 2, column \"films.x\", cell '{cell}' \(.*films.csv, line 3\)"
    with pytest.raises(tpuinput.BatchError, match=message):
        read_all(small(tmp_path, side), rows)
    with pytest.warns(UserWarning, match=message):
        assert read_all(small(tmp_path, side, 'on_bad_row = "skip"'), rows)["x"] == [[1], []]


def test_the_advice_on_a_side_tables_layout_works(tmp_path):
    with pytest.raises(tpuinput.BatchError, match=r"go under \[joins.films\]"):
        ids_for(small(tmp_path, "7::1\n8::2\n"), 8)
    assert ids_for(small(tmp_path, "7::1\n8::2\n", join='columns = ["id", "x"]'), 8) == [[2]]
    with pytest.raises(tpuinput.BatchError, match=r"optional and .* under \[joins.films\]"):
        ids_for(small(tmp_path, "id,y\n7,1\n"), 7)
    assert ids_for(small(tmp_path, "id,y\n7,1\n", join='optional = ["x"]'), 7) == [[]]
    with pytest.raises(tpuinput.BatchError, match=r'as in "films.x"'):
        ids_for(small(tmp_path, "id,x\n7,1\n", feature=""), 7)


@pytest.mark.parametrize("data", ["", 'on_bad_row = "skip"'])
def test_a_bad_line_of_a_side_table_is_never_skipped(tmp_path, data):
    with pytest.raises(tpuinput.BatchError, match="line 3") as refusal:
        ids_for(small(tmp_path, "id,x\n7,1\n8,2,3\n9,4\n", data), 9)
    assert "on_bad_row" not in str(refusal.value)


def test_a_column_that_the_rows_have_too_is_refused(tmp_path):
    config = small(tmp_path, "id,x\n7,1\n")
    (tmp_path / "rows.csv").write_text("id,films.x\n7,2\n")
    for rows in (tmp_path / "rows.csv", pa.table({"id": [7], "films": [{"x": 2}]})):
        with pytest.raises(tpuinput.BatchError, match="Rename the join"):
            read_all(config, rows)


def test_a_time_is_one_key_however_pandas_saves_it(tmp_path):
    times = pd.Series(pd.to_datetime(["2024-01-01", "2024-01-01 09:30:00.5"], format="ISO8601"))
    config = small(tmp_path, "id,x\n2024-01-01,1\n2024-01-01T09:30:00.500Z,2\n")
    utc = times.dt.tz_localize("UTC")
    for keys in (times, utc, utc.dt.tz_convert("Asia/Tokyo"), times.astype(str), utc.astype(str)):
        assert read_all(config, pd.DataFrame({"id": keys}))["x"] == [[1], [2]]
    assert ids_for(config, times[0].date(), "2024-01-01 00:00:01") == [[1], []]


def test_a_pickled_parser_refuses_another_side_table(tmp_path):
    stored = pickle.dumps(tpuinput.parse(small(tmp_path, "id,x\n7,1\n")))
    small(tmp_path, "id,x\n7,1\n")
    assert pickle.loads(stored)({"id": [7]})["features"]["x"].tolist() == [[1]]
    small(tmp_path, "id,x\n7,2\n")
    with pytest.raises(tpuinput.SpecError, match="has changed since this config read it"):
        pickle.loads(stored)


def test_the_rows_layout_does_not_apply_to_the_side_table(tmp_path):
    config = small(
        tmp_path, "x,id\n1,7\n", 'columns = ["id", "y"]\ndelimiter = ";"\nskip_lines = 1'
    )
    (tmp_path / "rows.txt").write_text("a title\n7;0\n")
    assert read_all(config, tmp_path / "rows.txt")["x"] == [[1]]


def test_a_side_table_is_parsed_once(tmp_path, monkeypatch, small_blocks):
    parsed, original = [], features.integers_in
    monkeypatch.setattr(
        features,
        "integers_in",
        lambda cells, *more: parsed.append(len(cells)) or original(cells, *more),
    )
    config = small(tmp_path, "id,x\n7,1\n8,2\n")
    for _ in range(2):
        assert read_all(config, pa.table({"id": [7, 8] * 100}))["x"] == [[1], [2]] * 100
    assert sum(parsed) == 3  # Its two cells, and an empty one.


def test_a_config_keeps_the_side_table_that_it_first_read(tmp_path):
    (tmp_path / "rows.csv").write_text("id,y\n7,0\n")
    config = small(tmp_path, "id,x\n7,1\n", 'dense = ["films.x"]')
    assert read_all(config, tmp_path / "rows.csv") == {"x": [[1]], "dense": [[1]]}
    later = small(tmp_path, "id,x\n7,2\n", 'dense = ["films.x"]')
    assert read_all(config, tmp_path / "rows.csv") == {"x": [[1]], "dense": [[1]]}
    assert read_all(later, tmp_path / "rows.csv") == {"x": [[2]], "dense": [[2]]}


def test_joined_vectors_weights_and_labels(tmp_path):
    side = 'id,x,w,v,y\n7,1|2,0.5|2,"[1, 2, 3]",1\n8,3,4,,0\n'
    feature = 'column = "films.x"\nweights = "films.w"\nseparator = "|"'
    config = small(tmp_path, side, 'dense = ["films.v"]\nlabel = "films.y"', feature=feature)
    (batch,) = tpuinput.read(config, pa.table({"id": [8, 7]}), per_host_batch_size=2)
    assert batch["features"]["x"] == tpuinput.IdBatch([3, 1, 2], [0, 1, 3], [4, 0.5, 2])
    assert batch["dense"].tolist() == [[0, 0, 0], [1, 2, 3]] and batch["label"].tolist() == [0, 1]
    with pytest.raises(tpuinput.BatchError, match=r"\(no match\): the label is missing"):
        read_all(config, pa.table({"id": [9]}))
    served = tpuinput.parse(config)({"id": [9]})
    assert served["label"] is None and served["dense"].tolist() == [[0, 0, 0]]


def test_profile_reports_the_share_with_no_match(tmp_path):
    config = small(tmp_path, "id,x\n7,1\n8,\n")
    found = tpuinput.profile(config, pa.table({"id": [7, 8, 9, None] * 10}), config.plan())
    assert found.results["joins"]["films"]["unmatched_share"] == 0.5
    assert found.results["features"]["x"]["empty_rows"] == 30
    assert any(re.search(r"50% .*joins.films.*row 3", advice) for advice in found.advice)


def test_a_side_table_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(side_table, "MAX_SIDE_ROWS", 2)
    assert ids_for(small(tmp_path, "id,x\n7,1\n8,2\n"), 8) == [[2]]
    with pytest.raises(tpuinput.CapacityError, match="may have 2 rows"):
        ids_for(small(tmp_path, "id,x\n7,1\n8,2\n9,3\n"), 8)


def test_a_side_table_in_a_bucket(tmp_path, bucket):
    bucket.put({"films.csv": b"id,x\n7,1\n"})
    small(tmp_path, "")
    text = (tmp_path / "config.toml").read_text().replace("films.csv", bucket.uri("films.csv"))
    assert ids_for(config_of(tmp_path, text), 7, 8) == [[1], []]
