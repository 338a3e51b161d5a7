"""One history's events, grouped by user and oldest first, and where each row's own ones end."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import compute

from tpuinput._batch.id_batch import Array, offsets_of
from tpuinput._config.model import History
from tpuinput._parse.histories import _histories
from tpuinput._parse.histories.events import TIME, EventColumns, counts_name, key_name, prefix_of
from tpuinput._sources.layouts import plain
from tpuinput._spec.errors import BatchError

_ORIGIN = "\0origin"  # While stores are merged: the number of the one that an event is from.
_LOOSE_EVENTS = 2**20  # That may wait to be merged, beside as many as have been.


class Events(NamedTuple):
    columns: EventColumns
    offsets: Array  # They cut the events by user. A user may have none.
    keys: pa.Array  # Each user's.
    times: Array  # Each event's, in nanoseconds.

    def ends(self, users: Array, times: Array) -> Array:
        """Returns for each row where its user's events stop being earlier than the row."""
        return _histories.first_not_before(self.times, self.offsets, users, times)

    def taken(self, picks: Array, offsets: Array, keys: pa.Array) -> "Events":
        columns = {name: column.take(picks) for name, column in self.columns.items()}
        return Events(columns, offsets, keys, self.times[picks])


def grouped(history: History, log: pa.Table) -> tuple[Events, Array]:
    """Returns the events of a table of `LogParser`, and each row's user among them.

    Events with equal times keep the table's order. All rows with no key share a user, who has no
    events.
    """
    encoded = compute.dictionary_encode(plain(log[key_name(history.by)]), null_encoding="encode")
    users, times = encoded.indices.to_numpy().astype(np.int64), log[TIME].to_numpy()
    picks = np.flatnonzero(log[counts_name(history)].to_numpy())
    prefix, keys = prefix_of(history), encoded.dictionary
    names = [name for name in log.column_names if name.startswith(prefix)]
    every = Events({k.removeprefix(prefix): plain(log[k]) for k in names}, picks[:0], keys, times)
    offsets = offsets_of(np.bincount(users[picks], minlength=len(keys)))
    return every.taken(picks[_order(users[picks], times[picks])], offsets, keys), users


def _order(users: Array, times: Array) -> Array:
    """Sorts by user and then by time, and keeps the order of equal ones."""
    by_time = np.argsort(times, kind="stable")  # It is quick on times that are in order already.
    users = users[by_time]
    order = np.argsort(users.astype(np.uint16), kind="stable")  # NumPy radix-sorts 16 bits.
    if users.max(initial=0) >> 16:
        order = order[np.argsort((users[order] >> 16).astype(np.uint16), kind="stable")]
    return by_time[order]


def rows_in(history: History, events: Events, users: Array, times: Array) -> tuple[Array, Array]:
    """Returns where each row's history ends, or 0 if it is empty; and if it has `min_length`."""
    ends = events.ends(users, times)
    earlier = ends - events.offsets[users]
    return np.where(earlier > 0, ends, 0), earlier >= history.min_length


def with_earlier(
    history: History, latest: Events, stores: Iterable[Events], since: int
) -> tuple[Events, list[int]]:
    """Merges in what rows from the time `since` on need of earlier stores, for the same users.

    The stores come oldest first, which decides between equal times, and are held one at a time. It
    also returns the numbers of those that gave any event. They alone give the same result.
    """

    def needed(events: Events) -> Events:
        """Keeps the users of `latest`, in that order, and drops their events that are too old."""
        places = np.array(compute.index_in(latest.keys, events.keys).fill_null(-1), np.int64)
        users, sizes = places[places >= 0], np.zeros(len(places), np.int64)
        starts = events.ends(users, np.full(len(users), since)) - history.events_needed
        starts = np.maximum(starts, events.offsets[users])
        sizes[places >= 0] = lengths = events.offsets[users + 1] - starts
        cuts = offsets_of(lengths)
        picks = np.repeat(starts - cuts[:-1], lengths) + np.arange(cuts[-1])
        return events.taken(picks, offsets_of(sizes), latest.keys)

    held: list[Events] = []
    for number, store in enumerate(stores):
        held.append(part := needed(store))
        part.columns[_ORIGIN] = pa.array(np.full(len(part.times), number, np.int32))
        if sum(len(one.times) for one in held[1:]) > len(held[0].times) + _LOOSE_EVENTS:
            held = [needed(_merged(held))]
    if not held:
        return latest, []
    earlier = needed(_merged(held))
    origins = np.unique(earlier.columns.pop(_ORIGIN)).tolist()
    return _merged([earlier, latest]), origins


def _merged(parts: list[Events]) -> Events:
    """The parts have the same users."""
    first, sizes = parts[0], [np.diff(one.offsets) for one in parts]
    users = np.concatenate([np.repeat(np.arange(len(first.keys)), one) for one in sizes])
    columns = {k: pa.concat_arrays([one.columns[k] for one in parts]) for k in first.columns}
    every = first._replace(columns=columns, times=np.concatenate([one.times for one in parts]))
    return every.taken(_order(users, every.times), offsets_of(sum(sizes)), first.keys)


def no_events(history: History) -> BatchError:
    """Returns the error for a log in which no row is an event, which is nearly always a mistake."""
    wanted = [f'a value in "{name}"' for name in history.by]
    wanted += [f'one of {list(values)} in "{name}"' for name, values in history.where.items()]
    return BatchError(
        f"Every history of [histories.{history.name}] would be empty, since no row has "
        f"{' and '.join(wanted)}. Check how the files spell them."
    )


def no_rows_left(histories: Iterable[History]) -> BatchError:
    wanted = [f"{x.min_length} in [histories.{x.name}]" for x in histories if x.min_length]
    return BatchError(
        f"No row has as many earlier events as min_length asks for: {', '.join(wanted)}. Lower it, "
        "or check the keys by and time. An event at the same time as a row does not count."
    )
