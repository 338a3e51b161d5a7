"""The inputs of an exported model."""

import contextlib
import re
from collections.abc import Mapping
from typing import Any

import keras

from tpuinput._spec import nest
from tpuinput._spec.errors import ShapeError
from tpuinput.keras._keras3 import _compat
from tpuinput.keras._keras3.inputs import narrows_integers
from tpuinput.keras._keras3.model.building import INTEGER_SEQUENCES
from tpuinput.keras._keras3.model.version import Keras3
from tpuinput.keras._shared import batches


def signature_for(version: Keras3, model: keras.Model) -> list[Any] | None:
    """Returns a subclassed model's, whose ids Keras would make floats. None leaves it to Keras."""
    layers = version.layers_in(model)
    if not layers or version.inputs_of(model) is not None:
        return None
    config = model.get_build_config() or {}
    if (shapes := config.get("input_shape")) is None:
        return None
    if _has_weights(shapes, layers):  # Loading makes a list of the pair.
        shapes = {**shapes, "features": tuple(shapes["features"])}
    structure, leaves = nest.flatten(
        shapes, lambda one: all(isinstance(n, int | None) for n in one)
    )
    numbers, kinds = structure.unflatten(range(len(leaves))), ["float32"] * len(leaves)
    integer = "int32" if _compat.BACKEND == "jax" else "int64"
    for settings in (layer.settings for layer in layers):
        for number in _places_of_ids(settings, numbers):
            kinds[number] = integer
    wide = {f"sequences/{name}" for name in config.get(INTEGER_SEQUENCES, ())}
    for number, path in enumerate(structure.paths):
        if path in wide:
            kinds[number] = "int32" if narrows_integers() else "int64"
        kinds[number] = {"mask": "bool", "lengths": "int32"}.get(path.split("/")[0], kinds[number])
    if set(kinds) == {"float32"}:
        return None
    pairs = zip(leaves, kinds, strict=True)
    return [structure.unflatten(keras.InputSpec(kind, (None, *shape[1:])) for shape, kind in pairs)]


def polymorphic_shapes(version: Keras3, model: keras.Model, signature: Any) -> list[Any] | None:
    """Tells JAX that weights are as wide as their ids. None leaves the shapes to Keras."""
    if not signature or not _has_weights(signature[0], version.layers_in(model)):
        return None
    (structure, specs), names = nest.flatten(signature[0]), dict[tuple[str, int], str]()

    def shape(path: str, spec: Any) -> str:
        feature = re.sub(r"^features/[01]/", "features/", path)
        dims = [
            names.setdefault((feature, axis), f"width{len(names)}") if size is None else str(size)
            for axis, size in enumerate(spec.shape[1:])
        ]
        return f"({', '.join(['batch', *dims])})"

    return [structure.unflatten(map(shape, structure.paths, specs))]


def _has_weights(request: Any, layers: list[Any]) -> bool:
    features = request.get("features") if isinstance(request, Mapping) else None
    is_pair = isinstance(features, tuple | list) and len(features) == 2
    return is_pair and all(isinstance(layer.settings.features, Mapping) for layer in layers)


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
