"""What a feed has given so far."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tpuinput._pack.results import Packed
from tpuinput._plan.limits import buffer_size
from tpuinput._plan.plan import Plan
from tpuinput._spec.checks import quoted
from tpuinput._spec.errors import BatchError
from tpuinput._spec.rules import REFIT

# Limits from `profile` have a tenth of headroom, which data like the profiled does not use.
_CLOSE = 0.92


@dataclass(frozen=True)
class FeedStats:
    """The value of `Feed.stats`: this host's figures, over the batches that the consumer has taken.

    Input holds the TPU back if `seconds_waited` keeps growing by a large share of `seconds`.

    Attributes:
        steps: The number of batches.
        rows: The number of rows in them, without padding or skipped rows.
        seconds: The time from the request for the first batch to the arrival of the last.
        seconds_waited: The part of `seconds` that the consumer spent waiting for batches.
        dropped_ids: The ids that `on_invalid`, `truncate` and `on_overflow` removed in packing.
        peak_use: For each stack, the largest share of any of its three limits that a batch needed.
            Above 1, that batch was split or lost ids.
        bad_rows: The rows that `on_bad_row = "skip"` masked.
        bad_row_errors: The errors of the first few.
    """

    steps: int = 0
    rows: int = 0
    seconds: float = 0.0
    seconds_waited: float = 0.0
    dropped_ids: int = 0
    peak_use: Mapping[str, float] = field(default_factory=dict)
    bad_rows: int = 0
    bad_row_errors: tuple[BatchError, ...] = ()

    @property
    def advice(self) -> str | None:
        """What to do if a batch came close to a limit, or else None."""
        close = {name: use for name, use in self.peak_use.items() if use > _CLOSE}
        if not close:
            return None
        return (
            f"A batch needed {max(close.values()):.0%} of a limit, in {quoted(close)}. The data "
            f"may have changed: {REFIT} refits the limits, and a run resumes under the new ones."
        )


class StatsRecorder:
    def __init__(self, plan: Plan) -> None:
        self.stats = FeedStats()
        self._first_asked: float | None = None
        self._limits = plan.limits if plan.topology.sparsecores_per_core else {}
        self._buffer_sizes = {
            name: buffer_size(name, limits, plan.topology, plan.layout)
            for name, limits in self._limits.items()
        }

    def add(self, rows: int, packed: Packed | None, asked: float, given: float) -> None:
        before, self._first_asked = self.stats, self._first_asked or asked
        peaks, dropped = dict(before.peak_use), before.dropped_ids
        for name, needs in packed.stats.items() if packed else ():
            dropped += needs.dropped_ids
            if limits := self._limits.get(name):  # A replicated table has none.
                peaks[name] = max(
                    peaks.get(name, 0.0),
                    needs.max_ids_per_partition / limits.max_ids_per_partition,
                    needs.max_unique_ids_per_partition / limits.max_unique_ids_per_partition,
                    needs.buffer_size_per_core / self._buffer_sizes[name],
                )
        waited = before.seconds_waited + given - asked
        self.stats = FeedStats(
            before.steps + 1, before.rows + rows, given - self._first_asked, waited, dropped, peaks
        )
