"""Keras 3's answers to the shared code."""

from typing import Any

import keras
from keras import ops

from tpuinput.keras._keras3 import _compat, inputs
from tpuinput.keras._shared.version import KerasVersion


class Keras3(KerasVersion):
    def layers_in(self, model: Any) -> list[Any]:
        return [layer for layer in _compat.layers_in(model) if isinstance(layer, self.layer_class)]

    def inputs_of(self, operation: Any) -> Any:
        return _compat.inputs_of(operation)

    def readers_of(self, model: Any, symbolic: Any) -> list[tuple[Any, int]]:
        return [
            (operation, place)
            for operation, tensors in _compat.calls_in(model)
            for place, tensor in enumerate(tensors)
            if tensor is symbolic
        ]

    def stand_in(self, symbolic: Any, mask: Any) -> Any:
        shape = (ops.shape(mask)[0], *(dim or 1 for dim in symbolic.shape[1:]))
        zeros = ops.zeros(shape, symbolic.dtype)
        return ops.convert_to_tensor(zeros, sparse=symbolic.sparse, ragged=symbolic.ragged or None)

    def is_opaque(self, leaf: Any) -> bool:
        return inputs.is_opaque(leaf)

    def unpaired(self, given: Any, layer: Any) -> tuple[Any, Any]:
        return inputs.unpaired(given, layer.settings.features)

    def wants_labels(self, model: keras.Model) -> bool:
        return _compat.wants_labels(model)

    def row_weights(self, mask: Any, weights: Any) -> Any:
        real = ops.cast(mask, "float32")

        def masked(one: Any) -> Any:
            return (
                real if one is None else ops.cast(one, "float32") * with_rank(real, len(one.shape))
            )

        return keras.tree.map_structure(masked, weights)


def with_rank(tensor: Any, rank: int) -> Any:
    """Adds last axes of size 1."""
    return tensor[(..., *[None] * (rank - len(tensor.shape)))]
