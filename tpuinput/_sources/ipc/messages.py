"""The metadata of Arrow's IPC formats: where each record batch and each of its buffers lies.

The numbers of the tables' fields are those of Message.fbs, File.fbs and Schema.fbs.
"""

import struct
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import count
from typing import NamedTuple

import pyarrow as pa

from tpuinput._storage.files import File

_DICTIONARY, _RECORD_BATCH = 2, 3
_CONTINUATION = -1
_V5 = 4
_HEADERS_AT_ONCE = 256  # Between close ones, the bodies are fetched too.
_FILE_END = struct.Struct("<i6s")
# In the footer of a shard from `prepare`: the rows of each record batch. Other readers ignore it.
BATCH_ROWS_KEY = b"tpuinput.batch_rows.v1"


class FlatTable:
    """A table of FlatBuffers. Damage raises `struct.error`."""

    def __init__(self, data: bytes, pointer: int = 0) -> None:
        self._data = data
        self._at = self._followed(pointer)
        layout = self._at - self._number("<i", self._at)
        fields = max(self._number("<H", layout) // 2 - 2, 0)
        self._offsets = struct.unpack_from(f"<{fields}H", data, layout + 4)

    def number(self, field: int, code: str) -> int:
        return self._number(code, at) if (at := self._place(field)) else 0

    def has(self, field: int) -> bool:
        return bool(self._place(field))

    def table(self, field: int) -> "FlatTable":
        if not self.has(field):
            raise struct.error("a table is missing")
        return FlatTable(self._data, self._place(field))

    def tables(self, field: int) -> list["FlatTable"]:
        start, length = self._vector(field)
        return [FlatTable(self._data, start + 4 * item) for item in range(length)]

    def integers(self, field: int, per_item: int = 1) -> tuple[int, ...]:
        """Returns a vector of int64, or of structs of so many, flat."""
        start, length = self._vector(field)
        return struct.unpack_from(f"<{length * per_item}q", self._data, start)

    def text(self, field: int) -> bytes:
        start, length = self._vector(field)
        return self._data[start : start + length]

    def _vector(self, field: int) -> tuple[int, int]:
        if not self.has(field):
            return 0, 0
        at = self._followed(self._place(field))
        return at + 4, self._number("<I", at)

    def _place(self, field: int) -> int:
        offset: int = self._offsets[field] if field < len(self._offsets) else 0
        return offset and self._at + offset

    def _followed(self, pointer: int) -> int:
        return pointer + self._number("<I", pointer)

    def _number(self, code: str, at: int) -> int:
        return int(struct.unpack_from(code, self._data, at)[0])


class IpcMessage(NamedTuple):
    kind: int
    header: FlatTable
    start: int  # This and the next two are bytes of the file.
    body: int
    end: int
    is_before_v5: bool


class StoredDictionary(NamedTuple):
    start: int  # Of its message.
    extends: "StoredDictionary | None"


class StoredBatch(NamedTuple):
    """A record batch, or the values of a dictionary, which are one with a single column."""

    message: IpcMessage
    table: FlatTable
    dictionaries: Mapping[int, StoredDictionary]  # Those in force, by id.

    @property
    def rows(self) -> int:
        return self.table.number(0, "<q")


class Outline:
    """Finds one file's messages, and reads none of their bodies. Threads may share it."""

    def __init__(self, file: File, *, is_stream: bool) -> None:
        self._file, self._is_stream = file, is_stream
        # In a stream, by number: where to go on from for a batch, and the dictionaries up to there.
        self._found: dict[int, tuple[int, Mapping[int, StoredDictionary]]] = {0: (0, {})}
        self._fetched: dict[int, IpcMessage] = {}  # In a remote file, by number.

    def schema(self, stream: pa.NativeFile) -> FlatTable:
        if not self._is_stream:
            return self._footer.table(1)
        if not (message := self.message(stream, 0)):
            raise self._file.damaged("it has no schema")
        return message.header

    def batches(self, stream: pa.NativeFile, first: int) -> Iterator[StoredBatch]:
        """Yields the record batches from number `first` on."""
        if not self._is_stream:
            for number in range(first, len(self.places)):
                yield self.batch(stream, number)
            return
        for number in count(min(first, len(self._found) - 1)):
            at, dictionaries = self._found[number]
            while (found := self.message(stream, at)) and found.kind != _RECORD_BATCH:
                if at:  # The first is the schema.
                    dictionaries = self._with_dictionary(stream, dictionaries, at)
                at = found.end
            if not found:
                return
            self._found[number + 1] = found.end, dictionaries
            if number >= first:
                yield StoredBatch(found, found.header, dictionaries)

    def batch(self, stream: pa.NativeFile, number: int) -> StoredBatch:
        """Returns a record batch of the file format."""
        message = self._fetched.get(number)
        message = message or self.expected(stream, self.places[number][0], _RECORD_BATCH)
        return StoredBatch(message, message.header, self._dictionaries)

    def fetch_headers(self, numbers: Sequence[int]) -> None:
        """Has `batch` need no request for these, of a remote file. It fetches them at once."""
        missing = [(n, self.places[n][:2]) for n in numbers if n not in self._fetched]
        runs = (
            missing[at : at + _HEADERS_AT_ONCE] for at in range(0, len(missing), _HEADERS_AT_ONCE)
        )
        for run in runs:
            download = self._file.remote.download([one for _, one in run], is_streamed=False)
            with self._file.open(download.start(is_due=True)) as stream:
                self._fetched |= {n: self.expected(stream, at, _RECORD_BATCH) for n, (at, _) in run}

    @cached_property
    def listed_rows(self) -> list[int] | None:
        """The rows of each record batch, if the footer has them."""
        pairs = () if self._is_stream else self._footer.tables(4)
        words = next((one.text(1).split() for one in pairs if one.text(0) == BATCH_ROWS_KEY), [])
        fits = words and len(words) == len(self.places) and all(map(bytes.isdigit, words))
        return list(map(int, words)) if fits else None

    @cached_property
    def places(self) -> list[tuple[int, int, int]]:
        """In the file format: where each record batch starts, its body starts, and it ends."""
        numbers = self._footer.integers(3, 3)
        sizes = zip(numbers[::3], numbers[1::3], numbers[2::3], strict=True)
        return [(at, at + head % 2**32, at + head % 2**32 + body) for at, head, body in sizes]

    def values(
        self, stream: pa.NativeFile, dictionary: StoredDictionary, user: StoredBatch
    ) -> StoredBatch:
        message = self.expected(stream, dictionary.start, _DICTIONARY)
        return StoredBatch(message, message.header.table(1), user.dictionaries)

    def expected(self, stream: pa.NativeFile, at: int, kind: int) -> IpcMessage:
        if not (message := self.message(stream, at)) or message.kind != kind:
            raise self._file.damaged(f"the message at byte {at} is of the wrong kind")
        return message

    def message(self, stream: pa.NativeFile, at: int) -> IpcMessage | None:
        """Returns None at the end of a stream."""
        if at == self._file.size:
            return None
        prefix = self._bytes(stream, at, min(8, self._file.size - at))
        # Files from before Arrow 0.15 have the size alone.
        marker_bytes = 4 * (struct.unpack_from("<i", prefix)[0] == _CONTINUATION)
        if not (size := struct.unpack_from("<i", prefix, marker_bytes)[0]):
            return None
        start = at + marker_bytes + 4
        table = FlatTable(self._bytes(stream, start, size))
        body = start + size
        if not body <= (end := body + table.number(3, "<q")) <= self._file.size:
            raise self._file.damaged(f"it ends inside the message at byte {at}")
        is_old = table.number(0, "<h") < _V5
        return IpcMessage(table.number(1, "B"), table.table(2), at, body, end, is_old)

    def _bytes(self, stream: pa.NativeFile, at: int, size: int) -> bytes:
        if not 0 <= at <= at + size <= self._file.size:
            raise self._file.damaged(f"it ends inside the metadata at byte {at}")
        return bytes(stream.read_at(size, at))

    @cached_property
    def _footer(self) -> FlatTable:
        with self._file.open() as stream:
            end = self._file.size - _FILE_END.size
            size, _ = _FILE_END.unpack(self._bytes(stream, end, _FILE_END.size))
            return FlatTable(self._bytes(stream, end - size, size))

    @cached_property
    def _dictionaries(self) -> Mapping[int, StoredDictionary]:
        """In the file format, all of them are in force for every batch."""
        dictionaries: Mapping[int, StoredDictionary] = {}
        with self._file.open() as stream:
            for at in self._footer.integers(2, 3)[::3]:
                dictionaries = self._with_dictionary(stream, dictionaries, at)
        return dictionaries

    def _with_dictionary(
        self, stream: pa.NativeFile, others: Mapping[int, StoredDictionary], at: int
    ) -> Mapping[int, StoredDictionary]:
        header = self.expected(stream, at, _DICTIONARY).header
        key, is_delta = header.number(0, "<q"), header.number(2, "B")
        return {**others, key: StoredDictionary(at, others.get(key) if is_delta else None)}
