"""Refuses int64 input that JAX would silently cut to 32 bits, whatever Keras reads it from."""

import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import keras

from tpuinput.keras._keras3 import _compat
from tpuinput.keras._keras3.inputs import check_fits_backend
from tpuinput.keras._shared.batches import is_batch
from tpuinput.keras._shared.steps import wraps_method

LOOPS = ("fit", "evaluate", "predict")
ON_ONE_BATCH = ("train_on_batch", "test_on_batch", "predict_on_batch")
_Method = Callable[..., Any]


class _Running(threading.local):
    model: Any = None


_running = _Running()
_rules: list[Callable[[Any], Any]] = []


def check_input_of(is_chosen: Callable[[Any], Any]) -> None:
    """Checks each batch of the models that `is_chosen` accepts. Call it only on the JAX backend.

    Such a model also keeps its weights when a batch is refused.
    """
    _wrap_keras()
    _rules.append(is_chosen)


def _is_checked(model: Any) -> bool:
    return model is not None and any(is_chosen(model) for is_chosen in _rules)


@functools.cache
def _wrap_keras() -> None:
    for name in (*LOOPS, *ON_ONE_BATCH):
        wraps_method(keras.Model, name)(_run)
    wraps_method(_compat.jax_epoch_iterator(), "__init__")(_make_iterator)

    @wraps_method(keras.Model, _compat.FORGET_VALUES)
    def forget(method: _Method, model: Any, *arguments: Any, **keywords: Any) -> None:
        if not _is_checked(model):
            method(model, *arguments, **keywords)


def _run(method: _Method, model: Any, /, *arguments: Any, **keywords: Any) -> Any:
    before, _running.model = _running.model, model
    try:
        return method(model, *arguments, **keywords)
    except BaseException:
        # The variables are stale between steps, and only `fit` updates them after an error.
        if _is_checked(model):
            model.jax_state_sync()
        raise
    finally:
        _running.model = before


def _make_iterator(method: _Method, iterator: Any, /, *arguments: Any, **keywords: Any) -> None:
    method(iterator, *arguments, **keywords)
    model, adapter = _running.model, iterator.data_adapter
    if any(adapter is given for given in (*arguments, *keywords.values())):
        return  # A feed's adapter, which checks its batches itself.
    read = adapter.get_jax_iterator

    def get_jax_iterator(*more: Any, **named: Any) -> Iterator[Any]:
        batches: Iterator[Any] = read(*more, **named)
        # Decided for each pass, since a model may create its layers on the first batch.
        return map(_checked, batches) if _is_checked(model) else batches

    adapter.get_jax_iterator = get_jax_iterator


def _checked(step: Any) -> Any:
    inputs = step[0] if type(step) is tuple else step
    # The other keys of our batches may hold hashes, which no model reads.
    check_fits_backend([inputs["features"], inputs.get("sequences")] if is_batch(inputs) else step)
    return step
