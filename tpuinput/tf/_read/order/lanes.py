"""The steps of `_order/shuffle.py` that depend on the seed, in TensorFlow ops.

That module is the definition; a test holds these to its results. All numbers are int64.
"""

from typing import NamedTuple

import tensorflow as tf

from tpuinput._order.shuffle import LANES
from tpuinput.tf._read.order import pcg64


class LaneSpans(NamedTuple):
    """A host's spans, in the order that they joined their lanes."""

    numbers: tf.Tensor  # Among all the spans.
    starts: tf.Tensor
    stops: tf.Tensor
    lanes: tf.Tensor
    places: tf.Tensor  # The rows before each in its lane.
    lengths: tf.Tensor  # Of each of the `LANES` lanes. The empty ones come last.


def assign_lanes(
    starts: tf.Tensor,
    stops: tf.Tensor,
    seed: tf.Tensor,
    jumps: tf.Tensor,
    start: tf.Tensor,
    stop: tf.Tensor,
) -> LaneSpans:
    """Takes all the spans, and at least as many of `pcg64.jumps_for`."""
    raw = pcg64.random_raw(pcg64.words_of(seed), jumps[: tf.size(starts)])
    # With the sign bit flipped, int64 sorts as uint64 does. `top_k` is stable, and falls.
    _, order = tf.math.top_k(tf.bitcast(raw, tf.int64) ^ tf.int64.max, tf.size(raw))
    starts, stops = tf.gather(starts, order), tf.gather(stops, order)
    begins, ends = tf.cumsum(stops - starts, exclusive=True), tf.cumsum(stops - starts)
    starts, stops = starts + tf.maximum(start - begins, 0), stops - tf.maximum(ends - stop, 0)
    kept = tf.where(starts < stops)[:, 0]
    order, starts, stops = (tf.gather(column, kept) for column in (order, starts, stops))
    room = tf.range(LANES, 2 * LANES, dtype=tf.float64)

    def append(before: tuple[tf.Tensor, tf.Tensor], rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        _, lengths = before
        lane = tf.argmin(tf.cast(lengths, tf.float64) / room)  # Of equals, the first.
        return lane, tf.tensor_scatter_nd_add(lengths, [[lane]], [rows])

    empty = tf.zeros([], tf.int64), tf.zeros([LANES], tf.int64)
    lanes, lengths = tf.scan(append, stops - starts, empty)
    places = tf.gather(lengths, lanes, batch_dims=1) - (stops - starts)
    return LaneSpans(order, starts, stops, lanes, places, lengths[-1])


def taken(lengths: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    """Returns `[LANES, len(rows)]`: how many of each number of first rows each lane gives."""

    def rest(rows: tf.Tensor, lane: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
        return rows - _scaled(rows, *lane)

    rows = tf.minimum(rows, tf.reduce_sum(lengths))
    rests = tf.scan(rest, (lengths, tf.maximum(tf.cumsum(lengths, reverse=True), 1)), rows)
    return tf.concat([rows[None], rests[:-1]], 0) - rests


def salt_of(seed: tf.Tensor, host: tf.Tensor) -> tf.Tensor:
    raw = pcg64.random_raw(pcg64.words_of(seed, host, 1), pcg64.jumps_for(1))
    return tf.bitcast(raw[0], tf.int64) & (2**32 - 1)


def _scaled(rows: tf.Tensor, part: tf.Tensor, whole: tf.Tensor) -> tf.Tensor:
    """Returns `rows * part // whole`. The products may wrap, since their difference is small."""
    near = tf.cast(tf.cast(rows, tf.float64) * (part / whole), tf.int64)
    return near + (rows * part - near * whole) // whole
