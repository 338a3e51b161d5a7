"""A model of one version of Keras cannot see the variables of the other's layers."""

import inspect
import sys
from collections.abc import Iterable
from typing import Any

from tpuinput._spec.errors import SpecError

_ADVICE = {
    "keras": (
        "TF_USE_LEGACY_KERAS makes TPUEmbedding a tf-keras layer, and a Keras 3 model would never "
        "train or save its tables. Unset that variable; or build the model from tf.keras."
    ),
    "tf_keras": (
        "TPUEmbedding is a Keras 3 layer here, and a tf-keras model would never train or save its "
        "tables. Set TF_USE_LEGACY_KERAS=1 in the environment before TensorFlow is imported."
    ),
}


def refuse_use_by(module: str, leaves: Iterable[Any] = ()) -> None:
    """Raises if a layer of that module is running, or if a leaf is one of its symbolic tensors."""
    layers = getattr(sys.modules.get(module), "layers", None)
    if layers is None:
        return
    kinds = map(type, leaves)
    found = any("KerasTensor" in k.__name__ and k.__module__.split(".")[0] == module for k in kinds)
    # Neither has a public way to ask whether one of its layers is running.
    frame = inspect.currentframe()
    while frame and not found:
        if frame.f_code.co_name in ("__init__", "__call__", "build", "call"):
            found = isinstance(frame.f_locals.get("self"), layers.Layer)
        frame = frame.f_back
    if found:
        raise SpecError(_ADVICE[module])
