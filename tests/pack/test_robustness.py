"""Threads, forks, unusual memory and impossible sizes."""

import dataclasses
import functools
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.conftest import ROOT
from tests.pack import reference
from tests.pack.jobs import PATHS, assert_buffers, contents
from tpuinput import (
    BatchError,
    CapacityError,
    FeatureSpec,
    IdBatch,
    Limits,
    Plan,
    SpecError,
    TableSpec,
    Topology,
    fit_limits,
    pack,
)
from tpuinput._pack import kernel_caller
from tpuinput._pack.kernel_caller import KernelCaller

ROWS = 4096
SIZES = {"a": 40_000_000, "b": 5000, "c": 3}


@functools.cache
def large_batch(seed, width):
    rng = np.random.default_rng(seed)
    return {name: rng.zipf(1.1, (ROWS, width)) * 7919 % size for name, size in SIZES.items()}


def large_job(width=24, **options):
    """Large enough for threads, the counting pass and streamed stores."""
    features = {name: FeatureSpec(TableSpec(name, size, 8)) for name, size in SIZES.items()}
    batch = large_batch(0, width)
    plan = Plan(features, Topology(1, 2, 2), global_batch_size=ROWS, **options)
    return fit_limits(plan, [batch]), batch


def run_script(source):
    """For what could upset the test process itself. The script asserts; this checks it ended."""
    imports = "from tests.pack.test_robustness import *\n"
    script = imports + textwrap.dedent(source) + "print('done')"
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=120, cwd=ROOT
    )
    assert done.stdout == "done\n", done.stderr


def test_a_large_batch_equals_the_reference_stacked_or_not():
    (plan, batch), (stacked, _) = large_job(), large_job(stacking="auto")
    samples = {
        spec.table: reference.samples_of(spec, batch[name].tolist())
        for name, spec in plan.features.items()
    }
    for each in (plan, stacked):
        for name, buffers in pack(each, batch).buffers.items():
            tables = list(each.stacks[name].tables)
            features = [(table, samples[table]) for table in tables]
            assert_buffers(each, buffers, reference.partitions_of(tables, features, each.topology))


@pytest.mark.parametrize(
    "options", [{}, {"layout": "contiguous", "on_overflow": "split"}, {"on_overflow": "drop"}]
)
def test_any_number_of_threads_on_any_path_gives_the_same_bytes(options, monkeypatch):
    plan, batch = large_job(**options)
    if options:
        plan = dataclasses.replace(plan, limits={**plan.limits, "a": Limits(4000, 1000)})
    expected = contents(pack(plan, batch, num_threads=1))
    for path in PATHS:
        monkeypatch.setattr(KernelCaller, "path", path)
        for num_threads in (None, 2, 3, 64):
            assert contents(pack(plan, batch, num_threads=num_threads)) == expected
    with pytest.raises(SpecError, match="num_threads must be at least 1"):
        pack(plan, batch, num_threads=0)


@pytest.fixture(scope="module")
def ids():
    return {"a": np.random.default_rng(0).zipf(1.1, (512, 2000)) * 7919 % 10**7}


@pytest.mark.parametrize("layout", ["sliced", "contiguous"])
def test_one_table_cut_among_more_threads_than_sparsecores_gives_the_same_bytes(layout, ids):
    features = {"a": FeatureSpec(TableSpec("a", 10**7, 8), padding_id=7919)}
    plan = Plan(features, Topology(8, 1, 2), global_batch_size=4096, layout=layout)
    plan = fit_limits(plan, [ids])
    expected = contents(pack(plan, ids, num_threads=1))
    for num_threads in (6, 100):
        assert contents(pack(plan, ids, num_threads=num_threads)) == expected


def test_eight_python_threads_at_once():
    plan, _ = large_job(width=4, layout="contiguous")
    batches = [large_batch(seed, 3) for seed in range(8)]
    plan = fit_limits(plan, batches)
    expected = [contents(pack(plan, batch)) for batch in batches]
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda batch: pack(plan, batch, num_threads=3), batches * 10))
    assert list(map(contents, found)) == expected * 10


def test_after_a_fork_while_another_thread_packs():
    run_script("""
        import os, threading
        plan, batch = large_job(width=4)
        expected, stop = contents(pack(plan, batch, num_threads=4)), threading.Event()
        def keep_packing():
            while not stop.is_set():
                pack(plan, batch, num_threads=4)
        threading.Thread(target=keep_packing, daemon=True).start()
        for _ in range(20):
            if (child := os.fork()) == 0:
                os._exit(contents(pack(plan, batch, num_threads=4)) != expected)
            assert os.waitpid(child, 0)[1] == 0
        stop.set()
    """)


def test_memory_is_not_reused_while_any_view_of_it_lives():
    plan, batch = large_job(width=2)
    view = pack(plan, batch).buffers["b"].embedding_ids[1, 5:]
    before = view.copy()
    for _ in range(4):
        for buffers in pack(plan, batch).buffers.values():
            buffers.embedding_ids.fill(-7)
    np.testing.assert_array_equal(view, before)
    assert not any((new.embedding_ids == -7).any() for new in pack(plan, batch).buffers.values())


def test_a_huge_unused_tail_is_zeros():
    plan, batch = large_job(width=1)
    expected = pack(plan, batch).buffers["c"]
    roomy = dataclasses.replace(plan, limits={**plan.limits, "c": Limits(2**20, 8)})
    pack(roomy, batch).buffers["c"].embedding_ids.fill(-7)
    found = pack(roomy, batch).buffers["c"]
    np.testing.assert_array_equal(found.row_pointers, expected.row_pointers)
    end = found.row_pointers[0, 7]
    np.testing.assert_array_equal(found.sample_ids[0, :end], expected.sample_ids[0, :end])
    assert not found.embedding_ids[0, end : 2**22].any()


def unusual_copies(array, folder):
    read_only = array.copy()
    read_only.flags.writeable = False
    np.save(folder / f"{array.dtype}{array.size}.npy", array)
    return [
        np.repeat(array, 2, axis=-1)[..., ::2],
        array[::-1].copy()[::-1],
        np.asfortranarray(array),
        read_only,
        array.astype(array.dtype.newbyteorder()),
        np.frombuffer(b"x" + array.tobytes(), array.dtype, offset=1).reshape(array.shape),
        np.load(folder / f"{array.dtype}{array.size}.npy", mmap_mode="r"),
    ]


def test_strided_read_only_swapped_unaligned_and_mapped_arrays(tmp_path):
    rng = np.random.default_rng(0)
    ids, weights = rng.integers(99, size=(8, 3)), rng.random((8, 3), np.float32)
    mask, offsets = np.arange(8) != 2, np.arange(0, 25, 3)
    plan = Plan(FeatureSpec(TableSpec("t", 99, 8)), Topology(1, 1, 2), global_batch_size=8)
    plan = fit_limits(plan, [ids])
    expected = contents(pack(plan, ids, weights=weights, mask=mask))
    arrays = (ids, weights, mask, offsets)
    for i, w, m, o in zip(*(unusual_copies(a, tmp_path) for a in arrays), strict=True):
        assert contents(pack(plan, i, weights=w, mask=m)) == expected
        assert contents(pack(plan, IdBatch(i.reshape(-1), o, w.reshape(-1)), mask=m)) == expected


@pytest.mark.parametrize(("place", "offset"), [(1, 10**9), (2, -5), (4, 99), (3, 0), (0, -1)])
def test_offsets_changed_after_their_check(place, offset):
    plan = Plan(FeatureSpec(TableSpec("t", 9, 8)), Topology(1, 1, 2), global_batch_size=4)
    ids = IdBatch(np.arange(4), np.arange(5))
    plan = fit_limits(plan, [ids])
    ids.offsets[place] = offset
    with pytest.raises(BatchError, match="offsets"):
        pack(plan, ids)


def test_buffers_larger_than_memory_are_refused():
    features = FeatureSpec(TableSpec("t", 9, 8))
    limits = {"t": Limits(8, 8, 2**30)}
    plan = Plan(features, Topology(1, 4096, 2), global_batch_size=8192, limits=limits)
    with pytest.raises(CapacityError, match=r'GiB.*stack "t"'):
        pack(plan, np.zeros(8192, int))


def test_batches_too_large_to_sort_are_refused(monkeypatch):
    limits = {"t": Limits(8, 8)}
    plan = Plan(
        FeatureSpec(TableSpec("t", 9, 8)), Topology(1, 1, 1), global_batch_size=1, limits=limits
    )
    past_int32 = np.zeros((1, 2**31), np.int32)  # Never touched, so it takes no memory.
    for ids in (past_int32, np.broadcast_to(1, (1, 2**40))):
        with pytest.raises(CapacityError, match="at most 2147483647"):
            pack(plan, ids)
    monkeypatch.setattr(kernel_caller, "memory_limit", lambda: 2**20)
    with pytest.raises(CapacityError, match="too large"):
        pack(plan, past_int32[:, : 2**20])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_ten_thousand_calls_leak_nothing():
    run_script("""
        import gc, os
        gc.disable()  # A cycle that holds buffers until a collection is a leak too.
        plan = Plan(FeatureSpec(TableSpec("t", 999, 8)), Topology(1, 2, 2), global_batch_size=16,
                    limits={"t": Limits(8, 8)}, layout="contiguous", on_overflow="split")
        good = np.arange(16)
        batches = [good, good - 1, good / 2, good[:3], np.arange(320).reshape(16, 20),
                   np.arange(960).reshape(16, 60) // 4 * 4 % 240, IdBatch(good, range(17), good)]
        def run(calls):
            failures = 0
            for call in range(calls):
                try:
                    pack(plan, batches[call % 7], agree=np.copy)
                except ValueError:
                    failures += 1
            assert 0 < failures < calls
            sys._clear_type_cache()  # It keeps names that NumPy looks up, a few hundred at most.
            pages = int(open("/proc/self/statm").read().split()[1])
            return pages, sys.getallocatedblocks(), len(os.listdir("/proc/self/task"))
        references = sys.getrefcount(good)
        before, after = run(700), run(10_000)
        assert after[0] - before[0] < 50 and after[1] - before[1] < 200, (before, after)
        assert after[2] == before[2] and sys.getrefcount(good) == references
    """)


@pytest.mark.parametrize("dtype", ["i4", "u4", "i8", "u8", "i2", ">i4"])
@pytest.mark.parametrize("on_overflow", ["error", "drop"])
def test_the_short_cut_gives_what_the_general_call_does(dtype, on_overflow):
    table, rng = TableSpec("t", 99, 8), np.random.default_rng(0)
    features = dict.fromkeys("abc", FeatureSpec(table, on_invalid="drop"))
    limits = {"t": Limits(*[8 if on_overflow == "drop" else 99] * 2)}
    plan = Plan(
        features, Topology(1, 2, 2), global_batch_size=16, limits=limits, on_overflow=on_overflow
    )
    ids = rng.integers(120, size=(16, 6)).astype(dtype)
    weighted = IdBatch(ids.ravel(), np.arange(17) ** 2 // 3, rng.random(96, np.float32))
    for second in (ids[:, 0].copy(), ids[:, ::2]):
        batch = {"a": ids, "b": second, "c": weighted}
        short, general = pack(plan, batch), pack(plan, batch, mask=np.ones(16, bool))
        np.testing.assert_equal(short.buffers, general.buffers)
        assert short.stats == general.stats and short.stats["t"].invalid_ids
        assert bool(short.stats["t"].overflow_ids) == (on_overflow == "drop")


def test_8192_sparsecores():
    features = {"f": FeatureSpec(TableSpec("t", 40_000_000, 8))}
    plan = Plan(features, Topology(512, 4, 4), global_batch_size=8192 * 4)
    batch = {"f": np.random.default_rng(0).integers(40_000_000, size=(64, 50))}
    plan = fit_limits(plan, [batch])
    table = features["f"].table
    samples = [(table, reference.samples_of(features["f"], batch["f"].tolist()))]
    partitions = reference.partitions_of([table], samples, plan.topology)
    assert_buffers(plan, pack(plan, batch).buffers["t"], partitions)
