"""A random log of events, its config, and its histories by a plain definition."""

import random
from bisect import bisect_right
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa

import tpuinput
from tests.parse.derived.tables import saved

ITEMS, HOUR = 40, 3_600_000  # Times are in milliseconds.
START = 1_700_006_400_000  # A midnight.
YEARS = {item: 1980 + item for item in range(ITEMS) if item % 7}  # Some items have no match.
BOUNDARIES = [1990, 2000, 2010]

CONFIG = """
global_batch_size = 16
tpu = "v5p-8"

[data]
label = "liked"
time = "time"
time_unit = "ms"
dense = ["number"]
sequences = ["seen.time", "seen.rating", "bought.number"]
sequence_types = {{ "seen.rating" = "float32" }}

[joins.items]
files = "items.csv"
key = "item"

[histories.seen]
by = "user"
length = {length}
min_length = {min_length}

[histories.bought]
by = ["user", "shop"]
length = 3
where = {{ kind = ["buy", "gift"] }}

[tables]
items = {{ vocabulary_size = 40, dim = 8 }}
tags = {{ vocabulary_size = 9, dim = 8 }}
years = {{ dim = 8 }}
hours = {{ dim = 8 }}

[features]
item = {{ table = "items", on_invalid = "drop" }}
seen = {{ table = "items", column = "seen.item", sequence = true, on_invalid = "drop" }}
years = {{ table = "years", column = "seen.items.year", boundaries = [1990, 2000, 2010], sequence = true }}
hours = {{ table = "hours", column = "seen.time", time_part = "hour", sequence = true }}
tags = {{ table = "tags", column = "seen.tags", separator = "|" }}
bought = {{ table = "items", column = "bought.item", weights = "bought.price", on_invalid = "drop" }}
"""  # noqa: E501


def random_log(seed, rows=150, users=6, hours=72):
    """Is unsorted, with many equal times, and with empty and invalid cells."""
    draw = random.Random(seed)
    times = [START + draw.randrange(hours * HOUR) for _ in range(rows // 3)]
    times += [time + 1 for time in times[:5]]
    return [
        {
            "number": number,
            "user": draw.choice([*range(users), 0, 0, None]),
            "shop": draw.choice("ab"),
            "kind": draw.choice(["view", "buy", "gift", "buy", None]),
            "time": draw.choice(times),
            "item": draw.choice([draw.randrange(ITEMS)] * 8 + [None, ITEMS + 3]),
            "tags": [draw.randrange(9) for _ in range(draw.randrange(4))],
            "rating": draw.choice([0.5, 3.0, 4.5, None]),
            "price": draw.choice([0.25, 1.0, 2.0]),
            "liked": draw.randrange(2),
        }
        for number in range(rows)
    ]


def write_config(folder, length=4, min_length=0):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "items.csv").write_text("item,year\n" + "".join(f"{k},{YEARS[k]}\n" for k in YEARS))
    (folder / "job.toml").write_text(CONFIG.format(length=length, min_length=min_length))
    return folder / "job.toml"


def write_log(folder, log, formats=("csv",), name="log"):
    """Cuts the log into a file for each format."""
    folder.mkdir(parents=True, exist_ok=True)
    cuts, table = np.linspace(0, len(log), len(formats) + 1).astype(int), pa.Table.from_pylist(log)
    return [
        saved(table[start:stop], folder, format, f"{name}{number}")
        for number, (format, start, stop) in enumerate(zip(formats, cuts, cuts[1:], strict=False))
    ]


def earlier(log, row, by, counts=lambda event: True):
    """The definition. `sorted` keeps the order of equal times."""
    events = [
        event
        for event in log
        if all(event[name] is not None and event[name] == row[name] for name in by)
        and event["time"] < row["time"]
        and counts(event)
    ]
    return sorted(events, key=lambda event: event["time"])


def expected(log, length=4, min_length=0, rows=None):
    """Returns by row number what `found_in` gives. `rows` are the log's own by default."""

    def is_valid(event):
        return event["item"] is not None and event["item"] < ITEMS

    def filled(numbers, size):
        return numbers + [0] * (size - len(numbers))

    found = {}
    for row in log if rows is None else rows:
        if len(seen := earlier(log, row, ["user"])) < min_length:
            continue
        seen = seen[-length:]
        bought = earlier(log, row, ["user", "shop"], lambda x: x["kind"] in ("buy", "gift"))[-3:]
        years = [YEARS.get(one["item"]) for one in seen]
        found[row["number"]] = {
            "item": [(row["item"], 1)] * is_valid(row),
            "seen": [(one["item"], 1) if is_valid(one) else (0, 0) for one in seen],
            "years": [(bisect_right(BOUNDARIES, year), 1) if year else (0, 0) for year in years],
            "hours": [(datetime.fromtimestamp(x["time"] // 1000, UTC).hour, 1) for x in seen],
            "tags": [(tag, 1) for one in seen for tag in one["tags"]],
            "bought": [(one["item"], one["price"]) for one in bought if is_valid(one)],
            "seen.time": filled([one["time"] for one in seen], length),
            "seen.rating": filled([one["rating"] or 0 for one in seen], length),
            "bought.number": filled([one["number"] for one in bought], 3),
            "lengths": [len(seen)] * 3,
            "label": row["liked"],
        }
    return found


def found_in(config, batches, into=None):
    """Returns by row number each feature's clean ids with their weights, and the rest."""
    found = {} if into is None else into
    for batch in batches:
        ids = tpuinput.to_ids(config.features, batch["features"])
        for place in np.flatnonzero(batch["mask"]):
            row = {path: _pairs(rows, place) for path, rows in ids.items()}
            row |= {name: numbers[place].tolist() for name, numbers in batch["sequences"].items()}
            row["lengths"] = [int(lengths[place]) for lengths in batch["lengths"].values()]
            row["label"] = batch["label"][place]
            number = int(batch["dense"][place, 0])
            assert number not in found
            found[number] = row
    return found


def _pairs(rows, place):
    used = slice(*rows.offsets[place : place + 2])
    weights = np.ones(len(rows.values)) if rows.weights is None else rows.weights
    return list(zip(rows.values[used].tolist(), weights[used].tolist(), strict=True))
