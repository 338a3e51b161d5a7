"""A request's joined columns, in TensorFlow ops. `_parse/joins` is the definition."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import tensorflow as tf

from tpuinput._config.model import FeatureSource, History, Join
from tpuinput._parse.joins.keys import SEVERAL_VALUES, TIME_SPELLINGS, key_rules
from tpuinput._spec.rules import Parts
from tpuinput.tf._read.columns import Column
from tpuinput.tf._read.joins.stored import ServedRows, ServedSideTable, whole_key
from tpuinput.tf._read.numerals import selected
from tpuinput.tf._read.refusals import CheckedColumn, in_quotes


@dataclass(frozen=True, kw_only=True)
class JoinedColumn(CheckedColumn):
    """It gives what a `Column` would make of the side table's cells."""

    table: ServedSideTable
    rows: tf.Tensor  # For each row of the request, the side table's.

    def ids(self, source: FeatureSource) -> tuple[tf.RaggedTensor, tf.Tensor | None]:
        """Returns ragged int64, and which of them only keep a place, or None if none do."""
        ids, absent = self._checked(self.table.ids[source.path][self.name]).ragged(self.rows)
        return tf.cast(ids, tf.int64), absent

    def weights(self, source: FeatureSource) -> tf.RaggedTensor:
        return self._checked(self.table.weights[source.path]).ragged(self.rows)[0]

    def dense(self) -> tf.Tensor:
        """Returns `[batch, width]`. A missing number is NaN under "standard", and 0 otherwise."""
        return self._checked(self.table.dense[self.name]).dense(self.rows)

    def sequence(self, name: str) -> tf.Tensor:
        """Returns a number a row, for this column's name under `sequences`."""
        return self._checked(self.table.sequences[name]).dense(self.rows)[:, 0]

    def listed(self, history: History) -> tf.Tensor:
        """Tells which rows have a value that the history's `where` lists."""
        stored = self.table.listed[f"{history.name}.{self.name}"]
        return self._checked(stored).dense(self.rows)[:, 0] > 0

    def _checked(self, stored: ServedRows) -> ServedRows:
        if found := stored.faults(self.rows):
            faults, reasons = found
            self.refuse(faults > 0, lambda row: [tf.gather(reasons, faults[row])])
        return stored


def joined_columns(
    join: Join, table: ServedSideTable, names: Sequence[str], columns: Mapping[str, Column]
) -> Iterator[JoinedColumn]:
    """Looks the request's keys up, and yields these columns of the side table."""
    keys = [key_words(columns[name]) for name in join.keys]
    rows, first = table.keys.find(whole_key(keys)), columns[join.keys[0]]

    def key_place(row: tf.Tensor) -> Parts:
        words = [part for key in keys for part in (", ", *in_quotes(key[row]))]
        return [" (key ", *words[1:], f" of [joins.{join.name}])"]

    for name in names:
        yield JoinedColumn(
            name=name,
            prefix=first.prefix,
            row_place=first.row_place,
            checks=first.checks,
            key_places=(key_place,),
            table=table,
            rows=rows,
        )


def key_words(column: Column) -> tf.Tensor:
    """Returns each row's key as a word, or "" if it has none. No side table has that key."""
    rows, plain, absent = column.words(*key_rules(column.name, column.data))
    for pattern, spelling in TIME_SPELLINGS.items():
        plain = tf.strings.regex_replace(plain, pattern, spelling)
    rows = selected(rows.with_values(plain), ~absent)
    column.refuse(rows.row_lengths() > 1, SEVERAL_VALUES.format(column.name))
    return rows.to_tensor("", shape=[None, 1])[:, 0]
