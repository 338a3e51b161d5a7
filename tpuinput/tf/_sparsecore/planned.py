"""A plan's buffers as `distribute` makes them and the Keras layer takes them.

The stacks are the plan's, with its names and rotations, so its limits hold exactly. The layer
tells TensorFlow this layout, where `tf.pack` must follow the one that TensorFlow chooses.
"""

import dataclasses
import hashlib
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tpuinput._pack.pack import check_packable
from tpuinput._plan.limits import NUM_BUCKETS
from tpuinput._plan.plan import Plan, view_of
from tpuinput._plan.stack import Replicated, Stack, lay_out, members_of
from tpuinput._spec.errors import SpecError
from tpuinput._spec.specs import FeatureSpec
from tpuinput._spec.topology import Topology
from tpuinput.tf._sparsecore.blocks import BlockFormat
from tpuinput.tf._sparsecore.stacks import limits_of
from tpuinput.tf._strategy import is_tpu, topology_of

_KEY = "buffers_"
REPLICATED = "replicated"  # Beside the key, where the plan has such features.
LENGTHS = "lengths"  # Beside it too, where the plan has sequences: int32 `[rows, sequences]`.


class BlocksKey(str):
    """The key of a feature's blocks. It says what they replace, for a saved model's signature.

    Of all that a step holds, only tensors and keys pass through `tf.function` and Keras unchanged.
    """

    ids: tf.TypeSpec  # Of one replica's rows.
    weights: tf.TypeSpec | None


def cores_per_replica(plan: Plan, strategy: tf.distribute.Strategy) -> int:
    """Returns how many of the plan's cores one replica stands for. On a TPU it is one."""
    check_packable(plan)
    planned, found = plan.topology, topology_of(strategy)
    if is_tpu(strategy):
        same_chips = planned.sparsecores_per_core == found.sparsecores_per_core
        if planned.num_cores != found.num_cores or not same_chips:
            raise SpecError(
                f"The plan is for {planned}, but this TPU is {found}. Make the plan with "
                "tpuinput.tf.topology_of(strategy), and fit its limits again. A TPU with no "
                "SparseCores takes no plan."
            )
    elif planned.num_cores % found.num_cores:
        raise SpecError(
            f"The plan's {planned.num_cores} cores do not divide over this strategy's "
            f"{found.num_cores} replicas. Use a power of two, up to {planned.num_cores}."
        )
    return planned.num_cores // found.num_cores


def format_of(plan: Plan, cores: int, cleaned: bool) -> BlockFormat:
    """Returns the format of `cores` that are packed together. Their number changes no block."""
    cache, key = view_of(plan).cache, f"format {cores} {cleaned}"  # An eager layer asks each step.
    if key not in cache:
        whole = plan.topology
        topology = Topology(whole.num_cores // cores, cores, whole.sparsecores_per_core)
        stacks = [_in_name_order(plan, stack, topology, cleaned) for stack in plan.stacks.values()]
        most = NUM_BUCKETS if plan.on_overflow == "split" else 1
        cache[key] = BlockFormat(topology, stacks, limits_of(plan, stacks), plan.on_overflow, most)
    form: BlockFormat = cache[key]
    return form


def key_of(plan: Plan, cleaned: bool) -> str:
    """Returns a name for the plan's blocks, so that a layer with another plan can refuse them."""
    form = format_of(plan, 1, cleaned)
    members = [members_of(stack) for stack in form.stacks]
    described = repr(
        [form.topology, members, form.limits, form.on_overflow, replicated_of(plan, cleaned)]
    )
    return _KEY + hashlib.sha256(described.encode()).hexdigest()[:12]


def replicated_of(plan: Plan, cleaned: bool) -> tuple[Replicated, ...]:
    """Returns the features that are not packed, with the rules that are still to be applied."""
    return tuple(one._replace(spec=_rules(one.spec, cleaned)) for one in view_of(plan).replicated)


def sequences_of(plan: Plan, cleaned: bool) -> tuple[tuple[int, str, FeatureSpec], ...]:
    """Returns each sequence feature's leaf number, path, and the rules still to be applied."""
    view = view_of(plan)
    features = enumerate(zip(view.paths, view.specs, strict=True))
    return tuple((n, path, _rules(spec, cleaned)) for n, (path, spec) in features if spec.sequence)


def is_packed(leaf: Any) -> bool:
    """Tells whether a feature's place holds `{key: blocks}`."""
    return isinstance(leaf, Mapping) and any(str(key).startswith(_KEY) for key in leaf)


def _in_name_order(plan: Plan, stack: Stack, topology: Topology, cleaned: bool) -> Stack:
    """TensorFlow holds a stack's tables in the order of their names. No limit depends on that."""
    tables = sorted(stack.tables, key=lambda table: table.name)
    features = [(m.index, m.path, _rules(m.spec, cleaned)) for m in members_of(stack)]
    ordered = lay_out(stack.name, tables, features, topology, plan.per_core_batch_size)
    pairs = zip(members_of(ordered), members_of(stack), strict=True)
    members = (dataclasses.replace(new, rotation=old.rotation) for new, old in pairs)
    return dataclasses.replace(ordered, _members=tuple(members))


def _rules(spec: FeatureSpec, cleaned: bool) -> FeatureSpec:
    # Cleaning twice changes ids in one case only: an id that wrapped to the padding id would go.
    wraps_to_padding = spec.on_invalid == "mod" and spec.padding_id is not None
    return dataclasses.replace(spec, padding_id=None) if cleaned and wraps_to_padding else spec
