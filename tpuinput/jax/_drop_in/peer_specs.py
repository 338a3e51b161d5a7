"""Reads jax-tpu-embedding's specs, checks them, and keeps an `Engine` for each state they take."""

import functools
import math
import reprlib
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from jax_tpu_embedding.sparsecore.lib.nn import embedding_spec
from jax_tpu_embedding.sparsecore.utils import utils

from tpuinput._pack.engine import Engine
from tpuinput._plan.limits import Limits, buffer_size, full_buffer_size
from tpuinput._plan.stack import Member, Stack, in_leaf_order
from tpuinput._spec.checks import INT32_MAX, check_divides, round_up, whole_number
from tpuinput._spec.errors import SpecError, within
from tpuinput._spec.rules import Terms
from tpuinput._spec.specs import FeatureSpec, TableSpec
from tpuinput._spec.topology import Topology, num_sparsecores
from tpuinput.jax import _compat

_Devices = tuple[int, int, int]  # local_device_count, global_device_count and num_sc_per_device.
_PREPARE = "embedding.prepare_feature_specs_for_training"
# With no suggested size, jax-tpu-embedding's buffers are mostly a tail that it never writes to.
_LAZY_TAIL_BYTES = 2**18
_CLEAN = "pass tpuinput.to_ids(tpuinput.jax.from_feature_specs(specs, tpu, {}).features, batch)"
_TERMS = Terms(
    buffer_size="suggested_coo_buffer_size_per_device",
    finds_limits="embedding.update_preprocessing_parameters sets them",
    finds_buffer_size="",
    allow_overflow="enable_minibatching=True or allow_id_dropping=True",
    allow_invalid="to drop such ids, " + _CLEAN.format('on_invalid="drop"'),
    remove_padding="to remove it, " + _CLEAN.format("padding_id=..."),
)


class _Feature(NamedTuple):
    """All that packing takes from one spec."""

    name: str
    table: str
    vocabulary_size: int
    stack: str
    combiner: str
    max_ids: int
    max_unique_ids: int
    buffer_size: int | None
    first_sample: int = 0  # These three are its id_transformation, and count over the whole slice.
    first_row: int = 0
    rotation: int = 0


_STACK_FIELDS = (
    "stack_name",
    "combiner",
    "max_ids_per_partition",
    "max_unique_ids_per_partition",
    "suggested_coo_buffer_size_per_device",
)
_TABLE_PATHS = (
    "name",
    "table_spec.name",
    "table_spec.vocabulary_size",
    *(f"{_compat.STACK}.{field}" for field in _STACK_FIELDS),
)
_read = attrgetter(
    *_TABLE_PATHS,
    *(f"{_compat.TRANSFORMATION}.{field}" for field in ("row_offset", "col_offset", "col_shift")),
)
_output_shape = attrgetter("output_shape")


class PackableSpecs(NamedTuple):
    """A set of specs, ready to pack."""

    engine: Engine
    names: tuple[str, ...]
    rows: tuple[int, ...]  # Each feature's, on one host.
    nested: bool  # Whether any feature's rows span several axes.


def read_specs(
    specs: Sequence[embedding_spec.FeatureSpec], devices: _Devices, drop: bool, split: bool
) -> PackableSpecs:
    """Reads the leaves of `feature_specs` as they are now: users update their limits in place."""
    try:
        features = tuple(map(_read, specs))
    except AttributeError:
        features = tuple(map(_read_with_care, specs))
    shapes = tuple(map(tuple, map(_output_shape, specs)))
    try:
        return _packable_once(features, shapes, devices, drop, split)
    except TypeError:  # A value that cannot be hashed, which the checks will name.
        return _packable(features, shapes, devices, drop, split)


def _read_with_care(spec: embedding_spec.FeatureSpec) -> tuple[Any, ...]:
    if not isinstance(spec, embedding_spec.FeatureSpec):
        raise SpecError(
            f"feature_specs must hold jax-tpu-embedding's FeatureSpec, not {reprlib.repr(spec)}. "
            "tpuinput.jax.to_feature_specs makes them from a Plan."
        )
    if not spec.table_spec.is_stacked():
        raise SpecError(f'feature "{spec.name}" is not prepared. Call {_PREPARE} first.')
    read = attrgetter(*_TABLE_PATHS) if _compat.transformation_of(spec) is None else _read
    return tuple(read(spec))


def _packable(
    fields: tuple[tuple[Any, ...], ...],
    shapes: tuple[tuple[int, ...], ...],
    devices: _Devices,
    drop: bool,
    split: bool,
) -> PackableSpecs:
    if not fields:
        raise SpecError("feature_specs holds no features.")
    topology = _topology(*devices)
    layout = "contiguous" if split else "sliced"
    features = [_Feature(*values) for values in fields]
    by_stack: dict[str, list[Member]] = {}
    for index, (feature, shape) in enumerate(zip(features, shapes, strict=True)):
        by_stack.setdefault(feature.stack, []).append(_member(index, feature, shape, topology))
    stacks = [_stack(name, stacked, topology) for name, stacked in by_stack.items()]
    limits = {
        name: _limits([features[member.index] for member in stacked], topology, layout)
        for name, stacked in by_stack.items()
    }
    return PackableSpecs(
        Engine(
            topology,
            stacks,
            limits,
            layout=layout,
            drop=drop,
            split=split,
            lazy_tail_bytes=_LAZY_TAIL_BYTES,
            terms=_TERMS,
        ),
        tuple(feature.name for feature in features),
        tuple(member.per_host_batch_size for member in in_leaf_order(stacks)),
        any(len(shape) > 2 for shape in shapes),
    )


_packable_once = functools.lru_cache(maxsize=16)(_packable)


def _topology(local: int, total: int, per_device: int) -> Topology:
    local = whole_number("local_device_count", local)
    total = whole_number("global_device_count", total)
    known = sorted(set(utils.NUM_SC_PER_DEVICE_MAP.values()))
    if whole_number("num_sc_per_device", per_device) not in known:
        raise SpecError(f"num_sc_per_device must be one of {known}, not {per_device}.")
    if total & (total - 1):
        raise SpecError(f"global_device_count is {total}, but the buffers need a power of two.")
    if total % local:
        raise SpecError(
            f"global_device_count={total} is not a multiple of local_device_count={local}."
        )
    return Topology(total // local, local, per_device)


def _member(index: int, feature: _Feature, shape: tuple[int, ...], topology: Topology) -> Member:
    label, shards = f'feature "{feature.name}"', num_sparsecores(topology)
    most = INT32_MAX * topology.num_hosts  # Only a host's share is counted in int32.
    sizes = [whole_number(f"{label}: a size of output_shape", n, maximum=most) for n in shape]
    rows = math.prod(sizes[:-1] or sizes)
    whole_number(f"{label}: the rows of output_shape", rows, maximum=most)
    check_divides(f"{label}: the global batch size", rows, shards, f"{shards} SparseCores")
    first_sample, first_row, rotation = (
        whole_number(f"{label}: an offset of id_transformation", value, minimum=0, maximum=most)
        for value in (feature.first_sample, feature.first_row, feature.rotation)
    )
    if first_sample % shards or first_row % shards:
        raise SpecError(
            f"{label} was not stacked for {shards} SparseCores. Give the stacking function and "
            f"{_PREPARE} the same global_device_count and num_sc_per_device as this call."
        )
    table = TableSpec(feature.table, feature.vocabulary_size, 1, feature.combiner)
    if first_row + round_up(table.vocabulary_size, shards) > INT32_MAX:
        raise SpecError(
            f'stack "{feature.stack}" has more than {INT32_MAX} rows, and ids are int32. '
            "Stack fewer tables together."
        )
    return Member(
        feature.name,
        FeatureSpec(table),
        index,
        rows // topology.num_hosts,
        rotation % shards,
        first_row // shards,
        first_sample // shards,
    )


def _stack(name: str, members: list[Member], topology: Topology) -> Stack:
    members = sorted(members, key=lambda member: member.sample_offset)
    shards, samples = num_sparsecores(topology), 0
    for member in members:
        if member.sample_offset != samples:
            raise SpecError(
                f'stack "{name}": feature "{member.path}" starts at sample '
                f"{member.sample_offset * shards}, but the features before it end at "
                f"{samples * shards}. Pass all the features that were stacked or prepared "
                "together, each with a name of its own and the output_shape it had then."
            )
        samples += member.per_host_batch_size * topology.num_hosts // shards
    tables = tuple(dict.fromkeys(member.spec.table for member in members))
    rows = max(m.row_offset * shards + m.spec.table.vocabulary_size for m in members)
    return Stack(name, tables, tables[0].combiner, round_up(rows, shards), 1, tuple(members))


def _limits(features: list[_Feature], topology: Topology, layout: str) -> Limits:
    first, label = features[0], f'stack "{features[0].stack}"'
    settings = attrgetter("combiner", "max_ids", "max_unique_ids", "buffer_size")
    for other in features[1:]:
        if settings(other) != settings(first):
            raise SpecError(
                f'{label}: features "{first.name}" and "{other.name}" hold different settings for '
                "it. Change limits with embedding.update_preprocessing_parameters, on all features."
            )
    with within(label):
        limits = Limits(first.max_ids, first.max_unique_ids, first.buffer_size or None)
    full = full_buffer_size(limits.max_ids_per_partition, topology, layout)
    if buffer_size(first.stack, limits, topology, layout, _TERMS) > full:
        raise SpecError(
            f"{label}: suggested_coo_buffer_size_per_device={first.buffer_size} is more than "
            f"max_ids_per_partition={first.max_ids} can fill, which jax-tpu-embedding does not "
            f"allow. Lower it to {full} or less."
        )
    return limits
