"""A request's histories, in TensorFlow ops. `_parse/histories/request.py` is the definition."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import tensorflow as tf

from tpuinput._batch.cleaning import lenient
from tpuinput._config.columns import columns_behind, position_in, sequences_of
from tpuinput._config.histories import requests, views
from tpuinput._config.model import TIME_UNITS, Config, FeatureSource, History
from tpuinput._parse.histories.events import several_ids
from tpuinput._parse.histories.sequences import NO_TIME, no_int64, several_in_event
from tpuinput._parse.joins.keys import keys_in
from tpuinput._sources.layouts import array_of
from tpuinput._spec.errors import ShapeError
from tpuinput._spec.rules import Parts
from tpuinput.tf._assertions import forbid
from tpuinput.tf._ids import graph_rules
from tpuinput.tf._ids.graph_rules import GraphIds, Place
from tpuinput.tf._read import features
from tpuinput.tf._read.columns import Column
from tpuinput.tf._read.derived.times import nanoseconds_in
from tpuinput.tf._read.joins.joined import JoinedColumn, key_words
from tpuinput.tf._read.numerals import is_in
from tpuinput.tf._read.refusals import CheckedColumn, together
from tpuinput.tf._rows import Component

# From a config, its tensors, their rows and the words for a row, to the columns that it reads.
ColumnsOf = Callable[[Config, Mapping[str, Component], tf.Tensor, Place], features.Columns]


class ParsedHistory(NamedTuple):
    ids: dict[str, GraphIds]  # By path.
    sequences: dict[str, tf.Tensor]
    columns: features.Columns  # Of its events, by the log's names.


def given_lists(config: Config, history: History, request: Mapping[str, object]) -> list[str]:
    """Returns those of a request's columns that the history reads, but for its lengths."""
    names = requests.all_lists(config, history)
    forms = ([f"{history.name}.{x}" for x in (name, position_in(name)[0])] for name in names)
    found = (next((name for name in both if name in request), None) for both in forms)
    return list(dict.fromkeys(filter(None, found)))


def parsed_history(
    config: Config,
    history: History,
    tensors: Mapping[str, Component],
    size: tf.Tensor,
    columns_of: ColumnsOf,
    lookups: features.Lookups,
) -> ParsedHistory:
    """`tensors` are the request's, which have `size` rows."""
    given = {name: tensors[name] for name in given_lists(config, history, tensors)}
    lists = {history.own_name(name): _as_lists(one) for name, one in given.items()}
    lengths = _lengths(history, given, tensors.get(requests.length_column(history)), size)

    def columns_at(view: Config, events: tf.RaggedTensor) -> features.Columns:
        """`events` has for each row the positions of some of its events."""
        rows, at = events.value_rowids(), events.values
        cells = {
            k: tf.gather(x.values, tf.gather(x.row_splits, rows) + at) for k, x in lists.items()
        }
        count = tf.size(at, tf.int64)
        return columns_of(view, cells, count, lambda n: ["row ", rows[n], ", event ", at[n]])

    def has(name: str) -> bool:
        return name in lists or position_in(name)[0] in lists

    events, time = tf.ragged.range(lengths), requests.listed_time(config)
    times = [time] if time and has(time) else []
    is_unfiltered = requests.is_unfiltered(config, history, has, ShapeError)
    if checked := [*times, *(history.where if is_unfiltered else ())]:
        every = columns_at(requests.of_checks(config, history, checked), events)
        for column in (every[name] for name in times):
            assert isinstance(column, Column)
            _refuse_falling(column, events.values)
        if is_unfiltered:
            events = tf.ragged.boolean_mask(events, events.with_values(_counted(history, every)))
    events, of_events = events[:, -history.length :], views.of_events(config, history)
    columns = columns_at(of_events, events)
    found, ids = features.features_of(of_events, columns, lookups), {}
    for source in views.features_of(config, history):
        behind = together([columns[name] for name in columns_behind(config, source)])
        ids[source.path] = _by_rows(config, behind, source, found[source.path], events.row_splits)
    sequences = {}
    for name in sequences_of(config, history):
        numbers = events.with_values(_numbers(config, name, columns[history.own_name(name)]))
        sequences[name] = numbers.to_tensor(shape=[None, history.length])
    return ParsedHistory(ids, sequences, columns)


def _as_lists(tensor: Component) -> tf.RaggedTensor:
    is_ragged = isinstance(tensor, tf.RaggedTensor)
    lists = tensor if is_ragged else tf.RaggedTensor.from_tensor(tensor)
    return lists.with_row_splits_dtype(tf.int64)


def _lengths(
    history: History, lists: Mapping[str, Component], given: tf.Tensor | None, size: tf.Tensor
) -> tf.Tensor:
    """Returns the events of each row. Without `given` lengths, all its lists have as many."""
    first, checks = requests.length_column(history), []
    each = {name: _as_lists(one).row_lengths() for name, one in lists.items()}
    if given is None:
        for name in (k for k, one in lists.items() if not isinstance(one, tf.RaggedTensor)):
            raise ShapeError(
                f'column "{name}" is dense, so its padding would be taken for events with an empty '
                f'value. Give "{first}" too, with the events of each row; or a ragged tensor.'
            )
        first, lengths = next(iter(each.items()), ("", tf.zeros([size], tf.int64)))
    elif not given.dtype.is_integer or given.shape.rank != 1:
        raise ShapeError(f'column "{first}": {requests.NO_LENGTH}')
    else:
        lengths, reason = tf.cast(given, tf.int64), f', column "{first}": {requests.NO_LENGTH}'
        checks.append(forbid(lengths < 0, lambda row: ["row ", row, reason]))
    for name, found in each.items():

        def message(row: tf.Tensor, name: str = name, found: tf.Tensor = found) -> Parts:
            counts = (first, lengths[row]), (name, found[row])
            return ["row ", row, ": ", *requests.uneven_lists(*counts, given is not None)]

        with tf.control_dependencies(checks[-1:]):
            checks.append(forbid(found != lengths if given is None else found < lengths, message))
    with tf.control_dependencies(checks):
        return tf.identity(lengths)


def _times(column: Column) -> tuple[tf.Tensor, tf.Tensor]:
    return column.one_each(*nanoseconds_in(column), several_in_event("time"))


def _refuse_falling(column: Column, positions: tf.Tensor) -> None:
    times, is_missing = _times(column)
    column.refuse(is_missing, NO_TIME)
    before = tf.concat([times[:1], times[:-1]], 0)
    column.refuse((times < before) & (positions > 0), requests.FALLING_TIME)


def _counted(history: History, columns: features.Columns) -> tf.Tensor:
    each = []
    for name, values in history.where.items():
        if isinstance(column := columns[name], JoinedColumn):
            each.append(column.listed(history))
        else:
            wanted = keys_in(array_of(values), column.data, name).words().to_pylist()
            each.append(is_in(words := key_words(column), wanted) & (words != ""))
    return tf.reduce_all(each, 0)


def _by_rows(
    config: Config,
    column: CheckedColumn,
    source: FeatureSource,
    events: GraphIds,
    splits: tf.Tensor,
) -> GraphIds:
    """Takes a feature's ids by event, and the offsets that cut the events by row."""
    with column.after_checks():
        events = events._replace(splits=tf.identity(events.splits))
    ids = graph_rules.clean(column.place, lenient(source.of_event.spec), events, None)[0]
    ids = ids._replace(values=tf.cast(ids.values, tf.int64))
    if not source.spec.sequence:
        return ids._replace(splits=tf.gather(ids.splits, splits))
    column.refuse(ids.lengths > 1, several_ids(config, source))
    values, weights = ids.dense(None, 1)
    return GraphIds(values[:, 0], splits, weights[:, 0])


def _numbers(config: Config, name: str, column: Column | JoinedColumn) -> tf.Tensor:
    """Is `sequences.numbers_of`."""
    data = requests.with_request_types(config).data
    kind = (data.sequence_types or {})[name]
    if isinstance(column, JoinedColumn):
        numbers = column.sequence(name)
    elif column.name == data.time:
        numbers = _times(column)[0] // (TIME_UNITS["ns"] // TIME_UNITS[data.time_unit or "s"])
    elif kind == "float32":
        numbers = column.fixed(1)[:, 0]
    else:
        rows = column.whole_numbers(no_int64(name))
        numbers = column.one_each(*rows, several_in_event("number"))[0]
    if name in requests.guessed_floats(config):
        column.refuse(tf.abs(numbers) >= requests.FLOAT32_EXACT, requests.may_be_rounded(name))
    return tf.cast(numbers, kind)
