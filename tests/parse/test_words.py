"""Nothing but a word is hashed, and a word has one id however it was written."""

import csv
import io
import json

import farmhash
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

import tpuinput
from tests.parse.test_ids import column, parsed
from tests.samples import one_feature, written, xs_of
from tpuinput import BatchError
from tpuinput._config.model import Data

SIZE = 1_000_003


def hashed(*words, size=SIZE):
    return [farmhash.fingerprint64(word) % size for word in words]


def words_in(folder, cells, feature="", data=""):
    csv.writer(text := io.StringIO()).writerows([("y", "x"), *((1, cell) for cell in cells)])
    config = one_feature(folder, f"parse='hash'\n{feature}", data, SIZE)
    return xs_of(config, written(folder, text.getvalue()))


NUMBERS = list(range(10001, 10031))
NUMBER_LISTS = [
    *(write(NUMBERS) for write in (str, json.dumps, lambda x: str(tuple(x)))),
    *(write(np.int32(NUMBERS)) for write in (str, repr, lambda x: str(list(x)))),
    "{" + ",".join(map(str, NUMBERS)) + "}",
    f"WrappedArray({str(NUMBERS)[1:-1]})",
    f"tensor({NUMBERS})",
    f" {NUMBERS} ",
]


@pytest.mark.parametrize("separator", [",", " ", "|"])
@pytest.mark.parametrize("cell", NUMBER_LISTS)
def test_a_list_of_numbers_has_the_same_items_hashed_or_not(cell, separator):
    assert parsed([cell], "int", separator) == [NUMBERS]
    assert parsed([cell], "hash", separator) == [hashed(*map(str, NUMBERS), size=99)]


@given(
    st.lists(
        st.text(st.characters(codec="utf-8", exclude_characters="\0|.+:="), min_size=1),
        min_size=2,
        max_size=4,
    )
)
def test_words_come_back_as_python_numpy_and_json_wrote_them(words):
    writers = (str, json.dumps, lambda x: str(tuple(x)), lambda x: str([w.encode() for w in x]))
    numpy = (str, repr, lambda x: str(list(x)))
    cells = [write(words) for write in writers] + [write(np.array(words)) for write in numpy]
    as_written = Data(strip_spaces=False, hash_booleans="as_written")
    assert parsed(cells, "hash", "|", as_written) == [hashed(*words, size=99)] * len(cells)


@pytest.mark.parametrize(
    "cell", ["[New York, Up]", '{"New York",Up}', "WrappedArray(New York, Up)"]
)
def test_spark_and_postgres_lists_are_read_once_the_advice_is_followed(tmp_path, cell):
    for feature in ("", "separator=' '"):
        with pytest.raises(BatchError, match=r'line 2.*this is a list.*separator = ","'):
            words_in(tmp_path, [cell], feature)
    assert words_in(tmp_path, [cell], "separator=','") == [hashed("New York", "Up")]
    assert words_in(tmp_path, [cell], "lists=false") == [hashed(cell)]


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        (str(np.arange(1500)), "NumPy shortened"),
        (str(np.array(["a"] * 1500)), "NumPy shortened"),
        ("['a', None]", "holds a null"),
        ("{a,NULL}", "holds a null"),
        ("[[1, 2], [3]]", "nested list"),
        ("[('a', 1), ('b', 2)]", "nested list"),
        ("[Row(a=1), Row(a=2)]", "nested list"),
        ("(9,[1,3],[1.0,2.0])", "nested list"),
        ("{'a': 1}", "a mapping"),
        ("{a -> 1}", "a mapping"),
        ("['a', 'b]", "quotes or escapes are broken"),
        ("3:0.5,4:1.5", "id:weight"),
        ('="007"', "spreadsheet's formula"),
        ("0 1\n1 2\ndtype: int64", "pandas Series"),
    ],
)
def test_what_is_no_flat_list_is_refused_by_name(tmp_path, cell, message):
    with pytest.raises(BatchError, match=f"line 2.*{message}"):
        words_in(tmp_path, [cell], "separator=','")


@pytest.mark.parametrize(
    ("separator", "cell"),
    [
        ("|", "(no genres listed)"),
        (" ", "[CLS] a [SEP]"),
        (" ", "[UNK]"),
        ("", "[REC]"),
        ("", "Toy Story (1995)"),
        ("", "(500) Days of Summer (2009)"),
        ("", "{3F2504E0-4F89-11D3-9A0C-0305E82C3301}"),
        ("", "12:30"),
        ("|", "None|nan"),
    ],
)
def test_words_in_brackets_stay_words(tmp_path, separator, cell):
    expected = hashed(*(cell.split(separator) if separator else [cell]))
    assert words_in(tmp_path, [cell], f"separator='{separator}'" * bool(separator)) == [expected]


@pytest.mark.parametrize("text", ["100000.0", "100000.", "1e+05", "1.000000000000000000e+05"])
def test_a_float_anywhere_among_hashed_integers_is_asked_about(tmp_path, text, small_blocks):
    cells = ["7"] * 300 + [text]
    with pytest.raises(BatchError, match=r"line 302.*hash_floats"):
        words_in(tmp_path, cells)
    with pytest.raises(BatchError, match=r"row 2.*hash_floats"):
        xs_of(one_feature(tmp_path, "parse='hash'"), column(tmp_path, ["7", text]))
    assert words_in(tmp_path, cells, data="hash_floats='as_integers'")[-1] == hashed("100000")
    assert words_in(tmp_path, cells, data="hash_floats='as_written'")[-1] == hashed(text)


def test_ratings_are_no_integers_and_a_rounded_id_is_no_id(tmp_path, small_blocks):
    cells = ["3.5"] + ["4.0"] * 300
    with pytest.raises(BatchError, match=r'line 3.*"as_written"'):
        words_in(tmp_path, cells)
    assert words_in(tmp_path, cells, data="hash_floats='as_written'") == list(map(hashed, cells))
    with pytest.raises(BatchError, match="has lost digits"):
        words_in(tmp_path, ["1.23457E+11"], data="hash_floats='as_integers'")


@pytest.mark.parametrize(
    ("text", "word"),
    [
        ('x,y\n"say \\"hi\\"",1\n', 'say "hi"'),
        ('x,y\n"a \\"b\\", c",1\n', 'a "b", c'),
        ('x,y\n"12\\"",1\n"c",2\n', '12"'),
        ("x,y\na\\,b\\\\,1\n", "a,b\\"),
    ],
)
def test_backslash_escapes_are_named_and_then_read(tmp_path, text, word):
    path = written(tmp_path, text)
    with pytest.raises(BatchError, match=r"line 2.*backslash_escapes = true"):
        xs_of(one_feature(tmp_path, "parse='hash'"), path)
    config = one_feature(tmp_path, "parse='hash'", "backslash_escapes=true", SIZE)
    assert xs_of(config, path)[0] == hashed(word)


def test_headers_are_no_rows(tmp_path):
    config = one_feature(tmp_path, "parse='hash'", size=SIZE)
    for again in ("x,y", "X:token,Y:token", '\ufeff"x","y"'):
        with pytest.raises(BatchError, match="line 3: this is a second header"):
            xs_of(config, written(tmp_path, f"x,y\na,b\n{again}\nc,d\n"))
    assert xs_of(config, written(tmp_path, "x | y\n--- | ---\nx | b\n")) == [hashed("x")]
    path = written(tmp_path, "user,item\n1,a\n2,b\n")

    def named(more=""):
        return xs_of(
            one_feature(tmp_path, "parse='hash'", f"columns=['x', 'y']\n{more}", SIZE), path
        )

    with pytest.raises(BatchError, match="first line may be a header"):
        named()
    assert named("header=true") == named("skip_lines=1") == named("header=false")[1:]


def test_padding_is_removed_with_its_weight_before_it_counts(tmp_path):
    feature = "parse='hash'\nseparator=' '\npadding='<pad>'\nweights='w'\nmax_length=2"
    path = written(tmp_path, "x,w\n<pad> a <pad> b,0 2 0 3\n")
    batch = next(
        tpuinput.read(one_feature(tmp_path, feature, size=SIZE), path, per_host_batch_size=1)
    )
    ids = batch["features"]["x"]
    assert (ids.tolist(), ids.weights.tolist()) == ([hashed("a", "b")], [2, 3])


@pytest.mark.parametrize(
    "cell", ["3:0.5", "3:1", "[1 2 ... 9]", "[[1], [2]]", "[1, 2", "1,000", "{'a': 1}", "(5)"]
)
def test_no_advice_leads_to_a_misread(tmp_path, cell):
    parquet.write_table(pa.table({"x": [cell]}), path := tmp_path / "data")
    with pytest.raises(BatchError) as caught:
        xs_of(one_feature(tmp_path), path)
    assert "For text" not in str(caught.value) and "set separator" not in str(caught.value)


def test_raw_integers_are_advised_their_own_parser(tmp_path):
    path = column(tmp_path, [np.int64([3, 5, 8]).tobytes()])
    for feature in ("", "parse='hash'"):
        with pytest.raises(BatchError, match='set parse = "int64_bytes"'):
            xs_of(one_feature(tmp_path, feature), path)
    assert xs_of(one_feature(tmp_path, "parse='int64_bytes'"), path) == [[3, 5, 8]]
    with pytest.raises(BatchError, match=r"row 2.*not a multiple of 8"):
        xs_of(one_feature(tmp_path, "parse='int64_bytes'"), column(tmp_path, [bytes(8), b"12"]))
