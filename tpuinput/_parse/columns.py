"""One Arrow column, of text, numbers or lists of either, in the forms that parsers read."""

import uuid
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import compute

from tpuinput._batch.id_batch import (
    Array,
    IdBatch,
    offsets_of,
    ragged,
    row_of,
    select,
    uniform,
    with_values,
)
from tpuinput._config import _words
from tpuinput._parse import _cells
from tpuinput._spec.rules import Fault

TEXT_TYPES = {
    kind.id
    for kind in (
        *(pa.string(), pa.large_string(), pa.string_view()),
        *(pa.binary(), pa.large_binary(), pa.binary_view(), pa.binary(1)),
    )
}


class Items(NamedTuple):
    """What the parsers in cells/ made of a column's text. Items they refused give no value."""

    values: Array
    offsets: Array  # By row.
    num_bad: int
    bad_row: int
    bad_item: bytes

    def rows(self) -> IdBatch:
        """Rows of one width are marked so, which makes them faster to shuffle and to pack."""
        if width := _common_width(self.offsets):
            return uniform(self.values, len(self.offsets) - 1, width)
        return ragged(self.values, self.offsets)


class Column(NamedTuple):
    """A column's values with no nulls, and the rows' offsets unless each row has `width` values."""

    flat: Any
    offsets: Array | None
    width: int = 1

    @classmethod
    def of(cls, column: Any) -> "Column":
        column, offsets, width = plain(column), None, 1
        if is_list := hasattr(column, "value_lengths") and not pa.types.is_map(column.type):
            column, offsets, width = _flattened(column)
            column = plain(column)
        if column.null_count:
            valid = column.is_valid().to_numpy(zero_copy_only=False)
            if is_list:
                row = cls(column, offsets, width).row_of(int(valid.argmin()))
                raise Fault(row, ["the list holds a null. Remove the nulls from it."])
            column, offsets = column.drop_null(), offsets_of(valid)
        return cls(column if len(column) else pa.array([], pa.int64()), offsets, width)

    @property
    def is_text(self) -> bool:
        return self.flat.type.id in TEXT_TYPES

    @property
    def is_one_a_row(self) -> bool:
        if self.offsets is None:
            return self.width == 1
        return bool(np.diff(self.offsets).max(initial=0) <= 1)

    def refuse_several_cells(self, way_out: str) -> None:
        if not self.is_one_a_row:
            row = 0 if self.offsets is None else int((np.diff(self.offsets) > 1).argmax())
            raise Fault(row, [f"the list has several items. {way_out}"])

    def row_of(self, position: int) -> int:
        return position // self.width if self.offsets is None else row_of(self.offsets, position)

    def stored_numbers(self) -> IdBatch:
        """Returns the rows of a column that is not text."""
        flat = self.flat.cast(pa.float64()) if pa.types.is_decimal(self.flat.type) else self.flat
        kinds = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean)
        if not any(is_kind(flat.type) for is_kind in kinds):
            way_out = "Store it as numbers or text, or a list of either."
            raise Fault(0, [f"the column holds {flat.type}. {way_out}"])
        values = flat.to_numpy(zero_copy_only=False)
        if self.offsets is None:
            return uniform(values, len(values) // self.width, self.width)
        return ragged(values, self.offsets)

    def stored_ids(self) -> IdBatch:
        """Returns the rows of a column that is not text: as int32, int64 or uint64."""
        ids = self._without_decimals().stored_numbers()
        dtype = ids.values.dtype
        if dtype.kind == "f":
            # pandas stores a column of integers with gaps as floats, with NaN in the gaps.
            ids = select(ids, ~np.isnan(ids.values))
            exact = 2 ** (np.finfo(dtype).nmant + 1)
            unsafe = (np.abs(ids.values) >= exact) | (ids.values != np.floor(ids.values))
            if unsafe.any():
                reason = (
                    f"the column holds {dtype}, which is an id only if it is whole and under "
                    f"{exact}. Store ids as integers."
                )
                raise Fault(row_of(ids.offsets, int(unsafe.argmax())), [reason])
        if dtype in (np.int32, np.int64):
            return ids
        if dtype == np.uint64:
            return with_values(ids, _signed(ids.values, ids.values[:0]))
        return with_values(ids, ids.values.astype(np.int64))

    def as_text(self) -> "Column":
        """Spells dates and times as ISO 8601 does, and anything else as an integer."""
        kind = self.flat.type
        if pa.types.is_timestamp(kind) or pa.types.is_time(kind):
            # Writers differ in their unit, which would show as trailing zeros.
            text = self.flat.cast(pa.string())
            text = compute.replace_substring_regex(text, r"(\.\d*[1-9])0+|\.0+", r"\1")
            return self._replace(flat=text)
        if pa.types.is_date(kind):
            return self._replace(flat=self.flat.cast(pa.string()))
        ids = self.stored_ids()
        return Column(pa.array(ids.values).cast(pa.large_string()), ids.offsets)

    def without_decimal_commas(self, separator: str) -> "Column":
        """Where a comma marks decimals, "260,0" is 260, and "1.000" is not 1."""
        cell = compute.index(compute.match_substring(self.flat, "."), True).as_py()
        if cell >= 0 and "." not in separator:
            reason = 'with decimal = ",", a point may stand between thousands.'
            raise Fault(self.row_of(cell), [reason, " Write ids in digits alone."])
        if "," in separator:
            return self
        whole = compute.replace_substring_regex(self.flat, r"^(\s*[+-]?[0-9]+),0+\s*$", r"\1")
        return self._replace(flat=whole)

    def parse_ids(self, separator: str, is_hex: bool) -> Items:
        """Gives int64; or uint64 or Python ints, if some ids are too large for that."""
        (values, *rest), negatives = _cells.parse_ids(*self._buffers(), separator, is_hex)
        return self._by_row(_signed(values, negatives), *rest)

    def parse_numbers(self, separator: str, decimal: str) -> Items:
        return self._by_row(*_cells.parse_numbers(*self._buffers(), separator, decimal))

    def split_words(self, separator: str, *, lists: bool) -> tuple[Items, Any]:
        """Returns each word's place among the distinct words, and an Arrow array of those."""
        parsed, *words = _cells.split_words(*self._buffers(), separator, lists)
        return self._by_row(*parsed), words_array(*words)

    def distinct_integers(self) -> tuple[Items, Any]:
        """Is `split_words` for a column of integers."""
        values, cuts, table = (
            self.flat.to_numpy(),
            np.arange(len(self.flat) + 1),
            _words.WordTable(),
        )
        numbers = table.add(values.view(np.uint8), cuts * values.itemsize)
        distinct = pa.array(table.take()[0].view(values.dtype))
        return self._by_row(numbers, cuts, 0, -1, b""), distinct

    def little_endian_ids(self) -> Items:
        data, cuts = self._buffers()
        sizes = np.diff(cuts)
        if (bad := sizes & 7 != 0).any():
            cell = int(bad.argmax())
            kept = data[cuts[0] : cuts[-1]][np.repeat(~bad, sizes)].view("<i8")
            faults = int(bad.sum()), cell, self.flat[cell].as_buffer().to_pybytes()
            return self._by_row(kept, offsets_of(sizes * ~bad >> 3), *faults)
        values = np.require(data[cuts[0] : cuts[-1]].view("<i8"), np.int64, "A")
        return self._by_row(values, cuts - cuts[0] >> 3, 0, -1, b"")

    def _by_row(self, values: Array, *parsed: Any) -> Items:
        by_cell, num_bad, cell, item = parsed
        offsets = by_cell[:: self.width] if self.offsets is None else by_cell[self.offsets]
        offsets = np.ascontiguousarray(offsets)
        return Items(values, offsets, num_bad, self.row_of(cell) if num_bad else -1, item)

    def _without_decimals(self) -> "Column":
        if not pa.types.is_decimal(self.flat.type):
            return self
        if self.flat.type.scale:
            broken = compute.not_equal(self.flat, compute.floor(self.flat))
            if (position := compute.index(broken, True).as_py()) >= 0:
                raise Fault(self.row_of(position), ["it is not whole. Store ids as integers."])
        try:
            return self._replace(flat=self.flat.cast(pa.int64()))
        except pa.ArrowInvalid:
            raise Fault(0, ["the column holds decimals past int64. Store it as text."]) from None

    def _buffers(self) -> tuple[Array, Array]:
        return buffers_of(self.flat)


def buffers_of(texts: Any) -> tuple[Array, Array]:
    """Returns an Arrow array's bytes, and the offsets that cut them."""
    if texts.type != pa.large_binary():
        texts = texts.cast(pa.large_binary())
    _, cuts, data = texts.buffers()
    offsets = np.frombuffer(cuts, np.int64, len(texts) + 1, 8 * texts.offset)
    return np.frombuffer(data or b"", np.uint8), offsets


def words_array(data: Array, offsets: Array) -> Any:
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)


def plain(column: Any) -> Any:
    """Returns one Arrow array, with no dictionary or extension type at its top."""
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if isinstance(column, pa.DictionaryArray):
        return plain(column.dictionary_decode())
    if not isinstance(column, pa.ExtensionArray):
        return column
    if column.type.extension_name == "arrow.uuid":
        stored = column.storage.to_pylist()
        return pa.array([one and str(uuid.UUID(bytes=one)) for one in stored], pa.string())
    return column.storage


def list_offsets(lists: Any) -> Array:
    """Returns the offsets that cut `lists.flatten()` into rows. A null list is an empty row."""
    return offsets_of(lists.value_lengths().fill_null(0).to_numpy())


def _flattened(lists: Any) -> tuple[Any, Array | None, int]:
    """Returns the fields of `Column` for an array of lists."""
    if not lists.null_count and pa.types.is_fixed_size_list(lists.type) and lists.type.list_size:
        return lists.flatten(), None, lists.type.list_size
    if lists.null_count or not isinstance(lists, pa.ListArray | pa.LargeListArray):
        return lists.flatten(), list_offsets(lists), 1
    cuts = lists.offsets.to_numpy()
    flat = lists.values[int(cuts[0]) : int(cuts[-1])]
    if width := _common_width(cuts):
        return flat, None, width
    return flat, np.subtract(cuts, cuts[0], dtype=np.int64), 1


def _common_width(offsets: Array) -> int:
    """Returns the length of every row, or 0 if they differ."""
    width, rest = divmod(int(offsets[-1] - offsets[0]), max(len(offsets) - 1, 1))
    return width if width and not rest and (offsets[1:] - offsets[:-1]).max() == width else 0


def _signed(values: Array, negatives: Array) -> Array:
    """Returns uint64 `values`, of which those at `negatives` have wrapped, as the true numbers."""
    signed = values.view(np.int64)
    if signed.min(initial=0) >= 0 or np.count_nonzero(signed < 0) == len(negatives):
        return signed
    if not len(negatives):
        return values
    exact = values.astype(object)
    exact[negatives] = signed[negatives].tolist()
    return exact
