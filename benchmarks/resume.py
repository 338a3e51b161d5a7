"""Times the first batch of `tpuinput.read`, at the start of an epoch and on resuming late in it.

    python benchmarks/resume.py [--rows 4194304] [--only Parquet] [--repeats 3]

Each time is taken in a new process, from the call of `read` to the first batch. That process has
read another small file, so its imports are done, and it knows nothing of the timed files. The
operating system has them cached. The rows are synthetic: a label, 4 numbers and 8 ids, of which
the last is a list in the files that say so.
"""

import gzip
import multiprocessing
import os
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import islice, product
from pathlib import Path

import numpy as np
import pyarrow as pa
from absl import app, flags
from pyarrow import csv, parquet
from synthetic.feed_data import write_records
from workloads import zipf

import tpuinput

_ROWS = flags.DEFINE_integer("rows", 2**22, "The rows of an epoch.", lower_bound=2**17)
_REPEATS = flags.DEFINE_integer("repeats", 3, "Interleaved runs of each case.", lower_bound=1)
_BATCH = flags.DEFINE_integer("per_host_batch_size", 4096, "The rows of a batch.", lower_bound=1)
_HOSTS = flags.DEFINE_list("num_hosts", ["1", "4"], "The last host of each number is timed.")
_SHARE = flags.DEFINE_float("share", 0.9, "How far into the epoch to resume.", 0, 0.99)
_ONLY = flags.DEFINE_string("only", "", "Times only the files whose description has this text.")

DENSE, IDS = [f"d{k}" for k in range(4)], [f"f{k}" for k in range(8)]
SIZES = [10 ** (2 + k % 6) for k in range(len(IDS))]
PART_ROWS = 2**15  # Longer files repeat a part.
LIST_LENGTH = 10  # The mean.
# Each new process starts with these, which spares most of the benchmark's time.
_SLOW_IMPORTS = [
    "absl.app",
    "pandas",
    "pyarrow.compute",
    "pyarrow.csv",
    "pyarrow.parquet",
    "tpuinput._order.epoch",
]


def make_part():
    rng = np.random.default_rng(0)
    columns = {"y": rng.integers(2, size=PART_ROWS)}
    columns |= {name: rng.lognormal(2, 1.5, PART_ROWS).astype(np.float32) for name in DENSE}
    ids = {name: zipf(rng, size, PART_ROWS) for name, size in zip(IDS, SIZES, strict=True)}
    return pa.table(columns | ids)


def repeated(part, count, *, lists=False):
    """Its ids are drawn again, since repeats would keep Parquet's dictionaries small."""
    rng, table = np.random.default_rng(1), pa.concat_tables([part] * count).drop_columns(IDS)
    for name, size in zip(IDS, SIZES, strict=True):
        if lists and name == IDS[-1]:
            offsets = np.append(0, rng.geometric(1 / LIST_LENGTH, len(table)).cumsum())
            column = pa.LargeListArray.from_arrays(offsets, zipf(rng, 1000, offsets[-1]))
        else:
            column = pa.array(zipf(rng, size, len(table)))
        table = table.append_column(name, column)
    return table.combine_chunks()


def write_csv(folder, part, count):
    csv.write_csv(pa.concat_tables([part] * count), folder / "rows.csv")


def write_gzip(folder, part, count):
    csv.write_csv(part, sink := pa.BufferOutputStream())
    data = gzip.compress(sink.getvalue(), 6)
    for number in range(-(-count // 4)):  # Counting their rows is slow.
        (folder / f"{number:05}.csv.gz").write_bytes(data)


def write_tfrecord(folder, part, count):
    rows = ({name: [value] for name, value in row.items()} for row in part.to_pylist())
    write_records(folder / "rows.tfrecord", rows, count)


def write_arrow(folder, part, count):
    with pa.ipc.new_file(folder / "rows.arrow", part.schema) as writer:
        writer.write_table(pa.concat_tables([part] * count))


def write_npz(folder, part, count):
    columns = {name: np.tile(part[name].to_numpy(), count) for name in part.column_names}
    np.savez(folder / "rows.npz", **columns)


def write_parquet(folder, part, count, *, lists=False, **options):
    parquet.write_table(repeated(part, count, lists=lists), folder / "rows.parquet", **options)


def write_polars(folder, part, count):
    import polars as pl

    pl.from_arrow(repeated(part, count, lists=True)).write_parquet(folder / "rows.parquet")


def write_duckdb(folder, part, count):
    import duckdb

    duckdb.from_arrow(repeated(part, count, lists=True)).write_parquet(f"{folder}/rows.parquet")


WRITERS = {
    "CSV": write_csv,
    "gzip CSV, a quarter of the rows, 32,768 a file": write_gzip,
    "TFRecord": write_tfrecord,
    "Arrow": write_arrow,
    "npz": write_npz,
    "Parquet, 32,768 rows a group": partial(write_parquet, row_group_size=PART_ROWS),
    "Parquet, pyarrow's defaults": write_parquet,
    "Parquet, pyarrow's defaults, a list": partial(write_parquet, lists=True),
    "Parquet, Polars' defaults, a list": write_polars,
    "Parquet, DuckDB's defaults, a list": write_duckdb,
}


def write_config(path):
    lines = [
        'tpu = "v5p-8"',
        "global_batch_size = 16384",
        f"data = {{ label = 'y', dense = {DENSE} }}",
    ]
    for name, size in zip(IDS, SIZES, strict=True):
        lines.append(f"tables.{name} = {{ vocabulary_size = {size}, dim = 8, combiner = 'sum' }}")
        lines.append(f"features.{name} = {{ table = '{name}' }}")
    path.write_text("\n".join(lines))
    return path


def open_reader(config, folder, options):
    warnings.filterwarnings("ignore", "shuffle=True can draw")
    return tpuinput.read(config, folder, **options)


def late_state(config, folder, options, share):
    reader = open_reader(config, folder, options)
    step = int(share * reader.num_steps)
    if options["shuffle"] or options["num_hosts"] > 1:
        return reader.get_state(step)
    # Such a reader counts no rows, so its state holds what it learned on the way.
    reader = open_reader(config, folder, options)
    for _ in islice(reader, step):
        pass
    return reader.get_state()


def first_batch(config, small, folder, options, state):
    """Returns the seconds that it took, and the CPU seconds."""
    config = tpuinput.load_config(config)
    for _ in open_reader(config, small, options):
        pass
    wall, cpu = time.perf_counter(), time.process_time()
    reader = open_reader(config, folder, options)
    if state:
        reader.set_state(state)
    batch = next(reader)
    times = time.perf_counter() - wall, time.process_time() - cpu
    assert batch["mask"].all()
    return times


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as child:
        return child.submit(function, *arguments).result()


def show(name, config, small, folder):
    for shuffle, hosts in product((False, True), map(int, _HOSTS.value)):
        options = {"per_host_batch_size": _BATCH.value, "shuffle": shuffle}
        options |= {"num_hosts": hosts, "host_index": hosts - 1}
        states = None, in_new_process(late_state, config, folder, options, _SHARE.value)
        runs = [
            [in_new_process(first_batch, config, small, folder, options, one) for one in states]
            for _ in range(_REPEATS.value)
        ]
        cells = [name, "yes" if shuffle else "no", str(hosts)]
        for start, late in 1e3 * np.median(runs, axis=0).T:
            cells += [f"{start:.0f}", f"{late:.0f}", f"{late / start:.2f}"]
        print(f"| {' | '.join(cells)} |", flush=True)


def main(_):
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    multiprocessing.set_forkserver_preload(_SLOW_IMPORTS)
    part, count = make_part(), _ROWS.value // PART_ROWS
    print(f"{count * PART_ROWS:,} rows, resumed at {_SHARE.value:.0%}, {os.cpu_count()} CPUs\n")
    print("| Files | Shuffle | Hosts | Start, ms | Resume | Ratio | In CPU ms | Resume | Ratio |")
    print("|---|---|--:|--:|--:|--:|--:|--:|--:|")
    for name, write in WRITERS.items():
        if _ONLY.value not in name:
            continue
        with tempfile.TemporaryDirectory() as root:
            small, folder = Path(root, "small"), Path(root, "rows")
            for place, rows, times in ((small, part[:256], 1), (folder, part, count)):
                place.mkdir()
                write(place, rows, times)
            show(name, write_config(Path(root, "config.toml")), small, folder)


if __name__ == "__main__":
    app.run(main)
