"""What the SparseCores compute from their buffers, in differentiable TensorFlow ops."""

from collections.abc import Mapping

import tensorflow as tf

from tpuinput._plan.stack import members_of
from tpuinput._spec.checks import INT32_MAX
from tpuinput._spec.specs import samples_per_row
from tpuinput._spec.topology import num_sparsecores
from tpuinput.keras._shared.settings import vector_shape
from tpuinput.tf._sparsecore.blocks import BlockFormat, StackPlace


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
