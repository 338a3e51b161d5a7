"""Jobs that lose a part of their work, or do some twice."""

import shutil

import apache_beam as beam
import pytest
from apache_beam.runners.portability.fn_api_runner.fn_runner import RunnerResult

import tpuinput
from tests.analysis.offline.clusters import before_the_shuffle, on_beam, watch_jobs
from tests.analysis.offline.logs import shop_rows, write_shop
from tests.analysis.prepared.test_prepare import NO_LIMITS, contents
from tpuinput._analysis.prepared import shards
from tpuinput._analysis.runners import exchange
from tpuinput._analysis.runners.beam import BeamRunner

COUNTING = 3  # The job that counts values, after the probe and the one that counts rows.


@pytest.fixture
def runner(tmp_path):
    yield BeamRunner("FnApiRunner", [f"--temp_location={tmp_path}"])
    assert not list(tmp_path.iterdir())


def by_digit(number):
    return [(int(digit), number) for digit in str(number)]


def total(key, parts):
    return key, sum(parts)


def test_results_come_in_order_however_tasks_are_grouped(runner, monkeypatch):
    monkeypatch.setattr(exchange, "MOST_GROUPS", 11)
    assert list(runner.map(str, range(100))) == [str(number) for number in range(100)]
    expected = [(d, sum(n * str(n).count(str(d)) for n in range(100))) for d in range(10)]
    assert list(runner.shuffle(by_digit, range(100), total)) == expected


@pytest.mark.parametrize("lost", ["done/0", "done/2", "keys/*"])
def test_a_missing_file_is_an_error(runner, tmp_path, monkeypatch, lost):
    watch_jobs(monkeypatch, lambda *_: next(tmp_path.glob(f"*/{lost}")).unlink())
    with pytest.raises(tpuinput.BatchError, match="none is used"):
        next(runner.shuffle(by_digit, [12, 23, 34], total))


def test_a_task_that_never_ran_is_an_error(runner, monkeypatch):
    monkeypatch.setattr(beam, "Reshuffle", lambda: beam.Filter(lambda number: number != 2))
    with pytest.raises(tpuinput.BatchError, match="1 of the workers' 3 results did not arrive"):
        next(runner.map(str, [1, 2, 3]))


@pytest.mark.parametrize(
    "keep",
    [lambda one: one[0] != 1, lambda one: (one[0], one[1][0]) != (2, 1)],
    ids=["a-key", "one-of-a-key"],
)
def test_a_part_lost_in_the_shuffle_is_an_error(runner, monkeypatch, keep):
    # Another part comes twice, which must not make up for it.
    before_the_shuffle(monkeypatch, beam.FlatMap(lambda x: [x] * keep(x) * (1 + (x[0] == 4))))
    with pytest.raises(tpuinput.BatchError, match=r"made 6 parts, but .* hold 5"):
        next(runner.shuffle(by_digit, [12, 23, 34], total))


@pytest.mark.parametrize("state", ["CANCELLED", "DRAINED"])
def test_a_job_that_is_stopped_is_an_error(runner, monkeypatch, state):
    watch_jobs(monkeypatch, lambda _, result: setattr(result, "_state", state))
    with pytest.raises(tpuinput.BatchError, match=f"ended as {state}"):
        next(runner.map(str, [1]))


def test_a_job_that_fails_says_why(runner):
    with pytest.raises(tpuinput.BatchError, match=r"FnApiRunner failed: .*TypeError"):
        next(runner.map(len, [1]))


def test_an_interrupt_cancels_the_job(tmp_path, monkeypatch):
    def interrupt(result):
        raise KeyboardInterrupt

    cancelled = []
    watch_jobs(monkeypatch, lambda _, result: setattr(result, "_state", "RUNNING"))
    monkeypatch.setattr(RunnerResult, "wait_until_finish", interrupt)
    monkeypatch.setattr(RunnerResult, "cancel", lambda result: cancelled.append(result))
    runner = BeamRunner("FnApiRunner", [f"--temp_location={tmp_path}", "--no_wait_until_finish"])
    with pytest.raises(KeyboardInterrupt):
        next(runner.map(str, [1]))
    assert len(cancelled) == 1
    assert not list(tmp_path.iterdir())


def test_overwrite_keeps_good_files_when_the_counts_are_lost(tmp_path, monkeypatch):
    def lose(number, _):
        if number == COUNTING:
            shutil.rmtree(next(tmp_path.glob("temp/*/keys")))

    tpuinput.build_vocabularies(*(job := write_shop(tmp_path, shop_rows(100))))
    before = contents(tmp_path)
    watch_jobs(monkeypatch, lose)
    with pytest.raises(tpuinput.BatchError, match="hold 0, so none is used"):
        tpuinput.build_vocabularies(
            *job, overwrite=True, **on_beam(f"--temp_location={tmp_path}/temp")
        )
    assert contents(tmp_path) == before


@pytest.mark.parametrize("after", [1, 2], ids=["the-probe", "the-count-of-rows"])
def test_a_file_that_a_later_worker_lacks_is_an_error(tmp_path, monkeypatch, after):
    config, log = write_shop(tmp_path, shop_rows(100), files=2)
    watch_jobs(monkeypatch, lambda number, _: number == after and (log / "1.csv").unlink())
    with pytest.raises(tpuinput.BatchError, match=r"1\.csv has changed"):
        tpuinput.build_vocabularies(config, log, **on_beam())
    assert not list(tmp_path.glob("*.txt"))


def test_a_shard_that_went_to_another_disk_is_an_error(tmp_path, monkeypatch):
    def write(table, place, *rest):
        if "00001-of" not in place.name:
            write_shard(table, place, *rest)

    tpuinput.build_vocabularies(*(job := write_shop(tmp_path, shop_rows(100))))
    write_shard = shards.write_shard
    monkeypatch.setattr(shards, "write_shard", write)
    with pytest.raises(tpuinput.BatchError, match=r"3 shards were written, but .* has 2"):
        tpuinput.prepare(*job, tmp_path / "out", shards=3, tpu=NO_LIMITS, **on_beam())
    assert not (tmp_path / "out").exists()


@pytest.mark.large
def test_bundles_that_are_run_again_change_nothing(tmp_path, monkeypatch):
    job = write_shop(tmp_path / "shop", shop_rows(3000), files=3)
    monkeypatch.setattr(exchange, "MOST_PART_BYTES", 1000)
    again = on_beam("--direct_runner_bundle_repeat=1")
    counted = tpuinput.build_vocabularies(*job)
    assert tpuinput.build_vocabularies(*job, overwrite=True, **again) == counted
    for name, runner in [("local", {}), ("beam", again)]:
        tpuinput.prepare(*job, tmp_path / name, shards=3, tpu=NO_LIMITS, **runner)
    assert contents(tmp_path / "beam") == contents(tmp_path / "local")
