"""The time and the memory of a shuffled `feed` of many one-hot features from Parquet."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, islice
from pathlib import Path

from synthetic import feed_data
from timing import status_bytes
from workloads import MLPERF_ROWS

import tpuinput

_LARGE_GROUP_ROWS = 2**20  # pyarrow's default.
_LARGE_GROUPS, _BATCHES = 32, 128  # One for each of the shuffle's runs; a whole epoch is too long.


def _measure(config, files, plan, batches):
    """Returns the CPU milliseconds of a batch, and the peak MiB. The process is new."""
    start = time.process_time()
    with tpuinput.feed(config, files, plan) as feed:
        count = sum(1 for _ in islice(feed, batches))
    return 1e3 * (time.process_time() - start) / count, status_bytes("VmHWM") / 2**20


def show(folder: Path, planned, counts: list[int], rows: int) -> None:
    print(
        "\n| Features | Rows a group | CPU-ms | CPU-µs a feature | Peak MiB |\n"
        "|--:|--:|--:|--:|--:|"
    )
    for group_rows in (feed_data.GROUP_ROWS, _LARGE_GROUP_ROWS):
        for count in counts:
            job = feed_data.Job("parquet", tuple(islice(cycle(MLPERF_ROWS), count)), (1,) * count)
            is_large = group_rows == _LARGE_GROUP_ROWS
            config, path = feed_data.write(
                job, folder, group_rows if is_large else rows, group_rows
            )
            files = [path, *(path.with_stem(f"{n}") for n in range(1, _LARGE_GROUPS * is_large))]
            for link in files[1:]:
                link.hardlink_to(path)
            plan = planned(config, files)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
                batches = _BATCHES if is_large else None
                ms, peak = child.submit(_measure, config, files, plan, batches).result()
            print(
                f"| {count} | {group_rows:,} | {ms:.1f} | {1e3 * ms / count:.0f} | {peak:,.0f} |",
                flush=True,
            )
            for file in files:
                file.unlink()
