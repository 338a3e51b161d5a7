"""From jax-tpu-embedding's specs to a `Plan`."""

import dataclasses
import itertools
import math
import reprlib
from collections.abc import Mapping

import jax
from jax_tpu_embedding.sparsecore.lib.nn import embedding_spec
from jax_tpu_embedding.sparsecore.utils import utils

from tpuinput._plan.limits import Limits
from tpuinput._plan.plan import Plan
from tpuinput._plan.stack import Member, members_of, padded_rows
from tpuinput._spec import nest
from tpuinput._spec.checks import per_table
from tpuinput._spec.errors import SpecError, within
from tpuinput._spec.specs import FeatureSpec, TableSpec, samples_per_row
from tpuinput._spec.topology import Topology
from tpuinput.jax._reordered_plan import ReorderedPlan


def from_feature_specs(
    specs: nest.Nest[embedding_spec.FeatureSpec],
    tpu: str | Topology | None = None,
    *,
    padding_id: int | Mapping[str, int | None] | None = None,
    on_invalid: str | Mapping[str, str] = "error",
    on_overflow: str = "error",
    layout: str | None = None,
) -> Plan:
    """Returns the `Plan` of jax-tpu-embedding's feature specs, with their stacks and limits.

    The plan lets you use `fit_limits`, `to_ids`, `check` and `pack` with a model that already has
    specs. It orders tables and samples as the specs do, so your own specs can look up what it
    packs. If you then fit new limits, take the specs from `to_feature_specs(plan)`, which have
    those limits.

    The global batch size is the smallest `output_shape[0]`. A feature with several rows of output
    for each sample becomes a sequence feature, so its batches have one row for each sample.

    Args:
        specs: A nest of `embedding_spec.FeatureSpec`. If you stack tables, do so before this call.
            Specs that are not prepared yet get the layout that `prepare_feature_specs_for_training`
            will give them.
        tpu: The slice's name, or its `Topology`. None uses JAX's devices.
        padding_id: An id that stands for no id and is removed, such as -1. Give one value, or a
            dict with one for each table by name.
        on_invalid: What happens to an id outside its table: `"error"`, `"drop"` or `"mod"`. Give
            one value, or a dict with one for each table by name.
        on_overflow: What `pack` does with a batch that exceeds a limit: raise an `"error"`,
            `"drop"` the ids that do not fit, or `"split"` the batch into minibatches.
        layout: `"contiguous"` if the lookup has `enable_minibatching=True`, and `"sliced"` if not.
            The default is `"contiguous"` under `on_overflow="split"`, and otherwise `"sliced"`.

    Returns:
        A plan whose `features` have the structure of `specs`.

    Raises:
        SpecError: The specs were stacked for another slice or with a `rotation` of your own, a
            feature's shapes fit neither the batch nor a sequence, or `tpu` is None and JAX's
            devices have no SparseCores.

    Example:
        >>> import tpuinput.jax
        >>> from jax_tpu_embedding.sparsecore.lib.nn import embedding, embedding_spec
        >>> table = embedding_spec.TableSpec(
        ...     name="items", vocabulary_size=1000, embedding_dim=8, combiner="sum",
        ...     initializer=None, optimizer=embedding_spec.SGDOptimizerSpec())
        >>> specs = [embedding_spec.FeatureSpec(
        ...     name="seen", table_spec=table, input_shape=(2, 3), output_shape=(2, 8))]
        >>> embedding.prepare_feature_specs_for_training(specs, 1, num_sc_per_device=2)
        >>> plan = tpuinput.jax.from_feature_specs(specs, "v6e-1", padding_id=-1, on_invalid="drop")
        >>> tpuinput.to_ids(plan.features, [[[7, -1, 5000], [1, 2, 3]]])[0].tolist()
        [[7], [1, 2, 3]]
    """
    structure, leaves = nest.flatten(specs)
    for path, spec in zip(structure.paths, leaves, strict=True):
        if not isinstance(spec, embedding_spec.FeatureSpec):
            raise SpecError(
                f'feature "{path}" must be one of jax-tpu-embedding\'s FeatureSpec, '
                f"not {reprlib.repr(spec)}."
            )
    tables = {spec.table_spec.name: spec.table_spec for spec in leaves}
    paddings = per_table("padding_id", padding_id, tables)
    modes = per_table("on_invalid", on_invalid, tables)
    batch = min((spec.output_shape[0] for spec in leaves), default=1)
    features = [
        _feature(spec, batch, paddings[spec.table_spec.name], modes[spec.table_spec.name])
        for spec in leaves
    ]
    stacks: dict[str, list[str]] = {}
    limits = {}
    for table in sorted(tables.values(), key=lambda t: t.setting_in_stack.row_offset_in_shard):
        name = table.setting_in_stack.stack_name
        stacks.setdefault(name, []).append(table.name)
        holder = table.stacked_table_spec if table.is_stacked() else table
        with within(f'stack "{name}"'):
            limits[name] = Limits(
                holder.max_ids_per_partition,
                holder.max_unique_ids_per_partition,
                holder.suggested_coo_buffer_size_per_device or None,
            )
    plan = Plan(
        structure.unflatten(features),
        _topology(tpu),
        global_batch_size=batch,
        limits=limits,
        stacking={name: names for name, names in stacks.items() if names != [name]} or None,
        on_overflow=on_overflow,
        layout=layout or ("contiguous" if on_overflow == "split" else "sliced"),
    )
    _check_same_places(plan, leaves)
    return _in_order_of_specs(plan, leaves)


def _topology(tpu: str | Topology | None) -> Topology:
    if tpu is not None:
        return tpu if isinstance(tpu, Topology) else Topology.from_name(tpu)
    per_core = sparsecores_here('Name the slice, as in from_feature_specs(specs, "v5p-8").')
    return Topology(jax.process_count(), jax.local_device_count(), per_core)


def sparsecores_here(advice: str) -> int:
    """Returns the SparseCores of JAX's first device, or raises with the advice."""
    kind = jax.devices()[0].device_kind
    if kind not in utils.NUM_SC_PER_DEVICE_MAP:
        raise SpecError(f"JAX's device, {kind}, has no known SparseCores. {advice}")
    return int(utils.NUM_SC_PER_DEVICE_MAP[kind])


def _feature(
    spec: embedding_spec.FeatureSpec, batch: int, padding_id: int | None, on_invalid: str | None
) -> FeatureSpec:
    theirs = spec.table_spec
    rows = math.prod(spec.output_shape[:-1] or spec.output_shape)
    length, sequence = rows // max(batch, 1), rows != batch or len(spec.output_shape) > 2
    if sequence and (rows != length * batch or math.prod(n or 0 for n in spec.input_shape) != rows):
        raise SpecError(
            f'feature "{spec.name}" has input_shape {spec.input_shape} and output_shape '
            f"{spec.output_shape}. In a plan, every feature has the batch's {batch} rows, or is a "
            "sequence with one id at each position. Make a separate plan for this feature.",
            path=spec.name,
        )
    return FeatureSpec(
        TableSpec(theirs.name, theirs.vocabulary_size, theirs.embedding_dim, theirs.combiner),
        max_length=length if sequence else None,
        sequence=sequence,
        padding_id=padding_id,
        on_invalid=on_invalid or "error",
    )


def _check_same_places(plan: Plan, specs: list[embedding_spec.FeatureSpec]) -> None:
    for stack in plan.stacks.values():
        for member in members_of(stack):
            spec = specs[member.index]
            if not spec.table_spec.is_stacked():
                continue
            theirs = spec.table_spec.setting_in_stack
            place = theirs.padded_vocab_size, theirs.row_offset_in_shard, theirs.shard_rotation
            rows = padded_rows(member.spec.table, plan.topology)
            if place != (rows, member.row_offset, member.rotation):
                raise SpecError(
                    f'table "{member.spec.table.name}" was not laid out for {plan.topology} with '
                    "the default rotation. Name the slice that the specs were prepared for, and "
                    "stack them without rotation=."
                )


def _in_order_of_specs(plan: Plan, specs: list[embedding_spec.FeatureSpec]) -> Plan:
    """Returns the plan with each stack's samples in the order that the specs look them up in."""

    def first_sample(member: Member) -> int | None:
        spec = specs[member.index]
        return spec.id_transformation.row_offset if spec.table_spec.is_stacked() else None

    def rank(member: Member) -> tuple[int, str]:
        # Specs that are not prepared yet will be ordered by name.
        return first_sample(member) or 0, specs[member.index].name

    order, incomplete, is_reordered = [], [], False
    for name, stack in plan.stacks.items():
        members = tuple(sorted(members_of(stack), key=rank))
        order += [member.path for member in members]
        is_reordered |= members != members_of(stack)
        sizes = (plan.global_batch_size * samples_per_row(member.spec) for member in members)
        starts = itertools.accumulate(sizes, initial=0)
        if any(
            first_sample(one) not in (None, at) for one, at in zip(members, starts, strict=False)
        ):
            incomplete.append(name)
    if not is_reordered and not incomplete:
        return plan
    fields = {field.name: getattr(plan, field.name) for field in dataclasses.fields(plan)}
    return ReorderedPlan(sample_order=tuple(order), incomplete_stacks=tuple(incomplete), **fields)
