"""Why a cell cannot be read."""

import re

import numpy as np
from numpy.typing import ArrayLike

from tpuinput._batch.id_batch import Array, IdBatch
from tpuinput._config.model import Data, FeatureSource
from tpuinput._spec.rules import MISSING_WORD, Fault, Parts

AS_TEXT = "To read the cell as plain text, set lists = false for the feature."
RAW_INTEGERS = 'It looks like raw little-endian integers; set parse = "int64_bytes".'
PAIRS = (
    "That is the id:weight or field:id form, as in libsvm. Write the ids alone, and any weights in "
    "a column of their own."
)
FLOATS_QUESTION = (
    "it could be an integer that was saved as a float, and 260.0 and 260 hash to different ids. "
    'Under [data], set hash_floats = "as_integers" or "as_written".'
)
SPACES_QUESTION = (
    "it has leading or trailing spaces, and the model is from a release that did not always "
    "remove them. Under [data], set strip_spaces = false. Set it to true only if the model was "
    "trained on text files in which most rows have such spaces."
)
EMPTY_STEP = (
    "a step of this SequenceExample is empty, but the first file has no feature list here. To "
    "give empty steps a zero vector, list this file first."
)
NO_INT64 = "it is not a whole number, or does not fit int64. Store ids as integers or text."
INFINITE = "the number is not a finite float32."
NEGATIVE_WEIGHT = "a sample weight cannot be negative."
NOT_BINARY = (
    "a binary label must be from 0 to 1. For other labels, start a run with --task=regression."
)
NO_INT64_BYTES = 'its length is not a multiple of 8 bytes. For digits, set parse = "int".'
NULL_IN_LIST = "the list holds a null. Remove the nulls from it."
SEVERAL_ROWS = (
    "the list has several items. Under [data], set batched_records = true if each is a row, or "
    "false if a record is one row."
)
_SHORTENED = (
    'NumPy shortened the list with "...", and the rest is lost. Save the column as Parquet, or '
    "turn each array into a list first."
)


class BadCells(Fault):
    """All the rows that fail one check, so they can be skipped at once. The reason is the first's.

    Any other `Fault` is of the file or the config, and is never skipped.
    """

    def __init__(self, rows: ArrayLike, reason: Parts, value: object = None) -> None:
        self.rows = np.asarray(rows)  # A row may appear twice.
        super().__init__(int(self.rows[0]), reason, value)


class WrongType(BadCells):
    """In a format that has one type for a whole column, this is a fault of the file."""


class Unreadable(BadCells):
    """Some items of a column are no ids. `rows` has the row of each, and `rest` the other ids."""

    def __init__(self, rows: Array, reason: str, item: str, rest: IdBatch) -> None:
        super().__init__(rows, [reason], item)
        self.rest = rest


def rows_holding(offsets: Array, positions: Array) -> Array:
    """Returns the row of each of these values, which are given by position or by a mask."""
    positions = np.flatnonzero(positions) if positions.dtype == bool else positions
    return np.searchsorted(offsets, positions, side="right") - 1


def if_it_means_missing(item: str) -> str | None:
    """Returns the advice for a word such as NULL, or None for any other."""
    if not re.fullmatch(MISSING_WORD, item):
        return None
    return f"If it stands for an empty cell, set missing = ['{item}'] under [data]."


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


def why_no_words(separator: str, cell: str) -> str:
    """Returns the message for a list in a column of words."""
    bare = re.sub(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""", "''", cell[:10_000])
    if re.search(r"[\s,]\.\.\.[\s,]", bare):
        return _SHORTENED
    flat = re.fullmatch(r"(?s)\s*[\w.]*\(?[\[{(]([^\[{]*)", bare)
    if flat and separator.strip() != "," and not re.search(r"^\(|^Row\(|'' ?:| -> ", flat[1]):
        return f'this is a list. To read each of its words, set separator = ",". {AS_TEXT}'
    return (
        "this is a nested list, a mapping, or a list whose quotes or escapes are broken. Write one "
        f"flat list of words a cell. {AS_TEXT}"
    )


def why_no_id(source: FeatureSource, data: Data, item: str) -> str:
    digit, item = "[0-9a-fA-F]" if source.parse == "hex" else "[0-9]", item[:60]
    if hint := if_it_means_missing(item) or if_it_is_no_word(item):
        way_out = hint
    elif re.fullmatch(f"[+-]?{digit}{{17,}}", item):
        way_out = 'It does not fit 64 bits; set parse = "hash".'
    elif data.decimal == "," and "." in item:
        way_out = 'With decimal = ",", a point may be a thousands separator. Write digits alone.'
    elif re.fullmatch(r"[+-]?\d([.,]\d+)?[eE]\+\d+|[+-]?\d*\.\d*[1-9]\d*", item):
        way_out = "It was saved as a float, which loses digits. Write ids as integers."
    elif re.fullmatch(r"[1-9]\d{0,2}([,.' \xa0]0\d\d)([,.' \xa0]\d{3})*", item):
        way_out = "Write it with no thousands separator."
    elif listed := re.fullmatch(rf"{digit}+([^\w.+-]+)(?:{digit}+\1?)+", item[:40]):
        way_out = f'For several ids in a cell, set separator = "{listed[1]}".'
        if re.fullmatch(r"\d{1,3}(,\d{3})+", item):
            way_out += " If it is one id, write it with no thousands separator."
    elif re.fullmatch("(0x)?[0-9a-fA-F]+", item):
        way_out = 'For hex, set parse = "hex".'
    elif not source.separator and (mark := re.search(r"[|;]|, ?", item)):
        way_out = f'For text, set parse = "hash"; for several words, also separator = "{mark[0]}".'
    else:
        way_out = 'For text, set parse = "hash".'
    kind = "an unsigned hex" if source.parse == "hex" else "an integer"
    return f"{item!r} is not {kind} id. {way_out}"


def why_no_number(data: Data, item: str) -> str:
    way_out = "Write it in digits, with no unit and no thousands separator."
    if hint := if_it_means_missing(item := item[:60]):
        way_out = hint
    elif (mark := re.fullmatch(r"[+-]?\d*([.,])\d+", item)) and mark[1] != data.decimal:
        way_out += f' If "{mark[1]}" is its decimal mark, set decimal = "{mark[1]}" under [data].'
    return f"{item!r} is not a number. {way_out}"


def rounded(dtype: object, exact: int) -> str:
    reason = f"a {dtype} can be an id only if it is a whole number under {exact}"
    return f"{reason}. Store ids as integers."


def unknown(vocabulary: str) -> str:
    way_out = 'Run `tpuinput vocabulary --extend`, or set on_invalid = "drop".'
    return f"a value is not in {vocabulary}, and oov_buckets is 0. {way_out}"


def wrong_width(found: object, width: int, required: str | None) -> Parts:
    if required:
        way_out = "If a record holds many rows, set batched_records = true under [data]."
        return [f"{required} holds one number, not ", found, f". {way_out}"]
    holds = "one number" if width == 1 else f"{width} numbers"
    way_out = "Fix the row, or set dense_widths under [data]."
    return [f"this dense column holds {holds}, not ", found, f". {way_out}"]
