import dataclasses
import os
import pty
import subprocess
import sys

import numpy as np
import pytest

import tpuinput
from tests.conftest import ROOT
from tests.samples import config_of, one_feature, written
from tpuinput._analysis import packing_tally
from tpuinput._sources import blocks

CONFIG = """
global_batch_size = 32
tpu = "v6e-4"
[tables]
t = { vocabulary_size = 100, dim = 8 }
u = { vocabulary_size = 4000, dim = 8 }
[features]
a = { table = "t", separator = " ", padding_id = 0, max_length = 2, truncate = "keep_last" }
b = { table = "t", on_invalid = "drop" }
c = { table = "u" }
"""


@pytest.fixture
def profile(cli, tmp_path):
    def run(data, *flags, config=None):
        if config:
            config_of(tmp_path, config)
        return cli("profile", tmp_path / "config.toml", written(tmp_path, data), *flags)

    return run


def test_features_are_counted_after_cleaning(profile):
    data = "a,b,c\n9 0 5 6,100,7\n0,3,\n4,-1,100\n"
    result = profile(data, "--json", config=CONFIG).json
    keys = ("ids", "empty_rows", "min_id", "max_id", "max_length", "invalid_ids", "truncated_ids")
    assert {path: [own[key] for key in keys] for path, own in result["features"].items()} == {
        "a": [3, 1, 4, 6, 2, 0, 1],
        "b": [1, 2, 3, 3, 1, 2, 0],
        "c": [2, 1, 7, 100, 1, 0, 0],
    }
    assert (result["rows"], result["packed_batches"], result["stacks"]["t"]["entries"]) == (3, 1, 4)
    words = profile(data).words
    assert "b 1 67% 0-1 0.3 3 2 0" in words
    assert "b loses 67% of its ids (2)" in words
    assert 'Table "u" is 40 times the largest id seen (100)' in words
    assert "These limits rest on 3 rows" in words


@pytest.mark.parametrize(
    "top", ["", 'stacking = "auto"\non_overflow = "split"\nlayout = "contiguous"\nnum_hosts = 2']
)
def test_the_needs_are_those_of_fit_limits_and_the_limits_hold_every_batch(profile, tmp_path, top):
    rng = np.random.default_rng(0)
    rows = [
        f"{a} {a // (1 + i // 90)},{b},{b * a // 9}"
        for i, (a, b) in enumerate(rng.integers(100, size=(500, 2)))
    ]
    out = tmp_path / "limits.json"
    run = profile("\n".join(["a,b,c", *rows]), "--json", "--out", out, config=top + CONFIG)
    config = tpuinput.load_config(tmp_path / "config.toml")
    size = config.plan().per_host_batch_size
    batches = list(tpuinput.read(config, tmp_path / "data.csv", per_host_batch_size=size))
    plan = tpuinput.load_limits(config.plan(), out)
    for name, needs in tpuinput.fit_limits(config.plan(), batches, headroom=0).limits.items():
        for key in ("max_ids_per_partition", "max_unique_ids_per_partition"):
            assert (
                run.json["stacks"][name][key]
                == getattr(needs, key)
                < getattr(plan.limits[name], key)
            )
    assert run.json["limits"] == {
        name: dataclasses.asdict(own) for name, own in plan.limits.items()
    }
    assert run.json["packed_batches"] == len(batches)
    packs = [tpuinput.pack(plan, batch["features"], agree=lambda own: own) for batch in batches]
    assert {packed.num_minibatches for packed in packs} == {1}


def test_held_out_batches_are_tested_against_limits_fitted_on_the_rest(profile, tmp_path):
    # Each SparseCore has one row, so a batch needs its longest row of ids that share an owner.
    one_feature(tmp_path, "separator=' '")
    lengths = [2] * 1100
    lengths[1], lengths[6], lengths[1001], lengths[1099] = 3, 8, 5, 4
    data = "".join(" ".join(str(16 * i) for i in range(n)) + "\n" + "1\n" * 15 for n in lengths)
    result = profile("x\n" + data, "--json", "--headroom=0").json
    held_out = result["held_out"]
    assert (held_out["batches"], held_out["overflowing_batches"]) == (220, 2)
    assert (held_out["overflow_rate"], held_out["order"]) == (2 / 220, "file")
    assert result["limits"]["t"]["max_ids_per_partition"] == 8
    assert any("--headroom=1;" in line for line in result["advice"])


def test_the_timeline_keeps_its_size_and_its_peaks(tmp_path, monkeypatch):
    monkeypatch.setattr(packing_tally, "_TIMELINE_POINTS", 4)
    tally = packing_tally.PackingTally(one_feature(tmp_path).plan(), 0.1)
    for length in [1, 2, 3, 1, 1, 1, 7, 1, 4]:
        ids = tpuinput.IdBatch(16 * np.arange(length), [0] + [length] * 16)
        tally.add([tpuinput.to_ids(tally._plan.features, {"x": ids})["x"]])
    assert (np.ravel(tally.timeline).tolist(), tally.batches_per_point) == ([3, 7, 4], 4)


def test_wrapped_ids_are_not_called_invalid(profile, tmp_path):
    one_feature(tmp_path, "on_invalid='mod'")
    assert "invalid truncated wrapped x 2 0% 1 1.0 1-5 0 0 50%" in profile("x\n1\n1005\n").words


def test_a_common_id_is_pointed_out(profile, tmp_path):
    one_feature(tmp_path)
    data = "x\n" + "".join(f"{7 if i % 10 else i}\n" for i in range(1000))
    result = profile(data, "--json", "--global_batch_size=320").json
    assert any("One id (7) is 90% of x and sets its stack's limit" in a for a in result["advice"])
    assert result["stacks"]["t"]["skew"] == pytest.approx(0.9 * 16)


def test_all_bad_ids_are_reported_in_one_pass(profile, tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "PIECE_BYTES", 100)
    strict = CONFIG.replace(', truncate = "keep_last"', "").replace(', on_invalid = "drop"', "")
    good = "1,1,1\n" * 300
    data = f"a,b,c\n{good}1,100,1\n{good}1 2 3,-1,x\n{good}1 2 3 4,671,1.5\n"
    run = profile(data, "--out", tmp_path / "limits.json", config=strict)
    a, b, c = (line for line in run.err.splitlines() if line.startswith("error"))
    assert run.code == 1 and not (tmp_path / "limits.json").exists()
    assert "3 ids past max_length=2" in a and "line 603" in a and "longest row has 4" in a
    assert '3 ids outside table "t"' in b and "line 302, column \"b\", cell '100'" in b
    assert "padding_id=-1" in b and "at least 672 rows" in b
    assert "2 ids cannot be read" in c and "line 603, column \"c\", cell 'x'" in c
    assert "Read 903 rows" in run.words


def test_a_tpu_without_sparsecores_is_checked_but_gets_no_limits(profile, tmp_path):
    one_feature(tmp_path)
    result = profile("x\n1\n", "--json", "--tpu=v5e-8").json
    assert (result["rows"], result["limits"]) == (1, {})
    assert "no SparseCores" in profile("x\n1\n", "--tpu=v5e-8", "--out", tmp_path / "l.json").err


@pytest.mark.parametrize("target", ["data.csv", "config.toml", "no/folder.json", "."])
def test_an_output_that_would_do_harm_or_fail_is_refused_first(profile, tmp_path, target):
    one_feature(tmp_path)
    run = profile("x\n1\n", "--out", tmp_path / target)
    assert run.code == 1 and "Read" not in run.err
    assert (tmp_path / "data.csv").read_text() == "x\n1\n"


def test_names_stay_text_and_the_tables_fit_100_columns(profile):
    name = "[red]\\u001b[2J:smile:" + "名" * 70
    config = CONFIG.replace('c = { table = "u"', f'"{name}" = {{ column = "c", table = "u"')
    run = profile("a,b,c\n1,2,3\n", config=config)
    assert "[red]\\x1b[2J:smile:" in run.out and "\x1b" not in run.out + run.err
    table = run.out.partition("Limits")[0]
    assert table.count("名") == 70
    assert max(len(line) + line.count("名") for line in table.splitlines()) <= 100


def test_progress_shows_on_a_terminal_only(profile, tmp_path):
    one_feature(tmp_path)
    assert "rows/s" not in profile("x\n1\n").err
    terminal, its_end = pty.openpty()
    command = [sys.executable, "-m", "tpuinput", "profile", "config.toml", "data.csv"]
    options = {"cwd": tmp_path, "env": os.environ | {"TERM": "xterm"}, "timeout": 120}
    run = subprocess.run(command, stdout=subprocess.PIPE, stderr=its_end, check=True, **options)
    shown = b""
    while b"Read 1 row" not in shown:
        shown += os.read(terminal, 2**16)
    os.close(terminal)
    os.close(its_end)
    assert b"rows/s" in shown and b"rows/s" not in run.stdout


@pytest.mark.parametrize("flag", ["--out", "--report"])
def test_a_forgotten_target_does_not_overwrite_the_first_data_file(cli, tmp_path, flag):
    days = [tmp_path / f"day_{day}.csv" for day in range(2)]
    for day in days:
        day.write_text("userId,movieId,rating\n1,2,3\n")
    done = cli("profile", ROOT / "configs/movielens.toml", flag, *days)
    assert done.code == 1 and "no limits file or report" in done.err
    assert days[0].read_text() == days[1].read_text()
