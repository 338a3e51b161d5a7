"""Everything that makes a batch gives the same `"lengths"`, and they follow a plain definition."""

import pickle
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf

import tpuinput
import tpuinput.tf
from tests import tf_devices  # noqa: F401
from tests.samples import config_of, example, one_feature, tfrecord, written
from tpuinput import FeatureSpec, IdBatch, Limits, Plan, TableSpec, Topology

pytestmark = pytest.mark.filterwarnings("ignore:Skipped a bad row")

CONFIG = """
global_batch_size = 8
[data]
label = "y"
on_bad_row = "skip"
max_bad_rows = 0.5
[tables]
t = { vocabulary_size = 10, dim = 8 }
[features]
pooled = { table = "t", column = "x", on_invalid = "mod" }
whole = { table = "t", column = "x", sequence = true, max_length = 6, on_invalid = "mod" }
[features.user.seen]
table = "t"
column = "x"
sequence = true
max_length = 3
truncate = "keep_last"
padding_id = 0
on_invalid = "drop"
"""
ROWS = np.random.default_rng(0).integers(-1, 13, (21, 6)).tolist()
ROWS = [
    [],
    [0, 0],
    *(row[: number % 7] for number, row in enumerate(ROWS[2:])),
]
SKIPPED = 6  # This row has no label.


def length_of(spec, row):
    row = [one for one in row if one != spec.padding_id]
    if spec.on_invalid == "drop":
        row = [one for one in row if 0 <= one < spec.table.vocabulary_size]
    return len(row[: spec.max_length])


def expected(config, size=24, counts=lambda number: number != SKIPPED):
    rows = [row * counts(n) for n, row in enumerate(ROWS)] + [[]] * (size - len(ROWS))
    specs = {"user/seen": config.features["user"]["seen"], "whole": config.features["whole"]}
    return {path: [length_of(spec, row) for row in rows] for path, spec in specs.items()}


def joined(each):
    each = list(each)
    assert {np.asarray(one).dtype.name for lengths in each for one in lengths.values()} == {"int32"}
    return {path: np.concatenate([one[path] for one in each]).tolist() for path in each[0]}


def lengths_in(batches):
    return joined(batch["lengths"] for batch in batches)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lengths")
    records = (
        example(x=row, y=[float("nan" if n == SKIPPED else n)]) for n, row in enumerate(ROWS)
    )
    return config_of(folder, CONFIG), written(folder, tfrecord(records), "rows.tfrecord")


def plan_of(config, sparsecores):
    plan = config.plan(topology=Topology(1, 1, sparsecores))
    return (
        replace(plan, limits=dict.fromkeys(plan.stacks, Limits(128, 128))) if sparsecores else plan
    )


def test_read(job):
    assert lengths_in(tpuinput.read(*job, per_host_batch_size=8)) == expected(job[0])


@pytest.mark.parametrize("allow_python", [True, False])
def test_read_dataset(job, allow_python):
    dataset = tpuinput.tf.read_dataset(*job, per_host_batch_size=8, allow_python=allow_python)
    dataset = dataset.apply(tpuinput.tf.clean(job[0].features))
    assert dataset.element_spec["lengths"]["user/seen"] == tf.TensorSpec([8], tf.int32)
    assert lengths_in(dataset) == expected(job[0])


@pytest.mark.parametrize("sparsecores", [0, 2])
def test_feed(job, sparsecores):
    plan = plan_of(job[0], sparsecores)
    assert lengths_in(tpuinput.feed(*job, plan, shuffle=False)) == expected(job[0])
    odd = list(tpuinput.feed(*job, plan, shuffle=False, where=lambda batch: batch["label"] % 2 > 0))
    assert lengths_in(odd) == expected(job[0], counts=lambda number: number % 2)
    if sparsecores:
        assert joined(batch["packed"].lengths for batch in odd) == lengths_in(odd)


def test_both_parsers_of_requests(job):
    of_all = expected(job[0], len(ROWS), lambda _: True)
    assert lengths_in([tpuinput.parse(job[0])({"x": ROWS})]) == of_all
    assert lengths_in([tpuinput.tf.parse(job[0])({"x": ROWS})]) == of_all


def test_only_a_config_with_a_sequence_has_the_key(tmp_path):
    config, table = one_feature(tmp_path, "max_length=2"), pa.table({"x": [1, 2]})
    plan = tpuinput.profile(config, table, config.plan()).plan
    batches = [
        *tpuinput.read(config, table, per_host_batch_size=2),
        *tpuinput.tf.read_dataset(config, table, per_host_batch_size=2),
        tpuinput.parse(config)(table),
        tpuinput.tf.parse(config)({"x": [1, 2]}),
        *tpuinput.feed(config, table, plan),
    ]
    assert ["lengths" in batch for batch in batches] == [False] * 5
    assert batches[-1]["packed"].lengths == {}


@pytest.mark.parametrize("padding_id", [None, 0, -1, 2**63])
@pytest.mark.parametrize("on_invalid", ["drop", "mod"])
@pytest.mark.parametrize(
    "options",
    [{}, {"replicate_below": 11}, {"on_overflow": "split", "layout": "contiguous"}],
    ids=str,
)
def test_pack(padding_id, on_invalid, options):
    rules = {"truncate": "keep_first", "padding_id": padding_id, "on_invalid": on_invalid}
    spec = FeatureSpec(TableSpec("small", 10, 8), sequence=True, max_length=3, **rules)
    features = {"one": FeatureSpec(TableSpec("large", 99, 8)), "seen": spec}
    plan = Plan(features, Topology(1, 1, 2), global_batch_size=8, **options)
    plan = replace(plan, limits=dict.fromkeys(plan.stacks, Limits(64, 64)))
    square = np.random.default_rng(1).integers(-1, 12, (8, 4))
    every = IdBatch(np.concatenate(ROWS).astype(np.int32), np.cumsum([0, *map(len, ROWS)]))
    forms = [
        *(square, square.astype(np.uint8), square[:, 0], square[:, :0]),
        *(ROWS[:8], ROWS[2:10], IdBatch(every.values, every.offsets[5:14])),
        [[2**63, -1, 2**70, 4]] * 8,
    ]
    for form in forms:
        rows = form if isinstance(form, list) else form.tolist()
        lengths = [length_of(spec, row if isinstance(row, list) else [row]) for row in rows]
        batch, mask = {"one": np.arange(8), "seen": form}, np.arange(8) % 3 > 0
        assert joined([tpuinput.pack(plan, batch).lengths]) == {"seen": lengths}
        masked = pickle.loads(pickle.dumps(tpuinput.pack(plan, batch, mask=mask)))
        assert joined([masked.lengths]) == {"seen": (lengths * mask).tolist()}
