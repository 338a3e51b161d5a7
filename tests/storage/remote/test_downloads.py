"""What reading from a bucket asks for: how many requests, and how many bytes."""

import gzip
import io
import zipfile
from functools import cache, partial
from itertools import islice, zip_longest

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import csv, feather, parquet

from tests.samples import config_of, example, one_feature, tfrecord, written
from tests.storage.versions import FIRST, WRITERS, content
from tpuinput import SpecError, prepare, read
from tpuinput._analysis.runners import pieces
from tpuinput._storage.listing import list_files
from tpuinput._storage.remote import ahead, downloads

pytestmark = pytest.mark.filterwarnings("ignore:shuffle=True can draw")


def ids_of(config, files, size=4096, **options):
    batches = read(config, files, per_host_batch_size=size, **options)
    return np.concatenate([batch["features"]["x"].values for batch in batches])


def downloaded(bucket):
    """Leaves out the download that opening a file of GCS starts. We take only its head."""
    return sum(one.size for one in bucket.requests() if "bytes=" in one.line)


def stored(write, table, **options):
    write(table, sink := io.BytesIO(), **options)
    return sink.getvalue()


def as_npz(table, sink, save=np.savez):
    save(sink, **{name: table[name].to_numpy() for name in table.column_names})


def as_stream(table, sink):
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table, 500)


@cache
def table_of(rows, columns):
    """Random numbers, which do not compress. The first column is `x`."""
    values = np.random.default_rng(0).integers(2**31 - 1, size=(columns, rows), dtype=np.int32)
    return pa.table(list(values), ["x", *(f"c{number}" for number in range(1, columns))])


def lines_of(table, form):
    pad = np.random.default_rng(0).bytes(1000).hex()
    return "".join(form % (x, pad) for x in table["x"].to_pylist()).encode()


def ten_megabytes(format):
    """Returns the ids and the file."""
    wide, few = table_of(2**16, 40), table_of(5000, 1)
    plain = {"compression": None, "use_dictionary": False}
    if format == "gzip":
        few = table_of(2**15, 52)
        return few, gzip.compress(stored(csv.write_csv, few), 1)
    if format in ("csv", "json"):
        form, header = ("%d,%s\n", b"x,pad\n") if format == "csv" else ('{"x":%d,"p":"%s"}\n', b"")
        return few, header + lines_of(few, form)
    if format == "tfrecord":
        return few, tfrecord(example(x=[x], pad=[bytes(2000)]) for x in few["x"].to_pylist())
    write, options = {
        "parquet": (parquet.write_table, plain),
        "parquet of 256 groups": (parquet.write_table, plain | {"row_group_size": 256}),
        "parquet of 32 groups": (parquet.write_table, plain | {"row_group_size": 2048}),
        "arrow": (feather.write_feather, {"compression": "uncompressed"}),
        "arrow of 256 batches": (
            feather.write_feather,
            {"compression": "uncompressed", "chunksize": 256},
        ),
        "arrow lz4 of 32 batches": (feather.write_feather, {"chunksize": 2048}),
        "arrow stream": (as_stream, {}),
        "npz": (as_npz, {}),
    }[format]
    return wide, stored(write, wide, **options)


MOST_REQUESTS = dict.fromkeys(["gzip", "csv", "json", "tfrecord"], 6) | dict.fromkeys(
    [
        "parquet",
        "parquet of 256 groups",
        "parquet of 32 groups",
        "arrow",
        "arrow of 256 batches",
        "arrow lz4 of 32 batches",
        "arrow stream",
        "npz",
    ],
    24,
)


@pytest.mark.parametrize("format", MOST_REQUESTS)
def test_ten_megabytes_take_few_requests(gcs, s3, config, format):
    table, data = ten_megabytes(format)
    assert 8e6 < len(data) < 12e6
    on_s3 = [(s3, True)] * (format in ("gzip", "parquet of 32 groups"))
    for bucket, shuffle in [(gcs, False), (gcs, True), *on_s3]:
        bucket.put({"rows": data})
        ids = ids_of(config, bucket.uri("rows"), shuffle=shuffle)
        np.testing.assert_array_equal(np.sort(ids), np.sort(table["x"]))
        requests = bucket.requests()
        assert len(requests) <= MOST_REQUESTS[format]
        bucket.put({"rows": None})


@pytest.mark.parametrize("format", ["parquet", "arrow"])
def test_prepared_files_are_counted_by_their_footers_and_read_in_a_few(gcs, tmp_path, format):
    table = table_of(2**19 if format == "arrow" else 23 * 2**14, 4)
    features = "".join(f"features.{name}.table = 't'\n" for name in table.column_names)
    top = "tpu = 'v5e-4'\nglobal_batch_size = 65536\n"
    config = config_of(
        tmp_path, f"{top}tables.t = {{ vocabulary_size = {2**31 - 1}, dim = 8 }}\n{features}"
    )
    prepare(config, table, out := tmp_path / "out", format=format, shards=1)
    gcs.upload(out / "data", "data/")
    size = sum(map(len, gcs.objects().values()))
    assert 10e6 < size < 11e6
    assert read(out / "config.toml", gcs.uri("data"), per_host_batch_size=8).num_rows == len(table)
    assert downloaded(gcs) < size / 100
    local, remote = (
        ids_of(out / "config.toml", files, 2**16, shuffle=True)
        for files in (out / "data", gcs.uri("data"))
    )
    np.testing.assert_array_equal(remote, local)
    assert len(gcs.requests()) <= 12


@pytest.mark.parametrize("format", sorted(WRITERS.keys() - {"arrow stream"}))
def test_a_bucket_gives_the_batches_of_a_disk(gcs, config, tmp_path, small_ranges, format):
    for number in range(3):
        (tmp_path / "d").mkdir(exist_ok=True)
        written(tmp_path / "d", content(format, FIRST + 4000 * number, 4000), f"{number}")
    gcs.upload(tmp_path)
    for options in ({}, {"shuffle": True, "num_hosts": 2, "host_index": 1}):
        local, remote = (ids_of(config, x, **options) for x in (tmp_path / "d", gcs.uri("d")))
        np.testing.assert_array_equal(remote, local)


@pytest.mark.parametrize("format", ["arrow", "arrow stream"])
def test_a_shuffle_goes_on_in_a_bucket_or_is_refused(gcs, config, tmp_path, format):
    path = written(tmp_path, content(format, FIRST, 4000), "rows")
    gcs.upload(tmp_path)
    next(local := read(config, path, per_host_batch_size=1000, shuffle=True))
    resume = partial(ids_of, config, size=1000, shuffle=True, state=local.get_state())
    if format == "arrow":
        np.testing.assert_array_equal(resume(gcs.uri("rows")), resume(path))
    else:
        with pytest.raises(SpecError, match="rows would be shuffled differently"):
            resume(gcs.uri("rows"))


LAYOUTS = {
    "parquet": (parquet.write_table, {"row_group_size": 2**13, "use_dictionary": False}),
    "arrow": (feather.write_feather, {"compression": "uncompressed", "chunksize": 2**13}),
    "arrow of one batch": (
        feather.write_feather,
        {"compression": "uncompressed", "chunksize": 2**20},
    ),
    "arrow lz4": (feather.write_feather, {"chunksize": 2**13}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_host_downloads_about_its_share(gcs, config, small_ranges, layout):
    (write, options), table = LAYOUTS[layout], table_of(2**19, 4)
    gcs.put({"rows": stored(write, table, **options)})
    column = table["x"].nbytes
    for settings, share in [({}, 1), ({"num_hosts": 4, "shuffle": True}, 1 / 4)]:
        assert len(ids_of(config, gcs.uri("rows"), **settings)) == share * len(table)
        assert 0 <= downloaded(gcs) - share * column < column / 8 + 2**20  # With the metadata.


@pytest.mark.parametrize("format", ["parquet", "arrow", "csv"])
def test_resuming_downloads_little_of_what_was_read(gcs, config, small_ranges, monkeypatch, format):
    monkeypatch.setattr("tpuinput._sources.digests.SAMPLE_BYTES", 64)
    monkeypatch.setattr("tpuinput._storage.encodings.HEAD_BYTES", 64)
    table = table_of(2**19, 1)
    write, options = LAYOUTS.get(format, (csv.write_csv, {}))
    gcs.put({"rows": (data := stored(write, table, **options))})
    first = read(config, gcs.uri("rows"), per_host_batch_size=2**15)
    rest = list(first)[14:]
    state = first.get_state(14)
    gcs.requests()
    ids = ids_of(config, gcs.uri("rows"), state=state)
    np.testing.assert_array_equal(ids, np.concatenate([x["features"]["x"].values for x in rest]))
    assert downloaded(gcs) < len(data) / 5


@pytest.mark.parametrize("index", [False, True])
def test_a_large_row_group_is_streamed_from_any_row(
    gcs, tmp_path, small_ranges, monkeypatch, index
):
    monkeypatch.setattr(ahead, "MOST_HELD_BYTES", 2**14)
    monkeypatch.setattr("tpuinput._sources.blocks.BLOCK_ROWS", 1000)
    table, config = (
        table_of(2**15, 3),
        one_feature(tmp_path, data="dense=['c1', 'c2']", size=2**31 - 1),
    )
    gcs.put(
        {"rows": stored(parquet.write_table, table, data_page_size=2**12, write_page_index=index)}
    )
    hosts = [ids_of(config, gcs.uri("rows"), num_hosts=3, host_index=host) for host in range(3)]
    np.testing.assert_array_equal(np.concatenate(hosts), table["x"])


def test_a_stream_holds_a_bounded_part_of_its_file(gcs, small_ranges, monkeypatch):
    monkeypatch.setattr(downloads, "AHEAD_BYTES", 2**16)
    gcs.put({"rows": (data := np.random.default_rng(0).bytes(2**21))})
    (file,), at = list_files(gcs.uri("rows"), None, None), 0
    before, most = pa.total_allocated_bytes(), 0
    for piece in file.pieces(None, 10_000):
        assert piece == data[at : (at := at + 10_000)]
        most = max(most, pa.total_allocated_bytes() - before)
    assert at >= len(data) and most < 2**18
    assert downloaded(gcs) <= len(data)


def test_two_readers_of_one_file_each_download_it_once(gcs, small_ranges):
    gcs.put({"rows": (data := bytes(2**18))})
    (file,) = list_files(gcs.uri("rows"), None, None)
    first, second = (file.pieces(None, 1000) for _ in range(2))
    assert len(list(islice(first, 100))) + len(list(zip_longest(first, second))) == 100 + 263
    assert downloaded(gcs) <= 2 * len(data)


def test_a_compressed_npz_is_streamed(gcs, config, small_ranges):
    table = table_of(2**15, 8)
    gcs.put({"rows": (data := stored(as_npz, table, save=np.savez_compressed))})
    assert zipfile.ZipFile(io.BytesIO(data)).infolist()[0].compress_type
    np.testing.assert_array_equal(ids_of(config, gcs.uri("rows")), table["x"])
    assert downloaded(gcs) < len(data) / 2  # One array of eight, once more for its checksum.


def test_many_small_files_take_two_requests_each_and_at_once(gcs, config):
    gcs.put({f"d/{number:03}.csv": f"x\n{number}\n" for number in range(100)})
    gcs.delay(0.03)
    for shuffle in (False, True):
        batches = read(config, gcs.uri("d"), per_host_batch_size=100, shuffle=shuffle)
        assert sorted(next(batches)["features"]["x"].values) == list(range(100))
        assert batches.get_state()["step"] == 1
        assert gcs.most_at_once("csv") > 8
        assert len(gcs.requests()) <= 2 * 100 + 5


def test_prepare_opens_many_small_files_at_once(gcs, tmp_path, monkeypatch):
    monkeypatch.setattr(downloads, "KEPT_BYTES", 350)  # The files are more than it holds.
    gcs.put({f"d/{number:03}.csv": f"x\n{number}\n" for number in range(100)})
    gcs.delay(0.03)
    count_rows, at_once = pieces.count_rows, []

    def counted(*arguments):
        rows = count_rows(*arguments)
        at_once.append(gcs.most_at_once("csv"))
        return rows

    monkeypatch.setattr(pieces, "count_rows", counted)
    prepare(one_feature(tmp_path), gcs.uri("d"), tmp_path / "ready", num_threads=1)
    assert at_once[0] > 8 and gcs.most_at_once("csv") > 8
    assert sorted(ids_of(tmp_path / "ready/config.toml", tmp_path / "ready/data")) == [*range(100)]
