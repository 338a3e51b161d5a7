"""Work that runs ahead of its use, on threads."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from tpuinput._spec.errors import Error
from tpuinput._storage.remote import REQUESTS_AT_ONCE

THREAD_PREFIX = "tpuinput-"
_T = TypeVar("_T")
_R = TypeVar("_R")
_restarts: WeakKeyDictionary[Any, Callable[[Any], object]] = WeakKeyDictionary()
_inherited: list[object] = []


@contextmanager
def thread_pool(num_threads: int, *, wait: bool = False) -> Iterator[ThreadPoolExecutor]:
    """A pool that drops the tasks it has not begun when it is left."""
    pool, process = ThreadPoolExecutor(num_threads, f"{THREAD_PREFIX}read"), os.getpid()
    try:
        yield pool
    finally:
        if os.getpid() == process:
            pool.shutdown(wait=wait, cancel_futures=True)


def on_our_thread() -> bool:
    return threading.current_thread().name.startswith(THREAD_PREFIX)


def ahead(items: Iterator[_T], count: int) -> Iterator[_T]:
    """Yields the same, having drawn `count` more. Our errors keep their place in the order."""
    waiting: deque[_T] = deque()
    try:
        for item in items:
            waiting.append(item)
            if len(waiting) > count:
                yield waiting.popleft()
    except Error:
        yield from waiting
        raise
    while waiting:
        yield waiting.popleft()


def in_growing_lists(items: Iterator[_T], most: Callable[[_T], int]) -> Iterator[list[_T]]:
    """Yields 1, 1, 2, 4 and so on at a time, up to `most` of the last. Errors keep their place."""
    held, done = list[_T](), 0
    try:
        for item in items:
            held.append(item)
            if len(held) >= min(done, most(item)):
                some, held, done = held, [], done + len(held)
                yield some
    except Exception:
        yield from filter(None, [held])
        raise
    yield from filter(None, [held])


def map_ahead(
    pool: Executor, function: Callable[[_T], _R], items: Iterable[_T], count: int
) -> Iterator[_R]:
    """Like `pool.map`, which would draw all the items at once. This keeps `count` ahead."""
    futures = (pool.submit(function, item) for item in items)
    return (future.result() for future in ahead(futures, count))


@cache
def _waiting_pool(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(REQUESTS_AT_ONCE, f"{THREAD_PREFIX}open")


class Prefetches:
    """Tasks that mostly wait for a bucket, by number. One thread uses it at a time."""

    def __init__(self) -> None:
        self._started: dict[int, Future[object]] = {}

    def start(self, number: int, task: Callable[[], object]) -> None:
        if number not in self._started:
            with suppress(RuntimeError):  # The program is ending.
                self._started[number] = _waiting_pool(os.getpid()).submit(task)

    def take(self, number: int) -> object:
        """Returns a task's result, or None. Its error is for the reader to meet in its turn."""
        future = self._started.pop(number, None)
        return None if not future or future.cancel() or future.exception() else future.result()


def after_fork(owner: _T, restart: Callable[[_T], object]) -> None:
    """Has a forked child call `restart(owner)`, which returns the work that it gives up.

    The child has none of the threads, and their locks may be held, so that work is never touched
    again, not even to free it.
    """
    _restarts[owner] = restart


def _restart_all() -> None:
    _inherited.extend(restart(owner) for owner, restart in list(_restarts.items()))


os.register_at_fork(after_in_child=_restart_all)
