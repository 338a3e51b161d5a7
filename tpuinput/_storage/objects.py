"""Listing, writing, copying and removing at a `Place`, on a disk or in a bucket.

Each call is safe to repeat, and is repeated when a store fails. None needs rights to a bucket
itself, which Arrow's `create_dir` asks for. A failure is an `OSError`, which `naming` explains.
"""

import os
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from tpuinput._spec.errors import SpecError
from tpuinput._storage.places import Place
from tpuinput._storage.retries import StoreFailure, cause_of, retried

if TYPE_CHECKING:
    import pyarrow as pa
    from pyarrow import fs

_T = TypeVar("_T")
_AT_ONCE = 16
_PIECE_BYTES = 2**24
_WHOLE_AT_CLOSE = ("gcs", "s3")  # These show an object only once its upload is closed.


@contextmanager
def naming(place: Place, what: str) -> Iterator[None]:
    """Turns a failure into "PLACE WHAT: CAUSE.", with advice where there is some."""
    try:
        yield
    except OSError as error:
        advice = ""
        if isinstance(error, StoreFailure):
            advice = " The fault is in the network or the storage, so try again."
        elif isinstance(error, PermissionError) and not place.is_local:
            advice = " Check this machine's credentials, and their rights to the bucket's objects."
        raise SpecError(f"{place}{what}: {cause_of(error)}.{advice}") from None


def _asked(place: Place, action: "Callable[[fs.FileSystem, str], _T]") -> _T:
    system, path = place.system, place.path
    request = partial(action, system, path)
    try:
        return request() if place.is_local else retried(request, place)
    except ValueError as error:  # For a name that Arrow or the store refuses.
        raise OSError(str(error)) from None


def is_file(place: Place) -> bool:
    if place.is_local:
        return os.path.exists(place.path) and not os.path.isdir(place.path)
    if "/" not in place.rest:  # Asking about a bucket takes rights to it.
        return False
    return bool(_asked(place, lambda system, path: system.get_file_info(path).is_file))


def _under(folder: Place, recursive: bool) -> dict[str, bool]:
    """Returns whether each entry is a file, by its path from the folder."""
    from pyarrow import fs

    selector = fs.FileSelector(folder.path, allow_not_found=True, recursive=recursive)
    start = f"{folder.path.rstrip('/')}/"
    infos = _asked(folder, lambda system, _: system.get_file_info(selector))
    return {info.path.removeprefix(start): info.is_file for info in infos}


def names_in(folder: Place) -> list[str]:
    """Returns the names of a folder's files and folders, in order; none if it is missing."""
    # One level of GCS, as Arrow lists it, lacks the folders that no marker object stands for.
    paths = _under(folder, recursive=folder.system.type_name == "gcs")
    return sorted({path.partition("/")[0] for path in paths})


def files_in(folder: Place) -> list[str]:
    """Returns the paths from a folder to all the files under it, in order."""
    return sorted(path for path, is_file in _under(folder, recursive=True).items() if is_file)


def times_in(folder: Place) -> dict[str, float]:
    """Returns when each file directly in a folder was written, in seconds; 0 if that is unknown."""
    from pyarrow import fs

    selector = fs.FileSelector(folder.path, allow_not_found=True)
    infos = _asked(folder, lambda system, _: system.get_file_info(selector))
    return {info.base_name: (info.mtime_ns or 0) / 1e9 for info in infos if info.is_file}


def get(place: Place, max_bytes: int | None = None) -> bytes | None:
    """Returns one version of a file, whole; or None if it is larger than `max_bytes`."""
    if not place.is_local and "/" not in place.rest:
        raise IsADirectoryError("it is a bucket, not a file in one")
    most = sys.maxsize if max_bytes is None else max_bytes
    read = _download if place.system.type_name == "gcs" else _read_checked
    return _asked(place, partial(read, most))


def _download(most: int, system: "fs.FileSystem", path: str) -> bytes | None:
    """The client of GCS keeps a stream to one version, and checks its checksum."""
    pieces, size = [], 0
    with system.open_input_stream(path, compression=None) as stream:
        try:
            while piece := stream.read(_PIECE_BYTES):
                if (size := size + len(piece)) > most:
                    return None
                pieces.append(piece)
        except (FileNotFoundError, ValueError):  # The second is for a stream that has failed.
            raise OSError("the download broke off") from None
    return b"".join(pieces)


def _read_checked(most: int, system: "fs.FileSystem", path: str) -> bytes | None:
    with system.open_input_file(path) as file:
        size, tag = file.size(), file.metadata().get("ETag")
        if size > most:
            return None
        data: bytes = file.read(size)
    with system.open_input_file(path) as file:
        if (file.size(), file.metadata().get("ETag")) != (len(data), tag):
            raise OSError("it was replaced while it was read")
    return data


def get_file(place: Place, file: str) -> None:
    """Copies a file of any size, which nothing else writes, to a new local path."""

    def piece(start: int, system: "fs.FileSystem", path: str) -> bytes:
        count, data = min(_PIECE_BYTES, size - start), b""
        with suppress(ValueError), system.open_input_file(path) as source:  # As in `_download`.
            data = source.read_at(count, start)
        if len(data) < count:
            system.open_input_stream(path, compression=None).close()  # This tells of a refusal.
            raise OSError("the download broke off")
        return data

    info = _asked(place, lambda system, path: system.get_file_info(path))
    if (size := info.size) is None:
        raise FileNotFoundError("there is no such file")
    os.makedirs(os.path.dirname(file), exist_ok=True)
    with open(file, "xb") as target:
        for start in range(0, size, _PIECE_BYTES):
            target.write(_asked(place, partial(piece, start)))


def put(place: Place, content: "bytes | memoryview | pa.Buffer") -> None:
    """Writes a file, and any folders above it. A reader, or a crash, finds it old or new."""
    if not place.is_local and place.system.type_name in _WHOLE_AT_CLOSE:
        return _asked(place, lambda system, path: _upload(system, path, content))
    draft = draft_beside(place)
    try:
        if place.is_local:
            os.makedirs(draft.parent.path, exist_ok=True)
            with open(draft.path, "xb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        else:
            _asked(draft.parent, lambda system, path: system.create_dir(path))
            _asked(draft, lambda system, path: _upload(system, path, content))
        move(draft, place)
    except BaseException:
        with suppress(OSError):
            remove(draft)
        raise


def _upload(system: "fs.FileSystem", path: str, content: "bytes | memoryview | pa.Buffer") -> None:
    """Arrow cannot abandon an upload: a stream that is let go publishes what it has been given.

    So it gets everything in one call, on a thread where no KeyboardInterrupt can come between.
    """

    def write() -> None:
        with system.open_output_stream(path, compression=None) as stream:
            stream.write(content)

    with ThreadPoolExecutor(1) as thread:
        thread.submit(write).result()


def put_file(place: Place, file: str) -> None:
    """Puts a local file that nothing else writes, of any size."""
    import pyarrow as pa

    with pa.memory_map(file) as mapped:
        put(place, mapped.read_buffer())


def draft_beside(place: Place) -> Place:
    """Returns a free place in the same folder, which readers skip by its name."""
    return place.parent / f".{uuid.uuid4().hex}.draft"


def copy(source: Place, target: Place) -> None:
    """Copies within one store, which does the work."""
    if target.system.type_name not in _WHOLE_AT_CLOSE:
        _asked(target.parent, lambda system, path: system.create_dir(path))
    _asked(target, lambda system, path: system.copy_file(source.path, path))


def move(source: Place, target: Place) -> None:
    """Replaces the target at once, within one store."""
    if source.is_local:
        os.replace(source.path, target.path)
    elif target.system.type_name in _WHOLE_AT_CLOSE:  # A move cannot be repeated, and these can.
        copy(source, target)
        remove(source)
    else:
        target.system.move(source.path, target.path)


def remove(place: Place) -> None:
    with suppress(FileNotFoundError):
        if place.is_local:
            os.remove(place.path)
        else:
            _asked(place, lambda system, path: system.delete_file(path))


def remove_folder(folder: Place) -> None:
    """Removes a folder that we have made. Given a bucket's name, Arrow would delete the bucket."""
    from pyarrow import fs

    def delete(system: fs.FileSystem, path: str) -> None:
        if system.get_file_info(path).type == fs.FileType.Directory:
            system.delete_dir(path)

    with suppress(FileNotFoundError):
        _asked(folder, delete)


def for_each(action: Callable[[_T], object], items: Iterable[_T]) -> None:
    """Makes several requests at a time. After a failure it starts no more."""
    threads = ThreadPoolExecutor(_AT_ONCE)
    try:
        list(threads.map(action, items))
    finally:
        threads.shutdown(cancel_futures=True)
