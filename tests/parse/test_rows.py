import gc
from functools import partial

import numpy as np
import psutil
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from tests.samples import one_feature, written, xs_of
from tpuinput import read
from tpuinput._batch.id_batch import offsets_of, ragged, uniform
from tpuinput._parse.rows import Rows, gathering, join

WIDTHS = st.sampled_from([-1, -2, -30, 1, 2, 3, 5, 8, 9, 16, 17, 100])  # Below 0: up to so many.
TYPES = st.sampled_from([np.int32, np.int32, np.int64, np.uint64])


@given(
    st.lists(st.tuples(WIDTHS, TYPES), min_size=1, max_size=3),
    st.booleans(),
    st.booleans(),
    st.integers(0, 3),
    st.booleans(),
)
def test_gathered_rows_are_those_that_lists_give(kinds, wide, weighted, dense, joins):
    rng, parts, expected = np.random.default_rng(0), [], []
    for width, dtype in kinds * 2:
        lengths = np.full(40, width) if width > 0 else rng.integers(1 - width, size=40)
        values = rng.integers(np.iinfo(dtype).min * wide, np.iinfo(dtype).max, lengths.sum(), dtype)
        weights = values.astype(np.float32) if weighted else None
        ids = (
            uniform(values, 40, width, weights)
            if width > 0
            else ragged(values, offsets_of(lengths), weights)
        )
        numbers = rng.random((40, dense), np.float32)
        parts.append((Rows([ids, ids], numbers), 3, 38))
        expected += list(zip(ids.tolist(), numbers.tolist(), strict=True))[3:38]
    picks = rng.permutation(len(expected))[:60]
    rows, picks = gathering(parts, picks, wide=wide)(7, 55), picks[7:55]
    if joins:
        rows = join([rows.view(start, stop) for rows, start, stop in parts], wide=wide)
        picks = range(len(expected))
    for ids in rows.ids:
        assert list(zip(ids.tolist(), rows.numbers.tolist(), strict=True)) == [
            expected[i] for i in picks
        ]
        assert not wide or ids.values.dtype != np.int32
        assert not weighted or np.allclose(ids.weights, ids.values.astype(np.float32))


def test_parsed_text_is_gathered_in_one_copy(tmp_path, monkeypatch):
    monkeypatch.delattr(Rows, "reordered")  # The slow way, for arrays of other kinds.
    config = one_feature(tmp_path, "separator=' '\nweights='x'")
    path = written(tmp_path, "x\n1 2\n3\n")
    assert sorted(xs_of(config, path, shuffle=True)) == [[1, 2], [3]]


def test_a_batch_that_is_kept_holds_no_other_column(tmp_path):
    def resident():
        gc.collect()
        return psutil.Process().memory_info().rss

    config = one_feature(tmp_path, "", f"label = 'y'\ndense = {[f'd{n}' for n in range(60)]}")
    table = pa.table(dict.fromkeys(["x", "y", *config.data.dense], np.zeros(2**16, np.int32)))
    reader = partial(read, config, table, per_host_batch_size=2**14, shuffle=True)
    before, kept = len(list(reader())) and resident(), []
    for _ in range(30):  # The dense values of these would take 470 MB.
        kept += [(batch["features"], batch["label"]) for batch in reader()]
    assert len(kept) == 120 and resident() - before < 200e6
