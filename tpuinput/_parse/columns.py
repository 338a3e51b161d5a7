"""Walks a column of any shape down to its values, and puts what they give back into rows.

Until a feature's weights are applied, the weights of an `IdBatch` are flags: NaN for a value that
is missing or padding, and 0 for an empty step. Such values stay, so that the weights line up.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVarTuple

import numpy as np
import pyarrow as pa

from tpuinput._batch import id_batch, runs
from tpuinput._batch.id_batch import Array, IdBatch, offsets_of, ragged, uniform
from tpuinput._config.model import Data
from tpuinput._parse import _cells, faults
from tpuinput._parse.faults import BadCells, rows_holding
from tpuinput._sources import layouts
from tpuinput._sources.blocks import MAX_LIST_VALUES, MAX_ROW_BYTES, too_many_values
from tpuinput._sources.layouts import TEXT_TYPES, ArrowColumn, has_steps, is_list, plain
from tpuinput._spec.rules import Fault

# From values with no null, and which of them may be lists in text, to a row for each.
Read = Callable[[pa.Array, bytes], IdBatch]
_Ts = TypeVarTuple("_Ts")
_ALL, _NONE = b"\1", b"\0"


class Walk(NamedTuple):
    """How a column's values are read."""

    read: Read
    null: int | None = None  # What a null in a list gives. With None it is refused.
    steps: bool = False  # Whether each step of a feature list is one position.

    def rows(self, column: ArrowColumn, lists: bytes = _ALL, in_list: bool = False) -> IdBatch:
        """Returns a row for each cell of a column of values, lists of them, or a union of those."""
        column = plain(column)
        if not len(column):
            return ragged(np.zeros(0, np.int32), np.zeros(1, np.int64))
        if isinstance(column, pa.UnionArray):
            return self._of_union(column, lists, in_list)
        if not in_list and is_list(column):
            items, cuts = _flattened(column)
            if (name := column.type.value_field.name) == layouts.RECORD_STEP:
                return _grouped(cuts, self._of_steps, items)
            has_cells = name == layouts.RECORD_VALUE and items.type.id in TEXT_TYPES
            return _grouped(cuts, self.rows, items, _alone(cuts) if has_cells else _NONE, True)
        if not column.null_count:
            return self.read(column, lists)
        valid = column.is_valid().to_numpy(zero_copy_only=False)
        if in_list and self.null is None:
            raise BadCells(np.flatnonzero(~valid), [faults.NULL_IN_LIST])
        rest = _grouped(offsets_of(valid), self.rows, column.drop_null(), lists, in_list)
        return self._filled(rest, ~valid, 1) if in_list else rest

    def _of_union(self, union: pa.UnionArray, lists: bytes, in_list: bool) -> IdBatch:
        parts = []
        for rows, values in layouts.union_parts(union):
            cuts = offsets_of(np.bincount(rows, minlength=len(union)))
            parts.append(_grouped(cuts, self.rows, values, lists, in_list))
        return side_by_side(parts)

    def _of_steps(self, steps: pa.Array) -> IdBatch:
        lengths = np.diff((ids := self.rows(steps)).offsets)
        if self.steps and len(long := np.flatnonzero(lengths > 1)):
            way_out = "Write one id a step, or leave sequence = true out."
            raise BadCells(long, [f"a step has {lengths[long[0]]} ids. {way_out}"])
        return self._filled(ids, lengths == 0, 0) if self.steps and not lengths.all() else ids

    def _filled(self, rows: IdBatch, empty: Array, flag: float) -> IdBatch:
        cuts = offsets_of(empty)
        flags = None if flag == 1 else np.full(cuts[-1], flag, np.float32)
        filler = ragged(np.full(cuts[-1], self.null or 0, np.int32), cuts, flags)
        return side_by_side([rows, filler])


def cells_of(texts: pa.Array, lists: bytes, separator: str, data: Data) -> "_cells.Cells":
    """Returns what the parsers in cells/ take."""
    stored, offsets = layouts.buffers_of(texts)
    if len(stored) > MAX_ROW_BYTES and (sizes := np.diff(offsets)).max() > MAX_ROW_BYTES:
        reason = f"a cell may be at most {MAX_ROW_BYTES >> 20} MiB."
        raise BadCells(np.flatnonzero(sizes > MAX_ROW_BYTES), [reason])
    missing = [word.encode().strip().decode() for word in data.missing]
    return stored, offsets, lists, separator, missing, data.decimal, data.rules_version > 1


def checked(
    parsed: "_cells.Parsed", values: Array, null: int | None, why: Callable[[str], str]
) -> IdBatch:
    """Returns the rows that a parser in cells/ gave. `why` gives the message for a bad item."""
    _, offsets, width, missing, nulls, num_bad, bad_cells, bad_item = parsed
    size = len(values) // width if width > 0 else len(offsets) - 1
    rows = id_batch.holding((values, None, offsets, width, size))
    if nulls is not None:
        if null is None:
            raise BadCells(rows_holding(rows.offsets, nulls), [faults.NULL_IN_LIST])
        values = values.astype(object) if values.dtype == np.uint64 else values
        rows = id_batch.with_values(rows, values)
        values[nulls] = null
    if missing is not None:
        rows = with_missing(rows, missing)
    if num_bad:
        item = bad_item.decode(errors="replace")
        raise faults.Unreadable(bad_cells, why(item), item, rows)
    return rows


def stored_numbers(values: pa.Array) -> Array:
    kinds = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean)
    if pa.types.is_decimal(values.type):  # Arrow's own cast is off by more than a rounding.
        values = values.cast(pa.string()).cast(pa.float64())
    elif not any(is_kind(values.type) for is_kind in kinds):
        reason = f"the column holds {values.type}. Store numbers, text or lists of either."
        raise faults.WrongType(np.arange(len(values)), [reason])
    numbers: Array = values.to_numpy(zero_copy_only=False)
    return numbers


def kept_values(column: ArrowColumn, data: Data, unit: str) -> Array:
    """Returns a column under `keep`: Python objects, but for numbers or dates with no null."""
    column = plain(column)
    if unit == "record" and is_list(column):  # An Example has nothing but lists.
        lists = column.to_pylist()
        if has_steps(column):
            lists, column = [[x for step in one for x in step] for one in lists], column.values
        items = [one[0] if len(one) == 1 else one or None for one in lists]
        if len(column.values) == len(items) and not any(isinstance(x, list) for x in items):
            return kept_values(column.values, data, unit)
    elif pa.types.is_primitive(column.type) and not column.null_count:
        values: Array = column.to_numpy(zero_copy_only=False)
        return values
    elif isinstance(column, pa.UnionArray):  # pyarrow 24 misplaces the nulls of a slice of one.
        items = column.take(np.arange(len(column))).to_pylist()
    else:
        items = column.to_pylist()
    if unit != "row":  # These have no type for text. Around a line's cell, spaces are layout.
        spaces = b" " * (unit == "line" and data.strip_spaces is not False)
        items = [_as_text(x.strip(spaces)) if isinstance(x, bytes) else x for x in items]
    if missing := {word.strip() for word in data.missing}:
        items = [None if isinstance(x, str) and x.strip() in missing else x for x in items]
    return np.fromiter(items, object, len(items))


def _as_text(stored: bytes) -> str | bytes:
    try:
        return stored.decode()
    except UnicodeDecodeError:  # A record may hold any bytes.
        return stored


def with_missing(rows: IdBatch, which: Array) -> IdBatch:
    flags = np.ones(len(rows.values), np.float32) if rows.weights is None else rows.weights.copy()
    flags[which] = np.nan
    return id_batch.holding((rows.values, flags, *id_batch.held_by(rows)[2:]))


def is_present(rows: IdBatch) -> Array | bool:
    """Tells by the flags which values are neither missing nor an empty step."""
    return rows.weights is None or rows.weights > 0


def side_by_side(parts: Sequence[IdBatch]) -> IdBatch:
    """Joins each row of several columns."""
    if len(parts) == 1:
        return parts[0]
    if any(part.weights is not None for part in parts):
        parts = [with_missing(part, np.zeros(0, int)) for part in parts]
    rows, widths = len(parts[0]), list(map(id_batch.width_of, parts))
    order = np.arange(len(parts) * rows).reshape(len(parts), rows).T.ravel()
    whole = runs.take(runs.join(parts), order)
    if min(widths) > 0:
        return uniform(whole.values, rows, sum(widths), whole.weights)
    return ragged(whole.values, np.ascontiguousarray(whole.offsets[:: len(parts)]), whole.weights)


def _flattened(lists: pa.Array) -> tuple[pa.Array, Array | int]:
    """Returns the items, and the offsets that cut them or the length of every row."""
    if not lists.null_count and 0 < getattr(lists.type, "list_size", 0) <= MAX_LIST_VALUES:
        return lists.flatten(), lists.type.list_size
    if lists.null_count or not isinstance(lists, pa.ListArray | pa.LargeListArray):
        items, cuts = lists.flatten(), layouts.list_offsets(lists)
    else:
        cuts = lists.offsets.to_numpy()
        items = lists.values[int(cuts[0]) : int(cuts[-1])]
    width, rest = divmod(len(items), len(lists))
    if not rest or len(items) > MAX_LIST_VALUES:
        if (longest := (cuts[1:] - cuts[:-1]).max()) > MAX_LIST_VALUES:
            raise BadCells(
                np.flatnonzero(np.diff(cuts) > MAX_LIST_VALUES), [too_many_values(longest)]
            )
        if longest == width > 0:  # Such rows are faster to shuffle and to pack.
            return items, width
    return items, np.subtract(cuts, cuts[0], dtype=np.int64)


def _alone(cuts: Array | int) -> bytes:
    """Tells of each item whether it is alone in its row."""
    if isinstance(cuts, int):
        return _ALL if cuts == 1 else _NONE
    return np.repeat(np.diff(cuts) == 1, np.diff(cuts)).tobytes()


def _grouped(cuts: Array | int, read: Callable[[*_Ts], IdBatch], *arguments: *_Ts) -> IdBatch:
    """Joins the rows that `read` gives into those that `cuts` makes, in a fault too."""

    def regrouped(each: IdBatch) -> IdBatch:
        values, flags, _, width, rows = id_batch.held_by(each)
        if not isinstance(cuts, int):
            return ragged(values, cuts if width == 1 else each.offsets[cuts], flags)
        if width > 0:
            return uniform(values, rows // cuts, width * cuts, flags)
        return ragged(values, np.ascontiguousarray(each.offsets[::cuts]), flags)

    def outer(rows: Array) -> Array:
        return rows // cuts if isinstance(cuts, int) else rows_holding(cuts, rows)

    try:
        return regrouped(read(*arguments))
    except Fault as fault:
        fault.row = int(outer(np.array(fault.row)))
        if isinstance(fault, BadCells):
            fault.rows = outer(fault.rows)
        if isinstance(fault, faults.Unreadable):
            fault.rest = regrouped(fault.rest)
        raise
