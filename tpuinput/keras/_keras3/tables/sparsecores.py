"""Tables on SparseCores, as variables of Keras's JAX backend."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax_tpu_embedding.sparsecore.utils import utils

from tpuinput._batch.id_batch import Array
from tpuinput._plan.plan import Plan
from tpuinput._plan.stack import Stack, padded_rows
from tpuinput._spec.errors import SpecError
from tpuinput._spec.topology import Topology, num_sparsecores
from tpuinput.jax._checkpoint.layout import TableLayout
from tpuinput.jax._meshes import check_devices
from tpuinput.keras._keras3 import _compat
from tpuinput.keras._keras3.buffers import check_shapes
from tpuinput.keras._keras3.tables.updates import (
    STEP_DIGIT,
    TableUpdates,
    first_slots,
    without_gradient,
)
from tpuinput.keras._keras3.tables.variables import TABLE, initializer_of, variable_name
from tpuinput.keras._shared.settings import Settings

_CHUNK_VALUES = 2**24  # Of a table, on every device at once while it is read.


def sparsecore_mesh() -> Mesh | None:
    """Returns the mesh of Keras's distribution, or of all devices, if they have SparseCores."""
    distribution = keras.distribution.distribution()
    whole = Mesh(np.array(jax.devices()), ("cores",))
    mesh = distribution.device_mesh.backend_mesh if distribution else whole
    devices = list(mesh.devices.flat)
    if devices[0].device_kind not in utils.NUM_SC_PER_DEVICE_MAP:
        return None
    advice = "Give Keras's DeviceMesh devices=jax.devices(), or use DataParallel()."
    check_devices("Keras's distribution", devices, advice=advice)
    if not distribution and jax.process_count() > 1:
        raise SpecError(
            "The job has several processes, and Keras has no distribution. Before you create the "
            "model, call keras.distribution.set_distribution(keras.distribution.DataParallel())."
        )
    return mesh


class _ShardedVariable(_compat.PlacedVariable):
    """Every process gets all of its values, as `get_weights` needs."""

    @property
    def value(self) -> jax.Array:
        """Another gradient than the lookup's would be added to the stack's new values."""
        return without_gradient(self.for_lookup)

    @property
    def for_lookup(self) -> jax.Array:
        return super().value

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        value = self.value
        if not value.is_fully_addressable:
            value = multihost_utils.process_allgather(value, tiled=True)
        return np.array(value, dtype)


class _StepCount(_compat.PlacedVariable):
    """Stops an optimizer that would overwrite the stacks with a gradient of zeros."""

    updates: TableUpdates

    def assign(self, value: Any) -> Any:
        if _compat.in_stateless_scope():
            self.updates.check_has_updated()
        return super().assign(value)


class StackedTables:
    """The stacks of a plan, laid out for the devices that there are, whatever slice it was for.

    Attributes:
        places: Each stacked table's position in its stack.
        arrays: `{stack: {"table" or a slot's name: variable}}`.
        variables: All of them, for the layer to track.
    """

    def __init__(self, settings: Settings, mesh: Mesh) -> None:
        assert settings.plan
        per_core = utils.num_sparsecores_per_device(mesh.devices.item(0))
        self._plan = _for_slice(settings.plan, Topology(1, mesh.size, per_core))
        self._layout = TableLayout.of(self._plan)
        stacked = len(self._layout.stacks)
        self.places = {k: at for k, at in self._layout.places.items() if at.array < stacked}
        self._settings = settings
        self._format = utils.embedding_table_format(mesh, PartitionSpec(mesh.axis_names, None))
        self._by_rows = NamedSharding(mesh, PartitionSpec(mesh.axis_names, None))
        self._whole = NamedSharding(mesh, PartitionSpec())
        self._updates = TableUpdates(mesh, self._optimizers)
        self.arrays = {
            name: self._variables_of(s, settings) for name, s in self._plan.stacks.items()
        }
        everywhere = functools.partial(_placed, self._whole, self._whole)
        options: dict[str, Any] = {"dtype": "float32", "autocast": False}
        self._steps = _StepCount(everywhere, "zeros", (2,), name="steps", **options)
        self._steps.updates = self._updates
        self._rates = _compat.PlacedVariable(
            everywhere, self._current_rates, (stacked,), trainable=False, name="rates", **options
        )
        trained = [self._steps, *(v for parts in self.arrays.values() for v in parts.values())]
        for variable in trained:
            variable.overwrite_with_gradient = True
        self.variables = [*trained, self._rates]

    def look_up(self, plan: Plan, packed: Mapping[str, Any]) -> dict[str, jax.Array]:
        """Returns each packed feature's vectors by path. Their gradient updates the tables."""
        if plan.topology != self._plan.topology:
            raise SpecError(
                f"The batch was packed for {plan.topology}, and the devices are "
                f"{self._plan.topology}. Make the feed's plan for this slice, and fit its limits."
            )
        check_shapes(plan, packed["stacks"], plan.topology.num_cores)
        arrays = {
            name: [v.for_lookup for v in parts.values()] for name, parts in self.arrays.items()
        }
        return self._updates.look_up(plan, packed, arrays, self._steps.value, self._rates.value)

    def take(self, name: str, ids: jax.Array) -> jax.Array:
        """Returns a table's rows with a gather, which cannot train it."""
        array, place = self._variable(name, TABLE), self.places[name]
        rows = array.for_lookup[place.rows_of(ids, array.shape[0])][..., : place.dim]
        self._updates.note_gather(self._steps.value)
        return jax.lax.stop_gradient(rows)

    def slots_of(self, name: str) -> list[str]:
        """Returns the names of the optimizer's slots for a table."""
        if name not in self.places:
            return []
        return [part for part in self.arrays[self._stack_of(name)] if part != TABLE]

    def read(self, name: str, part: str) -> Array:
        """Returns a table, or a slot of it, in the order of its ids. All processes must call it."""
        array, place = self._variable(name, part).value, self.places[name]
        result = np.empty((place.size, place.dim), np.float32)
        count = min(place.size, max(_CHUNK_VALUES // place.dim, 1))
        take = jax.jit(_rows, out_shardings=self._whole)
        for start in range(0, place.size, count):
            ids = np.arange(start, start + count).clip(max=place.size - 1)
            result[ids] = np.asarray(take(array, place.rows_of(ids, len(array))))[:, : place.dim]
        return result

    def write(self, values_of: Callable[[str, str], Array | None]) -> None:
        """Overwrites what `values_of(table, part)` gives. One stack is in memory at a time."""
        for stack in self._plan.stacks.values():
            for part, variable in self.arrays[stack.name].items():
                given = {table.name: values_of(table.name, part) for table in stack.tables}
                if tables := {name: one for name, one in given.items() if one is not None}:
                    variable.assign(self._with_tables(variable.value, tables))

    @property
    def steps(self) -> int:
        """The updates so far."""
        high, low = map(int, self._steps.numpy())
        return high * STEP_DIGIT + low

    def restart(self, steps: int) -> None:
        """Sets the count of updates, and gives the slots their first values."""
        self._steps.assign(np.array(divmod(steps, STEP_DIGIT), np.float32))
        for name, optimizer in self._optimizers().items():
            for slot, value in first_slots(optimizer).items():
                variable = self.arrays[name][slot]
                variable.assign(self._filled(value, variable.shape))

    def update_rates(self) -> None:
        """Applies the learning rates that a callback has set."""
        self._rates.assign(self._current_rates())

    def _current_rates(self, *_: Any, **__: Any) -> Array:
        rates = (one.learning_rate if one else 0.0 for one in self._optimizers().values())
        with jax.ensure_compile_time_eval():
            return np.array([np.asarray(rate) for rate in rates], np.float32)

    def _optimizers(self) -> dict[str, Any]:
        """Returns each stack's, which `follow_model` may have replaced."""
        by_table = self._settings.optimizers
        return {name: by_table[stack.tables[0].name] for name, stack in self._plan.stacks.items()}

    def _stack_of(self, name: str) -> str:
        return self._layout.stacks[self.places[name].array]

    def _variable(self, name: str, part: str) -> keras.Variable:
        return self.arrays[self._stack_of(name)][part]

    def _variables_of(self, stack: Stack, settings: Settings) -> dict[str, keras.Variable]:
        initializers = [initializer_of(settings, table.name) for table in stack.tables]

        def first_values(*_: Any, **__: Any) -> jax.Array:
            draw = functools.partial(self._drawn, stack, initializers)
            return jax.jit(draw, out_shardings=self._by_rows)()

        makers: dict[str, Any] = {TABLE: first_values}
        for slot, value in first_slots(self._optimizers()[stack.name]).items():
            makers[slot] = functools.partial(self._filled, value)
        place = functools.partial(_placed, self._by_rows, self._format)
        shape, name = (stack.padded_vocabulary_size, stack.padded_dim), variable_name(stack.name)
        return {
            part: _ShardedVariable(
                place, make, shape, "float32", autocast=False, name=f"{name}_{part}"
            )
            for part, make in makers.items()
        }

    def _drawn(self, stack: Stack, initializers: list[Any]) -> jax.Array:
        """Gives each id the row that it would get on a CPU, in ops that XLA can shard."""
        shards, parts = num_sparsecores(self._plan.topology), []
        for table, initializer in zip(stack.tables, initializers, strict=True):
            rows = initializer((table.vocabulary_size, table.dim), dtype="float32")
            gaps = padded_rows(table, self._plan.topology) - len(rows), stack.padded_dim - table.dim
            rows = jnp.pad(rows, [(0, gap) for gap in gaps]).reshape(-1, shards, stack.padded_dim)
            parts.append(jnp.roll(rows, self.places[table.name].rotation, 1).swapaxes(0, 1))
        return jnp.concatenate(parts, 1).reshape(-1, stack.padded_dim)

    def _filled(self, value: float, shape: tuple[int, ...], dtype: Any = None) -> jax.Array:
        return jnp.full(shape, value, jnp.float32, device=self._by_rows)

    def _with_tables(self, array: jax.Array, tables: Mapping[str, Array]) -> jax.Array:
        shards = []
        for shard in array.addressable_shards:
            values, start = np.array(shard.data), shard.index[0].start or 0
            for name, table in tables.items():
                place = self.places[name]
                rows = place.rows_of(np.arange(place.size), len(array)) - start
                here = (rows >= 0) & (rows < len(values))
                values[rows[here], : place.dim] = table[here]
            shards.append(jax.device_put(values, shard.device))
        return jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards)


def _for_slice(plan: Plan, topology: Topology) -> Plan:
    stacking = {name: [table.name for table in stack.tables] for name, stack in plan.stacks.items()}
    size = num_sparsecores(topology)  # A table's position depends on no batch size and no limit.
    return dataclasses.replace(
        plan, topology=topology, global_batch_size=size, limits={}, stacking=stacking
    )


def _placed(sharding: NamedSharding, wanted: Any, value: Any) -> jax.Array:
    if not isinstance(value, jax.Array) or not value.committed:  # Each device takes only its part.
        whole = np.asarray(value, np.float32)
        value = jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__)
    return value if wanted in (value.sharding, value.format) else jax.device_put(value, wanted)


def _rows(array: jax.Array, rows: jax.Array) -> jax.Array:
    return array[rows]
