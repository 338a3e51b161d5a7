"""The native decoder gives the rows that pyarrow does, or leaves them to it."""

import random
import subprocess

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import fs, parquet

from tests.conftest import ROOT
from tests.pack.test_kernel_builds import QUICK_SANITIZE
from tests.sources.test_parquet_pages import (
    SMALL_PAGES,
    TRIALS,
    CountingStore,
    rows_between,
    source_of,
    write_with_duckdb,
    write_with_polars,
)
from tpuinput import BatchError
from tpuinput._sources import blocks
from tpuinput._sources.parquet import arrow_decoding, native_decoding, source

TYPES = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64", "f4", "f8"]


@pytest.fixture(autouse=True)
def blocks_of_50(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_ROWS", 50)


@pytest.fixture
def by_arrow(monkeypatch):
    """The columns that Arrow has decoded."""
    names, take = set(), arrow_decoding.ArrowDecoder.take

    def noting(decoder, rows):
        names.update((table := take(decoder, rows)).column_names)
        return table

    monkeypatch.setattr(arrow_decoding.ArrowDecoder, "take", noting)
    return names


def random_numbers(rng, dtype, count):
    """They repeat in runs or at random, among few values or many."""
    limits = np.iinfo(dtype) if dtype.kind in "iu" else np.iinfo(np.int32)
    values = rng.integers(limits.min, limits.max, rng.choice([1, 2, 9, 5000]), limits.dtype)
    picks = np.repeat(rng.integers(len(values), size=count), rng.choice([1, 1, 20], count))
    return values.astype(dtype)[picks[:count]]


def random_values(rng, kind, count, mask=None):
    if kind not in (pa.string(), pa.binary()):
        return pa.array(random_numbers(rng, np.dtype(kind.to_pandas_dtype()), count), mask=mask)
    numbers, longest = random_numbers(rng, np.dtype("u2"), count), rng.choice([1, 3, 90])
    return pa.array([f"é{x}" * (int(x) % longest) for x in numbers], kind, mask=mask)


def random_table(seed, rows=700, types=(*TYPES, *["string", "binary"] * 2)):
    rng, fields, columns = np.random.default_rng(seed), [], []
    for number in range(rng.integers(1, 6)):
        kind, nullable = pa.type_for_alias(rng.choice(types)), rng.random() < 0.7
        mask = rng.random(rows) < nullable * rng.choice([0, 0.1, 0.9, 1])
        item = pa.field("item", kind, rng.random() < 0.7)
        if (shape := rng.choice(["flat", "list", "fixed"])) == "flat":
            column = random_values(rng, kind, rows, mask)
        elif shape == "fixed":
            values = random_values(rng, kind, 3 * rows)
            column = pa.FixedSizeListArray.from_arrays(values, type=pa.list_(item, 3))
        else:
            lengths = rng.integers(rng.integers(2), rng.choice([2, 4, 40]), rows) * ~mask
            lengths[rng.integers(rows)] *= 50  # Far more than its block's share.
            values, cuts = random_values(rng, kind, lengths.sum()), np.append(0, lengths.cumsum())
            column = pa.ListArray.from_arrays(cuts, values, pa.list_(item), mask=pa.array(mask))
        fields.append(pa.field(f"c{number}", column.type, nullable))
        columns.append(column)
    return pa.table(columns, schema=pa.schema(fields))


def write_with_pyarrow(rng, table, path):
    options = {
        "compression": rng.choice(["none", "snappy", "snappy", "gzip", "zstd", "brotli"]),
        "data_page_version": rng.choice(["1.0", "2.0"]),
        "version": rng.choice(["2.4", "2.6"]),
        "data_page_size": rng.choice([1, 300, 2**20]),
        "write_batch_size": rng.choice([7, 1024]),
        "row_group_size": rng.choice([40, 400, 10_000]),
        "dictionary_pagesize_limit": rng.choice([500, 2**20]),
    }
    flags = ["use_dictionary", "write_page_index", "write_page_checksum", "write_statistics"]
    parquet.write_table(table, path, **options, **{flag: rng.random() < 0.6 for flag in flags})


def write_as_polars_does(rng, table, path):
    write_with_polars(random.Random(rng.choice([0, 1])), table, path)  # Neither picks LZ4.


@pytest.mark.parametrize(
    ("write", "trials"),
    [(write_with_pyarrow, TRIALS), (write_as_polars_does, TRIALS // 4), (write_with_duckdb, 10)],
    ids=["pyarrow", "polars", "duckdb"],
)
def test_any_rows_are_those_of_read_table(tmp_path, monkeypatch, by_arrow, write, trials):
    for seed in range(trials):
        rng, path = random.Random(seed), tmp_path / f"{seed}.parquet"
        write(rng, random_table(seed), path)
        # With the first, no page is kept from block to block.
        monkeypatch.setattr(source, "_LANE_BYTES", rng.choice([200, 3000, 2**24]))
        table, remote = parquet.read_table(path), fs.PyFileSystem(CountingStore())
        found = source_of(path, table.column_names, remote if seed % 3 == 0 else None)
        for start in (0, rng.randrange(700), 699):
            stop = rng.choice([700, rng.randint(start + 1, 700)])
            assert rows_between(found, start, stop) == table[start:stop].to_pydict(), (seed, start)
        assert not by_arrow or found._footer.is_repetitive, seed
        by_arrow.clear()


def test_categories_are_their_words(tmp_path, by_arrow):
    words = pa.array(["b", None, "a", "b"] * 50).dictionary_encode()
    parquet.write_table(pa.table({"x": words}), path := tmp_path / "p")
    assert rows_between(source_of(path, ["x"]), 0, 200) == {"x": words.to_pylist()} and not by_arrow


def test_other_columns_are_decoded_beside_them(tmp_path, by_arrow):
    numbers = np.arange(900)
    table = pa.table({"day": numbers.astype("M8[D]"), "x": numbers, "flag": numbers % 3 == 0})
    table = table.append_column("small", pa.array(numbers % 100, pa.int8()))
    parquet.write_table(table, path := tmp_path / "p", row_group_size=500, **SMALL_PAGES)
    found = source_of(path, table.column_names)
    for start in (0, 333):
        assert rows_between(found, start, 900) == table[start:].to_pydict()
    assert by_arrow == {"day", "flag"}
    columns = next(found.blocks(0, 9, blocks.NO_SEEK_POINTS, small=False)).load()
    assert {name: one.type for name, one in columns.items()} == {
        x.name: x.type for x in table.schema
    }


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compression": "lz4"},
        {"use_dictionary": False, "column_encoding": {"x": "DELTA_BINARY_PACKED"}},
    ],
)
def test_arrow_goes_on_from_what_the_native_decoder_cannot_take(tmp_path, by_arrow, options):
    lists = [[row, None if row == 420 else 1] for row in range(900)]
    table = pa.table({"x": range(900), "list": lists})
    parquet.write_table(table, path := tmp_path / "p", **options, **SMALL_PAGES)
    assert rows_between(source_of(path, ["x", "list"]), 0, 900) == table.to_pydict()
    assert by_arrow == {"x", "list"}


def test_blocks_may_be_loaded_in_any_order(tmp_path):
    parquet.write_table(pa.table({"x": range(900)}), path := tmp_path / "p")
    found = list(source_of(path, ["x"]).blocks(0, 900, blocks.NO_SEEK_POINTS, small=True))
    for block in random.Random(0).sample(found, len(found)):
        assert [x + 1 for x in block.load()["x"].to_pylist()] == list(block.numbers)


def test_a_run_that_cannot_keep_its_pages_takes_larger_blocks(tmp_path, monkeypatch):
    table = pa.table({f"c{n}": np.arange(4000) for n in range(4)})  # Dictionaries of 128 kB.
    parquet.write_table(table, path := tmp_path / "p")

    def sizes(budget):
        monkeypatch.setattr(source, "_LANE_BYTES", budget)
        found = source_of(path, table.column_names).blocks(
            0, 4000, blocks.NO_SEEK_POINTS, small=True
        )
        return max(len(block.numbers) for block in found)

    assert [sizes(200_000), sizes(65_000), sizes(100)] == [50, 1334, 667]


def test_a_copy_in_another_folder_has_the_same_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "_LANE_BYTES", 9000)
    cuts = []
    for path in (tmp_path / "a/p", tmp_path / "b/p"):
        path.parent.mkdir()
        parquet.write_table(pa.table({"x": range(4000)}), path)
        found = source_of(path, ["x"]).blocks(0, 4000, blocks.NO_SEEK_POINTS, small=True)
        cuts.append([block.numbers for block in found])
    assert cuts[0] == cuts[1] and 2 < len(cuts[0]) < 10


def test_a_flipped_bit_gives_no_other_rows_than_arrow_does(tmp_path, monkeypatch):
    def outcome(path, names):
        try:
            return repr(rows_between(source_of(path, names), 0, 100))
        except (BatchError, UnicodeError):
            return "refused"

    outcomes = set()
    for seed in range(2 * TRIALS):
        rng, table, path = random.Random(seed), random_table(seed, 100), tmp_path / f"{seed}"
        write_with_pyarrow(rng, table, path)
        whole, content = outcome(path, table.column_names), bytearray(path.read_bytes())
        footer = len(content) - 8 - int.from_bytes(content[-8:-4], "little")
        content[rng.randrange(5, footer)] ^= 1 << rng.randrange(8)
        (path := tmp_path / f"{seed}.parquet").write_bytes(content)
        found = outcome(path, table.column_names)
        with monkeypatch.context() as patch:
            patch.setattr(native_decoding, "_kind_of", lambda *_: None)
            assert found in (whole, outcome(path, table.column_names)), seed
        outcomes.add(found if found == "refused" else found == whole)
    assert outcomes == {"refused", True, False}


def test_mangled_pages_under_gccs_sanitizers(tmp_path):
    native, kernel = ROOT / "tpuinput/_sources/parquet/native", ROOT / "tpuinput/_pack/kernel"
    sources = [path for path in native.glob("*.cc") if path.name != "binding.cc"]
    sources += [
        kernel / "block.cc",
        kernel / "thread_pool.cc",
        ROOT / "tests/sources/mangle_pages.cc",
    ]
    (whole := tmp_path / "all.cc").write_text("".join(f'#include "{path}"\n' for path in sources))
    folders = (f"-I{folder}" for folder in (native, kernel, ROOT / "tpuinput/_batch/rows"))
    command = ["g++", "-std=c++17", "-pthread", "-D_GLIBCXX_ASSERTIONS", *QUICK_SANITIZE, *folders]
    subprocess.run([*command, whole, "-o", tmp_path / "mangle"], check=True, timeout=600)
    cases = []
    for seed in range(TRIALS // 2):
        rng, table = random.Random(seed), random_table(seed, 200).select([0])
        options = {"compression": rng.choice(["none", "snappy"]), "use_dictionary": seed % 3 > 0}
        options["data_page_version"] = rng.choice(["1.0", "2.0"])
        parquet.write_table(table, path := tmp_path / f"{seed}", **options, **SMALL_PAGES)
        numbers = source_of(path, ["c0"])._native
        if not numbers.names:
            continue
        leaf = numbers.footer.metadata.schema.column(0)
        _, letter, lists, *flags = native_decoding._kind_of(table.field(0), leaf)
        fields = [letter, len(lists) // 2, *map(int, flags), 200, *numbers.chunks[0, 0]]
        cases.append(" ".join(map(str, [seed, *fields])))
    done = subprocess.run(
        [tmp_path / "mangle"], input="\n".join(cases), cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (0, f"{len(cases)} files\n"), done.stderr[-4000:]
