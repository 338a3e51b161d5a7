"""A small shop's log, with every kind of column that the offline tools must carry."""

import numpy as np
import pyarrow as pa
from pyarrow import csv

from tests.samples import written

SHOP = """
global_batch_size = 64
tpu = "v5p-8"
[data]
label = "label"
dense = ["age", "user"]
dense_transform = "log1p"
sample_weight = "weight"
keep = ["request"]
[tables]
items = { vocabulary = "items.txt", oov_buckets = 3, min_count = 2, dim = 8 }
users = { vocabulary = "users.txt", dim = 8 }
towns = { vocabulary_size = 50, dim = 8 }
[features]
user = { table = "users" }
town = { table = "towns", parse = "hash" }
item.now = { table = "items", column = "item" }
item.seen = { table = "items", column = "seen", separator = "|", weights = "times" }
"""
ONE_TABLE = """
global_batch_size = 16
tpu = "v5p-8"
[tables.t]
vocabulary = "t.txt"
dim = 8
{table}
[features.x]
table = "t"
{feature}
"""


def one_table(folder, table="", feature=""):
    return written(folder, ONE_TABLE.format(table=table, feature=feature), "config.toml")


def shop_rows(count, seed=0):
    random = np.random.default_rng(seed)

    def item():
        return f"é{random.zipf(1.3) % 3000}"

    def row(number):
        seen = [item() for _ in range(random.integers(4))]
        return {
            "request": f"r{number}",
            "user": int(random.integers(200)),
            "town": f"town {random.integers(30)}" * bool(number % 7),
            "item": item(),
            "seen": "|".join(seen),
            "times": "|".join(str(len(word) / 4) for word in seen),
            "age": int(random.integers(90)),
            "weight": float(random.integers(1, 4)),
            "label": int(number >= count / 2),
        }

    return list(map(row, range(count)))


def write_shop(folder, rows, files=1):
    """Returns the paths of the config and of the folder of CSV files."""
    (data := folder / "log").mkdir(parents=True)
    table = pa.Table.from_pylist(rows)
    for number, part in enumerate(np.array_split(np.arange(len(rows)), files)):
        csv.write_csv(table.take(part), data / f"{number}.csv")
    return written(folder, SHOP, "config.toml"), data


def lines_of(path):
    return path.read_text().split("\n")[:-1]
