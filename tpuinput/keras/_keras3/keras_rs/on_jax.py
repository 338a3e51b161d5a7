"""Makes a layer with our configs use the plan's stacks, and refuse ids that it would get wrong."""

import functools
import inspect
import threading
from collections.abc import Callable, Mapping
from typing import Any

import jax
import keras
import keras_rs
import numpy as np

from tpuinput._batch.id_batch import IdBatch, row_of, select, trimmed
from tpuinput._batch.ids import read_feature
from tpuinput._spec.errors import BatchError, CapacityError
from tpuinput.keras._keras3._compat import layers_in
from tpuinput.keras._keras3.inputs import check_fits_backend
from tpuinput.keras._keras3.keras_rs import _compat
from tpuinput.keras._keras3.keras_rs.planned import PlannedFeatureConfig, is_planned, planned_in
from tpuinput.keras._keras3.model import narrowing
from tpuinput.keras._shared.steps import wraps_method

_Method = Callable[..., Any]
_CLEAN_FIRST = (
    "keras-rs applies none of the spec's rules. Clean the ids with tpuinput.to_ids or "
    "tpuinput.tf.clean(features, dense=True), or use tpuinput.keras.TPUEmbedding."
)


class _LastPacking(threading.local):
    result: Any = None  # Its feature specs and its statistics.


_last = _LastPacking()


@functools.cache
def install() -> None:
    """Wraps keras-rs and Keras. Only a layer with our configs changes, and a model that has one."""
    layer_class = keras_rs.layers.DistributedEmbedding
    wraps_method(layer_class, "__call__")(_with_checked_ids)  # Before Keras narrows them.
    wraps_method(layer_class, "preprocess")(_with_checked_ids)
    narrowing.check_input_of(_has_planned_layer)
    for name in ("__call__", *narrowing.ON_ONE_BATCH):
        wraps_method(keras.Model, name)(_with_checked_width)


@functools.cache
def install_for_sparsecores() -> None:
    """Wraps the part of keras-rs that needs jax-tpu-embedding."""
    layer_class = keras_rs.layers.DistributedEmbedding
    wraps_method(layer_class, _compat.INIT_ON_SPARSECORES)(_with_stacks_of_plan)
    wraps_method(layer_class, _compat.PREPROCESS_FOR_SPARSECORES)(_without_dropping)
    wraps_method(*_compat.jax_packing())(_recording)


def _has_planned_layer(model: keras.Model) -> bool:
    return any(map(is_planned, layers_in(model)))


def _with_checked_width(method: _Method, model: Any, /, *more: Any, **named: Any) -> Any:
    if _has_planned_layer(model):
        check_fits_backend((more, named))
    return method(model, *more, **named)


def _with_checked_ids(method: _Method, layer: Any, /, *more: Any, **named: Any) -> Any:
    if is_planned(layer):
        given = inspect.signature(layer.call).bind_partial(*more, **named).arguments
        configs, weights = _compat.configs_of(layer), given.get("weights")
        ids = _for_each(configs, given.get("inputs"))
        gains = _for_each(configs, weights) or [None] * len(ids)
        for config, one, gain in zip(keras.tree.flatten(configs), ids, gains, strict=False):
            if isinstance(config, PlannedFeatureConfig) and _have_values(one, gain):
                _check(config, _counted(config, one, gain))
    return method(layer, *more, **named)


def _for_each(configs: Any, nest: Any) -> list[Any]:
    """Returns each config's part. Preprocessed input has none; keras-rs reports any other nest."""
    parts: list[Any] = []
    if nest is None or (isinstance(nest, Mapping) and "preprocessed_inputs_per_placement" in nest):
        return parts
    try:
        keras.tree.map_structure_up_to(configs, lambda _, one: parts.append(one), configs, nest)
    except (TypeError, ValueError):
        return []
    return parts


def _have_values(*arrays: Any) -> bool:
    symbols = (keras.KerasTensor, jax.core.Tracer)
    return not any(
        isinstance(one, symbols) or not getattr(one, "is_fully_addressable", True) for one in arrays
    )


def _counted(config: PlannedFeatureConfig, ids: Any, weights: Any) -> IdBatch:
    """Returns a row for each vector, without the padding that has a weight of 0."""

    def as_rows(array: Any) -> Any:
        array = np.asarray(array) if isinstance(array, jax.Array) else array
        is_nested = len(getattr(array, "shape", ())) > 2
        return np.reshape(array, (-1, array.shape[-1])) if is_nested else array

    rows = trimmed(read_feature(config.name, as_rows(ids), as_rows(weights)))
    return rows if rows.weights is None else select(rows, rows.weights != 0)


def _check(config: PlannedFeatureConfig, rows: IdBatch) -> None:
    spec, ids, lengths = config.spec, rows.values, np.diff(rows.offsets)
    size = spec.table.vocabulary_size
    wrong = (ids < 0) | (ids >= size)
    if spec.padding_id is not None and spec.on_invalid != "mod":  # A clean id may wrap to it.
        wrong |= ids == spec.padding_id
    if wrong.any():
        place = int(wrong.argmax())
        row, value = row_of(rows.offsets, place), int(ids[place])
        row //= (spec.max_length or 1) if spec.sequence else 1
        problem = (
            f"id {value} is the padding_id, and has a weight other than 0"
            if value == spec.padding_id
            else f'id {value} is outside table "{spec.table.name}", which has {size} rows'
        )
    elif spec.max_length and lengths.max(initial=0) > spec.max_length:
        row, value = int(lengths.argmax()), int(lengths.max())
        problem = f"{value} ids are more than max_length={spec.max_length}"
    else:
        return
    raise BatchError(
        f'feature "{config.name}", row {row}: {problem}. {_CLEAN_FIRST}',
        path=config.name,
        row=row,
        value=value,
    )


def _with_stacks_of_plan(method: _Method, layer: Any, configs: Any, stacking: Any) -> None:
    planned = planned_in(configs)
    if stacking == "auto" and len(planned) == len(configs) and all(c.has_limits for c in planned):
        here = {config.table.name for config in planned}
        stacks = (config.plan.stacks[config.stack or ""] for config in planned)
        groups = (tuple(t.name for t in stack.tables if t.name in here) for stack in stacks)
        stacking = list(dict.fromkeys(groups))
    if planned and not isinstance(stacking, str | None):  # keras-rs silently ignores all but lists.
        given = stacking.values() if isinstance(stacking, Mapping) else stacking
        stacking = [group if isinstance(group, str) else list(group) for group in given]
    method(layer, configs, stacking)


def _recording(method: _Method, specs: Any, *more: Any, **named: Any) -> Any:
    buffers, stats = method(specs, *more, **named)
    _last.result = specs, stats
    return buffers, stats


def _without_dropping(method: _Method, layer: Any, ids: Any, weights: Any, *more: Any) -> Any:
    configs = _compat.configs_on_sparsecores(layer)
    planned = {path: one for path, one in configs.items() if isinstance(one, PlannedFeatureConfig)}
    if not planned or not _have_values(*ids.values(), *(weights or {}).values()):
        return method(layer, ids, weights, *more)
    if weights is not None:  # Padding would count towards limits that were fitted without it.
        ids, weights = dict(ids), dict(weights)
        for path, config in planned.items():
            is_dense = getattr(weights[path], "dtype", object) != np.dtype(object)
            if is_dense and isinstance(weights[path].shape[-1], int) and not np.all(weights[path]):
                ids[path], weights[path] = _ragged(_counted(config, ids[path], weights[path]))
    result = method(layer, ids, weights, *more)
    specs, stats = _last.result  # With `update_stats`, it is the second try that counts.
    for path, config in planned.items():
        if config.plan.on_overflow != "drop":
            _check_none_dropped(specs[path].table_spec.stacked_table_spec, stats)
    return result


def _ragged(rows: IdBatch) -> tuple[Any, Any]:
    """Returns the ids and weights as arrays of arrays, the only ragged form that keras-rs packs."""
    parts = rows.values.astype(np.int32), np.asarray(rows.weights, np.float32)
    ids, weights = (np.fromiter(np.split(part, rows.offsets[1:-1]), object) for part in parts)
    return ids, weights


def _check_none_dropped(stack: Any, stats: Any) -> None:
    name = stack.stack_name
    if dropped := stats.id_drop_counters[name]:
        needs = (
            f"{limit}={np.max(getattr(stats, limit)[name])} (it has {getattr(stack, limit)})"
            for limit in ("max_ids_per_partition", "max_unique_ids_per_partition")
        )
        raise CapacityError(
            f'keras-rs would drop {dropped} ids of stack "{name}": this batch needs '
            f"{' and '.join(needs)}. Fit the plan's limits on more data, and leave the layer's "
            "table_stacking at its default. Or use tpuinput.keras.TPUEmbedding with "
            'on_overflow="split" in the plan; or set on_overflow="drop" to allow it.',
            value=dropped,
        )
