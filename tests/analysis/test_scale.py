"""The advice on dense columns that are too large to train on."""

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import tpuinput
from tests.samples import one_feature

ROWS = 2500
DENSE = 'dense = ["views", "pair", "when"]'


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    """Two files. Only the last row of the last has a large `pair`, and that is negative."""
    folder = tmp_path_factory.mktemp("log")
    table = pa.table(
        {
            "x": np.arange(ROWS) % 1000,
            "views": 1000 * np.arange(ROWS),
            "pair": [[1.0, 2.0]] * (ROWS - 1) + [[1.0, -4e12]],
            "when": 1_700_000_000 + np.arange(ROWS),
        }
    )
    parquet.write_table(table[: ROWS // 2], folder / "a.parquet")
    parquet.write_table(table[ROWS // 2 :], folder / "b.parquet")
    return folder


def advised(config, files, tpu="v5e-4", **options):
    advice = tpuinput.profile(config, files, config.plan(tpu), **options).advice
    return [line for line in advice if line.startswith("Dense column")]


@pytest.mark.parametrize(
    "options", [{}, {"tpu": "v5p-8"}, {"sample": 200}, {"runner": "FnApiRunner"}], ids=str
)
def test_profile_names_each_large_column_and_no_ordinary_count(tmp_path, log, options):
    pair, when = advised(one_feature(tmp_path, data=DENSE), log, **options)
    assert '"pair" has values as large as 4e+12' in pair
    assert '"when" has values as large as 1.7e+09' in when
    assert 'Take "when" out of dense, or set dense_transform = { "when" = "log1p" }' in when


@pytest.mark.parametrize("data", [f'{DENSE}\ndense_transform = "log1p"', 'dense = ["views"]', ""])
def test_each_remedy_works(tmp_path, log, data):
    config = one_feature(tmp_path, data=data)
    assert advised(config, log) == []
    (batch,) = tpuinput.read(config, log, per_host_batch_size=ROWS)
    assert np.abs(batch["dense"]).max(initial=0) < 2.5e6


def test_prepared_data_is_told_by_its_raw_columns(tmp_path, log):
    out = tmp_path / "prepared"
    tpuinput.prepare(one_feature(tmp_path, data=DENSE), log, out, tpu="v5e-4")
    pair, when = advised(tpuinput.load_config(out / "config.toml"), out / "data")
    assert '"pair"' in pair and '"when"' in when and when.endswith("prepare it again.")
