"""Reads the drop-in's batches, which are JAX trees, into one `IdBatch` a feature."""

import reprlib
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import PyTreeDef
from numpy.typing import ArrayLike

from tpuinput._batch.forms import read_dense, with_rows_joined
from tpuinput._batch.id_batch import IdBatch, held_by, ragged, width_of
from tpuinput._batch.ids import read_feature
from tpuinput._pack.results import Packed
from tpuinput._spec.errors import ShapeError
from tpuinput._spec.nest import Nest
from tpuinput.jax._drop_in.peer_specs import PackableSpecs


class SparseTensors(NamedTuple):
    indices: Nest[ArrayLike]
    values: Nest[ArrayLike]
    dense_shapes: Nest[ArrayLike]


def read_arrays(
    specs: PackableSpecs, structure: PyTreeDef, features: Any, weights: Any
) -> list[IdBatch]:
    """Reads dense or ragged features, given the tree structure of the specs."""
    columns = [_leaves("features", features, structure)]
    if weights is not None:
        columns.append(_leaves("features_weights", weights, structure))
    if specs.nested:
        columns = [list(map(_as_rows, column)) for column in columns]
    if weights is not None or not (batches := read_dense(columns[0])):
        count = len(specs.names)
        leaves = with_rows_joined([leaf for column in columns for leaf in column])
        batches = list(
            map(read_feature, specs.names, leaves[:count], leaves[count:] or [None] * count)
        )
    for index, (_, _, _, _, rows) in enumerate(map(held_by, batches)):
        if rows != specs.rows[index]:
            raise _wrong_rows(specs, index, rows)
    return batches


def pack_plain(specs: PackableSpecs, structure: PyTreeDef, features: Any) -> Packed | None:
    """A short cut for matrices with no weights. It gives None where `read_arrays` is needed."""
    short_cut = specs.engine.pack_plain
    return short_cut(_leaves("features", features, structure), 0, True) if short_cut else None


def read_sparse(specs: PackableSpecs, structure: PyTreeDef, batch: SparseTensors) -> list[IdBatch]:
    """Reads sparse features, given the tree structure of the specs."""
    columns = [_leaves(what, nest, structure) for what, nest in batch._asdict().items()]
    return [_sparse(specs, index, *parts) for index, parts in enumerate(zip(*columns, strict=True))]


def _as_rows(array: Any) -> Any:
    return array.reshape(-1, array.shape[-1]) if getattr(array, "ndim", 0) > 2 else array


def _leaves(what: str, nest: Any, structure: PyTreeDef) -> list[Any]:
    try:
        return list(structure.flatten_up_to(nest))
    except (TypeError, ValueError):
        pass
    # A list may stand for a tuple, and one kind of dict for another.
    numbered = structure.unflatten(range(structure.num_leaves))
    wanted = dict(jax.tree_util.tree_leaves_with_path(numbered))
    found = dict(jax.tree_util.tree_leaves_with_path(nest))
    if found.keys() == wanted.keys():
        return [found[path] for path in wanted]
    missing = [path for path in wanted if path not in found]
    place = jax.tree_util.keystr((missing or [path for path in found if path not in wanted])[0])
    problem = "is missing, or is not an array" if missing else "has no spec"
    raise ShapeError(f"{what} must have the structure of feature_specs: {what}{place} {problem}.")


def _wrong_rows(specs: PackableSpecs, index: int, found: int) -> ShapeError:
    rows, hosts = specs.rows[index], specs.engine.topology.num_hosts
    return ShapeError(
        f'feature "{specs.names[index]}" has {found} rows, but needs {rows}: its output_shape '
        f"has {rows * hosts}, for {hosts} host{'s' * (hosts > 1)}. Pass this host's share of "
        f"the global batch; tpuinput.pad(batch, {rows}) fills a short one.",
        path=specs.names[index],
        value=found,
    )


def _sparse(
    specs: PackableSpecs, index: int, indices: ArrayLike, values: ArrayLike, dense_shape: ArrayLike
) -> IdBatch:
    name = specs.names[index]
    try:
        indices, shape = np.asarray(indices), np.asarray(dense_shape)
    except ValueError:
        raise ShapeError(f'feature "{name}": indices and dense_shape must be arrays.') from None
    if shape.shape != (2,) or shape.dtype.kind not in "iu":
        raise ShapeError(
            f'feature "{name}": dense_shape must be two integers, not {reprlib.repr(dense_shape)}.'
        )
    height, width = shape.tolist()
    if height != specs.rows[index]:
        raise _wrong_rows(specs, index, height)
    flat = read_feature(name, values)
    ids, count = flat.values, len(flat.values)
    if not count and not indices.size:
        return ragged(ids, np.zeros(height + 1, np.int64))
    if indices.shape != (count, 2) or indices.dtype.kind not in "iu" or width_of(flat) != 1:
        raise ShapeError(
            f'feature "{name}": values must be flat, and indices must be integers of shape '
            f"({count}, 2), one pair a value. They are {indices.dtype} of shape {indices.shape}."
        )
    # Entries in row order, as nearly all are, are cut where they stand. Read as unsigned, a
    # negative index is too large.
    rows, columns = indices.astype(np.int64, copy=False).view(np.uint64).T
    if int(rows[-1]) < height and int(columns.max()) < width and (rows[1:] >= rows[:-1]).all():
        if count == height and (rows[1:] > rows[:-1]).all():
            return flat
        return ragged(ids, rows.searchsorted(np.arange(height + 1, dtype=np.uint64)))
    return read_feature(name, SimpleNamespace(indices=indices, values=ids, dense_shape=shape))
