"""Results that take long to write, and get their name only once they are whole.

A disk renames a folder at once, and the rename fails if another run's folder got there first. A
bucket cannot rename. There the draft is inside the target, and its files are put in place one by
one, under the lock of `locks.py`. The file that readers open first goes last. Until it is there,
the draft's names say which files a killed writer has left, and the next writer replaces them. A
folder that holds any other file is refused, and never emptied.
"""

import os
import re
import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from tpuinput._spec.errors import SpecError
from tpuinput._storage import locks, objects
from tpuinput._storage.places import Place

_UNWRITABLE = " cannot be written"
_IN_DRAFT = re.compile(r"(_unfinished-[0-9a-f]{8})/(.+)", re.DOTALL)


def check_writable(target: Place, name: Place | None = None) -> None:
    """Refuses a place where nothing can be made, so that long work is not done for nothing."""
    with objects.naming(name or target, _UNWRITABLE):
        if target.is_local:
            folder = next(one for one in Path(target.real).parents if one.exists())
            tempfile.TemporaryFile(dir=folder).close()
            return
        # Beside its name and within any rights to its prefix.
        trial = objects.draft_beside(target if "/" in target.rest else target / "_")
        objects.put(trial, b"")
    with objects.naming(name or target, f"{_UNWRITABLE} without the right to delete {trial}"):
        objects.remove(trial)


def check_writable_in(folder: Place) -> None:
    """Refuses a folder, old or new, in which no file can be made."""
    with objects.naming(folder, _UNWRITABLE):
        if objects.is_file(folder):
            raise NotADirectoryError("it is a file, not a folder")
    check_writable(folder / "_", name=folder)


def check_new_folder(
    target: Place, last: str, advice: str = "Remove it, or name a new one"
) -> None:
    """Refuses a folder that holds something, or that cannot be written."""
    with objects.naming(target, _UNWRITABLE):
        _leftovers(target, last, advice)
    check_writable(target if target.is_local else target / last)


def _leftovers(target: Place, last: str, advice: str) -> list[str]:
    """Returns the files that an unfinished writer has put in place. Any other is refused."""
    if target.is_local:
        left, is_free = [], not os.path.isdir(target.path) or not os.listdir(target.path)
    else:
        names = objects.files_in(target)
        claimed = {found[2] for found in map(_IN_DRAFT.fullmatch, names) if found}
        left = [name for name in names if not (_IN_DRAFT.match(name) or name.endswith(".draft"))]
        left = [name for name in left if not name.startswith(locks.LEASE_PREFIX)]
        is_free = last not in left and claimed.issuperset(left)
    if not is_free or objects.is_file(target):
        raise SpecError(f"{target} exists, and is not an empty folder. {advice}.")
    return left


@contextmanager
def drafted_folder(target: Place, last: str) -> Iterator[Place]:
    """Yields a new folder in the target's store, for any worker to write in with `objects.put`.

    If the block succeeds, it becomes the target. `last` is the file that readers open first.
    """
    check_new_folder(target, last)
    if target.is_local:
        with objects.naming(target, _UNWRITABLE), _beside(target) as path:
            path.mkdir()
            yield Place.of(path)
        return
    with _inside(target, last) as draft:
        yield draft
        with objects.naming(target, _UNWRITABLE):
            names = objects.files_in(draft)
        _publish(target, names, last, lambda name: objects.copy(draft / name, target / name))


@contextmanager
def staged_folder(target: Place, last: str) -> Iterator[Path]:
    """As `drafted_folder`, for a writer that needs a folder on this machine."""
    if target.is_local:
        with drafted_folder(target, last) as draft:
            yield Path(draft.path)
        return
    check_new_folder(target, last)
    with tempfile.TemporaryDirectory(prefix="tpuinput-") as folder, _inside(target, last) as draft:
        with objects.naming(Place.of(folder), f", the draft of {target},{_UNWRITABLE}"):
            yield Path(folder)
        names = objects.files_in(Place.of(folder))
        with objects.naming(target, _UNWRITABLE):
            objects.for_each(lambda name: objects.put(draft / name, b""), names)
        _publish(target, names, last, lambda at: objects.put_file(target / at, f"{folder}/{at}"))


@contextmanager
def staged_file(target: Place) -> Iterator[Path]:
    """Yields a free path on this machine. If the block succeeds, its file replaces the target."""
    with objects.naming(target, _UNWRITABLE):
        if target.is_local:
            with _beside(target) as path:
                yield path
            return
        with tempfile.TemporaryDirectory(prefix="tpuinput-") as folder:
            yield (path := Path(folder, target.name))
            objects.put_file(target, str(path))


@contextmanager
def _beside(target: Place) -> Iterator[Path]:
    path = Path(target.real)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f"_{path.name}.unfinished-", dir=path.parent) as folder:
        yield (draft := Path(folder, path.name))
        for file in filter(Path.is_file, (draft, *draft.rglob("*"))):
            with file.open("rb") as written:
                os.fsync(written.fileno())
        os.replace(draft, path)


@contextmanager
def _inside(target: Place, last: str) -> Iterator[Place]:
    draft = target / f"_unfinished-{uuid.uuid4().hex[:8]}"
    try:
        yield draft
    except BaseException:
        with suppress(OSError):
            placed = set(objects.files_in(target))
            # Otherwise the next writer needs its names.
            if last in placed or placed.isdisjoint(objects.files_in(draft)):
                objects.remove_folder(draft)
        raise
    with suppress(OSError):  # The result is whole, and readers skip these by their names.
        for name in objects.names_in(target):
            if _IN_DRAFT.match(f"{name}/_"):
                objects.remove_folder(target / name)


def _publish(target: Place, names: Sequence[str], last: str, place: Callable[[str], None]) -> None:
    def put(name: str) -> None:
        with objects.naming(target / name, _UNWRITABLE):
            place(name)

    with locks.locked(target) as confirm_lock:
        with objects.naming(target, _UNWRITABLE):
            left = _leftovers(target, last, "Something else wrote there meanwhile")
            objects.for_each(objects.remove, (target / name for name in left))
        objects.for_each(put, (name for name in names if name != last))
        confirm_lock()
        put(last)
