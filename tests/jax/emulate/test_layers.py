"""The real layers of Flax and keras-rs, on the emulator and with `install`."""

import importlib.util
import os
import subprocess
import sys

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from flax import nnx
from jax_tpu_embedding.sparsecore.lib.flax.linen import embed as linen_embed
from jax_tpu_embedding.sparsecore.lib.flax.nnx import embed as nnx_embed
from jax_tpu_embedding.sparsecore.lib.nn import embedding_spec

import tpuinput
import tpuinput.jax
from tests.conftest import ROOT
from tests.jax.emulate.jobs import Job, assert_close

pytestmark = pytest.mark.usefixtures("emulation_ends")


def loss_of(activations):
    return sum((part**2).sum() for part in activations.values()) / 2


def assert_one_step(job, before, after):
    before = job.unstacked(before)
    gradients = job.table_gradients(job.activations(before))
    assert_close(job.unstacked(after), {k: before[k] - 0.1 * g for k, g in gradients.items()})


@pytest.fixture
def job():
    return Job(optimizer=embedding_spec.SGDOptimizerSpec(0.1))


def test_linen(job):
    layer = linen_embed.SparseCoreEmbed(job.specs, "x", job.mesh)
    with tpuinput.jax.install():
        inputs = layer.preprocess_inputs(0, job.ids, job.weights)
        with pytest.raises(tpuinput.BatchError, match="id 90 is outside"):
            layer.preprocess_inputs(0, job.ids | {"user": np.full((32, 1), 90)}, None)
    params = nn.unbox(jax.jit(layer.init)(jax.random.key(0), inputs))
    updated = jax.jit(jax.grad(lambda params: loss_of(layer.apply(params, inputs))))(params)
    assert_one_step(job, *(jax.tree.leaves(one)[0] for one in (params, updated)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_nnx_over_several_steps(job):
    layer = nnx_embed.SparseCoreEmbed(job.specs, "x", job.mesh, nnx.Rngs(0))
    optimizer = nnx_embed.PartitionedOptimizer(layer, optax.sgd(0.1))

    @nnx.jit
    def step(layer, optimizer, inputs):
        optimizer.update(layer, nnx.grad(lambda layer: loss_of(layer(inputs)))(layer))

    for _ in range(3):
        before = np.array(layer.embedding_table.value[job.stack].table)
        step(layer, optimizer, job.inputs)
        assert_one_step(job, before, layer.embedding_table.value[job.stack].table)


@pytest.mark.skipif(not importlib.util.find_spec("keras_rs"), reason="keras-rs is not installed")
def test_keras_rs():
    done = subprocess.run(
        [sys.executable, "-m", "tests.jax.emulate.with_keras_rs"],
        cwd=ROOT,
        env=os.environ | {"KERAS_BACKEND": "jax"},
        capture_output=True,
        text=True,
    )
    assert done.stdout.split()[-1:] == ["passed"], done.stderr[-4000:]
