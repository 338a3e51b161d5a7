"""Keeps pyarrow from holding the GIL during a request to GCS.

Every method of a pyarrow file first asks, with the GIL held, whether the file is closed. To answer
that for the first time, Arrow's client of GCS starts to download the object. So each file that was
opened would stop all of Python for a round trip, and no two could be opened at once. If the request
failed, the error would be "I/O operation on closed file".

pyarrow has no way past the question, and its class takes no new attribute. So we replace the method
in the class's own dict, with one that differs only for a file that `start_download` is starting.
"""

import ctypes
import gc
from contextlib import suppress
from functools import cache

import pyarrow as pa

_starting: set[int] = set()


@cache
def _install() -> None:
    with suppress(KeyError, ValueError):  # Then this pyarrow works otherwise, and is left alone.
        (methods,) = gc.get_referents(vars(pa.NativeFile))
        assert_open = methods["_assert_open"]

        def unless_starting(stream: pa.NativeFile) -> None:
            if id(stream) not in _starting:
                assert_open(stream)

        methods["_assert_open"] = unless_starting
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(pa.NativeFile))


def start_download(stream: pa.NativeFile) -> None:
    """Makes the request of a file of GCS that has just been opened. Later calls make none."""
    _install()
    _starting.add(id(stream))
    try:
        stream.tell()
    except ValueError as error:
        raise OSError(f"its download could not be started: {error}") from None
    finally:
        _starting.remove(id(stream))
