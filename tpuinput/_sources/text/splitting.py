"""Splits whole rows of delimited text into columns."""

import re
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import compute, csv

from tpuinput._batch.id_batch import Array
from tpuinput._config.model import Data
from tpuinput._sources import _decoders
from tpuinput._sources.blocks import MAX_ROW_BYTES, SECOND_HEADER, joined_rows, plain_name
from tpuinput._sources.text.dialect import UNIT_SEPARATOR, Dialect, is_header
from tpuinput._spec.errors import BatchError
from tpuinput._storage.encodings import narrow_text
from tpuinput._storage.files import File

_QUOTED_CELL = re.compile(rb'(?<![^\t\n])(?:"[^"]*+")++')


class Lines(NamedTuple):
    """Whole rows, as the file has them."""

    text: Array
    offsets: Array  # They cut `text` into rows, each with the skipped lines below it.
    numbers: Array  # The line that each row starts on, from 1.
    are_first: bool  # Whether they start with the file's first row.

    def picked(self, rows: Array | None) -> "Lines":
        if rows is None:
            return self
        text, offsets = joined_rows(self.text, self.offsets, rows)
        return Lines(text, offsets, self.numbers[rows], self.are_first and not rows[0])


class Splitter:
    """One file's rules for rows and cells."""

    def __init__(self, file: File, data: Data, dialect: Dialect) -> None:
        self._file, self._data, self.dialect = file, data, dialect
        delimiter = dialect.delimiter
        if len(delimiter.encode()) > 1 or delimiter == " ":
            delimiter = UNIT_SEPARATOR
        self._delimiter = delimiter  # Of tidy text.
        self._options = (
            dialect.delimiter,
            delimiter,
            dialect.num_cells,
            data.quoting is not False,
            dialect.strip_spaces,
            data.short_lines == "pad" if data.short_lines else delimiter == "\t",
            data.empty_lines != "keep",
            # A row needs its label, so with one a line of empty cells cannot be a row.
            data.empty_lines == "skip" or data.label is not None,
            MAX_ROW_BYTES,
            bool(data.backslash_escapes),
        )
        # A blank line in a file of one column could be a row.
        self.doubts_blanks = dialect.num_cells == 1 and not data.empty_lines and not data.label

    def find_rows(
        self, text: Array, at_end: bool, most: int, tidy: bool = False
    ) -> tuple[Array, Array, Array, int, int, _decoders.RowFault, int]:
        return _decoders.find_rows(text, at_end, most, tidy, *self._options)

    def columns(self, lines: Lines, rows: Array | None = None) -> dict[str, Any]:
        """Returns the config's columns as Arrow arrays of bytes, for these rows or for all."""
        lines = lines.picked(rows)
        columns = self._split(lines)
        if self.dialect.risky_header and columns:
            self._refuse_headers(columns, lines)
        return columns

    def _refuse_headers(self, columns: dict[str, Any], lines: Lines) -> None:
        name, cells = next(iter(columns.items()))
        pattern = "[^a-z0-9]*".join(["^", *re.findall("[a-z0-9]", plain_name(name)), "(:.*)?$"])
        found = compute.match_substring_regex(cells, pattern, ignore_case=True)
        for row in np.flatnonzero(found.fill_null(False).to_numpy(zero_copy_only=False)).tolist():
            line = narrow_text(lines.text[lines.offsets[row] : lines.offsets[row + 1]].tobytes())
            if is_header(line.strip("\r\n"), self.dialect):
                number = int(lines.numbers[row])
                raise BatchError(f"{self._file.name}, line {number}: {SECOND_HEADER}", row=number)

    def _split(self, lines: Lines) -> dict[str, Any]:
        text, numbers = lines.text[lines.offsets[0] : lines.offsets[-1]], lines.numbers
        may_be_tidy = self._delimiter == self.dialect.delimiter and not self.dialect.strip_spaces
        may_be_tidy &= not self._data.backslash_escapes
        if may_be_tidy and (columns := self._split_plain(text, len(numbers))):
            return columns
        tidy, found, _, used, _, fault, cells = self.find_rows(text, True, len(numbers), tidy=True)
        if fault != _decoders.RowFault.NONE:
            first = lines.are_first and not len(found)
            raise self.refusal(fault, int(numbers[len(found)]), text[used:], cells, first)
        return self._split_plain(tidy, len(numbers)) or self._split_with_arrow(tidy, numbers)

    def _split_plain(self, text: Array, rows: int) -> dict[str, Any] | None:
        if self._data.missing:
            return None
        dialect, places = self.dialect, sorted(set(self.dialect.places.values()))
        split = _decoders.split_plain(
            text, self._delimiter, rows, dialect.num_cells, places, pa.allocate_buffer
        )
        if split is None:
            return None
        data, cuts = split
        arrays = {
            place: pa.Array.from_buffers(
                pa.large_binary(), rows, [None, cuts, data], 0, number * (rows + 1)
            )
            for number, place in enumerate(places)
        }
        return {name: arrays[place] for name, place in dialect.places.items()}

    def _split_with_arrow(self, rows: Array, lines: Array) -> dict[str, Any]:
        data, dialect, delimiter = self._data, self.dialect, self._delimiter
        used = [str(place) for place in set(dialect.places.values())]
        # Arrow takes a second pass over text that may have quotes.
        quoted = data.quoting is not False and bool((rows == ord('"')).any())
        if data.backslash_escapes:  # Tidying has put every cell in quotes.
            quoted = True
        elif quoted and data.quoting is None and delimiter == "\t":
            self._refuse_swallowed_rows(rows.tobytes(), lines, dialect.num_cells)
        try:
            table = csv.read_csv(
                pa.BufferReader(pa.py_buffer(rows)),
                csv.ReadOptions(
                    use_threads=False,
                    block_size=len(rows) + 1,
                    column_names=list(map(str, range(dialect.num_cells))),
                ),
                csv.ParseOptions(
                    delimiter=delimiter,
                    quote_char='"' if quoted else False,
                    newlines_in_values=quoted,
                    ignore_empty_lines=False,
                ),
                csv.ConvertOptions(
                    column_types=dict.fromkeys(used, pa.large_binary()),
                    include_columns=used,
                    null_values=data.missing,
                    strings_can_be_null=bool(data.missing),
                ),
            )
        except pa.ArrowInvalid as error:
            raise BatchError(
                f"{self._file.name}, lines {lines[0]} to {lines[-1]}: {str(error)[:300]}"
            ) from None
        return {name: table[str(place)] for name, place in dialect.places.items()}

    def _refuse_swallowed_rows(self, text: bytes, lines: Array, num_cells: int) -> None:
        """Tab-separated text is seldom quoted, and two stray quotes make one row of many."""
        if text.count(b"\n") == len(lines):
            return
        breaks_in_cells = 0
        for cell in _QUOTED_CELL.finditer(text):
            if b"\n" in cell[0] and cell[0].count(b"\t") >= max(num_cells - 1, 1):
                row = text.count(b"\n", 0, cell.start()) - breaks_in_cells
                raise BatchError(
                    f"{self._file.name}, line {lines[row]}: a quote opens a cell that takes in "
                    "what look like further rows. Under [data], set quoting = false if quotes "
                    "are plain text, or quoting = true if this is one cell."
                )
            breaks_in_cells += cell[0].count(b"\n")

    def refusal(
        self, fault: _decoders.RowFault, line: int, text: Array, cells: int = 0, first: bool = False
    ) -> BatchError:
        """Words the fault in the row that `text` starts with."""
        if fault == _decoders.RowFault.TOO_LONG:
            return too_long(self._file, line)
        dialect = self.dialect
        start = narrow_text(text[:81].tobytes().splitlines()[0])
        place = f"{self._file.name}, line {line}"
        shown = f"The line is {start[:80]!r}{'...' * (len(start) > 80)}."
        escaped = re.compile(rb"\\(\"|%b)" % re.escape(dialect.delimiter.encode()))
        row = text[: 2**16].tobytes().splitlines()[0]
        if self._data.backslash_escapes is None and escaped.search(row):
            return BatchError(
                f"{place}: a backslash escapes a quote or a delimiter, as Spark and MySQL write. "
                f"{shown} To read it so, set backslash_escapes = true under [data].",
                row=line,
            )
        if fault != _decoders.RowFault.CELL_COUNT:
            return BatchError(
                f"{place}: a quote opens a cell and none closes it. {shown} The file is "
                "truncated; or, if quotes are plain text in it, set quoting = false under [data].",
                row=line,
            )
        if first and not dialect.has_header:
            way_out = "Under [data], mend columns or set delimiter; for a title, set skip_lines."
        elif cells > dialect.num_cells:
            way_out = f"Put quotes around a cell that holds {dialect.delimiter!r}."
        else:
            way_out = 'If empty cells are left off the end, set short_lines = "pad" under [data].'
        named = "the header has" if dialect.has_header else "[data] columns names"
        return BatchError(
            f"{place}: {cells} {'cell' if cells == 1 else 'cells'}, but {named} "
            f"{dialect.num_cells}. {shown} {way_out}",
            row=line,
        )


def too_long(file: File, line: int) -> BatchError:
    return BatchError(
        f"{file.name}, line {line}: a row may be at most {MAX_ROW_BYTES >> 20} MiB, and this one "
        "is longer. If it has a quote that is never closed, set quoting = false under [data].",
        row=line,
    )
