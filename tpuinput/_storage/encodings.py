"""Bytes as text. A file has one encoding, and bytes that are not in it are an error."""

import codecs
import re
from collections.abc import Iterable, Iterator
from itertools import chain

HEAD_BYTES = 2**20  # These tell the encoding.
LATIN = "cp1252"  # Windows' superset of Latin-1.
ASCII_IN_ONE_BYTE = ("utf-8", "ascii", "iso8859-1", LATIN)
# Nearly any bytes pass for Latin-1, so UTF-8 among them is refused. Latin-1 text never has these.
_UTF8_LETTER = re.compile(
    rb"[\xc2-\xc5\xce-\xd1\xd7-\xd9][\x80-\xbf]|[\xe0-\xf4](?!\xa0)[\x80-\xbf]{2}"
)
_KNOWN = ("ascii", "utf-8", LATIN, "utf-16", "utf-16-le", "utf-16-be", "utf-32")


def encoding_of(head: bytes) -> str:
    import chardet  # Slow to import.

    found = chardet.detect(
        head,
        max_bytes=HEAD_BYTES,
        include_encodings=_KNOWN,
        no_match_encoding=None,
        compat_names=False,
    )
    return (found["encoding"] or "ascii").replace("ascii", "utf-8")


def in_utf8(pieces: Iterable[bytes], encoding: str, *, is_named: bool = False) -> Iterator[bytes]:
    """Yields the text in pieces, none empty, or raises `UnicodeError`."""
    decoder, name = codecs.getincrementaldecoder(encoding)(), codecs.lookup(encoding).name
    for piece in chain(pieces, [b""]):
        if name not in ASCII_IN_ONE_BYTE or not piece.isascii() or decoder.getstate()[0]:
            if name == LATIN and not is_named and _UTF8_LETTER.search(piece):
                # Raises at the first byte that is not UTF-8, or else at the first beyond ASCII.
                piece.decode("utf-8").encode().decode("ascii")
            text = decoder.decode(piece, final=not piece)
            piece = piece if name == "utf-8" else text.encode()
        if piece:
            yield piece


def first_bad_line(pieces: Iterator[bytes]) -> int:
    """Returns the line, from 1, at which the pieces of `in_utf8` fail."""
    line = 1
    try:
        for piece in pieces:
            line += piece.count(b"\n")
    except UnicodeError as error:
        line += getattr(error, "object", b"")[: getattr(error, "start", 0)].count(b"\n")
    return line
