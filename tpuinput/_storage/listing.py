"""Turns paths, globs, folders and URIs into a list of files that Arrow can open."""

import fnmatch
import os
import re
import reprlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import TypeGuard

import pyarrow as pa
from pyarrow import fs

from tpuinput._spec.checks import quoted
from tpuinput._spec.errors import SpecError
from tpuinput._storage import folders, objects
from tpuinput._storage.documents import ArrowStream, Files
from tpuinput._storage.files import File
from tpuinput._storage.pins import kind_of
from tpuinput._storage.places import Place
from tpuinput._storage.remote import REQUESTS_AT_ONCE
from tpuinput._storage.remote.trees import FolderTree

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
    files: Files,
    filesystem: fs.FileSystem | None,
    hold: Callable[[ArrowStream], File],
    *,
    warns_of_repeats: bool = True,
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
    given: list[File | str] = []
    for item in items:
        if _is_table(item):
            given.append(hold(item))
        elif isinstance(item, str | os.PathLike) and os.fspath(item):
            given.append(os.fsdecode(item))
        else:
            kinds = "paths, globs, or tables that are loaded, as by collect() or to_table()"
            raise SpecError(f"files must be {kinds}; not {reprlib.repr(item)}.")
    found = [file for some in _expand_all(given, filesystem) for file in some]
    if not found:
        raise SpecError("files is empty. Pass at least one path.")
    first: dict[File, File] = {}
    again = [file.name for file in found if first.setdefault(file, file) is not file]
    if again and warns_of_repeats:
        warnings.warn(
            f"files lists {quoted(dict.fromkeys(again), most=3)} more than once, so its rows are "
            "read as often. If you did not intend that, list each file once.",
            stacklevel=2,
        )
    return found


def list_paths(paths: Sequence[str]) -> list[File]:
    """Lists the paths that a config names, which are never tables in memory."""
    return [file for files in _expand_all(paths, None) for file in files]


def list_beside(file: File, path: str) -> File:
    """Returns another file of the same file system, or raises `FileNotFoundError` with its name."""
    folder = os.path.commonpath([path, file.path])
    name = file.name.removesuffix(file.path.removeprefix(folder)) + path.removeprefix(folder)
    name = name if file.name.endswith(file.path.removeprefix(folder)) else path
    with objects.naming(Place.of(name), " cannot be opened"):
        info = FolderTree(file.system, name).info(path)
    if not info.is_file:
        raise FileNotFoundError(name)
    return File(name, path, info.size, info.mtime_ns, file.system)


def _expand_all(given: Sequence[File | str], system: fs.FileSystem | None) -> list[list[File]]:
    def expand(item: File | str) -> list[File]:
        if isinstance(item, File):
            return [item]
        with objects.naming(place := Place.of(item), " cannot be opened"):
            try:
                return _expand(item, place, system)
            except (pa.ArrowException, UnicodeError) as error:
                raise OSError(str(error).replace(item, str(place))) from None

    is_remote = (
        kind_of(system) != "local"
        if system
        else any(isinstance(item, str) and not Place.of(item).is_local for item in given)
    )
    if not is_remote or len(given) < 2:
        return list(map(expand, given))
    threads = ThreadPoolExecutor(REQUESTS_AT_ONCE, "tpuinput-list")
    try:
        return list(threads.map(expand, given))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def _expand(given: str, place: Place, system: fs.FileSystem | None) -> list[File]:
    prefix, path = "", given
    if system is None and place.is_local:
        system, path = fs.LocalFileSystem(), os.path.expanduser(place.rest)
    elif system is None:
        system, path, prefix = place.system, place.path, f"{place.scheme}://"
    local, tree = isinstance(system, fs.LocalFileSystem), FolderTree(system, str(place))
    full = os.path.abspath(path) if local else path.rstrip("/")
    start = above = ""
    if local and not os.path.isabs(path):
        ups = [part for part in os.path.normpath(path).split("/") if part == ".."]
        start, above = os.getcwd().rstrip("/") + "/", os.path.abspath("/".join(ups))

    info = tree.info(full)
    if info.type == fs.FileType.Unknown:
        raise SpecError(f"{place} is a pipe or a device, which cannot be read twice. Pass a file.")
    if info.type == fs.FileType.Directory:
        tree.load(full)
    matches = [info] if info.type != fs.FileType.NotFound else _glob(tree, full)
    # A pattern can match a folder and also the files in it, and a link can lead to either.
    chosen: dict[str, fs.FileInfo] = {}
    for one in (one for match in matches for one in _files_under(tree, match)):
        target = os.path.realpath(one.path) if local else one.path
        if target not in chosen or target == one.path:
            chosen[target] = one
    if not chosen:
        reason = "holds no data files" if matches else "does not exist"
        if not matches and _WILDCARD.search(path):
            reason = "matches no file"
        raise SpecError(f"{place if not place.is_local else path} {reason}.{_skipped(tree, full)}")
    names = {prefix + one.path.removeprefix(start): one for one in chosen.values()}
    files = [File(k, x.path, x.size, x.mtime_ns, system, above=above) for k, x in names.items()]
    if info.type != fs.FileType.File:  # A file that is named by itself is trusted to be data.
        folders.check_logs(files, tree)
        folders.check_strays(files)
    return files


def _skipped(tree: FolderTree, path: str) -> str:
    folder = re.sub(r"/[^/]*[*?\[].*", "", path, flags=re.DOTALL)
    infos = tree.listed(folder, recursive=folder == path)
    names = sorted({info.base_name for info in infos if info.base_name.startswith((".", "_"))})
    return bool(names) * (
        f' Names that start with "." or "_" are skipped as hidden: {quoted(names, most=3)}. To '
        "read such a file, rename it or pass its own path."
    )


def _children(tree: FolderTree, folder: str) -> list[fs.FileInfo]:
    """Lists a folder in order, without hidden files and markers such as `_SUCCESS`."""
    shown = (info for info in tree.listed(folder) if not info.base_name.startswith((".", "_")))
    return sorted(shown, key=lambda info: info.path)


def _files_under(tree: FolderTree, info: fs.FileInfo) -> list[fs.FileInfo]:
    if info.type == fs.FileType.Directory:
        children = _children(tree, info.path)
        return [file for child in children for file in _files_under(tree, child)]
    if info.type != fs.FileType.File:
        raise SpecError(f"{info.path} is a broken link, a pipe or a device. Remove it.")
    return [info]


def _glob(tree: FolderTree, pattern: str) -> list[fs.FileInfo]:
    wildcard = _WILDCARD.search(pattern)
    if not wildcard:
        return []
    cut = pattern.rfind("/", 0, wildcard.start()) + 1
    root = pattern[:cut].rstrip("/") or pattern[:cut]
    parts = pattern[cut:].split("/")
    tree.load(root, partial(fnmatch.fnmatchcase, pat=parts[0]))
    return list({(m.path, m.is_file): m for m in _match(tree, root, parts)}.values())


def _match(tree: FolderTree, folder: str, parts: list[str]) -> Iterator[fs.FileInfo]:
    part, rest = parts[0], parts[1:]
    if part == "**" and rest:
        yield from _match(tree, folder, rest)
        rest = parts
    for child in _children(tree, folder):
        if fnmatch.fnmatchcase(child.base_name, part):
            if not rest:
                yield child
            elif child.type == fs.FileType.Directory:
                yield from _match(tree, child.path, rest)
