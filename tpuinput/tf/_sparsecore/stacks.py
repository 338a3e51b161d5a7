"""A plan's stacks as `TPUEmbeddingV2` orders and names them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import tensorflow as tf

from tpuinput._plan.limits import Limits, full_buffer_size
from tpuinput._plan.plan import Plan, view_of
from tpuinput._plan.stack import Stack, in_leaf_order, lay_out
from tpuinput._spec.errors import SpecError
from tpuinput.tf import _compat
from tpuinput.tf._ids.feature_configs import to_feature_configs

EmbeddingConfig: TypeAlias = tf.tpu.experimental.embedding.SparseCoreEmbeddingConfig


def tensorflow_stacks(plan: Plan) -> list[Stack]:
    """Returns the stacks, each with its tables sorted by name and named after them."""
    if plan.stacking == "auto":
        groups = _automatic_groups(plan)
    else:
        groups = [sorted(table.name for table in stack.tables) for stack in plan.stacks.values()]
    members = in_leaf_order(list(plan.stacks.values()))
    stacks: dict[str, Stack] = {}
    for group in groups:
        name = "_".join(group)
        if name in stacks:
            raise SpecError(
                f'TensorFlow joins table names to name a stack, and two would be "{name}". '
                "Rename a table."
            )
        tables = [view_of(plan).tables[table] for table in group]
        features = [(m.index, m.path, m.spec) for m in members if m.spec.table.name in group]
        stacks[name] = lay_out(name, tables, features, plan.topology, plan.per_core_batch_size)
    return list(stacks.values())


def _automatic_groups(plan: Plan) -> list[list[str]]:
    configs = to_feature_configs(plan, optimizer=tf.tpu.experimental.embedding.SGD())
    features = [(config.name, config) for config in tf.nest.flatten(configs)]
    stacking = _compat.stack_tables(
        list({config.table.name: config.table for _, config in features}.values()),
        features,
        plan.topology.num_cores,
        plan.topology.sparsecores_per_core,
    )
    return [[table.name for table in group] for group in stacking.stacked_table_to_tables.values()]


def limits_of(plan: Plan, stacks: Sequence[Stack]) -> dict[str, Limits]:
    """Gives each stack the sum of the limits of the plan's stacks that its tables come from."""
    source = {table.name: name for name, stack in plan.stacks.items() for table in stack.tables}
    # Without minibatches, room for 64 of them would only be copied about.
    layout = "contiguous" if plan.on_overflow == "split" else "sliced"
    limits = {}
    for stack in stacks:
        parts = [plan.limits[name] for name in {source[table.name] for table in stack.tables}]
        limits[stack.name] = Limits(
            sum(part.max_ids_per_partition for part in parts),
            sum(part.max_unique_ids_per_partition for part in parts),
            sum(
                part.buffer_size_per_core
                or full_buffer_size(part.max_ids_per_partition, plan.topology, layout)
                for part in parts
            ),
        )
    return limits


def with_limits(
    config: EmbeddingConfig, limits: Mapping[str, Limits], unstacked: bool
) -> EmbeddingConfig:
    return dataclasses.replace(
        config,
        disable_table_stacking=unstacked,
        max_ids_per_table={name: one.max_ids_per_partition for name, one in limits.items()},
        max_unique_ids_per_table={
            name: one.max_unique_ids_per_partition for name, one in limits.items()
        },
    )
