"""Helpers that choose a decoder's next input."""

import abc
import reprlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import tensorflow as tf
from numpy.typing import DTypeLike

from tpuinput._batch.forms import is_python_rows
from tpuinput._spec import nest
from tpuinput._spec.errors import BatchError, Error, ShapeError, SpecError
from tpuinput.tf._assertions import check, first_true
from tpuinput.tf._elements import static_rows

TensorLike: TypeAlias = tf.types.experimental.TensorLike
TensorNest: TypeAlias = tf.Tensor | Sequence["TensorNest"] | Mapping[str, "TensorNest"]
NextInputs: TypeAlias = tuple[tf.Tensor, TensorNest, TensorNest]  # (finished, inputs, state)

where_rows = tf.compat.v1.where  # Unlike `tf.where`, it takes one flag for each row.


class Helper(abc.ABC):
    """The base class of helpers, which tell `decode` what the cell gets at each step.

    To write your own, subclass it and define all seven members, or give `CustomHelper` three
    functions. `decode` calls `initialize` once. After each step of the cell, it calls `sample` and
    then `next_inputs`.

    Example:
        >>> import tensorflow as tf
        >>> from tpuinput.tf import seq2seq
        >>> helper = seq2seq.TrainingHelper([[[1.0], [2.0]]], sequence_length=[2])
        >>> isinstance(helper, seq2seq.Helper)
        True
        >>> finished, inputs = helper.initialize()
        >>> ids = helper.sample(0, outputs=tf.constant([[0.1, 0.9]]), state=())
        >>> finished, inputs, state = helper.next_inputs(0, None, (), ids)
        >>> ids.numpy().tolist(), finished.numpy().tolist(), inputs.numpy().tolist()
        ([1], [False], [[2.0]])
    """

    _static_steps: int | None = None  # The most steps that it can take, if it knows that.

    @property
    @abc.abstractmethod
    def batch_size(self) -> int | tf.Tensor:
        """The number of rows: an int if it is static, and otherwise a scalar tensor."""

    @property
    @abc.abstractmethod
    def input_shape(self) -> Any:
        """The `TensorShape` of one step's input, with no batch or time axis; or a nest of them."""

    @property
    @abc.abstractmethod
    def sample_ids_shape(self) -> tf.TensorShape:
        """The `TensorShape` of one row's sample."""

    @property
    @abc.abstractmethod
    def sample_ids_dtype(self) -> tf.DType:
        """The type of a sample."""

    @abc.abstractmethod
    def initialize(self) -> tuple[tf.Tensor, TensorNest]:
        """Starts a decoding.

        Returns:
            `(finished, inputs)`: bool `[batch]`, True for rows that need no step, and the first
            step's inputs.
        """

    @abc.abstractmethod
    def sample(self, time: tf.Tensor, outputs: TensorNest, state: TensorNest) -> tf.Tensor:
        """Chooses each row's sample from a step's outputs.

        Args:
            time: The step that just ran, counted from 0.
            outputs: That step's outputs, after any output layer.
            state: The cell's state after that step.

        Returns:
            The sample ids, of shape `[batch, *sample_ids_shape]` and type `sample_ids_dtype`.
        """

    @abc.abstractmethod
    def next_inputs(
        self, time: tf.Tensor, outputs: TensorNest, state: TensorNest, sample_ids: tf.Tensor
    ) -> NextInputs:
        """Chooses the inputs of the next step.

        Args:
            time: The step that just ran, counted from 0.
            outputs: That step's outputs, after any output layer.
            state: The cell's state after that step.
            sample_ids: What `sample` returned for that step.

        Returns:
            `(finished, inputs, state)`: bool `[batch]`, True for rows that need no more steps, and
            the next step's inputs and state.
        """


class _BaseHelper(Helper):
    """A helper whose shapes follow from its first inputs."""

    _start_inputs: TensorNest | None = None
    sample_ids_shape: tf.TensorShape = tf.TensorShape([])
    sample_ids_dtype: tf.DType = tf.int32

    @property
    def batch_size(self) -> int | tf.Tensor:
        tensors = tf.nest.flatten(self._first("batch_size"))
        static = (tensor.shape[0] for tensor in tensors if tensor.shape[0] is not None)
        size = next(static, None)
        return tf.shape(tensors[0])[0] if size is None else size

    @property
    def input_shape(self) -> Any:
        return tf.nest.map_structure(lambda tensor: tensor.shape[1:], self._first("input_shape"))

    def initialize(self) -> tuple[tf.Tensor, TensorNest]:
        return tf.zeros([self.batch_size], tf.bool), self._start_inputs

    def sample(self, time: tf.Tensor, outputs: TensorNest, state: TensorNest) -> tf.Tensor:
        if not tf.is_tensor(outputs) and tf.nest.is_nested(outputs):
            raise ShapeError(
                f"{type(self).__name__} samples the largest of one tensor of logits, but the "
                f"outputs are a {type(outputs).__name__}. Pick one in an output_layer."
            )
        return tf.argmax(outputs, axis=-1, output_type=tf.int32)

    def _first(self, wanted: str) -> TensorNest:
        if self._start_inputs is None:
            raise Error(
                f"{type(self).__name__} learns its {wanted} in initialize(). Call that first."
            )
        return self._start_inputs


class TrainingHelper(_BaseHelper):
    """Feeds the true sequence to the decoder, whatever it outputs (teacher forcing).

    A row finishes at its `sequence_length`. The samples are the argmax of the outputs.

    Args:
        inputs: A dense tensor `[batch, time, ...]`, or a nest of them.
        sequence_length: The number of steps in each row, from 0 to `time`. Past its end, a row
            reads zeros.
        time_major: Whether the inputs are `[time, batch, ...]`.

    Attributes:
        inputs: The inputs as tensors, in the layout that they were given in.
        sequence_length: The number of steps in each row, as int32 `[batch]`.

    Raises:
        ShapeError: The inputs are not dense, or differ in their rows or steps.
        BatchError: A length is not an integer from 0 to `time`. In a `tf.function`, a length
            outside that range raises `tf.errors.InvalidArgumentError`. XLA cannot raise, so under
            `jit_compile=True` that row's float inputs are NaN at every step.

    Example:
        >>> import tensorflow as tf
        >>> from tpuinput.tf import seq2seq
        >>> helper = seq2seq.TrainingHelper(tf.ones([2, 5, 16]), sequence_length=[5, 3])
        >>> helper.batch_size, helper.input_shape
        (2, TensorShape([16]))
    """

    def __init__(self, inputs: Any, sequence_length: TensorLike, time_major: bool = False) -> None:
        self.inputs = _tensors("inputs", inputs, rank=2)
        structure, tensors = nest.flatten({"inputs": self.inputs})
        lengths = _integers("sequence_length", sequence_length, rank=1)
        self._time_axis = 0 if time_major else 1
        rows = [tf.TensorSpec([tensor.shape[1 - self._time_axis]]) for tensor in tensors]
        known = static_rows(["sequence_length", *structure.paths], [lengths, *rows])
        times = {p: t.shape[self._time_axis] for p, t in zip(structure.paths, tensors, strict=True)}
        if len(set(times.values()) - {None}) > 1 or 0 in times.values():
            raise ShapeError(
                f"The inputs must have one number of steps, above 0, but have {times}."
            )
        self._static_steps = next((size for size in times.values() if size), None)
        self._steps = self._static_steps or tf.shape(tensors[0])[self._time_axis]
        meaning = "the steps of the inputs"
        lengths, self._invalid = _within("sequence_length", lengths, self._steps, meaning)
        lengths = tf.where(self._invalid, tf.cast(self._steps, tf.int64), lengths)
        self.sequence_length = tf.ensure_shape(tf.cast(lengths, tf.int32), [known and known[1]])
        self._start_inputs = self._read(0)

    def initialize(self) -> tuple[tf.Tensor, TensorNest]:
        """Returns `(finished, inputs)` for the first step. A row of length 0 is finished."""
        return self.sequence_length <= 0, self._start_inputs

    def next_inputs(
        self, time: tf.Tensor, outputs: TensorNest, state: TensorNest, sample_ids: tf.Tensor
    ) -> NextInputs:
        """Returns `(finished, inputs, state)`, with the true inputs of the step after `time`."""
        after = tf.cast(time, tf.int32) + 1
        return self.sequence_length <= after, self._read(after), state

    def _read(self, time: int | tf.Tensor) -> TensorNest:
        def read(tensor: tf.Tensor) -> tf.Tensor:
            step = tf.gather(tensor, tf.minimum(time, self._steps - 1), axis=self._time_axis)
            step = tf.ensure_shape(step, [self.sequence_length.shape[0], *tensor.shape[2:]])
            step = where_rows(time < self.sequence_length, step, tf.zeros_like(step))
            return _nan_rows(self._invalid, step)

        return tf.nest.map_structure(read, self.inputs)


class GreedyEmbeddingHelper(_BaseHelper):
    """Feeds back the embedding of the token with the largest logit (greedy decoding).

    Args:
        embedding: A table `[vocabulary_size, dim]`, or a function from ids `[batch]` to inputs.
        start_tokens: Each row's first token, as integers `[batch]`.
        end_token: The token that finishes a row, as one integer.

    Raises:
        ShapeError: An argument has the wrong rank. `decode` also raises it if there are more logits
            than the table has rows.
        BatchError: A start token is outside the table. In a `tf.function`, that raises
            `tf.errors.InvalidArgumentError`. XLA cannot raise, so under `jit_compile=True` that row
            takes one step, with NaN inputs and the sample id -1.

    Example:
        >>> import tensorflow as tf
        >>> from tpuinput.tf import seq2seq
        >>> table = tf.one_hot([1, 2, 3, 0], 4)  # Token i predicts token i + 1.
        >>> helper = seq2seq.GreedyEmbeddingHelper(table, start_tokens=[0, 1], end_token=3)
        >>> result = seq2seq.decode(lambda x, state: (x, state), helper, (), maximum_iterations=4)
        >>> result.sample_ids.numpy().tolist()
        [[1, 2, 3, 0], [2, 3, 0, 0]]
    """

    def __init__(
        self,
        embedding: TensorLike | tf.Variable | Callable[[tf.Tensor], TensorNest],
        start_tokens: TensorLike,
        end_token: TensorLike,
    ) -> None:
        start_tokens = _integers("start_tokens", start_tokens, rank=1)
        self._end_token = tf.cast(_integers("end_token", end_token, rank=0), tf.int64)
        self._table_rows: int | None = None
        if callable(embedding):
            self._embed = embedding
        else:
            is_variable = isinstance(embedding, tf.Variable)
            table = embedding if is_variable else tf.convert_to_tensor(embedding)
            if table.shape.rank is None or table.shape.rank < 2:
                raise ShapeError(f"embedding must be [vocabulary_size, dim], not {table.shape}.")
            self._table_rows = table.shape[0]
            self._embed = lambda ids: tf.gather(table, ids)
        last = 2**31 - 1 if self._table_rows is None else self._table_rows - 1
        meaning = "the last id of the embedding"
        start_tokens, self._invalid = _within("start_tokens", start_tokens, last, meaning)
        self._start_tokens = tf.cast(start_tokens, tf.int32)
        self.initialize()

    def initialize(self) -> tuple[tf.Tensor, TensorNest]:
        """Returns `(finished, inputs)` for the first step, from the current embedding."""
        inputs = _tensors("embedding(start_tokens)", self._embed(self._start_tokens))
        self._start_inputs = tf.nest.map_structure(partial(_nan_rows, self._invalid), inputs)
        return super().initialize()

    def sample(self, time: tf.Tensor, outputs: TensorNest, state: TensorNest) -> tf.Tensor:
        """Returns the index of each row's largest logit."""
        ids = super().sample(time, outputs, state)
        logits = tf.convert_to_tensor(outputs).shape[-1]
        # Under XLA, an id outside the table would be silently clamped.
        if logits and self._table_rows and logits > self._table_rows:
            raise ShapeError(
                f"The outputs have {logits} logits but the embedding has {self._table_rows} rows. "
                f"Give decode an output_layer of {self._table_rows} units."
            )
        return tf.where(self._invalid, -1, ids)

    def next_inputs(
        self, time: tf.Tensor, outputs: TensorNest, state: TensorNest, sample_ids: tf.Tensor
    ) -> NextInputs:
        """Returns `(finished, inputs, state)`, with the embeddings of `sample_ids`."""
        finished = self._invalid | (tf.cast(sample_ids, tf.int64) == self._end_token)
        return finished, self._embed(sample_ids), state


class InferenceHelper(_BaseHelper):
    """Feeds back samples of any shape and type.

    Args:
        sample_fn: A function from a step's outputs to its samples.
        sample_shape: The shape of one row's sample.
        sample_dtype: The type of a sample.
        start_inputs: The first inputs, `[batch, ...]`, or a nest of them.
        end_fn: A function from samples to bool `[batch]`, True where a row finishes.
        next_inputs_fn: A function from samples to the next inputs. None feeds back the samples.

    Raises:
        SpecError: One of the functions is not callable.
        ShapeError: `start_inputs` is not dense, or has no batch axis.

    Example:
        >>> import tensorflow as tf
        >>> from tpuinput.tf import seq2seq
        >>> helper = seq2seq.InferenceHelper(
        ...     tf.identity, [], tf.int32, start_inputs=[1, 4], end_fn=lambda sample: sample >= 8
        ... )
        >>> result = seq2seq.decode(lambda x, s: (2 * x, s), helper, (), maximum_iterations=4)
        >>> result.sample_ids.numpy().tolist()
        [[2, 4, 8, 0], [8, 0, 0, 0]]
    """

    def __init__(
        self,
        sample_fn: Callable[[TensorNest], tf.Tensor],
        sample_shape: tf.TensorShape | Sequence[int],
        sample_dtype: tf.DType | DTypeLike,
        start_inputs: Any,
        end_fn: Callable[[tf.Tensor], tf.Tensor],
        next_inputs_fn: Callable[[tf.Tensor], TensorNest] | None = None,
    ) -> None:
        self._sample_fn, self._end_fn = sample_fn, end_fn
        self._next_inputs_fn = tf.identity if next_inputs_fn is None else next_inputs_fn
        _check_functions(sample_fn=sample_fn, end_fn=end_fn, next_inputs_fn=self._next_inputs_fn)
        self.sample_ids_shape = tf.TensorShape(sample_shape)
        self.sample_ids_dtype = tf.as_dtype(sample_dtype)
        self._start_inputs = _tensors("start_inputs", start_inputs)

    def sample(self, time: tf.Tensor, outputs: TensorNest, state: TensorNest) -> tf.Tensor:
        """Returns `sample_fn(outputs)`."""
        return self._sample_fn(outputs)

    def next_inputs(
        self, time: tf.Tensor, outputs: TensorNest, state: TensorNest, sample_ids: tf.Tensor
    ) -> NextInputs:
        """Returns `(finished, inputs, state)`, from `end_fn` and `next_inputs_fn`."""
        return self._end_fn(sample_ids), self._next_inputs_fn(sample_ids), state


class CustomHelper(_BaseHelper):
    """A helper made of three functions.

    It learns `batch_size` and `input_shape` in `initialize()`, and raises if you read them earlier.

    Args:
        initialize_fn: A function with no arguments that returns the first `(finished, inputs)`.
        sample_fn: A function from `(time, outputs, state)` to sample ids.
        next_inputs_fn: A function from `(time, outputs, state, sample_ids)` to
            `(finished, inputs, state)`.
        sample_ids_shape: The shape of one row's sample. None means a scalar.
        sample_ids_dtype: The type of a sample. None means int32.

    Raises:
        SpecError: One of the functions is not callable.

    Example:
        >>> import tensorflow as tf
        >>> from tpuinput.tf import seq2seq
        >>> helper = seq2seq.CustomHelper(
        ...     lambda: ([False], tf.constant([3])),
        ...     lambda time, outputs, state: outputs,
        ...     lambda time, outputs, state, ids: (ids == 1, ids, state),
        ... )
        >>> result = seq2seq.decode(lambda x, s: (x - 1, s), helper, (), maximum_iterations=3)
        >>> result.sample_ids.numpy().tolist()
        [[2, 1, 0]]
    """

    def __init__(
        self,
        initialize_fn: Callable[[], tuple[TensorLike, Any]],
        sample_fn: Callable[[tf.Tensor, TensorNest, TensorNest], tf.Tensor],
        next_inputs_fn: Callable[[tf.Tensor, TensorNest, TensorNest, tf.Tensor], NextInputs],
        sample_ids_shape: tf.TensorShape | Sequence[int] | None = None,
        sample_ids_dtype: tf.DType | DTypeLike | None = None,
    ) -> None:
        _check_functions(
            initialize_fn=initialize_fn, sample_fn=sample_fn, next_inputs_fn=next_inputs_fn
        )
        self._initialize_fn, self._sample_fn = initialize_fn, sample_fn
        self._next_inputs_fn = next_inputs_fn
        self.sample_ids_shape = tf.TensorShape([] if sample_ids_shape is None else sample_ids_shape)
        self.sample_ids_dtype = tf.as_dtype(sample_ids_dtype or tf.int32)

    def initialize(self) -> tuple[tf.Tensor, TensorNest]:
        """Returns `initialize_fn()`, and learns the shapes from it."""
        finished, inputs = self._initialize_fn()
        self._start_inputs = _tensors("inputs", inputs)
        return tf.convert_to_tensor(finished), self._start_inputs

    def sample(self, time: tf.Tensor, outputs: TensorNest, state: TensorNest) -> tf.Tensor:
        """Returns `sample_fn(time, outputs, state)`."""
        return self._sample_fn(time, outputs, state)

    def next_inputs(
        self, time: tf.Tensor, outputs: TensorNest, state: TensorNest, sample_ids: tf.Tensor
    ) -> NextInputs:
        """Returns `next_inputs_fn(time, outputs, state, sample_ids)`."""
        return self._next_inputs_fn(time, outputs, state, sample_ids)


def _tensors(name: str, value: Any, rank: int = 1) -> TensorNest:
    structure, leaves = nest.flatten({name: value}, is_leaf=_is_numbers)
    if not leaves:
        raise ShapeError(f"{name} holds no tensors.")
    tensors = []
    for path, leaf in zip(structure.paths, leaves, strict=True):
        if isinstance(leaf, tf.RaggedTensor | tf.SparseTensor):
            raise ShapeError(f'"{path}" must be dense. Pad it: to_tensor() or tf.sparse.to_dense.')
        tensors.append(tf.convert_to_tensor(leaf))
        if (tensors[-1].shape.rank or 0) < rank:
            axes = "a batch axis" if rank == 1 else "batch and time axes"
            raise ShapeError(f'"{path}" has shape {tensors[-1].shape}, but needs {axes}.')
    if rank == 1:  # With a time axis, the rows may be on either axis.
        static_rows(structure.paths, tensors)
    return structure.unflatten(tensors)[name]


def _is_numbers(value: Any) -> bool:
    while isinstance(value, list) and value and not is_python_rows(value):
        value = value[0]
    return is_python_rows(value)


def _integers(name: str, value: TensorLike, rank: int) -> tf.Tensor:
    tensor = tf.convert_to_tensor(value)
    if not tensor.dtype.is_integer:
        raise BatchError(f"{name} must be of an integer type, not {tensor.dtype.name}.")
    if tensor.shape.rank not in (rank, None):
        expected = "a vector, one for each row" if rank else "a scalar"
        raise ShapeError(f"{name} must be {expected}, but has shape {tensor.shape}.")
    return tf.ensure_shape(tensor, [None] * rank)


def _within(
    name: str, values: tf.Tensor, most: int | tf.Tensor, meaning: str
) -> tuple[tf.Tensor, tf.Tensor]:
    """Refuses values outside 0 to `most`. Returns the values, and which rows are outside.

    XLA removes assertions, so the caller must also make those rows' results visibly invalid.
    """
    values = tf.cast(values, tf.int64)
    outside = (values < 0) | (values > tf.cast(most, tf.int64))

    if tf.executing_eagerly() and tf.reduce_any(outside):
        row = int(first_true(outside))
        raise BatchError(f"{name}, row {row}: {values[row]} is outside 0 to {most}, {meaning}.")
    # A fixed text, since XLA has no string ops to build a message with.
    inside = check(~tf.reduce_any(outside), f"{name} has a value outside 0 to {meaning}.")
    with tf.control_dependencies([inside]):
        return tf.identity(values), outside


def _nan_rows(rows: tf.Tensor, tensor: tf.Tensor) -> tf.Tensor:
    """Sets the marked rows of a float tensor to NaN."""
    if not tensor.dtype.is_floating:
        return tensor
    marked = where_rows(rows, tf.zeros_like(tensor) + float("nan"), tensor)
    return tf.ensure_shape(marked, tensor.shape)


def _check_functions(**functions: Callable[..., Any]) -> None:
    for name, function in functions.items():
        if not callable(function):
            raise SpecError(f"{name} must be a function, not {reprlib.repr(function)}.")
