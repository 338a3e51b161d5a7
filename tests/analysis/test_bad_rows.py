"""The offline tools under `on_bad_row = "skip"`, against a file that lacks the bad rows."""

import json

import pytest

import tpuinput
from tests.samples import rows_of, written
from tpuinput import BatchError
from tpuinput._cli.main import main

quiet = pytest.mark.filterwarnings("ignore:Skipped a bad row")

JOB = """
global_batch_size = 16
tpu = "v5p-8"
[tables]
t = { vocabulary_size = 5000, dim = 8 }
words = { vocabulary = "words.txt", dim = 8 }
[features]
x = { table = "t" }
a = { table = "words" }
b = { table = "words" }
[data]
label = "y"
keep = ["k"]
"""
SKIP, ROWS = 'on_bad_row = "skip"\n', 3000
# A vocabulary reads neither x nor y, so the words of those two rows are ones that others have.
BAD = {0: "1,2", 700: "abc,a1,b1,1,0", 1500: '7,rare,"[[1], 2]",1,0', 2999: "7,a1,b1,,0"}
RUNNERS = [None, pytest.param("FnApiRunner", marks=pytest.mark.large)]


def job(folder, settings=SKIP, bad=BAD):
    folder.mkdir(exist_ok=True)
    lines = (bad.get(n, f"{n},a{n % 7},b{n % 5},{n % 2},{n}") for n in range(ROWS))
    data = written(folder, "".join(f"{line}\n" for line in ["x,a,b,y,k", *lines] if line))
    return written(folder, JOB + settings, "job.toml"), data


def profiled(path, data, **options):
    config = tpuinput.load_config(path)
    return tpuinput.profile(config, data, config.plan(), steps=100, **options).results


@quiet
@pytest.mark.parametrize("runner", RUNNERS)
def test_bad_rows_are_left_out_and_counted(tmp_path, runner):
    dirty, clean = job(tmp_path / "dirty"), job(tmp_path / "clean", "", dict.fromkeys(BAD))
    words = tpuinput.build_vocabularies(*dirty, runner=runner)
    assert (words["rows"], words["bad_rows"]) == (ROWS - 2, 2)
    listed = (tmp_path / "dirty/words.txt").read_text()
    assert set(listed.split()) == {*(f"a{n}" for n in range(7)), *(f"b{n}" for n in range(5))}
    written(tmp_path / "clean", listed, "words.txt")

    found, expected = profiled(*dirty, runner=runner), profiled(*clean)
    for key in ("ids", "empty_rows", "min_id", "max_id", "min_length", "unknown_share"):
        assert [x.get(key) for x in found["features"].values()] == [
            x.get(key) for x in expected["features"].values()
        ]
    with pytest.warns(UserWarning, match="Skipped a bad row") as shown:
        prepared = tpuinput.prepare(*dirty, tmp_path / "out", shards=3, steps=100, runner=runner)
    assert sum("Skipped" in str(one.message) for one in shown) == len(BAD)
    assert (found["rows"], prepared["rows"]) == (ROWS, ROWS - len(BAD))
    for result in (found, prepared):
        assert result["bad_rows"] == len(BAD)
        assert all(f"line {n + 2}" in x for n, x in zip(BAD, result["bad_row_errors"], strict=True))
    rows = rows_of(tmp_path / "out/config.toml", tmp_path / "out/data", 512)
    assert sorted(rows, key=lambda row: row["x"]) == rows_of(*clean, 512)


@quiet
@pytest.mark.parametrize("runner", RUNNERS)
def test_the_limit_is_over_all_pieces(tmp_path, runner):
    files = job(tmp_path, SKIP + "max_bad_rows = 0.0005")
    written(tmp_path, "a1\nb1\n", "words.txt")
    for run in (
        lambda: tpuinput.build_vocabularies(*files, extend=True, runner=runner),
        lambda: profiled(*files, runner=runner),
        lambda: tpuinput.prepare(*files, tmp_path / "out", runner=runner),
    ):
        with pytest.raises(BatchError, match="allows 1 of the 3000 rows"):
            run()
    assert not (tmp_path / "out").exists()


@quiet
def test_a_file_needs_one_good_row(tmp_path):
    files = job(tmp_path, SKIP + "max_bad_rows = 1", dict.fromkeys(range(ROWS), "1,2,3,4,5,6"))
    written(tmp_path, "a1\n", "words.txt")
    for run in (
        lambda: tpuinput.build_vocabularies(*files, extend=True),
        lambda: profiled(*files),
        lambda: profiled(*files, sample=5),
        lambda: tpuinput.prepare(*files, tmp_path / "out"),
    ):
        with pytest.raises(BatchError, match="Every row is bad"):
            run()


def test_the_commands_show_them(tmp_path, capsys):
    paths = list(map(str, job(tmp_path)))
    for command, count in (("vocabulary", 2), ("profile", 4), (f"prepare --out {tmp_path}/o", 4)):
        assert main([*command.split(), *paths]) == 0
        out, err = capsys.readouterr()
        assert f"Skipped {count} bad rows." in " ".join(out.split())
        assert err.count("warning: Skipped a bad row") == count and "line 1502" in err

    job(tmp_path, "", {5: "abc,a1,b1,1,0", 9: "9999,a1,b1,1,0"})
    assert main(["profile", *paths, "--json"]) == 1
    problems = json.loads(capsys.readouterr().out)["problems"]
    assert len(problems) == 2 and SKIP.strip() in problems[-1]
