"""The cleaning rules of a `FeatureSpec` in TensorFlow ops.

`tpuinput._batch.cleaning` is the definition; a test holds these to its results.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import tensorflow as tf

from tpuinput._spec import rules
from tpuinput._spec.checks import INT32_MAX
from tpuinput._spec.specs import FeatureSpec
from tpuinput.tf._assertions import first_true, forbid, require, text
from tpuinput.tf._rows import Component, count_rows

Place = Callable[[tf.Tensor], rules.Parts]  # From a row's number to how a message starts.


def in_batch(path: str) -> Place:
    return partial(rules.place_in_batch, path)


class GraphIds(NamedTuple):
    """An `IdBatch` in the graph."""

    values: tf.Tensor
    splits: tf.Tensor  # int64, from 0.
    weights: tf.Tensor | None = None

    @property
    def lengths(self) -> tf.Tensor:
        """The number of values in each row."""
        return self.splits[1:] - self.splits[:-1]

    def row_of(self, position: tf.Tensor) -> tf.Tensor:
        """Returns the row that holds the value at `position`."""
        return tf.searchsorted(self.splits, [position], side="right")[0] - 1

    def select(self, keep: tf.Tensor) -> "GraphIds":
        """Returns the same number of rows, with only the values that `keep` marks."""
        kept = tf.where(keep)[:, 0]
        return self._take(kept, tf.searchsorted(kept, self.splits, out_type=tf.int64))

    def narrow(self, starts: tf.Tensor, ends: tf.Tensor) -> "GraphIds":
        """Returns rows that are `values[starts[n]:ends[n]]`."""
        kept = tf.ragged.range(starts, ends)
        return self._take(kept.values, kept.row_splits)

    def _take(self, positions: tf.Tensor, splits: tf.Tensor) -> "GraphIds":
        weights = None if self.weights is None else tf.gather(self.weights, positions)
        return GraphIds(tf.gather(self.values, positions), splits, weights)

    def ragged(self, values: tf.Tensor) -> tf.RaggedTensor:
        """Returns these rows with `values` in the place of the ids."""
        return tf.RaggedTensor.from_row_splits(values, self.splits, validate=False)

    def dense(self, rows: int | None, width: int | None) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the ids and their weights as `[rows, width]`, with 0 for both in the gaps."""
        gains = tf.ones_like(self.values, tf.float32) if self.weights is None else self.weights
        ids, weights = (self.ragged(v).to_tensor(shape=[rows, width]) for v in (self.values, gains))
        return ids, weights

    def after(self, check: tf.Tensor) -> "GraphIds":
        """Returns the same rows, to be used only once `check` has passed."""
        with tf.control_dependencies([check]):
            return self._replace(values=tf.identity(self.values), splits=tf.identity(self.splits))


def read(path: str, ids: Component, weights: Component | None) -> GraphIds:
    """Returns one feature's ids with their weights. Both are of rank 1 or 2, with equal rows."""
    rows = _as_rows(f'feature "{path}"', ids)
    if weights is None:
        return rows
    weight_rows = _as_rows(f'the weights of feature "{path}"', weights)

    def message(row: tf.Tensor) -> rules.Parts:
        counts = rows.lengths[row], weight_rows.lengths[row]
        return [*rules.place_in_batch(path, row), *rules.uneven_weights(*counts)]

    lined_up = forbid(rows.lengths != weight_rows.lengths, message)
    return rows._replace(weights=weight_rows.values).after(lined_up)


def clean(
    place: Place, spec: FeatureSpec, rows: GraphIds, mask: tf.Tensor | None
) -> tuple[GraphIds, tf.Tensor]:
    """Returns int32 ids with float32 weights, and how many ids each row had dropped."""
    dtype = rows.values.dtype
    # Few ops take uint64. As int64, its upper half reads as negative, which is as far outside.
    widen = tf.bitcast if dtype == tf.uint64 else tf.cast
    rows = rows._replace(values=widen(rows.values, tf.int64))
    if mask is not None:
        rows = rows.narrow(rows.splits[:-1], tf.where(mask, rows.splits[1:], rows.splits[:-1]))
    if rows.weights is not None:
        rows = finite_weights(place, rows)
    if spec.padding_id is not None and dtype.min <= spec.padding_id <= dtype.max:
        signed = spec.padding_id - 2**64 if spec.padding_id >= 2**63 else spec.padding_id
        rows = rows.select(rows.values != tf.constant(signed, tf.int64))
    unpadded = rows.lengths
    rows = _apply_truncate(place, spec, _apply_on_invalid(place, spec, rows, dtype == tf.uint64))
    dropped = tf.cast(unpadded - rows.lengths, tf.int32)
    return rows._replace(values=tf.cast(rows.values, tf.int32)), dropped


def cleaned_lengths(spec: FeatureSpec, rows: GraphIds) -> tf.Tensor:
    """Returns the int32 lengths that `clean` leaves of a sequence's int64 ids, with no checks."""
    if spec.padding_id is not None and spec.padding_id <= tf.int64.max:
        rows = rows.select(rows.values != tf.constant(spec.padding_id, tf.int64))
    if spec.on_invalid == "drop":
        rows = rows.select((rows.values >= 0) & (rows.values < spec.table.vocabulary_size))
    return tf.cast(tf.minimum(rows.lengths, spec.max_length), tf.int32)


def _as_rows(label: str, tensor: Component) -> GraphIds:
    if isinstance(tensor, tf.RaggedTensor):
        return GraphIds(tensor.values, tf.cast(tensor.row_splits, tf.int64))
    row_numbers = tf.range(count_rows(tensor) + 1)
    if isinstance(tensor, tf.SparseTensor):
        rows, values = _in_order(label, tensor)
        return GraphIds(values, tf.searchsorted(rows, row_numbers, out_type=tf.int64))
    width = tf.shape(tensor, tf.int64)[1] if tensor.shape.rank == 2 else 1
    return GraphIds(tf.reshape(tensor, [-1]), row_numbers * width)


def _in_order(label: str, tensor: tf.SparseTensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the rows and values of a sparse tensor's entries, sorted by index."""
    indices, shape = tensor.indices, tensor.dense_shape
    axes = tf.unstack(indices, tensor.shape.rank, axis=1)
    inside = [
        (tf.reduce_min(axis) >= 0) & (tf.reduce_max(axis) < shape[n]) for n, axis in enumerate(axes)
    ]

    def message() -> rules.Parts:
        outside = tf.reduce_any((indices < 0) | (indices >= shape), axis=1)
        return [
            *(f"{label}: the sparse index ", indices[first_true(outside)]),
            *(" is outside its dense_shape, ", shape, "."),
        ]

    with tf.control_dependencies([require(tf.reduce_all(inside), message)]):
        rows = tf.identity(axes[0])
    columns = axes[-1]

    def sort() -> tuple[tf.Tensor, tf.Tensor]:
        # Unlike tf.sparse.reorder, this keeps the order of entries that share an index.
        order = tf.argsort(columns, stable=True)
        order = tf.gather(order, tf.argsort(tf.gather(rows, order), stable=True))
        return tf.gather(rows, order), tf.gather(tensor.values, order)

    down, across = rows[1:] - rows[:-1], columns[1:] - columns[:-1]
    disordered = tf.reduce_any((down < 0) | ((down == 0) & (across < 0)))
    ordered: tuple[tf.Tensor, tf.Tensor] = tf.cond(disordered, sort, lambda: (rows, tensor.values))
    return ordered


def finite_weights(place: Place, rows: GraphIds) -> GraphIds:
    weights = tf.cast(rows.weights, tf.float32)

    def message(position: tf.Tensor) -> rules.Parts:
        weight = tf.cast(tf.gather(rows.weights, position), tf.float64)
        written = tf.strings.as_string(weight, shortest=True)
        return [*place(rows.row_of(position)), *rules.infinite_weight(written)]

    return rows._replace(weights=weights).after(forbid(~tf.math.is_finite(weights), message))


def _apply_on_invalid(place: Place, spec: FeatureSpec, rows: GraphIds, unsigned: bool) -> GraphIds:
    ids, size = rows.values, spec.table.vocabulary_size
    if spec.on_invalid == "mod":
        wrapped = ids % size
        if unsigned:  # A negative value stands for itself plus 2**64.
            wrapped = tf.where(ids < 0, (wrapped + 2**64 % size) % size, wrapped)
        return rows._replace(values=wrapped)
    if spec.on_invalid == "drop":
        return rows.select((ids >= 0) & (ids < size))

    def message() -> rules.Parts:
        outside = (ids < 0) | (ids >= size)
        position, count = first_true(outside), tf.math.count_nonzero(outside)
        value, largest = ids[position], tf.reduce_max(ids)
        too_large = (largest >= INT32_MAX) | (unsigned & (tf.reduce_min(ids) < 0))
        way_out = tf.where(
            too_large, text(rules.fits_no_table()), text(rules.needs_rows(largest + 1))
        )
        if not unsigned:
            way_out = tf.where(value < 0, text(rules.may_be_padding(value)), way_out)
        others = tf.where(count > 1, text(rules.more_outside(count)), "")
        value = tf.bitcast(value, tf.uint64) if unsigned else value
        reason = rules.outside_table(spec, value, [others], [way_out])
        return [*place(rows.row_of(position)), *reason]

    # Of no ids, the minimum is the largest int64 and the maximum the smallest, so they pass.
    return rows.after(require((tf.reduce_min(ids) >= 0) & (tf.reduce_max(ids) < size), message))


def _apply_truncate(place: Place, spec: FeatureSpec, rows: GraphIds) -> GraphIds:
    if spec.max_length is None:
        return rows
    starts, ends = rows.splits[:-1], rows.splits[1:]
    if spec.truncate == "keep_first":
        return rows.narrow(starts, tf.minimum(ends, starts + spec.max_length))
    if spec.truncate == "keep_last":
        return rows.narrow(tf.maximum(starts, ends - spec.max_length), ends)
    lengths = ends - starts

    def message(row: tf.Tensor) -> rules.Parts:
        return [*place(row), *rules.too_long(spec, lengths[row], tf.reduce_max(lengths))]

    return rows.after(forbid(lengths > spec.max_length, message))
