"""The Keras optimizers that SparseCores can apply to a table."""

import weakref
from collections.abc import Mapping
from typing import Any

import keras

from tpuinput._plan.plan import Plan
from tpuinput._spec.errors import SpecError
from tpuinput.keras._keras3 import _compat
from tpuinput.keras._shared.settings import Settings

_KINDS = {name: getattr(keras.optimizers, name) for name in ("SGD", "Adagrad", "Adam", "Ftrl")}
_NOT_ON_SPARSECORES = (
    *("weight_decay", "clipnorm", "global_clipnorm", "clipvalue", "use_ema", "loss_scale_factor"),
    *("gradient_accumulation_steps", "momentum", "amsgrad", "l2_shrinkage_regularization_strength"),
)
_NOT_BESIDE_SPARSECORES = (
    "loss_scale_factor",
    "gradient_accumulation_steps",
    "ema_overwrite_frequency",
)
_followed: weakref.WeakKeyDictionary[Settings, Any] = weakref.WeakKeyDictionary()


def table_optimizer(given: Any) -> keras.Optimizer | None:
    """Returns the optimizer of that name, or the one given. Refuses what a TPU cannot apply."""
    if given is None:
        return None
    by_name = {name.lower(): kind for name, kind in _KINDS.items()}
    with _compat.outside_tracing():
        optimizer = by_name[given]() if isinstance(given, str) and given in by_name else given
    if (kind := type(optimizer)) not in _KINDS.values():
        found = repr(given) if isinstance(given, str) else f"{kind.__module__}.{kind.__name__}"
        raise SpecError(
            f"SparseCores cannot update tables with the optimizer {found}. Use SGD, Adagrad, Adam "
            'or Ftrl from keras.optimizers, or one of "sgd", "adagrad", "adam" and "ftrl".'
        )
    for option in _NOT_ON_SPARSECORES:
        if getattr(optimizer, option, None):
            raise SpecError(
                f"SparseCores cannot apply {kind.__name__}'s {option}. Give the layer an optimizer "
                "without it. The one that you give to compile may keep it."
            )
    return optimizer


def check_one_for_each_stack(plan: Plan, by_table: Mapping[str, Any]) -> None:
    """Refuses a stack whose tables have different optimizers."""
    for stack in plan.stacks.values():
        first, *others = (table.name for table in stack.tables)
        for other in others:
            if not _are_alike(by_table[first], by_table[other]):
                raise SpecError(
                    f'stack "{stack.name}": tables "{first}" and "{other}" have different '
                    "optimizers, and a stack has one. Put them in different stacks."
                )


def follow_model(settings: Settings, optimizer: keras.Optimizer | None) -> None:
    """Gives the model's optimizer to each table that has one like it, so that they share a rate.

    A table that shared the model's last optimizer also takes one that differs only in its rate.
    """
    last = _followed.get(settings)
    for name, current in settings.optimizers.items():
        ignored = ["learning_rate"] if current is last else []
        if _are_alike(current, optimizer, *ignored):
            settings.optimizers[name] = _followed[settings] = optimizer


def _are_alike(one: Any, other: Any, *ignored: str) -> bool:
    if one is other or type(one) is not type(other):
        return one is other
    blank = dict.fromkeys(["name", *ignored])
    return bool(one.get_config() | blank == other.get_config() | blank)


def check_models_optimizer(optimizer: keras.Optimizer) -> None:
    """Refuses what would scale or combine gradients, since a stack's gradient is its new value."""
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        raise SpecError(
            "SparseCores would update the tables with the scaled loss. Use the policy "
            '"mixed_bfloat16", which needs no scaling, and no LossScaleOptimizer.'
        )
    for option in _NOT_BESIDE_SPARSECORES:
        if getattr(optimizer, option, None):
            raise SpecError(
                f"SparseCores update the tables in every step, which {option} does not allow. "
                "Compile the model with an optimizer that does not set it."
            )


def save_optimizer(optimizer: keras.Optimizer | None) -> dict[str, Any] | None:
    """Returns an optimizer as plain data."""
    return optimizer and {"name": type(optimizer).__name__, "arguments": optimizer.get_config()}


def load_optimizer(saved: Mapping[str, Any] | None) -> keras.Optimizer | None:
    """Undoes `save_optimizer`."""
    return saved and _KINDS[saved["name"]].from_config(dict(saved["arguments"]))
