"""One of two workers on loopback. It runs each job in turn, and writes what came of it as JSON.

Usage: python -m tests.tf.distribute.hosts FOLDER, with TF_CONFIG set.
"""

import functools
import json
import sys
import threading
from pathlib import Path

import numpy as np
import tensorflow as tf

import tpuinput
import tpuinput.tf
from tests.order.logs import write_rows
from tests.samples import one_feature
from tests.tf.samples import dense_rows, rows, shards_of
from tpuinput.keras._shared.tf_blocks import lookup_blocks
from tpuinput.tf._sparsecore import planned

tf.debugging.disable_traceback_filtering()  # It wraps every op's call.
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)


def make_strategy():
    """Returns a multi-worker strategy with two replicas a host."""
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    # On CPUs it has no public way to more than one replica a worker.
    extended, resolver = strategy.extended, strategy.cluster_resolver
    devices = [f"/job:worker/task:{resolver.task_id}/device:CPU:{n}" for n in range(2)]
    extended._initialize_local_devices = lambda *_: (devices, "CPU")
    extended._initialize_multi_worker(resolver)
    return strategy


STRATEGY = make_strategy()
HOST = STRATEGY.cluster_resolver.task_id
FOLDER = Path(sys.argv[1])

Dataset = tf.data.Dataset
JOBS = {}


def job(function):
    JOBS[function.__name__] = function
    return function


def distribute(dataset, remainder="error"):
    return tpuinput.tf.distribute(dataset, STRATEGY, global_batch_size=8, remainder=remainder)


def read(steps):
    """Returns the rows of each step."""
    return [sum(shards_of(STRATEGY, step, 2), []) for step in steps]  # noqa: RUF017


def plain(steps):
    return [tf.concat(step.values, 0).numpy().tolist() for step in steps]


@functools.cache
def traced_shares(remainder):
    """Returns steps of as many rows on this host as a variable says, and the variable."""
    count = tf.Variable(0, dtype=tf.int64)

    def host_batches(context):
        start = 1 + 100 * context.input_pipeline_id
        return Dataset.range(1).flat_map(lambda _: dense_rows(count, start)).batch(4)

    return distribute(host_batches, remainder), count


def shares(*counts, remainder="error"):
    """Returns steps of `counts[n]` rows on host n, from 100 * n + 1 on."""
    steps, count = traced_shares(remainder)
    count.assign(counts[HOST])
    return steps


@job
def topology():
    return list(vars(tpuinput.tf.topology_of(STRATEGY)).values())


@job
def static_shapes():
    steps = distribute(rows(20).batch(8, drop_remainder=True))
    return tpuinput.tf.batch_dimension(steps), steps.cardinality, read(steps)


@job
def seeded_shuffle():
    steps = distribute(dense_rows(19).shuffle(19, seed=5).batch(8), "pad")
    return [read(steps), read(steps)]


@job
def unseeded_shuffle():
    return plain(distribute(Dataset.range(64).shuffle(64).batch(8)))


@job
def different_lengths():
    return plain(distribute(Dataset.range(8 + 8 * HOST).batch(8), "drop"))


@job
def unequal_pad():
    def host_batches(context):
        host = context.input_pipeline_id
        return rows(10, start=1 + 100 * host).take([3, 10][host]).batch(4)

    return read(distribute(host_batches, "pad"))


@job
def unequal_drop():
    return read(shares(7, 12, remainder="drop"))


@job
def unequal_error():
    return plain(shares(4, 8))


@job
def short_error():
    return plain(shares(8, 7))


@job
def no_data_drop():
    return plain(shares(8, 0, remainder="drop"))


@job
def no_data_at_all():
    return plain(shares(0, 0))


@job
def fewer_files_than_hosts():
    path = FOLDER / f"copy_{HOST}.txt"
    path.write_text("a\nb\nc\nd\ne\n")

    def host_batches(context):
        files = Dataset.from_tensor_slices([str(path)])
        files = files.shard(context.num_input_pipelines, context.input_pipeline_id)
        return tf.data.TextLineDataset(files).batch(4)

    steps = [
        [tf.concat(part.values, 0) for part in step] for step in distribute(host_batches, "pad")
    ]
    return [[line.decode() for line in lines[mask].numpy()] for lines, mask in steps]


def shuffled_then_sharded(seed):
    return lambda c: Dataset.range(16).shuffle(16, seed).shard(2, c.input_pipeline_id).batch(4)


@job
def shard_of_unseeded_shuffle():
    return plain(distribute(shuffled_then_sharded(None)))


@job
def shard_of_different_shuffles():
    return plain(distribute(shuffled_then_sharded(HOST + 1)))


@job
def shard_of_one_shuffle():
    return plain(distribute(shuffled_then_sharded(7)))


@job
def shuffle_of_shard():
    return plain(
        distribute(lambda c: Dataset.range(16).shard(2, c.input_pipeline_id).shuffle(8).batch(4))
    )


@job
def not_sharded():
    return plain(distribute(lambda _: Dataset.range(16).batch(4)))


@job
def in_tf_function():
    def total_of(step):
        shares = STRATEGY.run(lambda ids, _: tf.reduce_sum(tf.ensure_shape(ids, [2])), step)
        return STRATEGY.reduce("SUM", shares, axis=None)

    @tf.function
    def loop(steps):
        total = tf.constant(0, tf.int64)
        for step in steps:
            total += total_of(step)
        return total

    steps = shares(3, 10, remainder="pad")
    one_step, iterator, totals = tf.function(lambda it: total_of(next(it))), iter(steps), []
    try:
        while True:
            totals.append(int(one_step(iterator)))
    except tf.errors.OutOfRangeError:
        return totals, int(loop(steps))


@job
def resume():
    def host_batches(context):  # A pipeline that reads a variable cannot be checkpointed.
        host = context.input_pipeline_id
        return dense_rows([6, 15][host], start=1 + 100 * host).batch(4)

    steps = distribute(host_batches, "pad")
    first, second, stranger = iter(steps), iter(steps), iter(steps)
    before = read([next(first)])
    tf.train.Checkpoint(input=first).write(FOLDER / f"input_{HOST}")
    tf.train.Checkpoint(input=second).read(FOLDER / f"input_{HOST}").assert_consumed()
    result = {"checkpoint": before + read(second), "skip": before + read(steps.skip(1))}
    tf.train.Checkpoint(input=stranger).read(FOLDER / "input_0").expect_partial()
    return result | {"chiefs_checkpoint": outcome(lambda: read(stranger))}


@job
def agree():
    maximum, results = tpuinput.tf.agree(STRATEGY, timeout=200), []

    def call():
        for values in ([HOST, -HOST, 5], [], [2**31 - 1 - HOST], [1, 2, 3 + HOST]):
            results.append(maximum(np.array(values, np.int32)).tolist())

    # The hosts reach the two threads' collectives in opposite orders.
    thread = threading.Thread(target=call)
    steps = iter(shares(4, 4))
    if HOST:
        thread.start()
    next(steps)
    if not HOST:
        thread.start()
    thread.join()
    return results, outcome(lambda: maximum(np.zeros(1 + HOST, np.int32)))


@job
def split():
    features = {"item": tpuinput.FeatureSpec(tpuinput.TableSpec("items", 4096, 8, "sum"))}
    plan = tpuinput.Plan(
        features,
        tpuinput.Topology(2, 2, 2),
        global_batch_size=16,
        limits={"items": tpuinput.Limits(16, 16)},
        on_overflow="split",
        layout="contiguous",
    )
    table = np.random.default_rng(0).normal(size=(4096, 8)).astype(np.float32)
    maximum, results = tpuinput.tf.agree(STRATEGY, timeout=200), []
    for widths in [(2, 2), (2, 200), (250, 100)]:
        ids = np.random.default_rng(HOST).integers(0, 4096, (8, widths[HOST]))
        packed = tpuinput.pack(plan, {"item": ids}, agree=maximum)
        vectors = tpuinput.lookup(plan, packed, {"items": table})["item"]
        results.append(
            {
                "alone": tpuinput.pack(plan, {"item": ids}, agree=np.copy).num_minibatches,
                "together": packed.num_minibatches,
                "error": float(np.abs(vectors - table[ids].sum(1)).max()),
            }
        )
    return results


@job
def packed():
    """The largest error of each step's vectors, and its minibatches, from either kind of input."""
    spec = tpuinput.FeatureSpec(tpuinput.TableSpec("items", 4096, 8, "sum"))
    options = {"limits": {"items": tpuinput.Limits(16, 16)}, "layout": "contiguous"}
    plan = tpuinput.Plan(
        spec, tpuinput.Topology(2, 2, 2), global_batch_size=16, on_overflow="split", **options
    )
    random, form = np.random.default_rng(0), planned.format_of(plan, 1, False)
    table = random.normal(size=(4096, 8)).astype(np.float32)
    ids = [random.integers(0, 4096, 200 if 8 <= row < 16 else 2) for row in range(27)]
    sums = np.array([table[row].sum(0) for row in ids])
    every = Dataset.from_tensor_slices({"features": tf.ragged.constant(ids), "sum": sums})
    results = []
    for dataset in (
        every.batch(16),
        lambda context: every.batch(8).shard(2, context.input_pipeline_id),
    ):
        steps = tpuinput.tf.distribute(
            dataset, STRATEGY, global_batch_size=16, remainder="pad", plan=plan
        )
        for batch, _ in steps:
            for shard in STRATEGY.experimental_local_results(batch):
                (blocks,) = shard["features"].values()
                (vectors,) = lookup_blocks(form, blocks, {"items": table})
                results.append([float(np.abs(vectors - shard["sum"]).max()), int(blocks[0, 0])])
    return results


def reads_share(seed=0, peeks=False):
    """Returns a function that reads this host's share of 21 rows."""
    (folder := FOLDER / f"rows_{HOST}").mkdir(exist_ok=True)
    config, path = one_feature(folder), write_rows(folder / "a.tfrecord", range(21))

    def host_batches(context):
        options = {"num_hosts": 2, "host_index": context.input_pipeline_id, "shuffle": True}
        batches = tpuinput.tf.read_dataset(
            config, path, per_host_batch_size=4, seed=seed, **options
        )
        if peeks:
            next(iter(batches))
        return batches.map(lambda batch: batch["features"]["x"].to_tensor(-1, shape=[4, 1])[:, 0])

    return host_batches


@job
def passes():
    steps = distribute(reads_share())
    return steps.cardinality, plain(steps), plain(steps)


@job
def restored_passes():
    first, second = (iter(distribute(lambda c: reads_share()(c).repeat(3))) for _ in range(2))
    plain(next(first) for _ in range(5))
    tf.train.Checkpoint(input=first).write(FOLDER / f"passes_{HOST}")
    tf.train.Checkpoint(input=second).read(FOLDER / f"passes_{HOST}")
    return plain(first), plain(second)


@job
def one_host_peeks():
    return plain(distribute(reads_share(peeks=HOST == 0)))


@job
def different_seeds():
    return plain(distribute(reads_share(seed=HOST)))


@job
def counted_shares():
    def uneven(context):
        return dense_rows([4, 12][context.input_pipeline_id]).batch(4, drop_remainder=True)

    def half_known(context):
        return uneven(context).filter(lambda _: True) if HOST else uneven(context)

    counts = [distribute(uneven, remainder).cardinality for remainder in ("pad", "drop", "error")]
    return [*counts, distribute(half_known, "pad").cardinality]


def outcome(function):
    try:
        return function()
    except (tpuinput.Error, tf.errors.InvalidArgumentError) as error:
        return f"{type(error).__name__}: {error}"


if __name__ == "__main__":
    outcomes = {name: outcome(function) for name, function in JOBS.items()}
    (FOLDER / f"host_{HOST}.json").write_text(json.dumps(outcomes))
    STRATEGY.reduce("SUM", tf.constant(0), axis=None)  # Neither may leave while the other works.
