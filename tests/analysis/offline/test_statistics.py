"""`build_statistics`, against NumPy on the whole column."""

import json

import numpy as np
import pyarrow as pa
import pytest

import tpuinput
from tests.parse.derived.tables import read_all, saved
from tpuinput._cli.main import main

JOB = """
tpu = "v5p-8"
global_batch_size = 16
[data]
dense = ["at", "x"]
dense_transform = { at = "standard" }
statistics = "statistics.json"
[tables]
t = { dim = 4 }
words = { vocabulary = "words.txt", dim = 4 }
[features]
x = { table = "t", quantiles = 10 }
finer = { table = "t", column = "x", quantiles = 37 }
"""


def job_in(folder, text=JOB):
    (folder / "job.toml").write_text(text)
    (folder / "words.txt").write_text("a\n")
    return folder / "job.toml"


def rows_of(seed, count):
    random = np.random.default_rng(seed)
    at = np.float32(1.7e9 + random.normal(0, 1e4, count))  # Sums of squares would cancel.
    x = np.sort(np.float32(random.lognormal(0, 3, count)))  # A sample of the start would miss.
    return pa.table({"at": at, "x": pa.array(x, mask=random.random(count) < 0.1)})


@pytest.mark.parametrize("runner", [None, "FnApiRunner"])
def test_a_long_column_is_within_the_stated_error(tmp_path, runner):
    table = rows_of(0, 400_000)
    files = [saved(table[n * 10**5 :][: 10**5], tmp_path, "arrow", f"{n}") for n in range(4)]
    found = tpuinput.build_statistics(job_in(tmp_path), files, runner=runner)
    assert found["rows"] == 400_000 and found["rank_error"] < 0.0005
    for name in ("at", "x"):
        values = table[name].drop_null().to_numpy().astype(float)
        figures = [one[0] for one in map(found["dense"][name].get, ("values", "mean", "deviation"))]
        np.testing.assert_allclose(figures, [len(values), values.mean(), values.std()], 1e-9)
    ranks = np.searchsorted(values, found["quantiles"]["x"]["37"]) / len(values)
    # The stated error holds 99 times in 100. Three times as much is out of reach.
    assert np.abs(ranks - np.arange(38) / 37).max() < 3 * found["rank_error"]


@pytest.mark.parametrize("seed", range(4))
def test_a_short_column_has_exact_quantiles(tmp_path, seed, small_blocks):
    table = rows_of(seed, 100 + 111 * seed)
    tpuinput.build_statistics(job := job_in(tmp_path), saved(table, tmp_path, "csv"))
    values = np.sort(table["x"].drop_null().to_numpy())
    expected = [values[len(values) * part // 10] for part in range(1, 10)]
    assert list(tpuinput.load_config(job).sources["x"].boundaries) == expected
    uses = np.bincount([one for row in read_all(job, table)["x"] for one in row])
    assert len(uses) == 10 and np.ptp(uses) <= 1


def test_a_value_that_fills_a_bucket_is_told_from_larger_ones(tmp_path):
    table = pa.table({"at": range(100), "x": [0] * 95 + [1, 2, 3, 4, 5]})
    tpuinput.build_statistics(job := job_in(tmp_path), table)
    ids = tpuinput.parse(job)({"at": [0] * 3, "x": [0, 1, 5]})["features"]["x"]
    assert ids.tolist() == [[0], [9], [9]]


def test_the_tools_run_in_either_order_and_overwrite_only_when_told(tmp_path, capsys):
    rows = saved(rows_of(0, 50).append_column("word", [["a", "b"] * 25]), tmp_path, "csv")
    for commands in (["vocabulary", "statistics"], ["statistics", "vocabulary"]):
        (folder := tmp_path / commands[0]).mkdir()
        (job := folder / "job.toml").write_text(JOB + 'word = { table = "words" }')
        for command in commands:
            with pytest.raises(tpuinput.SpecError, match="does not exist"):
                tpuinput.load_config(job)
            assert main([command, str(job), str(rows)]) == 0
        assert len(read_all(job, rows)["word"]) == 50
    assert "Measured 50 rows, and wrote statistics.json" in capsys.readouterr().out
    assert main(["statistics", str(job), str(rows)]) == 1
    assert "Pass --overwrite" in capsys.readouterr().err
    job.write_text(job.read_text().replace("37", "5"))
    with pytest.raises(tpuinput.SpecError, match=r'no 5 quantiles of column "x".*--overwrite'):
        tpuinput.load_config(job)
    assert main(["statistics", str(job), str(rows), "--overwrite", "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["quantiles"]["x"]["5"]) == 6
    assert len(tpuinput.load_config(job).sources["finer"].boundaries) == 4


def test_figures_from_before_a_number_was_declared_missing_are_refused(tmp_path):
    table = pa.table({"at": [-999, 1, 3], "x": [1, 2, 3]})
    tpuinput.build_statistics(job := job_in(tmp_path), table)
    job.write_text(JOB.replace("[data]", '[data]\nmissing = ["NA"]'))
    tpuinput.load_config(job)
    job.write_text(JOB.replace("[data]", '[data]\nmissing = ["NA", "-999"]'))
    with pytest.raises(tpuinput.SpecError, match=r"now they are \['-999'\].*--overwrite"):
        tpuinput.load_config(job)
    tpuinput.build_statistics(job, table, overwrite=True)
    assert [row[0] for row in read_all(job, table)["dense"]] == [0, -1, 1]


def test_bad_rows_stop_it_or_are_left_out(tmp_path):
    (rows := tmp_path / "rows.csv").write_text("at,x\n1,1\n1000,oops\n3,3\n")
    with pytest.raises(tpuinput.BatchError, match="line 3"):
        tpuinput.build_statistics(job_in(tmp_path), rows)
    assert not (tmp_path / "statistics.json").exists()
    job = job_in(tmp_path, JOB.replace("[data]", '[data]\non_bad_row = "skip"'))
    with pytest.warns(UserWarning, match="line 3"):
        found = tpuinput.build_statistics(job, rows)
    assert (found["rows"], found["bad_rows"], found["dense"]["at"]["mean"]) == (2, 1, [2])


def test_an_empty_column_and_an_input_as_the_target_are_refused(tmp_path):
    (rows := tmp_path / "rows.csv").write_text("at,x\n1,\n")
    with pytest.raises(tpuinput.BatchError, match='"x" has no value'):
        tpuinput.build_statistics(job_in(tmp_path), rows)
    job = job_in(tmp_path, JOB.replace("statistics.json", "rows.csv"))
    with pytest.raises(tpuinput.SpecError, match="also an input"):
        tpuinput.build_statistics(job, rows, overwrite=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:-20], "not valid JSON"),
        (lambda text: "[]", "not a tpuinput statistics file"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 2'), "Upgrade"),
        (lambda text: text.replace('"mean"', '"average"'), "damaged"),
        (lambda text: text.replace("49.5", "NaN"), "damaged"),
        (lambda text: text.replace("10.0", "95.0"), "increasing order"),
    ],
)
def test_a_spoiled_file_is_refused(tmp_path, change, message):
    tpuinput.build_statistics(
        job := job_in(tmp_path), pa.table({"at": range(100), "x": range(100)})
    )
    (file := tmp_path / "statistics.json").write_text(change(file.read_text()))
    with pytest.raises(tpuinput.SpecError, match=f"statistics.json.*{message}"):
        tpuinput.load_config(job)


def test_a_reader_resumes_only_with_the_same_figures(tmp_path):
    rows = saved(rows_of(0, 100), tmp_path, "csv")
    tpuinput.build_statistics(job := job_in(tmp_path), rows)
    next(reader := tpuinput.read(job, rows, per_host_batch_size=60))
    file, state = tmp_path / "statistics.json", reader.get_state()
    file.write_text(json.dumps(json.loads(file.read_text())), "utf-16")
    (rest,) = tpuinput.read(job, rows, per_host_batch_size=60, state=state)
    assert rest["mask"].sum() == 40
    tpuinput.build_statistics(job, rows_of(1, 100), overwrite=True)
    with pytest.raises(tpuinput.SpecError, match=r"statistics.json has changed"):
        tpuinput.read(job, rows, per_host_batch_size=60, state=state)


def test_statistics_in_a_bucket(bucket):
    bucket.put({"job.toml": JOB.encode(), "words.txt": b"a\n"})
    tpuinput.build_statistics(bucket.uri("job.toml"), pa.table({"at": range(10), "x": range(10)}))
    assert tpuinput.load_config(bucket.uri("job.toml")).sources["x"].boundaries == (*range(1, 10),)
