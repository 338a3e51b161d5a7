"""Why a cell cannot be read."""

import re

from tpuinput._batch.id_batch import IdBatch
from tpuinput._spec.rules import Fault

MISSING_WORD = r"(?i:nan|na|#?n/a|null|none|nil|<na>|\\n|[-?.])"
INTEGER = "-?[0-9]+"
# pandas saves integers with gaps as 260.0, NumPy as 260. or 2.6e+02, and R 100000 as 1e+05.
WHOLE_FLOAT = r"-?[0-9]+(?:\.0*|,0)|-?[0-9](?:\.[0-9]+)?[eE]\+[0-9]{1,2}"
AS_TEXT = "If the cell is meant as it stands, set lists = false for the feature."
RAW_INTEGERS = 'It looks like raw little-endian integers; set parse = "int64_bytes".'
PAIRS = (
    "That is the id:weight or field:id form, as in libsvm. Write the ids alone, and any weights in "
    "a column of their own."
)
_SHORTENED = (
    'NumPy shortened the list with "...", and the rest is lost. Save the column as Parquet, or '
    "turn each array into a list first."
)


class Unreadable(Fault):
    """Some items of a column are no ids. `rest` has those that are."""

    def __init__(self, row: int, reason: str, item: str, count: int, rest: IdBatch) -> None:
        super().__init__(row, [reason], item)
        self.count, self.rest = count, rest


def if_it_means_missing(item: str) -> str | None:
    """Returns the advice for a word such as NULL, or None for any other."""
    if not re.fullmatch(MISSING_WORD, item):
        return None
    return (
        f"If it stands for an empty cell, set missing = ['{item}'] under [data] for a text file, "
        "or store a null."
    )


def if_it_is_no_word(item: str) -> str | None:
    """Returns the advice for an item that hashing would misread, or None for any other."""
    if "\0" in item:
        return RAW_INTEGERS
    if item == "...":
        return _SHORTENED
    if re.match(r"\w+:(\d+:)?[+-]?\d*\.?\d+(?![\d:])", item):
        return PAIRS
    if re.search(r"^\w*[\[{(]|^[^\[{(]*[\]})]$|^['\"].*['\"]:", item):
        return (
            "It is part of a list that is nested, cut short or a mapping. Write one flat list of "
            'ids a cell. If the brackets belong to a word, set parse = "hash" and lists = false.'
        )
    return None


def why_no_words(cell: str, separator: str) -> str:
    """Words the refusal of a list in a column of words."""
    bare = re.sub(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""", "''", cell[:10_000])
    if re.search(r"[\s,]\.\.\.[\s,]", bare):
        return _SHORTENED
    if re.search(r"[\[{(,\s](None|nan|NaN|null|NULL|<NA>)[\]}),\s]", bare):
        return f"the list holds a null. Remove the nulls from it. {AS_TEXT}"
    flat = re.fullmatch(r"(?s)\s*[\w.]*\(?[\[{(]([^\[{]*)", bare)
    if flat and separator.strip() != "," and not re.search(r"^\(|^Row\(|'' ?:| -> ", flat[1]):
        return f'this is a list. To read each of its words, set separator = ",". {AS_TEXT}'
    return (
        "this is a nested list, a mapping, or a list whose quotes or escapes are broken. Write one "
        f"flat list of words a cell. {AS_TEXT}"
    )


def floats_question(word: str) -> str:
    return (
        f"its cells, such as {word[:40]!r}, could be integers saved as floats, and those hash "
        'differently. Under [data], set hash_floats = "as_integers" or "as_written".'
    )
