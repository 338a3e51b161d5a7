import copy
import dataclasses
import pickle

import pytest

from tpuinput import (
    CapacityError,
    FeatureSpec,
    Limits,
    Plan,
    ShapeError,
    SpecError,
    TableSpec,
    Topology,
)

USERS, MOVIES = TableSpec("users", 100, 8), TableSpec("movies", 50, 6)
FEATURES = {"user": FeatureSpec(USERS), "seen": [FeatureSpec(MOVIES), FeatureSpec(MOVIES)]}
TOPOLOGY = Topology(2, 4, 2)


def plan_of(features=FEATURES, topology=TOPOLOGY, **options):
    return Plan(features, topology, **{"global_batch_size": 64, **options})


def test_sizes_and_stacks():
    plan = plan_of()
    assert (plan.per_host_batch_size, plan.per_core_batch_size) == (32, 8)
    assert list(plan.stacks) == ["movies", "users"] and not plan.limits
    movies = plan.stacks["movies"]
    assert (movies.tables, movies.padded_vocabulary_size, movies.padded_dim) == ((MOVIES,), 128, 8)


def test_a_plan_is_a_frozen_value():
    features, stacking = dict(FEATURES), {"all": ["users", "movies"]}
    plan = plan_of(features, stacking=stacking, limits={"all": Limits(4, 4)})
    for mutable in (features, stacking, plan.features):
        mutable.clear()
    assert plan.features == FEATURES
    same = [pickle.loads(pickle.dumps(plan)), copy.deepcopy(plan), dataclasses.replace(plan)]
    same.append(dataclasses.replace(plan, features=dict(reversed(FEATURES.items()))))
    assert len({plan, *same}) == 1
    assert plan != dataclasses.replace(plan, limits={"all": Limits(4, 5)})
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.global_batch_size = 1
    with pytest.raises(TypeError):
        plan.limits["all"] = Limits(1, 1)


def test_three_rows_for_two_sparsecores():
    with pytest.raises(ShapeError, match=r"is 3.*2 SparseCores.*are 2 and 4"):
        plan_of(topology=Topology(1, 1, 2), global_batch_size=3)


def test_ten_rows_for_eight_cores():
    with pytest.raises(ShapeError, match=r"is 10.*8 cores.*are 8 and 16"):
        plan_of(topology=Topology(1, 8), global_batch_size=10)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"features": {}}, "no features"),
        ({"features": {"a": USERS}}, r"FeatureSpec\(table\)"),
        ({"features": {"a/b": FEATURES["user"], "a": {"b": FEATURES["user"]}}}, 'path "a/b"'),
        ({"features": [FeatureSpec(USERS), FeatureSpec(TableSpec("users", 9, 8))]}, "both named"),
        ({"features": FeatureSpec(TableSpec("t", 2**31 - 1, 8))}, "rows after padding"),
        ({"features": FeatureSpec(USERS, max_length=2**30, sequence=True)}, "samples per Sparse"),
        ({"topology": "v5p-8"}, "from_name"),
        ({"topology": Topology(3, 4, 4), "global_batch_size": 48}, "power of two"),
        ({"global_batch_size": 0}, "at least 1"),
        ({"limits": {"user": Limits(1, 1)}}, 'Did you mean "users"'),
        ({"limits": {"users": (1, 1)}}, "must be a Limits"),
        ({"limits": Limits(1, 1)}, "stack name: Limits"),
        ({"on_overflow": "split"}, 'needs layout="contiguous"'),
        ({"layout": "slices"}, 'Did you mean "sliced"'),
    ],
)
def test_refusals(options, message):
    with pytest.raises(SpecError, match=message):
        plan_of(**options)


def test_limits():
    with pytest.raises(SpecError, match="max_unique_ids_per_partition must be at least 1"):
        Limits(1, 0)
    with pytest.raises(CapacityError, match="int32"):
        plan_of(limits={"users": Limits(2**30, 1)})
