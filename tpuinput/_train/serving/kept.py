"""The columns under `keep`, as they are written beside the scores."""

import contextlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pyarrow as pa
from pyarrow import compute

from tpuinput import BatchError
from tpuinput._batch.id_batch import Array

# What a spreadsheet would run. A sign before one plain word or number starts no formula that acts.
_FORMULA = r"^[\t\r]|^\s*[=@]|^\s*[+-].*[^\w.+-]|^\s*[+-].*[^eE][+]"


def of_mixed_types(batches: Iterable[Mapping[str, Any]]) -> set[str]:
    """Returns the columns that no one type holds in these batches, so that they become text."""
    kinds: dict[str, list[pa.DataType]] = {}
    for batch in batches:
        for name, cells in batch["keep"].items():
            kinds.setdefault(name, []).append(array_of(cells[batch["mask"]]).type)
    return {name for name, types in kinds.items() if not _have_one_type(types)}


def array_of(cells: Array, as_text: bool = False) -> pa.Array:
    """Cells of several types become text too."""
    try:
        return _as_text(cells.tolist()) if as_text else pa.array(cells)
    except (pa.ArrowException, OverflowError):
        return _as_text(cells.tolist())


def joined(tables: Sequence[pa.Table]) -> pa.Table:
    """Joins tables, with text for a column whose types differ."""
    for at, name in enumerate(tables[0].column_names):
        if not _have_one_type(table.field(at).type for table in tables):
            tables = [one.set_column(at, name, _as_text(one[name].to_pylist())) for one in tables]
    return pa.concat_tables(tables, promote_options="permissive")


def like(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Returns the table with the types that the output began with."""

    def column(field: pa.Field, cells: pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
        if cells.type != field.type and field.type == pa.string():
            return _as_text(cells.to_pylist())
        if _have_one_type([field.type, cells.type]):
            with contextlib.suppress(pa.ArrowException):
                return cells.cast(field.type)
        raise BatchError(
            f'Column "{field.name}" holds {field.type} in the first rows, and {cells.type} in '
            "later ones. Give each file a --predict of its own, or store the column as one type."
        )

    return pa.table(list(map(column, schema, table.columns)), schema=schema)


def for_csv(table: pa.Table) -> pa.Table:
    """Lists and structs become JSON, and a formula gets the apostrophe that keeps it text."""

    def flat(column: pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
        if pa.types.is_nested(column.type) or pa.types.is_binary(column.type):
            column = _as_text(column.to_pylist())
        if column.type != pa.string():
            return column
        is_formula = compute.match_substring_regex(column, f"(?s){_FORMULA}")
        marked = compute.binary_join_element_wise("'", column, "")
        return compute.if_else(is_formula, marked, column)

    names = ["'" * bool(re.search(_FORMULA, name, re.DOTALL)) + name for name in table.column_names]
    return pa.table(list(map(flat, table.columns)), names)


def _have_one_type(types: Iterable[pa.DataType]) -> bool:
    try:
        pa.unify_schemas([pa.schema({"": one}) for one in types], promote_options="permissive")
    except pa.ArrowException:
        return False
    return True


def _as_text(cells: list[Any]) -> pa.Array:
    def text(cell: Any) -> str | None:
        if isinstance(cell, list | dict):
            return json.dumps(cell, default=str)
        return cell.decode(errors="backslashreplace") if isinstance(cell, bytes) else str(cell)

    return pa.array([None if cell is None else text(cell) for cell in cells], pa.string())
