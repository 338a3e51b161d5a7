"""Small files that are read or written whole: configs, limits files and reports."""

import codecs
import os
import re
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Protocol, TypeVar

from tpuinput._spec.errors import SpecError
from tpuinput._storage.encodings import HEAD_BYTES, encoding_of, first_bad_line, in_utf8


class ArrowStream(Protocol):
    """A table in memory, such as one of Arrow, pandas or Polars."""

    def __arrow_c_stream__(self) -> object: ...  # It returns a capsule, which has no public type.


PathLike = str | os.PathLike[str]
Files = PathLike | ArrowStream | Iterable[PathLike | ArrowStream]
_Path = TypeVar("_Path", bound=PathLike)
_PIPE_BYTES = 2**27


def read_document(path: PathLike, what: str, max_bytes: int) -> str:
    return as_utf8(path, read_bytes(path, what, max_bytes)).decode()


def read_bytes(path: PathLike, what: str, max_bytes: int) -> bytes:
    if not isinstance(path, str | os.PathLike):
        raise SpecError(f"A {what} is given by its path, not as {type(path).__name__}.")
    try:
        with Path(path).expanduser().open("rb") as file:
            size = os.fstat(file.fileno()).st_size  # A pipe's is 0.
            data = b"" if size > max_bytes else file.read(size or min(max_bytes + 1, _PIPE_BYTES))
        if max(size, len(data)) <= max_bytes:
            return data
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise SpecError(f"{path}: the {what} cannot be read: {reason}.") from None
    raise SpecError(f"{path}: a {what} may be at most {max_bytes >> 20} MiB; this one is larger.")


def as_utf8(path: PathLike, data: bytes) -> bytes:
    """Returns a file's text with plain line ends, whichever common encoding it was saved in."""
    telling = None if data.isascii() else re.search(rb"[\x80-\xff]", data)
    start = max(telling.start() // 4 * 4 - HEAD_BYTES // 2, 0) if telling else 0
    encoding = encoding_of(data[start : start + HEAD_BYTES])
    try:
        text = b"".join(in_utf8([data], encoding))
    except UnicodeError:
        line = first_bad_line(in_utf8([data], encoding))
        raise SpecError(
            f"{path}, line {line}: these bytes are not in the encoding of the rest. Mend the line, "
            "and save the file as UTF-8.",
            row=line,
        ) from None
    return text.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def check_writable(path: PathLike) -> None:
    """Refuses a path that cannot be written, so that long work is not done for nothing."""
    target = Path(path).expanduser().resolve()
    if target.exists() and not target.is_file():
        raise SpecError(f"{path} cannot be written: it is not a regular file. Name a file.")
    if not target.parent.is_dir() or not os.access(target.parent, os.W_OK):
        raise SpecError(f"{path} cannot be written: its folder is missing or read-only.")


def write_document(path: PathLike, text: str) -> None:
    write_together({path: text.encode(errors="backslashreplace")})


def write_together(contents: Mapping[_Path, bytes | memoryview]) -> None:
    """Writes bytes by path, so that a reader, or a crash, finds each file old or new and no other.

    No file is replaced until all are on the disk.
    """
    drafts: dict[Path, Path] = {}
    path: PathLike
    try:
        for path, content in contents.items():
            check_writable(path)
            target = Path(path).expanduser().resolve()
            drafts[target] = target.with_name(f".{uuid.uuid4().hex}.draft")
            with drafts[target].open("xb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        for path, draft in drafts.items():
            draft.replace(path)
    except OSError as error:
        raise SpecError(f"{path} cannot be written: {error.strerror}.") from None
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)


def check_version(what: str, version: object, newest: int) -> None:
    """Refuses a format version that this release does not know."""
    if type(version) is not int or version < 1:
        raise SpecError(f"The {what}'s version must be an integer from 1, not {version!r:.40}.")
    if version > newest:
        raise SpecError(
            f"The {what} has version {version}, and this tpuinput reads up to version {newest}. "
            "Upgrade tpuinput."
        )
