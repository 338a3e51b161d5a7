"""Tables in memory, Arrow's layouts, and file systems."""

import decimal
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pyarrow import compute, feather, fs

import tpuinput
from tests.analysis.offline.logs import shop_rows, write_shop
from tests.analysis.prepared.test_prepare import contents
from tests.parse.test_words import SIZE, hashed
from tests.samples import one_feature, rows_of, written, xs_of

ROWS = shop_rows(300)
MAKERS = {"pandas": pd.DataFrame, "polars": pl.DataFrame, "arrow": pa.Table.from_pylist}


def everything(config, files, folder, **options):
    """Returns what each entry point gives."""
    built = tpuinput.build_vocabularies(config, files, overwrite=True, **options)
    config = tpuinput.load_config(config)
    found = tpuinput.profile(config, files, config.plan(), **options)
    tpuinput.prepare(config, files, folder, **options)
    read = list(tpuinput.read(config, files, per_host_batch_size=64, **options))
    fed = tpuinput.feed(config, files, found.plan, shuffle=False, **options)
    kept = [batch["keep"]["request"].tolist() for batch in fed]
    return built, found.results, contents(folder), [batch["features"] for batch in read], kept


@pytest.mark.parametrize("kind", [*MAKERS, "file system"])
def test_every_entry_point_gives_what_it_does_for_a_file(tmp_path, kind):
    config, data = write_shop(tmp_path, ROWS)
    if kind in MAKERS:  # A profile names rows by number, which in text counts the header too.
        pd.DataFrame(ROWS).to_parquet(data := tmp_path / "log.parquet")
    expected = everything(config, data, tmp_path / "a")
    if kind in MAKERS:
        assert everything(config, MAKERS[kind](ROWS), tmp_path / "b") == expected
    else:
        system = fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem())
        assert everything(config, "log", tmp_path / "b", filesystem=system) == expected


def test_a_table_is_shuffled_over_hosts_and_resumed(tmp_path):
    config, table = one_feature(tmp_path, size=9000), pa.table({"x": range(9000)})
    options = {"per_host_batch_size": 500, "num_hosts": 2, "shuffle": True, "seed": 3}
    hosts = [tpuinput.read(config, table, host_index=host, **options) for host in range(2)]
    first, state = next(hosts[0]), hosts[0].get_state()
    hosts[0] = tpuinput.read(config, pl.from_arrow(table), **options)
    hosts[0].set_state(state)
    ids = np.concatenate([one["features"]["x"].values for one in (first, *hosts[0], *hosts[1])])
    assert sorted(ids) == list(range(9000)) and np.ptp(ids[:500]) > 7000
    with pytest.raises(tpuinput.SpecError, match="the table has changed"):
        tpuinput.read(config, table.sort_by([("x", "descending")]), **options).set_state(state)


def test_a_frame_may_have_an_index_and_columns_of_no_arrow_type(tmp_path):
    frame = pd.DataFrame({"other": [object(), 1], 3: 0}, pd.Index([7, 9], name="X"))
    assert xs_of(one_feature(tmp_path), frame) == [[7], [9]]
    paths = pd.Series([str(written(tmp_path, "x\n4\n"))])
    assert xs_of(one_feature(tmp_path), paths) == [[4]]


def test_intervals_in_a_frame_are_advised_their_field(tmp_path):
    frame = pd.DataFrame({"x": pd.cut([3, 15], [1, 10, 20])})
    with pytest.raises(tpuinput.BatchError, match=r'column = "x\.left"'):
        xs_of(one_feature(tmp_path), frame)
    assert xs_of(one_feature(tmp_path, "column='x.left'"), frame) == [[1], [10]]


@pytest.mark.skipif(sys.version_info < (3, 12), reason="Arrow cannot read those of pandas 3.0")
def test_intervals_in_a_feather_file_are_advised_to_be_text(tmp_path):
    frame, path = pd.DataFrame({"x": pd.cut([3, 15], [1, 10, 20])}), tmp_path / "data.arrow"
    frame.to_feather(path)
    with pytest.raises(tpuinput.BatchError, match=r'astype\("string"\)'):
        xs_of(one_feature(tmp_path), path)
    frame.astype("string").to_feather(path)
    expected = [[one] for one in hashed("(1, 10]", "(10, 20]")]
    assert xs_of(one_feature(tmp_path, "parse='hash'", size=SIZE), path) == expected


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (pd.DataFrame({"x": [1, 5000]}), 'the table, row 2, column "x", cell 5000'),
        (pd.DataFrame({"xs": [1]}), 'the table has no column "x"'),
        (pd.DataFrame({"x": [object()]}), 'column "x" must be'),
        (pa.table({"x": pa.array([], pa.int8())}), "no rows"),
    ],
)
def test_a_bad_table(tmp_path, table, message):
    with pytest.raises(tpuinput.BatchError, match=message):
        xs_of(one_feature(tmp_path), table)


def test_a_runner_is_refused_a_table(tmp_path):
    config = one_feature(tmp_path)
    with pytest.raises(tpuinput.SpecError, match="cannot reach a table"):
        tpuinput.profile(config, pa.table({"x": [1]}), config.plan(), runner="FnApiRunner")


def union(mode):
    codes = pa.array([0, 0, 1, 1, 0], pa.int8())
    if mode == "dense":
        parts = [pa.array([0, 7, 1]), pa.array([None, "7"])]
        return pa.UnionArray.from_dense(codes, pa.array([0, 1, 0, 1, 2], pa.int32()), parts)
    return pa.UnionArray.from_sparse(
        codes, [pa.array([0, 7, 0, 0, 1]), pa.array(["", "", None, "7", ""])]
    )


# Each is sliced past its first value.
NUMBERS, TEXTS = [0, 7, None, 7, 1], ["0", "7", None, "7", "1"]
DECIMALS = [None if one is None else decimal.Decimal(one) for one in NUMBERS]
VALUES = [
    *(pa.array(NUMBERS, kind) for kind in (pa.int8(), pa.uint16(), pa.uint64(), pa.float32())),
    pa.array(NUMBERS, pa.float32()).cast(pa.float16()),
    *(pa.array(DECIMALS, kind(9, 2)) for kind in (pa.decimal32, pa.decimal128, pa.decimal256)),
    *(pa.array(TEXTS, kind) for kind in (pa.large_string(), pa.string_view(), pa.binary_view())),
    *(pa.array(TEXTS, kind) for kind in (pa.binary(1), pa.json_(), pa.json_(pa.string_view()))),
    *(pa.array(cells).dictionary_encode() for cells in (NUMBERS, TEXTS)),
    pa.DictionaryArray.from_arrays(
        [1, 2, 3, 2, 0], pa.array(["1", "0", "7", None, "?"], pa.string_view())
    ),
    *(compute.run_end_encode(pa.array(cells)) for cells in (NUMBERS, TEXTS)),
    union("dense"),
    union("sparse"),
]
CUTS = pa.array([0, 1, 2, 2, 3, 5], pa.int32())
LISTS = {
    "list": lambda items: pa.ListArray.from_arrays(CUTS, items),
    "large": lambda items: pa.LargeListArray.from_arrays(CUTS, items),
    "view": lambda items: pa.ListViewArray.from_arrays([0, 3, 0, 2, 3], [1, 1, 0, 1, 2], items),
    "large view": lambda items: pa.LargeListViewArray.from_arrays(
        [0, 3, 0, 2, 3], [1, 1, 0, 1, 2], items
    ),
    "dictionary": lambda items: pa.DictionaryArray.from_arrays(np.arange(5), LISTS["list"](items)),
}


@pytest.mark.parametrize("values", VALUES, ids=lambda values: str(values.type)[:40])
def test_every_layout_gives_the_same_ids_and_numbers(tmp_path, values):
    feather.write_feather(pa.table({"x": values[1:]}), path := tmp_path / "data.arrow")
    for parse, (seven, one) in (("int", (7, 1)), ("hash", hashed("7", "1"))):
        config = one_feature(tmp_path, f"parse='{parse}'\non_invalid='drop'", "dense=['x']", SIZE)
        expected = [
            {"x": x, "dense": [d]} for x, d in (([seven], 7), ([], 0), ([seven], 7), ([one], 1))
        ]
        assert rows_of(config, pa.table({"x": values[1:]})) == rows_of(config, path) == expected
        config = one_feature(tmp_path, f"parse='{parse}'\non_invalid='drop'", size=SIZE)
        for name, make in LISTS.items():
            found = xs_of(config, pa.table({"x": make(values)[1:]}))
            assert found == [[seven], [], [-1], [seven, one]], name
        pairs = pa.FixedSizeListArray.from_arrays(values[1:], 2)
        assert xs_of(config, pa.table({"x": pairs})) == [[seven, -1], [seven, one]]


@pytest.mark.parametrize("values", VALUES, ids=lambda values: str(values.type)[:40])
def test_a_bad_row_in_any_layout_fails_its_own_step(tmp_path, values):
    config = one_feature(tmp_path, "on_invalid='drop'", "label='y'")
    table = pa.table({"x": LISTS["list"](values), "y": [0, 0, 0, 0, None]})
    reader = tpuinput.read(config, table, per_host_batch_size=2)
    assert next(reader)["features"]["x"].tolist() == [[0], [7]]
    with pytest.raises(tpuinput.BatchError, match=r"row 5.*label is missing"):
        list(reader)


def test_tensors_booleans_in_bytes_and_chunks(tmp_path):
    config = one_feature(tmp_path)
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(np.array([[1, 2], [3, 4]]))
    assert xs_of(config, pa.table({"x": tensors})) == [[1, 2], [3, 4]]
    assert xs_of(config, pa.table({"x": pa.array([2, 0], pa.int8()).view(pa.bool8())})) == [
        [1],
        [0],
    ]
    chunks = pa.chunked_array(
        [pa.array(cells).dictionary_encode() for cells in (["4"], ["5", "4"])]
    )
    assert xs_of(config, pa.table({"x": chunks})) == [[4], [5], [4]]
