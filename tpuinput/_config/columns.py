"""The columns that a config reads, and which of them come from side tables or histories."""

import re
from collections.abc import Iterable
from dataclasses import replace

from tpuinput._config.model import (
    SPLIT_COLUMN,
    Config,
    FeatureSource,
    History,
    Join,
    histories_of,
    joins_of,
    other_columns,
    sources_of,
)
from tpuinput._spec.specs import FeatureSpec, TableSpec


def join_of(config: Config, column: str) -> Join | None:
    """Returns the join that gives a column such as "movies.genres", or None."""
    return next((one for one in joins_of(config) if column.startswith(f"{one.name}.")), None)


def history_of(histories: Iterable[History], column: str) -> History | None:
    """Returns the history that gives a column such as "seen.movieId", or None."""
    return next((one for one in histories if column.startswith(f"{one.name}.")), None)


def name_in_log(column: str) -> str:
    """Returns the log's name for a column under `sequences`. No history's name has a dot."""
    return column.partition(".")[2]


def sequences_of(config: Config, history: History) -> list[str]:
    """Returns the columns under `data.sequences` that a history gives."""
    return [name for name in config.data.sequences if history_of([history], name)]


def user_columns(config: Config) -> tuple[str, ...]:
    """Returns the columns that all histories group by. Rows that differ in one share no event."""
    each = [one.by for one in histories_of(config)]
    return tuple(name for name in (each[0] if each else ()) if all(name in by for by in each))


def log_columns(config: Config) -> dict[str, str]:
    """Returns what histories read of a raw log beside their features, each with its user."""
    found: dict[str, str] = {}
    for history in () if config.prepared_from else histories_of(config):
        found |= dict.fromkeys(map(history.own_name, sequences_of(config, history)), "sequences")
        found |= dict.fromkeys([*history.by, *history.where], f"[histories.{history.name}]")
        found |= dict.fromkeys(filter(None, [config.data.time]), "the time")
    return found


def used_columns(config: Config) -> dict[str, str]:
    """Returns each column that the config names, joined or not, with a phrase for its first use.

    A history's column has the log's own name here.
    """
    used: dict[str, str] = {}
    for source in sources_of(config):
        for name in source.columns:
            used.setdefault(name, f'feature "{source.path}"')
        if source.weights:
            used.setdefault(source.weights, f'the weights of feature "{source.path}"')
    data = config.data
    for user, names in (
        ("the label", data.labels),
        ("the dense input", data.dense),
        ("the sample weight", filter(None, [data.sample_weight])),
        ("keep", data.keep),
        ("split_by", [SPLIT_COLUMN] if data.split_by and config.prepared_from else data.split_by),
    ):
        used |= {name: user for name in names if name not in used}
    others = log_columns(config) | other_columns(config)
    return used | {name: user for name, user in others.items() if name not in used}


def used_joins(config: Config) -> dict[Join, list[str]]:
    """Returns the joins that give some column, each with those columns."""
    found: dict[Join, list[str]] = {}
    for name in used_columns(config) if joins_of(config) else ():
        if join := join_of(config, name):
            found.setdefault(join, []).append(name)
    return found


def needed_columns(config: Config) -> dict[str, str]:
    """Returns each column that the files must have, with a phrase for its first use."""
    needed = used_columns(config)
    for join, names in used_joins(config).items():
        needed = {name: user for name, user in needed.items() if name not in names}
        needed |= {key: f"the key of [joins.{join.name}]" for key in join.keys if key not in needed}
    return needed


def model_columns(config: Config) -> tuple[str, ...]:
    """Returns the columns that a model reads, with those of side tables and of histories."""
    each = ((one, name) for one in sources_of(config) for name in (*one.columns, one.weights))
    names = [one.named(name) for one, name in each if name]
    return tuple(dict.fromkeys([*names, *config.data.dense, *config.data.sequences]))


def input_columns(config: Config) -> tuple[str, ...]:
    """Returns the columns that a request to a model brings."""
    return with_keys(config, model_columns(config))


def default_split(config: Config) -> tuple[str, ...]:
    """Returns the columns that decide a holdout unless `split_by` does.

    A side table has no say, since a row must keep its side when that table changes. With histories
    it is the user, so that no held-out event reaches a training row. If they share none, it is ().
    """
    if histories_of(config):
        return tuple(name for name in user_columns(config) if not join_of(config, name))
    ids = (name for one in sources_of(config) for name in one.columns)
    return with_keys(config, [*ids, *config.data.dense])


def with_keys(config: Config, names: Iterable[str]) -> tuple[str, ...]:
    """Puts a join's keys in the place of its columns: "seen.movieId" for "seen.movies.year"."""

    def keys_for(name: str) -> Iterable[str]:
        if history := history_of(histories_of(config), name):
            return [f"{history.name}.{key}" for key in keys_for(history.own_name(name))]
        return join.keys if (join := join_of(config, name)) else [name]

    return tuple(dict.fromkeys(key for name in names for key in keys_for(name)))


def one_word(column: str) -> FeatureSource:
    """Returns a feature that takes each cell of a column as a word, brackets and all."""
    spec = FeatureSpec(TableSpec("any", 1, 1))
    return FeatureSource(column, spec, column, "hash", "", None, lists=False)


def split_sources(config: Config) -> dict[str, FeatureSource | None]:
    """Returns how each column under `split_by` is read: as a feature, or for None as numbers."""
    found = {name: one_word(name) for name in config.data.split_by}
    features = {name: one for one in reversed(sources_of(config)) for name in one.columns}
    every = found | dict.fromkeys(config.data.dense) | features
    return {name: every[name] for name in sorted(config.data.split_by)}


def columns_behind(config: Config, source: FeatureSource) -> tuple[str, ...]:
    """Returns the columns to name in a message about a feature, which may be a cross."""
    parts = [config.sources[path] for path in source.cross] or [source]
    parts = [one for one in parts if not (source.crosses_history and one.history)]
    return tuple(dict.fromkeys(name for part in parts for name in part.columns))


def separator_of(config: Config, column: str) -> str:
    users = (one for one in sources_of(config) if column in (*one.columns, one.weights))
    return next((one.separator for one in users), "")


def position_in(column: str) -> tuple[str, int]:
    """Returns "X" and 3 for "X[3]", and any other name with -1."""
    found = re.fullmatch(r"(?s)(.+)\[([0-9]{1,9})\]", column)
    return (found[1], int(found[2])) if found else (column, -1)


def for_serving(config: Config) -> Config:
    """Returns the config of a model's raw input, with nothing that only training reads."""
    config = config.prepared_from or config
    data = replace(config.data, label=None, sample_weight=None, keep=(), split_by=())
    return replace(config, data=data)
