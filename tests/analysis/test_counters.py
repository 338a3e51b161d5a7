"""The fast paths of `profile`, each against a plain definition."""

from collections import Counter
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest

import tpuinput
from tests.samples import one_feature
from tpuinput._analysis import _counters, packing_tally, run_needs, tallies
from tpuinput._analysis.packing_tally import PackingTally
from tpuinput._analysis.pools import Pools
from tpuinput._analysis.scale import largest_magnitudes
from tpuinput._analysis.survey import survey
from tpuinput._batch.id_batch import ragged, uniform
from tpuinput._order.corpus import Corpus
from tpuinput._pack import kernel_caller


def column_of(rows, rotation=0, first_row=0, sequence=False):
    """Rows of one length have no offsets, as in a batch."""
    ids, lengths = np.concatenate(rows).astype(np.int32), list(map(len, rows))
    shape = (None, lengths[0]) if len(set(lengths)) == 1 else (np.cumsum([0, *lengths]), -1)
    return ids, *shape, rotation, first_row, sequence


def counts_of(window):
    return window.peaks(), window.take_histogram().tolist(), window.take_unique_sums()[0].tolist()


def plain_counts(features, owners, size):
    """A feature is its rows, rotation, first row, and whether it is a sequence."""
    rows = [
        [
            ((id_ + rotation) % owners, id_ + first_row)
            for rows, rotation, first_row, sequence in features
            for id_ in (list if sequence else set)(rows[row].tolist())
        ]
        for row in range(len(features[0][0]))
    ]
    spans = [
        [entry for row in rows[max(end - size, 0) : end] for entry in row]
        for end in range(1, len(rows) + 1)
    ]

    def loads(groups):
        return np.array([np.bincount([o for o, _ in one], minlength=owners) for one in groups])

    ids, unique, in_rows = loads(spans), loads(map(set, spans)), loads(rows)
    in_rows = np.column_stack([in_rows, in_rows.sum(axis=1)])
    peaks = ids.max(), unique.max(), ids.sum(axis=1).max(), in_rows[:, :-1].max(), in_rows.max()
    edges = [0]
    while edges[-1] < in_rows.max():
        edges.append(_counters.largest_in(len(edges) - 1))
    histogram = [((a < in_rows) & (in_rows <= b)).sum(axis=0).tolist() for a, b in pairwise(edges)]
    return peaks, histogram, unique[size - 1 :: size].sum(axis=0).tolist()


LENGTHS = {
    "one": lambda random, count: np.ones(count, int),
    "one, with gaps": lambda random, count: np.arange(count) % 150 != 80,
    "few": lambda random, count: np.full(count, 3),
    "many": lambda random, count: np.full(count, 40),
    "ragged": lambda random, count: random.geometric(0.2, count) - 1,
    "rarely long": lambda random, count: np.where(np.arange(count) % 99 == 50, 1500, 2),
}


@pytest.mark.parametrize("lengths", LENGTHS)
@pytest.mark.parametrize(("owners", "size"), [(1, 1), (4, 7), (16, 140), (64, 20)])
@pytest.mark.parametrize("sequences", [[False], [True], [False] * 3, [False, True]])
def test_the_window_counts_every_run_of_rows(lengths, owners, size, sequences):
    # So few keys never share a slot of the cache. The first two features share a table.
    random, count = np.random.default_rng(size), 300
    features = []
    for number, sequence in enumerate(sequences):
        rows = [random.zipf(1.2, int(n)) % 100 for n in LENGTHS[lengths](random, count)]
        features.append((rows, number // 2 * 3, number // 2 * 128, sequence))
    window = _counters.Window(owners, size)
    for start, stop in pairwise([0, 45, 79, 85, 225, 240, count]):
        columns = [column_of(rows[start:stop], *rest) for rows, *rest in features]
        window.add(columns, 0, 2)
        window.add(columns, 2, stop - start)
    assert counts_of(window) == plain_counts(features, owners, size)


@pytest.mark.parametrize("seed", range(3))
def test_lost_repeats_only_raise_the_counts_however_the_rows_come(seed):
    random = np.random.default_rng(seed)
    keys = random.integers(2**31 - 1, size=5000)
    rows = [keys[:0], *(random.choice(keys, 1 + row // 5) for row in range(300))]
    found = []
    for cuts in ([0, 301], range(302)):  # An empty first row makes the window hold ids one by one.
        window = _counters.Window(8, 100)
        for start, stop in pairwise(cuts):
            window.add([column_of(rows)], start, stop)
        found.append(counts_of(window))
    assert found[0] == found[1]
    ratios = np.divide(found[0][0], plain_counts([(rows, 0, 0, False)], 8, 100)[0])
    assert ratios.min() >= 1 and 1 < ratios.max() < 1.15


def test_the_counters_refuse_arrays_that_do_not_fit():
    ids, window = np.zeros(40, np.int32), _counters.Window(4, 4)
    window.add([(ids, None, 10, 0, 0, False)], 0, 4)
    for columns, stop in [
        ([(ids, None, 10, 0, 0, False)], 5),
        ([(ids, None, -1, 0, 0, False)], 1),
        ([(ids, np.array([0, 41]), -1, 0, 0, False)], 1),
        ([(ids, np.array([0, 3, 2]), -1, 0, 0, False)], 2),
        ([(ids, np.array([0, 3]), -1, 0, 0, False)], 2),
        ([(ids, None, 10, 0, 0, False)] * 2, 1),
    ]:
        with pytest.raises(ValueError, match="do not fit"):
            window.add(columns, 0, stop)
    with pytest.raises(ValueError, match="do not fit"):
        _counters.add_owner_loads(ids, np.zeros(3, np.int64))


@pytest.mark.parametrize("size", [0, 1, 2, 7, 511, 513, 70_001])
@pytest.mark.parametrize("distinct", [1, 5, 10**9])
def test_a_summary_has_the_range_the_common_ids_and_the_loads(size, distinct):
    ids = (np.random.default_rng(size).integers(distinct, size=size) - 2).astype(np.int32)
    sample = Counter(sorted(ids[:: size // 256 | 1].tolist()))
    common = [(id_, np.count_nonzero(ids == id_)) for id_, _ in sample.most_common(2)]
    assert _counters.summarize(ids) == (min(ids, default=0), max(ids, default=0), common)
    loads = np.ones(8, np.int64)
    _counters.add_owner_loads(ids, loads)
    assert loads.tolist() == (1 + np.bincount(ids % 8, minlength=8)).tolist()


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize(
    ("options", "odd"),
    [
        ("", 999),
        ("on_invalid='drop'", 1000),
        ("on_invalid='drop'", -1),
        ("on_invalid='mod'", 2**32 + 5),
        ("padding_id=3", 3),
        ("max_length=3", 0),
        ("max_length=2\ntruncate='keep_last'", 0),
    ],
)
def test_ids_that_need_no_cleaning_skip_it_unnoticed(tmp_path, monkeypatch, dtype, options, odd):
    config, ids = one_feature(tmp_path, options), np.random.default_rng(0).integers(1000, size=900)
    ids[500] = odd
    table = pa.table({"x": pa.FixedSizeListArray.from_arrays(ids.astype(dtype), 3)})
    fast = tpuinput.profile(config, table, config.plan()).results
    monkeypatch.setattr(tallies, "_summary_if_clean", lambda spec, raw: None)
    assert tpuinput.profile(config, table, config.plan()).results == fast


@pytest.mark.parametrize("shape", [(0, 3), (5, 0), (63, 2), (64, 1), (200, 5)])
def test_the_largest_magnitudes_are_those_of_each_column(shape):
    numbers = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    assert largest_magnitudes(numbers).tolist() == np.abs(numbers).max(0, initial=0).tolist()


def test_the_rows_kept_are_those_with_the_lowest_keys(tmp_path):
    class Recording:
        def __getattr__(self, name):
            return getattr(random, name)

        def random(self, count):
            keys.append(random.random(count))
            return keys[-1]

    random, keys = np.random.default_rng(0), []
    pools = Pools(one_feature(tmp_path).plan(global_batch_size=2048))
    pools._random = Recording()
    for rows in np.arange(150 * 2048, dtype=np.int32).reshape(150, -1):
        list(pools.add([uniform(rows, 2048, 1)]))
    (kept,) = pools.of_all_rows()
    assert set(kept.values.tolist()) == set(np.argsort(np.concatenate(keys))[:8192].tolist())


def test_pools_give_the_same_needs_alone_or_together(tmp_path, monkeypatch):
    plan = one_feature(tmp_path).plan(global_batch_size=256)

    def needs(waiting):
        monkeypatch.setattr(run_needs, "_WAITING_NUMBERS", waiting)
        random, scan = np.random.default_rng(0), run_needs.StackScan(plan, plan.stacks["t"])
        for longest, rows in enumerate([256] * 9 + [150], 2):
            offsets = np.append(0, random.integers(longest, size=rows).cumsum())
            ids = [ragged(random.integers(1000, size=offsets[-1], dtype=np.int32), offsets)]
            scan.add(ids, [(0, ids)] * (rows == 256))
        return scan.needs(1000)

    assert needs(0) == needs(2000) == needs(10**9)


def test_buffers_that_cannot_be_had_are_refused(tmp_path, monkeypatch):
    tally = PackingTally(one_feature(tmp_path).plan(global_batch_size=16), 0.1)
    tally.add([uniform(np.zeros(16, np.int32), 16, 1)])
    allocate = kernel_caller._kernel.allocate
    monkeypatch.setattr(
        kernel_caller._kernel, "allocate", lambda words, zeroed: allocate(2**50, zeroed)
    )
    with pytest.raises(tpuinput.CapacityError, match="The buffers take"):
        tally.add([uniform(np.arange(800, dtype=np.int32), 16, 50)])


def test_threads_change_no_result(tmp_path, monkeypatch):
    config = one_feature(tmp_path)
    table = pa.table({"x": np.random.default_rng(0).integers(1000, size=900)})

    def results(num_threads):
        corpus = Corpus(config, table, None, num_threads=num_threads)
        return survey(corpus, config.plan(), steps=100, headroom=0, sample=None).results

    monkeypatch.setattr(packing_tally, "_IDS_PER_THREAD", 1)
    assert results(8) == results(1)
