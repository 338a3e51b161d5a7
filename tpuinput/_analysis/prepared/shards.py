"""Parsed rows as Arrow tables, spread at random over even shards."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tpuinput._analysis.prepared.writing import write_shard
from tpuinput._analysis.runners.pieces import Piece
from tpuinput._analysis.runners.runner import Runner
from tpuinput._batch.cleaning import clean
from tpuinput._batch.id_batch import Array, offsets_of
from tpuinput._config.model import SPLIT_COLUMN, Config, FeatureSource, dense_widths, sources_of
from tpuinput._order.shuffle import permuted
from tpuinput._parse.bad_rows import BadRows, merged
from tpuinput._parse.features import parse_block
from tpuinput._parse.histories.events import CELLS
from tpuinput._parse.rows import Rows
from tpuinput._sources.blocks import Block
from tpuinput._sources.layouts import stacked
from tpuinput._spec.errors import BatchError
from tpuinput._storage import objects
from tpuinput._storage.places import Place

SHARD_BYTES = 2**26  # In memory. A thread holds about three times as much.
DENSE = "dense/all"
PLACE = "\0place"  # The column that a shard's rows are sorted by.


def ids_column(path: str) -> str:
    return f"ids/{path}"


def weights_column(path: str) -> str:
    return f"weights/{path}"


def may_pad(source: FeatureSource, format: str) -> bool:
    """Tells whether `NO_ID` may stand for an empty row, so that a column needs no offsets."""
    return format != "tfrecord" and not source.is_weighted


def shards_needed(config: Config, sample: Block, rows: int) -> int:
    """Returns how many shards of `SHARD_BYTES` so many rows like the sample's make."""
    table = table_of(config, parse_block(config, sample))
    return int(-(-rows * table.nbytes // (len(table) * SHARD_BYTES)))


def table_of(config: Config, rows: Rows) -> pa.Table:
    """Returns the rows with clean ids."""
    data = config.data
    columns = {}
    for source, raw in zip(sources_of(config), rows.ids, strict=True):
        ids = clean(source.path, source.spec, raw).ids
        columns[ids_column(source.path)] = pa.LargeListArray.from_arrays(ids.offsets, ids.values)
        if source.is_weighted:
            weights = pa.LargeListArray.from_arrays(ids.offsets, ids.weights)
            columns[weights_column(source.path)] = weights
    scalars, width = [*data.labels, *filter(None, [data.sample_weight])], sum(dense_widths(config))
    scalars += [SPLIT_COLUMN] * bool(data.split_by)
    numbers = [DENSE] * bool(width) + scalars
    cuts = offsets_of([width] * bool(width) + [1] * len(scalars))
    for name, start, stop in zip(numbers, cuts, cuts[1:], strict=False):
        values = pa.array(rows.numbers[:, start:stop].ravel())
        size = stop - start
        columns[name] = pa.FixedSizeListArray.from_arrays(values, size) if size > 1 else values
    try:
        return pa.table(columns | dict(zip(data.keep, map(pa.array, rows.kept), strict=True)))
    except (pa.ArrowException, OverflowError) as error:
        raise _mixed_types(error) from None


class WrittenShard(NamedTuple):
    taken: int  # The rows that it was given.
    rows: int  # Those that it wrote.
    file_bytes: int
    files: int = 1  # Of rows.
    periods: tuple[int, ...] = ()
    store: str = ""  # The name of its events' store, if there are histories.
    store_bytes: int = 0  # What a reader holds of that, with the events of earlier additions.
    events: tuple[int, ...] = ()  # Its own, for each history.


@dataclasses.dataclass(frozen=True)
class Sharding:
    """A row's place depends on its number and the seed alone, so any runner writes the same."""

    config: Config
    rows: int
    shards: int
    seed: int
    format: str
    folder: Place

    def write(
        self, runner: Runner, pieces: Sequence[Piece]
    ) -> tuple[dict[int, WrittenShard], BadRows]:
        """Returns the shards by number, and the bad rows. One of no good row is not written."""
        bad, written = BadRows(self.config.data), dict[int, WrittenShard]()
        for shard, result in runner.shuffle(self.scatter, pieces, self.gather):
            if isinstance(result, BadRows):
                bad.merge(result)
            else:
                written[shard] = result
        bad.check_all(self.rows)
        if (taken := sum(one.taken for one in written.values())) != self.rows - bad.count:
            raise BatchError(
                f"Only {taken} of {self.rows - bad.count} rows were written. Run it again."
            )
        with objects.naming(self.folder, " cannot be listed"):
            names = (path.rpartition("/")[2] for path in objects.files_in(self.folder))
            found = sum(name.startswith("part-") for name in names)
        if found != (files := sum(one.files for one in written.values())):
            raise BatchError(
                f"{files} shards were written, but {self.folder} has {found}. If a worker has "
                "a disk of its own at that path, write to a bucket. Otherwise run it again."
            )
        return written, bad

    def scatter(self, piece: Piece) -> Iterator[tuple[int, bytes | BadRows]]:
        """The key after the last shard's has the bad rows."""
        first, held, size = piece.first_row, [], 0
        bad = BadRows(self.config.data, quiet=True, first_row=first)
        for block in piece.blocks(self.config):
            rows, table = self.parsed(block)
            bad.add(rows.errors())
            bad.check(bad.count, lambda: self.rows)
            numbers, first = first + np.flatnonzero(~rows.skipped), first + len(rows)
            if table is None:
                continue
            held.append(table.append_column(PLACE, pa.array(self.places_of(numbers))))
            if (size := size + held[-1].nbytes) >= SHARD_BYTES // 2:
                yield from self._by_shard(held)
                held, size = [], 0
        yield from self._by_shard(held) if held else ()
        if bad.count:
            yield self.shards, bad

    def gather(self, shard: int, parts: Iterator[Any]) -> tuple[int, WrittenShard | BadRows]:
        if shard == self.shards:
            return shard, merged(parts)
        return shard, self.write_shard(shard, parts)

    def parsed(self, block: Block) -> tuple[Rows, pa.Table | None]:
        """Returns a block's rows, and a table of the good ones if there are any."""
        rows = parse_block(self.config, block)
        return rows, None if rows.skipped.all() else table_of(self.config, rows.good())

    def places_of(self, numbers: Array) -> Array:
        return permuted(numbers, self.rows, self.seed)

    def shards_of(self, table: pa.Table) -> Array:
        shards: Array = table[PLACE].to_numpy() % self.shards
        return shards

    def write_shard(self, shard: int, parts: Iterator[bytes]) -> WrittenShard:
        table = in_order(parts)
        size = self.write_rows(table, f"part-{shard:05}-of-{self.shards:05}")
        return WrittenShard(len(table), len(table), size)

    def write_rows(self, table: pa.Table, name: str) -> int:
        """Returns the file's bytes. It leaves out the columns that only placed the rows."""
        table = table.select([one for one in table.column_names if not one.startswith("\0")])
        padded = {ids_column(x.path) for x in sources_of(self.config) if may_pad(x, self.format)}
        place = self.folder / f"{name}.{self.format}"
        return write_shard(table.combine_chunks(), place, self.format, padded)

    def _by_shard(self, tables: list[pa.Table]) -> Iterator[tuple[int, bytes]]:
        table = _joined(tables)
        shards = self.shards_of(table)
        order = np.argsort(shards, kind="stable")
        table = table.take(order)
        keys, starts, counts = np.unique(shards[order], return_index=True, return_counts=True)
        for key, start, count in zip(keys.tolist(), starts, counts, strict=True):
            # Arrow's pickle of a slice would hold the whole table.
            with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as writer:
                writer.write_table(table.slice(start, count))
            yield key, sink.getvalue().to_pybytes()


def in_order(parts: Iterator[bytes]) -> pa.Table:
    """Returns the rows of a shard's parts, sorted by `PLACE`."""
    tables = (pa.ipc.open_stream(part).read_all() for part in parts)
    table = _joined(sorted(tables, key=lambda one: one[PLACE][0].as_py()))  # As on any runner.
    return table.take(np.argsort(table[PLACE].to_numpy()))


def _joined(tables: list[pa.Table]) -> pa.Table:
    """The raw cells of events may have another type in each file."""
    cells = [name for name in tables[0].column_names if f"\0{CELLS}" in name]
    try:
        table = pa.concat_tables([x.drop_columns(cells) for x in tables], promote_options="default")
    except pa.ArrowException as error:
        raise _mixed_types(error) from None
    for name in cells:
        table = table.append_column(name, stacked([one[name] for one in tables]))
    return table


def _mixed_types(error: Exception) -> BatchError:
    return BatchError(f"A column under keep needs one type in all the files: {error}")
