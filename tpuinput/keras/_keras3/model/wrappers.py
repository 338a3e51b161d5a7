"""The methods of `keras.Model` that learn of our data. For other models they stay as they are."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import keras

from tpuinput._spec.errors import SpecError
from tpuinput.keras._keras3 import _compat, faults, inputs
from tpuinput.keras._keras3.model import building, feeds
from tpuinput.keras._keras3.model.padding import leave_out_padding
from tpuinput.keras._keras3.model.version import Keras3
from tpuinput.keras._keras3.optimizers import check_models_optimizer
from tpuinput.keras._shared import steps
from tpuinput.keras._shared.batches import is_batch

_Method = Callable[..., Any]
_RUNS = ("fit", "evaluate", "predict", "train_on_batch", "test_on_batch", "predict_on_batch")


def wrap_model_methods(layer_class: Any) -> None:
    """Is called once, when the layer is first named."""
    version = Keras3(keras.Model, layer_class)
    steps.take_batches(version, _with_outputs)
    leave_out_padding()
    for name in _RUNS:
        steps.wraps_method(keras.Model, name)(partial(_run, version, name))

    @steps.wraps_method(keras.Model, "export")
    def export(method: _Method, model: Any, *arguments: Any, **keywords: Any) -> Any:
        call = inspect.signature(method).bind(model, *arguments, **keywords)
        layers = version.layers_in(model)
        if (
            layers
            and version.inputs_of(model) is None
            and not call.arguments.get("input_signature")
        ):
            call.arguments["input_signature"] = building.signature_for(model, layers)
        return method(*call.args, **call.kwargs)

    def unless_ours(method: _Method, model: Any, *arguments: Any, **keywords: Any) -> None:
        if not version.layers_in(model):
            method(model, *arguments, **keywords)

    if _compat.BACKEND == "jax":
        steps.wraps_method(keras.Model, _compat.FORGET_VALUES)(unless_ours)

        @steps.wraps_method(keras.Model, "__call__")
        def call(method: _Method, model: Any, *arguments: Any, **keywords: Any) -> Any:
            try:
                inputs.check_fits_backend((arguments, keywords))
            except ValueError:
                if version.layers_in(model):
                    raise
            return method(model, *arguments, **keywords)

    else:

        @steps.wraps_method(keras.Model, _compat.BUILD_UNDER_STRATEGY)
        def build(
            method: _Method, model: Any, iterator: Any = None, data_batch: Any = None
        ) -> None:
            if not version.layers_in(model):
                return method(model, iterator, data_batch)
            if model.built and (model.optimizer is None or model.optimizer.built):
                return None
            if iterator is not None and model.distribute_strategy.num_replicas_in_sync > 1:
                step = next(next(iter(iterator))[2])
                iterator, data_batch = (
                    None,
                    model.distribute_strategy.experimental_local_results(step)[0],
                )
            return method(model, iterator, data_batch)


def _run(
    version: Keras3, name: str, method: _Method, model: Any, *arguments: Any, **keywords: Any
) -> Any:
    call = inspect.signature(method).bind(model, *arguments, **keywords)
    given = call.arguments
    data = given.get("x")
    if not (
        version.layers_in(model) or feeds.feed_in(data) or _may_build_layer(version, model, data)
    ):
        return method(*call.args, **call.kwargs)
    learns, trains = not name.startswith("predict"), name in ("fit", "train_on_batch")
    if learns and not model.compiled:
        return method(*call.args, **call.kwargs)  # Keras says what is wrong.
    data = given["x"] = _prepared(version, model, given, learns)
    if given.get("validation_data") is not None:
        given["validation_data"] = _prepared(version, model, {"x": given["validation_data"]}, True)
    adapter = data if isinstance(data, feeds.FeedAdapter) else None
    if adapter and not learns and adapter.rounds.is_shuffled:
        raise SpecError(
            "predict gives its results in the feed's order. Give the feed shuffle=False."
        )
    if name in ("fit", "evaluate", "predict") and not isinstance(
        given.get("callbacks"), keras.callbacks.CallbackList
    ):
        own = _Watcher(version, adapter if trains else None)
        given["callbacks"] = [*keras.tree.flatten(given.get("callbacks") or []), own]
    if trains:
        for stacked in _stacked_tables(version, model):
            check_models_optimizer(model.optimizer)
            stacked.follow(model.optimizer)
            stacked.update_rates()
    with _keeping_weights(model), faults.watching():
        result = method(*call.args, **call.kwargs)
    order = adapter.order_of_rows if adapter else None
    return result if learns else steps.without_padding(result, keras.tree.map_structure, order)


def _prepared(version: Keras3, model: Any, given: dict[str, Any], learns: bool) -> Any:
    """Returns the data as Keras takes it, and builds the model for it if it is batches of ours."""
    data = given.get("x")
    if source := feeds.feed_in(data):
        if extra := [key for key in ("y", "sample_weight") if given.get(key) is not None]:
            raise SpecError(f"A feed brings its own {extra[0]}. Name the column in the config.")
        if (
            getattr(model, "distribute_strategy", None)
            and model.distribute_strategy.num_replicas_in_sync > 1
        ):
            raise feeds.under_strategy()
        adapter = feeds.FeedAdapter(source, given.get("class_weight"))
        building.build(version, model, building.outline_of_feed(adapter.rounds), None, learns)
        if not version.layers_in(model):
            raise SpecError("Only a model that has a TPUEmbedding can take a feed.")
        return adapter
    if inputs.is_packed_batch(data):
        plan = next((one.settings.plan for one in version.layers_in(model)), None)
        if plan is None:
            raise inputs.no_plan()
        data = feeds.as_tensors(plan, data)
    element = _element_of(data)
    batch, label, *_ = (
        (*element, None) if type(element) is tuple and element else (element, given.get("y"))
    )
    if is_batch(batch):
        with _scope_of(model):
            building.build(
                version, model, building.outline_of_batch(batch), building.symbolic(label), learns
            )
    if _compat.BACKEND == "jax":
        inputs.check_fits_backend(data)
        if hasattr(data, "element_spec") and version.layers_in(model):
            from tpuinput.keras._keras3.model.datasets import for_jax

            return for_jax(data, [layer.settings for layer in version.layers_in(model)])
    return data


def _element_of(data: Any) -> Any:
    """Returns the specs of what one replica gets from a dataset, or else the data itself."""
    if not hasattr(data, "element_spec") or "tensorflow" not in sys.modules:
        return data
    from tpuinput.tf._compat import one_replica

    return keras.tree.map_structure(one_replica, data.element_spec)


def _may_build_layer(version: Keras3, model: Any, data: Any) -> bool:
    """A model may create its layers in `build`. Keras alone would find no label in a batch."""
    has_own_step = type(model).train_step is not keras.Model.train_step
    return (
        not (model.built or has_own_step)
        and version.wants_labels(model)
        and is_batch(_element_of(data))
    )


def _scope_of(model: Any) -> Any:
    strategy = getattr(model, "distribute_strategy", None)
    return strategy.scope() if strategy else contextlib.nullcontext()


def _stacked_tables(version: Keras3, model: Any) -> list[Any]:
    layers = (layer for layer in version.layers_in(model) if layer.trainable)
    return [layer.tables.stacked for layer in layers if layer.tables and layer.tables.stacked]


@contextlib.contextmanager
def _keeping_weights(model: Any) -> Iterator[None]:
    """On JAX the variables are out of date between steps, and only `fit` mends that after an error."""
    try:
        yield
    except BaseException:
        if _compat.BACKEND == "jax":
            model.jax_state_sync()
        raise


def _with_outputs(result: Any, change: Callable[[Any], Any]) -> Any:
    if _compat.BACKEND != "jax":
        return change(result)
    import jax

    outputs, distribution = change(result[0]), keras.distribution.distribution()
    if distribution and jax.process_count() > 1:  # Keras fetches all rows in every process.
        whole = jax.NamedSharding(
            distribution.device_mesh.backend_mesh, jax.sharding.PartitionSpec()
        )
        outputs = jax.lax.with_sharding_constraint(outputs, whole)
    return outputs, result[1]


class _Watcher(keras.callbacks.Callback):  # type: ignore[misc]
    """Runs after the user's callbacks."""

    async_safe = True  # Or Keras would wait for each step before it starts the next.

    def __init__(self, version: Keras3, adapter: feeds.FeedAdapter | None) -> None:
        super().__init__()
        self._version, self._adapter = version, adapter

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._adapter:
            self._adapter.begin_epoch(epoch)
        for stacked in _stacked_tables(self._version, self.model):
            stacked.update_rates()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        faults.raise_if_found()

    on_test_batch_end = on_predict_batch_end = on_train_batch_end
