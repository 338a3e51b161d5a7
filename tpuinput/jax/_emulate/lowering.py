"""Gives each of jax-tpu-embedding's primitives a lowering for CPUs. The TPU's stays as it is."""

import importlib
import math
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn, Primitive
from jax.extend.mlir import ir
from jax.interpreters import mlir
from jax.interpreters.mlir import LoweringRuleContext as _Context
from jax_tpu_embedding.sparsecore.lib.core import primitives

from tpuinput._spec.errors import Error
from tpuinput.jax import _compat
from tpuinput.jax._emulate import operations
from tpuinput.jax._emulate.optimizers import row_function
from tpuinput.jax._emulate.partitions import Input, Site

_INPUTS = len(Input._fields)
_Values = Sequence[ir.Value]


def register(per_core: int) -> None:
    """Makes each CPU device run the operations as a core with so many SparseCores."""
    for primitive in peer_primitives():
        mlir.register_lowering(primitive, partial(rule_for(primitive), per_core), platform="cpu")


def peer_primitives() -> Iterator[Primitive]:
    for found in pkgutil.iter_modules(primitives.__path__):
        module = importlib.import_module(f"{primitives.__name__}.{found.name}")
        yield from (value for value in vars(module).values() if isinstance(value, Primitive))


def rule_for(primitive: Primitive) -> Callable[..., _Values]:
    name = primitive.name
    if "_grad_with_" in name or "_optimizer_grad" in name:
        return _update
    others: dict[str, Callable[..., _Values]] = {
        "sparse_dense_matmul_csr": _lookup,
        "sparse_dense_matmul_activation_unstack": _unstack,
        "sparse_dense_matmul_gradient_stack": _stack,
    }
    return others.get(name, _unknown)


def tables_of(equation: JaxprEqn) -> Sequence[Any]:
    """Returns the table and the slots that a lookup or an update takes. Others take none."""
    name, rest = equation.primitive.name, equation.invars[_INPUTS:]
    rule, count = (
        "sparse_dense_matmul" in name and rule_for(equation.primitive),
        len(equation.outvars),
    )
    if rule is _update:
        return list(rest[:count] if "_grad_with_" in name else rest[-count:])
    return list(rest[:1]) if rule is _lookup else []


def _lookup(per_core: int, context: _Context, *operands: ir.Value, **params: Any) -> _Values:
    site = _site(per_core, context, params, operands[-1], params["device_batch_size"])

    def body(*values: Array) -> list[Array]:
        given, table = Input(*values[:_INPUTS]), values[_INPUTS]
        return [operations.lookup(site, given, table, params.get("quantization_config"))]

    return _lower(context, body, operands)


def _update(per_core: int, context: _Context, *operands: ir.Value, **params: Any) -> _Values:
    function, settings = row_function(context, operands, params)
    count, rest = len(context.avals_out), operands[_INPUTS:]
    if "_grad_with_" in context.primitive.name:
        variables, gradients = rest[:count], rest[count]
    else:
        variables, gradients = rest[-count:], rest[0]
    site = _site(per_core, context, params, variables[0], gradients.type.shape[0])

    def body(*values: Array) -> list[Array]:
        given, (gradients, *arrays) = Input(*values[:_INPUTS]), values[_INPUTS:]
        row_update = partial(function, settings=arrays[count:])
        return operations.update(site, given, arrays[:count], gradients, row_update)

    return _lower(context, body, [*operands[:_INPUTS], gradients, *variables, *settings])


def _unstack(per_core: int, context: _Context, stacked: ir.Value, **params: Any) -> _Values:
    sizes, dims = params["per_feature_batch_sizes"], params["per_feature_dims"]
    return _lower(context, partial(operations.unstack, per_core, sizes, dims), [stacked])


def _stack(per_core: int, context: _Context, *parts: ir.Value, **params: Any) -> _Values:
    dim = params["stacked_feature_dim"]
    return _lower(context, lambda *values: [operations.stack(per_core, values, dim)], parts)


def _unknown(_: int, context: _Context, *operands: ir.Value, **params: Any) -> _Values:
    raise Error(
        f'tpuinput cannot emulate "{context.primitive.name}". It supports {_compat.SUPPORTED}.'
    )


def _site(
    per_core: int,
    context: _Context,
    params: dict[str, Any],
    table: ir.Value,
    samples: int,
) -> Site:
    mapped = context.module_context.axis_context
    sizes = mapped.mesh.shape if isinstance(mapped, mlir.SPMDAxisContext) else {}
    axes = tuple(axis for axis in sizes if axis in mapped.manual_axes)
    return Site(
        axes,
        math.prod(sizes[axis] for axis in axes),
        per_core,
        bool(params.get("enable_minibatching")),
        int(params["max_ids_per_partition"]),
        int(params["max_unique_ids_per_partition"]),
        table.type.shape[0],
        int(samples),
    )


def _lower(context: _Context, body: Callable[..., list[Array]], operands: _Values) -> _Values:
    def shaped(*values: Array) -> list[Array]:
        pairs = zip(body(*values), context.avals_out, strict=True)
        return [value.reshape(aval.shape).astype(aval.dtype) for value, aval in pairs]

    dtypes = {mlir.dtype_to_ir_type(np.dtype(kind)): kind for kind in ("int32", "float32", "bool")}
    kinds = [ir.RankedTensorType(operand.type) for operand in operands]
    avals = [jax.core.ShapedArray(tuple(k.shape), np.dtype(dtypes[k.element_type])) for k in kinds]
    with _compat.plain_tracing():
        return list(mlir.lower_fun(shaped)(context.replace(avals_in=avals), *operands))
