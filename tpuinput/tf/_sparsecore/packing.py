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
from tpuinput.tf._elements import (
    Components,
    cardinality_of,
    check_batched,
    check_dataset,
    on_element,
)
from tpuinput.tf._ids.locating import IdLocation, find_ids, replace_at
from tpuinput.tf._rows import Component, count_rows, with_rows
from tpuinput.tf._sparsecore.blocks import BlockFormat
from tpuinput.tf._sparsecore.replicated import dense_ids
from tpuinput.tf._sparsecore.stacks import (
    EmbeddingConfig,
    limits_of,
    tensorflow_stacks,
    with_limits,
)
from tpuinput.tf._sparsecore.writer import BlockWriter, check_rows
from tpuinput.tf._splitting import shards_of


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
        unstacked = all(len(stack.tables) == 1 for stack in writer.form.stacks)
        config = EmbeddingConfig(allow_id_dropping=plan.on_overflow == "drop")
        self.config = with_limits(config, writer.form.limits, unstacked)

    def __call__(self, dataset: tf.data.Dataset) -> tf.data.Dataset:
        """Returns the replicas' elements for a dataset of host batches."""
        check_dataset(dataset)
        plan, spec = self._plan, dataset.element_spec
        location = find_ids(plan.features, spec, self._weighted, self._masked)
        # Unlike `clean`, this leaves no room for other keys beside the ids.
        view_of(plan).structure.match(location.pair(spec)[0], "the ids' place in the element")
        for feature in location.inputs(spec):
            feature.check()
            if (weights := feature.weights) is not None:
                check_rows(f"{feature.path} (weights)", weights.shape[0], plan.per_host_batch_size)
            check_rows(feature.path, feature.ids.shape[0], plan.per_host_batch_size)
        components, cores = Components.of(spec), plan.topology.cores_per_host

        def others_of(element: Any) -> dict[str, Any]:
            """Returns the tensors that are neither ids nor their weights, by path."""
            leaves = components.flatten(replace_at(element, location.route, None))
            pairs = zip(components.paths, leaves, strict=True)
            return {path: leaf for path, leaf in pairs if leaf is not None}

        for path, other in others_of(spec).items():
            check_batched(path, other)
            check_rows(path, other.shape[0], plan.per_host_batch_size)

        def replicas(element: Any) -> tf.data.Dataset:
            others = others_of(element)
            buffers = self._buffers(location, element, others)
            # Packing checks the rows of every tensor, and words that error best.
            with tf.control_dependencies(tf.nest.flatten(buffers)[:1]):
                shards = {path: self._cut(path, tensor) for path, tensor in others.items()}
            columns = [shards.get(path, [None] * cores) for path in components.paths]
            elements = (
                replace_at(components.unflatten(row), location.route, packed)
                for packed, *row in zip(buffers, *columns, strict=True)
            )
            parts = map(tf.data.Dataset.from_tensors, elements)
            return functools.reduce(tf.data.Dataset.concatenate, parts)

        # One batch at a time, so that all hosts agree on their steps in the same order.
        packed = dataset.flat_map(on_element(dataset, replicas))
        if (steps := cardinality_of(dataset)) != tf.data.UNKNOWN_CARDINALITY:
            count = steps if steps < 0 else steps * cores
            packed = packed.apply(tf.data.experimental.assert_cardinality(count))
        return packed

    def _buffers(
        self, location: IdLocation, element: Any, others: dict[str, Component]
    ) -> list[Any]:
        """Returns for each replica what takes the place of the ids."""
        plan, inputs, masks = self._plan, location.inputs(element), location.masks(element)
        ids, weights = [one.ids for one in inputs], [one.weights for one in inputs]
        mask = tf.reduce_all(masks, axis=0) if masks else None
        other_rows = {path: count_rows(x) for path, x in others.items() if x.shape[0] is None}
        blocks = self._writer(ids, weights, mask, other_rows)
        buffers = list(map(self._writer.form.for_dequeue, tf.unstack(blocks)))
        dense = dense_ids(view_of(plan).replicated, ids, weights, mask, plan.per_host_batch_size)
        if not dense:
            return buffers
        columns = (tf.split(tensor, len(buffers)) for tensor in tf.nest.flatten(dense))
        shares = (tf.nest.pack_sequence_as(dense, x) for x in zip(*columns, strict=True))
        return list(zip(buffers, shares, strict=True))

    def _cut(self, path: str, tensor: Component) -> list[Component]:
        """Returns each replica's rows of a tensor that passes through."""
        cores, rows = self._plan.topology.cores_per_host, self._plan.per_core_batch_size
        return [with_rows(x, rows) for x in shards_of(path, tensor, range(cores), cores, rows)]
