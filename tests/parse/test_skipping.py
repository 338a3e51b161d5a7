"""A block under "skip" loses exactly the rows that raise when each is parsed alone."""

import json
import random
from dataclasses import replace
from decimal import Decimal
from functools import partial

import numpy as np
import pyarrow as pa
import pytest

from tests.samples import config_of, written
from tpuinput import BatchError
from tpuinput._batch.id_batch import trimmed
from tpuinput._order.corpus import Corpus
from tpuinput._parse.features import parse_block
from tpuinput._sources.memory import column_of

JOB = """
[tables]
t = { vocabulary_size = 50, dim = 8 }
v = { vocabulary = "words.txt", oov_buckets = 0, dim = 8 }
[features]
FEATURE
[data]
on_bad_row = "skip"
hash_floats = "as_integers"
missing = ["NA"]
dense = ["d"]
dense_widths = { d = 1 }
"""
FEATURES = [
    "x = { table = 't' }",
    "x = { table = 't', parse = 'hex', on_invalid = 'mod', separator = '|', max_length = 2 }",
    "x = { table = 't', on_invalid = 'drop', weights = 'w', separator = '|', max_length = 2 }",
    "x = { table = 't', parse = 'hash', separator = ',', column = ['x', 'w'] }",
    "x = { table = 'v', separator = '|', weights = 'w' }",
    "x = { table = 't', column = 'x[1]', padding_id = -1 }",
    "x = { table = 't', parse = 'int64_bytes', on_invalid = 'mod' }",
]
CELLS = [
    *(1, 7, -1, 99, 2**63, 2**70, 1.0, 2.5, 1e40, True, None, "", "NA", "a", "b|a", "1|2", "1|2|3"),
    *("12345678", "1.23457E+11", '="1"', "[1, 2]", "[1, None]", "[[1]]", "[1, ..., 2]", "3:0.5"),
    *([], [1], [1, 2], [1, 2, 3], [1, None], [0.5, 2], ["a", "b"], ["a", 1], [[1], [2]], [-1, 3]),
    *({"a": 1}, [{"a": 1}]),
]
TYPED = [
    pa.array([Decimal("1"), Decimal("1.5"), None, Decimal(10**20), Decimal("70")]),
    pa.array(["1", "zz", None, "a", "99"]).dictionary_encode(),
    pa.array([[1, 2], [None, 1], None, [70, 1]], pa.list_(pa.int32(), 2)),
    pa.array([["1"], ["q", "2"], None, [None]], pa.list_view(pa.string())),
    pa.array([1.0, 0.5, None, float("inf"), 2.0**30], pa.float32()),
]


def files_of(folder, format, choose):
    def cell(name):
        return choose.choice(CELLS) if choose.random() < (0.9 if name == "x" else 0.2) else 1

    rows = [{name: cell(name) for name in "xwd"} for _ in range(60)]
    if format == "json":
        return written(folder, "".join(f"{json.dumps(row)}\n" for row in rows))
    if format == "tsv":
        lines = ("\t".join(str("" if x is None else x) for x in row.values()) for row in rows)
        return written(folder, "x\tw\td\n" + "".join(f"{line}\n" for line in lines))
    columns = {name: [row[name] for row in rows] for name in "xwd"}
    if format == "typed":
        kind = choose.choice(TYPED)
        columns["x"] = kind.take([choose.randrange(len(kind)) for _ in rows])
    return pa.table({name: column_of(name, cells) for name, cells in columns.items()})


def plain(rows):
    ids = trimmed(rows.ids[0])
    return ids.tolist(), ids.weights is None or ids.weights.tolist(), rows.numbers.tolist()


@pytest.mark.parametrize("seeds", [1, pytest.param(12, marks=pytest.mark.large)])
@pytest.mark.parametrize("format", ["tsv", "json", "objects", "typed"])
def test_each_row_is_judged_alone(tmp_path, format, seeds):
    written(tmp_path, "a\nb\n1\n", "words.txt")
    kinds = set()
    for seed, feature in enumerate(FEATURES * seeds):
        config = config_of(tmp_path, JOB.replace("FEATURE", feature))
        strict = replace(config, data=replace(config.data, on_bad_row="error"))
        (folder := tmp_path / str(seed)).mkdir()
        (block,) = Corpus(config, files_of(folder, format, random.Random(seed))).blocks(0, 100)
        rows = parse_block(config, block)
        for n, number in enumerate(block.numbers):
            alone = block._replace(numbers=[number], load=partial(block.load, np.array([n])))
            try:
                expected = plain(parse_block(strict, alone))
            except BatchError:
                expected = None
            assert (None if rows.skipped[n] else plain(rows.view(n, n + 1))) == expected, (seed, n)
            kinds.add(expected is None)
    assert kinds == {False, True}
