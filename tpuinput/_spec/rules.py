"""The rules for ids and weights, and the error messages for breaking them.

The NumPy and TensorFlow code each find violations, and both build their messages here. A message is
therefore a list of parts, in which a number may be a tensor.
"""

from collections.abc import Sized
from typing import Any, NamedTuple

from numpy.typing import ArrayLike

from tpuinput._spec.errors import BatchError, ShapeError
from tpuinput._spec.specs import FeatureSpec

MAX_RANK = 2
MISSING_WORD = r"(?i:nan|na|#?n/a|null|none|nil|<na>|\\n|[-?.])"  # What often stands for no value.
REFIT = "`tpuinput profile CONFIG FILE... --out limits.json`"

Parts = list[Any]
Number = ArrayLike  # A number, a scalar tensor, or the text that stands for one in a template.


class Terms(NamedTuple):
    """The settings that error messages recommend. Another interface may use other names."""

    buffer_size: str = "buffer_size_per_core"
    finds_limits: str = f"{REFIT} refits them for a whole run, and fit_limits for given batches"
    finds_buffer_size: str = "; fit_limits finds one"
    allow_overflow: str = 'on_overflow="split" or "drop"'
    allow_invalid: str = 'or set on_invalid="drop" or "mod"'
    remove_padding: str = "set padding_id="


OUR_TERMS = Terms()


class Fault(Exception):
    """One row breaks a rule. The caller that knows the row's origin turns this into an error."""

    def __init__(self, row: int, reason: Parts, value: Any = None) -> None:
        super().__init__()
        self.row, self.reason, self.value = row, joined(reason), value

    def in_batch(self, path: str) -> BatchError:
        message = joined([*place_in_batch(path, self.row), self.reason])
        return BatchError(message, path=path, row=self.row, value=self.value)


def joined(parts: Parts) -> str:
    return "".join(map(str, parts))


def place_in_batch(path: str, row: Number) -> Parts:
    return [f'feature "{path}", row ', row, ": "]


def may_refuse_ids(spec: FeatureSpec) -> bool:
    return spec.on_invalid == "error" or bool(spec.max_length and spec.truncate == "error")


def check_rank(label: str, shape: Sized, path: str | None = None) -> None:
    if len(shape) > MAX_RANK:
        raise too_deep(label, f"shape {shape}", path)


def too_deep(label: str, found: str, path: str | None = None) -> ShapeError:
    return ShapeError(
        f"{label} has {found}, but must be [batch] or [batch, values per row]. "
        "Flatten the inner dimensions.",
        path=path,
    )


def how_to_get_integers(from_floats: bool) -> str:
    if not from_floats:
        return "Map or hash the values to integers first."
    return (
        "Floats cannot tell large ids apart (16777217 becomes 16777216 in float32), so keep ids as "
        "integers from where they are read."
    )


def unreal_weights(path: str) -> BatchError:
    return BatchError(f'feature "{path}": weights must be real numbers.', path=path)


def uneven_weights(ids: Number, weights: Number) -> Parts:
    return [ids, " ids but ", weights, " weights. Give one weight for each id."]


def infinite_weight(weight: Number) -> Parts:
    return ["weight ", weight, " is not a finite float32. Replace it, or remove its id."]


def outside_table(
    spec: FeatureSpec, value: Number, others: Parts, remedy: Parts, terms: Terms = OUR_TERMS
) -> Parts:
    """`others` is `more_outside` or nothing, and `remedy` one of the three that follow it."""
    table = f'table "{spec.table.name}" (vocabulary_size={spec.table.vocabulary_size})'
    return [
        *("id ", value, f" is outside {table}.", *others, " "),
        *(*remedy, f"; {terms.allow_invalid}."),
    ]


def more_outside(count: Number) -> Parts:
    return [" ", count, " ids of this batch are outside it."]


def may_be_padding(value: Number, terms: Terms = OUR_TERMS) -> Parts:
    return [f"Ids start at 0. If it marks padding, {terms.remove_padding}", value]


def needs_rows(count: Number) -> Parts:
    return ["The table needs at least ", count, " rows"]


def fits_no_table(count: int | None = None) -> Parts:
    rows = "rows" if count is None else f"{count} rows"
    return [f"No table has the {rows} this needs. Map the ids to a smaller range"]


def too_long(spec: FeatureSpec, length: Number, longest: Number) -> Parts:
    return [
        *(length, f" ids are more than max_length={spec.max_length}. This batch needs max_length="),
        *(longest, '; or set truncate="keep_first" or "keep_last".'),
    ]


def gain_too_large(paths: list[str]) -> str:
    return (
        f'feature "{" or ".join(paths)}": the weights of a row give a gain too large for float32. '
        "Scale the weights down, and keep their sum away from 0."
    )


def passes_limit(key: str, needed: Number, limit: Number) -> str:
    return f"{key}={needed!s} (the limit is {limit!s})"


def overflows(stack: str, needs: str) -> str:
    return f'stack "{stack}": this batch needs {needs}.'


def how_to_make_room(split: bool, terms: Terms = OUR_TERMS) -> str:
    if split:
        return (
            "Splitting cannot help: all uses of one id stay in one minibatch, and all minibatches "
            f"share the buffer. Raise the limits to these values ({terms.finds_limits}), or use a "
            "smaller batch."
        )
    return (
        f"Raise the limits to these values ({terms.finds_limits}), or set {terms.allow_overflow}."
    )
