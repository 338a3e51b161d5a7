"""Turns a user's batch into one checked `IdBatch` per feature."""

import reprlib
from collections.abc import MutableMapping, Sequence, Sized
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tpuinput._batch import id_batch
from tpuinput._batch.cleaning import clean
from tpuinput._batch.forms import Leaf, as_rows, read_dense, weights_leaf
from tpuinput._batch.id_batch import Array, IdBatch, RowsLike, ragged, trimmed, width_of
from tpuinput._spec import rules
from tpuinput._spec.errors import BatchError, ShapeError, SpecError
from tpuinput._spec.nest import Nest, Structure
from tpuinput._spec.rules import Fault
from tpuinput._spec.specs import Features, flatten_features


def to_ids(
    features: Features,
    batch: Nest[RowsLike],
    *,
    weights: Nest[RowsLike] | None = None,
    dropped: MutableMapping[str, int] | None = None,
) -> Any:
    """Converts a batch of ids to `IdBatch`es, and checks and cleans them by their specs.

    `FeatureSpec` describes the cleaning. A feature's ids may have any of these forms, and the
    same rows give the same result in all of them:

    | Form | Notes |
    |---|---|
    | integer array, `[batch]` or `[batch, k]` | Any integer type, byte order or stride. Fastest. |
    | `IdBatch` | The fastest form for rows of different lengths. |
    | list of lists, object array of arrays | None is an empty row. |
    | Arrow array | Integers or lists of them. A null row is empty. A null in a list is an error. |
    | pandas or Polars column | Integers, nullable too, or lists of them. A null row is empty. |
    | eager TensorFlow tensor | Dense, ragged or sparse. A sparse row is its values, by column. |

    Float ids are an error even if they are whole numbers, because float32 cannot tell 16777217
    from 16777216.

    Args:
        features: A nest of `FeatureSpec`.
        batch: The ids, in the structure of `features`, with no key missing or extra.
        weights: One finite weight for each id, in the same structure and any of the same forms.
            A feature that is None or left out has weights of 1.
        dropped: A dict to count in. For each path, the number of ids that `on_invalid="drop"` and
            `truncate` removed is added to it.

    Returns:
        An `IdBatch` for each feature, in the structure of `features`. It has int32 values,
        float32 weights or None, and offsets that start at 0. The rows of a sequence feature are
        not padded to `max_length`.

    Raises:
        BatchError: An id or a weight breaks its feature's rules.
        ShapeError: The batch's structure differs from that of `features`, or the features have
            different numbers of rows.

    Example:
        >>> import tpuinput
        >>> movies = tpuinput.TableSpec("movies", 100, 8)
        >>> features = {"seen": tpuinput.FeatureSpec(movies, padding_id=0, on_invalid="drop")}
        >>> dropped = {}
        >>> ids = tpuinput.to_ids(features, {"seen": [[0, 0, 2, 4], [7, 500]]}, dropped=dropped)
        >>> ids["seen"].tolist(), dropped
        ([[2, 4], [7]], {'seen': 1})
    """
    if dropped is not None and not isinstance(dropped, MutableMapping):
        raise SpecError(f"dropped must be a dict to count in, not {type(dropped).__name__}.")
    structure, specs = flatten_features(features)
    batches = read_features(structure, batch, weights)
    common_rows(structure.paths, batches)
    cleaned = list(map(clean, structure.paths, specs, batches))
    if dropped is not None:
        for path, result in zip(structure.paths, cleaned, strict=True):
            dropped[path] = dropped.get(path, 0) + result.dropped
    return structure.unflatten(result.ids for result in cleaned)


def read_features(
    structure: Structure, batch: Nest[RowsLike], weights: Nest[RowsLike] | None
) -> list[IdBatch]:
    """Returns each feature's integer ids with their weights, not yet cleaned."""
    leaves = structure.match(batch, "the batch")
    if weights is None:
        return read_dense(leaves) or list(map(read_feature, structure.paths, leaves))
    leaf_weights = structure.match(weights, "the weights", optional=True)
    return list(map(read_feature, structure.paths, leaves, leaf_weights))


def read_feature(path: str, ids: RowsLike, weights: RowsLike | None = None) -> IdBatch:
    """Returns one feature's integer ids with their weights, not yet cleaned."""
    if type(ids) is IdBatch and weights is None:  # A short cut.
        values, attached, *_ = id_batch.held_by(ids)
        if values.dtype.kind in "iu" and (attached is None or attached.dtype.kind == "f"):
            return ids
    batch = as_rows(Leaf(path), ids)
    if batch.values.dtype.kind not in "iu":
        batch = ragged(_integers(path, batch), batch.offsets, batch.weights)
    if weights is not None:
        batch = _with_weights(path, batch, as_rows(weights_leaf(path), weights))
    if batch.weights is not None and batch.weights.dtype.kind not in "fiub":
        try:
            is_text = (isinstance(one, str | bytes) for one in batch.weights)
            if batch.weights.dtype.kind != "O" or any(is_text):
                raise TypeError
            batch = ragged(batch.values, batch.offsets, batch.weights.astype(np.float64))
        except (TypeError, ValueError, OverflowError):
            raise rules.unreal_weights(path) from None
    return batch


def common_rows(paths: Sequence[str], leaves: Sequence[Sized]) -> int:
    """Returns the number of rows that all leaves have."""
    rows = len(leaves[0])
    for path, leaf in zip(paths, leaves, strict=True):
        if len(leaf) != rows:
            raise ShapeError(
                f'"{paths[0]}" has {rows} rows but "{path}" has {len(leaf)}. '
                "All parts of a batch must have the same rows.",
                path=path,
                value=len(leaf),
            )
    return rows


def read_mask(mask: ArrayLike, rows: int) -> Array:
    array = np.asarray(mask)
    if array.dtype != bool:
        raise BatchError(f"mask must be bool, True on real rows, not {array.dtype}.")
    if array.shape != (rows,):
        raise ShapeError(f"mask has shape {array.shape}, but the batch has {rows} rows.")
    return array


def _integers(path: str, batch: IdBatch) -> Array:
    values = batch.values
    if values.dtype == object or not len(values):
        exact = id_batch.exact_array(values.tolist())
        if exact.dtype.kind in "iu" or all(type(value) is int for value in exact):
            return exact
    odd = (i for i, value in enumerate(values) if not isinstance(value, int | np.integer))
    position = next(odd, 0)
    if values.dtype.kind == "f":
        position = int((values != np.floor(values)).argmax())
    row = max(id_batch.row_of(batch.offsets, position), 0)
    value = values[position : position + 1].tolist()[0]
    found = f"ids must be integers, but {reprlib.repr(value)} is {type(values[position]).__name__}."
    remedy = rules.how_to_get_integers(values.dtype.kind == "f")
    raise Fault(row, [found, " ", remedy], value).in_batch(path)


def _with_weights(path: str, ids: IdBatch, weights: IdBatch) -> IdBatch:
    if ids.weights is not None:
        raise BatchError(
            f'feature "{path}" has weights in its IdBatch and in weights=. Give them once.',
            path=path,
        )
    if len(weights) != len(ids):
        raise BatchError(
            f'feature "{path}" has {len(ids)} rows of ids but {len(weights)} rows of weights. '
            "Give one weight for each id.",
            path=path,
        )
    if width_of(ids) == width_of(weights) >= 0:
        return id_batch.uniform(ids.values, len(ids), width_of(ids), weights.values)
    ids, weights = trimmed(ids), trimmed(weights)
    if ids.offsets is not weights.offsets and not np.array_equal(ids.offsets, weights.offsets):
        id_counts, weight_counts = np.diff(ids.offsets), np.diff(weights.offsets)
        row = int((id_counts != weight_counts).argmax())
        raise Fault(row, rules.uneven_weights(id_counts[row], weight_counts[row])).in_batch(path)
    return ragged(ids.values, ids.offsets, weights.values)
