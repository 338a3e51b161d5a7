"""Reads and checks `[histories]`, and the features that read their columns."""

import re
import reprlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tpuinput._config import feature_sections
from tpuinput._config.columns import history_of, separator_of, user_columns
from tpuinput._config.data_section import by_column, names_of
from tpuinput._config.feature_sections import Keys, Tables, place_of
from tpuinput._config.model import Config, Data, FeatureSource, History, histories_of, joins_of
from tpuinput._config.syntax import TomlValue, section_of
from tpuinput._plan.plan import FrozenMap
from tpuinput._spec.checks import quoted, suggest, whole_number
from tpuinput._spec.errors import SpecError, within
from tpuinput._spec.specs import FeatureSpec

MAX_LENGTH = 2**16
EVENT_KEYS = ("padding_id", "on_invalid")  # Of a spec. They clean each event by itself.
_ROW_KEYS = ("max_length", "sequence", "truncate")  # These describe a whole history.


def histories_in(sections: TomlValue) -> tuple[History, ...]:
    with within("[histories]"):
        named = section_of(sections)
    return tuple(_history(name, section) for name, section in named.items())


def _history(name: str, section: TomlValue) -> History:
    with within(f"[histories.{name}]"):
        settings = section_of(section, ("by", "length", "min_length", "where"))
        if not re.fullmatch(r"[\w-]+", name):
            raise SpecError("A history's name may contain only letters, digits, _ and -.")
        for key, example in (("by", '"userId"'), ("length", "50")):
            if key not in settings:
                raise SpecError(f"{key} is missing, as in {key} = {example}.")
        with within("where"):
            where = by_column(section_of(settings.get("where", {})))
        return History(
            name,
            names_of("by", settings["by"]),
            whole_number("length", settings["length"], maximum=MAX_LENGTH),
            whole_number("min_length", settings.get("min_length", 0), minimum=0, maximum=2**31 - 1),
            FrozenMap({column: _values(column, given) for column, given in where.items()}),
        )


def _values(column: str, given: TomlValue) -> tuple[Any, ...]:
    values = given if isinstance(given, list) else [given]
    if not values or not all(isinstance(one, str | int | float) and one != "" for one in values):
        raise SpecError(
            f'where lists the values that count, as in where = {{ event = ["like", "buy"] }}. For '
            f'"{column}" it has {reprlib.repr(given)}.'
        )
    return tuple(values)


def sources_in(
    sections: dict[Keys, dict[str, Any]], tables: Tables, data: Data, histories: Sequence[History]
) -> dict[str, FeatureSource]:
    """Returns each feature by path. One of a history is first read as a feature of one event."""
    by_path = {"/".join(keys): section for keys, section in sections.items()}
    sources, owners = dict[str, FeatureSource](), dict[str, History]()
    for keys, section in sections.items():
        with within(place_of(keys)):
            if history := _owner(keys[-1], section, by_path, histories):
                owners["/".join(keys)], section = history, _of_event(keys[-1], section, history)
            sources["/".join(keys)] = feature_sections.source_of(keys, section, tables, data)
    sources = feature_sections.with_crosses(sources)
    for path, history in owners.items():
        with within(place_of(tuple(path.split("/")))):
            event = sources[path]
            spec = _spec_of_history(event, by_path[path], history)
        sources[path] = replace(event, spec=spec, history=history.name, event_spec=event.spec)
    for path, source in sources.items():
        if not source.history and not owners.keys().isdisjoint(source.cross):
            sources[path] = replace(source, crosses_lists=True, crosses_history=True)
    return sources


def _texts(value: TomlValue | None) -> list[str]:
    """A value of another type is left for `source_of` to refuse."""
    return [one for one in (value if isinstance(value, list) else [value]) if isinstance(one, str)]


def _columns(name: str, section: dict[str, Any]) -> list[str]:
    return _texts(section.get("column", name)) + _texts(section.get("weights"))


def _owner(
    name: str, section: dict[str, Any], features: dict[str, Any], histories: Sequence[History]
) -> History | None:
    """Returns the history whose columns a feature reads, or None if it reads the row's own."""
    columns = _columns(name, section)
    if "cross" in section:
        paths = [path for path in _texts(section["cross"]) if path in features]
        columns = [one for k in paths for one in _columns(k.rpartition("/")[2], features[k])]
    owners = {history_of(histories, column): column for column in columns}
    if "cross" in section and None in owners:
        if section.get("sequence") and len(owners) > 1:
            raise SpecError(
                "A cross of a history with the row's own features has every combination, and no "
                "position for each event. Leave sequence out."
            )
        return None
    if len(owners) > 1:
        raise SpecError(
            f"It reads {quoted(owners.values())}, which do not line up. A feature's columns and "
            "weights must all come from one history, or all from the row. A cross can combine two "
            "histories only if it also has a feature of the row."
        )
    return next(iter(owners), None)


def _of_event(name: str, section: dict[str, Any], history: History) -> dict[str, Any]:
    def in_log(value: TomlValue) -> TomlValue:
        if isinstance(value, list):
            return list(map(in_log, value))
        return history.own_name(value) if isinstance(value, str) else value

    found = {key: value for key, value in section.items() if key not in _ROW_KEYS}
    found = found if "cross" in section else {"column": name} | found
    return found | {key: in_log(found[key]) for key in ("column", "weights") if key in found}


def _spec_of_history(
    event: FeatureSource, section: dict[str, Any], history: History
) -> FeatureSpec:
    given = {key: section[key] for key in _ROW_KEYS if key in section}
    # A served model needs it to pad rows of plain ids. One inside the table would also remove the
    # id 0 that holds an empty event's place.
    if not feature_sections.pads_inside_table(event.spec):
        given["padding_id"] = event.spec.padding_id
    if not given.get("sequence"):
        latest: dict[str, Any] = {"truncate": "keep_last"} if "max_length" in given else {}
        return FeatureSpec(event.spec.table, **(latest | given))
    given.setdefault("max_length", history.length)
    spec = FeatureSpec(event.spec.table, **given)
    if spec.max_length != history.length or spec.truncate == "keep_first":
        raise SpecError(
            f"A sequence has the {history.length} latest events of [histories.{history.name}], so "
            "that all its columns line up. Leave max_length and truncate out. For another length, "
            "add another history."
        )
    if event.is_multivalent:
        raise SpecError(
            "A sequence has one id for each event, and this feature may have several. Leave "
            f'sequence out to pool them, or take the first: column = "{history.name}.NAME[0]".'
        )
    return replace(spec, truncate="error")


def check_uses(config: Config, *, is_prepared: bool) -> None:
    """Refuses a history's column where a row's is needed, and the other way round."""
    data, histories = config.data, histories_of(config)
    for name in data.sequences:
        if not history_of(histories, name):
            columns = [f"{one.name}.{name.rpartition('.')[2]}" for one in histories]
            raise SpecError(
                f'[data]: sequences has "{name}", which is not a column of a history.'
                f"{suggest(name, columns) if histories else ' Add a [histories.NAME].'}"
            )
    if not histories:
        return
    of_rows = [*data.labels, *data.dense, *data.keep, *data.split_by, data.sample_weight, data.time]
    of_rows += [name for one in histories for name in (*one.by, *one.where)]
    of_rows += [name for one in joins_of(config) for name in one.keys]
    for name in filter(None, of_rows):
        if history := history_of(histories, name):
            raise SpecError(
                f'"{name}" has a value for each event of [histories.{history.name}], so only a '
                f"feature or sequences under [data] can read it. For the row's value, use \""
                f'{history.own_name(name)}".'
            )
    for name in {one.name for one in histories} & {one.name for one in joins_of(config)}:
        raise SpecError(f'[joins.{name}] and [histories.{name}] both give "{name}.X". Rename one.')
    if not data.time and not is_prepared:
        raise SpecError(
            f"[histories.{histories[0].name}] needs each event's time. Name its column under "
            '[data], as in time = "timestamp".'
        )
    for one in histories:
        for name in (name for name in (*one.by, *one.where) if separator_of(config, name)):
            raise SpecError(
                f'[histories.{one.name}]: "{name}" has a separator, but by and where need one '
                f'value a row. To use its first item, write "{name}[0]".'
            )
    for name in set(data.split_by) - set(users := user_columns(config)):
        advice = f"Split by {quoted(users)}, or leave" if users else "Leave"
        raise SpecError(
            f'split_by has "{name}", so held-out events would be in the histories of training '
            f"rows. {advice} split_by out and hold out the latest period."
        )
