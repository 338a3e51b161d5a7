"""One version of a stored file: its bytes, and what is said when they cannot be had."""

import io
import re
import time
import zlib
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from typing import Any, TypeVar
from urllib.parse import unquote

import pyarrow as pa
from pyarrow import fs

from tpuinput._spec.errors import BatchError, SpecError
from tpuinput._storage import pins

RETRY_SECONDS = (0.1, 0.5, 2.0, 8.0)  # The waits between the tries of one remote read.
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
        # Each remote read leaves a new object here, so that no request is spent on a file that
        # has not been read since it was checked.
        self._last_read: object = None
        self._last_checked: object = None

    @cached_property
    def partitions(self) -> dict[str, str | None]:
        """The columns that its folders name, as Hive writes them: `country=fr/part-0`."""
        folders = self.path.removeprefix(self.above).split("/")[:-1]
        pairs = (map(unquote, one.split("=", 1)) for one in folders if "=" in one)
        return {key: None if value == _HIVE_NULL else value for key, value in pairs}

    @property
    def is_local(self) -> bool:
        return isinstance(self.system, fs.LocalFileSystem)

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
                raise self.unreachable(f": {error}") from None
            raise self.damaged(str(error).strip().rstrip(".")) from None

    def check(self) -> None:
        """Refuses what has been read unless it is of the listed version. Call it in `reading`."""
        if how := self.retried(self._change, ""):
            raise self.changed(how)

    def _change(self) -> str:
        last_read, is_remote = self._last_read, isinstance(self.pin, pins.RemotePin)
        if self.pin is None or (is_remote and last_read is self._last_checked):
            return ""
        try:
            how = self.pin.change(has_checksums=self.verified is not None)
        except (FileNotFoundError, NotADirectoryError):
            return pins.GONE
        if not how:
            self._last_checked = last_read
        return how

    def version(self) -> Hashable:
        """Tells this version from others at its path that have the same size and time."""
        if self.pin and self.pin.version() is None:
            with self.reading():
                self.note_read()
        return self.pin and self.pin.version()

    def note_read(self) -> None:
        self._last_read = object()

    def retried(self, action: Callable[[], _T], place: str) -> _T:
        """Tries again after a network error."""
        waits = iter(RETRY_SECONDS)
        while True:
            try:
                return action()
            except (FileNotFoundError, PermissionError):
                raise
            except OSError as error:
                if self.is_local:
                    raise
                if (wait := next(waits, None)) is None:
                    how = f"{place}, in {len(RETRY_SECONDS) + 1} tries: {error}"
                    raise self.unreachable(how) from None
                time.sleep(wait)

    def changed(self, how: str) -> BatchError:
        return BatchError(
            f"{self.name} has changed since it was listed: {how}. Leave the files as they are "
            "while they are read, and write new rows to new files. A new run reads it as it is now."
        )

    def damaged(self, reason: str) -> BatchError:
        return BatchError(f"{self.name} is truncated or damaged: {reason}. Copy or write it again.")

    def unreachable(self, how: str) -> BatchError:
        return BatchError(
            f"{self.name} could not be read{how.rstrip('. ')}. The fault is in the network or the "
            "storage, so try again."
        )

    def open(self) -> pa.NativeFile:
        """Returns an Arrow file, which verifies any checksums. Call it within `reading`."""
        return self.verified(self, self.open_stored()) if self.verified else self.open_stored()

    def open_stored(self) -> pa.NativeFile:
        if not self.is_local:
            self.version()  # Or a replacement during the first read would set the tag.
            return pa.PythonFile(_Retrying(self), "r")
        self.check()
        return pa.OSFile(self.path)  # A map would end the process if the file were cut.

    def sample(self, size: int, offset: int = 0) -> bytes:
        """Returns some bytes as they are stored."""
        with self.reading(), self.open() as stream:
            return bytes(stream.read_at(size, offset))

    def pieces(
        self, compression: str | None, size: int, start: int = 0, stop: int | None = None
    ) -> Iterator[bytes]:
        """Yields the content, decompressed, `size` bytes at a time. Ranges are of plain files."""
        with self.reading(), self.open() as stored:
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


class _Retrying(RangedFile):
    """A remote file that is opened again, at the same place, after a network error."""

    def __init__(self, file: File) -> None:
        super().__init__(file.size)
        self._file = file
        self._stream: pa.NativeFile | None = None

    def _range(self, start: int, size: int) -> bytes:
        try:
            return self._file.retried(partial(self._once, start, size), f" at byte {start}")
        finally:
            self._file.note_read()

    def _once(self, start: int, size: int) -> bytes:
        file, stream, self._stream = self._file, self._stream, None
        if stream is None:
            stream = file.system.open_input_file(file.path)
            if isinstance(file.pin, pins.RemotePin) and (how := file.pin.change_in(stream)):
                raise file.changed(how)
        data: bytes = stream.read_at(size, start)
        if len(data) < size:
            raise OSError(f"only {len(data)} of {size} bytes came")
        self._stream = stream
        return data

    def close(self) -> None:
        if self._stream is not None:
            with suppress(OSError):  # Nothing is lost when a reader fails to close.
                self._stream.close()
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
