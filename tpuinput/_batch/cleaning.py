"""The cleaning rules of a `FeatureSpec` in NumPy.

The kernel and `tpuinput.tf.clean` apply the same rules; tests hold them to these results.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tpuinput._batch.id_batch import Array, IdBatch, ragged, row_of, select, trimmed
from tpuinput._spec import rules
from tpuinput._spec.checks import INT32_MAX
from tpuinput._spec.rules import OUR_TERMS, Fault, Terms
from tpuinput._spec.specs import FeatureSpec


class Cleaned(NamedTuple):
    ids: IdBatch  # int32 values, float32 weights, offsets from 0.
    invalid: int  # Ids outside the table, whether dropped or wrapped.
    truncated: int
    dropped: int


def clean(
    path: str,
    spec: FeatureSpec,
    batch: IdBatch,
    mask: Array | None = None,
    terms: Terms = OUR_TERMS,
) -> Cleaned:
    """Applies the rules to integer ids. Rows that `mask` marks False are emptied unread."""
    try:
        return _apply_rules(spec, batch, mask, terms)
    except Fault as fault:
        raise fault.in_batch(path) from None


def lenient(spec: FeatureSpec) -> FeatureSpec:
    """Returns a spec that removes the ids for which this one raises."""
    return replace(
        spec,
        on_invalid=spec.on_invalid.replace("error", "drop"),
        truncate=spec.truncate.replace("error", "keep_first" if spec.max_length else "error"),
    )


def first_fault(spec: FeatureSpec, batch: IdBatch) -> Fault | None:
    """Returns the first violation that `clean` would raise for these unweighted ids."""
    if rules.may_refuse_ids(spec) and (spec.max_length or not all_in_table(spec, batch.values)):
        try:
            _apply_rules(spec, batch, None, OUR_TERMS)
        except Fault as fault:
            return fault
    return None


def all_in_table(spec: FeatureSpec, ids: Array) -> bool:
    return not len(ids) or bool(ids.min() >= 0 and ids.max() < spec.table.vocabulary_size)


def _apply_rules(spec: FeatureSpec, batch: IdBatch, mask: Array | None, terms: Terms) -> Cleaned:
    batch = trimmed(batch)
    if mask is not None and not mask.all():
        batch = select(batch, np.repeat(mask, np.diff(batch.offsets)))
    batch = ragged(batch.values, batch.offsets, _finite_weights(batch))
    if spec.padding_id is not None:
        keep = batch.values != spec.padding_id
        batch = batch if keep.all() else select(batch, keep)
    unpadded = len(batch.values)
    batch, invalid = _apply_on_invalid(spec, batch, terms)
    valid = len(batch.values)
    batch = _apply_truncate(spec, batch)
    kept = len(batch.values)
    ids = ragged(batch.values.astype(np.int32, copy=False), batch.offsets, batch.weights)
    return Cleaned(ids, invalid, valid - kept, unpadded - kept)


def _finite_weights(batch: IdBatch) -> Array | None:
    if batch.weights is None:
        return None
    with np.errstate(over="ignore"):
        weights = batch.weights.astype(np.float32, copy=False)
    finite = np.isfinite(weights)
    if not finite.all():
        position = int(finite.argmin())
        weight = batch.weights[position : position + 1].tolist()[0]
        raise Fault(row_of(batch.offsets, position), rules.infinite_weight(weight), weight)
    return weights


def _apply_on_invalid(spec: FeatureSpec, batch: IdBatch, terms: Terms) -> tuple[IdBatch, int]:
    ids, size = batch.values, spec.table.vocabulary_size
    if all_in_table(spec, ids):
        return batch, 0
    outside = (ids < 0) | (ids >= size)
    count = int(np.count_nonzero(outside))
    if spec.on_invalid == "drop":
        return select(batch, ~outside), count
    if spec.on_invalid == "mod":
        wide = ids if ids.dtype.itemsize >= 4 else ids.astype(np.int32)
        return ragged(wide % size, batch.offsets, batch.weights), count

    position = int(outside.argmax())
    value, largest = int(ids[position]), int(ids.max())
    if value < 0:
        remedy = rules.may_be_padding(value, terms)
    elif largest >= INT32_MAX:
        remedy = rules.fits_no_table(largest + 1)
    else:
        remedy = rules.needs_rows(largest + 1)
    others = rules.more_outside(count) if count > 1 else []
    reason = rules.outside_table(spec, value, others, remedy, terms)
    raise Fault(row_of(batch.offsets, position), reason, value)


def _apply_truncate(spec: FeatureSpec, batch: IdBatch) -> IdBatch:
    if spec.max_length is None:
        return batch
    lengths = np.diff(batch.offsets)
    too_long = lengths > spec.max_length
    if not too_long.any():
        return batch
    if spec.truncate == "error":
        row = int(too_long.argmax())
        raise Fault(row, rules.too_long(spec, lengths[row], lengths.max()), int(lengths[row]))
    positions = np.arange(len(batch.values))
    if spec.truncate == "keep_first":
        return select(batch, positions < np.repeat(batch.offsets[:-1] + spec.max_length, lengths))
    return select(batch, positions >= np.repeat(batch.offsets[1:] - spec.max_length, lengths))
