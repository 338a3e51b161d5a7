"""Finds the per-core batch size in a nest of shapes."""

import reprlib
from typing import Any

import numpy as np

from tpuinput._spec import nest
from tpuinput._spec.checks import whole_number
from tpuinput._spec.errors import ShapeError
from tpuinput._spec.specs import Features, flatten_features

Dims = tuple[int | None, ...]


def per_core_batch_size(
    shapes: Any, *, features: Features | None = None, expected: int | None = None
) -> int:
    """Returns the batch size that the shapes of one core's input agree on.

    Use it in a layer's `build`, to find the static batch size that a TPU needs.

    Args:
        shapes: A nest whose leaves are `TensorShape`s, tuples of ints and None, or anything with
            a `.shape`. Unknown first dimensions and unknown ranks are skipped.
        features: A nest of `FeatureSpec` with the same structure as `shapes`. If given, it
            decides what a leaf of `shapes` is.
        expected: The size to return if no shape has a known one. Known sizes must equal it.

    Returns:
        The first dimension of the shapes.

    Raises:
        ShapeError: The nest is empty, a shape has rank 0 or a first dimension of 0, two sizes
            differ, or no size is known.

    Example:
        >>> import tpuinput
        >>> tpuinput.per_core_batch_size({"user": (32,), "history": (None, None), "query": (32, 5)})
        32
        >>> tpuinput.per_core_batch_size({"history": (None, None)}, expected=32)
        32
    """
    if expected is not None:
        expected = whole_number("expected", expected, error=ShapeError)
    if features is None:
        structure, leaves = nest.flatten(shapes, is_leaf=_is_shape)
    else:
        structure, _ = flatten_features(features)
        leaves = structure.match(shapes, "the shapes")
    if not leaves:
        raise ShapeError("The nest of shapes is empty, so it has no batch size.")

    sizes = zip(structure.paths, map(_batch_size, structure.paths, leaves), strict=True)
    known = ((path, size) for path, size in sizes if size is not None)
    first_path, first_size = next(known, ("", expected))
    if first_size is None:
        raise ShapeError(
            "No shape has a known batch size, as happens when all features are sparse or the "
            "last batch may be short. Give the size (expected=, or per_core_batch_size= on a "
            "layer), or batch with a static size (drop_remainder=True, or pad the last batch)."
        )
    for path, size in known:
        if size != first_size:
            raise ShapeError(
                f'"{first_path}" has a batch size of {first_size} but "{path}" has {size}. '
                "Batch all features together, so that they have the same rows.",
                path=path,
                value=size,
            )
    if expected not in (None, first_size):
        raise ShapeError(
            f'"{first_path}" has a batch size of {first_size}, but {expected} per core was '
            "expected. Check that the input is one core's share of the global batch.",
            path=first_path,
            value=first_size,
        )
    return first_size


def dims_of(path: str, leaf: Any) -> Dims | None:
    """Returns the dimensions of a shape, or of what has one. None means an unknown rank."""
    shape = getattr(leaf, "shape", leaf)
    if shape is None:
        return None
    if hasattr(shape, "as_list"):
        return None if shape.rank is None else tuple(shape.as_list())
    if not isinstance(shape, list | tuple) or not all(map(_is_dim, shape)):
        raise ShapeError(
            f'"{path}": {reprlib.repr(leaf)} is not a shape. Pass a TensorShape, a tuple of ints '
            "and None, or something with a .shape.",
            path=path,
        )
    return tuple(None if dim is None else int(dim) for dim in shape)


def _is_dim(value: Any) -> bool:
    return value is None or (isinstance(value, int | np.integer) and not isinstance(value, bool))


def _is_shape(container: nest.Nest[Dims]) -> bool:
    if not isinstance(container, list | tuple) or hasattr(container, "_fields"):
        return False
    # An empty tuple is the shape of a scalar; an empty list is an empty nest.
    return all(map(_is_dim, container)) if container else isinstance(container, tuple)


def _batch_size(path: str, leaf: Any) -> int | None:
    dims = dims_of(path, leaf)
    if dims is None:
        return None
    if not dims:
        raise ShapeError(
            f'"{path}" has rank 0, so it has no batch dimension. Batch the input first.', path=path
        )
    if dims[0] is not None and dims[0] < 1:
        raise ShapeError(
            f'"{path}" has a batch size of {dims[0]}. Every core needs at least one row: pad a '
            "short batch, and write an unknown size as None.",
            path=path,
            value=dims[0],
        )
    return dims[0]
