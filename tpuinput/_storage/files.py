"""One version of a stored file: its bytes, and what is said when they cannot be had."""

import io
import os
import re
import zlib
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, TypeVar
from urllib.parse import unquote

import pyarrow as pa
from pyarrow import fs

from tpuinput._spec.errors import BatchError, SpecError
from tpuinput._storage import pins
from tpuinput._storage.remote import downloads
from tpuinput._storage.remote.connections import Connection, OtherVersion
from tpuinput._storage.remote.downloads import Download, Ranges, RemoteObject, read_range
from tpuinput._storage.retries import cause_of

_COMPRESSION = {
    "gzip": re.compile(rb"\x1f\x8b|\x78[\x9c\xda]"),  # Arrow's gzip codec also reads zlib.
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd"),
    "bz2": re.compile(rb"BZh[1-9]1AY&SY"),
}
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_ZLIB_SAMPLE_BYTES = 4096
_T = TypeVar("_T")


@dataclass(unsafe_hash=True)
class File:
    """A file as it was when it was listed. Reading gives that version's bytes, or an error."""

    name: str = field(compare=False)  # As messages give it.
    path: str  # As its file system knows it.
    size: int
    modified_ns: int | None
    system: Any = field(hash=False)  # Arrow's; or, for data in memory, what tells it from others.
    bytes_read: int = field(default=0, compare=False)  # Of `size`, for a progress bar.
    if_stray: str = field(default="", compare=False)  # Advice, if its ending is rare in its folder.
    above: str = field(default="", compare=False)  # The start of `path` that no user gave.
    pin: pins.Pin | None = field(default=None, compare=False, repr=False)
    # For a file that carries checksums: from its stream to one that verifies what is read.
    verified: Callable[["File", pa.NativeFile], pa.NativeFile] | None = field(
        default=None, compare=False, repr=False
    )

    def __post_init__(self) -> None:
        self.pin = self.pin or pins.pin_of(self.system, self.path, self.size, self.modified_ns)

    def __getstate__(self) -> dict[str, object]:
        return {
            key: value for key, value in vars(self).items() if key not in ("_remote", "local_path")
        }

    @cached_property
    def partitions(self) -> dict[str, str | None]:
        """The columns that its folders name, as Hive writes them: `country=fr/part-0`."""
        folders = self.path.removeprefix(self.above).split("/")[:-1]
        pairs = (map(unquote, one.split("=", 1)) for one in folders if "=" in one)
        return {key: None if value == _HIVE_NULL else value for key, value in pairs}

    @property
    def is_local(self) -> bool:
        return isinstance(self.system, fs.LocalFileSystem)

    @property
    def real_path(self) -> str:
        """The same for a file and a link to it."""
        return os.path.realpath(self.path) if self.is_local else self.path

    @property
    def is_remote(self) -> bool:
        return isinstance(self.pin, pins.RemotePin)

    @cached_property
    def local_path(self) -> bytes:
        """For native code to open a file that is not remote. Call `check` after it has read."""
        assert isinstance(self.pin, pins.LocalPin)
        return os.fsencode(self.pin.path)

    @property
    def remote(self) -> RemoteObject:
        """What this process has of a remote file."""
        assert isinstance(self.pin, pins.RemotePin)
        known: RemoteObject | None = vars(self).get("_remote")
        if known is None or known.process != os.getpid():
            if known:
                vars(self).pop("_remote", None)
            new = RemoteObject(Connection(self.name, self.pin), self.size)
            known = vars(self).setdefault("_remote", new)  # Threads must all get the same.
        return known

    def download(self, ranges: Ranges, *, is_streamed: bool = False) -> Download | None:
        """Announces what `open` will be asked for. A local file needs no such notice."""
        return self.remote.download(ranges, is_streamed=is_streamed) if self.is_remote else None

    def download_from(self, start: int, stop: int | None) -> Download | None:
        """Returns the download that `pieces` reads these bytes from."""
        return self.download([(start, self.size if stop is None else stop)], is_streamed=True)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Checks the file at the end, and turns Arrow's errors into ours.

        A generator must also call `check` before it yields what it has read.
        """
        try:
            yield
            self.check()
        except Exception as error:
            how = ""
            with suppress(OSError):
                how = self._change()
            # Whatever a decoder made of another version's bytes, the data is not to blame.
            if how or isinstance(error, FileNotFoundError):
                raise self.changed(how or pins.GONE) from None
            if isinstance(error, PermissionError):
                raise SpecError(f"{self.name} cannot be opened: {error}") from None
            if not isinstance(error, OSError | pa.ArrowException | UnicodeError):
                raise
            if getattr(error, "errno", None):  # It is the system's, and no decoder's.
                raise self._unreachable(f": {error}") from None
            raise self.damaged(str(error).strip().rstrip(".")) from None

    def check(self) -> None:
        """Refuses what has been read unless it is of the listed version. Call it in `reading`."""
        if how := self._change():
            raise self.changed(how)

    def _change(self) -> str:
        if not isinstance(self.pin, pins.LocalPin):  # A remote file is checked as its bytes come.
            return ""
        try:
            return self.pin.change(has_checksums=self.verified is not None)
        except (FileNotFoundError, NotADirectoryError):
            return pins.GONE

    def version(self) -> Hashable:
        """Tells this version from others at its path that have the same size and time."""
        if self.pin and self.pin.version() is None:
            try:
                self.remote.connection.confirm()
            except (OSError, OtherVersion) as error:
                raise self.failed_request(error, "") from None
        return self.pin and self.pin.version()

    def failed_request(self, error: OSError | OtherVersion, place: str) -> BatchError | SpecError:
        """Makes our error at once, since a decoder could mistake an OSError for damage."""
        if isinstance(error, OtherVersion | FileNotFoundError):
            return self.changed(str(error) if isinstance(error, OtherVersion) else pins.GONE)
        if isinstance(error, PermissionError):
            return SpecError(
                f"{self.name} cannot be opened: {cause_of(error)}. Check this machine's "
                "credentials, and their rights to the bucket's objects."
            )
        return self._unreachable(f"{place}: {cause_of(error)}")

    def changed(self, how: str) -> BatchError:
        return BatchError(
            f"{self.name} has changed since it was listed: {how}. Leave the files as they are "
            "while they are read, and write new rows to new files. A new run reads it as it is now."
        )

    def damaged(self, reason: str) -> BatchError:
        return BatchError(f"{self.name} is truncated or damaged: {reason}. Copy or write it again.")

    def _unreachable(self, how: str) -> BatchError:
        return BatchError(
            f"{self.name} could not be read{how.rstrip('. ')}. The fault is in the network or the "
            "storage, so try again."
        )

    def open(self, download: Download | None = None) -> pa.NativeFile:
        """Returns an Arrow file, which verifies any checksums. Call it within `reading`."""
        stored = self.open_stored(download)
        return self.verified(self, stored) if self.verified else stored

    def open_stored(self, download: Download | None = None) -> pa.NativeFile:
        if not isinstance(self.pin, pins.LocalPin):
            remote = _RemoteFile(self, download)
            if 0 < self.size <= downloads.TINY_BYTES:  # Arrow then has no need to call Python.
                return pa.BufferReader(remote.read())
            return pa.PythonFile(remote, "r")
        self.check()
        return pa.OSFile(self.pin.path)  # A map would end the process if the file were cut.

    def sample(self, size: int, offset: int = 0) -> bytes:
        """Returns some bytes as they are stored."""
        with self.reading(), self.open() as stream:
            return bytes(stream.read_at(size, offset))

    def pieces(
        self, compression: str | None, size: int, start: int = 0, stop: int | None = None
    ) -> Iterator[bytes]:
        """Yields the content, decompressed, `size` bytes at a time. Ranges are of plain files."""
        with self.reading(), self.open(self.download_from(start, stop)) as stored:
            stored.seek(start)
            stream = pa.CompressedInputStream(stored, compression) if compression else stored
            while piece := stream.read(size if stop is None else min(size, stop - stored.tell())):
                self.check()
                self.bytes_read = stored.tell()
                yield piece


def cached_by_file(function: Callable[..., _T], most: int = 2**16) -> Callable[..., _T]:
    """Keeps what a function of a `File` found, since each epoch makes a new reader."""
    cached = lru_cache(most)(lambda version, *arguments: function(*arguments))

    def call(file: File, *rest: Hashable) -> _T:
        # With no time of change, an edit could go unseen.
        return cached(file.version(), file, *rest) if file.modified_ns else function(file, *rest)

    return call


class RangedFile(io.RawIOBase):
    """What `pa.PythonFile` needs of a file that is read by ranges."""

    def __init__(self, size: int) -> None:
        self._size, self._at = size, 0

    def _range(self, start: int, size: int) -> bytes | pa.Buffer:
        raise NotImplementedError

    def readable(self) -> bool:
        return True

    def read(self, size: int | None = -1) -> Any:
        left = max(self._size - self._at, 0)
        wanted = left if size is None or size < 0 else min(size, left)
        data = self._range(self._at, wanted) if wanted else b""
        self._at += wanted
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at


class _RemoteFile(RangedFile):
    def __init__(self, file: File, download: Download | None) -> None:
        super().__init__(file.size)
        self._file, self._download = file, download

    def _range(self, start: int, size: int) -> pa.Buffer:
        try:
            return read_range(self._file.remote, self._download, start, start + size)
        except (OSError, OtherVersion) as error:
            raise self._file.failed_request(error, f" at byte {start}") from None

    def close(self) -> None:
        self._download = None
        super().close()


def compression_of(head: bytes) -> str | None:
    return next((name for name, magic in _COMPRESSION.items() if magic.match(head)), None)


def zlib_head(file: File, head: bytes) -> bytes | None:
    """Returns how the content starts if the file is zlib, whose first bytes text may have too."""
    if len(head) < 2 or head[0] & 0x8F != 8 or int.from_bytes(head[:2]) % 31:
        return None
    inflater = zlib.decompressobj()
    try:
        content = inflater.decompress(file.sample(_ZLIB_SAMPLE_BYTES), 16)
    except zlib.error:
        return None
    return content if content or inflater.eof else None
