"""A log that grows, in which each row has its own number."""

import gzip
import json
from itertools import islice

import pyarrow as pa
from pyarrow import parquet

from tests.samples import example, ids_in, tfrecord
from tpuinput import read

KINDS = ("csv", "gz", "parquet", "tfrecord", "arrow", "jsonl")


def write_rows(path, ids, bad=()):
    """Writes the format that the path's ending names. A `bad` row has no label."""
    path.parent.mkdir(parents=True, exist_ok=True)
    labels, kind = [None if one in bad else 1.0 for one in ids], path.suffix[1:]
    table = pa.table({"x": pa.array(ids, pa.int64()), "y": pa.array(labels, pa.float32())})
    rows = table.to_pylist()
    text = "x,y\n" + "".join(f"{row['x']},{row['y'] or ''}\n" for row in rows)
    if kind == "parquet":
        parquet.write_table(table, path, row_group_size=7)
    elif kind == "arrow":
        with pa.ipc.new_file(path, table.schema) as writer:
            writer.write_table(table, max_chunksize=11)
    elif kind == "tfrecord":
        path.write_bytes(tfrecord(example(x=[r["x"]], y=[1.0] * bool(r["y"])) for r in rows))
    elif kind == "jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        path.write_bytes(gzip.compress(text.encode(), mtime=0) if kind == "gz" else text.encode())
    return path


def run(config, files, hosts, size, state=None, steps=None, **options):
    """Returns the ids of some steps, by step and then by host, and the state after them."""
    readers = [
        read(config, files, per_host_batch_size=size, num_hosts=hosts, host_index=host, **options)
        for host in range(hosts)
    ]
    for reader in readers if state else ():
        reader.set_state(state)
    by_host = [[ids_in([batch]) for batch in islice(reader, steps)] for reader in readers]
    (text,) = {json.dumps(reader.get_state()) for reader in readers}
    return list(zip(*by_host, strict=True)), json.loads(text)


def flat(steps):
    return [one for step in steps for batch in step for one in batch]
