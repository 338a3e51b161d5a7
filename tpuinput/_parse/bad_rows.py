"""Counts the skipped rows, and holds them to `max_bad_rows`."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

from tpuinput._config.model import Data
from tpuinput._spec.errors import BatchError
from tpuinput._spec.rules import Number, Parts, joined

KEPT_ERRORS = 5
DEFAULT_SHARE = 0.001
_FEW_ROWS = 10  # Allowed by default, however small the share makes it, if they are at most half.


def most_bad_rows(data: Data, rows: int) -> int:
    """Returns how many of so many rows may be skipped."""
    share = DEFAULT_SHARE if data.max_bad_rows is None else data.max_bad_rows
    most = round(share * rows)
    most -= most / max(rows, 1) > share  # The product's floor would give 28 for 0.29 of 100.
    return max(most, min(_FEW_ROWS, rows // 2)) if data.max_bad_rows is None else most


def too_many(data: Data, count: Number, rows: int) -> Parts:
    """Returns the message, up to where its examples go. TensorFlow gives a tensor for `count`."""
    setting = "the default max_bad_rows"
    if data.max_bad_rows is not None:
        setting = f"max_bad_rows = {data.max_bad_rows}"
    return [
        *("Too many rows are bad: ", count, f" so far, and {setting} allows "),
        f"{most_bad_rows(data, rows)} of the {rows} rows. If the config misreads them, correct it. "
        "To skip more, raise max_bad_rows under [data], a share from 0 to 1. The first:",
    ]


class BadRows:
    """Counts the skipped rows, and keeps the first few errors. One thread uses it at a time.

    It pickles, so a worker can return one for its piece, which starts at `first_row`. With `quiet`
    it shows nothing, and leaves that to the one that it is merged into.
    """

    def __init__(self, data: Data, *, quiet: bool = False, first_row: int = 0) -> None:
        self._data, self._quiet, self.first_row = data, quiet, first_row
        self.count = 0
        self.errors: tuple[BatchError, ...] = ()

    def add(self, errors: Iterable[BatchError]) -> None:
        """Takes an error for each skipped row, and shows those that it keeps as warnings."""
        for error in errors:
            self.count += 1
            if len(self.errors) < KEPT_ERRORS and str(error) not in map(str, self.errors):
                self.errors += (error,)
                if not self._quiet:
                    last = " Any more are only counted." * (len(self.errors) == KEPT_ERRORS)
                    warnings.warn(f"Skipped a bad row: {error}{last}", stacklevel=2)

    def merge(self, later: "BadRows") -> None:
        self.add(later.errors)
        self.count += later.count - len(later.errors)

    def check(self, count: int, rows: Callable[[], int], *, at_least: int = 0) -> None:
        """Refuses `count` bad rows if they pass `max_bad_rows`.

        Args:
            count: The bad rows of the epoch so far.
            rows: Gives the rows of the whole epoch. It may have to count the files.
            at_least: Rows that the epoch is known to have. If they suffice, `rows` is not called.
        """
        if count <= most_bad_rows(self._data, at_least):
            return
        if count > most_bad_rows(self._data, total := rows()):
            examples = "".join(f"\n  {error}" for error in self.errors)
            words = joined(too_many(self._data, count, total))
            message = words + examples if examples else words.removesuffix(" The first:")
            raise BatchError(message, value=count)

    def check_all(self, rows: int) -> None:
        """Runs `check` for an offline tool that has read all its rows. It needs one good row."""
        self.check(self.count, lambda: rows)
        if self.count == rows > 0:
            raise BatchError(f"Every row is bad. The first: {self.errors[0]}")

    def results(self) -> dict[str, Any]:
        """Returns the keys that an offline tool adds to its figures."""
        return {"bad_rows": self.count, "bad_row_errors": list(map(str, self.errors))}


def merged(pieces: Iterable[BadRows]) -> BadRows:
    """Joins those of some pieces, which may come in any order."""
    first, *rest = sorted(pieces, key=lambda one: one.first_row)
    for later in rest:
        first.merge(later)
    return first
