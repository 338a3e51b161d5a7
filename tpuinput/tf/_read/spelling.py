"""From a column's values to ids and dense input, in standard TensorFlow ops."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tpuinput._config.model import Data, FeatureSource
from tpuinput._parse.parsers import PADDING, PARSERS, WordParser, invalid_id


def ids_of_words(source: FeatureSource, rows: Any, lines: Any = None) -> Any:
    """Takes ragged words or integers, and for a vocabulary a table of its lines.

    A padding word gives `PADDING`, and an unknown one with no bucket an invalid id.
    """
    assert isinstance(PARSERS[source.parse], WordParser)
    if rows.dtype == tf.string:
        rows = tf.ragged.boolean_mask(rows, rows.with_values(rows.values != ""))
    words = rows.values if rows.dtype == tf.string else tf.strings.as_string(rows.values)
    buckets = source.spec.table.vocabulary_size
    buckets = source.vocabulary.oov_buckets if source.vocabulary else buckets
    invalid = tf.constant(invalid_id(source), tf.int64)
    ids = tf.strings.to_hash_bucket_fast(words, buckets) if buckets else invalid
    if source.vocabulary:
        found = tf.fill(tf.shape(words), np.int64(-1)) if lines is None else lines.lookup(words)
        ids = tf.where(found < 0, ids, found + buckets)
    if padding := PARSERS[source.parse].padding_of(source):
        ids = tf.where(words == padding, tf.constant(PADDING, tf.int64), ids)
    return rows.with_values(ids)


def little_endian_ids(rows: Any) -> Any:
    values = tf.io.decode_raw(tf.strings.reduce_join(rows.values), tf.int64)
    sizes = tf.reduce_sum(rows.with_values(tf.strings.length(rows.values) // 8), axis=1)
    return tf.RaggedTensor.from_row_lengths(values, tf.cast(sizes, tf.int64), validate=False)


def dense_input(data: Data, parts: Sequence[Any]) -> Any:
    dense = tf.concat(parts, axis=1)
    dense = tf.where(tf.math.is_nan(dense), 0.0, dense)
    return (
        tf.sign(dense) * tf.math.log1p(tf.abs(dense)) if data.dense_transform == "log1p" else dense
    )
