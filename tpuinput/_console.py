"""How the commands talk to their user. Names and cells from the user stay plain text."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

_SECONDS_BETWEEN_LINES = 10


class UsageError(Exception):
    """A wrong command line."""

    status = 2


def printable(text: str) -> str:
    """Spells out control characters, which a terminal would obey."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def tell(message: str) -> None:
    """Writes a message to standard error, in one piece since processes may share it."""
    lines = "".join(f"{printable(line)}\n" for line in message.split("\n"))
    print(lines, end="", file=sys.stderr, flush=True)


@contextlib.contextmanager
def progress_bar(total: int, *, quiet: bool = False) -> Iterator[Callable[[int, str], None]]:
    """Yields a function that takes the work done and a note. Only a terminal shows them."""
    from rich import console, progress

    bar = progress.Progress(
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TextColumn("{task.description}"),
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
    task = bar.add_task("starting", total=total)
    with bar if sys.stderr.isatty() and not quiet else contextlib.nullcontext():
        yield lambda done, note: bar.update(task, completed=done, description=note)


@contextlib.contextmanager
def step_progress(title: str, total: int, *, quiet: bool) -> Iterator[Callable[[int, str], None]]:
    """A `progress_bar` of steps. It also writes a line at the end, and to a log every 10 s."""
    last_line = time.monotonic()

    def update(done: int, note: str) -> None:
        nonlocal last_line
        show(done, line := f"{title}: step {done}/{total} {note}".rstrip())
        due = not sys.stderr.isatty() and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES
        if not quiet and (due or done == total):
            last_line = time.monotonic()
            tell(line)

    with progress_bar(total, quiet=quiet) as show:
        yield update
