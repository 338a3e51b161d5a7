"""The layer needs tf-keras, and must not be taken for a Keras 3 layer."""

import inspect
import sys
from typing import Any

import tensorflow as tf
import tf_keras

from tpuinput._spec.errors import SpecError


def recommenders_layer() -> type[tf_keras.layers.Layer]:
    if not issubclass(tf.keras.layers.Layer, tf_keras.layers.Layer):
        raise ImportError(
            "TPUEmbedding is built on TensorFlow Recommenders, which needs tf.keras to be tf-keras "
            "and not Keras 3. Set TF_USE_LEGACY_KERAS=1 in the environment before TensorFlow is "
            "imported. To stay on Keras 3, use tpuinput.keras.to_keras_rs_configs."
        )
    import tensorflow_recommenders as tfrs

    layer: type[tf_keras.layers.Layer] = tfrs.layers.embedding.TPUEmbedding
    return layer


def refuse_keras_3(inputs: Any = None) -> None:
    """Refuses use by a Keras 3 model, which would train on and never update the tables."""
    keras = sys.modules.get("keras")
    if keras is None or not hasattr(keras, "Layer"):
        return
    found = any(isinstance(leaf, keras.KerasTensor) for leaf in tf.nest.flatten(inputs))
    # Keras 3 has no public way to ask whether one of its layers is running.
    frame = inspect.currentframe()
    while frame and not found:
        if frame.f_code.co_name in ("__init__", "__call__", "build", "call"):
            found = isinstance(frame.f_locals.get("self"), keras.Layer)
        frame = frame.f_back
    if found:
        raise SpecError(
            "TPUEmbedding is a tf-keras layer, and a Keras 3 model would never train or save its "
            "tables. Build the model from tf.keras with TF_USE_LEGACY_KERAS=1; or, for Keras 3, "
            "use keras_rs.layers.DistributedEmbedding with tpuinput.keras.to_keras_rs_configs."
        )
