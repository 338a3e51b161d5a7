"""Has tf-keras count and restart the steps of `distribute`, as Keras 3 does.

By itself it asks for `steps_per_epoch` with any distributed dataset, and reads one iterator for all
epochs. It has no public way to add a kind of input, so the function that picks one is wrapped.
"""

import functools
import sys
from types import ModuleType
from typing import Any

from tpuinput._spec.errors import SpecError
from tpuinput.tf._distribute.steps import StepDataset


def teach_tf_keras() -> None:
    """Does nothing unless the program has imported tf-keras."""
    if adapters := sys.modules.get("tf_keras.src.engine.data_adapter"):
        _wrap_selection(adapters)


@functools.cache
def _wrap_selection(adapters: ModuleType) -> None:
    class StepsAdapter(adapters.DatasetAdapter):  # type: ignore[misc, name-defined]
        """Treats the steps as tf-keras treats a plain dataset."""

        def __init__(self, x: StepDataset, *args: Any, steps: int | None, **kwargs: Any) -> None:
            self._count = count = x.cardinality
            if steps is None and count < 0:  # Keras would end each epoch where the first ended.
                raise SpecError(
                    "The dataset is endless, or does not know its number of steps. Pass "
                    "steps_per_epoch to fit, or steps to evaluate and predict."
                )
            self._reads_all = steps is None or 0 <= steps == count
            super().__init__(x, *args, steps=count if steps is None else steps, **kwargs)

        def get_size(self) -> int | None:
            return self._count if self._count >= 0 else None

        def should_recreate_iterator(self) -> bool:
            return self._reads_all

    select = adapters.select_data_adapter

    @functools.wraps(select)
    def select_data_adapter(x: Any, y: Any) -> Any:
        return StepsAdapter if isinstance(x, StepDataset) else select(x, y)

    vars(adapters)["select_data_adapter"] = select_data_adapter
