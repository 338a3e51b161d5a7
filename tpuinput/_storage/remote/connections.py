"""Requests for ranges of one object. Each gives bytes of the listed version, or an error.

GCS is asked for the generation that was opened. Arrow can ask no other store for a version, so
there the object is looked at again after each request.
"""

import os
import pickle
import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from typing import TypeVar

import pyarrow as pa
from pyarrow import fs

from tpuinput._spec.errors import BatchError
from tpuinput._storage import retries
from tpuinput._storage.pins import RemotePin, kind_of
from tpuinput._storage.remote.gil import start_download

_MOST_OPEN = 128  # On GCS, each holds a socket.
_OUTAGE_SECONDS = 30.0
_T = TypeVar("_T")


class OtherVersion(Exception):
    """The object is not the one that was listed. The message says how."""


class _OpenFile:
    """It is closed when its last user lets go, since threads share it."""

    def __init__(self, system: fs.FileSystem, path: str) -> None:
        self.stream: pa.NativeFile = system.open_input_file(path)
        self.is_gcs, self._first_read = kind_of(system) == "gcs", threading.Lock()
        if self.is_gcs:  # Closing one whose download failed would be another request.
            start_download(self.stream)
        else:
            weakref.finalize(self, _close, self.stream)

    def read(self, start: int, stop: int) -> pa.Buffer:
        if self.is_gcs and not start and self._first_read.acquire(blocking=False):
            return self.stream.read_buffer(stop)  # Opening has asked for these bytes already.
        return self.stream.get_stream(start, stop - start).read_buffer(stop - start)


def _close(stream: pa.NativeFile) -> None:
    with suppress(OSError, ValueError):  # Nothing is lost when a reader fails to close.
        stream.close()


class _ProcessState:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.open: OrderedDict[Connection, _OpenFile] = OrderedDict()
        self.failed: dict[str, float] = {}  # By bucket: when it last outlasted the retries.


_states = [_ProcessState()]  # A forked child must not touch its parent's sockets, even to close.
os.register_at_fork(after_in_child=lambda: _states.append(_ProcessState()))


@lru_cache(64)
def _own_client(pickled: bytes, process: int) -> fs.FileSystem:
    """A client keeps its connections, which a forked child would share with its parent."""
    return pickle.loads(pickled)


class Connection:
    """One object, for any number of threads of one process."""

    def __init__(self, name: str, pin: RemotePin) -> None:
        self._name, self._pin, self._lock = name, pin, threading.Lock()
        self._system, self._bucket = pin.system, name.partition("/")[0] + pin.path.split("/")[0]
        if _states[1:] and pin.system.type_name == "gcs":
            self._system = _own_client(pickle.dumps(pin.system), os.getpid())

    @property
    def is_open(self) -> bool:
        return self in _states[-1].open

    def fetch_once(self, start: int, stop: int) -> pa.Buffer:
        file = self._opened()
        try:
            if len(data := file.read(start, stop)) < stop - start:
                raise OSError(f"only {len(data)} of {stop - start} bytes came")
        except (OSError, pa.ArrowException):
            with _states[-1].lock:  # Opening it again tells whether it has changed.
                _states[-1].open.pop(self, None)
            raise
        if not file.is_gcs:
            _refuse(self._pin.change())
        return data

    def fetch(self, start: int, stop: int) -> pa.Buffer:
        return self._retried(partial(self.fetch_once, start, stop))

    def confirm(self) -> None:
        """Has the pin learn the object's version."""
        self._retried(self._opened)
        if self._pin.version() is None:
            _refuse(self._retried(self._pin.change))

    def _retried(self, action: Callable[[], _T]) -> _T:
        """After one request has given up, others try once. Or each would wait for as long."""
        failed = _states[-1].failed
        is_down = time.monotonic() < failed.get(self._bucket, 0.0)
        try:
            result = retries.retried(partial(_as_request, action), self._name, once=is_down)
        except retries.StoreFailure:
            failed[self._bucket] = time.monotonic() + _OUTAGE_SECONDS
            raise
        failed.pop(self._bucket, None)
        return result

    def _opened(self) -> _OpenFile:
        state = _states[-1]
        with self._lock:
            if (file := state.open.get(self)) is None:
                file = _OpenFile(self._system, self._pin.path)
                _refuse(self._pin.change_in(file.stream))
                self._refuse_transcoding(file)
            with state.lock:
                state.open[self] = file
                state.open.move_to_end(self)
                _closed_on_return = len(state.open) > _MOST_OPEN and state.open.popitem(last=False)
        return file

    def _refuse_transcoding(self, file: _OpenFile) -> None:
        """GCS would send the content unpacked, and we would stop at the stored size."""
        about = file.stream.metadata() if file.is_gcs else {}
        is_as_stored = b"no-transform" in about.get("Cache-Control", b"")
        if about.get("Content-Encoding") == b"gzip" and not is_as_stored:
            raise BatchError(
                f"{self._name} is stored with Content-Encoding: gzip, so it cannot be read by "
                "ranges. Remove that, as `gcloud storage objects update --clear-content-encoding` "
                "does. It is then read as any gzip file."
            )


def _as_request(action: Callable[[], _T]) -> _T:
    """For some answers, such as 400, Arrow raises what its decoders do for damage."""
    try:
        return action()
    except pa.ArrowInvalid as error:
        raise OSError(str(error)) from None


def _refuse(how: str) -> None:
    if how:
        raise OtherVersion(how)
