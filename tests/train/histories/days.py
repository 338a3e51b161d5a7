"""A log of four days in which an event's item is its row's number, so that any leak shows."""

import random

import tpuinput
from tests.parse.histories.logs import earlier

DAYS, ROWS, LENGTH = (8, 9, 10, 11), 24, 3  # As text, the days would sort otherwise.
JAX = ["--framework=jax", "--epochs=1", "--hidden_units=2"]
CONFIG = """
global_batch_size = 16
tpu = "v5p-8"

[data]
label = "liked"
dense = ["number"]
time = "time"
time_unit = "s"

[histories.seen]
by = "user"
length = 3

[tables]
items = { vocabulary_size = 100, dim = 8 }

[features]
seen = { table = "items", column = "seen.number", sequence = true }
pooled = { table = "items", column = "seen.number" }
"""
_draw = random.Random(0)
LOG = [
    {
        "number": ROWS * place + n,
        "user": _draw.randrange(12),
        "shop": _draw.randrange(2),
        "time": 86_400 * day + _draw.randrange(20),
        "liked": n % 2,
    }
    for place, day in enumerate(DAYS)
    for n in range(ROWS)
]


def rows_of(*days):
    return [row for row in LOG if row["time"] // 86_400 in days]


def with_histories(rows, events=LOG):
    """Returns what the fixture `taken` should list, in the order of the rows' numbers."""
    each = ((row["number"], earlier(events, row, ["user"])[-LENGTH:]) for row in rows)
    return [(number, [event["number"] for event in events]) for number, events in each]


def write_days(folder, days=DAYS, config=CONFIG):
    """Returns the config and the log."""
    for day in days:
        (place := folder / f"log/day={day}").mkdir(parents=True)
        lines = [LOG[0], *(row.values() for row in rows_of(day))]
        (place / "rows.csv").write_text("".join(",".join(map(str, x)) + "\n" for x in lines))
    (folder / "job.toml").write_text(config)
    return [folder / "job.toml", folder / "log"]


def by_period(folder, kind, days=DAYS):
    """Adds these days, and returns the arguments that train on all that there are."""
    config, log = write_days(folder, days)
    if kind == "raw":
        return [config, log, "--order_by=day"]
    tpuinput.prepare(config, log, folder / "ready", period="1d", steps=10)
    return [folder / "ready/config.toml", folder / "ready/data", "--order_by=period"]
