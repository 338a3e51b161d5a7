"""Makes a padded batch give the losses, gradients and metrics of its real rows alone.

A Keras mask on the outputs is not enough. Keras divides by each replica's own count of unmasked
rows, which weights the rows unequally, and gives NaN on a replica that has only padding.
"""

import copy
from collections.abc import Callable
from typing import Any

import tensorflow as tf
import tf_keras

from tpuinput.keras._legacy import _compat
from tpuinput.keras._shared import steps
from tpuinput.keras._shared.regularizers import RegularizerOfRealRows
from tpuinput.tf._assertions import plain_python


def install() -> None:
    """Wraps what averages over a batch. It changes only inside a step on our batch."""
    steps.refuse_means_of_whole_batches(tf_keras.metrics.Mean)
    steps.wraps_method(tf_keras.layers.BatchNormalization, _compat.BATCH_MOMENTS)(_moments)
    name = _compat.ACTIVITY_REGULARIZER
    setattr(tf_keras.layers.Layer, name, RegularizerOfRealRows(name, _penalty))

    @steps.wraps_method(_compat.LossesContainer, "__call__")
    def _(method: Any, container: Any, y_true: Any, y_pred: Any, *more: Any, **named: Any) -> Any:
        if (rows := steps.real_rows()) is not None:
            share = _share_of_all_replicas(rows)
            container = _compat.losses_with(
                container,
                y_pred,
                lambda loss: _LossOfRealRows(loss, rows, share),
                lambda mean: _Updater(_counting(mean, share)),
            )
        return method(container, y_true, y_pred, *more, **named)

    @steps.wraps_method(_compat.MetricsContainer, "update_state")
    def _(method: Any, container: Any, y_true: Any, y_pred: Any, *more: Any, **named: Any) -> Any:
        if (rows := steps.real_rows()) is not None:
            container = _compat.metrics_with(
                container, y_true, y_pred, lambda metric: _Updater(_of_real_rows(metric, rows))
            )
        return method(container, y_true, y_pred, *more, **named)


def by_row(mask: tf.Tensor, weights: tf.Tensor | None) -> tf.Tensor:
    """Returns `mask * weights` in float32, where the one of lower rank lacks the last axes."""
    mask = tf.cast(mask, tf.float32)
    if weights is None:
        return mask
    rank = max(mask.shape.rank, weights.shape.rank)
    return _with_rank(mask, rank) * _with_rank(tf.cast(weights, tf.float32), rank)


def _moments(
    method: Any, layer: Any, inputs: tf.Tensor, axes: list[int], keep_dims: bool, mask: Any = None
) -> Any:
    """Returns the mean and variance of the real rows. With none, it returns the moving ones."""
    if not steps.has_batch_rows(inputs) or keep_dims or 0 not in axes:
        return method(layer, inputs, axes, keep_dims, mask=mask)
    real = _with_rank(by_row(steps.real_rows(), mask), inputs.shape.rank) > 0

    def total(values: tf.Tensor) -> tf.Tensor:
        summed = tf.reduce_sum(tf.where(real, values, tf.zeros_like(values)), axes, keepdims=True)
        context = tf.distribute.get_replica_context()
        return context.all_reduce("SUM", summed) if layer.synchronized else summed

    count = total(tf.ones_like(inputs))
    mean = tf.math.divide_no_nan(total(inputs), count)
    variance = tf.math.divide_no_nan(total(tf.square(inputs - mean)), count)
    return tuple(
        tf.where(tf.squeeze(count, axes) > 0, tf.squeeze(found, axes), tf.cast(moving, found.dtype))
        for found, moving in ((mean, layer.moving_mean), (variance, layer.moving_variance))
    )


@plain_python
def _penalty(regularizer: Any, output: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    """Keras divides the result by all rows, so the real ones must weigh that much more."""
    real = tf.where(_with_rank(rows, output.shape.rank), output, tf.zeros_like(output))
    penalty = tf.convert_to_tensor(regularizer(real))
    return tf.math.divide_no_nan(penalty, tf.cast(_share_of_all_replicas(rows), penalty.dtype))


class _LossOfRealRows:
    """Keras divides by all of a step's rows or positions, so the real ones weigh that much more."""

    def __init__(self, loss: tf_keras.losses.Loss, rows: tf.Tensor, share: tf.Tensor) -> None:
        self._loss, self._rows, self._share, self.reduction = loss, rows, share, loss.reduction

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any) -> tf.Tensor:
        real, share = self._rows, self._share
        if (mask := _compat.get_mask(y_pred)) is not None:
            real, y_pred = by_row(real, mask), tf.identity(y_pred)  # A tensor with no mask.
            share = _share_of_all_replicas(real)
        y_true, y_pred, weights = _aligned(y_true, y_pred, by_row(real, sample_weight))
        _check_has_rows(self._loss, y_true, y_pred)
        if self.reduction != tf_keras.losses.Reduction.SUM:
            weights = tf.math.divide_no_nan(weights, share)
        return self._loss(y_true, y_pred, sample_weight=weights)


class _Updater:
    """All that Keras's containers use of a metric."""

    def __init__(self, update_state: Callable[..., None]) -> None:
        self.update_state = update_state


def _counting(mean: tf_keras.metrics.Mean, share: tf.Tensor) -> Callable[..., None]:
    """In an epoch's mean loss, Keras weights each step by its rows."""

    def update(loss: tf.Tensor, sample_weight: tf.Tensor | None) -> None:
        rows = None if sample_weight is None else tf.cast(sample_weight, tf.float32) * share
        mean.update_state(loss, sample_weight=rows)

    return update


def _of_real_rows(metric: tf_keras.metrics.Metric, rows: tf.Tensor) -> Callable[..., None]:
    def update(y_true: Any, y_pred: Any, sample_weight: Any) -> None:
        y_true, y_pred, weights = _aligned(y_true, y_pred, by_row(rows, sample_weight))
        metric.update_state(y_true, y_pred, sample_weight=weights)

    return update


def _check_has_rows(loss: tf_keras.losses.Loss, y_true: Any, y_pred: Any) -> None:
    unreduced = copy.copy(loss)
    unreduced.reduction = tf_keras.losses.Reduction.NONE
    steps.check_has_rows(unreduced(y_true, y_pred), loss.name)


def _aligned(y_true: Any, y_pred: Any, weights: tf.Tensor) -> tuple[Any, Any, tf.Tensor]:
    """Keras averages over the last axis before it weights, so that must not be the rows' axis."""
    if y_pred.shape.rank == 1:
        y_true, y_pred = _with_rank(y_true, 2), y_pred[:, None]
    return y_true, y_pred, _with_rank(weights, max(2, (y_pred.shape.rank or 0) - 1))


def _with_rank(tensor: tf.Tensor, rank: int) -> tf.Tensor:
    for axis in range(tensor.shape.rank, rank):
        tensor = tf.expand_dims(tensor, axis)
    return tensor


def _share_of_all_replicas(real: tf.Tensor) -> tf.Tensor:
    """Returns the share of a step's rows or positions that count."""
    flags = tf.cast(real, tf.float32)
    counts = tf.stack([tf.reduce_sum(flags), tf.cast(tf.size(flags), tf.float32)])
    counts = tf.distribute.get_replica_context().all_reduce("SUM", counts)
    return tf.math.divide_no_nan(counts[0], counts[1])
