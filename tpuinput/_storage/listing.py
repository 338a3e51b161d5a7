"""Turns paths, globs, folders and URIs into a list of files that Arrow can open."""

import fnmatch
import hashlib
import os
import re
import reprlib
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa
from pyarrow import fs

from tpuinput._spec.checks import quoted
from tpuinput._spec.errors import SpecError
from tpuinput._storage import folders as tables
from tpuinput._storage.files import File

_URI = re.compile(r"[A-Za-z][\w+.-]+://")
_WILDCARD = re.compile(r"[*?\[]")
_SAMPLE_BYTES = 2**16
_MAX_SAMPLES = 128


def list_files(files: Any, filesystem: Any = None) -> list[File]:
    """Returns the files in the order given, with those of each glob and folder sorted."""
    if isinstance(files, str | bytes | os.PathLike) or not isinstance(files, Iterable):
        files = [files]
    elif isinstance(files, set | frozenset):  # Hosts would iterate over it in different orders.
        files = sorted(files, key=str)
    if filesystem is not None and not isinstance(filesystem, fs.FileSystem):
        raise SpecError(f"filesystem must be a pyarrow.fs.FileSystem, not {filesystem!r:.60}.")
    found: list[File] = []
    for item in files:
        if not isinstance(item, str | os.PathLike) or not os.fspath(item):
            raise SpecError(f"files must be paths, globs or folders, not {reprlib.repr(item)}.")
        try:
            found += _expand(os.fspath(item), filesystem)
        except (OSError, pa.ArrowException, UnicodeError) as error:
            raise SpecError(f"{item} cannot be opened: {error}") from None
    if not found:
        raise SpecError("files is empty. Pass at least one path.")
    first: dict[File, File] = {}
    keys = (replace(file, name="") for file in found)
    if again := [
        f.name for f, key in zip(found, keys, strict=True) if first.setdefault(key, f) is not f
    ]:
        warnings.warn(
            f"files lists {quoted(dict.fromkeys(again), most=3)} more than once, so its rows are "
            "read as often. If that is not meant, list each file once.",
            stacklevel=2,
        )
    return found


def _open_uri(uri: str) -> tuple[Any, str]:
    """Returns a URI's file system and its path there."""
    scheme, _, rest = uri.partition("://")
    # A "?" starts Arrow's options if a "=" follows; otherwise it is a wildcard.
    rest, options = re.fullmatch(r"(?s)(.*?)(\?\w+=.*)?", rest).groups("")  # type: ignore[union-attr]
    authority, _, path = rest.partition("/")
    system, root = fs.FileSystem.from_uri(f"{scheme}://{authority}/{options}")
    return system, f"{root.rstrip('/')}/{path}"


def _expand(given: str, system: Any) -> list[File]:
    prefix, path = "", given
    if system is None and _URI.match(given):
        system, path = _open_uri(given)
        prefix = given[: given.index("://") + 3]  # Messages leave out credentials and options.
    elif system is None:
        system, path = fs.LocalFileSystem(), os.path.expanduser(given)
    local = isinstance(system, fs.LocalFileSystem)
    full = os.path.abspath(path) if local else path.rstrip("/")
    start = os.getcwd().rstrip("/") + "/" if local and not os.path.isabs(path) else ""

    info = system.get_file_info(full)
    if info.type == fs.FileType.Unknown:
        raise SpecError(f"{given} is a pipe or a device, which cannot be read twice. Pass a file.")
    matches = [info] if info.type != fs.FileType.NotFound else _glob(system, full)
    # A pattern can match a folder, and also the files in it.
    infos = {one.path: one for match in matches for one in _files_under(system, match)}.values()
    if not infos:
        reason = "holds no data files" if matches else "does not exist"
        if not matches and _WILDCARD.search(path):
            reason = "matches no file"
        raise SpecError(f"{prefix}{path} {reason}.")
    files = [
        File(prefix + one.path.removeprefix(start), one.path, one.size, one.mtime_ns, system)
        for one in infos
    ]
    if info.type != fs.FileType.File:  # Files that are named one by one are taken at their word.
        tables.check_logs(files)
        tables.check_strays(files)
    return files


def _children(system: Any, folder: str) -> list[Any]:
    """Lists a folder in order, without hidden files and markers such as `_SUCCESS`."""
    infos = system.get_file_info(fs.FileSelector(folder, allow_not_found=True))
    shown = (info for info in infos if not info.base_name.startswith((".", "_")))
    return sorted(shown, key=lambda info: info.path)


def _files_under(system: Any, info: Any) -> list[Any]:
    if info.type == fs.FileType.Directory:
        children = _children(system, info.path)
        return [file for child in children for file in _files_under(system, child)]
    if info.type != fs.FileType.File:
        raise SpecError(f"{info.path} is a broken link, a pipe or a device. Remove it.")
    return [info]


def _glob(system: Any, pattern: str) -> list[Any]:
    wildcard = _WILDCARD.search(pattern)
    if not wildcard:
        return []
    cut = pattern.rfind("/", 0, wildcard.start()) + 1
    root = pattern[:cut].rstrip("/") or pattern[:cut]
    return list({m.path: m for m in _match(system, root, pattern[cut:].split("/"))}.values())


def _match(system: Any, folder: str, parts: list[str]) -> Iterator[Any]:
    part, rest = parts[0], parts[1:]
    if part == "**" and rest:
        yield from _match(system, folder, rest)
        rest = parts
    for child in _children(system, folder):
        if fnmatch.fnmatchcase(child.base_name, part):
            if not rest:
                yield child
            elif child.type == fs.FileType.Directory:
                yield from _match(system, child.path, rest)


def fingerprint(files: Sequence[File]) -> str:
    """Digests the files' names, sizes and up to 8 MiB of their content, evenly spread.

    Folders and times are left out, so that a copy on another host has the same fingerprint.
    """
    digest = hashlib.sha256()
    for file in files:
        digest.update(f"{file.path.rpartition('/')[2]}\0{file.size}\0".encode())
    sampled = files[:: -(-len(files) // _MAX_SAMPLES)]
    for file in sampled:
        count = min(_MAX_SAMPLES // len(sampled), -(-file.size // _SAMPLE_BYTES))
        last = max(file.size - _SAMPLE_BYTES, 0)
        for number in range(count):
            digest.update(file.sample(_SAMPLE_BYTES, last * number // max(count - 1, 1)))
    return digest.hexdigest()[:32]
