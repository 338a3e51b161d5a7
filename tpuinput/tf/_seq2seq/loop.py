"""The loop that runs a recurrent cell on a helper's inputs."""

import inspect
import reprlib
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tpuinput._spec.checks import whole_number
from tpuinput._spec.errors import ShapeError, SpecError
from tpuinput.tf._assertions import plain_python
from tpuinput.tf._seq2seq.next_inputs import Helper, TensorLike, TensorNest, where_rows


class Decoded(NamedTuple):
    """What `decode` returns. Past a row's length, its outputs and samples are zeros."""

    outputs: TensorNest  # [batch, maximum_iterations, ...], after the output layer.
    sample_ids: tf.Tensor  # [batch, maximum_iterations, *sample_ids_shape].
    state: TensorNest  # Each row's state after its last step.
    lengths: tf.Tensor  # int32 [batch]: the steps that each row took, including its last.


class _LoopVariables(NamedTuple):
    time: tf.Tensor
    finished: tf.Tensor
    inputs: TensorNest
    state: TensorNest
    lengths: tf.Tensor
    arrays: Any = ()  # A nest of `TensorArray` for `(outputs, sample_ids)`, made by the first step.


@plain_python
def decode(
    cell: Any,
    helper: Helper,
    initial_state: Any = None,
    *,
    maximum_iterations: int | None = None,
    output_layer: Callable[[TensorNest], TensorNest] | None = None,
    time_major: bool = False,
    training: bool | None = None,
) -> Decoded:
    """Runs a recurrent cell step by step, until every row has finished.

    All shapes are static, so XLA can compile the loop. Gradients flow through it.

    Args:
        cell: A Keras 3 or tf-keras cell, such as `GRUCell`. An unbuilt cell is built from
            `helper.input_shape`. Or any function from `(inputs, state)` to `(outputs, state)`.
        helper: The `Helper` that gives each step's inputs and samples.
        initial_state: The cell's first state. None means the cell's default, which is zeros. A
            plain function has no default.
        maximum_iterations: The most steps to take, and the length of the results' time axis. The
            default is the number of steps in a `TrainingHelper`'s inputs. Other helpers need it.
        output_layer: A function applied to the cell's outputs before sampling, such as a `Dense`
            layer that gives logits.
        time_major: Whether the results are `[time, batch, ...]` and not `[batch, time, ...]`.
        training: The `training` argument for the cell. None passes no such argument.

    Returns:
        A named tuple with these fields:

        - `outputs`: `[batch, maximum_iterations, ...]`, after `output_layer`.
        - `sample_ids`: `[batch, maximum_iterations, *helper.sample_ids_shape]`.
        - `state`: each row's state after its last step.
        - `lengths`: int32 `[batch]`, each row's steps, including the one that finished it.

        Past a row's length, its outputs and sample ids are zeros.

    Raises:
        SpecError: `maximum_iterations` or `initial_state` is needed and missing.
        ShapeError: The helper gives something other than the shapes and types it declared.

    Example:
        >>> import tensorflow as tf
        >>> from tpuinput.tf import seq2seq
        >>> def add_up(inputs, state):
        ...     return state + inputs, state + inputs
        >>> helper = seq2seq.TrainingHelper(tf.ones([2, 3, 1]), sequence_length=[3, 2])
        >>> result = seq2seq.decode(add_up, helper, initial_state=tf.zeros([2, 1]))
        >>> result.outputs[..., 0].numpy().tolist(), result.lengths.numpy().tolist()
        ([[1.0, 2.0, 3.0], [1.0, 2.0, 0.0]], [3, 2])
    """
    if not isinstance(helper, Helper):
        raise SpecError(f"helper must be a Helper, not {reprlib.repr(helper)}.")
    steps = helper._static_steps if maximum_iterations is None else maximum_iterations  # noqa: SLF001
    if steps is None:
        raise SpecError("decode needs maximum_iterations: it is the static length of the results.")
    steps = whole_number("maximum_iterations", steps)
    finished, inputs = helper.initialize()
    batch_size = helper.batch_size
    rows = tf.TensorShape([tf.get_static_value(batch_size)])
    finished = _conform("finished", finished, tf.TensorSpec(rows, tf.bool))
    _build(cell, rows, helper.input_shape)
    state = _initial_state(cell, batch_size) if initial_state is None else initial_state
    state = tf.nest.map_structure(tf.convert_to_tensor, state)
    options = {} if training is None else {"training": training}
    sample_spec = tf.TensorSpec(rows.concatenate(helper.sample_ids_shape), helper.sample_ids_dtype)

    def step(before: _LoopVariables) -> _LoopVariables:
        time, finished, inputs, state, lengths, arrays = before
        outputs, new_state = cell(inputs, state, **options)
        outputs = outputs if output_layer is None else output_layer(outputs)
        sample_ids = _conform("sample_ids", helper.sample(time, outputs, new_state), sample_spec)
        ends, new_inputs, new_state = helper.next_inputs(time, outputs, new_state, sample_ids)
        ends = _conform("finished", ends, tf.TensorSpec(rows, tf.bool))

        def unless_finished(old: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
            # A state with no batch axis, such as a counter, belongs to no row.
            per_row = new.shape.rank and new.shape[:1].is_compatible_with(rows)
            return where_rows(finished, old, new) if per_row else new

        emitted = tf.nest.map_structure(
            lambda new: unless_finished(tf.zeros_like(new), new), (outputs, sample_ids)
        )
        new_state = tf.nest.map_structure(unless_finished, state, _like("state", new_state, state))
        new_inputs = _like("next inputs", new_inputs, inputs)
        lengths += tf.cast(~finished, tf.int32)
        arrays = arrays or tf.nest.map_structure(
            lambda first: tf.TensorArray(first.dtype, steps, element_shape=first.shape), emitted
        )
        arrays = tf.nest.map_structure(lambda array, new: array.write(time, new), arrays, emitted)
        return _LoopVariables(time + 1, finished | ends, new_inputs, new_state, lengths, arrays)

    # The first step runs outside the loop: it shows the outputs' shapes, and lets layers make
    # their variables.
    lengths = tf.zeros_like(finished, tf.int32)
    last = step(_LoopVariables(tf.constant(0), finished, inputs, state, lengths))
    if steps > 1:
        (last,) = tf.while_loop(
            lambda before: (before.time < steps) & ~tf.reduce_all(before.finished),
            lambda before: [step(before)],
            [last],
            maximum_iterations=steps - 1,
        )
    outputs, sample_ids = tf.nest.map_structure(lambda a: _stack(a, steps, time_major), last.arrays)
    return Decoded(outputs, sample_ids, last.state, last.lengths)


def _build(cell: Any, rows: tf.TensorShape, input_shape: Any) -> None:
    if getattr(cell, "built", True):
        return
    # Tuples, since Keras 3 takes no TensorShape.
    shapes = tf.nest.map_structure(lambda shape: tuple(rows.concatenate(shape)), input_shape)
    with tf.init_scope(), tf.name_scope(cell.name):
        cell.build(shapes)
    cell.built = True


def _initial_state(cell: Any, batch_size: int | tf.Tensor) -> TensorNest:
    if hasattr(cell, "get_initial_state"):
        # tf-keras wants to be told the type, and Keras 3 refuses to be.
        takes_dtype = "dtype" in inspect.signature(cell.get_initial_state).parameters
        options = {"dtype": cell.compute_dtype} if takes_dtype else {}
        return cell.get_initial_state(batch_size=batch_size, **options)
    if not hasattr(cell, "state_size"):
        raise SpecError("decode needs initial_state, since the cell has no state_size.")
    dtype = getattr(cell, "compute_dtype", tf.float32)
    return tf.nest.map_structure(
        lambda size: tf.zeros([batch_size, *tf.TensorShape(size)], dtype), cell.state_size
    )


def _conform(name: str, value: TensorLike, spec: tf.TensorSpec) -> tf.Tensor:
    tensor = tf.convert_to_tensor(value, dtype_hint=spec.dtype)
    if not spec.is_compatible_with(tensor):
        raise ShapeError(
            f"{name} must be {spec.dtype.name} of shape {spec.shape} at every step, but is "
            f"{tensor.dtype.name} of shape {tensor.shape}."
        )
    return tf.ensure_shape(tensor, spec.shape)


def _like(name: str, new: TensorNest, old: TensorNest) -> TensorNest:
    """Returns `new` in the structure and static shapes of `old`, as a loop needs."""
    # Keras cells return a lone state in a list or bare, whichever way they were given it.
    values, before = tf.nest.flatten(new), tf.nest.flatten(old)
    if len(values) != len(before):
        raise ShapeError(f"{name} had {len(before)} tensors at first, and now has {len(values)}.")
    specs = map(tf.type_spec_from_value, before)
    checked = [_conform(name, value, spec) for value, spec in zip(values, specs, strict=True)]
    return tf.nest.pack_sequence_as(old, checked)


def _stack(array: tf.TensorArray, steps: int, time_major: bool) -> tf.Tensor:
    stacked = tf.ensure_shape(array.stack(), [steps, *array.element_shape])  # Gaps are zeros.
    return stacked if time_major else tf.transpose(stacked, [1, 0, *range(2, stacked.shape.rank)])
