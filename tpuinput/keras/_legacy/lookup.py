"""The lookup where there is no embedding hardware: a gather and a weighted sum.

TensorFlow's own lookup for CPUs follows other rules. It drops sparse ids whose weight is not
positive, refuses weights on dense ids and on sequences, and cannot trace ragged ids that have an
`output_shape`.
"""

from collections.abc import Callable
from functools import partial

import tensorflow as tf

from tpuinput._spec.specs import FeatureSpec
from tpuinput.keras._legacy import batch_size, inputs
from tpuinput.keras._legacy._compat import set_mask
from tpuinput.keras._shared.settings import vector_shape
from tpuinput.tf._ids import graph_rules
from tpuinput.tf._ids.locating import FeatureInput

_Masked = tuple[tf.Tensor, tf.Tensor | None]  # Vectors, and their mask if they are a sequence's.


def lookup_feature(
    table: tf.Variable,
    feature: FeatureInput,
    size: int | None,
    *,
    cleaned: bool,
    on_tpu: bool,
) -> tf.Tensor:
    """Returns one feature's vectors, for `size` rows or, with None, for any number."""
    (path, spec, ids, weights), checks = feature, []
    if size is not None and on_tpu:
        ids, weights = inputs.dense_for_cores(feature, size)
    elif size is not None and ids.shape[0] is None:
        checks.append(batch_size.assert_rows(path, ids, size))
    with tf.control_dependencies(checks):
        cleaned = cleaned or on_tpu
        if cleaned and inputs.is_dense(ids, weights):
            vectors, mask = lookup_dense(table, spec, ids, weights)
        else:
            rows = graph_rules.read(path, ids, weights)
            if not cleaned:
                rows, _ = graph_rules.clean(graph_rules.in_batch(path), spec, rows, mask=None)
            vectors, mask = _lookup_rows(table, spec, rows)
    vectors = tf.ensure_shape(vectors, shape := output_shape(spec, size or ids.shape[0]))
    if spec.sequence:
        set_mask(vectors, tf.ensure_shape(mask, shape[:2]))
    return vectors


def output_shape(spec: FeatureSpec, rows: int | None) -> tf.TensorShape:
    """Returns the shape of a feature's vectors."""
    return tf.TensorShape(vector_shape(spec, rows))


def _lookup_rows(table: tf.Variable, spec: FeatureSpec, rows: graph_rules.GraphIds) -> _Masked:
    """Looks up clean ids that come as values and row splits."""
    vectors = tf.gather(table, rows.values)
    weights = tf.ones_like(rows.values, tf.float32) if rows.weights is None else rows.weights
    weights = tf.cast(weights, tf.float32)[:, None]
    samples = tf.ragged.row_splits_to_segment_ids(rows.splits)
    count = tf.size(rows.splits, tf.int64) - 1
    if spec.sequence:
        positions = tf.range(tf.size(samples, tf.int64)) - tf.gather(rows.splits, samples)
        samples, count = samples * spec.max_length + positions, count * spec.max_length
    add = partial(tf.math.unsorted_segment_sum, segment_ids=samples, num_segments=count)
    combined = _combine(spec, vectors, weights, add)
    if not spec.sequence:
        return combined, None
    mask = tf.reshape(add(weights) != 0, [-1, spec.max_length])
    return tf.reshape(combined, [-1, spec.max_length, spec.table.dim]), mask


def lookup_dense(
    table: tf.Variable, spec: FeatureSpec, ids: tf.Tensor, weights: tf.Tensor | None
) -> _Masked:
    """Is `_lookup_rows` for `[batch]` or `[batch, width]`, in ops that XLA compiles."""
    if weights is None:
        weights = tf.ones_like(ids, tf.float32)
    ids, weights = (t[:, None] if t.shape.rank == 1 else t for t in (ids, weights))
    weights = tf.cast(weights, tf.float32)
    if spec.sequence:
        gap = [[0, 0], [0, spec.max_length - tf.shape(ids)[1]]]
        shape = [ids.shape[0], spec.max_length]
        ids, weights = (tf.ensure_shape(tf.pad(t, gap), shape)[..., None] for t in (ids, weights))
    mask = weights[..., 0] != 0 if spec.sequence else None
    add = partial(tf.reduce_sum, axis=-2)
    return _combine(spec, tf.gather(table, ids), weights[..., None], add), mask


def _combine(
    spec: FeatureSpec, vectors: tf.Tensor, weights: tf.Tensor, add: Callable[[tf.Tensor], tf.Tensor]
) -> tf.Tensor:
    total = add(vectors * weights)
    if spec.table.combiner == "sum":
        return total
    if spec.table.combiner == "mean":
        return tf.math.divide_no_nan(total, add(weights))
    # The root has no gradient at 0, which an empty row would turn into NaN for learned weights.
    squares = add(weights * weights)
    return total * tf.where(squares > 0, tf.math.rsqrt(tf.where(squares > 0, squares, 1.0)), 0.0)
