"""Describes stacks to the kernel."""

from collections.abc import Mapping, Sequence

from tpuinput._pack import _kernel
from tpuinput._plan.limits import Limits, buffer_size
from tpuinput._plan.stack import Member, Stack, in_leaf_order, members_of
from tpuinput._spec.checks import INT32_MAX
from tpuinput._spec.rules import OUR_TERMS, Terms
from tpuinput._spec.topology import Topology, num_sparsecores


def setup_of(
    topology: Topology,
    stacks: Sequence[Stack],
    limits: Mapping[str, Limits] | None,
    layout: str,
    drop: bool,
    terms: Terms = OUR_TERMS,
) -> tuple[_kernel.Setup, dict[str, int]]:
    """Returns a setup whose buffers have no place yet, and each stack's entries per core."""
    counts = topology.cores_per_host, topology.sparsecores_per_core, num_sparsecores(topology)
    setup, sizes = _kernel.Setup(*counts, layout == "contiguous", drop), {}
    # The kernel's inputs are the members in leaf order, which has gaps for replicated features.
    inputs = {member.index: number for number, member in enumerate(in_leaf_order(stacks))}
    for stack in stacks:
        bounds = Limits(INT32_MAX, INT32_MAX) if limits is None else limits[stack.name]
        size = 0 if limits is None else buffer_size(stack.name, bounds, topology, layout, terms)
        setup.add_stack(bounds.max_ids_per_partition, bounds.max_unique_ids_per_partition, size)
        sizes[stack.name] = size
        for member in members_of(stack):
            _add_feature(setup, member, inputs[member.index])
    return setup, sizes


def _add_feature(setup: _kernel.Setup, member: Member, number: int) -> None:
    spec, padding_id = member.spec, member.spec.padding_id
    sign = _kernel.Padding.NEGATIVE if (padding_id or 0) < 0 else _kernel.Padding.NON_NEGATIVE
    setup.add_feature(
        number,
        member.per_host_batch_size,
        spec.table.vocabulary_size,
        member.rotation,
        member.row_offset,
        member.sample_offset,
        spec.max_length or 0,
        spec.sequence,
        _kernel.Combiner[spec.table.combiner],
        _kernel.Truncate[spec.truncate],
        _kernel.OnInvalid[spec.on_invalid],
        _kernel.Padding.NONE if padding_id is None else sign,
        (padding_id or 0) % 2**64,
    )
