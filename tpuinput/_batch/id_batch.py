"""The one form that ids take inside the library."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import pairwise
from operator import attrgetter
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tpuinput._spec.errors import BatchError

Array = NDArray[Any]


class IdBatch:
    """Rows of any length, stored as one flat array of values and the offsets of the rows.

    Row `i` is `values[offsets[i]:offsets[i + 1]]`. The offsets may start above 0 and end before
    the last value, so a range of rows can share the arrays of a larger batch. `len` gives the
    number of rows, and `==` compares the rows and their weights.

    Args:
        values: The ids of all rows, in one dimension. `pad` and `shard` also use an `IdBatch` for
            ragged data that is not ids.
        offsets: Integers that never decrease, one more than there are rows.
        weights: A number for each value, or None for weights of 1.

    Raises:
        BatchError: An array is not flat, the offsets decrease or point outside the values, or the
            number of weights is wrong.

    Example:
        >>> import tpuinput
        >>> rows = tpuinput.IdBatch([7, 8, 9], offsets=[0, 2, 2, 3])
        >>> len(rows), rows.tolist()
        (3, [[7, 8], [], [9]])
    """

    # Rows of one `_width` need no offsets until they are asked for; it is -1 for other rows.
    __slots__ = ("_offsets", "_rows", "_values", "_weights", "_width")
    _values: Array
    _offsets: Array | None
    _weights: Array | None
    _rows: int
    _width: int

    def __init__(
        self, values: ArrayLike, offsets: ArrayLike, weights: ArrayLike | None = None
    ) -> None:
        flat, cuts = _vector("values", values), _vector("offsets", offsets)
        if not len(cuts) or cuts.dtype.kind not in "iu":
            raise BatchError(
                "IdBatch offsets must be integers, one more than there are rows; "
                f"found {len(cuts)} of type {cuts.dtype}."
            )
        falls = cuts[1:] < cuts[:-1]
        if falls.any():
            row = int(falls.argmax())
            raise BatchError(
                f"IdBatch offsets must not decrease, but row {row} runs from {cuts[row]} to "
                f"{cuts[row + 1]}.",
                row=row,
            )
        if cuts[0] < 0 or cuts[-1] > len(flat):
            raise BatchError(
                f"IdBatch offsets run from {cuts[0]} to {cuts[-1]}, outside its {len(flat)} values."
            )
        self._weights = None if weights is None else _vector("weights", weights)
        if self._weights is not None and len(self._weights) != len(flat):
            raise BatchError(
                f"IdBatch has {len(flat)} values but {len(self._weights)} weights. "
                "Give one weight for each value."
            )
        self._values, self._offsets = flat, cuts.astype(np.int64, copy=False)
        self._rows, self._width = len(cuts) - 1, -1

    @property
    def values(self) -> Array:
        """The flat array of values. The rows use `values[offsets[0]:offsets[-1]]`."""
        return self._values

    @property
    def offsets(self) -> Array:
        """Where each row starts in `values`, and where the last one ends, as int64."""
        if self._offsets is None:
            self._offsets = np.arange(self._rows + 1, dtype=np.int64) * self._width
        return self._offsets

    @property
    def weights(self) -> Array | None:
        """A weight for each of `values`, or None."""
        return self._weights

    @property
    def shape(self) -> tuple[int, None]:
        """`(number of rows, None)`."""
        return self._rows, None

    def tolist(self) -> list[list[Any]]:
        """Returns the rows as lists."""
        return [self._values[start:end].tolist() for start, end in pairwise(self.offsets.tolist())]

    def __len__(self) -> int:
        return self._rows

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, IdBatch):
            return NotImplemented
        ours, theirs = trimmed(self), trimmed(other)
        return all(
            np.array_equal(getattr(ours, part), getattr(theirs, part))
            for part in ("offsets", "values", "weights")
        )

    def __reduce__(self) -> tuple[type["IdBatch"], tuple[Array, Array, Array | None]]:
        used = trimmed(self)  # A shard must not take the whole batch with it.
        return IdBatch, (used.values, used.offsets, used.weights)

    def __repr__(self) -> str:
        weights = "" if self._weights is None else f", weights={self._weights!r}"
        return f"IdBatch(values={self._values!r}, offsets={self.offsets!r}{weights})"


class CompositeLike(Protocol):
    """A ragged or sparse tensor."""

    @property
    def values(self) -> ArrayLike: ...


# One feature's ids or weights, in any of the forms that `to_ids` lists.
RowsLike = ArrayLike | IdBatch | CompositeLike | Sequence[ArrayLike | None]

# A batch as it is held: values, weights, offsets, width and rows. The width is -1 unless all rows
# have it, and only then may the offsets be None.
Held = tuple[Array, Array | None, Array | None, int, int]
held_by: Callable[[IdBatch], Held] = attrgetter(
    "_values", "_weights", "_offsets", "_width", "_rows"
)


def holding(held: Held) -> IdBatch:
    new = IdBatch.__new__(IdBatch)
    new._values, new._weights, new._offsets, new._width, new._rows = held  # noqa: SLF001
    return new


def ragged(values: Array, offsets: Array, weights: Array | None = None) -> IdBatch:
    """Makes an `IdBatch` with no checks, from arrays known to be valid and int64 offsets."""
    return holding((values, weights, offsets, -1, len(offsets) - 1))


def uniform(values: Array, rows: int, width: int, weights: Array | None = None) -> IdBatch:
    """Makes an `IdBatch` with no checks, from `rows * width` values."""
    return holding((values, weights, None, width, rows))


def with_values(batch: IdBatch, values: Array) -> IdBatch:
    """Returns a batch with the same offsets and weights, and new values."""
    return holding((values, *held_by(batch)[1:]))


def width_of(batch: IdBatch) -> int:
    """Returns the length that all rows are known to have, or -1."""
    return held_by(batch)[3]


def trimmed(batch: IdBatch) -> IdBatch:
    """Returns the same rows with offsets from 0, and no values that they do not use."""
    values, weights, offsets, width, _ = held_by(batch)
    if width >= 0 or offsets is None or (offsets[0] == 0 and offsets[-1] == len(values)):
        return batch
    used = slice(offsets[0], offsets[-1])
    return ragged(values[used], offsets - used.start, None if weights is None else weights[used])


def offsets_of(lengths: ArrayLike) -> Array:
    """Returns the offsets of rows with these lengths."""
    lengths = np.asarray(lengths)
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:], dtype=np.int64)
    return offsets


def row_of(offsets: Array, position: int) -> int:
    """Returns the row that holds the value at `position`."""
    return int(np.searchsorted(offsets, position, side="right")) - 1


def select(batch: IdBatch, keep: Array) -> IdBatch:
    """Returns the same number of rows, with only the values that `keep` marks."""
    weights = None if batch.weights is None else batch.weights[keep]
    return ragged(batch.values[keep], offsets_of(keep)[batch.offsets], weights)


def exact_array(items: ArrayLike) -> Array:
    """Like `np.asarray`, but a list of integers never becomes floats, and nor does an empty one."""
    array = np.asarray(items)
    if array.dtype.kind in "fO" and array.ndim == 1 and isinstance(items, list | tuple):
        if not all(isinstance(item, int | np.integer) for item in items):
            return array
        numbers = [int(item) for item in items]
        for dtype in (np.int64, np.uint64):
            with suppress(OverflowError):
                return np.array(numbers, dtype)
        return np.array(numbers, object)
    return array


def _vector(name: str, items: ArrayLike) -> Array:
    try:
        array = exact_array(items)
    except ValueError:
        raise BatchError(f"IdBatch {name} must be one flat array, not rows.") from None
    if array.ndim != 1:
        raise BatchError(f"IdBatch {name} must be one flat array, not shape {array.shape}.")
    return array
