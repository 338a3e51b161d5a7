"""The decoders in decoders/. Their headers give the rules."""

from collections.abc import Callable
from enum import Enum
from typing import Any, TypeAlias

from numpy.typing import NDArray

_Array: TypeAlias = NDArray[Any]

class RowFault(Enum):
    NONE = ...
    CELL_COUNT = ...
    OPEN_QUOTE = ...
    TOO_LONG = ...

class RecordFault(Enum):
    NONE = ...
    CHECKSUM = ...
    TOO_LONG = ...

class ListKind(Enum):
    NONE = ...
    BYTES = ...
    FLOAT = ...
    INT64 = ...

def find_rows(
    text: _Array,
    at_end: bool,
    max_rows: int,
    tidy: bool,
    delimiter: str,
    tidy_delimiter: str,
    num_cells: int,
    quoting: bool,
    strip_spaces: bool,
    pad_short_lines: bool,
    skip_blank_lines: bool,
    skip_empty_lines: bool,
    max_row_bytes: int,
    escapes: bool,
    /,
) -> tuple[_Array, _Array, _Array, int, int, RowFault, int]: ...
def split_plain(
    text: _Array,
    delimiter: str,
    num_rows: int,
    num_cells: int,
    places: list[int],
    allocate: Callable[[int], Any],
    /,
) -> tuple[Any, Any] | None: ...
def find_records(data: _Array, max_bytes: int, /) -> tuple[_Array, RecordFault, int]: ...
def open_records(data: _Array, offsets: _Array, /) -> tuple[_Array, _Array]: ...
def parse_examples(
    data: _Array, offsets: _Array, names: list[str], /
) -> tuple[list[tuple[ListKind, _Array, _Array, _Array, _Array]], int, int]: ...
def feature_names(data: _Array, offsets: _Array, /) -> tuple[list[bytes], int, bool]: ...
def write_records(
    columns: list[tuple[str, ListKind, _Array, _Array, _Array]], num_rows: int, /
) -> _Array: ...
