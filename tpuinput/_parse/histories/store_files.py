"""A store of events as a file of a prepared folder, and the stores that a reader holds.

    data/[period=N/]part-ADDITION-SHARD-NAME.arrow    rows, in random order
    data/_events/NAME.arrow                           the events of those rows' users

NAME is a digest of the store's bytes, so rows can never be read with another store than their own.
A store is a compressed Arrow file with one row. For each history it has a list for each of its
`EventColumns`, and a list of each user's number of events. With periods it also has the users' keys
and the events' times, by which later additions find and order them, and the cells of `renewal.py`.
"""

import hashlib
import json
import os
import re
import threading
import weakref
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tpuinput._batch.id_batch import Array, offsets_of
from tpuinput._config.histories import views
from tpuinput._config.model import Config, histories_of
from tpuinput._pack.machine import memory_limit
from tpuinput._parse.features import parse_block
from tpuinput._parse.histories.cutting import EventStore
from tpuinput._parse.histories.events import CELLS, numbers_name
from tpuinput._parse.histories.grouping import Events, with_earlier
from tpuinput._parse.histories.renewal import lookups_digest, renewed
from tpuinput._parse.rows import Rows
from tpuinput._sources.blocks import Block
from tpuinput._spec.errors import BatchError, SpecError, within
from tpuinput._storage.documents import check_version
from tpuinput._storage.files import File
from tpuinput._storage.listing import list_beside

VERSION = 1
FOLDER = "_events"  # A listing of the rows' files skips it, by its name.
DRAFT_PREFIX = "_adding-"  # Of a folder in data/, whose rows are not yet part of it.
_KEPT_BYTES = 2**29  # Of stores that no row in hand needs.
_KEPT_SHARE = 16  # Of the machine's memory, for periods: each needs the stores of the last again.
_ROWS_PATH = re.compile(
    rf"(?s)(.*?)(?:{DRAFT_PREFIX}\w+/)?(period=[^/]*/)?part-\d+-\d+-([0-9a-f]{{16}})\.\w+"
)
_SIZES, _KEYS, _TIMES, _METADATA = "sizes", "keys", "time_steps", b"tpuinput"


class StoreContents(NamedTuple):
    histories: Mapping[str, Events]
    since: int = 0  # The earliest time of its rows.
    earlier: Sequence[str] = ()  # The stores that its rows need too, oldest first.


def name_of(content: bytes | pa.Buffer) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def file_name(name: str) -> str:
    return f"{FOLDER}/{name}.arrow"


def encoded(store: StoreContents, lookups: str, *, is_open: bool) -> pa.Buffer:
    """With `is_open`, later additions can use it."""
    columns, units = {}, {}
    for history, events in store.histories.items():
        found = events.columns | {_SIZES: pa.array(np.diff(events.offsets))}
        if is_open:  # Small steps compress far better than times do.
            unit = units[history] = int(np.gcd.reduce(events.times)) or 1
            found |= {
                _KEYS: events.keys,
                _TIMES: pa.array(np.diff(events.times // unit, prepend=0)),
            }
        for name, column in found.items():
            columns[f"{history}/{name}"] = pa.LargeListArray.from_arrays([0, len(column)], column)
    notes = {"version": VERSION, "since": store.since, "earlier": store.earlier, "units": units}
    if is_open and lookups:
        notes["lookups"] = lookups
    table = pa.table(columns, metadata={_METADATA: json.dumps(notes)})
    options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False, allow_64bit=True)
    with pa.ipc.new_file(sink := pa.BufferOutputStream(), table.schema, options=options) as writer:
        writer.write_table(table)
    return sink.getvalue()


def decoded(file: File, config: Config, *, to_merge: bool = True) -> StoreContents:
    """Unless `to_merge`, a store that needs no earlier one comes with no keys and no times."""
    # A later addition may have made a column of integers one of floats.
    types = {numbers_name(k): kind for k, kind in (config.data.sequence_types or {}).items()}
    download = file.download([(0, file.size)])
    with file.reading(), file.open(download and download.start(is_due=True)) as stream:
        content = stream.read_buffer()
    if not file.path.endswith(file_name(name_of(content))):
        raise file.damaged("its bytes do not have the digest in its name")
    schema = pa.ipc.open_file(content).schema
    notes = json.loads(schema.metadata[_METADATA])
    with within(file.name):
        check_version("event store", notes["version"], VERSION)
    unused: tuple[str, ...] = () if to_merge or notes["earlier"] else (_KEYS, _TIMES)
    if notes.get("lookups") == lookups_digest(config):
        unused += (CELLS,)
    names = (name.partition("/")[2] for name in schema.names)
    fields = [number for number, name in enumerate(names) if not name.startswith(unused)]
    options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=fields)
    batch = pa.ipc.open_file(content, options=options).get_batch(0)
    lists: dict[str, dict[str, pa.Array]] = {}
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        history, _, key = name.partition("/")
        values = column.values.cast(types[key], safe=False) if key in types else column.values
        lists.setdefault(history, {})[key] = values
    histories = {}
    for history, columns in lists.items():
        offsets, keys = offsets_of(columns.pop(_SIZES)), columns.pop(_KEYS, pa.nulls(0))
        steps = columns.pop(_TIMES, pa.array([], pa.int64())).to_numpy()
        times = np.cumsum(steps) * notes["units"].get(history, 1)
        histories[history] = Events(renewed(config, history, columns, file), offsets, keys, times)
    return StoreContents(histories, notes["since"], notes["earlier"])


class PreparedRows:
    """Parses the rows of a prepared folder, and reads the stores that they name.

    Threads may share one. A store stays in memory while any of its rows does.
    """

    def __init__(self, config: Config) -> None:
        self._config, self._stored = config, views.as_stored(config)
        self.renew_locks()
        self._in_use = weakref.WeakValueDictionary[str, EventStore]()
        self._kept, self._kept_bytes = OrderedDict[str, EventStore](), 0

    def renew_locks(self) -> None:
        """For a forked child, in which the threads that held them are gone."""
        self._lock = threading.Lock()
        self._loading = weakref.WeakValueDictionary[str, threading.Lock]()

    def parse(self, block: Block, *, check_ids: bool = True) -> Rows:
        """Like `parse_block`, but gives what `EventStore.attached_to` does."""
        store, histories = self._store_of(block.file), histories_of(self._config)
        rows = parse_block(self._stored, block, check_ids=check_ids)
        count = len(rows.lazy_ids) - len(histories)
        ends: list[Array] = [one.values.astype(np.int64) for one in rows.ids[count:]]
        for history, stops in zip(histories, ends, strict=True):
            if len(stops) != len(rows) or stops.view(np.uint64).max() > store.size(history.name):
                raise block.file.damaged(f'"{views.end_column(history)}" does not fit its events')
        parsed = Rows(rows.ids[:count], rows.numbers, rows.kept, rows.bad)
        return store.attached_to(parsed, self._config, ends)

    def _store_of(self, rows: File) -> EventStore:
        found = _ROWS_PATH.fullmatch(rows.path)
        if rows.is_local and not (found and os.path.isdir(found[1] + FOLDER)):  # Perhaps a link.
            found = _ROWS_PATH.fullmatch(rows.real_path) or found
        if not found:
            raise BatchError(
                f"{rows.name} does not have the name that tpuinput prepare gave it, which tells "
                "where its histories are. Put the name back, or prepare again."
            )
        folder, period, name = found.groups()
        most = max(_KEPT_BYTES, memory_limit() // _KEPT_SHARE * bool(period))
        with self._lock:
            loading = self._loading.setdefault(name, threading.Lock())
        with loading:
            if (store := self._in_use.get(name)) is None:
                store = self._in_use[name] = self._loaded(rows, folder, name)
        with self._lock:
            self._kept_bytes += store.nbytes * (self._kept.pop(name, None) is None)
            self._kept[name] = store
            while self._kept_bytes > most:
                self._kept_bytes -= self._kept.popitem(last=False)[1].nbytes
        return store

    def _loaded(self, rows: File, folder: str, name: str) -> EventStore:
        def contents(name: str, to_merge: bool = True) -> StoreContents:
            try:
                return decoded(
                    list_beside(rows, folder + file_name(name)), self._config, to_merge=to_merge
                )
            except FileNotFoundError as error:
                raise SpecError(
                    f"{error} is missing, and holds events for the histories of {rows.name}. Copy "
                    f"all of a prepared folder's data, and delete nothing in {FOLDER}."
                ) from None

        latest, merged = contents(name, to_merge=False), {}
        for history in histories_of(self._config):
            earlier = (contents(one).histories[history.name] for one in latest.earlier)
            merged[history.name], _ = with_earlier(
                history, latest.histories[history.name], earlier, latest.since
            )
        return EventStore(merged)
