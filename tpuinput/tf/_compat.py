"""Every private name of TensorFlow that we use, each with its reason."""

from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from tpuinput._spec.private import private_name

SUPPORTED = "TensorFlow 2.19.1 to 2.22"


def private(module: str, name: str) -> Any:
    """Returns a name of a module under `tensorflow.python`."""
    message = (
        f"TensorFlow {tf.__version__} has no {module}.{name}. tpuinput supports {SUPPORTED}: "
        "install one of those, or upgrade tpuinput."
    )
    return private_name(f"tensorflow.python.{module}", name, if_missing=message)


# Keras 3 knows a distributed dataset by this base class, and not by the public interface.
DistributedDatasetBase = private("distribute.input_lib", "DistributedDatasetsFromFunction")
# What lets a dataset or an iterator of ours be an argument of a tf.function, and be checkpointed.
CompositeTensor = private("framework.composite_tensor", "CompositeTensor")
Trackable = private("trackable.base", "Trackable")
# What TPUEmbeddingV2.dequeue takes.
CsrTensor = private("tpu.tpu_embedding_v3", "PartitionedCsrFormatTensor")
# Its rules differ between versions, so TensorFlow itself is asked how it would stack.
stack_tables = private("tpu.tpu_embedding_v3", "_stack_tables_with_same_table_dim_and_optimizer")
# A layer must know that it is being exported, to take any batch size.
in_save_context = private("saved_model.save_context", "in_save_context")
# Whether a gradient tape is open, which tells training from serving.
is_recording = private("eager.record", "could_possibly_record")
# Keeps an op on the host of its input. The public name prints a deprecation warning.
colocate_with = private("framework.ops", "colocate_with")
# How TPUEmbeddingV2 is told the layout of its tables, and how its checkpoints record that.
_LAYOUTS = private("tpu.tpu_embedding_v3", "sparse_core_layout_pb2")
TableLayout, TableLayouts = _LAYOUTS.SparseCoreTableLayout, _LAYOUTS.SparseCoreTableLayouts
LAYOUTS_KEY = private("tpu.tpu_embedding_v3_utils", "SPARSECORE_LAYOUTS_CHECKPOINT_KEY")
# Which variables a checkpoint holds for which object.
ObjectGraph = private("checkpoint.checkpoint", "trackable_object_graph_pb2").TrackableObjectGraph
OBJECT_GRAPH_KEY = private("trackable.base", "OBJECT_GRAPH_PROTO_KEY")
# The same elements under another spec of the same encoding. `map` cannot say that.
WithSpec = private("data.ops.dataset_ops", "_RestructuredDataset")
# The name under which a resource is freed with its last handle, as a variable's is.
anonymous_name = private("eager.context", "anonymous_name")
# The base of TensorFlow's tables. tf-keras's `export` saves no other kind of resource.
LookupInterface = private("ops.lookup_ops", "LookupInterface")
# These classes are not exported.
_MapDataset = private("data.ops.map_op", "_MapDataset")
DefaultStrategies = tuple(
    private("distribute.distribute_lib", f"_DefaultDistributionStrategy{version}")
    for version in ("", "V1")
)
ShardDataset = private("data.ops.shard_op", "_ShardDataset")
RepeatDataset = private("data.ops.repeat_op", "_RepeatDataset")
ZipDataset = private("data.ops.zip_op", "_ZipDataset")
PerReplica = private("distribute.values", "PerReplica")
PerReplicaSpec = private("distribute.values", "PerReplicaSpec")


def one_replica(spec: tf.TypeSpec) -> tf.TypeSpec:
    """Returns the first spec inside a per-replica spec, which has no public accessor."""
    return spec._component_specs[0] if isinstance(spec, PerReplicaSpec) else spec


def asset_of(
    resource: tf.saved_model.experimental.TrackableResource, path: Path
) -> tf.saved_model.Asset:
    """Returns an asset that is saved with a resource, whose attributes are not tracked."""
    return resource._track_trackable(tf.saved_model.Asset(str(path)), path.name)


def inputs_of(dataset: tf.data.Dataset) -> list[tf.data.Dataset]:
    """Returns the steps before this one. The public way serialises a pipeline with its data."""
    return list(dataset._inputs())


def parts_of(value: Any) -> Sequence[Any]:
    """Returns what a `Composite` is made of, or else the value alone."""
    return value._parts if isinstance(value, Composite) else [value]


def map_until_out_of_range(
    dataset: tf.data.Dataset, function: Callable[..., Any]
) -> tf.data.Dataset:
    """Is a `map` that ends when its function raises `OutOfRangeError`, which the public one won't.

    Unlike `take_while`, it keeps the state of its input after the end, and so in checkpoints.
    """
    return _MapDataset(dataset, function, preserve_cardinality=False)


def seeds_of(dataset: tf.data.Dataset) -> list[int | None]:
    """Returns a shuffle's two seeds, each None where it is not known."""
    return [tf.get_static_value(getattr(dataset, name, None)) for name in ("_seed", "_seed2")]


def track(owner: Any, child: Any, name: str) -> None:
    """Puts `child` in the checkpoints of `owner` under a name that is no attribute."""
    owner._track_trackable(child, name)


class Composite(CompositeTensor):  # type: ignore[misc, valid-type]
    """A fixed, hashable `layout` with `parts` that TensorFlow knows, such as datasets.

    A `tf.function` takes a new one of a known layout with no new trace. A subclass must be
    constructible from these two alone. TensorFlow's protocol for this is made of private methods.
    """

    def __init__(self, layout: Hashable, parts: Sequence[Any]) -> None:
        self._layout, self._parts = layout, tuple(parts)

    @property
    def _type_spec(self) -> "_CompositeSpec":
        specs = tuple(map(tf.type_spec_from_value, self._parts))
        return _CompositeSpec(type(self), self._layout, specs)


class _CompositeSpec(tf.TypeSpec):  # type: ignore[misc]
    def __init__(self, kind: type, layout: Hashable, parts: tuple[tf.TypeSpec, ...]) -> None:
        self._kind, self._layout, self._parts = kind, layout, parts

    @property
    def value_type(self) -> type:
        return self._kind

    @property
    def _component_specs(self) -> tuple[tf.TypeSpec, ...]:
        return self._parts

    def _to_components(self, value: Composite) -> tuple[Any, ...]:
        return value._parts

    def _from_components(self, components: Sequence[Any]) -> Any:
        return self._kind(self._layout, components)

    def _serialize(self) -> tuple[type, Hashable, tuple[tf.TypeSpec, ...]]:
        return self._kind, self._layout, self._parts

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _CompositeSpec) and self._serialize() == other._serialize()

    def __hash__(self) -> int:
        return hash((self._kind, self._layout))
