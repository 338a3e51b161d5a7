"""Turns each form that data comes in into a NumPy array or an `IdBatch`.

TensorFlow and Arrow values are known by their attributes, so that neither is imported.
"""

import re
import reprlib
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tpuinput._batch import id_batch
from tpuinput._batch.id_batch import Array, IdBatch, RowsLike, exact_array, offsets_of, ragged
from tpuinput._spec import rules
from tpuinput._spec.checks import INT32_MAX
from tpuinput._spec.errors import BatchError, CapacityError, Error, ShapeError, within
from tpuinput._spec.nest import Nest

if TYPE_CHECKING:
    import pyarrow as pa

try:  # The first compiled module that `import tpuinput` reaches.
    import tpuinput._batch._rows as _rows
except ModuleNotFoundError as error:
    raise ImportError(
        "This copy of tpuinput is a source folder, with nothing compiled. Run Python from another "
        "folder to use an installed copy, or install this one with `pip install -e .`."
    ) from error

_SCALARS = (int, float, str, bytes, np.generic)


class Leaf(NamedTuple):
    """A value's place in a batch. As text, it is how messages name the value."""

    path: str
    kind: str = "feature "
    row: int | None = None

    def __str__(self) -> str:
        return f'{self.kind}"{self.path}"' + ("" if self.row is None else f", row {self.row}")

    def error(self, kind: type[Error], what: str) -> Error:
        """Returns an error whose message is this name, and then `what`."""
        return kind(f"{self}{what}", path=self.path, row=self.row)


def weights_leaf(path: str) -> Leaf:
    return Leaf(path, "the weights of feature ")


def is_python_rows(container: Nest[RowsLike]) -> bool:
    """Tells a list of numbers, or of lists of numbers, from a list that is part of a nest."""
    if not isinstance(container, list):
        return False
    for item in container:
        if isinstance(item, list | tuple):
            if item:
                return isinstance(item[0], _SCALARS)
        elif item is not None:
            return isinstance(item, _SCALARS)
    return any(item is not None for item in container)


def convert(leaf: Leaf, value: Any) -> Array | IdBatch:
    """Returns dense data as an array of rank 1 or more, and other data as an `IdBatch`."""
    if isinstance(value, IdBatch):
        return value
    if isinstance(value, list | tuple) and not hasattr(value, "dense_shape"):
        return _from_rows(leaf, value)
    if type(value) is not np.ndarray:
        if type(value).__module__.startswith("pyarrow"):
            return _from_arrow(leaf, value)
        if _has_nullable_integers(value):
            import pyarrow as pa

            return _from_arrow(
                leaf, value.to_arrow() if hasattr(value, "to_arrow") else pa.array(value)
            )
        if hasattr(value, "row_splits"):
            return _from_ragged_tensor(leaf, value)
        if hasattr(value, "dense_shape"):
            return _from_sparse_tensor(leaf, value)
        value = _numpy(leaf, value)
    array: Array = value
    if array.ndim == 0:
        raise leaf.error(
            ShapeError, " is a single value, so it has no batch dimension. Batch the input first."
        )
    if array.dtype == object and array.ndim == 1:
        rows = _from_rows(leaf, array.tolist())
        # Strings stay as they are: NumPy's own string types would cut their trailing zeros.
        return array if isinstance(rows, np.ndarray) and rows.dtype.kind in "SU" else rows
    return array


def read_dense(leaves: list[RowsLike]) -> list[IdBatch] | None:
    """A short cut for a batch of integer arrays alone, which is the usual form."""
    return _rows.read_dense(leaves, IdBatch)


def with_rows_joined(leaves: list[Any]) -> list[Any]:
    """A short cut that turns each leaf of one array a row into an `IdBatch`, and keeps the rest.

    The values may be the rows' own memory, so they are only to be read.
    """
    joined = _rows.join(leaves, True)
    return [ragged(*rows) if rows else leaf for leaf, rows in zip(leaves, joined, strict=True)]


def as_rows(leaf: Leaf, value: RowsLike) -> IdBatch:
    """Returns one feature's ids or weights as an `IdBatch`, without looking at the values."""
    data = convert(leaf, value)
    if isinstance(data, IdBatch):
        return data
    if data.ndim > rules.MAX_RANK:
        raise _too_deep(leaf, f"shape {data.shape}")
    if data.size > INT32_MAX and not data.flags.c_contiguous:
        raise leaf.error(
            CapacityError,
            f" has {data.size} values, and at most {INT32_MAX} are copied to make them "
            "contiguous. Use a smaller batch.",
        )
    return id_batch.uniform(data.ravel(), len(data), data.shape[1] if data.ndim == 2 else 1)


def _has_nullable_integers(value: RowsLike) -> bool:
    """NumPy would turn such a column of pandas or Polars into floats, if it has a gap."""
    is_column = type(value).__module__.startswith(("pandas", "polars"))
    kind = str(getattr(value, "dtype", "")) if is_column else ""
    return bool(re.match(r"U?Int\d+$|u?int\d+\[pyarrow\]", kind))


def _numpy(leaf: Leaf, value: RowsLike) -> Array:
    if isinstance(value, np.ndarray) and hasattr(value, "mask") and np.any(value.mask):
        raise leaf.error(
            BatchError,
            " is a masked array, and its masked values would be used. "
            "Fill them with the feature's padding_id.",
        )
    if not hasattr(value, "__array__") and not isinstance(value, (*_SCALARS, range)):
        raise leaf.error(
            BatchError,
            f" is {reprlib.repr(value)}. Pass an array, a list of lists, an IdBatch, an "
            "Arrow array, or an eager TensorFlow tensor.",
        )
    try:
        return np.asarray(value)
    except (NotImplementedError, TypeError, RuntimeError) as error:
        raise leaf.error(
            BatchError,
            f" is a {type(value).__name__} whose values cannot be read here. Inside "
            "tf.function or Dataset.map, use the functions of tpuinput.tf.",
        ) from error


def _too_deep(leaf: Leaf, found: str) -> ShapeError:
    return rules.too_deep(str(leaf), found, leaf.path)


def _from_rows(leaf: Leaf, rows: Sequence[Any]) -> Array | IdBatch:
    if joined := _rows.join([rows], False)[0]:
        return ragged(*joined)
    kinds = set(map(type, rows))
    if all(issubclass(kind, _SCALARS) for kind in kinds):
        return exact_array(rows)
    if not kinds <= {list, tuple}:
        rows = [_python_row(leaf, number, row) for number, row in enumerate(rows)]
    with suppress(TypeError, ValueError):
        offsets = offsets_of(np.fromiter(map(len, rows), np.int64, len(rows)))
        values = exact_array([*chain.from_iterable(rows)])
        if values.ndim == 1:
            return ragged(values, offsets)
    raise _too_deep(leaf, "rows that are not flat lists")


def _python_row(leaf: Leaf, number: int, row: Any) -> Any:
    if row is None:
        return ()
    if isinstance(row, _SCALARS):
        return (row,)
    if isinstance(row, list | tuple):
        return row
    return np.atleast_1d(_numpy(leaf._replace(row=number), row)).tolist()


def _from_ragged_tensor(leaf: Leaf, tensor: Any) -> IdBatch:
    if len(tensor.shape) != rules.MAX_RANK:
        raise _too_deep(leaf, f"shape {tensor.shape}")
    return checked(leaf, _numpy(leaf, tensor.values), _numpy(leaf, tensor.row_splits))


def _from_sparse_tensor(leaf: Leaf, tensor: Any) -> IdBatch:
    indices, values, shape = (
        _numpy(leaf, np.asarray(part) if isinstance(part, list | tuple) else part)
        for part in (tensor.indices, tensor.values, tensor.dense_shape)
    )
    if not 1 <= len(shape) <= rules.MAX_RANK:
        raise _too_deep(leaf, f"shape {tuple(shape.tolist())}")
    if not 0 <= shape[0] <= INT32_MAX:
        raise leaf.error(ShapeError, f" has {shape[0]} rows; a batch may have at most {INT32_MAX}.")
    indices = indices.reshape(-1, len(shape)).astype(np.int64, copy=False)
    outside = ((indices < 0) | (indices >= shape)).any(axis=1)
    if outside.any():
        raise leaf.error(
            BatchError,
            f": the sparse index {indices[outside.argmax()].tolist()} is outside its "
            f"dense_shape, {shape.tolist()}.",
        )
    if len(indices) != len(values):
        raise leaf.error(
            BatchError, f" has {len(indices)} sparse indices but {len(values)} values."
        )
    row_steps, column_steps = np.diff(indices[:, 0]), np.diff(indices[:, -1])
    if ((row_steps < 0) | ((row_steps == 0) & (column_steps < 0))).any():
        values = values[np.lexsort(indices.T[::-1])]
    return checked(leaf, values, offsets_of(np.bincount(indices[:, 0], minlength=shape[0])))


def _from_arrow(leaf: Leaf, array: "pa.Array | pa.ChunkedArray") -> Array | IdBatch:
    if not hasattr(array, "null_count") or not hasattr(array, "type"):
        raise leaf.error(BatchError, f" is an Arrow {type(array).__name__}. Pass one column of it.")
    if hasattr(array, "chunks"):
        array = array.combine_chunks()
    if hasattr(array, "dictionary_decode"):
        array = array.dictionary_decode()
    if len(shape := getattr(array.type, "shape", None) or ()) > 1:
        raise _too_deep(leaf, f"rows of shape {tuple(shape)}")
    array = getattr(array, "storage", array)  # Of an extension type, such as a tensor.
    is_list = hasattr(array, "value_lengths") and not hasattr(array.type, "key_type")
    if not is_list and array.type.num_fields:
        raise leaf.error(BatchError, f" is an Arrow {array.type}. Pass one list or field of it.")
    if not is_list:
        values = _arrow_values(array.drop_null())
        if not array.null_count:
            return values
        return ragged(values, offsets_of(_arrow_values(array.is_valid())))
    offsets = offsets_of(_arrow_values(array.value_lengths().fill_null(0)))
    flat = array.flatten()
    if getattr(flat, "storage", flat).type.num_fields:
        raise _too_deep(leaf, f"type {array.type}")
    if flat.null_count:
        row = id_batch.row_of(offsets, int(_arrow_values(flat.is_null()).argmax()))
        raise leaf._replace(row=row).error(
            BatchError, ": the list holds a null. Remove the nulls from it."
        )
    return ragged(_arrow_values(flat), offsets)


def _arrow_values(array: "pa.Array") -> Array:
    values: Array = array.to_numpy(zero_copy_only=False)
    return values


def checked(leaf: Leaf, values: Array, offsets: Array) -> IdBatch:
    with within(str(leaf), path=leaf.path):
        return IdBatch(values, offsets)
