"""`parse` on a request's lists, against the plain definition of a history."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import tpuinput
from tests.parse.histories.lists import as_text, padded, request_of
from tests.parse.histories.logs import (
    START,
    expected,
    found_in,
    random_log,
    write_config,
    write_log,
)
from tpuinput import BatchError, SpecError

pytestmark = pytest.mark.filterwarnings("ignore:.*have no match in")
FORMS = {
    "dict": dict,
    "text": as_text,
    "padded": lambda request: padded(as_text(request), "7"),
    "pandas": pd.DataFrame,
    "polars": lambda request: pl.from_arrow(pa.table(request)),
    "arrow": lambda request: pa.concat_tables([pa.table(request)[:7], pa.table(request)[7:]]),
}
TWO = {
    "number": [0, 1],
    "item": [1, 2],
    "seen.item": [[], [3, 4, 5]],
    "seen.time": [[], [START, START, START + 1]],
    "seen.rating": [[], [1, 2, 3]],
    "seen.tags": [[], [[1], [], [2, 3]]],
    "bought.item": [[6], []],
    "bought.price": [[2], []],
    "bought.number": [[9], []],
}


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return tpuinput.load_config(write_config(tmp_path_factory.mktemp("job"), length=2))


def changed(folder, *pairs):
    text = (path := write_config(folder)).read_text()
    for old, new in pairs:
        assert old in text
        text = text.replace(old, new)
    path.write_text(text)
    return path


@pytest.mark.parametrize("filtered", [True, False], ids=["filtered", "with_where"])
@pytest.mark.parametrize(("seed", "form"), list(enumerate(FORMS)))
def test_a_request_gets_the_ids_of_training(tmp_path, seed, form, filtered):
    log, length = random_log(seed, 80), [1, 4, 50][seed % 3]
    config = tpuinput.load_config(write_config(tmp_path, length, min_length=5))
    request = request_of(log, filtered=filtered) | {"liked": [row["liked"] for row in log]}
    batch = pickle.loads(pickle.dumps(tpuinput.parse(config)))(FORMS[form](request))
    assert found_in(config, [batch]) == expected(log, length)
    assert batch["sequences"]["seen.time"].dtype == np.int64


def test_a_list_of_structs_is_a_history(config):
    events = [[], [{"item": 3, "time": START, "rating": 1.5, "tags": [2]}]]
    table = pa.table({k: x for k, x in TWO.items() if "seen" not in k} | {"seen": events})
    batch = tpuinput.parse(config)(table)
    assert batch["features"]["seen"].tolist() == [[], [3]]
    assert batch["sequences"]["seen.rating"].tolist() == [[0, 0], [1.5, 0]]


@pytest.mark.parametrize("empty", [[], [[]], [None], [None, []], [float("nan"), []]], ids=str)
def test_a_request_may_have_no_rows_or_no_events(config, empty):
    rows = len(empty)
    batch = tpuinput.parse(config)({name: empty if "." in name else [1] * rows for name in TWO})
    assert batch["features"]["seen"].tolist() == batch["features"]["tags"].tolist() == [[]] * rows
    assert batch["lengths"]["seen"].tolist() == [0] * rows
    np.testing.assert_array_equal(batch["sequences"]["seen.time"], np.zeros((rows, 2), np.int64))


def test_a_model_may_read_nothing_but_a_history(tmp_path):
    (tmp_path / "job.toml").write_text("""
        data = { time = "time", optional = ["shop"] }
        histories.seen = { by = "user", length = 2 }
        tables.ids = { vocabulary_size = 9, dim = 2 }
        features.first = { table = "ids", column = "seen.tags[0]", sequence = true }
        features.shops = { table = "ids", column = "seen.shop", sequence = true }
    """)
    parse = tpuinput.parse(tmp_path / "job.toml")
    for request in ({"seen.tags": [[[1], [2, 3], []], []]}, {"seen.tags[0]": [[1, 2, None], []]}):
        first, shops = parse(request)["features"].values()
        assert (first.tolist(), first.weights.tolist()) == ([[2, 0], []], [1, 0])
        assert (shops.tolist(), shops.weights.tolist()) == ([[0, 0], []], [0, 0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seen.rating": [[], [1, 2]]}, 'row 2: "seen.time" has 3 events, and "seen.rating" has 2'),
        ({"seen.item": [[], [3, 4, "x"]]}, "row 2, event 3, column \"seen.item\", cell 'x'"),
        ({"seen.tags": [[], [1, [2, 99], 3]]}, 'row 2, event 2, column "seen.tags".*99'),
        ({"seen.item": [[], [3, 4, [5, 6]]]}, 'row 2, event 3, column "seen.item".*this is a list'),
        ({"seen.time": [[], [START + 1, START, START]]}, "row 2, event 2.*oldest first"),
        ({"seen.time": [[], [None, START, START]]}, "row 2, event 1.*the time is missing"),
        ({"seen.item": [[], "3|4|5"]}, 'row 2, column "seen.item".*not a list'),
        ({"seen.item": [3, 4]}, 'row 1, column "seen.item".*not a list'),
        ({"seen.item": None}, r'no column "seen.item", for \[histories.seen\]'),
        ({"seen/length": [0, 4]}, 'row 2: "seen/length" has 4 events, and "seen.time" has 3'),
        ({"seen/length": [0, -1]}, 'column "seen/length".*integer'),
        (
            {"bought.time": [[1, 2], []]},
            'row 1: "bought.item" has 1 events, and "bought.time" has 2',
        ),
        ({"bought.number": [[2**24 + 1], []]}, 'row 1, event 1.*"bought.number" = "int64"'),
    ],
)
def test_an_error_names_the_row_the_event_and_the_column(config, change, message):
    request = {name: cells for name, cells in (TWO | change).items() if cells is not None}
    with pytest.raises(BatchError, match=message):
        tpuinput.parse(config)(request)


def test_the_config_gives_a_sequences_type(tmp_path):
    path = changed(tmp_path, ('"seen.rating" = "float32"', '"bought.number" = "int64"'))
    found = tpuinput.parse(path)(TWO | {"bought.number": [[2**40 + 1], []]})["sequences"]
    assert found["bought.number"].tolist() == [[2**40 + 1, 0, 0], [0, 0, 0]]
    assert found["seen.rating"].dtype == np.float32  # Though this request has only integers.


def test_where_needs_all_its_columns_or_none(tmp_path):
    parse = tpuinput.parse(changed(tmp_path, ('"gift"]', '"gift"], shop = "a", price = 1')))
    assert parse(TWO)["features"]["bought"].tolist() == [[6], []]  # A feature needs the price.
    given = TWO | {"bought.kind": [["buy"], []]}
    assert parse(given | {"bought.shop": [["a"], []]})["features"]["bought"].tolist() == [[], []]
    with pytest.raises(BatchError, match=r'has "bought.kind" but not "bought.shop"'):
        parse(given)


def test_a_prepared_config_is_refused_and_its_origin_serves(tmp_path):
    log = random_log(0, 40)
    tpuinput.prepare(write_config(tmp_path), write_log(tmp_path, log), tmp_path / "out", steps=1)
    config = tpuinput.load_config(tmp_path / "out/config.toml")
    with pytest.raises(SpecError, match=r"tpuinput.parse\(config.prepared_from\)"):
        tpuinput.parse(config)
    batch = tpuinput.parse(config.prepared_from)(
        request_of(log) | {"liked": [x["liked"] for x in log]}
    )
    assert found_in(config.prepared_from, [batch]) == expected(log)
    assert batch["sequences"]["bought.number"].dtype == np.int64
