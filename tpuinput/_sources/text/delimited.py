"""Finds the rows of a file of delimited text."""

import codecs
import re
import sys
from collections.abc import Iterator
from functools import cached_property, partial
from itertools import chain, islice

import numpy as np

from tpuinput._batch.id_batch import Array
from tpuinput._sources import _decoders, blocks
from tpuinput._sources.blocks import MAX_ROW_BYTES, NO_SEEK_POINTS, Block, Index, StoredRows
from tpuinput._sources.text.dialect import SAMPLE_LINES, detect_dialect
from tpuinput._sources.text.opening import Text
from tpuinput._sources.text.splitting import Splitter, too_long
from tpuinput._spec.errors import BatchError

_SAMPLE_BYTES = 2**17
_MAX_BLOCK_CELLS = 2**21
_LINE_END = re.compile(rb"[\r\n]")
_OPENS_CELL = re.compile(rb'(^|[,;\t|])"')


class TextSource:
    def __init__(self, text: Text) -> None:
        self._text, self._file, self._config = text, text.file, text.config
        self._text_bytes = -1  # Known once a scan has reached the end.

    def index(self, most_seek_points: int) -> Index:
        scan = self._scan(0, sys.maxsize, NO_SEEK_POINTS)
        rows, seek_points, checksum = blocks.scanned_index(scan, most_seek_points)
        return Index(rows, self._text.stored_seek_points(seek_points, self._text_bytes), checksum)

    @cached_property
    def row_bytes(self) -> int:
        """The text is held beside its ids, which take about twice as much."""
        sample = [np.diff(run.offsets) for run in self._scan(0, blocks.SAMPLE_ROWS, NO_SEEK_POINTS)]
        return 3 * int(np.median(np.concatenate(sample)))

    def prefetch(self, start: int, stop: int, seek_points: Array) -> object:
        (_, byte, _), last_byte = blocks.seek_points_around(seek_points, start, stop)
        download = self._file.download_from(byte, last_byte)
        return download and download.start(), self._head

    def blocks(self, start: int, stop: int, seek_points: Array, *, small: bool) -> Iterator[Block]:
        if splitter := self._head[0]:
            for lines in self._scan(start, stop, seek_points):
                if len(lines.numbers):
                    load = partial(splitter.columns, lines)
                    points = self._text.seek_points_in(lines, start)
                    yield Block(self._file, "line", lines.numbers, load, lines.starts_file, points)
                    start += len(lines.numbers)

    @cached_property
    def _head(self) -> tuple[Splitter | None, int, int]:
        """The file's rules unless it is blank, and the bytes and the lines above its first row."""
        data, text, at_end = self._config.data, b"", False
        pieces = self._text.pieces()
        while len(text) <= MAX_ROW_BYTES and not at_end:
            piece = next(pieces, b"")
            text, at_end = text + piece, not piece
            ends = islice(_LINE_END.finditer(text), 2 * (data.skip_lines + SAMPLE_LINES), None)
            if next(ends, None):
                break
        bom = len(codecs.BOM_UTF8) * text.startswith(codecs.BOM_UTF8)
        text, skip = text[bom:], data.skip_lines
        lines = _first_lines(text, at_end, skip)
        if len(lines) <= skip and len(text) > MAX_ROW_BYTES:
            raise too_long(self._file, len(lines) + 1)
        while skip < len(lines) and not lines[skip].strip(b" \r\n") and data.empty_lines != "keep":
            skip += 1
        rows = lines[skip : skip + SAMPLE_LINES]
        rows = _join_quoted(rows) if data.quoting is not False else rows
        if rows and rows[0].count(0) > 2:
            raise BatchError(
                f"{self._file.name} is not text, nor any format that tpuinput reads; or its start "
                f"is damaged. {self._file.if_stray or 'If it is text, set encoding under [data].'}"
            )
        sample = [row.rstrip(b"\r\n").decode() for row in rows]
        if not any(line.strip() for line in sample) and not data.columns:
            if not any(map(bytes.strip, chain([text[sum(map(len, lines[:skip])) :]], pieces))):
                return None, 0, 0
            raise BatchError(f"{self._file.name} starts with too many blank lines. Remove them.")
        dialect = detect_dialect(self._file, self._config, sample or [""])
        skip += len(b"".join(rows[: dialect.header_lines]).splitlines())
        return Splitter(self._file, self._config, dialect), bom + sum(map(len, lines[:skip])), skip

    def _scan(self, start: int, stop: int, seek_points: Array) -> Iterator[StoredRows]:
        """Yields runs of rows. One thread must do this for a file, so it leaves the cells alone."""
        splitter, byte, line = self._head
        if splitter is None:
            return
        row, pending = 0, b""
        if len(seek_points):
            (row, byte, line), last_byte = blocks.seek_points_around(seek_points, start, stop)
            pieces = self._text.pieces(byte, last_byte)
        else:
            pieces = self._text.pieces()
            while len(pending) < byte and (piece := next(pieces, b"")):
                pending += piece
            pending = pending[byte:]
        num_cells = splitter.dialect.num_cells
        text, at_end, last_line = np.frombuffer(pending, np.uint8), False, line
        while row < stop:
            wanted = row >= start
            most = min(stop - row, _MAX_BLOCK_CELLS // num_cells) if wanted else start - row
            found = _decoders.find_rows(text, at_end, splitter.rules, most, False)
            _, lines, starts, used, lines_used, fault, _ = found
            lines += line + 1
            if len(lines):
                if splitter.doubts_blanks:
                    self._refuse_gaps(last_line, lines)
                last_line = lines[-1]
            if wanted and used:  # Blank lines too, so that a checksum covers every byte.
                yield StoredRows(text, np.append(starts, used), lines, byte, not row)
            text, byte = text[used:], byte + used
            row, line = row + len(lines), line + lines_used
            if fault != _decoders.RowFault.NONE:
                raise splitter.refusal(fault, line + 1, text)
            if not used:
                if at_end:
                    self._text_bytes = byte
                    return
                if len(text) > MAX_ROW_BYTES + 1:  # The 1 may be half of a line end.
                    raise too_long(self._file, line + 1)
                piece = next(pieces, b"")
                text, at_end = np.frombuffer(text.tobytes() + piece, np.uint8), not piece

    def _refuse_gaps(self, last_line: int, lines: Array) -> None:
        gaps = np.diff(lines, prepend=last_line) > 1
        if gaps.any():
            raise BatchError(
                f"{self._file.name}, line {lines[gaps.argmax()] - 1}: in a file of one column, a "
                'blank line could be an empty row. Under [data], set empty_lines = "keep" if it '
                'is, or "skip".'
            )


def _first_lines(text: bytes, at_end: bool, skip: int) -> list[bytes]:
    """Returns enough whole lines, with their ends, to work out a dialect from."""
    size = _SAMPLE_BYTES
    while True:
        lines = text[:size].splitlines(keepends=True)
        if size < len(text) or not (at_end or text.endswith(b"\n")):
            lines.pop()
        filled = sum(bool(line.strip()) for line in lines[skip:])
        if size >= len(text) or filled >= 8 or len(lines) > _SAMPLE_BYTES:
            return lines
        size *= 4


def _join_quoted(lines: list[bytes]) -> list[bytes]:
    """Joins the lines of a row that has line breaks inside quotes, as a wrapped header has."""
    rows, at = [], 0
    while at < len(lines):
        end = at
        if lines[at].count(b'"') % 2 and _OPENS_CELL.search(lines[at]):
            closing = (i for i in range(at + 1, len(lines)) if lines[i].count(b'"') % 2)
            end = next(closing, at)
        rows.append(b"".join(lines[at : end + 1]))
        at = end + 1
    return rows
