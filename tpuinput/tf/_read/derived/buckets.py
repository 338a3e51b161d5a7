"""The bucket of each number, in TensorFlow ops. `_parse/derived/buckets.py` is the definition."""

import tensorflow as tf

from tpuinput._config.model import FeatureSource
from tpuinput._parse.derived.buckets import portable_boundaries


def buckets_in(numbers: tf.Tensor, source: FeatureSource) -> tf.Tensor:
    """Takes float32, and returns int64."""
    boundaries = list(portable_boundaries(source.boundaries))
    return tf.cast(tf.raw_ops.Bucketize(input=numbers, boundaries=boundaries), tf.int64)
