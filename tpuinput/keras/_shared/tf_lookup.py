"""A gather and a weighted sum, in TensorFlow ops."""

from collections.abc import Callable
from functools import partial

import tensorflow as tf

from tpuinput._spec.specs import FeatureSpec


def lookup_dense(
    table: tf.Variable, spec: FeatureSpec, ids: tf.Tensor, weights: tf.Tensor | None
) -> tf.Tensor:
    """Looks up clean ids of `[batch]` or `[batch, width]`, in ops that XLA compiles."""
    if weights is None:
        weights = tf.ones_like(ids, tf.float32)
    ids, weights = (t[:, None] if t.shape.rank == 1 else t for t in (ids, weights))
    weights = tf.cast(weights, tf.float32)
    if spec.sequence:
        gap = [[0, 0], [0, spec.max_length - tf.shape(ids)[1]]]
        shape = [ids.shape[0], spec.max_length]
        ids, weights = (tf.ensure_shape(tf.pad(t, gap), shape)[..., None] for t in (ids, weights))
    return combine(spec, tf.gather(table, ids), weights[..., None], partial(tf.reduce_sum, axis=-2))


def combine(
    spec: FeatureSpec, vectors: tf.Tensor, weights: tf.Tensor, add: Callable[[tf.Tensor], tf.Tensor]
) -> tf.Tensor:
    """Applies the table's combiner. `add` sums the entries of each sample."""
    total = add(vectors * weights)
    if spec.table.combiner == "sum":
        return total
    if spec.table.combiner == "mean":
        return tf.math.divide_no_nan(total, add(weights))
    # The root has no gradient at 0, which an empty row would turn into NaN for learned weights.
    squares = add(weights * weights)
    return total * tf.where(squares > 0, tf.math.rsqrt(tf.where(squares > 0, squares, 1.0)), 0.0)
