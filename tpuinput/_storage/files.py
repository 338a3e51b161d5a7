"""One stored file: its bytes, and what is said when they cannot be had."""

import io
import re
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, TypeVar
from urllib.parse import unquote

import pyarrow as pa
from pyarrow import fs

from tpuinput._spec.errors import BatchError, Error, SpecError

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
    name: str = field(compare=False)  # As messages give it.
    path: str  # As its file system knows it.
    size: int
    modified_ns: int | None
    system: Any = field(hash=False)  # Arrow's; or, for data in memory, what tells it from others.
    bytes_read: int = field(default=0, compare=False)  # Of `size`, for a progress bar.
    if_stray: str = field(default="", compare=False)  # Advice, if its ending is rare in its folder.
    above: str = field(default="", compare=False)  # The start of `path` that no user gave.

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
        """Turns Arrow's errors into ours."""
        try:
            yield
        except Error:
            raise
        except (FileNotFoundError, PermissionError) as error:
            raise SpecError(f"{self.name} cannot be opened: {error}") from None
        except (OSError, pa.ArrowException, UnicodeError) as error:
            if getattr(error, "errno", None):  # It is the system's, and no decoder's.
                raise self.unreachable(f": {error}") from None
            raise self.damaged(str(error).strip().rstrip(".")) from None

    def damaged(self, reason: str) -> BatchError:
        return BatchError(f"{self.name} is truncated or damaged: {reason}. Copy or write it again.")

    def unreachable(self, how: str) -> BatchError:
        return BatchError(
            f"{self.name} could not be read{how.rstrip('. ')}. The fault is in the network or the "
            "storage, so try again."
        )

    def check_size(self, size: int) -> None:
        """Refuses a file that is found to have lost bytes."""
        if size < self.size:
            raise BatchError(
                f"{self.name} had {self.size} bytes when it was listed, and now has {size}. Leave "
                "the files unchanged while they are read."
            )

    def open(self) -> pa.NativeFile:
        """Returns an Arrow file. Call it within `reading`."""
        if self.is_local:
            stream = self.system.open_input_file(self.path)
            self.check_size(stream.size())
            return stream
        return pa.PythonFile(_Retrying(self), "r")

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
                self.bytes_read = stored.tell()
                yield piece
            if stored.tell() != stop:
                self.check_size(stored.tell())


def cached_by_file(function: Callable[..., _T]) -> Callable[..., _T]:
    """Keeps what a function of a `File` found, since each epoch makes a new reader."""
    cached = lru_cache(maxsize=2**16)(function)
    # With no time of change, an edit could go unseen.
    return lambda file, *rest: (cached if file.modified_ns else function)(file, *rest)


class _Retrying(io.RawIOBase):
    """A remote file that is opened again, at the same place, after a network error."""

    def __init__(self, file: File) -> None:
        self._file, self._at = file, 0
        self._stream: pa.NativeFile | None = None
        self._size: int = self._retried(lambda stream: stream.size())

    def _retried(self, action: Callable[[pa.NativeFile], _T]) -> _T:
        waits = iter(RETRY_SECONDS)
        while True:
            try:
                if self._stream is None:
                    self._stream = self._file.system.open_input_file(self._file.path)
                    self._file.check_size(self._stream.size())
                return action(self._stream)
            except (FileNotFoundError, PermissionError):
                raise
            except OSError as error:
                self._stream = None
                if (wait := next(waits, None)) is None:
                    how = f" at byte {self._at}, in {len(RETRY_SECONDS) + 1} tries: {error}"
                    raise self._file.unreachable(how) from None
                time.sleep(wait)

    def readable(self) -> bool:
        return True

    def read(self, size: int | None = -1) -> bytes:
        left = max(self._size - self._at, 0)
        wanted = left if size is None or size < 0 else min(size, left)

        def whole(stream: pa.NativeFile) -> bytes:
            data: bytes = stream.read_at(wanted, self._at)
            if len(data) < wanted:
                raise OSError(f"only {len(data)} of {wanted} bytes came")
            return data

        data = self._retried(whole) if wanted else b""
        self._at += wanted
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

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
