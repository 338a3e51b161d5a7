"""What the sources of all formats have in common: blocks of rows, and seek points."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from tpuinput._batch import runs
from tpuinput._batch.id_batch import Array, ragged
from tpuinput._sources import _decoders
from tpuinput._sources.layouts import Columns, PlacedBatch
from tpuinput._storage.files import File

PIECE_BYTES = 3 * 2**20  # Read at a time. A block is about as large.
MAX_ROW_BYTES = 16 * 2**20  # For a line, a record, or a stored cell.
MAX_LIST_VALUES = MAX_ROW_BYTES // 2  # As many as a line can hold.
BLOCK_BYTES = 8 * 2**20  # Decoded, for the formats that store columns.
BLOCK_ROWS = 32768
SEEK_POINT_ROWS = 64  # The least distance between seek points. The shuffle's layout depends on it.
SAMPLE_ROWS = 256
RESUME_ROWS = 8192  # The most rows that a resumed reader skips, where it has no index.
NO_SEEK_POINTS = np.zeros((0, 3), np.int64)


class Index(NamedTuple):
    """What a scan of a file finds, without parsing its cells."""

    rows: int
    # [n, 3], rising: a row where reading can begin, and two numbers that tell its format where.
    seek_points: Array
    checksum: int = 0  # Of the rows' bytes, in a format whose scan reads them all.


class Block(NamedTuple):
    """A run of rows from one file. `load` does the costly work, and may run on any thread."""

    file: File
    unit: str  # What the format calls a row: "line", "row" or "record".
    numbers: Sequence[int] | Array  # Each row's number in that unit, from 1.
    # Gives an Arrow array for each of the config's columns. It may be given some rows, rising.
    load: Callable[..., Columns]
    starts_file: bool = False
    seek_points: Array = NO_SEEK_POINTS  # Some among its rows, for a reader that has no index.
    # Gives the same columns as one record batch, if they are stored so.
    load_batch: Callable[[], PlacedBatch | None] | None = None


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

    def prefetch(self, start: int, stop: int, seek_points: Array) -> object:
        """Starts to download what `blocks` reads first of a remote file. Hold the result."""


class StoredRows(NamedTuple):
    """Whole lines or records, as the file has them."""

    data: Array
    offsets: Array  # They cut `data` into rows, each with its framing or the skipped lines below.
    numbers: Array  # The line or record that each row starts on, from 1.
    first_byte: int  # Where a scan found `data`, in the file's decoded content.
    starts_file: bool = False  # Whether the first is a text file's first row.

    def picked(self, rows: Array | None) -> "StoredRows":
        if rows is None:
            return self
        chosen = runs.take(ragged(self.data, self.offsets), rows)
        starts_file = self.starts_file and not rows[0]
        return StoredRows(chosen.values, chosen.offsets, self.numbers[rows], 0, starts_file)

    def seek_points(self, rows: Array, picks: Array) -> Array:
        """Returns the seek points of some lines or records, given the row that each starts with.

        A seek point is a row, the byte that it starts at, and the lines or records above it.
        """
        starts = self.first_byte + self.offsets[:-1][picks]
        return np.stack([rows, starts, self.numbers[picks] - 1], axis=1)

    def spaced_seek_points(self, first_row: int, stride: int) -> Array:
        """Returns those of the rows whose place in the file is a multiple of `stride`."""
        picks = np.arange(-first_row % stride, len(self.numbers), stride)
        return self.seek_points(first_row + picks, picks)


def scanned_index(scan: Iterable[StoredRows], most_seek_points: int) -> Index:
    """Keeps evenly spaced seek points of a file that is scanned, however long it is."""
    rows, stride, seek_points, checksum = 0, SEEK_POINT_ROWS, NO_SEEK_POINTS, 0
    for run in scan:
        seek_points = np.concatenate([seek_points, run.spaced_seek_points(rows, stride)])
        checksum = _decoders.crc32c(run.data[: run.offsets[-1]], checksum)
        rows += len(run.numbers)
        while len(seek_points) > most_seek_points:
            seek_points, stride = seek_points[::2].copy(), 2 * stride
    return Index(rows, seek_points, checksum)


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


def native_block_rows(rows: int, size: int) -> int:
    """Like `block_rows`, with down to half the rows, for a shuffle that native code decodes."""
    return block_rows(rows, size * 2 if size > BLOCK_BYTES else size)


def index_at(rows: int, entries: Array) -> Index:
    """Returns the index of a file whose seek points are just these row numbers."""
    return Index(rows, np.pad(entries[:, None], ((0, 0), (0, 2))))


def random_access_index(rows: int, most_seek_points: int) -> Index:
    """Returns the index of a file that can be read from any row."""
    return index_at(rows, np.arange(0, rows, max(-(-rows // most_seek_points), SEEK_POINT_ROWS)))


def too_many_values(count: int) -> str:
    return f"a list may have at most {MAX_LIST_VALUES:,} values, and one has {count:,}. Shorten it."
