"""The --model of the checkpoints of format 4."""

import jax.numpy as jnp
import tensorflow as tf
import tf_keras as keras
from flax import nnx


def in_keras():
    join = keras.layers.Lambda(lambda inputs: tf.concat(list(inputs["embeddings"].values()), 1))
    return keras.Sequential([join, keras.layers.BatchNormalization(), keras.layers.Dense(1)])


class InNnx(nnx.Module):
    def __init__(self, rngs):
        self.norm, self.top = nnx.BatchNorm(6, rngs=rngs), nnx.Linear(6, 1, rngs=rngs)

    def __call__(self, inputs):
        return self.top(self.norm(jnp.hstack(list(inputs["embeddings"].values()))))
