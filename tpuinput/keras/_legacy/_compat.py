"""Every private name of Keras and TensorFlow Recommenders that we use, each with its reason."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tensorflow as tf
import tf_keras
from tf_keras.src.engine import compile_utils
from tf_keras.src.saving.legacy.saved_model import json_utils

from tpuinput.tf._compat import SUPPORTED, private

# What `compile` makes of its losses and metrics. A `compute_loss` of the user's calls them too.
LossesContainer, MetricsContainer = compile_utils.LossesContainer, compile_utils.MetricsContainer
# The methods that record a model's first input, and give it to every way of exporting.
SET_SIGNATURE, GET_SIGNATURE = "_set_save_spec", "_get_save_spec"
# Where `Model.build` traces a model. A `tf.function` would trace it twice if it makes variables.
FuncGraph = private("framework.func_graph", "FuncGraph")
# What a functional model is made with.
KerasTensor = tf_keras.__internal__.KerasTensor
# The JSON in which a SavedModel's metadata holds type specs.
SpecEncoder, decode_specs = json_utils.Encoder, json_utils.decode
# Of `BatchNormalization`. Its public `mask` gives NaN on a replica that has only padding.
BATCH_MOMENTS = "_moments"
# Behind `Layer.activity_regularizer`. `Layer.__call__` reads this one.
ACTIVITY_REGULARIZER = "_activity_regularizer"
# The attribute of Recommenders' layer that holds TensorFlow's class. Checkpoints record it.
INNER = "_tpu_embedding"

for _name in ("_checkpoint_adapter", "_lookup_dependency", "_deferred_dependencies"):
    if not hasattr(tf_keras.layers.Layer, _name):
        raise ImportError(
            f"This Keras has no Layer.{_name}. tpuinput supports {SUPPORTED} with the tf-keras of "
            "the same version: install one of those, or upgrade tpuinput."
        )


def variables_of(layer: tf_keras.layers.Layer) -> dict[str, dict[str, tf.Variable]]:
    """Returns `{table: {slot: variable}}`. Recommenders' layer shows no slots."""
    return dict(getattr(layer, INNER)._variables)


def set_optimizers(layer: tf_keras.layers.Layer, optimizers: Mapping[str, Any]) -> None:
    """Gives tables of Recommenders' layer, before it is built, optimizers that it would refuse."""
    for _, table in layer._table_config_map:
        table.optimizer = optimizers.get(table.name, table.optimizer)


def set_mask(tensor: tf.Tensor, mask: tf.Tensor) -> None:
    """The public `compute_mask` sees only the inputs, and packed ones do not show their rows."""
    tensor._keras_mask = mask


def get_mask(tensor: Any) -> tf.Tensor | None:
    """Only a layer is told of a mask in public."""
    return getattr(tensor, "_keras_mask", None)


def layers_of(model: tf_keras.Model) -> Iterator[tf_keras.layers.Layer]:
    """Yields the layers at any depth. The public `submodules` fails on keys it cannot sort."""
    yield from model._flatten_layers(include_self=False)


def declared_inputs(layer: Any) -> Any:
    """Returns a functional model's `Input`s, or None. The public `inputs` has lost their nest."""
    return layer._nested_inputs if getattr(layer, "_is_graph_network", False) else None


def nodes_of(model: tf_keras.Model) -> list[Any]:
    """Returns a functional model's calls of layers. A layer's own list has other models' too."""
    return [node for nodes in model._nodes_by_depth.values() for node in nodes]


def needs_labels(model: tf_keras.Model) -> bool:
    """Tells whether `compile` got a loss or a metric. The public lists fill at the first step."""
    metrics = model.compiled_metrics
    given = [model.loss, metrics and (metrics._user_metrics, metrics._user_weighted_metrics)]
    return any(one is not None for one in tf.nest.flatten(given))


def losses_with(container: Any, y_pred: Any, of_loss: Any, of_tracker: Any) -> Any:
    """Returns a copy of `compiled_loss` whose losses and running means went through functions."""
    if not container._built:
        container.build(y_pred)
    changed = copy.copy(container)
    changed._losses = _each(of_loss, container._losses)
    changed._per_output_metrics = _each(of_tracker, container._per_output_metrics)
    changed._total_loss_mean = of_tracker(container._total_loss_mean)
    return changed


def metrics_with(container: Any, y_true: Any, y_pred: Any, of_metric: Any) -> Any:
    """Returns a copy of `compiled_metrics` whose metrics went through a function."""
    if not container._built:
        container.build(y_pred, container._conform_to_outputs(y_pred, y_true))
    changed = copy.copy(container)
    changed._metrics = _each(of_metric, container._metrics)
    changed._weighted_metrics = _each(of_metric, container._weighted_metrics)
    return changed


def _each(change: Callable[[Any], Any], nest: Any) -> Any:
    return tf.nest.map_structure(lambda one: None if one is None else change(one), nest)


def set_signature(model: tf_keras.Model, arguments: list[Any], keywords: dict[str, Any]) -> None:
    """Undoes `save_spec`, which has no public setter."""
    model._set_save_spec(arguments[0], arguments[1:], keywords)


def running_step() -> str | None:
    """Returns "train", "test" or "predict" while Keras traces that step, and "build" for a model.

    Nothing public tells `predict` from `evaluate`, but the graphs' names do.
    """
    graph = tf.compat.v1.get_default_graph()
    while name := getattr(graph, "name", None):
        if name in ("train_function", "test_function", "predict_function"):
            return str(name).removesuffix("_function")
        if name.endswith("_scratch_graph"):
            return "build"
        graph = graph.outer_graph
    return None


class VariableView(tf.Variable):  # type: ignore[misc]
    """What Keras takes for a variable of the strategy in scope, which `compile` asks of each."""

    def __init__(self) -> None:
        self._distribute_strategy = tf.distribute.get_strategy()


class Layer(tf_keras.layers.Layer):  # type: ignore[misc]
    """A layer with a say in its checkpoints, for which TensorFlow has only private methods."""

    # Keeps AutoGraph from `__call__`. The public way would also turn it off in a subclass's `call`.
    autograph_info__ = None
    _unsaved: tuple[str, ...] = ()  # Attributes that are left out of them.
    _withheld: str | None = None

    def _before_restore(self, path: str) -> str | None:
        """Hears of a restore. Returns an attribute that TensorFlow must leave alone, or None."""
        return None

    def _forget_restore_of(self, name: str) -> None:
        """Keeps a restore that came earlier from reaching an attribute when it is set."""
        self._deferred_dependencies.pop(name, None)

    def _checkpoint_adapter(self, path: str) -> None:
        self._withheld = self._before_restore(path) if path else None

    def _lookup_dependency(self, name: str, *more: Any) -> Any:
        if name == self._withheld:
            self._withheld = None
            return None
        return super()._lookup_dependency(name, *more)

    def _trackable_children(self, *arguments: Any, **keywords: Any) -> dict[str, Any]:
        children = super()._trackable_children(*arguments, **keywords)
        return {name: child for name, child in children.items() if name not in self._unsaved}
