"""Which rows one host reads in one pass over the files, and in what order."""

import copy
import hashlib
import sys
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures import Executor
from functools import cache, partial
from typing import Any

import numpy as np
from pyarrow import fs

from tpuinput._batch.id_batch import Array
from tpuinput._config.loading import as_config
from tpuinput._config.model import Config, sources_of
from tpuinput._order import shuffle as layout
from tpuinput._order.corpus import Corpus
from tpuinput._order.sharing import raise_on_all_hosts, share_indexes
from tpuinput._order.steps import Step, StepReader
from tpuinput._order.workers import map_ahead, thread_pool
from tpuinput._pack.minibatches import Agree
from tpuinput._sources.blocks import SEEK_POINT_ROWS
from tpuinput._spec.checks import check_divides, one_of, round_up, whole_number
from tpuinput._spec.errors import Error, ShapeError, SpecError
from tpuinput._storage.documents import Files, PathLike, check_version

STATE_VERSION = 2  # Only `shuffle=True` needs it. Other states stay of version 1.
MAX_SEED = 2**63 - 1
_FEW_PLACES = layout.LANES // 2
MAX_BATCH_SIZE = 2**24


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
        shuffle: bool = False,
        shuffle_buffer_size: int = 0,
        seed: int = 0,
        agree: Agree | None = None,
        filesystem: fs.FileSystem | None = None,
        num_threads: int | None = None,
    ) -> None:
        one_of("remainder", remainder, ("pad", "drop", "error"))
        self.remainder, self.num_hosts = remainder, whole_number("num_hosts", num_hosts)
        last = self.num_hosts - 1
        self.host_index = whole_number("host_index", host_index, minimum=0, maximum=last)
        size = whole_number("per_host_batch_size", per_host_batch_size, maximum=MAX_BATCH_SIZE)
        window = whole_number("shuffle_buffer_size", shuffle_buffer_size, minimum=0)
        seed = whole_number("seed", seed, minimum=0, maximum=MAX_SEED)
        if not isinstance(shuffle, bool | np.bool_):
            raise SpecError(
                f"shuffle must be True or False, not {shuffle!r:.40}. A number of rows goes in "
                "shuffle_buffer_size."
            )
        self.batch_size, self.shuffle, self._window = size, bool(shuffle), round_up(window, size)
        self.seed = seed * bool(window or shuffle)
        open_corpus = partial(Corpus, as_config(config), files, filesystem, num_threads)
        if agree is not None and last:
            self.corpus = self._counted_together(agree, open_corpus)
        else:
            self.corpus = open_corpus()
        if remainder == "error":
            step, way_out = size * self.num_hosts, 'Or set remainder="pad" or "drop".'
            check_divides("The number of rows", self.num_rows, step, f"steps of {step}", way_out)

    def _counted_together(self, agree: Agree, open_corpus: Callable[[], Corpus]) -> Corpus:
        """Counts this host's share of the files, and learns the rest from the other hosts."""
        failure = None
        try:
            corpus = open_corpus()
            share = range(self.host_index, len(corpus.files), self.num_hosts)
            corpus.indexes(share)
        except Error as error:
            failure = error
        raise_on_all_hosts(agree, self.host_index, failure, "read a file")
        share_indexes(corpus, agree, share, with_seek_points=self.shuffle)
        return corpus

    def later(self, epochs: int) -> "Epoch":
        """Returns the same pass, with a seed that is `epochs` higher."""
        other = copy.copy(self)
        other.seed = (self.seed + epochs) % (MAX_SEED + 1) * bool(self._window or self.shuffle)
        return other

    @property
    def window(self) -> int:
        """The rows that are shuffled together, or 0."""
        if self._window or not self.shuffle:
            return self._window
        return layout.window_rows(self.corpus.row_bytes, self.batch_size)

    @property
    def num_rows(self) -> int:
        return self.corpus.count_all()

    @property
    def num_steps(self) -> int:
        steps, rest = divmod(self.num_rows, self.batch_size * self.num_hosts)
        return steps + (rest > 0 and self.remainder == "pad")

    def state_at(self, step: int) -> dict[str, Any]:
        step = _count("step", step)
        seeks = self.num_hosts > 1 or self.shuffle
        first = 0 if seeks else step * self.batch_size  # Its whole window must be read to make it.
        file, row = self.corpus.nearest_file(first - first % (self._window or 1))
        position = {"step": step, "file_index": file, "rows_before_file": row}
        head = {"version": STATE_VERSION, "shuffle": True} if self.shuffle else {"version": 1}
        files = {"files": self.corpus.fingerprint}
        files |= {"vocabularies": self._vocabularies} if self._vocabularies else {}
        return {**head, **position, **self._settings, **files}

    @property
    def _vocabularies(self) -> str:
        tables = {one.spec.table for one in sources_of(self.corpus.config) if one.vocabulary}
        digests = "".join(sorted(f"{one.name}\0{one.vocabulary_digest}" for one in tables))
        return digests and hashlib.sha256(digests.encode()).hexdigest()[:32]

    def step_of(self, state: Mapping[str, Any]) -> int:
        """Checks that a state is of this epoch, and returns its step."""
        if not isinstance(state, Mapping):
            raise SpecError(f"state must be the dict from get_state, not {state!r:.60}.")
        check_version("reader state", state.get("version"), STATE_VERSION)
        state = {"shuffle": False, **state}
        for key, value in {"shuffle": self.shuffle, **self._settings}.items():
            if state.get(key) != value:
                raise SpecError(
                    f"The state was saved with {key}={state.get(key)!r:.40}, and this reader has "
                    f"{value!r}. Pass the same, or start the epoch again."
                )
        if state.get("files") != self.corpus.fingerprint:
            raise SpecError(
                "The files have changed since the state was saved: in number, order, name, size "
                "or content. Pass the same files, or start the epoch again."
            )
        if state.get("vocabularies", "") != self._vocabularies:
            raise SpecError(
                "A vocabulary has changed since the state was saved, so the ids would differ. Put "
                "it back, or start the epoch again."
            )
        step, row = (_count(key, state.get(key)) for key in ("step", "rows_before_file"))
        last = len(self.corpus.files) - 1
        file = whole_number("file_index", state.get("file_index"), minimum=0, maximum=last)
        self.corpus.first_rows.setdefault(file, row)
        return step

    @property
    def _settings(self) -> dict[str, int | str]:
        return {
            "per_host_batch_size": self.batch_size,
            "num_hosts": self.num_hosts,
            "remainder": self.remainder,
            "shuffle_buffer_size": self.window,
            "seed": self.seed,
        }

    def host_rows(self) -> tuple[int, int]:
        """Returns where this host's run of rows starts and stops."""
        rows = self.num_rows
        if self.remainder == "drop":
            rows = self.num_steps * self.batch_size * self.num_hosts
        self._require_steps(self.num_steps)
        host, hosts = self.host_index, self.num_hosts
        return -(-rows * host // hosts), -(-rows * (host + 1) // hosts)

    def _require_steps(self, steps: int) -> None:
        if not steps and not self.num_rows:
            raise self.corpus.empty()
        if not steps:
            raise ShapeError(
                f"The files have {self.num_rows} rows, fewer than the "
                f'{self.batch_size * self.num_hosts} of one step, so remainder="drop" leaves '
                'nothing. Use a smaller batch, or remainder="pad".'
            )

    def lanes(self) -> list[list[layout.Span]]:
        """Returns this host's rows under `shuffle=True`."""
        indexes, (start, stop) = self.corpus.indexes(), self.host_rows()
        counts, starts = [one.rows for one in indexes], [one.seek_points[:, 0] for one in indexes]
        spans = layout.cut(counts, starts, self.num_hosts)
        self._warn_of_few_places(spans)
        return layout.assign_lanes(spans, self.seed, start, stop)

    def _warn_of_few_places(self, spans: Array) -> None:
        places, sizes = layout.places(spans, self.num_hosts), spans[:, 2] - spans[:, 1]
        is_one_window = self.num_hosts == 1 and self.num_rows <= self.window
        is_tiny = sizes.max() <= max(self.batch_size, SEEK_POINT_ROWS)  # No format would help.
        if places < _FEW_PLACES and not is_one_window and not is_tiny:
            most = max(self.num_rows // (layout.LANES * self.num_hosts), 1)
            _warn_once(
                f"shuffle=True can draw a batch from only about {places:.0f} of {layout.LANES} "
                f"places in the data, since {self.corpus.files[spans[sizes.argmax(), 0]].name} "
                f"has {sizes.max()} rows that can only be read from their start. Write files, "
                f"row groups or record batches of at most {most} rows; or store text (as UTF-8) "
                "and TFRecord uncompressed."
            )

    def steps_from(self, step: int, pool: Executor, *, for_kernel: bool = False) -> Iterator[Step]:
        """Yields the steps from this one on, and has `pool` read their rows ahead."""
        size = self.batch_size
        reader, done = StepReader(self.corpus, pool, size, for_kernel), step * size
        start, stop = self.host_rows() if self.num_hosts > 1 else (0, sys.maxsize)
        if self.shuffle:
            salt = layout.salt_of(self.seed, self.host_index)
            steps = reader.shuffled(self.lanes(), done, self.window, salt)
        elif self.window:
            seeds = [self.seed, self.host_index]
            steps = reader.in_windows(start, stop, done, self.window, seeds)
        else:
            steps = reader.in_order(start + done, stop)
        for one in steps:
            if one.size == size or self.remainder != "drop":
                step += 1
                yield one
        self._require_steps(step or self.num_steps)
        if self.num_hosts > 1 and step < self.num_steps:  # Other hosts have one row more.
            yield Step(self.corpus.config, [], 0)

    def batches_from(self, step: int) -> Generator[dict[str, Any], None, None]:
        config, threads = self.corpus.config, self.corpus.num_threads

        def batch_of(step: Step) -> dict[str, Any]:
            return step.rows().batch(config, self.batch_size)

        with thread_pool(threads) as pool:
            yield from map_ahead(pool, batch_of, self.steps_from(step, pool), threads)


@cache  # Each epoch makes a new reader, and frameworks reset Python's own record of warnings.
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)


def _count(name: str, value: Any) -> int:
    return whole_number(name, value, minimum=0, maximum=2**53)
