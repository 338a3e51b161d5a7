"""Checks of single arguments, so that each kind of error message is written once."""

import difflib
import operator
import reprlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tpuinput._spec.errors import Error, ShapeError, SpecError

INT32_MAX = 2**31 - 1


def whole_number(
    name: str,
    value: Any,
    *,
    minimum: int = 1,
    maximum: int = INT32_MAX,
    error: type[Error] = SpecError,
) -> int:
    """Returns `value` as a plain int. NumPy integers and eager scalar tensors count as ints."""
    if type(value) is int and minimum <= value <= maximum:
        return value
    scalar = value.numpy() if hasattr(value, "numpy") else value
    try:
        if isinstance(scalar, bool | np.bool_):
            raise TypeError
        number = operator.index(scalar)
    except TypeError:
        raise error(f"{name} must be an integer, not {reprlib.repr(value)}.", value=value) from None
    if number < minimum:
        raise error(f"{name} must be at least {minimum}, not {number}.", value=number)
    if number > maximum:
        raise error(f"{name} must be at most {maximum}, not {number}.", value=number)
    return number


def one_of(name: str, value: Any, options: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in options:
        raise SpecError(
            f"{name} must be one of {quoted(options)}, not {reprlib.repr(value)}."
            + suggest(value, options),
            value=value,
        )


def check_divides(name: str, size: int, parts: int, what: str, remedy: str = "") -> None:
    """Raises if `size` is not a multiple of `parts`, and names the nearest sizes that are.

    Args:
        name: What the size is called, such as `global_batch_size`.
        size: The size.
        parts: The number of equal parts it must split into.
        what: The parts in words, such as `8 cores`.
        remedy: Another way to fix it, as a sentence.
    """
    if size % parts:
        below = size - size % parts
        nearest = f"sizes that do are {below} and" if below else "size that does is"
        raise ShapeError(
            f"{name} is {size}, which does not divide over {what}. "
            f"The nearest {nearest} {below + parts}. {remedy}".rstrip(),
            value=size,
        )


def suggest(word: object, known: Iterable[object]) -> str:
    """Returns ` Did you mean "..."?` for the nearest known word, or nothing if none is near."""
    by_lower = {str(name).lower(): name for name in known}
    near = difflib.get_close_matches(str(word).lower()[:200], by_lower, n=1)
    return f' Did you mean "{by_lower[near[0]]}"?' if near else ""


def quoted(names: Iterable[object], most: int = 8) -> str:
    """Lists names for a message, and cuts a long list short."""
    words = [f'"{name}"' for name in names]
    rest = f" and {len(words) - most} more" if len(words) > most else ""
    return ", ".join(words[:most]) + rest


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def per_table(
    what: str, value: Any, tables: Collection[str], *, optional: Collection[str] | None = None
) -> dict[str, Any]:
    """Returns `{table name: setting}` for every table.

    Args:
        what: The argument's name, for messages.
        value: One setting, or a dict of them by table name.
        tables: The tables' names.
        optional: The tables that a dict may leave out, by default all. Their setting is None.
    """
    if not isinstance(value, Mapping):
        return dict.fromkeys(tables, value)
    for name in value:
        if name not in tables:
            raise SpecError(
                f'{what} names "{name}", which is not a table.{suggest(name, tables)} '
                f"The tables are {quoted(tables)}."
            )
    optional = tables if optional is None else optional
    if missing := [name for name in tables if name not in value and name not in optional]:
        raise SpecError(f"{what} leaves out {quoted(missing)}. Give one for each table.")
    return {name: value.get(name) for name in tables}
