"""The lookup where there is no embedding hardware: a gather and a weighted sum.

TensorFlow's own lookup for CPUs follows other rules. It drops sparse ids whose weight is not
positive, refuses weights on dense ids and on sequences, and cannot trace ragged ids that have an
`output_shape`.
"""

from functools import partial

import tensorflow as tf

from tpuinput._spec.specs import FeatureSpec
from tpuinput.keras._legacy import batch_size, inputs
from tpuinput.keras._shared.settings import vector_shape
from tpuinput.keras._shared.tf_blocks import Masked
from tpuinput.keras._shared.tf_lookup import combine, lookup_dense
from tpuinput.tf._ids import graph_rules
from tpuinput.tf._ids.locating import FeatureInput
from tpuinput.tf._rows import Component, count_rows
from tpuinput.tf._sparsecore.lengths import before_gaps, cleaned_lengths, has_gaps, is_dense


def lookup_feature(
    table: tf.Variable,
    feature: FeatureInput,
    size: int | None,
    *,
    cleaned: bool,
    on_tpu: bool,
) -> Masked:
    """Returns one feature's vectors, for `size` rows or, with None, for any number."""
    (path, spec, ids, weights), checks = feature, []
    if size is not None and on_tpu:
        ids, weights = inputs.dense_for_cores(feature, size)
    elif size is not None and ids.shape[0] is None:
        checks.append(batch_size.assert_rows(path, ids, size))
    with tf.control_dependencies(checks):
        cleaned = cleaned or on_tpu
        if cleaned and is_dense(ids, weights):
            vectors = lookup_dense(table, spec, ids, weights)
        else:
            rows = graph_rules.read(path, ids, weights)
            if not cleaned:
                rows, _ = graph_rules.clean(graph_rules.in_batch(path), spec, rows, mask=None)
            vectors = _lookup_rows(table, spec, rows)
        mask = mask_of(feature, size, cleaned=cleaned, on_tpu=on_tpu)
    return tf.ensure_shape(vectors, output_shape(spec, size or ids.shape[0])), mask


def mask_of(
    feature: FeatureInput, size: int | None, *, cleaned: bool, on_tpu: bool
) -> tf.Tensor | None:
    """Returns which positions of a sequence hold an id, or None for any other feature."""
    path, spec, ids, weights = feature
    if not spec.sequence:
        return None
    rows = size or ids.shape[0]

    def of_clean_rows(ids: Component) -> tf.Tensor:
        lengths = tf.cast(graph_rules.read(path, ids, None).lengths, tf.int32)
        return tf.ensure_shape(lengths, [rows])

    if not cleaned and not on_tpu:
        lengths = cleaned_lengths(path, spec, ids, weights, None)
    elif has_gaps(ids, weights):
        lengths = before_gaps(tf.expand_dims(weights, 1) if weights.shape.rank == 1 else weights)
    elif isinstance(ids, tf.Tensor):
        lengths = tf.fill(tf.shape(ids)[:1], tf.shape(ids)[1] if ids.shape.rank == 2 else 1)
    elif on_tpu:  # On the host, or the ids would go to the cores.
        lengths = tf.compat.v1.tpu.outside_compilation(of_clean_rows, ids)
    else:
        lengths = of_clean_rows(ids)
    return tf.ensure_shape(tf.sequence_mask(lengths, spec.max_length), [rows, spec.max_length])


def placeholders(feature: FeatureInput, size: int | None) -> Masked:
    """Returns zeros in the place of a feature's vectors and mask, for a call that needs shapes."""
    rows, spec = size or feature.ids.shape[0], feature.spec
    shape = vector_shape(spec, count_rows(feature.ids) if rows is None else rows)
    return tf.zeros(shape), tf.zeros(shape[:2], tf.bool) if spec.sequence else None


def output_shape(spec: FeatureSpec, rows: int | None) -> tf.TensorShape:
    """Returns the shape of a feature's vectors."""
    return tf.TensorShape(vector_shape(spec, rows))


def _lookup_rows(table: tf.Variable, spec: FeatureSpec, rows: graph_rules.GraphIds) -> tf.Tensor:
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
    combined = combine(spec, vectors, weights, add)
    return tf.reshape(combined, vector_shape(spec, -1))
