"""The metrics, as sums that the devices keep and a report that follows from them."""

import math
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

if TYPE_CHECKING:
    import jax
    import tensorflow as tf

_THRESHOLDS = 1000  # Of the AUC, evenly spaced in probability as in Keras.
_INNER = np.arange(1, _THRESHOLDS - 1) / (_THRESHOLDS - 1)
_LOGITS = np.array([-np.inf, *np.log(_INNER / (1 - _INNER)), np.inf], np.float32)

DeviceArray: TypeAlias = "jax.Array | tf.Tensor"
Totals = dict[str, Any]  # Arrays of NumPy or of the framework.


def no_totals(binary: Sequence[bool], training: bool) -> Totals:
    """Returns the zeros that the results of `totals_of` add to."""
    each = np.zeros(len(binary), np.float32)
    totals: Totals = {"loss": each, "labels": each, "rows": np.int32(0), "weight": np.float32(0)}
    totals["skipped"] = np.int32(0)
    if any(binary) and not training:
        totals["above"] = np.zeros((2, len(binary), _THRESHOLDS), np.float32)
    return totals


def labels_of(xp: ModuleType, batch: Mapping[str, DeviceArray]) -> DeviceArray:
    """Returns `[rows, labels]`. `xp` is the framework's NumPy."""
    return xp.reshape(batch["label"], (batch["label"].shape[0], -1))


def totals_of(
    xp: ModuleType,
    batch: Mapping[str, DeviceArray],
    scores: DeviceArray,
    losses: DeviceArray,
    binary: Sequence[bool],
    training: bool,
) -> Totals:
    """Returns one batch's weighted sums, given `[rows, labels]` of scores and of losses."""
    mask, labels = batch["mask"], labels_of(xp, batch)
    weights = xp.where(mask, batch.get("sample_weight", np.float32(1)), np.float32(0))[:, None]
    totals = {
        "loss": xp.sum(losses * weights, axis=0),
        "labels": xp.sum(labels * weights, axis=0),
        "rows": _count(xp, mask),
        "skipped": _count(xp, batch.get("skipped", xp.zeros_like(mask))),
        "weight": xp.sum(weights),
    }
    if any(binary) and not training:
        kinds = xp.where(xp.stack([labels <= 0, labels > 0]), weights, np.float32(0))
        above = xp.where(scores[..., None] > _LOGITS, kinds[..., None], np.float32(0))
        totals["above"] = xp.sum(above, axis=1)
    return totals


def _count(xp: ModuleType, flags: DeviceArray) -> DeviceArray:
    return xp.sum(xp.where(flags, np.int32(1), np.int32(0)), dtype=np.int32)


def added(totals: Totals, more: Totals) -> Totals:
    """Adds the sums of some steps to those of a pass, in float64."""
    return {key: totals.get(key, 0) + np.asarray(part, np.float64) for key, part in more.items()}


def report(totals: Totals, labels: Sequence[str], binary: Sequence[bool]) -> dict[str, float]:
    """Returns the metrics of a pass. With several labels, each key starts with its label."""
    found: dict[str, float] = {}
    for index, (label, is_binary) in enumerate(zip(labels, binary, strict=True)):
        loss, mean = (float(totals[key][index] / totals["weight"]) for key in ("loss", "labels"))
        values = {"rmse": math.sqrt(loss)}
        if is_binary:
            above = totals["above"][:, index]
            false, true = above / np.maximum(above[:, :1], 1e-30)
            values = {"auc": abs(float(np.trapezoid(true, false))), "log_loss": loss}
        prefix = f"{label}/" if labels[1:] else ""
        found |= {prefix + key: value for key, value in (values | {"label_mean": mean}).items()}
    return found
