"""One Arrow table in each format, and what `read` makes of it."""

import csv
import json

import numpy as np
from pyarrow import feather, parquet

import tpuinput
from tests.samples import example, tfrecord


def as_csv(table, path):
    def text(cell):
        return "|".join(map(str, cell)) if isinstance(cell, list) else cell

    with path.open("w", newline="", encoding="utf-8") as file:
        rows = ([text(cell) for cell in row.values()] for row in table.to_pylist())
        csv.writer(file).writerows([table.column_names, *rows])


def as_json(table, path):
    path.write_text("".join(json.dumps(row, default=str) + "\n" for row in table.to_pylist()))


def as_records(table, path):
    def values(cell):
        cells = cell if isinstance(cell, list) else [] if cell is None else [cell]
        return [x if isinstance(x, int | float) else str(x).encode() for x in cells]

    rows = ({name: values(cell) for name, cell in row.items()} for row in table.to_pylist())
    path.write_bytes(tfrecord(example(**row) for row in rows))


WRITERS = {
    "csv": as_csv,
    "jsonl": as_json,
    "parquet": parquet.write_table,
    "arrow": feather.write_feather,
    "tfrecord": as_records,
}


def saved(table, folder, format, name="rows"):
    WRITERS[format](table, path := folder / f"{name}.{format}")
    return path


def read_all(config, files, **options):
    """Returns each feature's rows as lists, with "dense" and any "keep", less the masked rows."""
    found = {}
    for batch in tpuinput.read(config, files, per_host_batch_size=64, **options):
        columns = batch["features"] | {"dense": batch["dense"]} | batch.get("keep", {})
        for name, rows in columns.items():
            rows = rows.tolist()
            found.setdefault(name, []).extend(rows[at] for at in np.flatnonzero(batch["mask"]))
    return found
