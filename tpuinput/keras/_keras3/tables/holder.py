"""A layer's tables as variables, and as what Keras's files hold."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import keras
import numpy as np

from tpuinput._batch.id_batch import Array
from tpuinput._spec.checks import quoted, suggest
from tpuinput._spec.errors import ShapeError, SpecError
from tpuinput._storage.documents import check_version
from tpuinput.keras._keras3.tables.variables import TABLE, initializer_of, variable_name
from tpuinput.keras._shared.settings import Settings

if TYPE_CHECKING:
    from tpuinput.keras._keras3.tables.sparsecores import StackedTables

WEIGHTS_VERSION = 1


class LayerTables:
    """Each table is in a stack on SparseCores, or else a variable of its own.

    Attributes:
        stacked: The stacks, or None where there are no SparseCores to use.
        whole: The other tables' variables, by name.
    """

    def __init__(
        self, layer: keras.Layer, settings: Settings, stacked: "StackedTables | None"
    ) -> None:
        self._specs, self.stacked = settings.tables, stacked
        self.whole = {
            name: layer.add_weight(
                shape=(table.vocabulary_size, table.dim),
                initializer=initializer_of(settings, name),
                dtype="float32",
                autocast=False,
                name=variable_name(name),
            )
            for name, table in settings.tables.items()
            if not (stacked and name in stacked.places)
        }

    def taker(self, name: str) -> Callable[[Any], Any]:
        """Returns a function from a table's ids to their rows."""
        if name in self.whole:
            return partial(keras.ops.take, self.whole[name], axis=0)
        assert self.stacked
        return partial(self.stacked.take, name)

    def get(self, name: str) -> Array:
        """Returns a table in the order of its ids."""
        if name in self.whole:
            return np.array(self.whole[name].numpy())
        assert self.stacked
        return self.stacked.read(name, TABLE)

    def set(self, tables: Mapping[str, Any]) -> None:
        """Overwrites these tables, and keeps the optimizer's state."""
        if unknown := [name for name in tables if name not in self._specs]:
            raise SpecError(
                f"The layer has no table {quoted(unknown)}.{suggest(unknown[0], self._specs)}"
            )
        arrays = {name: self._checked(name, values) for name, values in tables.items()}
        for name in arrays.keys() & self.whole.keys():
            self.whole[name].assign(arrays[name])
        if self.stacked:
            self.stacked.write(lambda name, part: arrays.get(name) if part == TABLE else None)

    def save(self, store: Any) -> None:
        """Writes each table by id, with the state of the SparseCores' optimizer."""
        store["format_version"] = np.int32(WEIGHTS_VERSION)
        for name in self._specs:
            store[_key(name, TABLE)] = self.get(name)
            for slot in self.stacked.slots_of(name) if self.stacked else ():
                store[_key(name, slot)] = self.stacked.read(name, slot)  # type: ignore[union-attr]
        if self.stacked:
            store["steps"] = np.int32(self.stacked.steps)

    def load(self, store: Any) -> None:
        """Reads what `save` wrote, on any devices. State that was not saved starts afresh."""
        keys = set(store.keys())
        if missing := [name for name in self._specs if _key(name, TABLE) not in keys]:
            raise SpecError(f"The file has no table {quoted(missing)} in this layer's place.")
        check_version("Keras layer's weights", int(store["format_version"]), WEIGHTS_VERSION)

        def read(name: str, part: str) -> Array | None:
            return self._checked(name, store[key]) if (key := _key(name, part)) in keys else None

        for name, variable in self.whole.items():
            variable.assign(read(name, TABLE))
        if self.stacked:
            self.stacked.restart(int(store["steps"]) if "steps" in keys else 0)
            self.stacked.write(read)

    def _checked(self, name: str, values: Any) -> Array:
        array, table = np.asarray(values, np.float32), self._specs[name]
        if array.shape != (wanted := (table.vocabulary_size, table.dim)):
            raise ShapeError(f'table "{name}" has shape {wanted}, and its values {array.shape}.')
        return array


def _key(name: str, part: str) -> str:
    return f"{part}:{quote(name, safe='')}"
