"""Builds a model for plain ids before it sees a batch, so that its files take plain ids."""

import contextlib
import weakref
from collections.abc import Mapping
from typing import Any

import keras

from tpuinput._config.model import sources_of
from tpuinput._feed.feed import Rounds
from tpuinput._parse.rows import no_rows
from tpuinput._plan.plan import view_of
from tpuinput._spec import nest
from tpuinput.keras._keras3 import _compat, inputs
from tpuinput.keras._keras3.model.version import Keras3
from tpuinput.keras._shared import batches
from tpuinput.keras._shared.functional import holds_buffers
from tpuinput.keras._shared.steps import no_label

# Each `compile` makes a new tracker of the loss, and so needs a new build.
_built_for: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
# What a model's build config has in place of Keras's own, which has no types, and only the shapes
# that `build` was first tried with.
build_configs: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()
INTEGER_SEQUENCES = "tpuinput_integer_sequences"


def is_built_for_steps(model: keras.Model) -> bool:
    """Tells whether `build` has seen to all that the model was last compiled with."""
    return model in _built_for and _built_for[model]() is _compat.loss_tracker(model)


def outline_of_feed(rounds: Rounds) -> dict[str, Any]:
    """Returns symbolic tensors for a feed's batches, with plain ids. It reads no file."""
    config, view = rounds.epoch.corpus.config, view_of(rounds.plan)
    batch = no_rows(config).batch(config, 1)
    is_weighted = any(source.is_weighted for source in sources_of(config))
    return _outline(batch, view.structure, is_weighted)


def _outline_of_batch(batch: Mapping[str, Any]) -> dict[str, Any]:
    features = batch["features"]
    is_pair = type(features) is tuple and len(features) == 2
    ids, weights = features if is_pair else (features, None)
    is_weighted = any(leaf is not None for leaf in keras.tree.flatten(weights))
    return _outline(batch, nest.flatten(ids, inputs.is_opaque)[0], is_weighted)


def _outline(
    batch: Mapping[str, Any], features: nest.Structure, is_weighted: bool
) -> dict[str, Any]:
    def of_type(dtype: str) -> Any:
        return features.unflatten(keras.KerasTensor((None, None), dtype) for _ in features.paths)

    others = {k: v for k, v in batch.items() if k not in ("features", "keep") and v is not None}
    ids = of_type("int32")
    return dict(symbolic(others)) | {"features": (ids, of_type("float32")) if is_weighted else ids}


def symbolic(values: Any) -> Any:
    """Returns a symbolic tensor with any number of rows for each array, tensor or spec."""

    def one(value: Any) -> Any:
        dtype = keras.backend.standardize_dtype(value.dtype)
        dtype = "int32" if dtype == "int64" and inputs.narrows_integers() else dtype
        return keras.KerasTensor((None, *value.shape[1:]), dtype)

    return keras.tree.map_structure(one, values, none_is_leaf=False)


def build_for(version: Keras3, model: keras.Model, x: Any, label: Any, has_loss: bool) -> None:
    """Builds the model if `x`, or its spec, is a batch or has buffers. Keras does it for others."""
    if batches.is_batch(x):
        build(version, model, _outline_of_batch(x), label, has_loss)
    elif holds_buffers(version, x):
        structure, leaves = nest.flatten(x, inputs.is_opaque)
        ids = keras.KerasTensor((None, None), "int32")
        plain = (ids if inputs.is_opaque(leaf) else symbolic(leaf) for leaf in leaves)
        _build(version, model, [structure.unflatten(plain)], symbolic(label), has_loss)


def build(
    version: Keras3, model: keras.Model, outline: dict[str, Any], label: Any, has_loss: bool
) -> None:
    """Builds the model for batches of that outline. `label` is None if they hold their own."""
    takes_label = label is None and has_loss and version.wants_labels(model)
    label = outline.get("label") if label is None else symbolic(label)
    if takes_label and label is None:
        raise no_label()
    forms = batches.requests_of(outline)
    _build(version, model, forms if takes_label else [*forms, outline], label, has_loss)


def _build(
    version: Keras3, model: keras.Model, forms: list[Any], label: Any, has_loss: bool
) -> None:
    """It records the first of the forms of input that has all the keys that the model reads."""
    declared = version.inputs_of(model)
    if declared is None and not all(layer.built for layer in _compat.layers_in(model)):
        served = next((x for x in forms[:-1] if _runs_on(model, x)), forms[-1])
        _compat.trace_shapes(model, forms[-1])
        if served is not forms[0]:
            numbers = served.get("sequences", {})
            build_configs[model] = {
                "input_shape": keras.tree.map_structure(lambda one: one.shape, served),
                INTEGER_SEQUENCES: [name for name in numbers if "int" in numbers[name].dtype],
            }
    if has_loss and not is_built_for_steps(model):
        if batches.rank_of(label) == 1:
            label = keras.KerasTensor((None, 1), label.dtype)
        x = forms[-1] if declared is None else symbolic(declared)
        has_own_loss = type(model).compute_loss is not keras.Model.compute_loss
        weights = keras.KerasTensor((None,)) if has_own_loss else None  # As the steps give it.
        _compat.build_for_steps(model, (x, label, weights))
        _built_for[model] = weakref.ref(_compat.loss_tracker(model))


def _runs_on(model: keras.Model, x: Any) -> bool:
    """Builds the model for that input, unless it reads a key that the input lacks."""
    try:
        if not model.built and type(model).build is keras.Model.build:
            # Keras would only warn of the missing key, and take the model for built.
            with keras.name_scope(model.name, caller=model), contextlib.suppress(TypeError):
                _compat.trace_shapes(model.call, x)
        _compat.trace_shapes(model, x)
    except KeyError:
        return False
    return True
