"""tpuinput for JAX: a drop-in for jax-tpu-embedding, its operations on a CPU, and its input."""

import importlib.util
from typing import TYPE_CHECKING

if importlib.util.find_spec("jax_tpu_embedding") is None:
    raise ImportError('tpuinput.jax needs jax-tpu-embedding: pip install "tpuinput[jax]"')

from tpuinput.jax._agreement import agree
from tpuinput.jax._compile.check import compile_check
from tpuinput.jax._converters import to_feature_specs, to_input
from tpuinput.jax._drop_in.installing import install, uninstall
from tpuinput.jax._drop_in.preprocess import (
    preprocess_sparse_dense_matmul_input,
    preprocess_sparse_dense_matmul_input_from_sparse_tensor,
)
from tpuinput.jax._emulate.devices import emulate
from tpuinput.jax._feed import feed
from tpuinput.jax._from_specs import from_feature_specs

if TYPE_CHECKING:
    from tpuinput.jax._checkpoint.args import Restore, Save
    from tpuinput.jax._serving.loading import load_model

__all__ = [
    "Restore",
    "Save",
    "agree",
    "compile_check",
    "emulate",
    "feed",
    "from_feature_specs",
    "install",
    "load_model",
    "preprocess_sparse_dense_matmul_input",
    "preprocess_sparse_dense_matmul_input_from_sparse_tensor",
    "to_feature_specs",
    "to_input",
    "uninstall",
]

# Few programs need these, and Orbax and NNX are slow to load.
_LAZY = {
    "Restore": "_checkpoint.args",
    "Save": "_checkpoint.args",
    "load_model": "_serving.loading",
}


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
