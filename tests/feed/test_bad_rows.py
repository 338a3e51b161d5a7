"""`on_bad_row = "skip"`: faults are planted among good rows, which must come out as they were."""

import json
import pickle
import random
import warnings

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import tpuinput
from tests.samples import config_of, example, one_feature, real_rows, tfrecord, written
from tpuinput import BatchError, SpecError
from tpuinput._parse.bad_rows import most_bad_rows
from tpuinput._sources import blocks

pytestmark = pytest.mark.filterwarnings("ignore:Skipped a bad row")

SKIP = 'on_bad_row = "skip"'
JOB = """
global_batch_size = 16
tpu = "v5p-8"
[tables]
t = { vocabulary_size = 1000, dim = 8 }
[features]
x = { table = "t" }
h = { table = "t", separator = "|", weights = "w", max_length = 3, padding_id = -1 }
word = { table = "t", parse = "hash" }
[data]
label = "y"
dense = ["d"]
sample_weight = "s"
keep = ["k"]
split_by = ["x"]
"""
ROWS, PLANTED = 40, (0, 17, 18, 39)
FORMATS = ("csv", "jsonl", "parquet", "arrow", "tfrecord", "table")
NAN, INF = float("nan"), float("inf")
# Each as the cells that it changes, with a word of its error. These keep the columns' types.
FAULTS = {
    "no label": ({"y": None}, "label is missing"),
    "a label of NaN": ({"y": NAN}, "label is missing"),
    "an infinite number": ({"d": [1.0, INF]}, "finite"),
    "a short vector": ({"d": [1.0, 2.0, 3.0]}, "holds 2 numbers"),
    "a negative weight": ({"s": -1.0}, "negative"),
    "an id past the table": ({"x": 1000}, "outside"),
    "a negative id": ({"h": [-2, 1]}, "outside"),
    "too many ids": ({"h": [1, 2, 3, 4], "w": [1.0] * 4}, "max_length"),
    "too few weights": ({"w": [1.0]}, "weight"),
    "a weight of NaN": ({"w": [1.0, NAN]}, "weight"),
    "a formula": ({"word": '="7"'}, "formula"),
    "all at once": ({"x": -5, "y": None, "w": [], "d": [INF]}, "outside|weights"),
}
UNTYPED_FAULTS = {
    "text for an id": ({"x": "abc"}, "'abc'|kind of list"),
    "text for a label": ({"y": "yes"}, "'yes'|kind of list"),
    "a fraction for an id": ({"x": 1.5}, "float|kind of list"),
}
TEXT_FAULTS = {
    "a null in a list": ({"h": [1, None]}, "null"),
    "a nested list": ({"h": [[1], [2]]}, "holds|nested"),
    "a mapping": ({"x": {"a": 1}}, "fields|mapping|not an integer"),
    "an id past 64 bits": ({"x": 2**70}, "64 bits"),
    "an id past int64": ({"x": 2**64 - 1}, "outside"),
}
BROKEN = [
    ("csv", b"1,2", "2 cells"),
    ("csv", b"1,2,3,4,5,6,7,8,9", "9 cells"),
    ("csv", b"x,h,w,word,y,d,s,k", "second header"),
    ("jsonl", b'{"x": 1, "h', "not a JSON object"),
    ("jsonl", b"null", "not a JSON object"),
    ("jsonl", b'{"x": 1,, "y": 2}', "not a JSON object"),
    ("tfrecord", tfrecord([b"\xff\xff\xff"]), "not a tf.train.Example"),
    ("tfrecord", tfrecord([example(x=[1])])[:-1] + b"?", "checksum"),
]


def good_row(n):
    row = {"x": n, "h": [n, n + 1], "w": [0.5, 2.0], "word": f"w{n}", "y": n % 2 * 1.0}
    return row | {"d": [n * 1.0, 0.5], "s": 2.0, "k": n + 1}


def planted(cells, places=PLANTED, rows=ROWS):
    """`cells` is the bytes of a whole row, or some cells to put in a good one."""
    bad = (lambda n: cells) if isinstance(cells, bytes) else (lambda n: good_row(n) | cells)
    return [bad(n) if n in places else good_row(n) for n in range(rows)]


def _line(row):
    texts = (x if isinstance(x, str) else "" if x is None else json.dumps(x) for x in row.values())
    return ",".join('"' + text.replace('"', '""') + '"' for text in texts).encode()


def _record(row):
    lists = {k: [] if x is None else x if isinstance(x, list) else [x] for k, x in row.items()}
    encoded = {k: [x.encode() if isinstance(x, str) else x for x in xs] for k, xs in lists.items()}
    encoded = {k: xs for k, xs in encoded.items() if xs}
    return tfrecord([example(**encoded)])


def stored(folder, format, rows):
    """The name tells nothing of the format."""
    path = folder / "data"
    if format in ("csv", "jsonl", "tfrecord"):
        encode = {"csv": _line, "jsonl": lambda x: json.dumps(x).encode(), "tfrecord": _record}
        end, head = b"\n" * (format != "tfrecord"), b"x,h,w,word,y,d,s,k\n" * (format == "csv")
        parts = (row if isinstance(row, bytes) else encode[format](row) for row in rows)
        return written(folder, head + b"".join(part + end for part in parts), "data")
    table = pa.Table.from_pylist(rows)
    if format == "parquet":
        parquet.write_table(table, path, row_group_size=17)
    elif format == "arrow":
        with pa.ipc.new_file(str(path), table.schema) as writer:
            writer.write_table(table, max_chunksize=9)
    return table if format == "table" else path


def cases():
    for format in FORMATS:
        faults = FAULTS | (UNTYPED_FAULTS if format in ("csv", "jsonl", "tfrecord") else {})
        for name, (cells, why) in (faults | (TEXT_FAULTS if format in FORMATS[:2] else {})).items():
            yield pytest.param(format, cells, why, id=f"{format}: {name}")
    for number, (format, row, why) in enumerate(BROKEN):
        yield pytest.param(format, row, why, id=f"{format}: broken {number}")


def read(config, files, size=16, **options):
    return tpuinput.read(config, files, per_host_batch_size=size, **options)


def xs(batches):
    return [row["x"][0] for row in real_rows(batches)]


@pytest.mark.parametrize(("format", "cells", "why"), list(cases()))
def test_a_bad_row_is_empty_and_masked_or_else_an_error(tmp_path, format, cells, why):
    files = stored(tmp_path, format, planted(cells))
    (batch,) = reader = read(config_of(tmp_path, JOB + SKIP), files, 48)
    good = [n < ROWS and n not in PLANTED for n in range(48)]

    def expected(key, empty):
        return [good_row(n)[key] if good[n] else empty for n in range(48)]

    assert batch["mask"].tolist() == good
    assert np.flatnonzero(batch["skipped"]).tolist() == list(PLANTED)
    assert batch["features"]["x"].tolist() == [[n] * good[n] for n in range(48)]
    assert batch["features"]["x"].values.dtype == np.int64
    assert batch["features"]["h"].tolist() == expected("h", [])
    assert batch["features"]["h"].weights.tolist() == [0.5, 2.0] * sum(good)
    assert list(map(len, batch["features"]["word"].tolist())) == good
    assert batch["dense"].tolist() == expected("d", [0, 0])
    assert batch["label"].tolist() == expected("y", 0)
    assert batch["sample_weight"].tolist() == expected("s", 0)
    assert [int(k or 0) for k in batch["keep"]["k"]] == expected("k", 0)
    assert not batch["split"][~batch["mask"]].any()
    assert reader.bad_rows == len(PLANTED)
    first = 1 + (format == "csv")
    assert [error.row for error in reader.bad_row_errors] == [first + n for n in PLANTED]
    for error in reader.bad_row_errors:
        with pytest.raises(BatchError, match=why) as raised:
            raise error
        assert "on_bad_row" not in str(raised.value)

    files = stored(tmp_path, format, planted(cells, [17]))
    with pytest.raises(BatchError, match=f'(?s)({why}).*on_bad_row = "skip" under \\[data\\]'):
        list(read(config_of(tmp_path, JOB), files))


@pytest.mark.parametrize("format", ["csv", "jsonl", "tfrecord"])
def test_the_same_rows_are_skipped_whatever_the_blocks_and_hosts(tmp_path, monkeypatch, format):
    choose = random.Random(0)
    kinds = [cells for cells, _ in (FAULTS | UNTYPED_FAULTS).values()]
    kinds += [row for one, row, _ in BROKEN if one == format]
    bad = {*choose.sample(range(300), 90), *range(100, 120)}
    rows = [planted(choose.choice(kinds), bad, n + 1)[n] for n in range(300)]
    config = config_of(tmp_path, f"{JOB}{SKIP}\nmax_bad_rows = 0.9")
    path = stored(tmp_path, format, rows)
    for piece, hosts, options in [(2**20, 1, {}), (700, 3, {}), (2000, 2, {"shuffle": True})]:
        monkeypatch.setattr(blocks, "PIECE_BYTES", piece)
        readers = [
            read(config, path, num_hosts=hosts, host_index=n, **options) for n in range(hosts)
        ]
        batches = list(map(list, readers))
        assert len(set(map(len, batches))) == 1
        assert sorted(x for one in batches for x in xs(one)) == sorted(set(range(300)) - bad)
        assert sum(reader.bad_rows for reader in readers) == len(bad)


def test_a_stopped_run_turns_skipping_on_and_resumes(tmp_path):
    path, seen = stored(tmp_path, "csv", planted({"y": None}, [25])), []
    reader = read(config_of(tmp_path, JOB), path, 4, shuffle=True, seed=1)
    with pytest.raises(BatchError, match="line 27") as raised:
        seen.extend(reader)
    assert SKIP in str(raised.value) and "Remove" not in str(raised.value) and seen
    resumed = read(config_of(tmp_path, JOB + SKIP), path, 4, shuffle=True, seed=1)
    resumed.set_state(reader.get_state())
    assert sorted(xs(seen) + xs(resumed)) == [n for n in range(ROWS) if n != 25]
    assert "skipped" not in seen[0]


def test_a_feed_packs_no_id_of_a_bad_row(tmp_path):
    config = config_of(tmp_path, JOB + SKIP)
    path = stored(tmp_path, "parquet", planted({"x": 5000}))
    plan = tpuinput.profile(config, path, config.plan()).plan
    with tpuinput.feed(config, path, plan, shuffle=False) as feed:
        for packed, plain in zip(feed, read(config, path), strict=True):
            expected = tpuinput.pack(plan, plain["features"], mask=plain["mask"])
            np.testing.assert_equal(packed["skipped"], plain["skipped"])
            np.testing.assert_equal(packed["mask"], plain["mask"])
            tables = {"t": np.arange(8000, dtype=np.float32).reshape(1000, 8)}
            found = (tpuinput.lookup(plan, one, tables) for one in (packed["packed"], expected))
            np.testing.assert_equal(*found)
        assert feed.stats.bad_rows == len(PLANTED)


def test_the_first_few_are_shown_once(tmp_path):
    path = stored(tmp_path, "csv", planted({"y": None}, range(3, 11)))
    with warnings.catch_warnings(record=True, action="always") as shown:
        list(reader := read(config_of(tmp_path, JOB + SKIP), path, 4))
    assert reader.bad_rows == 8 and len(shown) == len(reader.bad_row_errors) == 5
    assert all(f"line {n + 5}," in str(one.message) for n, one in enumerate(shown))
    assert all(error.__traceback__ is None for error in reader.bad_row_errors)


@pytest.mark.parametrize(
    ("share", "rows", "most"),
    [
        *[(None, 1, 0), (None, 2, 1), (None, 7, 3), (None, 500, 10), (None, 123_456, 123)],
        *[(0, 1000, 0), (0.001, 999, 0), (0.29, 100, 29), (0.07, 100, 7), (1, 5, 5)],
    ],
)
def test_the_rows_that_may_be_bad(tmp_path, share, rows, most):
    config = one_feature(tmp_path, data="" if share is None else f"max_bad_rows = {share}")
    assert most_bad_rows(config.data, rows) == most


def test_the_share_is_of_the_whole_epoch(tmp_path):
    config = config_of(tmp_path, f"{JOB}{SKIP}\nmax_bad_rows = 0.1")
    assert len(xs(read(config, stored(tmp_path, "csv", planted({"y": None}, range(4))), 4))) == 36
    with pytest.raises(BatchError, match=r"(?s)5 so far.*0\.1 allows 4 of the 40 rows.*line 2,"):
        list(read(config, stored(tmp_path, "csv", planted({"y": None}, range(5))), 4))


@pytest.mark.parametrize("line", ["z{},1", "{},", "{}", "-1{},1"])
def test_many_bad_rows_cost_a_few_parses(tmp_path, monkeypatch, line):
    """Counting the errors that are worded stands in for a clock."""
    worded, error = [], BatchError.__init__
    monkeypatch.setattr(BatchError, "__init__", lambda *a, **k: worded.append(1) or error(*a, **k))
    path = written(tmp_path, "x,y\n" + "".join(f"{line.format(n % 999)}\n" for n in range(20_000)))
    with pytest.raises(BatchError, match="Too many rows are bad"):
        next(read(one_feature(tmp_path, data=f"label = 'y'\ndelimiter = ','\n{SKIP}"), path, 64))
    assert len(worded) < 200


def test_all_the_rows_of_a_bad_batched_record_are_skipped(tmp_path):
    config = one_feature(tmp_path, data=f"label = 'y'\nbatched_records = true\n{SKIP}")
    records = [tfrecord([example(x=[n, n + 1, n + 2], y=[0, 1, 0])]) for n in range(0, 24, 3)]
    records[0] = records[0][:-1] + b"?"
    records[2] = tfrecord([example(x=[6, 7], y=[0, 1, 0])])
    records[4] = tfrecord([example(x=[12, -1, 14], y=[0, 1, 0])])
    path, good = written(tmp_path, b"".join(records)), [3, 4, 5, 9, 10, 11, 12, 14, *range(15, 24)]
    assert xs(reader := read(config, path, 4)) == good and reader.bad_rows == 7
    config = one_feature(
        tmp_path, data=f"label = 'y'\nbatched_records = true\n{SKIP}\nmax_bad_rows = 1"
    )
    assert [
        x for n in range(5) for x in xs(read(config, path, 5, num_hosts=5, host_index=n))
    ] == good


@pytest.mark.parametrize(
    ("feature", "content", "why"),
    [
        ("", "z,y\n1,1\n", "no column"),
        ("", "x,y\n1,1\n2", "truncated"),
        ("", 'x,y\n1,1\n"2,1\n3,1\n', "none closes"),
        ("", "x,y\n1,1\ny,x\n0,2\n", "second header"),
        ("", "x,y,z\n1,1,a\n1,1,a\\,b\n", "backslash_escapes"),
        ("parse = 'hash'", "x,y\na,1\n260.0,1\n", "hash_floats"),
        ("", '{"x": 1, "y": 1}\n{"x": 1, "y"', "truncated"),
        ("", '{"x": 1, "y": 1}\n{"x": 1, "Y": 1}\n', "in place of"),
        ("", tfrecord([example(x=[1], y=[1])] * 3)[:-1], "ends inside"),
        ("", tfrecord([b"\xff"] * 3), "not a tf.train.Example"),
        ("", pa.table({"x": [{"a": 1}], "y": [1]}), "fields"),
    ],
    ids=range(11),
)
@pytest.mark.parametrize("setting", ["", f"{SKIP}\nmax_bad_rows = 1"], ids=["error", "skip"])
def test_a_fault_of_the_file_or_the_config_is_never_skipped(
    tmp_path, feature, content, why, setting
):
    files = content if isinstance(content, pa.Table) else written(tmp_path, content)
    with pytest.raises(BatchError, match=why) as raised:
        list(read(one_feature(tmp_path, feature, f"label = 'y'\n{setting}"), files))
    assert "on_bad_row" not in str(raised.value)


@pytest.mark.parametrize("setting", ["", SKIP])
def test_a_request_is_never_skipped(tmp_path, setting):
    parse = pickle.loads(pickle.dumps(tpuinput.parse(one_feature(tmp_path, data=setting))))
    assert "skipped" not in parse({"x": ["1"]})
    with pytest.raises(BatchError, match="abc") as raised:
        parse({"x": ["1", "abc"]})
    assert "on_bad_row" not in str(raised.value)


@pytest.mark.parametrize(
    "line",
    ["on_bad_row = 'ignore'", *(f"max_bad_rows = {x}" for x in (10, -0.1, "nan", "true", "'1%'"))],
)
def test_a_wrong_setting_is_refused(tmp_path, line):
    with pytest.raises(SpecError, match=line.split()[0]):
        one_feature(tmp_path, data=line)
