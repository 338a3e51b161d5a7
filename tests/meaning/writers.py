"""The same rows in every format, and in memory. Each writer returns what `read` takes."""

import csv
import gzip
import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
from pyarrow import feather, parquet

from tests.samples import example, tfrecord

TYPES = {"int": pa.int64(), "seconds": pa.int64(), "bool": pa.bool_(), "float": pa.float64()}


def as_text(job, rows, style=repr):
    """Returns the cells as a text file has them. A style of None parts a list by its separator."""

    def text(name, cell):
        if isinstance(cell, list):
            return style(cell) if style else job.features[name]["separator"].join(map(str, cell))
        return "" if cell is None else str(cell)

    def plain_style(name, cell):  # Joined, "(1995)" and "[UNK]" could read as a list's brackets.
        return isinstance(cell, list) and not style and any(str(x)[:1] in "([" for x in cell[:1])

    return {
        name: [repr(c) if plain_style(name, c := row[name]) else text(name, c) for row in rows]
        for name in rows[0]
    }


def as_table(job, rows):
    def kind_of(name):
        kind, in_lists = job.kinds.get(name, ("int", False))
        return pa.list_(TYPES.get(kind, pa.string())) if in_lists else TYPES.get(kind, pa.string())

    return pa.table(
        {name: pa.array([row[name] for row in rows], kind_of(name)) for name in rows[0]}
    )


def delimited(delimiter, style, encoding):
    def write(job, rows, path):
        columns = as_text(job, rows, style)
        with path.open("w", encoding=encoding, newline="") as file:
            lines = [columns, *zip(*columns.values(), strict=True)]
            csv.writer(file, delimiter=delimiter).writerows(lines)

    return write


def json_lines(job, rows, path):
    present = [{key: cell for key, cell in row.items() if cell is not None} for row in rows[1:]]
    path.write_bytes(gzip.compress("\n".join(map(json.dumps, [rows[0], *present])).encode()))


def records(job, rows, path):
    def values(cell):
        cells = cell if isinstance(cell, list) else [] if cell is None else [cell]
        return [x.encode() if isinstance(x, str) else x * 1 for x in cells]

    path.write_bytes(tfrecord(example(**{k: values(v) for k, v in row.items()}) for row in rows))


def npz(job, rows, path):
    """An array has no nulls and no ragged rows, so such a column is saved as text."""
    texts, columns = as_text(job, rows), {name: [row[name] for row in rows] for name in rows[0]}
    is_whole = {
        name: not any(x is None or isinstance(x, list) for x in columns[name]) for name in texts
    }
    with path.open("wb") as file:
        np.savez(file, **{name: columns[name] if is_whole[name] else texts[name] for name in texts})


FILES = {
    "csv": delimited(",", repr, "utf-8"),
    "tsv": delimited("\t", None, "utf-16"),
    "csv of JSON": delimited(",", json.dumps, "utf-8-sig"),
    "jsonl": json_lines,
    "parquet": lambda job, rows, path: parquet.write_table(as_table(job, rows), path),
    "arrow": lambda job, rows, path: feather.write_feather(as_table(job, rows), path),
    "arrow of Polars": lambda job, rows, path: pl.from_arrow(as_table(job, rows)).write_ipc(path),
    "tfrecord": records,
    "npz": npz,
}
TABLES = {
    "pyarrow": as_table,
    "polars": lambda job, rows: pl.from_arrow(as_table(job, rows)),
    "pandas": lambda job, rows: as_table(job, rows).to_pandas(types_mapper=pd.ArrowDtype),
    "pandas of objects": lambda job, rows: pd.DataFrame(rows, dtype=object),
}
