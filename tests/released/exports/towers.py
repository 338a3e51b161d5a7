"""The --model of the samples whose names end in "_own"."""

import flax.linen as nn
import jax.numpy as jnp


class Normalized(nn.Module):
    @nn.compact
    def __call__(self, inputs, training):
        vectors = inputs["embeddings"]
        x = jnp.hstack([vectors["user"], vectors["past/tags"], vectors["past/seen"].sum(axis=1)])
        x = nn.BatchNorm(use_running_average=not training)(x, mask=inputs["mask"][:, None])
        return nn.Dense(1)(jnp.hstack([jnp.tanh(x), inputs["dense"]]))
