"""Models for --model whose score is a known function of what histories give them."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import tensorflow as tf
import tf_keras as keras

PLACES = np.arange(1, 5, dtype=np.float32)  # So that the order of the events counts.


def outputs(xp, inputs):
    numbers, seen = inputs["sequences"], inputs["embeddings"]["seen"]
    assert all(one.dtype == np.float32 for one in numbers.values())
    filled = xp.asarray(xp.sum(seen * seen, axis=2) > 0, np.float32)
    by_place = xp.log1p(numbers["seen.time"]) / 10 + numbers["seen.rating"] + filled
    length = xp.asarray(inputs["lengths"]["seen"], np.float32)
    known = xp.sum(by_place * PLACES, axis=1) + length + xp.sum(numbers["bought.number"], axis=1)
    return known + 0 * xp.sum(seen, axis=(1, 2))  # A gradient must reach a table.


class InFlax(nn.Module):
    sequence_shapes: dict

    def __call__(self, inputs):
        assert {k: x.shape[1:] for k, x in inputs["sequences"].items()} == self.sequence_shapes
        return outputs(jnp, inputs)


class InKeras(keras.layers.Layer):
    def call(self, inputs):
        every = tf.add_n([tf.reduce_sum(one) for one in inputs["embeddings"].values()])
        return outputs(tf.experimental.numpy, inputs) + 0 * every
