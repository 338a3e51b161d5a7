"""Times `feed` on a prepared log with histories, beside a NumPy gather with two packers.

    benchmarks/run histories [--steps 100] [--events 100000000]

A step has 1,024 rows, each with its 4,096 latest events in three tables. The gather copies them
from a log that is sorted and in memory already, for rows that it draws at random. `feed` starts
from the files in every run. All three use the same limits, and one step's buffers are compared.

The second part prepares and feeds a large log in fresh processes, for their peak memory.
"""

import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
from absl import app, flags
from numpy.lib.stride_tricks import sliding_window_view
from pyarrow import parquet
from timing import status_bytes
from workloads import SEQUENCE_ROWS, zipf

import tpuinput

_STEPS = flags.DEFINE_integer("steps", 100, "Of each timed run. 0 leaves the timing out.")
_REPEATS = flags.DEFINE_integer("repeats", 3, "Interleaved runs of each.", lower_bound=1)
_EVENTS = flags.DEFINE_integer("events", 100_000_000, "Of the large log. 0 leaves it out.")
_LENGTHS = flags.DEFINE_list("lengths", ["50", "4096"], "Of the large log's histories.")

ROWS, LENGTH = 1024, 4096
TABLES = dict(zip(("item", "brand", "category"), SEQUENCE_ROWS, strict=True))
USER_EVENTS = 10_000  # On average.
FILE_EVENTS = 5_000_000
LONG_STEPS = 5000  # That are fed of the large log, where a whole epoch would take over an hour.


def config_text(length=None, min_length=0, own=True):
    """With `own`, a row has its own item, brand and category. With a `length`, it has histories."""
    text = f'global_batch_size = {ROWS}\ntpu = "v5p-8"\n'
    text += 'data = { label = "label", time = "time", time_unit = "s" }\n'
    if length:
        text += (
            f'histories.seen = {{ by = "user", length = {length}, min_length = {min_length} }}\n'
        )
    for name, size in TABLES.items():
        text += f"tables.{name} = {{ vocabulary_size = {size}, dim = 8 }}\n"
        text += f'features.{name}.table = "{name}"\n' * own
        sequence = f'table = "{name}", column = "seen.{name}", sequence = true'
        text += f"features.seen_{name} = {{ {sequence} }}\n" * bool(length)
    return text


def events_of(random, count, users, first=0):
    """They come in the order of time. The label is each one's number."""
    columns = {name: zipf(random, size, count).astype(np.int32) for name, size in TABLES.items()}
    numbers = np.arange(first, first + count)
    times = 1_700_000_000 + numbers
    return columns | {"user": random.integers(users, size=count), "time": times, "label": numbers}


def opened(folder):
    config = tpuinput.load_config(folder / "config.toml")
    return config, folder / "data", tpuinput.load_limits(config.plan(), folder / "limits.json")


def show_speed(folder):
    from jax_tpu_embedding.sparsecore.lib.nn import embedding
    from peers.packer import check_equal

    import tpuinput.jax

    random = np.random.default_rng(0)
    log = events_of(random, 8_000_000, 8_000_000 // USER_EVENTS)
    (folder / "job.toml").write_text(config_text(LENGTH, min_length=LENGTH, own=False))
    tpuinput.prepare(folder / "job.toml", pa.table(log), folder / "ready")
    config, data, plan = opened(folder / "ready")

    order = np.argsort(log["user"], kind="stable")
    places, users = np.argsort(order), log["user"][order]
    ends = np.flatnonzero(users[LENGTH:] == users[:-LENGTH]) + LENGTH
    windows = {f"seen_{name}": sliding_window_view(log[name][order], LENGTH) for name in TABLES}
    specs, topology = tpuinput.jax.to_feature_specs(plan), plan.topology

    def gather(rows=None):
        starts = (random.choice(ends, ROWS) if rows is None else rows) - LENGTH
        return {path: one[starts] for path, one in windows.items()}

    def peer(ids):
        return embedding.preprocess_sparse_dense_matmul_input(
            {path: one.reshape(-1, 1) for path, one in ids.items()},
            *(None, specs, topology.cores_per_host, topology.num_cores),
            num_sc_per_device=topology.sparsecores_per_core,
            has_leading_dimension=True,
        )[0]

    def feed(steps):
        with tpuinput.feed(config, data, plan) as batches:
            assert sum(int(batch["mask"].sum()) for batch in islice(batches, steps)) == steps * ROWS

    with tpuinput.feed(config, data, plan) as batches:
        first = next(batches)
    rows = places[first["label"].astype(np.int64)]
    check_equal(
        plan, tpuinput.jax.to_input(first["packed"], has_leading_dimension=True), peer(gather(rows))
    )

    def each(work):
        return lambda steps: all(work() is not None for _ in range(steps))

    steps, few = _STEPS.value, max(_STEPS.value // 10, 1)
    runs = {
        "The gather alone": (each(gather), steps),
        "The gather, and jax-tpu-embedding": (each(lambda: peer(gather())), few),
        "The gather, and `pack`": (
            each(lambda: tpuinput.pack(plan, gather(), num_threads=1)),
            steps,
        ),
        "`feed`": (feed, steps),
    }
    times = {name: [] for name in runs}
    for _ in range(_REPEATS.value):
        for name, (run, count) in runs.items():
            start = time.process_time()
            run(count)
            times[name].append(1e3 * (time.process_time() - start) / count)
    medians = {name: statistics.median(own) for name, own in times.items()}
    print("| A step | CPU ms | Over `feed`'s |\n|---|--:|--:|")
    for name, milliseconds in medians.items():
        print(f"| {name} | {milliseconds:.1f} | {milliseconds / medians['`feed`']:.2f} |")
    print(f"\nThe first step has {len(set(users[rows]))} of the {len(set(users))} users.\n")


def in_a_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        return child.submit(_measured, function, *arguments).result()


def _measured(function, *arguments):
    start = time.perf_counter()
    return function(*arguments), time.perf_counter() - start, status_bytes("VmHWM") / 2**30


def write_log(folder, events):
    """One event in a hundred is user 0's."""
    random = np.random.default_rng(0)
    for first in range(0, events, FILE_EVENTS):
        log = events_of(random, min(FILE_EVENTS, events - first), events // USER_EVENTS, first)
        log["user"] += 1
        log["user"][::100], log["label"] = 0, log["label"] % 2
        parquet.write_table(pa.table(log), folder / f"{first:010}.parquet")


def prepare(folder, length):
    (config := folder / f"{length}.toml").write_text(config_text(length))
    return tpuinput.prepare(config, folder / "log", folder / f"ready-{length}")["bytes"]


def feed_rows(folder, steps):
    with tpuinput.feed(*opened(folder)) as batches:
        return sum(int(batch["mask"].sum()) for batch in islice(batches, steps))


def show_memory(folder):
    (folder / "log").mkdir()
    in_a_process(write_log, folder / "log", _EVENTS.value)
    plain, seconds, peak = in_a_process(prepare, folder, None)
    print("| Length | GiB stored | Over none | `prepare`, s | GiB | Rows fed | `feed`, s | GiB |")
    print("|--:|--:|--:|--:|--:|--:|--:|--:|")
    print(f"| No histories | {plain / 2**30:.2f} | | {seconds:.0f} | {peak:.2f} | | | |")
    for length in map(int, _LENGTHS.value):
        size, *preparing = in_a_process(prepare, folder, length)
        steps = LONG_STEPS if length > 1000 else None
        rows, *feeding = in_a_process(feed_rows, folder / f"ready-{length}", steps)
        print(
            f"| {length:,} | {size / 2**30:.2f} | {size / plain:.2f} | {preparing[0]:.0f} | "
            f"{preparing[1]:.2f} | {rows:,} | {feeding[0]:.0f} | {feeding[1]:.2f} |",
            flush=True,
        )


def main(_):
    for show, size in ((show_speed, _STEPS.value), (show_memory, _EVENTS.value)):
        with tempfile.TemporaryDirectory() as folder:
            if size:
                show(Path(folder))


if __name__ == "__main__":
    app.run(main)
