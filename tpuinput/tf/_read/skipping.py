"""`on_bad_row = "skip"` in TensorFlow ops. `_parse/bad_rows.py` is the definition."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tpuinput._config.model import Data
from tpuinput._parse.bad_rows import KEPT_ERRORS, most_bad_rows, too_many
from tpuinput._spec.rules import Parts
from tpuinput.tf._assertions import plain_python, require, text


class _FailedCheck(NamedTuple):
    at: tf.Tensor  # The rows or the items that failed, rising.
    rows: tf.Tensor  # The row of each.
    message: Callable[[tf.Tensor], Parts]  # From one of `at`.


class Skips:
    """Gathers the bad rows of one batch, while its parser is traced."""

    def __init__(self, size: int) -> None:
        self._size, self._checks = size, list[_FailedCheck]()

    def add(
        self, bad: tf.Tensor, splits: tf.Tensor | None, message: Callable[[tf.Tensor], Parts]
    ) -> None:
        """`bad` marks rows, or the items that `splits` cuts into rows."""
        at = tf.where(bad)[:, 0]
        rows = at if splits is None else tf.searchsorted(splits, at, "right", tf.int64) - 1
        self._checks.append(_FailedCheck(at, rows, message))

    def mask(self) -> tf.Tensor:
        """Returns which rows are bad."""
        return tf.scatter_nd((rows := self._rows())[:, None], tf.ones_like(rows), [self._size]) > 0

    def messages(self) -> tf.Tensor:
        """Returns the errors of the first few bad rows, in order."""

        def of_check(check: _FailedCheck) -> tuple[tf.Tensor, tf.Tensor]:
            firsts = _first_of_each(check.rows)
            each = tf.map_fn(
                lambda at: text(check.message(at)),
                tf.gather(check.at, firsts),
                fn_output_signature=tf.string,
            )
            return tf.gather(check.rows, firsts), each

        def worded() -> tf.Tensor:
            found = zip(*map(of_check, self._checks), strict=True)
            rows, words = (tf.concat(parts, 0) for parts in found)
            order = tf.argsort(rows, stable=True)
            return tf.gather(words, tf.gather(order, _first_of_each(tf.gather(rows, order))))

        none = tf.zeros([0], tf.string)
        return tf.cond(tf.size(self._rows()) > 0, worded, lambda: none) if self._checks else none

    def _rows(self) -> tf.Tensor:
        return tf.concat([tf.zeros([0], tf.int64), *(check.rows for check in self._checks)], 0)


def _first_of_each(rows: tf.Tensor) -> tf.Tensor:
    """Returns where the first few rows of a rising list first stand."""
    return tf.where(rows != tf.concat([[-1], rows], 0)[:-1])[:KEPT_ERRORS, 0]


def limited(batches: tf.data.Dataset, data: Data, rows: int) -> tf.data.Dataset:
    """Takes batches with their `Skips.messages`, shows a few, and applies `max_bad_rows`."""

    @plain_python
    def step(state: tuple[tf.Tensor, tf.Tensor], pair: tuple[dict[str, Any], tf.Tensor]) -> Any:
        (count, kept), (batch, messages) = state, pair
        count += tf.math.count_nonzero(batch["skipped"])
        new = messages[: KEPT_ERRORS - tf.size(kept)]
        kept = tf.concat([kept, new], 0)

        def show() -> tf.Tensor:
            lines = tf.strings.reduce_join("warning: Skipped a bad row: " + new, separator="\n")
            with tf.control_dependencies([tf.raw_ops.PrintV2(input=lines)]):
                return tf.identity(count)

        def refusal() -> Parts:
            return [*too_many(data, count, rows), " ", tf.strings.reduce_join(kept, separator=" ")]

        shown = tf.cond(tf.size(new) > 0, show, lambda: count)
        with tf.control_dependencies([require(shown <= most_bad_rows(data, rows), refusal)]):
            return (count, kept), batch | {"mask": tf.identity(batch["mask"])}

    # Printing counts as state outside the dataset, with which no iterator would be checkpointed.
    options = tf.data.Options()
    options.experimental_external_state_policy = tf.data.experimental.ExternalStatePolicy.IGNORE
    start = tf.zeros([], tf.int64), tf.zeros([0], tf.string)
    return batches.scan(start, step).with_options(options)
