"""The one spelling of a word. It follows from the word and the config, and from nothing else.

The patterns are shared with the TensorFlow parser, so they keep to what RE2 and `re` both read.
"""

import re
from functools import lru_cache

from tpuinput._config.model import Data, FeatureSource
from tpuinput._config.vocabulary import loaded
from tpuinput._parse import faults
from tpuinput._spec.rules import Fault

NO_SEPARATOR = "\0\1\2"  # No text has it, so it lets a cell be a list and splits nothing.
BOOLEANS = {b"true": b"1", b"false": b"0"}
BOOLEANS |= {case(word): n for word, n in BOOLEANS.items() for case in (bytes.title, bytes.upper)}
# R saves 100000 as 1e+05, and NumPy 260 as 2.6e+02. It is whole if the exponent passes its digits.
_POWERS = "|".join(rf"(\.\d{{0,{n}}}0*)?[eE]\+0?{n}" for n in range(16))
_HUGE = r"(\.\d+)?[eE]\+(1[6-9]|[2-9]\d)"
# A spreadsheet shows 12 digits and more as 1.23457E+11, and C's %g does so from 7.
_ROUNDED = "|".join(rf"\.\d{{5,{n - 1}}}[eE]\+0?{n}" for n in range(6, 11))
_ROUNDED += "".join(rf"|(\.\d{{0,{n - 1}}})?[eE]\+{n}" for n in range(11, 16))
_PAIR = r":(\d+:)?[+-]?\d?\.\d+"
_NO_WORDS = {
    r"(\C{5}\x00{3}){2,}": f"this is not one word. {faults.RAW_INTEGERS}",
    r'="\C*"': "this is a spreadsheet's formula for text. Export the cells' values.",
    r"\C*dtype: \w+": "this is a printed pandas Series. Store it as a list.",
}


class Spelling:
    """A feature's rules for its words.

    Attributes:
        strips: Whether spaces at a word's ends are no part of it.
        strips_first: Whether they can go before a vocabulary has seen them.
        keeps_floats: Whether a stored 260.0 is spelled so, and not as 260.
        whole_float: The pattern of a whole number that was saved as a float, as 260.0 is.
        refused: The patterns of cells that are refused, each with the reason.
        absent: The words that stand for no id.
    """

    def __init__(self, source: FeatureSource, data: Data) -> None:
        self.data, spaces = data, data.strip_spaces
        self.refuses_spaces = spaces == "error" and not source.vocabulary
        self.strips = spaces not in (False, "cells")
        has_spaces = (stored := source.vocabulary) and stored.size and loaded(stored).spaced
        self.strips_first = self.strips and not (has_spaces or self.refuses_spaces)
        self.keeps_floats = data.hash_floats == "as_written" and data.rules_version > 1
        self.booleans = {} if data.hash_booleans == "as_written" else BOOLEANS
        self.whole_float = rf"-?\d+(\.0*{'|,0' * (data.decimal == ',')})|-?\d({_POWERS}|{_HUGE})"
        pair = (r"\w+" if source.separator else r"\d+") + _PAIR
        forms = {pair: f"this is not one word. {faults.PAIRS}", **_NO_WORDS} if source.lists else {}
        self.refused = {pattern: f"{why} {faults.AS_TEXT}" for pattern, why in forms.items()}
        if data.hash_floats is None:
            self.refused[self.whole_float] = faults.FLOATS_QUESTION
        elif data.hash_floats == "as_integers":
            lossy = "this was saved as a float, and has lost digits. Write ids as integers."
            self.refused[rf"-?\d({_ROUNDED}|{_HUGE})"] = lossy
        self._refused = [(_compiled(pattern), why) for pattern, why in self.refused.items()]
        self._whole_float = _compiled(self.whole_float)
        # No word gets an id outside the table, so such a `padding_id` can only mean its digits.
        number, size = source.spec.padding_id, source.spec.table.vocabulary_size
        padding = source.padding or ("" if number is None or 0 <= number < size else str(number))
        self.absent = {self._stripped(word.encode()) for word in ("", padding, *data.missing)}
        self.absent |= {self.plain(self._digits(word)) for word in self.absent}
        self.absent_words = [word.decode() for word in self.absent if word]

    def exact(self, word: bytes) -> bytes | None:
        """Returns a word as a vocabulary sees it first, or None if it stands for no id.

        Raises:
            Fault: It is refused. That is `BadCells`, unless a setting must say what it means.
        """
        if (bare := self._stripped(word)) != word and self.refuses_spaces:
            raise Fault(0, [faults.SPACES_QUESTION])
        if bare in self.absent:
            return None
        for pattern, reason in self._refused:
            if pattern.fullmatch(bare):
                text = bare.decode(errors="replace")
                if reason == faults.FLOATS_QUESTION:
                    raise Fault(0, [reason], text)
                raise faults.BadCells([0], [reason], text)
        digits = self._digits(bare)
        return None if self.plain(digits) in self.absent else word if digits == bare else digits

    def plain(self, exact: bytes) -> bytes:
        """Returns the spelling that is hashed, and that a new vocabulary gets."""
        return self.booleans.get(bare := self._stripped(exact), bare)

    def _stripped(self, word: bytes) -> bytes:
        return word.strip() if self.strips else word

    def _digits(self, word: bytes) -> bytes:
        if self.data.hash_floats == "as_written" or not self._whole_float.fullmatch(word):
            return word
        digits = b"%d" % float(word) if b"+" in word else re.split(b"[.,]", word)[0]
        return b"0" if digits == b"-0" else digits


spelling_of = lru_cache(2**10)(Spelling)


def _compiled(pattern: str) -> re.Pattern[bytes]:
    return re.compile(pattern.replace(r"\C", ".").encode(), re.DOTALL)
