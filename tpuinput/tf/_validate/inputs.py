"""Checks of a job's input that need no step to run."""

import reprlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tpuinput._batch.forms import Leaf, convert, is_python_rows
from tpuinput._spec import nest
from tpuinput._spec.checks import check_divides, one_of, whole_number
from tpuinput._spec.errors import BatchError, ShapeError, SpecError
from tpuinput.tf import _compat
from tpuinput.tf._assertions import plain_python
from tpuinput.tf._elements import Components, declared_batch_size, is_unbatched, static_rows
from tpuinput.tf._rows import ComponentSpec
from tpuinput.tf._strategy import checked_strategy, is_tpu, local_hosts

_DATASETS = (tf.data.Dataset, tf.distribute.DistributedDataset)
_ITERATORS = (Iterator, tf.compat.v1.data.Iterator, tf.distribute.DistributedIterator)


@plain_python
def validate_inputs(
    x: Any,
    y: Any = None,
    *,
    strategy: tf.distribute.Strategy | None = None,
    global_batch_size: int | None = None,
) -> None:
    """Checks that a strategy can train on this input, without running a step.

    Each error names the part of the input that is wrong, and says how to fix it.

    Args:
        x: An array or tensor, a nest of them, or a batched dataset. An iterator or a generator is
            refused, because each epoch and each host must be able to start from the beginning.
        y: Labels with as many rows as `x`, or None. A dataset's labels belong in its elements.
        strategy: A strategy that `topology_of` supports. None means the current strategy. A TPU
            strategy also refuses strings, and batch sizes that are not static.
        global_batch_size: The number of rows in a step. Without it, arrays are treated as one
            global batch; with it, they may have any number of rows. A dataset's batches must have
            this size.

    Raises:
        SpecError: The input is of a kind that cannot be used, such as an iterator.
        ShapeError: The lengths differ, there are no rows, the dataset is not batched, or the batch
            size does not divide over the replicas. On a TPU, also if the batch size is unknown.
        BatchError: The input has strings, and the strategy is for a TPU.

    Example:
        >>> import numpy as np
        >>> import tpuinput.tf
        >>> tpuinput.tf.validate_inputs({"user": np.arange(8)}, np.ones(8))
        >>> tpuinput.tf.validate_inputs({"user": np.arange(8)}, np.ones(7))  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        tpuinput.ShapeError: "x/user" has 8 rows but "y" has 7. ...
    """
    strategy = checked_strategy(strategy)
    replicas = strategy.num_replicas_in_sync
    if global_batch_size is not None:
        global_batch_size = whole_number("global_batch_size", global_batch_size, error=ShapeError)
        check_divides("global_batch_size", global_batch_size, replicas, f"{replicas} replicas")
    is_dataset = isinstance(x, _DATASETS)
    if is_dataset and y is not None:
        raise SpecError(
            "y must be None when x is a dataset. Put the labels in its elements: "
            "tf.data.Dataset.zip(x, y)."
        )
    if is_dataset:
        element_spec = tf.nest.map_structure(_compat.one_replica, x.element_spec)
        components = Components.of_batches({"x": element_spec})
    else:
        components = _array_components({"x": x, "y": y})
    known = static_rows(components.paths, components.specs)
    if is_tpu(strategy):
        _check_for_tpu(components, known is not None)
    path, rows = known or (components.paths[0], None)
    if rows == 0:
        raise ShapeError(f'"{path}" has no rows, so there is nothing to train on.')
    if isinstance(x, tf.data.Dataset):
        rows = rows or declared_batch_size(x)
    elif is_dataset:
        rows = rows and rows * replicas
    elif global_batch_size is not None:
        return
    if rows is None:
        return
    if global_batch_size not in (None, rows):
        raise ShapeError(
            f'"{path}" comes in global batches of {rows}, but global_batch_size is '
            f"{global_batch_size}. Batch the dataset by {global_batch_size}."
        )
    remedy = "" if is_dataset else "If these are all the rows, give global_batch_size=."
    check_divides(f'The batch size of "{path}"', rows, replicas, f"{replicas} replicas", remedy)


@plain_python
def validate_per_replica(
    strategy: tf.distribute.Strategy | None, x: Any, y: Any = None
) -> tuple[list[Any], list[Any] | None]:
    """Checks that the replicas' tensors agree in kind, dtype and shape, and unwraps them.

    Sparse tensors need only agree in rows and rank, since their width is often the longest row's.

    Args:
        strategy: The strategy that distributed the values. None means the current strategy.
        x: A nest of per-replica values. A plain tensor counts as the same value on every replica.
        y: Labels in the same form, or None.

    Returns:
        A pair. The first is a list with `x` for each replica of this process. The second is such a
        list for `y`, or None.

    Raises:
        ShapeError: Two replicas differ in shape, or two tensors differ in their number of rows.
        BatchError: Two replicas differ in dtype, or in being dense, ragged or sparse.

    Example:
        >>> import tensorflow as tf
        >>> import tpuinput.tf
        >>> xs, ys = tpuinput.tf.validate_per_replica(None, {"user": tf.constant([3, 5])})
        >>> [x["user"].numpy().tolist() for x in xs], ys
        ([[3, 5]], None)
    """
    count = sum(len(host.replicas) for host in local_hosts(checked_strategy(strategy)))
    structure, leaves = nest.flatten({"x": x, "y": y})
    columns = [
        _unwrap(path, leaf, count) for path, leaf in zip(structure.paths, leaves, strict=True)
    ]
    firsts = {p: c[0] for p, c in zip(structure.paths, columns, strict=True) if c[0] is not None}
    static_rows(list(firsts), [tf.type_spec_from_value(value) for value in firsts.values()])
    replicas = [structure.unflatten(row) for row in zip(*columns, strict=True)]
    return [one["x"] for one in replicas], None if y is None else [one["y"] for one in replicas]


@plain_python
def batch_dimension(dataset_or_iterator: Any) -> int | None:
    """Returns the static batch size of a dataset's elements.

    Args:
        dataset_or_iterator: A dataset or its iterator, distributed or not.

    Returns:
        The first dimension of the elements' tensors; for a distributed dataset, that of one
        replica. It is None if no tensor has a static first dimension, or if one is a scalar.

    Raises:
        ShapeError: Two tensors have different first dimensions.
        SpecError: The argument is neither a dataset nor an iterator of one.

    Example:
        >>> import tensorflow as tf
        >>> import tpuinput.tf
        >>> tpuinput.tf.batch_dimension(tf.data.Dataset.range(10).batch(4, drop_remainder=True))
        4
    """
    if not hasattr(dataset_or_iterator, "element_spec"):
        raise SpecError(
            "batch_dimension takes a dataset or its iterator, "
            f"not {reprlib.repr(dataset_or_iterator)}."
        )
    element_spec = tf.nest.map_structure(_compat.one_replica, dataset_or_iterator.element_spec)
    components = Components.of(element_spec)
    if any(map(is_unbatched, components.specs)):
        return None
    known = static_rows(components.paths, components.specs)
    return known[1] if known else None


@plain_python
def steps_per_epoch(
    x: Any,
    strategy: tf.distribute.Strategy | None,
    *,
    per_core_batch_size: int,
    remainder: str = "drop",
) -> int:
    """Returns the number of steps in one pass over some rows.

    Args:
        x: The rows of all hosts: their number, an array, or a nest of arrays.
        strategy: A strategy that `topology_of` supports. None means the current strategy.
        per_core_batch_size: The number of rows that one replica takes in a step.
        remainder: Whether rows that do not fill a step are left out (`"drop"`), take one more step
            (`"pad"`), or are refused (`"error"`).

    Returns:
        The number of steps, which is at least 1.

    Raises:
        ShapeError: There would be no step, or `"error"` found rows left over.
        SpecError: `x` is a dataset, which does not know its number of rows.

    Example:
        >>> import tpuinput.tf
        >>> tpuinput.tf.steps_per_epoch(500, None, per_core_batch_size=256)
        1
        >>> tpuinput.tf.steps_per_epoch(500, None, per_core_batch_size=256, remainder="pad")
        2
    """
    replicas = checked_strategy(strategy).num_replicas_in_sync
    per_core = whole_number("per_core_batch_size", per_core_batch_size, error=ShapeError)
    one_of("remainder", remainder, ("drop", "pad", "error"))
    rows, size = _count(x), int(per_core * replicas)
    step = f"{size} rows ({per_core} for each of {replicas} replicas)"
    steps = -(-rows // size) if remainder == "pad" else rows // size
    if not steps:
        smaller = f", or per_core_batch_size={rows // replicas}" if rows >= replicas else ""
        way_out = f' Set remainder="pad"{smaller}.' if rows else ""
        raise ShapeError(
            f"There would be no step: a step takes {step}, and there are {rows}.{way_out}"
        )
    if remainder == "error":
        remedy = 'Or set remainder="pad" or "drop".'
        check_divides("The number of rows", rows, size, f"steps of {step}", remedy)
    return steps


def _count(x: Any) -> int:
    if isinstance(x, _DATASETS):
        raise SpecError("x must be arrays or a number of rows: a dataset does not know its rows.")
    if np.isscalar(x) or getattr(x, "shape", None) == ():
        return whole_number("x", x, minimum=0, maximum=2**63 - 1, error=ShapeError)
    components = _array_components({"x": x})
    known = static_rows(components.paths, components.specs)
    if known is None:
        raise ShapeError("No tensor of x knows its number of rows. Pass the number instead.")
    return known[1]


def _array_components(arguments: dict[str, Any]) -> Components:
    structure, values = nest.flatten(arguments, is_leaf=is_python_rows)
    pairs = list(zip(structure.paths, values, strict=True))
    if not any(path.startswith("x") and value is not None for path, value in pairs):
        raise ShapeError("x holds no arrays.")
    specs = (None if value is None else _array_spec(path, value) for path, value in pairs)
    return Components.of(structure.unflatten(specs))


def _array_spec(path: str, value: Any) -> ComponentSpec:
    if isinstance(value, _ITERATORS):
        raise SpecError(
            f'"{path}" is a {type(value).__name__}, which can be read only once. Pass the dataset '
            "that it reads, or wrap its generator function in tf.data.Dataset.from_generator."
        )
    if isinstance(value, _DATASETS):
        raise SpecError(
            f'"{path}" is a dataset beside other input. Join all of it into one dataset with '
            "tf.data.Dataset.zip, and pass that as x."
        )
    if isinstance(value, tf.Tensor | tf.RaggedTensor | tf.SparseTensor) and value.shape.rank != 0:
        return tf.type_spec_from_value(value)
    data = convert(Leaf(path, ""), value)
    values = data if isinstance(data, np.ndarray) else data.values
    text = values.dtype.kind in "SUT" or any(isinstance(v, str | bytes) for v in values.flat[:1])
    # The checks only tell text from the rest, and not every NumPy type is one of TensorFlow's.
    return tf.TensorSpec(data.shape, tf.string if text else tf.float32)


def _check_for_tpu(components: Components, some_size_known: bool) -> None:
    for path, spec in zip(components.paths, components.specs, strict=True):
        if spec.dtype == tf.string:
            raise BatchError(
                f'"{path}" holds strings, which a TPU cannot take. Hash or look them up in '
                "the input pipeline (tf.strings.to_hash_bucket_fast), or leave them out."
            )
    for path, spec in zip(components.paths, components.specs, strict=True):
        # Ragged and sparse ids stay on the host, and may take their size from the others.
        if spec.shape[0] is None and (isinstance(spec, tf.TensorSpec) or not some_size_known):
            raise ShapeError(
                f'"{path}" has an unknown batch size, and a TPU needs a static one. Batch '
                'with tpuinput.tf.batch(dataset, size, remainder="pad") or "drop".'
            )


def _unwrap(path: str, leaf: Any, count: int) -> Sequence[Any]:
    values = leaf.values if isinstance(leaf, tf.distribute.DistributedValues) else [leaf] * count
    if len(values) != count:
        raise ShapeError(
            f'"{path}" has values for {len(values)} replicas, but the strategy has {count} here. '
            "Pass the strategy that distributed it."
        )
    if all(value is None for value in values):
        return values
    (first_kind, first_shape), *others = (_describe(path, value) for value in values)
    for replica, (kind, shape) in enumerate(others, 1):
        if kind != first_kind:
            raise BatchError(
                f'"{path}" is {first_kind} on replica 0 but {kind} on replica {replica}. '
                "Convert it before it is distributed."
            )
        if shape != first_shape:
            raise ShapeError(
                f'"{path}" has shape {first_shape} on replica 0 but {shape} on replica {replica}. '
                'tpuinput.tf.distribute with remainder="pad" gives all replicas the same rows.'
            )
    return values


def _describe(path: str, value: Any) -> tuple[str, tf.TensorShape]:
    if isinstance(value, tf.SparseTensor):
        rest = [None] * ((value.shape.rank or 1) - 1)
        return f"sparse {value.dtype.name}", value.shape[:1].concatenate(rest)
    if isinstance(value, tf.RaggedTensor):
        return f"ragged {value.dtype.name}", value.shape
    if not tf.is_tensor(value) and not isinstance(value, np.ndarray):
        raise BatchError(f'"{path}" is {reprlib.repr(value)}, not a tensor.')
    tensor = tf.convert_to_tensor(value)
    return f"dense {tensor.dtype.name}", tensor.shape
