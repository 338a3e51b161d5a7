"""Refuses a program whose mesh would give wrong vectors on a TPU.

Each table is traced back to the `in_specs` that split it. An eager `shard_map` compiles one
operation at a time, under specs of JAX's own, so there the user's `in_specs` are out of sight.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxprs_in_params
from jax.sharding import PartitionSpec

from tpuinput._spec.checks import quoted
from tpuinput._spec.errors import SpecError
from tpuinput.jax import _compat
from tpuinput.jax._emulate.lowering import tables_of
from tpuinput.jax._meshes import HOW_TO_SPLIT, check_devices

# By platform: all its devices in order, and how to get a mesh of them.
_WATCHED: dict[str, tuple[Sequence[jax.Device], str]] = {}

_Split = tuple[PartitionSpec, ...]  # An array's entry in `in_specs` of each map around it.


class _Exchange(NamedTuple):
    """A lookup or an update."""

    splits: list[list[_Split]]  # For the table and each slot: those of the arguments it may be.
    maps: tuple[JaxprEqn, ...]  # The calls of shard_map or pmap around it, from the outside in.


def watch_programs(devices: Sequence[jax.Device], advice: str = "") -> None:
    """Checks each program that is lowered for some of these devices from now on."""
    _WATCHED[devices[0].platform] = devices, advice
    _compat.check_lowered_programs(_check_program)


def _check_program(jaxpr: Jaxpr) -> Callable[[Sequence[jax.Device]], None]:
    exchanges = list(_exchanges(jaxpr, (), {}))
    for exchange in exchanges:
        if exchange.maps:  # With no map, buffers for several cores have the wrong shape.
            _check_mapping(exchange)

    def check_order(devices: Sequence[jax.Device]) -> None:
        if exchanges and devices and (watched := _WATCHED.get(devices[0].platform)):
            check_devices("A lookup or an update", devices, *watched)

    return check_order


def _exchanges(
    jaxpr: Jaxpr, maps: tuple[JaxprEqn, ...], splits: dict[Var, list[_Split]]
) -> Iterator[_Exchange]:
    """`splits` starts with the arguments. A result inherits from the operands of its shape."""

    def splits_of(value: Any) -> list[_Split]:
        return splits.get(value, []) if isinstance(value, Var) else []

    def inherited(result: Var, operands: Sequence[Any]) -> list[_Split]:
        found = (split for one in operands for split in splits_of(one) if _is_alike(one, result))
        return list(dict.fromkeys(found))

    for equation in jaxpr.eqns:
        if tables := tables_of(equation):
            yield _Exchange(list(map(splits_of, tables)), maps)
            splits.update(zip(equation.outvars, map(splits_of, tables), strict=True))
            continue
        for inner in jaxprs_in_params(equation.params):
            if equation.primitive.name == "shard_map":
                arguments = zip(
                    inner.invars, equation.invars, equation.params["in_specs"], strict=True
                )
                given = {
                    var: [(*split, spec) for split in (splits_of(outer) if maps else [()])]
                    for var, outer, spec in arguments
                }
                yield from _exchanges(inner, (*maps, equation), given)
            else:  # A call, a loop or a branch passes its last operands on.
                pairs = zip(reversed(inner.invars), reversed(equation.invars), strict=False)
                yield from _exchanges(
                    inner, maps, {var: inherited(var, [outer]) for var, outer in pairs}
                )
        if maps:
            splits.update({var: inherited(var, equation.invars) for var in equation.outvars})


def _check_mapping(exchange: _Exchange) -> None:
    call = exchange.maps[0].params
    axes = [axis for axis, size in call["mesh"].shape.items() if size > 1]
    mapped = {axis for one in exchange.maps for axis in _compat.mapped_axes(one)}
    if left_out := [str(axis) for axis in axes if axis not in mapped]:
        raise SpecError(
            f"A lookup or an update is not mapped over the mesh's {quoted(left_out)}, and "
            "SparseCores exchange ids among all the devices. Leave axis_names out of "
            f"jax.shard_map. {HOW_TO_SPLIT}."
        )
    for splits in exchange.splits:  # A table that the mapped function makes has none.
        if splits and all(_row_axes(split, axes) != axes for split in splits):
            raise SpecError(
                f"A table goes into jax.shard_map as {' and then '.join(map(str, splits[0]))}, on "
                f"a mesh of {dict(call['mesh'].shape)}, so ids would get other ids' vectors. "
                f"{HOW_TO_SPLIT}."
            )


def _is_alike(first: Any, second: Any) -> bool:
    """Compares two arrays' types. `jax.pmap` adds and removes a leading axis of size 1."""
    one, other = (getattr(value.aval, "shape", None) for value in (first, second))
    if one is None or other is None:
        return False
    return first.aval.dtype == second.aval.dtype and (
        one in (other, (1, *other)) or other == (1, *one)
    )


def _row_axes(split: _Split, axes: list[Any]) -> list[Any]:
    """Returns those of `axes` that split the rows, in the specs' order."""
    entries = [spec[0] for spec in split if len(spec)]
    named = (axis for rows in entries for axis in (rows if isinstance(rows, tuple) else (rows,)))
    return [axis for axis in named if axis in axes]
