"""What training and serving ask of a framework."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from tpuinput import Config, Reader
from tpuinput._batch.id_batch import Array
from tpuinput._pack.minibatches import Agree
from tpuinput._train.checkpoint.record import FoundCheckpoint, RunRecord
from tpuinput._train.job.job import Job
from tpuinput._train.metrics import Totals
from tpuinput._train.rows import RowSelection


class Taken(NamedTuple):
    """What became of some steps. It is the same in every process."""

    steps: int  # All that were asked for, unless `raised` is set.
    totals: Totals
    raised: Job | None = None  # With limits that hold the batch which passed the job's own.


class StepRunner(Protocol):
    """One pass over some rows."""

    reader: Reader  # Gives the pass's counts and states.

    def take(self, done: int, count: int, training: bool, totals: Totals) -> Taken:
        """Runs the next `count` steps, and adds their sums over all the cores to `totals`.

        With no model, it only makes their input. After `Taken.raised`, the runner is used up.
        """

    def input_stats(self) -> tuple[float, Mapping[str, float]]:
        """Returns the seconds waited for input so far, and each stack's peak use of its limits."""


class Backend(Protocol):
    """The devices, and a model on them. Every process makes the same calls."""

    job: Job  # Planned for the devices that there are, with its limits.
    process_index: int
    chief: bool  # Whether this process reports.
    holds_model: bool  # False in a rehearsal whose model is too large for this machine.
    agree: Agree  # The maximum over the processes.

    def newest(self, folder: str) -> FoundCheckpoint | None:
        """Returns the newest whole checkpoint in a folder."""

    def build(self, path: str | None, warm: bool) -> None:
        """Makes the model, from `path` if `newest` last found one. `warm` lets tables grow."""

    def recompile(self, job: Job, path: str | None) -> None:
        """Continues under the job's limits. `path` is a checkpoint of the current model, if any."""

    def steps(self, rows: RowSelection) -> StepRunner:
        """Returns a pass over the rows."""

    def save(self, record: RunRecord) -> str | None:
        """Writes a checkpoint, and returns its path on the chief."""


class TrainedModel(Protocol):
    """The model of the newest checkpoint in a folder, on one device."""

    job: Job  # Of one core, with the checkpoint's settings.
    found: FoundCheckpoint

    def outputs(
        self, config: Config, files: str, history_files: list[str] | None
    ) -> Iterator[tuple[Mapping[str, Any], Array]]:
        """Yields the files' batches in order, each with the model's `[rows, labels]`.

        The config is one of `with_float_sequences`, and `history_files` is for `read`.
        """

    def table(self, name: str) -> Array:
        """Returns a table's rows in the order of their ids."""

    def save(self, folder: Path) -> Mapping[str, str | dict[str, str]]:
        """Writes the rest of the model, and returns what `export.json` says of it."""
