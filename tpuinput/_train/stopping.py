"""SIGTERM, as at a preemption. It is only noted, and all processes act on it at the same step.

It is enough that one process gets the signal, and a second signal changes nothing. In training, the
trainer saves within about two seconds, or one step if that is longer. It finishes a save that is
under way. In an evaluation it exits with no metrics, since the epoch is already saved. While it
starts, fits limits or compiles, it exits within 2 seconds, or 20 if it is one of several processes.
"""

import contextlib
import os
import signal
import socket
import threading
from collections.abc import Iterator

import numpy as np

from tpuinput._console import tell
from tpuinput._pack.minibatches import Agree

NOTHING_TO_SAVE = "stopped by SIGTERM, with nothing to save."
# Seconds that a process with nothing to save waits for the next step, before it just exits. One of
# several waits longer, since the others take a process that vanishes for a failure.
_PATIENCE_ALONE, _PATIENCE_AMONG_OTHERS = 2.0, 20.0
_POLL_SECONDS = 0.1


class StoppedError(Exception):
    """The run was told to stop, and is not finished."""

    status = 128 + signal.SIGTERM


class StopSignal(contextlib.ExitStack):
    """Handles SIGTERM inside a `with` block. Off the main thread it cannot, and only hears others.

    Attributes:
        received: Whether this process has had the signal.
        agreed: Whether any process had, at the last `share`. It is the same in all of them.
        unsaved: Whether there are steps to save. Until they are saved, the process stays.
        alone: Whether the job has no other process.
    """

    def __init__(self) -> None:
        super().__init__()
        self.received = self.agreed = self.unsaved = False
        self.alone = True

    def __enter__(self) -> "StopSignal":
        if threading.current_thread() is threading.main_thread():
            previous = signal.signal(signal.SIGTERM, self._note)
            self.callback(signal.signal, signal.SIGTERM, previous or signal.SIG_DFL)
            # A Python handler waits until the main thread is back from a compiler or a collective.
            # The signal's number is written to this socket at once.
            reader, writer = map(self.enter_context, socket.socketpair())
            writer.setblocking(False)
            reader.settimeout(_POLL_SECONDS)
            self.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer.fileno()))
            ended = threading.Event()
            watchdog = threading.Thread(target=self._watch, args=(reader, ended), daemon=True)
            watchdog.start()
            self.callback(watchdog.join)
            self.callback(ended.set)
        return self

    def share(self, agree: Agree, number: int = 0) -> int:
        """Sets `agreed`, and returns the largest `number`. All processes call it together."""
        received, largest = agree(np.array([self.received, number], np.int32)).tolist()
        self.agreed = bool(received)
        return int(largest)

    def _note(self, *_: object) -> None:
        self.received = True

    def _watch(self, reader: socket.socket, ended: threading.Event) -> None:
        """Ends a process that is busy starting or compiling, where no step is coming soon."""
        while not (self.received or ended.is_set()):
            with contextlib.suppress(TimeoutError):
                if signal.SIGTERM in reader.recv(4096):
                    self.received = True
        seconds = _PATIENCE_ALONE if self.alone else _PATIENCE_AMONG_OTHERS
        while not ended.wait(seconds):
            # Once they have agreed, the processes are leaving together.
            if not (self.unsaved or self.agreed):
                with contextlib.suppress(OSError):
                    tell(NOTHING_TO_SAVE)
                os._exit(StoppedError.status)


@contextlib.contextmanager
def keeping_handler() -> Iterator[None]:
    """Puts Python's handler back, after code that replaces it behind Python's back.

    TensorFlow's coordination service and libtpu do so as they start.
    """
    try:
        yield
    finally:
        handler = signal.getsignal(signal.SIGTERM)
        if callable(handler) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
