"""Has tf-keras take the number of steps from the dataset of `distribute`, as Keras 3 does.

By itself it asks for `steps_per_epoch` with any distributed dataset, and reads one iterator for all
epochs. It has no public way to add a kind of input, so the function that picks one is wrapped.
"""

import functools
import sys
from types import ModuleType
from typing import Any

from tpuinput.tf._distribute.steps import StepDataset


def teach_tf_keras() -> None:
    """Does nothing unless the program has imported tf-keras."""
    if adapters := sys.modules.get("tf_keras.src.engine.data_adapter"):
        _wrap_selection(adapters)


@functools.cache
def _wrap_selection(adapters: ModuleType) -> None:
    class CountedStepsAdapter(adapters.DatasetAdapter):  # type: ignore[misc, name-defined]
        """Treats the steps as tf-keras treats a plain dataset of a known size."""

        def __init__(self, x: StepDataset, *args: Any, steps: int | None, **kwargs: Any) -> None:
            self._size, self._reads_all = x.cardinality, steps in (None, x.cardinality)
            super().__init__(x, *args, steps=self._size if steps is None else steps, **kwargs)

        def get_size(self) -> int:
            return self._size

        def should_recreate_iterator(self) -> bool:
            return self._reads_all

    select = adapters.select_data_adapter

    @functools.wraps(select)
    def select_data_adapter(x: Any, y: Any) -> Any:
        is_counted = isinstance(x, StepDataset) and x.cardinality >= 0
        return CountedStepsAdapter if is_counted else select(x, y)

    vars(adapters)["select_data_adapter"] = select_data_adapter
