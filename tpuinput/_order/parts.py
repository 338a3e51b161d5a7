"""The fixed order of some files' rows, which a state's positions refer to.

The slice that first reads the files decides it: the rows of its first host in that host's order,
then those of its second, and so on. Any later slice reads ranges of the same order. Stored states
rely on this, so a change needs a new state version.
"""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from tpuinput._batch.id_batch import Array
from tpuinput._config.model import is_prepared_log
from tpuinput._order import shuffle
from tpuinput._order.corpus import Corpus
from tpuinput._order.remaining import UNCOUNTED, host_bounds
from tpuinput._order.workers import thread_pool
from tpuinput._sources.arrow import ArrowSource
from tpuinput._sources.blocks import SEEK_POINT_ROWS

IN_BUCKET, ON_DISK = 1, 2  # For `PartLayout.old_cuts`. States store these numbers.
_FEW_PLACES = shuffle.LANES // 2


@dataclass(frozen=True)
class ReadSettings:
    """The arguments of `read` that decide the order, but for the seed."""

    num_hosts: int
    batch_size: int
    remainder: str
    shuffle: bool
    window: int  # As it was asked for, in whole batches.
    order_by: tuple[str, ...]

    @property
    def step_rows(self) -> int:
        return self.num_hosts * self.batch_size

    def rows_to_read(self, rows: int) -> int:
        return rows - rows % self.step_rows * (self.remainder == "drop")


class PartLayout(NamedTuple):
    hosts: int
    window: int  # The rows that are shuffled together, or 0.
    dropped: int  # The rows after the last host's, which `remainder="drop"` left over.
    # For a shuffle that began before version 4: where the files were, which set Arrow's cuts.
    old_cuts: int = 0

    def before_version_4(self, corpus: Corpus, settings: ReadSettings) -> "PartLayout":
        """Returns it as it was meant by an earlier state, whose files we take not to have moved."""
        is_remote = any(file.pin and not file.is_local for file in corpus.files)
        return self._replace(old_cuts=settings.shuffle * (IN_BUCKET if is_remote else ON_DISK))


class Run(NamedTuple):
    """Positions `start` up to `stop` among the rows that a part's first slice gave to `host`."""

    part: "Part"
    host: int
    host_start: int  # Where that host's rows start and stop among the part's, before any mixing.
    host_stop: int
    start: int
    stop: int

    def lanes(self, seed: int) -> list[list[shuffle.Span]]:
        return shuffle.assign_lanes(self.part.spans, seed, self.host_start, self.host_stop)


class Part:
    """Files of one period that joined an epoch together. A state may give their layout."""

    def __init__(
        self, corpus: Corpus, settings: ReadSettings, layout: PartLayout | None = None
    ) -> None:
        self.corpus, self._settings, self._stored = corpus, settings, layout

    @cached_property
    def layout(self) -> PartLayout:
        if self._stored:
            return self._stored
        settings, window, dropped = self._settings, self._settings.window, 0
        if settings.shuffle and not window:
            window = shuffle.window_rows(self.corpus.row_bytes, settings.batch_size)
        if settings.shuffle or (window and settings.num_hosts > 1):
            rows = self.corpus.count_all()
            dropped = rows - settings.rows_to_read(rows)
        return PartLayout(settings.num_hosts if window else 1, window, dropped)

    def runs(self, start: int, stop: int) -> Iterator[Run]:
        """Yields the rows at these positions."""
        hosts, _, dropped, _ = self.layout
        bounds = [0, UNCOUNTED]
        if self._settings.shuffle or hosts > 1:
            rows = self.corpus.count_all()
            bounds = [*host_bounds(rows - dropped, hosts).tolist(), rows]
        for host in range(int(np.searchsorted(bounds, start, side="right")) - 1, len(bounds) - 1):
            first, last = bounds[host : host + 2]
            if first >= stop:
                return
            if first < last:
                yield Run(self, host, first, last, max(start - first, 0), min(stop, last) - first)

    @cached_property
    def spans(self) -> Array:
        """The pieces that `shuffle=True` mixes."""
        indexes = self.corpus.indexes()
        counts, starts = [one.rows for one in indexes], [one.seek_points[:, 0] for one in indexes]
        if self.layout.old_cuts:
            starts = self._before_version_4(starts)
        if is_prepared_log(self.corpus.given_config):
            # Each span has to read its shard's whole store, and is in random order already.
            return shuffle.cut(counts, starts, self.layout.hosts, UNCOUNTED)
        spans = shuffle.cut(counts, starts, self.layout.hosts)
        self._warn_of_few_places(spans, sum(counts))
        return spans

    def _before_version_4(self, starts: list[Array]) -> list[Array]:
        corpus = self.corpus
        have_moved = all(file.is_local for file in corpus.files)

        def of_file(number: int) -> Array:
            if not isinstance(source := corpus.source(number), ArrowSource):
                return starts[number]
            is_meant = have_moved or not corpus.files[number].is_local
            if is_meant and self.layout.old_cuts == IN_BUCKET:
                return source.batch_starts(corpus.most_seek_points)
            return source.entries(corpus.most_seek_points)

        with thread_pool(corpus.files_at_once) as pool:
            return list(pool.map(of_file, range(len(starts))))

    def _warn_of_few_places(self, spans: Array, rows: int) -> None:
        hosts, window, *_ = self.layout
        places, sizes = shuffle.places(spans, hosts), spans[:, 2] - spans[:, 1]
        is_one_window = hosts == 1 and rows <= window
        is_tiny = sizes.max() <= max(self._settings.batch_size, SEEK_POINT_ROWS)  # Nothing helps.
        if places < _FEW_PLACES and not is_one_window and not is_tiny:
            _warn_once(
                f"shuffle=True can draw a batch from only about {places:.0f} of {shuffle.LANES} "
                "places in the data, so sorted data will be mixed poorly. The cause is that "
                f"{self.corpus.files[spans[sizes.argmax(), 0]].name} has {sizes.max()} rows with "
                "no seek point among them. Write files, row groups or record batches of at most "
                f"{max(rows // shuffle.LANES // hosts, 1)} rows, or store text (as UTF-8) and "
                "TFRecord uncompressed."
            )


@cache  # Each epoch makes a new reader, and frameworks reset Python's own record of warnings.
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)
