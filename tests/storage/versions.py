"""Two versions of a file in each format, and the ways in which one may take the other's place."""

import gzip
import io
import os
import zipfile

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from tests.samples import example, tfrecord

FIRST, OTHER = 1_000_000, 2_000_000  # Ids that take the same bytes in every format.


def _arrow(writer, compression=None):
    def write(ids):
        table, sink = pa.table({"x": ids}), pa.BufferOutputStream()
        options = pa.ipc.IpcWriteOptions(compression=compression)
        with writer(sink, table.schema, options=options) as out:
            out.write_table(table, len(ids) // 8)
        return sink.getvalue().to_pybytes()

    return write


def _parquet(ids):
    plain = {"compression": None, "use_dictionary": False, "data_page_size": 64}
    parquet.write_table(pa.table({"x": ids}), sink := io.BytesIO(), len(ids) // 2, **plain)
    return sink.getvalue()


def _npz(ids):
    with zipfile.ZipFile(sink := io.BytesIO(), "w") as archive, archive.open("x.npy", "w") as one:
        np.save(one, ids)
    return sink.getvalue()


def _csv(ids):
    return "".join(f"{one}\n" for one in ["x", *ids]).encode()


WRITERS = {
    "arrow": _arrow(pa.ipc.new_file),
    "arrow stream": _arrow(pa.ipc.new_stream),
    "arrow zstd": _arrow(pa.ipc.new_file, "zstd"),
    "parquet": _parquet,
    "npz": _npz,
    "csv": _csv,
    "csv gzip": lambda ids: gzip.compress(_csv(ids), 0, mtime=0),
    "json": lambda ids: "".join(f'{{"x": {one}}}\n' for one in ids).encode(),
    "tfrecord": lambda ids: tfrecord(example(x=[one]) for one in ids.tolist()),
}


def content(format, first, rows):
    return WRITERS[format](np.arange(first, first + rows))


def in_place(path, data):
    with path.open("r+b") as file:
        file.write(data)
        file.truncate()


def renamed(path, data):
    path.with_name("new").write_bytes(data)
    path.with_name("new").replace(path)


def keeping_times(change):
    def hidden(path, data):
        before = path.stat()
        change(path, data)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    return hidden


def appended(path, data):
    with path.open("ab") as file:
        file.write(data)


# Each with the new version's share of the rows.
CHANGES = {
    "renamed": (renamed, 1),
    "renamed, times kept": (keeping_times(renamed), 1),
    "rewritten": (in_place, 1),
    "rewritten, times kept": (keeping_times(in_place), 1),
    "smaller": (in_place, 0.25),
    "larger": (in_place, 2),
    "appended to": (appended, 0.25),
    "deleted": (lambda path, data: path.unlink(), 1),
}
