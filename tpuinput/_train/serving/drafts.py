"""A file or a folder that is written whole, or not at all."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def draft_of(target: str) -> Iterator[Path]:
    """Yields a free path beside the target. If the block succeeds, it takes the target's place."""
    path = Path(target).resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f"_{path.name}.unfinished-", dir=path.parent) as folder:
        yield (draft := Path(folder, path.name))
        os.replace(draft, path)


def check_writable(target: str) -> None:
    """Raises the error that `draft_of` would."""
    folder = next(parent for parent in Path(target).resolve().parents if parent.exists())
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise OSError(error.errno, error.strerror, target) from None
