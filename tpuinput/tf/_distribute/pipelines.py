"""Turns a dataset of batches into steps: an equal, static share for every replica."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tpuinput._plan.plan import Plan
from tpuinput._spec.checks import check_divides, one_of, whole_number
from tpuinput._spec.errors import ShapeError
from tpuinput.tf._assertions import plain_python, require
from tpuinput.tf._distribute import legacy_fit, lockstep
from tpuinput.tf._distribute.agreement import agree
from tpuinput.tf._distribute.ids_to_blocks import IdsToBlocks
from tpuinput.tf._distribute.steps import StepDataset, StepLayout
from tpuinput.tf._elements import (
    Components,
    cardinality_of,
    check_dataset,
    declared_batch_size,
    map_elements,
    on_element,
    static_rows,
)
from tpuinput.tf._passes import shared_seeds
from tpuinput.tf._reshuffled import refuse_zipped_passes
from tpuinput.tf._rows import Component, common_rows, no_rows, pad_rows, with_rows
from tpuinput.tf._sparsecore.planned import cores_per_replica
from tpuinput.tf._splitting import Pieces, shards_of, split
from tpuinput.tf._strategy import Host, checked_strategy, local_hosts, topology_of

DatasetFunction = Callable[[tf.distribute.InputContext], tf.data.Dataset]
_HostStep = tuple[tf.Tensor, tf.Tensor, Pieces]  # (rows, fingerprint, pieces)

_STEPS_AHEAD = 2  # Few, since a checkpoint of the iterator holds them.


class _HostDataset(NamedTuple):
    host: Host
    dataset: tf.data.Dataset
    seeds: int = 0  # See lockstep.seeds_before_sharding.
    ignores_host: bool = False  # Whether the user's function never asked which host it was for.


class _WatchedContext(tf.distribute.InputContext):  # type: ignore[misc]
    asked = False

    @property
    def input_pipeline_id(self) -> int:
        self.asked = True
        return int(super().input_pipeline_id)


@plain_python
def distribute(
    dataset: tf.data.Dataset | DatasetFunction,
    strategy: tf.distribute.Strategy | None,
    *,
    global_batch_size: int,
    remainder: str = "error",
    plan: Plan | None = None,
    cleaned: bool = False,
    weighted: bool | None = None,
    masked: bool = False,
) -> StepDataset:
    """Distributes a dataset, giving every replica the same static number of rows at each step.

    A TPU compiles its step once, so a short batch, or a host that runs out of rows early, would
    end or hang the run. `remainder` says what happens instead:

    | `remainder` | A short batch | A host that runs out before the others |
    |---|---|---|
    | `"error"` | Raises | Raises on all hosts |
    | `"drop"` | Is left out | Ends the epoch and prints a notice. Raises if no step is left |
    | `"pad"` | Is filled with zeros or empty rows | Takes steps of padding until all hosts end |

    With `"pad"`, a step is `(batch, mask)`. Weight the loss and the metrics by the mask. A mask
    that the batch already has stays correct, because it is padded with False. A model without our
    layer would read the pair as `(x, y)` in `Model.fit`; for such a model, pad with `batch` and map
    the mask to the sample weight.

    All tensors stay in host memory, where `TPUEmbedding.enqueue` needs its ids, as with
    `experimental_fetch_to_device=False`. Dense tensors are copied to the device when the step runs.

    **The number of steps.** If the dataset knows its cardinality, so does the result. `fit`,
    `evaluate` and `predict` then need no step count, and each epoch is a new pass. In tf-keras,
    that needs a model with our layer, or tf-keras imported before this call. `clean` and `plan`
    keep the count. `filter` loses it, and so does `"drop"` on batches with no static size. If the
    hosts' counts differ, `"pad"` takes the largest, and otherwise the count is unknown.

    **Several hosts.** Each row goes to one replica. The hosts exchange a status before each step,
    so they continue, end or fail together. All hosts must therefore call `distribute` together,
    and take their steps in the same order. These mistakes raise before the batch is used:

    - The hosts' global batches differ, because of an unseeded shuffle, different files or random
      augmentation.
    - The function shuffles with no seed, or with different seeds, and then calls `shard`. Note that
      `list_files` shuffles by default.
    - The function never reads `input_pipeline_id`, and the hosts' first batches are equal.
    - The hosts gave `read_dataset` different seeds, or are at different passes of it, for example
      because one host looked at a batch.
    - The hosts resume at different steps.

    `distribute` cannot detect overlap that your function creates in another way, such as a filter
    on a random order. When one client drives a pod, a function's datasets run on their hosts, but a
    dataset of global batches is read once and its shards cross the network.

    **Resuming.** There are two ways:

    - Save the iterator in a `tf.train.Checkpoint`. Each host writes its own file, which holds the
      shuffle buffers and two prefetched steps. The pipeline must have no Python in it. Restore it
      with the same pipeline, topology and tpuinput version.
    - Store the step number, and call `skip(steps)` on the result, which reads the skipped rows
      again. The pipeline must repeat its order, so seed each epoch's shuffle.

    Args:
        dataset: A dataset of global batches, which must be the same on every host. Each host reads
            all of it and keeps its share, which suits small data. Or a function from a
            `tf.distribute.InputContext` to a dataset of that host's own batches, each with
            `global_batch_size // context.num_input_pipelines` rows.
        strategy: A strategy that `topology_of` supports. None means the current strategy.
        global_batch_size: The number of rows in one step, over all hosts.
        remainder: `"error"`, `"drop"` or `"pad"`, as in the table above.
        plan: A plan with limits, to pack the ids for `TPUEmbedding(..., plan=plan)`. The ids are
            found, checked and cleaned as in `clean`. In each step, the replica's buffers replace
            each feature's ids, and None replaces its weights. Without a TPU, each replica stands
            for an equal number of the plan's cores.
        cleaned: With a plan, whether the ids have already been through `clean`. Give the layer the
            same value.
        weighted: With a plan, whether the ids are the first of a pair `(ids, weights)`. None
            detects that, as `clean` does.
        masked: With a plan, whether the elements are `(batch, mask)`. Rows marked False give no
            ids.

    Returns:
        A `tf.distribute.DistributedDataset`. Iterate over it, eagerly or in a `tf.function`, or
        pass it to `Model.fit`. With a single replica, a step holds plain tensors. It also has
        `cardinality`, which is the number of steps (negative if unknown or infinite), `len()`, and
        `skip(steps)`.

    Raises:
        ShapeError: `global_batch_size` does not divide over the replicas, or does not match the
            batches or the plan.
        SpecError: The strategy is not supported, the hosts would shard an unseeded shuffle, or the
            pipeline zips two branches of one shuffled `read_dataset`.
        tf.errors.InvalidArgumentError: Later, when a step with one of the faults above is read.

    Example:
        >>> import tensorflow as tf
        >>> import tpuinput.tf
        >>> batches = tf.data.Dataset.range(1, 7).batch(4)
        >>> steps = tpuinput.tf.distribute(batches, None, global_batch_size=4, remainder="pad")
        >>> steps.cardinality
        2
        >>> for ids, mask in steps.skip(1):
        ...     print(ids.numpy().tolist(), mask.numpy().tolist())
        [5, 6, 0, 0] [True, True, False, False]
    """
    strategy = checked_strategy(strategy)
    size = whole_number("global_batch_size", global_batch_size, error=ShapeError)
    one_of("remainder", remainder, ("error", "drop", "pad"))
    topology, hosts = topology_of(strategy), local_hosts(strategy)
    check_divides("global_batch_size", size, topology.num_cores, f"{topology.num_cores} replicas")
    same_data = not callable(dataset)
    if same_data:
        check_dataset(dataset)
        # A process reads the global batches once, however many hosts it feeds.
        replicas = tuple(sorted(replica for host in hosts for replica in host.replicas))
        # A dataset cannot move to another machine.
        device = tf.data.experimental.to_variant(dataset).device or hosts[0].device
        sources = [_HostDataset(Host(hosts[0].number, device, replicas), dataset)]
    else:
        sources = [_call(dataset, host, topology.num_hosts, topology.num_cores) for host in hosts]
    layout = StepLayout(
        strategy=strategy,
        hosts=tuple(source.host for source in sources),
        num_pipelines=topology.num_cores // len(sources[0].host.replicas),
        same_data=same_data,
        components=_common_components(sources),
        per_core_batch_size=size // topology.num_cores,
        remainder=remainder,
    )
    for source in sources:
        _check_batch_size(source.dataset, layout)
        refuse_zipped_passes(source.dataset)
    if plan is not None:
        cores = cores_per_replica(plan, strategy)
        if plan.global_batch_size != size:
            raise ShapeError(
                f"global_batch_size is {size}, but the plan's is {plan.global_batch_size}. "
                "Make the plan with the same one, and fit its limits again."
            )
        must_agree = plan.on_overflow == "split" and layout.num_pipelines > 1
        packing = IdsToBlocks.of(
            plan,
            sources[0].dataset.element_spec,
            replicas=len(sources[0].host.replicas),
            cores_per_replica=cores,
            cleaned=bool(cleaned),
            weighted=weighted,
            masked=masked,
            agree=agree(strategy) if must_agree else None,
        )
        layout = dataclasses.replace(layout, packing=packing)
    legacy_fit.teach_tf_keras()
    return _steps(layout, sources, 0, _count_steps(layout, sources))


def _count_steps(layout: StepLayout, sources: Sequence[_HostDataset]) -> int:
    """Returns the cardinality of the steps. Processes with data of their own call it together."""
    counts = []
    for source in sources:
        with tf.device(source.host.device):
            counts.append(cardinality_of(_full_batches(layout, source.dataset)))
    others, before = layout.num_pipelines - len(counts), layout.hosts[0].number
    if others and not layout.same_data and tf.executing_eagerly():
        # A sum gathers the counts of the others into the zeros.
        placed = tf.constant([0] * before + counts + [0] * (others - before), tf.int64)
        counts = layout.strategy.reduce("SUM", placed, axis=None).numpy().tolist()
    return lockstep.steps_of_all(counts, layout.remainder)


def _call(function: DatasetFunction, host: Host, num_hosts: int, num_cores: int) -> _HostDataset:
    context = _WatchedContext(num_hosts, host.number, num_cores)
    with tf.device(host.device):
        dataset = function(context)
    check_dataset(dataset, "The function's result")
    if num_hosts == 1:
        return _HostDataset(host, dataset)
    return _HostDataset(host, dataset, lockstep.seeds_before_sharding(dataset), not context.asked)


def _common_components(sources: Sequence[_HostDataset]) -> Components:
    first, *others = (Components.of_batches(source.dataset.element_spec) for source in sources)
    for source, other in zip(sources[1:], others, strict=True):
        if other != first:
            raise ShapeError(
                f"Host {source.host.number} reads {source.dataset.element_spec} but host 0 reads "
                f"{sources[0].dataset.element_spec}. Give all hosts elements of one type."
            )
    return first


def _check_batch_size(dataset: tf.data.Dataset, layout: StepLayout) -> None:
    size = layout.batch_size
    known = static_rows(layout.components.paths, layout.components.specs)
    if known is None:
        # Any other size fails as it is read, but batches that are all short would vanish unseen.
        declared = declared_batch_size(dataset) if layout.remainder == "drop" else None
        if declared is None or declared >= size:
            return
        found = f"The dataset is batched by {declared}"
    else:
        path, rows = known
        if rows == size:
            return
        # A short first dimension may be that of one unbatched row, unless `batch` made it.
        # And only the last batch is short by chance: several are a mistake in the size.
        if layout.remainder == "pad" and rows < size:
            count = cardinality_of(dataset)
            uncounted = count == tf.data.UNKNOWN_CARDINALITY
            if count == 1 or ((uncounted or not count) and declared_batch_size(dataset) == rows):
                return
        found = f'"{path}" has a first dimension of {rows}'
    whole = layout.same_data or layout.num_pipelines == 1
    unit = "global_batch_size is" if whole else "a host's share of global_batch_size is"
    raise ShapeError(
        f"{found}, but {unit} {size}. Batch the dataset to that size: "
        f"tpuinput.tf.batch(dataset, {size})."
    )


def _steps(
    layout: StepLayout, sources: Sequence[_HostDataset], start: int, total: int
) -> StepDataset:
    pipelines = []
    for source in sources:
        with tf.device(source.host.device):
            batches = _full_batches(layout, source.dataset)
            # This resumes and splits nothing, so it avoids the `skip` of a `ReshuffledDataset`.
            batches = tf.data.Dataset.skip(batches, start) if start else batches
            if layout.packing and layout.packing.calls_python:
                # Hosts that agree on minibatches must pack equally many steps, or one is left
                # waiting. So they pack only the step that is taken.
                options = tf.data.Options()
                options.experimental_optimization.inject_prefetch = False
                pipeline = _pipeline(layout, source, batches.prefetch(_STEPS_AHEAD), start)
                pipelines.append(pipeline.with_options(options))
            else:
                pipelines.append(_pipeline(layout, source, batches, start).prefetch(_STEPS_AHEAD))
    count = total if total < 0 else max(total - start, 0)
    return StepDataset(
        layout, pipelines, count, lambda more: _steps(layout, sources, start + more, total)
    )


def _full_batches(layout: StepLayout, dataset: tf.data.Dataset) -> tf.data.Dataset:
    components = layout.components
    if layout.remainder != "drop" or all(spec.shape[0] for spec in components.specs):
        return dataset

    def is_not_short(element: Any) -> tf.Tensor:
        return common_rows(components.paths, components.flatten(element)) >= layout.batch_size

    return dataset.filter(on_element(dataset, is_not_short))


def _pipeline(
    layout: StepLayout, source: _HostDataset, batches: tf.data.Dataset, start: int
) -> tf.data.Dataset:
    """Returns a dataset of `(report, pieces)`, one for each step."""
    components, size, remainder = layout.components, layout.batch_size, layout.remainder

    def alone(element: Any) -> tuple[tuple[()], Pieces]:
        tensors = components.flatten(element)
        rows = common_rows(components.paths, tensors)
        fits = require(
            lockstep.fits(rows, size, remainder),
            lambda: ["A batch has ", *lockstep.size_error(rows, size)],
        )
        with tf.control_dependencies([fits]):
            return (), _pieces(layout, source.host, tensors, tf.identity(rows))

    if layout.num_pipelines == 1:
        return map_elements(batches, alone)

    def padding() -> Pieces:
        empty = [no_rows(spec) for spec in components.specs]
        return _pieces(layout, source.host, empty, tf.constant(0, tf.int64), pad=True)

    def among_others(element: Any) -> _HostStep:
        tensors = components.flatten(element)
        rows = common_rows(components.paths, tensors)
        compared = layout.same_data or source.ignores_host
        fingerprint = lockstep.fingerprint_of(tensors) if compared else tf.constant(0, tf.int64)
        # A batch of the wrong size is only reported here, so that all hosts fail together.
        fits = lockstep.fits(rows, size, remainder)
        pieces = tf.cond(fits, lambda: _pieces(layout, source.host, tensors, rows), padding)
        return rows, fingerprint, pieces

    def ended(_: tf.Tensor) -> _HostStep:
        return tf.constant(lockstep.ENDED, tf.int64), tf.constant(0, tf.int64), padding()

    def number(element: tuple[tf.Tensor, tf.Tensor, _HostStep]) -> tuple[tf.Tensor, Pieces]:
        passes, step, (rows, fingerprint, pieces) = element
        if not layout.same_data:  # Later batches may be alike by chance; see has_step.
            fingerprint *= tf.cast(step == start, tf.int64)
        return lockstep.report(step, rows, fingerprint, source.seeds, passes), pieces

    after_the_end = map_elements(tf.data.Dataset.range(1), ended).repeat()
    endless = map_elements(batches, among_others).concatenate(after_the_end)
    # `zip` reads its inputs in order, so the passes are numbered before the first one begins.
    numbered = tf.data.Dataset.zip(shared_seeds(batches), tf.data.Dataset.counter(start), endless)
    return map_elements(numbered, number)


def _pieces(
    layout: StepLayout, host: Host, tensors: Sequence[Component], rows: tf.Tensor, pad: bool = False
) -> Pieces:
    """Returns the host's replicas' shards of a batch that fits, as plain tensors."""
    size, components = layout.batch_size, layout.components
    if pad or layout.remainder == "pad":
        tensors = [t if t.shape[0] == size else pad_rows(t, size - rows) for t in tensors]
    masks = [tf.range(size, dtype=tf.int64) < rows] if layout.remainder == "pad" else []
    shards = host.replicas if layout.same_data else range(len(host.replicas))

    def cut(path: str, tensor: Component) -> Pieces:
        counts = layout.shards_per_batch, layout.per_core_batch_size
        return split(path, with_rows(tensor, size), shards, *counts)

    def host_rows(path: str, tensor: Component) -> Component:
        hosts = layout.shards_per_batch // len(shards)
        if hosts == 1:
            return tensor
        number = shards[0] // len(shards)
        return shards_of(path, with_rows(tensor, size), [number], hosts, size // hosts)[0]

    pieces = [piece for n in layout.passing for piece in cut(components.paths[n], tensors[n])]
    if packing := layout.packing:
        used = {*packing.ids, *packing.weights, *packing.masks}
        kept = {n: host_rows(components.paths[n], t) for n, t in enumerate(tensors) if n in used}
        mask = host_rows("mask", masks[0]) if masks else None
        pieces += packing.blocks(kept, mask, len(shards))
    return (*pieces, *(piece for mask in masks for piece in cut("mask", mask)))
