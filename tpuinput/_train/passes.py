"""One pass over some rows, in calls that are short enough to stop or raise the limits between."""

import dataclasses
import time
from collections.abc import Mapping, Sequence
from typing import Any

from tpuinput._console import tell
from tpuinput._spec.checks import INT32_MAX
from tpuinput._storage.files import File
from tpuinput._storage.listing import Listing
from tpuinput._train import metrics
from tpuinput._train.backend import Backend
from tpuinput._train.job import limits
from tpuinput._train.job.job import Job
from tpuinput._train.rows import RowSelection
from tpuinput._train.stopping import StopSignal

# The longest that a call should take. A signal waits for its end, and then the devices wait for
# the processes to compare notes, which takes a millisecond or two.
_CALL_MICROSECONDS = 2_000_000


class Pass:
    """Every process makes the same calls, and has the same attributes.

    Attributes:
        done: The steps taken since the epoch began.
        total: The steps at its end.
        skipped: The bad rows in the steps that this object has taken, on all hosts.
        raised: The job with higher limits, if a batch has passed them and `raise_limits` is due.
    """

    def __init__(
        self,
        backend: Backend,
        stop: StopSignal,
        rows: RowSelection,
        *,
        training: bool,
        done: int = 0,
    ) -> None:
        self._backend, self._stop, self._training, self.done = backend, stop, training, done
        self.skipped = 0
        self._open(rows.listed(backend.process_index, backend.agree))

    def _open(self, rows: RowSelection) -> None:
        self._rows, self._steps = rows, self._backend.steps(rows)
        self.total = self._steps.reader.num_steps
        self.raised: Job | None = None
        self._steps_a_call = 1  # Until a step has been timed.

    @property
    def num_rows(self) -> int:
        return self._steps.reader.num_rows

    @property
    def files(self) -> Sequence[File]:
        assert isinstance(self._rows.files, Listing)
        return self._rows.files.files

    @property
    def state(self) -> dict[str, Any]:
        """The reader's, after the steps taken."""
        return self._steps.reader.get_state(step=self.done)

    def input_stats(self) -> tuple[float, Mapping[str, float]]:
        return self._steps.input_stats()

    def take(self, count: int) -> metrics.Totals:
        """Returns the sums of `count` steps, or of fewer at the end, a signal or a large batch.

        The sums go from call to call, so that they do not depend on how fast the steps are.
        """
        job, stop, end = self._backend.job, self._stop, min(self.done + count, self.total)
        totals = metrics.no_totals(job.binary, self._training)
        while self.done < end and not (self.raised or stop.agreed):
            size, started = min(end - self.done, self._steps_a_call), time.perf_counter()
            with limits.advising(job):
                taken, totals, self.raised = self._steps.take(
                    self.done, size, self._training, totals
                )
            self.done += taken
            if taken and self._training and job.options.model_dir:
                stop.unsaved = True
            microseconds = min(int(1e6 * (time.perf_counter() - started) / size), INT32_MAX)
            slowest = stop.share(self._backend.agree, microseconds)
            self._steps_a_call = max(_CALL_MICROSECONDS // (slowest + 1), 1)
        self.skipped += int(totals["skipped"])
        return totals

    def raise_limits(self, checkpoint: str | None) -> None:
        """Continues under `raised`. `checkpoint` holds the model as it is, if one does."""
        job, backend = self.raised, self._backend
        assert job is not None
        if backend.chief:
            tell(
                "a batch passes the limits, so they are raised and the step is compiled again: "
                + limits.changes(backend.job.plan, job.plan)
            )
        rows = dataclasses.replace(self._rows, job=job, state=self.state)
        with limits.advising(job):
            backend.recompile(job, checkpoint)
            self._open(rows)
