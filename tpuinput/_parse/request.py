"""Parses a request's columns, as `read` parses a file's."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from tpuinput._config import model
from tpuinput._config.columns import needed_columns, used_joins
from tpuinput._config.histories import views
from tpuinput._config.histories.requests import refuse_prepared
from tpuinput._parse.features import rows_of, with_widths_of
from tpuinput._parse.histories.request import RequestHistories
from tpuinput._parse.joins.joined import chunk_of
from tpuinput._parse.joins.side_table import side_tables
from tpuinput._parse.rows import Rows, widened
from tpuinput._sources import memory
from tpuinput._sources.blocks import Block
from tpuinput._sources.names import Fields, lacking
from tpuinput._spec.errors import BatchError
from tpuinput._storage.files import File

_REQUEST = File("the request", "", 0, None, None)


class RequestParser:
    """Threads may share one."""

    def __init__(self, config: model.Config) -> None:
        refuse_prepared(config, "tpuinput.parse")
        # A missing file or a repeated key is found now, not by a request.
        side_tables(views.as_stored(config))
        self._given, self._histories = config, None
        if model.histories_of(config):
            self._histories = RequestHistories(config)
            config = _with_lists(views.of_rows(config), self._histories.columns)
        self._config, self._for_names = config, lru_cache(64)(self._config_for)
        sources, data = model.sources_of(config), config.data
        others = (name for one in sources if not one.reads_words for name in one.columns)
        self._words = {name for one in sources for name in one.columns}
        self._words -= {*others, *data.keep, *data.dense}

    def __reduce__(self) -> tuple[type["RequestParser"], tuple[model.Config]]:
        return RequestParser, (self._given,)

    def __call__(self, given: Any) -> dict[str, Any]:
        config, needed = self._for_names(tuple(given)) if isinstance(given, Mapping) else (None, ())
        if config and needed:  # Every name is exact, so no table is needed.
            cells = {k: _as_text(given[k]) if k in self._words else given[k] for k in needed}
            columns, size = memory.columns_of(cells)
        else:
            table = memory.table_of(self._config, given)
            config, _ = self._for_names(tuple(table.schema.names))
            columns, size = Fields(_REQUEST, config, table.schema).pick(table, 0), len(table)
        config = model.with_other_columns(config, {}) if self._histories else config
        block = Block(_REQUEST, "row", range(1, size + 1), lambda: columns)
        chunk = chunk_of(config, block, never_skips=True)
        chunk.data = model.value_rules(config.data, is_text=True)
        if model.joins_of(config) and not config.dense_widths:
            widths = tuple(chunk.known_width(name) or 1 for name in config.data.dense)
            chunk.config = model.with_dense_widths(config, widths)
        try:
            rows = rows_of(chunk)
        except BatchError:  # Most dense columns hold one number, so we look for vectors last.
            chunk.config = config
            chunk.config = with_widths_of(chunk)
            rows = rows_of(chunk)
        rows = Rows(list(map(widened, rows.ids)), rows.numbers, rows.kept)
        if self._histories:
            return self._histories.added_to(rows, chunk.config, _REQUEST, columns)
        return rows.batch(chunk.config, size)

    def _config_for(self, names: tuple[Hashable, ...]) -> tuple[model.Config, tuple[str, ...]]:
        """Returns the config less what only training needs, and its columns if all are there."""
        config, data, tops = self._config, self._config.data, set(map(str, names))
        absent = {one for one in lacking(_REQUEST, config, tops) if one.split(".")[0] not in tops}
        # A joined label is left out too, since a row with no match must still be scored.
        for join, joined in used_joins(config).items():
            has_key = absent.isdisjoint(join.keys)
            absent |= {k for k in joined if not has_key or k in (*data.labels, data.sample_weight)}
        data = replace(
            data,
            on_bad_row="error",
            label=data.label if absent.isdisjoint(data.labels) else None,
            sample_weight=None if data.sample_weight in absent else data.sample_weight,
            keep=tuple(name for name in data.keep if name not in absent),
            split_by=data.split_by * absent.isdisjoint([*data.split_by, model.SPLIT_COLUMN]),
        )
        needed = tuple(needed_columns(config := replace(config, data=data)))
        return config, needed * set(names).issuperset(needed)


def _with_lists(config: model.Config, names: Sequence[str]) -> model.Config:
    """Has these columns picked too. They are optional, since their own parser tells what lacks."""
    data = replace(config.data, optional=(*config.data.optional, *names))
    return model.with_other_columns(replace(config, data=data), dict.fromkeys(names, "a history"))


def _as_text(words: Any) -> Any:
    """An integer is the same word as its digits, which take half the time for a few rows."""
    if type(words) is not list or not all(type(x) is int and 0 <= x < 2**64 for x in words):
        return words
    return list(map(str, words))
