"""Gives a batch to a functional model, whose `Input`s are those of plain ids.

Keras holds each input to its `Input`'s structure, rank and type, which buffers do not have. So a
stand-in goes through the model in each feature's place, and the layer trades it for the feature.
"""

import contextlib
import threading
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tpuinput._spec import nest
from tpuinput._spec.checks import quoted
from tpuinput._spec.errors import ShapeError, SpecError
from tpuinput.keras._shared.settings import Settings
from tpuinput.keras._shared.version import KerasVersion


class _Traded(NamedTuple):
    stand_in: Any
    path: str
    is_feature: bool  # Whether the path is a feature's, and not only the input's.
    ids: Any
    weights: Any


class _Trades(threading.local):
    def __init__(self) -> None:
        self.offered: dict[int, _Traded] = {}  # By the id of the stand-in.
        self.taken: set[int] = set()


_trades = _Trades()


@contextlib.contextmanager
def inputs_for(keras: KerasVersion, model: Any, batch: Mapping[str, Any]) -> Iterator[Any]:
    """Yields what to call the model with, inside the block, in the structure of its inputs."""
    layers = keras.layers_in(model)
    ids, weights = keras.unpaired(batch["features"], layers[0])
    structure, declared = nest.flatten(keras.inputs_of(model))
    others = _by_path({key: value for key, value in batch.items() if key != "features"})
    is_opaque = keras.is_opaque
    features, gains = _by_path(ids, is_opaque), _by_path(weights)
    offered, values = {}, []
    for path, symbolic in zip(structure.paths, declared, strict=True):
        found, is_weight = _feature_of(path, symbolic.name, features)
        if found is None:
            values.append(_other(path, symbolic.name, others, features))
        elif _only_layers_read(keras, model, symbolic):
            values.append(stand_in := keras.stand_in(symbolic, batch["mask"]))
            if not is_weight:
                trade = _Traded(stand_in, found, True, features[found], gains.get(found))
                offered[id(stand_in)] = trade
        elif is_opaque(features[found]):
            raise _reads_buffers(found)
        else:
            values.append((gains if is_weight else features)[found])
    with _offering(offered):
        yield structure.unflatten(values)


def holds_buffers(keras: KerasVersion, inputs: Any) -> bool:
    """Tells whether a model's input, of any structure, needs `around_buffers`."""
    if keras.is_opaque(inputs):
        return True
    items = inputs.values() if isinstance(inputs, Mapping) else inputs
    is_nest = isinstance(inputs, Mapping | list | tuple)
    return is_nest and any(holds_buffers(keras, item) for item in items)


@contextlib.contextmanager
def around_buffers(keras: KerasVersion, model: Any, inputs: Any) -> Iterator[Any]:
    """Like `inputs_for`, for input that has the model's structure but holds buffers."""
    structure, declared = nest.flatten(keras.inputs_of(model))
    given_structure, leaves = nest.flatten(inputs, keras.is_opaque)
    given = dict(zip(given_structure.paths, leaves, strict=True))
    if len(declared) == len(leaves) == 1:
        given = {structure.paths[0]: leaves[0]}
    offered, values = {}, []
    for path, symbolic in zip(structure.paths, declared, strict=True):
        value = _other(path, symbolic.name, given, {})
        if value is not None and not keras.is_opaque(value):
            values.append(value)
            continue
        if not _only_layers_read(keras, model, symbolic):
            raise _reads_buffers(path)
        values.append(stand_in := keras.stand_in(symbolic, np.ones(symbolic.shape[0] or 1, bool)))
        if value is not None:  # None is what packing leaves of the weights.
            offered[id(stand_in)] = _Traded(stand_in, path, False, value, None)
    with _offering(offered):
        yield structure.unflatten(values)


def _reads_buffers(path: str) -> SpecError:
    return SpecError(
        f'The model\'s input "{path}" goes to another layer than TPUEmbedding, and in this batch '
        "it holds buffers, not ids. Pass it straight to TPUEmbedding, and only there.",
        path=path,
    )


@contextlib.contextmanager
def _offering(offered: dict[int, _Traded]) -> Iterator[None]:
    before = _trades.offered, _trades.taken
    _trades.offered, _trades.taken = offered, set()
    try:
        yield
        if lost := [one.path for key, one in offered.items() if key not in _trades.taken]:
            raise SpecError(
                f"{quoted(lost)} did not reach TPUEmbedding unchanged. Give each feature an "
                'Input of integers, such as Input((None,), dtype="int32"), and create the model '
                "itself outside any RematScope."
            )
    finally:
        _trades.offered, _trades.taken = before


def traded(settings: Settings, inputs: Any, weights: Any) -> tuple[Any, Any]:
    """Returns a layer's ids and weights, with the batch's in the place of any stand-ins."""
    if not _trades.offered:
        return inputs, weights
    given, paths, ids, gains = settings.matched(inputs, weights, some=True), [], [], []
    for path, _, value, gain in given:
        if (trade := _trades.offered.get(id(value))) is not None:
            if trade.is_feature and isinstance(trade.ids, Mapping) and trade.path != path:
                raise SpecError(f'The model passes "{trade.path}" as feature "{path}".', path=path)
            _trades.taken.add(id(value))
            value, gain = trade.ids, trade.weights
        paths.append(path)
        ids.append(value)
        gains.append(gain)
    has_weights = any(gain is not None for gain in gains)
    return settings.nested(paths, ids), settings.nested(paths, gains) if has_weights else None


def _by_path(values: Any, is_leaf: Any = None) -> dict[str, Any]:
    structure, leaves = nest.flatten(values, is_leaf)
    pairs = zip(structure.paths, leaves, strict=True)
    return {path: leaf for path, leaf in pairs if leaf is not None}


def _feature_of(path: str, name: str, features: Mapping[str, Any]) -> tuple[str | None, bool]:
    """Returns the feature that an input stands for, and whether it is for its weights."""
    inner = nest.ROOT_PATH if path == "features" else path.removeprefix("features/")
    for candidate in (inner, name):
        if candidate in features:
            return candidate, False
    side, _, rest = inner.partition("/")  # Of the pair (ids, weights).
    rest = rest or nest.ROOT_PATH
    return (rest, side == "1") if side in ("0", "1") and rest in features else (None, False)


def _other(path: str, name: str, others: Mapping[str, Any], features: Mapping[str, Any]) -> Any:
    for candidate in (path, name):
        if candidate in others:
            return others[candidate]
    raise ShapeError(
        f'The model has an input "{path}", and the batch has none. Key the model\'s inputs by '
        f"{quoted([*features, *others])}."
    )


def _only_layers_read(keras: KerasVersion, model: Any, symbolic: Any) -> bool:
    def is_fine(operation: Any, place: int) -> bool:
        if keras.inputs_of(operation) is not None:
            return _only_layers_read(keras, operation, operation.inputs[place])
        return isinstance(operation, keras.layer_class)

    readers = keras.readers_of(model, symbolic)
    is_output = any(output is symbolic for output in model.outputs)
    return bool(readers) and not is_output and all(is_fine(*reader) for reader in readers)
