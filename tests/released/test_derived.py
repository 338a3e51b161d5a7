"""Stored statistics, counts, and prepared data with a side table, each of version 1."""

import pytest

import tpuinput
from tests.parse.derived.tables import read_all
from tests.released.objects import HERE

FOLDER = HERE / "derived"
ROWS = {
    "genres": [[2, 1], [1], []],
    "price": [[0], [1], []],
    "hour": [[1], [2], []],
    "dense": [[-1], [1], [0]],
    "row": ["0", "1", "2"],
}


@pytest.mark.parametrize("name", ["job.toml", "prepared/config.toml"])
def test_the_stored_files_give_the_stored_ids(name):
    config = tpuinput.load_config(FOLDER / name)
    found = read_all(config.prepared_from or config, FOLDER / "rows.csv")
    assert ROWS.items() <= found.items()
    assert config.sampling_probabilities("genres").tolist() == pytest.approx([0, 2 / 3, 1 / 3])
    stored = read_all(FOLDER / "prepared/config.toml", FOLDER / "prepared/data")
    assert dict(zip(stored["row"], stored["both"], strict=True)) == dict(
        zip(found["row"], found["both"], strict=True)
    )
