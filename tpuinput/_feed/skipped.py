"""The bad rows that a reader or a feed has skipped."""

import copy
from collections.abc import Sequence

from tpuinput._order.epoch import Epoch
from tpuinput._order.sharing import sum_over_hosts
from tpuinput._pack.minibatches import Agree
from tpuinput._parse.bad_rows import BadRows
from tpuinput._spec.errors import BatchError


class SkippedRows:
    """Enforces `max_bad_rows` in each pass. With `agree`, all hosts must call `add` together."""

    def __init__(self, first: Epoch, agree: Agree | None = None) -> None:
        self.bad = BadRows(first.corpus.given_config.data)
        self._agree, self._epoch, self._count = agree, first, 0

    def add(self, epoch: Epoch, errors: Sequence[BatchError]) -> None:
        """Takes a step's errors. If it raises, they do not count, so the step can be retried."""
        bad, count = copy.copy(self.bad), self._count if epoch is self._epoch else 0
        bad.add(errors)
        hosts, schedule = epoch.settings.num_hosts, epoch.schedule
        if self._agree:
            count += sum_over_hosts(self._agree, epoch.host_index, hosts, len(errors))
        else:
            count += len(errors)

        def rows() -> int:
            return schedule.epoch_rows if self._agree else -(-schedule.epoch_rows // hosts)

        seen = 0 if schedule.needs_count else schedule.parts[0].corpus.entry_points.rows_seen
        bad.check(count, rows, at_least=seen)
        self.bad, self._epoch, self._count = bad, epoch, count
