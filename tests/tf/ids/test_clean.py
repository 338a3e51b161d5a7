import collections
import re

import numpy as np
import pytest
import tensorflow as tf

from tests import tf_devices  # noqa: F401
from tests.tf.samples import to_list
from tpuinput import BatchError, FeatureSpec, ShapeError, SpecError, TableSpec, to_ids
from tpuinput.tf import batch, clean

Dataset = tf.data.Dataset
Invalid = tf.errors.InvalidArgumentError
TABLE = TableSpec("movies", 10, 4)
PLAIN = FeatureSpec(TABLE)
DTYPES = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]


def cleaned(features, element, **options):
    return Dataset.from_tensors(element).apply(clean(features, **options)).get_single_element()


def in_form(form, values, lengths, order):
    if form == "vector":
        return tf.constant(values)
    if form == "matrix":
        return tf.constant(values.reshape(len(lengths), -1))
    if form == "ragged":
        return tf.RaggedTensor.from_row_lengths(values, lengths.astype(np.int32))
    indices = np.array([(row, 2 * k) for row, n in enumerate(lengths) for k in range(n)], np.int64)
    return tf.SparseTensor(indices.reshape(-1, 2)[order], values[order], [len(lengths), 12])


def random_feature(rng, dtype, on_invalid, form):
    """Returns a spec, and ids and weights that break none of its rules which raise."""
    info = np.iinfo(dtype)
    size = int(rng.choice([7, 100, 2**31 - 1]))
    edges = [0, 1, 6, 7, -1, -8, 2**31 - 1, 2**32 + 5, 2**63, 2**63 + 11, info.min, info.max]
    padding_id = [None, 0, -1, 2**64 - 1, info.max, info.min][rng.integers(6)]
    pool = [n for n in edges if info.min <= n <= info.max]
    if on_invalid == "error":
        pool = [n for n in pool if 0 <= n < size or n == padding_id]
    lengths = {"vector": np.full(6, 1), "matrix": np.full(6, 4)}.get(form, rng.integers(0, 6, 6))
    values = np.array(pool, dtype)[rng.integers(len(pool), size=lengths.sum())]
    truncate = str(rng.choice(["error", "keep_first", "keep_last"]))
    spec = FeatureSpec(
        TableSpec(f"t{size}", size, 4),
        max_length=5 if truncate == "error" else int(rng.integers(1, 4)),
        sequence=bool(rng.integers(2)),
        truncate=truncate,
        padding_id=padding_id,
        on_invalid=on_invalid,
    )
    ids = in_form(form, values, lengths, rng.permutation(len(values)))
    if rng.integers(2):
        return spec, ids, None
    gains = rng.normal(0, 3, len(values)).astype(rng.choice(["float16", "float64", "int32"]))
    weight_form = rng.choice([form, "ragged", "sparse"])
    return spec, ids, in_form(weight_form, gains, lengths, rng.permutation(len(values)))


MODES, FORMS = ["error", "drop", "mod"], ["vector", "matrix", "ragged", "sparse"]
PAIRS = [(MODES[n % 3], FORMS[n % 4]) for n in range(12)]  # Each mode with each form.


@pytest.mark.parametrize("dtype", DTYPES)
def test_equals_to_ids(dtype):
    # Tracing is slow, so the six narrow types share out the pairs. The two that reach past 2**32
    # each get every mode and every form.
    number = DTYPES.index(dtype)
    cases = PAIRS[number : number + 4] if "64" in dtype else PAIRS[2 * number : 2 * number + 2]
    assert_equals_to_ids(dtype, cases, seed=number)


@pytest.mark.large
@pytest.mark.parametrize("dtype", DTYPES)
def test_equals_to_ids_in_every_mode_and_form(dtype):
    assert_equals_to_ids(dtype, PAIRS, seed=100 + DTYPES.index(dtype))


def assert_equals_to_ids(dtype, cases, seed):
    rng = np.random.default_rng(seed)
    made = {"_".join(case): random_feature(rng, dtype, *case) for case in cases}
    features, ids, weights = ({k: parts[n] for k, parts in made.items()} for n in range(3))
    dropped = {}
    expected = to_ids(features, ids, weights=weights, dropped=dropped)

    dense = dtype in ("int8", "uint16", "int32", "uint32")
    for as_dense in {False, dense}:
        got = cleaned(features, (ids, weights), weighted=True, dense=as_dense, count_dropped=True)
        for name, want in expected.items():
            got_ids, got_weights, got_dropped = (part[name] for part in got)
            assert got_ids.dtype == tf.int32 and got_ids.shape[0] == 6
            assert got_dropped.numpy().sum() == dropped[name]
            if as_dense:
                filled = np.arange(features[name].max_length) < np.diff(want.offsets)[:, None]
                assert got_ids.numpy()[filled].tolist() == want.values.tolist()
                gains = np.ones(len(want.values)) if want.weights is None else want.weights
                assert got_weights.numpy()[filled].tolist() == gains.tolist()
                assert not got_ids.numpy()[~filled].any() and not got_weights.numpy()[~filled].any()
                continue
            as_rows = got_ids[:, None] if got_ids.shape.rank == 1 else got_ids
            assert to_list(as_rows) == want.tolist(), name
            if want.weights is None:
                assert got_weights is None
            else:
                assert got_weights.dtype == tf.float32
                assert to_list(got_weights.values) == want.weights.tolist()
                assert to_list(got_weights.row_splits) == want.offsets.tolist()


@pytest.mark.parametrize(
    ("spec", "ids", "weights"),
    [
        (PLAIN, np.array([1, 10]), None),
        (PLAIN, np.array([[1, 2], [12, 1000]]), None),
        (PLAIN, tf.ragged.constant([[], [], [3, -1]]), None),
        (PLAIN, np.array([0, 2**32 + 5]), None),
        (PLAIN, np.array([0, 2**63 + 1], np.uint64), None),
        (FeatureSpec(TABLE, padding_id=-1), np.array([2**64 - 1], np.uint64), None),
        (FeatureSpec(TABLE, padding_id=2**64 - 1), np.array([-1]), None),
        (FeatureSpec(TABLE, max_length=1), tf.ragged.constant([[1], [2, 3], [4, 5, 6]]), None),
        (PLAIN, np.array([[1, 2]]), np.array([[1.0]])),
        (PLAIN, np.array([1, 2]), np.array([1.0, np.nan])),
        (FeatureSpec(TABLE, padding_id=0), np.array([1, 0]), np.array([1.0, 1e300])),
        (PLAIN, tf.SparseTensor([[0, 0], [2, 0]], [1, 2], [2, 1]), None),
        (PLAIN, tf.SparseTensor([[0, 3]], [1], [2, 1]), None),
    ],
)
def test_refuses_what_to_ids_refuses_in_its_words(spec, ids, weights):
    features = {"user": {"history": spec}}
    ids, weights = ({"user": {"history": part}} for part in (ids, weights))
    with pytest.raises(BatchError) as expected:
        to_ids(features, ids, weights=weights)
    with pytest.raises(Invalid) as got:
        cleaned(features, (ids, weights))
    # The graph has no integer wide enough for every count of rows.
    words = re.sub(r"No table has the \d+ rows", "No table has the rows", str(expected.value))
    assert words.replace('"', "`") in got.value.message


def test_repeated_sparse_indices_keep_their_order():
    sparse = tf.SparseTensor([[1, 0]] * 40 + [[0, 0]], np.arange(41) % 10, [2, 1])
    assert cleaned(PLAIN, sparse).to_list() == to_ids(PLAIN, sparse).tolist()


@pytest.mark.parametrize("mode", ["error", "drop", "mod"])
def test_rows_with_no_ids(mode):
    spec = FeatureSpec(TABLE, on_invalid=mode, padding_id=0, max_length=2, truncate="keep_last")
    empty = tf.RaggedTensor.from_row_lengths(tf.zeros([0], tf.int64), [0, 0])
    features = dict.fromkeys(["ragged", "sparse", "dense"], spec)
    ids = {"ragged": empty, "sparse": empty.to_sparse(), "dense": tf.zeros([2, 0], tf.int32)}
    assert [rows.to_list() for rows in cleaned(features, ids).values()] == [[[], []]] * 3


def test_gives_the_forms_that_enqueue_accepts():
    features = {
        "one": PLAIN,
        "column": PLAIN,
        "many": PLAIN,
        "weighted": PLAIN,
        "optional": FeatureSpec(TABLE, padding_id=0),
        "sequence": FeatureSpec(TABLE, max_length=2, sequence=True),
    }
    ids = {**dict.fromkeys(features, np.array([6, 0])), "column": [[6], [0]], "many": [[1, 2]] * 2}
    step = clean(features)
    ids, weights = Dataset.from_tensors((ids, {"weighted": [1.0, 2.0]})).apply(step).element_spec
    ragged = tf.RaggedTensorSpec([2, None], tf.int32)
    vector = tf.TensorSpec([2], tf.int32)
    assert ids == {**dict.fromkeys(features, ragged), "one": vector, "column": vector}
    tf.nest.assert_same_structure(features, weights)
    assert weights["weighted"] == tf.RaggedTensorSpec([2, None], tf.float32)


def test_the_rest_of_the_element_passes_through():
    features = {"id": FeatureSpec(TABLE, on_invalid="mod")}
    x = {"id": [11, 12], "age": [0.5, 1.5]}
    ids, label = cleaned(features, (x, [True, False]))
    assert (to_list(ids["id"]), to_list(ids["age"])) == ([1, 2], [0.5, 1.5])
    assert to_list(label) == [True, False]
    (ids, weights), label = cleaned(features, (x, [1.0, 0.0]), dense=True)
    assert (to_list(ids["id"]), to_list(weights["id"])) == ([[1], [2]], [[1.0], [1.0]])
    (_, weights), _ = cleaned(features, ((x, {"id": [2.0, 3.0]}), [1.0, 0.0]))
    assert weights["id"].to_list() == [[2.0], [3.0]]
    _, labels = cleaned(features, (x, {"id": [2.0, 3.0]}), weighted=False)
    assert to_list(labels["id"]) == [2.0, 3.0]


def test_nests_of_every_kind():
    Pair = collections.namedtuple("Pair", "b a")
    spec = FeatureSpec(TABLE, on_invalid="mod")
    ids, weights = cleaned([spec, Pair(spec, spec)], ([11], Pair([12], [13])), dense=True)
    assert (to_list(ids[0]), to_list(ids[1].b), to_list(ids[1].a)) == ([[1]], [[2]], [[3]])
    assert type(weights) is tuple and type(weights[1]) is Pair
    ids, label = cleaned(spec, ([11], [0.5]))
    assert (to_list(ids), to_list(label)) == ([1], [0.5])
    assert cleaned(spec, ([11], [0.5]), weighted=True)[1].to_list() == [[0.5]]


def test_masked_rows_give_no_ids_and_break_no_rule():
    features = {"id": FeatureSpec(TABLE, padding_id=-1, max_length=1)}
    padded = batch(Dataset.from_tensors({"id": [3, -1]}), 2, remainder="pad")
    ids, mask = padded.apply(clean(features, masked=True)).get_single_element()
    assert (ids["id"].to_list(), to_list(mask)) == ([[3], []], [True, False])
    read = {"features": {"id": [99, 4]}, "label": [0.0, 1.0], "mask": [False, True]}
    assert cleaned(features, read)["features"]["id"].to_list() == [[], [4]]


def test_an_unknown_batch_size_stays_unknown():
    batches = Dataset.range(3).batch(2).apply(clean(PLAIN, dense=True))
    assert batches.element_spec[0] == tf.TensorSpec([None, 1], tf.int32)
    assert [to_list(ids) for ids, _ in batches] == [[[0], [1]], [[2]]]


@pytest.mark.parametrize(
    ("element", "options", "error", "words"),
    [
        ({"id": [1.0]}, {}, BatchError, "must be integers, not float32. Floats cannot"),
        ({"id": ["a"]}, {}, BatchError, "Map or hash"),
        ({"id": [True]}, {}, BatchError, "not bool"),
        ({"id": 1}, {}, ShapeError, "Batch the dataset first"),
        ({"id": [[[1]]]}, {}, ShapeError, "Flatten the inner"),
        (({"ids": [1]}, [1.0]), {}, ShapeError, '"id" is missing from the element. It has "ids"'),
        ({"id": {"inner": [1]}}, {}, ShapeError, 'is a dict of "inner"'),
        (({"id": [1]}, {"id": [1.0, 2.0]}), {}, ShapeError, r'"id \(weights\)" has 2'),
        (({"id": [1]}, {"id": ["a"]}), {"weighted": True}, BatchError, "real numbers"),
        ({"id": [1]}, {"weighted": True}, ShapeError, r"first of \(ids, weights\)"),
        ({"id": [1]}, {"masked": True}, ShapeError, r"\(batch, mask\)"),
        ({"id": tf.ragged.constant([[1]])}, {"dense": True}, SpecError, "Give it a max_length"),
    ],
)
def test_wrong_types_and_shapes_are_refused_at_once(element, options, error, words):
    with pytest.raises(error, match=words):
        Dataset.from_tensors(element).apply(clean({"id": PLAIN}, **options))


def test_features_that_differ_in_rows():
    uneven = Dataset.zip({"a": Dataset.range(4).batch(2), "b": Dataset.range(4).batch(3)})
    with pytest.raises(Invalid, match="`a` has 2 rows but `b` has 3"):
        list(uneven.apply(clean({"a": PLAIN, "b": PLAIN})))
