"""Crosses in TensorFlow ops. `_parse/derived/crosses.py` is the definition."""

from collections.abc import Sequence

import tensorflow as tf

from tpuinput._batch.cleaning import lenient
from tpuinput._config.model import FeatureSource
from tpuinput._parse.derived.crosses import MAX_COMBINATIONS, too_many_combinations
from tpuinput._spec.rules import Parts
from tpuinput.tf._ids import graph_rules
from tpuinput.tf._ids.graph_rules import GraphIds
from tpuinput.tf._read.refusals import CheckedColumn


def ids_to_cross(source: FeatureSource, rows: GraphIds) -> GraphIds:
    """Returns a feature's clean ids, but for those of weight 0. It refuses none."""
    if rows.weights is not None:  # A row that is skipped may have a weight that cleaning refuses.
        rows = rows._replace(weights=tf.cast(rows.weights != 0, tf.float32))
    place = graph_rules.in_batch(source.path)
    rows = graph_rules.clean(place, lenient(source.spec), rows, None)[0]
    rows = rows if rows.weights is None else rows.select(rows.weights != 0)
    return GraphIds(tf.cast(rows.values, tf.int64), rows.splits)


def crossed(columns: CheckedColumn, source: FeatureSource, parts: Sequence[GraphIds]) -> GraphIds:
    """Takes what `ids_to_cross` gave for each of the cross's features."""
    lengths = tf.cast(tf.stack([part.lengths for part in parts]), tf.float64)  # It cannot wrap.
    counts = tf.reduce_prod(lengths, 0)

    def reason(row: tf.Tensor) -> Parts:
        return too_many_combinations(source.path, tf.strings.as_string(counts[row], precision=0))

    columns.refuse(is_over := counts > MAX_COMBINATIONS, reason)
    # With no first id such a row has no combination, and so takes no memory before it is refused.
    starts, ends = parts[0].splits[:-1], parts[0].splits[1:]
    parts = [parts[0].narrow(starts, tf.where(is_over, starts, ends)), *parts[1:]]
    size = source.spec.table.vocabulary_size
    ids = tf.ragged.cross_hashed([part.ragged(part.values) for part in parts], size)
    return GraphIds(ids.values, ids.row_splits)
