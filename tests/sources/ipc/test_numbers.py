"""The native reader of numbers gives the rows that pyarrow does, or leaves them to the slicer."""

import random

import numpy as np
import pyarrow as pa
import pytest

from tests.sources.test_parquet_decoder import TYPES, random_table
from tests.sources.test_parquet_pages import rows_between, source_of
from tpuinput import BatchError
from tpuinput._sources import arrow, blocks
from tpuinput._sources.checksums import with_checksums
from tpuinput._sources.ipc.numbers import NumberSlicer


@pytest.fixture(autouse=True)
def natively_read(monkeypatch):
    """Whether each block was."""
    monkeypatch.setattr(arrow, "_SMALL_BATCH_BYTES", 0)
    monkeypatch.setattr(blocks, "BLOCK_ROWS", 50)
    outcomes, read = [], NumberSlicer.read

    def noting(*arguments):
        outcomes.append((batch := read(*arguments)) is not None)
        return batch

    monkeypatch.setattr(NumberSlicer, "read", noting)
    return outcomes


def content_of(table, checksums):
    with pa.ipc.new_file(sink := pa.BufferOutputStream(), table.schema) as writer:
        writer.write_table(table, 300)
    return b"".join(with_checksums(sink.getvalue())) if checksums else sink.getvalue().to_pybytes()


@pytest.mark.parametrize("checksums", [False, True])
def test_any_rows_are_those_of_the_table(tmp_path, natively_read, checksums):
    for seed in range(40):
        rng, table, path = (
            random.Random(seed),
            random_table(seed, types=TYPES),
            tmp_path / str(seed),
        )
        if pa.types.is_list(kind := table.field(0).type) and seed % 2:
            table = table.set_column(0, "c0", table[0].cast(pa.large_list(kind.value_type)))
        path.write_bytes(content_of(table.add_column(1, "other", [["a"] * 700]), checksums))
        names, start = (
            rng.sample(table.column_names, 1 + table.num_columns // 2),
            rng.randrange(700),
        )
        natively_read.clear()
        assert (
            rows_between(source_of(path, names), start, 700)
            == table.select(names)[start:].to_pydict()
        )
        assert natively_read and (all(natively_read) or any(table[x].null_count for x in names))


def test_every_byte_of_the_rows_is_verified(tmp_path):
    values = np.arange(60_000) + 2**40
    table = pa.table({"x": pa.ListArray.from_arrays(np.arange(601) * 100, values)})
    content = content_of(table, checksums=True)
    for value in [*random.Random(0).sample(values.tolist(), 20), values[0], values[-1]]:
        old, new = (np.int64(one).tobytes() for one in (value, value + 2**20))
        (path := tmp_path / str(value)).write_bytes(content.replace(old, new))
        with pytest.raises(BatchError, match="fail their checksum"):
            rows_between(source_of(path, ["x"]), 0, 600)


@pytest.mark.parametrize("wrong", [-5, 7, 70_000, 2**31 - 1])
def test_offsets_that_fall_or_leave_the_values_are_refused(tmp_path, wrong):
    lists = pa.ListArray.from_arrays(np.arange(301) * 111, np.zeros(33_300, np.int32))
    for row in (50, 77, 300):
        old, new = (
            np.int32(one).tobytes()
            for one in ([111 * row - 111, 111 * row], [111 * row - 111, wrong])
        )
        (path := tmp_path / str(row)).write_bytes(
            content_of(pa.table({"x": lists}), False).replace(old, new)
        )
        with pytest.raises(BatchError, match="damaged"):
            rows_between(source_of(path, ["x"]), 0, 300)
