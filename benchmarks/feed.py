"""Times files to shuffled SparseCore buffers, beside the fastest pipeline joined by hand.

    python benchmarks/feed.py [--jobs "one-hot Parquet"] [--sections local,wide,bucket]

A run is one whole epoch, from opening the file to the last batch. The peer is in `peers/`.
"""

import multiprocessing
import os
import shutil
import statistics
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from unittest import mock

import numpy as np
from absl import app, flags
from host import gil, wide
from remote import bucket
from synthetic import feed_data
from timing import status_bytes

import tpuinput
from tpuinput._storage.files import File

SECTIONS = ("local", "wide", "bucket")
_JOBS = flags.DEFINE_list("jobs", list(feed_data.JOBS), "The jobs to time.")
_ROWS = flags.DEFINE_integer("rows", 2**21, "The rows to time.", lower_bound=1)
_REPEATS = flags.DEFINE_integer("repeats", 3, "Interleaved runs of each side.", lower_bound=1)
_MEMORY_ROWS = flags.DEFINE_list(
    "memory_rows", [], "Lengths to measure memory at, for each job. 10 million rows take 9 GB."
)
_SECTIONS = flags.DEFINE_list("sections", list(SECTIONS), f"Which of {', '.join(SECTIONS)} to run.")
_FEATURES = flags.DEFINE_list("features", ["26", "100", "500"], "The widths of the wide section.")
_BUCKET_JOBS = flags.DEFINE_multi_enum(
    "bucket_job", None, list(bucket.JOBS), "A job to time from a bucket. By default all."
)
_LATENCY = flags.DEFINE_float("latency_ms", 30, "Added to each request.", lower_bound=0)
_SMALL_FILES = flags.DEFINE_integer(
    "small_files", 10_000, "The files to open in a bucket, or 0.", lower_bound=0
)
flags.register_validator("jobs", lambda names: set(names) <= set(feed_data.JOBS), "No such job.")
flags.register_validator("sections", set(SECTIONS).issuperset, f"Choose among {SECTIONS}.")


def planned(config, path):
    """Returns a plan whose limits, which both sides get, are fitted to shuffled batches."""
    plan = tpuinput.load_config(config).plan()
    reader = tpuinput.read(config, path, per_host_batch_size=plan.per_host_batch_size, shuffle=True)
    batches = list(islice(reader, 8))
    # A small table's fullest partition varies far more than its buffer's total does.
    loose, tight = (tpuinput.fit_limits(plan, batches, headroom=h).limits for h in (0.5, 0.1))
    limits = {
        name: replace(loose[name], buffer_size_per_core=own.buffer_size_per_core)
        for name, own in tight.items()
    }
    return replace(plan, limits=limits)


def check_equal(job, config, path, plan):
    """Unshuffled, both sides must give the same first batch."""
    from peers import feeding, packer

    import tpuinput.jax

    packed, dense, label = next(feeding.batches(job, path, plan, shuffle=False))
    ours = next(tpuinput.feed(config, path, plan, shuffle=False))
    packer.check_equal(
        plan, tpuinput.jax.to_input(ours["packed"], has_leading_dimension=True), packed
    )
    np.testing.assert_equal((ours["dense"], ours["label"]), (dense, label))


def timed(batches):
    """Returns the wall and CPU milliseconds of a batch."""
    wall, cpu = time.perf_counter(), time.process_time()
    count = sum(1 for _ in batches())
    return 1e3 * (time.perf_counter() - wall) / count, 1e3 * (time.process_time() - cpu) / count


def leader_share(config, path, plan, shuffle):
    """Returns the share of the CPU time on the two threads whose work no other can take over."""
    cpu, consumer = time.process_time(), time.thread_time()
    with tpuinput.feed(config, path, plan, shuffle=shuffle) as batches:
        for _ in batches:
            (leader,) = (one for one in threading.enumerate() if one.name == "tpuinput-feed")
            leading = time.clock_gettime(time.pthread_getcpuclockid(leader.ident))
    return (leading + time.thread_time() - consumer) / (time.process_time() - cpu)


def floors(job, config, path, plan):
    """Returns the CPU milliseconds of Arrow's decoding alone, and of `pack` alone."""
    from peers import feeding

    size = plan.per_host_batch_size
    rows = next(tpuinput.read(config, path, per_host_batch_size=size))["features"]
    ids = {
        name: own.values.astype(np.int32).reshape(size, width)
        if width > 0
        else tpuinput.IdBatch(own.values.astype(np.int32), own.offsets)
        for (name, own), width in zip(rows.items(), job.widths, strict=True)
    }
    _, packing = timed(lambda: (tpuinput.pack(plan, ids, num_threads=1) for _ in range(16)))
    if job.format in ("tfrecord", "batched"):
        return "", f"{packing:.1f}"
    _, decoding = timed(lambda: islice(feeding.groups(job, path, np.arange), 16))
    return f"{decoding * size / feed_data.GROUP_ROWS:.1f}", f"{packing:.1f}"


def costs(job, config, path, plan):
    """Returns the second table's cells for `feed`.

    The peer does not run in between, since whatever follows it must fault its memory in again.
    """
    copy = feed_data.write_with_checksums(job, path)
    sides = [partial(tpuinput.feed, config, one, plan) for one in filter(None, [path, copy])]
    runs = [[timed(side)[1] for side in sides] for _ in range(_REPEATS.value + 1)][1:]
    plain, *verified = (f"{statistics.median(one):.1f}" for one in zip(*runs, strict=True))
    if copy:
        copy.unlink()
    return f"{plain} | {spent_in(File, '_change', sides[0]):.2f} | {''.join(verified)}"


def spent_in(owner, name, batches):
    """Returns the CPU milliseconds of a batch in one function. A total's noise would hide them."""
    function, times = getattr(owner, name), []

    def timing(*arguments):
        start = time.thread_time()
        result = function(*arguments)
        times.append(time.thread_time() - start)
        return result

    with mock.patch.object(owner, name, timing):
        count = sum(1 for _ in batches())
    return 1e3 * sum(times) / count


def show_speed(name, job, folder):
    """Returns the job's row of the second table. An Arrow job is also timed prepared."""
    from peers import feeding

    config, path = feed_data.write(job, folder, int(_ROWS.value * job.share))
    plan = planned(config, path)
    check_equal(job, config, path, plan)
    ours = {name: (config, path, plan)}
    if job.format == "arrow":
        tpuinput.prepare(config, path, out := folder / "prepared")
        prepared = tpuinput.load_config(out / "config.toml").plan(limits=plan.limits)
        ours[f"{name}, prepared"] = out / "config.toml", out / "data", prepared
    peer = partial(feeding.batches, job, path, plan)
    for label, arguments in ours.items():
        epoch = partial(tpuinput.feed, *arguments)
        runs = [[timed(side) for side in (peer, epoch)] for _ in range(_REPEATS.value)]
        (peer_wall, peer_cpu), (wall, cpu) = (
            map(statistics.median, zip(*own, strict=True)) for own in zip(*runs, strict=True)
        )
        shares = [leader_share(*arguments, shuffle) for shuffle in (True, False)]
        shares = " | ".join(f"{x:.1%}" if x else "" for x in (*shares, gil.share(epoch, folder)))
        print(
            f"| {label} | {peer_cpu:.1f} | {cpu:.1f} | {peer_cpu / cpu:.2f} | {peer_wall:.1f} | "
            f"{wall:.1f} | {peer_wall / wall:.2f} | {shares} | "
            f"{' | '.join(floors(job, config, path, plan))} |",
            flush=True,
        )
    row = f"| {name} | {costs(job, config, path, plan)} |"
    path.unlink()
    shutil.rmtree(folder / "prepared", ignore_errors=True)
    return row


def peak_mebibytes(config, path, plan):
    for _ in tpuinput.feed(config, path, plan):
        pass
    return status_bytes("VmHWM") / 2**20


def show_memory(name, job, folder, rows):
    config, path = feed_data.write(job, folder, rows)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        peak = child.submit(peak_mebibytes, config, path, planned(config, path)).result()
    print(f"| {name} | {rows:,} | {path.stat().st_size / 1e6:.0f} | {peak:.0f} |", flush=True)
    path.unlink()


def show_local(jobs, folder):
    print(
        "\n| Job | Peer, CPU-ms | `feed`, CPU-ms | Times as fast | Peer, ms | `feed`, ms | "
        "Times as fast | Serial | Serial, unshuffled | GIL | Arrow's decoding | `pack` alone |\n"
        f"|---{'|--:' * 11}|"
    )
    rows = [show_speed(name, job, folder) for name, job in jobs.items()]
    print(
        "\nCPU-ms of a batch\n",
        "| Job | `feed` | In checks of the file | With the checksums of `prepare` |",
        f"|---{'|--:' * 3}|",
        *rows,
        sep="\n",
    )


def main(_):
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    jobs = {name: feed_data.JOBS[name] for name in _JOBS.value}
    with tempfile.TemporaryDirectory() as folder:
        if _MEMORY_ROWS.value:
            print("| Job | Rows | File, MB | Peak memory of the process, MiB |\n|---|--:|--:|--:|")
            for name, job in jobs.items():
                for rows in map(int, _MEMORY_ROWS.value):
                    show_memory(name, job, Path(folder), rows)
            return
        print(f"For one batch of 16,384 rows, on {os.cpu_count()} CPUs")
        if "local" in _SECTIONS.value:
            show_local(jobs, Path(folder))
        if "wide" in _SECTIONS.value:
            wide.show(Path(folder), planned, list(map(int, _FEATURES.value)), _ROWS.value)
        if "bucket" not in _SECTIONS.value:
            return
        settings = bucket.Settings(
            _BUCKET_JOBS.value or list(bucket.JOBS),
            _ROWS.value,
            _REPEATS.value,
            _LATENCY.value / 1e3,
            _SMALL_FILES.value,
        )
        bucket.show(Path(folder), planned, settings)


if __name__ == "__main__":
    app.run(main)
