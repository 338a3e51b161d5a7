"""A block's columns, under the config's names, and the place in the file of a fault in them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import pyarrow as pa
from pyarrow import compute

from tpuinput._config import model
from tpuinput._parse.words import position_of
from tpuinput._sources.blocks import Block
from tpuinput._sources.layouts import TEXT_TYPES, plain
from tpuinput._sources.names import SECOND_HEADER, partitions_of, plain_name
from tpuinput._spec.errors import BatchError
from tpuinput._spec.rules import Fault

_T = TypeVar("_T")
_SHOWN_VALUES = 1000
_NO_ROW = " If the line is no row, set skip_lines under [data], and columns if it skips the header."


class Chunk:
    def __init__(self, config: model.Config, block: Block) -> None:
        self.config, self.block, self.columns = config, block, dict(block.load())
        self.data = model.value_rules(config.data, is_text=block.unit == "line")
        self.unreadable: dict[str, tuple[int, str]] = {}  # By path: how many items, and the first.
        for name in model.needed_columns(config).keys() - self.columns.keys():
            (whole, position), separator = model.position_in(name), model.separator_of(config, name)
            if whole in self.columns:
                self.columns[name] = self.read(whole, position_of, position, separator)
            else:  # Its folders name it, or it is optional.
                value = pa.scalar(partitions_of(block.file).get(plain_name(name)), pa.string())
                self.columns[name] = pa.repeat(value, len(block.numbers))

    def read(self, name: str, parse: Callable[..., _T], *more: Any, path: str | None = None) -> _T:
        """Returns `parse(column, data, *more)`. A fault becomes an error with its place."""
        column, data = self.columns[name], self.data
        if data.missing and data.rules_version == 1:
            column, data = _under_first_rules(plain(column), data)
        try:
            return parse(column, data, *more)
        except Fault as fault:
            raise self.error(fault, [name], path) from None

    def error(self, fault: Fault, names: Sequence[str], path: str | None = None) -> BatchError:
        reason, cell = fault.reason, self._cell(fault.row, names[0])
        text = cell[:_SHOWN_VALUES] if isinstance(cell, str) else ""
        if isinstance(item := cell[0] if isinstance(cell, list) and cell else cell, dict) and item:
            reason = f'it has fields. Name one, as in column = "{names[0]}.{next(iter(item))}".'
        elif text and plain_name(text) == plain_name(names[0]):
            reason = SECOND_HEADER
        elif self.block.starts_file and fault.row == 0 and text[:1].isalpha():
            reason += _NO_ROW
        message, row = f"{self.place(fault.row, names)}: {reason}", self.block.numbers[fault.row]
        value = cell if fault.value is None else fault.value
        return BatchError(message, path=path, row=int(row), value=value)

    def place(self, row: int, names: Sequence[str]) -> str:
        cell = ", ".join(repr(self._cell(row, name)) for name in names)
        listed, more = ", ".join(f'"{name}"' for name in names), "..." * (len(cell) > 80)
        where = f"{self.block.file.name}, {self.block.unit} {self.block.numbers[row]}"
        return f"{where}, column {listed}, cell {cell[:80]}{more}"

    def _cell(self, row: int, column: str) -> Any:
        try:
            scalar = self.columns[column][row]
            is_list = isinstance(scalar, pa.ListScalar) and scalar.is_valid
            value = scalar.values[:_SHOWN_VALUES].to_pylist() if is_list else scalar.as_py()
        except (ValueError, OverflowError):  # Text that is not UTF-8, or a time Python cannot hold.
            return "?"
        return value.decode(errors="replace") if isinstance(value, bytes) else value


def _under_first_rules(column: pa.Array, data: model.Data) -> tuple[pa.Array, model.Data]:
    if column.type.id in TEXT_TYPES:
        is_missing = compute.match_substring_regex(column, f"^{model.missing_cell(data)}$")
        column = compute.if_else(is_missing, None, column)
    return column, data if isinstance(column, pa.UnionArray) else replace(data, missing=())
