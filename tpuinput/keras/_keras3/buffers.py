"""Packed buffers as a Keras input, and what SparseCores compute from them, in Keras ops."""

import dataclasses
import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from keras import ops

from tpuinput._pack.results import Packed
from tpuinput._plan.limits import ALIGNMENT, buffer_size, pointers_per_core
from tpuinput._plan.plan import Plan, view_of
from tpuinput._plan.stack import Stack, members_of
from tpuinput._spec.checks import INT32_MAX
from tpuinput._spec.errors import ShapeError, SpecError
from tpuinput._spec.specs import samples_per_row
from tpuinput._spec.topology import Topology, num_sparsecores
from tpuinput.keras._keras3.bits import from_bits, to_bits
from tpuinput.keras._shared.settings import vector_shape

_KEY = "packed_"
# A compiled step takes only arrays. A key that names the plan has it traced anew for another one.
_PLANS: dict[str, Plan] = {}


def packed_features(plan: Plan, batch: Mapping[str, Any]) -> Any:
    """Returns the features of a batch that has `"packed"`, with `{key: arrays}` in each place.

    The first place has the buffers. Each has its feature's lengths and replicated ids, if any.
    """
    view, packed = view_of(plan), batch["packed"]
    if isinstance(packed, Packed):
        if getattr(packed, "_stacks", None) not in (None, tuple(plan.stacks.values())):
            raise SpecError("These buffers were packed with another plan than the layer's.")
        stacks = {name: tuple(map(np.ravel, arrays)) for name, arrays in packed.buffers.items()}
        count = np.full(plan.topology.cores_per_host, packed.num_minibatches, np.int32)
        replicated, lengths = packed.replicated, packed.lengths
    else:
        parts = packed.sparse_dense_matmul_input
        stacks = {name: tuple(part[name] for part in parts) for name in parts[0]}
        count, replicated = packed.num_minibatches, batch["replicated"]
        lengths = batch.get("lengths", {})
    stacks = {name: (*parts[:3], to_bits(parts[3])) for name, parts in stacks.items()}
    places: list[dict[str, Any]] = [{} for _ in view.paths]
    places[0] = {"stacks": stacks, "minibatches": count}
    for path, spec, place in zip(view.paths, view.specs, places, strict=True):
        place |= {"lengths": lengths[path]} if spec.sequence else {}
        if path in replicated:
            place |= {"ids": replicated[path][0], "weights": to_bits(replicated[path][1])}
    return view.structure.unflatten({_key_of(plan): place} for place in places)


def _key_of(plan: Plan) -> str:
    cache = view_of(plan).cache
    if _KEY not in cache:
        topology = Topology(1, plan.topology.num_cores, plan.topology.sparsecores_per_core)
        whole = dataclasses.replace(plan, topology=topology)
        members = [members_of(stack) for stack in whole.stacks.values()]
        cache[_KEY] = _KEY + hashlib.sha256(repr((whole, members)).encode()).hexdigest()[:12]
        _PLANS[cache[_KEY]] = whole
    return str(cache[_KEY])


def plan_of(place: Any) -> Plan | None:
    """Returns the plan that a feature's place was packed with, for one host, or else None."""
    return _PLANS.get(next(iter(place), "")) if isinstance(place, Mapping) else None


def check_shapes(plan: Plan, stacks: Mapping[str, Any], cores: int) -> None:
    """Refuses buffers that are not those of so many of the plan's cores."""
    topology, layout = plan.topology, plan.layout
    wanted = {
        name: [cores * pointers_per_core(topology, layout)]
        + [cores * buffer_size(name, limits, topology, layout)] * 3
        for name, limits in plan.limits.items()
    }
    if {name: [part.shape[0] for part in parts] for name, parts in stacks.items()} != wanted:
        raise ShapeError(
            f"These are not the buffers of {cores} cores under the layer's plan. Pack with that "
            "plan, and give the layer the batch of all hosts."
        )


def lookup_buffers(plan: Plan, packed: Mapping[str, Any], tables: Mapping[str, Any]) -> Any:
    """Returns each packed feature's vectors by path, from tables in the order of their ids."""
    cores, per_core = packed["minibatches"].shape[0], plan.topology.sparsecores_per_core
    shards, rows = num_sparsecores(plan.topology), plan.per_core_batch_size // per_core
    vectors = {}
    for stack in plan.stacks.values():
        _, local_row, sample, bits = packed["stacks"][stack.name]
        asker, owner, is_entry = _partitions(plan, stack, packed)
        for member in members_of(stack):
            spec, place = member.spec, sample - member.sample_offset
            samples = rows * samples_per_row(spec)
            is_own = is_entry & (place >= 0) & (place < samples)
            ids = (local_row - member.row_offset) * shards + (owner - member.rotation) % shards
            found = ops.take(tables[spec.table.name], ops.where(is_own, ids, 0), axis=0)
            found = found * ops.where(is_own, from_bits(bits), 0.0)[:, None]
            targets = ops.where(is_own, asker * samples + place, 0)
            total = ops.segment_sum(found, targets, cores * per_core * samples)
            vectors[member.path] = ops.reshape(total, vector_shape(spec, cores * per_core * rows))
    return vectors


def _partitions(plan: Plan, stack: Stack, packed: Mapping[str, Any]) -> tuple[Any, Any, Any]:
    """Returns, for each place in the buffers, its asker, its owner and whether it is in use."""
    pointers, local_row, _, _ = packed["stacks"][stack.name]
    cores, per_core = packed["minibatches"].shape[0], plan.topology.sparsecores_per_core
    segment = max(num_sparsecores(plan.topology), ALIGNMENT)
    # A line is a run of pointers that count from the same place.
    askers_a_line = per_core if plan.layout == "contiguous" else 1
    lines = cores * per_core // askers_a_line
    size, width = local_row.shape[0] // lines, pointers.shape[0] // lines
    per_asker = segment * packed["minibatches"][0]
    used = askers_a_line * per_asker
    ends = ops.where(ops.arange(width) < used, ops.reshape(pointers, (lines, width)), size)
    ends = ops.reshape(ends + ops.arange(lines)[:, None] * size, (-1,))
    positions = ops.arange(lines * size)
    line = positions // size
    partition = ops.searchsorted(ends, positions, side="right") - line * width
    is_entry = (partition < used) & (local_row != INT32_MAX)
    return line * askers_a_line + partition // per_asker, partition % segment, is_entry


def check_same_stacks(packed_with: Plan, layer_plan: Plan) -> None:
    """Refuses buffers for other tables. The slice, the batch size and the limits may differ."""

    def tables_of(plan: Plan) -> Any:
        stacks = {name: stack.tables for name, stack in plan.stacks.items()}
        return view_of(plan).paths, view_of(plan).specs, stacks

    if tables_of(packed_with) != tables_of(layer_plan):
        raise SpecError(
            "The batch was packed for other features or stacks than the layer's. Give the feed "
            "and the layer the same plan."
        )
