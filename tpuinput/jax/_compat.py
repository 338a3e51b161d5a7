"""Every private name of JAX, jax-tpu-embedding and keras-rs that we use, each with its reason."""

import contextlib
import functools
import importlib
import types
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Primitive
from jax_tpu_embedding.sparsecore.lib.nn import embedding_spec

from tpuinput._spec.private import private_name

SUPPORTED = "jax-tpu-embedding 0.1.0 to 0.2.0"


def _private(module: str, name: str) -> Any:
    message = (
        f"The installed {module} has no {name}. tpuinput supports JAX 0.10 to 0.12, with "
        f"{SUPPORTED}: install those, or upgrade tpuinput."
    )
    return private_name(module, name, if_missing=message)


def has_started() -> bool:
    """Whether JAX has made its devices. Every public way to ask would make them."""
    return bool(_private("jax._src.xla_bridge", "backends_are_initialized")())


def num_processes() -> int:
    """Returns `jax.process_count()` without creating the devices."""
    return int(_private("jax._src.distributed", "global_state.num_processes") or 1)


def tpu_lowering(primitive: Primitive) -> Any:
    """The rule that jax-tpu-embedding registered. JAX has no public way to read one back."""
    return _private("jax._src.interpreters.mlir", "_lowerings")[primitive].rule


@functools.cache
def check_lowered_programs(
    check: Callable[[Jaxpr], Callable[[Sequence[jax.Device]], None]],
) -> None:
    """Shows `check` each program before it is lowered, and shows its result the devices.

    A lowering rule would not do: it sees no devices, and its result is used again for other ones.
    """
    name = "jax._src.interpreters.pxla"
    lower = _private(name, "lower_sharding_computation")

    def checked(jaxpr: Jaxpr, *arguments: Any, **keywords: Any) -> Any:
        check_devices = check(jaxpr)
        lowered = lower(jaxpr, *arguments, **keywords)
        check_devices(tuple(lowered._device_list or ()))  # An abstract mesh has none.
        return lowered

    vars(importlib.import_module(name))["lower_sharding_computation"] = checked


def mapped_axes(shard_map: JaxprEqn) -> frozenset[Any]:
    """JAX does not document a primitive's parameters, and renamed this one during 0.10."""
    return frozenset(shard_map.params.get("newly_manual_axes") or shard_map.params["manual_axes"])


@contextlib.contextmanager
def plain_tracing() -> Iterator[None]:
    """Traces a primitive's body whatever the caller's settings, and whatever varies by device."""
    with (
        _private("jax._src.config", "_check_vma")(False),
        jax.enable_x64(False),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        yield


@functools.cache
def tell_keras_rs_of_sparsecores() -> None:
    """Its layer asks JAX for a TPU. Importing it here would fix Keras's backend too early."""

    def patch(module: types.ModuleType) -> None:
        module.DistributedEmbedding._has_sparsecore = lambda _: True

    import wrapt

    name = "keras_rs.src.layers.embedding.jax.distributed_embedding"
    wrapt.register_post_import_hook(patch, name)


# The class that `get_all_reduce_interface` returns. Only the compiled module names it.
AllReduceInterface: Any = _private(
    "jax_tpu_embedding.sparsecore.lib.core.pybind_input_preprocessing", "AllReduceInterface"
)

# The attributes behind two public properties, which would cost a Python call each on every step.
_private(embedding_spec.__name__, "TableSpec._stacked_table_spec")
_private(embedding_spec.__name__, "FeatureSpec._id_transformation")
STACK = "table_spec._stacked_table_spec"
TRANSFORMATION = "_id_transformation"
transformation_of = attrgetter(TRANSFORMATION)  # None until the spec is prepared.
