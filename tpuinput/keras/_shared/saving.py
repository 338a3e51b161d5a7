"""The plain data that a `TPUEmbedding`'s arguments are saved as."""

import collections
import dataclasses
import json
from collections.abc import Callable, Mapping
from typing import Any

from tpuinput._plan.limits import Limits
from tpuinput._plan.plan import Plan
from tpuinput._spec.errors import SpecError
from tpuinput._spec.specs import FeatureSpec, TableSpec
from tpuinput._spec.topology import Topology
from tpuinput.keras._shared.settings import Settings

# 2 adds the plan, and 3 is Keras 3's layer. A layer is saved as the lowest version that holds it.
FORMAT_VERSION = 3
Convert = Callable[[Any], Any]


def to_config(settings: Settings, save_optimizer: Convert, save_initializer: Convert) -> Any:
    """Returns the settings that both versions of Keras have."""
    optimizers = list({id(value): value for value in settings.optimizers.values()}.values())
    places = {id(value): place for place, value in enumerate(optimizers)}
    config = {
        "features": _save_nest(settings.features),
        "optimizers": [save_optimizer(optimizer) for optimizer in optimizers],
        "tables": [
            {
                "spec": {key: value for key, value in vars(table).items() if value},
                "optimizer": places[id(settings.optimizers[name])],
                "initializer": (first := settings.initializers[name]) and save_initializer(first),
            }
            for name, table in settings.tables.items()
        ],
        "per_core_batch_size": settings.per_core_batch_size,
        "cleaned": settings.cleaned,
    }
    return config | ({"plan": _save_plan(settings.plan)} if settings.plan else {})


def as_json(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the config in the types that JSON has."""
    return dict(json.loads(json.dumps(config, default=_plain_number)))


def to_arguments(
    config: Mapping[str, Any], load_optimizer: Convert, more: Convert = lambda _: {}
) -> dict[str, Any]:
    """Returns the layer's keyword arguments. `more` gives those of one version of Keras."""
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
        others = more(config)
        saved = {table["spec"]["name"]: table for table in arguments.pop("tables")}
        tables = {name: TableSpec(**table["spec"]) for name, table in saved.items()}
        optimizers = [load_optimizer(optimizer) for optimizer in arguments.pop("optimizers")]
        features = _load_nest(arguments["features"], tables)
        return arguments | {
            "features": features,
            "plan": arguments.get("plan") and _load_plan(arguments["plan"], features),
            "optimizer": {name: optimizers[table["optimizer"]] for name, table in saved.items()},
            "initializer": {name: table["initializer"] for name, table in saved.items()},
            **others,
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


def _plain_number(value: Any) -> Any:
    value = value.numpy() if hasattr(value, "numpy") else value
    if hasattr(value, "tolist"):
        return value.tolist()
    # Keras takes this error to mean that a layer has no config, and can still write a SavedModel.
    raise NotImplementedError(
        f"A config cannot hold {value!r}. For a learning rate that changes, give a "
        "Keras optimizer a LearningRateSchedule."
    )
