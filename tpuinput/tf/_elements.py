"""A dataset's elements as flat lists of dense, ragged and sparse tensors, each with a path."""

import reprlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import tensorflow as tf

from tpuinput._spec import nest
from tpuinput._spec.errors import ShapeError, SpecError
from tpuinput.tf._assertions import plain_python
from tpuinput.tf._rows import Component, ComponentSpec

TENSOR_SPECS = (tf.TensorSpec, tf.RaggedTensorSpec, tf.SparseTensorSpec)
NONE_SPEC = tf.type_spec_from_value(None)


@dataclass(frozen=True)
class Components:
    """The tensors of an element. A None in the element keeps its place, and is not one of them."""

    structure: nest.Structure
    present: tuple[bool, ...]
    paths: tuple[str, ...]
    specs: tuple[ComponentSpec, ...]

    @classmethod
    def of(cls, element_spec: Any) -> "Components":
        """Returns the components of a nest of type specs."""
        structure, leaves = nest.flatten(element_spec)
        present = tuple(not is_none(leaf) for leaf in leaves)
        found = list(compress(zip(structure.paths, leaves, strict=True), present))
        for path, spec in found:
            if not isinstance(spec, TENSOR_SPECS):
                raise ShapeError(
                    f'"{path}" is a {spec.value_type.__name__}. An element may hold dense, ragged '
                    "and sparse tensors, in dicts and tuples."
                )
        if not found:
            raise ShapeError("The dataset's elements hold no tensors.")
        return cls(structure, present, *zip(*found, strict=True))

    @classmethod
    def of_batches(cls, element_spec: Any) -> "Components":
        """Like `of`, but refuses a component that cannot have a batch dimension."""
        components = cls.of(element_spec)
        for path, spec in zip(components.paths, components.specs, strict=True):
            check_batched(path, spec)
        return components

    def flatten(self, element: Any, what: str = "the element") -> list[Any]:
        """Returns what `element` holds at each component's place. Messages call it `what`."""
        return list(compress(self.structure.match(element, what, optional=True), self.present))

    def unflatten(self, values: Iterable[Any], none: tf.TypeSpec | None = None) -> Any:
        """Returns an element that holds `values`, and `none` in the place of each None."""
        rest = iter(values)
        return self.structure.unflatten(next(rest) if here else none for here in self.present)


def is_none(leaf: Any) -> bool:
    """Tells None, and the spec that tf.data gives it, from other leaves."""
    return leaf is None or type(leaf) is type(NONE_SPEC)


def check_dataset(dataset: tf.data.Dataset, name: str = "dataset") -> None:
    """Refuses what is not a `tf.data.Dataset`."""
    if not isinstance(dataset, tf.data.Dataset):
        raise SpecError(
            f"{name} must be a tf.data.Dataset, not {reprlib.repr(dataset)}. "
            "tf.data.Dataset.from_tensor_slices makes one from arrays."
        )


def map_elements(
    dataset: tf.data.Dataset, function: Callable[[Any], Any], **options: int
) -> tf.data.Dataset:
    """Like `Dataset.map`, but a tuple stays one argument and our errors keep their classes."""
    return dataset.map(on_element(dataset, function), **options)


def on_element(dataset: tf.data.Dataset, function: Callable[[Any], Any]) -> Callable[..., Any]:
    """Wraps a function of one element of `dataset` for `map` or `filter`."""
    unpacked = type(dataset.element_spec) is tuple
    return plain_python(lambda *parts: function(parts if unpacked else parts[0]))


def check_batched(path: str, spec: ComponentSpec) -> None:
    """Refuses a component that cannot have a batch dimension."""
    if spec.shape.rank is None:
        raise ShapeError(
            f'"{path}" has an unknown rank, as the results of tf.py_function do. State its shape '
            "with dataset.apply(assert_element_shape(...))."
        )
    if is_unbatched(spec):
        raise ShapeError(
            f'"{path}" has shape {spec.shape} and no batch dimension. Batch the dataset first: '
            "tpuinput.tf.batch(dataset, batch_size)."
        )


def is_unbatched(spec: ComponentSpec) -> bool:
    """Tells a scalar, or one row of a ragged tensor, from what may be a batch."""
    return bool(spec.shape.rank == 0 or getattr(spec, "ragged_rank", None) == 0)


def static_rows(
    paths: Sequence[str], specs: Sequence[Component | ComponentSpec]
) -> tuple[str, int] | None:
    """Returns the first dimension that all components which know theirs share, and one's path."""
    first: tuple[str, int] | None = None
    for path, spec in zip(paths, specs, strict=True):
        if spec.shape.rank and (rows := spec.shape[0]) is not None:
            first_path, first_rows = first = first or (path, rows)
            if rows != first_rows:
                raise ShapeError(
                    f'"{first_path}" has {first_rows} rows but "{path}" has {rows}. All parts of a '
                    "batch must have the same rows: batch them together."
                )
    return first


def cardinality_of(dataset: tf.data.Dataset) -> int:
    """Returns `dataset.cardinality()` as an int. In a graph it is unknown."""
    return int(dataset.cardinality() if tf.executing_eagerly() else tf.data.UNKNOWN_CARDINALITY)


def declared_batch_size(dataset: tf.data.Dataset) -> int | None:
    """Returns the size given to the dataset's `batch` step, where TensorFlow can find it."""
    if not tf.executing_eagerly():
        return None
    try:
        size = tf.raw_ops.ComputeBatchSize(input_dataset=tf.data.experimental.to_variant(dataset))
    except tf.errors.OpError:  # Not every source can be written as a graph.
        return None
    return int(size) if size > 0 else None
