"""One object for each `parse` of a config, with all that is particular to it.

Loading a config asks them about separators, so this module does not import Arrow.
"""

import abc
import re
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import farmhash
import numpy as np

from tpuinput._batch.id_batch import Array, IdBatch
from tpuinput._parse import faults
from tpuinput._parse.faults import Unreadable
from tpuinput._storage.encodings import narrow_text

if TYPE_CHECKING:
    from tpuinput._config.model import Data, FeatureSource
    from tpuinput._parse.columns import Column, Items
    from tpuinput._parse.words import Words

PADDING = -(2**62)  # Stands for a padding word, until its weight can be removed with it.


class Origin(NamedTuple):
    """What is known of the file that a column is from."""

    data: "Data"
    unit: str  # As in `Block`.
    starts_with_integers: bool = False

    @property
    def is_text(self) -> bool:
        return self.unit == "line"


class Parser(abc.ABC):
    digit = "[0-9]"  # What no separator may hold.
    hashes = False  # Whether an id is a word's bucket, and so changes with the table's size.
    reads_words = False

    def ids_of(self, column: "Column", source: "FeatureSource", origin: Origin) -> IdBatch:
        if not column.is_text and not self.reads_words:
            return column.stored_ids()
        return self.checked(self.parse(column, source, origin), source)

    def checked(self, items: "Items", source: "FeatureSource") -> IdBatch:
        if items.num_bad:
            text = narrow_text(items.bad_item)
            reason = self.why_no_id(text, source)
            raise Unreadable(items.bad_row, reason, text, items.num_bad, items.rows())
        return items.rows()

    @abc.abstractmethod
    def parse(self, column: "Column", source: "FeatureSource", origin: Origin) -> "Items":
        """Returns the ids that a column spells."""

    @abc.abstractmethod
    def why_no_id(self, item: str, source: "FeatureSource") -> str:
        """Words the refusal of an item that `parse` could not read."""

    def doubt_about(self, words: Sequence[str], text_file: "Data") -> str | None:
        """Words what is ambiguous in the first words of a text file's column, if anything is."""
        return None

    def oddities(self, column: "Column", source: "FeatureSource", origin: Origin) -> Counter[str]:
        """Counts the words that are read as they stand, but may not be meant so."""
        return Counter()


class _Integers(Parser):
    _kind = "an integer id"

    def parse(self, column: "Column", source: "FeatureSource", origin: Origin) -> "Items":
        if origin.is_text and origin.data.decimal == ",":
            column = column.without_decimal_commas(source.separator)
        return column.parse_ids(source.separator, is_hex=False)

    def why_no_id(self, item: str, source: "FeatureSource") -> str:
        digit, item = self.digit, item[:60]
        if hint := faults.if_it_means_missing(item) or faults.if_it_is_no_word(item):
            way_out = hint
        elif re.fullmatch(f"[+-]?{digit}{{17,}}", item):
            way_out = 'It does not fit 64 bits; set parse = "hash".'
        elif re.fullmatch(r"[+-]?\d([.,]\d+)?[eE]\+\d+|[+-]?\d*\.\d*[1-9]\d*", item):
            way_out = "It was saved as a float, which loses digits. Write ids as integers."
        elif re.fullmatch(r"[1-9]\d{0,2}([,.' \xa0]0\d\d)([,.' \xa0]\d{3})*", item):
            way_out = "Write it with nothing between the thousands."
        elif parted := re.fullmatch(rf"{digit}+([^\w.+-]+)(?:{digit}+\1?)+", item[:40]):
            way_out = f'For several ids in a cell, set separator = "{parted[1]}".'
            if re.fullmatch(r"\d{1,3}(,\d{3})+", item):
                way_out += " If it is one id, write it with nothing between the thousands."
        elif re.fullmatch("(0x)?[0-9a-fA-F]+", item):
            way_out = 'For hex, set parse = "hex".'
        elif not source.separator and (mark := re.search(r"[|;]|, ?", item)):
            way_out = (
                f'For text, set parse = "hash"; for several words, also separator = "{mark[0]}".'
            )
        else:
            way_out = 'For text, set parse = "hash".'
        return f"{item!r} is not {self._kind}. {way_out}"


class _Hex(_Integers):
    digit = "[0-9a-fA-F]"
    _kind = "an unsigned hex id"

    def parse(self, column: "Column", source: "FeatureSource", origin: Origin) -> "Items":
        return column.parse_ids(source.separator, is_hex=True)


class _Int64Bytes(Parser):
    def parse(self, column: "Column", source: "FeatureSource", origin: Origin) -> "Items":
        if origin.unit == "record" and origin.data.batched_records is None:
            column.refuse_several_cells(
                "Under [data], set batched_records = true if each is a row, "
                "or false if a record is one row."
            )
        return column.little_endian_ids()

    def why_no_id(self, item: str, source: "FeatureSource") -> str:
        return 'its length is no multiple of 8 bytes. For digits, set parse = "int".'


class WordParser(Parser):
    """Gives each distinct word an id."""

    reads_words = True

    def words_of(self, column: "Column", source: "FeatureSource", origin: Origin) -> "Words":
        from tpuinput._parse.words import words_of

        return words_of(column, source, origin)

    @abc.abstractmethod
    def ids_of_words(self, words: "Words", source: "FeatureSource") -> Array:
        """Returns a new int64 array, with the id of each distinct word."""

    def padding_of(self, source: "FeatureSource") -> str | None:
        """No word gets an id outside the table, so such a `padding_id` can only mean its digits."""
        number, size = source.spec.padding_id, source.spec.table.vocabulary_size
        return source.padding or (None if number is None or 0 <= number < size else str(number))

    def parse(self, column: "Column", source: "FeatureSource", origin: Origin) -> "Items":
        words = self.words_of(column, source, origin)
        ids = self.ids_of_words(words, source)
        if padding := self.padding_of(source):
            ids[words.equal(padding)] = PADDING
        return words.items._replace(values=ids[words.items.values])

    def why_no_id(self, item: str, source: "FeatureSource") -> str:
        return faults.why_no_words(item, source.separator)

    def doubt_about(self, words: Sequence[str], text_file: "Data") -> str | None:
        floats = [word for word in words if re.fullmatch(faults.WHOLE_FLOAT, word)]
        if text_file.hash_floats or not floats:
            return None
        if not all(re.fullmatch(f"{faults.INTEGER}|{faults.WHOLE_FLOAT}", word) for word in words):
            return None
        return faults.floats_question(floats[0])

    def oddities(self, column: "Column", source: "FeatureSource", origin: Origin) -> Counter[str]:
        return self.words_of(column, source, origin).odd_ones(self.padding_of(source))


class _Hashed(WordParser):
    hashes = True

    def ids_of_words(self, words: "Words", source: "FeatureSource") -> Array:
        return buckets_of(words.distinct, source.spec.table.vocabulary_size)


class _LookedUp(WordParser):
    """It gives the ids of Keras's `StringLookup`."""

    def ids_of_words(self, words: "Words", source: "FeatureSource") -> Array:
        from tpuinput._config.vocabulary import find
        from tpuinput._parse.columns import buffers_of

        assert source.vocabulary is not None
        buckets = source.vocabulary.oov_buckets
        lines = find(source.vocabulary, *buffers_of(words.distinct))
        ids, unknown = lines.astype(np.int64) + buckets, np.flatnonzero(lines < 0)
        if buckets:
            ids[unknown] = buckets_of(words.distinct.take(unknown), buckets) if buckets > 1 else 0
            return ids
        if padding := self.padding_of(source):
            unknown = unknown[~words.equal(padding)[unknown]]
        if len(unknown) and source.spec.on_invalid != "drop":
            raise words.fault(
                unknown,
                f"a value is not in {source.vocabulary.name}, and oov_buckets is 0. Run `tpuinput "
                'vocabulary --extend`, or set on_invalid = "drop".',
            )
        ids[unknown] = invalid_id(source)
        return ids


def invalid_id(source: "FeatureSource") -> int:
    """Returns an id that `on_invalid="drop"` counts and removes."""
    return -2 if source.spec.padding_id == -1 else -1


def buckets_of(words: Any, count: int) -> Array:
    texts = words.to_numpy(zero_copy_only=False).tolist()
    hashes = np.fromiter(map(farmhash.fingerprint64, texts), np.uint64, len(texts))
    return (hashes % np.uint64(count)).astype(np.int64)


PARSERS: dict[str, Parser] = {
    "int": _Integers(),
    "hex": _Hex(),
    "hash": _Hashed(),
    "vocabulary": _LookedUp(),
    "int64_bytes": _Int64Bytes(),
}
