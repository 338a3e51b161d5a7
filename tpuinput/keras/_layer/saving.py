"""The plain data that a `TPUEmbedding`'s arguments are saved as."""

import collections
import dataclasses
import inspect
import json
from collections.abc import Mapping
from typing import Any

import tensorflow as tf
from tf_keras.initializers import serialize

from tpuinput._plan.limits import Limits
from tpuinput._plan.plan import Plan
from tpuinput._spec.errors import SpecError
from tpuinput._spec.specs import FeatureSpec, TableSpec
from tpuinput._spec.topology import Topology
from tpuinput.keras._layer.optimizers import KERAS_OPTIMIZERS, TPU_OPTIMIZERS, Optimizer
from tpuinput.keras._layer.settings import Settings
from tpuinput.tf._sparsecore.stacks import EmbeddingConfig

FORMAT_VERSION = 2  # It adds the plan. A layer with none is still saved as version 1.


def to_config(settings: Settings) -> dict[str, Any]:
    """Returns the settings as what JSON can hold."""
    sparse_core = settings.sparse_core_embedding_config
    optimizers = list({id(value): value for value in settings.optimizers.values()}.values())
    places = {id(value): place for place, value in enumerate(optimizers)}
    config = {
        "format_version": FORMAT_VERSION if settings.plan else 1,
        "features": _save_nest(settings.features),
        "optimizers": [_save_optimizer(optimizer) for optimizer in optimizers],
        "tables": [
            {
                "spec": {key: value for key, value in vars(table).items() if value},
                "optimizer": places[id(settings.optimizers[name])],
                "initializer": (first := settings.initializers[name]) and serialize(first),
                "limits": vars(settings.limits[name]) if name in settings.limits else None,
            }
            for name, table in settings.tables.items()
        ],
        "per_core_batch_size": settings.per_core_batch_size,
        "cleaned": settings.cleaned,
        "pipeline_execution_with_tensor_core": settings.pipeline_execution_with_tensor_core,
        "sparse_core_embedding_config": sparse_core and dataclasses.asdict(sparse_core),
    }
    if settings.plan:
        config["plan"] = _save_plan(settings.plan)
    return dict(json.loads(json.dumps(config, default=_plain_number)))


def to_arguments(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the layer's keyword arguments, from what `to_config` wrote and Keras added."""
    arguments = dict(config)
    version = arguments.pop("format_version", None)
    if version not in range(1, FORMAT_VERSION + 1):
        newer = isinstance(version, int) and version > FORMAT_VERSION
        raise SpecError(
            f"This saved layer has format_version {version!r}, and this release of tpuinput reads "
            f"up to version {FORMAT_VERSION}. "
            + ("Upgrade tpuinput." if newer else "Pass what TPUEmbedding.get_config returned.")
        )
    try:
        saved = {table["spec"]["name"]: table for table in arguments.pop("tables")}
        tables = {name: TableSpec(**table["spec"]) for name, table in saved.items()}
        optimizers = [_load_optimizer(optimizer) for optimizer in arguments.pop("optimizers")]
        sparse_core = arguments["sparse_core_embedding_config"]
        features = _load_nest(arguments["features"], tables)
        return arguments | {
            "features": features,
            "plan": arguments.get("plan") and _load_plan(arguments["plan"], features),
            "optimizer": {name: optimizers[table["optimizer"]] for name, table in saved.items()},
            "initializer": {name: table["initializer"] for name, table in saved.items()},
            "limits": {
                name: Limits(**table["limits"]) for name, table in saved.items() if table["limits"]
            },
            "sparse_core_embedding_config": sparse_core and EmbeddingConfig(**sparse_core),
        }
    except (KeyError, IndexError, TypeError) as error:
        raise SpecError(
            f"This saved layer is damaged ({error!r}). Pass what TPUEmbedding.get_config returned."
        ) from error


def _save_plan(plan: Plan) -> dict[str, Any]:
    # The stacks are written out, so that "auto" cannot come to mean others.
    return {
        "topology": dataclasses.asdict(plan.topology),
        "global_batch_size": plan.global_batch_size,
        "limits": {name: dataclasses.asdict(limits) for name, limits in plan.limits.items()},
        "stacking": {name: [t.name for t in stack.tables] for name, stack in plan.stacks.items()},
        "on_overflow": plan.on_overflow,
        "layout": plan.layout,
        "replicate_below": plan.replicate_below,
    }


def _load_plan(saved: Mapping[str, Any], features: Any) -> Plan:
    limits = {name: Limits(**fields) for name, fields in saved["limits"].items()}
    return Plan(features, **{**saved, "topology": Topology(**saved["topology"]), "limits": limits})


def _save_nest(nest: Any) -> dict[str, Any]:
    if isinstance(nest, FeatureSpec):
        return {"kind": "feature", "spec": vars(nest) | {"table": nest.table.name}}
    if isinstance(nest, dict):
        if not all(isinstance(key, str | int) for key in nest):
            raise NotImplementedError("Only features keyed by strings or integers can be saved.")
        kind = "ordered_dict" if isinstance(nest, collections.OrderedDict) else "dict"
        return {"kind": kind, "keys": list(nest), "items": list(map(_save_nest, nest.values()))}
    items = list(map(_save_nest, nest))
    if hasattr(nest, "_fields"):
        name = type(nest).__name__
        return {"kind": "named_tuple", "name": name, "keys": nest._fields, "items": items}
    return {"kind": type(nest).__name__, "items": items}


def _load_nest(saved: Mapping[str, Any], tables: Mapping[str, TableSpec]) -> Any:
    kind = saved["kind"]
    if kind == "feature":
        return FeatureSpec(**{**saved["spec"], "table": tables[saved["spec"]["table"]]})
    items = [_load_nest(item, tables) for item in saved["items"]]
    if kind == "named_tuple":
        return collections.namedtuple(saved["name"], saved["keys"])(*items)
    if kind in ("dict", "ordered_dict"):
        mapping = dict if kind == "dict" else collections.OrderedDict
        return mapping(zip(saved["keys"], items, strict=True))
    return {"list": list, "tuple": tuple}[kind](items)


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


def _plain_number(value: Any) -> Any:
    value = value.numpy() if tf.is_tensor(value) else value
    if hasattr(value, "tolist"):
        return value.tolist()
    # Keras takes this error to mean that a layer has no config, and can still write a SavedModel.
    raise NotImplementedError(
        f"A config cannot hold {value!r}. For a learning rate that changes, give a "
        "tf.keras.optimizers.legacy optimizer a LearningRateSchedule."
    )
