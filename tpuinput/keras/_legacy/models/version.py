"""tf-keras, as the shared code asks about it."""

from typing import Any

import tensorflow as tf

from tpuinput.keras._legacy import _compat
from tpuinput.keras._legacy.inputs import unpaired
from tpuinput.keras._legacy.models.padding import by_row
from tpuinput.keras._shared.version import KerasVersion
from tpuinput.tf._sparsecore.planned import is_packed


class TfKeras(KerasVersion):
    """See the base class for what each method does."""

    def layers_in(self, model: Any) -> list[Any]:
        return [one for one in _compat.layers_of(model) if isinstance(one, self.layer_class)]

    def inputs_of(self, operation: Any) -> Any:
        return _compat.declared_inputs(operation)

    def readers_of(self, model: Any, symbolic: Any) -> list[tuple[Any, int]]:
        return [
            (node.layer, place)
            for node in _compat.nodes_of(model)
            for place, tensor in enumerate(node.keras_inputs)
            if tensor is symbolic
        ]

    def stand_in(self, symbolic: Any, mask: Any) -> Any:
        # Dense whatever the `Input` is: Keras checks only its shape and type.
        widths = [1 if width is None else width for width in symbolic.shape[1:]]
        return tf.identity(tf.zeros([mask.shape[0] or 1, *widths], symbolic.dtype))

    def is_opaque(self, leaf: Any) -> bool:
        return is_packed(leaf)

    def unpaired(self, inputs: Any, layer: Any) -> tuple[Any, Any]:
        return unpaired(inputs, layer._settings)  # noqa: SLF001

    def wants_labels(self, model: Any) -> bool:
        return _compat.needs_labels(model)

    def row_weights(self, mask: Any, weights: Any) -> Any:
        return tf.nest.map_structure(lambda one: by_row(mask, one), weights)
