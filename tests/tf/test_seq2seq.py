import keras
import numpy as np
import pytest
import tensorflow as tf

from tests import tf_devices  # noqa: F401
from tpuinput import BatchError, Error, ShapeError, SpecError
from tpuinput.tf.seq2seq import (
    CustomHelper,
    GreedyEmbeddingHelper,
    InferenceHelper,
    TrainingHelper,
    decode,
)

MODES = {"eager": lambda f: f, "graph": tf.function, "xla": tf.function(jit_compile=True)}
RNG = np.random.default_rng(0)
INPUTS = RNG.normal(size=(3, 5, 4)).astype(np.float32)
TABLE = RNG.normal(size=(6, 4)).astype(np.float32)


def plain_loop(cell, first_input, next_input, steps, project=lambda x: x):
    """Decodes one row in Python. `next_input(time, id)` gives None when the row has finished."""
    outputs, inputs = [], first_input
    state = [tf.zeros([1, size]) for size in tf.nest.flatten(cell.state_size)]
    while inputs is not None and len(outputs) < steps:
        output, state = cell(tf.constant(inputs[None]), state)
        outputs.append(project(output).numpy()[0])
        inputs = next_input(len(outputs), outputs[-1].argmax())
    return outputs, tf.nest.flatten(state)


def assert_row(result, row, outputs, state):
    length = len(outputs)
    assert result.lengths[row] == length
    np.testing.assert_allclose(
        result.outputs[row, :length], np.reshape(outputs, (-1, result.outputs.shape[2])), atol=1e-5
    )
    assert result.sample_ids[row, :length].numpy().tolist() == [o.argmax() for o in outputs]
    assert not result.outputs[row, length:].numpy().any()
    assert not result.sample_ids[row, length:].numpy().any()
    for got, want in zip(tf.nest.flatten(result.state), state, strict=True):
        np.testing.assert_allclose(got[row], want[0], atol=1e-5)


@pytest.mark.parametrize(
    ("library", "kind", "mode"),
    [
        ("keras", "LSTMCell", "eager"),
        ("keras", "GRUCell", "graph"),
        ("keras", "LSTMCell", "xla"),
        ("tf_keras", "GRUCell", "xla"),
        ("tf_keras", "LSTMCell", "graph"),
    ],
)
def test_training_equals_a_plain_loop(library, kind, mode):
    cell, lengths = getattr(pytest.importorskip(library).layers, kind)(7), [4, 0, 2]
    run = MODES[mode](lambda x, n: decode(cell, TrainingHelper(x, n)))
    result = run(tf.constant(INPUTS), tf.constant(lengths))
    assert result.outputs.shape == [3, 5, 7]
    for row, (inputs, n) in enumerate(zip(INPUTS, lengths, strict=True)):
        feed = [*inputs[:n], None]
        assert_row(result, row, *plain_loop(cell, feed[0], lambda t, _, feed=feed: feed[t], 5))


@pytest.mark.parametrize(
    ("mode", "starts"),
    [("eager", [1]), ("eager", [0, 1, 2, 3, 4]), ("graph", [0, 1, 2, 3, 4]), ("xla", [1])],
)
def test_greedy_equals_a_plain_loop_with_static_shapes(mode, starts):
    keras.utils.set_random_seed(4)
    cell, logits, shapes = keras.layers.GRUCell(8), keras.layers.Dense(6), set()

    def embed(ids):
        shapes.add(tuple(ids.shape))
        return tf.gather(TABLE, ids)

    def run(tokens, end):
        helper = GreedyEmbeddingHelper(embed if len(starts) == 1 else TABLE, tokens, end)
        result = decode(cell, helper, maximum_iterations=7, output_layer=logits)
        assert result.sample_ids.shape == [len(starts), 7]
        return result

    run = MODES[mode](run)
    endless = run(tf.constant(starts), tf.constant(-1))
    end = endless.sample_ids[0, 2]
    result = run(tf.constant(starts), end)
    assert endless.lengths[0] == 7 and result.lengths[0] <= 3
    assert shapes <= {(1,)}
    for row, start in enumerate(starts):
        expected = plain_loop(
            cell, TABLE[start], lambda _, i: None if i == end else TABLE[i], 7, logits
        )
        assert_row(result, row, *expected)


@pytest.mark.parametrize("mode", ["eager", "xla"])
def test_gradients_equal_those_of_keras_rnn(mode):
    cell, inputs = keras.layers.GRUCell(3), tf.constant(INPUTS)
    layer, mask = keras.layers.RNN(cell, return_sequences=True), tf.sequence_mask([4, 1, 2], 5)
    layer.build(INPUTS.shape)

    def gradients(forward):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            loss = tf.reduce_sum(forward() ** 2)
        found = tape.gradient(loss, [inputs, *cell.trainable_variables])
        return list(map(tf.convert_to_tensor, found))

    want = gradients(lambda: layer(inputs) * tf.cast(mask, tf.float32)[..., None])
    ours = MODES[mode](
        lambda: gradients(lambda: decode(cell, TrainingHelper(inputs, [4, 1, 2]))[0])
    )
    for got, expected in zip(ours(), want, strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5)


def add_up(inputs, state):
    total = state + tf.add_n(tf.nest.flatten(inputs))
    return total, total


def test_training_helper_with_a_time_major_nest():
    steps = INPUTS.swapaxes(0, 1)
    helper = TrainingHelper({"a": steps, "b": (steps,)}, [5, 1, 0], time_major=True)
    assert (helper.batch_size, helper.input_shape) == (3, {"a": [4], "b": ([4],)})
    assert (helper.sample_ids_shape, helper.sample_ids_dtype) == ([], tf.int32)
    assert helper.inputs["a"].shape == [5, 3, 4]
    assert helper.sequence_length.numpy().tolist() == [5, 1, 0]
    assert helper.initialize()[0].numpy().tolist() == [False, False, True]
    finished, inputs, state = helper.next_inputs(4, None, "state", None)
    assert finished.numpy().all() and not inputs["a"].numpy().any() and state == "state"
    result = decode(add_up, helper, tf.zeros([3, 4]), time_major=True)
    np.testing.assert_allclose(result.outputs[:, 0], 2 * INPUTS[0].cumsum(0), atol=1e-5)


def test_an_unknown_batch_size():
    @tf.function(input_signature=[tf.TensorSpec([None, 5, 4]), tf.TensorSpec([None], tf.int64)])
    def run(inputs, lengths):
        return decode(add_up, TrainingHelper(inputs, lengths), tf.zeros_like(inputs[:, 0]))

    result = run(INPUTS, [2, 1, 2])
    assert result.outputs.shape == [3, 5, 4]
    np.testing.assert_allclose(result.state[0], INPUTS[0, :2].sum(0), atol=1e-6)
    with pytest.raises(tf.errors.InvalidArgumentError, match="sequence_length has a value outside"):
        run(INPUTS, [2, 6, 2])


@pytest.mark.parametrize("mode", MODES)
def test_inference_helper_feeds_its_samples_back(mode):
    def run():
        helper = InferenceHelper(
            lambda x: x, [1], tf.float32, [[1.0], [4.0]], lambda x: x[:, 0] >= 8
        )
        assert (helper.batch_size, helper.input_shape) == (2, [1])
        return decode(add_up, helper, tf.zeros([2, 1]), maximum_iterations=5)

    assert MODES[mode](run)().sample_ids[..., 0].numpy().tolist() == [
        [1, 2, 4, 8, 0],
        [4, 8, 0, 0, 0],
    ]


def custom(sample=lambda time, outputs, state: tf.fill([2], time), width=3):
    return CustomHelper(
        lambda: ([False, False], tf.ones([2, 3])),
        sample,
        lambda time, outputs, state, ids: (ids >= [1, 2], tf.ones([2, width]), state),
    )


def test_custom_helper_learns_its_shapes():
    helper = custom()
    for name in ("batch_size", "input_shape"):
        with pytest.raises(Error, match=rf"learns its {name} in initialize\(\)"):
            getattr(helper, name)
    cell = keras.layers.SimpleRNNCell(2)
    result = decode(cell, helper, maximum_iterations=4)
    assert (helper.batch_size, helper.input_shape, cell.kernel.shape) == (2, [3], (3, 2))
    assert result.sample_ids.numpy().tolist() == [[0, 1, 0, 0], [0, 1, 2, 0]]
    assert decode(cell, helper, maximum_iterations=1).lengths.numpy().tolist() == [1, 1]


def test_greedy_reads_the_table_as_it_is_at_each_decoding():
    table = tf.Variable(TABLE)
    helper = GreedyEmbeddingHelper(table, [2], 0)
    table.assign(TABLE + 1)
    np.testing.assert_array_equal(helper.initialize()[1], TABLE[2:3] + 1)


def test_under_xla_a_bad_length_gives_nan():
    run = MODES["xla"](lambda n: decode(add_up, TrainingHelper(INPUTS, n), tf.zeros([3, 4])))
    outputs = run(tf.constant([6, 5, -1])).outputs.numpy()
    assert np.isnan(outputs[[0, 2]]).all()
    np.testing.assert_allclose(outputs[1], INPUTS[1].cumsum(0), atol=1e-5)


def test_under_xla_a_bad_start_token_gives_nan_and_no_tokens():
    @MODES["xla"]
    def run(tokens):
        helper = GreedyEmbeddingHelper(TABLE, tokens, end_token=5)
        return decode(add_up, helper, tf.zeros([3, 4]), maximum_iterations=2)

    result = run(tf.constant([6, 2, -1]))
    assert result.sample_ids[:, 0].numpy().tolist() == [-1, TABLE[2].argmax(), -1]
    assert result.lengths.numpy().tolist() == [1, 2, 1]
    assert np.isnan(result.outputs[:, 0]).all(axis=1).tolist() == [True, False, True]


def run_custom(**options):
    return decode(add_up, custom(**options), tf.zeros([2, 3]), maximum_iterations=2)


def too_many_logits():
    helper = GreedyEmbeddingHelper(TABLE[:3], [0], 1)
    return decode(add_up, helper, tf.zeros([1, 4]), maximum_iterations=2)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: TrainingHelper(INPUTS, [1, 6, 1]), BatchError, "row 1: 6 is outside 0 to 5"),
        (lambda: TrainingHelper(INPUTS, [1, 1]), ShapeError, '2 rows but "inputs" has 3'),
        (lambda: TrainingHelper(INPUTS, [1.0] * 3), BatchError, "integer"),
        (lambda: TrainingHelper(INPUTS[0, 0], [1]), ShapeError, "batch and time axes"),
        (lambda: TrainingHelper((INPUTS, INPUTS[:, :2]), [1] * 3), ShapeError, "number of steps"),
        (lambda: TrainingHelper(tf.ragged.constant([[1]]), [1]), ShapeError, "must be dense"),
        (lambda: GreedyEmbeddingHelper(TABLE, 0, 1), ShapeError, "start_tokens must be a vector"),
        (lambda: GreedyEmbeddingHelper(TABLE, [0], [1]), ShapeError, "end_token must be a scalar"),
        (lambda: GreedyEmbeddingHelper(TABLE, [6], 1), BatchError, "6 is outside 0 to 5"),
        (lambda: CustomHelper(None, len, len), SpecError, "initialize_fn must be a function"),
        (lambda: decode(add_up, custom()), SpecError, "needs maximum_iterations"),
        (lambda: decode(add_up, custom(), maximum_iterations=1), SpecError, "initial_state"),
        (lambda: run_custom(width=4), ShapeError, r"next inputs must be float32 of shape \(2, 3\)"),
        (lambda: run_custom(sample=lambda *_: tf.zeros([2])), ShapeError, "must be int32"),
        (too_many_logits, ShapeError, "4 logits but the embedding has 3 rows"),
    ],
)
def test_refusals(call, error, words):
    with pytest.raises(error, match=words):
        call()
