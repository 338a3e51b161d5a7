"""Trees of tables for any plan. jax-tpu-embedding's own functions say where each id's row lies."""

import dataclasses
import functools

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax_tpu_embedding.sparsecore.lib.nn import embedding, table_stacking
from jax_tpu_embedding.sparsecore.lib.nn.embedding import EmbeddingVariables
from jax_tpu_embedding.sparsecore.lib.nn.embedding_spec import AdagradSlotVariables

import tpuinput.jax
from tpuinput import FeatureSpec, Limits, Plan, TableSpec, Topology

SIZES = {"users": (1024, 8), "films": (9000, 6), "days": (7, 3)}
OLD = -1.0  # In every row of a tree that is restored into.


def plan_for(tpu, sizes=SIZES, **options):
    features = {name: FeatureSpec(TableSpec(name, *size)) for name, size in sizes.items()}
    topology = Topology.from_name(tpu) if isinstance(tpu, str) else tpu
    plan = Plan(features, topology, global_batch_size=1024, **options)
    return dataclasses.replace(plan, limits=dict.fromkeys(plan.stacks, Limits(64, 64)))


def mesh_of(plan):
    return Mesh(np.array(jax.devices()[: plan.topology.num_cores]), ("x",))


def vectors(table, slot=0):
    """Each number says which table, id and column it belongs to."""
    count = table.vocabulary_size * table.dim
    numbers = np.arange(count, dtype=np.float32).reshape(-1, table.dim)
    return numbers + sorted(SIZES).index(table.name) / 4 + slot / 8


@functools.cache
def rows_of(plan):
    """Returns {array's name: (shape, {table: the array's row for each id})}."""
    topology, found = plan.topology, {}
    if topology.sparsecores_per_core:
        specs = embedding.get_table_specs(tpuinput.jax.to_feature_specs(plan))
        shards = topology.num_cores * topology.sparsecores_per_core
        heights = {name: stack.padded_vocabulary_size for name, stack in plan.stacks.items()}
        numbered = {name: np.arange(height)[:, None] for name, height in heights.items()}
        unstack = functools.partial(table_stacking.unshard_and_unstack_tables, specs)
        rows = jax.jit(unstack, static_argnums=1)(numbered, shards)
        for name, stack in plan.stacks.items():
            own = {table: np.asarray(rows[table.name])[:, 0] for table in stack.tables}
            found[name] = (heights[name], stack.padded_dim), own
    stacked = {table for _, own in found.values() for table in own}
    for table in {spec.table for spec in plan.features.values()} - stacked:
        height = table.vocabulary_size + -table.vocabulary_size % topology.num_cores
        found[table.name] = (height, table.dim), {table: np.arange(table.vocabulary_size)}
    return found


def tree_of(plan, filled=True):
    """Returns {name: EmbeddingVariables}, with a slot. On the host if there are too few devices."""
    tree = {}
    for name, (shape, own) in rows_of(plan).items():
        arrays = np.full((2, *shape), OLD, np.float32)
        for table, rows in own.items() if filled else ():
            arrays[:, rows, : table.dim] = vectors(table), vectors(table, 1)
        is_copied = plan.topology.sparsecores_per_core and name not in plan.stacks
        if plan.topology.num_cores <= jax.device_count():
            sharding = NamedSharding(mesh_of(plan), P() if is_copied else P("x", None))
            arrays = [jax.make_array_from_callback(shape, sharding, a.__getitem__) for a in arrays]
        tree[name] = EmbeddingVariables(arrays[0], AdagradSlotVariables(arrays[1]))
    return tree


def abstract(tree):
    def shape_of(array):
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding)

    return jax.tree.map(shape_of, tree)


def by_id(tree, plan):
    """Returns {table: [its vectors, its slot's]}."""
    return {
        table: [np.asarray(array)[rows, : table.dim] for array in jax.tree.leaves(tree[name])]
        for name, (_, own) in rows_of(plan).items()
        for table, rows in own.items()
    }


def assert_ids_keep_their_vectors(tree, plan):
    for table, arrays in by_id(tree, plan).items():
        np.testing.assert_array_equal(arrays, [vectors(table), vectors(table, 1)], table.name)


def checkpointer(kind=ocp.Checkpointer):
    return kind(ocp.args.get_registered_handler_cls(tpuinput.jax.Save)())


def save(path, tree, plan, **options):
    checkpointer().save(path, tpuinput.jax.Save(tree, plan, **options))
    return path


def restore(path, tree, plan, **options):
    return checkpointer().restore(path, tpuinput.jax.Restore(tree, plan, **options))
