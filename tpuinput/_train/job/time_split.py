"""Which files --holdout_periods keeps out of training: those of the last values of --order_by."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tpuinput import SpecError
from tpuinput._analysis.prepared.additions import period_seconds_of
from tpuinput._order.periods import SortKey, is_folder_marker, natural_key, period_of
from tpuinput._sources.names import partitions_of, plain_name
from tpuinput._storage.files import File
from tpuinput._train.job.options import TrainOptions

_IN_PERIOD = re.compile(r"(?s)(.*)/period=(-?\d+)/[^/]*")


class PeriodName(NamedTuple):
    """A value of --order_by, as a checkpoint records it."""

    columns: tuple[str, ...]
    values: tuple[str, ...]
    seconds: int  # Of `prepare --period`, whose numbers depend on it. 0 for other folders.

    @classmethod
    def of(cls, file: File, order_by: Sequence[str]) -> "PeriodName":
        columns, values = tuple(map(plain_name, order_by)), partitions_of(file)
        return cls(columns, tuple(values[k] or "" for k in columns), period_seconds_of(file))

    @property
    def key(self) -> tuple[SortKey, ...]:
        return tuple(map(natural_key, self.values))

    def compares_with(self, other: "PeriodName") -> bool:
        return (self.columns, self.seconds) == (other.columns, other.seconds)

    def __str__(self) -> str:
        return "/".join(map("{}={}".format, self.columns, self.values))


class TimeSplit(NamedTuple):
    """A run's files, listed once, so that a period that arrives meanwhile changes no side."""

    training: Sequence[File]  # Only --eval_only may have none.
    held_out: Sequence[File]

    @classmethod
    def of(cls, files: Sequence[File], options: TrainOptions) -> "TimeSplit":
        count, columns = options.holdout_periods, options.order_by
        keys = {file: period_of(file, columns) for file in files if not is_folder_marker(file)}
        periods = sorted(set(keys.values()))
        if len(periods) < (needed := count + (not options.eval_only)):
            advice = "Give more of the log, or prepare it with a shorter --period."
            if (most := count - needed + len(periods)) > 0:
                advice = f"Pass --holdout_periods={most}, or give more of the log."
            raise SpecError(
                f"--holdout_periods={count} needs {needed} values of {','.join(columns)}"
                f"{'' if options.eval_only else ', with one to train on'}, and the files have "
                f"{len(periods)}. {advice}"
            )
        first = periods[-count]
        files = [file for file in files if file in keys]
        return cls([x for x in files if keys[x] < first], [x for x in files if keys[x] >= first])


def periods_in(files: Sequence[File], order_by: Sequence[str]) -> list[File]:
    """Returns a file of each period, in their order."""
    found = {period_of(file, order_by): file for file in files if not is_folder_marker(file)}
    return [found[key] for key in sorted(found)]


def last_period(files: Sequence[File], order_by: Sequence[str]) -> PeriodName | None:
    periods = periods_in(files, order_by) if order_by else []
    return PeriodName.of(periods[-1], order_by) if periods else None


def later(one: PeriodName | None, other: PeriodName | None) -> PeriodName | None:
    """None is a period that is not known, and so may be any."""
    if one is None or other is None or not one.compares_with(other):
        return None
    return other if other.key > one.key else one


def check_not_earlier(evaluated: Sequence[File], training: Sequence[File]) -> None:
    """Refuses prepared files whose events are stored in the histories of training rows."""

    def placed(files: Iterable[File]) -> list[tuple[int, str, str]]:
        matches = ((_IN_PERIOD.fullmatch(file.path), file.name) for file in files)
        return sorted((int(found[2]), found[1], name) for found, name in matches if found)

    last = {folder: period for period, folder, _ in placed(training)}
    paths = {file.path for file in training}
    for period, folder, name in placed(file for file in evaluated if file.path not in paths):
        if period < last.get(folder, period):
            raise SpecError(
                f"The events of {name} are in the histories of period={last[folder]}, which is "
                "trained on. Evaluate on later periods, as --order_by=period --holdout_periods=1 "
                "does."
            )
