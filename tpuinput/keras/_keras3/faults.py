"""Reports a row that breaks its feature's rules, from wherever the layer is running."""

import contextlib
import threading
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from keras import ops

from tpuinput._batch.cleaning import clean
from tpuinput._batch.ids import read_feature
from tpuinput._spec.errors import BatchError
from tpuinput._spec.specs import FeatureSpec
from tpuinput.keras._keras3._compat import BACKEND


class _Watching(threading.local):
    is_on = False


_watch = _Watching()
_found: list[BatchError] = []


def checked(path: str, spec: FeatureSpec, ids: Any, weights: Any, broken: Any, gains: Any) -> Any:
    """Returns `gains`, and reports any row that `broken` marks.

    A program that JAX compiled cannot raise without losing the model's weights, which it was
    given to overwrite. In Keras's steps it leaves the row empty and calls back, and `watching`
    raises. Elsewhere, as in an export, the row's vector is NaN.
    """
    report = partial(_error, path, spec)
    poisoned = ops.where(broken[:, None], np.nan, gains)
    if BACKEND == "tensorflow":
        import tensorflow as tf

        if not tf.executing_eagerly():
            with tf.control_dependencies([_assertion(path, spec, ids, broken)]):
                return tf.identity(poisoned)  # XLA drops assertions.
    else:
        import jax

        if isinstance(broken, jax.core.Tracer):
            if not _watch.is_on:
                return poisoned

            def record(*row: Any) -> None:
                _found.append(report(*row))

            def call_back() -> None:
                jax.debug.callback(record, *_first(ids, weights, broken))

            jax.lax.cond(broken.any(), call_back, lambda: None)
            return ops.where(broken[:, None], 0.0, gains)
    if ops.any(broken):
        raise report(*_first(ids, weights, broken))
    return gains


@contextlib.contextmanager
def watching() -> Iterator[None]:
    """Has the steps that are compiled inside the block report to `raise_if_found`."""
    before, _watch.is_on = _watch.is_on, True
    try:
        yield
        if BACKEND == "jax":
            import jax

            jax.effects_barrier()
        raise_if_found()
    finally:
        _watch.is_on = before
        if not before:
            _found.clear()


def raise_if_found() -> None:
    """Raises the first fault that a step has reported."""
    if _found:
        raise _found[0]


def _first(ids: Any, weights: Any, broken: Any) -> tuple[Any, Any, Any]:
    row = ops.argmax(ops.cast(broken, "int32"))
    return row, ids[row], None if weights is None else weights[row]


def _error(path: str, spec: FeatureSpec, row: Any, ids: Any, weights: Any) -> BatchError:
    """Returns the error that `clean` raises for the row. Empty rows before it keep its number."""
    parts: list[Any] = [
        None if x is None else [*[[]] * int(row), np.asarray(x).tolist()] for x in (ids, weights)
    ]
    try:
        clean(path, spec, read_feature(path, *parts))
    except BatchError as error:
        return error
    raise AssertionError(f'NumPy takes a row of "{path}" that Keras refused.')


def _assertion(path: str, spec: FeatureSpec, ids: Any, broken: Any) -> Any:
    """Returns an op that fails on a broken row. It joins no strings, since XLA cannot."""
    import tensorflow as tf

    most = f", at most max_length={spec.max_length} a row" if spec.max_length else ""
    rule = (
        f"feature `{path}` takes ids from 0 to {spec.table.vocabulary_size - 1}{most}, with finite "
        "weights. Set on_invalid or truncate to allow others. The first bad row, and its ids:"
    )
    row = ops.argmax(ops.cast(ops.append(broken, True), "int32"))
    return tf.raw_ops.Assert(
        condition=~ops.any(broken), data=[rule, row, ids[row : row + 1]], summarize=32
    )
