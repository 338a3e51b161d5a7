"""Which encoding a file has.

UTF-16 and UTF-32 are found on opening, and decoded once. No one verdict serves an 8-bit file: logs
turn Latin-1 after gigabytes of ASCII, and joined files mix it with UTF-8, even within a line. So
its bytes pass as they are, and the few that are read as text go through `narrow_text`.
"""

import math
from collections.abc import Collection
from itertools import chain

_WIDE = ["utf_16", "utf_16_le", "utf_16_be", "utf_32"]
_ENCODINGS = ["utf_8", "cp1252", *_WIDE]
# Of two cuts two bytes apart, one is not inside a character.
_SAMPLE_SIZES = (1024, 1022)
# Windows' superset of Latin-1, with its five unassigned bytes left as Latin-1 has them.
_WINDOWS_LATIN = {
    byte: bytes([byte]).decode("cp1252", "ignore") or chr(byte) for byte in range(0x80, 0xA0)
}


def wide_encoding(head: bytes) -> str | None:
    """Returns the UTF-16 or UTF-32 codec of text that starts with `head`, or None for 8 bits."""
    head = head[: min(len(head) // 2 * 2, _SAMPLE_SIZES[0])]
    if b"\0" not in head:  # Any wide line end has one. The guess is wrong on some 8-bit text.
        return None
    from charset_normalizer import from_bytes  # Slow to import.

    samples = (head[:size] for size in _SAMPLE_SIZES)
    found = (from_bytes(one, cp_isolation=_ENCODINGS, threshold=math.inf) for one in samples)
    # It ranks by likeness to prose, and so takes some tables for the other byte order.
    match = max(chain(*found), key=lambda one: _lines_less_zeros(str(one)), default=None)
    return match.encoding if match and match.encoding in _WIDE else None


def _lines_less_zeros(text: str) -> int:
    return text.count("\n") + text.count("\r") - text.count("\0")


def narrow_text(data: bytes) -> str:
    """Decodes UTF-8, or failing that Latin-1."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return _latin_text(data)


def with_marks_in_utf8(lines: bytes, marks: Collection[str]) -> bytes:
    """Recodes the lines that spell any of `marks`, such as a delimiter, in Latin-1."""
    ours = [mark.encode() for mark in marks]
    theirs = [latin for mark in marks if len(latin := mark.encode("cp1252", "ignore")) == len(mark)]

    def is_latin(line: bytes) -> bool:
        return any(mark in line for mark in theirs) and not any(mark in line for mark in ours)

    if not theirs or is_utf8(lines):
        return lines
    each = lines.splitlines(keepends=True)
    # A few Latin-1 lines are UTF-8 by chance, so they go with their neighbours.
    if all(map(is_utf8, filter(is_latin, each))):
        return lines
    return b"".join(_latin_text(line).encode() if is_latin(line) else line for line in each)


def _latin_text(data: bytes) -> str:
    return data.decode("latin-1").translate(_WINDOWS_LATIN)


def is_utf8(data: bytes) -> bool:
    return data.isascii() or data.decode(errors="ignore").encode() == data
