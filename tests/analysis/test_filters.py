"""A value of a history's `where` that no row has."""

import warnings

import pyarrow as pa
import pytest

import tpuinput
from tests.samples import written

CONFIG = """
global_batch_size = 4
tpu = "v5e-4"
data = { time = "at", time_unit = "s" }
histories.seen = { by = "user", length = 4, where = { kind = ["like", "VALUE"], stars = 5 } }
tables.films = { vocabulary_size = 8, dim = 8 }
features.past = { table = "films", column = "seen.film" }
"""


def log_of(rows):
    """Only the last row is a purchase."""
    same = {"user": [1] * rows, "film": [2] * rows, "stars": [5.0] * rows}
    return pa.table({"at": range(rows), "kind": ["like"] * (rows - 1) + ["buy"]} | same)


def test_a_misspelled_value_is_named_beside_those_of_the_column(tmp_path):
    config = tpuinput.load_config(written(tmp_path, CONFIG.replace("VALUE", "Buy"), "job.toml"))
    with pytest.warns(
        UserWarning, match=r"""lists 'Buy' for column "kind".*"buy".*"like"""
    ) as told:
        tpuinput.prepare(config, log_of(9), tmp_path / "ready")
    (message,) = (str(one.message) for one in told)
    assert message in tpuinput.profile(config, log_of(9), config.plan()).advice


def test_a_rare_value_is_no_mistake(tmp_path):
    config = written(tmp_path, CONFIG.replace("VALUE", "buy"), "job.toml")
    with warnings.catch_warnings(action="error", category=UserWarning):
        tpuinput.prepare(config, log_of(20_000), tmp_path / "ready")
