"""Cuts, joins and reorders the rows of an `IdBatch`. The caller has checked the arguments."""

from collections.abc import Sequence

import numpy as np

from tpuinput._batch.id_batch import Array, IdBatch, offsets_of, ragged, uniform, width_of


def cut(batch: IdBatch, start: int, stop: int) -> IdBatch:
    """Returns a view of a run of rows."""
    return ragged(batch.values, batch.offsets[start : stop + 1], batch.weights)


def join(parts: Sequence[IdBatch]) -> IdBatch:
    """Returns the rows of all parts in order. All have weights, or none has."""
    offsets = np.empty(sum(map(len, parts)) + 1, np.int64)
    values, weights, row, count = [], [], 0, 0
    for part in parts:
        cuts = part.offsets
        np.add(cuts, count - cuts[0], out=offsets[row : row + len(cuts)])
        used = slice(cuts[0], cuts[-1])
        values.append(part.values[used])
        if part.weights is not None:
            weights.append(part.weights[used])
        row, count = row + len(cuts) - 1, count + len(values[-1])
    return ragged(concatenate(values), offsets, np.concatenate(weights) if weights else None)


def take(batch: IdBatch, rows: Array) -> IdBatch:
    """Returns a copy of the rows with these numbers, in that order."""
    if (width := width_of(batch)) > 0 and batch.weights is None:
        return uniform(batch.values.reshape(-1, width).take(rows, 0).ravel(), len(rows), width)
    starts = batch.offsets[:-1].take(rows)
    offsets = offsets_of(lengths := batch.offsets[1:].take(rows) - starts)
    picks = np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])
    weights = None if batch.weights is None else batch.weights[picks]
    return ragged(batch.values[picks], offsets, weights)


def concatenate(arrays: Sequence[Array]) -> Array:
    """Like NumPy's, but integers stay integers, and an empty array has no say in the type."""
    arrays = [array for array in arrays if len(array)] or arrays[:1]
    dtypes = {array.dtype for array in arrays}
    if {dtype.kind for dtype in dtypes} == {"i", "u"} and np.result_type(*dtypes).kind == "f":
        dtype = object if any((array < 0).any() for array in arrays) else np.uint64
        arrays = [array.astype(dtype) for array in arrays]
    return np.concatenate(arrays)
