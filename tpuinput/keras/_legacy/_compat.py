"""Every private name of Keras and TensorFlow Recommenders that we use, each with its reason."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf
import tf_keras

from tpuinput.tf._compat import SUPPORTED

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


class Layer(tf_keras.layers.Layer):  # type: ignore[misc]
    """A layer with a say in its checkpoints, for which TensorFlow has only private methods."""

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
