"""Small files that are read or written whole: configs, limits files and reports."""

import codecs
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Protocol, TypeVar

from tpuinput._spec.checks import quoted
from tpuinput._spec.errors import SpecError
from tpuinput._storage import drafts, objects
from tpuinput._storage.encodings import HEAD_BYTES, encoding_of, first_bad_line, in_utf8
from tpuinput._storage.places import PathLike as PathLike
from tpuinput._storage.places import Place, shown


class ArrowStream(Protocol):
    """A table in memory, such as one of Arrow, pandas or Polars."""

    def __arrow_c_stream__(self) -> object: ...  # It returns a capsule, which has no public type.


Files = PathLike | ArrowStream | Iterable[PathLike | ArrowStream]
_Path = TypeVar("_Path", bound=PathLike)
_PIPE_BYTES = 2**27


def read_document(path: PathLike, what: str, max_bytes: int) -> str:
    return as_utf8(path, read_bytes(path, what, max_bytes)).decode()


def read_bytes(path: PathLike, what: str, max_bytes: int) -> bytes:
    if not isinstance(path, str | os.PathLike):
        raise SpecError(f"A {what} is given by its path, not as {type(path).__name__}.")
    place = Place.of(path)
    with objects.naming(place, f": the {what} cannot be read"):
        data = _read_local(place, max_bytes) if place.is_local else objects.get(place, max_bytes)
    if data is None:
        limit = f"may be at most {max_bytes >> 20} MiB"
        raise SpecError(f"{place}: a {what} {limit}; this one is larger.")
    return data


def _read_local(place: Place, max_bytes: int) -> bytes | None:
    with open(os.path.expanduser(place.rest), "rb") as file:
        size = os.fstat(file.fileno()).st_size  # A pipe's is 0.
        data = b"" if size > max_bytes else file.read(size or min(max_bytes + 1, _PIPE_BYTES))
    return data if max(size, len(data)) <= max_bytes else None


def exists(path: PathLike | Place) -> bool:
    """Tells whether there is a file at a path. A store that cannot say is an error."""
    if (place := Place.of(path)).is_local:
        return os.path.exists(place.path)
    with objects.naming(place, " cannot be read"):
        return objects.is_file(place)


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
            f"{shown(path)}, line {line}: these bytes are not in the encoding of the rest. "
            "Fix the line, and save the file as UTF-8.",
            row=line,
        ) from None
    return text.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def check_writable(path: PathLike) -> None:
    """Refuses a path that cannot be written, so that long work is not done for nothing."""
    place = Place.of(path)
    _check_is_no_folder(place)
    if not place.is_local:
        drafts.check_writable(place)


def _check_is_no_folder(place: Place) -> None:
    if place.is_local:
        is_other = os.path.exists(place.real) and not os.path.isfile(place.real)
    else:
        with objects.naming(place, " cannot be written"):
            is_other = "/" not in place.rest or bool(objects.names_in(place))
    if is_other:
        raise SpecError(f"{place} cannot be written: it is not a regular file. Name a file.")
    folder = os.path.dirname(place.real)
    if place.is_local and not (os.path.isdir(folder) and os.access(folder, os.W_OK)):
        raise SpecError(f"{place} cannot be written: its folder is missing or read-only.")


def write_document(path: PathLike, text: str) -> None:
    write_together({path: text.encode(errors="backslashreplace")})


def write_together(contents: Mapping[_Path, bytes | memoryview]) -> None:
    """Writes bytes by path, so that a reader, or a crash, finds each file old or new and no other.

    No file is replaced until all are stored.
    """
    waiting: dict[Place, tuple[Place, Place]] = {}
    try:
        for path, content in contents.items():
            _check_is_no_folder(place := Place.of(path))
            target = Place.of(place.real) if place.is_local else place  # A link stays a link.
            first = objects.draft_beside(target) if len(contents) > 1 else target
            waiting |= {} if first is target else {place: (first, target)}
            with objects.naming(place, " cannot be written"):
                objects.put(first, content)
        done: list[str] = []
        for place, (draft, target) in list(waiting.items()):
            after = f", though {quoted(done)} had been" if done else ""
            with objects.naming(place, f" cannot be written{after}"):
                objects.move(draft, target)
            del waiting[place]
            done.append(str(place))
    finally:
        for draft, _ in waiting.values():
            with suppress(OSError):
                objects.remove(draft)


def check_version(what: str, version: object, newest: int) -> None:
    """Refuses a format version that this release does not know."""
    if type(version) is not int or version < 1:
        raise SpecError(f"The {what}'s version must be an integer from 1, not {version!r:.40}.")
    if version > newest:
        raise SpecError(
            f"The {what} has version {version}, and this tpuinput reads up to version {newest}. "
            "Upgrade tpuinput."
        )
