"""Specs to and from TensorFlow's `FeatureConfig` and `TableConfig`."""

import itertools
import warnings
from typing import Any

import tensorflow as tf

from tpuinput._plan.plan import Plan, view_of
from tpuinput._spec import nest
from tpuinput._spec.checks import per_table
from tpuinput._spec.errors import SpecError
from tpuinput._spec.specs import FeatureSpec, TableSpec

_embedding = tf.tpu.experimental.embedding


def to_feature_configs(plan: Plan, *, initializer: Any = None, optimizer: Any = None) -> Any:
    """Returns a `FeatureConfig` for each feature, in the structure of `plan.features`.

    Features that share a table share one `TableConfig`. A config's name is its feature's path, and
    its `output_shape` is for one replica: `[per_core_batch_size]`, or
    `[per_core_batch_size, max_length]` for a sequence. If `replicate_below` keeps tables off the
    SparseCores, the result is a list of the other features' configs, in leaf order.

    Args:
        plan: The plan.
        initializer: The initializer of all tables, or `{table name: initializer}` for some.
        optimizer: The `tf.tpu.experimental.embedding` optimizer of all tables, or
            `{table name: optimizer}` for some. A table with none takes the layer's.
    """
    configs, view = config_of_each(plan, initializer, optimizer), view_of(plan)
    if not view.replicated:
        return view.structure.unflatten(configs)
    replicated = {feature.leaf for feature in view.replicated}
    return [config for leaf, config in enumerate(configs) if leaf not in replicated]


def config_of_each(
    plan: Plan, initializer: Any, optimizer: Any
) -> list[tf.tpu.experimental.embedding.FeatureConfig]:
    """Returns the configs of all features, replicated or not, in leaf order."""
    view = view_of(plan)
    initializers = per_table("initializer", initializer, view.tables)
    optimizers = per_table("optimizer", optimizer, view.tables)
    configs = {
        name: _embedding.TableConfig(
            vocabulary_size=table.vocabulary_size,
            dim=table.dim,
            initializer=initializers.get(name),
            optimizer=optimizers.get(name),
            combiner=table.combiner,
            name=name,
        )
        for name, table in view.tables.items()
    }
    return [
        _embedding.FeatureConfig(
            configs[spec.table.name],
            max_sequence_length=spec.max_length if spec.sequence else 0,
            output_shape=[plan.per_core_batch_size, *([spec.max_length] if spec.sequence else [])],
            name=path,
        )
        for path, spec in zip(view.paths, view.specs, strict=True)
    ]


def from_feature_configs(configs: Any) -> Any:
    """Returns a `FeatureSpec` for each `FeatureConfig` of a nest, in the same structure.

    Configs that share a `TableConfig` share a table. A table with no name is called `table_0`,
    `table_1` and so on. A `max_sequence_length`, or an `output_shape` of rank 2, makes a sequence.
    TensorFlow silently cuts a longer row short; the spec refuses it until you set `truncate`.
    Initializers, optimizers and the batch size are no part of a spec. The first two get a warning.

    Raises:
        SpecError: Two tables have one name, or a config has no equivalent spec.
    """
    structure, leaves = nest.flatten(configs)
    if not leaves:
        raise SpecError("There are no configs. Pass a FeatureConfig, or a dict or list of them.")
    for path, config in zip(structure.paths, leaves, strict=True):
        if not isinstance(config, _embedding.FeatureConfig):
            raise SpecError(f'"{path}" must be a FeatureConfig, not {type(config).__name__}.')
    taken = {config.table.name for config in leaves}
    spare_names = (f"table_{n}" for n in itertools.count() if f"table_{n}" not in taken)
    tables: dict[int, TableSpec] = {}  # By identity, which is how TensorFlow tells tables apart.
    first_user: dict[str, str] = {}
    for path, config in zip(structure.paths, leaves, strict=True):
        table = config.table
        if id(table) in tables:
            continue
        name = table.name or next(spare_names)
        if name in first_user:
            raise SpecError(
                f'features "{first_user[name]}" and "{path}" use different TableConfigs that are '
                f'both named "{name}". Share one, or rename one.'
            )
        first_user[name] = path
        _warn_of_lost_settings(name, table)
        tables[id(table)] = TableSpec(name, table.vocabulary_size, table.dim, table.combiner)
    lengths = map(_sequence_length, structure.paths, leaves)
    return structure.unflatten(
        FeatureSpec(tables[id(config.table)], max_length=length, sequence=length is not None)
        for config, length in zip(leaves, lengths, strict=True)
    )


def _warn_of_lost_settings(name: str, table: tf.tpu.experimental.embedding.TableConfig) -> None:
    def described(initializer: Any) -> tuple[type, Any]:
        return type(initializer), getattr(initializer, "get_config", dict)()

    default = _embedding.TableConfig(table.vocabulary_size, table.dim, name=name).initializer
    lost = ["initializer"] * (described(table.initializer) != described(default))
    if lost := lost + ["optimizer"] * (table.optimizer is not None):
        keywords = " and ".join(f'{key}={{"{name}": ...}}' for key in lost)
        warnings.warn(
            f'table "{name}": a spec holds no {" or ".join(lost)}. To keep what the table had, '
            f"give TPUEmbedding or to_feature_configs {keywords}.",
            stacklevel=3,
        )


def _sequence_length(path: str, config: tf.tpu.experimental.embedding.FeatureConfig) -> int | None:
    shape = config.output_shape
    if not shape.rank:  # Where there is an output_shape, TensorFlow ignores max_sequence_length.
        return config.max_sequence_length or None
    if shape.rank > 2 or None in shape[1:].as_list():
        raise SpecError(
            f'feature "{path}" has output_shape {shape}, but a spec gives [batch] or '
            "[batch, max_length]. Flatten the inner dimensions, and reshape the result."
        )
    return int(shape[1]) if shape.rank == 2 else None
