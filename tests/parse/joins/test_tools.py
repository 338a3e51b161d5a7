"""A config with every kind of derived feature, through each tool."""

import shutil

import numpy as np
import pyarrow as pa
import pytest

import tpuinput
from tests.parse.derived.tables import read_all, saved
from tests.parse.joins.test_joins import films_and_rows

pytestmark = pytest.mark.filterwarnings("ignore:.*have no match")
JOB = """
tpu = "v5p-8"
global_batch_size = 16
[data]
dense = ["films.year", "row"]
dense_transform = { films.year = "standard" }
keep = ["films.title", "row"]
statistics = "statistics.json"
time_unit = "s"
[joins.films]
files = "films"
key = { film = "id" }
[tables]
genres = { vocabulary = "genres.txt", dim = 8 }
small = { dim = 8 }
large = { vocabulary_size = 10007, dim = 8 }
[features]
genres = { table = "genres", column = "films.genres", separator = "|" }
source = { table = "large", column = "films.source", parse = "hash" }
age = { table = "small", column = "films.year", quantiles = 4 }
early = { table = "small", column = "row", boundaries = [0.1, 50] }
month = { table = "small", column = "films.released", time_part = "month" }
both = { table = "large", cross = ["genres", "age"] }
"""


def job_in(folder, **runner):
    films, rows = films_and_rows(0, int)
    for number, format in enumerate(["csv", "jsonl"]):
        (part := folder / f"films/source={format}").mkdir(parents=True)
        saved(films[20 * number :][:20], part, format)
    (job := folder / "job.toml").write_text(JOB)
    rows = saved(rows, folder, "parquet")
    tpuinput.build_statistics(job, rows, **runner)
    tpuinput.build_vocabularies(job, rows, **runner)
    return job, rows


def by_row(found):
    return {name: [rows[at] for at in np.argsort(found["row"])] for name, rows in found.items()}


def without_gaps(found):
    ids = [name for name in found if name not in ("dense", "films.title", "row")]
    return found | {name: [[x for x in row if x >= 0] for row in found[name]] for name in ids}


def test_feed_packs_what_read_gives_within_the_limits_of_profile(tmp_path):
    job, rows = job_in(tmp_path)
    config = tpuinput.load_config(job)
    plan = tpuinput.profile(config, rows, config.plan()).plan
    batches = tpuinput.read(config, rows, per_host_batch_size=16)
    for fed, batch in zip(tpuinput.feed(config, rows, plan, shuffle=False), batches, strict=True):
        expected = tpuinput.pack(plan, batch["features"]).buffers
        np.testing.assert_equal(dict(fed["packed"].buffers), dict(expected))
        np.testing.assert_array_equal(fed["dense"], batch["dense"])


def test_prepared_data_has_the_same_rows_and_can_parse_raw_ones_by_itself(tmp_path):
    job, rows = job_in(tmp_path / "first")
    expected = read_all(job, rows)
    tpuinput.prepare(job, rows, tmp_path / "out")
    tpuinput.prepare(tmp_path / "out/config.toml", tmp_path / "out/data", tmp_path / "again")
    rows = shutil.move(rows, tmp_path)
    shutil.rmtree(tmp_path / "first")
    for folder in (tmp_path / "out", tmp_path / "again"):
        config = tpuinput.load_config(folder / "config.toml")
        assert without_gaps(by_row(read_all(config, folder / "data"))) == expected
        raw = read_all(config.prepared_from, rows)
        assert raw == expected
        (copy,) = (folder / "joins").iterdir()
        assert "cast" not in pa.ipc.open_file(copy).schema.names


def test_beam_gives_the_results_of_a_local_run(tmp_path):
    found = []
    for name, runner in [("local", {}), ("beam", {"runner": "FnApiRunner"})]:
        job, rows = job_in(folder := tmp_path / name, **runner)
        config = tpuinput.load_config(job)
        joins = tpuinput.profile(config, rows, config.plan(), **runner).results["joins"]
        tpuinput.prepare(job, rows, folder / "out", **runner)
        prepared = read_all(folder / "out/config.toml", folder / "out/data")
        shares = config.sampling_probabilities("genres").tolist()
        found.append((joins["films"]["unmatched_rows"], prepared, shares))
    assert found[0] == found[1] and found[0][0]


def test_a_row_keeps_its_side_of_a_holdout_when_the_side_table_changes(tmp_path):
    job, rows = job_in(tmp_path)

    def places(name):
        tpuinput.prepare(job, rows, tmp_path / name)
        return pa.ipc.open_file(next((tmp_path / name / "data").iterdir())).read_all()[
            "split/place"
        ]

    before = places("before")
    shutil.rmtree(tmp_path / "films/source=csv")
    assert places("after") == before and len(before.unique()) == 150


def test_prepare_warns_of_rows_with_no_match_and_of_times_in_1970(tmp_path):
    job, rows = job_in(tmp_path)
    job.write_text(JOB.replace('time_unit = "s"', 'time_unit = "ms"'))
    with pytest.warns(UserWarning) as warned:
        tpuinput.prepare(job, rows, tmp_path / "out")
    matches, times = (str(one.message) for one in warned)
    assert "no match in [joins.films]" in matches and 'rows.csv, line 2, column "id"' in matches
    assert '"films.released" is within a year of 1970' in times
    config = tpuinput.load_config(job)
    assert times in tpuinput.profile(config, rows, config.plan()).advice


def test_no_tool_writes_over_a_side_table(tmp_path):
    job, rows = job_in(tmp_path)
    job.write_text(JOB.replace("genres.txt", "films/source=csv/rows.csv"))
    with pytest.raises(tpuinput.SpecError, match="also an input"):
        tpuinput.build_vocabularies(job, rows, overwrite=True)
