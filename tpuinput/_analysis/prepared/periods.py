"""`prepare --period`: the rows of each stretch of time in a folder of their own."""

import dataclasses
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property, partial

import numpy as np
import pyarrow as pa

from tpuinput._analysis.prepared.shards import PLACE, Sharding, WrittenShard, in_order, table_of
from tpuinput._analysis.runners.pieces import Piece
from tpuinput._analysis.runners.runner import Runner
from tpuinput._batch.id_batch import Array, offsets_of
from tpuinput._config import model
from tpuinput._config.model import TIME_UNITS, Config
from tpuinput._parse.histories.events import TIME, LogParser
from tpuinput._parse.histories.sequences import times_of
from tpuinput._parse.joins.joined import chunk_of
from tpuinput._parse.rows import Rows
from tpuinput._sources.blocks import Block
from tpuinput._spec.errors import SpecError

MAX_PERIODS, MAX_FILES = 20_000, 1_000_000  # Of one run.
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 24 * 3600}


def seconds_in(period: object) -> int:
    found = re.fullmatch(r"([1-9]\d{0,4})([smhd])", period) if isinstance(period, str) else None
    if not found:
        raise SpecError(
            "period is a number of days, hours, minutes or seconds, such as 1d, 6h, 30m or 90s; "
            f"not {period!r:.40}."
        )
    return int(found[1]) * _SECONDS[found[2]]


def with_time(config: Config) -> Config:
    """Returns the config that also reads each row's time."""
    if not config.data.time:
        raise SpecError(
            'period needs each row\'s time. Name its column under [data], as in time = "timestamp".'
        )
    return model.with_other_columns(config, {config.data.time: "the time"})


def periods_of(times: Array, seconds: int) -> Array:
    """Period 0 starts with 1970, in UTC."""
    return times // (seconds * TIME_UNITS["ns"])


def folder_of(period: int) -> str:
    return f"period={period}"


def rows_by_period(
    config: Config, seconds: int, runner: Runner, pieces: Sequence[Piece]
) -> dict[int, int]:
    """Reads no column but the time. A skipped row may be counted in period 0."""
    counts = Counter[int]()
    for found in runner.map(partial(_count, config, seconds), pieces):
        counts.update(found)
        _check_count(counts)
    return dict(sorted(counts.items()))


def _count(config: Config, seconds: int, piece: Piece) -> Counter[int]:
    counts = Counter[int]()
    for block in piece.blocks(config):
        if len((chunk := chunk_of(config, block)).loaded):
            periods, rows = np.unique(periods_of(times_of(chunk), seconds), return_counts=True)
            counts.update(dict(zip(periods.tolist(), rows.tolist(), strict=True)))
            _check_count(counts)
    return counts


def _check_count(counts: Counter[int]) -> None:
    if len(counts) > MAX_PERIODS:
        raise SpecError(
            f"The rows fall in over {MAX_PERIODS:,} periods, and each would be a folder. Use a "
            "longer period, or check time_unit under [data]."
        )


def check_files(count: int) -> None:
    if count > MAX_FILES:
        raise SpecError(
            f"With histories, each period has a file for each shard. That makes {count:,} files, "
            f"and a run may write {MAX_FILES:,}. Use a longer period."
        )


@dataclasses.dataclass(frozen=True)
class TimedSharding(Sharding):
    """Its tables have each row's time too, and the other columns of `LogParser`."""

    seconds: int  # Of a period, or 0.
    addition: int  # The runs that have written in the folder before.

    @cached_property
    def _parser(self) -> LogParser:
        return LogParser(self.config, keeps_cells=bool(self.seconds))

    def parsed(self, block: Block) -> tuple[Rows, pa.Table | None]:
        rows, table = self._parser(block)
        if table is None or not len(table):
            return rows, None
        parsed = table_of(self._parser.row_config, rows.good())
        names = parsed.column_names + table.column_names
        return rows, pa.table([*parsed.columns, *table.columns], names)

    def name_of(self, shard: int) -> str:
        return f"part-{self.addition:05}-{shard:05}"


@dataclasses.dataclass(frozen=True)
class PeriodSharding(TimedSharding):
    """For rows with no histories. Each period has shards of its own."""

    periods: tuple[int, ...]  # Rising.
    counts: tuple[int, ...]  # The shards of each.

    def shards_of(self, table: pa.Table) -> Array:
        places = np.searchsorted(self.periods, periods_of(table[TIME].to_numpy(), self.seconds))
        within = table[PLACE].to_numpy() % np.array(self.counts)[places]
        shards: Array = offsets_of(self.counts)[places] + within
        return shards

    def write_shard(self, shard: int, parts: Iterator[bytes]) -> WrittenShard:
        table = in_order(parts)
        period = int(periods_of(table[TIME][:1].to_numpy(), self.seconds)[0])
        size = self.write_rows(table, f"{folder_of(period)}/{self.name_of(shard)}")
        return WrittenShard(len(table), len(table), size, periods=(period,))
