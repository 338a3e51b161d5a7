"""Gives stored events the ids of today's vocabularies and side tables, as a request gets them.

Those may change between the runs that add to a folder of periods. So a store keeps the raw cells
that are looked up in them, with a digest of what they were looked up in.
"""

import hashlib
from functools import partial

from tpuinput._config import model
from tpuinput._config.columns import used_joins
from tpuinput._config.histories import views
from tpuinput._config.model import Config
from tpuinput._parse.histories.events import CELLS, EventColumns, event_columns
from tpuinput._parse.joins.joined import chunk_of
from tpuinput._sources.blocks import Block
from tpuinput._storage.files import File


def lookups_digest(config: Config) -> str:
    """Returns "" if events look nothing up. A prepared folder names each copy by its content."""
    raw = views.of_lookups(config.prepared_from or config)
    parts = [one.digest for one in model.vocabularies_of(raw).values()]
    parts += [name for join in used_joins(raw) for name in join.files]
    text = repr([parts, raw.data.missing])
    return hashlib.sha256(text.encode()).hexdigest()[:16] if parts else ""


def renewed(config: Config, history_name: str, columns: EventColumns, file: File) -> EventColumns:
    """Returns a history's columns without its cells. If it has any, they are parsed again."""
    cells = {k.removeprefix(CELLS): one for k, one in columns.items() if k.startswith(CELLS)}
    if not (count := max(map(len, cells.values()), default=0)):
        return without_cells(columns)
    raw = model.with_sequence_types(
        config.prepared_from or config, config.data.sequence_types or {}
    )
    raw = views.of_lookups(raw)
    (history,) = (one for one in model.histories_of(raw) if one.name == history_name)
    block = Block(file, "row", range(1, count + 1), partial(dict, cells))
    found, _ = event_columns(raw, history, chunk_of(views.of_events(raw, history), block))
    return without_cells(columns) | {k: one.cast(columns[k].type) for k, one in found.items()}


def without_cells(columns: EventColumns) -> EventColumns:
    return {name: one for name, one in columns.items() if not name.startswith(CELLS)}
