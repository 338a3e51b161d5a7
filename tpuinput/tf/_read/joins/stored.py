"""A side table as a SavedModel carries it: its keys, and its columns as Python has parsed them."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf
from pyarrow import compute

from tpuinput._batch import runs
from tpuinput._batch.id_batch import Array, IdBatch, width_of, with_values
from tpuinput._config import model
from tpuinput._config.columns import name_in_log, used_joins
from tpuinput._config.histories.requests import with_request_types
from tpuinput._config.model import Config, FeatureSource, Join
from tpuinput._parse import faults
from tpuinput._parse.columns import with_missing
from tpuinput._parse.features import strict_ids
from tpuinput._parse.histories.events import listed_in
from tpuinput._parse.histories.sequences import sequence_in
from tpuinput._parse.joins.keys import KeyIndex
from tpuinput._parse.joins.side_table import ParseRows, SideTable, side_table
from tpuinput._parse.numbers import fixed_numbers, number_rows
from tpuinput._parse.rows import narrowed
from tpuinput._spec.rules import Fault
from tpuinput.tf._read.columns import within_int64
from tpuinput.tf._read.joins.assets import AssetArray, AssetWords
from tpuinput.tf._read.words import asset_folder

_WORDED_CELLS = 100  # Of a column. Their reasons are constants of the graph.
_BAD_CELL = "the side table's cell cannot be read. tpuinput.parse tells why."
_EMPTY_STEP = "a step is empty, which a served side table cannot hold. Give each step an id."


class ServedRows(tf.Module):  # type: ignore[misc]
    """One parsed column. After the rows that have a key comes an empty one, for no match.

    Args:
        rows: Those that have a key, with the flags of `_parse/columns.py`.
        empty: What an empty cell gives.
        reasons: By row, why its cell is refused.
        path: The start of its files' names.
    """

    def __init__(self, rows: IdBatch, empty: IdBatch, reasons: dict[int, str], path: Path) -> None:
        super().__init__(name="rows")

        def stored(part: str, values: Array) -> AssetArray:
            return AssetArray(values, Path(f"{path}.{part}"))

        self._width, self._size, values = width_of(rows), len(rows.values), rows.values
        self._offsets = self._absent = self._faults = None
        if len(empty.values):  # Dense numbers, of which every row has as many.
            values = np.concatenate([values, empty.values]).reshape(len(rows) + 1, -1)
        elif self._width <= 0:
            self._offsets = stored("offsets", narrowed(np.append(rows.offsets, self._size)))
        self._values = stored("values", narrowed(values))
        if rows.weights is not None and (absent := np.isnan(rows.weights)).any():
            self._absent = stored("absent", absent)
        numbers = {reason: n for n, reason in enumerate(dict.fromkeys(["", *reasons.values()]))}
        self._reasons = tuple(numbers)
        if reasons:
            of_rows = np.zeros(len(rows) + 1, np.uint8)
            of_rows[list(reasons)] = [numbers[reason] for reason in reasons.values()]
            self._faults = stored("faults", of_rows)

    def dense(self, rows: tf.Tensor) -> tf.Tensor:
        """Returns `[rows, width]` of a dense column."""
        return self._values.gather(rows)

    def ragged(self, rows: tf.Tensor) -> tuple[tf.RaggedTensor, tf.Tensor | None]:
        """Returns the rows of any other, and which values only keep a place, or None if none do."""
        if self._offsets is None:
            cuts = (tf.minimum(one * self._width, self._size) for one in (rows, rows + 1))
        else:
            cuts = (tf.cast(self._offsets.gather(one), tf.int64) for one in (rows, rows + 1))
        at = tf.ragged.range(*cuts)
        absent = None if self._absent is None else self._absent.gather(at.values)
        return at.with_values(self._values.gather(at.values)), absent

    def faults(self, rows: tf.Tensor) -> tuple[tf.Tensor, Sequence[str]] | None:
        """Returns the place of each row's fault among some reasons, where 0 is for no fault."""
        if self._faults is None:
            return None
        return tf.cast(self._faults.gather(rows), tf.int32), list(self._reasons)


class ServedSideTable(tf.Module):  # type: ignore[misc]
    """What a model reads of one side table.

    Attributes:
        keys: From what `whole_key` gives to a row.
        ids: By a feature's path, and then by column.
        weights: By the path of the feature that they weigh.
        dense: By column.
        widths: The numbers in each of those.
        sequences: By their names under `[data]`.
        listed: By a history's column under its `where`: 1 for a value that counts, or 0.
    """

    def __init__(self, config: Config, join: Join) -> None:
        super().__init__(name="side_table")
        table, names, data = side_table(config, join), used_joins(config)[join], config.data
        folder, files = asset_folder(self), iter(range(2**31))

        def stored(
            name: str, parse: ParseRows, *more: Any, fit: Callable[[IdBatch], IdBatch] = lambda x: x
        ) -> ServedRows:
            column, keyed = table.parsed(name, parse, *more), table.index.rows
            rows = column.rows if len(keyed) == len(table) else runs.take(column.rows, keyed)
            reasons = {}
            if rows.weights is not None:
                gaps = faults.rows_holding(rows.offsets, rows.weights == 0)
                reasons = dict.fromkeys(gaps.tolist(), _EMPTY_STEP)
            if column.is_bad is not None:
                bad = np.flatnonzero(column.is_bad[keyed]).tolist()
                why = partial(_reason, table, name, lambda cell: parse(cell, data, *more))
                reasons |= dict.fromkeys(bad, _BAD_CELL)
                reasons |= {row: why(keyed[row]) for row in bad[:_WORDED_CELLS]}
            path = folder / f"{join.name}-{next(files)}"
            return ServedRows(fit(rows), column.empty, reasons, path)

        self.keys = AssetWords(_whole_keys(table.index), folder / f"{join.name}-keys")
        self.ids, self.weights = dict[str, dict[str, ServedRows]](), dict[str, ServedRows]()
        self.dense, self.widths = dict[str, ServedRows](), dict[str, int]()
        for source in (one.of_event for one in model.sources_of(config)):
            self.ids[source.path] = {
                name: stored(name, strict_ids, source, fit=partial(_as_int64, source))
                for name in source.columns
                if name in names
            }
            if source.weights and source.weights in names:
                self.weights[source.path] = stored(source.weights, number_rows, source.separator)
        for at, (name, transform) in enumerate(zip(data.dense, data.transforms, strict=True)):
            if name in names:
                width = config.dense_widths[at] if config.dense_widths else table.width(name)
                self.dense[name] = stored(name, fixed_numbers, width, transform == "standard")
                self.widths[name] = width
        self.sequences, self.listed = dict[str, ServedRows](), dict[str, ServedRows]()
        for name, kind in (with_request_types(config).data.sequence_types or {}).items():
            if name_in_log(name) in names:
                self.sequences[name] = stored(name_in_log(name), sequence_in, name, kind)
        for history in model.histories_of(config):
            for name, values in history.where.items():
                if name in names:
                    self.listed[f"{history.name}.{name}"] = stored(name, listed_in, name, values)


def whole_key(words: Sequence[tf.Tensor]) -> tf.Tensor:
    """Joins the words of a key's columns. Their lengths tell "a" and "bc" from "ab" and "c"."""
    lengths = [tf.strings.as_string(tf.strings.length(one)) for one in words[:-1]]
    return tf.strings.join([*lengths, *words], ":")


def _whole_keys(index: KeyIndex) -> pa.Array:
    """Is `whole_key` of the rows that have one."""
    words = [one.words().take(one.numbers[index.rows]) for one in index.columns]
    lengths = (compute.binary_length(one).cast(pa.large_string()) for one in words[:-1])
    parts = [one.cast(pa.large_binary()) for one in (*lengths, *words)]
    return compute.binary_join_element_wise(*parts, pa.scalar(b":", pa.large_binary()))


def _reason(table: SideTable, name: str, parse: Callable[[pa.Array], object], row: int) -> str:
    try:
        parse(table.cells(name, np.array([row])))
    except Fault as fault:
        return fault.reason
    return _BAD_CELL


def _as_int64(source: FeatureSource, ids: IdBatch) -> IdBatch:
    if ids.values.dtype.kind == "i":
        return ids
    if (padding := source.spec.padding_id) is not None and padding >= 2**63:
        ids = with_missing(ids, ids.values == padding)
    return with_values(ids, within_int64(source.spec, ids.values))
