"""Shows how far a pass has come: a bar on a terminal, and a line now and then in a log."""

import contextlib
import time
from collections.abc import Callable, Iterator

from rich import progress
from rich.console import Console

from tpuinput._console import tell

_SECONDS_BETWEEN_LINES = 10


@contextlib.contextmanager
def shown(title: str, total: int, *, quiet: bool) -> Iterator[Callable[[int, str], None]]:
    """Yields a function that takes the steps done and a note, such as the loss."""
    console = Console(stderr=True)
    bar = progress.Progress(
        progress.TextColumn(title),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.description}"),
        console=console,
        transient=True,
        redirect_stdout=False,
    )
    task = bar.add_task("", total=total)
    live = console.is_terminal and not quiet
    last_line = time.monotonic()

    def update(done: int, note: str) -> None:
        nonlocal last_line
        bar.update(task, completed=done, description=note)
        due = not live and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES
        if not quiet and (due or done == total):
            last_line = time.monotonic()
            tell(f"{title}: step {done}/{total} {note}".rstrip())

    with bar if live else contextlib.nullcontext():
        yield update
