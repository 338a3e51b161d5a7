"""Specs to and from TensorFlow's `FeatureConfig` and `TableConfig`."""

import itertools
from collections.abc import Mapping, MutableMapping
from typing import Any

import tensorflow as tf

from tpuinput._plan.plan import Plan, view_of
from tpuinput._spec import nest
from tpuinput._spec.checks import per_table
from tpuinput._spec.errors import SpecError
from tpuinput._spec.specs import FeatureSpec, TableSpec

_embedding = tf.tpu.experimental.embedding
_Settings = dict[str, dict[str, Any]]  # By the layer's keyword, and then by table name.


def to_feature_configs(plan: Plan, *, initializer: Any = None, optimizer: Any = None) -> Any:
    """Converts a plan's features to TensorFlow's `FeatureConfig`, for TensorFlow's own layers.

    Features that share a table share one `TableConfig`. A config's name is its feature's path, and
    its `output_shape` is for one replica: `[per_core_batch_size]`, or
    `[per_core_batch_size, max_length]` for a sequence.

    Args:
        plan: The plan that has the features and the batch size. It needs no limits.
        initializer: One initializer for all tables, or `{table name: initializer}` for some. A
            table with none gets TensorFlow's default.
        optimizer: One `tf.tpu.experimental.embedding` optimizer for all tables, or
            `{table name: optimizer}` for some. A table with none uses the layer's optimizer.

    Returns:
        A `FeatureConfig` for each feature, in the structure of `plan.features`. If the plan's
        `replicate_below` keeps some tables off the SparseCores, the result is a flat list of the
        other features' configs, in leaf order.

    Raises:
        SpecError: `plan` is not a `Plan`, or a dict names a table that the plan does not have.

    Example:
        >>> import tpuinput.tf
        >>> from tpuinput import FeatureSpec, Plan, TableSpec, Topology
        >>> features = {"movie": FeatureSpec(TableSpec("movies", 100, 8))}
        >>> plan = Plan(features, Topology(num_hosts=1, cores_per_host=2), global_batch_size=16)
        >>> config = tpuinput.tf.to_feature_configs(plan)["movie"]
        >>> config.table.name, config.output_shape
        ('movies', TensorShape([8]))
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


def from_feature_configs(configs: Any, *, settings: MutableMapping[str, Any] | None = None) -> Any:
    """Converts TensorFlow's `FeatureConfig` objects to feature specs.

    Configs that share a `TableConfig` share a table. Tables with no name are called `table_0`,
    `table_1` and so on. A `max_sequence_length`, or an `output_shape` of rank 2, makes a sequence
    feature. Configs hold no cleaning rules, so the specs have the default ones. For example,
    TensorFlow silently truncates a long sequence, but the spec refuses it until you set `truncate`.

    A spec holds no initializer or optimizer, because those are arguments of the layer. If a table
    has either, you must collect them with `settings`.

    Args:
        configs: A `FeatureConfig`, or any nest of them.
        settings: A dict that this call fills with the tables' `"initializer"` and `"optimizer"`,
            each as a dict by table name. Pass it on as `TPUEmbedding(features, **settings)` or
            `to_feature_configs(plan, **settings)`. A value that the dict already has applies to
            the tables that set none, so put the layer's optimizer there first. The Keras 3 layer
            takes only Keras optimizers, so for that layer replace `settings["optimizer"]`.
            As in TensorFlow's layers, the tf-keras layer uses these optimizers only on embedding
            hardware. Elsewhere, the model's optimizer updates the tables.

    Returns:
        A `FeatureSpec` for each config, in the same structure.

    Raises:
        SpecError: A table has an initializer or an optimizer, and `settings` is None. Two
            different tables have the same name. Or a config has no equivalent spec: it has a
            `quantization_config`, or an `output_shape` of rank 3 or more.

    Example:
        >>> import tensorflow as tf
        >>> import tpuinput.tf
        >>> embedding = tf.tpu.experimental.embedding
        >>> table = embedding.TableConfig(100, 8, tf.zeros_initializer(), name="movies")
        >>> configs = {"movie": embedding.FeatureConfig(table)}
        >>> settings = {"optimizer": embedding.Adagrad(0.05)}
        >>> features = tpuinput.tf.from_feature_configs(configs, settings=settings)
        >>> features["movie"].table
        TableSpec(name='movies', vocabulary_size=100, dim=8, combiner='mean')
        >>> list(settings["initializer"])
        ['movies']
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
    found: _Settings = {"initializer": {}, "optimizer": {}}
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
        for key, value in _settings_of(name, table).items():
            found[key][name] = value
        tables[id(table)] = TableSpec(name, table.vocabulary_size, table.dim, table.combiner)
    lengths = map(_sequence_length, structure.paths, leaves)
    features = structure.unflatten(
        FeatureSpec(tables[id(config.table)], max_length=length, sequence=length is not None)
        for config, length in zip(leaves, lengths, strict=True)
    )
    if settings is None:
        _refuse_to_lose(found)
    else:
        _add_settings(settings, found, list(first_user))
    return features


def _settings_of(name: str, table: tf.tpu.experimental.embedding.TableConfig) -> dict[str, Any]:
    """Returns the table's initializer and optimizer, unless they are TensorFlow's defaults."""

    def described(initializer: Any) -> tuple[type, Any]:
        return type(initializer), getattr(initializer, "get_config", dict)()

    if table.quantization_config is not None:
        raise SpecError(
            f'table "{name}" has a quantization_config, which tpuinput does not support. To train '
            "the table without quantization, set its quantization_config to None."
        )
    default = _embedding.TableConfig(table.vocabulary_size, table.dim, name=name).initializer
    is_default = described(table.initializer) == described(default)
    given = {"initializer": None if is_default else table.initializer, "optimizer": table.optimizer}
    return {key: value for key, value in given.items() if value is not None}


def _refuse_to_lose(found: _Settings) -> None:
    for key, by_table in found.items():
        for name in by_table:
            raise SpecError(
                f'table "{name}" has an {key}, which a TableSpec cannot hold. Collect the '
                "tables' settings in a dict, and pass it on: "
                'settings = {"optimizer": the_layers_optimizer}; '
                "features = from_feature_configs(configs, settings=settings); "
                "TPUEmbedding(features, **settings), or to_feature_configs(plan, **settings)."
            )


def _add_settings(settings: MutableMapping[str, Any], found: _Settings, tables: list[str]) -> None:
    """A table's setting overrides the one in `settings`, as it overrides a TensorFlow layer's."""
    if not isinstance(settings, MutableMapping):
        raise SpecError(f"settings must be a dict, which this call fills in, not {settings!r:.40}.")
    for key, by_table in found.items():
        if by_table:
            # No table gets an optimizer of None unless the caller asks, since that freezes it.
            given = settings.get(key, {})
            defaults = given if isinstance(given, Mapping) else dict.fromkeys(tables, given)
            settings[key] = {**defaults, **by_table}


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
