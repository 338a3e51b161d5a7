"""Floats as int32. Under mixed precision, a model rounds every float in its input to 16 bits."""

from typing import Any

import numpy as np

from tpuinput.keras._keras3._compat import BACKEND


def to_bits(floats: Any) -> Any:
    """Returns float32 values, of NumPy, JAX or TensorFlow, as the int32 with the same bits."""
    if hasattr(floats, "view"):
        return floats.view(np.int32)
    import tensorflow as tf

    return tf.bitcast(floats, tf.int32)


def from_bits(bits: Any) -> Any:
    """Undoes `to_bits`, in the backend's ops."""
    if BACKEND == "jax":
        return bits.view(np.float32)
    import tensorflow as tf

    return tf.bitcast(bits, tf.float32)
