"""A block's columns, under the config's names, and the place in the file of a fault in them."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from pyarrow import compute

from tpuinput._batch.id_batch import Array, IdBatch
from tpuinput._config import model
from tpuinput._config.columns import needed_columns, position_in, separator_of
from tpuinput._parse.columns import kept_values
from tpuinput._parse.faults import BadCells, WrongType
from tpuinput._parse.words import position_of
from tpuinput._sources.blocks import Block
from tpuinput._sources.layouts import TEXT_TYPES, ArrowColumn, Columns, matches, nulled, plain
from tpuinput._sources.names import SECOND_HEADER, partitions_of, plain_name
from tpuinput._sources.unreadable import SKIP_ADVICE, UnreadableRows
from tpuinput._spec.errors import BatchError
from tpuinput._spec.rules import Fault

_T = TypeVar("_T")
_SHOWN_VALUES = 1000
_WORDED_ERRORS = 32  # Of a block. Wording one parses its cell again, so further rows share these.
_NO_ROW = (
    " If this line is not data, set skip_lines under [data]. If that also skips the header, list "
    "the names under columns."
)


class Chunk:
    """Under `on_bad_row = "skip"` it notes bad rows and goes on, until `take_errors`.

    `never_skips` is for rows to which that setting does not apply, so that no error advises it.

    Attributes:
        block: The rows that `columns` has, which leaves out lines and records that cannot load.
        loaded: Their places in the block that was given.
    """

    def __init__(self, config: model.Config, block: Block, *, never_skips: bool = False) -> None:
        self.config, self.block, self._never_skips = config, block, never_skips
        self._size, self.loaded = len(block.numbers), np.arange(len(block.numbers))
        # For each check that failed: its rows' places, and what words the error of such a place.
        self._refusals: list[tuple[Array, Callable[[int], BatchError]]] = []
        self.columns = dict(self._load())
        self.data = model.value_rules(config.data, is_text=block.unit == "line")
        self.unreadable: dict[str, tuple[int, str]] = {}  # By path: how many items, and the first.
        for name in needed_columns(config).keys() - self.columns.keys():
            (whole, position), separator = position_in(name), separator_of(config, name)
            if whole in self.columns:
                self.columns[name] = self.read(whole, position_of, position, separator)
            else:  # Its folders name it, or it is optional.
                value = pa.scalar(partitions_of(block.file).get(plain_name(name)), pa.string())
                self.columns[name] = pa.repeat(value, len(self.loaded))

    def cells(self, name: str) -> ArrowColumn:
        """Returns any column that the config uses. `columns` has only those of the file."""
        return self.columns[name]

    def to_store(self, name: str) -> pa.Array:
        """Returns one of `columns`. A text file's cells are bytes, and a copy must say text."""
        column = plain(self.columns[name])
        is_text = self.block.unit == "line" and column.type == pa.large_binary()
        return column.view(pa.large_string()) if is_text else column

    def kept(self, name: str) -> Array:
        """Returns a column under `keep`."""
        return self.read(name, kept_values, self.block.unit)

    def known_width(self, name: str) -> int | None:
        """Returns the numbers in a dense column of a side table, and None for any other."""
        return None

    def unit_of(self, name: str) -> str:
        """Returns what the format that holds this column calls a row."""
        return self.block.unit

    def already_parsed(
        self, name: str, parse: Callable[..., IdBatch], *more: Any
    ) -> IdBatch | None:
        """Returns what `read` would, if that is known without parsing the cells."""
        return None

    def read_rows(
        self, name: str, parse: Callable[..., IdBatch], *more: Any, path: str | None = None
    ) -> IdBatch:
        """Like `read`, for a function that gives a row for each cell."""
        known = self.already_parsed(name, parse, *more)
        return self.read(name, parse, *more, path=path) if known is None else known

    def read(self, name: str, parse: Callable[..., _T], *more: Any, path: str | None = None) -> _T:
        """Returns `parse(column, data, *more)`. A cell that is skipped is read as a null."""
        column, data = self.cells(name), self.data
        if data.missing and data.rules_version == 1:
            column, data = _under_first_rules(plain(column), data)

        def fault_of(whole: ArrowColumn, row: int) -> Fault | None:
            try:
                parse(whole[row : row + 1], data, *more)
            except Fault as fault:
                return fault
            return None

        while True:  # One pass for each kind of fault, since a null passes every check.
            try:
                return parse(column, data, *more)
            except BadCells as fault:
                self.refuse(fault, [name], path, partial(fault_of, column))
                column = nulled(column, fault.rows)
            except Fault as fault:
                raise self.error(fault, [name], path) from None

    def refuse(
        self,
        fault: BadCells,
        names: Sequence[str],
        path: str | None = None,
        fault_of: Callable[[int], Fault | None] | None = None,
    ) -> None:
        """Raises the fault's error, or notes its rows. `fault_of` gives a row its own reason."""
        kind, unit = self.cells(names[0]).type, self.unit_of(names[0])
        if isinstance(fault, WrongType) and unit == "row" and "union" not in str(kind):
            raise self.error(fault, names, path) from None
        if not self.config.data.skips_bad_rows:
            self._refuse_other_headers(fault.rows[:1])
            raise self._with_advice(self.error(fault, names, path)) from None
        reason = fault.reason

        def explain(row: int) -> BatchError:
            found = (fault_of and fault_of(row)) or Fault(row, [reason])
            return self.error(Fault(row, [found.reason], found.value), names, path)

        self._note(fault.rows, explain)

    def take_errors(self) -> Array | None:
        """Returns an error or None for each row of the given block, or None if none is bad."""
        refusals, self._refusals = self._refusals, []
        if not refusals:
            return None
        first_refusal = np.full(self._size, -1)
        for number, (places, _) in reversed(list(enumerate(refusals))):
            first_refusal[places] = number
        self._refuse_other_headers(np.flatnonzero(first_refusal[self.loaded] >= 0))
        bad, errors = np.flatnonzero(first_refusal >= 0), np.full(self._size, None)
        worded = [refusals[first_refusal[place]][1](place) for place in bad[:_WORDED_ERRORS]]
        errors[bad] = np.resize(np.array(worded), len(bad))
        return errors

    def error(self, fault: Fault, names: Sequence[str], path: str | None = None) -> BatchError:
        reason, cell = fault.reason, self.cell(fault.row, names[0])
        text = cell[:_SHOWN_VALUES] if isinstance(cell, str) else ""
        if isinstance(item := cell[0] if isinstance(cell, list) and cell else cell, dict) and item:
            reason = f'it has fields. Name one, as in column = "{names[0]}.{next(iter(item))}".'
        elif text and plain_name(text) == plain_name(names[0]):
            reason = SECOND_HEADER
        elif self.block.starts_file and fault.row == 0 and text[:1].isalpha():
            reason += _NO_ROW * (names[0] in self.columns)
        message, row = f"{self.place(fault.row, names)}: {reason}", self.block.numbers[fault.row]
        value = cell if fault.value is None else fault.value
        return BatchError(message, path=path, row=int(row), value=value)

    def place(self, row: int, names: Sequence[str]) -> str:
        cell = ", ".join(repr(self.cell(row, name)) for name in names)
        listed = ", ".join(f'"{self.column_name(name)}"' for name in names)
        return f"{self.row_name(row)}, column {listed}, cell {cell[:80]}{'...' * (len(cell) > 80)}"

    def row_name(self, row: int) -> str:
        return f"{self.block.file.name}, {self.block.unit} {self.block.numbers[row]}"

    def column_name(self, name: str) -> str:
        return name

    def cell(self, row: int, column: str) -> Any:
        """Returns a cell as a message shows it."""
        try:
            scalar = self.cells(column)[row]
            is_list = isinstance(scalar, pa.ListScalar) and scalar.is_valid
            value = scalar.values[:_SHOWN_VALUES].to_pylist() if is_list else scalar.as_py()
        except (ValueError, OverflowError):  # Text that is not UTF-8, or a time Python cannot hold.
            return "?"
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def _load(self) -> Columns:
        whole, load = self.block, self.block.load
        while True:
            try:
                return load()
            except UnreadableRows as unreadable:
                if not self.config.data.skips_bad_rows:
                    raise self._with_advice(unreadable.explain(int(unreadable.rows[0]))) from None
                self._note(unreadable.rows, unreadable.explain)
                rows = self.loaded = np.delete(self.loaded, unreadable.rows)
            numbers, load = np.asarray(whole.numbers)[rows], partial(whole.load, rows)
            self.block = Block(
                whole.file, whole.unit, numbers, load, whole.starts_file and 0 in rows
            )
            if not len(rows):
                return {}

    def _with_advice(self, error: BatchError) -> BatchError:
        if not self._never_skips:
            error.args = (f"{error} {SKIP_ADVICE}",)
        return error

    def _note(self, rows: Array, explain: Callable[[int], BatchError]) -> None:
        loaded = self.loaded
        self._refusals.append((loaded[rows], lambda at: explain(int(loaded.searchsorted(at)))))

    def _refuse_other_headers(self, rows: Array) -> None:
        """Raises if one of these bad rows is a header with its columns in another order.

        Skipping one would misread the rows below it. The same header again does no such harm.
        """
        cells = {k: one for k, one in self.columns.items() if one.type == pa.large_binary()}
        if not cells or self.block.unit != "line":
            return
        for column in cells.values():  # A column's name does not start like a number.
            rows = rows[matches(column.take(rows).fill_null(b""), r"^\s*[^\s\d+.-]")]
            if not len(rows):
                return

        def is_named(column: ArrowColumn, *names: str) -> Array:
            options = "|".join(r"[\W_]*".join(map(re.escape, plain_name(one))) for one in names)
            return matches(column.take(rows), rf"(?i)^\W*?({options})(:.*)?\s*$")

        is_header = np.any([is_named(column, *cells) for column in cells.values()], 0)
        is_same = np.all([is_named(column, name) for name, column in cells.items()], 0)
        for number in (int(self.block.numbers[row]) for row in rows[is_header & ~is_same]):
            raise BatchError(f"{self.block.file.name}, line {number}: {SECOND_HEADER}", row=number)


def _under_first_rules(column: pa.Array, data: model.Data) -> tuple[pa.Array, model.Data]:
    if column.type.id in TEXT_TYPES:
        is_missing = compute.match_substring_regex(column, f"^{model.missing_cell(data)}$")
        column = compute.if_else(is_missing, None, column)
    return column, data if isinstance(column, pa.UnionArray) else replace(data, missing=())
