"""A feed as Grain's dataset and iterator."""

import collections
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import grain
import jax

from tpuinput._feed.feed import Feed, name_work
from tpuinput._feed.stats import FeedStats

_Place = Callable[[dict[str, Any]], dict[str, Any]]


class FeedDataset(grain.IterDataset):  # type: ignore[misc]
    def __init__(self, open_feed: Callable[[], Feed], place: _Place, ahead: int) -> None:
        super().__init__()
        self._open_feed, self._place, self._ahead = open_feed, place, ahead
        self._unused = [open_feed()]  # So that a wrong argument is refused at once.

    @functools.cached_property
    def on_host(self) -> Feed:
        """The same batches before they are placed, for Keras, which places them itself."""
        return self._take_feed()

    def _take_feed(self) -> Feed:
        return self._unused.pop() if self._unused else self._open_feed()

    def __iter__(self) -> "_FeedIterator":
        return _FeedIterator(self._take_feed(), self._place, self._ahead)

    def __str__(self) -> str:
        return "tpuinput.jax.feed"


class _Ready(NamedTuple):
    state_before: dict[str, Any]
    batch: dict[str, Any] | Exception


class _FeedIterator(grain.DatasetIterator):  # type: ignore[misc]
    """It has no thread of its own, so all processes run `agree` and their steps in one order."""

    def __init__(self, source: Feed, place: _Place, ahead: int) -> None:
        super().__init__()
        self._source, self._place, self._ahead = source, place, ahead
        self._ready: collections.deque[_Ready] = collections.deque()
        self._state_at_close: dict[str, Any] | None = None
        name_work(source, jax.profiler.TraceAnnotation)

    @property
    def stats(self) -> FeedStats:
        return self._source.stats

    def __next__(self) -> dict[str, Any]:
        while len(self._ready) <= self._ahead and not self._is_stopped():
            self._ready.append(_Ready(self._source.get_state(), self._take()))
        batch = self._ready.popleft().batch
        if isinstance(batch, Exception):
            raise batch
        return batch

    def get_state(self) -> dict[str, Any]:
        if self._ready:
            return self._ready[0].state_before
        return self._state_at_close or self._source.get_state()

    def set_state(self, state: dict[str, Any]) -> None:
        self._source.set_state(state)
        self._ready.clear()
        self._state_at_close = None

    def close(self) -> None:
        """Grain calls this as Python exits too, when it is too late to rewind the source."""
        self._source.close()
        if self._ready:
            self._state_at_close = self.get_state()
            self._ready.clear()

    def __str__(self) -> str:
        return "tpuinput.jax.feed"

    def _is_stopped(self) -> bool:
        return bool(self._ready) and isinstance(self._ready[-1].batch, Exception)

    def _take(self) -> dict[str, Any] | Exception:
        try:
            with jax.profiler.TraceAnnotation("tpuinput.wait"):
                batch = next(self._source)
            with jax.profiler.TraceAnnotation("tpuinput.to_devices"):
                return self._place(batch)
        except Exception as error:  # Raised, like StopIteration, only when its step is taken.
            return error
