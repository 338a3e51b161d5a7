"""Runs TensorFlow's own SparseCore input kernels on a CPU, as a reference and for timing.

The `tensorflow` wheel lacks them. They come with `tensorflow-tpu==2.20.0`,
in an environment of their own:

    unshare -n .venvs/tensorflow-tpu/bin/python benchmarks/tf_kernels.py [WORKLOAD...]

times them beside `tpuinput.tf.distribute` and `tpuinput.tf.pack`, as one line of JSON a workload.
"""

import os

# Set before TensorFlow loads libtpu, which would otherwise ask a cloud metadata server.
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ["TPU_LOAD_LIBRARY"] = "0"

import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import kernels
from tensorflow.python.tpu import tpu_embedding_v3

import tpuinput
import tpuinput.tf
from tpuinput import IdBatch, Plan
from tpuinput._plan.plan import view_of
from tpuinput.tf._distribute import pipelines
from tpuinput.tf._distribute.ids_to_blocks import IdsToBlocks
from tpuinput.tf._distribute.steps import StepLayout
from tpuinput.tf._elements import Components
from tpuinput.tf._sparsecore import planned
from tpuinput.tf._strategy import local_hosts

# More steps than a pipeline makes ahead. A turn takes these untimed, and ends by waiting for them.
_AHEAD = 6


def available() -> bool:
    """Tells whether this TensorFlow has the kernels."""
    return bool(kernels.get_registered_kernels_for_op("SortListOfSparseCoreCooTensors").kernel)


def embedding_without_tpu(plan: Plan, config: Any) -> Any:
    """Returns a `TPUEmbeddingV2` that has done its own stacking, and has no variables.

    Its constructor insists on a `TPUStrategy`, so this sets what the host-side methods read.
    """
    configs = tpuinput.tf.to_feature_configs(plan, optimizer=tf.tpu.experimental.embedding.SGD())
    layer = object.__new__(tpu_embedding_v3.TPUEmbeddingV2)
    features = list(zip(view_of(plan).paths, tf.nest.flatten(configs), strict=True))
    stacking = tpu_embedding_v3._stack_tables_with_same_table_dim_and_optimizer(
        list({feature.table.name: feature.table for _, feature in features}.values()),
        features,
        plan.topology.num_cores,
        plan.topology.sparsecores_per_core,
        config,
    )
    vars(layer).update(
        {f"_{name}": value for name, value in vars(stacking).items()},
        _feature_config=configs,
        _flat_features=features,
        _num_sc_per_chip=plan.topology.sparsecores_per_core,
        _sparse_core_embedding_config=config,
        _table_to_max_ids_per_sparse_core=config.max_ids_per_table,
        _table_to_max_unique_ids_per_sparse_core=config.max_unique_ids_per_table,
    )
    return layer


def enqueuer(plan: Plan, config: Any, ids: Any) -> Callable[[], list[dict[str, Any]]]:
    """Returns a function that runs `TPUEmbeddingV2.enqueue`'s kernels for each of a host's cores.

    `ids` is the result of `to_ids`. It is cut up and made into tensors beforehand, so the function
    is the kernels alone.
    """
    layer, topology = embedding_without_tpu(plan, config), plan.topology
    shards = tpuinput.shard(ids, topology.cores_per_host)
    inputs, room = [], 1
    for shard in shards:
        leaves = view_of(plan).structure.match(shard, "the batch")
        inputs.append(
            [_tensors(spec, rows) for spec, rows in zip(view_of(plan).specs, leaves, strict=True)]
        )
        # The kernels take a buffer's size as ids a sample. This is the least that is sure to do.
        for name, samples in layer._table_to_sample_count.items():
            count = sum(
                int(rows.offsets[-1] - rows.offsets[0])
                for spec, rows in zip(view_of(plan).specs, leaves, strict=True)
                if layer._table_to_stacked_table_offset[spec.table.name][0] == name
            )
            gaps = 8 * min(count, topology.num_cores * topology.sparsecores_per_core**2)
            room = max(room, -(-(count + gaps) // samples))

    def run(inputs: Any) -> list[dict[str, Any]]:
        return [
            layer._preprocess_features(
                num_replicas_in_sync=topology.num_cores,
                max_ids_per_chip_per_sample=-(-room // 8) * 8,
                max_minibatches_per_sc=64,
                num_sc_per_chip=topology.sparsecores_per_core,
                num_sc_shards=topology.num_cores * topology.sparsecores_per_core,
                stacked_table_to_tables=layer._stacked_table_to_tables,
                table_to_stacked_table_offset=layer._table_to_stacked_table_offset,
                table_to_sample_count=layer._table_to_sample_count,
                feature_to_sample_offset=layer._feature_to_sample_offset,
                flat_features=layer._flat_features,
                flat_inputs=[ids for ids, _ in core],
                flat_weights=[weights for _, weights in core],
            )
            for core in inputs
        ]

    # Flat tensors keep the cost of a call small; arguments, so that nothing is folded away.
    flat = tf.nest.flatten(inputs, expand_composites=True)
    graph = tf.function(
        lambda flat: run(tf.nest.pack_sequence_as(inputs, flat, expand_composites=True)),
        autograph=False,
    ).get_concrete_function(flat)
    return lambda: graph(flat)


def _tensors(spec: tpuinput.FeatureSpec, rows: IdBatch) -> tuple[Any, Any]:
    offsets = rows.offsets - rows.offsets[0]
    used = slice(rows.offsets[0], rows.offsets[-1])
    if spec.sequence:  # One sample a position.
        filled = np.arange(spec.max_length) < np.diff(offsets)[:, None]
        offsets = np.append(0, np.cumsum(filled))
    ids, weights = (
        None if values is None else tf.RaggedTensor.from_row_splits(values[used], np.int32(offsets))
        for values in (rows.values, rows.weights)
    )
    return ids, weights


def _dataset(batch: Any) -> Any:
    def tensor(rows: Any, part: str) -> Any:
        return tf.RaggedTensor.from_row_splits(getattr(rows, part), rows.offsets)

    ragged = {path: rows for path, rows in batch.items() if isinstance(rows, IdBatch)}
    element = batch | {path: tensor(rows, "values") for path, rows in ragged.items()}
    if ragged:
        element = element, {path: tensor(rows, "weights") for path, rows in ragged.items()}
    return tf.data.Dataset.from_tensors(element).repeat()


def _packed_step(packing: Any, plan: Plan, dataset: Any) -> Callable[[], Any]:
    # Each step's elements are made and dropped inside TensorFlow; one number comes out.
    last = dataset.apply(packing).shard(
        plan.topology.cores_per_host, plan.topology.cores_per_host - 1
    )
    return iter(last.map(lambda element: tf.nest.flatten(element)[-1])).get_next


def _distributed(plan: Plan, dataset: Any) -> Any:
    """Returns the iterator that `distribute(plan=plan)` makes on one host, of however many."""
    cores = plan.topology.cores_per_host
    strategy = tf.distribute.MirroredStrategy([f"CPU:{core}" for core in range(cores)])
    (host,), spec = local_hosts(strategy), dataset.element_spec
    options = {"cleaned": False, "weighted": None, "masked": False, "agree": None}
    packing = IdsToBlocks.of(plan, spec, replicas=cores, cores_per_replica=1, **options)
    sizes = plan.per_core_batch_size, "error"
    layout = StepLayout(strategy, (host,), 1, True, Components.of(spec), *sizes, packing)
    return iter(pipelines._steps(layout, [pipelines._HostDataset(host, dataset)], 0))


def _viewed_step(plan: Plan, dataset: Any) -> Callable[[], Any]:
    """Returns a step that also cuts each block into what `dequeue` takes, as the layer does."""
    steps, form = _distributed(plan, dataset), planned.format_of(plan, 1, False)

    def step() -> Any:
        blocks = tf.nest.flatten(next(steps))[0]
        return list(map(form.for_dequeue, blocks.values))

    return tf.function(step, autograph=False).get_concrete_function()


def measure(plan: Plan, batch: Any, turns: int = 7, steps: int = 10) -> dict[str, float]:
    """Returns the milliseconds a host batch takes each way: the median turn of several steps."""
    packing, dataset = tpuinput.tf.pack(plan), _dataset(batch)
    calls = {
        "tensorflow": enqueuer(plan, packing.config, tpuinput.to_ids(plan.features, batch)),
        "distribute": _distributed(plan, dataset).get_next,
        "with views": _viewed_step(plan, dataset),
        "tf.pack": _packed_step(packing, plan, dataset),
    }
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(turns):
        for name, call in calls.items():
            for _ in range(_AHEAD):
                call()
            start = time.perf_counter()
            for _ in range(steps):
                call()
            seconds[name].append((time.perf_counter() - start) / steps)
            time.sleep(_AHEAD * seconds[name][-1])
    return {name: 1e3 * statistics.median(times) for name, times in seconds.items()}


def main(names: list[str]) -> None:
    from workloads import MAIN, VARIED  # Not above: the tests import this file from elsewhere.

    if not available():
        sys.exit("This TensorFlow has no SparseCore kernels. See the top of this file.")
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 4)
    for name in names or MAIN:
        workload = (MAIN | VARIED)[name]()
        print(json.dumps({"workload": name, **measure(workload.plan, workload.batch)}), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
