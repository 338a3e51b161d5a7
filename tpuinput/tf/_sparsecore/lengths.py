"""The lengths of a sequence's rows, which buffers and embedding hardware do not show."""

import tensorflow as tf

from tpuinput._spec.specs import FeatureSpec
from tpuinput.tf._ids import graph_rules
from tpuinput.tf._rows import Component


def is_dense(ids: Component, weights: Component | None) -> bool:
    """Tells whether the ids, and the weights if any, are plain tensors."""
    return isinstance(ids, tf.Tensor) and (weights is None or isinstance(weights, tf.Tensor))


def has_gaps(ids: Component, weights: Component | None) -> bool:
    """Tells the form of `clean(dense=True)`, where a row's trailing weights of 0 are no ids."""
    return weights is not None and is_dense(ids, weights)


def before_gaps(weights: tf.Tensor) -> tf.Tensor:
    """Returns the positions of each row up to its last weight that is not 0, as int32."""
    ends = tf.where(weights != 0, tf.range(1, tf.shape(weights)[1] + 1), 0)
    return tf.maximum(tf.reduce_max(ends, axis=1), 0)


def cleaned_lengths(
    path: str, spec: FeatureSpec, ids: Component, weights: Component | None, mask: tf.Tensor | None
) -> tf.Tensor:
    """Returns the ids that the spec's rules leave in each row, as int32. It may not check them."""
    gaps = has_gaps(ids, weights)
    rows = graph_rules.read(path, ids, weights if gaps else None)
    if gaps:
        rows, _ = graph_rules.clean(graph_rules.in_batch(path), spec, rows, mask)
        return before_gaps(rows.dense(None, spec.max_length)[1])
    lengths = graph_rules.cleaned_lengths(
        spec, rows._replace(values=tf.cast(rows.values, tf.int64))
    )
    return lengths if mask is None else tf.where(mask, lengths, 0)
