"""A side table in memory: its cells, the index of its keys, and each column once it is parsed."""

import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from tpuinput._batch import id_batch, runs
from tpuinput._batch.id_batch import Array, IdBatch, offsets_of, ragged, row_of, uniform
from tpuinput._config import columns, model
from tpuinput._config.data_section import LAYOUT_KEYS
from tpuinput._config.model import Config, Data, Join
from tpuinput._parse.chunks import Chunk
from tpuinput._parse.columns import with_missing
from tpuinput._parse.faults import BadCells
from tpuinput._parse.joins.keys import KeyColumn, KeyIndex, keys_in
from tpuinput._parse.numbers import first_width
from tpuinput._parse.rows import joined_kept, narrowed
from tpuinput._sources import layouts
from tpuinput._sources.blocks import NO_SEEK_POINTS
from tpuinput._sources.digests import sampled_digest, samples_for
from tpuinput._sources.formats import open_source
from tpuinput._sources.layouts import ArrowColumn
from tpuinput._spec.checks import quoted
from tpuinput._spec.errors import BatchError, CapacityError, Error, SpecError, within
from tpuinput._spec.rules import Fault
from tpuinput._storage.files import File
from tpuinput._storage.listing import list_paths

MAX_SIDE_ROWS, MAX_SIDE_BYTES = 2**28, 32 * 2**30  # The bytes are of the columns that are used.
_T = TypeVar("_T")

ParseRows = Callable[..., IdBatch]  # From a column, `[data]` and more, to a row for each cell.


class ParsedColumn(NamedTuple):
    rows: IdBatch
    is_bad: Array | None  # Which cells cannot be parsed, and so are as empty ones. None for none.
    empty: IdBatch  # The one row that an empty cell gives.


def side_tables(config: Config) -> dict[Join, "SideTable"]:
    """Returns those that the config uses, and reads any that it has not used yet."""
    return {join: side_table(config, join) for join in columns.used_joins(config)}


def side_table(config: Config, join: Join) -> "SideTable":
    names = columns.used_joins(config)[join]
    with _lock_of(join):
        held: list[SideTable] = join.held.setdefault("tables", [])
        for table in held:
            if table.names.issuperset(names):
                return table
        with _naming(join):
            table = SideTable(config, join, names)
        table.check_keys()
        held.append(table)
        return table


def side_files(config: Config) -> list[File]:
    return [file for join in columns.used_joins(config) for file in files_of(join)]


def files_of(join: Join) -> list[File]:
    """Returns the side table's files, as they were when they were first asked for."""
    with _lock_of(join), within(f"[joins.{join.name}]"):
        if "files" not in join.held:
            files = list_paths(join.paths)
            digests = [sampled_digest(file, samples_for(len(files))) for file in files]
            if join.held.setdefault("digests", digests) != digests:
                raise SpecError(
                    f"{quoted(join.files, most=3)} has changed since this config read it, before "
                    "it was pickled or copied. Load the config again."
                )
            join.held["files"] = files
        return list(join.held["files"])


def _lock_of(join: Join) -> "threading.RLock":
    """Threads must not each read the same table, nor wait for that of another config."""
    lock: threading.RLock = join.held.setdefault("lock", threading.RLock())
    return lock


@contextmanager
def _naming(join: Join) -> Iterator[None]:
    files_of(join)
    try:
        yield
    except Error as error:
        where = f"go under [joins.{join.name}], and not [data]"
        error.args = (
            f"{error} For this side table, optional and the keys for text files {where}.",
        )
        raise


def _config_of_files(config: Config, join: Join, names: Sequence[str]) -> Config:
    """Returns a config that needs the side table's columns, under its own names for them."""
    data = config.data
    sources = [columns.one_word(key) for key in join.side_keys]
    # They tell a reader the separators and the words.
    for source in (one.of_event for one in model.sources_of(config)):
        for name in filter(names.__contains__, (*source.columns, source.weights)):
            sources.append(replace(source, column=join.own_name(str(name)), weights=None))
    rules = ("missing", "decimal", "strip_spaces", "hash_booleans")
    settings = {key: getattr(data, key) for key in rules}
    settings |= {key: getattr(join.layout, key) for key in LAYOUT_KEYS}
    settings["empty_lines"] = join.layout.empty_lines or "skip"  # A row needs its key.
    side = Data(**settings, keep=tuple(map(join.own_name, names)))
    config = model.with_other_columns(model.with_histories(replace(config, data=side), ()), {})
    return model.with_joins(model.with_sources(config, sources), ())


class SideTable:
    """Threads may share one. Columns have the config's names, such as "movies.genres".

    Attributes:
        names: The columns that it holds.
        index: Finds a row by its key.
    """

    def __init__(self, config: Config, join: Join, names: Sequence[str]) -> None:
        self.names, self._join, self._data = frozenset(names), join, config.data
        self._chunks: list[Chunk] = []
        self._known: dict[Hashable, Any] = {}
        keys, rows, size = [], 0, 0
        side = _config_of_files(config, join, names)
        for file in files_of(join):
            source = open_source(file, side)
            for block in source.blocks(0, sys.maxsize, NO_SEEK_POINTS, small=False):
                # Skipping a line would silently empty the cells of all the rows that match it.
                self._chunks.append(chunk := Chunk(side, block, never_skips=True))
                keys.append([chunk.read(name, keys_in, name) for name in join.side_keys])
                size += sum(column.nbytes for column in chunk.columns.values())
                self._check_size(rows := rows + len(block.numbers), size)
        if not self._chunks:
            raise BatchError(f"There are no rows in {quoted(join.files, most=3)}.")
        self._starts = offsets_of([len(chunk.loaded) for chunk in self._chunks])
        self.index = KeyIndex([KeyColumn(parts) for parts in zip(*keys, strict=True)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def _check_size(self, rows: int, size: int) -> None:
        if rows > MAX_SIDE_ROWS or size > MAX_SIDE_BYTES:
            raise CapacityError(
                f"A side table is held in memory, and may have {MAX_SIDE_ROWS:,} rows and "
                f"{MAX_SIDE_BYTES >> 30} GiB. Join {self._join.files[0]} to the data before "
                "tpuinput reads it."
            )

    def check_keys(self) -> None:
        if self.index.repeat:
            again, first = self.index.repeat
            chunk, row = self._chunk_with(again)
            cells = [chunk.cell(row, name) for name in self._join.side_keys]
            raise BatchError(
                f"{self.key_place(again)}: {self.place(first)} has the same key, "
                f"and [joins.{self._join.name}] needs one row for each. Remove one of them.",
                row=int(chunk.block.numbers[row]),
                value=tuple(cells) if cells[1:] else cells[0],
            )

    def place(self, row: int) -> str:
        """Describes where a row is in the files."""
        chunk, at = self._chunk_with(row)
        return f"{chunk.block.file.name}, {chunk.block.unit} {chunk.block.numbers[at]}"

    def key_place(self, row: int) -> str:
        """Describes where a row is, and its key."""
        chunk, at = self._chunk_with(row)
        return chunk.place(at, self._join.side_keys)

    @property
    def unit(self) -> str:
        """What its first file calls a row."""
        return self._chunks[0].block.unit

    def stored(self, column: str) -> pa.Array:
        """Returns the cells of a key or another column, by the side table's own name for it."""
        parts = (chunk.to_store(column) for chunk in self._chunks)
        return self._once(("cells", column), lambda: layouts.stacked(list(parts)))

    def cells(self, name: str, rows: Array) -> ArrowColumn:
        """Returns the cells of these rows, and a null for each -1."""
        return layouts.taken(self.stored(self._join.own_name(name)), pa.array(rows, mask=rows < 0))

    def kept(self, name: str) -> Array:
        """Returns a whole column as `keep` gives it."""
        parts = (chunk.kept(self._join.own_name(name)) for chunk in self._chunks)
        return self._once(("kept", name), lambda: joined_kept(list(parts)))

    def width(self, name: str) -> int:
        """Returns the numbers that a dense column has in a row."""
        column = partial(self.stored, self._join.own_name(name))
        return self._once(("width", name), lambda: first_width(column(), self._data))

    def parsed(self, name: str, parse: ParseRows, *more: Any) -> ParsedColumn:
        """Returns `parse(column, data, *more)` of a whole column."""
        work = partial(self._parse, self._join.own_name(name), parse, more)
        return self._once((parse, name, *more), work)

    def _once(self, key: Hashable, work: Callable[[], _T]) -> _T:
        if key not in self._known:
            with _lock_of(self._join):
                if key not in self._known:
                    self._known[key] = work()
        known: _T = self._known[key]
        return known

    def _parse(self, name: str, parse: ParseRows, more: Sequence[Any]) -> ParsedColumn:
        parts, is_bad = [], np.zeros(len(self), bool)
        for start, chunk in zip(self._starts, self._chunks, strict=False):
            column = chunk.columns[name]
            while True:  # One pass for each kind of fault, since a null passes every check.
                try:
                    parts.append(id_batch.trimmed(parse(column, self._data, *more)))
                    break
                except BadCells as fault:
                    is_bad[start + fault.rows] = True
                    column = layouts.nulled(column, fault.rows)
                except Fault as fault:
                    raise chunk.error(fault, [name]) from None
        if any(part.weights is not None for part in parts):
            parts = [with_missing(part, np.zeros(0, int)) for part in parts]
        whole, widths = runs.join(parts), set(map(id_batch.width_of, parts))
        whole = id_batch.with_values(whole, narrowed(whole.values))  # Gathering waits on memory.
        if len(widths) == 1 and (width := widths.pop()) > 0:
            whole = uniform(whole.values, len(self), width, whole.weights)
        empty = parse(pa.nulls(1, pa.string()), self._data, *more)
        return ParsedColumn(whole, is_bad if is_bad.any() else None, empty)

    def _chunk_with(self, row: int) -> tuple[Chunk, int]:
        number = row_of(self._starts, row)
        return self._chunks[number], row - int(self._starts[number])


def gathered(column: ParsedColumn, rows: Array) -> IdBatch:
    """Returns these rows of a parsed column, and for each -1 what an empty cell gives."""
    whole, width, is_found = column.rows, id_batch.width_of(column.rows), rows >= 0
    if is_found.all():
        return runs.take(whole, rows)
    if len(column.empty.values):  # Dense numbers, of which every row has as many.
        values = runs.take(whole, rows * is_found).values.reshape(-1, width)
        values[~is_found] = column.empty.values
        return uniform(values.ravel(), len(rows), width)
    found, offsets = runs.take(whole, rows[is_found]), offsets_of(is_found)
    return ragged(found.values, offsets if width == 1 else found.offsets[offsets], found.weights)
