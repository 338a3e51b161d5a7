"""Times `profile` beside one epoch of `feed` on the same file, and measures its memory.

python benchmarks/limits.py [--jobs "one-hot Parquet"] [--rows 524288,5242880]
"""

import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from absl import app, flags
from synthetic import feed_data
from timing import status_bytes

import tpuinput

_JOBS = flags.DEFINE_list("jobs", list(feed_data.JOBS), "The jobs to time.")
_ROWS = flags.DEFINE_list("rows", [str(2**20)], "The lengths to try.")


def seconds(work):
    wall, cpu = time.perf_counter(), time.process_time()
    result = work()
    return result, time.perf_counter() - wall, time.process_time() - cpu


def measure(config, path):
    """Returns the wall and CPU seconds of each, and the peak memory of profiling."""
    plan = tpuinput.load_config(config).plan()
    tpuinput.profile(config, path, plan, sample=8)  # Loads the modules.
    found, *profiling = seconds(lambda: tpuinput.profile(config, path, plan))
    peak = status_bytes("VmHWM") / 2**20
    _, *feeding = seconds(lambda: sum(1 for _ in tpuinput.feed(config, path, found.plan)))
    return profiling, feeding, peak


def main(_):
    print("| Job | Rows | `feed`, CPU s | `profile`, CPU s | Ratio | In wall time | Peak MiB |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name in _JOBS.value:
        for rows in _ROWS.value:
            job = feed_data.JOBS[name]
            count = int(int(rows) * job.share)
            with (
                tempfile.TemporaryDirectory() as folder,
                ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child,
            ):
                files = feed_data.write(job, Path(folder), count)
                ours, fed, peak = child.submit(measure, *files).result()
            print(
                f"| {name} | {count:,} | {fed[1]:.2f} | {ours[1]:.2f} | {ours[1] / fed[1]:.2f} | "
                f"{ours[0] / fed[0]:.2f} | {peak:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    app.run(main)
