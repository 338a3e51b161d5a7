"""The ranking model's state and steps, on a mesh."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jax_tpu_embedding.sparsecore.lib.nn import embedding, embedding_spec
from jax_tpu_embedding.sparsecore.lib.nn.embedding import EmbeddingVariables

import tpuinput.jax
from tpuinput import SpecError
from tpuinput._model import architecture
from tpuinput._plan.plan import view_of
from tpuinput._train import metrics
from tpuinput._train.jax.tables import combined, table_shardings
from tpuinput._train.job.job import Job
from tpuinput._train.metrics import Totals
from tpuinput.jax._checkpoint.layout import TableLayout
from tpuinput.jax._tower import FlaxTower, Variables, tower_inputs

# {"weights" | "accumulators": {"tables": [a TableLayout's arrays], "tower": Variables}}
State = dict[str, dict[str, Any]]
PADDING = {"weights": 0.0, "accumulators": architecture.TABLE_ACCUMULATOR}


class JaxRankingModel:
    """Steps for the batches of `tpuinput.jax.feed`. The mesh may be abstract."""

    def __init__(self, job: Job, mesh: Mesh | AbstractMesh) -> None:
        self.job, self.mesh, plan = job, mesh, job.plan
        self.layout = TableLayout.of(plan)
        self.tower = FlaxTower(job.tower_sizes, job.hidden_units, job.options.model or None)
        self._rows = PartitionSpec(mesh.axis_names)
        self._tables = PartitionSpec(mesh.axis_names, None)
        self._options: dict[str, Any] = {
            "global_device_count": mesh.size,
            "num_sc_per_device": plan.topology.sparsecores_per_core,
            "enable_minibatching": plan.layout == "contiguous",
        }
        if self.layout.stacks:
            optimizer = embedding_spec.AdagradOptimizerSpec(job.options.learning_rate)
            self._options["feature_specs"] = tpuinput.jax.to_feature_specs(
                plan, optimizer=optimizer
            )

        whole, by_rows = (NamedSharding(mesh, part) for part in (PartitionSpec(), self._rows))
        self.whole, tables = whole, table_shardings(self.layout, mesh)
        self.shardings = {key: {"tables": tables, "tower": whole} for key in PADDING}
        inputs = (self.shardings, by_rows, whole)
        self.train = jax.jit(
            self._train, in_shardings=(*inputs, whole), out_shardings=inputs[::2], donate_argnums=0
        )
        self.evaluate = jax.jit(self._evaluate, in_shardings=inputs, out_shardings=whole)
        self.first_state = jax.jit(self._first_state, out_shardings=self.shardings)

    def abstract_state(self) -> State:
        return dict(jax.eval_shape(self._first_state))

    def first_rows(self, name: str, ids: jax.Array) -> jax.Array:
        """Each row has a key of its own, so the first weights depend on no layout."""
        key = self._keys()[sorted(self.layout.places).index(name)]
        draw = jax.nn.initializers.truncated_normal(architecture.INITIAL_STDDEV)
        shape = (self.layout.places[name].dim,)
        return jax.vmap(lambda one: draw(jax.random.fold_in(key, one), shape))(ids)

    def _keys(self) -> jax.Array:
        """Returns one for each table, and the tower's."""
        return jax.random.split(jax.random.key(self.job.options.seed), len(self.layout.places) + 1)

    def _first_state(self) -> State:
        tower = self.tower.init(self._keys()[-1])
        for path, array in jax.tree.leaves_with_path(tower):
            if not array.size:
                raise SpecError(
                    f"--model={self.job.options.model} has an empty variable, which a checkpoint "
                    f"cannot hold: {jax.tree_util.keystr(path)}. With no dense columns in the "
                    'config, give inputs["dense"] no layer of its own.'
                )
        full = optax.tree.full_like
        tables = self.layout.filled(self.first_rows, PADDING["weights"])
        return {
            "weights": {"tables": tables, "tower": tower},
            "accumulators": {
                "tables": full(tables, architecture.TABLE_ACCUMULATOR),
                "tower": {"params": full(tower["params"], architecture.TOWER_ACCUMULATOR)},
            },
        }

    def _train(
        self, state: State, batch: Mapping[str, Any], totals: Totals, seeds: jax.Array
    ) -> tuple[State, Totals]:
        """`seeds` are the epoch and the step in it, so a resumed run draws the same dropout."""
        stacks, rest = self._split(state)
        tower = rest["weights"]["tower"]
        trained = rest["weights"] | {"tower": {"params": tower["params"]}}
        key = jax.random.fold_in(jax.random.fold_in(self._keys()[-1], seeds[0]), seeds[1])

        # Dividing by the global size makes any split of the batch give the same update.
        def step_loss(
            trained: dict[str, Any], activations: Any
        ) -> tuple[jax.Array, tuple[Totals, Variables]]:
            weights = trained | {"tower": tower | trained["tower"]}
            scores, changed = self.outputs(weights, activations, batch, key)
            more = self._totals(scores, batch, training=True)
            return more["loss"].sum() / self.job.plan.global_batch_size, (more, changed)

        gradient_of = jax.grad(step_loss, argnums=(0, 1), has_aux=True)
        (gradients, by_feature), (more, changed) = gradient_of(
            trained, self._look_up(stacks, batch)
        )
        # The SparseCores' Adagrad has no epsilon.
        scaled, after = optax.scale_by_rss(eps=0).update(
            gradients, optax.ScaleByRssState(rest["accumulators"])
        )
        weights = optax.tree.add_scale(trained, -self.job.options.learning_rate, scaled)
        weights["tower"] |= changed
        state = {"weights": weights, "accumulators": after.sum_of_squares}
        if stacks:
            update = self._on_cores(embedding.tpu_sparse_dense_matmul_grad, 2, self._tables)
            stacks = update(by_feature, batch["packed"], stacks)
            for index, part in enumerate(state[key]["tables"] for key in PADDING):
                part[:0] = [jax.tree.leaves(stacks[name])[index] for name in self.layout.stacks]
        return state, optax.tree.add(totals, more)

    def _evaluate(self, state: State, batch: Mapping[str, Any], totals: Totals) -> Totals:
        stacks, rest = self._split(state)
        scores, _ = self.outputs(rest["weights"], self._look_up(stacks, batch), batch)
        return dict(optax.tree.add(totals, self._totals(scores, batch, training=False)))

    def _split(self, state: State) -> tuple[dict[str, EmbeddingVariables], State]:
        """Returns what the SparseCores update, as their operations take it, and the rest."""
        names = self.layout.stacks
        arrays = zip(names, *(state[key]["tables"] for key in PADDING), strict=False)
        stacks = {name: EmbeddingVariables(table, (slot,)) for name, table, slot in arrays}
        rest = {key: part | {"tables": part["tables"][len(names) :]} for key, part in state.items()}
        return stacks, rest

    def _look_up(self, stacks: dict[str, EmbeddingVariables], batch: Mapping[str, Any]) -> Any:
        look_up = self._on_cores(embedding.tpu_sparse_dense_matmul, 1, self._rows)
        return look_up(batch["packed"], stacks) if stacks else None

    def _on_cores(
        self, operation: Callable[..., Any], by_rows: int, result: PartitionSpec
    ) -> Callable[..., Any]:
        mapped: Callable[..., Any] = jax.shard_map(
            functools.partial(operation, **self._options),
            mesh=self.mesh,
            in_specs=(*[self._rows] * by_rows, self._tables),
            out_specs=result,
            check_vma=False,
        )
        return mapped

    def outputs(
        self,
        weights: Mapping[str, Any],
        activations: Any,
        batch: Mapping[str, Any],
        key: jax.Array | None = None,
    ) -> tuple[jax.Array, Variables]:
        """Returns `[rows, labels]` and the tower's new state. It is training if it has a key.

        Only a model with stacks has activations, for the features on the SparseCores.
        """
        job, rows, stacks = self.job, len(batch["mask"]), len(self.layout.stacks)
        view, shapes = view_of(job.plan), architecture.embedding_shapes(job.plan)
        given = view.structure.match(activations if stacks else batch["features"], "the batch")
        embeddings = {}
        for path, spec, found in zip(view.paths, view.specs, given, strict=True):
            if (array := self.layout.places[spec.table.name].array - stacks) >= 0:
                ids = batch["replicated"][path] if stacks else found
                found = combined(spec, weights["tables"][array], *ids)
            embeddings[path] = found.reshape(rows, *shapes[path])
        inputs = tower_inputs(job.tower_sizes, embeddings, batch)
        training, key = key is not None, self._keys()[-1] if key is None else key
        return self.tower.apply(weights["tower"], inputs, key, training=training)

    def _totals(self, scores: jax.Array, batch: Mapping[str, Any], training: bool) -> Totals:
        binary, label = self.job.binary, metrics.labels_of(jnp, batch)
        entropies = optax.sigmoid_binary_cross_entropy(scores, label)
        losses = jnp.where(jnp.array(binary), entropies, optax.squared_error(scores, label))
        return metrics.totals_of(jnp, batch, scores, losses, binary, training)
