import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tpuinput import BatchError, FeatureSpec, IdBatch, ShapeError, TableSpec, pad, shard, unshard


@given(st.lists(st.lists(st.integers(0, 9), max_size=3), min_size=1), st.integers(1, 8))
def test_pad_shard_unshard_returns_each_row_once(rows, cores):
    count = len(rows)
    flat, offsets = [i for row in rows for i in row], np.cumsum([0, *map(len, rows)])
    batch = {
        "ids": (rows, pa.array(rows, pa.list_(pa.int64()))),
        "weighted": IdBatch(flat, offsets, np.arange(len(flat)) / 2),
        "dense": [np.arange(count * 6.0).reshape(count, 2, 3), np.array(["x"] * count, object)],
        "label": None,
    }
    size = -(-count // cores) * cores
    padded, mask = pad(batch, size)
    assert mask.dtype == bool and mask.tolist() == [True] * count + [False] * (size - count)
    assert padded["ids"][0].tolist() == rows + [[]] * (size - count)
    assert not padded["dense"][0][count:].any() and set(padded["dense"][1][count:]) <= {""}

    shards, step = shard(padded, cores), size // cores
    for k, share in enumerate(shards):
        assert share["ids"][1].tolist() == padded["ids"][1].tolist()[k * step : (k + 1) * step]

    for joined in (unshard(shards, mask), unshard(iter(shards), shard(mask, cores))):
        assert [leaf.tolist() for leaf in joined["ids"]] == [rows, rows]
        assert joined["weighted"] == batch["weighted"] and joined["label"] is None
        assert [a.tolist() for a in joined["dense"]] == [a.tolist() for a in batch["dense"]]


@pytest.mark.parametrize(("rows", "size", "cores"), [(7, 8, 8), (1, 2, 2), (10, 16, 8)])
def test_a_short_last_batch(rows, size, cores):
    batch, mask = pad(np.arange(rows), size)
    predictions = [share * 2 for share in shard(batch, cores)]
    assert {len(share) for share in predictions} == {size // cores}
    assert unshard(predictions, mask).tolist() == list(range(0, 2 * rows, 2))


def test_shards_are_views():
    dense, ragged = np.zeros((4, 3)), IdBatch(np.arange(6), [0, 1, 3, 3, 6], np.ones(6))
    _, (dense_part, ragged_part) = shard((dense, ragged), 2)
    assert np.shares_memory(dense_part, dense)
    for part in ("values", "offsets", "weights"):
        assert np.shares_memory(getattr(ragged_part, part), getattr(ragged, part))
    assert ragged_part.tolist() == [[], [3, 4, 5]]


def test_tensorflow_leaves():
    tf = pytest.importorskip("tests.tf_devices").tf
    ragged = tf.ragged.constant([[1.5], [], [2.5, 3.5]])
    batch, _ = pad([ragged, ragged.to_sparse(), tf.constant(["a", "b", "c"])], 4)
    assert [leaf.tolist() for leaf in shard(batch, 2)[1]] == [[[2.5, 3.5], []]] * 2 + [[b"c", b""]]


def test_sparse_numbers_never_silently_lose_their_columns():
    tf = pytest.importorskip("tests.tf_devices").tf
    matrix = [[0.5, 0.0, 0.0], [0.0, 0.0, 2.5]]
    numbers = tf.sparse.from_dense(matrix)
    for call in (
        lambda: pad({"x": numbers}, 4),
        lambda: shard({"x": numbers}, 2),
        lambda: unshard([{"x": [[1.5]]}, {"x": numbers}]),
    ):
        with pytest.raises(BatchError, match=r'"x" .* row 1.*to_dense.*features=') as caught:
            call()
        assert (caught.value.path, caught.value.row) == ("x", 1)

    assert shard(tf.sparse.to_dense(numbers), 2)[1].tolist() == matrix[1:]
    feature = FeatureSpec(TableSpec("t", 9, 8))
    assert pad(numbers, 3, features=feature)[0].tolist() == [[0.5], [2.5], []]
    assert pad(numbers.with_values([7, 8]), 3)[0].tolist() == [[7], [8], []]


def test_a_batch_of_no_rows_can_be_padded():
    batch, mask = pad({"a": np.zeros((0, 2)), "b": IdBatch([], [0])}, 2)
    assert batch["a"].shape == (2, 2) and batch["b"].tolist() == [[], []] and not mask.any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: shard(np.zeros(10), 8), "is 10.*8 shards.*are 8 and 16.*pad"),
        (
            lambda: shard({"a": np.zeros(16), "b": np.zeros(24)}, 8),
            '"a" has 16 rows but "b" has 24',
        ),
        (lambda: shard({"a": np.int32(1)}, 1), "Batch the input"),
        (lambda: shard(np.zeros(0), 2), "no rows"),
        (lambda: shard(np.zeros(2), 0), "at least 1"),
        (lambda: shard({}, 1), "no arrays"),
        (lambda: pad(np.zeros(3), 2), "removes no rows"),
        (lambda: unshard([]), "no shards"),
        (lambda: unshard({"a": np.zeros(2)}), "list of batches"),
        (lambda: unshard([{"a": np.zeros(1)}, {"b": np.zeros(1)}]), "missing from shard 1"),
        (lambda: unshard([np.zeros((1, 2)), np.zeros((1, 3))]), r"\(3,\) in shard 1"),
        (lambda: unshard([np.zeros(1, np.int64), np.zeros(1, np.uint64)]), "change its integers"),
        (lambda: unshard([np.zeros(2)], [True]), "the batch has 2 rows"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ShapeError, match=message):
        call()


def test_a_mask_of_numbers_is_refused():
    with pytest.raises(BatchError, match="bool"):
        unshard([np.zeros(2)], np.array([1, 0]))


def test_the_specs_decide_what_a_leaf_is():
    features = {"h": FeatureSpec(TableSpec("t", 9, 8))}
    batch = {"h": [np.array([1, 2]), np.array([3, 4])]}
    parts = shard(batch, 2, features=features)
    assert [part["h"].tolist() for part in parts] == [[[1, 2]], [[3, 4]]]
    assert unshard([batch, batch], features=features)["h"].tolist() == [[1, 2], [3, 4]] * 2
    assert [p["h"].tolist() for p in shard({"h": [None, None]}, 2, features=features)] == [[[]]] * 2
    assert pad(batch, 3, features=features)[0]["h"].tolist() == [[1, 2], [3, 4], []]
