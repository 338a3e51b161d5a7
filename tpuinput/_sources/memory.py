"""Tables in memory: pandas', Polars' and Arrow's, or a dict of columns."""

import hashlib
from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from tpuinput._batch.id_batch import Array
from tpuinput._config.columns import needed_columns, position_in
from tpuinput._config.model import Config
from tpuinput._sources import blocks
from tpuinput._sources.blocks import Block, Index
from tpuinput._sources.layouts import ArrowColumn, Columns, array_of, lists_of, plain
from tpuinput._sources.names import Fields, plain_name
from tpuinput._spec.errors import BatchError, ShapeError
from tpuinput._storage.files import File


class HeldTable(File):
    """A table in a list of files. It has no time of change, so nothing about it is cached."""

    def __init__(self, config: Config, given: Any) -> None:
        self._config, self.table = config, table_of(config, given)
        super().__init__("the table", "", len(self.table), None, object())

    def first(self, rows: int) -> "HeldTable":
        return HeldTable(self._config, self.table[:rows])

    def sample(self, size: int, offset: int = 0) -> bytes:
        """Digests a few rows, for a state to tell this table from another."""
        parts = (self.table[at : at + 8] for at in (offset, self.size // 2, max(self.size - 8, 0)))
        cells = [str(plain(column)) for part in parts for column in part.columns]
        return hashlib.sha256(repr(cells).encode()).digest()


def table_of(config: Config, given: Any) -> pa.Table:
    """Converts only the columns that may be needed, since others may be of no Arrow type."""
    given = given.to_dict() if hasattr(given, "get_columns") else given  # Polars'.
    if not isinstance(given, Mapping) and not hasattr(given, "iloc"):
        try:
            return pa.RecordBatchReader.from_stream(given).read_all()
        except (pa.ArrowException, TypeError) as error:
            raise BatchError(f"This is neither a dict of columns nor a table: {error}") from None
    tops = ((one, position_in(one)[0], one.split(".")[0]) for one in needed_columns(config))
    wanted, pairs = {plain_name(name) for forms in tops for name in forms}, list(given.items())
    for name in given.index.names if hasattr(given, "iloc") else ():
        if name is not None and name not in given:
            pairs.append((name, given.index.get_level_values(name)))
    names = [str(name) for name, _ in pairs]
    used = {n: cells for n, (_, cells) in enumerate(pairs) if plain_name(names[n]) in wanted}
    columns = {n: column_of(names[n], cells) for n, cells in used.items()}
    nulls = pa.nulls(_common_length({names[n]: columns[n] for n in used}) if used else len(given))
    return pa.table([columns.get(n, nulls) for n in range(len(names))], names)


def columns_of(given: Mapping[str, Any]) -> tuple[Columns, int]:
    """Returns the rows too. An array costs more to make than to cut, so lists of text share one."""
    texts = {k: one for k, one in given.items() if type(one) is list and {*map(type, one)} == {str}}
    whole, at, columns = array_of(list(chain(*texts.values()))), 0, {}
    for name, cells in texts.items():
        columns[name], at = whole.slice(at, len(cells)), at + len(cells)
    columns |= {name: column_of(name, given[name]) for name in given if name not in texts}
    return columns, _common_length(columns)


def _common_length(columns: Columns) -> int:
    lengths = {len(column): name for name, column in columns.items()}
    if len(lengths) > 1:
        found = ", ".join(f'"{name}" has {rows}' for rows, name in lengths.items())
        raise ShapeError(f"The columns must have the same rows, but {found}.")
    return min(lengths, default=0)


def column_of(name: str, cells: Any) -> ArrowColumn:
    try:
        if isinstance(cells, list | tuple):
            return array_of(cells)
        if isinstance(cells, pa.Array | pa.ChunkedArray):
            return cells
        if getattr(getattr(cells, "dtype", None), "type", None) is np.object_:
            return array_of(cells.tolist())
        if hasattr(cells, "to_arrow"):  # Polars'.
            return cells.to_arrow()
        if not hasattr(cells, "to_numpy"):  # Not pandas', whose nulls NumPy would lose.
            cells = np.asarray(cells)
            cells = np.require(cells, cells.dtype.newbyteorder("="), "A")
        if cells.ndim != 2:
            return pa.array(cells)
        return lists_of(np.arange(len(cells) + 1) * cells.shape[1], pa.array(cells.ravel()), "item")
    except (pa.ArrowException, TypeError, ValueError, RecursionError) as error:
        reason = f"must be a list or an array of numbers, text, or lists of either: {error}"
        raise BatchError(f'column "{name}" {reason}') from None


class TableSource:
    def __init__(self, file: HeldTable, config: Config) -> None:
        self._file, self._fields = file, Fields(file, config, file.table.schema)

    def index(self, most_seek_points: int) -> Index:
        return blocks.random_access_index(self._file.size, most_seek_points)

    @cached_property
    def row_bytes(self) -> int:
        columns = self._fields.pick(self._file.table, 0).values()
        return sum(int(column.nbytes) for column in columns) // self._file.size

    def prefetch(self, start: int, stop: int, seek_points: Array) -> None:
        return None

    def blocks(self, start: int, stop: int, seek_points: Array, *, small: bool) -> Iterator[Block]:
        table, rows = self._file.table, self._file.size
        size = blocks.block_rows(rows, rows and rows * self.row_bytes)
        for first in range(start, stop := min(stop, rows), size):
            part = table[first : min(first + size, stop)]
            load = partial(self._fields.pick, part, first)
            numbers = range(first + 1, first + len(part) + 1)
            load_batch = partial(self._fields.placed_table, part)
            yield Block(self._file, "row", numbers, load, load_batch=load_batch)
