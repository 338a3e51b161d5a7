"""Tables on SparseCores, in TensorFlow's `TPUEmbeddingV2`."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping
from inspect import signature
from typing import Any

import numpy as np
import tensorflow as tf

from tpuinput._batch.id_batch import Array
from tpuinput._plan.limits import ALIGNMENT, Limits, full_buffer_size
from tpuinput._plan.memory import replicated_tables
from tpuinput._plan.plan import Plan
from tpuinput._plan.stack import members_of, padded_rows
from tpuinput._spec.checks import round_up
from tpuinput._spec.errors import SpecError
from tpuinput._spec.specs import samples_per_row
from tpuinput._spec.topology import num_sparsecores
from tpuinput.keras._legacy import _compat
from tpuinput.keras._legacy.optimizers import TpuOptimizer, hardware_optimizers
from tpuinput.keras._legacy.settings import LegacySettings
from tpuinput.keras._legacy.tables import weights as table_weights
from tpuinput.keras._legacy.tables.stored import PARAMETERS, TableReader, load_into, place_in_stack
from tpuinput.keras._legacy.versions import recommenders_layer
from tpuinput.tf._compat import TableLayout
from tpuinput.tf._ids.feature_configs import config_of_each, to_feature_configs
from tpuinput.tf._sparsecore.blocks import BlockFormat, DequeueInput
from tpuinput.tf._sparsecore.stacks import EmbeddingConfig, with_limits

_V2 = tf.tpu.experimental.embedding.TPUEmbeddingV2


class SparseCoreTables(_compat.Layer):
    """Has the checkpoints of Recommenders' layer, which can be given no layout and no buffers.

    Args:
        plan: For the live strategy.
        settings: The outer layer's.
        form: The layout of the buffers, or None to leave the stacking to TensorFlow.
    """

    _unsaved = ("_hook",)

    def __init__(self, plan: Plan, settings: LegacySettings, form: BlockFormat | None) -> None:
        super().__init__()
        self._settings = settings
        optimizers = hardware_optimizers(settings.optimizers, keras_slots=False)
        copied = {table.name for table in replicated_tables(plan)}
        # TensorFlow's default, and an initializer that takes `shard_info`, can fill one shard.
        self._filled_on_cpu = tuple(
            name
            for name, given in settings.initializers.items()
            if given and name not in copied and "shard_info" not in signature(given).parameters
        )
        self._copies = None  # The tables that every core holds whole, as on a TPU with no hardware.
        if copied:
            each = config_of_each(plan, settings.initializers, settings.optimizers)
            self._copies = recommenders_layer()(
                [config for config in each if config.table.name in copied],
                None,
                embedding_feature=tf.tpu.experimental.HardwareFeature.EmbeddingFeature.UNSUPPORTED,
            )
        zeros = dict.fromkeys(self._filled_on_cpu, tf.zeros_initializer())
        initializers = settings.initializers | zeros
        configs = to_feature_configs(plan, initializer=initializers, optimizer=optimizers)
        if form is not None:
            layouts = _layouts(plan, form, optimizers)
            for config in tf.nest.flatten(configs):
                config.table.layout = layouts[config.table.name]
        pipelining = settings.pipeline_execution_with_tensor_core
        self._tpu_embedding = _V2(configs, None, pipelining, _config(plan, settings, form))

    def __dir__(self) -> list[str]:
        # Keras's files take every layer that this lists, and the copies are among our tables.
        return [name for name in super().__dir__() if name != "_copies"]

    @property
    def layouts(self) -> dict[str, TableLayout]:
        """Each table's place in its stack."""
        return dict(self._tpu_embedding.embedding_layouts)

    @property
    def embedding_tables(self) -> dict[str, tf.Variable]:
        """The variables by stack, and by table for the replicated ones."""
        copies = self._copies.embedding_tables if self._copies else {}
        by_name = {table.name: variable for table, variable in copies.items()}
        return by_name | dict(self._tpu_embedding.embedding_tables)

    def build(self, input_shape: Any) -> None:
        """Creates the tables."""
        self._tpu_embedding.build()
        if self._copies:
            self._copies.build(None)
        # The tables are not trainable variables. Asking for this one's gradient updates them.
        self._hook = self.add_weight("update_hook", (1,), tf.float32, tf.zeros_initializer())
        super().build(input_shape)

    def initialize(self, settings: LegacySettings) -> None:
        """Gives the tables the values that they would have on a CPU.

        TensorFlow calls an initializer once a chip, and Keras's give the same values each time.
        """

        def first_values(name: str, slot: str) -> Array | None:
            if slot != PARAMETERS or name not in self._filled_on_cpu:
                return None
            table, initializer = settings.tables[name], settings.initializers[name]
            with tf.device("CPU:0"):
                return np.asarray(initializer((table.vocabulary_size, table.dim), tf.float32))

        if self._filled_on_cpu:
            self.load(first_values)

    def load(self, read: TableReader) -> None:
        """Overwrites the tables and slots that `read` gives. One stack is in memory at a time."""
        if self._copies:
            load_into(_compat.variables_of(self._copies), read)
        for stack, layouts in self._stacks(self.layouts).items():
            for slot, variable in self._tpu_embedding.variables[stack].items():
                whole = None
                for layout in layouts:
                    if (values := read(layout.table_name, slot)) is not None:
                        if whole is None:
                            whole = _gathered(variable)
                        by_owner = whole.reshape(layout.num_sparse_cores, -1, whole.shape[1])
                        by_owner[place_in_stack(layout, len(values))] = values
                if whole is not None:
                    parts = np.split(whole, len(variable.values))
                    for part, values in zip(variable.values, parts, strict=True):
                        with tf.device(part.device):
                            part.assign(values)

    def by_id(self, tables: Collection[str], *, slots: bool) -> Iterator[tuple[str, str, Array]]:
        """Yields these tables' names, slots and values. One stack is in memory at a time.

        Args:
            tables: Their names. Replicated tables are left out.
            slots: Whether to give the optimizer's state, and not the parameters.
        """
        for stack, layouts in self._stacks(tables).items():
            for slot, variable in self._tpu_embedding.variables[stack].items():
                if slots == (slot != PARAMETERS):
                    whole = _gathered(variable)
                    for layout in layouts:
                        by_owner = whole.reshape(layout.num_sparse_cores, -1, whole.shape[1])
                        yield layout.table_name, slot, by_owner[place_in_stack(layout)]

    def save_own_variables(self, store: Any) -> None:
        """Writes the tables as Recommenders' layer does on a CPU: by id, and numbered in order."""
        keys, variables = table_weights.keys_of(self._settings.tables), self.embedding_tables
        for name in keys.keys() - self.layouts.keys():
            store[keys[name]] = variables[name].numpy()
        for name, _, values in self.by_id(keys, slots=False):
            store[keys[name]] = values

    def load_own_variables(self, store: Any) -> None:
        """Reads what `save_own_variables` wrote, here or on any other device."""
        self.load(table_weights.reader_of_tables(store, self._settings.tables))

    def _stacks(self, tables: Collection[str]) -> dict[str, list[TableLayout]]:
        by_stack: dict[str, list[TableLayout]] = {}
        for name, layout in self.layouts.items():
            if name in tables:
                by_stack.setdefault(layout.stacked_table_name, []).append(layout)
        return by_stack

    def from_blocks(self, form: BlockFormat, blocks: tf.Tensor) -> list[tf.Tensor]:
        """Returns each feature's vectors, from this core's block."""
        # On the host, ahead of the program: only the part of each buffer that is used is sent.
        on_host = tf.compat.v1.tpu.outside_compilation
        return self._with_update(
            lambda: self._tpu_embedding.dequeue(on_host(form.for_dequeue, blocks))
        )

    def from_ids(self, ids: Any, weights: Any) -> list[tf.Tensor]:
        """Returns each feature's vectors, from ids that TensorFlow's own kernels pack."""
        return self._with_update(lambda: self._tpu_embedding(ids, weights))

    def _with_update(self, look_up: Callable[[], tuple[Any, DequeueInput]]) -> list[tf.Tensor]:
        def forward(hook: tf.Tensor) -> tuple[list[tf.Tensor], Callable[..., tf.Tensor]]:
            vectors, buffers = look_up()

            def backward(*gradients: tf.Tensor | tf.IndexedSlices | None) -> tf.Tensor:
                dense = [None if one is None else tf.convert_to_tensor(one) for one in gradients]
                nest = tf.nest.pack_sequence_as(vectors, dense)
                self._tpu_embedding.apply_gradients(nest, buffers)
                return tf.zeros_like(hook)

            return tf.nest.flatten(vectors), backward

        return list(tf.custom_gradient(forward)(self._hook))


def _gathered(stack: tf.Variable) -> Array:
    return np.concatenate([part.numpy() for part in stack.values])


def _layouts(
    plan: Plan, form: BlockFormat, optimizers: Mapping[str, TpuOptimizer]
) -> dict[str, TableLayout]:
    topology, layouts = plan.topology, {}
    shards = num_sparsecores(topology)
    for stack in form.stacks:
        for member in members_of(stack):
            table, first = member.spec.table, stack.tables[0].name
            if optimizers[table.name] != optimizers[first]:
                raise SpecError(
                    f'stack "{stack.name}": tables "{first}" and "{table.name}" have different '
                    "optimizers, and a stack has one. Put them in different stacks."
                )
            layouts[table.name] = TableLayout(
                table_name=table.name,
                stacked_table_name=stack.name,
                num_sparse_cores=shards,
                num_partitions=topology.num_cores,
                total_rows_per_sparse_core_shard=stack.padded_vocabulary_size // shards,
                unsharded_shape=[table.vocabulary_size, table.dim],
                unsharded_padded_shape=[padded_rows(table, topology), stack.padded_dim],
                sparse_core_shard_row_offset=member.row_offset,
                sparse_core_shard_rotation=member.rotation,
            )
    return layouts


def _config(plan: Plan, settings: LegacySettings, form: BlockFormat | None) -> EmbeddingConfig:
    config = settings.sparse_core_embedding_config or EmbeddingConfig()
    if limits := form.limits if form else settings.limits:
        # With layouts, TensorFlow stacks nothing itself.
        config = with_limits(config, limits, unstacked=form is None)
    room = max(config.max_ids_per_chip_per_sample, _ids_a_sample(plan, limits, config))
    return dataclasses.replace(config, max_ids_per_chip_per_sample=room)


def _ids_a_sample(plan: Plan, limits: Mapping[str, Limits], config: EmbeddingConfig) -> int:
    """Returns a size for `enqueue`'s buffers, in its unit, that holds all the limits allow."""
    default = _V2.DEFAULT_MAX_IDS_PER_TABLE
    most, largest = 0, max((config.max_ids_per_table or {}).values(), default=default)
    for name, stack in plan.stacks.items():
        limit = limits.get(name) or Limits(max(largest, default), 1)
        full = full_buffer_size(limit.max_ids_per_partition, plan.topology, "sliced")
        size = limit.buffer_size_per_core or full
        specs = [member.spec for member in members_of(stack)]
        if all(spec.max_length for spec in specs):
            ids = plan.per_core_batch_size * sum(spec.max_length or 0 for spec in specs)
            size = min(size, ids + full_buffer_size(1, plan.topology, "sliced"))  # With the gaps.
        samples = sum(map(samples_per_row, specs))
        most = max(most, -(-size // (samples * plan.per_core_batch_size)))
    return round_up(most, ALIGNMENT)
