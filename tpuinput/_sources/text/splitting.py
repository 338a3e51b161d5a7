"""Splits whole rows of delimited text into columns."""

import re
from functools import partial

import numpy as np
import pyarrow as pa

from tpuinput._batch.id_batch import Array
from tpuinput._config.model import Config, joins_of, sources_of
from tpuinput._sources import _decoders
from tpuinput._sources.blocks import MAX_ROW_BYTES, StoredRows
from tpuinput._sources.layouts import Columns, matches, words_array
from tpuinput._sources.names import SECOND_HEADER, plain_name
from tpuinput._sources.text.dialect import FileDialect, is_header
from tpuinput._sources.unreadable import UnreadableRows
from tpuinput._spec.errors import BatchError
from tpuinput._storage.files import File

RowFault = _decoders.RowFault
_TIDY_DELIMITER = 0xFF
_ESCAPES = (
    "a backslash comes before a quote or a delimiter. Under [data], set backslash_escapes = true "
    "if it is an escape, as Spark and MySQL write, or false if it is text."
)
_REASONS = {
    RowFault.CUT_SHORT: "the last line is short and has no newline, so the file seems to be "
    "truncated. Copy the file again. If the line is complete, add a newline.",
    RowFault.OPEN_QUOTE: "a quote opens a cell and none closes it. The file may be truncated. If "
    "quotes are plain text in it, set quoting = false under [data].",
    RowFault.SWALLOWED_ROWS: "a quoted cell spans several lines that look like rows. "
    "Under [data], set quoting = false if quotes are text, or quoting = true if this is one cell.",
}


class Splitter:
    """One file's rules for rows and cells."""

    def __init__(self, file: File, config: Config, dialect: FileDialect) -> None:
        self._file, self._data, self.dialect = file, (data := config.data), dialect
        self.rules = _decoders.Dialect(
            dialect.delimiter,
            dialect.num_cells,
            data.quoting is not False,
            data.quoting is None and not data.backslash_escapes,
            data.short_lines == "pad" if data.short_lines else dialect.delimiter == "\t",
            data.empty_lines != "keep",
            # A row needs its label, so with one a line of empty cells cannot be a row.
            data.empty_lines == "skip" or data.label is not None,
            MAX_ROW_BYTES,
            bool(data.backslash_escapes),
        )
        # A blank line in a file of one column could be a row.
        self.doubts_blanks = dialect.num_cells == 1 and not data.empty_lines and not data.label
        words = {name for one in sources_of(config) if one.reads_words for name in one.columns}
        words |= {key for join in joins_of(config) for key in join.keys}
        self._doubted = words & set(dialect.places) if data.backslash_escapes is None else ()

    def columns(self, lines: StoredRows, rows: Array | None = None) -> Columns:
        """Returns the config's columns as Arrow arrays of bytes, for these rows or for all."""
        lines = lines.picked(rows)
        text, numbers = lines.data[lines.offsets[0] : lines.offsets[-1]], lines.numbers
        first, *others = self.dialect.delimiter.encode()
        is_plain = not (others or first == ord(" ") or self._data.backslash_escapes)
        if (columns := self._split(text, first, len(numbers)) if is_plain else None) is None:
            rows_found = _decoders.find_rows(text, True, self.rules, len(numbers), True)
            tidy, found, _, _, _, fault, _ = rows_found
            if fault != RowFault.NONE:
                if fault == RowFault.CELL_COUNT and len(found) in (bad := self._miscounted(lines)):
                    raise UnreadableRows(bad, partial(self._row_error, lines))
                raise self._row_error(lines, len(found))
            columns = self._split(tidy, _TIDY_DELIMITER, len(numbers))
            assert columns is not None
            for name in self._doubted if (tidy == ord("\\")).any() else ():
                # A list in a cell has escapes of its own.
                for row in np.flatnonzero(matches(columns[name], r'^\s*([^\s\[({][^(]*)?\\"')):
                    raise self._at(int(numbers[row]), _ESCAPES)
        for name in list(columns)[: bool(self.dialect.risky_header)]:
            letters = re.findall("[a-z0-9]", plain_name(name))
            pattern = "[^a-z0-9]*".join(["(?i)^", *letters, "(:.*)?$"])
            alike = np.flatnonzero(matches(columns[name], pattern))
            texts = (
                _row_text(lines, row).tobytes().decode().strip("\r\n") for row in alike.tolist()
            )
            if len(headers := alike[[is_header(one, self.dialect) for one in texts]]):
                raise UnreadableRows(headers, lambda at: self._at(int(numbers[at]), SECOND_HEADER))
        return columns

    def _miscounted(self, lines: StoredRows) -> Array:
        """Returns the rows with a wrong number of cells, but for any that escapes may explain."""
        rows = _decoders.miscounted_rows(lines.data, lines.offsets, self.rules)
        if self._data.backslash_escapes is None:
            escape = rf'^[^\r\n]*\\("|\Q{self.dialect.delimiter}\E)'
            return rows[~matches(words_array(lines.data, lines.offsets).take(rows), escape)]
        return rows

    def _row_error(self, lines: StoredRows, row: int) -> BatchError:
        *_, fault, cells = _decoders.find_rows(
            text := _row_text(lines, row), True, self.rules, 1, True
        )
        return self.refusal(
            fault, int(lines.numbers[row]), text, cells, lines.starts_file and not row
        )

    def _split(self, text: Array, delimiter: int, rows: int) -> Columns | None:
        cells, places = self.dialect.num_cells, sorted(set(self.dialect.places.values()))
        split = _decoders.split_plain(text, delimiter, rows, cells, places, pa.allocate_buffer)
        if split is None:
            return None
        buffers = [None, split[1], split[0]]
        arrays = {
            place: pa.Array.from_buffers(pa.large_binary(), rows, buffers, 0, number * (rows + 1))
            for number, place in enumerate(places)
        }
        return {name: arrays[place] for name, place in self.dialect.places.items()}

    def refusal(
        self, fault: RowFault, line: int, text: Array, cells: int = 0, first: bool = False
    ) -> BatchError:
        """Returns the error for the row that `text` starts with."""
        if fault == RowFault.TOO_LONG:
            return too_long(self._file, line)
        dialect, row = self.dialect, text[: 2**16].tobytes().splitlines()[0].decode(errors="ignore")
        shown = f"The line is {row[:80]!r}{'...' * (len(row) > 80)}."
        has_escape = '\\"' in row or f"\\{dialect.delimiter}" in row
        if has_escape and self._data.backslash_escapes is None:
            return self._at(line, f"{_ESCAPES} {shown}")
        if fault in _REASONS:
            return self._at(line, f"{_REASONS[fault]} {shown}")
        if first and not dialect.has_header:
            way_out = "Under [data], fix columns or set delimiter. For a title, set skip_lines."
        elif cells > dialect.num_cells:
            way_out = f"Put quotes around a cell that holds {dialect.delimiter!r}."
        else:
            way_out = 'If empty cells are left off the end, set short_lines = "pad" under [data].'
        named = "the header has" if dialect.has_header else "[data] columns names"
        found = f"{cells} cell{'s' * (cells != 1)}"
        return self._at(line, f"{found}, but {named} {dialect.num_cells}. {shown} {way_out}")

    def _at(self, line: int, reason: str) -> BatchError:
        return BatchError(f"{self._file.name}, line {line}: {reason}", row=line)


def _row_text(lines: StoredRows, row: int) -> Array:
    return lines.data[lines.offsets[row] : lines.offsets[row + 1]]


def too_long(file: File, line: int) -> BatchError:
    return BatchError(
        f"{file.name}, line {line}: a row may be at most {MAX_ROW_BYTES >> 20} MiB, and this one "
        "is longer. If it has a quote that is never closed, set quoting = false under [data].",
        row=line,
    )
