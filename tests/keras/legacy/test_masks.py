"""A sequence's mask follows its rows' cleaned lengths, whatever the vectors and weights are."""

import numpy as np
import pytest
import tensorflow as tf

from tests import tf_devices
from tests.keras.test_layer import ragged
from tests.keras.tpus import scope_of
from tpuinput import FeatureSpec, Limits, Plan, TableSpec, Topology
from tpuinput.keras import TPUEmbedding
from tpuinput.tf import clean, distribute

RULES = {"max_length": 3, "sequence": True, "truncate": "keep_last"}
ITEMS, TAGS = TableSpec("items", 100, 2), TableSpec("tags", 10, 2)
FEATURES = {
    "all": FeatureSpec(ITEMS, on_invalid="mod", **RULES),
    "pooled": FeatureSpec(ITEMS, on_invalid="mod"),
    "some": FeatureSpec(ITEMS, on_invalid="drop", padding_id=0, **RULES),
    "tags": FeatureSpec(TAGS, on_invalid="drop", **RULES),
}
PLAN = Plan(
    FEATURES,
    Topology(1, 2, 2),
    global_batch_size=4,
    limits={"items": Limits(32, 32)},
    replicate_below=11,
)
ROWS = [[0, 7, 500], [], [1, 2, 3, 4, 5], [20, 6]]
WEIGHTS = [[1, 1, 1], [], [1, 1, 0, 1, 1], [1, 0]]
LENGTHS = {"all": [3, 0, 3, 2], "some": [1, 0, 3, 2], "tags": [2, 0, 3, 1]}
# In dense pairs the last row's weight of 0 is a gap.
DENSE_LENGTHS = {"all": [3, 0, 3, 1], "some": [1, 0, 3, 1], "tags": [2, 0, 3, 0]}
SEQUENCES = {name: FEATURES[name] for name in LENGTHS}


def batches(features):
    pair = ragged(ROWS), ragged(WEIGHTS, tf.float32)
    return tf.data.Dataset.from_tensors(tuple(dict.fromkeys(features, part) for part in pair))


def assert_masks(masks, lengths):
    for name, expected in lengths.items():
        np.testing.assert_array_equal(masks[name], np.arange(3) < np.c_[expected], name)


def masks_of(vectors):
    return {name: vectors[name]._keras_mask for name in LENGTHS}


@pytest.mark.parametrize("cleaned", [False, True])
@pytest.mark.parametrize("dense", [False, True])
def test_plain_ids(dense, cleaned):
    data = batches(SEQUENCES)
    data = data.apply(clean(SEQUENCES, dense=dense)) if dense or cleaned else data
    layer = TPUEmbedding(SEQUENCES, None, cleaned=cleaned, initializer="zeros")
    assert_masks(masks_of(layer(data.get_single_element())), DENSE_LENGTHS if dense else LENGTHS)


@pytest.mark.parametrize("replicas", [1, 2])
def test_packed_input_with_a_table_of_zeros(replicas):
    strategy = tf_devices.mirrored(replicas)
    with strategy.scope():
        layer = TPUEmbedding(FEATURES, None, plan=PLAN, initializer="zeros")
        layer.build(dict.fromkeys(FEATURES))
    (step,) = distribute(batches(FEATURES), strategy, global_batch_size=4, plan=PLAN)
    masks = strategy.run(lambda step: masks_of(layer(step)), (step,))
    parts = strategy.experimental_local_results(masks)
    assert_masks({name: np.concatenate([p[name] for p in parts]) for name in LENGTHS}, LENGTHS)


def test_packed_dense_pairs_whose_first_row_is_left_out():
    plan = Plan(
        SEQUENCES, PLAN.topology, global_batch_size=4, limits=PLAN.limits, replicate_below=11
    )
    data = batches(SEQUENCES).apply(clean(SEQUENCES, dense=True))
    data = data.map(lambda *pair: {"features": pair, "mask": [False, True, True, True]})
    (step,) = distribute(data, None, global_batch_size=4, plan=plan, cleaned=True)
    layer = TPUEmbedding(SEQUENCES, None, plan=plan, cleaned=True)
    expected = {name: [0, *lengths[1:]] for name, lengths in DENSE_LENGTHS.items()}
    assert_masks(masks_of(layer(step)), expected)


@pytest.mark.parametrize("hardware", ["UNSUPPORTED", "V1", "V2"])
def test_a_tpu(hardware, monkeypatch):
    def zeros(self, given, serving):
        return [tf.zeros([4, 3, 2]) for _ in given]

    monkeypatch.setattr(TPUEmbedding, "_call_hardware", zeros)
    pair = batches(SEQUENCES).apply(clean(SEQUENCES)).get_single_element()
    with scope_of(hardware):
        assert_masks(masks_of(TPUEmbedding(SEQUENCES, "sgd", cleaned=True)(pair)), LENGTHS)
