"""The checksums that `prepare` adds to an Arrow or Parquet file, and their verification.

They end the file's footer, where other readers ignore them:

    the file up to here, with the rest of its footer
    a checksum for each 4 KiB of that, as TFRecord computes them    4 bytes each
    the bytes that those cover, and the version                     8 and 4 bytes
    a CRC-32 of everything from the checksums on, but for itself    4 bytes
    "tpuinput"                                                      8 bytes
    what closes the format, with the footer's length                10 bytes

So any range can be verified by itself, and the file's last bytes depend on all the others.
"""

import struct
import zlib
from functools import partial

import numpy as np
import pyarrow as pa

from tpuinput._batch.id_batch import Array
from tpuinput._sources import _decoders
from tpuinput._spec.errors import within
from tpuinput._storage.documents import check_version
from tpuinput._storage.files import File, RangedFile, cached_by_file

VERSION = 1
_CHUNK_BYTES = 4096
_MAGIC = b"tpuinput"
_FIELDS, _END = struct.Struct("<QI"), struct.Struct("<I8s10s")
_TRAILER_BYTES = _FIELDS.size + _END.size
_KEPT_TABLES = 256  # Each is a thousandth of its file.
_PARQUET_EXTENSION = b"\x08\xff\xff\x01"  # Opens the Thrift field that Parquet keeps for this.


def with_checksums(content: pa.Buffer) -> list[bytes | memoryview]:
    """Returns the parts of a whole Arrow or Parquet file that has its checksums."""
    data = memoryview(content).cast("B")
    is_parquet = bytes(data[-4:]) == b"PAR1"
    magic = bytes(data[-4 if is_parquet else -6 :])
    end = len(data) - len(magic) - 4
    footer_start = end - int.from_bytes(data[end : end + 4], "little")
    # Thrift's closing zero moves behind the field, and another pads the end to Arrow's length.
    end, stop = (end - 1, b"\0\0") if is_parquet else (end, b"")
    whole = end // _CHUNK_BYTES * _CHUNK_BYTES
    rest = bytes(data[whole:end])
    if is_parquet:
        chunks = -(-(end + len(_PARQUET_EXTENSION) + 5) // _CHUNK_BYTES)
        rest += _PARQUET_EXTENSION + _varint(4 * chunks + _TRAILER_BYTES - 9)
    covered = whole + len(rest)
    table = _checksums(data[:whole]).tobytes() + _checksums(rest).tobytes()
    fields = _FIELDS.pack(covered, VERSION)
    footer_bytes = covered + len(table) + _TRAILER_BYTES - 4 - len(magic) - footer_start
    closing = stop + struct.pack("<i", footer_bytes) + magic
    digest = zlib.crc32(table + fields + _MAGIC + closing)
    return [data[:whole], rest, table, fields, _END.pack(digest, _MAGIC, closing)]


def _varint(number: int) -> bytes:
    """Always five bytes, which Thrift allows, since the number depends on their count."""
    return bytes(number >> shift & 0x7F | 0x80 * (shift < 28) for shift in range(0, 35, 7))


def _checksums(data: bytes | memoryview | pa.Buffer) -> Array:
    return _decoders.chunk_checksums(np.frombuffer(data, np.uint8), _CHUNK_BYTES)


def verify_reads(file: File) -> None:
    """From now on the file verifies each byte that is read of it, if it carries checksums."""
    if not file.verified and _table_of(file):
        file.verified = _verified


def stored_checksums(file: File) -> tuple[Array, int, int]:
    """Returns the checksums, the bytes that they cover, and those of each. There may be none."""
    covered, table = (file.verified and _table_of(file)) or (0, np.zeros(0, np.uint32))
    return table, covered, _CHUNK_BYTES


def _verified(file: File, stream: pa.NativeFile) -> pa.NativeFile:
    found = _table_of(file)
    assert found
    return pa.PythonFile(_VerifiedFile(file, stream, *found), "r")


@partial(cached_by_file, most=_KEPT_TABLES)
def _table_of(file: File) -> tuple[int, Array] | None:
    """Returns the bytes that are covered, and their checksums."""
    if (end := file.size - _TRAILER_BYTES) < 0:
        return None
    with file.reading(), file.open_stored() as stream:
        trailer = stream.read_at(_TRAILER_BYTES, end)
        (covered, version), fields = _FIELDS.unpack_from(trailer), trailer[: _FIELDS.size]
        digest, magic, closing = _END.unpack_from(trailer, _FIELDS.size)
        if magic != _MAGIC:
            return None
        fits = 0 <= end - covered <= 4 + covered // 256  # A later version's may be larger.
        table = stream.read_at(end - covered, covered) if fits else b""
        if zlib.crc32(table + fields + magic + closing) != digest:
            raise file.damaged("its last bytes fail their checksum")
    with within(file.name):
        check_version("shard", version, VERSION)
    return covered, np.frombuffer(table, "<u4")


class _VerifiedFile(RangedFile):
    def __init__(self, file: File, stream: pa.NativeFile, covered: int, table: Array) -> None:
        super().__init__(file.size)
        self._file, self._stream, self._covered, self._table = file, stream, covered, table

    def _range(self, start: int, size: int) -> pa.Buffer:
        first, last = start // _CHUNK_BYTES, -(-(start + size) // _CHUNK_BYTES)
        begin = first * _CHUNK_BYTES
        self._stream.seek(begin)
        data = self._stream.read_buffer(min(last * _CHUNK_BYTES, self._size) - begin)
        found = _checksums(memoryview(data)[: max(self._covered - begin, 0)])
        if found.tobytes() != self._table[first:last].tobytes():
            last_byte = min(last * _CHUNK_BYTES, self._covered) - 1
            raise self._file.damaged(f"bytes {begin} to {last_byte} fail their checksum")
        return data.slice(start - begin, size)

    def close(self) -> None:
        self._stream.close()
        super().close()
