"""The parsers in cells/. cells.h gives the rules, and binding.cc the fields of the tuples."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from tpuinput._batch.id_batch import Array

Cells: TypeAlias = tuple[Array, Array, bytes, str, Sequence[str], str, bool]
Parsed: TypeAlias = tuple[Array, Any, int, Array | None, Array | None, int, Any, bytes]

def parse_ids(cells: Cells, is_hex: bool, /) -> tuple[Parsed, Array | None]: ...
def parse_numbers(cells: Cells, /) -> Parsed: ...
def split_words(cells: Cells, spaces: int, keep_empty: bool, /) -> tuple[Parsed, Array, Array]: ...
def odd_words(data: Array, offsets: Array, absent: Sequence[str], /) -> list[int]: ...
