"""A column of numbers, and the bucket of each.

Numbers and boundaries are compared as float32, as in Keras's `Discretization`, so a value gets the
same bucket in every format. `load_config` refuses an integer boundary that this would blur.
"""

from functools import lru_cache

import numpy as np

from tpuinput._batch.id_batch import IdBatch, with_values
from tpuinput._config.model import Data, FeatureSource
from tpuinput._parse.columns import with_missing
from tpuinput._parse.derived import _derived
from tpuinput._parse.numbers import numbers_in
from tpuinput._sources.layouts import ArrowColumn

_TINY = 2.0**-126  # The least positive float32 that is not subnormal.
_BELOW_ZERO = 2.0**-149 - _TINY  # The most negative one that is.


def bucketed_numbers(column: ArrowColumn, data: Data, source: FeatureSource) -> IdBatch:
    """Returns the float32 numbers that a feature cuts into buckets, with the missing flagged."""
    rows, has_nan = numbers_in(column, data, source.separator)
    return with_missing(rows, np.isnan(rows.values)) if has_nan else rows


def buckets_in(numbers: IdBatch, source: FeatureSource) -> IdBatch:
    values = np.require(numbers.values, np.float32, ("C", "A"))
    return with_values(numbers, _derived.buckets(values, portable_boundaries(source.boundaries)))


@lru_cache(2**10)
def portable_boundaries(boundaries: tuple[float, ...]) -> tuple[float, ...]:
    """Returns boundaries that put a subnormal number in the bucket of 0.

    TensorFlow's threads take such a number for 0, in its ops and in any Python that they call.
    """
    return tuple(x if abs(x) >= _TINY else _TINY if x > 0 else _BELOW_ZERO for x in boundaries)
