"""Looks buffers up on SparseCores, with a gradient that is the updated tables.

The SparseCores apply the optimizer themselves, in place. So the backward pass returns the new
values, and the variables have `overwrite_with_gradient`, for which Keras assigns a gradient as it
is. That is right only if the backward pass runs exactly once in a step, which this module checks.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import keras
from jax.sharding import Mesh, PartitionSpec
from jax_tpu_embedding.sparsecore.lib.nn import embedding, embedding_spec

from tpuinput._plan.plan import Plan, view_of
from tpuinput._spec.errors import SpecError
from tpuinput.jax._converters import to_feature_specs
from tpuinput.keras._keras3 import _compat
from tpuinput.keras._keras3.bits import from_bits
from tpuinput.keras._shared.settings import vector_shape

# A gradient is a float, which counts exactly only to 2**24. So the steps are two such digits.
STEP_DIGIT = 2**20
_Arrays = dict[str, list[jax.Array]]  # For each stack, its table and then its slots.


def first_slots(optimizer: keras.Optimizer | None) -> dict[str, float]:
    """Returns the first value of each slot, in the order that the SparseCores take them."""
    if isinstance(optimizer, keras.optimizers.Adagrad):
        # Keras adds its epsilon to the sum under the root, and the SparseCores have none.
        return {"accumulator": optimizer.initial_accumulator_value + optimizer.epsilon}
    if isinstance(optimizer, keras.optimizers.Adam):
        return {"momentum": 0.0, "velocity": 0.0}
    if isinstance(optimizer, keras.optimizers.Ftrl):
        return {"accumulator": optimizer.initial_accumulator_value, "linear": 0.0}
    return {}


def without_gradient(stack: jax.Array) -> jax.Array:
    """Returns a stack for any other use than its lookup, in such a way that a gradient raises."""

    def refuse(*_: Any) -> None:
        raise SpecError(
            "The loss reads a TPUEmbedding's variables, as a penalty on all trainable_weights "
            "does, and tables on SparseCores learn only from their lookups. Leave that layer's "
            "variables out. To regularize it, put a penalty on the vectors that it returns."
        )

    if not isinstance(stack, jax.core.Tracer):
        return stack
    identity = jax.custom_vjp(lambda array: array)
    identity.defvjp(lambda array: (array, None), refuse)
    return identity(stack)


class TableUpdates:
    """One layer's lookups on a mesh, with each stack's optimizer."""

    def __init__(self, mesh: Mesh, optimizers: Callable[[], Mapping[str, Any]]) -> None:
        self._mesh, self._optimizers = mesh, optimizers
        self._rows, self._tables = (PartitionSpec(mesh.axis_names, *more) for more in ((), (None,)))
        # A step that is being traced is known by its value of the count.
        self._updated_in: Any = None
        self._gathered_in: Any = None

    def look_up(
        self, plan: Plan, packed: Mapping[str, Any], arrays: _Arrays, count: Any, rates: jax.Array
    ) -> dict[str, jax.Array]:
        """Returns each packed feature's vectors by path."""
        *ids, bits = ({k: four[n] for k, four in packed["stacks"].items()} for n in range(4))
        buffers = embedding.SparseDenseMatmulInput(*ids, jax.tree.map(from_bits, bits))
        given = embedding.PreprocessedInput(buffers, packed["minibatches"])

        def vectors_of(arrays: _Arrays, _: Any, given: Any, __: Any) -> Any:
            specs = self._rows, self._tables
            return self._on_cores(functools.partial(self._forward, plan), specs, self._rows)(
                given, arrays
            )

        def backward(saved: Any, gradients: Any) -> tuple[Any, ...]:
            self._note_update(count)
            arrays, (high, low), given, rates = saved
            step = high.astype(jnp.int32) * STEP_DIGIT + low.astype(jnp.int32)
            specs = self._rows, self._rows, self._tables, PartitionSpec(), PartitionSpec()
            update = self._on_cores(functools.partial(self._backward, plan), specs, self._tables)
            counted = jnp.stack(jnp.divmod(step + 1, STEP_DIGIT)).astype(jnp.float32)
            return update(gradients, given, arrays, step, rates), counted, None, None

        function = jax.custom_vjp(vectors_of)
        function.defvjp(lambda *saved: (vectors_of(*saved), saved), backward)
        found, view = function(arrays, count, given, rates), view_of(plan)
        return {
            path: found[path].reshape(vector_shape(spec, plan.global_batch_size))
            for path, spec in zip(view.paths, view.specs, strict=True)
            if path in found
        }

    def note_gather(self, count: Any) -> None:
        """Hears of a lookup of plain ids, in the step that has this value of the count."""
        self._gathered_in = count if isinstance(count, jax.core.Tracer) else None

    def check_has_updated(self) -> None:
        """Raises unless the SparseCores have had the gradient of every lookup."""
        updated, gathered = self._updated_in, self._gathered_in
        self._updated_in = self._gathered_in = None
        if updated is None or updated is gathered:
            raise SpecError(
                "A TPUEmbedding's tables are on SparseCores, which learn only from packed input "
                "whose vectors reach the loss. Train on tpuinput.jax.feed(config, files, plan). To "
                "train on plain ids, give the layer no plan; to keep its tables as they are, set "
                "its trainable to False."
            )

    def _note_update(self, count: Any) -> None:
        is_again, self._updated_in = count is self._updated_in, count
        if is_again and isinstance(count, jax.core.Tracer):
            raise SpecError(
                "A TPUEmbedding was called twice in one training step, and SparseCores update "
                "their tables once. Call it once, and share its vectors."
            )

    def _on_cores(self, function: Callable[..., Any], inputs: Any, result: Any) -> Any:
        mapped = jax.shard_map(
            function, mesh=self._mesh, in_specs=inputs, out_specs=result, check_vma=False
        )
        return jax.jit(mapped)

    def _forward(self, plan: Plan, given: Any, arrays: _Arrays) -> Any:
        tables = {name: embedding.EmbeddingVariables(one[0], ()) for name, one in arrays.items()}
        return embedding.tpu_sparse_dense_matmul(given, tables, **_options(plan, None))

    def _backward(
        self, plan: Plan, gradients: Any, given: Any, arrays: _Arrays, step: Any, rates: Any
    ) -> _Arrays:
        by_table: dict[str, embedding_spec.OptimizerSpec] = {}
        for rate, (name, optimizer) in zip(rates, self._optimizers().items(), strict=True):
            spec = _spec_of(name, optimizer, rate)
            by_table |= {table.name: spec for table in plan.stacks[name].tables}
        tables = {k: embedding.EmbeddingVariables(v[0], tuple(v[1:])) for k, v in arrays.items()}
        updated = embedding.tpu_sparse_dense_matmul_grad(
            gradients, given, tables, step=step, **_options(plan, by_table)
        )
        return {name: jax.tree.leaves(updated[name]) for name in arrays}


def _options(plan: Plan, optimizers: Any) -> dict[str, Any]:
    view = view_of(plan)
    specs = view.structure.match(to_feature_specs(plan, optimizer=optimizers), "the specs")
    return {
        "feature_specs": {path: one for path, one in zip(view.paths, specs, strict=True) if one},
        "global_device_count": plan.topology.num_cores,
        "num_sc_per_device": plan.topology.sparsecores_per_core,
        "enable_minibatching": plan.layout == "contiguous",
    }


class _KerasAdam(embedding_spec.AdamOptimizerSpec):  # type: ignore[misc]
    """Keras leaves its epsilon as it is, where the library corrects it for the bias too."""

    def get_hyperparameters(self, step: Any = None) -> tuple[jax.Array, ...]:
        return (*super().get_hyperparameters(step)[:-1], jnp.float32(self.epsilon))


def _spec_of(stack: str, optimizer: Any, current: jax.Array) -> embedding_spec.OptimizerSpec:
    if optimizer is None:
        raise SpecError(
            f'stack "{stack}" has no optimizer, and SparseCores update their tables themselves. '
            'Give the layer one, such as "adagrad".'
        )
    schedule = _compat.schedule_of(optimizer)

    def rate(step: jax.Array) -> jax.Array:
        return current if schedule is None else schedule(step)

    if isinstance(optimizer, keras.optimizers.Adagrad):
        return embedding_spec.AdagradOptimizerSpec(rate)
    if isinstance(optimizer, keras.optimizers.Adam):
        return _KerasAdam(rate, optimizer.beta_1, optimizer.beta_2, optimizer.epsilon)
    if isinstance(optimizer, keras.optimizers.Ftrl):
        return embedding_spec.FTRLOptimizerSpec(
            rate,
            optimizer.learning_rate_power,
            optimizer.l1_regularization_strength,
            optimizer.l2_regularization_strength,
            optimizer.beta,
        )
    return embedding_spec.SGDOptimizerSpec(rate)
