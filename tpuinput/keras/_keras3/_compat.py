"""Every private name of Keras 3 that we use, each with its reason."""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import keras

from tpuinput._spec.errors import SpecError
from tpuinput._spec.private import private_name

BACKEND: str = keras.config.backend()

if BACKEND not in ("jax", "tensorflow"):
    raise SpecError(
        f"TPUEmbedding does not run on Keras's {BACKEND} backend. Set KERAS_BACKEND=jax before "
        "Keras is imported: only that backend can use SparseCores."
    )


def _private(module: str, name: str) -> Any:
    message = (
        f"This Keras has no {module}.{name}. tpuinput supports Keras 3.15 and 3.16: install "
        "one of those, or upgrade tpuinput."
    )
    return private_name(f"keras.src.{module}", name, if_missing=message)


# `compute_mask` would record the mask in a functional model's graph, as a function of the ids.
set_mask = _private("backend.common.masking", "set_keras_mask")
mask_of = _private("backend.common.masking", "get_keras_mask")
# While it is true, Keras only asks for shapes, and gives a loaded model floats in place of ids.
only_finds_shapes = _private("backend.common.symbolic_scope", "in_symbolic_scope")
in_stateless_scope = _private("backend.common.stateless_scope", "in_stateless_scope")
# Builds a model, as `fit` does, without computing anything.
trace_shapes = _private("backend", "compute_output_spec")
# A `PyDataset` is read by index, and is refused on several processes under the default settings.
DataAdapter = _private("trainers.data_adapters.data_adapter", "DataAdapter")
# It has `compile`. Keras would not compile a loaded model whose own class had another.
Trainer = next(base for base in keras.Model.__mro__ if "compile" in vars(base))
# It updates `metrics=`, which are given no weights.
MetricsList = _private("trainers.compile_utils", "MetricsList")

# Methods of `Model` that we wrap.
COMPUTE_LOSS = "_compute_loss"  # Around the public one, which a subclass may replace.
# On JAX it empties the variables before the first step, so an error in that step loses them.
FORGET_VALUES = "_purge_model_variables"
# They would take a batch of ours for the model's input, with no label. Not every release has both.
BUILD_ON_FIRST_BATCH = [
    name for name in ("_symbolic_build", "_maybe_symbolic_build") if hasattr(keras.Model, name)
]
DEFAULT_SIGNATURE = "_default_save_signature"  # On TensorFlow, a property. It makes ids floats.
BUILD_UNDER_STRATEGY = "_maybe_symbolic_build"  # On TensorFlow. It averages the replicas' ids.
# Of `BatchNormalization`. Its public `mask` ignores `synchronized`, and a replica of only padding.
BATCH_MOMENTS = "_moments"
ONE_BATCH_AHEAD = "_one_batch_ahead_iterator"  # Of the class below. It is used on accelerators.


def jax_epoch_iterator() -> Any:
    """Returns the class through which `fit`, `evaluate` and `predict` read any input on JAX."""
    return _private("backend.jax.trainer", "JAXEpochIterator")


@contextlib.contextmanager
def outside_tracing() -> Iterator[None]:
    """Lets an optimizer be made while Keras traces a model to build it, which forbids that."""
    state = _private("backend.common", "global_state")
    scope = state.get_global_attribute("stateless_scope")
    backend = importlib.import_module(BACKEND)
    state.set_global_attribute("stateless_scope", None)
    try:
        with backend.ensure_compile_time_eval() if BACKEND == "jax" else backend.init_scope():
            yield
    finally:
        state.set_global_attribute("stateless_scope", scope)


def stacked_steps(batches: Iterator[Any], count: int) -> Any:
    """Stacks batches for `steps_per_execution`, as Keras 3.16 asks its adapters to."""
    utilities = "trainers.data_adapters.data_adapter_utils"
    return _private(utilities, "super_batch_iterator")(batches, count)


def layers_in(model: keras.Model) -> list[keras.Layer]:
    """Returns the layers at any depth. `Model.layers` stops at the first, and `Layer` has none."""
    return list(model._flatten_layers())


def inputs_of(operation: Any) -> Any:
    """Returns the nest of a functional model's `Input`s, or None. `Model.inputs` is flat."""
    functional = getattr(operation, "_functional", operation)  # As a `Sequential` holds it.
    return getattr(functional, "_inputs_struct", None)


def calls_in(model: keras.Model) -> list[tuple[Any, list[Any]]]:
    """Returns each operation of a functional model, with the tensors that it is called on."""
    levels = getattr(model, "_functional", model)._nodes_by_depth.values()
    return [(node.operation, node.input_tensors) for nodes in levels for node in nodes]


def wants_labels(model: keras.Model) -> bool:
    """Tells whether `compile` was given a loss or metrics."""
    parts = (getattr(model, name, None) for name in ("_compile_loss", "_compile_metrics"))
    return any(part is not None for part in parts)


def has_current_variables(model: keras.Model) -> bool:
    """On JAX that is so before an epoch's first step, and once a callback has used the model."""
    return bool(getattr(model, "_jax_state_synced", False))


def loss_tracker(model: keras.Model) -> keras.metrics.Mean:
    """Returns the metric that is reported as "loss"."""
    return model._loss_tracker


def build_for_steps(model: keras.Model, data: tuple[Any, ...]) -> None:
    """Builds the model, its loss, its metrics and its optimizer, from the shapes of `data`."""
    model._symbolic_build(data_batch=data)


def schedule_of(optimizer: keras.Optimizer) -> Any:
    """Returns its `LearningRateSchedule`, or None. `learning_rate` gives only the current value."""
    rate = optimizer._learning_rate
    return rate if isinstance(rate, keras.optimizers.schedules.LearningRateSchedule) else None


class PlacedVariable(keras.Variable):  # type: ignore[misc]
    """A variable that places its own values. Keras's `layout` cannot hold the chips' tiling."""

    def __init__(self, place: Callable[[Any], Any], *arguments: Any, **keywords: Any) -> None:
        self._place = place
        super().__init__(*arguments, **keywords)

    def _initialize_with_initializer(self, initializer: Any) -> None:
        self._direct_assign(initializer(self.shape, self.dtype))

    def _convert_to_tensor(self, value: Any, dtype: Any = None) -> Any:
        return value if hasattr(value, "shape") else super()._convert_to_tensor(value, dtype)

    def _direct_assign(self, value: Any) -> None:
        self._value = self._place(value)
