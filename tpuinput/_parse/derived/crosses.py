"""Every combination of some features' ids, hashed into a table."""

import math
from collections.abc import Sequence

import numpy as np

from tpuinput._batch.cleaning import all_in_table, clean, lenient
from tpuinput._batch.id_batch import IdBatch, ragged, select, uniform, width_of, with_values
from tpuinput._config.columns import columns_behind
from tpuinput._config.model import FeatureSource
from tpuinput._parse.chunks import Chunk
from tpuinput._parse.derived import _derived
from tpuinput._parse.faults import BadCells
from tpuinput._spec.rules import Fault, Number, Parts

MAX_COMBINATIONS = 2**16


def too_many_combinations(path: str, count: Number) -> Parts:
    most = f"a row may have {MAX_COMBINATIONS:,}"
    return [
        *(
            f'cross "{path}" has ',
            count,
            f" combinations, and {most}.",
        ),
        ' Give the features that it crosses a max_length, and truncate = "keep_last".',
    ]


def ids_to_cross(source: FeatureSource, ids: IdBatch) -> IdBatch:
    """Returns a feature's clean ids, but for those of weight 0. It refuses none."""
    spec = source.spec
    if spec.padding_id is None and not spec.max_length and all_in_table(spec, ids.values):
        ids = with_values(ids, ids.values.astype(np.int32, copy=False))
    else:
        ids = clean(source.path, lenient(spec), ids).ids
    return ids if ids.weights is None else select(ids, ids.weights != 0)


def crossed(chunk: Chunk | None, source: FeatureSource, parts: Sequence[IdBatch]) -> IdBatch:
    """Takes what `ids_to_cross` gave for each of the cross's features.

    A batch whose histories have been cut comes from no one chunk.
    """
    rows, size = len(parts[0]), source.spec.table.vocabulary_size
    features = [
        (np.require(one.values, np.int32, ("C", "A")), None if width_of(one) == 1 else one.offsets)
        for one in parts
    ]
    ids, offsets, too_long = _derived.cross(features, rows, size, MAX_COMBINATIONS)

    def fault_of(row: int) -> Fault:
        count = math.prod(int(one.offsets[row + 1] - one.offsets[row]) for one in parts)
        return Fault(row, too_many_combinations(source.path, count))

    if len(too_long):
        if chunk is None:
            raise fault_of(too_long[0]).in_batch(source.path)
        every = BadCells(too_long, [fault_of(too_long[0]).reason])
        chunk.refuse(every, columns_behind(chunk.config, source), source.path, fault_of)
    if len(ids) and min(map(width_of, parts)) > 0:
        return uniform(ids, rows, len(ids) // rows)
    return ragged(ids, offsets)
