"""Packs a host's tensors into blocks, inside a graph."""

import threading
from collections.abc import Iterator, MutableMapping, Sequence

import tensorflow as tf

from tpuinput._batch.id_batch import Array, IdBatch, RowsLike
from tpuinput._batch.ids import read_feature
from tpuinput._pack.engine import Engine
from tpuinput._pack.machine import MAX_THREADS
from tpuinput._pack.minibatches import Agree
from tpuinput._plan.stack import in_leaf_order
from tpuinput._spec import rules
from tpuinput._spec.checks import whole_number
from tpuinput._spec.errors import ShapeError
from tpuinput.tf._assertions import require
from tpuinput.tf._ids import graph_rules
from tpuinput.tf._ids.locating import FeatureInput
from tpuinput.tf._rows import Component, count_rows
from tpuinput.tf._sparsecore.blocks import LAYOUT, BlockFormat
from tpuinput.tf._sparsecore.loading import pack_op
from tpuinput.tf._sparsecore.sentences import sentences_of, wrong_rows

_Leaves = Sequence[Component | None]  # One for each feature.
_Counts = dict[str, tf.Tensor]  # By path.


class BlockWriter:
    """Packs with the op. `agree` and `dropped` are Python's, so with either it packs in Python."""

    def __init__(
        self,
        form: BlockFormat,
        agree: Agree | None = None,
        dropped: MutableMapping[str, int] | None = None,
        num_threads: int | None = None,
    ) -> None:
        if num_threads is not None:
            num_threads = whole_number("num_threads", num_threads, maximum=MAX_THREADS)
        self.form, self._agree, self._num_threads = form, agree, num_threads
        self._dropped, self._dropped_lock = dropped, threading.Lock()
        self._members = in_leaf_order(form.stacks)
        self._rows = self._members[0].per_host_batch_size
        self._split = form.on_overflow == "split"

    def __call__(
        self, ids: _Leaves, weights: _Leaves, mask: tf.Tensor | None, other_rows: _Counts
    ) -> tf.Tensor:
        """Returns `[cores, words]`.

        Args:
            ids: Each feature's dense, ragged or sparse ids. Those of no stack are skipped.
            weights: Each feature's weights, or None.
            mask: The rows that count, or None.
            other_rows: The rows of other tensors by path, to be checked with those of the ids.
        """
        members = self._members
        given = [FeatureInput(m.path, m.spec, ids[m.index], weights[m.index]) for m in members]
        in_python = self._agree is not None or self._dropped is not None
        blocks = (self._in_python if in_python else self._in_op)(given, mask, other_rows)
        blocks.set_shape([self.form.topology.cores_per_host, self.form.words])
        return blocks

    def _in_op(
        self, features: list[FeatureInput], mask: tf.Tensor | None, other_rows: _Counts
    ) -> tf.Tensor:
        given = [*(tensor for one in features for tensor in self._plain_tensors(one)), mask]
        present = [place for place, tensor in enumerate(given) if tensor is not None]
        numbers = {place: number for number, place in enumerate(present)}
        checks = [require_rows(path, rows, self._rows) for path, rows in other_rows.items()]
        with tf.control_dependencies(checks):
            return pack_op(
                tensors=[given[place] for place in present],
                setup=self.form.numbers,
                places=[numbers.get(place, -1) for place in range(len(given))],
                sentences=[
                    text.encode(errors="backslashreplace")
                    for text in sentences_of(self.form.stacks, self._split)
                ],
                max_minibatches=self.form.max_minibatches,
                split=int(self._split),
                num_threads=self._num_threads or 0,
            )

    def _plain_tensors(self, feature: FeatureInput) -> tuple[tf.Tensor | None, ...]:
        """Returns the values, the row splits unless the values are a matrix, and the weights."""
        (path, _, ids, weights), splits = feature, None
        lined_up = weights is None or (
            isinstance(weights, tf.Tensor)
            and weights.shape.is_fully_defined()
            and weights.shape == ids.shape
        )
        if not (isinstance(ids, tf.Tensor) and lined_up):
            pair = {} if weights is None else {path: ids, f"{path} (weights)": weights}
            unknown = ((key, count_rows(x)) for key, x in pair.items() if not x.shape[0])
            with tf.control_dependencies([require_rows(*one, self._rows) for one in unknown]):
                ids, splits, weights = graph_rules.read(path, ids, weights)
        ids = tf.cast(ids, tf.int32) if ids.dtype.size < 4 else ids
        return ids, splits, None if weights is None else tf.cast(weights, tf.float32)

    def _in_python(
        self, features: list[FeatureInput], mask: tf.Tensor | None, other_rows: _Counts
    ) -> tf.Tensor:
        form, paths = self.form, [feature.path for feature in features]
        given = [*other_rows.values(), *((one.ids, one.weights) for one in features), mask]
        tensors = [x for x in tf.nest.flatten(given, expand_composites=True) if x is not None]
        drop = form.on_overflow == "drop"
        engine = Engine(
            form.topology, form.stacks, form.limits, layout=LAYOUT, drop=drop, split=self._split
        )

        def run(*arrays: Array) -> Array:
            rest = iter(arrays)
            rows = {path: int(next(rest)) for path in other_rows}
            ids, weights = [], []
            for one in features:
                ids.append(_from_arrays(one.ids, rest))
                weights.append(None if one.weights is None else _from_arrays(one.weights, rest))
            row_mask = next(rest, None)

            def read_all() -> list[IdBatch]:
                batches = list(map(read_feature, paths, ids, weights))
                found = [*zip(paths, map(len, batches), strict=True), *rows.items()]
                for path, size in found:
                    check_rows(path, size, self._rows)
                return batches

            packed = engine.pack(
                read_all, row_mask, agree=self._agree, num_threads=self._num_threads
            )
            if self._dropped is not None:
                with self._dropped_lock:
                    for name, stats in packed.stats.items():
                        self._dropped[name] = self._dropped.get(name, 0) + stats.dropped_ids
            return form.blocks_of(packed)

        return tf.numpy_function(run, tensors, tf.int32, name="tpuinput_pack")


def check_rows(path: str, rows: int | None, size: int) -> None:
    """Refuses a known number of rows that is not the host's."""
    if rows not in (None, size):
        raise ShapeError(rules.joined(wrong_rows(path, rows, size)), path=path, value=rows)


def require_rows(path: str, rows: tf.Tensor, size: int) -> tf.Tensor:
    """Is `check_rows` for a number that only the step shows."""
    return require(rows == size, lambda: wrong_rows(path, rows, size))


def _from_arrays(like: Component, arrays: Iterator[Array]) -> RowsLike:
    """Rebuilds a tensor in NumPy, from the next arrays: those of its parts."""
    if isinstance(like, tf.RaggedTensor):
        return IdBatch(next(arrays), next(arrays))
    if isinstance(like, tf.SparseTensor):
        sparse: RowsLike = tf.compat.v1.SparseTensorValue(next(arrays), next(arrays), next(arrays))
        return sparse
    return next(arrays)
