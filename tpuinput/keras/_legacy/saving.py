"""The part of a saved layer that is particular to tf-keras."""

import contextlib
import dataclasses
import inspect
import warnings
from collections.abc import Mapping
from typing import Any

import tensorflow as tf
from tf_keras.initializers import serialize

from tpuinput._plan.limits import Limits
from tpuinput._spec.checks import round_up
from tpuinput._spec.errors import SpecError
from tpuinput.keras._legacy.optimizers import KERAS_OPTIMIZERS, TPU_OPTIMIZERS, Optimizer
from tpuinput.keras._legacy.settings import LegacySettings
from tpuinput.keras._shared import saving
from tpuinput.tf._sparsecore import planned
from tpuinput.tf._sparsecore.stacks import EmbeddingConfig
from tpuinput.tf._strategy import is_tpu, topology_of


def to_config(settings: LegacySettings) -> dict[str, Any]:
    """Returns the settings as what JSON can hold."""
    config = saving.to_config(settings, _save_optimizer, serialize)
    for name, table in zip(settings.tables, config["tables"], strict=True):
        table["limits"] = vars(settings.limits[name]) if name in settings.limits else None
    sparse_core = settings.sparse_core_embedding_config
    config |= {
        "format_version": 2 if settings.plan else 1,
        "pipeline_execution_with_tensor_core": settings.pipeline_execution_with_tensor_core,
        "sparse_core_embedding_config": sparse_core and dataclasses.asdict(sparse_core),
    }
    return saving.as_json(config)


def to_arguments(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the layer's keyword arguments, from what `to_config` wrote and Keras added."""
    return _on_this_slice(saving.to_arguments(config, _load_optimizer, _own_arguments))


def _on_this_slice(arguments: dict[str, Any]) -> dict[str, Any]:
    """Gives a layer that was saved for another slice a plan that the strategy in scope takes."""
    plan, strategy = arguments["plan"], tf.distribute.get_strategy()
    if plan is None:
        return arguments
    with contextlib.suppress(SpecError):
        planned.cores_per_replica(plan, strategy)
        return arguments
    found, rows = topology_of(strategy), plan.per_core_batch_size
    if not is_tpu(strategy):
        found = dataclasses.replace(found, sparsecores_per_core=plan.topology.sparsecores_per_core)
    saved_for = f"The layer was saved with a plan for {plan.topology}, and this is {found}."
    if not (count := found.sparsecores_per_core):
        warnings.warn(f"{saved_for} It now has no plan, and takes plain ids.", stacklevel=2)
        return arguments | {"plan": None, "per_core_batch_size": rows}
    warnings.warn(
        f"{saved_for} Its plan is now for this slice, with limits that were not fitted here, so a "
        "batch may pass them. To fit them, build the model with a new plan, and call load_weights.",
        stacklevel=2,
    )
    size = round_up(rows, count) * found.num_cores
    moved = dataclasses.replace(plan, topology=found, global_batch_size=size)
    return arguments | {"plan": moved, "per_core_batch_size": None}


def _own_arguments(config: Mapping[str, Any]) -> dict[str, Any]:
    if config["format_version"] == 3:
        raise SpecError(
            "Keras 3 saved this layer, and this is tf-keras. Unset TF_USE_LEGACY_KERAS, and load "
            "it with keras.saving.load_model."
        )
    sparse_core, tables = config["sparse_core_embedding_config"], config["tables"]
    return {
        "limits": {one["spec"]["name"]: Limits(**one["limits"]) for one in tables if one["limits"]},
        "sparse_core_embedding_config": sparse_core and EmbeddingConfig(**sparse_core),
    }


def _save_optimizer(optimizer: Optimizer) -> dict[str, Any] | str | None:
    if optimizer is None or isinstance(optimizer, str):
        return optimizer
    for name, kind in KERAS_OPTIMIZERS.items():
        if isinstance(optimizer, kind):
            return {"library": "keras", "name": name, "arguments": optimizer.get_config()}
    name, kind = next(item for item in TPU_OPTIMIZERS.items() if isinstance(optimizer, item[1]))
    clip = (optimizer.clip_gradient_min, optimizer.clip_gradient_max)
    state = vars(optimizer) | {"clipvalue": None if clip == (None, None) else clip}
    arguments = {key: state[key] for key in inspect.signature(kind).parameters if key in state}
    return {"library": "tpu", "name": name, "arguments": arguments}


def _load_optimizer(saved: Mapping[str, Any] | str | None) -> Optimizer:
    if saved is None or isinstance(saved, str):
        return saved
    arguments = dict(saved["arguments"])
    if saved["library"] == "keras":
        return KERAS_OPTIMIZERS[saved["name"]].from_config(arguments)
    if arguments.get("clipvalue"):
        arguments["clipvalue"] = tuple(arguments["clipvalue"])
    return TPU_OPTIMIZERS[saved["name"]](**arguments)
