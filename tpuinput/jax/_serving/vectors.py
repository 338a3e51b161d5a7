"""Lookups in NumPy, on rows of any length. So no row's length makes a new shape to compile."""

import numpy as np

from tpuinput._batch.id_batch import Array, IdBatch, trimmed
from tpuinput._spec.specs import FeatureSpec, samples_per_row


def vectors_of(spec: FeatureSpec, table: Array, ids: IdBatch, size: int) -> Array:
    """Returns `[size, dim]`, or `[size, max_length, dim]` for a sequence, from clean ids.

    Empty rows and positions are zeros, and so are the rows after those of `ids`.
    """
    ids, positions = trimmed(ids), samples_per_row(spec)
    starts, lengths = ids.offsets[:-1], np.diff(ids.offsets)
    vectors = table.take(ids.values, axis=0)
    if spec.sequence:  # Each id is combined by itself.
        firsts = np.arange(len(vectors))
        places = firsts + np.repeat(np.arange(len(ids)) * positions - starts, lengths)
    else:
        firsts = starts[places := np.flatnonzero(lengths)]
    found = np.zeros((size * positions, table.shape[1]), np.float32)
    found[places] = _combined(spec.table.combiner, vectors, ids.weights, firsts)
    return found.reshape(size, positions, -1) if spec.sequence else found


def _combined(combiner: str, vectors: Array, weights: Array | None, firsts: Array) -> Array:
    """Returns a vector for each run of `vectors`. The runs start at `firsts`, and none is empty."""
    are_single = len(firsts) == len(vectors)
    if weights is None and are_single:
        return vectors
    if weights is None:
        weights = np.ones(len(vectors), np.float32)
    else:
        vectors *= weights[:, None]
    sums = vectors if are_single else np.add.reduceat(vectors, firsts)
    if combiner == "sum":
        return sums
    if combiner == "mean":
        divisors = np.add.reduceat(weights, firsts)[:, None]
    else:
        divisors = np.sqrt(np.add.reduceat(weights * weights, firsts))[:, None]
    combined: Array = np.divide(sums, divisors, out=np.zeros_like(sums), where=divisors != 0)
    return combined
