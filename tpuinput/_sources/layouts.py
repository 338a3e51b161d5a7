"""Arrow can hold the same values in many layouts. These reduce them to a few."""

import json
import uuid
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from pyarrow import compute

from tpuinput._batch.id_batch import Array, offsets_of
from tpuinput._spec.nest import MAX_DEPTH
from tpuinput._spec.rules import Fault

ArrowColumn: TypeAlias = pa.Array | pa.ChunkedArray
Columns: TypeAlias = dict[str, ArrowColumn]  # By the config's names.
# What has `__arrow_c_array__`, and the place in it of each of the config's `needed_columns`.
PlacedBatch: TypeAlias = tuple[object, Sequence[int]]
# The names of a list's items in a record, which has nothing but lists. There one value is a cell.
RECORD_VALUE, RECORD_STEP = "record value", "record step"
_WIDE = {pa.string_view().id: pa.large_string(), pa.binary_view().id: pa.large_binary()}
_LARGE_TEXT = {pa.large_string().id, pa.large_binary().id}
TEXT_TYPES = {*_WIDE, *_LARGE_TEXT, pa.string().id, pa.binary().id, pa.binary(1).id}
_NUMBERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64", "f4", "f8")
# By a type's id, its letter in Arrow's C data interface.
NUMBER_FORMATS = dict(zip((pa.type_for_alias(x).id for x in _NUMBERS), "cCsSiIlLfg", strict=True))
_TYPES = {str: pa.large_string(), bool: pa.bool_(), int: pa.int64(), float: pa.float64()}
_MOST_TEXT = 2**28
_LISTS = {list, tuple, np.ndarray}


def plain(column: ArrowColumn) -> pa.Array:
    """Returns one array, with no dictionary, runs, views of text or extension at its top."""
    if isinstance(column, pa.ChunkedArray):
        return plain(column.chunk(0) if column.num_chunks == 1 else column.combine_chunks())
    if isinstance(column, pa.DictionaryArray):
        return _expanded(plain(column.dictionary), column.indices)
    if isinstance(column, pa.RunEndEncodedArray):
        rows = column.offset + np.arange(len(column))
        return _expanded(plain(column.values), np.searchsorted(column.run_ends, rows, "right"))
    if not isinstance(column, pa.ExtensionArray):
        return column.cast(_WIDE[column.type.id]) if column.type.id in _WIDE else column
    if column.type.extension_name == "arrow.uuid":
        stored = column.storage.to_pylist()
        return pa.array([one and str(uuid.UUID(bytes=one)) for one in stored], pa.string())
    is_boolean = column.type.extension_name == "arrow.bool8"
    return column.storage.cast(pa.bool_()) if is_boolean else plain(column.storage)


def unwrapped(kind: pa.DataType) -> pa.DataType:
    """Returns the type inside the dictionaries, runs and extensions that `plain` takes off."""
    if isinstance(kind, pa.DictionaryType | pa.RunEndEncodedType):
        return unwrapped(kind.value_type)
    return unwrapped(kind.storage_type) if isinstance(kind, pa.BaseExtensionType) else kind


def _expanded(values: pa.Array, indices: pa.Array | Array) -> pa.Array:
    if values.type.id in TEXT_TYPES and values.nbytes * len(indices) > _MOST_TEXT:
        sizes = compute.binary_length(values).take(indices)
        check_expansion(compute.sum(sizes, min_count=0).as_py(), len(indices))
    return taken(values, indices)


def check_expansion(size: int, rows: int) -> None:
    if size > max(_MOST_TEXT, 2**16 * rows):
        limit = "a dictionary's text may come to 256 MiB, or 64 KiB a row if that is more"
        raise Fault(0, [f"{limit}, and {rows} rows take {size >> 20} MiB. Store shorter values."])


def taken(column: ArrowColumn, rows: pa.Array | Array) -> ArrowColumn:
    try:
        return column.take(rows)
    except pa.ArrowNotImplementedError:  # As for lists of views.
        return pa.array([None, *column.to_pylist()]).take(compute.add(rows, 1))


def nulled(column: ArrowColumn, rows: Array) -> pa.Array:
    """Returns the column with a null in each of these rows."""
    is_null = np.bincount(rows, minlength=len(column)) > 0
    return taken(plain(column), pa.array(np.arange(len(column)), mask=is_null))


def stacked(parts: Sequence[ArrowColumn]) -> pa.Array:
    """Returns the columns one below the other. Where their types differ, each keeps its own."""
    by_type: dict[pa.DataType, list[pa.Array]] = {}
    codes, places = [], []
    for part in map(plain, parts):
        alike = by_type.setdefault(part.type, [])
        codes.append(np.full(len(part), list(by_type).index(part.type), np.int8))
        places.append(np.arange(len(part), dtype=np.int32) + sum(map(len, alike)))
        is_narrow = part.type in (pa.string(), pa.binary())  # Together they may pass 2 GiB.
        alike.append(part.cast(f"large_{part.type}") if is_narrow else part)
    fields = list(map(pa.concat_arrays, by_type.values()))
    if len(fields) == 1:
        return fields[0]
    return pa.UnionArray.from_dense(*(pa.array(np.concatenate(x)) for x in (codes, places)), fields)


def is_list(column: ArrowColumn) -> bool:
    return hasattr(column, "value_lengths") and not isinstance(column, pa.MapArray)


def has_steps(column: ArrowColumn) -> bool:
    return is_list(column) and column.type.value_field.name == RECORD_STEP


def list_offsets(lists: pa.Array) -> Array:
    """Returns the offsets that cut `lists.flatten()` into rows. A null list is an empty row."""
    return offsets_of(lists.value_lengths().fill_null(0).to_numpy())


def lists_of(offsets: Array, items: pa.Array, name: str) -> pa.LargeListArray:
    return pa.LargeListArray.from_arrays(offsets, items, pa.large_list(pa.field(name, items.type)))


def union_parts(union: pa.UnionArray) -> Iterator[tuple[Array, pa.Array]]:
    """Yields the rows of each type, and their values."""
    rows, buffers = union.offset + np.arange(len(union)), union.buffers()
    codes, is_dense = np.frombuffer(buffers[1], np.int8)[rows], union.type.mode == "dense"
    places = np.frombuffer(buffers[2], np.int32, rows[-1] + 1)[rows] if is_dense else rows - rows[0]
    for number, code in enumerate(union.type.type_codes):
        if len(of_type := np.flatnonzero(codes == code)):
            yield of_type, taken(plain(union.field(number)), places[of_type])


def buffers_of(texts: pa.Array) -> tuple[Array, Array]:
    """Returns an Arrow array's bytes, and the offsets that cut them."""
    if texts.type.id not in _LARGE_TEXT:
        texts = texts.cast(pa.large_binary())
    _, cuts, data = texts.buffers()
    offsets = np.frombuffer(cuts, np.int64, len(texts) + 1, 8 * texts.offset)
    return np.frombuffer(data or b"", np.uint8), offsets


def words_array(data: Array, offsets: Array) -> pa.LargeBinaryArray:
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)


def matches(texts: pa.Array, pattern: str) -> Array:
    """Tells for each text whether the RE2 pattern occurs in it."""
    return np.asarray(compute.match_substring_regex(texts, pattern))


def array_of(values: Sequence[Any], depth: int = 0) -> pa.Array:
    """Returns Python values as an array in which each keeps its own type, whatever the others'."""
    kinds = set(map(type, values)) - {type(None)}
    has_zones = any(issubclass(kind, datetime) for kind in kinds)  # An array has only one.
    has_zones = has_zones and len({_kind_of(x) for x in values if x is not None}) > 1
    if has_zones or (len(kinds) > 1 and kinds - _LISTS):
        if not depth and any(isinstance(x, float) and x != x for x in values):  # Pandas' null.
            return array_of([None if isinstance(x, float) and x != x else x for x in values])
        order: dict[tuple[type, str], int] = {}
        codes = np.array([order.setdefault(_kind_of(x), len(order)) for x in values], np.int8)
        places, parts = np.zeros(len(codes), np.int32), []
        for rows in (np.flatnonzero(codes == number) for number in order.values()):
            places[rows] = np.arange(len(rows))
            parts.append(array_of([values[row] for row in rows.tolist()], depth))
        return pa.UnionArray.from_dense(pa.array(codes), pa.array(places), parts)
    if kinds and kinds <= _LISTS and depth < MAX_DEPTH:
        items = array_of([item for x in values if x is not None for item in x], depth + 1)
        cuts = pa.py_buffer(offsets_of([0 if x is None else len(x) for x in values]))
        valid = pa.py_buffer(np.packbits([x is not None for x in values], bitorder="little"))
        lists = pa.large_list(items.type)
        return pa.Array.from_buffers(lists, len(values), [valid, cuts], children=[items])
    kind = next(iter(kinds), type(None))
    try:
        is_float = issubclass(kind, float | np.floating)
        return pa.array(values, _TYPES.get(kind), from_pandas=not is_float)
    except (pa.ArrowException, OverflowError, UnicodeError):
        if kind is int:
            return array_of([x and _wide_integer(x) for x in values], depth)
        spelled = (x if kind is str or x is None else json.dumps(x) for x in values)
        return pa.array([x and x.encode(errors="replace") for x in spelled], pa.binary())


def _kind_of(value: Any) -> tuple[type, str]:
    return type(value), str(getattr(value, "tzinfo", ""))


def _wide_integer(number: int) -> int | np.uint64 | str:
    if -(2**63) <= number < 2**63:
        return number
    return np.uint64(number) if 0 < number < 2**64 else str(number)
