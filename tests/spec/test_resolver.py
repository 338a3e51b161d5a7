import numpy as np
import pytest

from tpuinput import FeatureSpec, IdBatch, ShapeError, TableSpec, per_core_batch_size

SPEC = FeatureSpec(TableSpec("t", 10, 4))


@pytest.mark.parametrize(
    "shapes",
    [
        (4, None),
        [4, 2],
        np.zeros((4, 2)),
        {"a": {"b": [(None, 3), (4,)]}, "c": None},
        ((None, None), np.zeros(4), IdBatch([], [0] * 5)),
        [(np.int64(4),), (None,)],
    ],
)
def test_the_size_is_found(shapes):
    assert per_core_batch_size(shapes) == per_core_batch_size(shapes, expected=4) == 4


def test_tensorflow_shapes_and_specs():
    tf = pytest.importorskip("tensorflow")
    shapes = {
        "unknown rank": tf.TensorShape(None),
        "sparse": tf.SparseTensorSpec([None, None], tf.int64),
        "ragged": tf.RaggedTensorSpec([4, None], tf.int64),
        "dense": tf.TensorShape([4, 1]),
    }
    assert per_core_batch_size(shapes) == 4
    with pytest.raises(ShapeError, match="rank 0"):
        per_core_batch_size({"a": tf.TensorShape([])})


def test_features_decide_what_a_leaf_is():
    assert per_core_batch_size([None, [4, 2]], features=[SPEC, SPEC]) == 4
    with pytest.raises(ShapeError, match='"0": 4 is not a shape'):
        per_core_batch_size((4, 2), features=[SPEC, SPEC])
    with pytest.raises(ShapeError, match='"b" is missing'):
        per_core_batch_size({"a": (4,)}, features={"a": SPEC, "b": SPEC})


def test_all_features_sparse():
    shapes = {"a": (None, None), "b": None}
    assert per_core_batch_size(shapes, expected=32) == 32
    with pytest.raises(ShapeError, match="per_core_batch_size="):
        per_core_batch_size(shapes)


@pytest.mark.parametrize(
    ("shapes", "expected", "message"),
    [
        ({}, 4, "empty"),
        ({"a": []}, None, "empty"),
        ({"a": ()}, None, '"a" has rank 0.*Batch the input'),
        ({"a": (0, 3)}, None, '"a" has a batch size of 0'),
        ({"a": (16,), "u": {"b": (24, 1)}}, None, '"a" has a batch size of 16 but "u/b" has 24'),
        ({"a": (16,)}, 2, "16, but 2 per core was expected"),
        ({"a": "16"}, None, "not a shape"),
        ({"a": (None,)}, 0, "at least 1"),
    ],
)
def test_refusals(shapes, expected, message):
    with pytest.raises(ShapeError, match=message):
        per_core_batch_size(shapes, expected=expected)
