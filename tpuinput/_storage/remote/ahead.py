"""Keeps downloads ahead of a reader that goes through a file's parts, such as its row groups."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import TypeAlias, TypeVar

from tpuinput._storage.remote import downloads
from tpuinput._storage.remote.downloads import Download, Ranges, RemoteObject

_T = TypeVar("_T")
LEAST_BYTES = 2**22  # Smaller parts share a download.
MOST_HELD_BYTES = 2**25  # A larger part is streamed, where its decoder allows.
Groups: TypeAlias = Iterator[tuple[list[_T], Download]]


def grouped(
    remote: RemoteObject, parts: Iterable[tuple[_T, Ranges]], *, may_stream: bool
) -> Groups[_T]:
    """Yields runs of parts, each with the download of their ranges. It starts none."""
    names, ranges, size = list[_T](), list[tuple[int, int]](), 0
    for name, part in parts:
        added = sum(stop - start for start, stop in part)
        if names and (size >= LEAST_BYTES or added > LEAST_BYTES or not part):
            yield names, remote.download(ranges, is_streamed=may_stream and size > MOST_HELD_BYTES)
            names, ranges, size = [], [], 0
        names.append(name)
        ranges += part
        size += added
    if names:
        yield names, remote.download(ranges, is_streamed=may_stream and size > MOST_HELD_BYTES)


def first_started(groups: Groups[_T]) -> Download | None:
    return next((download.start() for _, download in groups), None)


def in_turn(groups: Groups[_T], *, is_one_of_many: bool) -> Iterator[tuple[_T, Download]]:
    """Yields each part once its download, and the next one, have been started.

    A reader that is alone gets further ahead as it goes.
    """
    coming, depth = deque[tuple[list[_T], Download]](), 1
    while current := coming.popleft() if coming else next(groups, None):
        names, download = current
        download.start(is_due=True)
        while len(coming) < depth and sum(one.size for _, one in coming) < downloads.DEEP_BYTES:
            if not (following := next(groups, None)):
                break
            coming.append(following)
            following[1].start()
        depth += 2 * (not is_one_of_many)
        for name in names:
            yield name, download
