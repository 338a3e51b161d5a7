"""Checks that run inside a graph, as elements flow."""

import re
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar, cast

import tensorflow as tf

MessagePart: TypeAlias = str | float | tf.Tensor

# Assert is the one stateful op that tf.data will checkpoint. It puts a backslash before each quote
# of its text, so quotes are replaced with backticks, which it leaves alone.
_QUOTES = "[\"']"

_F = TypeVar("_F", bound=Callable[..., Any])


def plain_python(function: _F) -> _F:
    """Keeps AutoGraph from rewriting a function and all that it calls, which takes seconds."""
    return cast(_F, tf.autograph.experimental.do_not_convert(function))


def require(ok: tf.Tensor, message: Callable[[], Sequence[MessagePart]]) -> tf.Tensor:
    """Returns a tensor whose computation raises `InvalidArgumentError` unless `ok` holds.

    Args:
        ok: A scalar bool tensor.
        message: Gives the parts of the error's text. Its ops run only on failure, so they may
            assume that there is a culprit to point at.
    """

    def fail() -> tf.Tensor:
        words = tf.strings.regex_replace(text(message()), _QUOTES, "`")
        with tf.control_dependencies([tf.raw_ops.Assert(condition=ok, data=[words])]):
            return tf.identity(ok)

    return tf.cond(ok, lambda: tf.identity(ok), fail)


def forbid(flags: tf.Tensor, message: Callable[[tf.Tensor], Sequence[MessagePart]]) -> tf.Tensor:
    """Like `require`, that no flag of a vector is True. `message` gets the first one's position."""
    return require(~tf.reduce_any(flags), lambda: message(first_true(flags)))


def check(ok: tf.Tensor, message: str) -> tf.Operation | None:
    """Like `require` for a fixed text. It is one op, which XLA accepts and ignores."""
    return tf.raw_ops.Assert(condition=ok, data=[re.sub(_QUOTES, "`", message)])


def text(parts: Sequence[MessagePart]) -> tf.Tensor:
    """Joins strings, numbers and tensors into one string tensor. A vector reads `[2, 3]`."""
    return tf.strings.join([_as_text(part) for part in parts])


def first_true(flags: tf.Tensor) -> tf.Tensor:
    """Returns the position of the first True of a vector that has one."""
    return tf.where(flags)[0, 0]


def _as_text(part: MessagePart) -> str | tf.Tensor:
    if isinstance(part, str | int | float) or not tf.is_tensor(part):
        return str(part)
    words = part if part.dtype == tf.string else tf.strings.as_string(part)
    if words.shape.rank == 0:
        return words
    return tf.strings.join(["[", tf.strings.reduce_join(words, separator=", "), "]"])
