"""What the sources of all formats have in common: blocks of rows, and seek points."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from tpuinput._batch import runs
from tpuinput._batch.id_batch import Array, ragged
from tpuinput._sources.layouts import Columns
from tpuinput._storage.files import File

PIECE_BYTES = 3 * 2**20  # Read at a time. A block is about as large.
MAX_ROW_BYTES = 16 * 2**20  # For a line, a record, or a stored cell.
MAX_LIST_VALUES = MAX_ROW_BYTES // 2  # As many as a line can hold.
BLOCK_BYTES = 8 * 2**20  # Decoded, for the formats that store columns.
BLOCK_ROWS = 32768
SEEK_POINT_ROWS = 64  # The closest that seek points stand. The shuffle's layout depends on it.
SAMPLE_ROWS = 256
NO_SEEK_POINTS = np.zeros((0, 3), np.int64)


class Index(NamedTuple):
    """What a scan of a file finds, without parsing its cells."""

    rows: int
    # [n, 3], rising: a row where reading can begin, and two numbers that tell its format where.
    seek_points: Array


class Block(NamedTuple):
    """A run of rows from one file. `load` does the costly work, and may run on any thread."""

    file: File
    unit: str  # What the format calls a row: "line", "row" or "record".
    numbers: Sequence[int] | Array  # Each row's number in that unit, from 1.
    # Gives an Arrow array for each of the config's columns. It may be given some rows, rising.
    load: Callable[..., Columns]
    starts_file: bool = False

    def place(self, row: int) -> str:
        return f"{self.file.name}, {self.unit} {self.numbers[row]}"


class Source(Protocol):
    """One file of rows."""

    def index(self, most_seek_points: int) -> Index:
        """Scans the file."""

    @property
    def row_bytes(self) -> int:
        """About what a row takes in memory, by a sample. The file must have rows."""

    def blocks(self, start: int, stop: int, seek_points: Array, *, small: bool) -> Iterator[Block]:
        """Yields the rows from `start` up to `stop` or the file's end. None is empty.

        It seeks to `start` through `seek_points`. `small` says that many runs are read at once.
        """


class IndexBuilder:
    """Keeps evenly spaced seek points of a file that is scanned, however long it is."""

    def __init__(self, most_seek_points: int) -> None:
        self._most, self._stride = most_seek_points, SEEK_POINT_ROWS
        self.rows, self.seek_points = 0, NO_SEEK_POINTS

    def add(self, starts: Array, lines: Array) -> None:
        """Takes the next rows: the byte that each starts at, and the lines or records above it."""
        picks = np.arange(-self.rows % self._stride, len(starts), self._stride)
        new = np.stack([picks + self.rows, starts[picks], lines[picks]], axis=1)
        self.seek_points = np.concatenate([self.seek_points, new])
        self.rows += len(starts)
        while len(self.seek_points) > self._most:
            self.seek_points, self._stride = self.seek_points[::2].copy(), 2 * self._stride


def seek_points_around(seek_points: Array, start: int, stop: int) -> tuple[list[int], int | None]:
    """Returns the last seek point up to `start` or zeros, and the byte of the next from `stop`."""
    before, after = np.searchsorted(seek_points[:, 0], [start + 1, stop]).tolist()
    entry = seek_points[before - 1].tolist() if before else [0, 0, 0]
    return entry, int(seek_points[after, 1]) if after < len(seek_points) else None


def thinned(items: Array, most: int) -> Array:
    return items[:: max(-(-len(items) // most), 1)]


def block_rows(rows: int, size: int) -> int:
    """Returns the rows of each of the even blocks that so many rows, of `size` bytes, make."""
    count = max(-(-size // BLOCK_BYTES), -(-rows // BLOCK_ROWS), 1)
    return max(-(-rows // count), 1)


def joined_rows(data: Array, offsets: Array, rows: Array) -> tuple[Array, Array]:
    """Returns these rows of the bytes that `offsets` cut, and their offsets."""
    picked = runs.take(ragged(data, offsets), rows)
    return picked.values, picked.offsets


def index_at(rows: int, entries: Array) -> Index:
    """Returns the index of a file whose seek points are just these row numbers."""
    return Index(rows, np.pad(entries[:, None], ((0, 0), (0, 2))))


def random_access_index(rows: int, most_seek_points: int) -> Index:
    """Returns the index of a file that can be entered at any row."""
    return index_at(rows, np.arange(0, rows, max(-(-rows // most_seek_points), SEEK_POINT_ROWS)))


def too_many_values(count: int) -> str:
    return f"a list may have at most {MAX_LIST_VALUES:,} values, and one has {count:,}. Shorten it."
