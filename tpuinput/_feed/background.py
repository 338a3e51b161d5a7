"""The threads that prepare a feed's steps ahead of their use."""

import os
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import AbstractContextManager
from queue import SimpleQueue
from typing import Generic, ParamSpec, TypeVar

from tpuinput._order.workers import THREAD_PREFIX, on_our_thread, thread_pool

_P = ParamSpec("_P")
_T = TypeVar("_T")
_SubmitAll = Callable[[Executor], Iterator[Future[list[_T | Exception]]]]


class Background(Generic[_T]):
    """One thread that submits tasks to a pool, at most `depth` ahead of `advance`.

    Args:
        owner: The threads stop when it is dropped, or when the program exits.
        submit_all: Given the pool, it yields each task's future in order. A task gives several
            results, of which any may be an error.
        num_threads: The pool's threads.
        depth: The tasks whose results may wait, or be in the making.
    """

    def __init__(
        self, owner: object, submit_all: _SubmitAll[_T], num_threads: int, depth: int
    ) -> None:
        # These queues take no lock that a garbage collection, which may call `stop`, could hold.
        self._results: SimpleQueue[Future[list[_T | Exception]] | None] = SimpleQueue()
        self._permits: SimpleQueue[None] = SimpleQueue()
        self._next: list[Future[list[_T | Exception]] | None] = []
        self._ready: list[_T | Exception] = []  # What is left of its results, last first.
        self._stopped, self._process = False, os.getpid()
        for _ in range(depth):
            self._permits.put(None)
        self._leader = threading.Thread(
            None, self._lead, f"{THREAD_PREFIX}feed", (submit_all, num_threads), daemon=True
        )
        self._leader.start()
        self.stop = weakref.finalize(owner, self._stop)  # It runs once at most.

    def peek(self) -> _T | None:
        """Waits for the next result, or raises its error. None is the end."""
        if not self._ready:
            if not self._next:
                self._next.append(self._results.get())
            if self._next[0] is None:
                return None
            self._ready = self._next[0].result()[::-1]
            self._next.clear()
        if isinstance(result := self._ready[-1], Exception):
            raise result
        return result

    def advance(self) -> None:
        """Lets go of the result that `peek` gave."""
        self._ready.pop()
        if not self._ready:
            self._permits.put(None)

    def _stop(self) -> None:
        """Drops the tasks that have not begun, and waits for the threads to end."""
        self._stopped = True
        self._permits.put(None)
        if os.getpid() == self._process and not on_our_thread():
            self._leader.join()

    def _lead(self, submit_all: _SubmitAll[_T], num_threads: int) -> None:
        with thread_pool(num_threads, wait=True) as pool:
            try:
                futures = submit_all(pool)
                while self._may_continue() and (future := next(futures, None)):
                    self._results.put(future)
            except BaseException as error:  # The consumer must hear of it, whatever it is.
                failed: Future[list[_T | Exception]] = Future()
                failed.set_exception(error)
                self._results.put(failed)
            self._results.put(None)
            while self._may_continue():  # The last tasks may still need the pool.
                pass

    def _may_continue(self) -> bool:
        if not self._stopped:
            self._permits.get()
        return not self._stopped


class InSpan(Executor):
    """Runs a pool's tasks inside a context, such as a profiler's."""

    def __init__(self, pool: Executor, span: Callable[[], AbstractContextManager[object]]) -> None:
        self._pool, self._span = pool, span

    def submit(self, task: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> Future[_T]:
        def run() -> _T:
            with self._span():
                return task(*args, **kwargs)

        return self._pool.submit(run)
