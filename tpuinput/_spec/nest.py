"""Nests: dicts, lists, tuples and named tuples, to any depth, with something at the leaves.

Leaves are ordered as TensorFlow and JAX order them: by position, with dict keys sorted.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

from tpuinput._spec.checks import quoted, suggest
from tpuinput._spec.errors import ShapeError, SpecError

MAX_DEPTH = 32
MAX_NODES = 200_000
ROOT_PATH = "input"  # The path of a leaf that is not inside anything.

_T = TypeVar("_T")
# One leaf, or a container. Type checkers infer no common type for mixed contents, so it names none.
Nest: TypeAlias = _T | Mapping[Any, Any] | Sequence[Any]


@dataclass(frozen=True, slots=True)
class _Node:
    kind: type[Any]
    keys: tuple[Hashable, ...]
    children: tuple["_Node | None", ...]  # None stands for a leaf.
    path: str = field(compare=False)
    written_keys: tuple[Hashable, ...] = field(compare=False)  # A dict's, in the user's order.


@dataclass(frozen=True, slots=True)
class Structure:
    """A nest without its leaves. `paths` names each leaf's place, in leaf order."""

    root: _Node | None
    paths: tuple[str, ...]

    def unflatten(self, leaves: Iterable[Any]) -> Any:
        """Returns a new nest of this structure that holds `leaves`."""
        return _build(self.root, iter(leaves))

    def match(self, nest: Any, what: str, *, optional: bool = False) -> list[Any]:
        """Returns what `nest` holds at each of this structure's leaves, whatever that is.

        Args:
            nest: A nest that follows this structure. Lists and tuples stand for each other.
            what: What the nest is, for messages, such as `the batch`.
            optional: Whether any part may be None or left out of a dict. Its leaves are None.
        """
        leaves: list[Any] = []
        _match(self.root, nest, what, optional, leaves)
        return leaves


def flatten(nest: Any, is_leaf: Callable[[Any], bool] | None = None) -> tuple[Structure, list[Any]]:
    """Splits a nest into its structure and its leaves. `is_leaf` can claim a container."""
    paths: list[str] = []
    leaves: list[Any] = []
    visited = 0

    def walk(value: Any, path: str, depth: int) -> _Node | None:
        nonlocal visited
        visited += 1
        if visited > MAX_NODES:
            raise SpecError(f"A nest may hold at most {MAX_NODES} items; this one holds more.")
        if not isinstance(value, Mapping | list | tuple) or (is_leaf and is_leaf(value)):
            paths.append(path if depth else ROOT_PATH)
            leaves.append(value)
            return None
        if depth == MAX_DEPTH:
            raise SpecError(
                f'A nest may be at most {MAX_DEPTH} levels deep; "{path[:80]}" goes deeper.'
            )
        kind = _kind(value)
        written = tuple(value) if isinstance(value, Mapping) else tuple(range(len(value)))
        try:
            keys = tuple(sorted(written))
        except TypeError:
            raise SpecError(
                f"The keys {quoted(written)} cannot be sorted. Use keys of one type."
            ) from None
        names = getattr(kind, "_fields", keys)
        children = tuple(
            walk(value[key], f"{path}/{name}" if depth else str(name), depth + 1)
            for key, name in zip(keys, names, strict=True)
        )
        return _Node(kind, keys, children, path, written)

    return Structure(walk(nest, "", 0), tuple(paths)), leaves


def _kind(container: Mapping[Hashable, _T] | Sequence[_T]) -> type:
    # Keras wraps the containers that a layer stores; a plan must not keep the wrappers.
    if isinstance(container, Mapping):
        return OrderedDict if isinstance(container, OrderedDict) else dict
    if isinstance(container, list):
        return list
    return container.__class__ if hasattr(container, "_fields") else tuple


def _build(node: _Node | None, leaves: Iterator[Any]) -> Any:
    if node is None:
        return next(leaves)
    values = [_build(child, leaves) for child in node.children]
    if issubclass(node.kind, dict):
        by_key = dict(zip(node.keys, values, strict=True))
        return node.kind((key, by_key[key]) for key in node.written_keys)
    return node.kind(*values) if hasattr(node.kind, "_fields") else node.kind(values)


def _match(node: _Node | None, value: Any, what: str, optional: bool, leaves: list[Any]) -> None:
    if node is None:
        leaves.append(value)
        return
    if optional and value is None:
        values = [None] * len(node.keys)
    elif issubclass(node.kind, dict):
        values = _dict_values(node, value, what, optional)
    elif isinstance(value, list | tuple) and len(value) == len(node.keys):
        fields = getattr(node.kind, "_fields", None)
        if fields and getattr(value, "_fields", fields) != fields:
            raise _mismatch(node, value, what, f"the fields {quoted(fields)}")
        values = list(value)
    else:
        raise _mismatch(node, value, what, f"a list or tuple of {len(node.keys)}")
    for child, item in zip(node.children, values, strict=True):
        if child is None:
            leaves.append(item)
        else:
            _match(child, item, what, optional, leaves)


def _dict_values(node: _Node, value: Any, what: str, optional: bool) -> list[Any]:
    if type(value) is not dict and not isinstance(value, Mapping):
        raise _mismatch(node, value, what, f"a dict with the keys {quoted(node.keys)}")
    found = [value[key] for key in node.keys if key in value]
    if len(found) == len(node.keys) == len(value):
        return found
    prefix = f"{node.path}/" if node.path else ""
    known = set(node.keys)
    extra = [key for key in value if key not in known]
    missing = [key for key in node.keys if key not in value]
    if missing and not optional:
        instead = f" It has {quoted(prefix + str(key) for key in extra)} instead." if extra else ""
        raise ShapeError(
            f"{quoted(prefix + str(key) for key in missing)} is missing from {what}.{instead}",
            path=f"{prefix}{missing[0]}",
        )
    if extra:
        raise ShapeError(
            f"{quoted(prefix + str(key) for key in extra)} is in {what} but is not expected there."
            f"{suggest(extra[0], missing)} Pass only {quoted(node.keys)}.",
            path=f"{prefix}{extra[0]}",
        )
    return [value.get(key) for key in node.keys]


def _mismatch(node: _Node, value: Any, what: str, expected: str) -> ShapeError:
    place = f' at "{node.path}"' if node.path else ""
    length = f" of {len(value)}" if isinstance(value, list | tuple) else ""
    return ShapeError(
        f"The structure of {what} is wrong{place}: expected {expected}, "
        f"found {type(value).__name__}{length}.",
        path=node.path or None,
    )
