"""Every private name of keras-rs that we use, each with its reason."""

from typing import Any

from tpuinput._spec.private import private_name


def _private(module: str, name: str) -> Any:
    message = (
        f"This keras-rs has no {module}.{name}. tpuinput supports keras-rs 0.4: install that, "
        "upgrade tpuinput, or use tpuinput.keras.TPUEmbedding."
    )
    return private_name(f"keras_rs.src.layers.embedding.{module}", name, if_missing=message)


# Methods of the layer that we wrap. They get only the features that are placed on SparseCores.
INIT_ON_SPARSECORES, PREPROCESS_FOR_SPARSECORES = "_sparsecore_init", "_sparsecore_preprocess"
for _name in (INIT_ON_SPARSECORES, PREPROCESS_FOR_SPARSECORES):
    _private("base_distributed_embedding", f"DistributedEmbedding.{_name}")


def configs_of(layer: Any) -> Any:
    """Returns the nest of configs that the layer was given. `get_config` makes plain copies."""
    return layer._feature_configs


def configs_on_sparsecores(layer: Any) -> dict[str, Any]:
    """Returns those of them that are placed on SparseCores, by keras-rs's path."""
    return dict(layer._placement_to_path_to_feature_config["sparsecore"])


def jax_packing() -> tuple[Any, str]:
    """Returns the module and name of the function that counts the ids which the layer drops."""
    _private("jax.embedding_utils", name := "stack_and_shard_samples")
    return _private("jax", "embedding_utils"), name


def tensorflow_conversion() -> tuple[Any, str]:
    """Returns the module and name of the function whose TensorFlow config has no limits."""
    _private("tensorflow.config_conversion", name := "keras_to_tf_tpu_configuration")
    return _private("tensorflow", "config_conversion"), name
