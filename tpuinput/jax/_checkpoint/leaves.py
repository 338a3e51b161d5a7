"""Tells which leaves of a tree hold a plan's tables or their slots, and refuses to guess."""

import dataclasses
import math
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax_tpu_embedding.sparsecore.lib.nn.embedding import EmbeddingVariables

from tpuinput._plan.limits import ALIGNMENT
from tpuinput._plan.plan import Plan
from tpuinput._spec.checks import quoted, round_up, suggest
from tpuinput._spec.errors import ShapeError, SpecError
from tpuinput._spec.topology import num_sparsecores
from tpuinput.jax._checkpoint.layout import TableLayout, TablePlace
from tpuinput.jax._meshes import HOW_TO_SPLIT, check_devices

Keys = tuple[str, ...]
Box = tuple[slice, ...]
PYTHON_TYPES = (bool, int, float, str)
WEIGHTS, ACCUMULATOR = "table", "accumulator"

_ARRAY_TYPES = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct)
_DENSE_NAMES = {"kernel", "bias", "scale", "mean", "var", "w", "b"}  # In Flax's and Haiku's layers.
# Optax's names for slots, and jax-tpu-embedding's.
_SLOT_NAMES = {"sum_of_squares": ACCUMULATOR, "mu": "momentum", "nu": "velocity"}
_BOXED = jax.tree_util.GetAttrKey("value")  # Flax's boxes, which a tree may or may not keep.


@dataclasses.dataclass(frozen=True)
class TreeLeaf:
    """A leaf, and the tables that it has a row for each id of. A dense leaf has none."""

    path: str
    value: Any
    pattern: str  # The path with * for the stack or the table, so the same under any stacking.
    places: Mapping[str, TablePlace] = dataclasses.field(default_factory=dict)
    variable: str = ""  # WEIGHTS, or the name of a slot.
    stacked: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(getattr(self.value, "shape", ()))

    @property
    def matrix(self) -> tuple[int, int]:
        """Its rows and columns. A row-wise slot may have one axis, and a `pmap` array three."""
        if len(self.shape) == 1:
            return self.shape[0], 1
        return math.prod(self.shape[:-1]), self.shape[-1]

    def columns_in(self, box: Box) -> slice:
        return box[-1] if len(box) > 1 else slice(0, 1)

    def runs_in(self, box: Box, place: TablePlace) -> Iterator[tuple[int, slice, range]]:
        """Yields a table's runs in a device's part: each one's number, rows there, and ids.

        A run is what one SparseCore holds of a table. With no stack it is the whole part. Padding
        rows have the ids after the table's last.
        """
        scale = self.shape[1] if len(box) == 3 else 1
        start, stop = box[0].start * scale, box[0].stop * scale
        if not self.stacked:
            yield start // (stop - start), slice(0, stop - start), range(start, stop)
            return
        height, end = self.matrix[0] // place.shards, round_up(place.size, ALIGNMENT * place.shards)
        for shard in range(start // height, stop // height):
            ids = range((shard - place.rotation) % place.shards, end, place.shards)
            first = shard * height - start + place.offset
            yield shard, slice(first, first + len(ids)), ids


def box_of(index: Box, shape: tuple[int, ...]) -> Box:
    """Returns a shard's index with every bound given."""
    return tuple(slice(*part.indices(size)[:2]) for part, size in zip(index, shape, strict=True))


def shard_shape(value: Any) -> tuple[int, ...]:
    sharding = getattr(value, "sharding", None)
    return tuple(sharding.shard_shape(value.shape) if sharding else value.shape)


def is_key(value: Any) -> bool:
    return bool(jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key))


def leaves_of(tree: Any, plan: Plan, tables: Mapping[str, str | None] | None) -> list[TreeLeaf]:
    """Returns the leaves in JAX's order. `tables` is the argument of `Save` and `Restore`."""
    finder = _TableFinder(tree, plan, {} if tables is None else tables)
    leaves = [finder.leaf(keys, value) for keys, value in finder.values.items()]
    finder.check(leaves)
    return leaves


def _keys_of(path: jax.tree_util.KeyPath) -> Keys:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path if key != _BOXED)


def _flattened(tree: Any) -> dict[Keys, Any]:
    values, paths = {}, set()
    for keys, value in ((_keys_of(path), leaf) for path, leaf in jax.tree.leaves_with_path(tree)):
        if (path := "/".join(keys)) in paths:
            raise SpecError(f'Two leaves of the tree have the path "{path}". Rename one.')
        is_array = isinstance(value, _ARRAY_TYPES)
        has_numbers = is_array and getattr(value.dtype, "char", "f") not in "OSUMmV"
        if not has_numbers and type(value) not in PYTHON_TYPES:
            raise SpecError(
                f'"{path}" is {reprlib.repr(value)}. A leaf must be an array of numbers, a number '
                "or a string. Save anything else as another item of ocp.args.Composite.",
                path=path,
            )
        paths.add(path)
        values[keys] = value
    return values


class _TableFinder:
    def __init__(self, tree: Any, plan: Plan, given: Mapping[str, str | None]) -> None:
        self._plan, self._layout, self._given = plan, TableLayout.of(plan), given
        self._names, self.values = self._layout.names, _flattened(tree)
        self._places: dict[str, dict[str, TablePlace]] = {name: {} for name in self._names}
        for table, place in self._layout.places.items():
            self._places[self._names[place.array]][table] = place
        nodes = jax.tree.leaves_with_path(tree, lambda node: isinstance(node, EmbeddingVariables))
        self._variables = {_keys_of(at) for at, node in nodes if type(node) is EmbeddingVariables}
        self._found: dict[str, list[TreeLeaf]] = {name: [] for name in self._names}
        self._guessed: list[tuple[Keys, int, TreeLeaf]] = []  # Known by a key and a shape alone.
        self._unnamed: list[tuple[Keys, TreeLeaf]] = []
        self._check_given()

    def _check_given(self) -> None:
        if not isinstance(self._given, Mapping):
            raise SpecError(f"tables must be {{path: name}}, not {reprlib.repr(self._given)}.")
        paths = {"/".join(keys[:end]) for keys in self.values for end in range(len(keys) + 1)}
        for path, name in self._given.items():
            if path not in paths:
                raise SpecError(f'tables: the tree has no path "{path}".{suggest(path, paths)}')
            if name is not None and name not in self._names:
                raise SpecError(
                    f'tables: the plan has no stack or unstacked table named "{name}". It has '
                    f"{quoted(self._names)}."
                )

    def leaf(self, keys: Keys, value: Any) -> TreeLeaf:
        path = "/".join(keys)
        dense = TreeLeaf(path, value, path)
        if not dense.shape or is_key(value):
            return dense
        ends = range(len(keys), -1, -1)
        for end in ends:
            if (prefix := "/".join(keys[:end])) in self._given:
                name = self._given[prefix]
                return dense if name is None else self._table(dense, keys, end, name)
        for end in ends:
            if keys[:end] in self._variables:
                if not end or keys[end - 1] not in self._places:
                    raise SpecError(
                        f'"{path}" is in EmbeddingVariables, under a key that is no stack of the '
                        f"plan. Its arrays are {quoted(self._names)}. Pass the plan that made the "
                        f'tree, or name the stack: tables={{"{"/".join(keys[:end])}": NAME}}.',
                        path=path,
                    )
                return self._table(dense, keys, end, keys[end - 1])
        for end in ends[:-1]:
            name, is_layer = keys[end - 1], not _DENSE_NAMES.isdisjoint(keys[end:])
            if name in self._layout.stacks:
                if dense.matrix[0] == self._shape(name)[0]:
                    if not self._fits(dense, name) or is_layer:
                        raise self._ambiguous(dense, name)
                    self._guessed.append((keys, end, leaf := self._table(dense, keys, end, name)))
                    return leaf
            elif name in self._places and self._fits(dense, name) and not is_layer:
                return self._table(dense, keys, end, name)
        self._unnamed.append((keys, dense))
        return dense

    def _shape(self, name: str) -> tuple[int, int]:
        return self._layout.shapes[next(iter(self._places[name].values())).array]

    def _fits(self, leaf: TreeLeaf, name: str) -> bool:
        (rows, width), topology = leaf.matrix, self._plan.topology
        if name in self._layout.stacks:
            height, dim = self._shape(name)
            fits_axes = leaf.shape[:-2] in ((), (topology.num_cores,))
            return fits_axes and rows == height and width in (1, dim)
        place = self._places[name][name]
        most = round_up(place.size, ALIGNMENT * (num_sparsecores(topology) or topology.num_cores))
        widths = (1, place.dim, round_up(place.dim, ALIGNMENT))
        return len(leaf.shape) < 3 and place.size <= rows <= most and width in widths

    def _table(self, leaf: TreeLeaf, keys: Keys, end: int, name: str) -> TreeLeaf:
        """Returns the leaf as one of the array `name`, for which the first `end` keys stand."""
        topology, stacked = self._plan.topology, name in self._layout.stacks
        if not self._fits(leaf, name):
            raise ShapeError(
                f'"{leaf.path}" has the shape {leaf.shape}, and in the plan, which is for '
                f'{topology}, "{name}" has {self._shape(name)}. Pass the plan that made the tree.',
                path=leaf.path,
            )
        part = shard_shape(leaf.value)
        is_whole = len(part) < 3 or part[1] == leaf.shape[1]
        if stacked and not (is_whole and _row_parts(leaf) in (1, topology.num_cores)):
            raise ShapeError(
                f'"{leaf.path}" is split into parts of {part}, and the plan splits its rows over '
                f"{topology.num_cores} cores. Pass the plan that made the tree.",
                path=leaf.path,
            )
        if stacked and _row_parts(leaf) > 1:
            _check_placement(leaf)
        last = keys[-1] if keys[end:] and keys[-1] != "embedding" else WEIGHTS
        slots = [_SLOT_NAMES[key] for key in keys if key in _SLOT_NAMES and key != name]
        if end and (keys[end - 1] == name or keys[end - 1].isdigit()):
            keys = (*keys[: end - 1], "*", *keys[end:])
        variable = slots[0] if slots else last
        leaf = TreeLeaf(
            leaf.path, leaf.value, "/".join(keys), self._places[name], variable, stacked
        )
        self._found[name].append(leaf)
        return leaf

    def check(self, leaves: list[TreeLeaf]) -> None:
        """Refuses a tree that lacks a stack, or has a leaf that may or may not be one."""
        # A replicated table's rows are in the order of its ids, so as a dense leaf it is safe too.
        for name in self._layout.stacks or self._names:
            if not self._found[name]:
                raise self._not_found(name, leaves)
        split = {
            name: any(_row_parts(one) > 1 for one in leaves) for name, leaves in self._found.items()
        }
        for keys, end, leaf in self._guessed:
            name, sharding = keys[end - 1], getattr(leaf.value, "sharding", None)
            is_copied = sharding and sharding.num_devices > 1 and sharding.is_fully_replicated
            if (is_copied and split[name]) or any(k[:end] == keys[:end] for k, _ in self._unnamed):
                raise self._ambiguous(leaf, name)
        for keys, leaf in self._unnamed:
            for name in self._layout.stacks if _DENSE_NAMES.isdisjoint(keys[-1:]) else ():
                # A slot is split over the cores as its stack is.
                if self._fits(leaf, name) and (_row_parts(leaf) > 1 or not split[name]):
                    raise self._ambiguous(leaf, name)

    def _not_found(self, name: str, leaves: list[TreeLeaf]) -> SpecError:
        near = [f'"{one.path}" has {one.shape}' for one in leaves if name in one.path.split("/")]
        return SpecError(
            f'The tree has no array of the shape {self._shape(name)} under the key "{name}", which '
            f"the plan for {self._plan.topology} needs{': ' * bool(near)}{', '.join(near[:3])}. "
            f'Pass the plan that made the tree, or say where it is: tables={{PATH: "{name}"}}, '
            f"with a path such as {quoted([one.path for one in leaves], 3) or 'that of a leaf'}."
        )

    def _ambiguous(self, leaf: TreeLeaf, name: str) -> SpecError:
        return SpecError(
            f'"{leaf.path}" has as many rows as stack "{name}", and may or may not belong to it. '
            f'If it has a row for each id, pass tables={{"{leaf.path}": "{name}"}}. If it is a '
            f'dense weight, pass tables={{"{leaf.path}": None}}.',
            path=leaf.path,
        )


def _check_placement(leaf: TreeLeaf) -> None:
    """We tell a part's ids from its place in the array, and the chips from its device."""
    sharding = leaf.value.sharding
    if isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        return  # `Save` and `Restore` each refuse it with their own message.
    parts = sharding.devices_indices_map(leaf.shape)
    if len(parts) > _row_parts(leaf):
        raise SpecError(
            f'"{leaf.path}" has {_row_parts(leaf)} parts on {len(parts)} devices, and SparseCores '
            f"need one device for each part. Use a mesh of the plan's cores. {HOW_TO_SPLIT}.",
            path=leaf.path,
        )
    in_row_order = sorted(parts, key=lambda device: parts[device][0].start)
    check_devices(f'"{leaf.path}"', in_row_order)


def _row_parts(leaf: TreeLeaf) -> int:
    return leaf.shape[0] // shard_shape(leaf.value)[0]
