"""What a `TPUEmbedding` is called with: conversion, checks, and the forms that TPUs take."""

from typing import Any

import numpy as np
import tensorflow as tf

from tpuinput._batch.forms import as_rows, weights_leaf
from tpuinput._batch.id_batch import trimmed
from tpuinput._batch.ids import read_feature
from tpuinput._spec.errors import BatchError, ShapeError
from tpuinput.keras._hook import check_shape
from tpuinput.keras._legacy._compat import KerasTensor
from tpuinput.keras._shared import batches
from tpuinput.keras._shared.settings import Settings
from tpuinput.tf._ids import graph_rules
from tpuinput.tf._ids.locating import FeatureInput, check_ids, check_weights
from tpuinput.tf._rows import Component
from tpuinput.tf._sparsecore.lengths import is_dense


def unpaired(inputs: Any, settings: Settings) -> tuple[Any, Any]:
    """Returns the ids and the weights of a batch, of the pair `(ids, weights)`, or of ids alone."""
    return batches.unpaired(batches.features_in(settings, inputs), settings.features, _holds_floats)


def _holds_floats(nest: Any) -> bool | None:
    kinds = [getattr(one, "dtype", "O") for one in tf.nest.flatten(nest) if one is not None]
    floats = [
        kind.is_floating if isinstance(kind, tf.DType) else np.dtype(kind).kind == "f"
        for kind in kinds
    ]
    return all(floats) if floats else None


def as_tensors(feature: FeatureInput) -> FeatureInput:
    """Converts every form that `to_ids` takes. Keras would read a list of lists as a nest."""
    (path, _, ids, weights), ragged = feature, tf.RaggedTensor.from_row_splits
    if isinstance(ids, np.ndarray) and ids.dtype.kind in "iu" and not np.ma.isMaskedArray(ids):
        ids = tf.convert_to_tensor(ids)
    elif not tf.is_tensor(ids):
        batch = trimmed(read_feature(path, ids, weights))
        if batch.values.dtype == object:
            raise BatchError(
                f'feature "{path}": its ids fit no 64-bit integer type. Pass them through '
                "tpuinput.to_ids first."
            )
        weights = None if batch.weights is None else ragged(batch.weights, batch.offsets)
        ids = ragged(batch.values, batch.offsets)
    if isinstance(weights, np.ndarray) and weights.dtype != object:
        weights = tf.convert_to_tensor(weights)
    elif weights is not None and not tf.is_tensor(weights):
        batch = trimmed(as_rows(weights_leaf(path), weights))
        weights = ragged(batch.values, batch.offsets)
    return feature._replace(ids=ids, weights=weights)


def is_sparse(ids: Component) -> bool:
    """Tells a sparse tensor, or a Keras input that stands for one."""
    spec = getattr(ids, "type_spec", None)
    return isinstance(ids, tf.SparseTensor) or isinstance(spec, tf.SparseTensorSpec)


def is_symbolic(inputs: Any) -> bool:
    """Tells the `Input`s of a functional model, or what its layers made of them."""
    return any(isinstance(leaf, KerasTensor) for leaf in tf.nest.flatten(inputs))


def shape_of(ids: Component) -> tf.TensorShape:
    """Returns the shape to check. A sparse tensor's width says nothing of its rows' lengths."""
    if is_sparse(ids) and ids.shape.rank == 2:
        return tf.TensorShape([ids.shape[0], None])
    return ids.shape


def check(feature: FeatureInput, *, cleaned: bool) -> None:
    """Refuses what the types and static shapes show to be wrong."""
    path, spec, ids, weights = feature
    check_ids(path, tf.type_spec_from_value(ids))
    check_shape(path, spec, shape_of(ids))
    if cleaned and spec.max_length and _width(ids) > spec.max_length:
        raise ShapeError(
            f'feature "{path}" has shape {ids.shape}, but the layer has cleaned=True and clean '
            f"ids are at most max_length={spec.max_length} wide. Apply tpuinput.tf.clean."
        )
    if weights is None:
        return
    check_weights(path, tf.type_spec_from_value(weights))
    widths = {_width(ids), _width(weights)} - {0}
    if len(widths) > 1 or not ids.shape[:1].is_compatible_with(weights.shape[:1]):
        raise BatchError(
            f'feature "{path}" has ids of shape {ids.shape} but weights of shape {weights.shape}. '
            "Give one weight for each id."
        )


def for_hardware(feature: FeatureInput, *, sparsecore: bool) -> tuple[Component | None, ...]:
    """Returns clean ids in a form that the embedding hardware reads as our rules mean it."""
    path, spec, ids, weights = feature
    if isinstance(ids, tf.Tensor):
        usable = _width(ids) == 1 and weights is None and not spec.sequence
    else:
        usable = weights is None or type(weights) is type(ids)
        usable &= isinstance(ids, tf.RaggedTensor) or not spec.sequence
    if not usable:
        raise ShapeError(
            f'feature "{path}": this TPU\'s embedding hardware takes dense ids only as one '
            "unweighted id a row, sequences only as ragged ids, and weights only in the form of "
            "their ids. Apply tpuinput.tf.clean(features) to the dataset, without dense=True."
        )
    if spec.sequence and sparsecore:
        # On the host, or the ids would go to the cores and back.
        on_host = tf.compat.v1.tpu.outside_compilation
        ids, weights = on_host(_row_a_position, spec.max_length, ids, weights)
    return ids, weights


def _row_a_position(
    max_length: int, ids: tf.RaggedTensor, weights: tf.RaggedTensor | None
) -> tuple[tf.RaggedTensor | None, ...]:
    """SparseCores know nothing of sequences, so each position becomes a row of at most one id."""
    splits = ids.row_splits
    starts = splits[:-1, None] + tf.range(max_length, dtype=splits.dtype)
    splits = tf.concat([tf.reshape(tf.minimum(starts, splits[1:, None]), [-1]), splits[-1:]], 0)
    return tuple(
        None if t is None else tf.RaggedTensor.from_row_splits(t.values, splits, validate=False)
        for t in (ids, weights)
    )


def dense_for_cores(feature: FeatureInput, size: int) -> tuple[tf.Tensor, tf.Tensor | None]:
    """Returns clean ids as a TPU's cores take them: dense, with weights of 0 in the gaps."""
    path, spec, ids, weights = feature
    if not (_width(ids) if is_dense(ids, weights) else spec.max_length):
        raise ShapeError(
            f'feature "{path}" has rows of any length, and this TPU looks ids up in its cores, '
            "which take one static width. Give the feature a max_length, and apply "
            "tpuinput.tf.clean(features) to the dataset.",
            path=path,
        )
    if not is_dense(ids, weights):
        ids, weights = tf.compat.v1.tpu.outside_compilation(
            lambda *pair: graph_rules.read(path, *pair).dense(size, spec.max_length), ids, weights
        )
    return ids, weights


def _width(tensor: Component) -> int:
    """Returns the values that every row is known to have, or 0."""
    if not isinstance(tensor, tf.Tensor):
        return 0
    return 1 if tensor.shape.rank == 1 else tensor.shape[1] or 0
