"""The rules of a `FeatureSpec` and the lookup, on dense ids, in Keras ops that XLA compiles."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from tpuinput._spec import rules
from tpuinput._spec.specs import FeatureSpec
from tpuinput.keras._keras3 import faults


class CleanIds(NamedTuple):
    """Ids inside the table, `[batch, width]`. A gap has the id 0 and the weight 0."""

    ids: Any
    weights: Any
    lengths: Any  # Of a sequence, whose gaps are all at the end; else None.


def clean_dense(path: str, spec: FeatureSpec, ids: Any, weights: Any) -> CleanIds:
    """Applies the rules to ids of `[batch]` or `[batch, width]`."""
    ids, size, most = _as_matrix(ids), spec.table.vocabulary_size, spec.max_length
    given = None if weights is None else ops.cast(_as_matrix(weights), "float32")
    gains = ops.ones_like(ids, "float32") if given is None else given
    kept = ops.ones_like(ids, "bool")
    kinds = np.iinfo(keras.backend.standardize_dtype(ids.dtype))
    if spec.padding_id is not None and kinds.min <= spec.padding_id <= kinds.max:
        kept = ids != kinds.dtype.type(spec.padding_id)
    wide = ops.cast(ids, "int32") if kinds.bits < 32 else ids
    outside = kept & ((wide < 0) | (wide >= size))
    broken = ops.logical_not(ops.isfinite(gains))
    if spec.on_invalid == "mod":
        wide = wide % size
    else:
        broken = broken | outside if spec.on_invalid == "error" else broken
        kept = kept & ops.logical_not(outside)
    width = ids.shape[1]
    if most and not (isinstance(width, int) and width <= most):
        rank = ops.cumsum(ops.cast(kept, "int32"), axis=1)
        is_cut = kept & (
            rank <= rank[:, -1:] - most if spec.truncate == "keep_last" else rank > most
        )
        broken = broken | is_cut if spec.truncate == "error" else broken
        kept = kept & ops.logical_not(is_cut)
    gains = ops.where(kept, gains, 0.0)
    if given is not None or rules.may_refuse_ids(spec):
        gains = faults.checked(path, spec, ids, given, ops.any(broken, axis=1), gains)
    ids = ops.cast(ops.where(kept, wide, ops.zeros_like(wide)), "int32")
    if not spec.sequence:
        return CleanIds(ids, gains, None)
    order = ops.argsort(ops.cast(ops.logical_not(kept), "int32"), axis=1)  # It is stable.
    ids, gains = (_widened(ops.take_along_axis(x, order, axis=1), most) for x in (ids, gains))
    return CleanIds(ids, gains, lengths_of(gains))


def lengths_of(weights: Any) -> Any:
    """Dense ids show no lengths, so a row ends with its last weight that is not 0."""
    positions = ops.arange(1, weights.shape[1] + 1)
    return ops.max(ops.where(weights != 0, positions, 0), axis=1)


def lookup_dense(spec: FeatureSpec, take: Callable[[Any], Any], ids: Any, weights: Any) -> Any:
    """Returns a feature's vectors. `take` gives the table's row for each id."""
    if spec.sequence:
        ids, weights = ids[..., None], weights[..., None]
    weights = weights[..., None]
    total = ops.sum(take(ids) * weights, axis=-2)
    if spec.table.combiner == "sum":
        return total
    divisor = ops.sum(weights if spec.table.combiner == "mean" else weights * weights, axis=-2)
    # Neither has a gradient at 0, which an empty row would turn into NaN for learned weights.
    safe = ops.where(divisor == 0, 1.0, divisor)
    safe = safe if spec.table.combiner == "mean" else ops.sqrt(safe)
    return total * ops.where(divisor == 0, 0.0, 1 / safe)


def _as_matrix(tensor: Any) -> Any:
    return tensor[:, None] if len(tensor.shape) == 1 else tensor


def _widened(matrix: Any, width: Any) -> Any:
    """Cuts or pads each row, even if their width is not known."""
    return ops.reshape(ops.pad(matrix, [(0, 0), (0, width)])[:, :width], (-1, width))
