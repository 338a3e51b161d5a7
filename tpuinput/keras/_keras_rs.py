"""A plan as the configs of keras-rs's `DistributedEmbedding`."""

import warnings
from collections.abc import Mapping
from typing import Any

from tpuinput._plan.plan import Plan, view_of
from tpuinput._plan.stack import members_of
from tpuinput._spec.checks import one_of, per_table

_PLACEMENTS = ("auto", "default_device", "sparsecore")


def to_keras_rs_configs(
    plan: Plan,
    *,
    optimizer: Any = None,
    initializer: Any = None,
    placement: str | Mapping[str, str] | None = None,
) -> Any:
    """Returns the feature configs for `keras_rs.layers.DistributedEmbedding`.

    Shapes are in keras-rs's unit: the global batch size first, and `dim` last in `output_shape`.
    A sequence feature takes ids and weights of shape `[batch, max_length, 1]`. That layer does not
    clean ids, so feed it from `tpuinput.tf.clean(features, dense=True)`.

    On the JAX backend, a sequence on SparseCores makes this call `tpuinput.jax.install`, without
    which jax-tpu-embedding aborts on it.

    Each keyword takes one value, or a dict of them by table name. None leaves keras-rs's default.

    Args:
        plan: The plan. Each table gets its stack's limits, where the plan has them. They hold for
            the plan's stacking, so give the layer
            `table_stacking=[[t.name for t in s.tables] for s in plan.stacks.values()]`; it ignores
            a dict or a tuple. Only its JAX backend uses them; on TensorFlow there is a warning.
        optimizer: The Keras 3 optimizer, or its name, that updates a table on SparseCores.
        initializer: A Keras 3 initializer, or its name.
        placement: `"auto"`, `"default_device"` or `"sparsecore"`. A table under the plan's
            `replicate_below` always gets `"default_device"`.

    Returns:
        A `keras_rs.layers.FeatureConfig` for each feature, in the structure of `plan.features`.
        Features that share a table share its `TableConfig`.
    """
    view = view_of(plan)
    try:
        import keras
        import keras_rs
    except ModuleNotFoundError as error:
        raise ImportError(
            f'to_keras_rs_configs needs {error.name}. Run pip install "tpuinput[keras-rs]".'
        ) from error

    if plan.limits and keras.backend.backend() == "tensorflow":
        warnings.warn(
            "On the TensorFlow backend keras-rs ignores the plan's limits, and allows 256 ids a "
            "partition. To use them, take the JAX backend, or tpuinput.keras.TPUEmbedding.",
            stacklevel=2,
        )
    stacked = (member.spec for stack in plan.stacks.values() for member in members_of(stack))
    packs = plan.topology.sparsecores_per_core and placement != "default_device"
    if packs and keras.backend.backend() == "jax" and any(spec.sequence for spec in stacked):
        from tpuinput.jax import install

        install()
    given = {"optimizer": optimizer, "initializer": initializer, "placement": placement}
    settings = {key: per_table(key, value, view.tables) for key, value in given.items()}
    stack_of = {table.name: name for name, stack in plan.stacks.items() for table in stack.tables}
    tables = {}
    for name, table in view.tables.items():
        options = {key: each[name] for key, each in settings.items() if each[name] is not None}
        one_of("placement", options.get("placement", "auto"), _PLACEMENTS)
        if name not in stack_of:
            options["placement"] = "default_device"
        elif limits := plan.limits.get(stack_of[name]):
            options["max_ids_per_partition"] = limits.max_ids_per_partition
            options["max_unique_ids_per_partition"] = limits.max_unique_ids_per_partition
        tables[name] = keras_rs.layers.TableConfig(
            name, table.vocabulary_size, table.dim, combiner=table.combiner, **options
        )

    configs = []
    for path, spec in zip(view.paths, view.specs, strict=True):
        samples = [plan.global_batch_size, *([spec.max_length] if spec.sequence else [])]
        width = 1 if spec.sequence else spec.max_length
        shapes = {"input_shape": (*samples, width), "output_shape": (*samples, spec.table.dim)}
        configs.append(keras_rs.layers.FeatureConfig(path, tables[spec.table.name], **shapes))
    return view.structure.unflatten(configs)
