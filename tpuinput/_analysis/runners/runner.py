"""The one shape of work that the offline tools need, and its runner for this process."""

import os
import pickle
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol, TypeVar

from tpuinput._config.model import Config
from tpuinput._order.workers import map_ahead, thread_pool
from tpuinput._storage.files import File
from tpuinput._storage.places import Place

T = TypeVar("T")  # A task.
P = TypeVar("P")  # A part.
R = TypeVar("R")  # A result.
# From a task to its parts, each with a key. The same task must always give the same parts.
Scatter = Callable[[T], Iterable[tuple[int, P]]]
Gather = Callable[[int, Iterator[P]], R]  # From a key and its parts, in any order, to a result.


class Runner(Protocol):
    """Functions, tasks, parts and results must pickle. A missing part or result is an error."""

    def check_workers(self, files: Sequence[File], out: Place | None) -> None:
        """Refuses workers that cannot read the files, or write in the folder `out`.

        Only the first call asks them, since later work reads what they have written.
        """

    def map(self, function: Callable[[T], R], tasks: Sequence[T]) -> Iterable[R]:
        """Returns each task's result, in order."""

    def shuffle(
        self, scatter: Scatter[T, P], tasks: Sequence[T], gather: Gather[P, R]
    ) -> Iterable[R]:
        """Returns each key's result, in the keys' order. A task that is retried counts once."""

    def shared(self, config: Config) -> AbstractContextManager[Config]:
        """Gives the config with its vocabularies and side tables where workers can read them."""


class LocalRunner:
    """Threads, and a file for each key under `folder`."""

    def __init__(self, num_threads: int, folder: str | None) -> None:
        self._threads, self._folder = num_threads, folder

    def check_workers(self, files: Sequence[File], out: Place | None) -> None:
        pass

    def map(self, function: Callable[[T], R], tasks: Sequence[T]) -> list[R]:
        with thread_pool(self._threads, wait=True) as pool:
            return list(map_ahead(pool, function, tasks, self._threads))

    def shuffle(self, scatter: Scatter[T, P], tasks: Sequence[T], gather: Gather[P, R]) -> list[R]:
        lock = threading.Lock()

        def spill(task: T) -> None:
            for key, part in scatter(task):
                content = pickle.dumps(part)
                with lock, open(os.path.join(folder, str(key)), "ab") as file:
                    file.write(content)

        def parts_of(key: int) -> Iterator[P]:
            with open(path := os.path.join(folder, str(key)), "rb") as file:
                while file.peek(1):
                    yield pickle.load(file)
            os.remove(path)

        with tempfile.TemporaryDirectory(prefix="_spill-", dir=self._folder) as folder:
            self.map(spill, tasks)
            keys = sorted(map(int, os.listdir(folder)))
            return self.map(lambda key: gather(key, parts_of(key)), keys)

    def shared(self, config: Config) -> AbstractContextManager[Config]:
        return nullcontext(config)
