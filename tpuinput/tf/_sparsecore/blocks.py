"""All that one core takes in one step, as one tensor. Each tensor costs tf.data time."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tpuinput._batch.id_batch import Array
from tpuinput._pack.results import Packed
from tpuinput._pack.setups import setup_of
from tpuinput._plan.limits import ALIGNMENT, NUM_BUCKETS, Limits, pointers_per_core
from tpuinput._plan.stack import Stack, members_of
from tpuinput._spec.checks import round_up
from tpuinput._spec.specs import samples_per_row
from tpuinput._spec.topology import Topology
from tpuinput.tf import _compat

LAYOUT = "contiguous"
_GAP_GAIN = 2.0**31  # Where JAX has NaN.
# By stack: a `PartitionedCsrFormatTensor`, the row pointers used and the entries used.
DequeueInput = dict[str, tuple[tuple[tf.Tensor, ...], tf.Tensor, tf.Tensor]]


class StackPlace(NamedTuple):
    """Where one stack's arrays are in a block."""

    stack: Stack
    size: int  # Its entries.
    starts: Sequence[int]  # Of its row pointers, embedding ids, sample ids and gains.


class BlockFormat:
    """The layout of kernel/core_blocks.h, for some stacks.

    Args:
        topology: Its host is the cores that are packed together.
        stacks: Laid out for that topology.
        limits: Those of every stack.
        on_overflow: As for `Plan`.
        max_minibatches: How many the row pointers have room for.
    """

    def __init__(
        self,
        topology: Topology,
        stacks: Sequence[Stack],
        limits: Mapping[str, Limits],
        on_overflow: str,
        max_minibatches: int,
    ) -> None:
        self.topology, self.stacks, self.limits = topology, stacks, limits
        self.on_overflow, self.max_minibatches = on_overflow, max_minibatches
        setup, sizes = setup_of(topology, stacks, limits, LAYOUT, on_overflow == "drop")
        self.numbers = setup.to_numbers()
        self.words, at = setup.lay_out_blocks(max_minibatches)
        self.parts = list(map(StackPlace, stacks, (sizes[stack.name] for stack in stacks), at))
        self.pointers_per_minibatch = pointers_per_core(topology, LAYOUT) // NUM_BUCKETS

    def blocks_of(self, packed: Packed) -> Array:
        """Returns what the op would, from what `pack` made."""
        blocks = np.zeros((self.topology.cores_per_host, self.words), np.int32)
        blocks[:, 0] = packed.num_minibatches
        last = self.pointers_per_minibatch * packed.num_minibatches - 1
        room = self.pointers_per_minibatch * self.max_minibatches
        for number, part in enumerate(self.parts, 1):
            pointers, rows, samples, gains = packed.buffers[part.stack.name]
            blocks[:, number] = [round_up(int(end), ALIGNMENT) for end in pointers[:, last]]
            stats, at = packed.stats[part.stack.name], len(self.parts) + 2 * number - 1
            blocks[:, at : at + 2] = stats.max_ids_per_partition, stats.max_unique_ids_per_partition
            used = blocks[:, number].max()
            gains = np.nan_to_num(gains[:, :used], nan=_GAP_GAIN).view(np.int32)
            arrays = pointers[:, :room], rows[:, :used], samples[:, :used], gains
            for at, array in zip(part.starts, arrays, strict=True):
                blocks[:, at : at + array.shape[1]] = array
        return blocks

    def use_of_limits(self, blocks: tf.Tensor) -> dict[str, tf.Tensor]:
        """Returns for each stack the largest share of a limit that these blocks needed."""
        count, limits = len(self.parts), [self.limits[part.stack.name] for part in self.parts]
        pairs = [(one.max_ids_per_partition, one.max_unique_ids_per_partition) for one in limits]
        room = np.append([part.size for part in self.parts], pairs).astype(np.float32)
        with _compat.colocate_with(blocks):  # Or a pod would send whole blocks to one host.
            needed = tf.reduce_max(blocks[:, 1 : 1 + 3 * count], 0)
        use = tf.cast(needed, tf.float32) / room
        most = tf.maximum(use[:count], tf.reduce_max(tf.reshape(use[count:], [-1, 2]), 1))
        return dict(zip((part.stack.name for part in self.parts), tf.unstack(most), strict=True))

    def for_dequeue(self, block: tf.Tensor) -> DequeueInput:
        """Returns one core's block as `TPUEmbeddingV2.enqueue` would, in views of it."""
        block = tf.reshape(block, [self.words])
        minibatches, *entries = tf.unstack(tf.slice(block, [0], [1 + len(self.parts)]))
        pointers_used = minibatches * self.pointers_per_minibatch
        buffers = {}
        for part, used in zip(self.parts, entries, strict=True):
            members = members_of(part.stack)
            rows = members[0].per_host_batch_size // self.topology.cores_per_host
            # The pointers have TensorFlow's shape. Only those that are used are transferred.
            sizes = NUM_BUCKETS * self.pointers_per_minibatch, *[part.size] * 3
            views = [tf.slice(block, [at], [n]) for at, n in zip(part.starts, sizes, strict=True)]
            csr = _compat.CsrTensor(
                row_pointers=views[0],
                sorted_token_ids=views[1],
                sorted_sample_ids=views[2],
                sorted_gains=tf.bitcast(views[3], tf.float32),
                sample_count=tf.constant(rows * sum(samples_per_row(m.spec) for m in members)),
                num_minibatches_per_physical_sparse_core=minibatches,
            )
            buffers[part.stack.name] = csr, pointers_used, used
        return buffers
