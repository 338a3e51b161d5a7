"""Keeps the padded rows of a batch out of each layer's activity regularizer."""

from collections.abc import Callable
from typing import Any

from tpuinput.keras._shared.steps import has_batch_rows, real_rows

Penalty = Callable[[Any, Any, Any], Any]  # From a regularizer, an output and the rows' mask.


class RegularizerOfRealRows:
    """Stands in for the attribute of `Layer` that has the regularizer.

    Keras applies it in the middle of `Layer.__call__`, where no method can be wrapped. Outside a
    step on our batch, the attribute gives the regularizer as it was set.
    """

    def __init__(self, name: str, penalty: Penalty) -> None:
        self._name, self._penalty = name, penalty

    def __get__(self, layer: Any, owner: Any = None) -> Any:
        if layer is None:
            return self
        if self._name not in vars(layer):
            raise AttributeError(self._name)
        regularizer, rows = vars(layer)[self._name], real_rows()
        if regularizer is None or rows is None:
            return regularizer

        def of_real_rows(output: Any) -> Any:
            if not has_batch_rows(output):
                return regularizer(output)
            return self._penalty(regularizer, output, rows)

        return of_real_rows

    def __set__(self, layer: Any, regularizer: Any) -> None:
        vars(layer)[self._name] = regularizer

    def __delete__(self, layer: Any) -> None:
        vars(layer).pop(self._name, None)
