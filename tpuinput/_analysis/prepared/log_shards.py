"""Shards of a log with histories. Each has all the rows of some users, and their events."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tpuinput._analysis.prepared.periods import TimedSharding, folder_of, periods_of
from tpuinput._analysis.prepared.shards import PLACE, WrittenShard, in_order
from tpuinput._batch.id_batch import Array
from tpuinput._config.columns import user_columns
from tpuinput._config.histories.views import end_column
from tpuinput._config.model import Config, histories_of
from tpuinput._order.shuffle import permuted
from tpuinput._parse.histories import _histories, grouping, store_files
from tpuinput._parse.histories.cutting import EventStore
from tpuinput._parse.histories.events import CELLS, TIME, key_name, prefix_of
from tpuinput._parse.histories.renewal import without_cells
from tpuinput._parse.histories.store_files import StoreContents
from tpuinput._sources.blocks import Block
from tpuinput._sources.layouts import buffers_of, plain
from tpuinput._spec.errors import CapacityError, SpecError
from tpuinput._storage import objects
from tpuinput._storage.listing import list_paths
from tpuinput._storage.places import Place

# A reader holds 32 stores at a time. The larger they are, the more users a batch is drawn from.
STORE_BYTES = 2**25
_TABLE_BYTES, MAX_TABLE_BYTES = 2**27, 2**32  # Of a shard's rows and events while it is written.


def check_histories(config: Config, format: str) -> None:
    if format == "tfrecord":
        raise SpecError(
            "Histories are cut in Python, so TFRecord would gain nothing. Leave the format out. On "
            "a pod, train with --framework=jax."
        )
    if not user_columns(config):
        raise SpecError(
            "prepare keeps each user's events together, so all [histories] need one column of by "
            'in common, as in by = "userId" and by = ["userId", "session"]. Otherwise read the '
            "raw files, which needs the log in memory."
        )


class EarlierStores(NamedTuple):
    """Those of one earlier addition."""

    shards: int
    names: dict[int, str]  # By shard. One with no rows has none.

    def of_same_users(self, shard: int, shards: int) -> list[str]:
        """Each shard has an equal range of the keys' hashes."""
        first, last = shard * self.shards // shards, ((shard + 1) * self.shards - 1) // shards
        return [self.names[one] for one in range(first, last + 1) if one in self.names]


@dataclasses.dataclass(frozen=True)
class LogSharding(TimedSharding):
    stores: Place  # The folder that has, or will have, `store_files.FOLDER`.
    earlier: Sequence[EarlierStores]
    lookups: str  # As `renewal.lookups_digest` will give it to a reader.

    def shards_needed(self, sample: Block, earlier_bytes: int) -> int:
        """Goes by rows like the sample's, and by the bytes that they may need of earlier events."""
        if (table := self.parsed(sample)[1]) is None:
            return 1
        prefixes = tuple(map(prefix_of, histories_of(self.config)))
        names = [name for name in table.column_names if name.startswith(prefixes)]
        events = table.select([name for name in names if f"\0{CELLS}" not in name])
        whole, stored = (one.nbytes * self.rows // len(table) for one in (table, events))
        return int(max(whole // _TABLE_BYTES, (stored + earlier_bytes) // STORE_BYTES)) + 1

    def places_of(self, numbers: Array) -> Array:
        """The files' order decides between equal times, so rows are shuffled only at the end."""
        return numbers

    def shards_of(self, table: pa.Table) -> Array:
        keys = plain(table[key_name(user_columns(self.config))])
        hashes = _histories.hashes(*buffers_of(keys)).astype(np.int64)
        anywhere = table[PLACE].to_numpy() % self.shards
        return np.where(keys.is_null(), anywhere, hashes * self.shards >> 32)

    def write_shard(self, shard: int, parts: Iterator[bytes]) -> WrittenShard:
        table = in_order(self._within_limit(parts))
        times, histories = table[TIME].to_numpy(), histories_of(self.config)
        names = [name for one in self.earlier for name in one.of_same_users(shard, self.shards)]
        added, merged, needed, is_used = {}, {}, set[int](), np.ones(len(table), bool)
        for history in histories:
            added[history.name], users = grouping.grouped(history, table)
            earlier = (self._contents(name).histories[history.name] for name in names)
            events, origins = grouping.with_earlier(
                history, added[history.name], earlier, times.min()
            )
            ends, are_long = grouping.rows_in(history, events, users, times)
            table = table.append_column(end_column(history), pa.array(ends, pa.int32()))
            merged[history.name] = events._replace(columns=without_cells(events.columns))
            needed.update(origins)
            is_used &= are_long
        store = StoreContents(added, int(times.min()), [names[one] for one in sorted(needed)])
        content = store_files.encoded(store, self.lookups, is_open=bool(self.seconds))
        name = store_files.name_of(content)
        with objects.naming(
            place := self.stores / store_files.file_name(name), " cannot be written"
        ):
            objects.put(place, content)

        picks = np.flatnonzero(is_used)
        picks = picks[np.argsort(permuted(table[PLACE].to_numpy()[picks], self.rows, self.seed))]
        table = table.select([one for one in table.column_names if not one.startswith("\0")])
        files, size = self._by_period(picks, times[picks]), len(content)
        for period, rows in files.items():
            folder = f"{folder_of(period)}/" if self.seconds else ""
            size += self.write_rows(table.take(rows), f"{folder}{self.name_of(shard)}-{name}")
        return WrittenShard(
            len(times),
            len(picks),
            size,
            len(files),
            tuple(files),
            name,
            EventStore(merged).nbytes,
            tuple(len(one.times) for one in added.values()),
        )

    def _by_period(self, picks: Array, times: Array) -> dict[int, Array]:
        if not self.seconds:
            return {0: picks} if len(picks) else {}
        order = np.argsort(periods := periods_of(times, self.seconds), kind="stable")
        found, firsts = np.unique(periods[order], return_index=True)
        parts = np.split(picks[order], firsts[1:])
        return dict(zip(found.tolist(), parts, strict=False))

    def _contents(self, name: str) -> StoreContents:
        (file,) = list_paths([(self.stores / store_files.file_name(name)).full])
        return store_files.decoded(file, self.config)

    def _within_limit(self, parts: Iterator[bytes]) -> Iterator[bytes]:
        size = 0
        for part in parts:
            if (size := size + len(part)) > MAX_TABLE_BYTES:
                raise CapacityError(
                    f"A shard is sorted in memory, up to {MAX_TABLE_BYTES >> 30} GiB. One has "
                    "more, since a user's events must stay together. If one key is for all "
                    "unknown users, list it under missing in [data]. Otherwise use more shards."
                )
            yield part
