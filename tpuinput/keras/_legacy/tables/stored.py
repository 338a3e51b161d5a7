"""Reads a layer's tables out of a checkpoint, however they were stacked and sharded.

TensorFlow restores variables by name and shape. On SparseCores both depend on the slice and the
stacking, and an optimizer's state has other names than on a CPU.
"""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tpuinput._batch.id_batch import Array
from tpuinput._spec.checks import quoted
from tpuinput._spec.errors import SpecError
from tpuinput._spec.specs import TableSpec
from tpuinput.keras._legacy._compat import INNER
from tpuinput.tf import _compat
from tpuinput.tf._compat import TableLayout

PARAMETERS = "parameters"
_COPIES = "_copies"  # The attribute of `SparseCoreTables` that has the replicated tables.
HOLDER = "_embedding"  # The attribute of our layer that has all tables.
_KERAS_SLOTS = {
    "accumulator": "accumulators",
    "linear": "linears",
    "m": "momenta",
    "v": "velocities",
}
TableReader = Callable[[str, str], Array | None]  # From a table's name and a slot's to its values.


def place_in_stack(layout: TableLayout, rows: int | None = None) -> tuple[Array, Array, slice]:
    """Returns where a table's first rows are in its stack, as `[SparseCores, local rows, dim]`."""
    size, dim = layout.unsharded_shape
    ids, shards = np.arange(rows or size), layout.num_sparse_cores
    owners = (ids + layout.sparse_core_shard_rotation) % shards
    return owners, ids // shards + layout.sparse_core_shard_row_offset, slice(dim)


class StoredTables:
    """One embedding layer of a checkpoint.

    Attributes:
        layouts: Each table's place on the SparseCores. Empty if it was saved elsewhere.
        is_ours: False for Recommenders' own layer, whose keys TensorFlow would not match.
    """

    def __init__(self, reader: Any, nodes: Any, numbers: Sequence[int], is_ours: bool) -> None:
        self._reader, self._nodes, self.is_ours = reader, nodes, is_ours
        self._children = {c.local_name: c.node_id for n in numbers for c in nodes[n].children}
        text = self._read(self._children.get(_compat.LAYOUTS_KEY))
        found = _compat.TableLayouts.FromString(text).tables if text else ()
        self.layouts = {layout.table_name: layout for layout in found}

    def __contains__(self, table: str) -> bool:
        return table in self.layouts or table in self._children

    def reader_for(self, tables: Mapping[str, TableSpec], *, grown: bool = False) -> TableReader:
        """Returns a function that reads these tables and their slots, in the order of the ids.

        It gives None for any other table, and for a slot that was not saved. With `grown`, it may
        give fewer rows than the table has.
        """
        shapes = self._reader.get_variable_to_shape_map()
        for name in tables:
            if name in self.layouts:
                found = list(self.layouts[name].unsharded_shape)
            else:
                found = shapes[self._nodes[self._children[name]].attributes[0].checkpoint_key]
            wanted = [tables[name].vocabulary_size, tables[name].dim]
            if found != wanted and not (grown and found[0] < wanted[0] and found[1] == wanted[1]):
                raise SpecError(f'table "{name}" is {found} in the checkpoint, and {wanted} here.')
        # The tables of a stack are asked for in a row, so the stack is read once.
        stack_of = functools.lru_cache(1)(lambda *key: self._read(self._node(*key)))

        def read(table: str, slot: str) -> Array | None:
            if table not in tables:
                return None
            if (layout := self.layouts.get(table)) is None:
                whole: Array | None = self._read(self._node(table, slot))
                return whole
            if (stack := stack_of(layout.stacked_table_name, slot)) is None:
                return None
            by_owner: Array = stack.reshape(layout.num_sparse_cores, -1, stack.shape[1])
            return by_owner[place_in_stack(layout)]

        return read

    def _node(self, name: str, slot: str) -> int | None:
        if slot == PARAMETERS:
            return self._children.get(name)
        # Where a Keras optimizer has a slot too, that is the one that was trained.
        for node in self._nodes:
            for kept in node.slot_variables:
                of_table = kept.original_variable_node_id == self._children.get(name)
                if of_table and _KERAS_SLOTS.get(kept.slot_name) == slot:
                    return int(kept.slot_variable_node_id)
        return self._children.get(f"{name}/{slot}")

    def _read(self, number: int | None) -> Any:
        attributes = () if number is None else self._nodes[number].attributes
        return self._reader.get_tensor(attributes[0].checkpoint_key) if attributes else None


def layers_with(path: str, tables: Collection[str]) -> list[StoredTables]:
    """Returns the checkpoint's layers that have all these tables, or raises if there is none."""
    found = [([name for name in tables if name not in one], one) for one in _layers(path)]
    missing = min((names for names, _ in found), key=len, default=list(tables))
    if missing:
        advice = (
            "Check the path, and that the tables have the names that they were saved with."
            if len(missing) == len(tables)
            else f"If that table is new, build the layer and call its warm_start(path, new_tables="
            f"{missing}), then restore the model's other parts with a Checkpoint of only those."
        )
        raise SpecError(f'The checkpoint "{path}" has no table {quoted(missing)}. {advice}')
    return [one for names, one in found if not names]


def open_for_resharding(
    path: str, tables: Collection[str], layouts: Mapping[str, TableLayout]
) -> StoredTables | None:
    """Returns the checkpoint's layer with these tables, or None if TensorFlow can restore it."""
    found = layers_with(path, tables)
    if any(one.is_ours and one.layouts == layouts for one in found):
        return None
    return only_layer(path, found)


def only_layer(path: str, found: Sequence[StoredTables]) -> StoredTables:
    """Returns the one layer that `layers_with` found. Names cannot tell several apart."""
    if len(found) > 1:
        raise SpecError(
            f'The checkpoint "{path}" has {len(found)} layers with these tables\' names, so the '
            "tables cannot be found by name. Give each layer's tables different names."
        )
    return found[0]


def load_into(variables: Mapping[str, Mapping[str, tf.Variable]], read: TableReader) -> None:
    """Overwrites the rows of tables and slots, of every replica, that `read` gives."""
    for table, slots in variables.items():
        for slot, variable in slots.items():
            if (values := read(table, slot)) is not None:
                for copy in getattr(variable, "values", [variable]):
                    is_whole = len(values) == copy.shape[0]
                    copy.assign(values if is_whole else tf.concat([values, copy[len(values) :]], 0))


def _layers(path: str) -> Iterator[StoredTables]:
    reader = tf.train.load_checkpoint(path)
    nodes = _compat.ObjectGraph.FromString(reader.get_tensor(_compat.OBJECT_GRAPH_KEY)).nodes
    children = [{child.local_name: child.node_id for child in node.children} for node in nodes]
    layers = {number: named for number, named in enumerate(children) if INNER in named}
    copies = {number: named[_COPIES] for number, named in layers.items() if _COPIES in named}
    ours = {named[HOLDER] for named in children if HOLDER in named}
    for number, named in layers.items():
        if number not in copies.values():
            replicated = [layers[copies[number]][INNER]] if number in copies else []
            yield StoredTables(reader, nodes, [*replicated, named[INNER]], number in ours)
