"""The columns under `keep`, which pass through as NumPy arrays."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from tpuinput._batch.id_batch import Array
from tpuinput._config.model import Data
from tpuinput._sources.layouts import ArrowColumn, has_steps, is_list, plain


def kept_values(column: ArrowColumn, data: Data, unit: str) -> Array:
    """Numbers and dates keep their type, unless there is a null. All else is Python objects."""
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


def joined(parts: Sequence[Array]) -> Array:
    """Files may differ in a column's type, and a common one could round its values."""
    is_mixed = len({part.dtype for part in parts}) > 1
    return np.concatenate(parts, dtype=object if is_mixed else None)


def padded(values: Array, size: int) -> Array:
    filler = np.full(size - len(values), None if values.dtype == object else 0).astype(values.dtype)
    return np.concatenate([values, filler])
