"""Parsed rows as Arrow tables, spread at random over even shards."""

import dataclasses
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from pyarrow import fs

from tpuinput._analysis.offline.writing import write_shard
from tpuinput._analysis.runners.pieces import Piece
from tpuinput._batch.cleaning import clean
from tpuinput._batch.id_batch import offsets_of
from tpuinput._config.model import SPLIT_COLUMN, Config, FeatureSource, dense_widths, sources_of
from tpuinput._order.shuffle import permuted
from tpuinput._parse.chunks import Chunk
from tpuinput._parse.features import rows_of
from tpuinput._sources.blocks import Block
from tpuinput._spec.errors import BatchError

SHARD_BYTES = 2**26  # In memory. A thread holds about three times as much.
DENSE = "dense/all"
_PLACE = "\0place"  # The column of each row's place in the output.


def ids_column(path: str) -> str:
    return f"ids/{path}"


def weights_column(path: str) -> str:
    return f"weights/{path}"


def may_pad(source: FeatureSource, format: str) -> bool:
    """Tells whether `NO_ID` may stand for an empty row, so that a column needs no offsets."""
    return format != "tfrecord" and not source.is_weighted


def table_of(config: Config, block: Block) -> pa.Table:
    """Returns a block's rows, with clean ids and the dense transform applied."""
    rows, data = rows_of(Chunk(config, block)), config.data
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


@dataclasses.dataclass(frozen=True)
class Sharding:
    """A row's place depends on its number and the seed alone, so any runner writes the same."""

    config: Config
    rows: int
    shards: int
    seed: int
    format: str
    system: fs.FileSystem
    folder: str

    def scatter(self, piece: Piece) -> Iterator[tuple[int, bytes]]:
        first, held, size = piece.first_row, [], 0
        for block in piece.blocks(self.config):
            held.append(table_of(self.config, block))
            if (size := size + held[-1].nbytes) >= SHARD_BYTES // 2:
                yield from self._by_shard(held, first)
                first, held, size = first + sum(map(len, held)), [], 0
        yield from self._by_shard(held, first) if held else ()

    def gather(self, shard: int, parts: Iterator[bytes]) -> int:
        """Writes one shard, and returns its rows."""
        table = _joined([pa.ipc.open_stream(part).read_all() for part in parts])
        table = table.take(np.argsort(table[_PLACE].to_numpy())).drop_columns(_PLACE)
        path = f"{self.folder}/part-{shard:05}-of-{self.shards:05}.{self.format}"
        table = table.combine_chunks()
        padded = {ids_column(x.path) for x in sources_of(self.config) if may_pad(x, self.format)}
        write_shard(table, self.system, path, self.format, padded)
        return len(table)

    def _by_shard(self, tables: list[pa.Table], first: int) -> Iterator[tuple[int, bytes]]:
        table = _joined(tables)
        places = permuted(first + np.arange(len(table)), self.rows, self.seed)
        shards = places % self.shards
        order = np.argsort(shards, kind="stable")
        table = table.append_column(_PLACE, pa.array(places)).take(order)
        keys, starts, counts = np.unique(shards[order], return_index=True, return_counts=True)
        for key, start, count in zip(keys.tolist(), starts, counts, strict=True):
            # Arrow's pickle of a slice would hold the whole table.
            with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as writer:
                writer.write_table(table.slice(start, count))
            yield key, sink.getvalue().to_pybytes()


def _joined(tables: list[pa.Table]) -> pa.Table:
    try:
        return pa.concat_tables(tables, promote_options="default")
    except pa.ArrowException as error:
        raise _mixed_types(error) from None


def _mixed_types(error: Exception) -> BatchError:
    return BatchError(f"A column under keep needs one type in all the files: {error}")
