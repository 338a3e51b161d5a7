"""Batches whose first dimension is static."""

from typing import Any

import tensorflow as tf

from tpuinput._spec.checks import one_of, whole_number
from tpuinput._spec.errors import ShapeError
from tpuinput.tf._assertions import require
from tpuinput.tf._elements import Components, check_dataset, map_elements
from tpuinput.tf._rows import count_rows, pad_rows, with_rows


def batch(dataset: tf.data.Dataset, batch_size: int, *, remainder: str = "keep") -> tf.data.Dataset:
    """Batches dense, ragged and sparse rows, with a choice of what to do with a short last batch.

    It uses only TensorFlow ops, so the dataset can be checkpointed, and can run on a tf.data
    service worker that has no tpuinput.

    Args:
        dataset: A dataset of single rows. Dense rows of unequal shape fail when they are read, with
            both shapes in the error. Make such rows ragged or sparse.
        batch_size: The number of rows in a batch.
        remainder: What to do with a short last batch. All but `"keep"` give every tensor a static
            first dimension.

            - `"keep"` keeps it short.
            - `"drop"` leaves it out.
            - `"error"` raises `tf.errors.InvalidArgumentError` when it is read.
            - `"pad"` fills it with zeros or empty rows.

    Returns:
        A dataset of batches. With `"pad"`, each element is `(batch, mask)`, and the mask is True on
        real rows.

    Raises:
        ShapeError: `batch_size` is not a positive integer.
        SpecError: `dataset` is not a `tf.data.Dataset`, or `remainder` is unknown.

    Example:
        >>> import tensorflow as tf
        >>> import tpuinput.tf
        >>> for ids, mask in tpuinput.tf.batch(tf.data.Dataset.range(1, 6), 3, remainder="pad"):
        ...     print(ids.numpy().tolist(), mask.numpy().tolist())
        [1, 2, 3] [True, True, True]
        [4, 5, 0] [True, True, False]
    """
    check_dataset(dataset)
    size = whole_number("batch_size", batch_size, error=ShapeError)
    one_of("remainder", remainder, ("keep", "drop", "error", "pad"))
    batches = dataset.batch(size, drop_remainder=remainder == "drop")
    dense = [s for s in tf.nest.flatten(dataset.element_spec) if isinstance(s, tf.TensorSpec)]
    if not all(spec.shape.is_fully_defined() for spec in dense):
        # Fused with a `map`, `batch` compares only the number of values in two rows: it would
        # reshape a row of [3, 2] to follow one of [2, 3].
        options = tf.data.Options()
        options.experimental_optimization.map_and_batch_fusion = False
        batches = batches.with_options(options)
    if remainder in ("keep", "drop"):
        return batches
    components = Components.of_batches(batches.element_spec)

    def fill(element: Any) -> Any:
        tensors = components.flatten(element)
        rows = count_rows(tensors[0])
        if remainder == "pad":
            padded = (with_rows(pad_rows(tensor, size - rows), size) for tensor in tensors)
            return components.unflatten(padded), tf.range(size, dtype=tf.int64) < rows
        full = require(
            rows == size,
            lambda: [
                *("The last batch has ", rows, f" rows, not batch_size={size}. "),
                'Set remainder="pad" to use every row, or "drop" to leave these out.',
            ],
        )
        with tf.control_dependencies([full]):
            return components.unflatten(with_rows(tensor, size) for tensor in tensors)

    return map_elements(batches, fill)
