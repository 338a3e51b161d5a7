"""Pads a batch, splits it into equal shards, and joins shards again."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tpuinput._batch import runs
from tpuinput._batch.forms import Leaf, convert, is_python_rows
from tpuinput._batch.id_batch import Array, IdBatch, RowsLike, ragged, trimmed
from tpuinput._batch.ids import common_rows, read_mask
from tpuinput._spec import nest
from tpuinput._spec.checks import check_divides, whole_number
from tpuinput._spec.errors import BatchError, ShapeError
from tpuinput._spec.specs import Features
from tpuinput._spec.topology import MAX_CORES

_Batch = nest.Nest[RowsLike]
_Converted = Array | IdBatch | None


def pad(batch: _Batch, batch_size: int, *, features: Features | None = None) -> tuple[Any, Array]:
    """Adds rows to a short batch, and returns it with a mask of the real rows.

    Dense leaves get rows of zeros, and ragged leaves get empty rows. Zero is a valid id and a
    valid label, so pass the mask to `pack` and to the loss.

    `pad`, `shard` and `unshard` accept any nest of arrays, whether or not they hold ids:

    - A dense leaf comes back as a NumPy array, and None stays None.
    - A ragged leaf comes back as an `IdBatch`. A list of lists counts as ragged, even if its rows
      have equal lengths.
    - A sparse tensor comes back as an `IdBatch` of each row's values, in column order. Integers
      and strings count as ids, whose columns do not matter. Other values would lose their
      columns if a row has a gap, so that is an error, unless `features=` says that they are the
      weights of ids.
    - A list of arrays counts as a part of the nest, with one leaf per array. If the arrays are
      the rows of one feature, pass `features=`, or use an object array or an `IdBatch`.

    Args:
        batch: A nest of dense, ragged and sparse data, with the same number of rows in each leaf.
        batch_size: The number of rows that the result should have.
        features: A nest with the batch's structure, such as the `FeatureSpec`s. If given, its
            leaves decide what a leaf of the batch is.

    Returns:
        The pair `(batch, mask)`. The mask is a bool array `[batch_size]`, True for the real rows.

    Raises:
        ShapeError: The batch has more than `batch_size` rows, or its leaves have different
            numbers of rows.
        BatchError: A leaf has no supported form, or a sparse leaf would lose its columns.

    Example:
        >>> import tpuinput
        >>> batch, mask = tpuinput.pad({"label": [1, 1, 1], "history": [[4], [5, 6], []]}, 4)
        >>> batch["label"].tolist(), batch["history"].tolist(), mask.tolist()
        ([1, 1, 1, 0], [[4], [5, 6], [], []], [True, True, True, False])
    """
    batch_size = whole_number("batch_size", batch_size, error=ShapeError)
    structure, leaves, rows = _open(batch, features)
    if rows > batch_size:
        raise ShapeError(
            f"The batch has {rows} rows, more than batch_size={batch_size}. pad removes no rows: "
            "cut the batch first, or pad to a larger size."
        )
    padded = structure.unflatten(_pad(leaf, batch_size - rows) for leaf in leaves)
    return padded, np.arange(batch_size) < rows


def shard(batch: _Batch, num_shards: int, *, features: Features | None = None) -> list[Any]:
    """Splits a batch into equal ranges of consecutive rows, one for each host or core.

    Args:
        batch: A nest of dense, ragged and sparse data. `pad` lists the forms.
        num_shards: The number of shards. The number of rows must be a multiple of it.
        features: A nest with the batch's structure, such as the `FeatureSpec`s. If given, its
            leaves decide what a leaf of the batch is.

    Returns:
        A list of `num_shards` batches. Dense leaves are NumPy arrays, and the others `IdBatch`es.
        Where the input has arrays or `IdBatch`es, the shards are views of them, not copies.

    Raises:
        ShapeError: The batch is empty or cannot be divided evenly, or its leaves have different
            numbers of rows.

    Example:
        >>> import tpuinput
        >>> shards = tpuinput.shard({"history": [[4], [5, 6], [], [7]]}, 2)
        >>> [shard["history"].tolist() for shard in shards]
        [[[4], [5, 6]], [[], [7]]]
    """
    num_shards = whole_number("num_shards", num_shards, maximum=MAX_CORES, error=ShapeError)
    structure, leaves, rows = _open(batch, features)
    if not rows:
        raise ShapeError(f"The batch has no rows. pad(batch, {num_shards}) gives each shard one.")
    remedy = "pad(batch, size) adds rows and gives a mask."
    check_divides("The batch size", rows, num_shards, f"{num_shards} shards", remedy)
    step = rows // num_shards
    parts = (slice(start, start + step) for start in range(0, rows, step))
    return [structure.unflatten(_rows(leaf, part) for leaf in leaves) for part in parts]


def unshard(
    shards: Iterable[_Batch], mask: ArrayLike | None = None, *, features: Features | None = None
) -> Any:
    """Joins shards in order, and removes the rows that `pad` added.

    Args:
        shards: Batches with the same structure, such as each core's predictions. `pad` lists the
            forms that a leaf may have.
        mask: The mask from `pad`, whole or as a list of its shards. None keeps every row.
        features: A nest with a shard's structure, such as the `FeatureSpec`s. If given, its
            leaves decide what a leaf of a shard is.

    Returns:
        One batch. Dense leaves are NumPy arrays, and the others `IdBatch`es.

    Raises:
        ShapeError: There are no shards, the shards differ in structure or in the shape of a row,
            joining them could change an integer, or the mask has the wrong length.

    Example:
        >>> import tpuinput
        >>> batch, mask = tpuinput.pad({"x": [7, 8, 9]}, 4)
        >>> predictions = [shard["x"] * 2 for shard in tpuinput.shard(batch, 2)]
        >>> tpuinput.unshard(predictions, mask).tolist()
        [14, 16, 18]
    """
    if isinstance(shards, dict | IdBatch):
        raise ShapeError(f"shards must be a list of batches, not {type(shards).__name__}.")
    shards = list(shards)
    if not shards:
        raise ShapeError("There are no shards to join.")
    structure, first, rows = _open(shards[0], features)
    columns = [first]
    for number, other in enumerate(shards[1:], 1):
        leaves, more = _convert(structure, structure.match(other, f"shard {number}"), features)
        columns.append(leaves)
        rows += more
    if isinstance(mask, list | tuple) and mask and np.ndim(mask[0]):
        mask = np.concatenate(mask)
    keep = None if mask is None else np.flatnonzero(read_mask(mask, rows))
    joined = map(_join, structure.paths, zip(*columns, strict=True))
    return structure.unflatten(leaf if keep is None else _rows(leaf, keep) for leaf in joined)


def _open(batch: _Batch, features: Features | None) -> tuple[nest.Structure, list[_Converted], int]:
    if features is not None:
        structure, _ = nest.flatten(features)
        return structure, *_convert(structure, structure.match(batch, "the batch"), features)
    structure, leaves = nest.flatten(
        batch, is_leaf=lambda value: is_python_rows(value) or hasattr(value, "dense_shape")
    )
    return structure, *_convert(structure, leaves, None)


def _convert(
    structure: nest.Structure, leaves: Sequence[RowsLike | None], features: Features | None
) -> tuple[list[_Converted], int]:
    converted = [
        None if leaf is None else convert(Leaf(path, ""), leaf)
        for path, leaf in zip(structure.paths, leaves, strict=True)
    ]
    if features is None:
        for path, leaf, rows in zip(structure.paths, leaves, converted, strict=True):
            if hasattr(leaf, "dense_shape") and isinstance(rows, IdBatch):
                _check_no_columns_are_lost(path, leaf, rows)
    present = [(p, x) for p, x in zip(structure.paths, converted, strict=True) if x is not None]
    if not present:
        raise ShapeError("The batch holds no arrays.")
    return converted, common_rows([path for path, _ in present], [leaf for _, leaf in present])


def _check_no_columns_are_lost(path: str, tensor: Any, rows: IdBatch) -> None:
    """An `IdBatch` has no columns. Ids need none, but a sparse matrix of numbers does."""
    if rows.values.dtype.kind in "iuOSU" or len(tensor.dense_shape) == 1:
        return
    row, column = np.asarray(tensor.indices, np.int64).reshape(-1, 2).T
    after_gap = column >= np.diff(rows.offsets)[row]
    if after_gap.any():
        first = int(row[after_gap].min())
        raise BatchError(
            f'"{path}" is a sparse tensor of {rows.values.dtype} with a gap in row {first}, and '
            "its values would lose their columns. Make it dense with tf.sparse.to_dense. If it "
            "holds the weights of sparse ids, which need no columns, pass features=.",
            path=path,
            row=first,
        )


def _pad(leaf: _Converted, extra: int) -> _Converted:
    if leaf is None or not extra:
        return leaf
    if isinstance(leaf, IdBatch):
        return ragged(leaf.values, np.pad(leaf.offsets, (0, extra), mode="edge"), leaf.weights)
    padding = np.zeros((extra, *leaf.shape[1:]), leaf.dtype)
    if leaf.dtype == object and leaf.size and isinstance(leaf.flat[0], str | bytes):
        padding.fill(leaf.flat[0][:0])
    return np.concatenate([leaf, padding])


def _rows(leaf: _Converted, rows: slice | Array) -> _Converted:
    if not isinstance(leaf, IdBatch):
        return None if leaf is None else leaf[rows]
    if isinstance(rows, slice):
        return runs.cut(leaf, rows.start, rows.stop)
    return runs.take(leaf, rows)


def _describe(leaf: _Converted) -> str:
    if isinstance(leaf, IdBatch):
        return "ragged" if leaf.weights is None else "ragged with weights"
    return "None" if leaf is None else f"dense with rows of shape {leaf.shape[1:]}"


def _join(path: str, parts: Sequence[Any]) -> _Converted:
    for number, part in enumerate(parts):
        if _describe(part) != _describe(parts[0]):
            raise ShapeError(
                f'"{path}" is {_describe(parts[0])} in shard 0 but {_describe(part)} in shard '
                f"{number}.",
                path=path,
            )
    if parts[0] is None:
        return None
    is_ragged = isinstance(parts[0], IdBatch)
    arrays = [trimmed(part).values for part in parts] if is_ragged else parts
    dtypes = {array.dtype for array in arrays if len(array)}
    if len(dtypes) > 1 and any(dtype.kind in "iu" for dtype in dtypes):
        kinds = {dtype.kind for dtype in dtypes}
        if not kinds <= {"i", "u"} or np.result_type(*dtypes).kind == "f":
            raise ShapeError(
                f'"{path}" has the types {sorted(map(str, dtypes))} in different shards, and '
                "joining them could change its integers. Give all shards one type.",
                path=path,
            )
    return runs.join(parts) if is_ragged else runs.concatenate(parts)
