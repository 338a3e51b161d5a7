"""The vectors of `distribute`'s buffers, in differentiable TensorFlow ops."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from tpuinput._plan.stack import members_of
from tpuinput._spec.checks import INT32_MAX
from tpuinput._spec.errors import SpecError
from tpuinput._spec.specs import FeatureSpec, samples_per_row
from tpuinput._spec.topology import num_sparsecores
from tpuinput.keras._shared.settings import Settings, vector_shape
from tpuinput.keras._shared.tf_lookup import lookup_dense
from tpuinput.tf._sparsecore import planned
from tpuinput.tf._sparsecore.blocks import BlockFormat, StackPlace
from tpuinput.tf._sparsecore.replicated import apart

Given: TypeAlias = Sequence[tuple[str, FeatureSpec, Any, Any]]  # From `Settings.matched`.
Masked: TypeAlias = tuple[tf.Tensor, tf.Tensor | None]  # Vectors, and a sequence's mask.


def are_packed(given: Given) -> bool:
    """Tells whether the input is from `distribute(..., plan=plan)`."""
    return any(planned.is_packed(ids) for _, _, ids, _ in given)


def vectors_of_blocks(
    settings: Settings, given: Given, tables: Mapping[str, tf.Variable]
) -> list[Masked]:
    """Returns the float32 vectors and the mask of each given feature, with no SparseCores."""
    return completed(settings, given, tables, lookup_blocks(*blocks_in(settings, given), tables))


def blocks_in(settings: Settings, given: Given) -> tuple[BlockFormat, tf.Tensor]:
    """Returns packed input's format and blocks, and refuses what was packed for another layer."""
    if settings.plan is None:
        raise SpecError(
            "The input is packed, and the layer has no plan. Give it the same plan= as distribute."
        )
    key = planned.key_of(settings.plan, settings.cleaned)
    for path, _, ids, weights in given:
        if not planned.is_packed(ids) or key not in ids:
            raise SpecError(
                f'feature "{path}" was not packed for this layer. Give distribute and the '
                "layer the same plan= and cleaned=.",
                path=path,
            )
        if weights is not None:
            raise SpecError(
                f'feature "{path}" is packed, so its weights come too late. Put them in the '
                "dataset, as (ids, weights).",
                path=path,
            )
    return planned.format_of(settings.plan, 1, settings.cleaned), given[0][2][key]


def completed(
    settings: Settings,
    given: Given,
    tables: Mapping[str, tf.Variable],
    from_stacks: Sequence[tf.Tensor],
) -> list[Masked]:
    """Adds the replicated features and the masks to the vectors that the stacks gave."""
    assert settings.plan is not None
    packed, vectors, masks = given[0][2], list(from_stacks), {}
    if features := planned.replicated_of(settings.plan, settings.cleaned):
        pairs = apart(features, packed[planned.REPLICATED])
        for (leaf, _, spec), pair in zip(features, pairs, strict=True):
            vectors.insert(leaf, lookup_dense(tables[spec.table.name], spec, *pair))
    for column, (_, path, spec) in enumerate(planned.sequences_of(settings.plan, settings.cleaned)):
        masks[path] = tf.sequence_mask(packed[planned.LENGTHS][:, column], spec.max_length)
    by_path = dict(zip(settings.structure.paths, vectors, strict=True))
    return [(by_path[path], masks.get(path)) for path, *_ in given]


def lookup_blocks(
    form: BlockFormat, blocks: tf.Tensor, tables: Mapping[str, tf.Variable]
) -> list[tf.Tensor]:
    """Returns each packed feature's vectors, in leaf order, from the blocks of some cores."""
    topology, per_core, vectors = form.topology, form.topology.sparsecores_per_core, {}
    shards, sparsecores = num_sparsecores(topology), blocks.shape[0] * per_core
    for number, part in enumerate(form.parts, 1):
        asker, owner, local_row, sample, gain = _entries(form, part, blocks, blocks[:, number])
        members = members_of(part.stack)
        for member in members:
            spec, table = member.spec, tables[member.spec.table.name]
            rows = member.per_host_batch_size // (topology.cores_per_host * per_core)
            samples = rows * samples_per_row(spec)
            place = sample - member.sample_offset
            ids = (local_row - member.row_offset) * shards + (owner - member.rotation) % shards
            samples_at, gains = asker * samples + place, gain
            if len(members) > 1:
                inside = tf.where((place >= 0) & (place < samples))[:, 0]
                ids, samples_at, gains = (tf.gather(x, inside) for x in (ids, samples_at, gains))
            weighted = tf.gather(table, ids) * gains[:, None]
            total = tf.math.unsorted_segment_sum(weighted, samples_at, sparsecores * samples)
            vectors[member.index] = tf.reshape(total, vector_shape(spec, sparsecores * rows))
    return [vectors[index] for index in sorted(vectors)]


def _entries(
    form: BlockFormat, part: StackPlace, blocks: tf.Tensor, used: tf.Tensor
) -> tuple[tf.Tensor, ...]:
    """Returns each entry's asking SparseCore, owner, local row, sample id and gain."""
    per_core, minibatches = form.topology.sparsecores_per_core, blocks[0, 0]
    segment, most = form.pointers_per_minibatch // per_core, tf.reduce_max(used)
    first, *entries = part.starts
    pointers = blocks[:, first : first + form.pointers_per_minibatch * minibatches]
    local_row, sample, gain = (blocks[:, at : at + most] for at in entries)
    positions = tf.broadcast_to(tf.range(most), tf.shape(local_row))
    partition = tf.searchsorted(pointers, positions, side="right")
    cores = tf.range(blocks.shape[0])[:, None]
    asker = cores * per_core + partition // (segment * minibatches)
    real = tf.where(tf.reshape((local_row != INT32_MAX) & (positions < used[:, None]), [-1]))[:, 0]
    columns = asker, partition % segment, local_row, sample, tf.bitcast(gain, tf.float32)
    return tuple(tf.gather(tf.reshape(column, [-1]), real) for column in columns)
