"""The dicts of `feed` and `read_dataset`, as a model's input."""

from collections.abc import Mapping
from typing import Any

from tpuinput.keras._shared.settings import Settings

_NOT_INPUTS = ("label", "sample_weight", "keep", "split", "skipped")


def is_batch(data: Any) -> bool:
    """Tells a batch of ours from a model's other input, which may have a mask of its own."""
    if not isinstance(data, Mapping) or "mask" not in data or "features" not in data:
        return False
    mask = data["mask"]
    return not hasattr(mask, "shape") or (rank_of(mask) == 1 and "bool" in str(mask.dtype))


def rank_of(tensor: Any) -> int | None:
    """Returns the rank of any framework's tensor or spec, 0 for a number, or None if unknown."""
    shape = getattr(tensor, "shape", ())
    return shape.rank if hasattr(shape, "rank") else len(shape)


def is_padded_step(data: Any) -> bool:
    """Tells the `(batch, mask)` of `distribute`, with no import of TensorFlow."""
    return getattr(data, "_fields", None) == ("batch", "mask")


def inputs_of(batch: Mapping[str, Any]) -> dict[str, Any]:
    """Returns what a model may read while it learns the batch's label."""
    return {key: value for key, value in batch.items() if key not in _NOT_INPUTS}


def requests_of(batch: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Returns what a served model may get, from the least to the most."""
    has_dense = "dense" in batch and batch["dense"].shape[-1] != 0
    least = {key: batch[key] for key in ("features", "dense")[: 1 + has_dense]}
    with_numbers = [least | {"sequences": batch["sequences"]}] if "sequences" in batch else []
    return [least, *with_numbers, inputs_of(batch)]


def features_in(settings: Settings, inputs: Any) -> Any:
    """Returns a batch's features, so that a layer takes the whole batch as well."""
    is_feature = isinstance(settings.features, Mapping) and "features" in settings.features
    is_whole = isinstance(inputs, Mapping) and "features" in inputs
    return inputs["features"] if is_whole and (not is_feature or is_batch(inputs)) else inputs


def unpaired(inputs: Any, features: Any, holds_floats: Any) -> tuple[Any, Any]:
    """Takes `(ids, weights)` apart.

    Args:
        inputs: The ids, or that pair.
        features: The nest that the ids follow.
        holds_floats: Tells whether all of a nest's arrays are floats, or gives None if it has none.
    """
    is_listed = isinstance(inputs, list) and [isinstance(x, Mapping) for x in inputs] == [True] * 2
    if is_listed and isinstance(features, Mapping):  # Keras builds a loaded model on such a list.
        return inputs[0], inputs[1]
    if type(inputs) is not tuple or len(inputs) != 2:
        return inputs, None
    if isinstance(features, Mapping):
        return inputs
    floats = holds_floats(inputs[1])
    if floats is None:  # As packing leaves the weights; or else one of two features, for serving.
        return (inputs, None) if isinstance(features, tuple | list) else inputs
    # Keras builds a loaded model on floats alone, so two features can both be floats.
    two_features = isinstance(features, tuple | list) and holds_floats(inputs[0])
    return inputs if floats and not two_features else (inputs, None)
