"""The key "split". That it is the same in every format is in tests/meaning."""

import numpy as np
import pandas as pd
import pytest

import tpuinput
from tests.samples import one_feature, written

MASK = 2**64 - 1


def places(folder, columns, feature="on_invalid='mod'", by=("x",), size=1000):
    config = one_feature(folder, feature, f"split_by={list(by)}", size)
    return tpuinput.parse(config)(columns)["split"]


def test_the_hash_never_changes(tmp_path):
    def signed(number):
        return (number + 2**63 & MASK) - 2**63

    def mixed(key):
        return (key := signed((key + 1) * 0x2545F4914F6CDD1D)) ^ key >> 29

    def place(ids):
        state = mixed(mixed(sum(map(mixed, ids))))
        return (signed(state * 0x2545F4914F6CDD1D) >> 40) % 2**24 / 2**24

    rows = [[], [0], [1], [-1], [3, 4], [2**63 - 1]]
    assert places(tmp_path, {"x": rows}).tolist() == list(map(place, rows))


@pytest.mark.parametrize(
    "cells", [np.arange(40_000), np.arange(40_000) << 20, [f"user {n}" for n in range(40_000)]]
)
def test_places_are_even_and_neighbours_are_unrelated(tmp_path, cells):
    found = places(tmp_path, {"x": cells}, "parse='hash'")
    assert np.abs(np.histogram(found, 10, (0, 1))[0] - 4000).max() < 240  # Four deviations.
    assert abs(np.corrcoef(found[1:], found[:-1])[0, 1]) < 0.02


def test_no_table_and_no_feature_has_a_say(tmp_path):
    ids = {"x": [5, 260, 7], "u": ["5", "260.0", " 7"]}
    expected = places(tmp_path, ids).tolist()
    assert places(tmp_path, ids, "parse='hash'", size=7).tolist() == expected
    assert places(tmp_path, ids, by=["u"]).tolist() == expected


def test_prepared_data_has_the_split_that_it_was_made_with(tmp_path):
    config, frame = (
        one_feature(tmp_path, data="split_by=['u']"),
        pd.DataFrame({"x": range(9), "u": 4}),
    )
    tpuinput.prepare(config, frame, tmp_path / "a")
    tpuinput.prepare(tmp_path / "a/config.toml", tmp_path / "a/data", out := tmp_path / "b")
    (batch,) = tpuinput.read(out / "config.toml", out / "data", per_host_batch_size=9)
    assert batch["split"].tolist() == tpuinput.parse(config)(frame)["split"].tolist()
    other = written(out, (out / "config.toml").read_text().replace('"u"', '"x"', 1), "other.toml")
    with pytest.raises(tpuinput.SpecError, match="prepare again"):
        tpuinput.load_config(other)
