"""A column as words: each value with one spelling, and nothing that only looks like a word."""

import re
from collections import Counter
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import compute

from tpuinput._batch.id_batch import Array, row_of
from tpuinput._config.model import FeatureSource
from tpuinput._parse import faults
from tpuinput._parse.columns import Column, Items
from tpuinput._parse.parsers import Origin
from tpuinput._spec.rules import Fault
from tpuinput._storage.encodings import narrow_text

_MANY_FLOATS = 32  # So many distinct whole floats are ids, and no ratings or versions.


class Words(NamedTuple):
    items: Items  # Their values are places in `distinct`.
    distinct: Any  # An Arrow array of bytes. Once spellings are mended, one may stand twice.

    def equal(self, word: str) -> Array:
        same = compute.equal(self.distinct, pa.scalar(word.encode(), self.distinct.type))
        found: Array = same.to_numpy(zero_copy_only=False)
        return found

    def matching(self, pattern: str) -> Array:
        found = compute.match_substring_regex(self.distinct, f"(?s)^(?:{pattern})$")
        return np.flatnonzero(found.to_numpy(zero_copy_only=False))

    def text(self, place: int) -> str:
        return narrow_text(self.distinct[int(place)].as_py())

    def fault(self, places: Any, reason: str) -> Fault:
        """Returns the fault of the first of these words in the column."""
        position = int(np.isin(self.items.values, places).argmax())
        return Fault(row_of(self.items.offsets, position), [reason])

    def respelled(self, places: Array, texts: list[str]) -> "Words":
        changed = np.zeros(len(self.distinct), bool)
        changed[places] = True
        new = pa.array([text.encode() for text in texts], self.distinct.type)
        return self._replace(distinct=compute.replace_with_mask(self.distinct, changed, new))

    def odd_ones(self, padding: str | None) -> Counter[str]:
        """Counts the words that look like a null, or have spaces at an end."""
        places = self.matching(rf"{faults.MISSING_WORD}|\s.*|.*\s")
        counts = np.bincount(self.items.values, minlength=len(self.distinct))[places].tolist()
        found = zip(map(self.text, places), counts, strict=True)
        return Counter({word: count for word, count in found if word != padding})


def words_of(column: Column, source: FeatureSource, origin: Origin) -> Words:
    if pa.types.is_integer(column.flat.type):  # Only the distinct ones need spelling.
        items, numbers = column.distinct_integers()
        return Words(items, numbers.cast(pa.large_string()).view(pa.large_binary()))
    if not column.is_text:
        return Words(*column.as_text().split_words("", lists=False))
    # The cells of a stored list are its items, so only a separator can ask for more.
    lists = source.lists and bool(source.separator or column.is_one_a_row)
    words = Words(*column.split_words(source.separator, lists=lists))
    spelled = bytes(words.distinct.buffers()[2] or b"")  # It rules most checks out at once.
    if origin.is_text and not spelled.isascii():
        places = words.matching(r".*[^\x00-\x7f].*")
        words = words.respelled(places, list(map(words.text, places)))
    if source.lists:
        _refuse_other_forms(words, spelled)
    if origin.is_text and origin.data.backslash_escapes is None and b'\\"' in spelled:
        reason = (
            "a backslash stands before a quote. Under [data], set backslash_escapes = true if "
            "it is an escape, as Spark writes, or false if it is text."
        )
        if len(places := words.matching(r'.*\\".*')):
            raise words.fault(places, reason)
    marks = [b".", b"+", *[b","] * (origin.data.decimal == ",")]
    if origin.data.hash_floats != "as_written" and any(mark in spelled for mark in marks):
        return _with_integers(words, origin)
    return words


def _refuse_other_forms(words: Words, spelled: bytes) -> None:
    """Each of these is refused only if no word of the column is anything else."""
    for sign, pattern, reason in (
        (b":", r"[^:\s]+:(?:\d+:)?[+-]?\d*\.\d+|[^:\s]+:\d", faults.PAIRS),
        (b"\0\0\0", r"(?:.{5}\x00{3}|.{4}\xff{4})+", faults.RAW_INTEGERS),
    ):
        if sign in spelled and len(words.matching(pattern)) == len(words.distinct):
            places = words.matching(r".*:.*\..*" if sign == b":" else ".{16,}")
            if len(places):
                raise words.fault(places, f"this is not one word. {reason} {faults.AS_TEXT}")
    for sign, pattern, reason in (
        (b'="', '=".*"', "this is a spreadsheet's formula for text. Save the values."),
        (b"dtype: ", r".*dtype: \w+", "this is a pandas Series as it prints. Store it as a list."),
    ):
        if sign in spelled and len(places := words.matching(pattern)):
            raise words.fault(places, f"{reason} {faults.AS_TEXT}")


def _with_integers(words: Words, origin: Origin) -> Words:
    """Respells whole floats as integers if the config says so, and asks if it should."""
    places = words.matching(faults.WHOLE_FLOAT)
    if origin.data.decimal != ",":
        places = np.setdiff1d(places, words.matching(".*,0"))
    texts = [words.text(place).replace(",", ".") for place in places]
    whole = [Decimal(text) == int(Decimal(text)) for text in texts]
    places, texts = places[whole], [text for text, ok in zip(texts, whole, strict=True) if ok]
    if not texts:
        return words
    digits = [format(Decimal(t), "f") if "+" in t else t for t in texts]
    digits = [text.partition(".")[0] for text in digits]
    if origin.data.hash_floats:
        if lossy := [place for place, t in zip(places, texts, strict=True) if _has_lost_digits(t)]:
            reason = "this was saved as a float, and has lost digits. Write ids as integers."
            raise words.fault(lossy, reason)
        return words.respelled(places, digits)
    integers = len(words.matching(faults.INTEGER))
    all_whole = integers + len(places) == len(words.distinct)
    twins = compute.is_in(pa.array(digits, words.distinct.type), words.distinct).true_count
    if (
        twins
        or origin.starts_with_integers
        or (all_whole and (integers or len(places) >= _MANY_FLOATS))
    ):
        raise words.fault(places[:1], faults.floats_question(texts[0]))
    return words


def _has_lost_digits(text: str) -> bool:
    """A spreadsheet shows 12 digits and more as 1.23457E+11, and C's %g does so from 7."""
    found = re.fullmatch(r"-?\d\.?(\d*)[eE]\+(\d+)", text)
    decimals, exponent = (len(found[1]), int(found[2])) if found else (0, 0)
    return (exponent > decimals and (exponent >= 11 or decimals >= 5)) or exponent > 15
