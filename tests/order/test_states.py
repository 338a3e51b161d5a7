import json
import random
import shutil
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest

from tests.order.logs import KINDS, flat, run, write_rows
from tests.samples import config_of, ids_in, on_hosts, one_feature, written
from tpuinput import BatchError, ShapeError, SpecError, Topology, build_vocabularies, feed, read
from tpuinput._order import corpus, sharing
from tpuinput._sources import blocks
from tpuinput._storage import files as storage

pytestmark = pytest.mark.filterwarnings("ignore:shuffle=True can draw", "ignore:Skipped a bad row")
ORDERS = [
    {},
    {"shuffle_buffer_size": 9},
    {"shuffle": True},
    {"shuffle": True, "shuffle_buffer_size": 9},
    {"order_by": "day", "shuffle_buffer_size": 9},
    {"order_by": "day", "shuffle": False},
]


@pytest.fixture
def config(tmp_path):
    return one_feature(tmp_path, size=10**6)


@pytest.mark.parametrize(
    "seed", [*range(18), *(pytest.param(n, marks=pytest.mark.large) for n in range(18, 300))]
)
def test_every_good_row_comes_once_whatever_changes(tmp_path, small_blocks, seed):
    rng, log, day_of, bad = random.Random(seed), tmp_path / "log", {}, set()
    config = one_feature(tmp_path, data="label='y'\non_bad_row='skip'\nmax_bad_rows=1")
    options = ORDERS[seed % len(ORDERS)] | {"seed": seed, "num_threads": 2}

    def add_file():
        ids, day = range(len(day_of), len(day_of) + rng.randint(1, 40)), rng.choice([1, 2, 10])
        day_of.update(dict.fromkeys(ids, day))
        bad.update(one for one in ids[1:] if rng.random() < 0.1)
        write_rows(log / f"day={day}" / f"{rng.random()}.{rng.choice(KINDS)}", ids, bad)

    for _ in range(3):
        add_file()
    seen, state = [], None
    for steps in [*(rng.randint(0, 4) for _ in range(5)), None]:
        hosts, size = rng.randint(1, 4), rng.randint(1, 5)
        if rng.random() < 0.4:
            add_file()
        before = state
        taken, state = run(config, log, hosts, size, before, steps, **options)
        seen += flat(taken)
        assert state["step"] == (before or {"step": 0})["step"] + len(taken)
        if "order_by" in options:
            days = [{day_of[one] for one in flat([step])} for step in taken]
            assert all(len(one) <= 1 for one in days)
            assert (order := [day for one in days for day in one]) == sorted(order)
        if steps == 2:  # With nothing changed, it goes on as if it had never stopped.
            unbroken, _ = run(config, log, hosts, size, before, 4, **options)
            assert taken + run(config, log, hosts, size, state, 2, **options)[0] == unbroken
    assert sorted(seen) == sorted(day_of.keys() - bad)


@pytest.mark.parametrize("options", ORDERS, ids=str)
@pytest.mark.parametrize("hosts", [1, 2])
def test_a_dropped_remainder_is_under_one_step_and_no_row_comes_twice(
    tmp_path, config, options, hosts
):
    log = write_rows(tmp_path / "day=1" / "a.csv", range(103))
    first, state = run(config, log, hosts, 8, None, 3, remainder="drop", **options)
    second, state = run(config, log, 3, 2, state, 2, remainder="drop", **options)
    rest, _ = run(config, log, 2, 2, state, remainder="drop", **options)
    assert {len(batch) for step in rest for batch in step} == {2}
    assert len(seen := flat(first + second + rest)) == len(set(seen)) == 100
    padded, _ = run(config, log, 2, 2, state, **options)
    assert sorted(flat(first + second + padded)) == list(range(103))


def test_a_remainder_that_a_new_slice_leaves_is_an_error_where_asked(tmp_path, config):
    log = write_rows(tmp_path / "a.csv", range(24))
    _, state = run(config, log, 1, 4, None, 1, remainder="error")
    with pytest.raises(ShapeError, match="rows that remain is 20"):
        run(config, log, 1, 8, state, remainder="error")


@pytest.mark.parametrize("steps", [3, 13])
def test_a_feeds_state_from_two_hosts_goes_on_with_four(tmp_path, config, steps):
    log = write_rows(tmp_path / "a.parquet", range(200))  # An epoch has 13 steps.

    def job(hosts, state, count):
        plan = config.plan(topology=Topology(hosts, 1))

        def host(index, agree):
            with feed(config, log, plan, host_index=index, agree=agree, epochs=2) as batches:
                if state:
                    batches.set_state(state)
                return [ids_in([one]) for one in islice(batches, count)], batches.get_state()

        ids, states = zip(*(one.result() for one in on_hosts(hosts, host)), strict=True)
        assert all(one == states[0] for one in states)
        return list(zip(*ids, strict=True)), states[0]

    first, state = job(2, None, steps)
    seen = flat(first + job(4, state, None)[0])
    assert sorted(seen[:200]) == sorted(seen[200:]) == list(range(200))


def test_a_new_days_folder_joins_a_feeds_epoch_and_the_later_ones(tmp_path, config):
    log, plan = tmp_path / "log", config.plan(topology=Topology(1, 1))
    write_rows(log / "day=1" / "part.csv", range(40))
    with feed(config, log, plan, epochs=2) as batches:
        seen, state = ids_in([next(batches)]), batches.get_state()
    write_rows(log / "day=2" / "part.csv", range(40, 70))
    seen += ids_in(feed(config, log, plan, epochs=2, state=state))
    assert sorted(seen[:70]) == sorted(seen[70:]) == list(range(70))


def test_a_state_grows_with_the_files_and_the_slices_alone(tmp_path, config):
    for number in range(200):
        write_rows(tmp_path / "log" / f"part-{number:05}.csv", range(20 * number, 20 * number + 20))

    def size_after(slices):
        state = None
        for hosts, size in slices:
            options = {"per_host_batch_size": size, "num_hosts": hosts, "shuffle": True}
            reader = read(config, tmp_path / "log", state=state, **options)
            state = reader.get_state((state or {"step": 0})["step"] + 1)
        return len(json.dumps(state))

    once = size_after([(2, 1)])
    assert once < 200 * 20
    assert size_after((2, size) for size in range(1, 11)) < once + 4
    assert size_after((2 + number % 2, 1) for number in range(10)) < once + 10 * 16


@pytest.mark.parametrize("number", [0, 77, 199])
def test_one_of_many_files_rewritten_at_the_same_size_is_named(tmp_path, config, number):
    paths = [written(tmp_path, f"x\n{n:03}\n", f"part-{n}.csv") for n in range(200)]
    state = read(config, paths, per_host_batch_size=2).get_state(50)
    paths[number].write_text("x\n999\n")
    with pytest.raises(SpecError, match=rf"part-{number}\.csv has changed"):
        read(config, paths, per_host_batch_size=2, state=state)


@pytest.mark.parametrize("kind", ["csv", "tfrecord"])
def test_counting_sees_a_change_between_the_samples(tmp_path, config, monkeypatch, kind):
    monkeypatch.setattr("tpuinput._sources.digests.SAMPLE_BYTES", 2)
    ids = list(range(1000, 3000))
    path = write_rows(tmp_path / f"a.{kind}", ids)
    _, state = run(config, path, 2, 4, None, 1)
    ids[1007], ids[1008] = ids[1008], ids[1007]
    with pytest.raises(SpecError, match=rf"a\.{kind} has changed .* or the config"):
        run(config, write_rows(path, ids), 1, 4, state)


def test_a_config_that_finds_other_rows_is_refused(tmp_path):
    path = written(tmp_path, "x\n1\n\n2\n3\n4\n5\n")
    _, state = run(one_feature(tmp_path, data="empty_lines='skip'"), path, 2, 1, None, 1)
    with pytest.raises(SpecError, match="now reads different rows"):
        run(one_feature(tmp_path, data="empty_lines='keep'"), path, 2, 1, state)


def test_a_reader_that_never_counted_refuses_other_lines_as_rows(tmp_path):
    path, columns = written(tmp_path, "1\n2\n3\n4\n"), "columns=['x']\nempty_lines='skip'\n"
    _, state = run(one_feature(tmp_path, data=columns), path, 1, 1, None, 1)
    with pytest.raises(SpecError, match=r"skip_lines = 0 under \[data\], and now it is 2"):
        run(one_feature(tmp_path, data=columns + "skip_lines=2"), path, 1, 1, state)


@pytest.mark.parametrize("options", [{}, {"order_by": "day"}], ids=str)
def test_finished_files_count_toward_the_share_of_bad_rows(tmp_path, options):
    config = one_feature(tmp_path, data="label='y'\non_bad_row='skip'\nmax_bad_rows=0.01")
    write_rows(tmp_path / "log" / "day=1" / "a.csv", range(298))
    _, state = run(config, tmp_path / "log", 1, 100, **options)
    write_rows(tmp_path / "log" / "day=2" / "a.csv", range(4), bad={1, 2, 3})
    assert flat(run(config, tmp_path / "log", 1, 100, state, **options)[0]) == [0]
    write_rows(tmp_path / "log" / "day=3" / "a.csv", range(2), bad={1})
    with pytest.raises(BatchError, match="allows 3 of the 304 rows"):
        run(config, tmp_path / "log", 1, 100, state, **options)


def test_the_reader_in_a_feeds_state_has_the_seed_of_its_epoch(tmp_path, config):
    log, plan = write_rows(tmp_path / "a.csv", range(40)), config.plan(topology=Topology(1, 1))
    with feed(config, log, plan, seed=7, epochs=2) as batches:
        list(islice(batches, 4))
        state, rest = batches.get_state(), ids_in(batches)
    assert flat(run(config, log, 1, 16, state["reader"], shuffle=True, seed=8)[0]) == rest
    assert ids_in(feed(config, log, plan, seed=7, epochs=2, state=state)) == rest
    with pytest.raises(SpecError, match="seed=7, and now it is 8"):
        feed(config, log, plan, seed=8, state=state)


def test_the_same_bytes_under_another_day_are_another_file(tmp_path, config):
    first = write_rows(tmp_path / "day=1" / "part.csv", range(9)).parent
    _, state = run(config, first, 1, 2, None, 1)
    with pytest.raises(SpecError, match=r"day=1/part\.csv was among the files .* is gone"):
        run(config, shutil.copytree(first, tmp_path / "day=2"), 1, 2, state)


def test_files_of_one_name_are_told_apart_in_a_copy_and_in_any_order(tmp_path, config):
    for day in (2, 3):
        write_rows(tmp_path / "log" / f"0{day}" / "part.csv", range(10 * day, 10 * day + 10))
    first, state = run(config, tmp_path / "log", 2, 2, None, 2, shuffle=True)
    copy = shutil.copytree(tmp_path / "log", tmp_path / "copy")
    write_rows(copy / "01" / "part.csv", range(10, 20))
    rest, _ = run(config, [copy / "03", copy / "01", copy / "02"], 3, 2, state, shuffle=True)
    assert sorted(flat(first + rest)) == list(range(10, 40))
    shutil.rmtree(copy / "02")
    with pytest.raises(SpecError, match=r"02/part\.csv .* is gone"):
        run(config, copy, 3, 2, state, shuffle=True)


def test_a_table_in_memory_resumes_on_other_hosts(config):
    table = pa.table({"x": np.arange(50)})
    first, state = run(config, table, 2, 4, None, 2, shuffle=True)
    assert sorted(flat(first + run(config, table, 3, 5, state, shuffle=True)[0])) == [*range(50)]
    with pytest.raises(SpecError, match="the table has changed"):
        run(config, pa.table({"x": np.arange(1, 51)}), 2, 4, state, shuffle=True)


def test_a_vocabulary_may_grow_but_not_change(tmp_path):
    text = '[tables.t]\nvocabulary="words.txt"\ndim=8\n[features.x]\ntable="t"'
    path, words = written(tmp_path, "x\na\na\nb\n"), written(tmp_path, "a\nb\n", "words.txt")
    first, state = run(config_of(tmp_path, text), path, 1, 2, None, 1)
    later = written(tmp_path, "x\nc\n", "later.csv")
    build_vocabularies(tmp_path / "config.toml", later, extend=True)
    rest, _ = run(config_of(tmp_path, text), [path, later], 1, 2, state)
    assert flat(first + rest) == [1, 1, 2, 3]
    words.write_text("b\na\n")
    with pytest.raises(SpecError, match='vocabulary of table "t" has changed'):
        run(config_of(tmp_path, text), path, 1, 2, state)


@pytest.mark.parametrize("kind", ["csv", "tfrecord", "jsonl"])
@pytest.mark.parametrize("window", [0, 500])
def test_one_host_resumes_late_in_a_file_that_it_never_counted(
    tmp_path, config, monkeypatch, kind, window
):
    monkeypatch.setattr(blocks, "PIECE_BYTES", 1000)
    monkeypatch.setattr(blocks, "RESUME_ROWS", 128)
    path, options = write_rows(tmp_path / f"a.{kind}", range(8000)), {"shuffle_buffer_size": window}
    first, state = run(config, path, 1, 100, None, 76, **options)
    sizes, pieces = [], storage.File.pieces

    def counted(*arguments):
        return (sizes.append(len(piece)) or piece for piece in pieces(*arguments))

    monkeypatch.setattr(storage.File, "pieces", counted)
    assert sorted(flat(first + run(config, path, 1, 64, state, **options)[0])) == [*range(8000)]
    assert sum(sizes) < path.stat().st_size / 3


@pytest.mark.parametrize("kind", KINDS)
def test_one_host_resumes_at_every_step_from_where_it_had_been(tmp_path, config, monkeypatch, kind):
    monkeypatch.setattr(blocks, "RESUME_ROWS", 8)
    paths = [write_rows(tmp_path / f"{n}.{kind}", range(40 * n, 40 * n + 40)) for n in range(2)]
    seen, state = [], None
    for _ in range(7):
        steps, state = run(config, paths, 1, 13, state, 1)
        seen += flat(steps)
    assert seen == list(range(80))


def test_hosts_count_only_the_days_that_remain_and_each_once(tmp_path, config, monkeypatch):
    log, counted, count = tmp_path / "log", [], corpus._index
    for day in (1, 2):
        write_rows(log / f"day={day}" / "part.csv", range(10 * day, 10 * day + 10))
    first, state = run(config, log, 1, 4, None, 4, order_by="day")
    write_rows(log / "day=3" / "part.csv", range(30, 40))
    monkeypatch.setattr(corpus, "_index", lambda *key: counted.append(key[0]) or count(*key))

    def host(index, agree):
        options = {"num_hosts": 2, "host_index": index, "order_by": "day", "agree": agree}
        return ids_in(read(config, log, per_host_batch_size=4, state=state, **options))

    rest = [one for done in on_hosts(2, host) for one in done.result()]
    assert sorted(flat(first) + rest) == list(range(10, 40))
    assert sorted(file.partitions["day"] for file in counted) == ["2", "3"]


def test_a_file_that_arrives_between_two_hosts_listings_is_read(tmp_path, config, monkeypatch):
    monkeypatch.setattr(sharing, "_LISTING_WAITS", (0, 0))
    paths = [write_rows(tmp_path / f"{n}.csv", range(4 * n, 4 * n + 4)) for n in range(2)]

    class Growing(list):
        def __iter__(self):
            listed, self[:] = self[:], paths
            return iter(listed)

    def reading(*listings):
        def host(index, agree):
            options = {"num_hosts": 2, "host_index": index, "agree": agree}
            return ids_in(read(config, listings[index], per_host_batch_size=2, **options))

        return on_hosts(2, host)

    assert [x.result() for x in reading(Growing(paths[:1]), paths)] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert all("not find the same files" in str(x.exception()) for x in reading(paths[:1], paths))


@pytest.mark.parametrize(
    "damage",
    [
        {"files": "abc"},
        {"files": None},
        {"finished": [2, 0]},
        {"begun": [{"parts": [], "taken": [[2, 9, 2]]}]},
        {"begun": [{"parts": [[0, 2, 4, 1, 0, 0]], "taken": [[2, 9, 2]]}]},
        {"begun": [{"parts": [[0, 1, 4, 1, 0, 0]], "taken": [[0, 9, 2]]}]},
        {"vocabularies": 3},
    ],
    ids=str,
)
def test_a_damaged_state_is_refused(tmp_path, config, damage):
    path = write_rows(tmp_path / "a.csv", range(9))
    _, state = run(config, path, 2, 2, None, 1)
    with pytest.raises(SpecError):
        run(config, path, 2, 2, state | damage)


def test_a_resumed_reader_has_no_state_for_earlier_steps(tmp_path, config):
    path = write_rows(tmp_path / "a.csv", range(9))
    reader = read(config, path, per_host_batch_size=3, state=run(config, path, 2, 1, None, 2)[1])
    assert (reader.num_steps, reader.num_rows) == (4, 9)
    with pytest.raises(SpecError, match="resumed at step 2"):
        reader.get_state(1)
