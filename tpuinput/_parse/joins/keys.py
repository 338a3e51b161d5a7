"""Finds a side table's row by its key. A key is a word, so 7, "7" and 7.0 are the same one."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import compute

from tpuinput._batch.id_batch import Array, select, width_of
from tpuinput._config import _words
from tpuinput._config.columns import one_word
from tpuinput._config.model import Data, FeatureSource
from tpuinput._parse import _cells
from tpuinput._parse.faults import BadCells
from tpuinput._parse.spelling import Spelling, spelling_of
from tpuinput._parse.words import readable_words
from tpuinput._sources import layouts
from tpuinput._sources.layouts import ArrowColumn, buffers_of, matches

SEVERAL_VALUES = 'a key must be one value, but this is a list. For its first item, write "{}[0]".'
# Writers spell one time in several ways. In order, these give a time in UTC one spelling, which at
# midnight is its date. The TensorFlow parser shares them.
TIME_SPELLINGS = {
    r"^(\d{4}-\d\d-\d\d)[T ](\d\d:\d\d:\d\d)(?:(\.\d*[1-9])0*|\.0*)? ?(?:Z|UTC|\+00|\+00:?00)?$": (
        r"\1 \2\3"
    ),
    r"^(\d{4}-\d\d-\d\d) 00:00:00$": r"\1",
}
_INTEGER = r"^(0|-?[1-9][0-9]*)$"  # As one is spelled when it is stored.


class Keys(NamedTuple):
    """A column of keys."""

    values: pa.Array  # Words as bytes, or int64.
    places: Array | None  # Each row's among those, or -1 if it has no key. None for 0, 1, 2...

    def by_row(self, found: Array) -> Array:
        """Takes a number for each value, and returns each row's, or -1."""
        return found if self.places is None else np.append(found, np.int32(-1))[self.places]

    def words(self) -> pa.Array:
        if self.values.type != pa.int64():
            return self.values
        return self.values.cast(pa.large_string()).view(pa.large_binary())


def key_rules(name: str, data: Data) -> tuple[FeatureSource, Spelling]:
    """A key 260.0 is 260 whatever `hash_floats` says, since no id depends on its spelling."""
    source = one_word(name)
    return source, spelling_of(source, replace(data, hash_floats="as_integers"))


def keys_in(column: ArrowColumn, data: Data, name: str) -> Keys:
    column, (source, spelling) = layouts.plain(column), key_rules(name, data)
    if integers := _plain_integers(column):  # No word is needed.
        numbers, is_absent = integers
        if absent := [word for word in spelling.absent_words if re.fullmatch(_INTEGER, word)]:
            is_absent |= np.isin(numbers, _integers_among(pa.array(absent, pa.large_binary()))[0])
        if not is_absent.any():
            return Keys(pa.array(numbers), None)
        return Keys(
            pa.array(numbers[~is_absent]), np.where(is_absent, -1, np.cumsum(~is_absent) - 1)
        )
    if pa.types.is_timestamp(column.type):
        column = column.view(pa.timestamp(column.type.unit))  # It is stored in UTC.
    words = readable_words(column, spelling.data, source)
    words = words._replace(plain=_with_plain_times(words.plain))
    rows = words.rows if words.rows.weights is None else select(words.rows, words.rows.weights > 0)
    if width_of(rows) == 1:
        return Keys(words.plain, rows.values)
    if len(several := np.flatnonzero((lengths := np.diff(rows.offsets)) > 1)):
        raise BadCells(several, [SEVERAL_VALUES.format(name)])
    places = np.full(len(lengths), -1)
    places[lengths > 0] = rows.values
    return Keys(words.plain, places)


def _with_plain_times(words: pa.Array) -> pa.Array:
    stored, cuts = buffers_of(words)
    long = cuts[:-1][np.diff(cuts) >= len("2024-01-31 00:00:00")]
    if (stored[long + len("2024-01-31 00")] == ord(":")).any():  # Few columns need the patterns.
        for pattern, plain in TIME_SPELLINGS.items():
            words = compute.replace_substring_regex(words, pattern, plain)
    return words


def _plain_integers(column: pa.Array) -> tuple[Array, Array] | None:
    """Returns each cell as an int64, and which cells are empty; or None if one is anything else."""
    if column.type.id in layouts.TEXT_TYPES:
        numbers = _cells.plain_integers(*buffers_of(column))
        if numbers is None:
            return None
        return numbers, (numbers == np.iinfo(np.int64).min) | _nulls_in(column)
    if pa.types.is_integer(column.type) and column.type != pa.uint64():
        filled = column.fill_null(0) if column.null_count else column
        return filled.to_numpy().astype(np.int64, copy=False), _nulls_in(column)
    return None


def _nulls_in(column: pa.Array) -> Array:
    return np.array(column.is_null()) if column.null_count else np.zeros(len(column), bool)


def _integers_among(words: pa.Array) -> tuple[Array, Array]:
    """Returns the words that spell an int64, as numbers, and their places."""
    places = np.flatnonzero(matches(words, _INTEGER))
    wide = np.diff(buffers_of(words)[1])[places] > 18
    fits = [-(2**63) <= int(word[:21]) < 2**63 for word in words.take(places[wide]).to_pylist()]
    places = np.delete(places, np.flatnonzero(wide)[~np.array(fits, bool)])
    return words.take(places).cast(pa.int64()).to_numpy(), places


def _as_words(numbers: Array) -> tuple[Array, Array]:
    """Returns the bytes of each number, or of each row of them, as a `WordTable` takes words."""
    size = numbers.itemsize * int(np.prod(numbers.shape[1:]))
    stored = np.ascontiguousarray(numbers).view(np.uint8).ravel()
    return stored, np.arange(0, size * len(numbers) + 1, size)


class KeyColumn:
    """Numbers the values of a side table's key column from 0, in the order that they come."""

    def __init__(self, parts: Sequence[Keys]) -> None:
        self._is_integers = all(one.values.type == pa.int64() for one in parts)
        values = pa.concat_arrays([x.values if self._is_integers else x.words() for x in parts])
        self._table = _words.WordTable()
        numbers = self._table.add(*self._stored(values))
        cuts = np.cumsum([len(one.values) for one in parts])
        self.numbers = np.concatenate(list(map(Keys.by_row, parts, np.split(numbers, cuts))))
        is_new = np.diff(np.maximum.accumulate(numbers), prepend=-1) > 0
        self._distinct = Keys(values.filter(is_new), None)

    def __len__(self) -> int:
        return len(self._distinct.values)

    def words(self) -> pa.Array:
        """Returns the word that has each number."""
        return self._distinct.words()

    def find(self, keys: Keys) -> Array:
        """Returns the number of each row's key, or -1."""
        if (keys.values.type == pa.int64()) == self._is_integers:
            return keys.by_row(self._table.find(*self._stored(keys.values)))
        table, numbers = self._of_other_type
        return keys.by_row(numbers[table.find(*self._stored(keys.values))])

    @cached_property
    def _of_other_type(self) -> tuple[_words.WordTable, Array]:
        """A table of the keys as words if they are integers, and the other way round."""
        table, words = _words.WordTable(), self.words()
        if self._is_integers:
            numbers = table.add(*buffers_of(words))
        else:
            integers, numbers = _integers_among(words)
            table.add(*_as_words(integers))
        return table, np.append(numbers, -1).astype(np.int32)

    @staticmethod
    def _stored(values: pa.Array) -> tuple[Array, Array]:
        return _as_words(values.to_numpy()) if values.type == pa.int64() else buffers_of(values)


class KeyIndex:
    """From a key of one column or several to its row.

    Attributes:
        columns: The side table's key columns.
        rows: Its rows that have a whole key. No other can be found.
        repeat: The first row whose key an earlier one has, and that one; or None.
    """

    def __init__(self, columns: Sequence[KeyColumn]) -> None:
        self.columns, self._combinations = columns, _words.WordTable()
        numbers = np.stack([one.numbers for one in columns], axis=1)
        self.rows = np.flatnonzero(numbers.min(axis=1) >= 0).astype(np.int32)
        numbers = numbers[self.rows]
        count = len(columns[0])
        if columns[1:]:
            numbers, count = self._combinations.add(*_as_words(numbers)), len(numbers)
        numbers = numbers.ravel()
        self._row_of = np.full(count + 1, -1, np.int32)  # The last is for -1.
        self._row_of[numbers[::-1]] = self.rows[::-1]  # Of several, the first stays.
        self._are_rows = np.array_equal(self._row_of[:-1], np.arange(count))
        self.repeat = None
        for at in np.flatnonzero(self._row_of[numbers] != self.rows)[:1]:
            self.repeat = int(self.rows[at]), int(self._row_of[numbers[at]])

    def find(self, keys: Sequence[Keys]) -> Array:
        """Returns the side table's row for each key, or -1."""
        each = list(map(KeyColumn.find, self.columns, keys))
        found = self._combinations.find(*_as_words(np.stack(each, 1))) if each[1:] else each[0]
        return found if self._are_rows else self._row_of.take(found)
