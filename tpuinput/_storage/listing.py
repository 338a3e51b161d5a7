"""Turns paths, globs, folders and URIs into a list of files that Arrow can open."""

import fnmatch
import os
import re
import reprlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeGuard

import pyarrow as pa
from pyarrow import fs

from tpuinput._spec.checks import quoted
from tpuinput._spec.errors import SpecError
from tpuinput._storage import folders
from tpuinput._storage.documents import ArrowStream, Files
from tpuinput._storage.files import File

_URI = re.compile(r"[A-Za-z][\w+.-]+://")
_WILDCARD = re.compile(r"[*?\[]")


@dataclass(frozen=True)
class Listing:
    """Files that have been listed. Given as `files`, they are not listed again."""

    files: Sequence[File]

    def __iter__(self) -> Iterator[str]:
        return (file.name for file in self.files)


def _is_table(value: Files) -> TypeGuard[ArrowStream]:
    return hasattr(value, "__arrow_c_stream__") and not hasattr(type(value), "dtype")  # No Series.


def list_files(
    files: Files, filesystem: fs.FileSystem | None, hold: Callable[[ArrowStream], File]
) -> list[File]:
    """Returns the files in the order given, with those of each glob and folder sorted.

    `hold` makes a file of a table in memory.
    """
    if isinstance(files, Listing):
        return list(files.files)
    if isinstance(files, Mapping):
        raise SpecError(
            "files cannot be a dict: every row is read once, and files have no weights. Pass a "
            "list of paths; or, for a dict of columns, pyarrow.table(columns)."
        )
    is_one = isinstance(files, str | bytes | os.PathLike) or _is_table(files)
    items: Iterable[Files] = [files] if is_one or not isinstance(files, Iterable) else files
    if isinstance(items, set | frozenset):  # Hosts would iterate over it in different orders.
        items = sorted(items, key=str)
    if filesystem is not None and not isinstance(filesystem, fs.FileSystem):
        raise SpecError(f"filesystem must be a pyarrow.fs.FileSystem, not {filesystem!r:.60}.")
    found: list[File] = []
    for item in items:
        if _is_table(item):
            found.append(hold(item))
            continue
        if not isinstance(item, str | os.PathLike) or not os.fspath(item):
            kinds = "paths, globs, or tables that are loaded, as by collect() or to_table()"
            raise SpecError(f"files must be {kinds}; not {reprlib.repr(item)}.")
        try:
            found += _expand(os.fspath(item), filesystem)
        except (OSError, pa.ArrowException, UnicodeError) as error:
            raise SpecError(f"{item} cannot be opened: {error}") from None
    if not found:
        raise SpecError("files is empty. Pass at least one path.")
    first: dict[File, File] = {}
    if again := [file.name for file in found if first.setdefault(file, file) is not file]:
        warnings.warn(
            f"files lists {quoted(dict.fromkeys(again), most=3)} more than once, so its rows are "
            "read as often. If that is not meant, list each file once.",
            stacklevel=2,
        )
    return found


def _open_uri(uri: str) -> tuple[fs.FileSystem, str]:
    """Returns a URI's file system and its path there."""
    scheme, _, rest = uri.partition("://")
    # A "?" starts Arrow's options if a "=" follows; otherwise it is a wildcard.
    rest, *options = re.split(r"(?=\?\w+=)", rest, maxsplit=1)
    authority, _, path = rest.partition("/")
    system, root = fs.FileSystem.from_uri(f"{scheme}://{authority}/{''.join(options)}")
    return system, f"{root.rstrip('/')}/{path}"


def _expand(given: str, system: fs.FileSystem | None) -> list[File]:
    prefix, path = "", given
    if system is None and _URI.match(given):
        system, path = _open_uri(given)
        prefix = given[: given.index("://") + 3]  # Messages leave out credentials and options.
    elif system is None:
        system, path = fs.LocalFileSystem(), os.path.expanduser(given)
    local = isinstance(system, fs.LocalFileSystem)
    full = os.path.abspath(path) if local else path.rstrip("/")
    start = above = ""
    if local and not os.path.isabs(path):
        ups = [part for part in os.path.normpath(path).split("/") if part == ".."]
        start, above = os.getcwd().rstrip("/") + "/", os.path.abspath("/".join(ups))

    info = system.get_file_info(full)
    if info.type == fs.FileType.Unknown:
        raise SpecError(f"{given} is a pipe or a device, which cannot be read twice. Pass a file.")
    matches = [info] if info.type != fs.FileType.NotFound else _glob(system, full)
    # A pattern can match a folder and also the files in it, and a link can lead to either.
    chosen: dict[str, fs.FileInfo] = {}
    for one in (one for match in matches for one in _files_under(system, match)):
        target = os.path.realpath(one.path) if local else one.path
        if target not in chosen or target == one.path:
            chosen[target] = one
    if not chosen:
        reason = "holds no data files" if matches else "does not exist"
        if not matches and _WILDCARD.search(path):
            reason = "matches no file"
        raise SpecError(f"{prefix}{path} {reason}.{_skipped(system, full)}")
    names = {prefix + one.path.removeprefix(start): one for one in chosen.values()}
    files = [File(k, x.path, x.size, x.mtime_ns, system, above=above) for k, x in names.items()]
    if info.type != fs.FileType.File:  # Files that are named one by one are taken at their word.
        folders.check_logs(files)
        folders.check_strays(files)
    return files


def _skipped(system: fs.FileSystem, path: str) -> str:
    folder = re.sub(r"/[^/]*[*?\[].*", "", path, flags=re.DOTALL)
    infos = system.get_file_info(fs.FileSelector(folder, True, recursive=folder == path))
    names = sorted({info.base_name for info in infos if info.base_name.startswith((".", "_"))})
    return bool(names) * (
        f' Names that start with "." or "_" are skipped as hidden: {quoted(names, most=3)}. To '
        "read such a file, rename it or pass its own path."
    )


def _children(system: fs.FileSystem, folder: str) -> list[fs.FileInfo]:
    """Lists a folder in order, without hidden files and markers such as `_SUCCESS`."""
    infos = system.get_file_info(fs.FileSelector(folder, allow_not_found=True))
    shown = (info for info in infos if not info.base_name.startswith((".", "_")))
    return sorted(shown, key=lambda info: info.path)


def _files_under(system: fs.FileSystem, info: fs.FileInfo) -> list[fs.FileInfo]:
    if info.type == fs.FileType.Directory:
        children = _children(system, info.path)
        return [file for child in children for file in _files_under(system, child)]
    if info.type != fs.FileType.File:
        raise SpecError(f"{info.path} is a broken link, a pipe or a device. Remove it.")
    return [info]


def _glob(system: fs.FileSystem, pattern: str) -> list[fs.FileInfo]:
    wildcard = _WILDCARD.search(pattern)
    if not wildcard:
        return []
    cut = pattern.rfind("/", 0, wildcard.start()) + 1
    root = pattern[:cut].rstrip("/") or pattern[:cut]
    return list({m.path: m for m in _match(system, root, pattern[cut:].split("/"))}.values())


def _match(system: fs.FileSystem, folder: str, parts: list[str]) -> Iterator[fs.FileInfo]:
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
