"""What a `TPUEmbedding` is called with: conversion and checks.

Keras takes only nests of tensors. So each feature's place comes to hold one of three things: ids
as a tensor, clean ids as a dict, or the dict of `buffers.packed_features`.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from tpuinput._batch.id_batch import Array, IdBatch
from tpuinput._batch.ids import common_rows, read_feature
from tpuinput._batch.lengths import cleaned_lengths
from tpuinput._feed.dense import dense_features
from tpuinput._pack.minibatches import Agree
from tpuinput._pack.results import Packed
from tpuinput._spec import resolver, rules
from tpuinput._spec.errors import BatchError, SpecError
from tpuinput._spec.specs import FeatureSpec
from tpuinput.keras._hook import check_shape
from tpuinput.keras._keras3 import _compat
from tpuinput.keras._keras3.bits import from_bits, to_bits
from tpuinput.keras._keras3.buffers import packed_features
from tpuinput.keras._keras3.lookup import CleanIds, clean_dense, lengths_of
from tpuinput.keras._shared import batches
from tpuinput.keras._shared.settings import Settings

_CLEAN = "clean_ids"
Given = tuple[str, FeatureSpec, Any, Any]  # A feature's path, spec, ids and weights.


def features_and_weights(settings: Settings, inputs: Any, weights: Any) -> tuple[Any, Any]:
    """Takes the features out of a batch, of what `pack` made, or of a pair with their weights."""
    batch = {"packed": inputs} if isinstance(inputs, Packed) else inputs
    if is_packed_batch(batch):
        if settings.plan is None:
            raise no_plan()
        return packed_features(settings.plan, batch), weights
    inputs = batches.features_in(settings, inputs)
    return unpaired(inputs, settings.features) if weights is None else (inputs, weights)


def is_packed_batch(data: Any) -> bool:
    """Tells a batch of `feed`, on the host or on the devices, for SparseCores."""
    packed = data.get("packed") if isinstance(data, Mapping) else None
    return isinstance(packed, Packed) or hasattr(packed, "sparse_dense_matmul_input")


def no_plan() -> SpecError:
    """Returns the error for a layer that cannot take buffers."""
    return SpecError("The input is packed, and the layer has no plan. Give it the feed's plan=.")


def unpaired(inputs: Any, features: Any) -> tuple[Any, Any]:
    """Takes `(ids, weights)` apart."""

    def holds_floats(nest: Any) -> bool | None:
        leaves = [leaf for leaf in keras.tree.flatten(nest) if leaf is not None]
        return all(map(_is_float, leaves)) if leaves else None

    return batches.unpaired(inputs, features, holds_floats)


def is_opaque(place: Any) -> bool:
    """Tells clean ids and buffers from a level of the features' nest."""
    keys = map(str, place) if isinstance(place, Mapping) else ()
    return any(key == _CLEAN or key.startswith(("packed_", "buffers_")) for key in keys)


def is_clean(place: Any) -> bool:
    """Tells what `clean_place` made."""
    return isinstance(place, Mapping) and _CLEAN in place


def is_packed(place: Any) -> bool:
    """Tells the buffers of a feed, or of `tpuinput.tf.distribute`."""
    return is_opaque(place) and not is_clean(place)


def clean_place(ids: Any, weights: Any, lengths: Any) -> dict[str, Any]:
    """Returns what stands in a feature's place for ids that need no more checks."""
    place = {_CLEAN: ids, "weights": to_bits(weights)}
    return place if lengths is None else place | {"lengths": lengths}


def clean_places(
    paths: Sequence[str],
    specs: Sequence[FeatureSpec],
    ids: Sequence[IdBatch],
    mask: Array | None = None,
    agree: Agree | None = None,
) -> list[dict[str, Any]]:
    """Cleans ids on the host, where they still have all their 64 bits."""
    pairs = dense_features(paths, specs, ids, mask, agree)
    lengths = (
        cleaned_lengths(spec, rows, mask) if spec.sequence else None
        for spec, rows in zip(specs, ids, strict=True)
    )
    return [clean_place(*pair, length) for pair, length in zip(pairs, lengths, strict=True)]


def as_tensors(feature: Given, *, cleaned: bool) -> Given:
    """Converts every form that `to_ids` takes, and refuses wrong shapes and types."""
    path, spec, ids, weights = feature
    if is_opaque(ids):
        if weights is not None:
            raise SpecError(
                f'feature "{path}" comes from a feed, so its weights come too late. Name their '
                "column in the config.",
                path=path,
            )
        return feature
    if weights is None and type(ids) is tuple and len(ids) == 2 and _is_float(ids[1]):
        ids, weights = ids  # As `tpuinput.jax.feed` gives a feature.
    if not _is_tensor(ids):
        is_array = isinstance(ids, np.ndarray) and not np.ma.isMaskedArray(ids)
        if not (is_array and _is_tensor(weights)):  # Learned weights cannot go to the host.
            return path, spec, _on_host(path, rules_left(spec, cleaned), ids, weights), None
        check_fits_backend(ids)
        ids = keras.ops.convert_to_tensor(ids)
    if weights is not None and not _is_tensor(weights):
        weights = keras.ops.convert_to_tensor(np.asarray(weights, np.float32))
    _check(path, spec, ids, weights)
    return path, spec, ids, weights


def clean_ids(feature: Given, *, cleaned: bool) -> CleanIds:
    """Returns the ids of a feature that is not packed, with its rules applied."""
    path, spec, ids, weights = feature
    if is_clean(ids):
        return CleanIds(ids[_CLEAN], from_bits(ids["weights"]), ids.get("lengths"))
    if any(map(_is_uneven, (ids, weights))):
        return clean_in_graph(path, rules_left(spec, cleaned), ids, weights, None)
    return clean_dense(path, rules_left(spec, cleaned), ids, weights)


def clean_in_graph(path: str, spec: FeatureSpec, ids: Any, weights: Any, mask: Any) -> CleanIds:
    """Cleans TensorFlow's tensors, which may be ragged or sparse, in its own ops."""
    import tensorflow as tf

    from tpuinput.tf._ids import graph_rules

    rows = graph_rules.read(path, ids, weights)
    rows, _ = graph_rules.clean(graph_rules.in_batch(path), spec, rows, mask)
    width = spec.max_length
    dense = rows.dense(None, width)
    if width is None:  # A power of two, so that JAX compiles for few shapes.
        longest = tf.shape(dense[0])[1]
        powers = tf.constant([1 << bits for bits in range(31)])
        gap = powers[tf.searchsorted(powers, [longest])[0]] - longest
        dense = tuple(tf.pad(part, [[0, 0], [0, gap]]) for part in dense)
    return CleanIds(dense[0], dense[1], tf.cast(rows.lengths, tf.int32) if spec.sequence else None)


def shape_of(place: Any) -> tuple[Any, ...]:
    """Returns the shape that the build hook checks, with None for what is not known."""
    if is_clean(place):
        place = place[_CLEAN]
    elif is_opaque(place):
        return None, None
    dims = [dim if isinstance(dim, int) else None for dim in place.shape]
    return (dims[0], None) if _is_uneven(place) and len(dims) == 2 else tuple(dims)


def check_rows(given: Sequence[Given]) -> None:
    """Refuses features whose numbers of rows differ."""
    rows = {path: shape_of(ids)[0] for path, _, ids, _ in given}
    known = {path: range(count) for path, count in rows.items() if count is not None}
    if known:
        common_rows(list(known), list(known.values()))


def narrows_integers() -> bool:
    """Tells whether the backend cuts an int64 to 32 bits."""
    if _compat.BACKEND != "jax":
        return False
    import jax

    return not jax.config.jax_enable_x64


def check_fits_backend(data: Any) -> None:
    """Refuses integers that JAX would silently cut to 32 bits."""
    if _compat.BACKEND != "jax":
        return
    import jax

    for leaf in keras.tree.flatten(data):
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "iu" and leaf.size:
            kind = np.iinfo(jax.dtypes.canonicalize_dtype(leaf.dtype))
            for value in (int(leaf.min()), int(leaf.max())) if kind.dtype != leaf.dtype else ():
                if not kind.min <= value <= kind.max:
                    raise BatchError(too_wide(value), value=value)


def too_wide(value: Any) -> str:
    """Returns the error message for an integer that JAX cannot hold."""
    return (
        f"The input holds {value}, and JAX would keep only its lowest 32 bits. Clean the ids "
        "first, with tpuinput.to_ids or tpuinput.tf.clean; or set JAX_ENABLE_X64=1."
    )


def _on_host(path: str, spec: FeatureSpec, ids: Any, weights: Any) -> dict[str, Any]:
    (place,) = clean_places([path], [spec], [read_feature(path, ids, weights)])
    if spec.sequence and isinstance(weights, np.ndarray):  # Dense, so its gaps have the weight 0.
        place["lengths"] = lengths_of(
            keras.ops.convert_to_tensor(place["weights"].view(np.float32))
        )
    return place


def _check(path: str, spec: FeatureSpec, ids: Any, weights: Any) -> None:
    kind = keras.backend.standardize_dtype(ids.dtype)
    if "int" not in kind and not _compat.only_finds_shapes():
        way_out = rules.how_to_get_integers("float" in kind)
        if "float" in kind:
            way_out += ' Give an Input, or an export\'s input_signature, dtype="int32".'
        raise BatchError(
            f'feature "{path}": ids must be integers, not {kind}. {way_out}', path=path
        )
    shape = shape_of(ids)
    if not shape:
        resolver.per_core_batch_size({path: shape})  # It has the error for a scalar.
    check_shape(path, spec, shape)
    if weights is None or _is_uneven(ids) or _is_uneven(weights):
        return
    pairs = zip(*((*shape_of(x), 1)[:2] for x in (ids, weights)), strict=True)
    if len(weights.shape) > 2 or any(a != b and None not in (a, b) for a, b in pairs):
        raise BatchError(
            f'feature "{path}" has ids of shape {shape} but weights of shape {shape_of(weights)}. '
            "Give one weight for each id.",
            path=path,
        )


def rules_left(spec: FeatureSpec, cleaned: bool) -> FeatureSpec:
    """Cleaning twice changes only an id that wrapped to the padding id, which would go."""
    return dataclasses.replace(spec, padding_id=None) if cleaned else spec


def _is_tensor(value: Any) -> bool:
    return isinstance(value, keras.KerasTensor) or bool(keras.ops.is_tensor(value))


def _is_uneven(tensor: Any) -> bool:
    """Tells TensorFlow's ragged and sparse tensors, and the symbols that stand for them."""
    if isinstance(tensor, keras.KerasTensor):
        return bool(tensor.ragged or tensor.sparse)
    return hasattr(tensor, "row_splits") or hasattr(tensor, "dense_shape")


def _is_float(leaf: Any) -> bool:
    return "float" in str(getattr(leaf, "dtype", ""))
