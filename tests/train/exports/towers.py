"""Models for --model, each of which is hard to serve in some way."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

on_cpu = Primitive("on_cpu")  # The identity, as a kernel that only one platform has.
on_cpu.def_abstract_eval(lambda x: x)
ad.deflinear2(on_cpu, lambda gradient, _: [gradient])
mlir.register_lowering(on_cpu, lambda _, x: [x], platform="cpu")


def joined(inputs):
    """It calls `len`, which a program for any number of rows cannot, and goes by the order."""
    vectors = [one.reshape(len(one), -1) for one in inputs["embeddings"].values()]
    return jnp.hstack([*vectors, inputs["dense"]])


class InNnx(nnx.Module):
    def __init__(self, embedding_shapes, num_dense, rngs):
        width = num_dense + sum(int(np.prod(shape)) for shape in embedding_shapes.values())
        self.first = nnx.Linear(width, 4, rngs=rngs)
        self.norm, self.drop = nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        self.noise = rngs.normal((4,))
        self.state = nnx.Dict(noise=nnx.Param(jnp.ones(4)))  # Stored beside "state/noise".

    def __call__(self, inputs):
        x = self.norm(self.first(joined(inputs)), mask=inputs["mask"][:, None])
        return (self.drop(x) * self.noise * self.state.noise[...]).sum(axis=1)


class InLinen(nn.Module):
    @nn.compact
    def __call__(self, inputs, training):
        scale = self.variable("fixed", "scale", lambda: jnp.full((), 1.5, jnp.bfloat16))
        x = nn.Dense(4)(on_cpu.bind(joined(inputs))) * scale.value
        x = nn.BatchNorm(use_running_average=not training)(x, mask=inputs["mask"][:, None])
        return nn.Dense(1)(nn.Dropout(0.5, deterministic=not training)(x))


class WithCallback(nn.Module):
    @nn.compact
    def __call__(self, inputs):
        dense = inputs["dense"]
        dense = jax.pure_callback(np.sqrt, jax.ShapeDtypeStruct(dense.shape, dense.dtype), dense)
        return nn.Dense(1)(joined(inputs | {"dense": dense}))


class Centred(nn.Module):
    def __call__(self, inputs):
        x = joined(inputs).sum(axis=1)
        return x - x.mean(where=inputs["mask"])
