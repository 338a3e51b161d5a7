"""Entering a row group late gives the rows that pyarrow gives when it reads the whole file."""

import io
import os
import random
import re

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from pyarrow import fs, parquet

from tests.samples import config_of, ids_in, one_feature
from tpuinput import BatchError, read
from tpuinput._order.corpus import Corpus
from tpuinput._sources import blocks
from tpuinput._sources.formats import open_source
from tpuinput._sources.parquet import _pages, native_decoding, pages

CODECS = ["none", "snappy", "gzip", "zstd", "brotli", "lz4"]
SMALL_PAGES = {"data_page_size": 200, "write_batch_size": 16}
TRIALS = int(os.environ.get("TPUINPUT_FUZZ_FILES", 100))


@pytest.fixture(autouse=True)
def blocks_of_50(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_ROWS", 50)


@pytest.fixture
def decoded(monkeypatch):
    """The rows that each column is asked for, in Arrow's calls that skip pages."""
    monkeypatch.setattr(native_decoding, "_kind_of", lambda *_: None)
    counts, take = {}, pages.ColumnRun.take

    def counting(run, rows):
        table = take(run, rows)
        run.asked = getattr(run, "asked", 0) + rows
        counts.update({name: max(counts.get(name, 0), run.asked) for name in table.column_names})
        return table

    monkeypatch.setattr(pages.ColumnRun, "take", counting)
    return counts


def source_of(path, names, filesystem=None):
    features = "\n".join(f'f{n} = {{ table = "t", column = "{x}" }}' for n, x in enumerate(names))
    top = 'global_batch_size = 16\ntpu = "v5p-8"\ntables.t = { vocabulary_size = 9, dim = 8 }'
    config = config_of(path.parent, f"{top}\n[features]\n{features}")
    return open_source(Corpus(config, str(path), filesystem).files[0], config)


def rows_between(source, start, stop):
    columns, numbers = {}, []
    for block in source.blocks(start, stop, blocks.NO_SEEK_POINTS, small=True):
        numbers += block.numbers
        for name, column in block.load().items():
            columns.setdefault(name, []).extend(column.to_pylist())
    assert numbers == list(range(start + 1, stop + 1))
    return columns


def random_table(rng, rows):
    share = rng.choice([0, 0.1, 0.9])

    def maybe(value):
        return None if rng.random() < share else value

    def ids(most=4):
        return maybe([maybe(rng.randrange(2**40)) for _ in range(rng.randrange(most))])

    makers = {
        "number": lambda: maybe(rng.randrange(2**40)),
        "few": lambda: maybe(rng.randrange(3)),
        "flag": lambda: maybe(rng.random() < 0.5),
        "real": lambda: maybe(rng.random()),
        "word": lambda: maybe("w" * rng.randrange(9) + str(rng.randrange(300))),
        "list": ids,
        "long": lambda: ids(200 if rng.random() < 0.05 else 2),
        "words": lambda: maybe([str(rng.randrange(99)) for _ in range(rng.randrange(3))]),
        "lists": lambda: maybe([ids() for _ in range(rng.randrange(3))]),
        "struct": lambda: maybe({"a": maybe(rng.randrange(9)), "b": ids()}),
        "structs": lambda: maybe([{"a": rng.random(), "b": "x"} for _ in range(rng.randrange(3))]),
    }
    names = rng.sample(sorted(makers), rng.randint(1, 5))
    table = pa.table({name: [makers[name]() for _ in range(rows)] for name in names})
    extras = {
        pa.field("required", pa.int64(), False): range(rows),
        pa.field("pair", pa.list_(pa.int32(), 2)): [[row, -row] for row in range(rows)],
        pa.field("category", pa.dictionary(pa.int32(), pa.string())): map(str, range(rows)),
    }
    tags = pa.field("map", pa.map_(pa.string(), pa.int8()))
    extras[tags] = [[(f"key {row}", 1)] * (row % 2) for row in range(rows)]
    for field in rng.sample(list(extras), rng.randrange(3)):
        table = table.append_column(field, pa.array(extras[field], field.type))
    return table


def write_with_pyarrow(rng, table, path):
    options = {
        "compression": rng.choice(CODECS),
        "data_page_version": rng.choice(["1.0", "2.0"]),
        "data_page_size": rng.choice([1, 300, 2000]),
        "write_batch_size": rng.choice([7, 64]),
        "max_rows_per_page": rng.choice([33, 20_000]),
        "row_group_size": rng.choice([400, 10_000]),
        "dictionary_pagesize_limit": rng.choice([500, 2**20]),
    }
    flags = ["use_dictionary", "write_page_index", "write_page_checksum", "write_statistics"]
    options |= {flag: rng.random() < 0.5 for flag in flags}
    if not options["use_dictionary"]:
        encodings = {"required": "DELTA_BINARY_PACKED", "word": "DELTA_BYTE_ARRAY"}
        options["column_encoding"] = encodings | {"real": "BYTE_STREAM_SPLIT"}
    parquet.write_table(table, path, **options)


def write_with_polars(rng, table, path):
    codec = rng.choice(["uncompressed", *CODECS[1:]])
    pl.from_arrow(table).write_parquet(path, compression=codec, data_page_size=300)


def write_with_duckdb(rng, table, path):
    duckdb.from_arrow(table).write_parquet(str(path), compression=rng.choice(["snappy", "zstd"]))


@pytest.mark.parametrize(
    ("write", "trials"),
    [(write_with_pyarrow, TRIALS), (write_with_polars, TRIALS // 4), (write_with_duckdb, 4)],
    ids=["pyarrow", "polars", "duckdb"],
)
def test_any_rows_of_any_file_are_those_of_read_table(tmp_path, decoded, write, trials):
    tries = skips = 0
    for seed in range(trials):
        rng, path = random.Random(seed), tmp_path / f"{seed}.parquet"
        write(rng, random_table(rng, 700), path)
        table = parquet.read_table(path)
        names = rng.sample(table.column_names, rng.randint(1, table.num_columns))
        remote = fs.SubTreeFileSystem("/", fs.LocalFileSystem()) if seed % 3 == 0 else None
        source = source_of(path, names, remote)
        for start in (rng.randrange(700), rng.randrange(600, 700), 699):
            stop = rng.choice([700, rng.randint(start + 1, 700)])
            decoded.clear()
            expected = table.select(names)[start:stop].to_pydict()
            assert rows_between(source, start, stop) == expected, (seed, start, stop)
            tries, skips = tries + 1, skips + bool(decoded)
    assert skips > tries / 2 or write is write_with_duckdb  # It writes one page for a column.


def long_table(rows=2000):
    lists = [[row] * (row % 7) for row in range(rows)]
    deep = [[[row]] * (row % 3) for row in range(rows)]
    words = [None if row % 5 == 0 else f"w{row}" for row in range(rows)]
    seen = [
        [{"id": row, "title": "t" * 9 + str(row)}, None][: row % 3] or None for row in range(rows)
    ]
    return pa.table({"x": range(rows), "word": words, "list": lists, "deep": deep, "seen": seen})


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("index", [False, True])
def test_only_the_pages_from_the_row_on_are_decoded(tmp_path, decoded, codec, version, index):
    table, path = long_table(), tmp_path / "p"
    options = {"compression": codec, "data_page_version": version, "write_page_index": index}
    parquet.write_table(table, path, dictionary_pagesize_limit=4000, **options, **SMALL_PAGES)
    for start in (300, 1800):  # Pages that use the dictionary, and plain ones.
        decoded.clear()
        found = rows_between(source_of(path, table.column_names), start, start + 200)
        assert found == table[start : start + 200].to_pydict()
        assert sorted(decoded) == sorted(table.column_names)
        assert all(200 <= rows < 450 for rows in decoded.values()), decoded


def test_polars_pages_are_skipped(tmp_path, decoded):
    table, path = long_table().select(["x", "list", "deep"]), tmp_path / "p"
    pl.from_arrow(table).write_parquet(path, data_page_size=400)
    found = rows_between(source_of(path, table.column_names), 1800, 2000)
    assert found == table[1800:].to_pydict()
    assert len(decoded) == 3 and 200 <= min(decoded.values()) < 450


@pytest.mark.parametrize("start", [700, 1500])
def test_a_page_that_starts_inside_a_row_is_not_entered(tmp_path, decoded, start):
    """Older writers cut pages anywhere. Here, the first level of a page is set to 1."""
    table, path = pa.table({"x": [[row] for row in range(2000)]}), tmp_path / "p"
    options = {"compression": "none", "use_dictionary": False, "write_statistics": False}
    parquet.write_table(table, path, max_rows_per_page=8, **options)
    # A run of eight 0s and a group of eight packed levels take the same two bytes.
    parts = path.read_bytes().split(b"\2\0\0\0\x10\0")
    assert len(parts) == 251
    content = b"".join(
        part + b"\2\0\0\0" + (b"\3\1" if page % 5 else b"\x10\0")
        for page, part in enumerate(parts[:-1])
    )
    # That leaves 1,800 rows, which the footer says for the file and then for the row group.
    head, middle, values, tail = re.split(rb"\x16\xa0\x1f", parts[-1])
    rows, same = b"\x16\x90\x1c", b"\x16\xa0\x1f"
    path.write_bytes(content + head + rows + middle + same + values + rows + tail)
    table = parquet.read_table(path)
    assert len(table) == 1800 and table["x"][7].as_py() == [7, 8]
    source = source_of(path, ["x"])
    for row in range(start, start + 40):
        assert rows_between(source, row, row + 9) == table[row : row + 9].to_pydict()
        assert 9 <= decoded.pop("x") < 9 + 36  # Every fifth page starts with a whole row.


def test_a_name_with_a_dot_is_no_field_of_a_struct(tmp_path, decoded):
    table = pa.table({"a": range(900), "a.b": [{"c": -row} for row in range(900)]})
    parquet.write_table(table, path := tmp_path / "p", **SMALL_PAGES)
    assert rows_between(source_of(path, ["a"]), 800, 900) == {"a": list(range(800, 900))}
    assert list(decoded) == ["a"]


@pytest.mark.filterwarnings("ignore:shuffle=True can draw")
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_resumed_reader_goes_on_inside_a_row_group(tmp_path, monkeypatch, decoded, shuffle):
    monkeypatch.setattr("tpuinput._sources.parquet.source._WHOLE_GROUP_BYTES", 100)
    parquet.write_table(long_table(), path := tmp_path / "p", row_group_size=1000, **SMALL_PAGES)
    options = {"per_host_batch_size": 20, "shuffle": shuffle, "shuffle_buffer_size": 40}
    unbroken, resumed = (read(one_feature(tmp_path, size=2000), path, **options) for _ in range(2))
    ids = ids_in(unbroken)
    assert sorted(ids) == list(range(2000)) and not decoded
    resumed.set_state(unbroken.get_state(90))
    assert ids_in(resumed) == ids[1800:] and decoded["x"] < 600


def test_the_checksums_of_the_pages_that_are_used_are_verified(tmp_path):
    table, path = pa.table({"x": np.arange(1000) + 2**40}), tmp_path / "p"
    options = {"compression": "none", "use_dictionary": False, "write_statistics": False}
    parquet.write_table(table, path, write_page_checksum=True, **options, **SMALL_PAGES)
    content = path.read_bytes()

    def with_wrong_value(row):
        old, new = (np.int64(2**40 + one).tobytes() for one in (row, row + 1))
        (damaged := tmp_path / f"{row}.parquet").write_bytes(content.replace(old, new))
        return source_of(damaged, ["x"])

    assert rows_between(with_wrong_value(400), 900, 1000) == table[900:].to_pydict()
    for row in (899, 990):
        with pytest.raises(BatchError, match=r"damaged.*CRC"):
            rows_between(with_wrong_value(row), 900, 1000)


@pytest.mark.parametrize("index", [False, True])
@pytest.mark.parametrize("version", ["1.0", "2.0"])
def test_a_flipped_bit_gives_no_rows_that_decoding_from_the_start_does_not(
    tmp_path, monkeypatch, index, version
):
    table, rng = long_table(400).select(["x", "list"]), random.Random(0)
    options = {"write_page_index": index, "data_page_version": version, "write_statistics": False}
    options |= {"write_page_checksum": True, "use_dictionary": ["x"], "store_schema": False}
    parquet.write_table(table, sink := io.BytesIO(), **options, **SMALL_PAGES)
    content, expected, outcomes = sink.getvalue(), table[300:].to_pydict(), set()
    # Checksums cover the rest. A header starts with its type, and the footer follows the index.
    headers = [one.start() for one in re.finditer(rb"\x15[\0\4\6]\x15", content)]
    footer = len(content) - 8 - int.from_bytes(content[-8:-4], "little")
    places = [at + step for at in headers for step in range(30)]
    places += [*range(footer - 400 * index, len(content))]

    def outcome(path):
        try:
            return rows_between(source_of(path, ["x", "list"]), 300, 400)
        except BatchError:
            return "refused"

    for trial in range(TRIALS):
        damaged, at = bytearray(content), rng.choice(places)
        damaged[at] ^= 1 << rng.randrange(8)
        (path := tmp_path / f"{trial}.parquet").write_bytes(damaged)
        if (found := outcome(path)) not in (expected, "refused"):
            with monkeypatch.context() as patch:
                patch.setattr(
                    "tpuinput._sources.parquet.footer.ParquetFooter.entries", lambda *_: []
                )
                assert found == outcome(path), at
        outcomes.add(found == "refused")
    assert outcomes == {False, True}


class CountingStore(fs.FileSystemHandler):
    """A remote store of local files, which records the size of each read."""

    def __init__(self):
        self.reads = []

    def get_type_name(self):
        return "counting"

    def normalize_path(self, path):
        return path

    def get_file_info(self, paths):
        return fs.LocalFileSystem().get_file_info(paths)

    def open_input_file(self, path):
        reads = self.reads

        class Counted(io.FileIO):
            def read(self, size=-1):
                reads.append(len(data := super().read(size)))
                return data

        return pa.PythonFile(Counted(path), "r")


CountingStore.__abstractmethods__ = frozenset()


@pytest.mark.parametrize("index", [False, True])
def test_a_remote_group_is_entered_in_a_few_requests(tmp_path, monkeypatch, index):
    monkeypatch.setattr("tpuinput._storage.remote.ahead.MOST_HELD_BYTES", 2**20)  # As if large.
    monkeypatch.setattr("tpuinput._storage.remote.downloads.SMALL_BYTES", 0)
    values, path = np.random.default_rng(0).integers(2**62, size=400_000), tmp_path / "p"
    table = pa.table({"x": values, "list": pa.ListArray.from_arrays(range(400_001), values)})
    parquet.write_table(table, path, write_page_index=index, use_dictionary=False)
    source = source_of(path, ["x", "list"], fs.PyFileSystem(store := CountingStore()))
    rows_between(source, 0, 10)
    store.reads.clear()
    assert rows_between(source, 370_000, 370_010) == table[370_000:370_010].to_pydict()
    assert len(store.reads) <= 14  # Each column has 20 pages.
    assert sum(store.reads) < path.stat().st_size * (0.15 if index else 1.15)


def test_the_head_of_snappy_is_what_snappy_gives():
    rng = random.Random(0)
    words = [rng.randbytes(rng.choice([1, 5, 70, 300])) for _ in range(40)]
    for content in (b"", bytes(999), rng.randbytes(70_000), b"".join(rng.choices(words, k=2000))):
        stored = pa.compress(content, "snappy", asbytes=True)
        for size in (0, 1, 4, 61, 998, 69_000, 10**6):
            assert _pages.snappy_head(stored, size) == content[:size]
            assert content.startswith(_pages.snappy_head(stored[:size], 10**6))


def test_levels_are_counted_as_the_format_defines():
    # The specification's example packs 0 to 7 in 3 bits each. Then come 300 zeros, and 2 fives.
    levels = bytes([3, 0b10001000, 0b11000110, 0b11111010, 0xD8, 4, 0, 4, 5])
    counts = [_pages.count_zero_levels(levels, 3, n) for n in (0, 1, 8, 9, 308, 310, 311)]
    assert counts == [0, 1, 1, 2, 301, 301, -1]
    assert _pages.count_zero_levels(levels[:3], 3, 8) == -1
