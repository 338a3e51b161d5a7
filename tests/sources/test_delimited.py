import bz2
import csv
import gzip
import io

import farmhash
import pyarrow as pa
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from tests.samples import (
    SHOP,
    SHOP_HEADER,
    SHOP_ROWS,
    config_of,
    one_feature,
    rows_of,
    written,
    xs_of,
)
from tpuinput import BatchError, read
from tpuinput._sources import blocks
from tpuinput._sources.text.dialect import SAMPLE_LINES

pytestmark = pytest.mark.usefixtures("small_blocks")


def bucket(word, size=5000):
    return farmhash.fingerprint64(word) % size


EXPECTED = [
    {
        "label": float(label),
        "user": [int(user)] if user else [],
        "tags": [bucket(tag) for tag in tags.split("|") if tag],
        "dense": [float(age or 0)],
    }
    for label, user, _, tags, age in SHOP_ROWS
] * 50


def saved(header=SHOP_HEADER, rows=SHOP_ROWS * 50, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows([header] * bool(header) + rows)
    return text.getvalue()


def joined(delimiter, header):
    rows = [[cell.replace(",", "") for cell in row] for row in SHOP_ROWS * 50]
    return "".join(delimiter.join(row) + "\n" for row in [header] * bool(header) + rows)


SPELLINGS = {
    "clean": saved,
    "semicolons": lambda header: saved(header, delimiter=";"),
    "tabs": lambda header: saved(header, delimiter="\t"),
    "tabs, stripped": lambda header: saved(header, delimiter="\t").replace("\t\t\n", "\n"),
    "double colons": lambda header: joined("::", header),
    "spaces after commas": lambda header: joined(", ", header),
    "spaces around commas": lambda header: joined(" , ", header),
    "all quoted": lambda header: saved(header, quoting=csv.QUOTE_ALL),
    "line break in a cell": lambda header: saved(header).replace("a, b", "a,\r\n\nb"),
    "crlf": lambda header: saved(header, lineterminator="\r\n"),
    "cr": lambda header: saved(header, lineterminator="\r"),
    "no last line end": lambda header: saved(header)[:-1],
    "trailing delimiters": lambda header: saved(header, lineterminator=",\n"),
    "blank lines": lambda header: "\n \n" + saved(header, lineterminator="\n\n") + " \n",
    "rows of empty cells": lambda header: saved(header, lineterminator="\n,,,,\n"),
    "whole numbers as floats": lambda header: saved(header).replace(",999,", ",999.0,"),
    "bom": lambda header: saved(header).encode("utf-8-sig"),
    "latin-1": lambda header: saved(header).encode("latin-1"),
    "utf-16": lambda header: saved(header, delimiter="\t").encode("utf-16"),
    "utf-16 without bom": lambda header: saved(header).encode("utf-16-be"),
    "gzip": lambda header: gzip.compress(saved(header).encode()),
    "gzip in two parts": lambda header: b"".join(
        gzip.compress(part) for part in saved(header).encode().partition(b"tea")
    ),
    "bzip2": lambda header: bz2.compress(saved(header).encode()),
    "zstd": lambda header: pa.compress(saved(header).encode(), "zstd", asbytes=True),
}
HEADERS = {
    "title": "Shop export, May\nlabel\n\n" + saved(),
    "title from a spreadsheet": "Shop export,,,,\n,,,,\n" + saved(),
    "sep line": "sep=;\n" + saved(delimiter=";"),
    "case and spaces": saved([" Label", "USER_ID ", "Note", "Tags", "AGE"]),
    "wrapped name": saved(["label", "user\r\nid", "a\n\nnote", "tags", "age"]),
    "comment mark": "# " + saved(),
    "other order": saved(SHOP_HEADER[::-1], [row[::-1] for row in SHOP_ROWS * 50]),
    "index column": saved(["", *SHOP_HEADER], [["3", *row] for row in SHOP_ROWS * 50]),
}
LISTED = SHOP + f"columns = {SHOP_HEADER}\n"


@pytest.mark.parametrize("header", [SHOP_HEADER, None], ids=["header", "no header"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_file_as_people_save_it_reads_as_a_clean_one(tmp_path, monkeypatch, spelling, header):
    if not header:  # With a header, the same rows are read in tiny pieces.
        monkeypatch.setattr(blocks, "PIECE_BYTES", 997)
    config = config_of(tmp_path, SHOP if header else LISTED)
    path = written(tmp_path, SPELLINGS[spelling](header))
    assert rows_of(config, path, 64, num_threads=1) == EXPECTED
    assert read(config, path, per_host_batch_size=1).num_rows == len(EXPECTED)


@pytest.mark.parametrize("text", [SHOP, LISTED], ids=["columns unlisted", "columns listed"])
@pytest.mark.parametrize("spelling", HEADERS)
def test_the_header_is_found(tmp_path, monkeypatch, spelling, text):
    if text == LISTED:  # The other case reads the same file in tiny pieces.
        monkeypatch.setattr(blocks, "PIECE_BYTES", 997)
    assert rows_of(config_of(tmp_path, text), written(tmp_path, HEADERS[spelling]), 64) == EXPECTED


@pytest.mark.parametrize(
    ("data", "text", "message", "key", "ids"),
    [
        ("", "x,y\n1,2\n3\n", "line 3: 1 cell, but the header has 2", "short_lines='pad'", [1, 3]),
        ("", "x\n1\n\n3\n", "line 3: .* blank line", "empty_lines='keep'", [1, None, 3]),
        ("", 'x,y\n1,"a\n2,b\n', "line 2: a quote opens", "quoting=false", [1, 2]),
        ("", 'x,y\n1,"a\n2,"b\n', "line 2: a quote opens", "quoting=false", [1, 2]),
        ("", "x,y\nNA,1\n", "line 2, column \"x\", cell 'NA'", "missing=['NA']", [None]),
        ("", "x~y\n1~2\n", 'no column "x"', "delimiter='~'", [1]),
        ("", "1,2\n", 'no column "x"', "columns=['x','y']", [1]),
        ("label='y'", "x;y\n1;2,5\n", "'2,5' is not a number", "decimal=','", [1]),
        ("columns=['y','x']", "1,5;2\n", "both ',' and ';'", "delimiter=';'", [2]),
        ("columns=['x','y']", "Sales\n1,2\n", "line 1: 1 cell", "skip_lines=1", [1]),
        ("columns=['y','x']", "Sales\n1\t2\n", "could be a title", "skip_lines=1", [2]),
        ("columns=['x','y']", "id,n\n1,2\n", "line 1, .*'id'", "skip_lines=1", [1]),
    ],
)
def test_an_ambiguous_file_names_the_key_that_settles_it(tmp_path, data, text, message, key, ids):
    path = written(tmp_path, text)
    with pytest.raises(BatchError, match=f"data.csv.*{message}.*{key.partition('=')[0]}"):
        rows_of(one_feature(tmp_path, data=data), path)
    settled = one_feature(tmp_path, data=f"{data}\n{key}")
    assert xs_of(settled, path) == [[] if one is None else [one] for one in ids]


@pytest.mark.parametrize("title", ["Shop export,,,,\n,,,,\n", "# Exported: May\n# 2\n", "sep=,\n"])
def test_a_title_above_labelled_rows_needs_no_header(tmp_path, title):
    path = written(tmp_path, title + saved(None))
    assert rows_of(config_of(tmp_path, LISTED), path, 64) == EXPECTED


def test_integers_saved_as_floats_are_not_hashed_unasked(tmp_path):
    path = written(tmp_path, "x,y\n260.0,a\n,b\n7.0,c\n")
    with pytest.raises(BatchError, match=r"line 2.*'260\.0'.*hash_floats"):
        rows_of(one_feature(tmp_path, "parse='hash'"), path)
    for choice, word in [("as_integers", "260"), ("as_written", "260.0")]:
        config = one_feature(tmp_path, "parse='hash'", f"hash_floats='{choice}'")
        assert xs_of(config, path)[0] == [bucket(word, 1000)]


def test_without_a_label_a_line_of_empty_cells_is_a_row(tmp_path):
    assert xs_of(one_feature(tmp_path), written(tmp_path, "x,y\n1,2\n,\n\n")) == [[1], []]


def test_columns_may_be_lined_up_with_spaces(tmp_path):
    path = written(tmp_path, "  y    x\n  1  200 \n 30    4\n")
    assert xs_of(one_feature(tmp_path), path) == [[200], [4]]


def test_a_named_encoding_is_used_and_checked(tmp_path):
    path = written(tmp_path, "x,y\na,1\n東京,2\n".encode("shift_jis"))
    config = one_feature(tmp_path, "parse='hash'", "encoding='shift_jis'")
    assert xs_of(config, path)[1] == [bucket("東京", 1000)]
    with pytest.raises(BatchError, match="line 3: this is not utf-8"):
        rows_of(one_feature(tmp_path, "parse='hash'", "encoding='utf-8'"), path)


def test_an_error_counts_lines_as_an_editor_does(tmp_path):
    text = "title\r\n\r\nx,y\r\n" + '1,"a\r\nb"\r\n\r\n' * 100 + "oops,c\r\n"
    with pytest.raises(BatchError, match="line 304, column \"x\", cell 'oops'"):
        rows_of(one_feature(tmp_path), written(tmp_path, text))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("x,y\n1,2\n1,2,3\n", "line 3: 3 cells, but the header has 2.*Put quotes"),
        ("x,y\n1,2\nx,y\n", "line 3.*second header"),
        ("x,x\n1,2\n", '2 columns that could be "x"'),
        ("xs,name\n1,2\n", 'no column "x", for feature "x". The nearest names are "xs"'),
        ("x,y\n", "no rows"),
        ("", "no rows"),
        ("\n" * 999, "no rows"),
        ("\n" * 999 + "x,y\n1,2\n", "too many blank lines"),
        (b"PK\x03\x04abc", "zip archive"),
        (bytes(100), "is not text"),
        ("x\n12\n".encode("utf-16")[:-1], "truncated"),
    ],
    ids=lambda value: repr(value[:12]),
)
def test_a_bad_file_is_refused(tmp_path, content, message):
    with pytest.raises(BatchError, match=message):
        rows_of(one_feature(tmp_path), written(tmp_path, content))


def test_a_very_long_number_is_refused(tmp_path, monkeypatch):
    monkeypatch.undo()
    with pytest.raises(BatchError, match="is not an integer"):
        rows_of(one_feature(tmp_path), written(tmp_path, "x,y\n1." + "1" * 10**5 + "z,2\n"))


@pytest.mark.parametrize("start", ["", "x,y\n" + "1,2\n" * 200, 'x,y\n1,"'], ids=len)
def test_a_line_past_the_limit_is_refused(tmp_path, start, monkeypatch):
    monkeypatch.undo()
    with pytest.raises(BatchError, match="at most 16 MiB"):
        rows_of(one_feature(tmp_path), written(tmp_path, start + "1" * 20 * 2**20))


def test_a_long_line_within_the_limit_is_read(tmp_path, monkeypatch):
    monkeypatch.undo()
    path = written(tmp_path, "x,y\n" + "123 " * 2**20 + ",1\n4,2\n")
    (batch,) = read(one_feature(tmp_path, "separator=' '"), path, per_host_batch_size=2)
    assert batch["features"]["x"].offsets.tolist() == [0, 2**20, 2**20 + 1]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.lists(st.text('ab,;\t"\r\n é', max_size=6), min_size=3, max_size=3), min_size=1),
    st.sampled_from(",;\t"),
    st.sampled_from(["\n", "\r\n"]),
)
@example([["", "", "\r\t\t\t"]], "\t", "\n")
def test_whatever_the_csv_module_writes_is_read_back(tmp_path, rows, delimiter, line_end):
    # The filler takes the rows past the sample, to where blocks cut them anywhere.
    rows = [["1", "z", "z", "z"]] * SAMPLE_LINES + [["1", *row] for row in rows]
    text = saved(list("yaxb"), rows, delimiter=delimiter, lineterminator="\r\n")
    text = text.replace("z\r\n", "z" + line_end)
    config = one_feature(tmp_path, "parse='hash'", "strip_spaces=false", size=2**31 - 1)
    expected = [[bucket(row[2], 2**31 - 1)] if row[2] else [] for row in rows]
    try:
        found = xs_of(config, written(tmp_path, text), size=256)
    except BatchError as error:  # A cell that holds a whole row's delimiters is ambiguous.
        if "quoting = true if this is one cell" not in str(error):
            raise
        config = one_feature(
            tmp_path, "parse='hash'", "strip_spaces=false\nquoting=true", 2**31 - 1
        )
        found = xs_of(config, written(tmp_path, text), size=256)
    assert found == expected


def test_stray_quotes_between_tabs_do_not_swallow_rows(tmp_path):
    path = written(tmp_path, 'x\ty\n1\t"a\nb"\n2\t"Big\n3\tz\n4\t12"\n5\tq\n')
    with pytest.raises(BatchError, match=r"line 4: .*quoting = false"):
        xs_of(one_feature(tmp_path), path)
    assert xs_of(one_feature(tmp_path, "", "quoting=true"), path) == [[1], [2], [5]]
    path = written(tmp_path, 'x\ty\n2\t"Big\n3\tz\n4\t12"\n')
    assert xs_of(one_feature(tmp_path, "", "quoting=false"), path) == [[2], [3], [4]]
