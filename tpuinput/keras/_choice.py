"""Chooses the version of Keras whose layer `TPUEmbedding` names."""

import os
from typing import Any


def layer_class() -> Any:
    """Loads that version and returns its layer."""
    is_legacy = os.environ.get("TF_USE_LEGACY_KERAS") in ("1", "true", "True")
    try:
        if is_legacy:
            from tpuinput.keras._legacy import layer as legacy

            return legacy.TPUEmbedding
        from tpuinput.keras._keras3.layer import TPUEmbedding
    except ModuleNotFoundError as error:
        if is_legacy:
            advice = (
                'Run pip install "tpuinput[tf]". A TPU machine needs another TensorFlow: set it '
                "up with tpuinput launch --install --tpu_name=NAME --zone=ZONE."
            )
        else:
            advice = (
                'Run pip install "tpuinput[keras,jax]", and set KERAS_BACKEND=jax. For TensorFlow, '
                'run pip install "tpuinput[tf]".'
            )
        raise ImportError(
            f"TPUEmbedding needs {error.name}, which is not installed. {advice}"
        ) from error
    return TPUEmbedding
