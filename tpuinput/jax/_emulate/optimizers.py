"""Runs the same function that jax-tpu-embedding hands the chip to update a row.

An update is lowered to a custom call that names such a function. We let the library write both,
keep the function and erase the call. So no optimizer's arithmetic is repeated here.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo
from jax.interpreters import mlir

from tpuinput.jax import _compat


@dataclass(frozen=True)
class RowFunction:
    """A function in the module, of a gradient, the variables' rows and the hyperparameters."""

    name: str
    shape: tuple[int, ...]  # Of each argument and result.
    returns_tuple: bool

    def __call__(
        self, gradient: Array, rows: Sequence[Array], settings: Sequence[Array]
    ) -> list[Array]:
        arguments = [part.reshape(self.shape) for part in (gradient, *rows)]
        arguments += [jnp.broadcast_to(setting.reshape(()), self.shape) for setting in settings]
        results = _call.bind(*arguments, function=self, count=len(rows))
        return [result.reshape(gradient.shape) for result in results]


def row_function(
    context: mlir.LoweringRuleContext, operands: Sequence[ir.Value], params: dict[str, Any]
) -> tuple[RowFunction, list[ir.Value]]:
    """Returns an update's function, and the values of its hyperparameters."""
    module = context.module_context.module
    params = params | {"computation_name": f"row_update_{len(module.body.operations)}"}
    results = _compat.tpu_lowering(context.primitive)(context, *operands, **params)
    elements = [(r if isinstance(r, ir.Value) else r[0]).owner for r in results]
    call = elements[0].operands[0].owner
    name = ir.FlatSymbolRefAttr(call.attributes["called_computations"][0]).value
    kind = ir.SymbolTable(module.operation)[name].type
    settings = list(call.operands)[1 + len(results) - len(kind.inputs) :]
    for operation in (*elements, call):
        operation.erase()
    shape = tuple(kind.inputs[0].shape)
    return RowFunction(name, shape, isinstance(kind.results[0], ir.TupleType)), settings


def _lower_call(
    _: mlir.LoweringRuleContext, *arguments: ir.Value, function: RowFunction, count: int
) -> list[ir.Value]:
    kinds = [arguments[0].type] * count
    if not function.returns_tuple:
        return list(func.CallOp(kinds, function.name, list(arguments)).results)
    whole = func.CallOp([ir.TupleType.get_tuple(kinds)], function.name, list(arguments)).result
    return [stablehlo.get_tuple_element(whole, index) for index in range(count)]


_call = Primitive("tpuinput_row_update")
_call.multiple_results = True
_call.def_abstract_eval(lambda gradient, *_, function, count: [gradient] * count)
mlir.register_lowering(_call, _lower_call)
