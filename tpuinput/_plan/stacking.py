"""Decides which tables are looked up as one."""

import hashlib
import reprlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tpuinput._plan.stack import padded_dim, padded_rows
from tpuinput._spec.checks import INT32_MAX, quoted, suggest
from tpuinput._spec.errors import SpecError
from tpuinput._spec.specs import FeatureSpec, TableSpec, samples_per_row
from tpuinput._spec.topology import Topology

# Automatic stacks have the members and names that jax-tpu-embedding would give them, so its
# checkpoints and limits carry over.
MAX_ACTIVATION_BYTES = 2 * 2**20  # For one stack, on one SparseCore.
_MAX_NAME_LENGTH = 50

Groups = dict[str, tuple[str, ...]]
Stacking = str | Mapping[str, Sequence[str]] | None  # As `Plan` takes it.


@dataclass
class _OpenStack:
    names: list[str] = field(default_factory=list)
    activation_bytes: int = 0
    rows: int = 0


def automatic_groups(
    tables: Mapping[str, TableSpec], specs: Sequence[FeatureSpec], topology: Topology, batch: int
) -> Groups:
    """Puts each table in the first compatible stack with room. `batch` is one core's rows."""
    per_sparsecore = batch // (topology.sparsecores_per_core or 1)
    samples: Counter[str] = Counter()
    for spec in specs:
        samples[spec.table.name] += per_sparsecore * samples_per_row(spec)
    kinds: dict[tuple[int, str], list[_OpenStack]] = {}
    roomy: dict[tuple[int, str], list[_OpenStack]] = {}
    for name, table in tables.items():
        dim, rows = padded_dim(table, topology), padded_rows(table, topology)
        kind, size = (dim, table.combiner), 4 * dim * samples[name]
        candidates = roomy.setdefault(kind, [])
        for stack in candidates:
            has_memory = stack.activation_bytes + size <= MAX_ACTIVATION_BYTES
            if has_memory and stack.rows + rows <= INT32_MAX:
                break
        else:
            stack = _OpenStack()
            kinds.setdefault(kind, []).append(stack)
            candidates.append(stack)
        stack.names.append(name)
        stack.activation_bytes += size
        stack.rows += rows
        if stack.activation_bytes >= MAX_ACTIVATION_BYTES:
            candidates.remove(stack)

    groups: Groups = {}
    for stacks in kinds.values():
        for stack in stacks:
            if len(stack.names) > 1:
                name = _stack_name(stack.names)
                while name in tables or name in groups:
                    name += "_"
                groups[name] = tuple(stack.names)
    return groups


def _stack_name(table_names: list[str]) -> str:
    name = "_".join(table_names)
    if len(name) <= _MAX_NAME_LENGTH:
        return name
    return f"{name[:_MAX_NAME_LENGTH]}...{hashlib.sha256(name.encode()).hexdigest()[:12]}"


def explicit_groups(
    stacking: Stacking, tables: Mapping[str, TableSpec], topology: Topology
) -> Groups:
    """Checks the user's `{stack name: [table names]}`."""
    if not isinstance(stacking, Mapping):
        raise SpecError(
            'stacking must be None, "auto" or {stack name: [table names]}, '
            f"not {reprlib.repr(stacking)}."
        )
    groups: Groups = {}
    stack_of: dict[str, str] = {}
    for stack, names in stacking.items():
        if not isinstance(stack, str) or not stack:
            raise SpecError(f"A stack's name must be a non-empty string, not {stack!r}.")
        if not isinstance(names, list | tuple) or not names:
            raise SpecError(
                f'stack "{stack}" must list one or more table names, not {reprlib.repr(names)}.'
            )
        for name in names:
            if not isinstance(name, str) or name not in tables:
                raise SpecError(
                    f'stack "{stack}": no feature uses a table named "{name}".'
                    f"{suggest(name, tables)} The tables are {quoted(tables)}."
                )
            if name in stack_of:
                raise SpecError(
                    f'table "{name}" is listed in stack "{stack_of[name]}" and again in stack '
                    f'"{stack}". A table can be stacked once.'
                )
            stack_of[name] = stack
            _check_alike(stack, tables[names[0]], tables[name], topology)
        groups[stack] = tuple(names)
    for stack in groups:
        if stack in tables and stack not in stack_of:
            raise SpecError(
                f'stack "{stack}" has the name of a table that is not stacked. Rename the stack.'
            )
    return groups


def _check_alike(stack: str, first: TableSpec, other: TableSpec, topology: Topology) -> None:
    pair = f'stack "{stack}": tables "{first.name}" and "{other.name}" cannot be stacked'
    if first.combiner != other.combiner:
        raise SpecError(
            f'{pair}: their combiners are "{first.combiner}" and "{other.combiner}", and a stack '
            "can have only one. Put them in different stacks."
        )
    if padded_dim(first, topology) != padded_dim(other, topology):
        raise SpecError(
            f"{pair}: their dims, {first.dim} and {other.dim}, pad to "
            f"{padded_dim(first, topology)} and {padded_dim(other, topology)}, and a stack can "
            "have only one. Put them in different stacks, or give them the same dim."
        )
