"""The rest of an epoch on one slice: its periods in order, their steps, and each host's rows."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from tpuinput._config.model import histories_of
from tpuinput._order import remaining
from tpuinput._order.corpus import Corpus
from tpuinput._order.manifest import FileEntry, encoded, entries_of
from tpuinput._order.parts import Part, ReadSettings, Run
from tpuinput._order.periods import SortKey, is_folder_marker, period_of
from tpuinput._order.remaining import UNCOUNTED, RowsTaken
from tpuinput._spec.checks import check_divides
from tpuinput._spec.errors import ShapeError
from tpuinput._storage.files import File

_PERIOD_SEEK_POINTS = 2048  # Enough for 64 hosts, however many other periods there are.


class Period(NamedTuple):
    """The rows of one value of `order_by`; with none, all rows. No step spans two periods."""

    parts: Sequence[Part]
    history: Sequence[RowsTaken] = ()


class Finished(NamedTuple):
    """The files of which every row has been taken."""

    entries: Sequence[FileEntry] = ()
    rows: int = 0


class Progress(NamedTuple):
    files: int  # The number of finished files. They come first in the manifest.
    rows: int  # The rows in those files.
    begun: list[Period]


class Schedule:
    """The steps that remain in an epoch. They are the same on every host, and for every seed.

    Args:
        corpus: All the files.
        settings: The slice that reads.
        new: The files of which no row has been taken.
        begun: The periods of which earlier slices took some rows.
        finished: The files that they took whole.
        first_step: The steps that they took.
    """

    def __init__(
        self,
        corpus: Corpus,
        settings: ReadSettings,
        new: Iterable[File],
        begun: Iterable[Period] = (),
        finished: Finished | None = None,
        first_step: int = 0,
    ) -> None:
        self.corpus, self.settings, self.first_step = corpus, settings, first_step
        self.finished = finished or Finished()
        periods = {self._key(period.parts[0].corpus.files[0]): period for period in begun}
        groups: dict[tuple[SortKey, ...], list[File]] = {}
        for file in new:
            if not (settings.order_by and is_folder_marker(file)):
                groups.setdefault(self._key(file), []).append(file)
        for key, files in groups.items():
            periods[key] = self._joined(periods.get(key, Period(())), files)
        self.periods = [periods[key] for key in sorted(periods)]
        self.parts = [part for period in self.periods for part in period.parts]
        hosts = {settings.num_hosts, *(one.hosts for x in self.periods for one in x.history)}
        is_plain = hosts == {1} and not settings.shuffle and not settings.order_by
        # A count notices when min_length leaves other rows than it did for a state.
        has_histories = bool(histories_of(corpus.given_config))
        self.needs_count = not is_plain or len(self.parts) != 1 or has_histories

    def _key(self, file: File) -> tuple[SortKey, ...]:
        return period_of(file, self.settings.order_by)

    def _joined(self, period: Period, files: list[File]) -> Period:
        """New rows come after the period's others, so no position changes."""
        settings, most = self.settings, self.corpus.most_seek_points
        if period.parts and not settings.shuffle and not settings.window:
            (part,) = period.parts  # The files' own order needs no layout.
            longer = self.corpus.subset([*part.corpus.files, *files])
            longer.entry_points = part.corpus.entry_points
            return period._replace(parts=[Part(longer, settings)])
        if settings.order_by:
            most = max(most, _PERIOD_SEEK_POINTS // len(files))
        part = Part(self.corpus.subset(files, most), settings)
        return period._replace(parts=[*period.parts, part])

    def count(self) -> None:
        """Counts all the periods' rows at once, which keeps the threads busy."""
        self.corpus.index_all(part.corpus for part in self.parts)

    @cached_property
    def _rows(self) -> list[int]:
        """The rows that remain in each period."""
        self.count()
        left = (remaining.remaining(_rows_in(one), one.history) for one in self.periods)
        return [int(np.diff(ranges).sum()) for ranges in left]

    @cached_property
    def first_steps(self) -> list[int]:
        """The step that each period starts at, and then the end."""
        settings = self.settings
        steps = (-(-settings.rows_to_read(rows) // settings.step_rows) for rows in self._rows)
        return list(accumulate(steps, initial=self.first_step))

    def check_divides(self) -> None:
        step, way_out = self.settings.step_rows, 'Or set remainder="pad" or "drop".'
        for period, rows in zip(self.periods, self._rows, strict=True):
            what = "The number of rows" + " that remain" * bool(self.first_step)
            if self.settings.order_by:
                what += f" in the period of {period.parts[0].corpus.files[0].name}"
            check_divides(what, rows, step, f"steps of {step}", way_out)

    def check_has_steps(self) -> None:
        if self.first_steps[-1]:
            return
        if not any(self._rows):
            raise self.corpus.empty()
        each = " at most in a period" * bool(self.settings.order_by)
        raise ShapeError(
            f"The files have {max(self._rows)} rows{each}, fewer than the "
            f'{self.settings.step_rows} of one step, so remainder="drop" leaves nothing. Use a '
            'smaller batch, or remainder="pad".'
        )

    def runs_from(self, step: int, host: int) -> Iterator[tuple[list[Run], int]]:
        """Yields for each period a host's rows from a step on, and the steps that they take."""
        for number in range(self._period_at(step), len(self.periods)):
            first, last = self.first_steps[number : number + 2]
            rows, first_wanted = self.settings.rows_to_read(self._rows[number]), max(step, first)
            start, stop = remaining.host_bounds(rows, self.settings.num_hosts)[host : host + 2]
            start = min(start + (first_wanted - first) * self.settings.batch_size, stop)
            sizes = [part.corpus.count_all() for part in self.periods[number].parts]
            yield _runs(self.periods[number], sizes, start, stop), last - first_wanted

    def uncounted_runs_from(self, step: int) -> list[Run]:
        """Returns the rows of the only host, where `needs_count` is False."""
        start = (step - self.first_step) * self.settings.batch_size
        return _runs(self.periods[0], [UNCOUNTED], start, UNCOUNTED)

    def progress(self, step: int) -> Progress:
        settings = self.settings
        if not step:
            return Progress(0, 0, [])
        if self.needs_count:
            number = self._period_at(step)
            done = self._first_rows[number]
            if number == len(self.periods):
                return Progress(self._first_files[number], done, [])
            rows, first = settings.rows_to_read(self._rows[number]), self.first_steps[number]
            taken = RowsTaken(settings.num_hosts, rows, (step - first) * settings.batch_size)
        else:
            number, each = 0, (step - self.first_step) * settings.batch_size
            done, wanted = self.finished.rows, sum(x.each for x in self.periods[0].history) + each
            if (rows := self.parts[0].corpus.rows_up_to(wanted)) < wanted:
                return Progress(self._first_files[1], done + rows, [])
            taken = RowsTaken(1, each, each)
        current, *later = self.periods[number:]
        current = current._replace(history=remaining.extended(current.history, taken))
        begun = [one for one in (current, *later) if one.history]
        return Progress(self._first_files[number], done, begun)

    @property
    def epoch_rows(self) -> int:
        """The rows of all the files. Those that are finished need no counting."""
        return self._first_rows[-1]

    @cached_property
    def _first_rows(self) -> list[int]:
        return list(accumulate(map(_rows_in, self.periods), initial=self.finished.rows))

    def _period_at(self, step: int) -> int:
        return bisect_right(self.first_steps, step) - 1

    @cached_property
    def first_file_of(self) -> dict[Part, int]:
        """Where each part's files start in `manifest`."""
        counts = (len(part.corpus.files) for part in self.parts)
        firsts = accumulate(counts, initial=len(self.finished.entries))
        return dict(zip(self.parts, firsts, strict=False))

    @cached_property
    def _first_files(self) -> list[int]:
        return [*(self.first_file_of[one.parts[0]] for one in self.periods), len(self.corpus.files)]

    @cached_property
    def manifest(self) -> str:
        """All the files, in the order that they are finished in."""
        parts = [part.corpus for part in self.parts]
        return encoded([*self.finished.entries, *entries_of(self.corpus, parts, self.needs_count)])


def _rows_in(period: Period) -> int:
    return sum(part.corpus.count_all() for part in period.parts)


def _runs(period: Period, sizes: Sequence[int], start: int, stop: int) -> list[Run]:
    """Returns rows `start` up to `stop` of those that remain, given the rows of each part."""
    left = remaining.remaining(sum(sizes), period.history)
    ranges = remaining.picked(left, np.array([[start, stop]])).tolist()
    firsts = accumulate(sizes, initial=0)
    return [
        run
        for part, first, size in zip(period.parts, firsts, sizes, strict=False)
        for begin, end in ranges
        if max(begin, first) < min(end, first + size)
        for run in part.runs(max(begin - first, 0), min(end - first, size))
    ]
