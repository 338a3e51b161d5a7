"""Times `feed` from an emulated bucket of GCS, beside the same files on a disk.

Arrow's own client talks to the emulator of the tests, on loopback. That runs on the same CPUs, so
its time is shown too.
"""

import os
import shutil
import statistics
import sys
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import parquet
from synthetic import feed_data

import tpuinput

sys.path.append(str(Path(__file__).parents[2]))
from tests.buckets.service import serving

# Each with its job in `feed_data`, and the format that it is prepared to.
JOBS = {
    "one-hot Parquet": ("one-hot Parquet", None),
    "multi-hot Parquet": ("multi-hot Parquet", None),
    "one-hot, prepared as Parquet": ("one-hot Parquet", "parquet"),
    "one-hot, prepared as Arrow": ("one-hot Parquet", "arrow"),
    "multi-hot, prepared as Arrow": ("multi-hot Arrow", "arrow"),
}

# Of each file. With one, a third of an epoch would be downloaded before its first batch.
COPIES = 3


class EpochTimes(NamedTuple):
    first: float  # Seconds to the first batch.
    wall: float  # This and the next are milliseconds for each later batch.
    cpu: float
    batches: int


def timed_epoch(config, files, plan):
    start = time.perf_counter()
    with tpuinput.feed(config, files, plan) as batches:
        next(batches)
        wall, cpu = time.perf_counter(), time.process_time()
        count = sum(1 for _ in batches)
        later, cpu = time.perf_counter() - wall, time.process_time() - cpu
    return EpochTimes(wall - start, 1e3 * later / count, 1e3 * cpu / count, count + 1)


def written(name, folder, rows):
    """Returns a config, and the folder of its files."""
    source, format = JOBS[name]
    job, data = feed_data.JOBS[source], folder / "data"
    data.mkdir(parents=True)
    config, path = feed_data.write(job, folder, int(rows * job.share))
    if not format:
        path.rename(data / path.name)
        return config, data
    tpuinput.prepare(config, path, out := folder / "prepared", format=format)
    path.unlink()
    return out / "config.toml", out / "data"


def fetched(bucket):
    """Leaves out the download that opening a file starts. Only its head is taken."""
    requests = bucket.requests()
    return len(requests), sum(one.size for one in requests if "bytes=" in one.line)


def shares(name, bucket, config, size):
    """Returns the job's row of the table of what a shuffled `read` downloads."""
    files, options = bucket.uri("data"), {"per_host_batch_size": 16384, "shuffle": True}
    whole = tpuinput.read(config, files, **options)
    late = whole.get_state(whole.num_steps * 9 // 10)
    narrow = config.with_name("narrow.toml")
    column = "ids/f00" if JOBS[name][1] else "f00"
    narrow.write_text(
        f"tables.t = {{ vocabulary_size = {2**31 - 1}, dim = 8 }}\n"
        f"features.x = {{ table = 't', column = '{column}' }}"
    )
    cells = []
    for own, more in [(config, {"num_hosts": 8}), (config, {"state": late}), (narrow, {})]:
        bucket.requests()
        sum(1 for _ in tpuinput.read(own, files, **options, **more))
        count, total = fetched(bucket)
        cells.append(f"{total / size:.1%} in {count:,}")
    return f"| {name} | {' | '.join(cells)} |"


def show_job(name, service, folder, planned, settings):
    """Returns the job's row of the second table."""
    config, data = written(name, folder, settings.rows)
    plan, bucket = planned(config, data), service.bucket()
    for file in sorted(data.iterdir()):
        copies = [file.with_stem(f"{file.stem}-{number}") for number in range(1, COPIES)]
        for copy in copies:
            copy.hardlink_to(file)
        names = (f"data/{one.name}" for one in (file, *copies))
        bucket.put(dict.fromkeys(names, file.read_bytes()))
    files = sorted(data.iterdir())
    bucket.delay(settings.latency)
    local, remote, serving_cpu = [], [], []
    for _ in range(settings.repeats):
        local.append(timed_epoch(config, data, plan))
        bucket.requests()
        before = service.cpu_seconds()
        remote.append(timed_epoch(config, bucket.uri("data"), plan))
        serving_cpu.append(1e3 * (service.cpu_seconds() - before) / remote[-1].batches)
    (requests, ranges), size = fetched(bucket), sum(file.stat().st_size for file in files)
    local, remote = (EpochTimes(*np.median(runs, axis=0)) for runs in (local, remote))
    print(
        f"| {name} | {len(files)} | {size / 1e6:,.0f} | {1e3 * settings.latency:.0f} | "
        f"{requests:,} | {ranges / size:.2f} | "
        f"{local.first:.2f} | {remote.first:.2f} | "
        f"{local.wall:.1f} | {remote.wall:.1f} | {local.wall / remote.wall:.0%} | "
        f"{local.cpu:.1f} | {remote.cpu:.1f} | {statistics.median(serving_cpu):.1f} |",
        flush=True,
    )
    row = shares(name, bucket, config, size)
    bucket.put({f"data/{file.name}": None for file in files})
    shutil.rmtree(folder)
    return row


def show_small_files(service, folder, settings):
    """The shuffled order comes last, since a process remembers what it has counted."""
    (data := folder / "data").mkdir(parents=True)
    config = folder / "config.toml"
    config.write_text("tables.t = { vocabulary_size = 1000, dim = 8 }\nfeatures.x.table = 't'")
    ids, sink = np.random.default_rng(0).integers(1000, size=1000), pa.BufferOutputStream()
    parquet.write_table(pa.table({"x": ids}), sink)
    content = sink.getvalue().to_pybytes()
    for number in range(settings.small_files):
        (data / f"{number:05}.parquet").write_bytes(content)
    (bucket := service.bucket()).upload(folder)
    bucket.delay(settings.latency)
    for shuffle in (False, True):
        bucket.requests()
        seconds, before = [], service.cpu_seconds()
        for files in (data, bucket.uri("data")):
            start = time.perf_counter()
            batches = tpuinput.read(config, files, per_host_batch_size=16384, shuffle=shuffle)
            next(batches)
            seconds.append(time.perf_counter() - start)
            requests, cpu = len(bucket.requests()), service.cpu_seconds() - before
            sum(1 for _ in batches)
            seconds.append(time.perf_counter() - start)
        print(
            f"| {settings.small_files:,} | {shuffle} | {requests:,} | {seconds[0]:.1f} | "
            f"{seconds[2]:.1f} | {cpu:.1f} | {seconds[1]:.1f} | {seconds[3]:.1f} |",
            flush=True,
        )


class Settings(NamedTuple):
    jobs: list[str]
    rows: int
    repeats: int
    latency: float  # Seconds.
    small_files: int


def show(folder, planned, settings):
    """`planned` gives a plan for a config and its files."""
    warnings.filterwarnings("ignore", "shuffle=True can draw")
    with serving("gs") as service:
        os.environ.update(service.variables)
        print(
            "\nFrom a bucket. Milliseconds are for each batch after the first.\n",
            "| Job | Files | MB | Latency, ms | Requests | Bytes fetched, of the files' | "
            "First batch, s: disk | bucket | ms: disk | bucket | Of the disk's speed | "
            "CPU-ms: disk | bucket | emulator |",
            f"|---{'|--:' * 13}|",
            sep="\n",
        )
        rows = [
            show_job(name, service, folder / "job", planned, settings) for name in settings.jobs
        ]
        print(
            "\nThe share of the files' bytes that a shuffled `read` fetches, and its requests\n",
            "| Job | One host of 8 | Resumed at 90% | One feature |",
            f"|---{'|--:' * 3}|",
            *rows,
            sep="\n",
        )
        if settings.small_files:
            print(
                "\n`read` from Parquet files of 1,000 rows, in seconds\n",
                "| Files | Shuffled | Requests to the first batch | First batch: disk | bucket | "
                "emulator's CPU | Epoch: disk | bucket |",
                f"|--:|---{'|--:' * 6}|",
                sep="\n",
            )
            show_small_files(service, folder / "small", settings)
