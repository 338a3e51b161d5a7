"""Tells whether a file is still the version that was listed.

A pin holds no file open, since a listing may have more files than a process may open. A reader
asks after it has read and before it uses the rows. A write sets a file's times before its bytes, so
it cannot slip through.

A disk or a mount: a version is its size, inode, and times of modification and of status change.
  Reading, a new hard link, and a new mode or owner are not changes. A `chmod` to the same mode, or
  a link that comes and goes between two reads, looks like a write whose time was put back. The
  content then decides, for an opened file of up to 256 KiB or a shard with checksums. For any other
  file it is an error.
GCS: its size, time and generation, which each request names. If the bucket keeps old generations,
  an open file keeps giving the listed one.
S3 and Azure: its size, time and ETag, at the cost of one more request for each range.
Other file systems: its size and time. If times are whole seconds or absent, also a digest of all of
  a file up to 256 KiB, or of its first and last 64 KiB.
A Beam worker with its own copy: its size and time of modification.

A change that keeps all of those cannot be seen without reading the whole file at every check:

- a write through another process's memory map, until the system updates the file's times;
- on NFS, another machine's write while this one caches the attributes;
- a write to the middle of a large file that keeps the size, if its time is put back and its mode or
  links change with it;
- where times are whole seconds, a replacement of the same size, in the listed second and before the
  first read;
- a worker's copy that differs only in content.
"""

import os
import socket
import sys
import time
import zlib
from collections.abc import Callable, Hashable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

import pyarrow as pa
from pyarrow import fs

GONE = "it was deleted, moved or replaced"
_WRITTEN = "it was written or replaced"
_MICROSECOND, _SECOND = 10**3, 10**9
# File times come from a clock that moves in ticks. On Linux that is CLOCK_REALTIME_COARSE.
_TICK = int(time.clock_getres(5) * _SECOND) if sys.platform == "linux" else _SECOND // 100
_WHOLE_BYTES, _END_BYTES = 2**18, 2**16
_CACHED_NS = 60 * _SECOND  # A file that was written this lately is still in memory.
_TAGS = ("generation", "ETag")  # As Arrow names them for GCS, and for S3 and Azure.
_TIMES = ("timeCreated", "updated", "Last-Modified")


def _resized(listed: int, size: int) -> str:
    return f"it had {listed} bytes when it was listed, and now has {size}" * (size != listed)


def _digest(read_at: Callable[[int, int], bytes], size: int) -> int:
    """Digests all of a small file, and the two ends of a large one."""
    if size <= _WHOLE_BYTES:
        return zlib.crc32(read_at(size, 0) if size else b"")
    return zlib.crc32(read_at(_END_BYTES, 0) + read_at(_END_BYTES, size - _END_BYTES))


class _FileStatus(NamedTuple):
    size: int
    modified_ns: int
    inode: int
    changed_ns: int  # No program can set it back. But chmod and ln move it too.
    access: tuple[int, ...]  # What those change.


def _status(path: str) -> _FileStatus:
    one = os.stat(path)
    access = one.st_mode, one.st_nlink, one.st_uid, one.st_gid
    return _FileStatus(one.st_size, one.st_mtime_ns, one.st_ino, one.st_ctime_ns, access)


def _wait_for_tick(status: _FileStatus) -> None:
    """Waits until a write would get another time than the last one has."""
    tick = _TICK if status.changed_ns % _SECOND else 2 * _SECOND  # FAT's is the longest.
    if 0 < (left := status.changed_ns + tick - time.time_ns()) <= tick:
        time.sleep(left / _SECOND)


class LocalPin:
    """A file on a disk or a mount."""

    def __init__(self, path: str, size: int, modified_ns: int | None) -> None:
        self.path, self._machine = path, socket.gethostname()
        self._digest: int | None = None
        self._listed = self._known = _FileStatus(size, modified_ns or 0, 0, 0, ())
        with suppress(OSError):  # It is for the reader to report.
            _wait_for_tick(status := _status(path))
            self._listed = self._known = self._listed._replace(
                inode=status.inode, changed_ns=status.changed_ns, access=status.access
            )
            if size <= _WHOLE_BYTES and time.time_ns() - status.changed_ns < _CACHED_NS:
                self.change()  # Other files get their digest when they are first read.

    def version(self) -> Hashable:
        return self._listed

    def change(self, *, has_checksums: bool = False) -> str:
        """Says how the file has changed, or nothing. Checksums at its end stand for all of it."""
        known, digest = self._known, self._digest
        status = _status(self.path)
        if status == known and digest is not None:
            return ""
        if status[:2] != known[:2]:
            return _resized(known.size, status.size) or _WRITTEN
        _wait_for_tick(status)
        with open(self.path, "rb", buffering=0) as file:
            found = _digest(lambda n, at: os.pread(file.fileno(), n, at), status.size)
        later = _status(self.path)  # The first may have caught a chmod half done.
        if digest not in (None, found):
            return _WRITTEN
        is_whole = digest is not None and (has_checksums or known.size <= _WHOLE_BYTES)
        if not is_whole and not any(self._is_explained(known, one) for one in (status, later)):
            return (
                f"{_WRITTEN} and its time of modification was put back, or a command such as chmod "
                "left the same trace"
            )
        self._known, self._machine = status, socket.gethostname()
        self._digest = found if later == status else digest
        return ""

    def _is_explained(self, known: _FileStatus, status: _FileStatus) -> bool:
        """Tells whether something other than a write accounts for the new status."""
        if status.changed_ns == known.changed_ns:  # A mounted bucket may renumber its inodes.
            return True
        if status.inode == known.inode:
            return status.access != known.access
        return self._machine != socket.gethostname()  # A worker may have a copy of its own.


class RemotePin:
    """A file that only its Arrow file system can tell about.

    A time finer than a second tells its version. Otherwise its tag does, or failing that a digest.
    A listing has neither, so they come from the first look.
    """

    def __init__(self, system: fs.FileSystem, path: str, size: int, modified_ns: int | None):
        self.system, self.path, self._size, self._modified_ns = system, path, size, modified_ns
        self._tag: bytes | None = None
        self._digest: int | None = None
        self._is_confirmed = False  # Whether a look has found the time that was listed.
        self._needs_time = True

    def version(self) -> Hashable:
        """Returns None if it takes a call of `change` to know."""
        if _is_fine(self._modified_ns):
            return self._modified_ns
        return (self._tag, self._digest) if self._is_confirmed else None

    def change_in(self, stream: pa.NativeFile) -> str:
        """Says how a file that has just been opened has changed, by what costs no request."""
        if how := _resized(self._size, stream.size()):
            return how
        metadata = stream.metadata()
        tag = next((metadata[key] for key in _TAGS if key in metadata), None)
        times = [_time_in(metadata[key]) for key in _TIMES if key in metadata]
        if tag and not self._tag and (listed := self._modified_ns) and times and all(times):
            if all(_are_apart(listed, one) for one in times):
                return _WRITTEN
            self._is_confirmed, self._needs_time = True, False
        self._tag = self._tag or tag
        return _WRITTEN * (tag != self._tag)

    def change(self) -> str:
        """Says how the file has changed, or nothing."""
        if self._needs_time:
            info, listed = self.system.get_file_info(self.path), self._modified_ns
            if how := _resized(self._size, info.size) if info.is_file else GONE:
                return how
            is_later = bool(listed and info.mtime_ns and _are_apart(listed, info.mtime_ns))
            if _is_fine(listed) and _is_fine(info.mtime_ns) and not is_later:
                self._is_confirmed = True
                return ""
            # An edit of an object's metadata moves its time too, but leaves its tag.
            if is_later and not (self._tag and self._is_confirmed):
                return _WRITTEN
        with self.system.open_input_file(self.path) as stream:
            if how := self.change_in(stream):
                return how
            digest = None if self._tag else _digest(stream.read_at, self._size)
        if self._digest not in (None, digest):
            return _WRITTEN
        self._digest, self._is_confirmed, self._needs_time = digest, True, not self._tag
        return ""


def _is_fine(time_ns: int | None) -> bool:
    return bool(time_ns and time_ns % _SECOND)


def _are_apart(one_ns: int, other_ns: int) -> bool:
    """S3 may give milliseconds in a listing, and whole seconds for one file."""
    are_fine = _is_fine(one_ns) and _is_fine(other_ns)
    return abs(one_ns - other_ns) >= (_MICROSECOND if are_fine else _SECOND)


def _time_in(text: bytes) -> int:
    """Returns 0 if it is in no form that we know."""
    try:
        since = datetime.fromisoformat(text.decode()) - datetime.fromtimestamp(0, UTC)
    except (TypeError, ValueError):
        return 0
    return since // timedelta(microseconds=1) * _MICROSECOND


def _innermost(system: Any, path: str) -> tuple[object, str]:
    while isinstance(system, fs.SubTreeFileSystem):
        system, path = system.base_fs, system.base_path + path
    return system, path


def kind_of(system: fs.FileSystem) -> str:
    """Returns Arrow's name for the kind of store, such as "gcs", even inside a subtree."""
    return str(getattr(_innermost(system, "")[0], "type_name", ""))


def pin_of(system: object, path: str, size: int, modified_ns: int | None) -> "Pin | None":
    """Returns None for data in memory."""
    inner, full = _innermost(system, path)
    if isinstance(inner, fs.LocalFileSystem):
        return LocalPin(full, size, modified_ns)
    return RemotePin(system, path, size, modified_ns) if isinstance(system, fs.FileSystem) else None


Pin = LocalPin | RemotePin
