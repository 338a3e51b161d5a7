"""A flipped bit gives an error or the right rows, in every file that has checksums."""

import bz2
import gzip
import io
import zipfile

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pytest
import zstandard
from pyarrow import fs, parquet

import tpuinput
from tests.samples import checked, config_of, one_feature, written
from tpuinput import BatchError, Error, SpecError
from tpuinput._sources import _decoders, checksums

pytestmark = pytest.mark.filterwarnings("ignore:shuffle=True can draw")
ROWS, NO_LIMITS = 600, "v5e-4"
RNG = np.random.default_rng(0)
COLUMNS = {"x": RNG.integers(1000, size=ROWS), "y": RNG.random(ROWS, np.float32)}
LOG = pa.table(COLUMNS | {"seen": [list(range(i % 7)) for i in range(ROWS)]})
LISTS = "label = 'y'\n[features.seen]\ntable = 't'"


def batches_of(config, path, **options):
    """Returns those that came before any error, and the error."""
    found = []
    try:
        for one in tpuinput.read(config, path, per_host_batch_size=100, num_threads=1, **options):
            found.append([x.tolist() for x in (*one["features"].values(), one["label"])])
    except Error as error:
        return found, error
    return found, None


def flipped(content, bit):
    changed = bytearray(content)
    changed[bit // 8] ^= 1 << bit % 8
    return bytes(changed)


def refusals(config, path, bits, **options):
    """Flips each bit in turn. No wrong batch may come, not even ahead of an error."""
    content, (right, error), refused = path.read_bytes(), batches_of(config, path, **options), 0
    assert right and not error
    for bit in bits:
        path.write_bytes(flipped(content, bit))
        found, error = batches_of(config, path, **options)
        assert found == (right[: len(found)] if error else right), bit
        refused += bool(error)
    path.write_bytes(content)
    return refused


def some_bits(path, count, last_bytes=0):
    size = 8 * path.stat().st_size
    return np.random.default_rng(0).integers(size - (8 * last_bytes or size), size, count).tolist()


def prepared(folder, format, rows=LOG):
    config = one_feature(folder, data=LISTS)
    tpuinput.prepare(config, rows, folder / "out", format=format, shards=1, tpu=NO_LIMITS)
    return tpuinput.load_config(folder / "out/config.toml"), next((folder / "out/data").iterdir())


@pytest.mark.parametrize("format", ["arrow", "parquet", "tfrecord"])
def test_a_flipped_bit_in_a_shard(tmp_path, format):
    config, shard = prepared(tmp_path, format)
    assert refusals(config, shard, some_bits(shard, 40)) >= 39
    assert refusals(config, shard, [*some_bits(shard, 24, 64), 3, 30]) >= 16
    for options in ({"num_hosts": 3, "host_index": 1}, {"num_hosts": 2, "shuffle": True}):
        assert refusals(config, shard, some_bits(shard, 8), **options)


@pytest.mark.large
@pytest.mark.parametrize("format", ["arrow", "parquet", "tfrecord"])
def test_every_byte_of_a_shard(tmp_path, format):
    config, shard = prepared(tmp_path, format, LOG[:20])
    size = shard.stat().st_size
    # The 8 bytes that announce the checksums are all that may go unnoticed.
    assert refusals(config, shard, [8 * n + n % 8 for n in range(size)]) >= size - 8


@pytest.mark.parametrize("chunk", [8, 12, 64])
def test_chunks_have_the_checksums_of_records(chunk):
    data = np.random.default_rng(0).bytes(7 * chunk + 5)
    expected = [checked(data[at : at + chunk])[-4:] for at in range(0, len(data), chunk)]
    found = _decoders.chunk_checksums(np.frombuffer(data, np.uint8), chunk)
    assert found.tobytes() == b"".join(expected)


def test_a_remote_shard_is_verified(tmp_path):
    config, shard = prepared(tmp_path, "arrow")
    system = fs.SubTreeFileSystem("/", fs.LocalFileSystem())
    assert refusals(config, shard, some_bits(shard, 8), filesystem=system) == 8


@pytest.mark.parametrize("format", ["arrow", "parquet"])
def test_other_readers_open_a_shard(tmp_path, format):
    _, shard = prepared(tmp_path, format)
    if format == "arrow":
        tables = [pa.ipc.open_file(shard).read_all(), pl.read_ipc(shard).to_arrow()]
    else:
        tables = [parquet.read_table(shard), pl.read_parquet(shard).to_arrow()]
        tables.append(pa.table(duckdb.read_parquet(str(shard))))
    for table in tables:
        assert sorted(table["ids/x"].to_pylist()) == sorted(COLUMNS["x"])


def parquet_of(padding):
    table = pa.table({"x": [1], "y": [0.5]}).replace_schema_metadata({"": "." * padding})
    with parquet.ParquetWriter(sink := io.BytesIO(), table.schema, store_schema=False) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({"pad": "." * padding})
    return sink.getvalue()


def test_a_footer_may_end_anywhere_about_the_end_of_a_chunk(tmp_path):
    config, first = one_feature(tmp_path, data="label='y'"), 4096 + 200 - len(parquet_of(200))
    for padding in range(first - 4, first + 14):
        content = b"".join(checksums.with_checksums(pa.py_buffer(parquet_of(padding))))
        assert batches_of(config, path := written(tmp_path, content))[0][0][0][0] == [1]
        assert pl.read_parquet(path)["x"].to_list() == [1]
        covered = int.from_bytes(content[-34:-26], "little")
        chunks = [content[:covered][at : at + 4096] for at in range(0, covered, 4096)]
        assert content[covered:-34] == b"".join(checked(one)[-4:] for one in chunks)


def test_the_last_bytes_of_a_shard_tell_it_from_any_other(tmp_path):
    ends = set()
    for name, first in (("a", 0.0), ("b", 1.0)):
        (tmp_path / name).mkdir()
        rows = LOG.set_column(1, "y", pa.array([first, *COLUMNS["y"][1:].tolist()]))
        ends.add(prepared(tmp_path / name, "arrow", rows)[1].read_bytes()[-34:])
    assert len(ends) == 2


def test_a_shard_of_a_later_version_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checksums, "VERSION", 2)
        content = b"".join(checksums.with_checksums(pa.py_buffer(parquet_of(0))))
    _, error = batches_of(one_feature(tmp_path), written(tmp_path, content))
    assert isinstance(error, SpecError) and "Upgrade" in str(error)


WORDS = """
global_batch_size = 16
tpu = "v5e-4"
tables.t = { vocabulary = "words.txt", dim = 8 }
features.x.table = "t"
data.label = "y"
"""


def test_an_earlier_day_is_read_with_the_config_of_a_longer_vocabulary(tmp_path):
    for day, words in enumerate((["a", "b"], ["a", "b", "c"])):
        written(tmp_path, "\n".join(words), "words.txt")
        rows = pa.table({"x": [words[-1]], "y": [day]})
        tpuinput.prepare(config_of(tmp_path, WORDS), rows, tmp_path / str(day))
    ((ids, _),), _ = batches_of(tmp_path / "1/config.toml", tmp_path / "*/data")
    assert ids[:2] == [[2], [3]]


def test_a_flipped_bit_in_the_copy_of_a_vocabulary(tmp_path):
    written(tmp_path, "a\nb\n", "words.txt")
    tpuinput.prepare(config_of(tmp_path, WORDS), pa.table({"x": ["a"], "y": [1]}), tmp_path / "out")
    (copy,) = (tmp_path / "out/vocabularies").iterdir()
    copy.write_bytes(flipped(copy.read_bytes(), 1))
    with pytest.raises(SpecError, match="has changed"):
        tpuinput.parse(tpuinput.load_config(tmp_path / "out/config.toml").prepared_from)(
            {"x": ["c"]}
        )


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_flipped_bit_in_npz_on_the_first_of_two_hosts(tmp_path, small_blocks, save, monkeypatch):
    monkeypatch.setattr("tpuinput._sources.blocks.BLOCK_ROWS", 100)
    rng, path = np.random.default_rng(0), tmp_path / "rows.npz"
    save(path, x=rng.integers(1000, size=4000).astype(np.int16), y=rng.random(4000, np.float32))
    config, bits = one_feature(tmp_path, data="label='y'"), some_bits(path, 40)
    assert refusals(config, path, bits, num_hosts=2) >= 38
    assert refusals(config, path, some_bits(path, 20, 130), num_hosts=2)


@pytest.mark.large
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_every_bit_of_the_headers_of_an_npz(tmp_path, save):
    """Its column may be absent, so a damaged name must not pass for that."""
    path = tmp_path / "rows.npz"
    save(path, x=np.tile(COLUMNS["x"], 2), y=np.tile(COLUMNS["y"], 2))
    config, size = one_feature(tmp_path, data="label='y'\noptional=['x']"), path.stat().st_size
    bits = [*range(8 * 140), *range(8 * (size - 130), 8 * size)]
    assert refusals(config, path, bits, num_hosts=4)


def test_an_npz_whose_shape_was_damaged_is_not_counted(tmp_path):
    np.savez(path := tmp_path / "rows.npz", x=np.arange(8000))
    path.write_bytes(path.read_bytes().replace(b"(8000,)", b"(0000,)"))
    with pytest.raises(zipfile.BadZipFile):
        zipfile.ZipFile(path).read("x.npy")
    with pytest.raises(BatchError, match="damaged"):
        tpuinput.read(one_feature(tmp_path), path, per_host_batch_size=8).num_rows  # noqa: B018


def test_a_flipped_bit_in_a_parquet_page(tmp_path):
    path, plain = tmp_path / "rows", {"compression": None, "use_dictionary": False}
    parquet.write_table(pa.table(COLUMNS), path, write_page_checksum=True, **plain)
    start = path.read_bytes().index(COLUMNS["y"].tobytes())
    bits = range(8 * start, 8 * (start + 4 * ROWS), 4001)
    assert refusals(one_feature(tmp_path, data="label='y'"), path, bits, num_hosts=2) == len(bits)


COMPRESSORS = {
    "gzip": lambda text: gzip.compress(text, 0),
    "zstd": zstandard.ZstdCompressor(write_checksum=True).compress,
    "bz2": bz2.compress,
}


@pytest.mark.parametrize("codec", COMPRESSORS)
def test_a_host_that_stops_before_the_checksum_of_a_stream(tmp_path, monkeypatch, codec):
    monkeypatch.setattr("tpuinput._sources.blocks.PIECE_BYTES", 1024)
    text = "x,y\n" + "".join(f"{x},{y}\n" for x, y in zip(*COLUMNS.values(), strict=True))
    path = written(tmp_path, COMPRESSORS[codec](text.encode()))
    config, bits = one_feature(tmp_path, data="label='y'"), some_bits(path, 12)
    assert refusals(config, path, bits, num_hosts=4) == 12
