"""`parse`: a config's reading of raw columns, for a served model."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import tensorflow as tf

from tpuinput._config import model
from tpuinput._config.columns import (
    for_serving,
    history_of,
    input_columns,
    join_of,
    needed_columns,
    position_in,
    separator_of,
    used_joins,
)
from tpuinput._config.histories import requests, views
from tpuinput._config.loading import as_config
from tpuinput._config.model import Config
from tpuinput._parse.spelling import spelling_of
from tpuinput._spec.checks import quoted
from tpuinput._spec.errors import ShapeError
from tpuinput._spec.rules import Parts
from tpuinput._storage.documents import PathLike
from tpuinput.tf._assertions import plain_python
from tpuinput.tf._elements import static_rows
from tpuinput.tf._ids.graph_rules import GraphIds, Place, read
from tpuinput.tf._read import features, histories
from tpuinput.tf._read.columns import Column
from tpuinput.tf._read.joins.joined import joined_columns
from tpuinput.tf._read.joins.stored import ServedSideTable
from tpuinput.tf._read.numerals import matches
from tpuinput.tf._read.words import VocabularyLookup
from tpuinput.tf._rows import Component, common_rows


def parse(config: Config | PathLike) -> "ParseModule":
    """Returns a function that turns a request's raw columns into ids and dense values, in a graph.

    The function gives the same values as `read` does in training. It uses only standard TensorFlow
    ops, so a SavedModel that calls it needs no tpuinput. It is a `tf.Module`: keep it as an
    attribute of the object that you save, and its vocabularies and side tables become assets. Side
    tables are read by this call, and only the columns that the model uses are kept.

    The function takes a dict of tensors, with one for each name in its `columns` attribute. Those
    are the columns that a feature or the dense input reads; for a joined column, the key. It needs
    no label.

    | A column's tensor | Means |
    |---|---|
    | `[batch]` strings | One cell a row, as in a text file |
    | `[batch, n]` strings, ragged or padded with `""` | One list a row |
    | Numbers | The same as in a file. A float must be whole to be hashed, looked up or joined |

    A history's column, such as `"seen.movieId"`, has one more dimension for each row's events,
    oldest first. There `""` is an event with an empty value. So a padded tensor also needs
    `"seen/length"`, the number of events in each row, while a ragged tensor does not. The history's
    `where` filter is applied if the dict has its columns.

    Args:
        config: A config from `load_config`, or its path.

    Returns:
        A callable `tf.Module`. It returns a dict with `"features"`, `"dense"`, `"mask"`, and any
        `"lengths"` and `"sequences"`, as `read_dataset` has them, so a Keras model takes it whole.
        The ids are not yet cleaned; the Keras layer does that. It raises `ShapeError` for a missing
        or misshapen column. It raises `tf.errors.InvalidArgumentError` for a cell that `read` would
        refuse, including a side table's cell that a row matches.

    Raises:
        SpecError: The config is invalid, or is a prepared config with histories. For the latter,
            pass `config.prepared_from`.

    Example:
        >>> import tensorflow as tf
        >>> import tpuinput.tf
        >>> parser = tpuinput.tf.parse("configs/movielens.toml")
        >>> sorted(parser.columns)
        ['movieId', 'userId']
        >>> batch = parser({"userId": tf.constant(["7", ""]), "movieId": tf.constant(["1", "2"])})
        >>> batch["features"]["user"].to_list()
        [[7], []]
    """
    return ParseModule(as_config(config))


class ParseModule(tf.Module):  # type: ignore[misc]
    """The function that `parse` returns."""

    def __init__(self, config: Config) -> None:
        super().__init__(name="parse")
        requests.refuse_prepared(config, "tpuinput.tf.parse")
        config = for_serving(replace(config, prepared_from=None))  # Prepared rows are read as such.
        self._config, self._lines = model.detached(config), dict[str, VocabularyLookup]()
        self._sides = {join.name: ServedSideTable(config, join) for join in used_joins(config)}
        self._data = model.value_rules(config.data, is_text=True)
        for source in model.sources_of(config):
            table, vocabulary = source.spec.table.name, source.vocabulary
            is_joined = all(join_of(config, name) for name in source.columns)
            if vocabulary and vocabulary.size and table not in self._lines and not is_joined:
                self._lines[table] = VocabularyLookup(vocabulary, spelling_of(source, self._data))

    @property
    def columns(self) -> tuple[str, ...]:
        """The names of the columns that a request must have."""
        return input_columns(self._config)

    @plain_python
    def __call__(self, columns: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the batch for a dict of raw columns, in the forms that `parse` describes."""
        config, optional = self._config, self._data.optional
        given, missing = dict[str, tuple[int, int]](), []  # With the ranks that each may have.
        for name in self.columns:
            history, whole = history_of(model.histories_of(config), name), _whole(name, columns)
            if whole in columns:
                given[whole] = 1, 2
            elif (history.own_name(name) if history else name) not in optional:
                missing.append(name)
        if missing:
            raise ShapeError(f"The columns lack {quoted(missing)}. Give a dict of tensors.")
        for history in model.histories_of(config):
            given |= dict.fromkeys(histories.given_lists(config, history, columns), (2, 3))
            given |= dict.fromkeys({requests.length_column(history)} & columns.keys(), (1, 2))
        tensors = {name: _as_tensor(name, columns[name], ranks) for name, ranks in given.items()}
        known = static_rows(list(tensors), list(tensors.values()))
        size = common_rows(list(tensors), list(tensors.values()))
        checks, ids, sequences = list[tf.Tensor](), dict[str, GraphIds](), dict[str, tf.Tensor]()
        with tf.control_dependencies([size]):
            row_config = views.of_rows(config)
            cells = dict(self._columns(checks, "", row_config, tensors, size, _place))
            for history in model.histories_of(config):
                columns_of = partial(self._columns, checks, prefix := f"{history.name}.")
                found = histories.parsed_history(
                    config, history, tensors, size, columns_of, self._lines
                )
                cells |= {prefix + name: column for name, column in found.columns.items()}
                ids, sequences = ids | found.ids, sequences | found.sequences
            widths = (self._width(name, tensors.get(name)) for name in config.data.dense)
            config = model.with_dense_widths(config, config.dense_widths or tuple(widths))
            others: dict[str, Any] = {"sequences": sequences} if sequences else {}
            others["mask"] = tf.ones([size], tf.bool)
            return features.parsed(config, cells, self._lines, known and known[1], ids, **others)

    def _columns(
        self,
        checks: list[tf.Tensor],
        prefix: str,
        config: Config,
        tensors: Mapping[str, Component],
        size: tf.Tensor,
        place: Place,
    ) -> features.Columns:
        """Returns what a config with no history reads, of a request's rows or of their events."""
        data, blank, cells = self._data, "", {}
        if data.missing and data.rules_version == 1:
            data, blank = replace(data, missing=()), model.missing_cell(data)
        for name in needed_columns(config):
            whole = _whole(name, tensors)
            tensor = tensors[whole] if whole in tensors else tf.fill([size], "")
            if blank and tensor.dtype == tf.string and tensor.shape.rank == 1:
                tensor = tf.where(matches(tensor, blank), "", tensor)
            flat, is_cells = read(name, tensor, None), tensor.shape.rank == 1
            rows = flat.ragged(flat.values)
            column = Column(
                rows, is_cells, data, name=name, prefix=prefix, row_place=place, checks=checks
            )
            position, separator = position_in(name)[1], separator_of(config, name)
            cells[name] = column if whole == name else column.position(position, separator)
        return cells | {
            one.name: one
            for join, names in used_joins(config).items()
            for one in joined_columns(join, self._sides[join.name], names, cells)
        }

    def _width(self, name: str, given: Component | None) -> int:
        """Returns the numbers in a dense column, where the config does not say."""
        if join := join_of(self._config, name):
            return self._sides[join.name].widths[name]
        if given is not None and given.shape.rank == 2 and given.shape[1]:
            return int(given.shape[1])
        statistics, data = model.statistics_of(self._config), self._data
        if statistics and data.transforms[data.dense.index(name)] == "standard":
            return len(statistics.moments(name).mean)
        return 1


def _place(row: tf.Tensor) -> Parts:
    return ["row ", row]


def _whole(name: str, given: Mapping[str, Any]) -> str:
    """Returns "X" for a position such as "X[0]", unless that is given itself."""
    return name if name in given else position_in(name)[0]


def _as_tensor(name: str, column: Any, ranks: tuple[int, int]) -> Component:
    if not tf.is_tensor(column):
        is_lists = isinstance(column, list) and any(isinstance(row, list) for row in column)
        make = tf.ragged.constant if is_lists else tf.convert_to_tensor
        try:
            is_float = (tensor := make(column)).dtype == tf.float32 and isinstance(column, list)
        except (TypeError, ValueError):
            way_out = 'Write a missing cell as "", or use tpuinput.parse, which takes any table.'
            raise ShapeError(
                f'column "{name}" cannot be converted to a tensor. {way_out}'
            ) from None
        column = make(column, dtype=tf.float64) if is_float else tensor
    if column.shape.rank not in ranks or (ranks == (2, 3) and isinstance(column, tf.SparseTensor)):
        forms = "[batch] or [batch, n]" if 1 in ranks else f"{requests.LISTS}, ragged or dense"
        raise ShapeError(f'column "{name}" has shape {column.shape}. Give {forms}.')
    return column
