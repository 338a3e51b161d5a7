"""Finds the ids and weights in a dataset's element, checks their types, and puts others there."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from tpuinput._spec import rules
from tpuinput._spec.checks import quoted
from tpuinput._spec.errors import BatchError, ShapeError
from tpuinput._spec.specs import FeatureSpec, flatten_features
from tpuinput.tf._elements import TENSOR_SPECS, check_batched, is_none
from tpuinput.tf._rows import Component, ComponentSpec

_ID_KEYS = ("features", "sparse_features")  # Ours, and that of Recommenders' `Ranking`.

Keys = tuple[int | str, ...]  # Lead from an element to a part of it, such as `(0, "features")`.


class FeatureInput(NamedTuple):
    """What an element holds for one feature: tensors, or stand-ins such as their specs."""

    path: str
    spec: FeatureSpec
    ids: Any
    weights: Any  # None if the feature has none.

    def check(self) -> None:
        """Refuses type specs that are not those of ids and weights."""
        check_ids(self.path, self.ids)
        if self.weights is not None:
            check_weights(self.path, self.weights)


class IdLocation(NamedTuple):
    """Where a dataset's elements hold their ids. The methods take an element or a stand-in."""

    features: Any
    route: Keys  # To the ids' place.
    paired: bool  # Whether that holds `(ids, weights)`.
    mask_routes: list[Keys]

    def pair(self, element: Any) -> tuple[Any, Any]:
        """Returns the ids and the weights, or None, that the ids' place holds."""
        place = _follow(element, self.route)
        return (place[0], place[1]) if self.paired else (place, None)

    def inputs(self, element: Any) -> list[FeatureInput]:
        """Returns each feature's part of what the ids' place holds, in leaf order."""
        (structure, specs), (ids, weights) = flatten_features(self.features), self.pair(element)
        ids = structure.match(_prune(self.features, ids), "the element")
        weights = structure.match(weights, "the weights", optional=True)
        weights = [None if is_none(leaf) else leaf for leaf in weights]
        return list(map(FeatureInput, structure.paths, specs, ids, weights))

    def masks(self, element: Any) -> list[Any]:
        """Returns the masks that apply to the ids."""
        return [_follow(element, route) for route in self.mask_routes]


def find_ids(features: Any, spec: Any, weighted: bool | None, masked: bool) -> IdLocation:
    """Looks through an element's spec for the ids, and notes the masks on the way to them."""
    route: Keys = ()
    masks: list[Keys] = []
    if masked:
        if not (isinstance(spec, tuple) and len(spec) == 2 and _is_mask(spec[1])):
            raise ShapeError(
                'masked=True needs elements of (batch, mask), as remainder="pad" gives.'
            )
        route, masks, spec = (0,), [(1,)], spec[0]
    while weighted or not _holds(features, spec):
        pair = isinstance(spec, tuple) and len(spec) == 2 and _holds(features, spec[0])
        if pair and (_are_weights(features, spec[1]) if weighted is None else weighted):
            return IdLocation(features, route, True, masks)
        if isinstance(spec, tuple) and spec and not _is_near(features, spec):
            key: int | str = 0
        elif isinstance(spec, Mapping) and (keys := [name for name in _ID_KEYS if name in spec]):
            key = keys[0]
            if _is_mask(spec.get("mask")):
                masks.append((*route, "mask"))
        elif weighted and _holds(features, spec):
            raise ShapeError("weighted=True needs the ids to be the first of (ids, weights).")
        else:
            break  # The error comes when the features are matched to this.
        route, spec = (*route, key), spec[key]
    return IdLocation(features, route, False, masks)


def _follow(value: Any, route: Keys) -> Any:
    return _follow(value[route[0]], route[1:]) if route else value


def replace_at(value: Any, route: Keys, new: Any) -> Any:
    """Returns a copy of `value` that has `new` at the end of a route of keys."""
    if not route:
        return new
    return _replace_items(value, {route[0]: replace_at(value[route[0]], route[1:], new)})


def _prune(features: Any, value: Any) -> Any:
    """Leaves out the keys that are not features. A dict that lacks one stays, for the error."""
    if isinstance(features, Mapping) and isinstance(value, Mapping):
        if features.keys() <= value.keys():
            return {key: _prune(features[key], value[key]) for key in features}
    elif isinstance(features, list | tuple) and _holds(features, value):
        return _replace_items(value, dict(enumerate(map(_prune, features, value))))
    return value


def fill(features: Any, value: Any, leaves: Iterator[Component | None]) -> Any:
    """Returns `value` with the next of `leaves` at each feature. None gives just the features."""
    if isinstance(features, FeatureSpec):
        return next(leaves)
    keys = sorted(features) if isinstance(features, Mapping) else range(len(features))
    items = {k: fill(features[k], None if value is None else value[k], leaves) for k in keys}
    return _replace_items(features if value is None else value, items)


def _replace_items(container: Any, items: Mapping[Any, Any]) -> Any:
    """Returns a copy of a dict or tuple with some items changed."""
    if isinstance(container, Mapping):
        changed = copy.copy(container) if isinstance(container, dict) else dict(container)
        changed.update(items)
        return changed
    values = [items.get(index, item) for index, item in enumerate(container)]
    # A list becomes a tuple: tf.data would stack its items into one tensor.
    return type(container)(*values) if hasattr(container, "_fields") else tuple(values)


def _is_mask(spec: Any) -> bool:
    return isinstance(spec, tf.TensorSpec) and spec.dtype == tf.bool and spec.shape.rank == 1


def _check_tensor(path: str, spec: ComponentSpec) -> None:
    """Refuses a spec that is not of a batch of ids or weights."""
    if not isinstance(spec, TENSOR_SPECS):
        found = f"a dict of {quoted(spec)}" if isinstance(spec, Mapping) else "no tensor"
        raise ShapeError(f'"{path}" must be a dense, ragged or sparse tensor, but is {found}.')
    check_batched(path, spec)
    rules.check_rank(f'feature "{path}"', spec.shape, path)


def check_ids(path: str, spec: ComponentSpec) -> None:
    """Refuses a spec that is not of a batch of integer ids."""
    _check_tensor(path, spec)
    if not spec.dtype.is_integer:
        way_out = rules.how_to_get_integers(spec.dtype.is_floating)
        raise BatchError(
            f'feature "{path}": ids must be integers, not {spec.dtype.name}. {way_out}', path=path
        )


def check_weights(path: str, spec: ComponentSpec) -> None:
    """Refuses a spec that is not of a batch of real numbers."""
    _check_tensor(f"{path} (weights)", spec)
    if spec.dtype == tf.string or spec.dtype.is_complex:
        raise rules.unreal_weights(path)


def _holds(features: Any, value: Any) -> bool:
    if isinstance(features, Mapping):
        return isinstance(value, Mapping) and all(
            key in value and _holds(features[key], value[key]) for key in features
        )
    if isinstance(features, list | tuple):
        same_length = isinstance(value, tuple) and len(value) == len(features)
        return same_length and all(map(_holds, features, value))
    return not isinstance(value, Mapping | tuple)


def _is_near(features: Any, value: tuple[Any, ...]) -> bool:
    """Tells a tuple of tensors that should have matched the features from one to look inside."""
    return isinstance(features, list | tuple) and not isinstance(value[0], Mapping | tuple)


def _are_weights(features: Any, value: Any) -> bool:
    if isinstance(features, FeatureSpec):
        # A dense float beside the only feature is more likely its label.
        uneven = isinstance(value, tf.RaggedTensorSpec | tf.SparseTensorSpec)
        return uneven and value.dtype.is_floating
    if isinstance(features, Mapping):
        follows = isinstance(value, Mapping) and bool(value.keys() & features.keys())
    else:
        follows = isinstance(value, tuple) and len(value) == len(features)
    tensors = [leaf for leaf in tf.nest.flatten(value) if isinstance(leaf, TENSOR_SPECS)]
    return follows and all(leaf.dtype.is_floating for leaf in tensors)
