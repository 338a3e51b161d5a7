"""Finds what a checkpoint holds for each leaf of a tree, or says why the two do not agree."""

import collections
from collections.abc import Callable, Mapping, Sequence

from tpuinput._spec.checks import quoted, suggest
from tpuinput._spec.errors import ShapeError, SpecError
from tpuinput.jax._checkpoint.leaves import WEIGHTS, TreeLeaf, is_key
from tpuinput.jax._checkpoint.manifest import CheckpointManifest, StoredDense, StoredTable

# A dense leaf's entry, or an entry for each table of a leaf.
Sources = StoredDense | list[StoredTable]
_KeyOf = Callable[[TreeLeaf | StoredTable], object]


def sources_of(
    leaves: Sequence[TreeLeaf],
    manifest: CheckpointManifest,
    renamed: Mapping[str, str],
    partial: bool,
) -> list[Sources]:
    patterns = {leaf.pattern for leaf in leaves}
    for pattern in renamed.keys() - patterns:
        raise SpecError(f'renamed: the tree has no "{pattern}".{suggest(pattern, patterns)}')
    stored, wanted = collections.defaultdict(list), collections.defaultdict(list)
    for table in manifest.tables:
        stored[table.name].append(table)
    for leaf in leaves:
        for name in leaf.places:
            wanted[name].append(leaf)
    names = quoted(stored)
    for name in sorted(wanted.keys() - stored.keys()):
        raise SpecError(f'The checkpoint has no table "{name}". Its tables are {names}.')
    pairs = {name: _paired(name, parts, stored[name], renamed) for name, parts in wanted.items()}
    sources: list[Sources] = [
        [_checked(leaf, pairs[name][leaf.path]) for name in leaf.places]
        if leaf.places
        else _dense(leaf, renamed.get(leaf.path, leaf.path), manifest)
        for leaf in leaves
    ]
    used = {renamed.get(leaf.path, leaf.path) for leaf in leaves if not leaf.places}
    left = [f'"{path}"' for path in manifest.dense if path not in used]
    left += [f'table "{one.name}" in "{one.path}"' for parts in stored.values() for one in parts]
    if left and not partial:
        raise SpecError(
            f"The checkpoint has {', '.join(left[:5])}{' and more' * (len(left) > 5)}, which the "
            "tree lacks. To leave that out, pass partial_restore=True."
        )
    return sources


def _paired(
    name: str, leaves: list[TreeLeaf], stored: list[StoredTable], renamed: Mapping[str, str]
) -> dict[str, StoredTable]:
    """Returns a table's entry for each leaf's path, and takes those out of `stored`."""
    pairs: dict[str, StoredTable] = {}
    rules: list[_KeyOf] = [lambda one: one.path, lambda one: one.pattern]
    if leaves[0].stacked != stored[0].stacked:  # It is then in another place in the tree.
        rules.append(lambda one: one.variable)
        variables = [leaf.variable for leaf in leaves] + [one.variable for one in stored]
        if any(map(str.isdigit, variables)):
            rules.append(lambda one: one.variable == WEIGHTS)  # Slots in a tuple have no names.

    def pair(keys: list[tuple[object, TreeLeaf]], key_of: _KeyOf) -> None:
        """Pairs a leaf and an entry if no other that is left has their key."""
        for key, leaf in keys:
            found = [one for one in stored if key_of(one) == key]
            if len(found) == 1 == sum(other == key for other, _ in keys):
                pairs[leaf.path] = stored.pop(stored.index(found[0]))

    pair([(renamed.get(leaf.pattern), leaf) for leaf in leaves], lambda one: one.pattern)
    for rule in rules:
        pair([(rule(leaf), leaf) for leaf in leaves if leaf.path not in pairs], rule)
    for leaf in leaves:
        if leaf.path not in pairs:
            advice = (
                f"Its unmatched arrays of that table are {quoted(one.pattern for one in stored)}. "
                f'If one of them is this leaf, pass renamed={{"{leaf.pattern}": THAT}}.'
                if stored
                else "Was it saved with a different optimizer?"
            )
            raise SpecError(
                f'The checkpoint has no "{leaf.pattern}" for table "{name}". {advice}',
                path=leaf.path,
            )
    return pairs


def _checked(leaf: TreeLeaf, stored: StoredTable) -> StoredTable:
    place = leaf.places[stored.name]
    if place.size < stored.size or place.dim != stored.dim:
        raise ShapeError(
            f'table "{stored.name}" has {stored.size} ids of dim {stored.dim} in the checkpoint, '
            f"and {place.size} of dim {place.dim} in the plan. A table may gain ids, but cannot "
            "lose any or change its dim.",
            path=leaf.path,
        )
    widths = [min(width, place.dim) for width in (stored.array.shape[-1], leaf.matrix[1])]
    if widths[0] != widths[1]:
        raise ShapeError(
            f'"{leaf.path}" has {widths[1]} number(s) for each id of table "{stored.name}", and '
            f"the checkpoint has {widths[0]}. Was it saved with a different optimizer?",
            path=leaf.path,
        )
    return stored


def _dense(leaf: TreeLeaf, path: str, manifest: CheckpointManifest) -> StoredDense:
    if path not in manifest.dense:
        names = [table.name for table in manifest.tables if table.path == path]
        advice = suggest(path, manifest.dense)
        if names:
            advice = f" It has the rows of {quoted(names)} there: pass the plan that made the tree."
        raise SpecError(f'The checkpoint has no dense leaf "{path}".{advice}', path=leaf.path)
    stored = manifest.dense[path]
    shape = tuple(stored.array.shape) if stored.array else ()
    if hasattr(leaf.value, "dtype") and is_key(leaf.value):
        shape = shape[:-1]
    if shape != leaf.shape or isinstance(stored.value, str) != isinstance(leaf.value, str):
        kinds = ["a string" if isinstance(one.value, str) else "" for one in (stored, leaf)]
        raise ShapeError(
            f'"{path}" is {kinds[0] or shape} in the checkpoint, and {kinds[1] or leaf.shape} in '
            "the tree. Only a table can change its shape, and this leaf is dense. If it is a "
            "table, restore it with its old shape, and save it again with tables= naming it.",
            path=leaf.path,
        )
    return stored
