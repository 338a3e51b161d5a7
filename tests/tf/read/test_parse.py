"""`parse` is held to `read`."""

import csv

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import tpuinput
import tpuinput.tf
from tests import tf_devices  # noqa: F401
from tests.meaning.graphs import unoptimized  # noqa: F401

CONFIG = """
[data]
dense = ["count", "price"]
dense_transform = "log1p"
missing = ["NA"]
delimiter = ";"
strip_spaces = false
empty_lines = "keep"
hash_floats = "as_written"
[tables]
plain = { vocabulary_size = 1000, dim = 1 }
words = { vocabulary = "words.txt", oov_buckets = 3, dim = 1 }
known = { vocabulary = "words.txt", oov_buckets = 0, dim = 1 }
[features]
number = { table = "plain", on_invalid = "mod" }
numbers = { table = "plain", separator = "|", on_invalid = "drop", padding_id = 7 }
hex = { table = "plain", parse = "hex", on_invalid = "mod" }
hashed = { table = "plain", parse = "hash", separator = "|", padding = "pad" }
word = { table = "words", separator = "|", max_length = 2, truncate = "keep_last" }
only = { table = "known", column = "word", separator = "|", on_invalid = "drop" }
both = { table = "plain", column = ["number", "numbers"], separator = "|", on_invalid = "mod" }
weighted = { table = "plain", separator = "|", weights = "gains" }
"""
WORDS = ["Alien", "Amélie", "7", "(no genres listed)", "東京"]
integers = st.one_of(st.integers(-5, 1100), st.integers(-(2**63), 2**64 - 1))
numerals = st.builds(str.format, st.sampled_from(["{}", " {} ", "{:+}", "{:04}"]), integers)
words = st.one_of(st.sampled_from([*WORDS, "pad"]), st.text("ab é1", min_size=1, max_size=4))
numbers = st.one_of(
    st.floats(-1e6, 1e6).map(str), st.integers(-9, 9).map(str), st.sampled_from(["nan", "1e-3"])
)


def or_empty(cells):
    return st.one_of(cells, cells, st.sampled_from(["", "NA"]))


def joined(items):
    return or_empty(st.lists(items, max_size=4).map("|".join))


@st.composite
def rows(draw):
    pairs = draw(
        st.lists(
            st.tuples(st.integers(0, 999), st.integers(-40, 40).map(lambda n: n / 7)), max_size=3
        )
    )
    forms = st.sampled_from(["{:x}", "{:08X}", "0x{:x}"])
    return {
        "number": draw(or_empty(numerals)),
        "numbers": draw(st.one_of(joined(numerals), st.lists(integers, max_size=3).map(str))),
        "hex": draw(or_empty(st.builds(str.format, forms, st.integers(0, 2**64 - 1)))),
        "hashed": draw(joined(words)),
        "word": draw(joined(words)),
        "weighted": "|".join(str(one) for one, _ in pairs),
        "gains": "|".join(str(gain) for _, gain in pairs),
        "count": draw(or_empty(numbers)),
        "price": draw(or_empty(numbers)),
    }


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parse")
    (folder / "words.txt").write_text("\n".join(WORDS), "utf-8")
    (folder / "job.toml").write_text(CONFIG)
    config = tpuinput.load_config(folder / "job.toml")
    parse = tpuinput.tf.parse(config)
    specs = dict.fromkeys(parse.columns, tf.TensorSpec([None], tf.string))
    return folder, config, parse, tf.function(parse.__call__).get_concrete_function(specs)


def cleaned(config, ids, weights=None):
    found = tpuinput.to_ids(config.features, ids, weights=weights)
    return {
        name: (ids.tolist(), None if ids.weights is None else ids.weights.tolist())
        for name, ids in found.items()
    }


@settings(max_examples=50)
@given(st.lists(rows(), min_size=1, max_size=6))
def test_raw_cells_give_what_read_gives(job, table):
    folder, config, _, traced = job
    with open(folder / "rows.csv", "w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, table[0], delimiter=";")
        writer.writeheader()
        writer.writerows(table)
    expected = next(tpuinput.read(config, folder / "rows.csv", per_host_batch_size=len(table)))
    found = traced({name: tf.constant([row[name] for row in table]) for name in table[0]})
    assert cleaned(config, *found["features"]) == cleaned(config, expected["features"])
    np.testing.assert_allclose(found["dense"], expected["dense"], rtol=1e-6, atol=1e-30)


def test_numbers_and_lists_need_not_be_text(job):
    _, config, parse, _ = job
    text = {"number": "5", "numbers": "1|7|2", "hex": "ff", "hashed": "12|13", "word": "Alien|x"}
    text |= {"weighted": "3|4", "gains": "0.5|2", "count": "3", "price": "1.5"}
    typed = {"number": 5, "numbers": [1, 7, 2], "hashed": [12, 13], "word": ["Alien", "x", ""]}
    typed |= {"weighted": [3, 4], "gains": [0.5, 2.0], "count": 3, "price": 1.5}
    first, second = (parse({k: [v] for k, v in row.items()}) for row in (text, text | typed))
    assert cleaned(config, *first["features"]) == cleaned(config, *second["features"])
    assert second["features"][0]["word"].to_list()[0][0] == 3
    np.testing.assert_allclose(second["dense"], np.log1p([[3, 1.5]]))


@pytest.mark.parametrize(
    ("column", "cell"),
    [
        ("number", "seven"),
        ("number", "1.5"),
        ("number", str(2**64)),
        ("hex", "xyz"),
        ("hashed", "[['a'], ['b']]"),
        ("price", "cheap"),
        ("gains", "1|2"),
    ],
)
def test_a_bad_cell_is_refused_by_column(job, column, cell):
    _, _, parse, traced = job
    columns = {name: tf.constant(["", cell if name == column else ""]) for name in parse.columns}
    columns["weighted"] = tf.constant(["", "3" if column == "gains" else ""])
    with pytest.raises(tf.errors.InvalidArgumentError, match=column):
        traced(columns)


def test_a_missing_column_is_named(job):
    with pytest.raises(tpuinput.ShapeError, match='lack "'):
        job[2]({"number": ["1"]})
