"""Times `vocabulary` and `prepare`, and what they make, on synthetic rows.

python benchmarks/offline.py [--sections counting,lookup,prepared,memory]
"""

import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import duckdb
import numpy as np
import polars
import pyarrow as pa
from absl import app, flags
from pyarrow import compute, csv, parquet
from synthetic.criteo import write_criteo
from timing import status_bytes
from workloads import zipf

import tpuinput

CRITEO = Path(__file__).parents[1] / "configs/criteo.toml"
_WRITERS = {"parquet": parquet.write_table, "csv": csv.write_csv}


def seconds(calls, repeats=3):
    """Returns each call's median over interleaved runs."""

    def timed(call):
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    runs = [[timed(call) for call in calls] for _ in range(repeats)]
    return list(map(statistics.median, zip(*runs, strict=True)))


def words(numbers):
    """Returns a word of about 10 bytes for each number."""
    return compute.cast(pa.array(numbers * 2654435761 % 2**32), pa.string())


def config_for(path, names, table="vocabulary = '{}.txt'", parse="vocabulary"):
    lines = ["tpu = 'v5p-128'"]
    for name in names:
        lines.append(f"tables.{name} = {{ dim = 8, {table.format(name)} }}")
        lines.append(f"features.{name} = {{ table = '{name}', parse = '{parse}' }}")
    path.write_text("\n".join(lines))
    return path


def count_with_duckdb(path, names):
    database, options = duckdb.connect(), ", all_varchar = true" * (path.suffix == ".csv")
    database.execute("SET enable_progress_bar = false")
    rows = f"read_{path.suffix[1:]}('{path}'{options})"
    if path.suffix == ".csv":  # Parsed once, and not for each column.
        database.execute(f"CREATE TABLE parsed AS FROM {rows}")
        rows = "parsed"
    for name in names:
        query = f"SELECT {name} FROM {rows} GROUP BY 1 ORDER BY count(*) DESC, 1"
        database.execute(f"COPY ({query}) TO '{path.parent}/{name}.duckdb' (HEADER false)")


def count_with_polars(path, names):
    is_text = path.suffix == ".csv"
    rows = polars.scan_csv(path, infer_schema=False) if is_text else polars.scan_parquet(path)
    counts = [rows.group_by(n).len().sort(["len", n], descending=[True, False]) for n in names]
    for name, own in zip(names, polars.collect_all(counts), strict=True):
        own.select(name).write_csv(path.parent / f"{name}.polars", include_header=False)


def counting(folder):
    print("| Rows | Values | DuckDB, s | Polars, s | `vocabulary`, s |\n|---|--:|--:|--:|--:|")
    rng, sizes = np.random.default_rng(0), {"a": 10**7, "b": 10**6, "c": 10**4, "d": 100}
    numbers = {name: zipf(rng, size, 10**7).astype(np.int64) for name, size in sizes.items()}
    texts = {name: words(own) for name, own in numbers.items()}
    config = config_for(folder / "config.toml", sizes)
    for title, columns, format in [
        ("words in Parquet", texts, "parquet"),
        ("integers in Parquet", numbers, "parquet"),
        ("words in CSV", texts, "csv"),
    ]:
        _WRITERS[format](pa.table(columns), path := folder / f"rows.{format}")
        peers = [partial(count, path, sizes) for count in (count_with_duckdb, count_with_polars)]
        times = seconds(
            [*peers, partial(tpuinput.build_vocabularies, config, path, overwrite=True)]
        )
        found = [
            [sorted((folder / f"{name}.{side}").read_text().split()) for name in sizes]
            for side in ("duckdb", "polars", "txt")
        ]
        assert found[0] == found[1] == found[2]
        figures = " | ".join(f"{one:.2f}" for one in times)
        print(f"| {title} | {sum(map(len, found[0])):,} | {figures} |", flush=True)


def read_all(config, path):
    return sum(1 for _ in tpuinput.read(config, path, per_host_batch_size=16384))


def lookup(folder):
    print("| Values in the rows | Hashing, s | Vocabulary, s | Ratio |\n|---|--:|--:|--:|")
    rng, size = np.random.default_rng(0), 10**7
    (folder / "x.txt").write_text("\n".join(words(np.arange(size)).to_pylist()))
    hashed = config_for(folder / "hashed.toml", "x", f"vocabulary_size = {size}", "hash")
    start = time.perf_counter()
    configs = list(map(tpuinput.load_config, [hashed, config_for(folder / "known.toml", "x")]))
    loading = time.perf_counter() - start
    for law, ids in {"Zipf": zipf(rng, size, size), "uniform": rng.permutation(size)}.items():
        for format, write in _WRITERS.items():
            write(pa.table({"x": words(ids.astype(np.int64))}), path := folder / f"rows.{format}")
            a, b = seconds([partial(read_all, config, path) for config in configs], 5)
            print(f"| {law}, {format} | {a:.2f} | {b:.2f} | {b / a:.2f} |", flush=True)
    print(f"\nLoading the vocabulary took {loading:.1f} s, once.")


def prepared(folder):
    print("| From | `prepare`, s | `feed`, s | Times as fast |\n|---|--:|--:|--:|")
    write_criteo(text := folder / "day.tsv", 2**21)
    plan = tpuinput.load_config(CRITEO).plan("v5p-8")
    jobs, making = {"text": (CRITEO, text)}, {"text": ""}
    for format in ("arrow", "parquet"):
        out = folder / format
        make = partial(tpuinput.prepare, CRITEO, text, out, format=format, tpu="v5p-8")
        making[format] = f"{seconds([make], 1)[0]:.1f}"
        jobs[format] = out / "config.toml", out / "data"
    plan = tpuinput.profile(CRITEO, text, plan).plan
    plans = {
        name: tpuinput.load_limits(
            tpuinput.load_config(config).plan(), folder / name / "limits.json"
        )
        for name, (config, _) in list(jobs.items())[1:]
    }

    def feed_all(name):
        return sum(1 for _ in tpuinput.feed(*jobs[name], plans.get(name, plan)))

    times = seconds([partial(feed_all, name) for name in jobs])
    for name, own in zip(jobs, times, strict=True):
        print(f"| {name} | {making[name]} | {own:.2f} | {times[0] / own:.2f} |", flush=True)


def _measured(call):
    return seconds([call], 1)[0], status_bytes("VmHWM") / 2**20


def memory(folder):
    def show(title, *call):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
            taken, peak = child.submit(_measured, partial(*call)).result()
        print(f"| {title} | {taken:.0f} | {peak:.0f} |", flush=True)

    print("| Job | Seconds | Peak MiB |\n|---|--:|--:|")
    parquet.write_table(pa.table({"x": words(np.arange(4 * 10**7))}), path := folder / "x.parquet")
    config = config_for(folder / "config.toml", "x")
    show("`vocabulary`, 40 million values", tpuinput.build_vocabularies, config, path)
    for rows in (10**6, 10**7):
        write_criteo(text := folder / "day.tsv", rows)
        show(f"`prepare`, {rows:,} rows", tpuinput.prepare, CRITEO, text, folder / str(rows))


SECTIONS = {section.__name__: section for section in (counting, lookup, prepared, memory)}
_SECTIONS = flags.DEFINE_list("sections", list(SECTIONS), "The tables to print.")
flags.register_validator("sections", lambda names: set(names) <= set(SECTIONS), "No such section.")


def main(_):
    for name in _SECTIONS.value:
        with tempfile.TemporaryDirectory() as folder:
            SECTIONS[name](Path(folder))
        print()


if __name__ == "__main__":
    app.run(main)
