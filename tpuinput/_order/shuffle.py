"""The layout of `shuffle=True`: which row goes to which host, step and place in the batch.

1. `cut`: each file is cut at seek points into spans of up to about 65,536 rows, for any seed.
2. `assign_lanes`: the seed orders the spans. Each host takes one equal run of that order, and
   appends each span to the least full of its `LANES` lanes. The last has twice the first's room.
3. `taken`: the host reads its lanes side by side, each at a pace in proportion to its length. A
   window is its next `window_rows`: a slice of each lane, one after the other.
4. `mixed`: the window's rows are permuted, and cut into batches.

A window is the shuffle buffer: by default 65,536 rows or 128 MiB, rounded up to whole batches. Each
lane also holds one block of up to 8 MiB, or 16 MiB in Arrow and Parquet.

It is all arithmetic on row counts. Stored states rely on it, so a change needs a new state version.
"""

import heapq
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tpuinput._batch import _rows
from tpuinput._batch.id_batch import Array
from tpuinput._spec.checks import round_up

LANES = 32
WINDOW_ROWS = 2**16
WINDOW_BYTES = 2**27
SPAN_ROWS = 2**16  # Longer spans would be read no faster.
_LOW = 2**32 - 1
_FACTORS = (0x21F0AAAD, 0x735A2D97, 0x2C1B3C6D, 0x297A2D39)  # Odd, and under 2^31.
_LEAST_BITS = 12  # Fewer would leave the rounds too little to mix.


class Span(NamedTuple):
    """The rows of one file from `start` up to `stop`."""

    file: int
    start: int
    stop: int


def window_rows(row_bytes: int, batch_size: int) -> int:
    """Returns the default size of a window, for rows that take so much memory."""
    return round_up(max(min(WINDOW_BYTES // max(row_bytes, 1), WINDOW_ROWS), 1), batch_size)


def cut(
    counts: Sequence[int], starts: Sequence[Array], num_hosts: int, most: int = SPAN_ROWS
) -> Array:
    """Returns `[spans, 3]`, the fields of `Span`, given each file's seek points."""
    wanted = max(min(sum(counts) // (2 * LANES * num_hosts), most), 1)
    spans = [np.zeros((0, 3), np.int64)]
    for file, (count, rows) in enumerate(zip(counts, starts, strict=True)):
        rows = np.append(0, rows)
        rows = rows[rows < count]
        firsts = rows[np.unique(rows // wanted, return_index=True)[1]]
        stops = np.append(firsts, count)[1:]
        spans.append(np.stack([np.full_like(firsts, file), firsts, stops], axis=1))
    return np.concatenate(spans)


def places(spans: Array, num_hosts: int) -> float:
    """Returns from about how many places in the data a batch is drawn."""
    sizes = (spans[:, 2] - spans[:, 1]).astype(float)
    return min(max(float(sizes.sum() ** 2 / (sizes**2).sum()) / num_hosts, 1), LANES)


def random_order(seed: int | Sequence[int], count: int) -> Array:
    # NumPy keeps a bit generator's raw stream the same in every release.
    return np.argsort(np.random.PCG64(seed).random_raw(count), kind="stable")


def assign_lanes(spans: Array, seed: int, start: int, stop: int) -> list[list[Span]]:
    """Returns the lanes of the host that takes rows `start` up to `stop` of the seed's order."""
    spans = spans[random_order(seed, len(spans))]
    ends = np.cumsum(spans[:, 2] - spans[:, 1])
    begins = ends - (spans[:, 2] - spans[:, 1])
    spans[:, 1] += np.maximum(start - begins, 0)
    spans[:, 2] -= np.maximum(ends - stop, 0)
    lanes: list[list[Span]] = [[] for _ in range(LANES)]
    least_full = [(0.0, lane, 0) for lane in range(LANES)]
    for span in map(Span._make, spans[spans[:, 1] < spans[:, 2]].tolist()):
        _, lane, rows = least_full[0]
        lanes[lane].append(span)
        rows += span.stop - span.start
        # Lanes of one length would all need their next block at once, and the work come in bursts.
        heapq.heapreplace(least_full, (rows / (LANES + lane), lane, rows))
    return [lane for lane in lanes if lane]


def length(lane: Sequence[Span]) -> int:
    return sum(span.stop - span.start for span in lane)


def after(lane: Sequence[Span], rows: int) -> list[Span]:
    """Returns a lane without its first `rows`."""
    rest = []
    for file, start, stop in lane:
        if start + rows < stop:
            rest.append(Span(file, start + rows, stop))
        rows = max(rows - (stop - start), 0)
    return rest


def before(lane: Sequence[Span], rows: int) -> list[Span]:
    """Returns the first `rows` of a lane."""
    head = []
    for file, start, stop in lane:
        if rows > 0:
            head.append(Span(file, start, min(stop, start + rows)))
        rows -= stop - start
    return head


def taken(lengths: Sequence[int], rows: int) -> list[int]:
    """Returns how many of a host's first `rows` each lane gives. None falls as `rows` grows."""
    shares, left = [], sum(lengths)
    rows = min(rows, left)
    for lane_rows in lengths:
        shares.append(rows * lane_rows // left)
        rows, left = rows - shares[-1], left - lane_rows
    return shares


def salt_of(seed: int, host_index: int) -> int:
    return int(np.random.PCG64([seed, host_index, 1]).random_raw()) & _LOW


def bits_for(most_rows: int) -> int:
    """Returns the argument of `mixed` for a host whose largest window has so many rows."""
    return max((most_rows - 1).bit_length(), _LEAST_BITS)


def mixed(rows: Any, bits: Any, number: Any, salt: Any, arange: Any = np.arange) -> Any:
    """Returns the order of the `rows` of window `number`.

    Each round maps the numbers below a power of two onto themselves, which is several times as fast
    as a sort. It uses operators alone and stays below 2^63, so that TensorFlow can run it too.
    """
    order, mask = arange(2**bits), 2**bits - 1
    for factor, key in _rounds(number, salt):
        order = (order * factor + key) & mask
        order ^= order // 2 ** (bits // 2)
    return order[order < rows]


def natively_mixed(rows: int, bits: int, number: int, salt: int) -> Array:
    """Returns what `mixed` does, in one call that releases the GIL."""
    _rows.mix(_rounds(number, salt), bits, order := np.empty(rows, np.int64))
    return order


def _rounds(number: Any, salt: Any) -> list[tuple[int, Any]]:
    key, rounds = (number + salt) & _LOW, []
    for factor in _FACTORS:
        rounds.append((factor, key := _scrambled(key ^ salt ^ factor)))
    return rounds


def _scrambled(x: Any) -> Any:
    """A one-to-one hash of 32 bits."""
    x = ((x ^ (x // 2**16)) * _FACTORS[0]) & _LOW
    x = ((x ^ (x // 2**15)) * _FACTORS[1]) & _LOW
    return x ^ (x // 2**15)


def permuted(numbers: Array, count: int, seed: int) -> Array:
    """Returns where a seeded permutation of `range(count)` takes these numbers.

    A Feistel network permutes the next power of four. A result past the end goes through again.
    """
    half = max(-(-(count - 1).bit_length() // 2), 1)
    keys, low = np.random.PCG64([seed, 2]).random_raw(6).tolist(), 2**half - 1
    places, open_ones = numbers.copy(), np.arange(len(numbers))
    while len(open_ones):
        left, right = places[open_ones] >> half, places[open_ones] & low
        for key in keys:
            left, right = right, left ^ (_scrambled(right ^ (key & _LOW)) & low)
        places[open_ones] = left << half | right
        open_ones = open_ones[places[open_ones] >= count]
    return places
