"""The columns under `keep`, which pass through as NumPy arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tpuinput._batch.id_batch import Array
from tpuinput._parse.columns import plain
from tpuinput._storage.encodings import narrow_text


def kept_values(column: Any, unit: str) -> Array:
    """Numbers and dates keep their type, unless there is a null. All else is Python objects."""
    column = plain(column)
    if unit == "record" and hasattr(column, "value_lengths"):  # An Example has nothing but lists.
        items = [one[0] if len(one) == 1 else one or None for one in column.to_pylist()]
        if len(column.values) == len(column) and not any(isinstance(x, list) for x in items):
            return kept_values(column.values, unit)
    elif pa.types.is_primitive(column.type) and not column.null_count:
        values: Array = column.to_numpy(zero_copy_only=False)
        return values
    else:
        items = column.to_pylist()
    if unit != "row":  # These formats have no type for text.
        items = [narrow_text(item) if isinstance(item, bytes) else item for item in items]
    return np.fromiter(items, object, len(items))


def joined(parts: Sequence[Array]) -> Array:
    """Files may differ in a column's type, and a common one could round its values."""
    is_mixed = len({part.dtype for part in parts}) > 1
    return np.concatenate(parts, dtype=object if is_mixed else None)


def padded(values: Array, size: int) -> Array:
    filler = np.zeros(size - len(values), values.dtype)
    return np.concatenate(
        [values, np.full_like(filler, None) if filler.dtype == object else filler]
    )
