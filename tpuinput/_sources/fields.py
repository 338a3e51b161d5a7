"""Finds the config's columns in an Arrow schema: at its top, in structs, or in pandas' notes."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from tpuinput._batch.id_batch import Array
from tpuinput._config.model import Config
from tpuinput._sources.layouts import ArrowColumn, Columns, list_offsets, plain, taken, unwrapped
from tpuinput._sources.names import find_columns, lacking, plain_name
from tpuinput._spec.nest import MAX_DEPTH
from tpuinput._storage.files import File

FieldPath = tuple[str, ...]
ArrowTable: TypeAlias = pa.Table | pa.RecordBatch


class Fields:
    def __init__(self, file: File, config: Config, schema: pa.Schema) -> None:
        paths: list[FieldPath] = [(name,) for name in schema.names]
        known, ranges = set(map(plain_name, schema.names)), {}
        if lacking(file, config, schema.names):
            ranges = _range_indexes(schema)
            more = [*(path for field in schema for path in _inner(field)), *ranges]
            paths += [path for path in more if plain_name(".".join(path)) not in known]
        places = find_columns(file, config, list(map(".".join, paths)))
        found = {name: paths[place] for name, place in places.items()}
        self._ranges = {name: ranges[path] for name, path in found.items() if path in ranges}
        self._paths = {name: path for name, path in found.items() if path not in ranges}
        # With no column to read, nothing would count the rows.
        self.tops = {path[0] for path in self._paths.values()} or set(schema.names[:1])

    def pick(self, table: ArrowTable, first_row: int, rows: Array | None = None) -> Columns:
        """Returns these rows, or all, of a table that starts at `first_row` of its file."""
        stored = dict(zip(table.schema.names, table.columns, strict=True))  # Faster than by name.
        columns = {name: field_of(stored[top], rest) for name, (top, *rest) in self._paths.items()}
        for name, (start, step) in self._ranges.items():
            columns[name] = pa.array(start + step * np.arange(first_row, first_row + len(table)))
        return columns if rows is None else {k: taken(one, rows) for k, one in columns.items()}


def field_of(column: ArrowColumn, path: Sequence[str]) -> ArrowColumn:
    """Returns a field of a column of structs. Of lists of structs, it gives lists of the field."""
    if not path:
        return column
    column = plain(column)
    if pa.types.is_struct(column.type):
        return field_of(column.flatten()[column.type.get_field_index(path[0])], path[1:])
    return pa.LargeListArray.from_arrays(list_offsets(column), field_of(column.flatten(), path))


def _inner(field: pa.Field, above: FieldPath = ()) -> Iterator[FieldPath]:
    path, kind = (*above, field.name), unwrapped(field.type)
    is_list = pa.types.is_nested(kind) and hasattr(kind, "value_type") and not pa.types.is_map(kind)
    kind = unwrapped(kind.value_type) if is_list else kind
    if pa.types.is_struct(kind) and len(path) < MAX_DEPTH:
        for child in kind:
            yield (*path, child.name)
            yield from _inner(child, path)


def _range_indexes(schema: pa.Schema) -> dict[FieldPath, tuple[int, int]]:
    """Pandas stores an index of evenly spaced numbers as its start and step alone."""
    with suppress(KeyError, TypeError, ValueError):
        indexes = (one for one in schema.pandas_metadata["index_columns"] if isinstance(one, dict))
        return {(str(i["name"]),): (int(i["start"]), int(i["step"])) for i in indexes if i["name"]}
    return {}
