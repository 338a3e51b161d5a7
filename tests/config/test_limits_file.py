import dataclasses
import json
import os
from pathlib import Path

import pytest

from tpuinput import (
    FeatureSpec,
    Limits,
    Plan,
    SpecError,
    TableSpec,
    Topology,
    load_limits,
    save_limits,
)

VERSION_1 = Path(__file__).with_name("limits_v1.json")
A, B = TableSpec("a", 100, 8), TableSpec("b", 50, 8)
FEATURES = {"x": FeatureSpec(A), "y": FeatureSpec(B, max_length=4, sequence=True)}
BARE = Plan(FEATURES, Topology(2, 4, 4), global_batch_size=64)
FITTED = dataclasses.replace(BARE, limits={"a": Limits(9, 7, 64), "b": Limits(20, 3)})


def test_version_1_loads_and_is_what_is_written(tmp_path):
    assert load_limits(BARE, VERSION_1) == FITTED
    save_limits(FITTED, tmp_path / "limits.json")
    assert (tmp_path / "limits.json").read_text() == VERSION_1.read_text()


def test_a_file_that_another_tool_saved_again_loads(tmp_path):
    text = json.dumps(json.loads(VERSION_1.read_text(), parse_int=float), sort_keys=True)
    (tmp_path / "limits.json").write_text(text, "utf-16")
    assert load_limits(BARE, tmp_path / "limits.json") == FITTED


def test_files_merge_to_the_largest_of_each_limit(tmp_path):
    other = dataclasses.replace(BARE, limits={"a": Limits(8, 8, 96), "b": Limits(30, 2, 32)})
    save_limits(other, tmp_path / "other.json")
    merged = load_limits(BARE, VERSION_1, tmp_path / "other.json")
    assert dict(merged.limits) == {"a": Limits(9, 8, 96), "b": Limits(30, 3, None)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"topology": Topology(1, 4, 4)}, "topology.num_hosts is 2 in the file and 1"),
        ({"global_batch_size": 128}, "global_batch_size is 64 in the file and 128"),
        ({"stacking": "auto"}, 'stacks lack "a_b"'),
        ({"features": {"x": FEATURES["x"]}}, 'stacks have "b"'),
        ({"features": FEATURES | {"z": FeatureSpec(A)}}, 'features lack "z"'),
        ({"features": FEATURES | {"x": FeatureSpec(TableSpec("a", 101, 8))}}, "size is 100 .* 101"),
        ({"features": FEATURES | {"y": FeatureSpec(B, max_length=4)}}, "sequence is True"),
    ],
)
def test_another_job_is_refused(change, message):
    with pytest.raises(SpecError, match=f"limits_v1.json: .*another job.*{message}.*profile"):
        load_limits(dataclasses.replace(BARE, **change), VERSION_1)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:200], "not valid JSON"),
        (lambda text: "[" * 100_000, "not valid JSON"),
        (lambda text: "[]", "not a limits file"),
        (lambda text: text.replace('"version": 1', '"version": 3'), "version 3.*Upgrade"),
        (lambda text: text.replace(": 9,", ": 0,"), 'stack "a": .* at least 1'),
        (lambda text: text.replace(": 9,", ': 9, "max_ids_per_partition": 8,'), "given twice"),
        (lambda text: json.dumps(json.loads(text) | {"limits": []}), 'must give stack "a"'),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, damage, message):
    path = tmp_path / "limits.json"
    path.write_text(damage(VERSION_1.read_text()))
    with pytest.raises(SpecError, match=message):
        load_limits(BARE, path)


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    path = tmp_path / "limits.json"
    path.write_text("old")
    with pytest.raises(SpecError, match="no limits"):
        save_limits(BARE, path)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(SpecError, match="No space left"):
        save_limits(FITTED, path)
    assert [(file, file.read_text()) for file in tmp_path.iterdir()] == [(path, "old")]
