"""The drop-in against the functions it replaces."""

import collections
import inspect
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from flax.core import FrozenDict
from jax_tpu_embedding.sparsecore.lib.nn import embedding
from jax_tpu_embedding.sparsecore.utils import utils

import tpuinput.jax as ours
from tests.jax.peer import (
    PeerJob,
    assert_same_input,
    assert_same_stats,
    entries,
    feature,
    random_peer_job,
    set_limits,
    table,
)
from tpuinput import BatchError, CapacityError, IdBatch, ShapeError, SpecError


def assert_same(job, run=PeerJob.run, **options):
    # Ours goes first: on a batch that does not fit, it raises where the peer would abort pytest.
    found, found_stats = run(job, ours, **options)
    expected, expected_stats = run(job, embedding, **options)
    assert_same_input(found, expected, job, options.get("enable_minibatching", False))
    assert_same_stats(found_stats, expected_stats)
    return found_stats


def small_job(ids=((1, 2), (3, 5)), weights=None, hosts=1, **options):
    specs = {"item": feature("item", table(**options), 2 * hosts)}
    embedding.prepare_feature_specs_for_training(specs, hosts, 2)
    weights = None if weights is None else {"item": np.array(weights)}
    return PeerJob(specs, {"item": np.array(ids)}, weights, (1, hosts), 2)


@pytest.mark.parametrize("suffix", ["", "_from_sparse_tensor"])
def test_signatures_are_the_peers(suffix):
    def signature(module):
        function = getattr(module, f"preprocess_sparse_dense_matmul_input{suffix}")
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    assert signature(ours) == signature(embedding)


@pytest.mark.parametrize("run", [PeerJob.run, PeerJob.run_sparse])
@pytest.mark.parametrize("contiguous", [False, True])
@pytest.mark.parametrize("drop", [False, True])
@pytest.mark.parametrize("seed", range(20))
def test_random_jobs(seed, drop, contiguous, run):
    job = random_peer_job(seed, one_host=contiguous)
    options = {"enable_minibatching": contiguous, "has_leading_dimension": seed % 2 == 1}
    if drop and contiguous:  # Passing the other limits would split the batch instead.
        set_limits(job.specs, suggested_coo_buffer_size_per_device=64)
    elif drop:
        set_limits(job.specs, max_ids_per_partition=2 + seed % 5, max_unique_ids_per_partition=2)
    assert_same(job, run, allow_id_dropping=drop, **options)


@pytest.mark.parametrize("seed", range(12))
def test_minibatches_hold_the_same_entries(seed):
    job = random_peer_job(seed, one_host=True)
    rng = np.random.default_rng(seed)
    job.weights = None
    for key, spec in job.specs.items():
        shape = (len(job.features[key]), 100)
        job.features[key] = rng.integers(
            spec.table_spec.vocabulary_size, size=shape, dtype=np.int32
        )
    set_limits(job.specs, max_unique_ids_per_partition=16)
    # Dropping keeps the peer from aborting, and the statistics show that it dropped nothing.
    expected, expected_stats = job.run(embedding, enable_minibatching=True, allow_id_dropping=True)
    found, stats = job.run(ours, enable_minibatching=True)
    assert_same_stats(stats, expected_stats)
    assert (found.num_minibatches > 1).all() == (expected.num_minibatches > 1).all()
    local, total = job.devices
    for name in found.lhs_gains:
        a, b = (entries(x, name, local, job.per_device, total) for x in (found, expected))
        assert a.keys() == b.keys()
        np.testing.assert_allclose([a[key][1] for key in b], [b[key][1] for key in b], rtol=1e-5)
        rows = {(asker, owner, a[asker, owner, row, s][0], row) for asker, owner, row, s in a}
        assert max(collections.Counter(key[:3] for key in rows).values()) <= 16


def test_minibatching_with_dropping_drops_only_what_no_split_can_fit():
    specs = [feature("item", table(limit=3), 16)]
    embedding.prepare_feature_specs_for_training(specs, 1, 2)
    job = PeerJob(specs, [np.zeros((16, 1), np.int32)], None, (1, 1), 2)
    options = {"enable_minibatching": True, "allow_id_dropping": True}
    assert_same_stats(job.run(ours, **options)[1], job.run(embedding, **options)[1])
    assert job.run(ours, **options)[1].id_drop_counters == {"items": 10}
    with pytest.raises(CapacityError, match="max_ids_per_partition=8"):
        job.run(ours, enable_minibatching=True)


def test_limits_updated_between_calls():
    job = random_peer_job(3)
    set_limits(job.specs, max_ids_per_partition=1, max_unique_ids_per_partition=1)
    stats = assert_same(job, allow_id_dropping=True)
    assert sum(stats.id_drop_counters.values()) > 0
    embedding.update_preprocessing_parameters(job.specs, stats, job.per_device)
    assert sum(assert_same(job).id_drop_counters.values()) == 0
    set_limits(job.specs, max_ids_per_partition=1, suggested_coo_buffer_size_per_device=None)
    with pytest.raises(CapacityError):
        job.run(ours)


def test_shapes_are_those_the_peer_predicts():
    job = random_peer_job(5)
    shapes = embedding.eval_preprocess_sparse_dense_matmul_input_shape(
        job.specs, *job.devices, num_sc_per_device=job.per_device
    )
    found, _ = job.run(ours)
    for part, expected in zip(*(x.sparse_dense_matmul_input for x in (found, shapes)), strict=True):
        assert {k: v.shape for k, v in part.items()} == {k: v.shape for k, v in expected.items()}


def test_nests_and_forms():
    job = small_job()
    expected, _ = job.run(embedding)
    spec, ids = job.specs["item"], job.features["item"]
    for specs, features in [
        (spec, ids),
        ([spec], (ids,)),
        (FrozenDict(item=spec), {"item": ids}),
        ({"a": [spec]}, {"a": [ids.tolist()]}),
        ([spec], [list(ids)]),
        ([spec], [IdBatch(ids.ravel(), [0, 2, 4])]),
        ([spec], [np.asfortranarray(ids, np.uint8)]),
    ]:
        found, _ = PeerJob(specs, features, None, (1, 1), 2).run(ours, sharding_strategy="mod")
        assert_same_input(found, expected, job)


def test_a_feature_added_to_a_prepared_table():
    job = small_job()
    job.specs = {"item": feature("eval_item", job.specs["item"].table_spec, 2)}
    assert_same(job)


def test_sparsecores_come_from_the_device(monkeypatch):
    job = small_job()
    job.per_device = None
    with pytest.raises(SpecError, match="Pass num_sc_per_device"):
        job.run(ours)
    monkeypatch.setitem(utils.NUM_SC_PER_DEVICE_MAP, "cpu", 2)
    assert_same_input(job.run(ours)[0], job.run(embedding)[0], small_job())


def test_threads_and_later_calls_leave_results_alone():
    jobs = [small_job([[k, k + 1], [k + 2, 0]]) for k in range(32)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda job: job.run(ours)[0], jobs))
    for job, found in zip(jobs, results, strict=True):
        assert_same_input(found, job.run(embedding)[0], job)


def test_mean_of_weights_that_sum_to_zero_is_zero():
    found, _ = small_job([[2, 4], [1, 3]], [[1, -1], [1, 1]], combiner="mean").run(ours)
    assert found.lhs_gains["items"][:2].tolist() == [0, 0]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"ids": [[1], [1000]]}, BatchError, 'feature "item", row 1: id 1000 .* 1001 rows'),
        ({"ids": [[-1], [0]]}, BatchError, "row 0: id -1 .* tpuinput.to_ids"),
        ({"ids": [[2**32 + 5], [0]]}, BatchError, "id 4294967301"),
        ({"ids": [[1.7], [0]]}, BatchError, "must be integers"),
        ({"weights": [[1.0], [1.0]]}, BatchError, "2 ids but 1 weights"),
        ({"weights": [[1, 1], [np.nan, 1]]}, BatchError, "row 1: weight nan"),
        ({"ids": [[1], [2], [3]]}, ShapeError, "has 3 rows, but needs 2"),
        ({"ids": [[[1]], [[2]]]}, ShapeError, "Flatten"),
        ({"limit": 1}, CapacityError, r"max_ids_per_partition=2 .*enable_minibatching=True"),
        (
            {"suggested_coo_buffer_size_per_device": 16},
            CapacityError,
            r"suggested_coo_buffer_size_per_device=32 .*update_preprocessing_parameters",
        ),
        ({"suggested_coo_buffer_size_per_device": 999}, SpecError, "Lower it to 256"),
        ({"limit": 0}, SpecError, 'stack "items": max_ids_per_partition must be at least 1'),
        ({"combiner": "avg"}, SpecError, "combiner"),
    ],
)
def test_raises_where_the_peer_aborts_or_says_nothing(options, error, message):
    with pytest.raises(error, match=message) as raised:
        small_job(**options).run(ours)
    text = str(raised.value)  # Our own settings are of use only through `from_feature_specs`.
    ours_named = any(word in text for word in ("on_overflow", "on_invalid", "fit_limits"))
    assert not ours_named or "from_feature_specs" in text


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"features": {"other": np.ones((2, 1), int)}}, ShapeError, r"features\['item'\] is miss"),
        ({"weights": {"item": np.ones((2, 2)), "x": 1}}, ShapeError, r"weights\['x'\] has no spec"),
        ({"specs": {"item": feature("item", table(), 2)}}, SpecError, "is not prepared"),
        ({"specs": {"item": "item"}}, SpecError, "must hold jax-tpu-embedding's FeatureSpec"),
        ({"specs": {}}, SpecError, "no features"),
        ({"devices": (0, 1)}, SpecError, "local_device_count must be at least 1"),
        ({"devices": ([1], 1)}, SpecError, "local_device_count must be an integer"),
        ({"devices": (2, 1)}, SpecError, "not a multiple"),
        ({"devices": (3, 3)}, SpecError, "power of two"),
        ({"devices": (2, 2)}, ShapeError, "nearest size that does is 4"),
        ({"per_device": 3}, SpecError, r"one of \[2, 4\]"),
    ],
)
def test_wrong_arguments(change, error, message):
    with pytest.raises(error, match=message):
        PeerJob(**vars(small_job()) | change).run(ours)


def test_wrong_options():
    with pytest.raises(SpecError, match='must be "MOD"'):
        small_job().run(ours, sharding_strategy="DIV")
    with pytest.raises(SpecError, match="on 2 hosts needs all_reduce_interface"):
        small_job(hosts=2).run(ours, enable_minibatching=True)
    with pytest.raises(SpecError, match="must come from"):
        small_job().run(ours, enable_minibatching=True, all_reduce_interface="localhost")


def test_specs_that_do_not_fit_together():
    specs = [feature(name, table(name, 10), 64) for name in "ab"]
    embedding.auto_stack_tables(specs, 1, 2)
    ids = np.zeros((64, 1), np.int32)
    with pytest.raises(SpecError, match=r'"b" starts at sample 64, but .* end at 0'):
        PeerJob(specs[1:], [ids], None, (1, 1), 2).run(ours)
    with pytest.raises(SpecError, match='"b" was not stacked for 32 SparseCores'):
        PeerJob(specs, [ids, ids], None, (16, 16), 2).run(ours)
    set_limits(specs[0], max_ids_per_partition=99)
    with pytest.raises(SpecError, match="hold different settings"):
        PeerJob(specs, [ids, ids], None, (1, 1), 2).run(ours)


def run_sparse(indices, values, shape=(2, 2)):
    return ours.preprocess_sparse_dense_matmul_input_from_sparse_tensor(
        [indices], [values], [shape], [small_job().specs["item"]], 1, 1, num_sc_per_device=2
    )[0]


def test_sparse_entries_in_any_order_or_none():
    job = small_job()
    found = run_sparse([[1, 1], [0, 0], [1, 0], [0, 1]], [5, 1, 3, 2])
    assert_same_input(found, job.run_sparse(embedding)[0], job)
    assert not run_sparse([], []).lhs_row_pointers["items"].any()
    assert run_sparse([[1, 0], [1, 1]], [2, 4]).lhs_row_pointers["items"][::8].tolist() == [0, 2]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([[2, 0]], [1]), BatchError, r"index \[2, 0\] is outside"),
        (([[0, 2]], [1]), BatchError, r"index \[0, 2\] is outside"),
        (([[-1, 0], [0, 0]], [1, 1]), BatchError, r"index \[-1, 0\] is outside"),
        (([[1, 0]], [1000]), BatchError, "row 1: id 1000"),
        (([[1, 0]], [1.5]), BatchError, "must be integers"),
        (([[0, 0]], [1, 2]), ShapeError, "one pair a value"),
        (([[0.5, 0]], [1]), ShapeError, "one pair a value"),
        (([[0, 0], [1]], [1, 2]), ShapeError, "must be arrays"),
        (([[0, 0]], [1], (2**40, 2)), ShapeError, "but needs 2"),
        (([[0, 0]], [1], (2,)), ShapeError, "two integers"),
    ],
)
def test_bad_sparse_input(arguments, error, message):
    with pytest.raises(error, match=message):
        run_sparse(*arguments)


@pytest.mark.parametrize("made", ["split", "copied", "reversed", "with a gap", "as a list"])
def test_large_arrays_of_rows_however_they_were_made(made):
    random, rows = np.random.default_rng(0), 8192
    cuts = np.cumsum(random.integers(80, size=rows))

    def column(values):
        parts = np.split(values, cuts[:-1])
        parts = [part.copy() for part in parts] if made == "copied" else parts
        parts = parts[::-1] if made == "reversed" else parts
        parts = [*parts[:9], parts[9][1:], *parts[10:]] if made == "with a gap" else parts
        return np.fromiter(parts, object)

    specs = {"item": feature("item", table(limit=2**17), rows)}
    embedding.prepare_feature_specs_for_training(specs, 1, 2)
    ids = column(random.integers(8, size=cuts[-1], dtype=np.int32))
    job = PeerJob(
        specs, {"item": ids}, {"item": column(1 + random.random(cuts[-1], np.float32))}, (1, 1), 2
    )
    expected, _ = job.run(embedding)
    if made == "as a list":
        job.features["item"] = list(ids)
    assert_same_input(job.run(ours)[0], expected, job, False)
