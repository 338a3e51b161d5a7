"""Stored counts and a stored list of additions, of version 2. Both know their input files."""

import shutil

import pytest

import tpuinput
from tests.released.objects import HERE


def test_the_stored_files_know_the_day_that_they_include(tmp_path):
    folder = shutil.copytree(HERE / "counted", tmp_path / "job")
    (folder / "day2.csv").write_text("film,at\nCube,2024-05-07T10:00\n")
    job, days = folder / "job.toml", folder / "day*.csv"
    tpuinput.build_vocabularies(job, folder / "day2.csv", extend=True)
    tpuinput.build_vocabularies(job, folder / "day1.csv", extend=True)
    shares = tpuinput.load_config(job).sampling_probabilities("films")
    assert (4 * shares).tolist() == [0, 2, 1, 1]
    assert tpuinput.prepare(job, days, folder / "prepared", period="1d")["rows"] == 1


def test_counts_of_version_1_are_added_to_and_then_safe_to_repeat(tmp_path):
    folder = shutil.copytree(HERE / "derived", tmp_path / "job")
    header, first, *_ = (folder / "rows.csv").read_text().splitlines()
    (folder / "new.csv").write_text(f"{header}\n{first}\n")
    for _ in range(2):
        tpuinput.build_vocabularies(folder / "job.toml", folder / "new.csv", extend=True)
    shares = tpuinput.load_config(folder / "job.toml").sampling_probabilities("genres")
    assert shares.tolist() == pytest.approx([0, 3 / 5, 2 / 5])
