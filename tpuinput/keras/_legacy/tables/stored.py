"""Reads a layer's tables out of a checkpoint, however they were stacked and sharded.

TensorFlow restores variables by name and shape. On SparseCores both depend on the slice and the
stacking, and an optimizer's state has other names than on a CPU.
"""

import functools
import warnings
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
_KERAS_SLOTS = {
    "accumulator": "accumulators",
    "linear": "linears",
    "m": "momenta",
    "v": "velocities",
}
TableReader = Callable[[str, str], Array | None]  # From a table's name and a slot's to its values.


def place_in_stack(layout: TableLayout, rows: int | None = None) -> tuple[Array, Array, slice]:
    """Returns where a table's first rows lie in its stack, as `[SparseCores, local rows, dim]`."""
    size, dim = layout.unsharded_shape
    ids, shards = np.arange(rows or size), layout.num_sparse_cores
    owners = (ids + layout.sparse_core_shard_rotation) % shards
    return owners, ids // shards + layout.sparse_core_shard_row_offset, slice(dim)


class StoredTables:
    """One embedding layer of a checkpoint.

    Attributes:
        layouts: Each table's place on the SparseCores. Empty if it was saved elsewhere.
    """

    def __init__(self, reader: Any, nodes: Any, numbers: Sequence[int]) -> None:
        self._reader, self._nodes = reader, nodes
        self._children = {c.local_name: c.node_id for n in numbers for c in nodes[n].children}
        text = self._read(self._children.get(_compat.LAYOUTS_KEY))
        found = _compat.TableLayouts.FromString(text).tables if text else ()
        self.layouts = {layout.table_name: layout for layout in found}

    def __contains__(self, table: str) -> bool:
        return table in self.layouts or table in self._children

    def reader_for(self, tables: Mapping[str, TableSpec], *, grown: bool = False) -> TableReader:
        """Returns what gives `[vocabulary_size, dim]` in id order, or None if it is not saved.

        With `grown`, it may give fewer rows.
        """
        if missing := [name for name in tables if name not in self]:
            warnings.warn(f"The checkpoint has no {quoted(missing)}: not restored.", stacklevel=2)
        shapes = self._reader.get_variable_to_shape_map()
        for name in tables.keys() - missing:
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
            if (layout := self.layouts.get(table)) is None:
                return self._read(self._node(table, slot)) if table in self else None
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


def open_for_resharding(
    path: str, tables: Collection[str], layouts: Mapping[str, TableLayout] | None
) -> StoredTables | None:
    """Returns the checkpoint's layer with these tables, unless TensorFlow can restore it."""
    found = [(sum(name in one for name in tables), one) for one in _layers(path)]
    most = max((count for count, _ in found), default=0)
    best = [one for count, one in found if count == most > 0]
    if not best or any(one.layouts == layouts for one in best):
        return None
    if len(best) > 1:
        raise SpecError(
            f'"{path}" was saved for other hardware or stacks, and has {len(best)} layers with '
            "these tables' names. To move it, give each layer's tables names of their own."
        )
    return best[0]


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
    for number, named in layers.items():
        if number not in copies.values():
            replicated = [layers[copies[number]][INNER]] if number in copies else []
            yield StoredTables(reader, nodes, [*replicated, named[INNER]])
