"""The mask of a sequence's vectors, where the ids alone do not tell it."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tpuinput._spec import nest
from tpuinput._spec.specs import FeatureSpec
from tpuinput.keras._shared.batches import is_batch, rank_of
from tpuinput.keras._shared.settings import Settings
from tpuinput.keras._shared.steps import real_rows, running_batch


def safe_for_padding(mask: Any) -> Any:
    """Unmasks the first position of each padded row, whose vector is zeros.

    A mean over no positions is NaN, which no weight of 0 could take out of the loss again.
    """
    if mask is None or (real := real_rows()) is None:
        return mask
    return mask | (~real[:, None] & (np.arange(mask.shape[1]) == 0))


def masks_by_lengths(
    settings: Settings, inputs: Any, given: list[Any], vectors: Any
) -> Iterator[tuple[Any, Any]]:
    """Yields the vectors of each sequence that a batch has as dense ids, with their mask.

    In dense ids, empty events at the end of a history look like padding. The batch has its length.

    Args:
        settings: The layer's.
        inputs: What it was called with.
        given: Each feature's path, spec, ids and weights.
        vectors: What it returned.
    """
    batch = inputs if is_batch(inputs) else running_batch()
    for path, spec, ids, weights in given:
        if batch is None or weights is None or not has_length_in(batch, path, spec, ids):
            continue
        if any(ids is leaf for leaf in nest.flatten(batch["features"])[1]):
            found = settings.structure.match(vectors, "the vectors", optional=True)
            mask = batch["lengths"][path][:, None] > np.arange(spec.max_length, dtype=np.int32)
            yield found[settings.structure.paths.index(path)], mask


def has_length_in(batch: Mapping[str, Any], path: str, spec: FeatureSpec, ids: Any) -> bool:
    """Tells a sequence's dense ids that the batch has lengths for, and that no rule shortens."""
    keeps_ids = spec.sequence and spec.padding_id is None and spec.on_invalid != "drop"
    if not (keeps_ids and path in batch.get("lengths", ()) and rank_of(ids) == 2):
        return False
    return bool(ids.shape[1] == spec.max_length)
