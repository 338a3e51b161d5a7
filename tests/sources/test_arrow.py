import numpy as np
import pyarrow as pa
import pytest
from pyarrow import fs, parquet

from tests.samples import one_feature, rows_of, written
from tpuinput import BatchError, Error

pytestmark = pytest.mark.filterwarnings("ignore:shuffle=True can draw")
TABLE = pa.table(
    {
        "unused": ["a"] * 60,
        "Y": np.arange(60.0),
        "x": pa.array([[i] * (i % 3) or None for i in range(60)], pa.list_(pa.int32())),
    }
)


def stored(writer=pa.ipc.new_file, compression=None, table=TABLE):
    sink = pa.BufferOutputStream()
    with writer(sink, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as out:
        out.write_table(table, 11)
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize("writer", [pa.ipc.new_file, pa.ipc.new_stream])
@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.parametrize("remote", [False, True])
def test_arrow_gives_the_rows_of_parquet(tmp_path, small_blocks, writer, compression, remote):
    config = one_feature(tmp_path, data="label='y'")
    parquet.write_table(TABLE, tmp_path / "p")
    expected, path = rows_of(config, tmp_path / "p"), written(tmp_path, stored(writer, compression))
    options = {"filesystem": fs.SubTreeFileSystem("/", fs.LocalFileSystem())} if remote else {}
    assert rows_of(config, path, **options) == expected
    options |= {"num_hosts": 2, "shuffle": True, "shuffle_buffer_size": 6}
    rows = [row for host in (0, 1) for row in rows_of(config, path, host_index=host, **options)]
    assert sorted(rows, key=lambda row: row["label"]) == expected != rows


def test_a_file_cut_anywhere_is_an_error(tmp_path):
    config, content = one_feature(tmp_path), stored(table=TABLE[:3])
    for size in range(0, len(content), 7):
        with pytest.raises(BatchError, match="truncated or damaged"):
            rows_of(config, written(tmp_path, content[:size], "a.arrow"))


def test_a_mangled_file_gives_rows_or_our_error(tmp_path):
    config, rng, refused = one_feature(tmp_path), np.random.default_rng(0), 0
    whole = stored(table=TABLE[:14])
    for trial in range(200):
        content = bytearray(whole)
        content[rng.integers(len(content))] = rng.integers(256)
        try:
            rows_of(
                config, written(tmp_path, bytes(content), str(trial)), 16, shuffle=trial % 2 > 0
            )
        except Error:
            refused += 1
    assert 0 < refused < 200
