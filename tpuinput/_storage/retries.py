"""How long a failed request to a bucket is retried, and how its error is worded.

    429, 503, another fault, a dropped connection   retried for about two minutes, with warnings
                                                    once two seconds have passed
    403                                             three tries, since a token may have just expired
    no such object or bucket                        an error at once

Every request is safe to repeat, even a write that arrived and whose answer was lost. A
`GcsFileSystem` that the user passes first retries silently for 15 minutes, unless it has a
`retry_time_limit`.
"""

import logging
import re
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

WAITS = (0.1, 0.5, 2.0, 8.0, 15.0, 30.0, 30.0, 30.0)  # Seconds between the tries of one request.
# Arrow's client of GCS tries again by itself, for 15 minutes and in silence. One that we make from
# a URI stops after this long, so that the cause is soon shown. S3's stops after 6 seconds.
CLIENT_SECONDS = 4.0
_PATIENCE = 120.0  # Seconds from the first failure, the client's own tries included.
_QUIET = 2.0  # A fault that passes within this many seconds is not reported.
_TRIES_IF_REFUSED = 3  # A token may have expired on its way.
# Arrow's client of S3 gives no errno.
_REFUSED = re.compile(
    r"ACCESS_DENIED|INVALID_ACCESS_KEY_ID|SIGNATURE_DOES_NOT_MATCH|HTTP status 40[013]"
)
_MISSING = re.compile(r"NO_SUCH_(BUCKET|KEY)|RESOURCE_NOT_FOUND")
_ASIDES = re.compile(
    r"^google::cloud::Status\(|(Retry policy exhausted|Permanent error), with a last message of "
    r"| error_info=.*|\)?\. Detail: \[.*|^When .*?: (?=AWS Error)|: No response body",
    re.DOTALL,
)
_T = TypeVar("_T")
_log = logging.getLogger("tpuinput")
_interrupted = threading.Event()


class StoreFailure(OSError):
    """A request that failed each time it was tried."""


def retried(action: Callable[[], _T], name: object, *, once: bool = False) -> _T:
    """Returns what a request to a store gives. It must be safe to repeat.

    Raises:
        FileNotFoundError: At once.
        PermissionError: After a few tries.
        StoreFailure: After about two minutes; or with `once`, at the first failure.
    """
    start, failures = time.monotonic(), []
    while True:
        try:
            return action()
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError, StoreFailure):
            raise
        except OSError as error:
            failures.append(now := time.monotonic())
            tries, spent, cause = len(failures), now - start, cause_of(error)
            if _MISSING.search(cause):
                raise FileNotFoundError(cause) from None
            is_refused = isinstance(error, PermissionError) or _REFUSED.search(cause)
            if is_refused and tries >= _TRIES_IF_REFUSED:
                raise PermissionError(cause) from None
            is_late = tries > len(WAITS) or now - failures[0] > _PATIENCE or _interrupted.is_set()
            if is_late or (once and not is_refused):
                raise StoreFailure(f"{cause} ({tries} tries in {spent:.0f} s)") from None
            if spent > _QUIET:
                _log.warning("%s: %s. Trying again.", name, cause)
            _interrupted.wait(WAITS[tries - 1])


@contextmanager
def ended_by_ctrl_c() -> Iterator[None]:
    """For a command: after Ctrl-C no thread tries again, since Python's exit waits for them all."""

    def interrupt(*_: object) -> None:
        _interrupted.set()
        raise KeyboardInterrupt

    is_main = threading.current_thread() is threading.main_thread()
    if is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        if is_main and signal.getsignal(signal.SIGINT) is interrupt:
            signal.signal(signal.SIGINT, signal.default_int_handler)


def cause_of(error: Exception) -> str:
    """Returns a client's error as a clause, without the notes that are meant for its authors."""
    text = str(getattr(error, "strerror", None) or error)
    return " ".join(_ASIDES.sub("", text).split()).rstrip(".: ")
