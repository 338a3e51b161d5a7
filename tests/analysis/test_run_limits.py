"""Limits from `profile` against simulated runs."""

import dataclasses
import json
import math
import pickle
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import feather

import tpuinput
from tests.analysis.simulation import (
    assert_hold,
    every_order,
    limits_of,
    needs_of_epoch,
    needs_of_rows,
    needs_of_run,
    synthetic_log,
)
from tests.samples import CONFIGS, one_feature, written
from tpuinput._analysis import run_needs
from tpuinput._analysis.tails import Tail, growth_of

MOVIELENS = tpuinput.load_config(CONFIGS / "movielens.toml")


def test_the_simulation_counts_as_pack_does(tmp_path):
    config, path = synthetic_log(tmp_path, 3000)
    plan = tpuinput.profile(config, path, config.plan("v5p-8")).plan
    needs = needs_of_epoch(config, path, plan, shuffle=True)
    for step, batch in enumerate(tpuinput.feed(config, path, plan)):
        for name, stats in batch["packed"].stats.items():
            assert needs[name][step].tolist() == list(dataclasses.astuple(stats)[:3])


@pytest.mark.parametrize(("rows", "share"), [(64, 1 / 16), (4, 0.3), (4096, 0.01)])
def test_the_bound_is_just_above_the_exact_binomial_tail(rows, share):
    tail, one = Tail(), np.ones(1)
    tail.add(growth_of(np.array([[[share * 1000]]]), one, 1000 * one), rows, one)

    def chance_above(load):
        log = math.lgamma
        terms = (
            log(rows + 1)
            - log(k + 1)
            - log(rows - k + 1)
            + k * math.log(share)
            + (rows - k) * math.log1p(-share)
            for k in range(load + 1, rows + 1)
        )
        return sum(map(math.exp, terms))

    bound = min(int(tail.bound(10**7, 0.01)), rows)
    assert chance_above(bound) <= 1e-9 < chance_above(int(bound / 1.15) - 1)


def test_runs_on_fresh_data_overflow_less_often_than_the_chance_asked_for(tmp_path, monkeypatch):
    # At 1% no simulation would see an overflow. At 50%, over three limits, it can.
    monkeypatch.setattr(run_needs, "CHANCE", 0.5)
    config, random, steps = one_feature(tmp_path), np.random.default_rng(0), 20
    plan = config.plan("v5p-8", global_batch_size=512)

    def fresh(rows):
        offsets = np.append(0, np.cumsum(random.geometric(0.4, rows) - 1))
        return tpuinput.IdBatch(random.zipf(1.2, offsets[-1]) % 1000, offsets)

    profiled = fresh(50_000)
    column = pa.LargeListArray.from_arrays(profiled.offsets, profiled.values)
    feather.write_feather(pa.table({"x": column}), tmp_path / "rows.arrow")
    found = tpuinput.profile(config, tmp_path / "rows.arrow", plan, steps=steps, headroom=0)
    bounds = np.array(list(found.results["stacks"]["t"]["shuffled"].values()))
    needs = needs_of_rows(plan, plan.stacks["t"], {"x": fresh(200 * steps * 512)})
    runs = needs.reshape(200, steps, 3).max(1)
    assert ((runs > bounds).mean(0) <= 0.5 / 3).all()
    assert (bounds <= 2 * np.median(runs, 0)).all()


@pytest.mark.parametrize("tpu", ["v5p-8", "v6e-16", "v6e-1"])
def test_limits_hold_in_every_order(tmp_path, tpu):
    config, path = synthetic_log(tmp_path, 12_000)
    plan = tpuinput.profile(config, path, config.plan(tpu), steps=100, headroom=0).plan
    assert_hold(plan, needs_of_run(config, path, plan, every_order(plan, 6)))


def test_a_burst_is_seen_wherever_a_host_starts(tmp_path):
    ids = np.arange(4096) % 1000
    ids[992:1056] = 7  # One SparseCore's 64 rows, but across two batches.
    config, path = one_feature(tmp_path), written(tmp_path, "x\n" + "\n".join(map(str, ids)))
    found = tpuinput.profile(config, path, config.plan(global_batch_size=1024), headroom=0)
    assert found.results["stacks"]["t"]["max_ids_per_partition"] < 40
    assert found.plan.limits["t"].max_ids_per_partition == 64


def test_more_steps_and_more_headroom_give_larger_limits(tmp_path):
    config, path = synthetic_log(tmp_path, 4000)

    def limit(**options):
        plan = tpuinput.profile(config, path, config.plan("v5p-8"), **options).plan
        return plan.limits["both"].max_ids_per_partition

    assert limit(steps=10, headroom=0) < limit(headroom=0) == math.ceil(limit(headroom=1) / 2)


def test_the_tallies_of_two_parts_merge_to_those_of_the_whole(tmp_path):
    config, path = synthetic_log(tmp_path, 8192)
    plan = config.plan("v5p-8")
    stack, batches = plan.stacks["both"], tpuinput.read(config, path, per_host_batch_size=1024)
    clean = (tpuinput.to_ids(config.features, batch["features"]) for batch in batches)
    batches = [[ids[path] for path in sorted(ids)] for ids in clean]

    def scanned(part):
        scan = run_needs.StackScan(plan, stack)
        for ids in part:
            scan.add(ids, [(0, ids)])
        return pickle.loads(pickle.dumps(scan))

    merged, whole = scanned(batches[:3]), scanned(batches)
    merged.merge(scanned(batches[3:]), seam=batches[3])
    assert merged.needs(1000)[1] == whole.needs(1000)[1]


def test_a_sample_comes_from_all_over_and_says_what_it_left_out(tmp_path):
    config, path = synthetic_log(tmp_path, 20_000)
    found = tpuinput.profile(config, path, config.plan("v5p-8"), sample=4000)
    days = found.results["features"]["day"]
    assert (found.results["rows"], days["min_id"], days["max_id"]) == (4000, 0, 39)
    assert "left out 16,000 rows of 20,000" in found.advice[0]
    finding = tpuinput.check(found.plan, "v5p-8")[-1]
    assert finding.warning and "a sample of 4,000 of 20,000 rows" in finding.message
    whole = tpuinput.profile(config, path, config.plan("v5p-8"), sample=10**9)
    assert whole.results["rows"] == 20_000 and not tpuinput.check(whole.plan, "v5p-8")[-1].warning


def test_a_limits_file_says_what_it_holds_for(tmp_path):
    data = written(tmp_path, "userId,movieId,rating\n1,2,3\n")
    found = tpuinput.profile(MOVIELENS, data, MOVIELENS.plan(), steps=500)
    kept = pickle.loads(pickle.dumps(dataclasses.replace(found.plan, on_overflow="drop")))
    tpuinput.save_limits(kept, tmp_path / "new.json")
    sample = Path(__file__).with_name("limits_v2.json")
    assert (
        json.loads((tmp_path / "new.json").read_text())["holds_for"]
        == json.loads(sample.read_text())["holds_for"]
    )
    tpuinput.save_limits(MOVIELENS.plan(limits=dict(found.plan.limits)), tmp_path / "old.json")

    def verdict(*paths):
        plan = tpuinput.load_limits(MOVIELENS.plan(), *paths) if paths else MOVIELENS.plan()
        finding = tpuinput.check(plan, "v5p-8")[-1]
        assert finding.ok and finding.warning == ("tpuinput profile" in finding.message)
        return finding.message

    assert "hold for 500 steps in any order" in verdict(sample)
    assert "cover file order only" in verdict(tmp_path / "old.json")
    assert "cover file order only" in verdict(sample, tmp_path / "old.json")
    assert "There are no limits" in verdict()


def test_a_feed_warns_before_it_overflows_and_resumes_under_larger_limits(tmp_path):
    config, path = synthetic_log(tmp_path, 8192)
    roomy = tpuinput.profile(config, path, config.plan("v5p-8")).plan
    first = next(tpuinput.read(config, path, per_host_batch_size=1024, shuffle=True))
    with tpuinput.feed(config, path, tpuinput.fit_limits(roomy, [first], headroom=0)) as tight:
        next(tight)
        assert "100% of a limit" in tight.stats.advice and "tpuinput profile" in tight.stats.advice
        with pytest.raises(tpuinput.CapacityError, match="tpuinput profile"):
            list(tight)
        state, taken = tight.get_state(), tight.stats.steps
    with tpuinput.feed(config, path, roomy) as resumed:
        resumed.set_state(state)
        assert taken + len(list(resumed)) == 8 and resumed.stats.advice is None


@pytest.mark.large
@pytest.mark.parametrize("tpu", ["v5p-8", "v6e-16", "v5p-128"])
@pytest.mark.parametrize("data", ["movielens", "synthetic"])
def test_limits_hold_for_200_shuffled_epochs(request, tmp_path, data, tpu):
    if data == "movielens":
        config, path = MOVIELENS, request.getfixturevalue("data_dir") / "movielens/ratings.csv"
    else:
        config, path = synthetic_log(tmp_path, 30_000)
    plan = config.plan(tpu)
    steps = 200 * tpuinput.read(config, path, per_host_batch_size=1024).num_steps
    plan = tpuinput.profile(config, path, plan, steps=steps, headroom=0).plan
    needs = needs_of_run(config, path, plan, every_order(plan, 200))
    print(
        data,
        tpu,
        {name: (needs[name].tolist(), one.tolist()) for name, one in limits_of(plan).items()},
    )
    assert_hold(plan, needs)
    if data == "movielens":
        assert all((limits <= 2 * needs[name]).all() for name, limits in limits_of(plan).items())
