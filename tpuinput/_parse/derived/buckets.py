"""A column of numbers, and the bucket of each."""

import numpy as np

from tpuinput._batch.id_batch import IdBatch, with_values
from tpuinput._config.model import Data, FeatureSource
from tpuinput._parse.columns import with_missing
from tpuinput._parse.derived import _derived
from tpuinput._parse.numbers import numbers_in
from tpuinput._sources.layouts import ArrowColumn


def bucketed_numbers(column: ArrowColumn, data: Data, source: FeatureSource) -> IdBatch:
    """Returns the float32 numbers that a feature cuts into buckets, with the missing flagged."""
    rows, has_nan = numbers_in(column, data, source.separator)
    return with_missing(rows, np.isnan(rows.values)) if has_nan else rows


def buckets_in(numbers: IdBatch, source: FeatureSource) -> IdBatch:
    values = np.require(numbers.values, np.float32, ("C", "A"))
    return with_values(numbers, _derived.buckets(values, source.boundaries))
