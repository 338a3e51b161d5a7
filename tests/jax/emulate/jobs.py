"""A small job under the emulator, and the same job as a plain matrix product."""

import dataclasses
import functools
import importlib.metadata

import jax
import numpy as np
from jax.experimental.layout import Format, Layout
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax_tpu_embedding.sparsecore.lib.nn import embedding, table_stacking

import tpuinput
import tpuinput.jax
from tpuinput import FeatureSpec, Plan, TableSpec, Topology

BATCH = 32
FIRST_RELEASE = importlib.metadata.version("jax-tpu-embedding") == "0.1.0"
USERS, ITEMS = TableSpec("users", 90, 6, "sum"), TableSpec("items", 300, 8, "sum")
FEATURES = {"bought": FeatureSpec(ITEMS), "seen": FeatureSpec(ITEMS), "user": FeatureSpec(USERS)}
_PLACES = {}  # By the slice's cores and SparseCores.


def tiled(mesh):
    """The tables' layout in keras-rs and jax-tpu-embedding 0.1.0, on a CPU too."""
    return Format(Layout((0, 1), tiling=((8,),)), NamedSharding(mesh, P("x", None)))


class Job:
    def __init__(self, tpu="v5p-8", *, split=False, layout="sliced", optimizer=None):
        self.devices = tpuinput.jax.emulate(tpu)
        self.mesh = Mesh(np.array(self.devices), ("x",))
        topology = tpu if isinstance(tpu, Topology) else Topology.from_name(tpu)
        self.shards = topology.num_cores * topology.sparsecores_per_core
        random = np.random.default_rng(0)
        self.ids, self.weights = {}, {}
        for path, spec in FEATURES.items():
            sizes = random.integers(7, size=BATCH)
            self.ids[path] = [random.integers(spec.table.vocabulary_size, size=n) for n in sizes]
            self.weights[path] = [random.uniform(0.5, 2, n).astype(np.float32) for n in sizes]
        layout = "contiguous" if split else layout
        plan = Plan(FEATURES, topology, global_batch_size=BATCH, stacking="auto", layout=layout)
        self.cleaned = tpuinput.to_ids(FEATURES, self.ids, weights=self.weights)
        self.plan = tpuinput.fit_limits(plan, [self.cleaned], headroom=0)
        ((self.stack, limits),) = self.plan.limits.items()
        if split:
            tight = tpuinput.Limits(limits.max_ids_per_partition, 3)
            self.plan = dataclasses.replace(
                self.plan, limits={self.stack: tight}, on_overflow="split"
            )
        self.packed = tpuinput.pack(self.plan, self.cleaned)
        self.inputs = tpuinput.jax.to_input(self.packed)
        self.specs = tpuinput.jax.to_feature_specs(self.plan, optimizer=optimizer)
        self.options = {
            "global_device_count": len(self.devices),
            "enable_minibatching": layout == "contiguous",
        }

        def normal(*shape):
            return random.normal(size=shape).astype(np.float32)

        self.tables = {t.name: normal(t.vocabulary_size, t.dim) for t in (USERS, ITEMS)}
        self.gradients = {path: normal(BATCH, spec.table.dim) for path, spec in FEATURES.items()}

    def places(self):
        """Each table's rows in the stack, as the peer's own function lays them out."""
        if (key := (len(self.devices), self.shards)) not in _PLACES:
            specs = embedding.get_table_specs(self.specs)
            size = self.plan.stacks[self.stack].padded_vocabulary_size
            numbered = {self.stack: np.repeat(np.arange(size, dtype=np.float32)[:, None], 8, 1)}
            unstack = functools.partial(
                table_stacking.unshard_and_unstack_tables, specs, num_shards=self.shards
            )
            found = jax.device_get(jax.jit(unstack)(numbered))
            _PLACES[key] = {name: rows[:, 0].astype(int) for name, rows in found.items()}
        return _PLACES[key]

    def stacked(self):
        """The padding is NaN, so that a read of it shows."""
        size = self.plan.stacks[self.stack].padded_vocabulary_size
        whole = np.full((size, 8), np.nan, np.float32)
        for name, rows in self.places().items():
            whole[rows, : self.tables[name].shape[1]] = self.tables[name]
        return jax.device_put(whole, NamedSharding(self.mesh, P("x", None)))

    def unstacked(self, array):
        array = np.asarray(array)
        return {k: array[rows, : self.tables[k].shape[1]] for k, rows in self.places().items()}

    def variables(self):
        table, optimizer = self.stacked(), self.specs["user"].table_spec.optimizer
        slots = jax.tree.map(
            lambda make: make(None, table.shape), optimizer.slot_variables_initializers()
        )
        # Placed as a step leaves them, or the second step would be compiled again.
        slots = jax.device_put(slots, table.sharding)
        return {self.stack: embedding.EmbeddingVariables(table, slots)}

    def sharded(self, operation, by_rows, result, check_vma=False, **options):
        return jax.shard_map(
            functools.partial(operation, feature_specs=self.specs, **self.options, **options),
            mesh=self.mesh,
            in_specs=(*[P("x")] * by_rows, P("x", None)),
            out_specs=result,
            check_vma=check_vma,
        )

    def look_up(self, **options):
        return self.sharded(embedding.tpu_sparse_dense_matmul, 1, P("x"), **options)

    def update(self, **options):
        return self.sharded(embedding.tpu_sparse_dense_matmul_grad, 2, P("x", None), **options)

    def step(self, look_up, update):
        """Returns the activations and the updated tables, from one program."""

        def both(inputs, variables):
            return look_up(inputs, variables), update(self.gradients, inputs, variables)

        activations, updated = jax.jit(both)(self.inputs, self.variables())
        return activations, self.unstacked(updated[self.stack].table)

    def matrix(self, path):
        counts = np.zeros((BATCH, FEATURES[path].table.vocabulary_size))
        for row, (ids, weights) in enumerate(zip(self.ids[path], self.weights[path], strict=True)):
            np.add.at(counts[row], ids, weights)
        return counts

    def activations(self, tables=None):
        tables = tables or self.tables
        return {p: self.matrix(p) @ tables[spec.table.name] for p, spec in FEATURES.items()}

    def table_gradients(self, gradients=None):
        totals = dict.fromkeys(self.tables, 0)
        for path, spec in FEATURES.items():
            totals[spec.table.name] += self.matrix(path).T @ (gradients or self.gradients)[path]
        return totals


def assert_close(found, expected, tolerance=2e-5):
    assert found.keys() == expected.keys()
    for key, value in expected.items():
        np.testing.assert_allclose(
            found[key], value, tolerance, tolerance, equal_nan=False, err_msg=key
        )
