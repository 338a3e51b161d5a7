import contextlib

import pytest

from tpuinput import FeatureSpec, Plan, SpecError, TableSpec, Topology


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("v2-8", (1, 8, 0)),
        ("v3-32", (4, 8, 0)),
        ("v4-8", (1, 4, 0)),
        ("v4-64", (8, 4, 0)),
        ("v5litepod-1", (1, 1, 0)),
        ("v5e-8", (1, 8, 0)),
        ("v5litepod-16", (4, 4, 0)),
        ("v5p-8", (1, 4, 4)),
        ("v5p-128", (16, 4, 4)),
        ("v5p-384", (48, 4, 4)),
        ("v5p-16384", (2048, 4, 4)),
        ("v5p-17920", (2240, 4, 4)),
        ("v6e-1", (1, 1, 2)),
        ("v6e-4", (1, 4, 2)),
        ("v6e-8", (1, 8, 2)),
        ("V6E-256", (64, 4, 2)),
        ("tpu7x-2", (1, 2, 2)),
        ("TPU7x-8", (1, 8, 2)),
        ("tpu7x-128", (16, 8, 2)),
    ],
)
def test_names(name, expected):
    topology = Topology.from_name(name)
    assert topology == Topology(*expected)
    assert topology.num_cores == expected[0] * expected[1]


def test_an_eight_chip_slice_may_be_two_hosts():
    assert Topology.from_name("v6e-8", num_hosts=2) == Topology(2, 4, 2)
    with pytest.raises(SpecError, match="8 chips"):
        Topology.from_name("v6e-8", num_hosts=3)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("v5pod-8", 'Did you mean "v5p"'),
        ("v5p", "a type and a size"),
        (None, "not a TPU name"),
        ("v5p-12", "v5p-8 and v5p-16"),
        ("v5p-0", "v5p-8"),
        ("v6e-12", "v6e-8 and v6e-16"),
    ],
)
def test_bad_names(name, message):
    with pytest.raises(SpecError, match=message):
        Topology.from_name(name)


@pytest.mark.parametrize("numbers", [(0, 1), (1, -1), (1, 1, -1), (1.0, 1), (2**15, 2**15)])
def test_bad_numbers(numbers):
    with pytest.raises(SpecError, match="must be"):
        Topology(*numbers)


@pytest.mark.parametrize(
    ("name", "nearest"),
    [
        ("v4-24", "v4-16 and v4-32"),
        ("v5p-18432", "v5p-17664 and v5p-17920"),
        ("tpu7x-4", "tpu7x-2 and tpu7x-8"),
        ("v3-16", "v3-8 and v3-32"),
    ],
)
def test_a_size_that_no_slice_has_is_refused(name, nearest):
    with pytest.raises(SpecError, match=f"There is no .* {nearest}"):
        Topology.from_name(name)


# From XPK 1.16's lists: the smallest slices, the most cubes, and the counts of cubes left out.
@pytest.mark.parametrize(
    ("kind", "small", "cubes", "gaps"),
    [
        ("v4", [8, 16, 32, 64], 64, []),
        ("v5p", [8, 16, 32, 64], 140, []),
        ("tpu7x", [2, 8, 16, 32, 64], 144, [142]),
    ],
)
def test_the_sizes_are_those_that_xpk_lists(kind, small, cubes, gaps):
    gaps = [67, 71, 73, 79, 83, 89, 97, 101, 103, 107, 109, 113, 127, 131, 134, 137, 139, *gaps]
    listed = small + [128 * count for count in range(1, cubes + 1) if count not in gaps]
    taken = []
    for size in (*range(128), *range(128, 20_000, 64)):
        with contextlib.suppress(SpecError):
            topology = Topology.from_name(f"{kind}-{size}")
            taken.append(size)
            assert topology.num_hosts == max(size // 8, 1)
    assert taken == listed


def test_a_plan_needs_a_slice_with_a_power_of_two_of_sparsecores():
    features = {"user": FeatureSpec(TableSpec("users", 1000, 8))}
    for name, rows in (("tpu7x-2", 1024), ("v5p-16384", 8 * 32768)):
        plan = Plan(features, Topology.from_name(name), global_batch_size=2**16)
        assert plan.stacks["users"].padded_vocabulary_size == rows
    with pytest.raises(SpecError, match=r"35840 SparseCores, .* such as 32768"):
        Plan(features, Topology.from_name("v5p-17920"), global_batch_size=35840)
