"""What a feed has given so far."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import chain
from operator import attrgetter, gt, truediv

from tpuinput._pack.results import Packed
from tpuinput._plan.limits import buffer_size
from tpuinput._plan.plan import Plan
from tpuinput._spec.checks import quoted
from tpuinput._spec.errors import BatchError
from tpuinput._spec.rules import REFIT

# Limits from `profile` have a tenth of headroom, which data like the profiled does not use.
_CLOSE = 0.92
_dropped = attrgetter("dropped_ids")
_needs = attrgetter("max_ids_per_partition", "max_unique_ids_per_partition", "buffer_size_per_core")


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
    """It runs on the consumer's thread, so it leaves all that it can for `stats` to work out."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        # The steps, the rows, when the first batch was asked for, when the last came, the time
        # waited, the ids dropped; then the tables' names, and the peak of each one's three needs.
        self._totals = 0, 0, 0.0, 0.0, 0.0, 0, list[str](), list[int]()

    def add(self, rows: int, packed: Packed | None, asked: float, given: float) -> None:
        steps, total, first, _, waited, dropped, names, peaks = self._totals
        if packed:
            stats = packed.stats.values()
            dropped += sum(map(_dropped, stats))
            needs = list(chain.from_iterable(map(_needs, stats)))
            if any(map(gt, needs, peaks)) or not steps:
                names, peaks = list(packed.stats), list(map(max, needs, peaks or needs))
        waited += given - asked
        self._totals = steps + 1, total + rows, first or asked, given, waited, dropped, names, peaks

    @property
    def stats(self) -> FeedStats:
        steps, rows, first, last, waited, dropped, names, peaks = self._totals
        plan, use = self.plan, {}
        for place, name in enumerate(names):
            if limits := plan.limits.get(name):  # A replicated table has none.
                size = buffer_size(name, limits, plan.topology, plan.layout)
                most = limits.max_ids_per_partition, limits.max_unique_ids_per_partition, size
                use[name] = max(map(truediv, peaks[3 * place : 3 * place + 3], most))
        return FeedStats(steps, rows, last - first, waited, dropped, use)
