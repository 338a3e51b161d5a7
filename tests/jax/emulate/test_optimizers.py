"""Two steps of each optimizer, beside Optax or the optimizer's definition."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P
from jax_tpu_embedding.sparsecore.lib.nn import embedding
from jax_tpu_embedding.sparsecore.lib.nn import embedding_spec as spec

from tests.jax.emulate.jobs import FIRST_RELEASE, Job, assert_close

pytestmark = pytest.mark.usefixtures("emulation_ends")
RATE = 0.1


def of_optax(optimizer):
    def steps(weights, gradients):
        state = optimizer.init(weights)
        for gradient in gradients:
            change, state = optimizer.update(gradient, state)
            weights = weights + change
            weights = yield weights

    return steps


def adagrad_momentum(weights, gradients):
    squares, momentum = 0.1, 0
    for gradient in gradients:
        squares += gradient**2
        scaled = gradient / np.sqrt(squares)
        momentum = 0.9 * momentum + scaled
        weights = yield weights - RATE * (scaled + 0.9 * momentum)


def ftrl(weights, gradients):
    """McMahan et al., 2013, algorithm 1, with l1 = 0.3."""
    n, z = 0.1, 0
    for g in gradients:
        z += g - (np.sqrt(n + g**2) - np.sqrt(n)) / RATE * weights
        n += g**2
        weights = yield np.where(abs(z) <= 0.3, 0, (np.sign(z) * 0.3 - z) * RATE / np.sqrt(n))


def laprop(weights, gradients):
    """Momentum over normalised gradients, weighted as jax-tpu-embedding does, to keep variance."""
    first = second = 0
    for step, gradient in enumerate(gradients, 1):
        second = 0.95 * second + 0.05 * gradient**2
        first = 0.9 * first + np.sqrt(1 - 0.9**2) * gradient / np.sqrt(
            second / (1 - 0.95**step) + 1e-30
        )
        weights = yield weights - RATE * first


def f2a(weights, gradients):
    """Adagrad, faster by the root of the steps over the times that the row was seen."""
    squares = 0.1
    for seen, gradient in enumerate(gradients, 1):
        squares += gradient**2
        weights = yield weights - RATE * gradient / np.sqrt(squares) * np.sqrt((seen + 8) / seen)


def row_wise(gradient, row, squares, rate):
    squares = squares + (gradient**2).sum()
    return row - rate * gradient / jnp.sqrt(squares), squares


def row_wise_steps(weights, gradients):
    squares = 1
    for gradient in gradients:
        squares += (gradient**2).sum(1, keepdims=True)
        weights = yield weights - RATE * gradient / np.sqrt(squares)


CASES = {
    "sgd": (lambda: spec.SGDOptimizerSpec(RATE), of_optax(optax.sgd(RATE))),
    "adagrad": (lambda: spec.AdagradOptimizerSpec(RATE), of_optax(optax.adagrad(RATE, eps=0))),
    "adam": (lambda: spec.AdamOptimizerSpec(RATE), of_optax(optax.adam(RATE))),
    "adagrad_momentum": (
        lambda: spec.AdagradMomentumOptimizerSpec(RATE, use_nesterov=True),
        adagrad_momentum,
    ),
    "ftrl": (lambda: spec.FTRLOptimizerSpec(RATE, l1_regularization_strength=0.3), ftrl),
    "laprop": (lambda: spec.LaPropOptimizerSpec(RATE), laprop),
    "f2a": (lambda: spec.F2AOptimizerSpec(RATE), f2a),
    "custom": (
        lambda: spec.CustomOptimizerSpec(
            RATE, row_wise, slot_variable_initializers_tuple=(jax.nn.initializers.constant(1.0),)
        ),
        row_wise_steps,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_touched_rows_are_updated_once_and_clipped_and_no_other_changes(name):
    make, definition = CASES[name]
    try:
        optimizer = make()
    except AttributeError:
        pytest.skip("the installed jax-tpu-embedding has no such optimizer")
    # jax-tpu-embedding 0.1.0 gives a custom optimizer neither minibatches nor limits.
    bare = FIRST_RELEASE and name == "custom"
    bounds = (-np.inf, np.inf) if bare else (-1.5, 1.0)
    job = Job("v6e-4", split=not bare, optimizer=optimizer)

    def update(gradients, inputs, variables, step):
        limits = {job.stack: bounds}
        return embedding.tpu_sparse_dense_matmul_grad(
            *(gradients, inputs, variables, job.specs),
            **{"step": step, "embedding_var_limits": limits, **job.options},
        )

    parts = (P("x"), P("x"), P("x"), P())
    step = jax.jit(
        jax.shard_map(
            update, mesh=job.mesh, in_specs=parts, out_specs=P("x", None), check_vma=False
        )
    )
    rounds = [job.gradients, jax.tree.map(np.cos, job.gradients)]
    variables = job.variables()
    for number, gradients in enumerate(rounds, 9 * (name == "f2a")):
        variables = step(gradients, job.inputs, variables, number)

    expected = {}
    for table, weights in job.tables.items():
        gradients = [job.table_gradients(one)[table] for one in rounds]
        touched = gradients[0].any(1, keepdims=True)
        steps = definition(weights, gradients)
        last = np.clip(steps.send(np.clip(next(steps), *bounds)), *bounds)
        assert 0 < touched.sum() < len(touched)
        expected[table] = np.where(touched, last, weights)
    assert_close(job.unstacked(variables[job.stack].table), expected, 1e-4)
