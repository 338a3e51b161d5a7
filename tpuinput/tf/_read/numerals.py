"""Text as integers and numbers, in standard TensorFlow ops. `_parse/cells` is the definition."""

import operator
from collections.abc import Callable, Iterable
from functools import reduce
from typing import TypeVar

import numpy as np
import tensorflow as tf

from tpuinput.tf._ids.graph_rules import GraphIds

_NUMBER = r"(?i)[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|nan|inf|infinity)"
_DIGITS = np.zeros(256, np.int64)
_DIGITS[list(b"0123456789abcdefABCDEF")] = [*range(16), *range(10, 16)]
Function = TypeVar("Function")
# Columns share one trace of each function, which keeps a SavedModel small and quick to load.
shared: Callable[[Function], Function] = tf.function(autograph=False, reduce_retracing=True)


def matches(text: tf.Tensor, pattern: str) -> tf.Tensor:
    return tf.strings.regex_full_match(text, f"(?s){pattern}")


def replaced(text: tf.Tensor, pattern: str, new: str | bytes) -> tf.Tensor:
    return tf.strings.regex_replace(text, f"(?s){pattern}", new)


def selected(rows: tf.RaggedTensor, keep: tf.Tensor) -> tf.RaggedTensor:
    kept = GraphIds(rows.values, rows.row_splits).select(keep)
    return kept.ragged(kept.values)


def is_in(values: tf.Tensor, options: Iterable[str | bytes | float]) -> tf.Tensor:
    return reduce(operator.or_, (values == one for one in options), tf.zeros_like(values, tf.bool))


@shared
def plain(items: tf.Tensor, missing: tuple[str, ...]) -> tf.Tensor:
    """Spells what is missing as NaN, and booleans as digits."""
    items = tf.where(is_in(items, [word.encode().strip() for word in missing]), "nan", items)
    return replaced(replaced(items, "(?i)^true$", "1"), "(?i)^false$", "0")


@shared
def integers(text: tf.Tensor, is_hex: bool, decimal: str) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Returns int64 values, which of them have wrapped from uint64, and which items are ids."""
    if is_hex:
        values = _value(_last(digits := replaced(text, "^0[xX]", ""), 16), 16)
        return values, values < 0, matches(digits, "0*[0-9a-fA-F]{1,16}")
    ok = matches(text, rf"[+-]?0*\d{{1,20}}([{decimal}]0*)?")
    minus = matches(text, "-.*")
    digits = _last(replaced(text, r"^[+-]|[.,].*", ""), 20)
    high, low = _value(digits[:, :10], 10), _value(digits[:, 10:], 10)

    def at_most(limit: int) -> tf.Tensor:
        return (high < limit // 10**10) | ((high == limit // 10**10) & (low <= limit % 10**10))

    values = high * 10**10 + low
    ok &= tf.where(minus, at_most(2**63), at_most(2**64 - 1))
    return tf.where(minus, -values, values), ~minus & (values < 0), ok


@shared
def numbers(text: tf.Tensor, decimal: str) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns float32 values, and which items are numbers."""
    if decimal == ",":
        text = replaced(replaced(text, r"\.", "?"), ",", ".")
    ok = matches(text, _NUMBER)
    return tf.cast(tf.strings.to_number(tf.where(ok, text, "0"), tf.float64), tf.float32), ok


def _last(text: tf.Tensor, count: int) -> tf.Tensor:
    """Returns `[items, count]`: the last digits' values, after as many zeros as are needed."""
    padded = tf.strings.substr(tf.strings.join(["0" * count, text]), -count, count)
    codes = tf.reshape(tf.io.decode_raw(padded, tf.uint8), [-1, count])
    return tf.gather(_DIGITS, tf.cast(codes, tf.int32))


def _value(digits: tf.Tensor, base: int) -> tf.Tensor:
    return tf.reduce_sum(digits * base ** np.arange(digits.shape[1], dtype=np.int64)[::-1], axis=1)
