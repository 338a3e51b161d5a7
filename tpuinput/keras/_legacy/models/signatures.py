"""The input that a subclassed model is saved for, and built again on: plain ids.

Keras records a model's first input as its signature, buffers and labels included. It builds a
loaded model on floats of those shapes.
"""

import contextlib
import functools
import weakref
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import tensorflow as tf
import tf_keras

from tpuinput._storage.documents import check_version
from tpuinput.keras._legacy import _compat, batch_size
from tpuinput.keras._shared import batches, functional
from tpuinput.keras._shared.steps import wraps_method
from tpuinput.keras._shared.version import KerasVersion
from tpuinput.tf._sparsecore.planned import BlocksKey, is_packed

_SIGNATURE = "tpuinput_signature"  # In a model's build config.


def install(keras: KerasVersion) -> None:
    """Wraps the methods of `Model` that record, give and use its signature."""
    base = keras.model_class
    served: weakref.WeakKeyDictionary[Any, list[str]] = weakref.WeakKeyDictionary()

    def is_ours(model: Any) -> bool:
        return keras.inputs_of(model) is None and bool(keras.layers_in(model))

    @wraps_method(base, _compat.SET_SIGNATURE)
    def _(method: Any, model: Any, inputs: Any, args: Any = None, kwargs: Any = None) -> Any:
        if functional.holds_buffers(keras, (inputs, args, kwargs)):
            (inputs, *args), kwargs = _unpacked([inputs, *(args or ())]), _unpacked(kwargs)
        if any(one is None for one in tf.nest.flatten(inputs)) and is_ours(model):
            inputs = _without_absent_weights(inputs)
        return method(model, inputs, args, kwargs)

    @wraps_method(base, _compat.GET_SIGNATURE)
    def _(method: Any, model: Any, dynamic_batch: bool = True, inputs_only: bool = True) -> Any:
        if (signature := method(model, dynamic_batch, False)) is None:
            return None
        (inputs, *others), keywords = signature
        if batches.is_batch(inputs) and is_ours(model):
            if model not in served:
                served[model] = _keys_to_serve(model, *method(model, False, False))
            inputs = {key: inputs[key] for key in served[model]}
        return inputs if inputs_only else ([inputs, *others], keywords)

    @wraps_method(base, "get_build_config")
    def _(method: Any, model: Any) -> Any:
        if is_ours(model) and (signature := model.save_spec(dynamic_batch=False)):
            return {_SIGNATURE: _compat.SpecEncoder().encode(signature), "format_version": 1}
        return method(model)

    @wraps_method(base, "build_from_config")
    def _(method: Any, model: Any, config: Mapping[str, Any]) -> None:
        if _SIGNATURE not in config:
            method(model, _with_plain_shapes(config))
            return
        check_version("saved signature", config.get("format_version"), 1)
        arguments, keywords = _compat.decode_specs(config[_SIGNATURE])
        _compat.set_signature(model, arguments, keywords)
        _trace(model, arguments, keywords)

    @wraps_method(base, "build")
    def _(method: Any, model: Any, input_shape: Any) -> None:
        if not is_ours(model):
            method(model, input_shape)
        elif batch_size.is_rebuilding():  # From a `build` of the model's own, inside `_trace`.
            tf_keras.layers.Layer.build(model, input_shape)
        elif not model.built and (signature := model.save_spec(dynamic_batch=False)):
            _trace(model, *signature)  # Keras is loading a SavedModel.
        else:
            with batch_size.called_to("rebuild"):
                method(model, input_shape)

    @wraps_method(base, "export")
    def _(method: Any, model: Any, filepath: Any) -> None:
        with batch_size.called_to("export"):  # Keras traces the model before it starts to save.
            if keras.layers_in(model) and model.save_spec():
                _export(model, filepath, is_functional=keras.inputs_of(model) is not None)
            else:
                method(model, filepath)


def _with_plain_shapes(config: Any) -> Any:
    """A file with no signature has the shapes of the first input, which may have been buffers."""
    if is_packed(config):
        return None, None
    if type(config) is dict:
        return {key: _with_plain_shapes(item) for key, item in config.items()}
    return (
        type(config)(map(_with_plain_shapes, config)) if type(config) in (list, tuple) else config
    )


def _export(model: tf_keras.Model, filepath: Any, *, is_functional: bool) -> None:
    """Exports `serve`, for any batch size, and for dense ids as well as ragged ones.

    Keras's own export of a functional model takes only a flat list of dense tensors.
    """
    serve = tf.function(lambda inputs: model(inputs, training=False))
    inputs = model.save_spec()[0][0]
    serve.get_concrete_function(inputs)  # The first is the default signature.
    with contextlib.suppress(Exception):  # The model's own code may need them ragged.
        for dtype in (tf.int32, tf.int64):
            dense = tf.nest.map_structure(functools.partial(_as_dense, dtype), inputs)
            serve.get_concrete_function(dense)
            if is_functional and len(flat := tf.nest.flatten(dense)) > 1:
                serve.get_concrete_function(flat)
    archive = tf_keras.export.ExportArchive()
    archive.track(model)
    archive.add_endpoint("serve", serve)
    archive.write_out(filepath)


def _as_dense(of_ids: tf.DType, spec: tf.TypeSpec | None) -> tf.TypeSpec | None:
    if not isinstance(spec, tf.RaggedTensorSpec):
        return spec
    return tf.TensorSpec(spec.shape, of_ids if spec.dtype.is_integer else spec.dtype)


def _trace(model: tf_keras.Model, arguments: list[Any], keywords: dict[str, Any]) -> None:
    """Calls the model on placeholders, which creates its variables."""
    graph = _compat.FuncGraph("rebuild")
    with batch_size.called_to("rebuild"), graph.as_default():
        arguments, keywords = tf.nest.map_structure(
            _placeholder, (arguments, keywords), expand_composites=True
        )
        model(*arguments, **keywords)


def _placeholder(spec: tf.TensorSpec | None) -> tf.Tensor | None:
    return None if spec is None else tf.compat.v1.placeholder(spec.dtype, spec.shape)


def _keys_to_serve(
    model: tf_keras.Model, arguments: list[Any], keywords: dict[str, Any]
) -> list[str]:
    """Returns the keys of a request if the model runs on those, and else the fewest that do."""
    batch, *others = arguments
    for inputs in batches.requests_of(batch):
        with contextlib.suppress(Exception):  # A missing key may become any error in user code.
            _trace(model, [inputs, *others], keywords)
            return list(inputs)
    return list(batch)


def _unpacked(nest: Any, ids: Any = None) -> Any:
    """Returns the nest with what `distribute` packed in the place of buffers and their weights.

    Args:
        nest: Any part of a model's input.
        ids: The same part of the item before it, which has the ids if this has their weights.
    """
    if is_packed(nest):
        return _recordable(_key_in(nest).ids)
    if nest is None:
        return _recordable(_key_in(ids).weights) if is_packed(ids) else None
    if isinstance(nest, dict):
        beside = ids if isinstance(ids, Mapping) else {}
        return type(nest)((key, _unpacked(item, beside.get(key))) for key, item in nest.items())
    if not isinstance(nest, list | tuple):
        return nest
    if not isinstance(ids, list | tuple) or len(ids) != len(nest):
        ids = [None, nest[0]] if len(nest) == 2 else [None] * len(nest)
    items = map(_unpacked, nest, ids)
    return type(nest)(*items) if hasattr(nest, "_fields") else type(nest)(items)


def _without_absent_weights(nest: Any, is_weights: bool = False) -> Any:
    """Leaves unweighted features out of `(ids, weights)`. Keras traces no signature with a None."""
    if isinstance(nest, dict):
        kept = ((key, item) for key, item in nest.items() if item is not None or not is_weights)
        return type(nest)((key, _without_absent_weights(item, is_weights)) for key, item in kept)
    if type(nest) is tuple and len(nest) == 2:
        return tuple(map(_without_absent_weights, nest, (is_weights, True)))
    return nest


def _key_in(packed: Mapping[str, Any]) -> BlocksKey:
    return next(key for key in packed if isinstance(key, BlocksKey))


def _recordable(spec: tf.TypeSpec | None) -> Any:
    """Keras names the inputs that it takes for tensors, and leaves a spec as it is."""
    is_dense = isinstance(spec, tf.TensorSpec)
    return SimpleNamespace(shape=spec.shape, dtype=spec.dtype) if spec and is_dense else spec
