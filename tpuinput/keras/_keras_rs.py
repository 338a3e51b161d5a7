"""A plan as the configs of keras-rs's `DistributedEmbedding`."""

import importlib.util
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

    Use it for a model that already has that layer. For a new model, use `TPUEmbedding`, which
    applies the specs' rules itself and takes our feeds. It needs the `keras-rs` extra.

    **Input.** keras-rs applies none of a spec's rules, so clean the ids first, with
    `tpuinput.tf.clean(features, dense=True)` or `tpuinput.to_ids`. A sequence feature takes ids
    and weights of shape `[batch, max_length, 1]`. Under a TensorFlow strategy, Keras 3's `fit`
    builds a model on the mean of the replicas' batches, which turns ids into floats. So call the
    model once before `fit`, or cast the ids as `keras.layers.Embedding` does.

    **A layer that is made from these configs** follows the plan. Other keras-rs layers are not
    changed.

    | Backend | Case | Result |
    |---|---|---|
    | JAX | An integer that needs more than 32 bits | `BatchError` |
    | JAX | An id outside its table, a `padding_id`, or a row over `max_length` | `BatchError` |
    | JAX | An id with a weight of 0 | It is padding, and counts towards no limit. |
    | JAX | A batch over a limit | `CapacityError`, unless the plan has `on_overflow="drop"` |
    | JAX | The default `table_stacking`, and a plan with limits | The plan's stacks |
    | JAX | A `table_stacking` that is a list, tuple or dict | Those stacks |
    | TensorFlow | A plan with limits | Each table is unstacked, with its stack's limits. |

    Use `TPUEmbedding` if you need checks in two more cases. Inside a compiled step, such as that
    of `fit`, keras-rs looks up ids unchecked unless you pass them through its `preprocess` first.
    And a layer that Keras loads from a file has the limits and stacks, but none of the checks; to
    keep them, build the model again and call `load_weights`.

    On the JAX backend, a sequence feature on SparseCores makes this function call
    `tpuinput.jax.install`, because jax-tpu-embedding would abort on it.

    Args:
        plan: The features, the global batch size, and the stacks and limits. With no limits,
            keras-rs allows 256 ids a partition.
        optimizer: The Keras 3 optimizer that updates the tables on SparseCores, its name, or a
            dict of them by table name. None leaves keras-rs's default, `"adam"`.
        initializer: A Keras 3 initializer, its name, or a dict of them by table name. None leaves
            keras-rs's default.
        placement: `"auto"`, `"default_device"` or `"sparsecore"`, or a dict of them by table name.
            None means `"auto"`. A table under the plan's `replicate_below` always gets
            `"default_device"`.

    Returns:
        A `keras_rs.layers.FeatureConfig` for each feature, in the structure of `plan.features`.
        Features that share a table share its `TableConfig`. Shapes start with the global batch
        size, as keras-rs expects, and `output_shape` ends with the table's `dim`.

    Raises:
        SpecError: `plan` is not a `Plan`, a dict names an unknown table, or a placement is unknown.
        ImportError: keras-rs is not installed.

    Example:
        >>> import keras_rs
        >>> import numpy as np
        >>> from tpuinput import FeatureSpec, Plan, TableSpec, Topology
        >>> from tpuinput.keras import to_keras_rs_configs
        >>> features = {"history": FeatureSpec(TableSpec("movies", 100, 8), max_length=3)}
        >>> configs = to_keras_rs_configs(Plan(features, Topology(1, 1), global_batch_size=2))
        >>> configs["history"].input_shape, configs["history"].output_shape
        ((2, 3), (2, 8))
        >>> layer = keras_rs.layers.DistributedEmbedding(configs)
        >>> tuple(layer({"history": np.array([[1, 2, 3], [4, 5, 6]])})["history"].shape)
        (2, 8)
    """
    view = view_of(plan)
    try:
        import keras
        import keras_rs
    except ModuleNotFoundError as error:
        raise ImportError(
            f'to_keras_rs_configs needs {error.name}. Run pip install "tpuinput[keras-rs]".'
        ) from error

    from tpuinput.keras._keras3.keras_rs.planned import PlannedFeatureConfig

    _install_checks(keras.backend.backend())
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
        shapes = (*samples, width), (*samples, spec.table.dim)  # Of the input and the output.
        fields: Any = path, tables[spec.table.name], *shapes, plan, spec
        configs.append(PlannedFeatureConfig(*fields))
    return view.structure.unflatten(configs)


def _install_checks(backend: str) -> None:
    if backend == "tensorflow":
        from tpuinput.keras._keras3.keras_rs import on_tensorflow

        on_tensorflow.install()
    elif backend == "jax":
        from tpuinput.keras._keras3.keras_rs import on_jax

        on_jax.install()
        if importlib.util.find_spec("jax_tpu_embedding"):
            on_jax.install_for_sparsecores()
