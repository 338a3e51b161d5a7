"""A job with every kind of feature, two labels and two side tables."""

import numpy as np
import pyarrow as pa

import tpuinput
from tests.parse.derived.tables import saved

ROWS = 150
CONFIG = """
global_batch_size = 64
tpu = "v6e-1"

[data]
label = ["bought", "stars"]
dense = ["age", "a.b c", "taste", "items.price"]
dense_transform = { age = "standard", "items.price" = "log1p" }
keep = ["request"]
missing = ["NA"]
statistics = "figures.json"
time = "when"
time_unit = "s"

[joins]
items = { files = "side/items.*", key = { item = "id" } }
towns = { files = "towns.jsonl", key = "town" }

[tables]
"users/é %" = { vocabulary = "users.txt", oov_buckets = 3, dim = 3 }
words = { vocabulary_size = 31, dim = 2, combiner = "sqrtn" }
numbers = { vocabulary_size = 10, dim = 2, combiner = "sum" }
ranges = { dim = 2 }
crosses = { vocabulary_size = 53, dim = 2 }

[features]
user = { table = "users/é %", column = "user id" }
item.kinds = { table = "words", column = "items.kinds", parse = "hash", separator = "|" }
item.price = { table = "ranges", column = "items.price", quantiles = 4 }
item-region = { table = "words", column = "towns.region", parse = "hash", padding = "r0" }
age = { table = "ranges", boundaries = [30, 50.5] }
hour = { table = "ranges", time_part = "hour" }
both = { table = "crosses", cross = ["user", "item/kinds"] }
first = { table = "numbers", column = "codes[0]", on_invalid = "mod" }
codes = { table = "numbers", on_invalid = "drop", padding_id = 0 }
tags = { table = "words", parse = "hash", separator = "|", weights = "tag weights" }
seen = { table = "numbers", column = "codes", on_invalid = "mod", sequence = true, max_length = 2, truncate = "keep_last" }
"""  # noqa: E501


def columns(count=ROWS, seed=0):
    random = np.random.default_rng(seed)
    tags = [random.integers(9, size=random.integers(4)) for _ in range(count)]
    return {
        "request": [f"r{row}" for row in range(count)],
        "user id": [f"u{one}" for one in random.integers(20 + 5 * seed, size=count)],
        "item": random.integers(24, size=count).tolist(),  # Some have no match.
        "town": [f"t{one}" if one else "NA" for one in random.integers(6, size=count)],
        "age": [str(one) if one % 7 else None for one in random.integers(18, 80, size=count)],
        "a.b c": random.random(count).round(2).tolist(),
        "taste": random.random((count, 2)).round(2).tolist(),
        "when": random.integers(10**9, size=count).tolist(),
        "codes": [random.integers(14, size=random.integers(1, 5)).tolist() for _ in range(count)],
        "tags": ["|".join(f"w{one}" for one in row) for row in tags],
        "tag weights": ["|".join(str(one % 3) for one in row) for row in tags],
        "bought": random.integers(2, size=count).tolist(),
        "stars": random.integers(1, 6, size=count).tolist(),
    }


def write(folder, formats=("csv", "parquet"), config=CONFIG):
    """Returns the config's path and the rows'. The items have a file of each format."""
    (folder / "side").mkdir(parents=True)
    items = [
        {"id": n, "kinds": f"k{n % 3}| k{n % 5}", "price": n / 4, "supplier": "private supplier"}
        for n in range(20)
    ]
    for at, format in enumerate(formats):
        saved(pa.Table.from_pylist(items[at :: len(formats)]), folder / "side", format, "items")
    towns = [{"town": f"t{n}", "region": f"r{n % 3}", "mayor": "private mayor"} for n in range(5)]
    saved(pa.Table.from_pylist(towns), folder, "jsonl", "towns")
    (path := folder / "job.toml").write_text(config, encoding="utf-8")
    rows = saved(pa.table(columns()), folder, "parquet")
    tpuinput.build_statistics(path, rows)
    tpuinput.build_vocabularies(path, rows)
    return path, rows
