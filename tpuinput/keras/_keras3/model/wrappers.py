"""Installs all that changes `keras.Model`. A model without our layer behaves as before."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import keras

from tpuinput.keras._keras3 import _compat
from tpuinput.keras._keras3.model import building, narrowing, running
from tpuinput.keras._keras3.model.feeds import FeedAdapter
from tpuinput.keras._keras3.model.padding import leave_out_padding
from tpuinput.keras._keras3.model.signatures import polymorphic_shapes, signature_for
from tpuinput.keras._keras3.model.version import Keras3
from tpuinput.keras._shared.batches import is_padded_step
from tpuinput.keras._shared.steps import take_batches, wraps_method

_Method = Callable[..., Any]


def wrap_model_methods(layer_class: Any) -> None:
    """Is called once, when the layer is first named."""
    version = Keras3(keras.Model, layer_class)
    leave_out_padding()  # First, so that its steps run inside those of `take_batches`.
    take_batches(version, _with_outputs)
    for name in running.METHODS:
        wraps_method(keras.Model, name)(partial(running.run, version, name))

    wraps_method(keras.Model, "__call__")(partial(running.call, version))

    @wraps_method(_compat.Trainer, "compile")
    def compile_model(method: _Method, model: Any, *arguments: Any, **keywords: Any) -> None:
        method(model, *arguments, **keywords)
        running.share_optimizer(version, model)  # Before loaded weights can change its rate.

    def build(method: _Method, model: Any, iterator: Any = None, data_batch: Any = None) -> None:
        if not building.is_built_for_steps(model):
            method(model, iterator, data_batch)

    for name in _compat.BUILD_ON_FIRST_BATCH:
        wraps_method(keras.Model, name)(build)

    @wraps_method(keras.Model, "export")
    def export(method: _Method, model: Any, *arguments: Any, **keywords: Any) -> Any:
        call = inspect.signature(method).bind(model, *arguments, **keywords)
        if call.arguments.get("input_signature") is None:
            signature = call.arguments["input_signature"] = signature_for(version, model)
            is_saved_model = call.arguments.get("format", "tf_saved_model") == "tf_saved_model"
            is_from_jax = _compat.BACKEND == "jax" and is_saved_model
            if is_from_jax and (shapes := polymorphic_shapes(version, model, signature)):
                given = call.kwargs.get("jax2tf_kwargs") or {}
                options = {"jax2tf_kwargs": {"polymorphic_shapes": shapes} | given}
                return method(*call.args, **call.kwargs | options)
        return method(*call.args, **call.kwargs)

    @wraps_method(keras.Model, "get_build_config")
    def get_build_config(method: _Method, model: Any) -> Any:
        config = method(model)
        if config and "input_shape" in config:
            return config | building.build_configs.get(model, {})
        return config

    @wraps_method(keras.Model, "build_from_config")
    def build_from_config(method: _Method, model: Any, config: Any) -> Any:
        if config and (key := building.INTEGER_SEQUENCES) in config:
            building.build_configs[model] = {key: list(config[key])}
            config = {name: value for name, value in config.items() if name != key}
        return method(model, config)

    (_wrap_for_jax if _compat.BACKEND == "jax" else _wrap_for_tensorflow)(version)


def _wrap_for_jax(version: Keras3) -> None:
    narrowing.check_input_of(version.layers_in)

    def read_ahead(method: _Method, iterator: Any, batches: Any) -> Any:
        """The state of an endless feed would skip a batch that was read and not trained on."""
        adapter = iterator.data_adapter
        is_endless = isinstance(adapter, FeedAdapter) and adapter.rounds.is_endless
        return batches if is_endless else method(iterator, batches)

    if hasattr(iterator_class := _compat.jax_epoch_iterator(), _compat.ONE_BATCH_AHEAD):
        wraps_method(iterator_class, _compat.ONE_BATCH_AHEAD)(read_ahead)


def _wrap_for_tensorflow(version: Keras3) -> None:
    import tensorflow as tf

    @wraps_method(keras.Model, _compat.BUILD_UNDER_STRATEGY)
    def build(method: _Method, model: Any, iterator: Any = None, data_batch: Any = None) -> None:
        strategy, is_ours = model.distribute_strategy, bool(version.layers_in(model))
        if is_ours and model.built and (model.optimizer is None or model.optimizer.built):
            return
        if is_ours and iterator is not None and strategy.num_replicas_in_sync > 1:
            _, _, steps = next(iter(iterator))
            step = strategy.experimental_local_results(next(steps))[0]
            iterator, data_batch = None, step[0] if is_padded_step(step) else step
        method(model, iterator, data_batch)

    keras_own = getattr(keras.Model, _compat.DEFAULT_SIGNATURE).fget

    def default_signature(model: Any) -> Any:
        if (signature := signature_for(version, model)) is None:
            return keras_own(model)
        specs = keras.tree.map_structure(lambda one: tf.TensorSpec(one.shape, one.dtype), signature)
        return tf.function(lambda inputs: model(inputs), input_signature=specs, autograph=False)

    setattr(keras.Model, _compat.DEFAULT_SIGNATURE, property(default_signature))


def _with_outputs(result: Any, change: Callable[[Any], Any]) -> Any:
    """Changes the outputs in what `predict_step` returned. On JAX, state comes with them."""
    if _compat.BACKEND != "jax":
        return change(result)
    import jax

    outputs, distribution = change(result[0]), keras.distribution.distribution()
    if distribution and jax.process_count() > 1:  # Keras fetches all rows in every process.
        whole = jax.NamedSharding(distribution.device_mesh.backend_mesh, jax.P())
        outputs = jax.lax.with_sharding_constraint(outputs, whole)
    return outputs, result[1]
