"""A batch's ids as arrays of one width, for devices that have no SparseCores."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from tpuinput._batch.id_batch import Array, IdBatch
from tpuinput._pack.minibatches import Agree
from tpuinput._pack.replicated import dense_ids
from tpuinput._plan.stack import Replicated
from tpuinput._spec.specs import FeatureSpec


def dense_features(
    paths: Sequence[str],
    specs: Sequence[FeatureSpec],
    ids: Sequence[IdBatch],
    mask: Array | None,
    agree: Agree | None = None,
) -> list[tuple[Array, Array]]:
    """Returns each feature's clean `(ids, weights)`, with 0 for both in the gaps.

    The width is `max_length`. Without one it is a power of two, so that few shapes are compiled.
    """
    longest = np.array([np.diff(rows.offsets).max(initial=1) for rows in ids], np.int32)
    if agree and not all(spec.max_length for spec in specs):
        longest = agree(longest)
    widths = (1 << (length - 1).bit_length() for length in longest.tolist())
    features = [
        Replicated(leaf, path, dataclasses.replace(spec, max_length=spec.max_length or width))
        for leaf, (path, spec, width) in enumerate(zip(paths, specs, widths, strict=True))
    ]
    return list(dense_ids(features, ids, mask, len(ids[0]))[0].values())
