"""What the sources of all formats have in common: blocks of rows, and marks to seek to."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from tpuinput._batch import runs
from tpuinput._batch.id_batch import Array, ragged
from tpuinput._storage.files import File

PIECE_BYTES = 3 * 2**20  # Read at a time. A block is about as large.
MAX_ROW_BYTES = 16 * 2**20  # For a line, a record, or a stored cell.
MAX_LIST_VALUES = MAX_ROW_BYTES // 2  # As many as a line can hold.
BLOCK_BYTES = 8 * 2**20  # Decoded, for the formats that store columns.
BLOCK_ROWS = 32768
MARK_ROWS = 64  # The closest that marks stand. The shuffle's layout depends on it.
SAMPLE_ROWS = 256
NO_MARKS = np.zeros((0, 3), np.int64)


class Index(NamedTuple):
    """What a scan of a file finds, without parsing its cells."""

    rows: int
    # [n, 3], rising: a row where reading can begin, and two numbers that tell its format where.
    marks: Array


class Block(NamedTuple):
    """A run of rows from one file. `load` does the costly work, and may run on any thread."""

    file: File
    unit: str  # What the format calls a row: "line", "row" or "record".
    numbers: Sequence[int] | Array  # Each row's number in that unit, from 1.
    # Gives an Arrow array for each of the config's columns. It may be given some rows, rising.
    load: Callable[..., Mapping[str, Any]]
    starts_file: bool = False

    def place(self, row: int) -> str:
        return f"{self.file.name}, {self.unit} {self.numbers[row]}"


class Source(Protocol):
    """One file of rows."""

    def index(self, most_marks: int) -> Index:
        """Scans the file."""

    @property
    def row_bytes(self) -> int:
        """About what a row takes in memory, by a sample. The file must have rows."""

    def blocks(
        self, start: int, stop: int, marks: Array = NO_MARKS, *, small: bool = False
    ) -> Iterator[Block]:
        """Yields the rows from `start` up to `stop` or the file's end. None is empty.

        `marks` spare it the way to `start`. `small` says that many such runs are read at once.
        """


class Marker:
    """Keeps evenly spaced marks of a file that is scanned, however long it turns out to be."""

    def __init__(self, most: int) -> None:
        self.rows, self._most, self._stride, self.marks = 0, most, MARK_ROWS, NO_MARKS

    def add(self, starts: Array, lines: Array) -> None:
        """Takes the next rows: the byte that each starts at, and the lines above it."""
        own = np.arange(-self.rows % self._stride, len(starts), self._stride)
        new = np.stack([own + self.rows, starts[own], lines[own]], axis=1)
        self.marks, self.rows = np.concatenate([self.marks, new]), self.rows + len(starts)
        while len(self.marks) > self._most:
            self.marks, self._stride = self.marks[::2].copy(), 2 * self._stride


def marks_around(marks: Array, start: int, stop: int) -> tuple[list[int], int | None]:
    """Returns the last mark up to `start`, or zeros; and the place of the first from `stop` on."""
    before, after = np.searchsorted(marks[:, 0], [start + 1, stop]).tolist()
    mark = marks[before - 1].tolist() if before else [0, 0, 0]
    return mark, int(marks[after, 1]) if after < len(marks) else None


def thinned(items: Array, most: int) -> Array:
    return items[:: max(-(-len(items) // most), 1)]


def block_rows(rows: int, size: int) -> int:
    """Returns the rows of each of the even blocks that so many rows, of `size` bytes, make."""
    count = max(-(-size // BLOCK_BYTES), -(-rows // BLOCK_ROWS), 1)
    return max(-(-rows // count), 1)


def joined_rows(data: Array, offsets: Array, rows: Array) -> tuple[Array, Array]:
    """Returns these rows of the bytes that `offsets` cut, and their offsets."""
    own = runs.take(ragged(data, offsets), rows)
    return own.values, own.offsets


def evenly_marked(rows: int, most_marks: int) -> Index:
    """The index of a file that can be entered at any row."""
    marks = np.arange(0, rows, max(-(-rows // most_marks), MARK_ROWS))
    return Index(rows, np.pad(marks[:, None], ((0, 0), (0, 2))))


def too_many_values(count: int) -> str:
    return f"a list may have at most {MAX_LIST_VALUES:,} values, and one has {count:,}. Shorten it."
