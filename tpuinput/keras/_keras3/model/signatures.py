"""The inputs of an exported model."""

import contextlib
from collections.abc import Mapping
from typing import Any

import keras

from tpuinput._spec import nest
from tpuinput._spec.errors import ShapeError
from tpuinput.keras._keras3 import _compat
from tpuinput.keras._keras3.model.version import Keras3
from tpuinput.keras._shared import batches


def signature_for(version: Keras3, model: keras.Model) -> list[Any] | None:
    """Returns a subclassed model's, whose ids Keras would make floats. None leaves it to Keras."""
    layers = version.layers_in(model)
    if not layers or version.inputs_of(model) is not None:
        return None
    shapes = (model.get_build_config() or {}).get("input_shape")
    if shapes is None:
        return None
    structure, leaves = nest.flatten(
        shapes, lambda one: all(isinstance(n, int | None) for n in one)
    )
    numbers, kinds = structure.unflatten(range(len(leaves))), ["float32"] * len(leaves)
    for settings in (layer.settings for layer in layers):
        for number in _places_of_ids(settings, numbers):
            kinds[number] = "int32" if _compat.BACKEND == "jax" else "int64"
    for number, path in enumerate(structure.paths):
        kinds[number] = {"mask": "bool", "lengths": "int32"}.get(path.split("/")[0], kinds[number])
    if set(kinds) == {"float32"}:
        return None
    pairs = zip(leaves, kinds, strict=True)
    return [structure.unflatten(keras.InputSpec(kind, (None, *shape[1:])) for shape, kind in pairs)]


def _places_of_ids(settings: Any, numbers: Any) -> list[int]:
    given = batches.features_in(settings, numbers)
    for ids in (given, given[0]) if isinstance(given, tuple | list) else (given,):
        if isinstance(ids, Mapping) and isinstance(settings.features, Mapping):
            ids = {key: value for key, value in ids.items() if key in settings.features}
        with contextlib.suppress(ShapeError):
            places = settings.structure.match(ids, "the model's input")
            if all(isinstance(place, int) for place in places):
                return list(places)
    return []
