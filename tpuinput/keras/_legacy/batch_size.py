"""Holds training and evaluation to one batch size on every device, as a TPU does."""

import contextlib
import threading
from collections.abc import Iterator

import tensorflow as tf

from tpuinput._spec import resolver
from tpuinput._spec.errors import ShapeError
from tpuinput.keras._legacy._compat import running_step
from tpuinput.keras._legacy.settings import LegacySettings
from tpuinput.tf import _compat
from tpuinput.tf._ids.locating import FeatureInput
from tpuinput.tf._rows import Component, count_rows


class _Purpose(threading.local):
    """Why a model is being called, where that is neither to train nor to serve a request."""

    name: str | None = None


_purpose = _Purpose()


@contextlib.contextmanager
def called_to(purpose: str) -> Iterator[None]:
    """Says that the calls in the block are to "export", or to "rebuild" a model from shapes."""
    before, _purpose.name = _purpose.name, purpose
    try:
        yield
    finally:
        _purpose.name = before


def is_exporting() -> bool:
    """Tells whether this call goes into a SavedModel."""
    return _purpose.name == "export" or bool(_compat.in_save_context())


def is_rebuilding() -> bool:
    """Tells whether this call only makes variables and shapes, for a batch size of the past."""
    return _purpose.name == "rebuild"


def may_vary(settings: LegacySettings, given: list[FeatureInput], *, loaded: bool) -> bool:
    """Tells `predict`, and a call that is for any size and is no step of training."""
    if tf.executing_eagerly():
        # A functional model has no way to pass `serving` on. One with a plan trains on buffers.
        return (loaded or settings.plan is not None) and not _compat.is_recording()
    if step := running_step():
        return step == "predict"
    in_training = _compat.is_recording() or tf.distribute.has_strategy()
    if in_training or settings.per_core_batch_size is not None:
        return False
    return all(feature.ids.shape[0] is None for feature in given)


def static_rows(given: list[FeatureInput]) -> int | None:
    """Returns the rows that the shapes show, and refuses numbers that differ from each other."""
    known = {one.path: one.ids.shape[:1] for one in given if one.ids.shape[0] is not None}
    return resolver.per_core_batch_size(known) if known else None


def check_shapes(given: list[FeatureInput], size: int | None) -> None:
    """Refuses static numbers of rows that differ from each other, or from `size` if it is given."""
    rows = static_rows(given)
    if size is not None and rows not in (None, size):
        path = next(one.path for one in given if one.ids.shape[0] is not None)
        raise ShapeError(f'"{path}" has {rows} rows, {_rule(size)}')


def assert_rows(path: str, ids: Component, size: int) -> tf.Operation | None:
    """Returns an op that checks a number of rows which only the step shows."""
    message = f"`{path}` has another number of rows, {_rule(size)}".replace('"', "`")
    rows = count_rows(ids)
    return tf.debugging.Assert(tf.equal(rows, size), [message, rows])


def _rule(size: int) -> str:
    return (
        f"but the layer was built for {size} a core, and a TPU takes no other size. Pad a short "
        'batch with remainder="pad"; or, to serve, call the layer with serving=True.'
    )
