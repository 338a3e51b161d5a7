"""Installs every wrapper of tf-keras's classes."""

import warnings
from typing import Any

import tensorflow as tf
import tf_keras

from tpuinput.keras._legacy.inputs import is_symbolic
from tpuinput.keras._legacy.models import padding, signatures
from tpuinput.keras._legacy.models.version import TfKeras
from tpuinput.keras._shared import batches, functional, steps
from tpuinput.tf._distribute.legacy_fit import teach_tf_keras


def install(layer_class: type) -> None:
    """Call it once, with our layer."""
    keras = TfKeras(tf_keras.Model, layer_class)
    steps.take_batches(keras, lambda outputs, change: change(outputs))
    teach_tf_keras()
    padding.install()
    signatures.install(keras)

    def predict(method: Any, *arguments: Any, **keywords: Any) -> Any:
        return steps.without_padding(method(*arguments, **keywords), tf.nest.map_structure)

    def call(method: Any, model: Any, *arguments: Any, **keywords: Any) -> Any:
        """Lets a loop or a step of the user's own give our input to a functional model."""
        if not arguments or (declared := keras.inputs_of(model)) is None:
            return method(model, *arguments, **keywords)
        inputs, *others = arguments
        is_batch = batches.is_batch(inputs) and not is_symbolic(inputs)
        needs_matching = is_batch and not batches.is_batch(declared) and keras.layers_in(model)
        if not needs_matching and not functional.holds_buffers(keras, inputs):
            return method(model, *arguments, **keywords)
        trade = functional.inputs_for if is_batch else functional.around_buffers
        with trade(keras, model, inputs) as stand_ins:
            return method(model, stand_ins, *others, **keywords)

    steps.wraps_method(tf_keras.Model, "predict")(predict)
    steps.wraps_method(tf_keras.Model, "predict_on_batch")(predict)
    steps.wraps_method(tf_keras.Model, "__call__")(call)
    steps.wraps_method(tf_keras.optimizers.Optimizer, "load_own_variables")(_load_if_same_device)


def _load_if_same_device(method: Any, optimizer: Any, store: Any) -> None:
    """Skips a state from the other side of SparseCores, as Keras does when the counts differ.

    There the optimizer sees one variable of shape [1] for the tables, so with one table the counts
    are equal.
    """
    saved = [tuple(store[str(place)].shape) for place in range(len(store.keys()))]
    live = [tuple(variable.shape) for variable in optimizer.variables]
    differing = [
        sorted(pair, key=len) for pair in zip(saved, live, strict=False) if len({*pair}) > 1
    ]
    if len(saved) == len(live) and any(one == (1,) and len(other) == 2 for one, other in differing):
        warnings.warn(
            f'Optimizer "{optimizer.name}" starts afresh, because the model has moved between '
            "SparseCores and other devices. All weights are loaded. To carry the optimizer's "
            "state too, use tf.train.Checkpoint and a legacy optimizer.",
            stacklevel=2,
        )
    else:
        method(optimizer, store)
