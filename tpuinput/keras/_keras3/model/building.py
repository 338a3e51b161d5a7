"""Builds a model for plain ids before it sees a batch, so that it is saved and served with those."""

import contextlib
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


def outline_of_feed(rounds: Rounds) -> dict[str, Any]:
    """Returns symbolic tensors for a feed's batches, with plain ids. It reads no file."""
    config, view = rounds.epoch.corpus.config, view_of(rounds.plan)
    batch = no_rows(config).batch(config, 1)
    is_weighted = any(source.is_weighted for source in sources_of(config))
    return _outline(batch, view.structure, is_weighted)


def outline_of_batch(batch: Mapping[str, Any]) -> dict[str, Any]:
    """Does the same for a batch of tensors, or for their specs."""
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
        return keras.KerasTensor((None, *value.shape[1:]), dtype)

    return keras.tree.map_structure(one, values, none_is_leaf=False)


def build(
    version: Keras3, model: keras.Model, outline: dict[str, Any], label: Any, learns: bool
) -> None:
    """Builds what is not built yet. With `learns`, that includes the loss and the optimizer."""
    label = outline.get("label") if label is None else symbolic(label)
    has_loss = learns and version.wants_labels(model)
    x = version.inputs_of(model)
    if x is None:
        x = batches.inputs_of(outline) if has_loss else outline
        if not all(layer.built for layer in _compat.layers_in(model)):
            with contextlib.suppress(KeyError):  # The model reads more than a request has.
                _compat.trace_shapes(model, batches.request_of(outline))
            _compat.trace_shapes(model, x)
    else:
        x = symbolic(x)
    if learns and (label is not None or not has_loss):
        if len(getattr(label, "shape", ())) == 1:
            label = keras.KerasTensor((None, 1), label.dtype)
        _compat.build_for_steps(model, (x, label, keras.KerasTensor((None,))))
