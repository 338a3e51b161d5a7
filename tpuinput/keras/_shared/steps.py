"""Has Keras's own steps take our batches, and leave their padded rows out.

Keras has no way for a layer or a dataset to mask rows in every metric, or to shorten what `predict`
returns. So some methods of `Model` are wrapped. A wrapper does nothing unless the model holds our
layer and the data is a batch of ours.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from tpuinput._spec.errors import SpecError
from tpuinput.keras._shared import functional
from tpuinput.keras._shared.batches import inputs_of, is_batch
from tpuinput.keras._shared.version import KerasVersion

_OUTPUTS, _REAL = "tpuinput_outputs", "tpuinput_real_rows"


class _RunningStep(threading.local):
    mask: Any = None


_running = _RunningStep()


def real_rows() -> Any:
    """Returns the mask of the batch that Keras's step is working on, or None."""
    return _running.mask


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
    """Returns a batch of ours, its labels and its weights; or None for any other data."""
    batch, label, weights = (*data, None, None)[:3] if type(data) is tuple else (data, None, None)
    if not is_batch(batch) or not keras.layers_in(model):
        return None
    return batch, label, weights


def supervised(keras: KerasVersion, model: Any, parts: tuple[Any, Any, Any]) -> tuple[Any, ...]:
    """Returns `(batch, labels, weights)` for a step that has a loss."""
    batch, label, weights = parts
    if label is None and keras.wants_labels(model):
        if (label := batch.get("label")) is None:
            raise SpecError("The model's loss needs a label. Set data.label in the config.")
        if keras.inputs_of(model) is None:
            batch = inputs_of(batch)
        weights = parts[0].get("sample_weight") if weights is None else weights
    if label is None:
        return batch, None, weights
    # Keras averages a loss over the last axis, which must not be that of the rows.
    label = label[:, None] if len(getattr(label, "shape", ())) == 1 else label
    return batch, label, keras.row_weights(batch["mask"], weights)


@contextlib.contextmanager
def called_on(keras: KerasVersion, model: Any, batch: Mapping[str, Any]) -> Iterator[Any]:
    """Yields the model's input for a batch. Inside the block, `real_rows` gives its mask."""
    before, _running.mask = _running.mask, batch["mask"]
    try:
        if keras.inputs_of(model) is None:
            yield batch
        else:
            with functional.inputs_for(keras, model, batch) as inputs:
                yield inputs
    finally:
        _running.mask = before


def take_batches(keras: KerasVersion, with_outputs: Callable[..., Any]) -> None:
    """Wraps the three steps, whose last argument is the data, and the two ways to predict.

    Args:
        keras: The version to do it for.
        with_outputs: Takes what `predict_step` returned and a function of the model's outputs,
            and returns the former with the function applied.
    """
    base = keras.model_class

    def learn(step: Callable[..., Any], model: Any, *arguments: Any, **keywords: Any) -> Any:
        if not arguments or (parts := parts_of(keras, model, arguments[-1])) is None:
            return step(model, *arguments, **keywords)
        batch, label, weights = supervised(keras, model, parts)
        with called_on(keras, model, batch) as inputs:
            return step(model, *arguments[:-1], (inputs, label, weights), **keywords)

    def predict(step: Callable[..., Any], model: Any, *arguments: Any, **keywords: Any) -> Any:
        if not arguments or (parts := parts_of(keras, model, arguments[-1])) is None:
            return step(model, *arguments, **keywords)
        with called_on(keras, model, parts[0]) as inputs:
            result = step(model, *arguments[:-1], (inputs,), **keywords)
        if type(model).predict_step is not base.predict_step:  # It expects the outputs alone.
            return result
        return with_outputs(result, lambda outputs: {_OUTPUTS: outputs, _REAL: parts[0]["mask"]})

    wraps_method(base, "train_step")(learn)
    wraps_method(base, "test_step")(learn)
    wraps_method(base, "predict_step")(predict)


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
