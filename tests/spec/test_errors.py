import pickle

import numpy as np
import pytest

import tpuinput
from tests.samples import one_feature, rows_of, written
from tpuinput import BatchError, FeatureSpec, Limits, Plan, ShapeError, TableSpec, Topology

FEATURES = {"a": {"b": FeatureSpec(TableSpec("t", 10, 8), max_length=2)}}
PLAN = Plan(FEATURES, Topology(1, 1, 2), global_batch_size=2, limits={"t": Limits(8, 8)})
CALLS = {
    "to_ids": lambda batch, weights: tpuinput.to_ids(FEATURES, batch, weights=weights),
    "pack": lambda batch, weights: tpuinput.pack(PLAN, batch, weights=weights),
}


def data_of(kind, function, *arguments):
    with pytest.raises(kind) as caught:
        function(*arguments)
    error = pickle.loads(pickle.dumps(caught.value))
    assert str(error) == str(caught.value)
    return error.path, error.row, error.value


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize(
    ("ids", "weights", "kind", "row", "value"),
    [
        ([[1], [2, 10]], None, BatchError, 1, 10),
        ([[1, 2, 3], []], None, BatchError, 0, 3),
        ([[1], [2.5]], None, BatchError, 1, 2.5),
        ([[1], [2]], [[1], [np.inf]], BatchError, 1, np.inf),
        ([[1], [2]], [[1], []], BatchError, 1, None),
        (np.zeros((2, 1, 1), int), None, ShapeError, None, None),
    ],
)
def test_a_bad_batch_gives_its_path_row_and_value(call, ids, weights, kind, row, value):
    batch, weights = {"a": {"b": ids}}, weights and {"a": {"b": weights}}
    assert data_of(kind, call, batch, weights) == ("a/b", row, value)


def test_context_keeps_the_data():
    batches = [{"a": {"b": [1, 2]}}, {"a": {"b": [3, -4]}}]
    assert data_of(BatchError, tpuinput.fit_limits, PLAN, batches) == ("a/b", 1, -4)


@pytest.mark.parametrize(("cell", "value"), [("1000", 1000), ("oops", "oops")])
def test_a_bad_cell_gives_its_line(tmp_path, cell, value):
    path = written(tmp_path, f"x,y\n1,2\n{cell},2\n")
    assert data_of(BatchError, rows_of, one_feature(tmp_path), path) == ("x", 3, value)


def test_what_does_not_apply_is_none():
    assert data_of(tpuinput.SpecError, Topology.from_name, "v9-8") == (None, None, None)


def test_a_path_that_reads_like_a_message_changes_nothing(tmp_path):
    text = (
        'tables.t = {vocabulary_size=5, dim=8}\nfeatures.\'x", row 7: \' = {table="t", column="x"}'
    )
    config = tpuinput.load_config(written(tmp_path, text, "job.toml"))
    path = written(tmp_path, "x,y\n1,2\n9,2\n")
    assert data_of(BatchError, rows_of, config, path) == ('x", row 7: ', 3, 9)
