"""The parsers in cells/. Their headers give the rules."""

from typing import Any, TypeAlias

from numpy.typing import NDArray

_Array: TypeAlias = NDArray[Any]
# Values, offsets, the number of bad items, the cell of the first, and that item.
_Parsed: TypeAlias = tuple[_Array, _Array, int, int, bytes]

def parse_ids(
    data: _Array, offsets: _Array, separator: str, is_hex: bool, /
) -> tuple[_Parsed, _Array]: ...
def parse_numbers(data: _Array, offsets: _Array, separator: str, decimal: str, /) -> _Parsed: ...
def split_words(
    data: _Array, offsets: _Array, separator: str, lists: bool, /
) -> tuple[_Parsed, _Array, _Array]: ...
