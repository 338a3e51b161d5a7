"""`tpuinput.tf.parse` is held to `tpuinput.parse`, on text that is put together to be awkward."""

import os
import random

import numpy as np
import pytest
import tensorflow as tf

import tpuinput
import tpuinput.tf
from tests import tf_devices  # noqa: F401
from tests.meaning.graphs import unoptimized  # noqa: F401
from tests.samples import one_feature

TRIALS = int(os.environ.get("TPUINPUT_MEANING_CELLS", 200))
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.large) for seed in (1, 2))]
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
]


def cell_of(rng):
    start, end = rng.choice(BRACKETS)
    items = rng.choices(
        rng.choice([ITEMS, ITEMS[:3], ITEMS[-17:]]), k=rng.choice([0, 1, 1, 2, 2, 3])
    )
    return start + rng.choice(GAPS[: rng.choice([4, len(GAPS)])]).join(items) + end


def outcome(config, parse, columns):
    try:
        batch = parse(columns)
    except (tpuinput.BatchError, tf.errors.InvalidArgumentError):
        return None
    ids, weights = pair if isinstance(pair := batch["features"], tuple) else (pair, None)
    ids = tpuinput.to_ids(config.features, ids, weights=weights)["x"]
    weights = None if ids.weights is None else ids.weights.tolist()
    return ids.tolist(), weights, pytest.approx(np.ravel(batch["dense"]).tolist(), rel=1e-6)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("feature", "data"), JOBS)
def test_both_give_the_same_or_refuse(tmp_path, feature, data, seed):
    rng, config = random.Random(seed), one_feature(tmp_path, feature, data, size=2**31 - 1)
    ours, theirs = tpuinput.parse(config), tpuinput.tf.parse(config)
    specs = dict.fromkeys(["x", "w", "zero"], tf.TensorSpec([None], tf.string))
    traced = tf.function(theirs.__call__, autograph=False).get_concrete_function(specs)

    def columns_of(rows):
        return dict(zip(specs, map(list, zip(*rows, strict=True)), strict=True))

    def both(rows):
        tensors = {name: tf.constant(cells) for name, cells in columns_of(rows).items()}
        found, other = outcome(config, ours, columns_of(rows)), outcome(config, traced, tensors)
        assert (found is None) == (other is None), rows
        assert found is None or (found[:2] == other[:2] and found[2] == other[2].expected), rows
        return found

    weights = {}  # By cell, so that no cell comes twice.
    while len(weights) < TRIALS:
        weights[cell_of(rng)] = rng.choice(["2", "[2, 3]", "[2, nan]", "[2, 3, 4]", "NA", ""])
    rows = [(cell, weight, "0") for cell, weight in weights.items()]
    taken = [row for row in rows if outcome(config, ours, columns_of([row])) is not None]
    assert TRIALS / 50 < len(taken) < TRIALS and both(taken)
    # One refusal would hide another, so those rows come alone, as do some of the rest.
    for row in [*(row for row in rows if row not in taken), *taken[:20]]:
        both([row])


def test_stored_types_as_tensors(tmp_path):
    config = one_feature(tmp_path, HASH, "missing=['-1']\ndense=['x']")
    ours, theirs = tpuinput.parse(config), tpuinput.tf.parse(config)
    for cells in ([True, False], [260, -1], np.uint64([2**63, 1]), np.float64([260, np.nan, -1])):
        found, other = (outcome(config, parse, {"x": cells}) for parse in (ours, theirs))
        assert found[:2] == other[:2] and found[2] == other[2].expected
    for parse in (ours, theirs):
        assert outcome(config, parse, {"x": np.float32([2**24])}) is None
