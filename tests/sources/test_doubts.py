"""Files and folders that were once misread in silence, or refused with advice that failed."""

import gzip
import re
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import feather, parquet

import tpuinput
from tests.parse.test_words import SIZE, hashed
from tests.samples import (
    CONFIGS,
    _field,
    config_of,
    example,
    one_feature,
    rows_of,
    tfrecord,
    written,
    xs_of,
)
from tpuinput import BatchError, SpecError

HASH = "parse='hash'\n"


def test_a_first_row_of_words_that_name_types_is_a_row(tmp_path):
    path = written(tmp_path, "x,b\nlong,text\nshort,image\nlong,video\n")
    assert xs_of(one_feature(tmp_path, HASH, size=SIZE), path) == list(
        map(hashed, ["long", "short", "long"])
    )


def test_a_row_of_types_above_numbers_gets_advice_that_works(tmp_path):
    path = written(tmp_path, "x,y\nint,text\n4,a\n")
    with pytest.raises(BatchError, match=r"line 2.*set skip_lines .* under columns"):
        xs_of(one_feature(tmp_path), path)
    assert xs_of(one_feature(tmp_path, data="skip_lines=2\ncolumns=['x', 'y']"), path) == [[4]]


@pytest.mark.parametrize("text", ["1,2\n3,4\nx,y\n5,6\n", "a,b\nc,d\nx,y\n5,6\n", "1\n3\nx\n5\n"])
def test_rows_above_a_header_are_no_title(tmp_path, text):
    with pytest.raises(BatchError, match=r"above its header.*skip_lines"):
        xs_of(one_feature(tmp_path), written(tmp_path, text))
    assert xs_of(one_feature(tmp_path, data="skip_lines=2"), written(tmp_path, text)) == [[5]]


@pytest.mark.parametrize(("had", "wanted"), [("f_11", "f_1_1"), ("user_id", "userid")])
def test_one_column_does_not_stand_for_two(tmp_path, had, wanted):
    features = "".join(f"features.{name}.table='t'\n" for name in (had, wanted))
    config = config_of(tmp_path, "tables.t={vocabulary_size=9, dim=1}\n" + features)
    with pytest.raises(BatchError, match=f'no column "{wanted}"'):
        rows_of(config, written(tmp_path, f"{had},y\n1,2\n"))


def test_only_the_path_that_was_given_names_columns(tmp_path, monkeypatch):
    (folder := tmp_path / "x=7" / "job").mkdir(parents=True)
    config, _ = one_feature(tmp_path), written(folder, "y,z\n1,2\n")
    monkeypatch.chdir(folder)
    for path in ("data.csv", ".", "*.csv", "../job/data.csv"):
        with pytest.raises(BatchError, match='no column "x"'):
            xs_of(config, path)
    assert xs_of(config, "../../x=7/job") == xs_of(config, folder) == [[7]]


def test_stray_quotes_between_commas_do_not_swallow_rows(tmp_path):
    path = written(tmp_path, 'x,t,y\n1,a,0\n2,"Weird Al,1\n3,b,0\n4,c,1\n5,12 inch",0\n')
    with pytest.raises(BatchError, match=r"line 3: .*quoting = false"):
        xs_of(one_feature(tmp_path), path)
    assert xs_of(one_feature(tmp_path, data="quoting=false"), path) == [[1], [2], [3], [4], [5]]
    assert xs_of(one_feature(tmp_path, data="quoting=true"), path) == [[1], [2]]
    review = written(tmp_path, 'x,t,y\n1,"Good,\nfast, cheap",0\n')
    assert xs_of(one_feature(tmp_path), review) == [[1]]


@pytest.mark.parametrize("delimiter", "\t,")
def test_quotes_before_more_text_belong_to_the_cell(tmp_path, delimiter):
    path = written(tmp_path, 'x,y\n"Best" of,1\n"Best of" ,1\n'.replace(",", delimiter))
    assert xs_of(one_feature(tmp_path, HASH, size=SIZE), path) == [
        hashed('"Best" of'),
        hashed("Best of"),
    ]


def test_criteo_text_that_is_cut_inside_its_last_line(tmp_path):
    line = "\t".join(["1"] * 14 + ["5327e675"] * 26) + "\n"
    config, cut = CONFIGS / "criteo.toml", (line * 2)[: len(line) + 31]
    with pytest.raises(BatchError, match="line 2: the last line is short and has no newline"):
        rows_of(config, written(tmp_path, cut))
    assert len(rows_of(config, written(tmp_path, cut + "\n"))) == 2
    assert len(rows_of(config, written(tmp_path, (line * 2)[:-1]))) == 2


@pytest.mark.parametrize("link", ["current", "latest"])
def test_a_link_in_a_folder_adds_no_rows(tmp_path, link):
    (day := tmp_path / "log" / "day=1").mkdir(parents=True)
    written(day, "x\n4\n")
    (tmp_path / "log" / link).symlink_to("day=1")
    config = one_feature(tmp_path, "column=['x', 'day']")
    assert xs_of(config, tmp_path / "log") == xs_of(config, tmp_path / "log/*/*.csv") == [[4, 1]]


def test_a_file_beside_its_compressed_copy(tmp_path):
    (folder := tmp_path / "log").mkdir()
    both = written(folder, "x\n4\n", "a.csv"), written(folder, gzip.compress(b"x\n4\n"), "a.csv.gz")
    with pytest.raises(SpecError, match=r"a\.csv and \S+a\.csv\.gz seem to hold the same rows"):
        xs_of(one_feature(tmp_path), folder)
    assert xs_of(one_feature(tmp_path), folder / "*.csv") == [[4]]
    assert xs_of(one_feature(tmp_path), both) == [[4], [4]]


def test_files_have_no_weights(tmp_path):
    config = one_feature(tmp_path)
    with pytest.raises(SpecError, match="files have no weights"):
        tpuinput.feed(config, {"day1": 0.8, "day2": 0.2}, config.plan("v3-8"))


@pytest.mark.parametrize("pattern", ["", "/*.csv"])
def test_hidden_files_are_named(tmp_path, pattern):
    (folder := tmp_path / "log").mkdir()
    path = written(folder, "x\n4\n", "_part-0.csv")
    with pytest.raises(SpecError, match=r'skipped as hidden: "_part-0\.csv"'):
        xs_of(one_feature(tmp_path), f"{folder}{pattern}")
    assert xs_of(one_feature(tmp_path), path) == [[4]]


@pytest.mark.parametrize("parts", [[""], ["a", "b"]])
def test_a_folder_of_hugging_face_gets_a_pattern_that_matches_it(tmp_path, monkeypatch, parts):
    monkeypatch.chdir(tmp_path)
    for part in parts:
        (folder := tmp_path / "data" / part).mkdir(parents=True)
        feather.write_feather(pa.table({"x": [1, 2]}), folder / "data-00000-of-00001.arrow")
        for name in ("state.json", "dataset_info.json"):
            written(folder, '{\n  "description": ""\n}', name)
    with pytest.raises(SpecError, match=r"dataset_info\.json") as caught:
        xs_of(one_feature(tmp_path), "data")
    pattern = re.search(r"such as (\S+)\.$", str(caught.value))[1]
    assert xs_of(one_feature(tmp_path), pattern) == [[1], [2]] * len(parts)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (b'{"y": 1, "x": [4]}\n', b'{"y": 2}\n'),
        (b"y,x\n1,4\n", b"y,z\n2,3\n"),
        (tfrecord([example(y=[1], x=[4])]), tfrecord([example(y=[2])])),
    ],
    ids=["jsonl", "csv", "tfrecord"],
)
def test_a_part_with_no_such_column_names_the_setting(tmp_path, first, second):
    paths = [written(tmp_path, first, "part-0"), written(tmp_path, second, "part-1")]
    with pytest.raises(BatchError, match=r'part-1 has no column "x".*optional'):
        xs_of(one_feature(tmp_path, data="label='y'"), paths)
    assert xs_of(one_feature(tmp_path, data="label='y'\noptional=['x']"), paths) == [[4], []]


def test_an_optional_key_may_first_come_late(tmp_path, small_blocks):
    config = one_feature(tmp_path, data="label='y'\noptional=['x']")
    for content in (
        b'{"y": 1}\n' * 9 + b'{"y": 1, "x": 4}\n',
        tfrecord([example(y=[1])] * 9 + [example(y=[1], x=[4])]),
    ):
        assert xs_of(config, written(tmp_path, content)) == [[]] * 9 + [[4]]


@pytest.mark.parametrize("before", [1, 100])
def test_a_key_that_changes_its_case(tmp_path, before):
    lines = b'{"x": 1}\n' * before + b'{"X": 2}\n'
    for content in (lines, tfrecord([example(x=[1])] * before + [example(X=[2])])):
        with pytest.raises(BatchError, match=f' {before + 1} has "X" in place of "x"'):
            xs_of(one_feature(tmp_path), written(tmp_path, content))


def test_slot_value_text_is_named(tmp_path):
    path = written(
        tmp_path, "click:0 dense_feature:0.5 1:737 2:210\nclick:1 dense_feature:0.2 1:715\n"
    )
    with pytest.raises(BatchError, match="libsvm") as caught:
        xs_of(one_feature(tmp_path), path)
    assert "columns =" not in str(caught.value)


def test_a_list_of_examples_is_no_example(tmp_path):
    message = _field(1, example(x=[3])) + _field(1, example(x=[4])) + _field(2, example(q=[1]))
    with pytest.raises(BatchError, match=r"not a tf\.train\.Example or SequenceExample") as caught:
        xs_of(one_feature(tmp_path), written(tmp_path, tfrecord([message])))
    assert str(caught.value).isprintable()


def bomb(kind):
    if kind == "list":
        ids = pa.ListArray.from_arrays([0, 40_000_000], np.zeros(40_000_000, np.int8))
        return pa.table({"x": ids})
    word, rows = ("a" * 2**22, 1000) if kind == "word" else ("a" * 2**25, 2)
    return pa.table(
        {"x": pa.DictionaryArray.from_arrays(np.int8([0] * 9 + [1] * rows), ["b", word])}
    )


def test_tiny_parquet_files_that_expand_are_refused_in_little_memory(tmp_path):
    limits = {"list": "at most 8,388,608 values", "word": "256 MiB", "cell": "at most 16 MiB"}
    options = {"compression": "zstd", "store_schema": False, "write_statistics": False}
    for kind in limits:
        parquet.write_table(bomb(kind), tmp_path / kind, **options)
        assert (tmp_path / kind).stat().st_size < 2000
    one_feature(tmp_path, HASH)
    code = (
        "import sys, tpuinput\n"
        "for path in sys.argv[1:]:\n"
        "    try: list(tpuinput.read('config.toml', path, per_host_batch_size=4096))\n"
        "    except tpuinput.BatchError as error: print(error)\n"
        "print(open('/proc/self/status').read())"
    )
    said = subprocess.check_output([sys.executable, "-c", code, *limits], text=True, cwd=tmp_path)
    for line, limit in zip(said.splitlines(), limits.values(), strict=False):
        assert limit in line
    assert int(re.search(r"VmHWM:\s*(\d+)", said)[1]) < 700_000


@pytest.mark.parametrize("end", [b"\n", b"\r\n", b"\r"])
def test_many_blank_lines_are_counted_as_an_editor_does(tmp_path, end):
    path = written(tmp_path, gzip.compress(b"x,y\n1,2\n" + end * 2**22 + b"oops,2\n"))
    with pytest.raises(BatchError, match=f"line {2**22 + 3},"):
        xs_of(one_feature(tmp_path), path)
