"""One host's pass over the files: its steps, and the state after each."""

import copy
from collections.abc import Generator, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from functools import partial
from itertools import chain, islice, repeat
from typing import Any, NamedTuple

import numpy as np
from pyarrow import fs

from tpuinput._config.loading import as_config
from tpuinput._config.model import Config
from tpuinput._order.corpus import Corpus
from tpuinput._order.manifest import check_counts, check_seek_points
from tpuinput._order.parts import IN_BUCKET, ReadSettings
from tpuinput._order.periods import columns_in
from tpuinput._order.schedule import Schedule
from tpuinput._order.sharing import JointCounting
from tpuinput._order.state import stored
from tpuinput._order.steps.lanes import StepReader
from tpuinput._order.steps.segments import Step
from tpuinput._order.workers import map_ahead, thread_pool
from tpuinput._pack.minibatches import Agree
from tpuinput._spec.checks import one_of, round_up, whole_number
from tpuinput._spec.errors import BatchError, SpecError
from tpuinput._storage.documents import Files, PathLike

MAX_SEED = 2**63 - 1
MAX_BATCH_SIZE = 2**24


class ReadBatch(NamedTuple):
    batch: dict[str, Any]
    errors: list[BatchError]  # Of the rows that were skipped.


class Epoch:
    """One host's batches, as a function of the step. It takes the arguments of `read`."""

    def __init__(
        self,
        config: Config | PathLike,
        files: Files,
        *,
        per_host_batch_size: int,
        host_index: int = 0,
        num_hosts: int = 1,
        remainder: str = "pad",
        shuffle: bool | None = None,
        shuffle_buffer_size: int = 0,
        seed: int = 0,
        order_by: str | Sequence[str] | None = None,
        state: Mapping[str, Any] | None = None,
        agree: Agree | None = None,
        filesystem: fs.FileSystem | None = None,
        history_files: Files | None = None,
        num_threads: int | None = None,
    ) -> None:
        one_of("remainder", remainder, ("pad", "drop", "error"))
        hosts, columns = whole_number("num_hosts", num_hosts), columns_in(order_by)
        self.host_index = whole_number("host_index", host_index, minimum=0, maximum=hosts - 1)
        size = whole_number("per_host_batch_size", per_host_batch_size, maximum=MAX_BATCH_SIZE)
        window = whole_number("shuffle_buffer_size", shuffle_buffer_size, minimum=0)
        seed = whole_number("seed", seed, minimum=0, maximum=MAX_SEED)
        if not isinstance(shuffle, bool | np.bool_ | None):
            raise SpecError(
                f"shuffle must be True or False, not {shuffle!r:.40}. A number of rows goes in "
                "shuffle_buffer_size."
            )
        shuffle = bool(columns if shuffle is None else shuffle)
        self.settings = ReadSettings(
            hosts, size, remainder, shuffle, round_up(window, size), columns
        )
        self._first_seed = self.seed = seed * bool(window or shuffle)
        open_corpus = partial(Corpus, as_config(config), files, filesystem, num_threads)
        open_corpus = partial(open_corpus, history_files=history_files, mixes=shuffle)
        self.joint = JointCounting(agree, self.host_index, hosts) if agree and hosts > 1 else None
        self.corpus = self.joint.listed(open_corpus) if self.joint else open_corpus()
        self._whole = Schedule(self.corpus, self.settings, self.corpus.files)
        self.schedule = self._ready(self._whole) if state is None else self._rest_of(state)

    def resumed(self, state: Mapping[str, Any]) -> "Epoch":
        """Returns the same pass from a state on."""
        other = copy.copy(self)
        other.schedule = self._rest_of(state)
        return other

    def whole(self) -> "Epoch":
        """Returns the same pass from its start."""
        other = copy.copy(self)
        other.schedule = self._whole
        return other

    def numbered(self, epoch: int) -> "Epoch":
        """Returns the same rows as a feed's epoch, whose seed is so much higher."""
        other, settings = copy.copy(self), self.settings
        other.seed = (self._first_seed + epoch) % (MAX_SEED + 1)
        other.seed *= bool(settings.window or settings.shuffle)
        return other

    def prepare_whole(self) -> None:
        """Does what reading `whole` needs all hosts for."""
        self._ready(self._whole)

    def _rest_of(self, state: Mapping[str, Any]) -> Schedule:
        resume = partial(stored.resumed, state, self.corpus, self.settings, self._first_seed)
        schedule, entries = self.joint.together(resume) if self.joint else resume()
        self._ready(schedule)
        if schedule.needs_count:
            schedule.count()
        check_counts(entries, [part.corpus for part in schedule.parts])
        if self.settings.shuffle and state["version"] >= 4:
            begun = (part for one in schedule.periods if one.history for part in one.parts)
            check_seek_points(entries, [x.corpus for x in begun if x.layout.old_cuts != IN_BUCKET])
        return schedule

    def _ready(self, schedule: Schedule) -> Schedule:
        if self.joint:
            self.joint.count(self.corpus, (part.corpus for part in schedule.parts))
        if self.settings.remainder == "error":
            schedule.check_divides()
        return schedule

    @property
    def first_step(self) -> int:
        return self.schedule.first_step

    @property
    def num_steps(self) -> int:
        return self.schedule.first_steps[-1]

    def state_at(self, step: int) -> dict[str, Any]:
        return stored.state_at(self.schedule, step, self.seed)

    def steps_from(self, step: int, pool: Executor, *, for_kernel: bool = False) -> Iterator[Step]:
        """Yields the steps from this one on, and has `pool` read their rows ahead."""
        schedule, settings = self.schedule, self.settings
        reader = StepReader(self.corpus, pool, settings.batch_size, for_kernel)
        read = partial(reader.steps, seed=self.seed, mixes_files=settings.shuffle)
        if schedule.needs_count:
            schedule.check_has_steps()
            for runs, count in schedule.runs_from(step, self.host_index):
                # Other hosts may have one row more, and so a step for which this one has none.
                yield from islice(chain(read(runs), repeat(Step(self.corpus.config))), count)
            return
        for one in read(schedule.uncounted_runs_from(step)):
            if one.size == settings.batch_size or settings.remainder != "drop":
                step += 1
                yield one
        if not step:
            schedule.check_has_steps()

    def batches_from(self, step: int) -> Generator[ReadBatch, None, None]:
        config, threads = self.corpus.config, self.corpus.num_threads

        def batch_of(step: Step) -> ReadBatch:
            rows = step.rows()
            return ReadBatch(rows.batch(config, self.settings.batch_size), rows.errors())

        with thread_pool(threads) as pool:
            yield from map_ahead(pool, batch_of, self.steps_from(step, pool), threads)
