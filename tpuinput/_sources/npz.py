"""NumPy's .npz, whose arrays are columns. They are streamed, and never loaded whole."""

import math
import struct
import threading
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.lib import format as npy

from tpuinput._batch.id_batch import Array
from tpuinput._config.model import Config
from tpuinput._sources import blocks
from tpuinput._sources.blocks import NO_SEEK_POINTS, Block, Index
from tpuinput._sources.layouts import Columns
from tpuinput._sources.memory import column_of
from tpuinput._sources.names import lacking, stored_names
from tpuinput._spec.errors import BatchError, Error
from tpuinput._storage.files import File, cached_by_file
from tpuinput._storage.remote.downloads import Download

_LOCAL_HEADER = struct.Struct("<26xHH")  # It ends in the sizes of two fields that follow it.
_HEADER_ROOM = 2**12  # More than a member's header takes, with its name.
_VERIFIED_BYTES = 2**20  # At a time.
_DAMAGE = zipfile.BadZipFile, zlib.error, struct.error, EOFError, ValueError, RuntimeError


class _NpyArray(NamedTuple):
    entry: zipfile.ZipInfo
    shape: tuple[int, ...]
    by_columns: bool  # Fortran's order, as pandas' `values` has.
    dtype: np.dtype
    start: int  # Of its values, within the member.

    @property
    def width(self) -> int:
        return math.prod(self.shape[1:])


class NpzSource:
    def __init__(self, file: File, config: Config) -> None:
        self._file, self._lock, self._is_verified = file, threading.Lock(), False
        with _opened(file) as (raw, archive):
            names = [name[:-4] for name in archive.namelist() if name.endswith(".npy")]
            if lacking(file, config, names):  # Its name may be damaged, which opening shows.
                for entry in archive.infolist():
                    archive.open(entry).close()
            stored = stored_names(file, config, names)
            self._members = {name: self._member(archive, key) for name, key in stored.items()}
            entries = [member.entry for member in self._members.values()]
            self._contents = {entry.filename: _content_start(raw, entry) for entry in entries}
        lengths = {name: member.shape[0] for name, member in self._members.items()}
        if len(set(lengths.values())) != 1:
            raise BatchError(f"{file.name}: its arrays must have the same rows, not {lengths}.")
        self._rows = max(lengths.values())
        self.row_bytes = sum(one.width * one.dtype.itemsize for one in self._members.values())

    def index(self, most_seek_points: int) -> Index:
        """A seek point is a row."""
        if any(member.entry.compress_type for member in self._members.values()):
            return Index(self._rows, NO_SEEK_POINTS)
        return blocks.random_access_index(self._rows, most_seek_points)

    def prefetch(self, start: int, stop: int, seek_points: Array) -> object:
        self._verify()
        return (download := self._download(start, min(stop, self._rows))) and download.start()

    def _download(self, start: int, stop: int) -> Download | None:
        ranges = []
        for member in self._members.values() if self._file.is_remote else ():
            if member.entry.compress_type:
                ranges.append(_stored_range(member.entry))
                continue
            lanes, width = (member.width, 1) if member.by_columns else (1, member.width)
            for lane in range(lanes):
                at, size = member.entry.header_offset + member.start, member.dtype.itemsize * width
                at += lane * self._rows * size
                ranges.append((at + start * size, at + stop * size + _HEADER_ROOM))
        return self._file.download(sorted(set(ranges)), is_streamed=True)

    def blocks(self, start: int, stop: int, seek_points: Array, *, small: bool) -> Iterator[Block]:
        self._verify()
        stop = min(stop, self._rows)
        size = blocks.block_rows(self._rows, self._rows * self.row_bytes)
        if download := self._download(start, stop):
            download.start(is_due=True)
        with _opened(self._file, download) as (stored, archive), ExitStack() as stack:
            streams: dict[tuple[str, int], IO[bytes]] = {}

            def values(member: _NpyArray, lane: int, first: int, count: int) -> Array:
                entry, item = member.entry, member.dtype.itemsize
                at, key = member.start + first * item, (entry.filename, lane)
                if not entry.compress_type:
                    at += self._contents[entry.filename]
                    return np.frombuffer(stored.read_at(count * item, at), member.dtype, count)
                if key not in streams:
                    streams[key] = stack.enter_context(archive.open(entry))
                streams[key].seek(at)
                return np.frombuffer(streams[key].read(count * item), member.dtype, count)

            def rows_of(member: _NpyArray, first: int, count: int) -> Array:
                if not member.by_columns or not member.width:
                    return values(member, 0, first * member.width, count * member.width)
                lanes = range(member.width)
                parts = [values(member, n, n * self._rows + first, count) for n in lanes]
                return np.stack(parts, axis=1).ravel()

            for first in range(start, stop, size):
                count = min(size, stop - first)
                read = {one: rows_of(one, first, count) for one in set(self._members.values())}
                self._file.check()
                self._file.bytes_read = self._file.size * (first + count) // self._rows
                numbers = range(first + 1, first + count + 1)
                yield Block(self._file, "row", numbers, partial(self._load, read, count))

    def _load(self, read: dict[_NpyArray, Array], count: int, rows: Array | None = None) -> Columns:
        shaped = {k: read[one].reshape(count, *one.shape[1:]) for k, one in self._members.items()}
        return {k: column_of(k, one if rows is None else one[rows]) for k, one in shaped.items()}

    def _verify(self) -> None:
        """An array has one checksum, so all of it is read before any of its rows is used."""
        with self._lock:  # Or each lane of a shuffle would read it all.
            if not self._is_verified:
                _verify(self._file, frozenset(x.entry.filename for x in self._members.values()))
                self._is_verified = True

    def _member(self, archive: zipfile.ZipFile, key: str) -> _NpyArray:
        entry = archive.getinfo(f"{key}.npy")
        with archive.open(entry) as stream:
            is_old = npy.read_magic(stream) == (1, 0)
            read_header = npy.read_array_header_1_0 if is_old else npy.read_array_header_2_0
            try:
                member = _NpyArray(entry, *read_header(stream), stream.tell())
            except (SyntaxError, TypeError, tokenize.TokenError):
                raise self._file.damaged(f'the header of "{key}" cannot be read') from None
        end = member.start + math.prod(member.shape) * member.dtype.itemsize
        if end != entry.file_size and not member.dtype.hasobject:
            _verify(self._file, frozenset([entry.filename]))  # Its rows must not be miscounted.
        if member.dtype.kind not in "biufSUM" or len(member.shape) not in (1, 2):
            raise BatchError(
                f'{self._file.name}: "{key}" holds {member.dtype} of shape {member.shape}, and a '
                "column is numbers or text of 1 or 2 dimensions. Pad rows of unequal length, or "
                "save them as Parquet. Pickled objects are never loaded."
            )
        if end > entry.file_size:
            raise self._file.damaged(f'"{key}" is shorter than its shape')
        return member


def _content_start(raw: pa.NativeFile, entry: zipfile.ZipInfo) -> int:
    header = raw.read_at(_LOCAL_HEADER.size, entry.header_offset)
    return entry.header_offset + len(header) + int(sum(_LOCAL_HEADER.unpack(header)))


def _stored_range(entry: zipfile.ZipInfo) -> tuple[int, int]:
    return entry.header_offset, entry.header_offset + entry.compress_size + _HEADER_ROOM


@contextmanager
def _opened(
    file: File, download: Download | None = None
) -> Iterator[tuple[pa.NativeFile, zipfile.ZipFile]]:
    with file.reading(), file.open(download) as raw:
        try:
            with zipfile.ZipFile(raw) as archive:
                yield raw, archive
        except Error:
            raise
        except _DAMAGE as error:
            raise file.damaged(str(error)) from None


@cached_by_file
def _verify(file: File, names: frozenset[str]) -> None:
    """Zipfile compares a member's checksum when it reaches the end."""
    with _opened(file) as (_, archive):
        ranges = [_stored_range(archive.getinfo(name)) for name in sorted(names)]
    if download := file.download(ranges, is_streamed=True):
        download.start()
    with _opened(file, download) as (_, archive):
        for name in sorted(names):
            with archive.open(name) as stream:
                while stream.read(_VERIFIED_BYTES):
                    pass
