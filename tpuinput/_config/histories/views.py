"""Smaller configs, each for one part of the work on a config that has histories."""

from dataclasses import replace

from tpuinput._config import model
from tpuinput._config.columns import join_of, log_columns, name_in_log, sequences_of
from tpuinput._config.model import Config, FeatureSource, History, histories_of, sources_of
from tpuinput._spec.checks import INT32_MAX
from tpuinput._spec.specs import FeatureSpec, TableSpec


def features_of(config: Config, history: History) -> list[FeatureSource]:
    return [one for one in sources_of(config) if one.history == history.name]


def end_column(history: History) -> str:
    """In prepared rows: where each row's history ends among the stored events, or 0 for none."""
    return f"history_end/{history.name}"


def as_stored(config: Config) -> Config:
    """Returns a config that reads the files' columns as they stand.

    For a raw log it has a feature of one event in place of each feature of a history. For prepared
    rows it has the rows' own features, and then one for each `end_column`.
    """
    if not histories_of(config):
        return config
    if not config.prepared_from:
        others = log_columns(config) | model.other_columns(config)
        events = [replace(one.of_event, crosses_history=False) for one in sources_of(config)]
        return model.with_other_columns(_with_only(config, events), others)
    spec, ends = (
        FeatureSpec(TableSpec("events", INT32_MAX, 1)),
        map(end_column, histories_of(config)),
    )
    bounds = (FeatureSource(name, spec, name, "int", "", None) for name in ends)
    return _with_only(config, [*sources_of(of_rows(config)), *bounds])


def of_rows(config: Config) -> Config:
    """Returns the config of what a row has of its own."""
    sources = [one for one in sources_of(config) if not (one.history or one.crosses_history)]
    rows = _with_only(config, sources)
    return model.with_split_by_keys(rows) if histories_of(config) else rows


def of_events(config: Config, history: History) -> Config:
    """Returns the config of what a history takes of each event."""
    events = _with_only(config, [one.of_event for one in features_of(config, history)])
    data = replace(events.data, label=None, sample_weight=None, keep=(), split_by=())
    events = replace(events, data=replace(data, dense=(), dense_transform="none"))
    events = model.with_binary_labels(model.with_dense_widths(events, ()), ())
    numbers = map(history.own_name, sequences_of(config, history))
    return model.with_other_columns(events, dict.fromkeys(numbers, "sequences"))


def of_lookups(config: Config) -> Config:
    """Returns a raw config with only what events look up in a vocabulary or a side table.

    It still has its histories, and each cross of such a feature, with the cross's other features.
    """

    def looks_up(source: FeatureSource) -> bool:
        names = filter(None, [*source.columns, source.weights])
        return bool(source.vocabulary) or any(join_of(config, name) for name in names)

    events = [one for one in sources_of(config) if one.history]
    paths = {one.path for one in events if looks_up(one)}
    paths |= {path for x in events if paths & {*x.cross} for path in (x.path, *x.cross)}
    joined = tuple(name for name in config.data.sequences if join_of(config, name_in_log(name)))
    config = replace(config, data=replace(config.data, sequences=joined))
    return model.with_sources(config, (one for one in events if one.path in paths))


def _with_only(config: Config, sources: list[FeatureSource]) -> Config:
    config = replace(config, data=replace(config.data, sequences=(), sequence_types=None))
    return model.with_sources(model.with_histories(config, ()), sources)
