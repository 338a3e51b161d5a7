"""The table in words/. Its header gives the rules."""

from typing import Any, TypeAlias

from numpy.typing import NDArray

_Array: TypeAlias = NDArray[Any]

class WordTable:
    def add(self, data: _Array, offsets: _Array, /) -> _Array: ...
    def find(self, data: _Array, offsets: _Array, /) -> _Array: ...
