"""Small files of the kinds that recommenders have, each with its right rows or its refusal."""

import datetime
import decimal
import json
import uuid

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import tpuinput
from tests.parse.test_words import SIZE, hashed
from tests.samples import CONFIGS, example, one_feature, rows_of, tfrecord, written, xs_of
from tpuinput import BatchError


def stored(table):
    parquet.write_table(table, sink := pa.BufferOutputStream())
    return sink.getvalue().to_pybytes()


def of(values, kind=None):
    return stored(pa.table({"x": pa.array(values, kind)}))


def with_range_index():
    index = {"kind": "range", "name": "x", "start": 5, "stop": 11, "step": 3}
    notes = {"pandas": json.dumps({"index_columns": [index]})}
    return stored(pa.table({"y": [0, 0]}).replace_schema_metadata(notes))


HASH, ID = "parse='hash'\n", uuid.UUID(int=1)
EVENTS = [{"events": [{"item": 4}, {"item": 5}]}, {"events": None}]
READ = {
    "padding that no hash gives": (
        HASH + "separator=' '\npadding_id=-1",
        "",
        "x,y\n11 -1,1\n",
        [hashed("11")],
    ),
    "typed header, named columns": (
        HASH,
        "columns=['x', 'y']",
        "x:token\ty:token\nk\tz\n",
        [hashed("k")],
    ),
    "typed header, other names": (
        HASH,
        "columns=['x', 'y']",
        "a:token\tb:token\nk\tz\n",
        [hashed("k")],
    ),
    "typed header": ("", "", "x:token\ty:float\n1\t5\n", [[1]]),
    "several columns": (
        "column=['a', 'b', 'c']",
        "",
        "a,b,c\n0,4,5\n,[7 8],6\n",
        [[0, 4, 5], [7, 8, 6]],
    ),
    "NumPy's scalars": ("", "", 'x,y\n"[np.int64(4), np.int64(5)]",1\n', [[4, 5]]),
    "JSON Lines": ("", "", '{"x": [4, 5]}\n{"x": []}\n', [[4, 5], []]),
    "a null in a list": ("on_invalid='drop'", "", of([[4, None, 5], [6]]), [[4, -1, 5], [6]]),
    "a struct": (
        "column='user.seen'",
        "",
        stored(pa.table({"user": [{"seen": [4, 5]}, None]})),
        [[4, 5], []],
    ),
    "a list of structs": (
        "column='events.item'",
        "",
        stored(pa.Table.from_pylist(EVENTS)),
        [[4, 5], []],
    ),
    "nested JSON": ("column='events.item'", "", "\n".join(map(json.dumps, EVENTS)), [[4, 5], []]),
    "a UUID": (HASH, "", of([ID.bytes], pa.uuid()), [hashed(str(ID))]),
    "a date": (HASH, "", of([datetime.date(2024, 1, 5)]), [hashed("2024-01-05")]),
    "a date in JSON": (HASH, "", '{"x": "2024-01-05"}', [hashed("2024-01-05")]),
    "a time": (HASH, "", of([0], pa.timestamp("ns")), [hashed("1970-01-01 00:00:00")]),
    "a whole decimal": ("", "", of([decimal.Decimal("12.00")]), [[12]]),
    "a JSON column": ("", "", of(["[1,2]"], pa.json_()), [[1, 2]]),
    "pandas' index": ("", "", with_range_index(), [[5], [8]]),
}


@pytest.mark.parametrize("name", READ)
def test_it_is_read(tmp_path, name):
    feature, data, content, expected = READ[name]
    assert xs_of(one_feature(tmp_path, feature, data, SIZE), written(tmp_path, content)) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (of([decimal.Decimal("1.00"), decimal.Decimal("1.50")]), "row 2.*not a whole number"),
        ('{"x": 1}\n\n{"x": 2,}\n', "line 3: this is not a JSON object"),
        ('{"x": 1}\n{"x": 2} {"x": 3}\n', "line 2: this is not a JSON object"),
        ('{"x": 1}\n{"x": {"a": 1}}\n', 'line 2.*column = "x.a"'),
        ('{"x": 1}\n{"x": 1.5}\n', "line 2.*Store ids as integers"),
        ('{"y": 1}\n', 'has no column "x"'),
    ],
)
def test_it_is_refused(tmp_path, content, message):
    with pytest.raises(BatchError, match=message):
        xs_of(one_feature(tmp_path), written(tmp_path, content))


@pytest.mark.parametrize(
    "text",
    [
        '\ufeff{"X": 7}\r\n\r\n {"X": [8, 9], "other": {}}\r\n{}',
        '{"x": "7"}\n{"x": ["8", 9.0]}\n{"x": null}\n\n',
        '{"x": 7.0}\n{"x": "[8, 9]"}\n{"x": NaN}\n',
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_the_spellings_of_json_lines_read_alike(tmp_path, text, encoding):
    content = text.removeprefix("\ufeff" * (encoding == "utf-16")).encode(encoding)
    assert xs_of(one_feature(tmp_path), written(tmp_path, content)) == [[7], [8, 9], []]


def test_a_dropped_null_is_counted(tmp_path):
    config = one_feature(tmp_path, "on_invalid='drop'")
    found = tpuinput.profile(config, written(tmp_path, of([[4, None]])), config.plan())
    assert found.results["features"]["x"]["invalid_ids"] == 1


def test_columns_from_the_folders_names(tmp_path):
    for value, content in (("c%C3%B4te", of([1])), ("__HIVE_DEFAULT_PARTITION__", "2\n")):
        (folder := tmp_path / "t" / f"country={value}").mkdir(parents=True)
        written(folder, content, "part-0")
    data = "columns=['x']\npartitions=['country']"
    config = one_feature(tmp_path, HASH + "column='country'", data, SIZE)
    assert xs_of(config, tmp_path / "t") == [[], hashed("côte")]


@pytest.mark.parametrize(
    ("cells", "data", "advice", "mended"),
    [
        (["\\N", "acme"], "", "missing = ['\\N']", "missing = ['\\N']"),
        (["acme ", "a", "b", "c"], "strip_spaces = false", "leave strip_spaces out", ""),
    ],
)
def test_profile_points_out_what_may_be_no_word(tmp_path, cells, data, advice, mended):
    path = written(tmp_path, "y\tx\n" + "".join(f"1\t{cell}\n" for cell in cells))

    def advised(config):
        found = tpuinput.profile(config, path, config.plan()).advice
        return [one for one in found if "missing =" in one or "strip_spaces" in one]

    assert advice in advised(one_feature(tmp_path, HASH, data))[0]
    assert not advised(one_feature(tmp_path, HASH, mended))


def test_mlperfs_records(tmp_path):
    config = tpuinput.load_config(CONFIGS / "criteo_multihot.toml")
    columns = {"clicked": [0, 1, 1]} | {name: [0.5, 1.5, 2.5] for name in config.data.dense}
    for source in config.sources.values():
        rows = np.arange(3)[:, None].repeat(source.spec.max_length, 1)
        columns[source.column] = [row.tobytes() for row in rows]
    path = written(tmp_path, tfrecord([example(**columns)] * 2))
    rows = rows_of(config, path, size=4)
    assert [(row["label"], row["dense"][12], row["C21"]) for row in rows] == 2 * [
        (label, index + 0.5, [index] * 100) for index, label in enumerate([0, 1, 1])
    ]
    with pytest.raises(BatchError, match="batched_records = true"):
        xs_of(one_feature(tmp_path, "column='categorical-feature-14'\nparse='int64_bytes'"), path)
    short = written(tmp_path, tfrecord([example(**columns | {"int-feature-2": [1.0]})]))
    with pytest.raises(BatchError, match=r'record 1: "int-feature-2" has 1 values'):
        rows_of(config, short)


@pytest.mark.parametrize(
    ("data", "text", "message"),
    [
        ("dense=['d']", "x,d\n1,[1 2]\n1,[3]\n", "line 3.*holds 2 numbers, not 1"),
        ("sample_weight='d'", "x,d\n1,1\n1,-1\n", "line 3.*cannot be negative"),
        ("sample_weight='d'", "x,d\n1,1\n1,\n", "line 3.*sample weight is missing"),
    ],
)
def test_bad_vectors_and_sample_weights(tmp_path, data, text, message):
    with pytest.raises(BatchError, match=message):
        rows_of(one_feature(tmp_path, data=data), written(tmp_path, text))


def test_arrays_that_are_no_columns(tmp_path):
    for arrays, message in (
        ({"x": np.array([[1], [2, 3]], object)}, "Pickled objects are never loaded"),
        ({"x": np.zeros((2, 2, 2), int)}, "1 or 2 dimensions"),
        ({"x": np.arange(3), "y": np.arange(4)}, "the same rows"),
    ):
        np.savez(tmp_path / "data.npz", **{"y": np.zeros(2)} | arrays)
        with pytest.raises(BatchError, match=message):
            rows_of(one_feature(tmp_path, data="label='y'"), tmp_path / "data.npz")
