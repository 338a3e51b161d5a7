"""Shards with each version of the checksums and of the footer."""

import shutil

import pytest

import tpuinput
from tests.released.test_stored import WORDS, rows_in


@pytest.mark.parametrize(
    "sample", ["arrow_checksums_v1", "parquet_checksums_v1", "arrow_batch_rows_v1"]
)
def test_a_shard_gives_its_rows_and_is_verified(tmp_path, sample):
    folder = shutil.copytree(WORDS / f"prepared_{sample}", tmp_path / "moved")
    config = tpuinput.load_config(folder / "config.toml")
    raw = tpuinput.load_config(WORDS / "job.toml")
    assert rows_in(config, folder / "data") == rows_in(raw, WORDS / "rows.parquet")
    content = bytearray((shard := min((folder / "data").iterdir())).read_bytes())
    content[len(content) // 2] ^= 1
    shard.write_bytes(content)
    with pytest.raises(tpuinput.BatchError, match="fail their checksum"):
        rows_in(config, folder / "data")
