"""A column as words, and the id that a hash or a vocabulary gives each."""

from decimal import Decimal
from functools import lru_cache, partial
from typing import NamedTuple

import farmhash
import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike
from pyarrow import compute

from tpuinput._batch.id_batch import Array, IdBatch, uniform, with_values
from tpuinput._config import _words
from tpuinput._config.model import Data, FeatureSource
from tpuinput._config.vocabulary import Vocabulary, loaded
from tpuinput._parse import _cells, columns, faults
from tpuinput._parse.columns import Walk, cells_of, checked, stored_numbers, with_missing
from tpuinput._parse.ids import invalid_id, stored_ids
from tpuinput._parse.spelling import NO_SEPARATOR, Spelling, spelling_of
from tpuinput._sources import layouts
from tpuinput._sources.layouts import ArrowColumn, buffers_of
from tpuinput._spec.rules import Fault
from tpuinput._spec.specs import FeatureSpec, TableSpec

_NULL = -1  # The place of a null in a list.
_TEXT = pa.large_string()
_END_ZEROS = r"(\.\d*[1-9])0+|\.0+"


class Words(NamedTuple):
    rows: IdBatch  # Its values are places among the words.
    exact: pa.Array  # The bytes that `Spelling.exact` gives. A word may appear twice.
    plain: pa.Array  # Those of `Spelling.plain`, for the same words.
    unreadable: faults.Unreadable | None = None  # Its cells gave no word.

    def rows_with(self, places: ArrayLike) -> Array:
        """Returns the row of each use of these words."""
        return faults.rows_holding(self.rows.offsets, np.isin(self.rows.values, places))


def words_in(column: ArrowColumn, data: Data, source: FeatureSource) -> Words:
    spelling = spelling_of(source, data)
    spaces = 2 if spelling.strips_first else int(data.strip_spaces == "cells")
    words = _as_written(column, spelling, source, spaces, keep_empty=False)
    stored, cuts = buffers_of(words.exact)
    changes, absent, refused = {}, [], {}
    for place in _cells.odd_words(stored, cuts, spelling.absent_words):
        word = stored[cuts[place] : cuts[place + 1]].tobytes()
        try:
            if (exact := spelling.exact(word)) is None:
                absent.append(place)
            elif (new := spelling.plain(exact)) != word:
                changes[place] = exact, new
        except faults.BadCells as fault:
            refused[place] = [fault.reason], fault.value
        except Fault as fault:
            raise Fault(int(words.rows_with([place])[0]), [fault.reason], fault.value) from None
    if refused:
        first = words.rows.values[np.isin(words.rows.values, list(refused)).argmax()]
        raise faults.BadCells(words.rows_with(list(refused)), *refused[first])
    if absent:
        flags = np.bincount(absent, minlength=len(cuts)) > 0
        words = words._replace(rows=with_missing(words.rows, flags[words.rows.values]))
    if not changes:
        return words
    mask = np.bincount(list(changes), minlength=len(cuts) - 1) > 0
    both = (pa.array(new, pa.large_binary()) for new in zip(*changes.values(), strict=True))
    exact, new = (compute.replace_with_mask(words.exact, mask, one) for one in both)
    return words._replace(exact=exact, plain=new)


def readable_words(column: ArrowColumn, data: Data, source: FeatureSource) -> Words:
    """Like `words_in`, but refuses the cells that give no word."""
    if (words := words_in(column, data, source)).unreadable:
        raise words.unreadable
    return words


def position_of(column: ArrowColumn, data: Data, position: int, separator: str) -> pa.Array:
    """Returns that item of each list, or a null if the list is shorter."""
    column, places = layouts.plain(column), None
    if layouts.is_list(column) and pa.types.is_primitive((items := column.flatten()).type):
        offsets = layouts.list_offsets(column)
    else:
        spec = FeatureSpec(TableSpec("any", 1, 1), on_invalid="drop")
        source = FeatureSource("", spec, "", "hash", separator or NO_SEPARATOR, None)
        rows, items, _, error = _as_written(column, spelling_of(source, data), source, 0, True)
        if error:
            raise error
        offsets, places = rows.offsets, np.append(rows.values, _NULL)
    picks = np.where(np.diff(offsets) > position, offsets[:-1] + position, _NULL)
    picks = picks if places is None else places[picks]
    return items.take(pa.array(picks, mask=picks == _NULL))


def ids_of_words(words: Words, data: Data, source: FeatureSource) -> IdBatch:
    """A vocabulary gives the ids of Keras's `StringLookup`."""
    vocabulary, rows = source.vocabulary, words.rows
    if vocabulary is None:
        ids = buckets_of(words.plain, source.spec.table.vocabulary_size)
    else:
        lines = lines_of(vocabulary, spelling_of(source, data), words.exact, words.plain)
        ids, unknown = np.add(lines, vocabulary.oov_buckets, dtype=np.int64), lines < 0
        if vocabulary.oov_buckets > 1 and unknown.any():
            ids[unknown] = buckets_of(words.plain.filter(unknown), vocabulary.oov_buckets)
        elif not vocabulary.oov_buckets:
            ids[unknown] = invalid_id(source)
    values = np.concatenate([ids, [invalid_id(source)]]).take(rows.values)
    if vocabulary and not vocabulary.oov_buckets and source.spec.on_invalid != "drop":
        bad = (values < 0) & columns.is_present(rows)
        if bad.any():
            reason = faults.unknown(vocabulary.name)
            raise faults.BadCells(faults.rows_holding(rows.offsets, bad), [reason])
    return with_values(rows, values)


def lines_of(vocabulary: Vocabulary, spelling: Spelling, exact: pa.Array, plain: pa.Array) -> Array:
    """Returns each word's line, or -1. An exact match beats one by the plain spelling."""
    table = loaded(vocabulary).table
    lines = table.find(*buffers_of(exact))
    if plain is not exact:
        lines = np.where(lines < 0, table.find(*buffers_of(plain)), lines)
    words, firsts, others = other_spellings(vocabulary, spelling)
    return np.where(lines < 0, firsts[others.find(*buffers_of(plain))], lines) if words else lines


@lru_cache(2**10)
def other_spellings(
    vocabulary: Vocabulary, spelling: Spelling
) -> tuple[list[bytes], Array, _words.WordTable]:
    """Returns the plain spellings of the lines that differ, their first lines, and their table."""
    stored, booleans, found = loaded(vocabulary), list(spelling.booleans), dict[bytes, int]()
    lines = stored.table.find(*buffers_of(pa.array(booleans, pa.large_binary()))).tolist()
    odd = stored.spaced | dict(zip(booleans, lines, strict=True))
    for word in sorted((word for word in odd if odd[word] >= 0), key=odd.__getitem__):
        found.setdefault(spelling.plain(word), odd[word])
    (table := _words.WordTable()).add(*buffers_of(pa.array(list(found), pa.large_binary())))
    return list(found), np.array([*found.values(), -1]), table


def fingerprints(words: pa.Array) -> Array:
    texts = words.to_numpy(zero_copy_only=False).tolist()
    return np.fromiter(map(farmhash.fingerprint64, texts), np.uint64, len(texts))


def buckets_of(words: pa.Array, count: int) -> Array:
    return (fingerprints(words) % np.uint64(count)).view(np.int64)


def _as_written(
    column: ArrowColumn, spelling: Spelling, source: FeatureSource, spaces: int, keep_empty: bool
) -> Words:
    found, null = list[pa.Array](), _NULL if source.spec.on_invalid == "drop" else None

    def read(values: pa.Array, lists: bytes) -> IdBatch:
        first, kind = sum(map(len, found)), values.type
        if pa.types.is_date(kind) or pa.types.is_time(kind) or pa.types.is_timestamp(kind):
            # ISO 8601. Writers differ in their unit, which would show as trailing zeros.
            values = compute.replace_substring_regex(values.cast(pa.string()), _END_ZEROS, r"\1")
        elif kind.id not in layouts.TEXT_TYPES:
            rows, distinct = _spelled_numbers(values, spelling)
            found.append(distinct.view(pa.large_binary()))
            return with_values(rows, rows.values + first) if first else rows
        cells = cells_of(values, lists if source.lists else b"\0", source.separator, spelling.data)
        parsed, stored, cuts = _cells.split_words(cells, spaces, keep_empty)
        found.append(layouts.words_array(stored, cuts))
        places = parsed[0] + first if first else parsed[0]
        return checked(parsed, places, null, partial(faults.why_no_words, source.separator))

    try:
        rows, error = Walk(read, null, source.spec.sequence).rows(column), None
    except faults.Unreadable as unreadable:
        rows, error = unreadable.rest, unreadable
    words = found[0] if len(found) == 1 else layouts.plain(pa.chunked_array(found, "large_binary"))
    return Words(rows, words, words, error)


def _spelled_numbers(values: pa.Array, spelling: Spelling) -> tuple[IdBatch, pa.Array]:
    """Returns each number's place among the distinct ones, and their text as Python writes it."""
    if pa.types.is_decimal(values.type):  # Its zeros at the end follow from the other rows.
        encoded = compute.dictionary_encode(values.cast(_TEXT))
        texts = pa.array([f"{Decimal(x):f}" for x in encoded.dictionary.to_pylist()], _TEXT)
        rows = uniform(encoded.indices.to_numpy(), len(values), 1)
        texts = compute.replace_substring_regex(texts, f"(?:{_END_ZEROS})$", r"\1")
    else:
        numbers = stored_numbers(values)
        encoded = compute.dictionary_encode(numbers.view(f"u{numbers.itemsize}"))
        rows = uniform(encoded.indices.to_numpy(), len(values), 1)
        distinct = encoded.dictionary.to_numpy().view(numbers.dtype)
        if numbers.dtype.kind != "f":  # Adding 0 makes a boolean an integer.
            return rows, pa.array(distinct + 0).cast(_TEXT)
        stored_ids(pa.array(np.where(numbers == np.floor(numbers), numbers, 0)))  # None is rounded.
        whole, rows = distinct == np.floor(distinct), with_missing(rows, np.isnan(numbers))
        texts = pa.array(np.where(whole, distinct, 0).astype(np.int64)).cast(_TEXT)
        if spelling.keeps_floats:  # Otherwise a stored number leaves no doubt that it is whole.
            texts = compute.replace_substring_regex(texts, "(.+)", r"\1.0")
        elif whole.all():
            return rows, texts
        others = pa.array(distinct[~whole].astype(str), _TEXT)
        texts = compute.replace_with_mask(texts, ~whole, others)
    return rows, compute.replace_substring(texts, ".", spelling.data.decimal)
