import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.samples import one_feature, written, xs_of
from tpuinput._batch.id_batch import offsets_of, ragged, uniform
from tpuinput._parse.rows import RowGatherer, Rows

WIDTHS = st.sampled_from([-1, -2, -30, 1, 2, 3, 5, 8, 9, 16, 17, 100])  # Below 0: up to so many.
TYPES = st.sampled_from([np.int32, np.int32, np.int64, np.uint64])


@given(
    st.lists(st.tuples(WIDTHS, TYPES), min_size=1, max_size=3),
    st.booleans(),
    st.booleans(),
    st.integers(0, 3),
)
def test_gathered_rows_are_those_that_lists_give(kinds, wide, weighted, dense):
    rng, parts, expected = np.random.default_rng(0), [], []
    for width, dtype in kinds * 2:
        lengths = np.full(40, width) if width > 0 else rng.integers(1 - width, size=40)
        values = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, lengths.sum(), dtype)
        weights = values.astype(np.float32) if weighted else None
        ids = (
            uniform(values, 40, width, weights)
            if width > 0
            else ragged(values, offsets_of(lengths), weights)
        )
        numbers = rng.random((40, dense), np.float32)
        parts.append((Rows([ids, ids], numbers), 3, 38))
        expected += list(zip(ids.tolist(), numbers.tolist(), strict=True))[3:38]
    picks = rng.permutation(len(expected))[:50]
    rows = RowGatherer(parts).gather(picks, wide=wide)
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
