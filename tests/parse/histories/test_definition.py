"""Histories against a plain definition, however the log is stored, shared and resumed."""

import json
import random
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest

import tpuinput
from tests.parse.derived.tables import WRITERS
from tests.parse.histories import logs
from tests.parse.histories.logs import expected, found_in, random_log, write_config, write_log

pytestmark = pytest.mark.filterwarnings("ignore:.*have no match in")


def prepared(config, files, out, **options):
    tpuinput.prepare(config, files, out, tpu="v5e-4", **options)  # It needs no limits.
    return tpuinput.load_config(out / "config.toml"), out / "data"


def read_with_a_resize(config, files, draw, **order):
    """Some hosts take a few steps, and then another number of hosts takes the rest."""
    found, state, steps = {}, None, draw.randrange(4)
    for last in (steps, None):
        hosts, size = draw.randint(1, 3), draw.choice([4, 7, 16])
        for host in range(hosts):
            reader = tpuinput.read(
                config,
                files,
                per_host_batch_size=size,
                host_index=host,
                num_hosts=hosts,
                state=state,
                **order,
            )
            found_in(config, islice(reader, last), found)
        state = json.loads(json.dumps(reader.get_state()))
    return found


@pytest.mark.parametrize("seed", range(24))
def test_each_row_has_its_users_earlier_events(tmp_path, seed):
    draw = random.Random(seed)
    log, sizes = random_log(seed), (draw.choice([1, 4, 50]), draw.choice([0, 0, 2, 6]))
    config = tpuinput.load_config(write_config(tmp_path, *sizes))
    files = write_log(tmp_path, log, draw.choices(list(WRITERS), k=draw.randint(1, 4)))
    order = draw.choice([{}, {"shuffle": True, "seed": seed}, {"shuffle_buffer_size": 32}])
    assert read_with_a_resize(config, files, draw, **order) == expected(log, *sizes)

    options = {"shards": draw.randint(1, 5), "format": draw.choice(["arrow", "parquet"])}
    if seed % 2:
        options["period"], order = "1d", draw.choice([order, {"order_by": "period"}])
    ready = prepared(config, files, tmp_path / "ready", seed=seed, **options)
    assert read_with_a_resize(*ready, draw, **order) == expected(log, *sizes)


@pytest.mark.parametrize("period", [None, "1d"])
def test_beam_writes_the_files_of_a_local_run(tmp_path, period):
    log, config = random_log(0), write_config(tmp_path, min_length=1)
    files, contents = write_log(tmp_path, log, ["csv", "parquet"]), []
    for name, runner in (("local", None), ("beam", "FnApiRunner")):
        ready, data = prepared(
            config, files, tmp_path / name, shards=3, period=period, runner=runner
        )
        contents.append({x.relative_to(data): x.read_bytes() for x in data.rglob("*.arrow")})
    assert contents[0] == contents[1]
    batches = tpuinput.read(ready, data, per_host_batch_size=16)
    assert found_in(ready, batches) == expected(log, min_length=1)


@pytest.mark.parametrize("is_prepared", [False, True], ids=["raw", "prepared"])
@pytest.mark.parametrize("seed", range(4))
def test_no_row_changes_with_the_events_from_its_time_on(tmp_path, seed, is_prepared):
    log = random_log(seed)
    border = sorted(row["time"] for row in log)[len(log) // 2]
    others = iter(random_log(seed + 100, 2 * len(log)))

    def changed(row):
        later = next(others) | {"number": row["number"]}
        return later | {"time": max(later["time"], border)} if row["time"] >= border else row

    # The rows of the border itself stay, beside new events of that very time.
    second = [row if row["time"] == border else changed(row) for row in log]
    second += [next(others) | {"number": 1000 + n, "time": border} for n in range(20)]
    found = []
    for folder, events in ((tmp_path / "a", log), (tmp_path / "b", second)):
        config, files = tpuinput.load_config(write_config(folder)), write_log(folder, events)
        if is_prepared:
            config, files = prepared(config, files, folder / "ready", shards=2)
        found.append(found_in(config, tpuinput.read(config, files, per_host_batch_size=32)))
    early = [row["number"] for row in log if row["time"] <= border]
    assert [found[0][number] for number in early] == [found[1][number] for number in early]
    assert any(found[0][n]["seen"] != found[1][n]["seen"] for n in found[0].keys() - early)


@pytest.mark.parametrize("seed", range(8))
def test_each_addition_sees_all_that_was_added_before(tmp_path, seed):
    """Most events come in the order of their days, and some come late."""
    draw, out = random.Random(seed), tmp_path / "ready"
    sizes = draw.choice([2, 50]), draw.choice([0, 4])
    config, log = write_config(tmp_path, *sizes), random_log(seed, 240, users=12, hours=96)
    arrivals = [(x["time"] - logs.START) // (24 * logs.HOUR) + (draw.random() < 0.1) for x in log]
    known, wanted, before = [], {}, {}
    for day in range(4):
        new = [row for row, arrival in zip(log, arrivals, strict=True) if min(arrival, 3) == day]
        write_log(tmp_path / "logs", new, ["parquet"], f"day{day}")
        ready, data = prepared(
            config, tmp_path / "logs", out, period="1d", shards=draw.randint(1, 5)
        )
        wanted |= expected(known := known + new, *sizes, rows=new)
        assert read_with_a_resize(ready, data, draw, order_by="period") == wanted
        assert {path: path.stat().st_mtime_ns for path in before} == before
        before = {path: path.stat().st_mtime_ns for path in data.rglob("*.arrow")}


@pytest.mark.parametrize("is_prepared", [False, True], ids=["raw", "prepared"])
def test_a_feed_packs_the_ids_of_read_within_the_limits_of_profile(tmp_path, is_prepared):
    config, files = write_config(tmp_path, 20), write_log(tmp_path, random_log(1, 600))
    config = tpuinput.load_config(config)
    if is_prepared:
        config, files = prepared(config, files, tmp_path / "ready", shards=3)
    plan = tpuinput.profile(config, files, config.plan("v5p-8"), steps=1000, headroom=0).plan
    for order in ({"shuffle": False}, {"shuffle": True, "seed": 3}):
        read = list(tpuinput.read(config, files, per_host_batch_size=16, **order))
        for fed, batch in zip(tpuinput.feed(config, files, plan, **order), read, strict=True):
            packed = tpuinput.pack(plan, batch["features"], mask=batch["mask"])
            np.testing.assert_equal(dict(fed["packed"].buffers), dict(packed.buffers))
            for key in ("lengths", "sequences", "mask"):
                np.testing.assert_equal(fed[key], batch[key])


def test_a_table_in_memory_gives_the_same(tmp_path):
    log, config = random_log(2), tpuinput.load_config(write_config(tmp_path))
    batches = tpuinput.read(config, pa.Table.from_pylist(log), per_host_batch_size=16, shuffle=True)
    assert found_in(config, batches) == expected(log)


def test_history_files_give_events_and_no_rows(tmp_path):
    log, config = random_log(3), tpuinput.load_config(write_config(tmp_path))
    first, last = write_log(tmp_path, log, ["csv", "parquet"])
    (link := tmp_path / "link.parquet").symlink_to(last)
    for others in ([first], [first, last], [first, link]):
        batches = tpuinput.read(config, last, per_host_batch_size=16, history_files=others)
        assert found_in(config, batches) == expected(log, rows=log[75:])
