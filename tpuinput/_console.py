"""How the commands talk to their user. Names and cells from the user stay plain text."""

import sys


class UsageError(Exception):
    """A wrong command line, which ends with exit status 2."""


def printable(text: str) -> str:
    """Spells out control characters, which a terminal would obey."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def tell(message: str) -> None:
    """Writes a message to standard error, in one piece since processes may share it."""
    lines = "".join(f"{printable(line)}\n" for line in message.split("\n"))
    print(lines, end="", file=sys.stderr, flush=True)
