"""Places where reading can begin in files that have not been counted, as reading finds them."""

from bisect import bisect_left
from typing import NamedTuple


class EntryPoint(NamedTuple):
    row: int  # Among the rows of all the files.
    file: int
    file_row: int = 0  # This and the next two are a seek point, or zeros at the file's start.
    byte: int = 0
    line: int = 0


class EntryPoints:
    """One thread may add to them while another looks."""

    def __init__(self) -> None:
        self._rising = [EntryPoint(0, 0)]
        self.rows_seen = 0  # The files are known to have at least this many rows.

    def before(self, row: int) -> EntryPoint:
        """Returns the last that is known before `row`, or else the first."""
        return self._rising[max(bisect_left(self._rising, (row,)) - 1, 0)]

    def note_rows(self, rows: int) -> None:
        self.rows_seen = max(self.rows_seen, rows)

    def add(self, point: EntryPoint) -> None:
        self.note_rows(point.row)
        place = bisect_left(self._rising, point)
        if self._rising[place : place + 1] != [point]:
            self._rising.insert(place, point)
