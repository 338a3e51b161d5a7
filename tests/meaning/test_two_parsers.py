"""`tpuinput.tf.parse` is held to `tpuinput.parse`, on text that is put together to be awkward."""

import csv
import json
import os
import random
from itertools import starmap

import numpy as np
import pytest
import tensorflow as tf

import tpuinput
import tpuinput.tf
from tests import tf_devices  # noqa: F401
from tests.meaning.graphs import unoptimized  # noqa: F401
from tests.samples import config_of, one_feature

TRIALS = int(os.environ.get("TPUINPUT_MEANING_CELLS", 200))
SEEDS = [
    pytest.param(seed, marks=[pytest.mark.large] * (seed > 0))
    for seed in range(int(os.environ.get("TPUINPUT_MEANING_SEEDS", 3)))
]
ITEMS = [
    *["1", "260", "-1", "007", "260.0", "260,0", "-0.0", "1e+05", "2.6e+02", "1.5", "1e-400", "+"],
    *["1.23457E+11", "1e+16", str(2**63), str(2**64 - 1), "ff", "0x1F", "1e39", "inf", "1" * 50],
    *["True", "false", "tRue", "nan", "NaN", "None", "null", "NULL", "<NA>", "...", "NA", "N/A"],
    *["a", "a b", "é", "[UNK]", "(1)", "[1]", "3:0.5", "a -> 1", "Row(a=1)", "np.int64(4)", ""],
    *["'a'", '"a b"', "'a|b'", "'a,b'", "''", "'1'", "'a", "b'\\xff'", "u'\\xe9'", "np.str_('a')"],
    *['"\\ud83d\\ude00"', "'\\U0001F600'", "'\\ud83d'", "'a\\'b\\\\n\\t'", "'\\q'", "'\\ufffe'"],
]
GAPS = [",", ", ", " ", "|", " , ", "", "\n ", ":", "/", "\v"]
BRACKETS = [
    *[("", "")] * 6,
    *[("[", "]")] * 5,
    *[("(", ")"), ("(", ",)"), ("{", "}"), ("{", "}"), (" [ ", " ] "), ("[", ")"), ("[[", "]]")],
    *[("array([", "], dtype=int32)"), ("WrappedArray(", ")"), ("set({", "})"), ("other(", ")")],
]
HASH, DROP = "parse='hash'\n", "on_invalid='drop'\n"
MISSING = "missing=['NA', 'N/A', '-1', '260']\n"
STATISTICS = "statistics='statistics.json'"
JOBS = [
    (HASH, ""),
    (HASH + "separator=','", "hash_floats='as_integers'"),
    (HASH + DROP + "separator=', '", "hash_floats='as_written'\nstrip_spaces=false"),
    (HASH + "separator=' '\npadding='0'", "hash_floats='as_integers'\ndecimal=','"),
    (HASH + "separator='/'\nlists=false\nweights='w'", MISSING + "hash_booleans='as_written'"),
    (HASH + "column='x[1]'", "hash_floats='as_written'"),
    ("on_invalid='mod'", "decimal=','"),
    (DROP + "separator='|'\nweights='w'", MISSING),
    (f"on_invalid='mod'\nparse='hex'\nseparator=' '\npadding_id={2**64 - 1}", MISSING),
    ("column='x[0]'\nseparator='|'\non_invalid='mod'", ""),
    ("column='zero'", MISSING + "dense=['x']\ndense_widths.x=1"),
    ("column='zero'", "dense=['x']\ndense_widths.x=2\ndecimal=','\ndense_transform='log1p'"),
    ("boundaries=[-1, 0, 1.5, 260]\nseparator='|'\nweights='w'", "missing=['NA', '260']"),
    ("column='zero'", "dense=['x']\ndense_widths.x=2\ndense_transform.x='standard'\n" + STATISTICS),
]
TIME_JOBS = [
    ("time_part='hour'", ""),
    pytest.param(
        "time_part='weekday'\nseparator='|'\nweights='w'",
        "time_unit='s'\n" + MISSING,
        marks=pytest.mark.large,
    ),
    ("time_part='day'\nseparator=','", "time_unit='ns'\nmissing=['0001-01-01', 'NA']"),
    pytest.param(
        "time_part='month'\ncolumn='x[0]'", "time_unit='ms'\ndecimal=','", marks=pytest.mark.large
    ),
]
UNIX_TIMES = [
    *["0", "-1", "260", "-0.5", "-0.0", "-3600,01", "1709164800", "1709164800.75", "1709164800,"],
    *["253402300799", "253402300800", "-62135596800", "-62135596800.1", "20240229", "+5", "1e9"],
    *[
        str(2**63 - 1),
        str(2**63),
        str(-(2**63)),
        f"{-(2**63)}.5",
        "0" * 30 + "7",
        ".5",
        "-",
        "1.2.3",
    ],
    *["NaT", "nan", "NA", "None", "True", "", "0001-01-01T00:00Z", "02/03/2024", "٢٢٢٤-02-02"],
]


def cell_of(rng):
    start, end = rng.choice(BRACKETS)
    items = rng.choices(
        rng.choice([ITEMS, ITEMS[:3], ITEMS[-17:]]), k=rng.choice([0, 1, 1, 2, 2, 3])
    )
    return start + rng.choice(GAPS[: rng.choice([4, len(GAPS)])]).join(items) + end


def time_of(rng):
    """Each field is mostly valid, and otherwise just past what is."""

    def some(good, bad=()):
        return rng.choice(bad if bad and rng.random() < 0.05 else good)

    if rng.random() < 0.3:
        return rng.choice(UNIX_TIMES)
    dash, colon = some([("-", ":"), ("-", ":"), ("", "")], [("-", ""), ("", ":"), ("/", ":")])
    year = some(
        ["0001", "1900", "1969", "2000", "9999", f"{rng.randrange(9999):04}"], ["0000", "24"]
    )
    month = some(["01", "02", "03", "12", f"{rng.randint(1, 12):02}"], ["00", "13", "1"])
    day = some(["01", "28", "29", "30", "31", f"{rng.randint(1, 28):02}"], ["00", "32"])
    clock = [
        some("Tt ", ["_", "  "]) + some(["00", "23", f"{rng.randrange(24):02}"], ["24", "1"]),
        colon + some(["00", "30", "59"], ["60"]),
        colon + some(["00", "59", "60"], ["61"]),
        some([".5", ",25", ".999999999999"], ["."]),
    ][: rng.randrange(5)]
    zones = ["", "", "Z", "z", "UTC", "+01", "-0530", "+12:45", "-23:59", "-00:30"]
    zone = some(["", " "], ["  "]) + some(zones, ["+24", "+01:60", "+1", "+01:", "PST", "utc"])
    return dash.join([year, month, day]) + "".join(clock) + zone * bool(clock or some([0], [1]))


def times_of(rng):
    times = [time_of(rng) for _ in range(rng.choice([1, 1, 1, 2]))]
    return rng.choice(["|".join] * 4 + [" , ".join, repr, json.dumps, lambda x: repr([*x, None])])(
        times
    )


def write_statistics(folder, missing=(), **columns):
    """Takes each column's means and deviations."""
    dense = {
        k: {"values": [9] * len(x), "mean": x, "deviation": y} for k, (x, y) in columns.items()
    }
    document = {"format_version": 1, "missing": missing, "dense": dense, "quantiles": {}}
    (folder / "statistics.json").write_text(json.dumps(document))


def outcome(config, parse, columns):
    try:
        batch = parse(columns)
    except (tpuinput.BatchError, tf.errors.InvalidArgumentError):
        return None
    ids, weights = pair if isinstance(pair := batch["features"], tuple) else (pair, None)
    found = {
        path: (one.tolist(), None if one.weights is None else one.weights.tolist())
        for path, one in tpuinput.to_ids(config.features, ids, weights=weights).items()
    }
    lengths = {path: np.asarray(one).tolist() for path, one in batch.get("lengths", {}).items()}
    return found, lengths, pytest.approx(np.ravel(batch["dense"]).tolist(), rel=1e-6)


def compare(config, names, rows):
    """Takes rows of text, of which some are good and some are bad."""
    ours, theirs = tpuinput.parse(config), tpuinput.tf.parse(config)
    specs = dict.fromkeys(names, tf.TensorSpec([None], tf.string))
    traced = tf.function(theirs.__call__, autograph=False).get_concrete_function(specs)

    def columns_of(rows):
        return dict(zip(specs, map(list, zip(*rows, strict=True)), strict=True))

    def both(rows):
        tensors = {name: tf.constant(cells) for name, cells in columns_of(rows).items()}
        found, other = outcome(config, ours, columns_of(rows)), outcome(config, traced, tensors)
        assert (found is None) == (other is None), rows
        assert found is None or (found[:2] == other[:2] and found[2] == other[2].expected), rows
        return found

    taken = [row for row in rows if outcome(config, ours, columns_of([row])) is not None]
    # One refusal would hide another, so those rows come alone, as do some of the rest.
    for row in [*(row for row in rows if row not in taken), *taken[:20]]:
        both([row])
    assert len(rows) / 50 < len(taken) < len(rows) and both(taken)
    assert traced(dict.fromkeys(specs, tf.zeros([0], tf.string)))["dense"].shape[0] == 0


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("feature", "data"), JOBS + TIME_JOBS)
def test_both_give_the_same_or_refuse(tmp_path, feature, data, seed):
    write_statistics(tmp_path, x=([0.5, 260], [1e-30, 0]))
    rng, config = random.Random(seed), one_feature(tmp_path, feature, data, size=2**31 - 1)
    draw = times_of if "time_part" in feature else cell_of
    weights = {}  # By cell, so that no cell comes twice.
    while len(weights) < TRIALS:
        weights[draw(rng)] = rng.choice(["2", "[2, 3]", "[2, nan]", "[2, 3, 4]", "NA", ""])
    compare(config, ["x", "w", "zero"], [(cell, weight, "0") for cell, weight in weights.items()])


CROSSES = """
tables.small = { vocabulary_size = 9, dim = 1 }
tables.large = { vocabulary_size = 2147483647, dim = 1 }
[features]
first = { table = "large", cross = ["b", "a"], max_length = 3, truncate = "keep_last" }
a = { table = "small", separator = "|", weights = "w", on_invalid = "drop", padding_id = 0 }
b = { table = "small", separator = "|", on_invalid = "mod", max_length = 2, truncate = "keep_last" }
c = { table = "small", separator = "|", max_length = 3 }
word = { table = "large", column = "c", separator = "|", parse = "hash", padding = "1" }
band = { table = "small", column = "b", separator = "|", boundaries = [2, 5] }
each = { table = "small", column = "a", separator = "|", on_invalid = "mod" }
all = { table = "large", cross = ["a", "b", "word", "band", "each"] }
steps = { table = "small", cross = ["b", "c"], max_length = 4, sequence = true }
"""


@pytest.mark.parametrize("seed", SEEDS)
def test_crosses(tmp_path, seed):
    rng, rows = random.Random(seed), []

    def cell(items, count=None):
        return "|".join(rng.choices(items, k=rng.randrange(5) if count is None else count))

    ids = [*"0112345678" * 2, "9", "-1", "nan"]
    for count in (rng.randrange(5) for _ in range(TRIALS)):
        weights = cell([*["1", "0.5", "0", "-0.0", "-2"] * 5, "nan"], count)
        rows.append((cell([*ids, str(2**63)], count), weights, cell(ids), cell(ids)))
    # 32 * 2 * 1 * 32 * 32 combinations are the most that a row may have.
    rows += [(cell("12", 32), cell("1", 32), cell("3", count), "2") for count in (32, 33)]
    compare(config_of(tmp_path, CROSSES), "awbc", rows)


JOINS = f"""
joins.one = {{ files = "one.csv", key.k = "id" }}
joins.two = {{ files = "two.jsonl", key = {{ k = "id", "j[0]" = "part" }} }}
[data]
dense = ["one.n", "x", "two.v"]
dense_transform = {{ "one.n" = "log1p", "two.v" = "standard" }}
missing = ["NA", "-1"]
{STATISTICS}
[tables]
t = {{ vocabulary_size = 1000, dim = 1 }}
words = {{ vocabulary = "words.txt", oov_buckets = 0, dim = 1 }}
[features]
ids = {{ table = "t", column = "one.ids", weights = "one.w", separator = "|", on_invalid = "mod" }}
mixed = {{ table = "t", column = ["x", "two.ids"], max_length = 3, sequence = true }}
weighed = {{ table = "t", column = "x", weights = "two.w", on_invalid = "drop" }}
word = {{ table = "words", column = "one.word" }}
second = {{ table = "t", column = "one.ids[1]", separator = "|", parse = "hash" }}
band = {{ table = "t", column = "one.n", boundaries = [0, 2] }}
hour = {{ table = "t", column = "two.at", time_part = "hour" }}
crossed = {{ table = "t", cross = ["ids", "mixed", "hour"] }}
"""
KEYS = ["7", "007", "8", "1", "-5", str(2**63), "a", "a:1", "1:a", "é", "[7]", "a\nb", "2.5"]
KEYS += ["2024-01-31", "2024-01-31T09:30:00.50Z"]
OTHER_KEYS = [" 7 ", "7.0", "8.", "True", "1e+00", "NA", "-1", "", "9", "1.23457E+11", "+7"]
OTHER_KEYS += ["2024-01-31 00:00:00.000+00:00", "2024-01-31 09:30:00.5", "2024-01-31 09:30:00"]


@pytest.mark.parametrize("seed", SEEDS)
def test_joins(tmp_path, seed):
    rng = random.Random(seed)

    def some(good, bad):
        return rng.choice(bad if rng.random() < 0.04 else good)

    def of_one(key):
        count = rng.randrange(4)
        ids = "|".join(some(["1", "2", "NA", "1001", str(2**64 - 1)], ["x"]) for _ in range(count))
        weights = "|".join(some(["1", "0", "0.5"], ["", "NA", "inf"]) for _ in range(count))
        return (
            key,
            ids,
            weights,
            some(["red", " blue", ""], ["green"]),
            some(["-3", "2", "NA", ""], ["?"]),
        )

    def of_two(key, part):
        return {
            "id": key,
            "part": part,
            "ids": some([[], [4], [5, -1, 6], None], [[1000], [1, 2, 3, 4], [None]]),
            "w": some([2, 0.5, 0], [None]),
            "v": some([[1, 2], [-1, 3.5], None], [[1, 2, 3]]),
            "at": some(["2024-02-29T05:00+01:00", "20240229T23", None], ["soon"]),
        }

    (tmp_path / "words.txt").write_text("red\nblue\n")
    write_statistics(tmp_path, ["-1"], **{"two.v": ([1, 3], [2, 0])})
    with (tmp_path / "one.csv").open("w", encoding="utf-8", newline="") as file:
        lines = map(of_one, ["", *KEYS, "NA"])
        csv.writer(file).writerows([["id", "ids", "w", "word", "n"], *lines])
    parts = ["a", "1:a", "1", "a:a"]
    pairs = [(key, part) for key in [*KEYS, None] for part in [*parts, None] if rng.random() < 0.9]
    first = of_two("first", "a") | {"v": [1, 2]}  # It gives the vectors' width.
    lines = [first, *starmap(of_two, pairs)]
    (tmp_path / "two.jsonl").write_text("\n".join(map(json.dumps, lines)))
    cells = KEYS * 2 + OTHER_KEYS, [*parts, "['a', 'b']", "b", ""], ["3", "", "NA", "999"]
    rows = [tuple(map(rng.choice, cells)) for _ in range(TRIALS)]
    compare(config_of(tmp_path, JOINS), "kjx", rows)


@pytest.mark.parametrize(
    ("feature", "data"),
    [
        ("boundaries=[-1, 0, 1e-40, 260, 1e10]", "missing=['-1']"),
        ("time_part='hour'", ""),
        ("time_part='day'", "time_unit='s'\nmissing=['260']"),
        ("time_part='weekday'", "time_unit='ns'"),
        ("time_part='month'", "time_unit='ms'"),
        ("column='side.y'", "missing=['-1']\n[joins.side]\nfiles='side.csv'\nkey='x'"),
    ],
)
def test_stored_numbers_of_each_type(tmp_path, feature, data):
    (tmp_path / "side.csv").write_text(f"x,y\n1,1\n260,2\n-1,3\n{2**63},4\n{-(2**35)},5\n")
    config = one_feature(tmp_path, feature, data)
    ours, theirs = tpuinput.parse(config), tpuinput.tf.parse(config)
    fractions = [] if "side" in feature else [-0.5, 1e-40, -1e-40, 1709164800.5]
    for cells in (
        *np.array([[True], [False]]),
        *np.int8([[-1], [1]]),
        *np.int64([[260], [-(2**35)], [2**40], [2**63 - 1], [-(2**63)]]),
        *np.uint64([[260], [2**63]]),
        *np.float32([[260], [np.nan], [2**24], [np.inf]]),
        *np.float64([[one] for one in (-0.0, 260, np.nan, -(2**35), 2.0**63, -np.inf, *fractions)]),
        np.int64([[260, 1], [-1, 260]]),
    ):
        found, other = (outcome(config, parse, {"x": cells}) for parse in (ours, theirs))
        assert (found and found[0]) == (other and other[0]), cells


def test_stored_types_as_tensors(tmp_path):
    config = one_feature(tmp_path, HASH, "missing=['-1']\ndense=['x']")
    ours, theirs = tpuinput.parse(config), tpuinput.tf.parse(config)
    for cells in ([True, False], [260, -1], np.uint64([2**63, 1]), np.float64([260, np.nan, -1])):
        found, other = (outcome(config, parse, {"x": cells}) for parse in (ours, theirs))
        assert found[:2] == other[:2] and found[2] == other[2].expected
    for parse in (ours, theirs):
        assert outcome(config, parse, {"x": np.float32([2**24])}) is None
