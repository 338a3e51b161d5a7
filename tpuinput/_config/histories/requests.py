"""What a request to a model brings of each history: a list of events a row, for some columns."""

from collections.abc import Callable, Iterable

from tpuinput._config import model
from tpuinput._config.columns import history_of, input_columns, join_of, name_in_log, with_keys
from tpuinput._config.histories.views import of_events
from tpuinput._config.model import Config, History
from tpuinput._spec.checks import quoted
from tpuinput._spec.errors import Error, SpecError
from tpuinput._spec.rules import Parts

LISTS = "a list for each row, with the oldest event first"
FALLING_TIME = "this event is earlier than the previous one. List the events oldest first."
NO_LENGTH = "it must give each row's number of events, as an integer."
FLOAT32_EXACT = 2**24


def length_column(history: History) -> str:
    """For padded lists: the events that each row has."""
    return f"{history.name}/length"


def required_lists(config: Config, history: History) -> tuple[str, ...]:
    """Returns the log's names for the columns that a request must have of a history."""
    names = (name for name in input_columns(config) if history_of([history], name))
    return tuple(map(history.own_name, names))


def all_lists(config: Config, history: History) -> tuple[str, ...]:
    """Returns those and, if there are any, the ones that it may have: for `where`, and the time."""
    if not (required := required_lists(config, history)):
        return ()
    return *required, *with_keys(config, [*history.where, *filter(None, [listed_time(config)])])


def listed_time(config: Config) -> str | None:
    """Returns the time's column, unless a side table gives it."""
    time = config.data.time
    return time if time and not join_of(config, time) else None


def is_unfiltered(
    config: Config, history: History, has: Callable[[str], bool], error: type[Error]
) -> bool:
    """Tells whether `where` is to be applied, by the log's columns that the request `has`."""
    needed = with_keys(config, history.where)
    lacking = [f"{history.name}.{name}" for name in needed if not has(name)]
    others = {*required_lists(config, history), config.data.time}
    given = [f"{history.name}.{name}" for name in needed if name not in others and has(name)]
    if given and lacking:
        raise error(
            f"The request has {quoted(given)} but not {quoted(lacking)}, and where of [histories."
            f"{history.name}] reads them all. Give them all; or list only the events that count, "
            f"and leave {quoted(given)} out."
        )
    return bool(needed) and not lacking


def uneven_lists(first: tuple[str, object], other: tuple[str, object], is_padded: bool) -> Parts:
    """Takes two columns, each with the events that it has in one row."""
    advice = 'The lists of a history line up, so an empty value must keep its place, as None or "".'
    advice = "No list can be shorter." if is_padded else advice
    return [
        f'"{first[0]}" has ',
        first[1],
        f' events, and "{other[0]}" has ',
        other[1],
        f". {advice}",
    ]


def of_checks(config: Config, history: History, names: Iterable[str]) -> Config:
    """Returns a config that reads only these columns of each event."""
    bare = model.with_sources(of_events(config, history), ())
    return model.with_other_columns(bare, dict.fromkeys(names, f"[histories.{history.name}]"))


def with_request_types(config: Config) -> Config:
    """Gives each sequence a type. A request's own cells must not decide it, as a file's do."""
    data = config.data
    types = {k: "int64" if name_in_log(k) == data.time else "float32" for k in data.sequences}
    return model.with_sequence_types(config, types)


def guessed_floats(config: Config) -> set[str]:
    """Returns the sequences that `with_request_types` makes float32, and files may make int64."""
    types = with_request_types(config).data.sequence_types or {}
    floats = {name for name, kind in types.items() if kind == "float32"}
    return floats - set(config.data.sequence_types or ())


def may_be_rounded(name: str) -> str:
    """Returns the message for a number of `FLOAT32_EXACT` or more, in an inferred float32."""
    return (
        "float32 would round this number, and the config does not give its type. Under [data], "
        f'set sequence_types = {{ "{name}" = "int64" }}, or "float32".'
    )


def refuse_prepared(config: Config, caller: str) -> None:
    if model.is_prepared_log(config):
        raise SpecError(
            "This config is for prepared data, which stores its histories, but a request "
            f"has raw values. Call {caller}(config.prepared_from), with the config from "
            "tpuinput.load_config."
        )
