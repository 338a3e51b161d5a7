"""Has Keras's own steps take our batches, and leave their padded rows out.

Keras has no way for a layer or a dataset to mask rows in every metric, or to shorten what `predict`
returns. So some methods of `Model` are wrapped. A wrapper does nothing unless the model holds our
layer and the data is ours: a batch, a step of `remainder="pad"`, or buffers for a functional model.
"""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from tpuinput._spec.errors import SpecError
from tpuinput.keras._shared import functional
from tpuinput.keras._shared.batches import inputs_of, is_batch, is_padded_step, rank_of
from tpuinput.keras._shared.version import KerasVersion

_OUTPUTS, _REAL = "tpuinput_outputs", "tpuinput_real_rows"
_INPUTS = "tpuinput_inputs"  # Of a batch that `parts_of` makes around any other input.


class _RunningStep(threading.local):
    batch: Mapping[str, Any] | None = None


_running = _RunningStep()


def running_batch() -> Mapping[str, Any] | None:
    """Returns the batch that Keras's step is working on."""
    return _running.batch


def real_rows() -> Any:
    """Returns the mask of that batch, or None."""
    return None if _running.batch is None else _running.batch["mask"]


def has_batch_rows(tensor: Any) -> bool:
    """Tells whether a step on our batch is running, and the tensor's first axis has its size."""
    if (rows := real_rows()) is None or not rank_of(tensor) or not rank_of(rows):
        return False
    return isinstance(rows.shape[0], int) and tensor.shape[0] == rows.shape[0]


def wraps_method(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replaces a class's method with a function of the method, the instance and the arguments."""

    def install(wrapper: Callable[..., Any]) -> None:
        method = getattr(owner, name)

        @functools.wraps(method)  # With Keras's name for the module, AutoGraph leaves it alone.
        def wrapped(*arguments: Any, **keywords: Any) -> Any:
            return wrapper(method, *arguments, **keywords)

        setattr(owner, name, wrapped)

    return install


def parts_of(keras: KerasVersion, model: Any, data: Any) -> tuple[Any, Any, Any] | None:
    """Returns a batch for `called_on`, its labels and its weights; or None for any other data."""
    data, mask = data if is_padded_step(data) else (data, None)
    parts: tuple[Any, ...] = (*data, None, None) if type(data) is tuple else (data, None, None)
    inputs, label, weights = parts[:3]
    if not is_batch(inputs):
        is_functional = keras.inputs_of(model) is not None
        if mask is None and not (is_functional and functional.holds_buffers(keras, inputs)):
            return None
        inputs = {_INPUTS: inputs, "mask": mask}
    # A model may create the layer in its `build`. Any other could not train on this batch.
    is_early = not model.built and label is None and "label" in inputs and keras.wants_labels(model)
    return (inputs, label, weights) if is_early or keras.layers_in(model) else None


def no_label() -> SpecError:
    """Returns the error for a batch that gives a compiled loss nothing to learn."""
    return SpecError("The model's loss needs a label. Set data.label in the config.")


def check_has_rows(values: Any, name: str) -> None:
    """Refuses a loss or a metric that gives one number for the whole batch."""
    if rank_of(values) == 0:
        raise SpecError(
            f'"{name}" gives one number for the whole batch, so padded rows would count in it. '
            "Return one for each row, as a mean over axis=-1 does."
        )


def refuse_means_of_whole_batches(mean_class: Any) -> None:
    """Applies `check_has_rows` to each function that is given as a metric."""

    @wraps_method(mean_class, "update_state")
    def _(method: Callable[..., Any], mean: Any, values: Any, sample_weight: Any = None) -> Any:
        if real_rows() is not None and rank_of(sample_weight):
            check_has_rows(values, mean.name)
        return method(mean, values, sample_weight)


def supervised(keras: KerasVersion, model: Any, parts: tuple[Any, Any, Any]) -> tuple[Any, ...]:
    """Returns `(batch, labels, weights)` for a step that has a loss."""
    batch, label, weights = parts
    is_compiled = keras.wants_labels(model)
    has_own_loss = type(model).compute_loss is not keras.model_class.compute_loss
    if label is None and _INPUTS not in batch and (is_compiled or has_own_loss):
        label = batch.get("label")
        weights = batch.get("sample_weight") if weights is None else weights
        if is_compiled and label is None:
            raise no_label()
        if is_compiled and keras.inputs_of(model) is None:
            batch = inputs_of(batch)
    if label is None or batch["mask"] is None:
        return batch, label, weights
    # Keras averages a loss over the last axis, which must not be that of the rows.
    label = label[:, None] if rank_of(label) == 1 else label
    return batch, label, keras.row_weights(batch["mask"], weights)


@contextlib.contextmanager
def called_on(keras: KerasVersion, model: Any, batch: Mapping[str, Any]) -> Iterator[Any]:
    """Yields the model's input for a batch. Inside the block, `real_rows` gives its mask."""
    before, _running.batch = _running.batch, batch
    try:
        with _model_input(keras, model, batch) as inputs:
            yield inputs
    finally:
        _running.batch = before


def _model_input(
    keras: KerasVersion, model: Any, batch: Mapping[str, Any]
) -> contextlib.AbstractContextManager[Any]:
    """Returns a context that gives what to call the model with."""
    is_functional = keras.inputs_of(model) is not None
    if _INPUTS not in batch and is_functional:
        return functional.inputs_for(keras, model, batch)
    inputs = batch.get(_INPUTS, batch)
    if is_functional and functional.holds_buffers(keras, inputs):
        return functional.around_buffers(keras, model, inputs)
    return contextlib.nullcontext(inputs)


def take_batches(keras: KerasVersion, with_outputs: Callable[..., Any]) -> None:
    """Wraps `fit` and the three steps, whose last argument is the data.

    Args:
        keras: The version to do it for.
        with_outputs: Takes what `predict_step` returned and a function of the model's outputs,
            and returns the former with the function applied.
    """
    base = keras.model_class

    def learn(step: Callable[..., Any], model: Any, *arguments: Any, **keywords: Any) -> Any:
        if not arguments or (parts := parts_of(keras, model, arguments[-1])) is None:
            return step(model, *arguments, **keywords)
        if is_padded_step(arguments[-1]) and _INPUTS in parts[0] and not keras.wants_labels(model):
            # A loss of the model's own may take the whole batch as x and the mask as y.
            return step(model, *arguments, **keywords)
        batch, label, weights = supervised(keras, model, parts)
        with called_on(keras, model, batch) as inputs:
            return step(model, *arguments[:-1], (inputs, label, weights), **keywords)

    def predict(step: Callable[..., Any], model: Any, *arguments: Any, **keywords: Any) -> Any:
        if not arguments or (parts := parts_of(keras, model, arguments[-1])) is None:
            return step(model, *arguments, **keywords)
        with called_on(keras, model, parts[0]) as inputs:
            result = step(model, *arguments[:-1], (inputs,), **keywords)
        # A step of the model's own, which called this one, expects the outputs alone.
        if parts[0]["mask"] is None or type(model).predict_step is not base.predict_step:
            return result
        return with_outputs(result, lambda outputs: {_OUTPUTS: outputs, _REAL: parts[0]["mask"]})

    wraps_method(base, "fit")(_checked_fit)
    wraps_method(base, "train_step")(learn)
    wraps_method(base, "test_step")(learn)
    wraps_method(base, "predict_step")(predict)


def _checked_fit(method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Refuses what Keras would get wrong with a dataset of `read_dataset`."""
    given = inspect.signature(method).bind(*arguments, **keywords).arguments
    data: Any = given.get("x")
    if hasattr(data, "element_spec"):
        import tensorflow as tf

        from tpuinput.tf._passes import has_shorter_first_pass
        from tpuinput.tf._reshuffled import refuse_zipped_passes

        if isinstance(data, tf.data.Dataset):
            refuse_zipped_passes(data)
        if given.get("class_weight") and is_batch(data.element_spec):
            raise SpecError(
                "Keras cannot find the classes in these batches. Map the dataset to "
                '(batch, batch["label"]); or name a column of weights as data.sample_weight.'
            )
        has_later_epochs = given.get("epochs", 1) - given.get("initial_epoch", 0) > 1
        if has_later_epochs and not given.get("steps_per_epoch") and has_shorter_first_pass(data):
            raise SpecError(
                "This dataset's state makes its first pass short, and Keras would end every epoch "
                "after that many steps. Finish that pass with a fit of one epoch, then use a "
                "dataset that has no state; or repeat() the dataset, and pass steps_per_epoch."
            )
    return method(*arguments, **keywords)


def without_padding(result: Any, map_structure: Callable[..., Any], order: Any = None) -> Any:
    """Returns what `predict` gathered, without the outputs of padded rows.

    Args:
        result: From Keras's `predict` or `predict_on_batch`.
        map_structure: Keras's function of that name.
        order: A function from the number of rows to their places in the files' order, or None.
    """
    if not isinstance(result, Mapping) or _REAL not in result:
        return result
    mask = np.asarray(result[_REAL])
    rows = np.arange(len(mask)) if order is None else order(len(mask))
    rows = rows[mask[rows]]

    def real(output: Any) -> Any:
        if output.shape[:1] != mask.shape:
            return output
        if isinstance(output, np.ndarray):
            return output[rows]
        import tensorflow as tf  # Only it gives ragged or sparse outputs.

        return tf.gather(output, rows)

    return map_structure(real, result[_OUTPUTS])
