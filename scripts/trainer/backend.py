"""What `run` asks of a framework."""

import importlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

from trainer.calls import uses_jax
from trainer.checkpoint.record import Record
from trainer.job import Job
from trainer.metrics import Totals
from trainer.rows import Rows


class Steps(Protocol):
    """One pass over some rows. `reader` is from `tpuinput.read`, for its counts and states."""

    reader: Any

    def start(self, state: Mapping[str, Any] | None) -> None:
        """Begins at the first step, or at a state of `reader`."""

    def take(self, done: int, count: int, training: bool) -> Totals:
        """Runs the next `count` steps, and returns their sums over all the cores."""

    def skip(self, done: int) -> None:
        """Makes the next step's input, and runs no model."""

    def pace(self) -> tuple[float, Mapping[str, float]]:
        """Returns the seconds waited for input so far, and each stack's peak use of its limits."""


class Backend(Protocol):
    """The devices, and a model on them. Every process makes the same calls.

    Attributes:
        job: The job, planned for the devices that there are, with its limits.
        chief: Whether this process reports.
        holds_model: False in a rehearsal whose model is too large for this machine.
    """

    job: Job
    chief: bool
    holds_model: bool

    def newest(self, folder: str) -> tuple[str, Record] | None:
        """Returns the path and the record of the newest whole checkpoint in a folder."""

    def build(self, task: str, path: str | None, warm: bool) -> None:
        """Makes the model, from `path` if `newest` last found one. `warm` lets tables grow."""

    def steps(self, rows: Rows) -> Steps:
        """Returns a pass over the rows."""

    def save(self, record: Record) -> str | None:
        """Writes a checkpoint, and returns its path on the chief."""

    def gathered(self, number: int) -> list[int]:
        """Returns the number that each process gave."""

    def copy(self, file: Path, target: str) -> None:
        """Copies a file of this machine to anywhere that a checkpoint can go."""


class Trained(Protocol):
    """A checkpoint's model on one device. A framework's `trained.Trained(folder)` reads it.

    Attributes:
        found: The path and the record of the newest whole checkpoint, or None.
    """

    found: tuple[str, Record] | None

    def build(self, job: Job, task: str) -> None:
        """Makes the model, for a job of one core."""

    def outputs(self, config: Any, files: str) -> Iterator[tuple[Mapping[str, Any], Any]]:
        """Yields the files' batches in order, each with the model's `[rows, labels]`."""

    def table(self, name: str) -> Any:
        """Returns a table's rows in the order of their ids."""

    def save(self, folder: Path) -> dict[str, Any]:
        """Writes the rest of the model, and returns what `export.json` says of it."""


def module_of(name: str) -> Any:
    """Returns the module of that name for --framework, which loads the framework."""
    return importlib.import_module(f"trainer.{'jax' if uses_jax() else 'tf'}.{name}")
