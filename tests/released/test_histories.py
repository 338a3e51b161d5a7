"""A stored folder of periods with histories: its stores and its additions, each of version 1."""

import shutil

import numpy as np

import tpuinput
from tests.released.objects import HERE

FOLDER = HERE / "histories"
# By row: the history, the pooled ids, the stars and the times.
STORED = {
    "0": ([], [], [0, 0], [0, 0]),
    "1": ([], [], [0, 0], [0, 0]),
    "2": ([7], [7], [4.5, 0], [60, 0]),
    "3": ([], [], [0, 0], [0, 0]),
    "4": ([7, 0], [7], [4.5, 3], [60, 180]),
    "5": ([9], [9], [2, 0], [120, 0]),
    "6": ([0, 5], [5], [3, 1.5], [180, 86400]),
}
ADDED = {
    "7": ([5, 6], [5, 6], [1.5, 5], [86400, 86460]),
    "8": ([9, 4], [9, 4], [2, 2.5], [120, 86400]),
    "9": ([1], [1], [1, 0], [240, 0]),
}


def rows_in(folder):
    (batch,) = tpuinput.read(folder / "config.toml", folder / "data", per_host_batch_size=16)
    columns = [one.tolist() for one in (*batch["features"].values(), *batch["sequences"].values())]
    rows = np.flatnonzero(batch["mask"])
    return {batch["keep"]["row"][row]: tuple(column[row] for column in columns) for row in rows}


def test_the_stored_folder_gives_the_stored_histories():
    assert rows_in(FOLDER / "prepared") == STORED


def test_a_new_day_finds_its_users_in_the_stored_folder(tmp_path):
    folder = shutil.copytree(FOLDER / "prepared", tmp_path / "prepared")
    tpuinput.prepare(FOLDER / "job.toml", FOLDER / "day*.csv", folder, period="1d", shards=3)
    assert rows_in(folder) == STORED | ADDED


def test_stored_events_are_looked_up_in_a_later_vocabulary_and_side_table(tmp_path):
    folder = shutil.copytree(FOLDER / "lookups", tmp_path / "job")
    assert rows_in(folder / "prepared")["2"] == ([1, 0], [1979, 0])
    (folder / "films.txt").write_text("Alien\nBrazil\n")
    (folder / "films.csv").write_text("film,year\nAlien,1979\nBrazil,1985\n")
    (folder / "day2.csv").write_text("row,user,film,at\n3,1,Alien,2024-05-07T10:00\n")
    tpuinput.prepare(folder / "job.toml", folder / "day2.csv", folder / "prepared", period="1d")
    assert rows_in(folder / "prepared")["3"] == ([2, 1], [1985, 1979])
