"""`tpuinput.tf.pack`: against `pack`, `TPUEmbeddingV2`'s own methods, and TensorFlow's kernels."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.tpu import tpu_embedding_v3

import tpuinput
import tpuinput.tf
from benchmarks.tf_kernels import embedding_without_tpu
from tests import tf_devices
from tests.libtpu_envs import ROOT, run_offline
from tests.pack.jobs import random_job, tables_for
from tests.tf.sparsecore.jobs import job_and_dataset
from tpuinput import (
    BatchError,
    FeatureSpec,
    Limits,
    Plan,
    ShapeError,
    SpecError,
    TableSpec,
    Topology,
)

PLAN = Plan(
    {"item": FeatureSpec(TableSpec("items", 100, 8))},
    Topology(1, 2, 2),
    global_batch_size=4,
    limits={"items": Limits(8, 8)},
    layout="contiguous",
)
IDS = np.array([[1, 2], [3, 3], [50, 7], [99, 0]])


def packed(element, plan=PLAN, **options):
    return list(tf.data.Dataset.from_tensors(element).apply(tpuinput.tf.pack(plan, **options)))


def assert_holds(replicas, expected):
    """Compares each replica's buffers with a `Packed`."""
    for core, replica in enumerate(replicas):
        assert replica.keys() == expected.buffers.keys()
        for name, (csr, pointers, entries) in replica.items():
            arrays = expected.buffers[name]
            assert csr.num_minibatches_per_physical_sparse_core == expected.num_minibatches
            assert pointers == arrays.row_pointers.shape[1] // 64 * expected.num_minibatches
            assert entries == -(-arrays.row_pointers[core, pointers - 1] // 8) * 8
            np.testing.assert_array_equal(csr.row_pointers, arrays.row_pointers[core])
            gains = np.nan_to_num(arrays.gains, nan=2147483648.0)
            for found, part in zip(
                csr[1:4], (arrays.sample_ids, arrays.embedding_ids, gains), strict=True
            ):
                np.testing.assert_array_equal(found[:entries], part[core, :entries])
    assert len(replicas) == len(arrays.gains)


def activations(layer, plan, buffers, tables):
    """Multiplies one replica's buffers out, by the layer's own layouts, and has it unstack them."""
    c, shards = plan.topology.sparsecores_per_core, layer._num_sc_per_chip * plan.topology.num_cores
    stacked = {}
    for name, (csr, pointers, _) in buffers.items():
        layouts = [table.layout for table in layer._stacked_table_to_tables[name]]
        result = np.zeros((c, csr.sample_count // c, layouts[0].unsharded_padded_shape[1]))
        samples, rows, gains = (part.numpy().tolist() for part in csr[1:4])
        start = 0
        for index, end in enumerate(csr.row_pointers.numpy()[:pointers].tolist()):
            for at in range(start, end):
                layout = [x for x in layouts if x.sparse_core_shard_row_offset <= rows[at]][-1]
                owner = (index % max(8, shards) - layout.sparse_core_shard_rotation) % shards
                row = (rows[at] - layout.sparse_core_shard_row_offset) * shards + owner
                vector = tables[layout.table_name][row]
                result[index * c // int(pointers), samples[at], : len(vector)] += gains[at] * vector
            start = -(-end // 8) * 8
        stacked[name] = tf.constant(result.reshape(-1, result.shape[-1]))
    return layer._unstack_activations(stacked)


@pytest.mark.parametrize("seed", range(12))
def test_tpu_embedding_v2_reads_the_right_vectors(seed):
    plan, rows, weights, dataset = job_and_dataset(seed)
    packing, tables = tpuinput.tf.pack(plan), tables_for(random_job(seed))
    layer = embedding_without_tpu(plan, packing.config)
    replicas = [activations(layer, plan, e["features"], tables) for e in dataset.apply(packing)]
    in_numpy = tpuinput.pack(plan, rows, weights=weights)
    for path, expected in tpuinput.lookup(plan, in_numpy, tables).items():
        found = np.concatenate([replica[path] for replica in replicas])
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-6)


def test_dequeue_takes_them_from_a_distributed_dataset(monkeypatch):
    packing, strategy = tpuinput.tf.pack(PLAN), tf_devices.mirrored(2)
    dataset = tf.data.Dataset.from_tensors(({"item": IDS}, tf.range(4))).repeat(3).apply(packing)
    assert all(spec.shape.is_fully_defined() for spec in tf.nest.flatten(dataset.element_spec))
    assert dataset.cardinality() == 6
    steps = list(strategy.distribute_datasets_from_function(lambda _: dataset))
    replicas = strategy.experimental_local_results(steps[-1])
    assert len(steps) == 3 and [labels.numpy().tolist() for _, labels in replicas] == [
        [0, 1],
        [2, 3],
    ]
    assert_holds([buffers for buffers, _ in replicas], tpuinput.pack(PLAN, {"item": IDS}))

    # With no TPU its ops cannot run, but they can be traced, which checks names, types and shapes.
    layer = embedding_without_tpu(PLAN, packing.config)
    variables = {"items": {"parameters": tf.zeros([64, 8])}}
    vars(layer).update(_pipelining=False, _built=True, _variables=variables)
    monkeypatch.setattr(
        tpu_embedding_v3.tpu_replication, "outside_compilation", lambda call, **given: call(**given)
    )
    step = tf.function(lambda buffers: layer.dequeue(buffers)[0], autograph=False)
    assert step.get_concrete_function(dataset.element_spec[0]).output_shapes == {"item": [2, 8]}


def test_stacks_are_tensorflows():
    combiners = {"z": "sum", "y": "sum", "x": "mean"}
    features = [FeatureSpec(TableSpec(name, 100, 8, how)) for name, how in combiners.items()]

    def config(stacking, limits):
        plan = Plan(features, PLAN.topology, global_batch_size=4, stacking=stacking, limits=limits)
        found = tpuinput.tf.pack(plan).config
        return found.disable_table_stacking, found.max_ids_per_table, found.max_unique_ids_per_table

    two = {"z_y": Limits(20, 10), "x": Limits(4, 3)}
    assert config("auto", two) == (False, {"x_y_z": 24}, {"x_y_z": 13})
    assert config({"z_y": ["z", "y"]}, two) == (False, {"y_z": 20, "x": 4}, {"y_z": 10, "x": 3})
    assert config(None, dict.fromkeys("xyz", Limits(4, 3)))[:2] == (True, dict.fromkeys("xyz", 4))
    features.append(FeatureSpec(TableSpec("y_z", 100, 8)))
    with pytest.raises(SpecError, match='two would be "y_z"'):
        config({"z_y": ["z", "y"]}, two | {"y_z": Limits(4, 3)})


@pytest.mark.parametrize("form", [tf.constant, tf.RaggedTensor.from_tensor, tf.sparse.from_dense])
def test_forms_and_weights(form):
    ids, weights = {"item": IDS % 99 + 1}, {"item": np.float32(IDS + 1)}
    element = tuple({"item": form(part["item"])} for part in (ids, weights))
    for options in ({}, {"dropped": {}}):  # In the op, and in Python.
        assert_holds(packed(element, **options), tpuinput.pack(PLAN, ids, weights=weights))


def test_the_rest_of_the_element_is_cut_into_rows():
    words = tf.ragged.constant([["a"], [], ["b", "c"], ["d"]])
    element = {
        "features": {"item": IDS},
        "rest": (words, tf.sparse.from_dense(IDS), None),
        "label": np.array([True, False, False, True]),
    }
    replicas = packed(element)
    assert_holds([r["features"] for r in replicas], tpuinput.pack(PLAN, {"item": IDS}))
    last = replicas[1]
    assert last["rest"][0].to_list() == [[b"b", b"c"], [b"d"]] and last["rest"][2] is None
    np.testing.assert_array_equal(tf.sparse.to_dense(last["rest"][1]), IDS[2:])
    assert last["label"].numpy().tolist() == [False, True]


def test_padded_rows_give_no_ids():
    mask = np.array([True, True, True, False])
    expected = tpuinput.pack(PLAN, {"item": IDS}, mask=mask)
    rows = tf.data.Dataset.from_tensor_slices({"item": IDS[:3]})
    padded = tpuinput.tf.batch(rows, 4, remainder="pad")
    in_python = padded.apply(tpuinput.tf.pack(PLAN, masked=True, dropped={}))
    assert_holds([buffers for buffers, _ in in_python], expected)
    buffers, masks = zip(*padded.apply(tpuinput.tf.pack(PLAN, masked=True)), strict=True)
    assert_holds(buffers, expected)
    np.testing.assert_array_equal(np.concatenate(masks), mask)
    assert_holds(
        [r["features"] for r in packed({"features": {"item": IDS}, "mask": mask})], expected
    )


def test_the_elements_of_read_dataset(data_dir):
    config = tpuinput.load_config(ROOT / "configs" / "criteo_small.toml")
    plan = config.plan(topology=PLAN.topology, global_batch_size=64)
    source = {"files": [data_dir / "criteo.tsv"], "per_host_batch_size": 64}
    batches = list(tpuinput.read(config, **source))
    plan = tpuinput.fit_limits(
        dataclasses.replace(plan, stacking=None, layout="contiguous"), batches
    )
    replicas = list(tpuinput.tf.read_dataset(config, **source).apply(tpuinput.tf.pack(plan)))[-2:]
    last = batches[-1]
    expected = tpuinput.pack(plan, last["features"], mask=last["mask"])
    assert_holds([replica["features"] for replica in replicas], expected)
    np.testing.assert_array_equal(np.concatenate([r["dense"] for r in replicas]), last["dense"])


def test_splitting_agreeing_and_dropping():
    ids = {"item": np.arange(100).reshape(4, 25)}
    plan = dataclasses.replace(PLAN, limits={"items": Limits(4, 4)}, on_overflow="split")
    expected = tpuinput.pack(plan, ids)
    assert expected.num_minibatches > 1
    assert_holds(packed(ids, plan), expected)

    hosts = dataclasses.replace(plan, topology=Topology(2, 2, 2), global_batch_size=8)
    with pytest.raises(SpecError, match=r"agree=tpuinput\.tf\.agree"):
        tpuinput.tf.pack(hosts)
    calls = []
    replicas = packed(ids, hosts, agree=lambda array: calls.append(array) or array)
    assert_holds(replicas, tpuinput.pack(hosts, ids, agree=lambda array: array))
    assert calls

    plan, dropped = dataclasses.replace(plan, on_overflow="drop"), {"items": 1}
    assert_holds(packed(ids, plan, dropped=dropped), tpuinput.pack(plan, ids))
    assert dropped == {"items": 1 + 100 - 4 * 4 * 4}


def test_after_a_tf_data_service():
    service = tf.data.experimental.service
    dispatcher = service.DispatchServer()
    worker = service.WorkerServer(service.WorkerConfig(dispatcher.target.split("://")[1]))
    served = tf.data.Dataset.from_tensors({"item": IDS}).apply(tpuinput.tf.clean(PLAN.features))
    served = served.apply(service.distribute("parallel_epochs", dispatcher.target))
    assert_holds(list(served.apply(tpuinput.tf.pack(PLAN))), tpuinput.pack(PLAN, {"item": IDS}))
    del worker


@pytest.mark.parametrize(
    ("element", "options", "error", "message"),
    [
        ({"item": IDS[:2]}, {}, ShapeError, "has 2 rows, but pack takes a whole host's batch"),
        (({"item": IDS}, [1, 2]), {}, ShapeError, '"1" has 2 rows'),
        (({"item": IDS}, 1), {}, ShapeError, "no batch dimension"),
        ({"item": IDS * 1.0}, {}, BatchError, "must be integers"),
        (({"item": IDS}, {"item": IDS.astype(str)}), {"weighted": True}, BatchError, "real num"),
        ({"items": IDS}, {}, ShapeError, '"item" is missing'),
        ({"item": IDS, "age": IDS}, {}, ShapeError, '"age" is in the ids'),
        ({"item": IDS}, {"masked": True}, ShapeError, "masked=True needs"),
        ({"item": IDS + 1}, {}, tf.errors.InvalidArgumentError, 'feature "item", row 3: id 100'),
        (
            {"item": np.tile(np.arange(0, 100, 4), (4, 1))},
            {},
            tf.errors.InvalidArgumentError,
            "CapacityError: .* max_ids_per_partition=25",
        ),
    ],
)
def test_bad_elements(element, options, error, message):
    with pytest.raises(error, match=message):
        packed(element, **options)


def test_rows_that_show_only_when_read():
    short = tf.data.Dataset.from_tensor_slices({"item": IDS[:3]}).batch(4)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r'has 3 rows.*remainder="pad"'):
        list(short.apply(tpuinput.tf.pack(PLAN)))
    uneven = tf.data.Dataset.zip(
        tf.data.Dataset.from_tensors({"item": IDS}), tf.data.Dataset.range(6).batch(8)
    )
    with pytest.raises(tf.errors.InvalidArgumentError, match="`1` has 6 rows"):
        list(uneven.apply(tpuinput.tf.pack(PLAN)))


@pytest.mark.large
def test_equals_tensorflows_own_kernels(tmp_path):
    done = run_offline("tensorflow-tpu", tmp_path, "-m", "tests.tf.sparsecore.jobs", "40")
    assert done.returncode == 0, done.stderr[-4000:]
    jobs, stacked = map(int, done.stdout.split())
    assert jobs == 40 and stacked >= 5
