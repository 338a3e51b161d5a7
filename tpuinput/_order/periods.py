"""`order_by`: groups files by the values that their folders give, and sorts the groups."""

import re
from collections.abc import Sequence
from decimal import Decimal

from tpuinput._sources.names import partitions_of, plain_name
from tpuinput._spec.checks import quoted
from tpuinput._spec.errors import SpecError
from tpuinput._storage.files import File

SortKey = tuple[str | Decimal, ...]


def columns_in(order_by: object) -> tuple[str, ...]:
    """Checks the argument `order_by`."""
    names = () if order_by is None else [order_by] if isinstance(order_by, str) else order_by
    if not isinstance(names, list | tuple) or not all(isinstance(x, str) and x for x in names):
        raise SpecError(
            f"order_by must be a partition column, or a list of them, not {order_by!r:.60}."
        )
    return tuple(names)


def is_folder_marker(file: File) -> bool:
    """Hadoop leaves such an empty object beside each folder of a bucket. It is in no period."""
    return not file.size and file.path.endswith("_$folder$")


def period_of(file: File, columns: Sequence[str]) -> tuple[SortKey, ...]:
    """Returns what a file is sorted by. Files for which it is equal are read together."""
    values = partitions_of(file) if columns else {}
    for name in columns:
        if plain_name(name) not in values:
            has = f"Its folders name {quoted(file.partitions)}. " * bool(values)
            raise SpecError(
                f'order_by needs each file in a folder such as "{name}=1", and the path of '
                f"{file.name} has none. {has}A column inside the files cannot order them."
            )
        if not values[plain_name(name)]:
            raise SpecError(
                f'{file.name} has no value for "{name}", so order_by cannot place it. Move it, or '
                "pass a pattern that leaves it out."
            )
    return tuple(natural_key(values[plain_name(name)] or "") for name in columns)


def natural_key(text: str) -> SortKey:
    """Sorts numbers by size, in text too: 2 comes before 10, and 2026-2-1 before 2026-10-1."""
    if re.fullmatch("[+-]?[0-9]+", text):
        return "", Decimal(text), ""
    parts = re.split("([0-9]+)", text)
    return tuple(Decimal(part) if number % 2 else part for number, part in enumerate(parts))
