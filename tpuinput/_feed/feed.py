"""`feed`: files to shuffled, packed batches, over epochs."""

import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Executor, Future
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any, NamedTuple

from tpuinput._config.loading import as_config
from tpuinput._config.model import Config, check_plan_of
from tpuinput._feed.background import Background, InSpan
from tpuinput._feed.packing import Packer, Prepared, TraceSpan, Where
from tpuinput._feed.stats import FeedStats, StatsRecorder
from tpuinput._order.workers import after_fork, in_growing_lists
from tpuinput._pack.minibatches import Agree
from tpuinput._plan.plan import Plan
from tpuinput._spec.checks import whole_number
from tpuinput._spec.errors import SpecError
from tpuinput._storage.documents import Files, PathLike, check_version

if TYPE_CHECKING:  # Arrow comes with these modules, and `import tpuinput` must not load it.
    from pyarrow import fs

    from tpuinput._order.epoch import Epoch
    from tpuinput._order.steps.segments import Step

STATE_VERSION = 1  # The reader's state in it has a version of its own.
_MAX_EPOCHS = 2**53
_SPARE_TASKS = 2  # Ready beyond one for each thread.


def feed(
    config: Config | PathLike,
    files: Files,
    plan: Plan,
    *,
    host_index: int = 0,
    shuffle: bool = True,
    seed: int = 0,
    epochs: int | None = 1,
    remainder: str = "pad",
    agree: Agree | None = None,
    num_threads: int | None = None,
    shuffle_buffer_size: int = 0,
    filesystem: "fs.FileSystem | None" = None,
    history_files: Files | None = None,
    where: Where | None = None,
    order_by: str | Sequence[str] | None = None,
    state: Mapping[str, Any] | None = None,
) -> "Feed":
    """Reads, shuffles and packs this host's batches on background threads, over several epochs.

    Use it in a training loop of your own, so that the next batch is ready when a step ends.

    A batch has the keys that `read` gives. If the plan has SparseCores, `"packed"` holds the result
    of `pack` in place of `"features"`. Sequence features have `"lengths"` either way.

    Besides the shuffle buffer, a feed holds one batch for each thread, and two more. Small batches
    from Arrow, Parquet or a table are packed in groups of up to 8 batches and 64 MiB, and the feed
    then holds that many groups.

    Args:
        config: A config from `load_config`, or its path.
        files: A path, glob, folder, URI or table in memory, or a list of them. Every host must get
            the same files.
        plan: A plan from `config.plan()`. It sets the batch size and the number of hosts. With
            SparseCores it needs limits, from `profile`, `fit_limits` or `load_limits`.
        host_index: This host's number, from 0.
        shuffle: Whether to mix the rows of all files. False keeps their order.
        seed: Decides the shuffle, and must be the same on every host. Epoch `e`, from 0, has the
            rows that `read` gives with the seed `seed + e`.
        epochs: The number of passes over the files, or None to repeat forever.
        remainder: What to do with rows that do not fill an epoch's last step: `"pad"` the step,
            `"drop"` the rows, or raise an `"error"`.
        agree: A function that returns the element-wise maximum of an array over all hosts, such as
            `tpuinput.jax.agree` or `tpuinput.tf.agree(strategy)`. With it, the hosts check that
            they listed the same files, and share the counting of rows. An error on one host is
            raised on all at the same step, and `max_bad_rows` applies to all hosts together. On
            several hosts, `on_overflow="split"` needs it. All hosts must call `feed`, and take each
            batch, together. It runs on the consumer's thread: once a step, once or twice more with
            `"split"`, and once more in a step that skips a bad row.
        num_threads: The number of threads that read and pack. The default is one for each CPU, up
            to 64. The batches do not depend on it.
        shuffle_buffer_size: The number of rows that this host shuffles at a time. With `shuffle`, 0
            means 65,536 rows, or fewer if they would pass 128 MiB.
        filesystem: A `pyarrow.fs.FileSystem` that holds the files, for settings that a URI lacks.
        history_files: For a raw log with histories: more files whose events enter the histories,
            but which give no rows.
        where: A function that chooses rows, for example to keep a held-out share out of training.
            It gets each batch as `read` would yield it, on one of the feed's threads, and returns a
            bool for each row. A row that gets False keeps its position, is False in `"mask"`, has 0
            in `"lengths"`, and is not packed.
        order_by: A partition column such as `"day"`, or a list of them, whose values are read in
            order in each epoch. See `read`.
        state: A state from `Feed.get_state` to resume from. See `Feed.set_state`.

    Returns:
        A `Feed`, which is an iterator of batches and a context manager.

    Raises:
        SpecError: An argument is wrong, the plan is for other features, or `state` does not fit.
        BatchError: A row or a file cannot be read. A bad row raises its error, with file and line,
            at the step that holds it, after all earlier steps have arrived. Calling `next` again
            retries that step. `read` lists the file errors that can arrive sooner.
        CapacityError: A batch exceeds the plan's limits, under `on_overflow="error"`.

    Example:
        >>> import pyarrow, tpuinput
        >>> rows = pyarrow.table(dict(userId=range(20), movieId=range(20), rating=[4] * 20))
        >>> config = tpuinput.load_config("configs/movielens.toml")
        >>> plan = tpuinput.profile(config, rows, config.plan(global_batch_size=16)).plan
        >>> with tpuinput.feed(config, rows, plan, epochs=2) as batches:
        ...     [int(batch["mask"].sum()) for batch in batches]
        [16, 4, 16, 4]
    """
    from tpuinput._order.epoch import Epoch

    config = as_config(config)
    check_plan_of(config, plan)
    agree = agree if plan.topology.num_hosts > 1 else None
    packer = Packer(plan, agree, where)
    epochs = _MAX_EPOCHS if epochs is None else whole_number("epochs", epochs, maximum=_MAX_EPOCHS)
    number, reader = (0, None) if state is None else _fields_of(state)
    first = Epoch(
        config,
        files,
        per_host_batch_size=plan.per_host_batch_size,
        host_index=host_index,
        num_hosts=plan.topology.num_hosts,
        remainder=remainder,
        shuffle=shuffle,
        shuffle_buffer_size=shuffle_buffer_size,
        seed=seed,
        order_by=order_by,
        state=reader,
        agree=agree,
        filesystem=filesystem,
        history_files=history_files,
        num_threads=num_threads,
    )
    return Feed(first, number, epochs, packer, StatsRecorder(plan), agree)


def feed_state(epoch: int, reader: Mapping[str, Any]) -> dict[str, Any]:
    return {"version": STATE_VERSION, "epoch": epoch, "reader": reader}


def _fields_of(state: Mapping[str, Any]) -> tuple[int, Mapping[str, Any]]:
    """Returns a state's epoch, and the state of its reader with the feed's seed."""
    from tpuinput._order.epoch import MAX_SEED
    from tpuinput._order.state.stored import is_seeded

    if isinstance(state, Mapping) and "step" in state:
        raise SpecError("This is the state of a reader. Give it to `read`, or pass a feed's.")
    if not isinstance(state, Mapping) or not isinstance(state.get("reader"), Mapping):
        raise SpecError(f"state must be the dict from a feed's get_state, not {state!r:.60}.")
    check_version("feed state", state.get("version"), STATE_VERSION)
    epoch = whole_number("epoch", state.get("epoch"), minimum=0, maximum=_MAX_EPOCHS)
    reader = state["reader"]
    # From version 3 on, the reader's state has the epoch's own seed, and so serves `read` too.
    has_epochs_seed = is_seeded(reader) and reader.get("version") not in (1, 2)
    if has_epochs_seed and isinstance(reader.get("seed"), int):
        reader = {**reader, "seed": (reader["seed"] - epoch) % (MAX_SEED + 1)}
    return epoch, reader


class _Position(NamedTuple):
    number: int  # Of the epoch, from 0.
    epoch: "Epoch"
    step: int  # The batches of that epoch that have been taken.


_Result = tuple[_Position, Prepared]  # With the position after it.


class Feed(Iterator[dict[str, Any]], AbstractContextManager["Feed"]):
    """An iterator over one host's packed batches. `feed` creates it.

    Its threads start with the first batch. They end when the feed is exhausted, closed or garbage
    collected, and a `with` block closes it. Threads may share a feed, and each batch goes to one of
    them. In a forked process, the feed continues from the same step, independently of the parent.

    Example:
        >>> import pyarrow, tpuinput
        >>> rows = pyarrow.table(dict(userId=range(20), movieId=range(20), rating=[4] * 20))
        >>> config = tpuinput.load_config("configs/movielens.toml")
        >>> plan = tpuinput.profile(config, rows, config.plan(global_batch_size=16)).plan
        >>> with tpuinput.feed(config, rows, plan) as batches:
        ...     sorted(next(batches))
        ['dense', 'label', 'mask', 'packed']
    """

    def __init__(
        self,
        first: "Epoch",
        number: int,
        epochs: int,
        packer: Packer,
        tally: StatsRecorder,
        agree: Agree | None,
    ) -> None:
        from tpuinput._feed.skipped import SkippedRows

        self._first, self._epochs, self._packer = first, epochs, packer
        self._tally, self._agree, self._skipped = tally, agree, SkippedRows(first, agree)
        self._position, self._closed, self._ended = self._start_of(first, number), False, False
        self._running: Background[_Result] | None = None
        self._lock = threading.Lock()
        after_fork(self, Feed._restart)

    @property
    def stats(self) -> FeedStats:
        """The `FeedStats` so far: rows, waiting time, dropped ids, bad rows and use of limits."""
        bad = self._skipped.bad
        return replace(self._tally.stats, bad_rows=bad.count, bad_row_errors=bad.errors)

    def __next__(self) -> dict[str, Any]:
        asked = time.perf_counter()
        with self._lock:
            if self._ended:  # Asking again must not call `agree`, as the other hosts may not.
                raise StopIteration
            try:
                position, prepared = self._take()
            except Exception as error:
                self._ended = isinstance(error, StopIteration)
                self._stop()  # A retry starts new threads, so it survives a transient fault.
                raise
            self._position = position
            packed = prepared.batch.get("packed")
            self._tally.add(prepared.rows, packed, asked, time.perf_counter())
            return prepared.batch

    def get_state(self) -> dict[str, Any]:
        """Returns the epoch and its remaining rows, as a small dict that JSON can store.

        The state counts the batches that were taken, and not those prepared ahead. It is the same
        on every host. `Reader.get_state` gives its size.

        Returns:
            The state, for `set_state` or `feed(state=...)`.

        Example:
            >>> import pyarrow, tpuinput
            >>> rows = pyarrow.table(dict(userId=range(20), movieId=range(20), rating=[4] * 20))
            >>> config = tpuinput.load_config("configs/movielens.toml")
            >>> plan = tpuinput.profile(config, rows, config.plan(global_batch_size=16)).plan
            >>> batches = tpuinput.feed(config, rows, plan, epochs=None)
            >>> taken = [next(batches) for _ in range(3)]
            >>> batches.get_state()["epoch"]
            1
        """
        number, epoch, step = self._position
        return feed_state(number, epoch.state_at(step))

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Resumes from a state, so that each remaining row of its epoch is read exactly once.

        The slice, the batch size, the limits, the threads and `epochs` may differ from those of
        the saved run. New files join the state's epoch and all later ones. `Reader.set_state`
        lists what else may change. With `agree`, all hosts must call this together.

        Args:
            state: A state from `get_state`, on any host.

        Raises:
            SpecError: A file has changed or is gone, or the state is for another `shuffle`, `seed`
                or `order_by`.

        Example:
            >>> import pyarrow, tpuinput
            >>> rows = pyarrow.table(dict(userId=range(20), movieId=range(20), rating=[4] * 20))
            >>> config = tpuinput.load_config("configs/movielens.toml")
            >>> plan = tpuinput.profile(config, rows, config.plan(global_batch_size=16)).plan
            >>> first, second = (tpuinput.feed(config, rows, plan) for _ in range(2))
            >>> batch = next(first)
            >>> second.set_state(first.get_state())
            >>> [int(batch["mask"].sum()) for batch in second]
            [4]
        """
        number, reader = _fields_of(state)
        position = self._start_of(self._first.resumed(reader), number)
        with self._lock:
            self._stop()
            self._position, self._ended = position, False

    def close(self) -> None:
        """Stops the threads and frees the batches that were prepared ahead.

        `get_state` and `stats` still work afterwards, but `next` raises `SpecError`.

        Example:
            >>> import pyarrow, tpuinput
            >>> rows = pyarrow.table(dict(userId=range(20), movieId=range(20), rating=[4] * 20))
            >>> config = tpuinput.load_config("configs/movielens.toml")
            >>> plan = tpuinput.profile(config, rows, config.plan(global_batch_size=16)).plan
            >>> batches = tpuinput.feed(config, rows, plan, epochs=None)
            >>> batch = next(batches)
            >>> batches.close()
            >>> batches.stats.rows
            16
        """
        self._closed = True
        self._stop()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start_of(self, epoch: "Epoch", number: int) -> _Position:
        if number + 1 < self._epochs:
            epoch.prepare_whole()
        return _Position(number, epoch.numbered(number), epoch.first_step)

    def _take(self) -> _Result:
        from tpuinput._order.sharing import raise_on_all_hosts

        background, result, failure = self._start(), None, None
        try:
            result = background.peek()
        except Exception as error:
            failure = error
        if self._closed and (result is None or isinstance(failure, CancelledError)):
            raise _closed()
        skips = bool(result and result[1].errors)
        if self._agree:
            host = self._first.host_index
            skips = raise_on_all_hosts(self._agree, host, failure, "make this step", skips)
        if failure or result is None:
            raise failure or StopIteration
        position, prepared = result
        prepared = self._packer.finish(prepared, self._first.corpus.num_threads)
        if skips:
            self._skipped.add(position.epoch, prepared.errors)
        background.advance()
        return position, prepared

    def _start(self) -> Background[_Result]:
        if self._closed:
            raise _closed()
        if (running := self._running) is None:
            if (schedule := self._position.epoch.schedule).needs_count:
                schedule.count()  # It can take long, and here Ctrl-C can stop it.
            # The threads must not refer to the feed, or dropping it would not end them.
            steps = partial(_submit_steps, self._epochs, self._packer, self._position)
            threads = self._first.corpus.num_threads
            running = self._running = Background(self, steps, threads, threads + _SPARE_TASKS)
        return running

    def _stop(self) -> None:
        running, self._running = self._running, None
        if running:
            running.stop()

    def _restart(self) -> object:
        inherited, self._running, self._lock = self._running, None, threading.Lock()
        return inherited


class Rounds:
    """Takes a feed's batches again and again, as Keras takes a dataset once for each epoch.

    Attributes:
        epoch: The feed's first.
        agree: The feed's, or None on one host.
        is_endless: Whether the feed has no last epoch.
        is_shuffled: Whether its rows are in another order than the files'.
        is_resumed: Whether a state made it start inside an epoch.
    """

    # ruff: disable[SLF001]
    def __init__(self, source: Feed) -> None:
        self._source, self.epoch, self.agree = source, source._first.whole(), source._agree
        self.plan, self.is_endless = source._tally.plan, source._epochs == _MAX_EPOCHS
        self.is_shuffled = bool(self.epoch.settings.shuffle or self.epoch.settings.window)
        self.is_resumed = source._position.epoch.schedule is not self.epoch.schedule

    def count_steps(self) -> int | None:
        """Returns the steps of one round, or None if it has no end."""
        return None if self.is_endless else self.epoch.num_steps * self._source._epochs

    def numbered(self, number: int) -> Feed:
        """Returns the epochs that follow so many rounds. They count in the feed's own stats."""
        source, first = self._source, number * self._source._epochs
        last = first + source._epochs
        feed = Feed(self.epoch, first, last, source._packer, source._tally, self.agree)
        feed._skipped = source._skipped
        return feed

    def first_batch(self) -> dict[str, Any]:
        """Returns a batch without taking it."""
        stats = StatsRecorder(self.plan)
        with Feed(self.epoch, 0, 1, self._source._packer, stats, self.agree) as feed:
            return next(feed)

    # ruff: enable[SLF001]


def name_work(source: Feed, span: TraceSpan) -> None:
    """Has the feed's threads do each task inside `span(name)`, for a profiler."""
    source._packer.span = span  # noqa: SLF001


def _closed() -> SpecError:
    return SpecError("This feed is closed. Make another, and give it this one's state.")


def _submit_steps(
    epochs: int, packer: Packer, start: _Position, pool: Executor
) -> Iterator[Future[list[_Result | Exception]]]:
    reading = InSpan(pool, partial(packer.span, "tpuinput.read"))
    number, epoch, first = start
    together = packer.steps_in_a_task(epoch.corpus.config)
    _reserved = packer.reserve(together * (epoch.corpus.num_threads + _SPARE_TASKS))

    def most(one: tuple[_Position, "Step"]) -> int:
        return together if one[1].is_columnar else 1  # Beside other parsing it would gain nothing.

    while number < epochs:
        steps = epoch.steps_from(first, reading, for_kernel=packer.packs)
        positions = map(partial(_Position, number, epoch), count(first + 1))
        for some in in_growing_lists(zip(positions, steps, strict=False), most):
            yield pool.submit(_prepare, packer, some)
        number, epoch, first = number + 1, epoch.whole().numbered(number + 1), 0


def _prepare(packer: Packer, steps: list[tuple[_Position, "Step"]]) -> list[_Result | Exception]:
    """An error takes the place of its own step, and of no other."""
    try:
        prepared = packer.prepare([step for _, step in steps])
    except Exception as error:
        if not steps[1:]:
            return [error]
    else:
        return [(position, one) for (position, _), one in zip(steps, prepared, strict=True)]
    return [result for one in steps for result in _prepare(packer, [one])]
