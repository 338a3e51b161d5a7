"""Times `tpuinput.read` with a join, three buckets and three crosses, beside Polars.

    benchmarks/run features [--rows 10000000] [--side_rows 1000000] [--memory_times 10]

Each row names an item at random, and one in 50 has no match. Both sides start from the files, read
the side table in every run, and end with NumPy arrays. Polars checks no id, and crosses with its
own hash. It is run with both its engines, and the faster counts. All but the crosses are compared.
"""

import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
from absl import app, flags
from timing import status_bytes

import tpuinput

_ROWS = flags.DEFINE_integer("rows", 10_000_000, "The rows to time.", lower_bound=1)
_SIDE_ROWS = flags.DEFINE_integer("side_rows", 1_000_000, "The side table's.", lower_bound=1)
_REPEATS = flags.DEFINE_integer("repeats", 5, "Interleaved runs of each reader.", lower_bound=1)
_JOBS = flags.DEFINE_list("jobs", None, "Such as 'parquet integers'. By default all four.")
_MEMORY_TIMES = flags.DEFINE_integer(
    "memory_times", 10, "Memory is also measured at so many times the rows. 0 leaves it out."
)

BATCH = 16384
CROSS_ROWS = 1_000_003
BOUNDARIES = {
    "age": [18, 25, 35, 45, 50, 56],
    "score": [0.125 * step for step in range(1, 8)],
    "price": [1, 2, 5, 10, 20, 50, 100, 200, 500],
}
CROSSES = {
    "user_category": ["user", "category"],
    "age_brand": ["age", "brand"],
    "age_score_price": ["age", "score", "price"],
}
CONFIG = f"""
data.label = "clicked"
joins.items = {{ files = "items.FORMAT", key = "item" }}
[tables]
ids = {{ vocabulary_size = 1_000_000, dim = 8 }}
buckets = {{ dim = 8 }}
crosses = {{ vocabulary_size = {CROSS_ROWS}, dim = 8 }}
[features]
user = {{ table = "ids" }}
category = {{ table = "ids", column = "items.category" }}
brand = {{ table = "ids", column = "items.brand" }}
age = {{ table = "buckets", boundaries = {BOUNDARIES["age"]} }}
score = {{ table = "buckets", boundaries = {BOUNDARIES["score"]} }}
price = {{ table = "buckets", column = "items.price", boundaries = {BOUNDARIES["price"]} }}
""" + "".join(f'{k} = {{ table = "crosses", cross = {parts} }}\n' for k, parts in CROSSES.items())


def write(folder, format, keys, rows, side_rows, copies=1):
    """Each of the `copies` is a file of other rows."""
    random = np.random.default_rng(0)
    items = pl.Series(random.choice(2**40, side_rows + side_rows // 49, replace=False))
    items = items if keys == "integers" else "item-" + items.cast(pl.String)

    def save(name, **columns):
        getattr(pl.DataFrame(columns), f"write_{format}")(folder / f"{name}.{format}")

    save(
        "items",
        item=items[:side_rows],
        category=random.integers(1000, size=side_rows),
        brand=random.integers(100_000, size=side_rows),
        price=random.lognormal(3, 1.5, side_rows).round(2).astype(np.float32),
    )
    for number in range(copies):
        save(
            f"rows-{number}",
            user=random.integers(1_000_000, size=rows),
            item=items.gather(random.integers(len(items), size=rows)),
            age=random.integers(10, 80, rows),
            score=random.random(rows).round(4).astype(np.float32),
            clicked=random.integers(2, size=rows),
        )
    (folder / "job.toml").write_text(CONFIG.replace("FORMAT", format))


def batches_of(folder, pattern="rows-0.*"):
    return tpuinput.read(folder / "job.toml", folder / pattern, per_host_batch_size=BATCH)


def read_tpuinput(folder, pattern="rows-0.*"):
    return sum(int(batch["mask"].sum()) for batch in batches_of(folder, pattern))


def polars_query(folder, format):
    def bucket(name):
        value = pl.col(name).cast(pl.Float32)
        return sum((value >= edge).cast(pl.UInt8) for edge in BOUNDARIES[name]).alias(name)

    def cross(name, parts):
        combined = sum(pl.col(part).hash(seed) for seed, part in enumerate(parts))
        is_whole = pl.all_horizontal(pl.col(parts).is_not_null())
        return pl.when(is_whole).then(combined % CROSS_ROWS).cast(pl.Int32).alias(name)

    scan = getattr(pl, f"scan_{format}")
    items = scan(folder / f"items.{format}").with_columns(bucket("price"))
    rows = scan(folder / f"rows-0.{format}").with_columns(bucket("age"), bucket("score"))
    joined = rows.join(items, on="item", how="left", maintain_order="left").drop("item")
    crossed = joined.with_columns(cross(name, parts) for name, parts in CROSSES.items())
    ids = pl.exclude("clicked").cast(pl.Int32).fill_null(-1)
    return crossed.select(ids, pl.col("clicked").cast(pl.Float32))


def read_polars(folder, format, engine):
    arrays = [column.to_numpy() for column in polars_query(folder, format).collect(engine=engine)]
    return len(arrays[0])


def compare(folder, format):
    ours, theirs = next(batches_of(folder)), polars_query(folder, format).head(BATCH).collect()
    for name, rows in ours["features"].items():
        found, expected = rows.tolist()[: len(theirs)], theirs[name].to_list()
        if name in CROSSES:
            assert [len(ids) for ids in found] == [int(one >= 0) for one in expected], name
        else:
            assert found == [[one] * (one >= 0) for one in expected], name


def show_speed(folder, format, keys):
    readers = {"read": partial(read_tpuinput, folder)}
    readers |= {
        one: partial(read_polars, folder, format, one) for one in ("in-memory", "streaming")
    }
    runs = {name: [] for name in readers}
    for _ in range(1 + _REPEATS.value):
        for name, reader in readers.items():
            wall, cpu = time.perf_counter(), time.process_time()
            assert reader() == _ROWS.value, name
            runs[name].append((time.process_time() - cpu, time.perf_counter() - wall))
    medians = {k: tuple(map(statistics.median, zip(*x[1:], strict=True))) for k, x in runs.items()}
    (cpu, wall), (their_cpu, their_wall) = medians.pop("read"), min(medians.values())
    print(
        f"| {format} | {keys} | {their_cpu:.2f} | {cpu:.2f} | {their_cpu / cpu:.2f} | "
        f"{their_wall:.2f} | {wall:.2f} |"
    )


def peak_mebibytes(folder, pattern):
    return read_tpuinput(folder, pattern), status_bytes("VmHWM") / 2**20


def show_memory(folder):
    write(folder, "parquet", "integers", _ROWS.value, _SIDE_ROWS.value, _MEMORY_TIMES.value)
    print("\n| Rows | Peak memory of the process, MiB |\n|--:|--:|")
    for pattern in ("rows-0.parquet", "rows-*.parquet"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
            print(
                "| {:,} | {:.0f} |".format(*child.submit(peak_mebibytes, folder, pattern).result())
            )


def main(_):
    every = [f"{format} {keys}" for format in ("parquet", "csv") for keys in ("integers", "words")]
    print(
        f"{_ROWS.value:,} rows, {_SIDE_ROWS.value:,} in the side table, Polars {pl.__version__}\n"
    )
    print(
        "| Format | Keys | Polars, CPU s | `read`, CPU s | Times as fast | Polars, s | `read`, s |"
    )
    print("|---|---|--:|--:|--:|--:|--:|")
    for format, keys in map(str.split, _JOBS.value or every):
        with tempfile.TemporaryDirectory() as folder:
            write(Path(folder), format, keys, _ROWS.value, _SIDE_ROWS.value)
            compare(Path(folder), format)
            show_speed(Path(folder), format, keys)
    if _MEMORY_TIMES.value:
        with tempfile.TemporaryDirectory() as folder:
            show_memory(Path(folder))


if __name__ == "__main__":
    app.run(main)
