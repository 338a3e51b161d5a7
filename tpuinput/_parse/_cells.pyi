"""The parsers in cells/. cells.h gives the rules, and binding.cc the fields of the tuples."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from numpy.typing import NDArray

_Array: TypeAlias = NDArray[Any]
Cells: TypeAlias = tuple[_Array, _Array, bytes, str, Sequence[str], str, bool]
Parsed: TypeAlias = tuple[_Array, Any, int, _Array | None, _Array | None, int, int, bytes]

def parse_ids(cells: Cells, is_hex: bool, /) -> tuple[Parsed, _Array | None]: ...
def parse_numbers(cells: Cells, /) -> Parsed: ...
def split_words(
    cells: Cells, spaces: int, keep_empty: bool, /
) -> tuple[Parsed, _Array, _Array]: ...
def odd_words(data: _Array, offsets: _Array, marked: Sequence[str], /) -> list[int]: ...
