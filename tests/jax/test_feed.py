"""`tpuinput.jax.feed` beside `tpuinput.feed`, under Grain, Orbax and the profiler."""

import dataclasses
import subprocess
import sys

import grain
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.sharding import Mesh

import tpuinput
import tpuinput.jax
from tests.parse.histories import logs
from tpuinput._feed.narrowing import check_sequences_fit_int32

CONFIG = """
global_batch_size = 16
tpu = "v5p-8"
replicate_below = 10
data.label = "label"
tables.items = { vocabulary_size = 200, dim = 8 }
tables.days = { vocabulary_size = 7, dim = 8 }
features.seen = { table = "items", separator = "|" }
features.day = { table = "days" }
"""


@pytest.fixture
def job(tmp_path):
    (tmp_path / "job.toml").write_text(CONFIG)
    lines = [f"{'|'.join([str(row)] * (row % 4))},{row % 7},{row}\n" for row in range(100)]
    (tmp_path / "rows.csv").write_text("".join(["seen,day,label\n", *lines]))
    config = tpuinput.load_config(tmp_path / "job.toml")
    plan = config.plan(limits={"items": tpuinput.Limits(8, 8)})
    return config, tmp_path / "rows.csv", plan, Mesh(np.array(jax.devices()[:4]), ("x",))


def labels(batches):
    return [np.asarray(batch["label"]).tolist() for batch in batches]


def test_each_device_gets_its_cores_part_of_the_hosts_batch(job):
    dataset = tpuinput.jax.feed(*job, seed=3, epochs=2)
    assert isinstance(dataset, grain.IterDataset)
    for batch, host in zip(dataset, tpuinput.feed(*job[:3], seed=3, epochs=2), strict=True):
        pairs = [
            (batch["packed"].lhs_embedding_ids["items"], host["packed"].buffers["items"][1]),
            (batch["replicated"]["day"][0], host["packed"].replicated["day"][0].reshape(4, 4, 1)),
            (batch["mask"], host["mask"].reshape(4, 4)),
        ]
        for array, parts in pairs:
            assert [shard.device for shard in array.addressable_shards] == list(job[3].devices)
            np.testing.assert_array_equal([shard.data for shard in array.addressable_shards], parts)
    assert labels(dataset.map(lambda batch: batch)) == labels(dataset)


@pytest.mark.parametrize("sparsecores", [0, 4])
def test_the_lengths_of_sequences_are_split_over_the_devices(job, tmp_path, sparsecores):
    sequence = 'separator = "|", sequence = true, max_length = 2, truncate = "keep_last"'
    (tmp_path / "job.toml").write_text(CONFIG.replace('separator = "|"', sequence))
    config = tpuinput.load_config(tmp_path / "job.toml")
    limits = {"limits": {"items": tpuinput.Limits(8, 8)}} if sparsecores else {}
    plan = config.plan(topology=tpuinput.Topology(1, 4, sparsecores), **limits)
    batches = tpuinput.jax.feed(config, job[1], plan, job[3], shuffle=False)
    lengths = [batch["lengths"]["seen"] for batch in batches]
    assert np.concatenate(lengths).tolist() == [min(row % 4, 2) for row in range(100)] + [0] * 12
    assert [shard.data.shape for shard in lengths[0].addressable_shards] == [(4,)] * 4


def test_orbax_restores_what_the_consumer_had_not_taken(job, tmp_path):
    dataset = tpuinput.jax.feed(*job, ahead=3, epochs=2)
    first, second = iter(dataset), iter(dataset)
    taken = labels(next(first) for _ in range(5))
    assert first.stats.rows > 5 * 16
    with ocp.CheckpointManager(tmp_path / "run") as manager:
        manager.save(5, args=grain.checkpoint.CheckpointSave(first))
        manager.wait_until_finished()
        next(second)
        manager.restore(5, args=grain.checkpoint.CheckpointRestore(second))
    assert taken + labels(second) == labels(dataset)
    state = first.get_state()
    first.close()
    with pytest.raises(tpuinput.SpecError, match="closed"):
        next(first)
    assert first.get_state() == state


UNFINISHED = """
import sys, jax, tpuinput, tpuinput.jax
config = tpuinput.load_config(sys.argv[1])
plan = config.plan(topology=tpuinput.Topology(1, 1))
dataset = tpuinput.jax.feed(config, sys.argv[2], plan, jax.sharding.Mesh(jax.devices()[:1], "x"))
plain, mapped = iter(dataset), iter(dataset.map(lambda batch: batch))
print(len(next(plain)["mask"]), len(next(mapped)["mask"]))
"""


def test_a_script_exits_quietly_with_unfinished_iterators(job, tmp_path):
    command = [sys.executable, "-c", UNFINISHED, tmp_path / "job.toml", job[1]]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert (done.returncode, done.stdout) == (0, "16 16\n"), done.stderr
    assert "Traceback" not in done.stderr and "Exception ignored" not in done.stderr


def test_an_error_waits_for_its_own_step(job):
    with open(job[1], "a") as file:
        file.write("200,1,1\n")
    batches = iter(tpuinput.jax.feed(*job, shuffle=False, ahead=4))
    assert len(labels(next(batches) for _ in range(6))) == 6
    with pytest.raises(tpuinput.BatchError, match="line 102"):
        next(batches)


def test_without_sparsecores_ids_come_dense_and_one_process_stands_for_two_hosts(job):
    config, rows, _, mesh = job
    plan = config.plan(topology=tpuinput.Topology(2, 2))
    ids, weights = next(iter(tpuinput.jax.feed(config, rows, plan, mesh, shuffle=False)))[
        "features"
    ]["seen"]
    filled = np.arange(4) < np.arange(16)[:, None] % 4
    np.testing.assert_array_equal(weights, filled)
    np.testing.assert_array_equal(ids, filled * np.arange(16)[:, None])


def test_rows_that_where_leaves_out_are_masked_and_not_packed(job):
    batch = next(tpuinput.feed(*job[:3], shuffle=False, where=lambda rows: rows["label"] % 2 == 1))
    tables = {"items": np.ones((200, 8)), "days": np.ones((7, 8))}
    found = tpuinput.lookup(job[2], batch["packed"], tables)
    for marks in (batch["mask"], found["seen"][:, 0].round(3), found["day"][:, 0]):
        np.testing.assert_array_equal(marks, np.arange(16) % 2)
    with pytest.raises(tpuinput.Error, match="The result of where"):
        next(tpuinput.feed(*job[:3], where=lambda rows: rows["label"]))


def test_the_profiler_shows_the_work_by_name(job, tmp_path):
    with jax.profiler.trace(tmp_path / "trace"):
        labels(tpuinput.jax.feed(*job))
    (path,) = tmp_path.rglob("*.xplane.pb")
    planes = jax.profiler.ProfileData.from_file(str(path)).planes
    names = {event.name for plane in planes for line in plane.lines for event in line.events}
    assert {f"tpuinput.{name}" for name in ("read", "gather", "pack", "wait", "to_devices")} < names


def test_wrong_arguments_are_refused_at_once(job):
    config, rows, plan, mesh = job
    with pytest.raises(tpuinput.SpecError, match="the mesh has 8 devices"):
        tpuinput.jax.feed(config, rows, plan, Mesh(np.array(jax.devices()), ("x",)))
    with pytest.raises(tpuinput.SpecError, match="mesh decides host_index"):
        tpuinput.jax.feed(*job, host_index=0)
    with pytest.raises(tpuinput.SpecError, match="limits"):
        tpuinput.jax.feed(config, rows, dataclasses.replace(plan, limits=None), mesh)


@pytest.mark.filterwarnings("ignore:.*have no match in")
@pytest.mark.parametrize("sparsecores", [0, 4])
def test_the_times_of_histories_arrive_whole_or_not_at_all(job, tmp_path, sparsecores):
    log, path = logs.random_log(0), logs.write_config(tmp_path)
    files, expected = logs.write_log(tmp_path, log), logs.expected(log)

    def found(name):
        config = tpuinput.load_config(path)
        plan = config.plan(topology=tpuinput.Topology(1, 4, sparsecores))
        plan = tpuinput.profile(config, files, plan, steps=10).plan
        batches = list(tpuinput.jax.feed(config, files, plan, job[3], shuffle=False))
        assert [x.data.shape[0] for x in batches[0]["sequences"][name].addressable_shards] == [
            4
        ] * 4
        return np.concatenate([batch["sequences"][name] for batch in batches])[: len(log)]

    times = np.array([row["seen.time"] for row in expected.values()])
    with pytest.raises(tpuinput.BatchError, match=r'"seen.time".*JAX_ENABLE_X64=1.*"float32"'):
        found("seen.time")
    with jax.enable_x64(True):
        np.testing.assert_array_equal(found("seen.time"), times)
    path.write_text(path.read_text().replace('"float32"', '"float32", "seen.time" = "float32"'))
    np.testing.assert_array_equal(found("seen.time"), times.astype(np.float32))
    assert found("bought.number").tolist() == [row["bought.number"] for row in expected.values()]


def test_a_host_whose_own_times_fit_stops_with_the_others():
    batch = {"sequences": {"seen.time": np.array([[-(2**31), 2**31 - 1]])}}
    check_sequences_fit_int32(batch, np.copy)
    with pytest.raises(tpuinput.BatchError, match="over 32 bits"):
        check_sequences_fit_int32(batch, np.ones_like)
