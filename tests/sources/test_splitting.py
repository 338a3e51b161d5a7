import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.samples import one_feature, written, xs_of
from tpuinput import BatchError
from tpuinput._config.model import Data
from tpuinput._sources.text.dialect import Dialect
from tpuinput._sources.text.splitting import Lines, Splitter


@given(
    st.lists(
        st.lists(st.text("a0 é", max_size=20), min_size=3, max_size=3), min_size=1, max_size=150
    )
)
def test_plain_text_gives_the_cells_that_python_splits(rows):
    text = np.frombuffer("".join(",".join(row) + "\n" for row in rows).encode(), np.uint8)
    splitter = Splitter(
        None, Data(empty_lines="keep"), Dialect(",", 3, {"a": 2, "b": 0}, 0, False, False)
    )
    columns = splitter.columns(Lines(text, np.array([0, len(text)]), np.arange(len(rows)), True))
    assert columns["a"].to_pylist() == [row[2].encode() for row in rows]
    assert columns["b"].to_pylist() == [row[0].encode() for row in rows]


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
