"""Checks the shapes of a dataset's elements, and tells the dataset what it may then assume."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tpuinput._spec.errors import ShapeError
from tpuinput._spec.resolver import dims_of
from tpuinput.tf import _compat
from tpuinput.tf._assertions import forbid, require
from tpuinput.tf._elements import NONE_SPEC, Components, check_dataset, map_elements
from tpuinput.tf._rows import Component, ComponentSpec, count_rows, with_shape


def assert_element_shape(expected_shapes: Any) -> Callable[[tf.data.Dataset], tf.data.Dataset]:
    """Returns a step for `Dataset.apply` that checks shapes and makes them static.

    It uses only TensorFlow ops, so the dataset can be checkpointed, and can run on a tf.data
    service worker that has no tpuinput.

    Args:
        expected_shapes: A shape for each dense, ragged or sparse tensor, in the structure of an
            element. A shape is a `TensorShape`, a list or tuple of ints and None, or a type spec. A
            part that is None or left out of a dict is not checked. A number for a ragged dimension
            means that every row has that length.

    Returns:
        A function from dataset to dataset, whose `element_spec` has the merged shapes. It raises
        `ShapeError`, a `ValueError`, for a conflict that is known statically. Any other conflict
        raises `tf.errors.InvalidArgumentError` when the element is read.

    Example:
        >>> import tensorflow as tf
        >>> import tpuinput.tf
        >>> rows = tf.data.Dataset.from_tensor_slices(tf.ragged.constant([[1], [2, 3]])).batch(2)
        >>> rows.apply(tpuinput.tf.assert_element_shape([2, None])).element_spec.shape
        TensorShape([2, None])
    """

    def apply(dataset: tf.data.Dataset) -> tf.data.Dataset:
        check_dataset(dataset)
        components = Components.of(dataset.element_spec)
        wanted = components.flatten(expected_shapes, "the expected shapes")
        shapes = list(map(_merged, components.paths, components.specs, wanted))

        def check(element: Any) -> Any:
            tensors = map(_checked, components.paths, components.flatten(element), shapes)
            return components.unflatten(map(_keep_ragged, components.specs, tensors))

        checked = map_elements(dataset, check)
        if not any(map(_is_ragged_row, components.specs)):
            return checked
        specs = components.flatten(checked.element_spec)
        for n, spec in enumerate(components.specs):
            if _is_ragged_row(spec):
                specs[n] = tf.RaggedTensorSpec(shapes[n], spec.dtype, 0, spec.row_splits_dtype)
        return _compat.WithSpec(checked, components.unflatten(specs, NONE_SPEC))

    return apply


def _is_ragged_row(spec: ComponentSpec) -> bool:
    return isinstance(spec, tf.RaggedTensorSpec) and spec.ragged_rank == 0


def _keep_ragged(spec: ComponentSpec, tensor: Component) -> Component:
    # `map` hands over one row of a ragged tensor as a dense tensor. If it stayed one, a later
    # `batch` would refuse rows of unequal length.
    if not _is_ragged_row(spec):
        return tensor
    return tf.raw_ops.RaggedTensorToVariant(
        rt_nested_splits=[], rt_dense_values=tensor, batched_input=False
    )


def _merged(path: str, spec: ComponentSpec, expected: Any) -> tf.TensorShape:
    dims = dims_of(path, expected)
    if any(size is not None and size < 0 for size in dims or ()):
        raise ShapeError(f'"{path}": {dims} has a negative size. Write an unknown size as None.')
    shape = tf.TensorShape(dims)
    if not spec.shape.is_compatible_with(shape):
        raise ShapeError(f'"{path}" has shape {spec.shape}, but {shape} is expected.')
    return spec.shape.merge_with(shape)


def _checked(path: str, tensor: Component, shape: tf.TensorShape) -> Component:
    if shape.rank is None or tensor.shape == shape:
        return tensor
    if isinstance(tensor, tf.RaggedTensor):
        checks = _ragged_checks(path, tensor, shape)
    else:
        sparse = isinstance(tensor, tf.SparseTensor)
        found = tensor.dense_shape if sparse else tf.shape(tensor, tf.int64)
        words = [f'"{path}" has shape ', found, f", but {shape} is expected."]
        checks = [require(_matches(found, shape), lambda: words)]
    with tf.control_dependencies(checks):
        return with_shape(tensor, shape)


def _matches(found: tf.Tensor, shape: tf.TensorShape) -> tf.Tensor:
    wanted = tf.constant([-1 if size is None else size for size in shape], tf.int64)
    sizes = tf.pad(found, [[0, shape.rank]])[: shape.rank]  # Comparable, whatever its rank is.
    return (tf.size(found) == shape.rank) & tf.reduce_all((wanted < 0) | (sizes == wanted))


def _ragged_checks(path: str, tensor: tf.RaggedTensor, shape: tf.TensorShape) -> list[tf.Tensor]:
    def along(axis: int, sizes: tf.Tensor) -> tf.Tensor:
        return forbid(
            sizes != shape[axis],
            lambda wrong: [
                *(f'"{path}" has a size of ', sizes[wrong], f" on axis {axis}"),
                *((" (row ", wrong, ")") if axis == 1 else ()),
                f", but shape {shape} is expected.",
            ],
        )

    sizes = [count_rows(tensor)[None], *tensor.nested_row_lengths()]
    checks = [along(axis, size) for axis, size in enumerate(sizes) if shape[axis] is not None]
    inner = tf.shape(tensor.flat_values, tf.int64)[1:]
    words = [f'"{path}" has innermost dimensions ', inner, f", but shape {shape} is expected."]
    return [*checks, require(_matches(inner, shape[len(sizes) :]), lambda: words)]
