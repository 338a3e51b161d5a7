"""Keras: a build hook for any layer, an embedding layer, and configs for keras-rs.

Importing this module loads no framework. `TPUEmbedding` loads tf-keras when it is first named.
"""

from typing import TYPE_CHECKING, Any

from tpuinput.keras._hook import plan_for_build
from tpuinput.keras._keras_rs import to_keras_rs_configs

if TYPE_CHECKING:
    from tpuinput.keras._legacy.layer import TPUEmbedding

__all__ = ["TPUEmbedding", "plan_for_build", "to_keras_rs_configs"]


def __getattr__(name: str) -> Any:
    if name != "TPUEmbedding":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        from tpuinput.keras._legacy.layer import TPUEmbedding
    except ModuleNotFoundError as error:
        raise ImportError(
            f"TPUEmbedding needs {error.name}, which is not installed. Run pip install "
            '"tpuinput[tf]". A TPU machine needs another TensorFlow: set it up with '
            "tpuinput launch --install --tpu_name=NAME --zone=ZONE."
        ) from error
    return TPUEmbedding


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
