"""Rows that are read by range are those that Arrow reads from the whole file."""

import decimal

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from tests.samples import one_feature, written
from tpuinput import Error, read
from tpuinput._sources import arrow, blocks
from tpuinput._sources.formats import open_source
from tpuinput._storage.listing import list_files

ROWS = range(300)
WORDS = [None if i % 11 == 0 else f"w{i}" * (i % 9) for i in ROWS]
LISTS = [None if i % 13 == 0 else [i, None, i + 2][: i % 4] for i in ROWS]
KINDS, BOTH = pa.array([i % 2 for i in ROWS], pa.int8()), [pa.array(ROWS), pa.array(WORDS)]
TABLE = pa.table(
    {
        "flags": [None if i % 7 == 0 else i % 3 == 0 for i in ROWS],
        "nulls": pa.nulls(len(ROWS)),
        "text": WORDS,
        "large": pa.array(WORDS, pa.large_string()),
        "views": pa.array(WORDS, pa.string_view()),
        "coded": pa.array(WORDS).dictionary_encode(),
        "lists": LISTS,
        "listviews": pa.array(LISTS, pa.list_view(pa.int64())),
        "triples": pa.array([[i] * 3 if i % 6 else None for i in ROWS], pa.list_(pa.int16(), 3)),
        "structs": [{"a": LISTS[i], "b": WORDS[i]} if i % 4 else None for i in ROWS],
        "maps": pa.array([[("k", i)] * (i % 3) for i in ROWS], pa.map_(pa.string(), pa.int32())),
        "runs": pc.run_end_encode(pa.array([i // 7 for i in ROWS])),
        "decimals": list(map(decimal.Decimal, ROWS)),
        "sparse": pa.UnionArray.from_sparse(KINDS, BOTH),
        "dense": pa.UnionArray.from_dense(KINDS, pa.array(np.int32(ROWS) // 2), BOTH),
        "tensors": pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(1200).reshape(-1, 2, 2)),
        "listsofviews": pa.array([[one, one] for one in WORDS], pa.large_list(pa.string_view())),
        "listsofcodes": pa.ListArray.from_arrays(range(301), pa.array(WORDS).dictionary_encode()),
        "last": ROWS,
    }
)


@pytest.fixture(autouse=True)
def no_batch_is_small(monkeypatch):
    monkeypatch.setattr(arrow, "_SMALL_BATCH_BYTES", 0)


def stored(batches, writer=pa.ipc.new_file, **options):
    sink = pa.BufferOutputStream()
    with writer(sink, batches[0].schema, options=pa.ipc.IpcWriteOptions(**options)) as out:
        for batch in batches:
            out.write_batch(batch)
    return sink.getvalue().to_pybytes()


def source_of(path, column):
    config = one_feature(path.parent, f"column = '{column}'")
    return open_source(list_files(path, None, None)[0], config)


def check_ranges(path, table):
    for name in table.column_names:
        source, expected = source_of(path, name), table[name].to_pylist()
        points = source.index(64).seek_points
        assert points[:, 0].tolist() == list(range(0, len(table), 64))
        for start, stop in [(0, 999), (67, 201), (299, 300)]:
            found = (one.load()[name] for one in source.blocks(start, stop, points, small=True))
            if name == "sparse":  # pyarrow 24 misplaces the nulls of a slice of one.
                found = (one.take(np.arange(len(one))) for one in found)
            assert [x for one in found for x in one.to_pylist()] == expected[start:stop], name


@pytest.mark.parametrize(
    "options",
    [{}, {"writer": pa.ipc.new_stream}, {"use_legacy_format": True}],
    ids=["file", "stream", "legacy"],
)
def test_every_layout(tmp_path, options):
    batches = TABLE.to_batches(131)
    version = pa.ipc.MetadataVersion.V4 if "use_legacy_format" in options else None
    options = options | ({"metadata_version": version} if version else {})
    check_ranges(written(tmp_path, stored([batches[0][:0], *batches], **options)), TABLE)


def test_a_kept_union_has_its_nulls_on_every_host(tmp_path):
    config = one_feature(tmp_path, "column = 'last'", "keep = ['sparse']")
    path, options = written(tmp_path, stored(TABLE.to_batches())), {"num_hosts": 4}
    hosts = (read(config, path, per_host_batch_size=75, host_index=n, **options) for n in range(4))
    kept = [x for host in hosts for x in next(host)["keep"]["sparse"]]
    assert kept == [WORDS[row] if row % 2 else row for row in ROWS]


@pytest.mark.parametrize("block_bytes", [1, 2**23])  # With 1, scattered text is read whole.
def test_what_polars_writes(tmp_path, monkeypatch, block_bytes):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", block_bytes)
    frame = pl.from_arrow(TABLE.select(["views", "coded", "structs"]))
    frame.sample(fraction=1, shuffle=True, seed=0).write_ipc(path := tmp_path / "rows")
    check_ranges(path, pa.ipc.open_file(path).read_all())


@pytest.mark.parametrize(
    ("writer", "deltas"),
    [(pa.ipc.new_file, True), (pa.ipc.new_stream, True), (pa.ipc.new_stream, False)],
)
def test_a_dictionary_that_grows_or_is_replaced(tmp_path, writer, deltas):
    def batch(n):
        words = [f"{i} {'' if deltas else n}" for i in range(3 * n)]
        return pa.record_batch({"x": pa.DictionaryArray.from_arrays(np.arange(60) % 3 * n, words)})

    batches = list(map(batch, range(1, 6)))
    path = written(tmp_path, stored(batches, writer, emit_dictionary_deltas=deltas))
    check_ranges(path, pa.Table.from_batches(batches))


def test_the_seek_points_and_row_bytes_that_states_rely_on(tmp_path):
    """The numbers are those that 0b3af40 found."""
    batches, found = TABLE.to_batches(131), {}
    for writer in (pa.ipc.new_file, pa.ipc.new_stream):
        for codec in (None, "zstd"):
            path = written(tmp_path, stored(batches, writer, compression=codec))
            sources = [source_of(path, name) for name in ("coded", "structs")]
            points = sources[0].index(64).seek_points.tolist()
            found[writer, codec] = points, [one.row_bytes for one in sources]
    anywhere = [[0, 0, 0], [64, 0, 0], [128, 0, 0], [192, 1, 131], [256, 1, 131]]
    starts, sizes = [[0, 0, 0], [131, 1, 131], [262, 2, 262]], [41, 29]
    assert list(found.values()) == [(one, sizes) for one in (anywhere, starts, anywhere, [])]


def test_a_block_of_a_huge_batch_takes_only_its_own_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 2**16)
    lists = pa.ListArray.from_arrays(np.arange(0, 2**21 + 1, 8), np.arange(2**21))
    source = source_of(written(tmp_path, stored([pa.record_batch({"x": lists})])), "x")
    block = next(source.blocks(200_000, 2**18, source.index(64).seek_points, small=True))
    column = block.load()["x"]
    assert column[0].as_py() == list(range(1_600_000, 1_600_008))
    assert 2**15 < column.get_total_buffer_size() < 2**17


@pytest.mark.parametrize("trials", [60, pytest.param(3000, marks=pytest.mark.large)])
def test_a_mangled_file_gives_rows_or_our_error(tmp_path, trials):
    rng, refused = np.random.default_rng(0), 0
    for trial in range(trials):
        table = TABLE[:20].select([trial % len(TABLE.schema)])
        content = bytearray(
            stored(table.to_batches(), (pa.ipc.new_file, pa.ipc.new_stream)[trial % 2])
        )
        content[rng.integers(len(content))] = rng.integers(256)
        config = one_feature(tmp_path, f"column = '{table.column_names[0]}'\nparse = 'hash'")
        try:
            list(read(config, written(tmp_path, bytes(content)), per_host_batch_size=32))
        except Error:
            refused += 1
    assert 0 < refused < trials
