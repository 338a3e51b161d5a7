"""A chunk that also has its side tables' columns."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tpuinput._batch.id_batch import Array, IdBatch
from tpuinput._config.columns import used_joins
from tpuinput._config.model import Config, Join, joins_of
from tpuinput._parse.chunks import Chunk
from tpuinput._parse.joins.keys import keys_in
from tpuinput._parse.joins.side_table import ParseRows, SideTable, gathered, side_table
from tpuinput._sources.blocks import Block
from tpuinput._sources.layouts import ArrowColumn


def chunk_of(config: Config, block: Block, *, never_skips: bool = False) -> Chunk:
    return (JoinedChunk if joins_of(config) else Chunk)(config, block, never_skips=never_skips)


class Matches(NamedTuple):
    table: SideTable
    rows: Array  # For each of the chunk's rows, the side table's, or -1.


class JoinedChunk(Chunk):
    """Its joined columns read as if the file had them. Keys are looked up at their first use."""

    def __init__(self, config: Config, block: Block, *, never_skips: bool = False) -> None:
        self._joins = {name: join for join, names in used_joins(config).items() for name in names}
        self._matches: dict[str, Matches] = {}
        self._gathered: dict[str, ArrowColumn] = {}
        super().__init__(config, block, never_skips=never_skips)

    def matches(self, join: Join) -> Matches:
        if join.name not in self._matches:
            table = side_table(self.config, join)
            rows = table.index.find([self.read(name, keys_in, name) for name in join.keys])
            self._matches[join.name] = Matches(table, rows)
        return self._matches[join.name]

    def cells(self, name: str) -> ArrowColumn:
        if name not in self._joins:
            return super().cells(name)
        if name not in self._gathered:
            table, rows = self.matches(self._joins[name])
            self._gathered[name] = table.cells(name, rows)
        return self._gathered[name]

    def kept(self, name: str) -> Array:
        if name not in self._joins:
            return super().kept(name)
        table, rows = self.matches(self._joins[name])
        values = table.kept(name)[rows]
        return values if rows.min() >= 0 else np.where(rows < 0, np.array(None), values)

    def known_width(self, name: str) -> int | None:
        join = self._joins.get(name)
        return side_table(self.config, join).width(name) if join else None

    def unit_of(self, name: str) -> str:
        is_joined = name in self._joins
        return self.matches(self._joins[name]).table.unit if is_joined else super().unit_of(name)

    def already_parsed(self, name: str, parse: ParseRows, *more: Any) -> IdBatch | None:
        if name not in self._joins:
            return None
        table, rows = self.matches(self._joins[name])
        column = table.parsed(name, parse, *more)
        if column.is_bad is not None and column.is_bad[rows[rows >= 0]].any():
            return None  # Parsing the chunk's cells raises the error, or skips their rows.
        return gathered(column, rows)

    def place(self, row: int, names: Sequence[str]) -> str:
        joins = dict.fromkeys(self._joins[name] for name in names if name in self._joins)
        each = map(self.matches, joins)
        sides = [table.place(rows[row]) if rows[row] >= 0 else "no match" for table, rows in each]
        return super().place(row, names) + (f" ({'; '.join(sides)})" if sides else "")
