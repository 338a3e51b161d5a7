"""`Config.sampling_probabilities`, against counting the ids that `read` gives."""

import gzip

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import csv

import tpuinput
from tests.parse.derived.tables import read_all
from tpuinput._storage import objects

JOB = """
tpu = "v5p-8"
global_batch_size = 16
tables.films = { vocabulary = "films.txt", dim = 4, OPTIONS }
tables.hashed = { vocabulary_size = 9, dim = 4 }
features.film.table = "films"
features.seen = { table = "films", separator = "|" }
"""


def log_of(seed):
    random = np.random.default_rng(seed)
    seen = ["|".join(f"f{x}" for x in random.zipf(1.5, random.integers(3))) for _ in range(500)]
    return pa.table({"film": [f"f{x}" for x in random.zipf(1.5, 500)], "seen": seen})


def job_in(folder, options="min_count = 1"):
    (folder / "job.toml").write_text(JOB.replace("OPTIONS", options))
    return folder / "job.toml"


def shares_in(job, table):
    found, config = read_all(job, table), tpuinput.load_config(job)
    ids = [one for name in ("film", "seen") for row in found[name] for one in row if one >= 0]
    return np.bincount(ids, minlength=config.features["film"].table.vocabulary_size) / len(ids)


@pytest.mark.parametrize(
    "options",
    ["min_count = 1", "min_count = 3", "oov_buckets = 4, max_size = 9", "vocabulary_size = 999"],
)
def test_each_ids_share(tmp_path, options):
    tpuinput.build_vocabularies(job := job_in(tmp_path, options), log_of(0))
    found = tpuinput.load_config(job).sampling_probabilities("films")
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, shares_in(job, log_of(0)), rtol=1e-6)


def test_extending_adds_the_new_rows_and_preparing_keeps_the_counts(tmp_path):
    tpuinput.build_vocabularies(job := job_in(tmp_path), log_of(0))
    before = tpuinput.load_config(job)
    tpuinput.build_vocabularies(job, log_of(1), extend=True)
    expected = shares_in(job, pa.concat_tables([log_of(0), log_of(1)]))
    tpuinput.prepare(job, log_of(1), tmp_path / "out")
    for path in (job, tmp_path / "out/config.toml"):
        found = tpuinput.load_config(path).sampling_probabilities("films")
        np.testing.assert_allclose(found, expected, rtol=1e-6)
    with pytest.raises(tpuinput.SpecError, match="load the config again"):
        before.sampling_probabilities("films")


def write_days(folder, days):
    for day in range(days):
        csv.write_csv(log_of(day), folder / f"{day}.csv")


def extend(job, *names, **options):
    tpuinput.build_vocabularies(job, [job.parent / name for name in names], extend=True, **options)


def check_counts(job, *days):
    expected = shares_in(job, pa.concat_tables(map(log_of, days)))
    found = tpuinput.load_config(job).sampling_probabilities("films")
    np.testing.assert_allclose(found, expected, rtol=1e-6)


@pytest.mark.parametrize("runs", ["0 1 1 2 2", "0 01 012 012", "01 12 0", "0 1 2 12"])
def test_a_file_that_is_given_again_is_counted_once(tmp_path, runs):
    write_days(tmp_path, 3)
    for days in runs.split():
        extend(job := job_in(tmp_path), *(f"{day}.csv" for day in days))
    check_counts(job, 0, 1, 2)


def test_the_whole_log_gives_exact_counts_for_values_that_were_too_rare_before(tmp_path):
    write_days(tmp_path, 2)
    extend(job := job_in(tmp_path, "min_count = 3"), "0.csv")
    extend(job, "0.csv", "1.csv")
    check_counts(job, 0, 1)


@pytest.mark.parametrize("runner", [None, pytest.param("FnApiRunner", marks=pytest.mark.large)])
def test_files_that_have_grown_moved_or_been_compressed_add_only_new_rows(tmp_path, runner):
    write_days(tmp_path, 4)
    extend(job := job_in(tmp_path), "?.csv")
    csv.write_csv(pa.concat_tables([log_of(1), log_of(4)]), tmp_path / "1.csv")
    (tmp_path / "2.csv").rename(tmp_path / "moved.csv")
    (tmp_path / "3.csv.gz").write_bytes(gzip.compress((tmp_path / "3.csv").read_bytes()))
    extend(job, "1.csv", "moved.csv", "3.csv.gz", runner=runner)
    check_counts(job, 0, 1, 2, 3, 4)


def test_a_name_may_be_used_for_each_days_rows_and_a_whole_log_may_be_corrected(tmp_path):
    for day in (0, 1):
        csv.write_csv(log_of(day), tmp_path / "today.csv")
        extend(job := job_in(tmp_path), "today.csv")
    check_counts(job, 0, 1)
    write_days(tmp_path, 2)
    tpuinput.build_vocabularies(job, tmp_path / "?.csv", overwrite=True)
    csv.write_csv(log_of(2), tmp_path / "1.csv")
    extend(job, "?.csv")
    check_counts(job, 0, 2)


def test_a_run_that_is_killed_between_the_two_files_loses_no_counts(tmp_path, monkeypatch):
    write_days(tmp_path, 2)
    extend(job := job_in(tmp_path), "0.csv")
    move = objects.move

    def dying(source, target):
        if target.name == "films.txt.counts":
            raise KeyboardInterrupt
        move(source, target)

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(objects, "move", dying)
        extend(job, "1.csv")
    extend(job, "1.csv")
    check_counts(job, 0, 1)


def test_the_advice_for_a_vocabulary_with_no_counts_works(tmp_path):
    (tmp_path / "films.txt").write_text("f2\nf1\n")
    config = tpuinput.load_config(job := job_in(tmp_path))
    with pytest.raises(tpuinput.SpecError, match="--extend"):
        config.sampling_probabilities("films")
    with pytest.raises(tpuinput.SpecError, match='no table "hashed" with a vocabulary'):
        config.sampling_probabilities("hashed")
    tpuinput.build_vocabularies(job, log_of(0), extend=True)
    found = tpuinput.load_config(job).sampling_probabilities("films")
    np.testing.assert_allclose(found, shares_in(job, log_of(0)), rtol=1e-6)


def test_damaged_counts_are_refused(tmp_path):
    tpuinput.build_vocabularies(job := job_in(tmp_path), log_of(0))
    config, file = tpuinput.load_config(job), tmp_path / "films.txt.counts"
    whole, expected = file.read_bytes(), config.sampling_probabilities("films").tolist()
    refused = 0
    for at in range(0, len(whole), 3):
        file.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        try:
            assert config.sampling_probabilities("films").tolist() == expected
        except tpuinput.SpecError:
            refused += 1
    assert refused > len(whole) / 6
