"""`parse`: a config's reading of raw columns, for a served model."""

import re
import shutil
import tempfile
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tpuinput._config.loading import as_config
from tpuinput._config.model import Config, FeatureSource, sources_of, vocabularies_of
from tpuinput._parse.parsers import PADDING
from tpuinput._spec.checks import quoted
from tpuinput._spec.errors import BatchError, ShapeError
from tpuinput._storage.documents import PathLike
from tpuinput.tf._assertions import first_true, plain_python, require
from tpuinput.tf._elements import static_rows
from tpuinput.tf._ids import graph_rules
from tpuinput.tf._read import numerals, spelling
from tpuinput.tf._read.columns import Columns, element_of
from tpuinput.tf._rows import common_rows

_LIST_NAMES = (
    "array|np.array|tensor|Index|list|set|frozenset|deque|dict_keys|dict_values|WrappedArray|"
    "ArraySeq|ArrayBuffer|List"
)


def parse(config: Config | PathLike) -> Any:
    """Returns a function from raw columns to the ids and dense values that `read` gives.

    It uses standard TensorFlow ops alone, so a SavedModel that calls it needs no tpuinput. It is a
    `tf.Module`: keep it as an attribute of what you save, and its vocabularies become assets.

    The function takes a dict with a tensor for each column that a feature or the dense input
    reads; its attribute `columns` names them. `[batch]` text is cells, as a text file has them.
    `[batch, n]` text, ragged or padded with `""`, is lists. Integers and floats are taken as they
    are. It returns `{"features": ..., "dense": ...}` as `read_dataset` does, and a cell that
    `read` would refuse raises `InvalidArgumentError`.

    Args:
        config: A config from `load_config`, or its path.
    """
    return _Parse(_Reading(as_config(config)))


class _Reading:
    """Plain data, which a `tf.Module` would otherwise wrap and try to save."""

    def __init__(self, config: Config) -> None:
        self.config, self.tables = config, list(vocabularies_of(config))
        sources = sources_of(config)
        names = [name for one in sources for name in (*one.columns, one.weights) if name]
        self.columns = tuple(dict.fromkeys([*names, *config.data.dense]))


class _Parse(tf.Module):  # type: ignore[misc]
    def __init__(self, reading: _Reading) -> None:
        super().__init__(name="parse")
        self._reading, self._lines = reading, []
        folder = Path(tempfile.mkdtemp(prefix="tpuinput-"))
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        whole, number = tf.lookup.TextFileIndex.WHOLE_LINE, tf.lookup.TextFileIndex.LINE_NUMBER
        for vocabulary in vocabularies_of(reading.config).values():
            # TensorFlow knows no encodings, so it gets a plain copy.
            (path := folder / f"{vocabulary.digest}.txt").write_bytes(vocabulary.lines())
            with tf.init_scope():
                file = tf.lookup.TextFileInitializer(str(path), tf.string, whole, tf.int64, number)
                self._lines.append(tf.lookup.StaticHashTable(file, -1) if vocabulary.size else None)

    @property
    def columns(self) -> tuple[str, ...]:
        return self._reading.columns

    @plain_python
    def __call__(self, columns: Mapping[str, Any]) -> dict[str, Any]:
        if missing := [name for name in self.columns if name not in columns]:
            raise ShapeError(f"The columns lack {quoted(missing)}.")
        tensors = {name: _as_tensor(name, columns[name]) for name in self.columns}
        known = static_rows(list(tensors), list(tensors.values()))
        size = common_rows(list(tensors), list(tensors.values()))
        lines = dict(zip(self._reading.tables, self._lines, strict=True))
        with tf.control_dependencies([size]):
            return _Raw(self._reading.config, size, lines).parse(tensors, known and known[1])


def _as_tensor(name: str, column: Any) -> Any:
    if not tf.is_tensor(column):
        is_lists = isinstance(column, list) and any(isinstance(row, list) for row in column)
        column = tf.ragged.constant(column) if is_lists else tf.convert_to_tensor(column)
    if column.shape.rank not in (1, 2):
        raise ShapeError(f'column "{name}" has shape {column.shape}. Give [batch] or [batch, n].')
    return column


class _Raw(Columns):
    def __init__(self, config: Config, size: Any, lines: Mapping[str, Any]) -> None:
        super().__init__(config, size)
        self._lines = lines

    def parse(self, columns: Mapping[str, Any], static_size: int | None) -> dict[str, Any]:
        config = self._config
        features = [self._feature(source, columns) for source in sources_of(config)]
        widths = config.dense_widths or [_width(columns[name]) for name in config.data.dense]
        dense = tf.ensure_shape(self._dense(columns, widths), [static_size, sum(widths)])
        with tf.control_dependencies(self._checks):
            dense, splits = tf.identity(dense), [tf.identity(one.splits) for one in features]
        cuts = [tf.ensure_shape(one, [static_size and static_size + 1]) for one in splits]
        ids, weights = [one.values for one in features], [one.weights for one in features]
        return element_of(config, ids, weights, cuts, {"dense": dense})

    def _cells(self, column: str, given: Any) -> Any:
        if given.dtype == tf.string and given.shape.rank == 1 and isinstance(given, tf.Tensor):
            given = tf.strings.strip(given) if self._config.data.strip_spaces else given
            for word in self._config.data.missing:
                given = tf.where(given == word, "", given)
        rows = graph_rules.read(column, given, None)
        return tf.RaggedTensor.from_row_splits(rows.values, rows.splits, validate=False)

    def _refuse_items(self, bad: Any, column: str, items: Any, reason: str) -> Any:
        """Returns what to wait for, so that this error comes before any that it causes."""

        def message() -> list[Any]:
            position = first_true(bad)
            place = self._place(column)(items.value_rowids()[position])
            return [*place, '"', items.values[position], f'" {reason}']

        self._checks.append(require(~tf.reduce_any(bad), message))
        return tf.control_dependencies(self._checks[-1:])

    def _numbers_in(self, column: str, given: Any, separator: str) -> Any:
        cells = self._cells(column, given)
        if cells.dtype != tf.string:
            return tf.cast(cells, tf.float32)
        items = numerals.numerals(cells, separator)
        values, ok = numerals.numbers(items.values, self._config.data.decimal)
        with self._refuse_items(~ok, column, items, "is not a number."):
            return items.with_values(tf.identity(values))

    def _ids(self, source: FeatureSource, column: str, rows: Any) -> Any:
        cells = self._cells(column, rows)
        if cells.dtype != tf.string and not cells.dtype.is_integer:
            raise BatchError(f'column "{column}" holds {cells.dtype.name}. Give integers or text.')
        if source.reads_words:
            return self._ids_of_words(source, column, cells)
        if cells.dtype == tf.uint64:
            values = tf.bitcast(cells.values, tf.int64)
            return _within_int64(source, cells.with_values(values), values < 0)
        if cells.dtype != tf.string:
            return tf.cast(cells, tf.int64)
        if source.parse == "int64_bytes":
            return super()._ids(source, column, cells)
        items = numerals.numerals(cells, source.separator)
        found = (
            numerals.hex_integers(items.values)
            if source.parse == "hex"
            else numerals.decimal_integers(items.values, self._config.data.decimal)
        )
        with self._refuse_items(
            ~found.ok, column, items, f'is no id for parse = "{source.parse}".'
        ):
            values = tf.identity(found.values)
        return _within_int64(source, items.with_values(values), found.wrapped)

    def _ids_of_words(self, source: FeatureSource, column: str, cells: Any) -> Any:
        if cells.dtype == tf.string:
            if source.lists:
                is_list = tf.strings.regex_full_match(cells.values, _list_of_words(source))
                reason = "looks like a list. Give the column as [batch, n] words."
                self._refuse_items(is_list, column, cells, reason)
            cells = numerals.filled(numerals.split(cells, source.separator))
            if self._config.data.hash_floats == "as_integers":
                cells = cells.with_values(self._as_integers(column, cells))
        ids = spelling.ids_of_words(source, cells, self._lines.get(source.spec.table.name))
        words = source.vocabulary
        if words and not words.oov_buckets and source.spec.on_invalid != "drop":
            unknown = (ids.values < 0) & (ids.values != PADDING)
            with self._refuse_items(unknown, column, cells, f"is not in {words.name}."):
                return ids.with_values(tf.identity(ids.values))
        return ids

    def _as_integers(self, column: str, words: Any) -> Any:
        scientific = tf.strings.regex_full_match(words.values, r"-?\d(\.\d+)?[eE]\+\d{1,2}")
        self._refuse_items(scientific, column, words, "is a float. Write its digits.")
        whole = r"(?:\.0*|,0)" if self._config.data.decimal == "," else r"\.0*"
        return tf.strings.regex_replace(words.values, rf"^(-?\d+){whole}$", r"\1")


def _width(column: Any) -> int:
    return (column.shape[1] or 1) if column.shape.rank == 2 else 1


def _list_of_words(source: FeatureSource) -> str:
    """Matches what `read` may take for a list. `[UNK]` and `(no genres listed)` are words."""
    signs = r"""[,'"]""" + (f"|{re.escape(source.separator)}" if source.separator else "")
    bodies = (
        rf"\{start}(\s*|[\d\s.+-]+|[^\{end}]*({signs}).*|\s*[\[({{].*)\{end}"
        for start, end in ("[]", "()", "{}")
    )
    return rf"(?s)\s*({'|'.join(bodies)}|({_LIST_NAMES})\(.*\))\s*"


def _within_int64(source: FeatureSource, ids: Any, wrapped: Any) -> Any:
    """An id past int64 gives way to one with the same remainder, which cleaning treats alike."""
    size, padding = source.spec.table.vocabulary_size, source.spec.padding_id
    alike = (ids.values % size + 2**64 % size) % size + np.int64(2**62 // size * size)
    found = ids.with_values(tf.where(wrapped, alike, ids.values))
    if padding is None or padding < 2**63:
        return found
    if source.weights:
        raise BatchError(f'feature "{source.path}": with weights, padding_id must fit int64 here.')
    kept = ~wrapped | (ids.values != np.int64(padding - 2**64))
    return tf.ragged.boolean_mask(found, ids.with_values(kept))
