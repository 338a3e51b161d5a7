"""The files that `feed.py` runs on. All are synthetic and seeded."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import csv, parquet
from workloads import MLPERF_ROWS, MLPERF_WIDTHS, zipf

from tpuinput._sources.checksums import with_checksums

GROUP_ROWS = 32768  # Of a row group or a record batch: two batches, so the peer joins none.
RECORD_ROWS = 4096
DENSE = [f"d{k:02}" for k in range(13)]
_DISTINCT_GROUPS = 4  # Longer files repeat these.


class Job(NamedTuple):
    format: str
    sizes: tuple[int, ...]  # Of each feature's table.
    widths: tuple[int, ...]  # Its ids a row. A negative one is the mean of a geometric law.
    share: float = 1  # Of the rows that are asked for.

    @property
    def names(self) -> list[str]:
        return [f"f{k:02}" for k in range(len(self.sizes))]


JOBS = {
    "multi-hot Parquet": Job("parquet", MLPERF_ROWS, MLPERF_WIDTHS),
    "one-hot Parquet": Job("parquet", MLPERF_ROWS, (1,) * 26, 4),
    "multi-hot Arrow": Job("arrow", MLPERF_ROWS, MLPERF_WIDTHS),
    "histories Parquet": Job("parquet", (10**6,) * 2, (-200, -50), 0.5),
    "one-hot text": Job("csv", MLPERF_ROWS, (1,) * 26, 0.5),
    "MLPerf records": Job("batched", MLPERF_ROWS, MLPERF_WIDTHS, 0.25),
    "one-hot TFRecord": Job("tfrecord", MLPERF_ROWS, (1,) * 26, 0.25),
}


def write(job: Job, folder: Path, rows: int, group_rows: int = GROUP_ROWS) -> tuple[Path, Path]:
    """Returns the paths of a config, and of a file of at least so many rows."""
    batched = job.format == "batched"
    parse = "int64_bytes" if batched else "int"
    lines = [
        'tpu = "v5p-8"',
        "global_batch_size = 16384",
        f"data = {{ label = 'y', dense = {DENSE}, batched_records = {str(batched).lower()} }}",
    ]
    for name, size in zip(job.names, job.sizes, strict=True):
        lines.append(f"tables.{name} = {{ vocabulary_size = {size}, dim = 128, combiner = 'sum' }}")
        lines.append(f"features.{name} = {{ table = '{name}', parse = '{parse}' }}")
    config, path = folder / "config.toml", folder / f"rows.{job.format}"
    config.write_text("\n".join(lines))
    rng, count = np.random.default_rng(0), -(-rows // group_rows)
    distinct_rows = max(
        GROUP_ROWS * (1 if job.format in _RECORDS else _DISTINCT_GROUPS), group_rows
    )
    distinct = _table(job, rng, distinct_rows)
    groups = distinct.to_batches(group_rows)
    if job.format in _RECORDS:
        write_records(path, _RECORDS[job.format](groups[0]), count)
        return config, path
    with _WRITERS[job.format](str(path), distinct.schema) as writer:
        for number in range(count):
            writer.write_batch(groups[number % len(groups)])
    return config, path


def write_with_checksums(job: Job, path: Path) -> Path | None:
    """Returns a copy with the checksums that `prepare` writes, if its format gets any."""
    if job.format not in ("arrow", "parquet"):
        return None
    source, copy = path, path.with_stem("checksums")
    if job.format == "parquet":
        file, source = parquet.ParquetFile(path), path.with_stem("pages")
        with parquet.ParquetWriter(source, file.schema_arrow, write_page_checksum=True) as writer:
            for number in range(file.num_row_groups):
                writer.write_table(file.read_row_group(number))
    with pa.memory_map(str(source)) as mapped, copy.open("wb") as out:
        out.writelines(with_checksums(mapped.read_buffer()))
    if source != path:
        source.unlink()
    return copy


_WRITERS: dict[str, Callable] = {
    "parquet": parquet.ParquetWriter,
    "arrow": pa.ipc.new_file,
    "csv": csv.CSVWriter,
}


def _table(job: Job, rng: np.random.Generator, rows: int) -> pa.Table:
    columns = {"y": rng.integers(2, size=rows).astype(np.float32)}
    columns |= {name: rng.lognormal(2, 1.5, rows).astype(int).astype(np.float32) for name in DENSE}
    for name, size, width in zip(job.names, job.sizes, job.widths, strict=True):
        lengths = np.full(rows, width) if width > 0 else rng.geometric(-1 / width, rows)
        ids = zipf(rng, size, lengths.sum()).astype(np.int32)
        offsets = np.append(0, lengths.cumsum()).astype(np.int32)
        columns[name] = ids if width == 1 else pa.ListArray.from_arrays(offsets, ids)
    return pa.table(columns)


def _one_row_each(group: pa.RecordBatch) -> Iterator[dict]:
    return ({name: [value] for name, value in row.items()} for row in group.to_pylist())


def _many_rows_each(group: pa.RecordBatch) -> Iterator[dict]:
    for start in range(0, len(group), RECORD_ROWS):
        columns = group[start : start + RECORD_ROWS].to_pydict()
        ids = {k: [np.int64(row).tobytes() for row in v] for k, v in columns.items() if k[0] == "f"}
        yield columns | ids | {"y": list(map(int, columns["y"]))}


_RECORDS = {"tfrecord": _one_row_each, "batched": _many_rows_each}


def write_records(path: Path, records: Iterator[dict], count: int) -> None:
    import tensorflow as tf

    kinds = {int: "int64_list", float: "float_list", bytes: "bytes_list"}
    with tf.io.TFRecordWriter(str(path)) as writer:
        for record in records:
            example = tf.train.Example()
            for name, values in record.items():
                getattr(example.features.feature[name], kinds[type(values[0])]).value.extend(values)
            writer.write(example.SerializeToString())
    path.write_bytes(path.read_bytes() * count)
