"""`tpuinput.profile` and `tpuinput.check`. The command line's tests cover what they find."""

import dataclasses

import pytest

import tpuinput
from tests.samples import CONFIGS, written

CONFIG = tpuinput.load_config(CONFIGS / "movielens.toml")


def ratings(folder, users):
    rows = "".join(f"{user},{7 * row},1\n" for row, user in enumerate(users))
    return written(folder, "userId,movieId,rating\n" + rows)


def test_a_profile_has_limits_that_hold_its_rows(tmp_path):
    path, plan = ratings(tmp_path, range(300)), CONFIG.plan(global_batch_size=64)
    found = tpuinput.profile(CONFIGS / "movielens.toml", path, plan, headroom=0)
    for batch in tpuinput.read(CONFIG, path, per_host_batch_size=64):
        packed = tpuinput.pack(found.plan, batch["features"], mask=batch["mask"])
        assert not any(stats.dropped_ids for stats in packed.stats.values())
    assert found.results["rows"] == 300 and "300 rows" in found.advice[0]


def test_a_plan_with_no_sparsecores_comes_back_unchanged(tmp_path):
    plan = CONFIG.plan("v5e-4")
    assert tpuinput.profile(CONFIG, ratings(tmp_path, [1]), plan).plan == plan


def test_bad_ids_are_an_error_with_their_count(tmp_path):
    with pytest.raises(tpuinput.BatchError, match=r"2 ids outside table .* line 3"):
        tpuinput.profile(CONFIG, ratings(tmp_path, [1, 700, 800]), CONFIG.plan())


def test_a_plan_of_other_features_is_refused(tmp_path):
    plan = dataclasses.replace(CONFIG.plan(), features={"user": CONFIG.features["user"]})
    with pytest.raises(tpuinput.SpecError, match='"movie" is not the same'):
        tpuinput.profile(CONFIG, ratings(tmp_path, [1]), plan)


def failures(plan, tpu, **options):
    return [finding.name for finding in tpuinput.check(plan, tpu, **options) if not finding.ok]


def test_check_finds_each_kind_of_failure():
    plan = CONFIG.plan()
    assert failures(plan, "v5p-8") == []
    assert failures(plan, "v5p-16") == ["batch"]
    partial = dataclasses.replace(plan, limits={"users": tpuinput.Limits(8, 8)})
    assert failures(partial, "v5p-8") == ["limits"]
    criteo = tpuinput.load_config(CONFIGS / "criteo.toml").plan("v6e-4")
    assert failures(criteo, "v6e-4", optimizer="adam") == ["memory"]
    with pytest.raises(tpuinput.SpecError, match="must be a Plan"):
        tpuinput.check(CONFIG, "v5p-8")
