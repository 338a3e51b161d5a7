import dataclasses
import gc
import json
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from tests.samples import config_of, example, in_a_fork, on_hosts, one_feature, tfrecord, written
from tpuinput import BatchError, CapacityError, Limits, SpecError, Topology, feed, pack, read
from tpuinput._feed import packing
from tpuinput._feed.packing import Packer

pytestmark = pytest.mark.filterwarnings("ignore:shuffle=True can draw")
ROWS = 300


@pytest.fixture
def config(tmp_path):
    return one_feature(tmp_path, "separator=' '", "label='y'")


@pytest.fixture
def path(tmp_path):
    lines = (f"{i},{' '.join(str(i + k) for k in range(i % 4))}\n" for i in range(ROWS))
    return written(tmp_path, "y,x\n" + "".join(lines))


def plan_of(config, hosts=1, limit=64, sparsecores=2, **options):
    limits = {"t": Limits(limit, limit, 2048)} if sparsecores else {}
    topology, options["layout"] = Topology(hosts, 1, sparsecores), "contiguous"
    return config.plan(topology=topology, global_batch_size=16 * hosts, limits=limits, **options)


def labels_in(batches):
    return [batch["label"][batch["mask"]].astype(int).tolist() for batch in batches]


def feed_threads():
    return [one for one in threading.enumerate() if one.name.startswith("tpuinput-")]


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("threads", [1, 5])
def test_a_feed_is_read_and_pack_over_epochs(config, path, shuffle, threads):
    plan, options = plan_of(config, 2), {"shuffle": shuffle, "host_index": 1}
    batches = list(feed(config, path, plan, seed=7, epochs=2, num_threads=threads, **options))
    epochs = (
        read(config, path, per_host_batch_size=16, num_hosts=2, seed=s, **options) for s in (7, 8)
    )
    for batch, rows in zip(batches, [rows for epoch in epochs for rows in epoch], strict=True):
        packed = pack(plan, rows.pop("features"), mask=rows["mask"])
        np.testing.assert_equal(batch["packed"].buffers, packed.buffers)
        assert batch.pop("packed").stats == packed.stats
        np.testing.assert_equal(batch, rows)


def test_with_no_sparsecores_the_ids_come_as_read_gives_them(config, path, tmp_path):
    plan = plan_of(config, sparsecores=0)
    batch, rows = (
        next(feed(config, path, plan)),
        next(read(config, path, per_host_batch_size=16, shuffle=True)),
    )
    assert batch.keys() == rows.keys() and batch["features"] == rows["features"]
    with pytest.raises(BatchError, match="line 2"):
        next(feed(config, written(tmp_path, "y,x\n1,1000\n"), plan))


@pytest.mark.parametrize("shuffle", [True, False])
def test_a_state_counts_the_batches_taken(config, path, shuffle):
    options = {"epochs": 2, "shuffle": shuffle, "shuffle_buffer_size": 48 * shuffle, "seed": 4}
    whole = labels_in(feed(config, path, plan_of(config), **options))
    running = feed(config, path, plan_of(config), **options)
    for step in range(len(whole) + 1):
        if step % 19 in (0, 1, 7):
            resumed = feed(config, path, plan_of(config), **options)
            next(resumed)
            resumed.set_state(json.loads(json.dumps(running.get_state())))
            assert labels_in(resumed) == whole[step:]
        next(running, None)
    assert len(json.dumps(running.get_state())) < 400 and next(running, None) is None


STATE_V1 = {
    "version": 1,
    "epoch": 1,
    "reader": {
        "version": 2,
        "shuffle": True,
        "step": 6,
        "file_index": 0,
        "rows_before_file": 0,
        "per_host_batch_size": 16,
        "num_hosts": 1,
        "remainder": "pad",
        "shuffle_buffer_size": 65536,
        "seed": 3,
        "files": "e47e0fbfa60be4cbcf3d7beda00e4a46",
    },
}


def test_a_version_1_state_resumes(config, path):
    batches = feed(config, path, plan_of(config), epochs=None, seed=3)
    batches.set_state(STATE_V1)
    assert labels_in(islice(batches, 1)) == [
        [225, 299, 35, 236, 53, 199, 95, 259, 249, 277, 290, 1, 293, 284, 207, 162]
    ]
    for state, message in [
        (STATE_V1 | {"version": 2}, "Upgrade"),
        (STATE_V1["reader"], "a feed's"),
    ]:
        with pytest.raises(SpecError, match=message):
            batches.set_state(state)
    with pytest.raises(SpecError, match="seed=3"):
        feed(config, path, plan_of(config)).set_state(STATE_V1)


def with_row_170(folder, kind, fault):
    """Writes the same rows each time, but for `fault`, which is as long as a sound row."""
    xs = [fault if i == 170 and fault else "0001" for i in range(ROWS)]
    if kind == "row":
        table = pa.table({"y": range(ROWS), "x": pa.array(map(int, xs), pa.int32())})
        parquet.write_table(table, folder / kind, row_group_size=50)
        return folder / kind
    if kind == "record":
        return written(
            folder, tfrecord(example(y=[i], x=[x.encode()]) for i, x in enumerate(xs)), kind
        )
    return written(folder, "y,x\n" + "".join(f"{i},{x}\n" for i, x in enumerate(xs)), kind)


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize(
    ("kind", "fault"),
    [("line", "1000"), ("line", "oops"), ("line", "1,22"), ("row", "1000"), ("record", "oops")],
)
def test_an_error_comes_at_its_step_with_its_place(config, tmp_path, shuffle, kind, fault):
    sound = labels_in(
        feed(config, with_row_170(tmp_path, kind, ""), plan_of(config), shuffle=shuffle)
    )
    step = next(number for number, labels in enumerate(sound) if 170 in labels)
    batches = feed(config, with_row_170(tmp_path, kind, fault), plan_of(config), shuffle=shuffle)
    assert labels_in(islice(batches, step)) == sound[:step]
    number = 171 + (kind == "line")
    for _ in range(2):
        with pytest.raises(BatchError, match=f"/{kind}, {kind} {number}[,:]") as caught:
            next(batches)
        assert caught.value.row == number and batches.get_state()["reader"]["step"] == step


@pytest.mark.parametrize("on_overflow", ["error", "split"])
def test_with_agree_all_hosts_fail_at_that_step(config, tmp_path, on_overflow):
    path, plan = with_row_170(tmp_path, "line", "1000"), plan_of(config, 2, on_overflow=on_overflow)

    def host(index, agree):
        batches = feed(config, path, plan, host_index=index, agree=agree)
        with pytest.raises(BatchError, match=r"line 172, .*1000") as caught:
            list(batches)
        return batches.stats.steps, caught.value.path, caught.value.row, caught.value.value

    one, other = (run.result() for run in on_hosts(2, host))
    assert one == other and one[1:] == ("x", 172, 1000)


def test_hosts_split_their_steps_alike(config, path):
    plan = plan_of(config, 2, limit=4, on_overflow="split")

    def host(index, agree):
        ours = [b["packed"] for b in feed(config, path, plan, host_index=index, agree=agree)]
        rows = read(
            config, path, per_host_batch_size=16, num_hosts=2, host_index=index, shuffle=True
        )
        theirs = [pack(plan, batch["features"], agree=agree) for batch in rows]
        np.testing.assert_equal([p.buffers for p in ours], [p.buffers for p in theirs])
        return [packed.num_minibatches for packed in ours]

    one, other = (run.result() for run in on_hosts(2, host))
    assert one == other and max(one) > 1
    with pytest.raises(SpecError, match="needs agree="):
        feed(config, path, plan)


def test_stats_follow_the_batches_taken(config, path):
    batches = feed(config, path, plan_of(config, limit=4, on_overflow="drop"))
    stats = [batch["packed"].stats["t"] for batch in batches]
    assert (batches.stats.steps, batches.stats.rows) == (19, ROWS)
    assert batches.stats.dropped_ids == sum(step.dropped_ids for step in stats) > 0
    assert batches.stats.peak_use == {"t": max(step.max_ids_per_partition for step in stats) / 4}
    with pytest.raises(CapacityError, match="max_ids_per_partition"):
        list(feed(config, path, plan_of(config, limit=4)))


def test_time_spent_on_a_step_is_not_waiting(config, path):
    batches = feed(config, path, plan_of(config))
    for _ in islice(batches, 3):
        time.sleep(0.05)
    assert 0 < batches.stats.seconds_waited <= batches.stats.seconds - 0.1


@pytest.fixture(scope="module")
def no_earlier_feeds():
    gc.collect()


@pytest.mark.usefixtures("no_earlier_feeds")
@pytest.mark.parametrize("end", ["close", "with", "drop", "finish"])
def test_its_threads_end(config, path, end):
    before = set(feed_threads())
    batches = feed(config, path, plan_of(config), epochs=1 if end == "finish" else None)
    next(batches)
    assert set(feed_threads()) - before
    if end == "drop":
        del batches
    elif end == "finish":
        list(batches)
    else:
        batches.close() if end == "close" else batches.__enter__().__exit__(None, None, None)
        with pytest.raises(SpecError, match="closed"):
            next(batches)
    assert not set(feed_threads()) - before


@pytest.mark.parametrize(("task_bytes", "most"), [(2**26, 8), (60_000, 2), (1, 1)])
def test_it_stays_a_few_tasks_ahead(config, monkeypatch, task_bytes, most):
    path = pa.table({"x": range(ROWS), "y": range(ROWS)})
    sizes, prepare = [], Packer.prepare
    monkeypatch.setattr(packing, "_TASK_BYTES", task_bytes)
    monkeypatch.setattr(Packer, "prepare", lambda *a: sizes.append(len(a[1])) or prepare(*a))
    with feed(config, path, plan_of(config), epochs=None, num_threads=2) as batches:
        for step, _ in enumerate(islice(batches, 90), 1):
            assert sum(sizes) <= step + 4 * most
    assert min(sizes) == 1 and max(sizes) == most


@pytest.mark.parametrize("shuffle", [False, True])
def test_where_may_write_to_its_batch_and_sees_each_once(config, shuffle):
    ids, seen = np.where(np.arange(ROWS) == 200, 5000, 7), []

    def where(batch):
        seen.extend(batch["label"][batch["mask"]].tolist())
        batch["features"]["x"].values[:] += 1
        return batch["mask"]

    table = pa.table({"x": ids, "y": range(ROWS)})
    with pytest.raises(BatchError, match="row 201"):
        list(feed(config, table, plan_of(config), shuffle=shuffle, where=where))
    assert 200 in seen and len(seen) == len(set(seen)) and set(ids) == {7, 5000}


def test_no_python_is_run_for_each_feature(tmp_path):
    def calls(features):
        names = [f"x{number}" for number in range(features)]
        lines = (
            f"tables.{x} = {{ vocabulary_size = 99, dim = 8 }}\nfeatures.{x}.table = '{x}'"
            for x in names
        )
        config = config_of(tmp_path, "\n".join(lines))
        table = pa.table(dict.fromkeys(names, np.arange(3200) % 99))
        parquet.write_table(table, path := tmp_path / f"{features}.parquet", row_group_size=32)
        limits = dict.fromkeys(names, Limits(16, 16))
        plan = config.plan(topology=Topology(1, 1, 2), global_batch_size=16, limits=limits)
        events = []
        threading.setprofile(lambda *_: events.append(1))
        try:
            with feed(config, path, plan, epochs=None, shuffle_buffer_size=64) as batches:
                assert len(list(islice(batches, 100))) == 100
                events.clear()
                assert len(list(islice(batches, 1000))) == 1000
        finally:
            threading.setprofile(None)
        return len(events)

    assert calls(60) < 1.1 * calls(2)


def test_threads_may_share_it_and_a_forked_child_goes_on(config, path):
    whole = labels_in(feed(config, path, plan_of(config)))
    next(batches := feed(config, path, plan_of(config)))
    assert in_a_fork(lambda: labels_in(batches)) == whole[1:]
    with ThreadPoolExecutor(3) as pool:
        shares = list(pool.map(labels_in, [batches] * 3))
    assert sorted(labels for share in shares for labels in share) == sorted(whole[1:])


def test_a_program_exits_with_a_feed_running(config, path):
    program = (
        "import tpuinput as t; c = t.load_config('config.toml');"
        "f = t.feed(c, 'data.csv', c.plan(limits={'t': t.Limits(64, 64)}), epochs=None); next(f)"
    )
    done = subprocess.run(
        [sys.executable, "-Wignore", "-c", program],
        cwd=path.parent,
        capture_output=True,
        timeout=120,
    )
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.parametrize(
    "options", [{"epochs": 0}, {"host_index": 1}, {"shuffle": 1000}, {"num_threads": 0}]
)
def test_wrong_arguments_are_refused_at_once(config, path, options):
    with pytest.raises(SpecError, match=next(iter(options))):
        feed(config, path, plan_of(config), **options)


def test_a_plan_needs_limits(config, path):
    with pytest.raises(SpecError, match="no limits"):
        feed(config, path, dataclasses.replace(plan_of(config), limits={}))


def test_a_used_up_feed_leaves_the_other_hosts_alone_and_can_be_wound_back(config, path):
    def host(index, agree):
        batches = feed(config, path, plan_of(config, 2), host_index=index, agree=agree)
        state, whole = batches.get_state(), labels_in(batches)
        assert index or next(batches, None) is None
        batches.set_state(state)
        return labels_in(batches) == whole

    assert all(run.result() for run in on_hosts(2, host))
