"""The three commands on Apache Beam, against a run in this process."""

import json
import subprocess
import sys

import pytest

import tpuinput
from tests.analysis import simulation
from tests.analysis.offline.logs import shop_rows, write_shop
from tests.analysis.prepared.test_prepare import NO_LIMITS, contents
from tpuinput._analysis.runners import beam
from tpuinput._cli.main import main

TWO_PROCESSES = ["--direct_running_mode=multi_processing", "--direct_num_workers=2"]
COUNTS = ("ids", "empty_rows", "min_id", "max_id", "rows_by_length", "unknown_share")


def in_a_process(*arguments):
    program = [sys.executable, "-m", "tpuinput", *map(str, arguments)]
    done = subprocess.run(program, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)


@pytest.mark.parametrize(
    "flags", [[], pytest.param(TWO_PROCESSES, marks=pytest.mark.large)], ids=["one", "two"]
)
def test_workers_give_the_results_of_a_local_run(tmp_path, capsys, flags):
    def in_this_process(*arguments):
        assert main(list(map(str, arguments))) == 0
        return json.loads(capsys.readouterr().out)

    found, rows, command = [], shop_rows(4000), in_a_process if flags else in_this_process
    for name, runner in [("local", []), ("beam", ["--runner=FnApiRunner", "--", *flags])]:
        folder = tmp_path / name
        job = [*write_shop(folder, rows, files=4), "--json"]
        words = command("vocabulary", *job, *runner)
        features = command("profile", *job, *runner)["features"]
        command("prepare", *job, "--shards=3", "--out", folder / "out", *runner)
        files = contents(folder)
        del files[(folder / "out/limits.json").relative_to(folder)]
        counts = {path: [one.get(key) for key in COUNTS] for path, one in features.items()}
        found.append((words, counts, files))
    assert found[0] == found[1]


@pytest.mark.parametrize(
    "flags", [[], pytest.param(TWO_PROCESSES, marks=pytest.mark.large)], ids=["one", "two"]
)
def test_limits_merged_from_pieces_hold(tmp_path, flags):
    config, _ = simulation.synthetic_log(tmp_path, 100)
    files = [simulation.synthetic_log(tmp_path, 17_000, seed)[1] for seed in (1, 2, 3)]
    plan = config.plan("v5p-16")
    plan = tpuinput.profile(config, files, plan, runner="FnApiRunner", beam_flags=flags).plan
    needs = simulation.needs_of_run(config, files, plan, simulation.every_order(plan, 6))
    simulation.assert_hold(plan, needs)


def test_work_that_is_done_twice_counts_once(tmp_path, monkeypatch):
    job = write_shop(tmp_path, shop_rows(3000), files=3)
    local, create = tpuinput.build_vocabularies(*job), beam.beam.Create
    monkeypatch.setattr(beam.beam, "Create", lambda tasks: create(tasks * 2))
    assert tpuinput.build_vocabularies(*job, overwrite=True, runner="FnApiRunner") == local
    found = tpuinput.prepare(*job, tmp_path / "out", runner="FnApiRunner", tpu=NO_LIMITS)
    assert found["rows"] == 3000


def test_a_workers_error_comes_back_with_its_file_and_line(tmp_path):
    rows = shop_rows(50)
    job = write_shop(tmp_path, [*rows, rows[0] | {"seen": "[[1], [2]]"}])
    with pytest.raises(tpuinput.Error, match=r"0\.csv, line 52"):
        tpuinput.build_vocabularies(*job, runner="FnApiRunner")
    with pytest.raises(tpuinput.SpecError, match='refuses the runner "Nobody"'):
        tpuinput.build_vocabularies(*job, runner="Nobody")


def test_with_no_runner_beam_is_not_loaded(tmp_path):
    code = (
        "import sys, tpuinput\n"
        "assert 'pyarrow' not in sys.modules\n"
        "tpuinput.build_vocabularies(*sys.argv[1:3])\n"
        "tpuinput.prepare(*sys.argv[1:])\n"
        "assert 'apache_beam' not in sys.modules"
    )
    job = [*write_shop(tmp_path, shop_rows(100)), tmp_path / "out"]
    assert subprocess.run([sys.executable, "-c", code, *job]).returncode == 0
