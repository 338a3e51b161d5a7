"""A column's cells as numbers, integers or words, in TensorFlow ops. `_parse` is the definition."""

from dataclasses import dataclass, replace

import numpy as np
import tensorflow as tf

from tpuinput._batch.id_batch import Array
from tpuinput._config.model import Data, FeatureSource
from tpuinput._parse import faults
from tpuinput._parse.ids import invalid_id, missing_ids
from tpuinput._parse.numbers import missing_numbers
from tpuinput._parse.spelling import NO_SEPARATOR, Spelling
from tpuinput._spec.rules import Parts
from tpuinput._spec.specs import FeatureSpec
from tpuinput.tf._assertions import first_true
from tpuinput.tf._read import lists, numerals
from tpuinput.tf._read.numerals import is_in, matches, selected
from tpuinput.tf._read.refusals import CheckedColumn
from tpuinput.tf._read.words import spelled


@dataclass(frozen=True)
class Column(CheckedColumn):
    """A column of a request or of some records."""

    cells: tf.RaggedTensor
    may_be_lists: tf.Tensor | bool  # For each value, or for all.
    data: Data

    def position(self, position: int, separator: str) -> "Column":
        rows = self.cells
        if rows.dtype == tf.string:
            rows = self.items(separator or NO_SEPARATOR, nulls=True, of_words=True)
            rows = rows.with_values(tf.where(rows.values == lists.NULL, "", rows.values))
        return replace(self, cells=rows[:, position : position + 1], may_be_lists=True)

    def numbers(self, separator: str) -> tf.RaggedTensor:
        """Returns ragged float32, where a missing number is NaN."""
        if (rows := self.cells).dtype == tf.string:
            rows = self._numerals(separator, nulls=False)
            values, ok = numerals.numbers(rows.values, self.data.decimal)
            self.refuse(~ok, "it is not a number.", rows)
        else:
            values = tf.cast(rows.values, tf.float32)
        if self.data.missing:
            values = tf.where(is_in(values, missing_numbers(self.data)), np.nan, values)
        self.refuse(tf.math.is_inf(values), faults.INFINITE, rows)
        return rows.with_values(values)

    def fixed(
        self,
        width: int,
        required: str | None = None,
        mask: tf.Tensor | bool = True,
        *,
        keeps_nan: bool = False,
    ) -> tf.Tensor:
        """Returns `[batch, width]`. A missing number is 0, or NaN with `keeps_nan`.

        It is refused if `required` names the column.
        """
        lengths = (rows := self.numbers("")).row_lengths()
        numbers = rows.to_tensor(np.nan, shape=[None, width])
        is_empty = (lengths <= 1) & tf.math.is_nan(numbers[:, 0])
        wrong = ~is_empty & (lengths != width)
        self.refuse(wrong, lambda row: faults.wrong_width(lengths[row], width, required))
        if required:
            self.refuse(is_empty & mask, f"{required} is missing.")
        return numbers if keeps_nan else tf.where(tf.math.is_nan(numbers), 0.0, numbers)

    def integers(self, source: FeatureSource) -> tuple[tf.RaggedTensor, tf.Tensor | None]:
        """Returns ragged int64, and which of them only keep a place, or None if none can."""
        rows, spec, is_hex = self.cells, source.spec, source.parse == "hex"
        if rows.dtype == tf.string and source.parse == "int64_bytes":
            sizes = tf.cast(tf.strings.length(rows.values), tf.int64)
            self.refuse(uneven := sizes % 8 != 0, faults.NO_INT64_BYTES, rows)
            if self.skips:
                rows, sizes = (
                    rows.with_values(tf.where(uneven, "", rows.values)),
                    tf.where(uneven, tf.zeros_like(sizes), sizes),
                )
            with self.after_checks():
                values = tf.io.decode_raw(tf.strings.reduce_join(rows.values), tf.int64)
            lengths = tf.reduce_sum(rows.with_values(sizes // 8), axis=1)
            rows = tf.RaggedTensor.from_row_lengths(values, lengths, validate=False)
        if rows.dtype == tf.int64 and not self.data.missing:
            return rows, None
        if rows.dtype == tf.string:
            rows = self._numerals(source.separator, nulls=spec.on_invalid == "drop")
            text = tf.where(rows.values == lists.NULL, "0", rows.values)
            values, wrapped, ok = numerals.integers(text, is_hex, self.data.decimal)
            absent = matches(text, "(?i)nan")
            self.refuse(~ok & ~absent, f'it is no id for parse = "{source.parse}".', rows)
        else:
            values, absent = self._stored_integers(rows)
            values = tf.bitcast(values, tf.int64)
            wrapped = (values < 0) & (rows.dtype == tf.uint64)
        large_padding = [one for one in [spec.padding_id or 0] if one >= 2**63]
        for one in missing_ids(is_hex, self.data) + large_padding:
            is_large = one >= 2**63
            absent |= (values == np.int64(one - 2**64 * is_large)) & (wrapped == is_large)
        # An id past int64 gives way to one with the same remainder, which cleaning treats alike.
        size = spec.table.vocabulary_size
        alike = (values % size + 2**64 % size) % size + np.int64(2**62 // size * size)
        values = tf.where(wrapped, alike, values)
        if rows.dtype == tf.string:
            null = rows.values == lists.NULL
            values, absent = tf.where(null, np.int64(invalid_id(source)), values), absent & ~null
        return rows.with_values(values), absent

    def whole_numbers(self, reason: str) -> tuple[tf.RaggedTensor, tf.Tensor]:
        """Returns ragged int64 and which are missing. `reason` refuses any other number."""
        if (rows := self.cells).dtype == tf.string:
            text = (rows := self._numerals("", nulls=False)).values
            self.refuse(~numerals.numbers(text, self.data.decimal)[1], "it is not a number.", rows)
            values, wrapped, ok = numerals.integers(text, False, self.data.decimal)
            absent = matches(text, "(?i)nan")
            self.refuse((~ok | wrapped) & ~absent, reason, rows)
        else:
            values, absent = self._stored_integers(rows, reason)
            values = tf.bitcast(values, tf.int64)
            self.refuse((values < 0) & (rows.dtype == tf.uint64), reason, rows)
        missing = [one for one in missing_ids(False, self.data) if one < 2**63]
        return rows.with_values(values), absent | is_in(values, missing)

    def one_each(
        self, rows: tf.RaggedTensor, absent: tf.Tensor, reason: str
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns each row's value or 0, and which rows have none. `reason` refuses several."""
        lengths = (rows := selected(rows, ~absent)).row_lengths()
        self.refuse(lengths > 1, reason)
        return rows.to_tensor(shape=[None, 1])[:, 0], lengths == 0

    def words(
        self, source: FeatureSource, spelling: Spelling
    ) -> tuple[tf.RaggedTensor, tf.Tensor, tf.Tensor]:
        """Returns ragged exact spellings, the plain ones, and which only keep a place."""
        rows, data = self.cells, spelling.data
        if rows.dtype != tf.string:
            values, absent = self._stored_integers(rows)
            text = tf.strings.as_string(values)
            text += f"{data.decimal}0" * (rows.dtype.is_floating and spelling.keeps_floats)
            return rows.with_values(text), text, absent | is_in(text, spelling.absent)
        nulls = source.spec.on_invalid == "drop"
        rows = self.items(source.separator, nulls, of_words=True, as_text=not source.lists)
        rows = rows.with_values(tf.strings.strip(rows.values)) if spelling.strips_first else rows
        written = bare = (rows := selected(rows, rows.values != "")).values
        if spelling.strips and not spelling.strips_first:
            bare = tf.strings.strip(written)
        if spelling.refuses_spaces:
            self.refuse(bare != written, faults.SPACES_QUESTION, rows, skippable=False)

        def reason(at: tf.Tensor) -> Parts:
            each = [matches(bare[at], pattern) for pattern in spelling.refused]
            return [tf.gather(list(spelling.refused.values()), first_true(each))]

        absent = is_in(bare, spelling.absent)
        if not self.serving and spelling.whole_float in spelling.refused:
            is_float = matches(bare, spelling.whole_float) & ~absent
            self.refuse(is_float, faults.FLOATS_QUESTION, rows, skippable=False)
        if spelling.refused:
            self.refuse(matches(bare, "|".join(spelling.refused)) & ~absent, reason, rows)
        exact, plain = spelled(spelling, written, bare)
        return rows.with_values(exact), plain, absent | is_in(plain, spelling.absent)

    def items(
        self, separator: str, nulls: bool, *, of_words: bool, as_text: bool = False
    ) -> tf.RaggedTensor:
        """Returns the items of text, empty ones too. Unless `nulls`, a list may hold no null."""
        cells, may_be_lists = self.cells.values, tf.identity(not as_text and self.may_be_lists)
        cells = tf.strings.strip(cells) if self.data.strip_spaces == "cells" else cells
        found, bad = lists.items(cells, may_be_lists, separator, self.data.missing, of_words)
        if of_words and self.data.rules_version == 1:  # Then a request could hold no such list.
            bad = lists.items(cells, may_be_lists, "", (), True)[1]
        reason = "this list is nested, shortened or broken, or the feature has no separator."
        self.refuse(bad, reason, self.cells)
        splits = tf.gather(found.row_splits, self.cells.row_splits)
        rows = tf.RaggedTensor.from_row_splits(found.values, splits, validate=False)
        if not nulls and (separator or not of_words):
            shown = rows.with_values(tf.fill(tf.shape(rows.values), "null"))
            self.refuse(rows.values == lists.NULL, faults.NULL_IN_LIST, shown)
        return rows

    def _numerals(self, separator: str, *, nulls: bool) -> tf.RaggedTensor:
        rows = self.items(separator, nulls, of_words=False)
        text = tf.strings.strip(rows.values)
        return selected(rows.with_values(numerals.plain(text, self.data.missing)), text != "")

    def _stored_integers(
        self, rows: tf.RaggedTensor, reason: str = ""
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns int64 or uint64 values, and which are NaN."""
        if not (values := rows.values).dtype.is_floating:
            wide = values if values.dtype == tf.uint64 else tf.cast(values, tf.int64)
            return wide, tf.zeros_like(values, tf.bool)
        exact = 2 ** (np.finfo(values.dtype.as_numpy_dtype).nmant + 1)
        safe, nan = (tf.abs(values) < exact) & (values == tf.floor(values)), tf.math.is_nan(values)
        self.refuse(~safe & ~nan, reason or faults.rounded(values.dtype.name, exact), rows)
        return tf.cast(tf.where(safe, values, 0), tf.int64), nan


def within_int64(spec: FeatureSpec, ids: Array) -> Array:
    """Trades each id that int64 cannot hold for one that `clean` treats alike."""
    size, ids, large = spec.table.vocabulary_size, ids.copy(), ids >= 2**63
    # Still outside the table, with the same remainder, and far from any padding id.
    base = 2**62 if spec.padding_id is None or spec.padding_id < 2**61 else 2**60
    ids[large] = ids[large] % size + base // size * size
    return ids.astype(np.int64)
