"""`Packed.replicated`, in TensorFlow ops."""

from collections.abc import Sequence

import tensorflow as tf

from tpuinput._plan.stack import Replicated
from tpuinput.tf._ids import graph_rules
from tpuinput.tf._rows import Component, count_rows
from tpuinput.tf._sparsecore.writer import require_rows


def dense_ids(
    features: Sequence[Replicated],
    ids: Sequence[Component],
    weights: Sequence[Component | None],
    mask: tf.Tensor | None,
    rows: int,
) -> dict[str, tuple[tf.Tensor, tf.Tensor]]:
    """Returns `(ids, weights)` by path, from the tensors of all the plan's features."""
    dense = {}
    for leaf, path, spec in features:
        is_static = ids[leaf].shape[0] is not None
        checks = [] if is_static else [require_rows(path, count_rows(ids[leaf]), rows)]
        with tf.control_dependencies(checks):
            given = graph_rules.read(path, ids[leaf], weights[leaf])
        kept, _ = graph_rules.clean(graph_rules.in_batch(path), spec, given, mask)
        dense[path] = kept.dense(rows, spec.max_length)
    return dense


def as_one(dense: dict[str, tuple[tf.Tensor, tf.Tensor]]) -> tf.Tensor:
    """Returns them side by side as int32, since each tensor costs tf.data time."""
    return tf.concat([tf.bitcast(part, tf.int32) for pair in dense.values() for part in pair], 1)


def apart(features: Sequence[Replicated], joined: tf.Tensor) -> list[tuple[tf.Tensor, tf.Tensor]]:
    """Undoes `as_one`."""
    parts = tf.split(joined, [feature.spec.max_length for feature in features for _ in range(2)], 1)
    weights = (tf.bitcast(bits, tf.float32) for bits in parts[1::2])
    return list(zip(parts[::2], weights, strict=True))
