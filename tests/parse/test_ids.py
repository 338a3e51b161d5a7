import math
import re

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from pyarrow import parquet

from tests.samples import one_feature, rows_of, written, xs_of
from tpuinput import BatchError, FeatureSpec, TableSpec, read, to_ids
from tpuinput._config.model import Data, FeatureSource
from tpuinput._parse.faults import Unreadable
from tpuinput._parse.ids import integers_in
from tpuinput._parse.numbers import fixed_numbers
from tpuinput._parse.words import ids_of_words, words_in

MOD = "on_invalid='mod'\n"


def cells(folder, *texts):
    return written(folder, "x\ty\n" + "".join(f"{text}\t1\n" for text in texts))


def column(folder, values, kind=None):
    parquet.write_table(pa.table({"x": pa.array(values, kind)}), folder / "data.parquet")
    return folder / "data.parquet"


def parsed(texts, parse, separator="", data=Data()):  # noqa: B008
    source = FeatureSource("x", FeatureSpec(TableSpec("t", 99, 8)), "x", parse, separator, None)
    if parse != "hash":
        return integers_in(pa.array(texts), Data(), source).tolist()
    words = words_in(pa.array(texts), data, source)
    assert not words.unreadable
    return ids_of_words(words, data, source).tolist()


def test_hex_is_unsigned_and_never_guessed(tmp_path):
    texts = ["80000000", "12345678", "1234e567", "00000010", "FFFFffffFFFFffff", "0x1f", "a"]
    config = one_feature(tmp_path, MOD + "parse='hex'")
    assert xs_of(config, cells(tmp_path, *texts), size=8) == [[int(text, 16)] for text in texts]


def test_ids_never_pass_through_a_float(tmp_path, small_blocks):
    ids = [2**53 + 1, 16777217] * 100 + [2**64 - 1, 2**63 + 1] * 20 + [-1, 2**63, -(2**63)] * 20
    config, path = one_feature(tmp_path, MOD), cells(tmp_path, *ids)
    for size in (7, 500):
        batches = read(config, path, per_host_batch_size=size, shuffle_buffer_size=0)
        cleaned = [to_ids(config.features, batch["features"])["x"].values for batch in batches]
        assert np.concatenate(cleaned).tolist() == [one % 1000 for one in ids]


@pytest.mark.parametrize(
    ("separator", "text"),
    [
        ("|", "10|20"),
        ("|", "|10| 20||"),
        (" ", " 10  20"),
        ("::", "10::20.0"),
        (",", '"[10, 20]"'),
        ("|", "[10 20]"),
        ("", "['10', '20']"),
    ],
)
def test_a_list_in_a_cell_gives_its_ids(tmp_path, separator, text):
    config = one_feature(tmp_path, f"separator='{separator}'" if separator else "")
    assert xs_of(config, cells(tmp_path, text, "", "[]", "+5")) == [[10, 20], [], [], [5]]


@pytest.mark.parametrize("text", ["a b,c", "['a b', 'c']", '["a b","c"]', "[a b, c]", "a b,,c,"])
def test_a_list_of_words_hashes_each(text):
    assert parsed([text], "hash", ",") == [[one for (one,) in parsed(["a b", "c"], "hash")]]


@pytest.mark.parametrize(
    ("feature", "text", "message"),
    [
        ("", "1.7", "saved as a float"),
        ("", "1.23457E+11", "saved as a float"),
        ("", "1e3", 'parse = "hex"'),
        ("", "Drama", 'parse = "hash"'),
        ("", "3 5 8", 'separator = " "'),
        ("", str(2**64), "does not fit 64 bits"),
        ("", str(-(2**63) - 1), "does not fit 64 bits"),
        ("parse='hex'", "-1", "not an unsigned hex id"),
        ("parse='hex'", "1" * 17, "does not fit 64 bits"),
        ("", "1000", "outside table .* at least 1001 rows"),
        ("separator='|'\nmax_length=2", "1|2|3", "3 ids are more than max_length=2"),
    ],
)
def test_a_bad_cell_gives_its_place_and_the_way_out(tmp_path, feature, text, message):
    place = re.escape(f"data.csv, line 3, column \"x\", cell '{text}': ")
    with pytest.raises(BatchError, match=f"{place}.*{message}"):
        rows_of(one_feature(tmp_path, feature), cells(tmp_path, "1", text, "2"))


@given(st.lists(st.text("0123456789abcdefABCDEFgG/:@`é", max_size=9), max_size=6), st.booleans())
@example(["1234567", "12345678", "123456789", "", "0000000g", "00000000"], False)
def test_ids_parse_as_python_parses_them(texts, is_hex):
    digits, base, parse = ("[0-9a-fA-F]*", 16, "hex") if is_hex else ("[0-9]*", 10, "int")
    good = [bool(re.fullmatch(digits, text)) for text in texts]
    try:
        ids, bad = parsed([*texts, "00000001"], parse), []
    except Unreadable as error:
        ids, bad = error.rest.tolist(), [error.row, len(error.rows)]
    assert ids[:-1] == [
        [int(t, base)] if t and ok else [] for t, ok in zip(texts, good, strict=True)
    ]
    assert bad == ([] if all(good) else [good.index(False), good.count(False)])


@given(st.lists(st.floats(-(2.0**100), 2.0**100) | st.integers(-(10**9), 10**9), min_size=1))
def test_numbers_parse_as_python_parses_them(numbers):
    values = fixed_numbers(pa.array(map(str, numbers)), Data(), 1, False).values
    assert values.tolist() == np.array(numbers, np.float32).tolist()


def test_the_log_transform_is_finite_for_negative_counts(tmp_path):
    config = one_feature(tmp_path, data="dense=['d']\ndense_transform='log1p'")
    texts = ["-3", "-1", "0", "", "nan", "260.0", "1e-6", "True"]
    path = written(tmp_path, "x,d\n" + "".join(f"1,{text}\n" for text in texts))
    expected = [-math.log(4), -math.log(2), 0, 0, 0, math.log(261), 1e-6, math.log(2)]
    assert [row["dense"][0] for row in rows_of(config, path)] == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "label is missing"),
        ("nan", "label is missing"),
        ("inf", "not a finite"),
        ("1e39", "not a finite"),
        ("$5", "not a number"),
        ("[1 2]", "holds one number, not 2"),
    ],
)
def test_a_bad_label_is_refused(tmp_path, text, message):
    with pytest.raises(BatchError, match=f'line 3, column "y".*{message}'):
        rows_of(one_feature(tmp_path, data="label='y'"), written(tmp_path, f"x,y\n1,1\n2,{text}\n"))


def test_weights_come_from_a_column(tmp_path):
    config = one_feature(tmp_path, "separator='|'\nweights='w'")
    path = written(tmp_path, "x,w\n1|2,0.5|-2\n,9\n3,4\n")
    (batch,) = read(config, path, per_host_batch_size=4)
    ids = batch["features"]["x"]
    assert (ids.tolist(), ids.weights.tolist()) == ([[1, 2], [], [3], []], [0.5, -2, 4])
    for text, message in [("1", "2 ids but 1 weights"), ("1|nan", "not a finite")]:
        with pytest.raises(BatchError, match=f'line 2, column "w".*{message}'):
            rows_of(config, written(tmp_path, f"x,w\n1|2,{text}\n"))


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        ([7, None, 9], pa.int8()),
        ([7, None, 9], pa.uint64()),
        ([7, None, 9], pa.decimal128(38, 0)),
        ([7.0, math.nan, 9.0], pa.float64()),
        (["7", None, "9"], pa.string()),
        (["7", "", "9"], pa.dictionary(pa.int32(), pa.string())),
        ([[7], None, [9]], pa.list_(pa.int32())),
        ([["7"], [], ["", "9"]], pa.large_list(pa.string())),
    ],
    ids=str,
)
def test_every_parquet_type_gives_the_same_ids(tmp_path, values, kind):
    path = column(tmp_path, values, kind)
    assert xs_of(one_feature(tmp_path), path, size=2) == [[7], [], [9]]
    hashed = one_feature(tmp_path, "parse='hash'")
    assert xs_of(hashed, path) == xs_of(hashed, cells(tmp_path, "7", "", "9"))


@pytest.mark.parametrize(
    ("values", "kind", "message"),
    [
        ([1.0, 1.5], None, "row 2.*Store ids as integers"),
        ([1.0, 16777216.0], pa.float32(), "row 2.*under 16777216"),
        ([[1], [2, None]], None, "row 2.*holds a null"),
        ([[[1]]], None, "row 1.*holds list"),
        ([{"a": 1}], None, 'row 1.*column = "x.a"'),
        ([5], pa.timestamp("ms"), "row 1.*holds timestamp"),
    ],
)
def test_a_parquet_column_that_holds_no_ids_is_refused(tmp_path, values, kind, message):
    with pytest.raises(BatchError, match=message):
        rows_of(one_feature(tmp_path, MOD), column(tmp_path, values, kind))


def test_a_list_of_numbers_hashes_number_by_number():
    assert parsed(["[1, 2]", "[1 2]", "[]"], "hash", "|") == [*parsed(["1|2"] * 2, "hash", "|"), []]


def test_ids_in_a_file_with_decimal_commas(tmp_path):
    config = one_feature(tmp_path, "", "decimal=','")
    assert xs_of(config, cells(tmp_path, "260,0", "", "[10, 20]")) == [[260], [], [10, 20]]
    with pytest.raises(BatchError, match=r"line 3.*thousands separator"):
        xs_of(config, cells(tmp_path, "7", "1.000"))


@pytest.mark.parametrize("texts", [["260", "261", "260.0"], ["260.0|261.0", "7"], ["260.0", ""]])
def test_one_whole_float_among_hashed_integers_is_asked_about(tmp_path, texts):
    with pytest.raises(BatchError, match=r"'260\.0.*hash_floats"):
        xs_of(one_feature(tmp_path, "parse='hash'\nseparator='|'"), cells(tmp_path, *texts))
