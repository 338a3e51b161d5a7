"""Finds the rows of a side table that a served model would refuse."""

import warnings
from collections.abc import Iterator

import pyarrow as pa

from tpuinput import Config, read
from tpuinput._analysis.words import count_of
from tpuinput._config.columns import for_serving, input_columns
from tpuinput._config.histories.views import as_stored
from tpuinput._config.model import with_other_columns
from tpuinput._parse.joins.side_table import side_tables
from tpuinput._train.job.job import with_data

_BATCH_SIZE = 2**14


def unservable_rows(config: Config) -> Iterator[str]:
    """Yields warnings. Training may have missed a bad cell, if no row matched its key."""
    config = with_other_columns(as_stored(for_serving(config)), {})  # Each row is an event too.
    config = with_data(config, on_bad_row="skip", max_bad_rows=1)
    for join, table in side_tables(config).items():
        columns = dict.fromkeys(input_columns(config), pa.nulls(len(table)))
        columns |= dict(zip(join.keys, map(table.stored, join.side_keys), strict=True))
        with warnings.catch_warnings(action="ignore"):
            reader = read(config, pa.table(columns), per_host_batch_size=_BATCH_SIZE)
            for _ in reader:
                pass
        if reader.bad_rows:
            yield (
                f"[joins.{join.name}] has {count_of(reader.bad_rows, 'row')} with a bad cell, and "
                "the model refuses each request that matches one. Fix the side table, and export "
                f"again. The first: {reader.bad_row_errors[0]}"
            )
