"""`tf.data` as the input of a model on JAX. Keras would pad ragged ids with id 0, and cut int64."""

from typing import Any

import jax
import keras
import tensorflow as tf

from tpuinput._feed.narrowing import too_wide_sequence
from tpuinput._spec import nest
from tpuinput._spec.errors import SpecError
from tpuinput.keras._keras3 import inputs
from tpuinput.keras._shared.batches import is_batch
from tpuinput.keras._shared.masks import has_length_in
from tpuinput.keras._shared.settings import Settings
from tpuinput.tf._assertions import check, plain_python
from tpuinput.tf._elements import map_elements
from tpuinput.tf._sparsecore.lengths import before_gaps, has_gaps


def for_jax(dataset: tf.data.Dataset, settings: list[Settings]) -> tf.data.Dataset:
    """Cleans the features of our batches, for the layers that have these settings."""
    specs = {
        path: spec
        for one in settings
        for path, spec in zip(one.structure.paths, one.specs, strict=True)
    }

    @plain_python
    def converted(element: Any) -> Any:
        batch, *rest = element if type(element) is tuple else (element,)
        if is_batch(batch):
            _refuse_sharding_by_keras()
            batch = {key: value for key, value in batch.items() if key != "keep"}
            batch["features"] = _cleaned(batch, specs, settings[0])
            if numbers := batch.get("sequences"):
                batch["sequences"] = {
                    k: _checked(numbers[k], too_wide_sequence(k)) for k in numbers
                }
            return (batch, *rest) if rest else batch
        return tf.nest.map_structure(_checked, element)

    return map_elements(dataset, converted)


def _refuse_sharding_by_keras() -> None:
    distribution = keras.distribution.distribution()
    if jax.process_count() > 1 and distribution and distribution.auto_shard_dataset:
        raise SpecError(
            "Keras would give each process only a part of its batches. Use tpuinput.jax.feed; or "
            "give read_dataset host_index and num_hosts, and the distribution "
            "auto_shard_dataset=False."
        )


def _cleaned(batch: dict[str, Any], specs: dict[str, Any], first: Settings) -> Any:
    ids, weights = inputs.unpaired(batch["features"], first.features)
    structure, leaves = nest.flatten(ids)
    gains = structure.match(weights, "the weights", optional=True)
    places = []
    for path, one, gain in zip(structure.paths, leaves, gains, strict=True):
        if path in specs:
            spec = inputs.rules_left(specs[path], first.cleaned)
            clean = inputs.clean_in_graph(path, spec, one, gain, batch["mask"])
            lengths = clean.lengths
            if spec.sequence and has_gaps(one, gain):
                lengths = before_gaps(clean.weights)
                if has_length_in(batch, path, spec, one):
                    lengths = batch["lengths"][path]
            places.append(inputs.clean_place(clean.ids, clean.weights, lengths))
        else:
            places.append(_checked(one))
    return structure.unflatten(places)


def _checked(tensor: Any, message: str = inputs.too_wide("a large integer")) -> Any:
    if tensor is None or not tensor.dtype.is_integer:
        return tensor
    if not isinstance(tensor, tf.Tensor):
        raise SpecError(
            "The dataset has ragged or sparse ids, which JAX cannot take. Apply "
            "tpuinput.tf.clean(features, dense=True) to it."
        )
    narrow = jax.dtypes.canonicalize_dtype(tensor.dtype.as_numpy_dtype)
    fits = tf.reduce_all(tf.cast(tf.cast(tensor, narrow), tensor.dtype) == tensor)
    with tf.control_dependencies([check(fits, message)]):
        return tf.identity(tensor)
