"""What the shared code asks of a version of Keras."""

import abc
from typing import Any


class KerasVersion(abc.ABC):
    """Keras 3 or tf-keras.

    Attributes:
        model_class: Its `Model`.
        layer_class: Our layer for it.
    """

    def __init__(self, model_class: Any, layer_class: Any) -> None:
        self.model_class, self.layer_class = model_class, layer_class

    @abc.abstractmethod
    def layers_in(self, model: Any) -> list[Any]:
        """Returns our layers in a model, at any depth."""

    @abc.abstractmethod
    def inputs_of(self, operation: Any) -> Any:
        """Returns the nest of a functional model's `Input`s, or None for anything else."""

    @abc.abstractmethod
    def readers_of(self, model: Any, symbolic: Any) -> list[tuple[Any, int]]:
        """Returns each operation that takes an `Input`, with its place among the call's tensors."""

    @abc.abstractmethod
    def stand_in(self, symbolic: Any, mask: Any) -> Any:
        """Returns a new tensor that an `Input` takes unchanged, with as many rows as `mask`."""

    @abc.abstractmethod
    def is_opaque(self, leaf: Any) -> bool:
        """Tells whether a feature's place holds buffers, or anything else that is no tensor."""

    @abc.abstractmethod
    def unpaired(self, inputs: Any, layer: Any) -> tuple[Any, Any]:
        """Takes `(ids, weights)` apart, as that layer does."""

    @abc.abstractmethod
    def wants_labels(self, model: Any) -> bool:
        """Tells whether the model was compiled with a loss or metrics that need a label."""

    @abc.abstractmethod
    def row_weights(self, mask: Any, weights: Any) -> Any:
        """Returns the weights as floats, or 1 where they are None, and 0 for padded rows."""
