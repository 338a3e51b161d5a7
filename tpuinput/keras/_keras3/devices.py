"""What a layer makes of the backend and the devices that it finds."""

import importlib.util
from typing import TYPE_CHECKING, Any

import keras

from tpuinput._plan.plan import Plan
from tpuinput._spec import resolver
from tpuinput._spec.errors import SpecError
from tpuinput._spec.topology import Topology
from tpuinput.keras._hook import plan_for_build
from tpuinput.keras._keras3._compat import BACKEND
from tpuinput.keras._shared.settings import Settings

if TYPE_CHECKING:
    from tpuinput.keras._keras3.tables.sparsecores import StackedTables


def check_backend() -> None:
    """Refuses the TensorFlow backend on a TPU, where it would leave the SparseCores idle."""
    if BACKEND == "tensorflow":
        import tensorflow as tf

        from tpuinput.tf._strategy import is_tpu

        if is_tpu(tf.distribute.get_strategy()) or tf.config.list_physical_devices("TPU"):
            raise SpecError(
                "On a TPU, Keras 3 can use the SparseCores only through JAX. Set KERAS_BACKEND=jax "
                "before Keras is imported; or stay with TensorFlow, and set TF_USE_LEGACY_KERAS=1."
            )


def plan_for_shapes(settings: Settings, input_shape: Any) -> Plan | None:
    """Checks the shapes with the build hook. Returns its plan, or None if the rows are unknown."""
    structure, size = settings.structure, settings.per_core_batch_size
    topology, cores = None, 1  # On TensorFlow, the hook asks the strategy in scope.
    if settings.plan is not None:
        topology, planned = settings.plan.topology, (settings.plan.per_core_batch_size,)
        size = resolver.per_core_batch_size({"the plan": planned}, expected=size)
    elif BACKEND == "jax" and (distribution := keras.distribution.distribution()):
        cores = int(distribution.device_mesh.devices.size)  # A layer sees the rows of all of them.
        topology = Topology(num_hosts=1, cores_per_host=cores)

    def for_one_core(path: str, shape: Any) -> tuple[int | None, ...]:
        rows, *rest = resolver.dims_of(path, shape) or (None,)
        # A size that was given outranks the rows, since a model serves any number of them.
        return size or (rows // cores if rows and not rows % cores else None), *rest

    shapes = structure.match(input_shape, "the layer's input", optional=input_shape is None)
    dims = list(map(for_one_core, structure.paths, shapes))
    is_known = any(rows for rows, *_ in dims)
    plan = plan_for_build(
        settings.features,
        structure.unflatten(dims),
        strategy=topology,
        per_core_batch_size=None if is_known else 1,
    )
    return plan if is_known else None


def stacked_tables(settings: Settings) -> "StackedTables | None":
    """Returns new stacks for the layer's plan, if there are SparseCores to put them on."""
    if BACKEND != "jax" or settings.plan is None:
        return None
    if importlib.util.find_spec("jax_tpu_embedding") is None:
        import jax

        if jax.default_backend() == "tpu":
            raise ImportError('SparseCores need jax-tpu-embedding: pip install "tpuinput[jax]"')
        return None
    from tpuinput.keras._keras3.tables.sparsecores import StackedTables, sparsecore_mesh

    mesh = sparsecore_mesh()
    return None if mesh is None else StackedTables(settings, mesh)
