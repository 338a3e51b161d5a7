"""Tables in embedding hardware as Keras sees weights: whole, and in the order of their ids."""

import functools
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import tensorflow as tf

from tpuinput._batch.id_batch import Array
from tpuinput._spec.checks import quoted
from tpuinput._spec.errors import SpecError
from tpuinput._spec.specs import TableSpec
from tpuinput.keras._legacy._compat import VariableView
from tpuinput.keras._legacy.tables.stored import PARAMETERS, TableReader

Tables = Mapping[str, TableSpec]
_NAMES = "table_names"


class TableView(VariableView):
    """Enough of a variable for `summary`, `get_weights`, `set_weights` and `.h5` files."""

    dtype, trainable = tf.float32, False

    def __init__(
        self, table: TableSpec, read: Callable[[], Array], write: Callable[[Array], None]
    ) -> None:
        super().__init__()
        self._table, self._read, self._write = table, read, write

    def __repr__(self) -> str:
        return f"<TableView {self.name!r} shape={self.shape}>"

    @property
    def name(self) -> str:
        """Of the form that variables have."""
        return f"{self._table.name}:0"

    @property
    def shape(self) -> tf.TensorShape:
        """With no padding."""
        return tf.TensorShape([self._table.vocabulary_size, self._table.dim])

    def numpy(self) -> Array:
        """Copies the table to this host."""
        return self._read()

    def assign(self, value: Any) -> None:
        """Overwrites the table."""
        self._write(_checked(self._table, np.asarray(value, np.float32)))


# TensorBoard's histograms read each weight as a tensor.
tf.register_tensor_conversion_function(
    TableView, lambda view, dtype=None, **_: tf.convert_to_tensor(view.numpy(), dtype), priority=0
)


@dataclass(frozen=True)
class Views:
    """A layer's views. Keras would put a plain list of them in its checkpoints."""

    of_tables: tuple[TableView, ...] = ()

    @classmethod
    def on_sparsecores(cls, embedding: Any, tables: Tables) -> "Views":
        """Returns views of the stacked tables of a `SparseCoreTables`."""

        def read(name: str) -> Array:
            ((_, _, values),) = embedding.by_id([name], slots=False)
            return np.asarray(values)

        def write(name: str, values: Array) -> None:
            embedding.load(lambda *key: values if key == (name, PARAMETERS) else None)

        return cls(
            tuple(
                TableView(table, functools.partial(read, name), functools.partial(write, name))
                for name, table in tables.items()
                if name in embedding.layouts
            )
        )

    @classmethod
    def in_older_engine(cls, tables: Tables) -> "Views":
        """Returns views that have a shape, and refuse to be read or written."""

        def refuse(*_: Array) -> NoReturn:
            raise older_engine_error()

        return cls(tuple(TableView(table, refuse, refuse) for table in tables.values()))


def older_engine_error() -> SpecError:
    """Returns the error for what would otherwise leave that engine's tables out."""
    return SpecError(
        "The tables are in this TPU's older embedding engine, which only TensorFlow's checkpoints "
        'reach. Use tf.train.Checkpoint, or save_weights with a path that has no ".h5" or ".keras".'
    )


def keys_of(tables: Tables) -> dict[str, str]:
    """Returns each table's key in a Keras file: its place among the variables on a CPU."""
    return {name: str(place) for place, name in enumerate(tables)}


def write_names(store: Any, tables: Tables) -> None:
    """Writes the tables' names to a Keras file, in the order of `keys_of`."""
    store[_NAMES] = np.frombuffer(json.dumps(list(tables)).encode(), np.uint8)


def check_names(store: Any, tables: Tables) -> None:
    """Refuses a file of other tables. Keras loads by position, and checks only the shapes."""
    if _NAMES not in store.keys():  # noqa: SIM118
        return
    if (saved := json.loads(np.asarray(store[_NAMES]).tobytes())) != list(tables):
        raise SpecError(
            f"The file has the tables {quoted(saved)}, and the layer has {quoted(tables)}. Keras "
            "files need the same tables in the same order. To load tables by name, load the file "
            "into its own model, save a tf.train.Checkpoint, and call this layer's warm_start."
        )


def reader_of_tables(store: Any, tables: Tables) -> TableReader:
    """Returns what reads the parameters from a Keras file, which must have these tables."""
    keys = keys_of(tables)
    if len(store.keys()) != len(keys):
        raise SpecError(f"The layer has {len(keys)} tables, and the file {len(store.keys())}.")
    for name, key in keys.items():
        _checked(tables[name], store[key])
    return lambda name, slot: np.asarray(store[keys[name]]) if slot == PARAMETERS else None


def write_slots(store: Any, embedding: Any, tables: Tables) -> None:
    """Writes the optimizer's state of a `SparseCoreTables` to a Keras file."""
    keys = keys_of(tables)
    for name, slot, values in embedding.by_id(tables, slots=True):
        store[f"{keys[name]}_{slot}"] = values


def reader_of_slots(store: Any, tables: Tables) -> TableReader:
    """Returns what reads that state, if the file has it."""
    keys, found = keys_of(tables), set(store.keys())

    def read(name: str, slot: str) -> Array | None:
        key = f"{keys[name]}_{slot}"
        return np.asarray(_checked(tables[name], store[key])) if key in found else None

    return read


def _checked(table: TableSpec, values: Any) -> Any:
    if (found := list(values.shape)) != (wanted := [table.vocabulary_size, table.dim]):
        raise SpecError(f'table "{table.name}" is {wanted}, and was given values of {found}.')
    return values
