"""Opens a text file as pieces of UTF-8."""

import codecs
from collections.abc import Iterator

import numpy as np

from tpuinput._batch.id_batch import Array
from tpuinput._config.model import Config, sources_of
from tpuinput._sources import blocks
from tpuinput._spec.errors import BatchError
from tpuinput._storage import encodings
from tpuinput._storage.files import File, cached_by_file


@cached_by_file
def _encoding_of(file: File, compression: str | None) -> str:
    return encodings.encoding_of(next(file.pieces(compression, encodings.HEAD_BYTES), b""))


class Text:
    def __init__(self, file: File, config: Config, compression: str | None) -> None:
        self.file, self.config, self._compression = file, config, compression
        self._encoding = config.data.encoding or _encoding_of(file, compression)

    def pieces(self, start: int = 0, stop: int | None = None, size: int = 0) -> Iterator[bytes]:
        """Yields the text in pieces, none empty. `start` and `stop` are bytes of seek points."""
        try:
            yield from self._decoded(start, stop, size)
        except UnicodeError:
            line = encodings.first_bad_line(self._decoded())
            wanted = self.config.data.encoding or "in the encoding of the rest"
            raise BatchError(
                f"{self.file.name}, line {line}: this is not {wanted}. Fix the line, or set "
                'encoding under [data] to that of the file, such as "cp1252" for Latin-1. The file '
                f"may also be truncated. {self.file.if_stray}".strip(),
                row=line,
            ) from None

    def stored_seek_points(self, seek_points: Array, text_bytes: int) -> Array:
        """Moves seek points from the text, which has so many bytes, to the file; or drops them.

        Stored states depend on which files have seek points.
        """
        data, name = self.config.data, codecs.lookup(self._encoding).name
        if self._compression or name not in encodings.ASCII_IN_ONE_BYTE:
            return blocks.NO_SEEK_POINTS
        if text_bytes == self.file.size:
            return seek_points
        separators = (one.separator for one in sources_of(self.config))
        signs = "".join([data.delimiter or "", *data.missing, *separators])
        if data.encoding or not signs.isascii():
            return blocks.NO_SEEK_POINTS
        moved, seen = seek_points.copy(), 0
        for piece in self.pieces():  # In the file, a character has only its first byte.
            later_bytes = np.flatnonzero(np.frombuffer(piece, np.uint8) >> 6 == 2)
            moved[:, 1] -= np.searchsorted(later_bytes, seek_points[:, 1] - seen)
            seen += len(piece)
        return moved

    def seek_points_in(self, lines: blocks.StoredRows, first_row: int) -> Array:
        """Returns a block's seek points, if the text is known to be stored as it is."""
        if self._compression or codecs.lookup(self._encoding).name != "utf-8":
            return blocks.NO_SEEK_POINTS
        return lines.spaced_seek_points(first_row, blocks.RESUME_ROWS)

    def _decoded(self, start: int = 0, stop: int | None = None, size: int = 0) -> Iterator[bytes]:
        stored = self.file.pieces(self._compression, size or blocks.PIECE_BYTES, start, stop)
        return encodings.in_utf8(stored, self._encoding, is_named=bool(self.config.data.encoding))
