"""Faults of single lines or records, which `on_bad_row = "skip"` gets past."""

from collections.abc import Callable

from tpuinput._batch.id_batch import Array
from tpuinput._spec.errors import BatchError

SKIP_ADVICE = (
    'To skip such rows, set on_bad_row = "skip" under [data]. A stopped run can resume with that '
    "setting, but not after you edit the file."
)


class UnreadableRows(Exception):
    """A block cannot load these rows. Without them it may load, or name others.

    Args:
        rows: Their places among the rows that were asked for, rising.
        explain: From such a place to that row's error.
    """

    def __init__(self, rows: Array, explain: Callable[[int], BatchError]) -> None:
        super().__init__()
        self.rows, self.explain = rows, explain
