"""Every combination of some features' ids, hashed into a table."""

from collections.abc import Sequence

import numpy as np

from tpuinput._batch.cleaning import clean, lenient
from tpuinput._batch.id_batch import IdBatch, offsets_of, ragged, select, uniform, width_of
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
    found = clean(source.path, lenient(source.spec), ids).ids
    if found.weights is not None:
        return select(found, found.weights != 0)
    is_same = width_of(ids) > 0 and len(found.values) == len(ids.values)
    return uniform(found.values, len(ids), width_of(ids)) if is_same else found


def crossed(chunk: Chunk, source: FeatureSource, parts: Sequence[IdBatch]) -> IdBatch:
    """Takes what `ids_to_cross` gave for each of the cross's features."""
    counts = np.ones(len(parts[0]))  # Floats, which cannot wrap.
    for part in parts:
        counts *= width_of(part) if width_of(part) > 0 else np.diff(part.offsets)
    if len(over := np.flatnonzero(counts > MAX_COMBINATIONS)):

        def fault_of(row: int) -> Fault:
            return Fault(row, too_many_combinations(source.path, f"{counts[row]:.0f}"))

        every = BadCells(over, [fault_of(over[0]).reason])
        chunk.refuse(every, columns_behind(chunk.config, source), source.path, fault_of)
    offsets = offsets_of(np.where(counts > MAX_COMBINATIONS, 0, counts).astype(np.int64))
    features = [(np.require(one.values, np.int32, ("C", "A")), one.offsets) for one in parts]
    ids = _derived.cross(features, offsets, source.spec.table.vocabulary_size)
    if len(ids) and min(map(width_of, parts)) > 0:
        return uniform(ids, len(counts), int(counts[0]))
    return ragged(ids, offsets)
