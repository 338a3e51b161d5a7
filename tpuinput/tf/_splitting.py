"""Cuts a batch into the replicas' shards by row offsets, and rebuilds tensors from the pieces.

The shards leave the dataset as plain tensors. TensorFlow takes a ragged or sparse batch
apart into rows and joins the rows again, which is where its time goes. Each new iterator
compiles this graph, at a cost that grows with its ops, so they are few.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from tpuinput.tf._assertions import check
from tpuinput.tf._rows import Component, ComponentSpec, with_constants, with_shape

Pieces = Sequence[tf.Tensor]  # Shards as plain tensors, in the order that `join` takes them.


def split(path: str, tensor: Component, shards: Sequence[int], total: int, rows: int) -> Pieces:
    """Returns the pieces of some shards of a tensor.

    Args:
        path: The tensor's name in messages.
        tensor: A dense, ragged or sparse tensor of `total * rows` rows.
        shards: The shards to keep, which follow each other.
        total: The shards that the tensor holds.
        rows: The rows of a shard.
    """
    count, start, end = len(shards), shards[0] * rows, (shards[-1] + 1) * rows
    if isinstance(tensor, tf.SparseTensor):
        return _split_sparse(path, tensor, range(start, end + 1, rows), total * rows)
    if isinstance(tensor, tf.RaggedTensor):
        cuts = tensor.row_splits[start : end + 1 : rows]
        ends = tf.reshape(tensor.row_splits[start + 1 : end + 1], [count, rows])
        splits = tf.pad(ends - cuts[:-1, None], [[0, 0], [1, 0]])
        return [*tf.unstack(splits), *_split_values(tensor.values, cuts, count, count == total)]
    return list(tf.split(tensor if count == total else tensor[start:end], count))


def join(spec: ComponentSpec, pieces: Iterator[tf.Tensor], count: int) -> list[Component]:
    """Returns `count` tensors of `spec`, made of the next `pieces`."""

    def take() -> list[tf.Tensor]:
        return [next(pieces) for _ in range(count)]

    if isinstance(spec, tf.TensorSpec):
        return take()
    if isinstance(spec, tf.SparseTensorSpec):
        dense_shape = next(pieces)
        if not tf.executing_eagerly():
            dense_shape = with_constants(dense_shape, spec.shape)
        return [tf.SparseTensor(*pair, dense_shape) for pair in zip(take(), take(), strict=True)]
    levels = [take() for _ in range(spec.ragged_rank)]
    tensors = take()
    for level in reversed(levels):
        pairs = zip(tensors, level, strict=True)
        tensors = [tf.RaggedTensor.from_row_splits(*pair, validate=False) for pair in pairs]
    static = all(size is None for size in spec.shape.as_list()[1 : spec.ragged_rank + 1])
    return tensors if static else [with_shape(tensor, spec.shape) for tensor in tensors]


def shards_of(
    path: str, tensor: Component, shards: Sequence[int], total: int, rows: int
) -> list[Component]:
    """Like `split`, but joins each shard's pieces into a tensor."""
    spec = shard_spec(tf.type_spec_from_value(tensor), rows)
    return join(spec, iter(split(path, tensor, shards, total, rows)), len(shards))


def shard_spec(spec: ComponentSpec, rows: int) -> ComponentSpec:
    """Returns the type spec of `rows` rows of a batch."""
    shape = [rows, *spec.shape[1:]]
    if isinstance(spec, tf.RaggedTensorSpec):
        return tf.RaggedTensorSpec(shape, spec.dtype, spec.ragged_rank, spec.row_splits_dtype)
    if isinstance(spec, tf.SparseTensorSpec):
        return tf.SparseTensorSpec(shape, spec.dtype)
    return tf.TensorSpec(shape, spec.dtype)


def _split_values(
    values: tf.Tensor | tf.RaggedTensor, cuts: tf.Tensor, count: int, whole: bool
) -> Pieces:
    """Returns the pieces of `values[cuts[n]:cuts[n + 1]]`. `whole` says that they cover it."""
    if isinstance(values, tf.RaggedTensor):
        ends = tf.unstack(cuts, count + 1)
        splits = [values.row_splits[ends[n] : ends[n + 1] + 1] for n in range(count)]
        inner = _split_values(values.values, tf.gather(values.row_splits, cuts), count, whole)
        return [*(part - part[0] for part in splits), *inner]
    kept = values if whole else values[cuts[0] : cuts[-1]]
    return list(tf.split(kept, cuts[1:] - cuts[:-1], num=count))


def _split_sparse(path: str, tensor: tf.SparseTensor, bounds: range, batch_size: int) -> Pieces:
    count, rank, whole = len(bounds) - 1, tensor.shape.rank, bounds[-1] - bounds[0] == batch_size
    ordered = tf.sparse.reorder(tensor)  # One quick pass, and no copy, if it is in order already.
    row_ids = tf.unstack(ordered.indices, rank, axis=1)[0]  # Twice as fast as a strided slice.
    found = tf.searchsorted(row_ids, np.array([0, *bounds, batch_size]), out_type=tf.int64)
    inside = found[-1] - found[0] == tf.size(row_ids, tf.int64)
    checked = check(inside, f'"{path}" has an index outside its dense_shape.')
    with tf.control_dependencies([checked]):
        cuts = found[1:-1]
    flat = _split_values(tf.reshape(ordered.indices, [-1]), cuts * rank, count, whole)
    indices = [tf.reshape(part, [-1, rank]) for part in flat]
    for n, start in enumerate(bounds[:-1]):
        if start:
            indices[n] = tf.nn.bias_add(indices[n], np.array([-start] + [0] * (rank - 1)))
    dense_shape = tf.concat([[bounds.step], tensor.dense_shape[1:]], 0)
    return [dense_shape, *indices, *_split_values(ordered.values, cuts, count, whole)]
