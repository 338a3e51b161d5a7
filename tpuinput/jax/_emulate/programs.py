"""Refuses a program whose mesh the chips would get wrong, and CPU devices would get right."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from tpuinput._spec.checks import quoted
from tpuinput._spec.errors import SpecError
from tpuinput.jax import _compat
from tpuinput.jax._emulate.lowering import table_of
from tpuinput.jax._meshes import HOW_TO_SPLIT, check_devices

# By platform: all its devices in order, and how to get a mesh of them.
_WATCHED: dict[str, tuple[Sequence[jax.Device], str]] = {}


class _Exchange(NamedTuple):
    """A lookup or an update."""

    table: jax.core.ShapedArray  # One device's part.
    maps: tuple[JaxprEqn, ...]  # The calls of shard_map or pmap around it, from the outside in.


def watch_programs(devices: Sequence[jax.Device], advice: str = "") -> None:
    """Checks each program that is lowered for some of these devices from now on."""
    _WATCHED[devices[0].platform] = devices, advice
    _compat.check_lowered_programs(_check_program)


def _check_program(jaxpr: Jaxpr) -> Callable[[Sequence[jax.Device]], None]:
    exchanges = list(_exchanges(jaxpr, ()))
    for exchange in exchanges:
        if exchange.maps:  # With no map, buffers for several cores have the wrong shape.
            _check_mapping(exchange)

    def check_order(devices: Sequence[jax.Device]) -> None:
        if exchanges and devices and (watched := _WATCHED.get(devices[0].platform)):
            check_devices("A lookup or an update", devices, *watched)

    return check_order


def _exchanges(jaxpr: Jaxpr, maps: tuple[JaxprEqn, ...]) -> Iterator[_Exchange]:
    for equation in jaxpr.eqns:
        if (table := table_of(equation)) is not None:
            yield _Exchange(table, maps)
            continue
        around = (*maps, equation) if equation.primitive.name == "shard_map" else maps
        for inner in jaxprs_in_params(equation.params):
            yield from _exchanges(inner, around)


def _check_mapping(exchange: _Exchange) -> None:
    call, table = exchange.maps[0].params, exchange.table
    axes = [axis for axis, size in call["mesh"].shape.items() if size > 1]
    mapped = {axis for one in exchange.maps for axis in _compat.mapped_axes(one)}
    if left_out := [str(axis) for axis in axes if axis not in mapped]:
        raise SpecError(
            f"A lookup or an update is not mapped over the mesh's {quoted(left_out)}, and "
            "SparseCores exchange ids among all the devices. Leave axis_names out of "
            f"jax.shard_map. {HOW_TO_SPLIT}."
        )
    # The table is among the arguments of its shape, unless the mapped function makes it.
    specs = [
        spec
        for spec, argument in zip(call["in_specs"], call["jaxpr"].invars, strict=True)
        if _could_be(argument.aval, table)
    ]
    if len(exchange.maps) == 1 and specs and all(_row_axes(one, axes) != axes for one in specs):
        raise SpecError(
            f"A table goes into jax.shard_map as {specs[0]}, on a mesh of "
            f"{dict(call['mesh'].shape)}, so ids would get other ids' vectors. {HOW_TO_SPLIT}."
        )


def _could_be(argument: Any, table: jax.core.ShapedArray) -> bool:
    shape = getattr(argument, "shape", None)
    return shape in (table.shape, (1, *table.shape)) and argument.dtype == table.dtype


def _row_axes(spec: jax.sharding.PartitionSpec, axes: list[Any]) -> list[Any]:
    """Returns those of `axes` that split the rows, in the spec's order."""
    rows = spec[0] if len(spec) else None
    return [axis for axis in (rows if isinstance(rows, tuple) else (rows,)) if axis in axes]
