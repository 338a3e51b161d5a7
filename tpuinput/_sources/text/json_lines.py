"""JSON Lines: one object a row."""

import codecs
import json
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import islice
from typing import Any

import pyarrow as pa
from pyarrow import json as arrow_json

from tpuinput._batch.id_batch import Array
from tpuinput._config.model import Config, Data, needed_columns
from tpuinput._sources.blocks import MAX_ROW_BYTES, find_columns, plain_name
from tpuinput._sources.fields import Path, field_of
from tpuinput._sources.text.delimited import TextSource
from tpuinput._sources.text.dialect import UNIT_SEPARATOR, Dialect
from tpuinput._sources.text.opening import utf8_pieces
from tpuinput._sources.text.splitting import Lines, Splitter
from tpuinput._spec.errors import BatchError
from tpuinput._spec.nest import MAX_DEPTH
from tpuinput._storage.encodings import narrow_text
from tpuinput._storage.files import File

_MAX_SEARCH_BYTES = 4 * MAX_ROW_BYTES  # How far to look for a key that the first rows lack.
_TYPED_ROWS = 64
_TYPES = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}
_EXACT_FLOATS = 2**53


class JsonSource(TextSource):
    @cached_property
    def _head(self) -> tuple[Splitter | None, int, int]:
        needed, paths = needed_columns(self._config), dict[Path, None]()
        wanted, first = set(map(plain_name, needed)), b""
        for number, line in enumerate(self._first_lines(), 1):
            first = first or line
            if line.removeprefix(codecs.BOM_UTF8).strip() and number > self._config.data.skip_lines:
                new = [p for p in _paths(_object(self._file, line, number)) if p not in paths]
                paths |= dict.fromkeys(new)
                if not (wanted := wanted - {plain_name(".".join(path)) for path in new}):
                    break
        places = find_columns(self._file, needed, list(map(".".join, paths)))
        found = {name: list(paths)[place] for name, place in places.items()}
        skip = self._config.data.skip_lines
        above = sum(map(len, islice(self._first_lines(), skip)))
        mark = len(codecs.BOM_UTF8) * first.startswith(codecs.BOM_UTF8)
        return _JsonSplitter(self._file, self._config, found), above or mark, skip

    def _first_lines(self) -> Iterator[bytes]:
        rest, size = b"", 0
        for piece in utf8_pieces(self._file, self._config, self._compression):
            *lines, rest = (rest + piece).splitlines(keepends=True)
            yield from lines
            if (size := size + len(piece)) > _MAX_SEARCH_BYTES:
                return
        yield rest


class _JsonSplitter(Splitter):
    def __init__(self, file: File, config: Config, paths: Mapping[str, Path]) -> None:
        rules = Data(quoting=False, empty_lines="skip")
        super().__init__(file, rules, Dialect(UNIT_SEPARATOR, 1, {}, 0, True, False))
        self._paths, self._missing = paths, set(config.data.missing)

    def columns(self, lines: Lines, rows: Array | None = None) -> dict[str, Any]:
        """Arrow takes a block whose types hold throughout. Any other is read row by row."""
        lines = lines.picked(rows)
        first = list(islice(self._objects(lines), _TYPED_ROWS))
        schema = _type_of(first, list(self._paths.values()))
        if schema is not None and not self._missing:
            text = lines.text[lines.offsets[0] : lines.offsets[-1]]
            try:
                table = arrow_json.read_json(
                    pa.BufferReader(pa.py_buffer(text)),
                    arrow_json.ReadOptions(use_threads=False, block_size=len(text) + 1),
                    arrow_json.ParseOptions(pa.schema(schema), unexpected_field_behavior="ignore"),
                )
                if len(table) == len(lines.numbers):
                    return {
                        k: field_of(table[top], rest) for k, (top, *rest) in self._paths.items()
                    }
            except pa.ArrowException:
                pass
        objects = list(self._objects(lines))
        return {name: self._column(objects, path) for name, path in self._paths.items()}

    def _objects(self, lines: Lines) -> Iterator[dict[str, Any]]:
        for start, end, number in zip(
            lines.offsets, lines.offsets[1:], lines.numbers, strict=False
        ):
            yield _object(self._file, lines.text[start:end].tobytes(), int(number))

    def _column(self, objects: list[dict[str, Any]], path: Path) -> Any:
        values = [_value_at(one, path) for one in objects]
        values = [None if isinstance(x, str) and x in self._missing else x for x in values]
        kinds = set(map(type, values)) - {type(None)}
        if kinds in ({bool}, {float}) or (
            kinds == {int} and all(abs(x or 0) < 2**63 for x in values)
        ):
            return pa.array(values)
        if list not in kinds:
            return pa.array(map(_spelled, values), pa.binary())
        lists = (x if isinstance(x, list) or x is None else [x] for x in values)
        return pa.array([x and list(map(_spelled, x)) for x in lists], pa.list_(pa.binary()))


def _object(file: File, line: bytes, number: int) -> dict[str, Any]:
    try:
        value = json.loads(narrow_text(line.removeprefix(codecs.BOM_UTF8)), strict=False)
        if isinstance(value, dict):
            return value
        reason = f"it is a {type(value).__name__}"
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", str(error))
    raise BatchError(
        f"{file.name}, line {number}: this is not a JSON object ({reason}). The line is "
        f"{narrow_text(line[:80]).strip()!r}. Write one whole object on each line, as pandas' "
        'to_json(orient="records", lines=True) does.',
        row=number,
    )


def _paths(value: Any, above: Path = ()) -> Iterator[Path]:
    for one in value[:1] if isinstance(value, list) else [value]:
        if isinstance(one, dict) and len(above) < MAX_DEPTH:
            for key, inner in one.items():
                yield (*above, key)
                yield from _paths(inner, (*above, key))


def _value_at(value: Any, path: Path) -> Any:
    if not path or value is None:
        return value
    if isinstance(value, list):
        return [_value_at(one, path) if isinstance(one, dict) else None for one in value]
    return _value_at(value.get(path[0]), path[1:]) if isinstance(value, dict) else None


def _type_of(values: list[Any], paths: list[Path], in_list: bool = False) -> Any:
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


def _spelled(value: Any) -> bytes | None:
    """Returns text that the parsers read as they would the value itself."""
    if value is None or isinstance(value, str):
        return None if value is None else value.encode(errors="replace")
    if isinstance(value, float) and value != value:
        return None
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < _EXACT_FLOATS
    return json.dumps(int(value) if is_whole or isinstance(value, bool) else value).encode()
