"""Writes small configs and data files, and reads them back as plain lists."""

import gzip
import json
import os
import signal
import struct
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import google_crc32c
import numpy as np
import pyarrow as pa
from pyarrow import parquet

import tpuinput
from tests.conftest import ROOT

CONFIGS = ROOT / "configs"

SHOP = """
global_batch_size = 16
tpu = "v5p-8"
[tables]
users = { vocabulary_size = 1000, dim = 8 }
tags = { vocabulary_size = 5000, dim = 8 }
[features]
user = { table = "users", column = "user id" }
tags = { table = "tags", parse = "hash", separator = "|" }
[data]
label = "label"
dense = ["age"]
"""
SHOP_HEADER = ["label", "user id", "note", "tags", "age"]
SHOP_ROWS = [
    ["1", "7", "plain", "café|tea", "31"],
    ["0", "", "a, b; c", "tea", "2.5"],
    ["1", "999", 'say "hi"', "", ""],
    ["0", "0", "", "naïve|x y|tea", "-3"],
]


def config_of(folder, text):
    path = folder / "config.toml"
    path.write_text(text)
    return tpuinput.load_config(path)


def one_feature(folder, feature="", data="", size=1000):
    """A config with the feature `x`, given the further lines of it and of [data]."""
    table = f"[tables.t]\nvocabulary_size = {size}\ndim = 8"
    top = 'global_batch_size = 16\ntpu = "v5p-8"'
    return config_of(
        folder, f'{top}\n{table}\n[features.x]\ntable = "t"\n{feature}\n[data]\n{data}'
    )


def written(folder, content, name="data.csv"):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def real_rows(batches):
    """Returns each real row as a dict of its features' ids, "dense" and "label"."""
    rows = []
    for batch in batches:
        columns = {name: ids.tolist() for name, ids in batch["features"].items()}
        columns["dense"] = batch["dense"].tolist()
        if batch["label"] is not None:
            columns["label"] = batch["label"].tolist()
        for index in batch["mask"].nonzero()[0]:
            rows.append({name: column[index] for name, column in columns.items()})
    return rows


def rows_of(config, files, size=3, **options):
    return real_rows(tpuinput.read(config, files, per_host_batch_size=size, **options))


def xs_of(config, files, **options):
    return [row["x"] for row in rows_of(config, files, **options)]


def _varint(number):
    number %= 2**64
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number, payload):
    return _varint(number << 3 | 2) + _varint(len(payload)) + payload


def example(**features):
    """Serialises a tf.train.Example of lists of ints, floats or bytes."""
    entries = b""
    for name, values in features.items():
        if not values or isinstance(values[0], int):
            feature = _field(3, _field(1, b"".join(map(_varint, values))) if values else b"")
        elif isinstance(values[0], float):
            feature = _field(2, _field(1, struct.pack(f"<{len(values)}f", *values)))
        else:
            feature = _field(1, b"".join(_field(1, value) for value in values))
        entries += _field(1, _field(1, name.encode()) + _field(2, feature))
    return _field(1, entries)


def checked(data):
    crc = google_crc32c.value(data)
    return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def tfrecord(messages):
    return b"".join(checked(struct.pack("<Q", len(one))) + checked(one) for one in messages)


def numbered(folder, lengths):
    """Writes files of each format in turn, whose rows count up from 0."""
    paths, first = [], 0
    for index, length in enumerate(lengths):
        ids, path = range(first, first + length), folder / f"part-{index}"
        text = "x,y\n" + "".join(f'{one},"a\nb"\n\n' for one in ids)
        if index % 4 == 1:
            parquet.write_table(pa.table({"x": pa.array(ids, pa.int32())}), path, row_group_size=7)
        elif index % 4 == 2:
            path.write_bytes(tfrecord(example(x=[one]) for one in ids))
        else:
            path.write_bytes(gzip.compress(text.encode()) if index % 4 else text.encode())
        paths.append(path)
        first += length
    return paths


def ids_in(batches):
    return [row["x"][0] for row in real_rows(batches)]


def in_a_fork(work):
    """Returns what `work` returns in a forked child, which must be JSON."""
    reading, writing = os.pipe()
    with warnings.catch_warnings(action="ignore"):  # Of forking with threads, which is the point.
        child = os.fork()
    if not child:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            os.write(writing, json.dumps(work()).encode())
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading) as pipe:
        text = pipe.read()
    os.waitpid(child, 0)
    return json.loads(text)


def on_hosts(count, work):
    """Runs `work(host_index, agree)` on a thread for each host, and returns the futures."""
    barrier, shares = threading.Barrier(count), [None] * count

    def agree(host, array):
        shares[host] = array
        barrier.wait(60)
        maximum = np.max(shares, axis=0)
        barrier.wait(60)
        return maximum

    with ThreadPoolExecutor(count) as pool:
        return [pool.submit(work, host, partial(agree, host)) for host in range(count)]
