"""The shuffle in TensorFlow ops, held to NumPy's generator and to `_order/shuffle.py`."""

import numpy as np
import pytest
import tensorflow as tf

from tests import tf_devices  # noqa: F401
from tpuinput._order import shuffle
from tpuinput.tf._read.order import lanes, pcg64

each_seed = pytest.mark.parametrize("seed", [0, 1, 2**32 - 1, 2**32, 5 << 32 | 3, 2**63 - 1])


def int64(value):
    return tf.constant(value, tf.int64)


@each_seed
def test_the_generator_is_numpys(seed):
    found = pcg64.random_raw(pcg64.words_of(int64(seed)), pcg64.jumps_for(1000))
    np.testing.assert_array_equal(found, np.random.PCG64(seed).random_raw(1000), strict=True)
    for host in (0, 1, 4095):
        assert lanes.salt_of(int64(seed), int64(host)) == shuffle.salt_of(seed, host)


@each_seed
@pytest.mark.parametrize(("count", "longest"), [(1, 9), (20, 3), (200, 2), (200, 2**36)])
def test_the_lanes_and_their_shares_are_those_of_read(seed, count, longest):
    random = np.random.default_rng(seed)
    starts, sizes = random.integers(100, size=count), random.integers(1, longest + 1, count)
    spans = np.stack([np.arange(count), starts, starts + sizes], axis=1)
    start, stop = sorted(random.choice(sizes.sum() + 1, 2, replace=False).tolist())
    expected = shuffle.assign_lanes(spans, seed, start, stop)
    given = *int64(spans.T[1:]), int64(seed), pcg64.jumps_for(200), int64(start), int64(stop)
    found = lanes.assign_lanes(*given)
    listed = [[] for _ in expected]
    for *span, lane, place in zip(*(column.numpy().tolist() for column in found[:5]), strict=True):
        assert place == shuffle.length(listed[lane])
        listed[lane].append(shuffle.Span(*span))
    assert listed == expected

    lengths, unused = list(map(shuffle.length, expected)), [0] * (shuffle.LANES - len(expected))
    rows = [0, *random.integers(stop - start, size=20).tolist(), stop - start, stop - start + 5]
    shares = lanes.taken(found.lengths, int64(rows)).numpy().T.tolist()
    assert shares == [shuffle.taken(lengths, first) + unused for first in rows]
