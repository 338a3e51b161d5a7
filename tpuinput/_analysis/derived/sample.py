"""Looks at the start of a few files, for joins and times that parse but are likely wrong."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

import numpy as np

from tpuinput._analysis.derived.matches import JoinTally
from tpuinput._config.columns import used_joins
from tpuinput._config.model import Config, sources_of
from tpuinput._order.corpus import Corpus
from tpuinput._parse.chunks import Chunk
from tpuinput._parse.columns import is_present
from tpuinput._parse.derived.times import DAY, seconds_in
from tpuinput._parse.joins.joined import chunk_of
from tpuinput._sources.blocks import NO_SEEK_POINTS
from tpuinput._spec.errors import BatchError

_FILES, _ROWS = 8, 8192


def doubts_about(corpus: Corpus) -> list[str]:
    """Returns a message for each join that often finds no match, and each time that is all 1970."""
    corpus = corpus.as_stored()
    if not used_joins(config := corpus.given_config):
        return time_advice(corpus)
    chunks = list(_chunks(corpus))
    return _joins_in(config, chunks).advice("a sample's rows") + _on_times(config, chunks)


def sampled_joins(corpus: Corpus) -> JoinTally:
    config = (corpus := corpus.as_stored()).given_config
    return _joins_in(config, _chunks(corpus) if used_joins(config) else ())


def _joins_in(config: Config, chunks: Iterable[Chunk]) -> JoinTally:
    joins = JoinTally(config)
    for chunk in chunks:
        with suppress(BatchError):
            joins.add(chunk, np.ones(len(chunk.loaded), bool))
    return joins


def time_advice(corpus: Corpus) -> list[str]:
    """A date such as 20240131, or seconds that are taken for milliseconds, lands in 1970."""
    corpus = corpus.as_stored()
    return _on_times(corpus.given_config, _chunks(corpus))


def _on_times(config: Config, chunks: Iterable[Chunk]) -> list[str]:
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


def _chunks(corpus: Corpus) -> Iterator[Chunk]:
    """The last file is among them, since it is often the newest. A fault is left for the run."""
    for number in np.unique(np.linspace(0, len(corpus.files) - 1, _FILES).round()):
        with suppress(BatchError):
            for block in corpus.source(int(number)).blocks(0, _ROWS, NO_SEEK_POINTS, small=True):
                if len((chunk := chunk_of(corpus.given_config, block)).loaded):
                    yield chunk
