"""Finds what the API reference shows. It reads the source, so it imports no framework."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import griffe

ROOT = Path(__file__).parents[2]
PAGES = {
    "tpuinput": "tpuinput.md",
    "tpuinput.tf": "tf.md",
    "tpuinput.tf.seq2seq": "seq2seq.md",
    "tpuinput.keras": "keras.md",
    "tpuinput.jax": "jax.md",
}
# `tpuinput.keras.TPUEmbedding` names this class where TF_USE_LEGACY_KERAS=1.
TF_KERAS_LAYER = "tpuinput.keras._legacy.layer.TPUEmbedding"
# Functions return these classes. Users do not call their constructors.
RESULTS = {"Config", "Feed", "FeedStats", "Finding", "Packed", "Profile", "Reader"}
# Keras calls these members of a layer. Users do not.
KERAS_HOOKS = {
    "build_from_config",
    "compute_mask",
    "compute_output_shape",
    "compute_output_spec",
    "get_build_config",
    "load_own_variables",
    "non_trainable_weights",
    "rematerialized_call",
    "save_own_variables",
}
# The members that lead to a class without a public name. For a function, its result does.
LEADING_MEMBERS = {"__iter__", "buffers", "data", "stacks", "stats"}


class PublicName(NamedTuple):
    module: str
    name: str
    definition: griffe.Object
    suffix: str = ""  # Follows the name in its heading, where two names would share an anchor.

    @property
    def path(self) -> str:
        return f"{self.module}.{self.name}"


@functools.cache
def modules() -> griffe.ModulesCollection:
    return griffe.load("tpuinput", search_paths=[ROOT], allow_inspection=False).modules_collection


def resolved(found: griffe.Object | griffe.Alias) -> griffe.Object:
    return found.final_target if found.is_alias else found


def names_in(module: str) -> list[PublicName]:
    """Returns the names in a module's `__all__`, in its order."""
    exports, names = list(map(str, modules()[module].exports)), []
    for name in exports:
        has_twin = name != name.lower() and name.lower() in exports  # As `Feed` has `feed`.
        definition = resolved(modules()[module][name])
        names.append(PublicName(module, name, definition, " (class)" * has_twin))
        if name == "TPUEmbedding":
            names.append(PublicName(module, name, modules()[TF_KERAS_LAYER], " in tf-keras"))
    return names


@functools.cache
def all_names() -> list[PublicName]:
    """Returns every public class and function."""
    return [one for module in PAGES for one in names_in(module) if not one.definition.is_module]


def is_public(definition: griffe.Object) -> bool:
    return any(definition is one.definition for one in all_names())


def is_error(definition: griffe.Object) -> bool:
    return definition.is_class and definition.name.endswith("Error")


def is_called(definition: griffe.Object) -> bool:
    """Whether users call this function or construct this class."""
    if definition.is_function:
        return True
    return is_public(definition) and definition.name not in RESULTS and not is_error(definition)


def parameters_of(definition: griffe.Object) -> list[griffe.Parameter]:
    """Returns the parameters that a caller passes, or the fields of a record that is returned."""
    if not is_called(definition) and "dataclass" not in definition.labels:
        return []
    hidden = ("self", "cls")
    return [one for one in definition.parameters if one.name not in hidden and one.name[0] != "_"]


def members_of(kind: griffe.Object) -> list[griffe.Object]:
    """Returns a class's documented methods and properties, but not those of a public base."""
    if not kind.is_class:
        return []
    members = [
        resolved(member)
        for name, member in kind.all_members.items()
        if (name[0] != "_" or name == "__call__") and name not in KERAS_HOOKS
    ]
    return [
        member
        for member in members
        if member.docstring and (member.parent is kind or not is_public(member.parent))
    ]


def returned_classes(definition: griffe.Object) -> Iterator[griffe.Class]:
    """Yields the classes without a public name whose objects users get from this definition."""
    sources = [definition]
    if definition.is_class:
        sources = [one for name, one in definition.members.items() if name in LEADING_MEMBERS]
    for source in sources:
        annotation = source.annotation
        for part in annotation.iterate(flat=True) if isinstance(annotation, griffe.Expr) else ():
            found = named_by(part)
            if found and found.is_class and found is not definition and not is_public(found):
                yield found
                yield from returned_classes(found)


def named_by(expression: griffe.Expr | str | None) -> griffe.Object | None:
    """Returns the definition in tpuinput that an expression names, if it names one."""
    if not isinstance(expression, griffe.ExprName | griffe.ExprAttribute):
        return None
    try:
        return resolved(modules()[expression.canonical_path])
    except (KeyError, griffe.AliasResolutionError):
        return None


def sections_of(definition: griffe.Object) -> list[griffe.DocstringSection]:
    """Parses a Google-style docstring. Each call returns new sections."""
    if not definition.docstring:
        return []
    one_item = {"returns_multiple_items": False, "receives_multiple_items": False}
    return definition.docstring.parse("google", warnings=False, **one_item)


def summary_of(definition: griffe.Object) -> str:
    """Returns the first paragraph of a docstring, on one line."""
    text = definition.docstring.value if definition.docstring else ""
    return " ".join(text.split("\n\n")[0].split())
