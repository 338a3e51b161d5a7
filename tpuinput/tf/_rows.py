"""Counts, pads and pins the rows of dense, ragged and sparse tensors, in the graph."""

from collections.abc import Sequence
from typing import TypeAlias

import tensorflow as tf

from tpuinput.tf._assertions import MessagePart, forbid

Component: TypeAlias = tf.Tensor | tf.RaggedTensor | tf.SparseTensor
ComponentSpec: TypeAlias = tf.TensorSpec | tf.RaggedTensorSpec | tf.SparseTensorSpec


def count_rows(tensor: Component) -> tf.Tensor:
    """Returns the first dimension, as int64."""
    if isinstance(tensor, tf.RaggedTensor):
        return tf.cast(tensor.nrows(), tf.int64)
    return tf.shape(tensor, tf.int64)[0]


def common_rows(paths: Sequence[str], tensors: Sequence[Component]) -> tf.Tensor:
    """Returns the number of rows that all tensors have, and fails if they differ."""
    static = {tensor.shape[0] for tensor in tensors}
    if len(static) == 1 and None not in static:
        return tf.constant(static.pop(), tf.int64)
    counts = tf.stack([count_rows(tensor) for tensor in tensors])

    def message(other: tf.Tensor) -> list[MessagePart]:
        return [
            *(f'"{paths[0]}" has ', counts[0], ' rows but "', tf.gather(paths, other), '" has '),
            *(counts[other], ". All parts of a batch must have the same rows."),
        ]

    with tf.control_dependencies([forbid(counts != counts[0], message)]):
        return tf.identity(counts[0])


def pad_rows(tensor: Component, extra: tf.Tensor) -> Component:
    """Adds `extra` rows: zeros to a dense tensor, empty rows to the others."""
    if isinstance(tensor, tf.SparseTensor):
        more = tf.pad([extra], [[0, tensor.shape.rank - 1]])
        padded = tf.SparseTensor(tensor.indices, tensor.values, tensor.dense_shape + more)
        padded.set_shape([None, *tensor.shape[1:]])
        return padded
    if isinstance(tensor, tf.RaggedTensor):
        splits, width = tensor.row_splits, tensor.uniform_row_length
        if width is None:
            splits = tf.concat([splits, tf.fill([extra], splits[-1])], 0)
            return tf.RaggedTensor.from_row_splits(tensor.values, splits, validate=False)
        values = pad_rows(tensor.values, extra * tf.cast(width, tf.int64))
        rows = tensor.nrows() + tf.cast(extra, splits.dtype)
        return tf.RaggedTensor.from_uniform_row_length(values, width, rows, validate=False)

    def longer() -> tf.Tensor:
        shape = tf.concat([[extra], tf.shape(tensor, tf.int64)[1:]], 0)
        return tf.concat([tensor, tf.zeros(shape, tensor.dtype)], 0)

    # Nearly every batch is full, and concat would copy it.
    padded = tf.cond(extra > 0, longer, lambda: tensor)
    return tf.ensure_shape(padded, [None, *tensor.shape[1:]])


def with_shape(tensor: Component, shape: tf.TensorShape | Sequence[int | None]) -> Component:
    """Returns the tensor with a static shape that the caller knows it to have."""
    shape = tf.TensorShape(shape)
    if isinstance(tensor, tf.SparseTensor):
        dense_shape = with_constants(tensor.dense_shape, shape)
        return tf.SparseTensor(tf.identity(tensor.indices), tensor.values, dense_shape)
    if isinstance(tensor, tf.RaggedTensor):
        values = with_shape(tensor.values, [None, *shape[2:]])
        if shape[1] is not None:
            rows = tensor.nrows() if shape[0] is None else shape[0]
            width = tf.constant(shape[1], tensor.row_splits.dtype)
            return tf.RaggedTensor.from_uniform_row_length(values, width, rows, validate=False)
        splits = tf.ensure_shape(tensor.row_splits, [None if shape[0] is None else shape[0] + 1])
        return tf.RaggedTensor.from_row_splits(values, splits, validate=False)
    return tf.ensure_shape(tensor, shape)


def with_constants(dense_shape: tf.Tensor, shape: tf.TensorShape) -> tf.Tensor:
    """Writes known sizes into a dense_shape. Unlike `set_shape`, that outlasts the next op."""
    sizes = [dense_shape[axis] if size is None else size for axis, size in enumerate(shape)]
    return tf.stack([tf.convert_to_tensor(size, tf.int64) for size in sizes])


def with_rows(tensor: Component, rows: int | None) -> Component:
    """Returns the tensor with a static first dimension that the caller knows it to have."""
    if tensor.shape.rank is None:
        return tensor
    return with_shape(tensor, [rows, *tensor.shape[1:]])


def no_rows(spec: ComponentSpec) -> Component:
    """Returns a batch of 0 rows that fits `spec` in its other dimensions."""
    # An unknown size becomes 1, not 0: a mean over it must stay finite once rows are padded on.
    shape = [0, *(1 if size is None else size for size in spec.shape[1:])]
    if isinstance(spec, tf.SparseTensorSpec):
        return tf.SparseTensor(
            tf.zeros([0, len(shape)], tf.int64), tf.zeros([0], spec.dtype), shape
        )
    if isinstance(spec, tf.RaggedTensorSpec):
        values = tf.zeros([0, *shape[spec.ragged_rank + 1 :]], spec.dtype)
        splits = [tf.zeros([1], spec.row_splits_dtype)] * spec.ragged_rank
        empty = tf.RaggedTensor.from_nested_row_splits(values, splits, validate=False)
        return with_shape(empty, [0, *spec.shape[1:]])
    return tf.zeros(shape, spec.dtype)
