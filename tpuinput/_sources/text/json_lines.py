"""JSON Lines: one object a row."""

import codecs
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from pyarrow import compute
from pyarrow import json as arrow_json

from tpuinput._batch.id_batch import Array
from tpuinput._config.columns import position_in
from tpuinput._config.model import Config, Data, joins_of, sources_of
from tpuinput._sources import _decoders, names
from tpuinput._sources.blocks import MAX_ROW_BYTES, StoredRows
from tpuinput._sources.layouts import (
    ArrowColumn,
    Columns,
    array_of,
    is_list,
    matches,
    plain,
    words_array,
)
from tpuinput._sources.names import FieldPath, field_of
from tpuinput._sources.text.delimited import TextSource
from tpuinput._sources.text.dialect import UNIT_SEPARATOR, FileDialect
from tpuinput._sources.text.splitting import Splitter
from tpuinput._sources.unreadable import UnreadableRows
from tpuinput._spec.errors import BatchError
from tpuinput._spec.nest import MAX_DEPTH
from tpuinput._storage.files import File

_MAX_SEARCH_BYTES = 4 * MAX_ROW_BYTES  # How far to look for a key that the first rows lack.
_TYPED_ROWS = 64
_TYPES = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}
_EXACT_FLOATS = 2**53
_Json: TypeAlias = "dict[str, _Json] | list[_Json] | str | float | bool | None"


class JsonSource(TextSource):
    @cached_property
    def _head(self) -> tuple[Splitter | None, int, int]:
        file, config, paths, first = self._file, self._config, dict[FieldPath, None](), b""
        skip, optional = config.data.skip_lines, set(config.data.optional)
        no_object = None  # Such a line is for its own step to refuse or skip, unless all are so.
        for number, line in enumerate(self._first_lines(), 1):
            first = first or line
            is_row = line.removeprefix(codecs.BOM_UTF8).strip() and number > skip
            if isinstance(value := _object(line) if is_row else {}, str):
                no_object = no_object or _no_object(file, line, number)
                continue
            in_line = dict.fromkeys(_paths(value))
            if in_line.keys() - paths:
                paths |= in_line
                if names.lacking(file, config, map(".".join, paths)) <= optional:
                    break
        if no_object and not paths:
            raise no_object
        later = names.lacking(file, config, map(".".join, paths)) & optional
        known = [*paths, *{tuple(position_in(name)[0].split(".")) for name in later}]
        places = names.find_columns(file, config, list(map(".".join, known)))
        found = {name: known[place] for name, place in places.items()}
        above = sum(map(len, islice(self._first_lines(), skip)))
        bom = len(codecs.BOM_UTF8) * first.startswith(codecs.BOM_UTF8)
        return _JsonSplitter(self._file, self._config, found), above or bom, skip

    def _first_lines(self) -> Iterator[bytes]:
        rest, size = b"", 0
        for piece in self._text.pieces():
            *lines, rest = (rest + piece).splitlines(keepends=True)
            yield from lines
            if (size := size + len(piece)) > _MAX_SEARCH_BYTES:
                return
        yield rest


class _JsonSplitter(Splitter):
    def __init__(self, file: File, config: Config, paths: Mapping[str, FieldPath]) -> None:
        rules = replace(config, data=Data(quoting=False, empty_lines="skip"))
        super().__init__(file, rules, FileDialect(UNIT_SEPARATOR, 1, {}, 0, True))
        self._paths, self._config = paths, config
        ids = [name for one in sources_of(config) for name in one.columns] + [*config.data.split_by]
        ids += [key for join in joins_of(config) for key in join.keys]
        self._ids = {*ids, *(position_in(name)[0] for name in ids)}
        self._keys = {key for path in paths.values() for key in path}

    def columns(self, lines: StoredRows, rows: Array | None = None) -> Columns:
        """Arrow takes a block whose types hold throughout. Other blocks are read row by row."""
        lines = lines.picked(rows)
        text = lines.data[lines.offsets[0] : lines.offsets[-1]]
        if len(bad := _not_in_braces(lines)):  # Arrow would take a line such as null for a row.
            if not self._config.data.skips_bad_rows:
                self._objects(lines, bad[0])  # An earlier fault comes first.
            self._refuse(lines, bad)
        sample = self._objects(lines, _TYPED_ROWS)
        schema = _type_of(sample, list(self._paths.values()))
        with suppress(pa.ArrowException):
            table = schema and arrow_json.read_json(
                pa.BufferReader(pa.py_buffer(text)),
                arrow_json.ReadOptions(use_threads=False, block_size=len(text) + 1),
                arrow_json.ParseOptions(pa.schema(schema), unexpected_field_behavior="ignore"),
            )
            if table and len(table) == len(lines.numbers):
                found = {k: field_of(table[top], rest) for k, (top, *rest) in self._paths.items()}
                may_lack = any(x.null_count or self._paths[k][1:] for k, x in found.items())
                is_doubtful = may_lack and self._respellings(text)
                if not is_doubtful and all(map(self._is_exact, found.items())):
                    return found
        objects, others = self._objects(lines), self._respellings(text)
        for one, number in zip(objects, lines.numbers.tolist(), strict=True) if others else ():
            present = set(_paths(one))
            for path in {p[: n + 1] for p in self._paths.values() for n in range(len(p))} - present:
                beside = (other[-1] for other in present if other[:-1] == path[:-1])
                names.refuse_respelling(f"{self._file.name}, line", number, path[-1], beside)
        paths = self._paths.items()
        return {name: array_of([_value_at(one, path) for one in objects]) for name, path in paths}

    def _respellings(self, text: Array) -> bool:
        """Tells whether some key is one of ours but for its case, spaces or dashes."""
        keys = {key[1:-1] for key in _decoders.json_keys(text)} - self._keys
        return not set(map(names.plain_name, keys)).isdisjoint(map(names.plain_name, self._keys))

    def _is_exact(self, named: tuple[str, ArrowColumn]) -> bool:
        """Among floats, Arrow reads an integer as one, which can change an id."""
        name, values = named[0], plain(named[1])
        values = values.flatten() if is_list(values) else values
        if not pa.types.is_floating(values.type) or name not in self._ids:
            return True
        largest = compute.max(compute.abs(values)).as_py() or 0
        return self._config.data.hash_floats != "as_written" and largest < _EXACT_FLOATS

    def _objects(self, lines: StoredRows, most: int | None = None) -> list[dict[str, _Json]]:
        found = list(map(_object, words_array(lines.data, lines.offsets)[:most].to_pylist()))
        if len(objects := [one for one in found if isinstance(one, dict)]) < len(found):
            self._refuse(lines, np.flatnonzero([isinstance(one, str) for one in found]))
        return objects

    def _refuse(self, lines: StoredRows, rows: Array) -> None:
        def explain(row: int) -> BatchError:
            return _no_object(self._file, texts[row].as_py(), int(lines.numbers[row]))

        texts = words_array(lines.data, lines.offsets)
        if len(ended := rows[matches(texts.take(rows), r"[\r\n]")]):
            raise UnreadableRows(ended, explain)
        reason = "The file seems to be truncated, since this line has no end."
        raise BatchError(f"{(error := explain(rows[0]))} {reason}", row=error.row)


def _not_in_braces(lines: StoredRows) -> Array:
    """Returns lines that can be no object, in far less time than parsing takes."""
    data, cuts = lines.data, lines.offsets
    rows = np.flatnonzero((data[cuts[:-1]] != ord("{")) | (data[cuts[1:] - 2] != ord("}")))
    braced = r"(?s)^(\xef\xbb\xbf)?\s*\{.*\}\s*$"
    return rows[~matches(words_array(data, cuts).take(rows), braced)]


def _object(line: bytes) -> dict[str, _Json] | str:
    """Returns the line's object, or why it is none."""
    try:
        value = json.loads(line.decode("utf-8-sig"), strict=False)
    except (ValueError, RecursionError) as error:
        return getattr(error, "msg", str(error))
    return value if isinstance(value, dict) else f"it is a {type(value).__name__}"


def _no_object(file: File, line: bytes, number: int) -> BatchError:
    return BatchError(
        f"{file.name}, line {number}: this is not a JSON object ({_object(line)}). The line is "
        f"{line[:80].decode(errors='ignore').strip()!r}. Write one whole object on each line, as "
        """pandas' to_json(orient="records", lines=True) does.""",
        row=number,
    )


def _paths(value: _Json, above: FieldPath = ()) -> Iterator[FieldPath]:
    for one in value[:1] if isinstance(value, list) else [value]:
        if isinstance(one, dict) and len(above) < MAX_DEPTH:
            for key, inner in one.items():
                yield (*above, key)
                yield from _paths(inner, (*above, key))


def _value_at(value: _Json, path: FieldPath) -> _Json:
    if not path or value is None:
        return value
    if isinstance(value, list):
        return [_value_at(one, path) if isinstance(one, dict) else None for one in value]
    return _value_at(value.get(path[0]), path[1:]) if isinstance(value, dict) else None


def _type_of(
    values: list[Any], paths: list[FieldPath], in_list: bool = False
) -> pa.DataType | None:
    """Returns the Arrow type of these paths within some values, or None unless they show one."""
    values = [value for value in values if value is not None]
    kinds = set(map(type, values))
    if kinds == {list} and not in_list:
        item = _type_of([item for value in values for item in value], paths, True)
        return None if item is None else pa.list_(item)
    if kinds == {dict} and all(paths):
        fields = {
            key: _type_of([one.get(key) for one in values], [p[1:] for p in paths if p[0] == key])
            for key in {path[0] for path in paths}
        }
        return None if any(kind is None for kind in fields.values()) else pa.struct(fields)
    kinds = {float} if kinds == {int, float} else kinds
    return _TYPES.get(kinds.pop()) if len(kinds) == 1 and not any(paths) else None
