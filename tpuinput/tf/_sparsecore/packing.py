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
    """Returns a step for `Dataset.apply` that packs batches for `TPUEmbeddingV2.dequeue`.

    The step does the work of `TPUEmbeddingV2.enqueue` in the input pipeline. It is for programs
    that drive `TPUEmbeddingV2` themselves. With our Keras layer, use `distribute(plan=)` instead.

    Each batch of `plan.per_host_batch_size` rows becomes one element for each of the host's
    replicas, in order. So distribute the result with `strategy.distribute_datasets_from_function`
    and `experimental_fetch_to_device=False`, not with `tpuinput.tf.distribute`.

    The ids may be dense, ragged or sparse. They are found, checked and cleaned as in `clean`, so do
    not apply `clean` first. No other key may sit beside the features. Every other tensor in the
    element is split into the replicas' rows.

    | A host's element | Option | A replica's element |
    |---|---|---|
    | `ids` | | `buffers` |
    | `(ids, labels)` or `((ids, weights), labels)` | | `(buffers, labels)` |
    | `(element, mask)` | `masked=True` | The same pair; padded rows have no ids |
    | The dict of `read_dataset` | | The same dict, with `buffers` under `"features"` |

    `buffers` is `{stack name: (PartitionedCsrFormatTensor, row pointers used, entries used)}`, with
    static shapes. If the plan's `replicate_below` keeps tables off the SparseCores, `buffers` is a
    pair: that dict, which `dequeue` takes, and the replica's rows of `Packed.replicated`.

    **Stacks.** `TPUEmbeddingV2` sorts a stack's tables by name, and joins their names with `_` to
    name the stack. The buffers do the same. The layer chooses its stacks from the tables'
    optimizers, and `dequeue` raises `KeyError` if they differ from the buffers' stacks:

    | The plan's `stacking` | The buffers' stacks | The layer's optimizers must be |
    |---|---|---|
    | None | One for each table | Any, since `config` turns stacking off |
    | `"auto"` | TensorFlow's, which can mix combiners | The same for all tables |
    | A dict | As written | Equal within a stack, and unequal between stacks of one padded dim |

    Fitted limits are exact for a stack whose tables the plan lists in name order. Another order
    spreads the ids a little differently, so leave headroom. A stack that TensorFlow merges from
    several of the plan's stacks gets the sum of their limits.

    **Where it runs.** The step is a stateless native op, so the dataset can be checkpointed, and
    can run on a tf.data service worker or a pod's hosts. Each such process must import the same
    release of `tpuinput.tf` before it gets the graph. With `agree` or `dropped`, the step calls
    Python and must run in this process.

    Args:
        plan: A plan with limits. The buffers are contiguous, whatever its `layout`.
        weighted: Whether the ids are the first of a pair `(ids, weights)`. None detects that, as
            `clean` does.
        masked: Whether the elements are `(batch, mask)`, as `remainder="pad"` gives.
        agree: `tpuinput.tf.agree(strategy)`, which `on_overflow="split"` needs on several hosts.
            All hosts must then have the same number of batches.
        dropped: A dict in which to count dropped ids by stack. It counts those of
            `on_overflow="drop"`, `on_invalid="drop"` and `truncate`.
        num_threads: The most threads that pack one batch. None chooses from the number of CPUs.

    Returns:
        A function from dataset to dataset. Its `config` attribute has the stacking and the limits;
        give it to `TPUEmbeddingV2` as `sparse_core_embedding_config`. A bad id, a short batch or an
        exceeded limit raises `tf.errors.InvalidArgumentError` when the batch is read.

    Raises:
        SpecError: The plan has no limits or no SparseCores, `agree` is needed and missing, or two
            stacks would get the same name.

    Example:
        >>> import tensorflow as tf
        >>> import tpuinput.tf
        >>> from tpuinput import FeatureSpec, Limits, Plan, TableSpec, Topology
        >>> features = {"item": FeatureSpec(TableSpec("items", 100, 8))}
        >>> limits = {"items": Limits(8, 8)}
        >>> plan = Plan(features, Topology(1, 2, 2), global_batch_size=4, limits=limits)
        >>> packing = tpuinput.tf.pack(plan)
        >>> packing.config.max_ids_per_table
        {'items': 8}
        >>> batches = tf.data.Dataset.from_tensors(({"item": [4, 7, 9, 1]}, [0.0, 1.0, 1.0, 0.0]))
        >>> [(list(buffers), label.numpy().tolist()) for buffers, label in batches.apply(packing)]
        [(['items'], [0.0, 1.0]), (['items'], [1.0, 0.0])]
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
            # Packing checks the rows of every tensor, and gives the clearest error.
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
