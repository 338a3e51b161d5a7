"""The raw stream of `np.random.PCG64` in TensorFlow ops, for a seed that only the graph knows.

Stored states fix the shuffle to that stream. All tensors here are uint64, which wraps, and a number
of 128 bits is its high half and its low half.
"""

from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from tpuinput._batch.id_batch import Array

_LOW = 2**32 - 1
_MULTIPLIER = 0x2360ED051FC65DA44385DF649FCCF645
# Those of `np.random.SeedSequence`: the start and the factor of two series, and two weights.
_INTO_POOL, _OUT_OF_POOL = (0x43B0D7E5, 0x931E8875), (0x8B51F9DD, 0x58F38DED)
_OWN_WEIGHT, _OTHERS_WEIGHT = 0xCA01F9DD, 2**32 - 0x4973F715

_left, _right = tf.bitwise.left_shift, tf.bitwise.right_shift


def jumps_for(count: int) -> Array:
    """Returns `[count, 2, 2]`: for each output, the factors of the first state and the increment.

    With them the graph computes all outputs at once, and not each from the one before.
    """
    power, total, rows = _MULTIPLIER, _MULTIPLIER + 1, []
    for _ in range(count):
        power = power * _MULTIPLIER % 2**128
        total = (total + power) % 2**128
        rows.append((divmod(power, 2**64), divmod(total, 2**64)))
    return np.array(rows, np.uint64).reshape(count, 2, 2)


def words_of(seed: tf.Tensor, *others: tf.Tensor | int) -> tf.Tensor:
    """Returns the four words that NumPy makes of an int64 seed and up to two numbers of 32 bits."""
    low, high, zeros = seed & _LOW, seed // 2**32, [0] * (2 - len(others))
    long, short = tf.stack([low, high, *others, *zeros]), tf.stack([low, *others, *zeros, 0])
    return tf.cast(tf.where(high > 0, long, short), tf.uint64)


@tf.function(  # type: ignore[untyped-decorator]
    autograph=False,
    input_signature=[tf.TensorSpec([4], tf.uint64), tf.TensorSpec([None, 2, 2], tf.uint64)],
)
def random_raw(words: tf.Tensor, jumps: tf.Tensor) -> tf.Tensor:
    """Returns one output for each of `jumps_for`."""
    state_high, state_low, high, low = tf.unstack(_seed_sequence(words))
    increment_high, increment_low = high * 2 + _right(low, 63), low * 2 + 1
    highs, lows = tf.stack([state_high, increment_high]), tf.stack([state_low, increment_low])
    jump_highs, jump_lows = tf.unstack(jumps, axis=2)
    highs = highs * jump_lows + lows * jump_highs + _high_half(lows, jump_lows)
    first, second = tf.unstack(lows * jump_lows, axis=1)
    low = first + second
    high = tf.add(*tf.unstack(highs, axis=1)) + tf.cast(low < first, tf.uint64)
    folded, turn = high ^ low, _right(high, 58)
    return _right(folded, turn) | _left(folded, (64 - turn) & 63)


def _high_half(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    """Returns `a * b // 2**64`."""
    a_high, a_low, b_high, b_low = _right(a, 32), a & _LOW, _right(b, 32), b & _LOW
    first = a_high * b_low + _right(a_low * b_low, 32)
    second = a_low * b_high + (first & _LOW)
    return a_high * b_high + _right(first, 32) + _right(second, 32)


def _seed_sequence(words: tf.Tensor) -> tf.Tensor:
    """Is `np.random.SeedSequence(words).generate_state(4, np.uint64)`."""
    keys = _keys(*_INTO_POOL)
    pool = _hashed(words, [next(keys) for _ in range(4)])
    for source in range(4):
        is_other = [place != source for place in range(4)]
        added = _hashed(pool[source], [next(keys) if other else (0, 0) for other in is_other])
        pool = tf.where(is_other, _folded(pool * _OWN_WEIGHT + added * _OTHERS_WEIGHT), pool)
    keys = _keys(*_OUT_OF_POOL)
    halves = _hashed(tf.concat([pool, pool], 0), [next(keys) for _ in range(8)])
    return halves[::2] | _left(halves[1::2], 32)


def _keys(key: int, factor: int) -> Iterator[tuple[int, int]]:
    while True:
        yield key, (key := key * factor & _LOW)


def _hashed(words: tf.Tensor, keys: list[tuple[int, int]]) -> tf.Tensor:
    masks, factors = np.array(keys, np.uint64).T
    return _folded((words ^ masks) * factors)


def _folded(words: tf.Tensor) -> tf.Tensor:
    words &= _LOW
    return words ^ _right(words, 16)
