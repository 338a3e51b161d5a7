"""The build hook: from the shapes that Keras hands to `build`, to a `Plan`."""

import sys
from typing import TYPE_CHECKING, Any

from tpuinput._plan.plan import Plan
from tpuinput._spec import resolver, rules
from tpuinput._spec.checks import check_divides, whole_number
from tpuinput._spec.errors import ShapeError
from tpuinput._spec.specs import FeatureSpec, flatten_features
from tpuinput._spec.topology import Topology

if TYPE_CHECKING:
    import tensorflow as tf


def plan_for_build(
    features: Any,
    input_shape: Any,
    *,
    strategy: "tf.distribute.Strategy | Topology | None" = None,
    per_core_batch_size: int | None = None,
) -> Plan:
    """Checks a layer's input shapes and returns the plan that they imply.

    Call it in the `build` of your own layer, under Keras 3 or tf-keras. That is the last moment to
    refuse a model that a TPU could not run. Importing it loads no framework.

    It takes each shape to be one core's, so the global batch size is the size in `input_shape`
    times the strategy's cores. Under 8 replicas, tf-keras turns `Input(batch_size=32)` into 4 rows
    a core. Keras 3 does not divide, so write `Input(batch_size=4)` there.

    Args:
        features: Any nest of `FeatureSpec`.
        input_shape: What Keras passed to `build`: one shape for each feature, in the structure of
            `features`.
        strategy: A `tf.distribute.Strategy`. By default it is the strategy in scope, or one core
            where there is none. Pass a `Topology` to check shapes for a TPU from a laptop.
        per_core_batch_size: The rows of one core, for when no shape gives them: all features are
            sparse, or the `Input`s have no `batch_size`. It is checked against the shapes that do.

    Returns:
        A `Plan` of the features, with that topology and batch size, and with no limits.

    Raises:
        ShapeError: A feature is missing or extra; the shapes give two batch sizes, or none; a rank
            is not 1 or 2; a width is over `max_length` and no rule can shorten it; or the batch
            does not divide over a core's SparseCores.
        SpecError: `features` is not a nest of `FeatureSpec`, or the strategy is not supported.

    Example:
        >>> from tpuinput import FeatureSpec, TableSpec, Topology
        >>> from tpuinput.keras import plan_for_build
        >>> features = {"user": FeatureSpec(TableSpec("users", 1000, 16))}
        >>> plan = plan_for_build(features, {"user": (32,)}, strategy=Topology.from_name("v5p-8"))
        >>> plan.per_core_batch_size, plan.global_batch_size
        (32, 128)
    """
    structure, specs = flatten_features(features)
    if per_core_batch_size is not None:
        whole_number("per_core_batch_size", per_core_batch_size, error=ShapeError)
    shapes = structure.match(input_shape, "the layer's input")
    size = resolver.per_core_batch_size(
        input_shape, features=features, expected=per_core_batch_size
    )
    for path, spec, shape in zip(structure.paths, specs, shapes, strict=True):
        check_shape(path, spec, shape)
    topology = _topology(strategy)
    if count := topology.sparsecores_per_core:
        check_divides("per_core_batch_size", size, count, f"a core's {count} SparseCores")
    return Plan(features, topology, global_batch_size=size * topology.num_cores)


def check_shape(path: str, spec: FeatureSpec, shape: Any) -> None:
    """Refuses a shape that no batch of this feature can have."""
    dims = resolver.dims_of(path, shape)
    if dims is None or len(dims) < 2:
        return
    rules.check_rank(f'feature "{path}"', dims, path)
    width = dims[1]
    may_shrink = (
        spec.truncate != "error" or spec.padding_id is not None or spec.on_invalid == "drop"
    )
    if width is not None and spec.max_length and width > spec.max_length and not may_shrink:
        raise ShapeError(
            f'feature "{path}" has shape {dims}: {width} ids a row are more than '
            f"max_length={spec.max_length}. Set max_length={width}; or set padding_id if some "
            'are padding; or set truncate="keep_first" or "keep_last".'
        )


def _topology(strategy: "tf.distribute.Strategy | Topology | None") -> Topology:
    if isinstance(strategy, Topology):
        return strategy
    # A strategy can be in scope only if TensorFlow is loaded already.
    loaded = sys.modules.get("tensorflow")
    if strategy is None and (loaded is None or not loaded.distribute.has_strategy()):
        return Topology(num_hosts=1, cores_per_host=1)
    from tpuinput.tf import topology_of

    return topology_of(strategy)
