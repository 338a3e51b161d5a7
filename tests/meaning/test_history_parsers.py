"""The two parsers give the same for a request's histories, and refuse the same."""

import numpy as np
import pytest
import tensorflow as tf

import tpuinput
import tpuinput.tf
from tests import tf_devices  # noqa: F401
from tests.meaning.graphs import unoptimized  # noqa: F401
from tests.parse.histories.lists import as_text, padded, request_of
from tests.parse.histories.logs import START, expected, found_in, random_log, write_config
from tests.parse.histories.test_request import TWO

pytestmark = pytest.mark.filterwarnings("ignore:.*have no match in")
# Words, a cross, a position and weights; and side tables under `sequences` and `where`.
OTHERS = """
[data]
time = "time"
time_unit = "{unit}"
missing = ["NA", "-1"]
sequences = ["seen.time", "seen.count", "seen.items.year", "seen.items.stars"]
sequence_types = {{ "seen.count" = "int64", "seen.items.year" = "int64" }}

[joins.items]
files = "items.csv"
key = "item"

[histories.seen]
by = "user"
length = 3
where = {{ items.kind = ["film", 2] }}

[tables]
words = {{ vocabulary = "words.txt", oov_buckets = 2, dim = 2 }}
ids = {{ vocabulary_size = 11, dim = 2 }}

[features]
word = {{ table = "words", column = "seen.word", sequence = true, weights = "seen.gain" }}
first = {{ table = "ids", column = "seen.ids[0]", sequence = true, padding_id = 3 }}
both = {{ table = "ids", cross = ["word", "first"], sequence = true }}
ids = {{ table = "ids", column = "seen.ids", max_length = 2, on_invalid = "mod" }}
"""
TIMES = {
    "s": ["-5.25", "-5", "0.0000000019", "1.5", "1970-01-01T00:00:01,75Z", "19700101T000059"],
    "ms": ["-1001.5", "-2", "1970-01-01 00:00:00.0015", "1.9", "1999", "1970-01-01T00:00:60.2"],
    "ns": [
        "1677-12-31T23:59:60-01:00",
        "-1.5",
        "0",
        "1970-01-01T00:00:00.0000000079",
        "8",
        "2261-12-31",
    ],
}


def as_batch(element, size):
    """Returns an element as `tpuinput.parse` gives a batch."""

    def rows(ids, weights):
        weights = None if weights is None else weights.values.numpy()
        return tpuinput.IdBatch(ids.values.numpy(), ids.row_splits.numpy(), weights)

    element = dict(element)
    features = tf.nest.map_structure(rows, *element.pop("features"))
    rest = {"features": features, "mask": np.ones(size, bool)}
    return tf.nest.map_structure(np.asarray, element) | rest


def assert_same(element, batch):
    found = as_batch(element, len(batch["mask"]))
    assert found["features"] == batch["features"]
    for key in ("lengths", "sequences"):
        assert found[key].keys() == batch[key].keys()
        for name, values in batch[key].items():
            np.testing.assert_array_equal(found[key][name], values, strict=True)


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return tpuinput.load_config(write_config(tmp_path_factory.mktemp("job")))


@pytest.fixture(scope="module")
def parse(config):
    return tpuinput.tf.parse(config)


@pytest.mark.parametrize("filtered", [True, False], ids=["filtered", "with_where"])
def test_lists_of_text_give_the_histories_of_the_definition(config, parse, filtered):
    log = random_log(filtered, 60)
    request = as_text(request_of(log, filtered=filtered))
    batch = as_batch(element := parse(request), len(log)) | {"label": [x["liked"] for x in log]}
    assert found_in(config, [batch]) == expected(log)
    assert_same(element, tpuinput.parse(config)(request))


def test_a_saved_model_takes_padded_lists_with_their_lengths(config, tmp_path):
    """The padding is the text of an empty value, which also ends some histories."""
    texts = [as_text(request_of(random_log(2, 30))), as_text(TWO)]
    texts[1]["seen.item"][1][-1] = ""
    texts.append({name: [[]] if "." in name else ["1"] for name in TWO})
    module, requests = tf.Module(), list(map(padded, texts))
    requests[-1] = {k: one[:, :0] if "." in k else one for k, one in requests[-1].items()}
    module.parse = tpuinput.tf.parse(config)
    specs = {
        name: tf.TensorSpec([None] * cells.ndim, tf.int64 if "/" in name else tf.string)
        for name, cells in requests[0].items()
    }
    module.call = tf.function(module.parse, input_signature=[specs])
    tf.saved_model.save(module, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    for request in requests:
        tensors = {name: tf.constant(request[name], spec.dtype) for name, spec in specs.items()}
        assert_same(loaded.call(tensors), tpuinput.parse(config)(request))


def test_numbers_and_nested_lists_are_read_as_stored_ones(config, parse):
    assert_same(parse(TWO), tpuinput.parse(config)(TWO))
    request = TWO | {"seen.time": [[], [START + 0.25, START + 0.5, START + 1.0]]}
    assert_same(parse(request), tpuinput.parse(config)(request))


@pytest.mark.parametrize("unit", TIMES)
def test_every_kind_of_column_and_time_is_read_alike(tmp_path, unit):
    (tmp_path / "words.txt").write_text("a\nb\n")
    (tmp_path / "items.csv").write_text(
        "item,kind,year,stars\n1,film,1999,4.5\n2,2.0,,NA\n3,book,7,1\n"
    )
    (path := tmp_path / "job.toml").write_text(OTHERS.format(unit=unit))
    times = TIMES[unit]
    request = {
        "seen.time": [times[:3], times[3:], times],
        "seen.item": [["1", "2", "1"], ["2", "1", "1"], ["1", "2", "3", "", "9", "1"]],
        "seen.word": [["a", "", "z"], ["NA", "b", "b"], ["b", "a", "a", "a", "a", ""]],
        "seen.gain": [["2", "", "0"], ["1", "0.5", "1"], ["1"] * 6],
        "seen.ids": [
            ["[1, 20]", "3", ""],
            ["4", "[]", "[5, 6, 7]"],
            ["1", "2", "x", "4", "5", "6"],
        ],
        "seen.count": [["-9223372036854775808", "-1", "4.0"], ["true", "NA", ""], ["7"] * 6],
    }
    batch = tpuinput.parse(path)(request)
    assert batch["sequences"]["seen.items.year"].tolist()[2] == [1999, 0, 1999]
    assert_same(tpuinput.tf.parse(path)(request), batch)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seen.rating": [[], [1, 2]]}, "row 1: `seen.time` has 3 events, and `seen.rating` has 2"),
        ({"seen.item": [[], ["3", "4", "x"]]}, "row 1, event 2, column `seen.item`: `x`"),
        ({"seen.tags": [[], ["1", "2|99", ""]]}, "row 1, event 1, column `seen.tags`.*99"),
        ({"seen.time": [[], [START + 1, START, START]]}, "row 1, event 1.*oldest first"),
        ({"seen.time": [[], ["", "1", "2"]]}, "row 1, event 0.*the time is missing"),
        ({"seen/length": [0, 4]}, "row 1: `seen/length` has 4 events, and `seen.time` has 3"),
        ({"seen/length": [0, -1]}, "row 1, column `seen/length`.*integer"),
        ({"bought.item": [[[6, 7]], []]}, "row 0, event 0, column `bought.price`"),
        ({"bought.number": [[2**24 + 1], []]}, "row 0, event 0.*`bought.number` = `int64`"),
    ],
)
def test_both_refuse_a_bad_history(config, parse, change, message):
    with pytest.raises(tpuinput.BatchError):
        tpuinput.parse(config)(TWO | change)
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        parse(TWO | change)


def test_a_dense_tensor_needs_its_lengths(parse):
    with pytest.raises(tpuinput.ShapeError, match=r'"seen.item" is dense.*"seen/length"'):
        parse(TWO | {"seen.item": tf.constant([["", "", ""], ["3", "4", "5"]])})
    with pytest.raises(tpuinput.ShapeError, match=r'"seen.item" has shape \(2,\).*list for each'):
        parse(TWO | {"seen.item": ["", "3|4|5"]})
