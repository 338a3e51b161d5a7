"""Leaves a batch's padded rows out of the loss and the metrics of Keras's own steps."""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from tpuinput.keras._keras3 import _compat
from tpuinput.keras._shared.steps import real_rows, wraps_method


def leave_out_padding() -> None:
    """Has a padded batch count as Keras counts a short one."""
    wraps_method(keras.Model, _compat.COMPUTE_LOSS)(_compute_loss)
    wraps_method(_compat.MetricsList, "update_state")(_update_metrics)


def _compute_loss(
    method: Callable[..., Any],
    model: Any,
    x: Any = None,
    y: Any = None,
    y_pred: Any = None,
    **more: Any,
) -> Any:
    if (mask := real_rows()) is None:
        return method(model, x, y, y_pred, **more)
    # Weights of 0 are not enough: a mean would still be divided by all the rows.
    outputs = [one for one in keras.tree.flatten(y_pred) if one is not None]
    earlier = list(map(_compat.mask_of, outputs))
    for output, own in zip(outputs, earlier, strict=True):
        _compat.set_mask(output, mask if own is None else own & _as_rank_of(mask, own))
    loss = method(model, x, y, y_pred, **more)
    for output, own in zip(outputs, earlier, strict=True):
        _compat.set_mask(output, own)
    # Keras is about to give this loss the weight of the whole batch.
    rows = ops.shape(next(one for one in keras.tree.flatten(x) if one is not None))[0]
    padded = ops.cast(rows, "float32") * (1 - ops.mean(ops.cast(mask, "float32")))
    _compat.loss_tracker(model).update_state(ops.stop_gradient(loss) * _replicas(), -padded)
    return loss


def _update_metrics(
    method: Callable[..., Any], metrics: Any, y_true: Any, y_pred: Any, sample_weight: Any = None
) -> Any:
    if sample_weight is None and (mask := real_rows()) is not None:
        sample_weight = ops.cast(mask, "float32")
    return method(metrics, y_true, y_pred, sample_weight)


def _as_rank_of(mask: Any, other: Any) -> Any:
    return mask[(..., *[None] * (len(other.shape) - 1))]


def _replicas() -> int:
    """On TensorFlow, each replica's loss has been divided by their number."""
    if _compat.BACKEND == "jax":
        return 1
    import tensorflow as tf

    return int(tf.distribute.get_strategy().num_replicas_in_sync)
