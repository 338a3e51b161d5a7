"""`fit`, `evaluate` and `predict` of a model that holds our layer, and calls on one batch."""

import contextlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np

from tpuinput._feed.narrowing import check_sequences_fit_int32
from tpuinput._spec.errors import SpecError
from tpuinput.keras._keras3 import _compat, faults, inputs
from tpuinput.keras._keras3.model import building, feeds
from tpuinput.keras._keras3.model.narrowing import LOOPS, ON_ONE_BATCH
from tpuinput.keras._keras3.model.version import Keras3
from tpuinput.keras._keras3.optimizers import check_models_optimizer, follow_model
from tpuinput.keras._shared import functional, steps
from tpuinput.keras._shared.batches import is_batch, is_padded_step

METHODS = (*LOOPS, *ON_ONE_BATCH)


def run(
    version: Keras3, name: str, method: Callable[..., Any], model: Any, /, *more: Any, **named: Any
) -> Any:
    """Calls one of `METHODS`, with the data as Keras takes it."""
    bound = inspect.signature(method).bind(model, *more, **named)
    given, has_loss = bound.arguments, not name.startswith("predict")
    if not _is_ours(version, model, given.get("x")) or (has_loss and not model.compiled):
        return method(*bound.args, **bound.kwargs)
    data = given["x"] = _prepared(version, model, given, has_loss)
    if (validation := given.get("validation_data")) is not None:
        given["validation_data"] = _prepared(version, model, {"x": validation}, True)
    adapter = data if isinstance(data, feeds.FeedAdapter) else None
    if adapter and name == "predict" and adapter.rounds.is_shuffled:
        raise SpecError(
            "predict returns its rows in the feed's order. Give the feed shuffle=False."
        )
    if name in LOOPS:
        follower, others = _Follower(version, model, adapter), given.get("callbacks") or []
        if not isinstance(others, keras.callbacks.CallbackList):
            given["callbacks"] = [*keras.tree.flatten(others), follower]
        elif name == "fit":  # It hands this list on to `evaluate`.
            others.callbacks.append(follower)
    if name in ("fit", "train_on_batch"):
        share_optimizer(version, model)
        for stacked in _stacks_that_learn(version, model):
            check_models_optimizer(model.optimizer)
            stacked.update_rates()
    with faults.watching():
        result = method(*bound.args, **bound.kwargs)
    if has_loss:
        return result
    return steps.without_padding(
        result, keras.tree.map_structure, adapter and adapter.order_of_rows
    )


def call(
    version: Keras3, method: Callable[..., Any], model: Any, /, *more: Any, **named: Any
) -> Any:
    """Is `Model.__call__`, for a loop, a step or an outer model of the user's own."""
    if not (layers := version.layers_in(model)):
        return method(model, *more, **named)
    data, declared = more[0] if more else None, version.inputs_of(model)
    is_whole = inputs.is_packed_batch(data) or is_batch(data)
    if is_whole and inputs.narrows_integers():
        check_sequences_fit_int32(more[0])  # The next check would give advice on ids.
    inputs.check_fits_backend((more, named))
    is_ours = is_whole or functional.holds_buffers(version, data)
    if not is_ours or _compat.only_finds_shapes() or is_batch(declared):
        return method(model, *more, **named)
    data = feeds.one_batch(data, layers)
    if declared is None:
        building.build_for(version, model, data, None, has_loss=False)
        return method(model, data, *more[1:], **named)
    data = keras.tree.map_structure(_as_tensor, data)  # Keras takes no mixture with NumPy's.
    trade = functional.inputs_for if is_whole else functional.around_buffers
    with trade(version, model, data) as stand_ins:
        return method(model, stand_ins, *more[1:], **named)


def share_optimizer(version: Keras3, model: Any) -> None:
    """Has the tables follow the learning rate of a compiled model, where `follow_model` allows."""
    for layer in version.layers_in(model):
        follow_model(layer.settings, model.optimizer)


def _as_tensor(leaf: Any) -> Any:
    return keras.ops.convert_to_tensor(leaf) if isinstance(leaf, np.ndarray) else leaf


def _is_ours(version: Keras3, model: Any, data: Any) -> bool:
    if version.layers_in(model) or feeds.feed_in(data):
        return True
    # A model may create the layer in `build`. Keras alone would find no label in such a batch.
    has_own_step = type(model).train_step is not keras.Model.train_step
    may_be = not (model.built or has_own_step) and version.wants_labels(model)
    return may_be and is_batch(_element_of(data))


def _prepared(version: Keras3, model: Any, given: Mapping[str, Any], has_loss: bool) -> Any:
    """Returns the data as Keras takes it. If it is batches of ours, builds the model for them."""
    data = given.get("x")
    if source := feeds.feed_in(data):
        if extra := [key for key in ("y", "sample_weight") if given.get(key) is not None]:
            raise SpecError(f"A feed brings its own {extra[0]}. Name the column in the config.")
        with _scope_of(model):
            adapter = feeds.FeedAdapter(source, given.get("class_weight"))
            building.build(version, model, building.outline_of_feed(adapter.rounds), None, has_loss)
        if not version.layers_in(model):
            raise SpecError("Only a model that has a TPUEmbedding can take a feed.")
        return adapter
    data = feeds.one_batch(data, version.layers_in(model))
    element = _element_of(data)
    step = element[0] if is_padded_step(element) else element
    x, label, *_ = (*step, None, None) if type(step) is tuple else (step, given.get("y"))
    with _scope_of(model):
        building.build_for(version, model, x, label, has_loss)
    if _compat.BACKEND == "jax":
        inputs.check_fits_backend(data)
        if element is not data and (layers := version.layers_in(model)):
            from tpuinput.keras._keras3.model.datasets import for_jax

            return for_jax(data, [layer.settings for layer in layers])
    return data


def _element_of(data: Any) -> Any:
    """Returns the specs of what one replica gets from TensorFlow's dataset, or else the data."""
    if not hasattr(data, "element_spec"):
        return data
    from tpuinput.tf._compat import one_replica

    return keras.tree.map_structure(one_replica, data.element_spec)


def _scope_of(model: Any) -> Any:
    strategy = getattr(model, "distribute_strategy", None)
    is_set = strategy is not None and strategy.num_replicas_in_sync > 1
    return strategy.scope() if is_set else contextlib.nullcontext()  # type: ignore[union-attr]


def _stacks_that_learn(version: Keras3, model: Any) -> list[Any]:
    layers = (layer for layer in version.layers_in(model) if layer.trainable)
    return [layer.tables.stacked for layer in layers if layer.tables and layer.tables.stacked]


class _Follower(keras.callbacks.Callback):  # type: ignore[misc]
    """Runs after the other callbacks. Tells the feed of epochs, and the tables of new rates."""

    async_safe = True  # Or Keras would wait for each step before it starts the next.

    def __init__(self, version: Keras3, model: Any, adapter: feeds.FeedAdapter | None) -> None:
        super().__init__()
        # Reading `self.model` would copy the step's state into the variables.
        self._version, self._followed, self._adapter = version, model, adapter

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._adapter:
            self._adapter.begin_epoch(epoch)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if _compat.has_current_variables(self._followed):  # Else none can have set the rate.
            for stacked in _stacks_that_learn(self._version, self._followed):
                stacked.update_rates()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        faults.raise_if_found()

    on_test_batch_end = on_predict_batch_end = on_train_batch_end
