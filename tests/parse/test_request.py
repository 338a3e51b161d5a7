"""`tpuinput.parse`."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import tpuinput
from tests.analysis.offline.logs import shop_rows, write_shop
from tests.samples import CONFIGS, one_feature

ROWS = shop_rows(50)
COLUMNS = {name: [row[name] for row in ROWS] for name in ROWS[0]}


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    config, data = write_shop(tmp_path_factory.mktemp("shop"), ROWS)
    tpuinput.build_vocabularies(config, data)
    return tpuinput.parse(config), next(tpuinput.read(config, data, per_host_batch_size=50))


@pytest.mark.parametrize(
    "make",
    [
        dict,
        pd.DataFrame,
        pl.DataFrame,
        pa.table,
        lambda columns: pa.table(columns).to_reader(),
        *(
            lambda columns, kind=kind: {name: kind(cells) for name, cells in columns.items()}
            for kind in (tuple, np.array, pd.Series, pl.Series, pa.array)
        ),
        lambda columns: {name.upper(): cells for name, cells in columns.items()},
    ],
)
def test_it_gives_the_batch_of_read(shop, make):
    found, expected = shop[0](make(COLUMNS)), dict(shop[1])
    assert found.pop("features") == expected.pop("features")
    np.testing.assert_equal(found, expected)


@pytest.mark.parametrize("make", [dict, pd.DataFrame])
@pytest.mark.parametrize("rows", [0, 1])
def test_a_request_needs_only_what_the_model_reads(shop, make, rows):
    names = COLUMNS.keys() - {"label", "weight", "request"}
    found = shop[0](make({name: COLUMNS[name][:rows] for name in names}))
    assert found.keys() == {"features", "dense", "label", "mask"} and found["label"] is None
    assert found["features"]["user"].tolist() == shop[1]["features"]["user"].tolist()[:rows]
    assert found["features"]["user"].values.dtype == np.int64
    assert (found["dense"].shape, found["mask"].tolist()) == ((rows, 2), [True] * rows)


def test_it_is_pickled_and_shared_by_threads(shop):
    parse = pickle.loads(pickle.dumps(shop[0]))
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(parse, ({name: [cell] for name, cell in row.items()} for row in ROWS))
    ids = [batch["features"]["item"]["seen"].tolist()[0] for batch in found]
    assert ids == shop[1]["features"]["item"]["seen"].tolist()


def test_it_loads_no_framework():
    call = "tpuinput.parse(sys.argv[1])({'userId': [1], 'movieId': ['2']})"
    code = f"import sys, tpuinput; {call}; print(*sys.modules)"
    loaded = subprocess.check_output(
        [sys.executable, "-c", code, CONFIGS / "movielens.toml"], text=True
    )
    assert not {"tensorflow", "keras", "jax"}.intersection(loaded.split())


def test_the_width_of_a_dense_column_does_not_depend_on_the_request(tmp_path):
    parse = tpuinput.parse(one_feature(tmp_path, data="dense=['d']\ndense_widths.d=2"))
    assert parse({"x": [1], "d": [None]})["dense"].tolist() == [[0, 0]]
    parse = tpuinput.parse(one_feature(tmp_path, data="dense=['d']"))
    assert parse({"x": [1, 1], "d": [None, [1, 2]]})["dense"].tolist() == [[0, 0], [1, 2]]


def test_a_request_is_left_as_it_was(tmp_path):
    config = one_feature(tmp_path, data="dense=['d']\ndense_transform='log1p'\nmissing=['7']")
    request = {"x": np.array([7, 8]), "d": np.float32([7, 8])}
    assert tpuinput.parse(config)(request)["features"]["x"].tolist() == [[], [8]]
    assert request["x"].tolist() == request["d"].tolist() == [7, 8]


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"x": [1, "oops"], "d": [0, 0]}, "the request, row 2, column \"x\", cell 'oops'"),
        ({"x": [1, 5000], "d": [0, 0]}, "row 2.*outside table"),
        ({"x": [1]}, 'no column "d"'),
        ({"x": [1], "d": [1, 2]}, 'the same rows, but "x" has 1, "d" has 2'),
        ({"x": "12", "d": [1]}, 'column "x" must be a list'),
        ({"x": 1, "d": 1}, 'column "x" must be a list'),
        ({"x": np.zeros((1, 1, 1)), "d": [1]}, 'column "x" must be a list'),
        ([{"x": 1, "d": 1}], "neither a dict of columns"),
    ],
)
def test_a_bad_request(tmp_path, request_, message):
    with pytest.raises(tpuinput.Error, match=message):
        tpuinput.parse(one_feature(tmp_path, data="dense=['d']"))(request_)


def test_another_row_never_changes_how_a_decimal_or_a_time_is_spelled(tmp_path):
    parse = tpuinput.parse(one_feature(tmp_path, "parse='hash'", size=2**31 - 1))
    noon = datetime(2024, 1, 2, 12)
    spelled = {
        Decimal("4.5"): "4.5",
        Decimal("0.00000125"): "0.00000125",
        Decimal(260): "260",
        Decimal(0): "0",
        noon: "2024-01-02 12:00:00",
        noon.replace(tzinfo=UTC): "2024-01-02 12:00:00Z",
        noon.replace(microsecond=250_000): "2024-01-02 12:00:00.25",
    }
    for part in (slice(4), slice(4, None)):
        found, expected = (parse({"x": list(cells)[part]}) for cells in (spelled, spelled.values()))
        assert found["features"] == expected["features"]


def test_a_column_that_is_not_read_may_be_of_no_arrow_type(tmp_path):
    frame = pl.DataFrame({"x": [3], "other": pl.Series([2**100], dtype=pl.Int128)})
    assert tpuinput.parse(one_feature(tmp_path))(frame)["features"]["x"].tolist() == [[3]]
