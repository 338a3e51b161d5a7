"""Makes a padded batch give the losses, gradients and metrics of its real rows alone."""

import threading
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from tpuinput.keras._keras3 import _compat
from tpuinput.keras._keras3.model.version import with_rank
from tpuinput.keras._shared.regularizers import RegularizerOfRealRows
from tpuinput.keras._shared.steps import (
    check_has_rows,
    has_batch_rows,
    real_rows,
    refuse_means_of_whole_batches,
    wraps_method,
)

_Method = Callable[..., Any]


class _InLoss(threading.local):
    share: Any = None  # Of the rows of all replicas that are real, while the loss is computed.


class _InStep(threading.local):
    shared: Any = None  # That share and the number of replicas, for the whole step.


_in_loss, _in_step = _InLoss(), _InStep()


def leave_out_padding() -> None:
    """Wraps what averages over a batch. It changes only inside a step on our batch."""
    wraps_method(keras.Model, "train_step")(_step)
    wraps_method(keras.Model, "test_step")(_step)
    wraps_method(keras.Model, _compat.COMPUTE_LOSS)(_compute_loss)
    wraps_method(keras.Loss, "__call__")(_call_loss)
    wraps_method(_compat.MetricsList, "update_state")(_update_metrics)
    refuse_means_of_whole_batches(keras.metrics.Mean)
    wraps_method(keras.layers.BatchNormalization, _compat.BATCH_MOMENTS)(_moments)
    keras.Layer.activity_regularizer = RegularizerOfRealRows("activity_regularizer", _penalty)


def _step(method: _Method, *arguments: Any, **keywords: Any) -> Any:
    """Counts the real rows before the model is called.

    TensorFlow's replicas take turns at each all-reduce, and share a layer's list of added losses.
    After an all-reduce inside the step, one replica would find the losses of another.
    """
    if (rows := real_rows()) is None:
        return method(*arguments, **keywords)
    before, _in_step.shared = _in_step.shared, _over_replicas(_share_of(rows))
    try:
        return method(*arguments, **keywords)
    finally:
        _in_step.shared = before


def _moments(method: _Method, layer: Any, inputs: Any, mask: Any = None) -> Any:
    """Returns the mean and variance of the real rows. With none, it returns the moving ones."""
    rank = len(inputs.shape)
    axes = [axis for axis in range(rank) if axis != layer.axis % rank]
    if not has_batch_rows(inputs) or 0 not in axes:
        return method(layer, inputs, mask)
    real = with_rank(real_rows(), rank)
    if mask is not None:
        real = ops.logical_and(real, ops.cast(with_rank(mask, rank), "bool"))

    def total(values: Any) -> Any:
        summed = ops.sum(ops.where(real, values, 0), axes, keepdims=True)
        return _over_replicas(summed)[0] if layer.synchronized else summed

    count = total(ops.ones_like(inputs))
    divisor = ops.where(count > 0, count, 1)
    mean = total(inputs) / divisor
    variance = total(ops.square(inputs - mean)) / divisor
    return tuple(
        ops.where(ops.ravel(count) > 0, ops.ravel(found), ops.cast(moving, found.dtype))
        for found, moving in ((mean, layer.moving_mean), (variance, layer.moving_variance))
    )


def _penalty(regularizer: Any, output: Any, rows: Any) -> Any:
    """Keras divides the result by all rows, so the real ones must weigh that much more."""
    penalty = regularizer(ops.where(with_rank(rows, len(output.shape)), output, 0))
    share = _in_step.shared[0] if _in_step.shared else _share_of(rows)
    return ops.divide_no_nan(penalty, ops.cast(share, penalty.dtype))


def _compute_loss(method: _Method, model: Any, x: Any = None, *more: Any, **named: Any) -> Any:
    if (mask := real_rows()) is None:
        return method(model, x, *more, **named)
    share, replicas = _in_step.shared or _over_replicas(_share_of(mask))
    _in_loss.share = share
    try:
        loss = method(model, x, *more, **named)
    finally:
        _in_loss.share = None
    # In the epoch's mean, Keras is about to give this loss the weight of the whole batch.
    rows = ops.shape(next(one for one in keras.tree.flatten(x) if one is not None))[0]
    padded = ops.cast(rows, "float32") * (1 - share)
    _compat.loss_tracker(model).update_state(ops.stop_gradient(loss) * replicas, -padded)
    return loss


def _call_loss(
    method: _Method, loss: Any, y_true: Any, y_pred: Any, sample_weight: Any = None
) -> Any:
    """Masks the rows. Weights of 0 are not enough: a mean would still be divided by all rows."""
    rows, share = real_rows(), _in_loss.share
    if share is None or not ops.is_tensor(y_pred) or y_pred.shape[:1] != rows.shape[:1]:
        return method(loss, y_true, y_pred, sample_weight)
    unreduced = object.__new__(type(loss))  # `copy` would go through its config.
    vars(unreduced).update(vars(loss), reduction=None)
    check_has_rows(method(unreduced, y_true, y_pred), loss.name)
    of_model = _compat.mask_of(y_pred)
    mask = _for_each_value(rows, y_pred)
    _compat.set_mask(y_pred, mask if of_model is None else mask & of_model)
    try:
        weights = None if sample_weight is None else _for_each_value(sample_weight, y_pred)
        value = method(loss, y_true, y_pred, weights)
    finally:
        _compat.set_mask(y_pred, of_model)
    if loss.reduction in (None, "none", "sum"):
        return value
    # Keras divides by this replica's real rows, which would give those of others another weight.
    return value * ops.cast(ops.divide_no_nan(_share_of(rows), share), value.dtype)


def _update_metrics(
    method: _Method, metrics: Any, y_true: Any, y_pred: Any, sample_weight: Any = None
) -> Any:
    if (rows := real_rows()) is not None:
        weights = ops.cast(rows, "float32") if sample_weight is None else sample_weight
        sample_weight = with_rank(_for_each_value(weights, y_pred), 2)
    return method(metrics, y_true, y_pred, sample_weight)


def _for_each_value(by_row: Any, y_pred: Any) -> Any:
    """A loss keeps all axes but the last, and Keras would line weights up from the end."""
    rank = len(y_pred.shape) - 1
    if len(by_row.shape) != 1 or rank < 2:
        return by_row
    return ops.broadcast_to(with_rank(by_row, rank), ops.shape(y_pred)[:-1])


def _share_of(mask: Any) -> Any:
    return ops.mean(ops.cast(mask, "float32"))


def _over_replicas(value: Any) -> tuple[Any, int]:
    """Returns the mean over TensorFlow's replicas, and their number. JAX's arrays are global."""
    if _compat.BACKEND == "jax":
        return value, 1
    import tensorflow as tf

    context = tf.distribute.get_replica_context()
    return context.all_reduce("MEAN", value), context.num_replicas_in_sync
