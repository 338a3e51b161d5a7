"""Reads a range of a column's rows from the bytes that hold them, and no others."""

import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple, TypeVar
from weakref import WeakValueDictionary

import numpy as np
import pyarrow as pa
from pyarrow import types

from tpuinput._batch.id_batch import Array
from tpuinput._sources import blocks
from tpuinput._sources.ipc.messages import FlatTable, Outline, StoredBatch, StoredDictionary
from tpuinput._storage.files import File

_VIEWS = (pa.string_view().id, pa.binary_view().id)
_INLINE_BYTES = 12  # A view holds a value up to this long itself.
_SCATTERED = 8  # Values that lie among so many times their bytes are not read by range.
_NOT_COMPRESSED = -1
_SPARE_BYTES = 2**10
_T = TypeVar("_T")


class StoredField(NamedTuple):
    """A column or a part of one, and its place in the flat lists of a record batch."""

    kind: pa.DataType
    storage: pa.DataType  # Inside an extension type.
    has_validity: bool
    node: int
    buffer: int  # Its first, were it not for the next two.
    views: int  # The fields before it that have a varying number of buffers.
    bitmaps: int  # The unions and runs up to and with it. Before version 5 each had a bitmap.
    children: Sequence["StoredField"]  # For a dictionary, its values, which have their own batch.
    dictionary: int | None


def stored_fields(kinds: Sequence[pa.DataType], tables: Sequence[FlatTable]) -> list[StoredField]:
    node = buffer = views = bitmaps = 0

    def placed(kind: pa.DataType, table: FlatTable) -> StoredField:
        nonlocal node, buffer, views, bitmaps
        storage = kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind
        has_none = types.is_union(storage) or types.is_run_end_encoded(storage)
        has_validity, bitmaps = not (has_none or types.is_null(storage)), bitmaps + has_none
        place = has_validity, node, buffer, views, bitmaps
        buffer += storage.num_buffers - (not has_validity)
        node, views = node + 1, views + (storage.id in _VIEWS)
        if types.is_dictionary(storage):
            values = stored_fields([storage.value_type], [table])
            return StoredField(kind, storage, *place, values, table.table(4).number(0, "<q"))
        inner = (storage.field(number).type for number in range(storage.num_fields))
        return StoredField(kind, storage, *place, list(map(placed, inner, table.tables(5))), None)

    return list(map(placed, kinds, tables))


def _with_dictionaries(fields: Sequence[StoredField]) -> Iterator[StoredField]:
    for field in fields:
        yield from _with_dictionaries(field.children) if field.dictionary is None else [field]


class WholeParts:
    """What any row may point into, such as a dictionary. It is read once for all its readers.

    A part is kept while some reader holds it, and a reader holds the latest of each field.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._alive: WeakValueDictionary[Hashable, pa.Array | pa.Buffer] = WeakValueDictionary()

    def find(self, key: Hashable) -> pa.Array | pa.Buffer | None:
        return self._alive.get(key)

    def get(self, key: Hashable, read: Callable[[], _T]) -> _T:
        with self._lock:
            if (part := self._alive.get(key)) is None:
                part = self._alive[key] = read()
            return part


class Reading(NamedTuple):
    """What one reader of a file has."""

    file: File
    stream: pa.NativeFile
    outline: Outline
    shared: WholeParts
    held: dict[Hashable, object]


class BatchSlicer:
    """Its arrays own their memory, and have not been validated."""

    def __init__(self, reading: Reading, batch: StoredBatch) -> None:
        self._reading, self._batch, table = reading, batch, batch.table
        self._nodes, self._buffers = table.integers(1, 2), table.integers(2, 2)
        self._variadic = list(accumulate(table.integers(4), initial=0))
        self._codec = ("lz4", "zstd")[table.table(3).number(0, "B")] if table.has(3) else None

    def is_compressed(self, fields: Sequence[StoredField]) -> bool:
        """Even in a compressed batch, a writer may leave the buffers as they are."""
        numbers = self._used_buffers(fields) if self._codec else ()
        return any(self._decoded_size(number) > 0 for number in numbers)

    def bytes_of(self, fields: Sequence[StoredField], *, dictionaries: bool = True) -> int:
        """Returns what Arrow's `get_total_buffer_size` would, were these columns read whole."""
        size = sum(self._extent(number)[1] for number in self._used_buffers(fields))
        found = _with_dictionaries(fields) if dictionaries else ()
        return size + sum(map(self._dictionary_bytes, found))

    def ranges_of(
        self, fields: Sequence[StoredField], start: int, stop: int
    ) -> list[tuple[int, int]]:
        """Returns about where some rows of these columns lie, as if all rows were of one size."""
        ranges, rows = [], self._batch.rows
        for at, size in map(self._extent, self._used_buffers(fields)):
            begin, end = size * start // rows, size * stop // rows
            room = (end - begin) // 32 + _SPARE_BYTES
            prefix = 8 if self._codec else 0
            ranges.append((at + max(begin - room, -prefix), at + min(end + room, size)))
        return ranges

    def _dictionary_bytes(self, field: StoredField) -> int:
        if (latest := self._latest(field)).extends:
            return int(self._dictionary(field).get_total_buffer_size())
        batch = self._reading.outline.values(self._reading.stream, latest, self._batch)
        return BatchSlicer(self._reading, batch).bytes_of(field.children)

    def column(self, field: StoredField, start: int, stop: int) -> pa.Array:
        if self._nodes[2 * field.node] != self._batch.rows:
            raise self._reading.file.damaged("a column has other rows than its record batch")
        return self._rows(field, start, stop)

    def _rows(self, field: StoredField, start: int, stop: int) -> pa.Array:
        if not 0 <= start <= stop <= self._nodes[2 * field.node]:
            raise self._reading.file.damaged("a column points past its values")
        early = start % 8  # A bitmap is read by whole bytes.
        array = self._from_byte(field, start - early, stop)
        if field.kind is not field.storage:
            array = pa.ExtensionArray.from_storage(field.kind, array)
        return array.slice(early) if early else array

    def _from_byte(self, field: StoredField, start: int, stop: int) -> pa.Array:
        kind, rows, first = field.storage, stop - start, self._first_buffer(field)
        has_nulls = field.has_validity and self._nodes[2 * field.node + 1]
        buffers = [self._items(first, 1, start, stop) if has_nulls else None]
        build, children = partial(pa.Array.from_buffers, kind, rows, buffers), field.children
        if field.dictionary is not None:
            buffers.append(self._items(first + 1, kind.bit_width, start, stop))
            words = self._dictionary(field)
            return pa.DictionaryArray.from_buffers(kind, rows, buffers, words)
        if types.is_null(kind):
            return pa.nulls(rows)
        if kind.id in _VIEWS:
            buffers += self._views(field, buffers[0], start, stop)
        elif kind.num_buffers == 3 and not children:  # Text or bytes.
            offsets, begin, end = self._offsets(field, start, stop)
            buffers += [offsets, self._items(first + 2, 8, begin, end)]
        elif kind.num_buffers == 2 and not children and not types.is_union(kind):
            buffers.append(self._items(first + 1, kind.bit_width, start, stop))
        elif types.is_list(kind) or types.is_large_list(kind) or types.is_map(kind):
            offsets, begin, end = self._offsets(field, start, stop)
            buffers.append(offsets)
            values = self._rows(children[0], begin, end)
            if types.is_map(kind) and values.null_count + values.field(0).null_count:
                raise self._reading.file.damaged("a map has null keys")  # Arrow would abort.
            return build(children=[values])
        elif types.is_run_end_encoded(kind):
            return build(offset=start, children=list(map(self._whole, children)))
        elif types.is_list_view(kind) or types.is_large_list_view(kind):
            bits = 64 if types.is_large_list_view(kind) else 32
            buffers += [self._items(first + n, bits, start, stop) for n in (1, 2)]
            return build(children=[self._whole(children[0])])
        elif types.is_union(kind) and kind.mode == "dense":
            buffers += [self._items(first + n, bits, start, stop) for n, bits in enumerate((8, 32))]
            return build(children=list(map(self._whole, children)))
        else:  # A struct, a sparse union, or lists of one length.
            buffers += [self._items(first, 8, start, stop)] if types.is_union(kind) else []
            width = getattr(kind, "list_size", 1)
            return build(children=[self._rows(x, start * width, stop * width) for x in children])
        return build()

    def _offsets(self, field: StoredField, start: int, stop: int) -> tuple[pa.Buffer, int, int]:
        """Returns offsets into a range of the values, and that range."""
        kind = field.storage
        is_large = types.is_large_list(kind) or kind in (pa.large_string(), pa.large_binary())
        dtype = np.dtype(np.int64 if is_large else np.int32)
        if start == stop:  # A column with no rows need not store an offset.
            return pa.py_buffer(np.zeros(1, dtype)), 0, 0
        stored = self._items(self._first_buffer(field) + 1, 8 * dtype.itemsize, start, stop + 1)
        offsets = np.frombuffer(stored, dtype)
        # The values then need no offset of their own, which Arrow's maps would overlook.
        begin, end = int(offsets[0]) // 8 * 8, int(offsets[-1])
        return pa.py_buffer(offsets - begin) if begin else stored, begin, end

    def _views(
        self, field: StoredField, validity: pa.Buffer | None, start: int, stop: int
    ) -> list[pa.Buffer]:
        """A view is a length, a prefix, the number of a buffer and an offset in it."""
        first = self._first_buffer(field)
        views = np.frombuffer(self._items(first + 1, 128, start, stop), np.int32).reshape(-1, 4)
        views, is_long = views.copy(), views[:, 0] > _INLINE_BYTES
        if validity is not None:
            bits = np.unpackbits(np.frombuffer(validity, np.uint8), bitorder="little")
            is_long &= bits[: len(views)] > 0
        sizes, _, numbers, offsets = views[is_long].astype(np.int64).T
        used, places = np.unique(numbers, return_inverse=True)
        stored = self._variadic[field.views + 1] - self._variadic[field.views]
        if ((used < 0) | (used >= stored)).any():
            raise self._reading.file.damaged("a column points past its values")
        begins, ends = np.full(len(used), 2**31), np.zeros(len(used), np.int64)
        np.minimum.at(begins, places, offsets)
        np.maximum.at(ends, places, offsets + sizes)
        views[is_long, 2], used = places, first + 2 + used
        if (ends - begins).sum() > max(_SCATTERED * sizes.sum(), blocks.BLOCK_BYTES):
            return [pa.py_buffer(views), *map(self._whole_buffer, used.tolist())]
        views[is_long, 3] = offsets - begins[places]
        ranges: Array = np.stack([used, begins, ends], axis=1)
        return [pa.py_buffer(views), *(self._items(n, 8, a, b) for n, a, b in ranges.tolist())]

    def _whole(self, field: StoredField) -> pa.Array:
        read = partial(self._rows, field, 0, self._nodes[2 * field.node])
        return self._shared((self._batch.message.body, "field", field.node), id(field), read)

    def _whole_buffer(self, number: int) -> pa.Buffer:
        def read() -> Array:  # Arrow's buffers cannot be referred to weakly.
            size = max(self._decoded_size(number), 0) or self._extent(number)[1]
            return np.frombuffer(self._items(number, 8, 0, size), np.uint8)

        key = self._batch.message.body, "buffer", number
        return pa.py_buffer(self._shared(key, ("buffer", number), read))

    def _latest(self, field: StoredField) -> StoredDictionary:
        if field.dictionary is None or field.dictionary not in self._batch.dictionaries:
            raise self._reading.file.damaged("a column's dictionary is missing")
        return self._batch.dictionaries[field.dictionary]

    def _dictionary(self, field: StoredField) -> pa.Array:
        reading, latest, (values,) = self._reading, self._latest(field), field.children

        def read() -> pa.Array:
            parts: list[pa.Array] = []
            one: StoredDictionary | None = latest
            while one and (known := reading.shared.find(one.start)) is None:
                batch = reading.outline.values(reading.stream, one, self._batch)
                parts.append(BatchSlicer(reading, batch).column(values, 0, batch.rows))
                parts[-1].validate(full=True)  # Joining them would trust their offsets.
                one = one.extends
            parts += [known] if one else []
            return pa.concat_arrays(parts[::-1]) if parts[1:] else parts[0]

        return self._shared(latest.start, id(field), read)

    def _shared(self, key: Hashable, slot: Hashable, read: Callable[[], _T]) -> _T:
        part = self._reading.held[slot] = self._reading.shared.get(key, read)
        return part

    def _first_buffer(self, field: StoredField) -> int:
        bitmaps = field.bitmaps * self._batch.message.is_before_v5
        return field.buffer + self._variadic[field.views] + bitmaps

    def _used_buffers(self, fields: Sequence[StoredField]) -> Iterator[int]:
        """Leaves out dictionaries' values, and the bitmaps of columns that have no nulls."""
        for field in fields:
            first = self._first_buffer(field)
            count = field.storage.num_buffers - (not field.has_validity)
            if field.storage.id in _VIEWS:
                count += self._variadic[field.views + 1] - self._variadic[field.views]
            is_unused = field.has_validity and not self._nodes[2 * field.node + 1]
            yield from range(first + is_unused, first + count)
            yield from self._used_buffers(field.children if field.dictionary is None else ())

    def _extent(self, number: int) -> tuple[int, int]:
        """Returns a buffer's first byte in the file, and its size. Compressed, it has a prefix."""
        offset, size = self._buffers[2 * number], self._buffers[2 * number + 1]
        body, end = self._batch.message.body, self._batch.message.end
        if size and (offset % 8 or not 0 <= offset <= offset + size <= end - body):
            raise self._reading.file.damaged("a buffer lies outside its record batch")
        prefix = 8 if self._codec and size else 0
        return body + offset + prefix, size - prefix

    def _decoded_size(self, number: int) -> int:
        if not self._codec or not (extent := self._extent(number))[1]:
            return _NOT_COMPRESSED
        return int.from_bytes(self._read(extent[0] - 8, 8).to_pybytes(), "little", signed=True)

    def _items(self, number: int, bits: int, start: int, stop: int) -> pa.Buffer:
        """Returns items of so many bits from a buffer."""
        (at, size), decoded = self._extent(number), self._decoded_size(number)
        is_plain = decoded == _NOT_COMPRESSED
        begin, end = start * bits // 8, -(-stop * bits // 8)
        if not 0 <= begin <= end <= (size if is_plain else decoded):
            raise self._reading.file.damaged("a column points past its values")
        if is_plain or begin == end:
            return self._read(at + begin, end - begin)
        return pa.decompress(self._read(at, size), decoded, self._codec)[begin:end]

    def _read(self, at: int, size: int) -> pa.Buffer:
        self._reading.stream.seek(at)
        if len(data := self._reading.stream.read_buffer(size)) < size:
            raise self._reading.file.damaged("it ends inside a record batch")
        return data
