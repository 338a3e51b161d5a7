"""Holds training and evaluation to one batch size on every device, as a TPU does."""

import tensorflow as tf

from tpuinput._spec import resolver
from tpuinput._spec.errors import ShapeError
from tpuinput.keras._legacy._compat import running_step
from tpuinput.keras._legacy.settings import LegacySettings
from tpuinput.tf import _compat
from tpuinput.tf._ids.locating import FeatureInput
from tpuinput.tf._rows import Component, count_rows


def may_vary(settings: LegacySettings, given: list[FeatureInput]) -> bool:
    """Tells `predict`, and a function traced for any size that is no step of training."""
    if tf.executing_eagerly():
        return False
    if step := running_step():
        return step == "predict"
    in_training = _compat.is_recording() or tf.distribute.has_strategy()
    if in_training or settings.per_core_batch_size is not None:
        return False
    return all(feature.ids.shape[0] is None for feature in given)


def check_shapes(given: list[FeatureInput], size: int | None) -> None:
    """Refuses static numbers of rows that differ from each other, or from `size` if it is given."""
    known = {one.path: one.ids.shape[:1] for one in given if one.ids.shape[0] is not None}
    rows = resolver.per_core_batch_size(known) if known else size
    if size is not None and rows != size:
        raise ShapeError(f'"{next(iter(known))}" has {rows} rows, {_rule(size)}')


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
