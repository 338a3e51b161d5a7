"""Has Keras count and restart the steps of `distribute` as it does a plain dataset's."""

from typing import Any

import tensorflow as tf

from tpuinput._spec.errors import SpecError
from tpuinput.keras._legacy import _compat
from tpuinput.keras._shared.steps import wraps_method
from tpuinput.tf._distribute.steps import StepDataset


def install() -> None:
    """Wraps the adapter, which asks the steps of any distributed dataset and reads it only once."""
    adapter_class = _compat.DatasetAdapter

    @wraps_method(adapter_class, "__init__")
    def _(method: Any, adapter: Any, x: Any, *more: Any, **named: Any) -> None:
        if not isinstance(x, StepDataset):
            method(adapter, x, *more, **named)
            return
        steps, count = named.get("steps"), x.cardinality
        if steps is None and count == tf.data.INFINITE_CARDINALITY:
            raise SpecError(
                "The dataset never ends. Remove its repeat(); or pass steps_per_epoch to fit, or "
                "steps to evaluate and predict."
            )
        method(adapter, x, *more, **named | {"steps": count if steps is None else steps})
        adapter.get_size = lambda: count if count >= 0 else None
        adapter.should_recreate_iterator = lambda: steps is None or 0 <= steps == count
