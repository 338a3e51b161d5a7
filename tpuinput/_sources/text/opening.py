"""Opens a text file as pieces of UTF-8."""

import codecs
from collections.abc import Iterable, Iterator
from itertools import chain

from tpuinput._config.model import Config, sources_of
from tpuinput._sources import blocks
from tpuinput._spec.errors import BatchError
from tpuinput._storage.encodings import wide_encoding, with_marks_in_utf8
from tpuinput._storage.files import File

_ONE_BYTE_ASCII = ("utf-8", "ascii", "iso8859-1", "cp1252")


def utf8_pieces(
    file: File, config: Config, compression: str | None, size: int | None = None
) -> Iterator[bytes]:
    """Yields the text in pieces, none empty. Latin-1 stays where only hashing tells it apart."""
    stored = file.pieces(compression, size or blocks.PIECE_BYTES)
    first = next(stored, b"")
    encoding = config.data.encoding or wide_encoding(first)
    yield from _as_utf8(file, config, chain([first], stored), encoding, 1)


def can_seek(file: File, config: Config, text_bytes: int) -> bool:
    """Tells whether `utf8_pieces`, which gave so much of an uncompressed file, changed no byte."""
    encoding = config.data.encoding or wide_encoding(file.sample(1024)) or "utf-8"
    return text_bytes == file.size and codecs.lookup(encoding).name in _ONE_BYTE_ASCII


def utf8_range(
    file: File, config: Config, start: int, stop: int | None, line: int
) -> Iterator[bytes]:
    """Like `utf8_pieces`, for the bytes from the start of `line` on, where one `can_seek`."""
    stored = file.pieces(None, blocks.PIECE_BYTES, start, stop)
    return _as_utf8(file, config, stored, config.data.encoding, line)


def _as_utf8(
    file: File, config: Config, pieces: Iterable[bytes], encoding: str | None, line: int
) -> Iterator[bytes]:
    data, separators = config.data, (source.separator for source in sources_of(config))
    marks = {m for m in (data.delimiter or "", *data.missing, *separators) if not m.isascii()}
    if encoding:
        pieces = _decoded(file, pieces, encoding, line)
    elif marks:
        pieces = (with_marks_in_utf8(lines, marks) for lines in _whole_lines(pieces))
    return filter(None, pieces)


def _decoded(file: File, pieces: Iterable[bytes], encoding: str, line: int) -> Iterator[bytes]:
    decoder = codecs.getincrementaldecoder(encoding)()
    for piece in chain(pieces, [b""]):
        try:
            text = decoder.decode(piece, final=not piece).encode()
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                line += error.object[: error.start].count(b"\n")
            raise BatchError(
                f"{file.name}, line {line}: this is not {encoding} text "
                f"({getattr(error, 'reason', error)}). The file is truncated, or encoding "
                "under [data] must name another.",
                row=line,
            ) from None
        line += text.count(b"\n")
        yield text


def _whole_lines(pieces: Iterable[bytes]) -> Iterator[bytes]:
    rest = b""
    for piece in pieces:
        rest += piece
        end = max(rest.rfind(b"\n"), rest.rfind(b"\r")) + 1
        end = len(rest) if len(rest) - end > blocks.MAX_ROW_BYTES else end  # To be refused.
        yield rest[:end]
        rest = rest[end:]
    yield rest
