from collections import namedtuple

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tpuinput import ShapeError, SpecError
from tpuinput._spec import nest

Pair = namedtuple("Pair", "y x")
NESTS = st.recursive(
    st.integers(),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.builds(Pair, inner, inner)
        | st.tuples(inner)
        | st.dictionaries(st.sampled_from("cab"), inner)
    ),
    max_leaves=10,
)


@given(NESTS)
def test_leaves_come_in_jax_order_and_go_back(value):
    tree = pytest.importorskip("jax.tree")
    structure, leaves = nest.flatten(value)
    assert leaves == tree.leaves(value) == structure.match(value, "it")
    assert repr(structure.unflatten(leaves)) == repr(value)


def test_paths():
    structure, _ = nest.flatten({"user": {"history": 1}, "a": [Pair(2, 3)]})
    assert structure.paths == ("a/0/y", "a/0/x", "user/history")


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"user": {"histroy": 1}, "pair": (1, 2)}, '"user/history" is missing.*"user/histroy"'),
        ({"user": {"history": 1}, "pair": (1, 2), "label": 0}, '"label" is in the batch'),
        ({"user": [1], "pair": (1, 2)}, 'at "user": expected a dict'),
        ({"user": {"history": 1}, "pair": [1]}, "expected a list or tuple of 2, found list of 1"),
        ({"user": {"history": 1}, "pair": namedtuple("Other", "x y")(1, 2)}, "the fields"),
    ],
)
def test_a_mismatch_names_its_place(value, message):
    structure, _ = nest.flatten({"user": {"history": 0}, "pair": Pair(0, 0)})
    with pytest.raises(ShapeError, match=message):
        structure.match(value, "the batch")


def test_limits():
    endless = []
    endless.append(endless)
    with pytest.raises(SpecError, match="32 levels"):
        nest.flatten(endless)
    doubling = [0] * 100
    for _ in range(30):
        doubling = [doubling, doubling]
    with pytest.raises(SpecError, match="at most 200000 items"):
        nest.flatten(doubling)
    with pytest.raises(SpecError, match="cannot be sorted"):
        nest.flatten({1: 0, "a": 0})
