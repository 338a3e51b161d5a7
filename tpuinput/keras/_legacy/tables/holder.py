"""The part of the layer that finds the batch size, and creates, saves and loads the tables."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras

from tpuinput._plan.plan import Plan
from tpuinput._spec import resolver
from tpuinput._spec.checks import quoted, round_up
from tpuinput._spec.errors import SpecError
from tpuinput._storage.documents import check_version
from tpuinput.keras._hook import plan_for_build
from tpuinput.keras._legacy._compat import (
    Layer,
    set_optimizers,
    variables_of,
)
from tpuinput.keras._legacy.optimizers import hardware_optimizers, new_to_recommenders
from tpuinput.keras._legacy.settings import LegacySettings
from tpuinput.keras._legacy.tables import weights as table_weights
from tpuinput.keras._legacy.tables.sparsecores import SparseCoreTables
from tpuinput.keras._legacy.tables.stored import (
    HOLDER,
    StoredTables,
    layers_with,
    load_into,
    only_layer,
    open_for_resharding,
)
from tpuinput.keras._legacy.versions import recommenders_layer
from tpuinput.keras._shared.settings import NotBuiltError
from tpuinput.tf._ids.feature_configs import to_feature_configs
from tpuinput.tf._sparsecore import planned
from tpuinput.tf._strategy import is_tpu, topology_of

Hardware = tf.tpu.experimental.HardwareFeature.EmbeddingFeature
# 1 has no number. 2 adds the batch size and the SparseCores' tables and slots; 3 the tables' names.
WEIGHTS_VERSION = 3
_VERSION = "format_version"
_SIZE = "per_core_batch_size"


class TableHolder(Layer):
    """The base class of `TPUEmbedding`, which adds the lookups."""

    def __init__(self, settings: LegacySettings, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._settings = settings
        self._strategy = tf.distribute.get_strategy() if tf.distribute.has_strategy() else None
        self._plan: Plan | None = None  # For the live strategy.
        self._restored_from: str | None = None  # A checkpoint that came before the tables.
        self._hardware: Any = None  # Off a TPU.
        self._views = table_weights.Views()
        self._is_loaded = False  # Whether it is from a config or a file.
        self._size_is_open = False  # Whether the next step of training may choose the batch size.

    @property
    def plan(self) -> Plan:
        """The plan that the layer was given, or else the one that `build` found.

        Raises:
            SpecError: The layer was given no plan, and is not built.

        Example:
            >>> from tpuinput import FeatureSpec, TableSpec
            >>> from tpuinput.keras import TPUEmbedding
            >>> layer = TPUEmbedding(FeatureSpec(TableSpec("user", 3, 2)), None, initializer="ones")
            >>> layer.build((4,))
            >>> layer.plan.per_core_batch_size
            4
        """
        return self._settings.plan or self._built_plan()

    def _built_plan(self) -> Plan:
        if self._plan is None:
            raise NotBuiltError(f'Layer "{self.name}" is not built yet. Call it, or call build.')
        return self._plan

    @property
    def embedding_tables(self) -> dict[str, tf.Variable]:
        """The tables' variables by name. On SparseCores each stack is one, padded and sharded.

        Raises:
            SpecError: The layer is not built.

        Example:
            >>> from tpuinput import FeatureSpec, TableSpec
            >>> from tpuinput.keras import TPUEmbedding
            >>> layer = TPUEmbedding(FeatureSpec(TableSpec("user", 3, 2)), None, initializer="ones")
            >>> layer.build((4,))
            >>> layer.embedding_tables["user"].shape.as_list()
            [3, 2]
        """
        self._built_plan()
        tables = self._embedding.embedding_tables
        return {getattr(table, "name", table): variable for table, variable in tables.items()}

    @property
    def non_trainable_weights(self) -> list[tf.Variable]:
        """Includes the tables that embedding hardware holds and updates, by id."""
        return [*super().non_trainable_weights, *self._views.of_tables]

    @property
    def _in_hardware(self) -> bool:
        return self._hardware in (Hardware.V1, Hardware.V2)

    def build(self, input_shape: Any) -> None:
        """Checks the shapes, finds the plan, and creates the tables. The first call does it too.

        Args:
            input_shape: One core's shape of each feature, in the structure of the features.
        """
        with self._scope():
            rows = self._known_size()
            plan = plan_for_build(self._settings.features, input_shape, per_core_batch_size=rows)
            self._size_is_open = False
            if self._plan is not None:
                size = plan.per_core_batch_size * self._plan.topology.num_cores
                self._plan = dataclasses.replace(self._plan, global_batch_size=size)
                return
            if is_tpu(strategy := tf.distribute.get_strategy()):
                self._hardware = strategy.extended.tpu_hardware_feature.embedding_feature
            plan = dataclasses.replace(plan, limits=self._settings.limits)
            with _in_float32():
                self._create_tables(plan)
        self._plan = plan
        super().build(input_shape)

    def get_build_config(self) -> dict[str, Any] | None:
        """Returns the batch size, which is all that `build` learns."""
        return None if self._plan is None else {_SIZE: self._plan.per_core_batch_size}

    def build_from_config(self, config: Mapping[str, Any]) -> None:
        """Creates the tables of a saved layer, which may now get another batch size."""
        if _SIZE in config:
            self._build_for_any_size(config[_SIZE])
        else:  # Keras's own config, of shapes.
            super().build_from_config(config)

    def _build_for_any_size(self, rows: int | None) -> None:
        """Builds with no step of training in sight. `rows` is a guess at the batch size."""
        with self._scope():
            known = self._known_size()
            least = topology_of(tf.distribute.get_strategy()).sparsecores_per_core or 1
        structure, size = self._settings.structure, known or round_up(rows or 1, least)
        self.build(structure.unflatten(tf.TensorShape([size, None]) for _ in structure.paths))
        self._size_is_open = known is None and not self._in_hardware

    def _known_size(self) -> int | None:
        """Returns the rows of one replica, if the arguments or an earlier step fix them."""
        settings = self._settings
        rows = (settings if self._size_is_open else self._plan or settings).per_core_batch_size
        if settings.plan is None:
            return rows
        cores = planned.cores_per_replica(settings.plan, tf.distribute.get_strategy())
        shape = (cores * settings.plan.per_core_batch_size,)
        return resolver.per_core_batch_size({"the plan": shape}, expected=rows)

    @contextlib.contextmanager
    def _scope(self) -> Iterator[None]:
        strategy = None if tf.distribute.has_strategy() else self._strategy
        with tf.init_scope(), strategy.scope() if strategy else contextlib.nullcontext():
            yield

    def _create_tables(self, plan: Plan) -> None:
        settings, shapes = self._settings, None
        if self._hardware is not None and settings.plan is None and not self._is_loaded:
            settings.check_rules_for_tpu()
        if self._hardware == Hardware.V2:
            form = planned.format_of(settings.plan, 1, settings.cleaned) if settings.plan else None
            embedding = SparseCoreTables(settings.plan or plan, settings, form)
        else:
            optimizers = settings.optimizers
            if self._hardware == Hardware.V1:
                optimizers = hardware_optimizers(optimizers, keras_slots=True)
            late = new_to_recommenders(optimizers)
            sgd = tf.tpu.experimental.embedding.SGD
            stand_ins = {name: sgd(optimizer.learning_rate) for name, optimizer in late.items()}
            configs = to_feature_configs(
                plan, initializer=settings.initializers, optimizer=optimizers | stand_ins
            )
            shapes = [config.output_shape + [1] for config in tf.nest.flatten(configs)]  # noqa: RUF005
            pipelining = settings.pipeline_execution_with_tensor_core
            embedding = recommenders_layer()(configs, None, pipelining)
            set_optimizers(embedding, late)
        stored = self._restored_from and self._open_for_resharding(self._restored_from, embedding)
        if stored:
            self._forget_restore_of(HOLDER)
        # Set before it is built, so that a checkpoint restored earlier gives the first values.
        self._embedding = embedding
        with tf.variable_creator_scope(_keep_strings_local):
            embedding.build(shapes)
        if self._hardware == Hardware.V2 and (stored or not self._restored_from):
            embedding.initialize(settings)
        if stored:
            self._load(stored, self._settings.tables)
        if self._hardware == Hardware.V2:
            self._views = table_weights.Views.on_sparsecores(embedding, settings.tables)
        elif self._hardware == Hardware.V1:
            self._views = table_weights.Views.in_older_engine(settings.tables)

    def warm_start(self, checkpoint: str, *, new_tables: Collection[str] = ()) -> None:
        """Loads the tables and their optimizer's state from a checkpoint, by the tables' names.

        A table may have grown since it was saved. Its first rows are then loaded, and the other
        rows keep their values. Grow a table only if each old id keeps its meaning, as with an
        extended vocabulary: a larger hashed table gives every value another id.

        Args:
            checkpoint: The path that `tf.train.Checkpoint.save` or `write` returned.
            new_tables: The names of tables that are not to be loaded, and keep their values.

        Raises:
            SpecError: The layer is not built. Or the checkpoint lacks a table that is not in
                `new_tables`, or has one with more rows or another `dim`.

        Example:
            >>> import tensorflow as tf
            >>> from tpuinput import FeatureSpec, TableSpec
            >>> from tpuinput.keras import TPUEmbedding
            >>> old = TPUEmbedding(FeatureSpec(TableSpec("t", 2, 1)), None, initializer="ones")
            >>> new = TPUEmbedding(FeatureSpec(TableSpec("t", 3, 1)), None, initializer="zeros")
            >>> old.build((4,))
            >>> new.build((4,))
            >>> new.warm_start(tf.train.Checkpoint(layer=old).write("old"))
            >>> new.embedding_tables["t"].numpy().tolist()
            [[1.0], [1.0], [0.0]]
        """
        self._built_plan()
        path, tables = os.fspath(checkpoint), self._settings.tables
        if isinstance(new_tables, str) or not set(new_tables) < tables.keys():
            raise SpecError(
                f"new_tables must list some, but not all, of the layer's tables: {quoted(tables)}. "
                f"It is {new_tables!r}."
            )
        old = {name: table for name, table in tables.items() if name not in new_tables}
        self._load(only_layer(path, layers_with(path, old)), old, grown=True)

    def save_own_variables(self, store: Any) -> None:
        """Writes the batch size and the SparseCores' slots. The inner layer writes the tables."""
        if self._hardware == Hardware.V1:
            raise table_weights.older_engine_error()
        super().save_own_variables(store)
        store[_VERSION] = WEIGHTS_VERSION
        table_weights.write_names(store, self._settings.tables)
        if self._plan is not None:
            store[_SIZE] = self._plan.per_core_batch_size
        if self._hardware == Hardware.V2:
            table_weights.write_slots(store, self._embedding, self._settings.tables)

    def load_own_variables(self, store: Any) -> None:
        """Reads what `save_own_variables` wrote. A layer that is not built yet builds itself."""
        if _VERSION in store.keys():  # noqa: SIM118
            check_version(
                "Keras layer's weights", int(np.asarray(store[_VERSION])), WEIGHTS_VERSION
            )
        table_weights.check_names(store, self._settings.tables)
        if self._plan is None and _SIZE in store.keys():  # noqa: SIM118
            self._is_loaded = True
            self._build_for_any_size(int(np.asarray(store[_SIZE])))
        if self._hardware == Hardware.V1:
            raise table_weights.older_engine_error()
        if self._hardware == Hardware.V2:
            self._embedding.load(table_weights.reader_of_slots(store, self._settings.tables))
        numbered = filter(str.isdigit, store.keys())  # The weights that a subclass added.
        super().load_own_variables({key: store[key] for key in numbered})

    def _before_restore(self, path: str) -> str | None:
        if self._plan is None:
            layers_with(path, self._settings.tables)  # Fails now, and not at the first call.
            self._restored_from = path
            return None
        stored = self._open_for_resharding(path, self._embedding)
        if stored is None:
            return None
        with tf.init_scope():
            self._load(stored, self._settings.tables)
        return HOLDER

    def _open_for_resharding(
        self, path: str, embedding: tf_keras.layers.Layer
    ) -> StoredTables | None:
        layouts = embedding.layouts if self._hardware == Hardware.V2 else {}
        return open_for_resharding(path, self._settings.tables, layouts)

    def _load(
        self, stored: StoredTables, tables: table_weights.Tables, *, grown: bool = False
    ) -> None:
        if self._hardware == Hardware.V1:
            raise SpecError(
                "This TPU's older embedding engine can restore only a checkpoint of this layer "
                "that SparseCores did not write. Load it on a CPU, and save it again there."
            )
        read = stored.reader_for(tables, grown=grown)
        if self._hardware == Hardware.V2:
            self._embedding.load(read)
        else:
            load_into(variables_of(self._embedding), read)


@contextlib.contextmanager
def _in_float32() -> Iterator[None]:
    """Recommenders' layer takes no dtype, and under a mixed policy would round the ids' weights."""
    policy = tf_keras.mixed_precision.global_policy()
    if policy.name == "float32":  # Setting it would keep it from following `floatx`.
        yield
        return
    tf_keras.mixed_precision.set_global_policy("float32")
    try:
        yield
    finally:
        tf_keras.mixed_precision.set_global_policy(policy)


def _keep_strings_local(create: Callable[..., tf.Variable], **kwargs: Any) -> tf.Variable:
    """Creates variables, but a string outside the strategy.

    TensorFlow makes a string variable beside the tables. The multi-worker strategy would try to
    broadcast it, and has no collective for strings.
    """
    shared = isinstance(tf.distribute.get_strategy(), tf.distribute.MultiWorkerMirroredStrategy)
    if kwargs.get("dtype") != tf.string or not shared:
        return create(**kwargs)
    with ThreadPoolExecutor(1) as outside:  # A strategy's scope belongs to its thread.
        return outside.submit(tf.Variable, kwargs["initial_value"], trainable=False).result()
