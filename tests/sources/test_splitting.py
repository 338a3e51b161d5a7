import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.samples import one_feature, written, xs_of
from tpuinput import BatchError, read


@given(
    st.lists(
        st.lists(st.text("a0 é", max_size=20), min_size=3, max_size=3), min_size=1, max_size=150
    )
)
def test_plain_text_gives_the_cells_that_python_splits(tmp_path_factory, rows):
    config = one_feature(
        folder := tmp_path_factory.mktemp("plain"), data="keep=['a', 'b']\nstrip_spaces=false"
    )
    path = written(folder, "b,c,a,x\n" + "".join(",".join(row) + ",1\n" for row in rows))
    (batch,) = read(config, path, per_host_batch_size=len(rows))
    assert batch["keep"]["a"].tolist() == [row[2] for row in rows]
    assert batch["keep"]["b"].tolist() == [row[0] for row in rows]


def test_a_long_line_and_a_short_one_do_not_cancel(tmp_path):
    with pytest.raises(BatchError, match="line 6: 3 cells"):
        xs_of(one_feature(tmp_path), written(tmp_path, "x,y\n" + "1,2\n" * 4 + "1,2,3\n4\n"))


@pytest.mark.parametrize("before", [pytest.param(0, marks=pytest.mark.large), 200])
def test_the_limit_on_a_line_is_exact(tmp_path, before):
    config, start = one_feature(tmp_path), "x,y\n" + "1,2\n" * before + "7,"
    assert xs_of(config, written(tmp_path, start + "a" * (2**24 - 2) + "\n"), size=256)[-1] == [7]
    for extra in (1, 2**20):
        with pytest.raises(BatchError, match=f"line {before + 2}: a row may be at most 16 MiB"):
            xs_of(config, written(tmp_path, start + "a" * (2**24 - 2 + extra) + "\n"), size=256)
