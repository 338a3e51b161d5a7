"""The decoder in native/. Its headers give the rules. None stands for a doubt."""

from collections.abc import Callable
from typing import TypeAlias

import pyarrow as pa

from tpuinput._batch._rows import DecodedBatch
from tpuinput._batch.id_batch import Array

# A path; or a place in the file, and the bytes from there on; or a stream's `read_at`.
Stored: TypeAlias = bytes | tuple[int, pa.Buffer] | Callable[[int, int], bytes]

class GroupReader:
    def measure(self, stored: Stored, /) -> int | None: ...
    def read(
        self,
        stored: Stored,
        decompress: Callable[[int, memoryview, int], pa.Buffer | bytes],
        rows: int,
        most_held: int,
        num_threads: int,
        /,
    ) -> DecodedBatch | None: ...

class StoredColumns:
    def __init__(self, kinds: list[tuple[str, str, str, bool, bool, int]], /) -> None: ...
    def open(self, chunks: Array, rows: int, start: int, /) -> GroupReader | None: ...

def find_integers(data: bytes, paths: list[int], /) -> tuple[int, list[list[int]]]: ...
def snappy_head(data: bytes, size: int, /) -> bytes: ...
def count_zero_levels(levels: bytes, width: int, count: int, /) -> int: ...
