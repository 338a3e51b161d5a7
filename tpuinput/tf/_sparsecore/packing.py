"""`pack` for a dataset: host batches in, each replica's input to `TPUEmbeddingV2.dequeue` out."""

import functools
from collections.abc import MutableMapping
from typing import Any

import tensorflow as tf

from tpuinput._pack.minibatches import Agree
from tpuinput._pack.pack import check_packable
from tpuinput._plan.limits import NUM_BUCKETS
from tpuinput._plan.plan import Plan, view_of
from tpuinput._spec.errors import SpecError
from tpuinput.tf._elements import check_dataset, on_element
from tpuinput.tf._sparsecore.blocks import BlockFormat
from tpuinput.tf._sparsecore.host_batches import HostBatches
from tpuinput.tf._sparsecore.replicated import dense_ids
from tpuinput.tf._sparsecore.stacks import embedding_config, limits_of, tensorflow_stacks
from tpuinput.tf._sparsecore.writer import BlockWriter


def pack(
    plan: Plan,
    *,
    weighted: bool | None = None,
    masked: bool = False,
    agree: Agree | None = None,
    dropped: MutableMapping[str, int] | None = None,
    num_threads: int | None = None,
) -> "Packing":
    """Returns a step for `Dataset.apply` that packs host batches for `TPUEmbeddingV2.dequeue`.

    Examples:
        >>> from tpuinput import FeatureSpec, Limits, TableSpec, Topology
        >>> features = {"item": FeatureSpec(TableSpec("items", 100, 8))}
        >>> limits = {"items": Limits(8, 8)}
        >>> plan = Plan(features, Topology(1, 2, 2), global_batch_size=4, limits=limits)
        >>> batches = tf.data.Dataset.from_tensors(({"item": [4, 7, 9, 1]}, [0.0, 1.0, 1.0, 0.0]))
        >>> packed = batches.apply(pack(plan))
        >>> [(list(buffers), label.numpy().tolist()) for buffers, label in packed]
        [(['items'], [0.0, 1.0]), (['items'], [1.0, 0.0])]

    Each batch of `plan.per_host_batch_size` rows becomes one element for each of the host's
    replicas, in order, as `strategy.distribute_datasets_from_function` expects. The ids are found
    as `clean` finds them, and are checked and cleaned on the way. In their place comes
    `{stack name: (PartitionedCsrFormatTensor, row pointers used, entries used)}`, with static
    shapes. Everything else in the element is cut into the replica's rows. If `replicate_below`
    keeps tables off the SparseCores, that dict is the first of a pair, and the second is the
    replica's rows of `Packed.replicated`.

    The step is a native op, so it runs in any process that has imported `tpuinput.tf`. Only with
    `agree` or `dropped` does it call Python, and must then run in this one.

    Args:
        plan: A plan with limits. The buffers are contiguous whatever its `layout`, and stacks have
            the order and the names that `TPUEmbeddingV2` gives them.
        weighted: Whether the ids are the first of a pair `(ids, weights)`, as for `clean`.
        masked: Whether elements are `(batch, mask)`, as for `clean`.
        agree: For `on_overflow="split"` on several hosts, `tpuinput.tf.agree(strategy)`.
        dropped: A dict that keeps count. The ids that the plan and its features ask to have
            dropped are added to it, by stack.
        num_threads: The most threads that pack one batch.

    Returns:
        A function from dataset to dataset. Its `config` is the `sparse_core_embedding_config` to
        give `TPUEmbeddingV2`. A bad id, or a batch that passes a limit, raises
        `InvalidArgumentError` when read, with the message of `tpuinput.pack`.
    """
    check_packable(plan)
    if plan.on_overflow == "split" and plan.topology.num_hosts > 1 and agree is None:
        raise SpecError(
            f'on_overflow="split" on {plan.topology.num_hosts} hosts needs '
            "agree=tpuinput.tf.agree(strategy), because all hosts must make the same minibatches."
        )
    stacks = tensorflow_stacks(plan)
    limits = limits_of(plan, stacks)
    form = BlockFormat(plan.topology, stacks, limits, plan.on_overflow, NUM_BUCKETS)
    return Packing(plan, weighted, masked, BlockWriter(form, agree, dropped, num_threads))


class Packing:
    """What `pack` returns.

    Attributes:
        config: A `SparseCoreEmbeddingConfig` with the stacking and the limits of the buffers.
    """

    def __init__(
        self, plan: Plan, weighted: bool | None, masked: bool, writer: BlockWriter
    ) -> None:
        self._plan, self._weighted, self._masked, self._writer = plan, weighted, masked, writer
        self.config = embedding_config(plan, writer.form.limits)

    def __call__(self, dataset: tf.data.Dataset) -> tf.data.Dataset:
        """Returns the replicas' elements for a dataset of host batches."""
        check_dataset(dataset)
        batches = HostBatches(self._plan, dataset.element_spec, self._weighted, self._masked)

        def replicas(element: Any) -> tf.data.Dataset:
            plan, inputs = self._plan, batches.inputs(element)
            blocks = self._writer(*inputs, batches.other_rows(element))
            buffers: list[Any] = list(map(self._writer.form.for_dequeue, tf.unstack(blocks)))
            if dense := dense_ids(view_of(plan).replicated, *inputs, plan.per_host_batch_size):
                columns = (tf.split(tensor, len(buffers)) for tensor in tf.nest.flatten(dense))
                shares = (tf.nest.pack_sequence_as(dense, x) for x in zip(*columns, strict=True))
                buffers = list(zip(buffers, shares, strict=True))
            parts = map(tf.data.Dataset.from_tensors, batches.cut(element, buffers))
            return functools.reduce(tf.data.Dataset.concatenate, parts)

        # One batch at a time, so that all hosts agree on their steps in the same order.
        packed = dataset.flat_map(on_element(dataset, replicas))
        unknown = tf.data.UNKNOWN_CARDINALITY
        if tf.executing_eagerly() and (steps := int(dataset.cardinality())) != unknown:
            count = steps if steps < 0 else steps * self._plan.topology.cores_per_host
            packed = packed.apply(tf.data.experimental.assert_cardinality(count))
        return packed
