"""The rules of `_files/chunks.py` in the graph, for a batch of rows. A test holds them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tpuinput._config.model import Config, FeatureSource, dense_widths, sources_of, structure_of
from tpuinput._parse.parsers import PADDING
from tpuinput._spec import rules
from tpuinput.tf._assertions import first_true, require
from tpuinput.tf._ids import graph_rules
from tpuinput.tf._read import spelling


def element_of(
    config: Config,
    ids: Sequence[Any],
    weights: Sequence[Any],
    splits: Sequence[Any],
    others: Mapping[str, Any],
) -> dict[str, Any]:
    """Builds an element of `read_dataset` from each feature's flat values and row splits."""

    def nest(flats: Sequence[Any]) -> Any:
        return structure_of(config).unflatten(
            None if flat is None else tf.RaggedTensor.from_row_splits(flat, cuts, validate=False)
            for flat, cuts in zip(flats, splits, strict=True)
        )

    gains = [w if s.weights else None for s, w in zip(sources_of(config), weights, strict=True)]
    weighted = any(source.weights for source in sources_of(config))
    features = (nest(ids), nest(gains)) if weighted else nest(ids)
    return {"features": features, **others}


class Columns:
    """The part that serving shares: from ragged columns to features and dense input."""

    def __init__(self, config: Config, size: Any) -> None:
        self._config, self._size = config, size
        self._checks: list[Any] = []

    def _place(self, column: str) -> graph_rules.Place:
        return lambda row: ["row ", row, f', column "{column}": ']

    def _numbers_in(self, column: str, given: Any, separator: str) -> Any:
        return given

    def _dense(self, columns: Mapping[str, Any], widths: Sequence[int]) -> Any:
        data, parts = self._config.data, [tf.zeros([self._size, 0])]
        for name, width in zip(data.dense, widths, strict=True):
            rows = self._numbers_in(name, columns[name], "")
            is_vector = width > 1
            parts.append(
                self._vectors(name, rows, width)
                if is_vector
                else self._scalars(name, rows)[:, None]
            )
        return spelling.dense_input(data, parts)

    def _refuse(self, bad: Any, column: str, reason: Callable[[Any], rules.Parts]) -> None:
        """Fails at the first row that `bad` marks."""

        def message() -> rules.Parts:
            row = first_true(bad)
            return [*self._place(column)(row), *reason(row)]

        self._checks.append(require(~tf.reduce_any(bad), message))

    def _feature(self, source: FeatureSource, columns: Mapping[str, Any]) -> graph_rules.Rows:
        ids = tf.concat([self._ids(source, name, columns[name]) for name in source.columns], 1)
        weights = None
        if name := source.weights:
            given = self._numbers_in(name, columns[name], source.separator)
            weights = self._weights(name, ids, given)
        rows = graph_rules.Rows(ids.values, ids.row_splits, weights)
        if source.reads_words:
            rows = rows.select(rows.values != PADDING)
        if rules.may_refuse_ids(source.spec):  # Only the refusals count: the ids go on as they are.
            place, stored = self._place(source.columns[0]), graph_rules.Rows(*rows[:2])
            self._checks.append(graph_rules.clean(place, source.spec, stored, mask=None)[0].splits)
        return rows

    def _ids(self, source: FeatureSource, column: str, rows: Any) -> Any:
        if source.reads_words:
            return spelling.ids_of_words(source, rows)
        if rows.dtype != tf.string:
            return rows
        broken = tf.reduce_any(rows.with_values(tf.strings.length(rows.values) % 8 != 0), 1)
        self._refuse(broken, column, lambda _: ["its length is no multiple of 8 bytes."])
        with tf.control_dependencies(self._checks[-1:]):
            return spelling.little_endian_ids(rows)

    def _vectors(self, column: str, rows: Any, width: int) -> Any:
        lengths = rows.row_lengths()
        self._refuse(
            (lengths > 0) & (lengths != width),
            column,
            lambda row: ["it has ", lengths[row], f" numbers, and the first rows have {width}."],
        )
        numbers = tf.cast(rows, tf.float32).to_tensor(shape=[self._size, width])
        infinite = tf.reduce_any(tf.math.is_inf(numbers), 1)
        self._refuse(infinite, column, lambda _: ["the number is not a finite float32."])
        return numbers

    def _weights(self, column: str, ids: Any, rows: Any) -> Any:
        counts, found = ids.row_lengths(), rows.row_lengths()
        wrong = (counts > 0) & (counts != found)
        self._refuse(wrong, column, lambda row: rules.uneven_weights(counts[row], found[row]))
        weights = graph_rules.Rows(rows.values, rows.row_splits, rows.values)
        used = weights.select(tf.gather(counts > 0, rows.value_rowids()))
        used = graph_rules.finite_weights(self._place(column), used)
        self._checks.append(used.splits)
        return used.weights

    def _scalars(self, column: str, rows: Any) -> Any:
        if rows.dtype == tf.float32:  # NaN stands for no number.
            stored = graph_rules.Rows(rows.values, rows.row_splits)
            kept = stored.select(~tf.math.is_nan(rows.values))
            rows = tf.RaggedTensor.from_row_splits(kept.values, kept.splits, validate=False)
        self._refuse(
            rows.row_lengths() > 1, column, lambda _: ["a label or dense column holds one number."]
        )
        numbers = tf.cast(rows, tf.float32).to_tensor(float("nan"), shape=[self._size, 1])[:, 0]
        self._refuse(
            tf.math.is_inf(numbers), column, lambda _: ["the number is not a finite float32."]
        )
        return numbers


class Parser(Columns):
    def __init__(
        self, config: Config, size: int, path_of: Callable[[Any], Any], numbers: Any
    ) -> None:
        super().__init__(config, size)
        self._path_of, self._numbers = path_of, numbers

    def parse(self, columns: Mapping[str, Any]) -> tuple[Any, ...]:
        """Returns each feature's ids, weights and row splits, and the element's other keys."""
        data, mask = self._config.data, self._numbers > 0
        features = [self._feature(source, columns) for source in sources_of(self._config)]
        others = {"dense": self._dense(columns, dense_widths(self._config))}

        def required(name: str, what: str) -> Any:
            numbers = tf.where(mask, self._scalars(name, columns[name]), 0.0)
            self._refuse(tf.math.is_nan(numbers), name, lambda _: [f"{what} is missing."])
            return numbers

        if labels := [required(name, "the label") for name in data.labels]:
            others["label"] = labels[0] if isinstance(data.label, str) else tf.stack(labels, 1)
        if name := data.sample_weight:
            weights = others["sample_weight"] = required(name, "the sample weight")
            self._refuse(weights < 0, name, lambda _: ["a sample weight cannot be negative."])
        for name in data.keep:
            several = columns[name].row_lengths() > 1
            self._refuse(several, name, lambda _: ["a column under keep holds one value here."])
            kept = columns[name].to_tensor(shape=[self._size, 1])[:, 0]
            others.setdefault("keep", {})[name] = kept

        with tf.control_dependencies(self._checks):
            others["mask"] = tf.identity(mask)
            splits = [tf.ensure_shape(rows.splits, [self._size + 1]) for rows in features]
        return [one.values for one in features], [one.weights for one in features], splits, others

    def _place(self, column: str) -> graph_rules.Place:
        return lambda row: [
            self._path_of(row),
            ", record ",
            self._numbers[row],
            f', column "{column}": ',
        ]
