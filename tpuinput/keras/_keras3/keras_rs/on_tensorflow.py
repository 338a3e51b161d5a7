"""Hands a plan's limits to TensorFlow, which keras-rs would leave at 256 ids a partition."""

import functools
from collections.abc import Callable
from typing import Any

import keras

from tpuinput._plan.limits import Limits
from tpuinput.keras._keras3.keras_rs import _compat
from tpuinput.keras._keras3.keras_rs.planned import planned_in
from tpuinput.keras._shared.steps import wraps_method
from tpuinput.tf._sparsecore.stacks import with_limits


@functools.cache
def install() -> None:
    """Wraps keras-rs. Only a layer whose configs have a plan's limits changes."""
    wraps_method(*_compat.tensorflow_conversion())(_convert)


def _convert(method: Callable[..., Any], configs: Any, stacking: Any, replicas: int) -> Any:
    if not any(one.has_limits for one in planned_in(configs)):
        return method(configs, stacking, replicas)
    # keras-rs cannot choose TensorFlow's stacks. A stack's limits also hold for each table alone.
    converted, config = method(configs, None, replicas)
    tables = (one.table for one in keras.tree.flatten(configs))
    limits = {
        table.name: Limits(table.max_ids_per_partition, table.max_unique_ids_per_partition)
        for table in tables
    }
    return converted, with_limits(config, limits, unstacked=True)
