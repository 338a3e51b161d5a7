"""The native op: its errors, and the places that it can run where Python cannot."""

import dataclasses
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorflow.core.protobuf.tpu.topology_pb2 import TPUHardwareFeature

import tpuinput
import tpuinput.tf
from tests.conftest import ROOT
from tests.tf.distribute.test_hosts import free_addresses
from tests.tf.read.test_dataset import ops_of
from tests.tf.samples import fake_tpu
from tests.tf.sparsecore.test_packing import IDS, PLAN, assert_holds, packed
from tpuinput import FeatureSpec, Limits, Plan, TableSpec, Topology
from tpuinput.tf._sparsecore import planned
from tpuinput.tf._sparsecore.loading import pack_op
from tpuinput.tf._sparsecore.writer import BlockWriter

# Importing tpuinput.tf is all that a worker needs.
WORKERS = """
import sys, tensorflow as tf, tpuinput.tf
dispatcher, *addresses = sys.argv[1:]
service = tf.data.experimental.service
servers = [tf.distribute.Server({"worker": addresses}, "worker", task) for task in range(2)]
servers.append(service.WorkerServer(service.WorkerConfig(dispatcher)))
sys.stdin.read()
"""


@pytest.fixture(scope="module")
def workers():
    """One other process, with a tf.data service's worker and the two tasks of a cluster."""
    dispatcher, addresses = tf.data.experimental.service.DispatchServer(), free_addresses(2)
    command = [sys.executable, "-c", WORKERS, dispatcher.target.split("://")[1], *addresses]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as process:
        yield dispatcher, addresses
        process.kill()


def shifted(count):
    return tf.data.Dataset.range(count).map(lambda step: {"item": (IDS + step) % 100})


def test_only_agree_and_dropped_call_python():
    def calls_python(**options):
        ops = ops_of(shifted(1).apply(tpuinput.tf.pack(PLAN, **options)))
        assert ("TpuinputPack" in ops) != any("PyFunc" in op for op in ops)
        return "TpuinputPack" not in ops

    assert [calls_python(), calls_python(dropped={}), calls_python(agree=np.copy)] == [
        False,
        True,
        True,
    ]


@settings(max_examples=30)
@given(
    st.lists(
        st.lists(st.sampled_from([0, 1, 4, 8, 9, 10, 77, -1, -2]), max_size=5),
        min_size=4,
        max_size=4,
    ),
    st.sampled_from([1.0, 1.0, 1.0, float("nan"), float("-inf")]),
    st.sampled_from(["error", "drop", "mod"]),
    st.sampled_from([None, 3]),
    st.lists(st.booleans(), min_size=4, max_size=4),
)
def test_it_packs_and_refuses_as_pack_does_in_the_same_words(
    rows, weight, on_invalid, length, mask
):
    spec = FeatureSpec(
        TableSpec("t", 10, 8), padding_id=-1, on_invalid=on_invalid, max_length=length
    )
    limits = {spec.table.name: Limits(2, 2, 64)}
    plan = Plan(
        {"it's": spec}, PLAN.topology, global_batch_size=4, limits=limits, layout="contiguous"
    )
    weights = [[weight if value == 8 else 2.0 for value in row] for row in rows]
    pair = tuple(
        {"it's": tf.ragged.constant(part, kind, 1)}
        for part, kind in ((rows, tf.int64), (weights, tf.float32))
    )
    element = {"features": pair, "mask": mask}
    try:
        expected = tpuinput.pack(
            plan, {"it's": rows}, weights={"it's": weights}, mask=np.array(mask)
        )
    except tpuinput.Error as error:
        with pytest.raises(tf.errors.InvalidArgumentError) as caught:
            packed(element, plan)
        assert f"tpuinput.{type(error).__name__}: {error}" in caught.value.message
    else:
        assert_holds([replica["features"] for replica in packed(element, plan)], expected)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.uint32, np.uint64])
def test_every_integer_type(dtype):
    assert_holds(packed({"item": IDS.astype(dtype)}), tpuinput.pack(PLAN, {"item": IDS}))
    largest = np.iinfo(dtype).max
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"row 0: id {largest} is outside"):
        packed({"item": np.full(4, largest, dtype)})


def test_row_splits_that_lie_are_refused():
    # tf.data checks the splits of what a dataset gives, so these are made on the way to the op.
    writer = BlockWriter(planned.format_of(PLAN, 2, False))
    lying = tf.RaggedTensor.from_row_splits([1, 2, 3], [0, 2, 1, 9, 3], validate=False)
    with pytest.raises(tf.errors.InvalidArgumentError, match='"item", row 1: its row splits'):
        writer([lying], [None], None, {})


def test_a_huge_buffer_is_an_error_and_no_abort():
    plan = Plan(
        PLAN.features,
        Topology(1, 1024, 2),
        global_batch_size=2048,
        limits={"items": Limits(8, 8, 2**28)},
    )
    dataset = tf.data.Dataset.from_tensors({"item": np.zeros(2048, int)})
    with pytest.raises(tf.errors.ResourceExhaustedError, match="not enough memory"):
        list(tpuinput.tf.distribute(dataset, None, global_batch_size=2048, plan=plan))


@pytest.mark.parametrize("setup", [[], [2], [1, 1, 1, 1, 1, 0, 2**40]])
def test_a_graph_of_another_release_is_refused(setup):
    options = {"sentences": [], "max_minibatches": 1, "split": 0, "num_threads": 0}
    with pytest.raises(tf.errors.InvalidArgumentError, match="not made by this release"):
        pack_op(tensors=[tf.constant([1])], setup=setup, places=[0, -1, -1, -1], **options)


@pytest.mark.parametrize("how", ["pack", "distribute"])
def test_an_iterator_is_checkpointed(tmp_path, how):
    def start():
        if how == "pack":
            return iter(shifted(5).apply(tpuinput.tf.pack(PLAN)))
        return iter(tpuinput.tf.distribute(shifted(5), None, global_batch_size=4, plan=PLAN))

    first, second = start(), start()
    for _ in range(3):
        next(first)
    path = tf.train.Checkpoint(position=first).write(str(tmp_path / "position"))
    tf.train.Checkpoint(position=second).read(path).assert_consumed()
    rest = [[part.numpy() for part in tf.nest.flatten(list(one))] for one in (first, second)]
    assert rest[0]
    np.testing.assert_equal(*rest)


def test_a_tf_data_service_worker_in_another_process_packs(workers):
    dispatcher, _ = workers
    on_workers = tf.data.experimental.service.distribute("parallel_epochs", dispatcher.target)
    served = list(shifted(2).apply(tpuinput.tf.pack(PLAN)).apply(on_workers))
    assert_holds(served[2:], tpuinput.pack(PLAN, {"item": (IDS + 1) % 100}))


def drive(addresses):
    plan = dataclasses.replace(PLAN, topology=Topology(2, 2, 2), global_batch_size=8)
    tf.config.experimental_connect_to_cluster(tf.train.ClusterSpec({"worker": addresses}))
    hosts = [f"/job:worker/replica:0/task:{task}" for task in range(2)]
    strategy = fake_tpu(
        hosts,
        cores=2,
        hardware=TPUHardwareFeature(embedding_feature="V2", num_embedding_devices_per_chip=2),
    )

    def of_host(context):
        return shifted(3).shard(2, context.input_pipeline_id)

    steps = tpuinput.tf.distribute(
        of_host, strategy, global_batch_size=8, remainder="pad", plan=plan
    )
    seen = []
    for batch, _ in steps:
        (blocks,) = batch["item"].values()
        tasks = [tf.DeviceSpec.from_string(one.backing_device).task for one in blocks.values]
        seen.append([tasks, [one.numpy()[0].tolist() for one in blocks.values]])
    print(json.dumps(seen), flush=True)
    os._exit(0)  # On its way out, TensorFlow would wait for the workers.


def test_remote_workers_that_one_client_drives_pack_their_own_rows(workers):
    _, addresses = workers
    command = [sys.executable, "-c", f"from {__name__} import drive; drive({addresses})"]
    child = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=400)
    assert child.stdout, child.stderr[-3000:]
    plan = dataclasses.replace(PLAN, topology=Topology(2, 2, 2), global_batch_size=8)
    form, steps = planned.format_of(plan, 2, False), json.loads(child.stdout)
    assert [tasks for tasks, _ in steps] == [[0, 0, 1, 1]] * 2
    hosts = [blocks[start : start + 2] for _, blocks in steps for start in (0, 2)]
    for shift, blocks in enumerate(hosts):
        mask = np.full(4, shift < 3)  # The second host has no second batch.
        expected = form.blocks_of(tpuinput.pack(plan, {"item": (IDS + shift) % 100}, mask=mask))
        for ours, theirs in zip(blocks, expected, strict=True):
            part, used = form.parts[0], theirs[1]
            assert ours[: part.starts[1] + used] == theirs[: part.starts[1] + used].tolist()
