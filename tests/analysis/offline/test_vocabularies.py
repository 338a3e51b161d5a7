"""`build_vocabularies`, against a `Counter` and the plain definition of the skew."""

import os
import random
import shutil
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import tpuinput
from tests.analysis.offline.logs import lines_of, one_table, shop_rows, write_shop
from tests.samples import CONFIGS, rows_of, written
from tpuinput import SpecError, build_vocabularies

ROWS = shop_rows(3000)


def item_counts(rows):
    return Counter(word for row in rows for word in [row["item"], *row["seen"].split("|")] if word)


def skew_of(ids, shards):
    loads = np.bincount(np.asarray(ids) % shards, minlength=shards)
    return loads.max() / loads.mean()


def test_counts_over_all_of_a_tables_features_and_reports_what_read_gives(tmp_path):
    config, data = write_shop(tmp_path, ROWS, files=3)
    found, counts = build_vocabularies(config, data), item_counts(ROWS)
    assert sorted(lines_of(tmp_path / "items.txt")) == sorted(w for w in counts if counts[w] > 1)
    assert set(lines_of(tmp_path / "users.txt")) == {str(row["user"]) for row in ROWS}
    ids = [
        one
        for batch in tpuinput.read(config, data, per_host_batch_size=1000)
        for feature in batch["features"]["item"].values()
        for one in feature.values
    ]
    items = found["tables"]["items"]
    assert (found["rows"], items["distinct"], items["ids"]) == (3000, len(counts), counts.total())
    assert items["unknown_share"] == pytest.approx(np.mean(np.array(ids) < 3))
    assert items["skew"] == pytest.approx(skew_of(ids, 16))
    assert items["held_out"]["unknown_share"] > items["unknown_share"]
    profiled = tpuinput.profile(config, data, tpuinput.load_config(config).plan()).results
    now = np.mean([counts[row["item"]] < 2 for row in ROWS])
    assert profiled["features"]["item/now"]["unknown_share"] == pytest.approx(now)


def test_the_order_of_rows_the_files_and_the_threads_have_no_say(tmp_path):
    results = set()
    for number in (1, 2, 5):
        rows, folder = random.Random(number).sample(ROWS, len(ROWS)), tmp_path / str(number)
        build_vocabularies(*write_shop(folder, rows, files=number), num_threads=number)
        results.add(tuple((folder / name).read_bytes() for name in ("items.txt", "users.txt")))
    assert len(results) == 1


def test_max_size_keeps_the_commonest_and_padding_is_no_value(tmp_path):
    config = one_table(tmp_path, "max_size = 2", 'separator = "|"\npadding = "-"')
    data = written(tmp_path, "x\na|b|-\nc|-|-\nc|b|-\nc|d|-\n")
    assert build_vocabularies(config, data)["tables"]["t"]["unknown_share"] == pytest.approx(2 / 7)
    assert sorted(lines_of(tmp_path / "t.txt")) == ["b", "c"]


def test_integers_have_one_line_in_any_format_and_hex_is_text(tmp_path):
    parquet.write_table(pa.table({"x": [7, -1, None, 2**40]}), typed := tmp_path / "a.parquet")
    files = [typed, written(tmp_path, "x\n7\n00ff10ab\n")]
    build_vocabularies(config := one_table(tmp_path), files)
    lines = lines_of(tmp_path / "t.txt")
    assert sorted(lines) == ["-1", "00ff10ab", str(2**40), "7"]
    cells = [["7"], ["-1"], [], [str(2**40)], ["7"], ["00ff10ab"]]
    assert [row["x"] for row in rows_of(config, files)] == [
        [1 + lines.index(word) for word in cell] for cell in cells
    ]


def test_an_existing_file_is_extended_or_replaced_only_when_asked(tmp_path):
    config, data = write_shop(tmp_path, ROWS[:1000])
    build_vocabularies(config, data)
    old, more = lines_of(tmp_path / "items.txt"), write_shop(tmp_path / "more", ROWS)[1]
    with pytest.raises(SpecError, match="--extend"):
        build_vocabularies(config, more)
    assert lines_of(tmp_path / "items.txt") == old
    before = tpuinput.load_config(config).vocabularies["items"]
    added = build_vocabularies(config, more, extend=True)["tables"]["items"]["added"]
    new, counts = lines_of(tmp_path / "items.txt"), item_counts(ROWS)
    assert new[: len(old)] == old and len(new) - len(old) == added > 0
    assert sorted(new) == sorted(word for word in counts if counts[word] > 1)
    assert tpuinput.load_config(config).vocabularies["items"].starts_with(len(old), before.digest)
    build_vocabularies(config, more, overwrite=True)
    after = tpuinput.load_config(config).vocabularies["items"]
    assert after.size == len(new) and not after.starts_with(len(old), before.digest)


@pytest.mark.parametrize("value", [b"a\nb", b"a\rb", b"a\0", b"\xff\xfe\x01", "\ufeffa".encode()])
def test_a_value_that_a_line_cannot_hold_is_left_out_with_a_warning(tmp_path, value):
    parquet.write_table(pa.table({"x": ["thé".encode(), value]}), data := tmp_path / "a.parquet")
    with pytest.warns(UserWarning, match="1 value left out as unknown") as caught:
        found = build_vocabularies(config := one_table(tmp_path), data)
    assert repr(value) in str(caught[0].message) and found["tables"]["t"]["unknown_share"] == 0.5
    assert [row["x"] for row in rows_of(config, data)] == [[1], [0]]


def test_a_failed_write_replaces_no_file(tmp_path, monkeypatch):
    config, data = write_shop(tmp_path, ROWS[:500])
    build_vocabularies(config, data)
    more, calls = write_shop(tmp_path / "more", ROWS)[1], []
    before = {path: path.read_bytes() for path in tmp_path.iterdir() if path.is_file()}

    def full_at_the_second(_):
        calls.append(1)
        if len(calls) == 2:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_at_the_second)
    with pytest.raises(SpecError, match="No space left"):
        build_vocabularies(config, more, overwrite=True)
    assert {path: path.read_bytes() for path in tmp_path.iterdir() if path.is_file()} == before


def test_the_input_is_never_the_target(tmp_path):
    with pytest.raises(SpecError, match="also an input"):
        build_vocabularies(
            one_table(tmp_path), written(tmp_path, "x\na\n", "t.txt"), overwrite=True
        )


def test_the_shipped_config_gives_each_film_a_row_and_balances_a_v5p_128(tmp_path, data_dir):
    config = shutil.copy(CONFIGS / "movielens_vocabulary.toml", tmp_path)
    ratings = data_dir / "movielens/ratings.csv"
    found = build_vocabularies(config, ratings, tpu="v5p-128")["tables"]["movies"]
    films = np.loadtxt(ratings, delimiter=",", skiprows=1, usecols=1, dtype=int)
    (batch,) = tpuinput.read(config, ratings, per_host_batch_size=len(films))
    ids = batch["features"]["movie"].values
    assert len(set(ids)) == len(set(films)) == len(set(zip(ids, films, strict=True)))
    assert skew_of(ids, 256) < 1.15 and skew_of(ids, 16) < 1.15
    assert found["held_out"]["skew"] < found["held_out"]["skew_by_count"]
