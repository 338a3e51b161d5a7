"""Finds the config's columns among a file's names, or in an Arrow schema."""

import difflib
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from tpuinput._batch.id_batch import Array
from tpuinput._config.columns import needed_columns, position_in, used_columns, used_joins
from tpuinput._config.model import Config, joins_of
from tpuinput._sources.layouts import (
    ArrowColumn,
    Columns,
    PlacedBatch,
    list_offsets,
    plain,
    taken,
    unwrapped,
)
from tpuinput._spec.checks import quoted
from tpuinput._spec.errors import BatchError
from tpuinput._spec.nest import MAX_DEPTH
from tpuinput._storage.files import File

SECOND_HEADER = "this is a second header, as when files are joined. Pass the files separately."
# As RecBole, Pig and others write them in a header.
TYPE_NAME = (
    r"(?:(?:token|float)(?:_seq)?|u?int\d*|float\d\d|integer|bigint|long|double|str|string|text"
    r"|varchar|chararray|bool|boolean|object|category)"
)
FieldPath = tuple[str, ...]
ArrowTable: TypeAlias = pa.Table | pa.RecordBatch


@lru_cache(2**12)
def plain_name(name: str) -> str:
    """Drops what people vary in a header: case, spaces, a leading comment mark and a type."""
    name = re.sub(r"(?<=\d)[\s_-]+(?=\d)", "\0", unicodedata.normalize("NFKC", name).casefold())
    return re.sub(rf"^#|(?<=.):\s*{TYPE_NAME}\s*$|[\s_\-\ufeff\u200b]", "", name)


def partitions_of(file: File) -> dict[str, str | None]:
    return {plain_name(key): value for key, value in file.partitions.items()}


def lacking(file: File, config: Config, names: Iterable[str]) -> set[str]:
    """Returns the config's columns that neither these names nor the file's folders give."""
    known = {*map(plain_name, names), *partitions_of(file)}
    each = ((name, position_in(name)[0]) for name in needed_columns(config))
    return {forms[0] for forms in each if known.isdisjoint(map(plain_name, forms))}


def find_columns(
    file: File, config: Config, names: Sequence[str], hint: str = ""
) -> dict[str, int]:
    """Returns the place among `names` of each needed column. An exact name beats a near one.

    For a position such as `X[0]` it gives `X`. A column that is optional, or that only the file's
    folders name, is left out.
    """
    needed, alike, found = needed_columns(config), dict[str, list[int]](), dict[str, int]()
    optional = config.data.optional
    for place, name in enumerate(names):
        alike.setdefault(plain_name(name), []).append(place)
    for join, joined in used_joins(config).items():
        for name in (one for one in joined if plain_name(position_in(one)[0]) in alike):
            raise BatchError(
                f'{file.name} has a column "{name}", and [joins.{join.name}] adds one of the '
                "same name. Rename the join."
            )
    for wanted, user in needed.items():
        name = wanted if plain_name(wanted) in alike else position_in(wanted)[0]
        places = alike.get(plain_name(name), [])
        exact = [place for place in places if names[place].strip() == name]
        places = exact or [place for place in places if names[place].strip() not in needed]
        if not places and (plain_name(name) in partitions_of(file) or wanted in optional):
            continue
        if not places:
            near = difflib.get_close_matches(plain_name(name), alike, n=3, cutoff=0.5)
            listed = [names[alike[key][0]] for key in near] or names
            others = len(lacking(file, config, names) - {wanted, *optional})
            empty = f'If its cells are all empty here, set optional = ["{wanted}"] under [data].'
            empty *= wanted not in (*config.data.labels, config.data.sample_weight)
            for join in joins_of(config)[:1] if wanted in used_columns(config) else ():
                side = f'If it is a column of a side table, name it as in "{join.name}.{wanted}".'
                hint = f"{side} {hint or empty}"
            if config.prepared_from:
                hint = "This config is for prepared data. Read raw files with the raw config."
            raise BatchError(
                f'{file.name} has no column "{wanted}", for {user}'
                f"{f', and lacks {others} more' if others else ''}. "
                f"{'The nearest names are' if near else 'It has'} "
                f"{quoted(one[:40] for one in listed) or 'none'}. {file.if_stray or hint or empty}"
            )
        if len(places) > 1:
            raise BatchError(
                f'{file.name} has {len(places)} columns that could be "{name}": numbers '
                f"{', '.join(str(place + 1) for place in places[:8])}. Rename one; or, for a text "
                "file, name the columns yourself with columns and skip_lines under [data]."
            )
        found[name] = places[0]
    return found


def stored_names(file: File, config: Config, names: Sequence[str]) -> dict[str, str]:
    """Returns the file's name for each column that `find_columns` finds."""
    return {name: names[place] for name, place in find_columns(file, config, names).items()}


def refuse_respelling(place: str, number: int, absent: str, present: Iterable[str]) -> None:
    """Where each row names its own columns, one that seems absent may be spelled another way."""
    for name in present:
        if plain_name(name) == plain_name(absent):
            found = f'{place} {number} has "{name}" in place of "{absent}"'
            raise BatchError(f"{found}. Spell it one way in the whole file.", row=number)


class Fields:
    """The config's columns in an Arrow schema: at its top, in structs, or in pandas' notes."""

    def __init__(self, file: File, config: Config, schema: pa.Schema) -> None:
        paths: list[FieldPath] = [(name,) for name in schema.names]
        known, ranges = set(map(plain_name, schema.names)), {}
        if joins_of(config) or lacking(file, config, schema.names):
            ranges = _range_indexes(schema)
            more = [*(path for field in schema for path in _inner(field)), *ranges]
            paths += [path for path in more if plain_name(".".join(path)) not in known]
        places = find_columns(file, config, list(map(".".join, paths)))
        found = {name: paths[place] for name, place in places.items()}
        self._ranges = {name: ranges[path] for name, path in found.items() if path in ranges}
        self._paths = {name: path for name, path in found.items() if path not in ranges}
        # With no column to read, nothing would count the rows.
        self.tops = {path[0] for path in self._paths.values()} or set(schema.names[:1])
        needed = [self._paths.get(name, ()) for name in needed_columns(config)]
        self._needed_tops = [path[0] for path in needed] if {*map(len, needed)} == {1} else []
        self._places: dict[tuple[str, ...], list[int]] = {}

    def placed(self, batch: object, names: tuple[str, ...]) -> PlacedBatch | None:
        """Takes a record batch with these columns. Returns None if the config needs others."""
        if not self._needed_tops:
            return None
        if (places := self._places.get(names)) is None:
            found = {name: place for place, name in enumerate(names)}
            places = self._places[names] = [found[name] for name in self._needed_tops]
        return batch, places

    def placed_table(self, table: pa.Table) -> PlacedBatch | None:
        batches = table.to_batches() if self._needed_tops else []
        return self.placed(batches[0], tuple(table.column_names)) if len(batches) == 1 else None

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
