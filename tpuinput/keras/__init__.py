"""Keras: an embedding layer, a build hook for any layer, and configs for keras-rs.

Importing this module loads no framework. Naming `TPUEmbedding` loads Keras 3; or tf-keras where
`TF_USE_LEGACY_KERAS=1`, which is the rule of `tf.keras` too.
"""

from typing import TYPE_CHECKING, Any

from tpuinput.keras._choice import layer_class
from tpuinput.keras._hook import plan_for_build
from tpuinput.keras._keras_rs import to_keras_rs_configs

if TYPE_CHECKING:
    from tpuinput.keras._keras3.layer import TPUEmbedding

__all__ = ["TPUEmbedding", "plan_for_build", "to_keras_rs_configs"]


def __getattr__(name: str) -> Any:
    if name != "TPUEmbedding":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return layer_class()


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
