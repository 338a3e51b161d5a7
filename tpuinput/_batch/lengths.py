"""How many ids `cleaning` leaves in each row of a sequence feature, found without cleaning it."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tpuinput._batch.cleaning import all_in_table
from tpuinput._batch.id_batch import Array, IdBatch, trimmed
from tpuinput._spec.specs import FeatureSpec, samples_per_row


class SequenceFeature(NamedTuple):
    leaf: int
    path: str
    spec: FeatureSpec


def sequences_among(paths: Iterable[str], specs: Iterable[FeatureSpec]) -> list[SequenceFeature]:
    pairs = enumerate(zip(paths, specs, strict=True))
    return [SequenceFeature(leaf, path, spec) for leaf, (path, spec) in pairs if spec.sequence]


def lengths_by_path(
    features: Iterable[SequenceFeature], batches: Sequence[IdBatch], mask: Array | None = None
) -> dict[str, Array]:
    """Returns each sequence's lengths. `batches` has the ids of all features, in leaf order."""
    return {path: cleaned_lengths(spec, batches[leaf], mask) for leaf, path, spec in features}


def cleaned_lengths(spec: FeatureSpec, batch: IdBatch, mask: Array | None = None) -> Array:
    """Returns int32 `[rows]`. It never raises, and a row that `mask` marks False has 0."""
    batch = trimmed(batch)
    lengths = np.diff(batch.offsets)
    if (removed := _removed(spec, batch.values)) is not None and removed.any():
        filled = lengths > 0  # `reduceat` gives an empty row the next row's first value.
        counts = np.add.reduceat(removed.view(np.uint8), batch.offsets[:-1][filled], dtype=np.int32)
        lengths[filled] -= counts
    if mask is not None:
        lengths *= mask
    return np.minimum(lengths, samples_per_row(spec)).astype(np.int32)


def _removed(spec: FeatureSpec, ids: Array) -> Array | None:
    removed = None if spec.padding_id is None else ids == spec.padding_id
    if spec.on_invalid != "drop" or all_in_table(spec, ids):
        return removed
    outside: Array = (ids < 0) | (ids >= spec.table.vocabulary_size)
    return outside if removed is None else outside | removed
