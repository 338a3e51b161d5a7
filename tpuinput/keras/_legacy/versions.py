"""The layer needs tf-keras, and must not be taken for a Keras 3 layer."""

from typing import Any

import tensorflow as tf
import tf_keras

from tpuinput.keras._shared.other_keras import refuse_use_by


def recommenders_layer() -> type[tf_keras.layers.Layer]:
    if not issubclass(tf.keras.layers.Layer, tf_keras.layers.Layer):
        raise ImportError(
            "TPUEmbedding is built on TensorFlow Recommenders, which needs tf.keras to be tf-keras "
            "and not Keras 3. Set TF_USE_LEGACY_KERAS=1 in the environment before TensorFlow is "
            "imported; or unset it, for the Keras 3 layer."
        )
    import tensorflow_recommenders as tfrs

    layer: type[tf_keras.layers.Layer] = tfrs.layers.embedding.TPUEmbedding
    return layer


def refuse_keras_3(inputs: Any = None) -> None:
    """Refuses use by a Keras 3 model, which would train on and never update the tables."""
    refuse_use_by("keras", tf.nest.flatten(inputs))
