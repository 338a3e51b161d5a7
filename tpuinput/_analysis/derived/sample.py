"""Looks at the start of a few files for joins, times and `where` values that are probably wrong.

Each finding is advice and not an error, since correct data can look the same: a day with no holiday
matches no row of a table of holidays, times may count from the start of a log, and an event may be
rare. A history in which no row at all is an event is refused where its events are grouped.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress

import numpy as np

from tpuinput._analysis.derived.filters import where_advice
from tpuinput._analysis.derived.matches import JoinTally
from tpuinput._config.columns import used_joins
from tpuinput._config.model import Config, histories_of, is_raw_log, sources_of
from tpuinput._order.corpus import Corpus
from tpuinput._parse.chunks import Chunk
from tpuinput._parse.columns import is_present
from tpuinput._parse.derived.times import DAY, seconds_in
from tpuinput._parse.joins.joined import chunk_of
from tpuinput._sources.blocks import NO_SEEK_POINTS
from tpuinput._spec.errors import BatchError

_FILES, _ROWS = 8, 8192
_ROWS_FOR_WHERE = 2**17  # Of each file, at most. A listed value may be rare.


def doubts_about(corpus: Corpus) -> list[str]:
    """Returns `value_advice`, and a message for each join that often finds no match."""
    return sampled_joins(corpus).advice("a sample's rows") + value_advice(corpus)


def sampled_joins(corpus: Corpus) -> JoinTally:
    config = (corpus := corpus.as_stored()).given_config
    return _joins_in(config, _chunks(corpus) if used_joins(config) else ())


def _joins_in(config: Config, chunks: Iterable[Chunk]) -> JoinTally:
    joins = JoinTally(config)
    for chunk in chunks:
        with suppress(BatchError):
            joins.add(chunk, np.ones(len(chunk.loaded), bool))
    return joins


def value_advice(corpus: Corpus) -> list[str]:
    """Returns a message for each column of times in 1970, and each `where` value that is absent."""
    histories = histories_of(corpus.given_config) if is_raw_log(corpus.given_config) else ()
    corpus = corpus.as_stored()
    on_times = _on_times(corpus.given_config, _chunks(corpus))
    return on_times + where_advice(histories, _chunks(corpus, _ROWS_FOR_WHERE))


def _on_times(config: Config, chunks: Iterable[Chunk]) -> list[str]:
    """A date such as 20240131, or seconds that are read as milliseconds, lands in 1970."""
    timed = {name: one for one in sources_of(config) if one.time_unit for name in one.columns}
    latest: dict[str, int] = {}
    for chunk in chunks if timed else ():
        for name, source in timed.items():
            with suppress(BatchError):
                rows = chunk.read(name, seconds_in, source)
                if len(seconds := np.abs(rows.values[is_present(rows)]).ravel()):
                    latest[name] = max(latest.get(name, 0), int(seconds.max()))
    return [
        f'Each sampled time of column "{name}" is within a year of 1970-01-01. If that is wrong, '
        f'then time_unit = "{timed[name].time_unit}" is not its unit, or it holds dates such as '
        "20240131, which must be written as 2024-01-31."
        for name, seconds in latest.items()
        if seconds < 365 * DAY
    ]


def _chunks(corpus: Corpus, rows: int = _ROWS) -> Iterator[Chunk]:
    """The last file is among them, since it is often the newest. A fault is left for the run."""
    for number in np.unique(np.linspace(0, len(corpus.files) - 1, _FILES).round()):
        with suppress(BatchError):
            for block in corpus.source(int(number)).blocks(0, rows, NO_SEEK_POINTS, small=True):
                if len((chunk := chunk_of(corpus.given_config, block)).loaded):
                    yield chunk
