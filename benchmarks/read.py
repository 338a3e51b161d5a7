"""Times `tpuinput.read` on Criteo text beside Arrow and tf.data, and shows its peak memory.

    python benchmarks/read.py [--rows 1000000] [--memory_rows 1000000,10000000]

The file is synthetic, in Criteo's format, or the rows of --sample over and over. Arrow parses it
into 14 columns of numbers and 26 of text. `read` also parses the 26 hex ids and makes batches, and
so does the tf.data pipeline, except that it hashes the ids, since TensorFlow cannot parse hex.
"""

import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, islice
from pathlib import Path

import pyarrow as pa
from absl import app, flags
from pyarrow import csv
from synthetic.criteo import write_criteo
from timing import status_bytes

import tpuinput

_ROWS = flags.DEFINE_integer("rows", 1_000_000, "The rows to time.", lower_bound=1)
_REPEATS = flags.DEFINE_integer("repeats", 5, "Interleaved runs of each reader.", lower_bound=1)
_BATCH = flags.DEFINE_integer("per_host_batch_size", 4096, "The rows of a batch.", lower_bound=1)
_MEMORY_ROWS = flags.DEFINE_list(
    "memory_rows", ["1000000"], "File lengths to measure memory at. 10 million rows take 2.5 GB."
)
_SAMPLE = flags.DEFINE_string("sample", None, "A Criteo file whose rows are repeated.")
_TENSORFLOW = flags.DEFINE_bool("tensorflow", True, "Whether to time tf.data too.")

CONFIG = Path(__file__).parent.parent / "configs" / "criteo.toml"


def read_tpuinput(path, batch_size):
    batches = tpuinput.read(CONFIG, path, per_host_batch_size=batch_size)
    return sum(int(batch["mask"].sum()) for batch in batches)


def parse_with_arrow(path, _):
    names = tpuinput.load_config(CONFIG).data.columns
    types = dict.fromkeys(names[:14], pa.float32()) | dict.fromkeys(names[14:], pa.binary())
    return csv.read_csv(
        path,
        csv.ReadOptions(column_names=names),
        csv.ParseOptions(delimiter="\t"),
        csv.ConvertOptions(column_types=types),
    ).num_rows


def read_tf_data(path, batch_size):
    import tensorflow as tf

    def parse(lines):
        cells = tf.io.decode_csv(lines, [[0.0]] * 14 + [[""]] * 26, field_delim="\t")
        ids = [tf.strings.to_hash_bucket_fast(cell, 40_000_000) for cell in cells[14:]]
        return cells[0], tf.stack(cells[1:14], axis=1), ids

    lines = tf.data.TextLineDataset(str(path)).batch(batch_size)
    batches = lines.map(parse, num_parallel_calls=tf.data.AUTOTUNE).prefetch(tf.data.AUTOTUNE)
    return sum(len(label) for label, _, _ in batches)


def peak_mebibytes(path, batch_size):
    """Reads the file, in a process of its own, and returns that process's peak memory."""
    read_tpuinput(path, batch_size)
    return status_bytes("VmHWM") / 2**20


def show_speed(path):
    readers = {"pyarrow.csv.read_csv": parse_with_arrow, "tpuinput.read": read_tpuinput}
    if _TENSORFLOW.value:
        readers["tf.data with decode_csv"] = read_tf_data
    runs = {name: [] for name in readers}
    for _ in range(1 + _REPEATS.value):
        for name, reader in readers.items():
            wall, cpu = time.perf_counter(), time.process_time()
            rows = reader(path, _BATCH.value)
            runs[name].append((time.perf_counter() - wall, time.process_time() - cpu))
            assert rows == _ROWS.value, (name, rows)

    print(f"{_ROWS.value:,} rows, {path.stat().st_size / 1e6:.0f} MB, {os.cpu_count()} CPUs\n")
    print("| Reader | Rows a second | Seconds | Against Arrow | CPU seconds | Against Arrow |")
    print("|---|--:|--:|--:|--:|--:|")
    baseline = None
    for name, times in runs.items():
        wall, cpu = map(statistics.median, zip(*times[1:], strict=True))  # The first warms up.
        baseline = baseline or (wall, cpu)
        print(
            f"| {name} | {_ROWS.value / wall:,.0f} | {wall:.2f} | {wall / baseline[0]:.2f} | "
            f"{cpu:.2f} | {cpu / baseline[1]:.2f} |"
        )


def write(path, rows):
    if _SAMPLE.value is None:
        return write_criteo(path, rows)
    lines = Path(_SAMPLE.value).read_bytes().splitlines()
    with path.open("wb") as file:
        file.writelines(line + b"\n" for line in islice(cycle(lines), rows))


def main(_):
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "criteo.tsv")
        write(path, _ROWS.value)
        show_speed(path)
        print("\n| Rows | File, MB | Peak memory of the process, MiB |\n|---|---|---|")
        for rows in map(int, _MEMORY_ROWS.value):
            write(path, rows)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
                peak = child.submit(peak_mebibytes, path, _BATCH.value).result()
            print(f"| {rows:,} | {path.stat().st_size / 1e6:.0f} | {peak:.0f} |")


if __name__ == "__main__":
    app.run(main)
