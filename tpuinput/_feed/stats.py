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
    """A snapshot from `Feed.stats`: this host's figures for the batches taken so far.

    Input is slowing the TPU down if `seconds_waited` keeps growing by a large share of `seconds`.
    The first batch always waits for the rows to be counted and the shuffle buffer to fill, so
    compare two later snapshots.

    Attributes:
        steps: The number of batches.
        rows: The number of rows in them, without padding or skipped rows. Rows that `where`
            masked are included.
        seconds: The time from the request for the first batch to the arrival of the last.
        seconds_waited: The part of `seconds` that the consumer spent inside `next`.
        dropped_ids: The number of ids that `on_invalid`, `truncate` and `on_overflow` removed in
            packing.
        peak_use: For each stack, the largest share of any of its three limits that a batch needed.
            Above 1, that batch was split or lost ids.
        bad_rows: The number of rows that `on_bad_row = "skip"` masked. A state does not record it,
            so a new feed that resumes counts from 0.
        bad_row_errors: The errors of the first five skipped rows.

    Example:
        >>> import pyarrow, tpuinput
        >>> rows = pyarrow.table({"userId": range(20), "movieId": range(20), "rating": [4] * 20})
        >>> config = tpuinput.load_config("configs/movielens.toml")
        >>> plan = tpuinput.profile(config, rows, config.plan(global_batch_size=16)).plan
        >>> batches = tpuinput.feed(config, rows, plan, epochs=2)
        >>> taken = list(batches)
        >>> batches.stats.steps, batches.stats.rows, batches.stats.dropped_ids
        (4, 40, 0)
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
        """How to refit the limits, if a batch needed over 92% of one. Otherwise None."""
        close = {name: use for name, use in self.peak_use.items() if use > _CLOSE}
        if not close:
            return None
        return (
            f"A batch needed {max(close.values()):.0%} of a limit, in {quoted(close)}. The data "
            f"may have changed: {REFIT} refits the limits, and a run resumes under the new ones."
        )


class StatsRecorder:
    """Runs on the consumer's thread, so it only keeps totals, and `stats` does the arithmetic."""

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
