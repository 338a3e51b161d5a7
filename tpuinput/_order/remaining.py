"""Which rows remain, however often the hosts and the batch size have changed.

Rows are known by their positions in one fixed order. Hosts split the positions that remain into
equal runs, and each takes rows from the front of its run. So three numbers tell what a slice took.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tpuinput._batch.id_batch import Array, offsets_of

UNCOUNTED = 2**62  # The rows of files that one host reads in order, and so need not count.


class RowsTaken(NamedTuple):
    """The first `rows` that remained were split among `hosts`, and each host took `each`."""

    hosts: int
    rows: int
    each: int


def host_bounds(rows: int, hosts: int) -> Array:
    """Returns the offsets that cut rows into one run for each host."""
    return -(-rows * np.arange(hosts + 1) // hosts)


def remaining(rows: int, history: Sequence[RowsTaken]) -> Array:
    """Returns `[ranges, 2]`: the start and stop of each range of positions that no host took."""
    ranges = np.array([[0, rows]])
    for hosts, shared, each in history:
        starts = host_bounds(shared, hosts)
        stops = np.append(starts[1:], UNCOUNTED)
        starts[:-1] = np.minimum(starts[:-1] + each, stops[:-1])
        ranges = picked(ranges, np.stack([starts, stops], axis=1))
    return ranges


def picked(ranges: Array, picks: Array) -> Array:
    """Returns parts of the ranges. `picks` are rising ranges that count only the rows in those."""
    offsets = offsets_of(ranges[:, 1] - ranges[:, 0])
    picks = np.minimum(picks, offsets[-1]).ravel()
    edges = np.union1d(offsets, picks)
    pieces = np.stack([edges[:-1], edges[1:]], axis=1)
    pieces = pieces[np.searchsorted(picks, pieces[:, 0], side="right") % 2 == 1]
    source = np.searchsorted(offsets, pieces[:, 0], side="right") - 1
    moved: Array = pieces + (ranges[source, 0] - offsets[source])[:, None]
    return moved


def extended(history: Sequence[RowsTaken], new: RowsTaken) -> list[RowsTaken]:
    """Returns the history with `new`, which adds no entry if the same runs were only continued."""
    if not new.each:
        return list(history)
    if new.hosts == 1:  # Then it does not matter how many rows there were.
        new = new._replace(rows=new.each)
    if history and (last := history[-1]).hosts == new.hosts:
        if new.hosts == 1:
            return [*history[:-1], RowsTaken(1, last.each + new.each, last.each + new.each)]
        if new.rows == last.rows - last.hosts * last.each:
            return [*history[:-1], last._replace(each=last.each + new.each)]
    return [*history, new]
