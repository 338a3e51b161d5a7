"""`Config.sampling_probabilities`, against counting the ids that `read` gives."""

import numpy as np
import pyarrow as pa
import pytest

import tpuinput
from tests.parse.derived.tables import read_all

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
