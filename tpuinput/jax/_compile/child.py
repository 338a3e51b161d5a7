"""The child process of `compile_check`: the only code here that loads libtpu.

It takes a TPU's name, an optimizer's name and a socket, and answers each plan or step sent over the
socket with a `Verdict`, or with the `SpecError` of a step that misuses its mesh.
"""

import resource
import signal
import sys
from multiprocessing.connection import Connection
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jax_tpu_embedding.sparsecore.lib.nn import embedding, embedding_spec
from jax_tpu_embedding.sparsecore.lib.nn.embedding_spec import OptimizerSpec
from jax_tpu_embedding.sparsecore.utils import utils

from tpuinput._plan.limits import buffer_size, pointers_per_core
from tpuinput._plan.plan import Plan
from tpuinput._spec.errors import SpecError
from tpuinput._spec.topology import parse_tpu
from tpuinput.jax._compile.process import OPTIMIZERS, Verdict, slice_shape
from tpuinput.jax._converters import to_feature_specs
from tpuinput.jax._emulate.programs import watch_programs

_AXIS = "cores"
_Variables = dict[str, embedding.EmbeddingVariables]


def main(tpu: str, optimizer_name: str, socket: str) -> None:
    """Answers plans until the parent closes the socket."""
    connection = Connection(int(socket))
    # One chip is less than the usual host of 2x2x1. JAX hands these options to libtpu as they are.
    bounds = {"chips_per_host_bounds": (1, 1, 1)} if parse_tpu(tpu)[1] == 1 else {}
    devices = topologies.get_topology_desc(slice_shape(tpu), "tpu", **bounds).devices
    watch_programs(devices, "Use the mesh that the step is given, or a reshape of its devices.")
    # The compiler aborts on some sizes, and the parent reports that. libtpu's own handlers would
    # offer the crash to a reporting service and write a core file.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for number in (signal.SIGABRT, signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL):
        signal.signal(number, signal.SIG_DFL)
    mesh = Mesh(np.array(devices), (_AXIS,), (AxisType.Auto,))
    optimizer = getattr(embedding_spec, OPTIMIZERS[optimizer_name])()
    connection.send(Verdict())
    while True:
        try:
            plan = connection.recv()
        except EOFError:
            return
        try:
            lowered = plan(mesh) if callable(plan) else lower_step(plan, mesh, optimizer)
            memory = lowered.compile().memory_analysis()
        except SpecError as error:
            connection.send(error)
        except jax.errors.JaxRuntimeError as error:
            connection.send(Verdict(refusal=str(error)))
        else:
            assert memory is not None  # Only a compiler that cannot count gives None.
            held = memory.argument_size_in_bytes + memory.temp_size_in_bytes
            fresh = memory.output_size_in_bytes - memory.alias_size_in_bytes
            # Versions of libtpu differ in which of the two counts has the SparseCores' scratch.
            connection.send(Verdict(hbm_bytes=max(held + fresh, memory.peak_memory_in_bytes)))


def lower_step(plan: Plan, mesh: Mesh, optimizer: OptimizerSpec) -> jax.stages.Lowered:
    """Lowers one lookup and one update of every stack, from shapes alone."""
    specs = to_feature_specs(plan, optimizer=optimizer)
    options = {
        "global_device_count": mesh.size,
        "num_sc_per_device": plan.topology.sparsecores_per_core,
        "enable_minibatching": plan.layout == "contiguous",
    }

    def step(inputs: embedding.PreprocessedInput, variables: _Variables) -> tuple[Any, _Variables]:
        activations = embedding.tpu_sparse_dense_matmul(inputs, variables, specs, **options)
        # The activations stand in for their gradients, which have the same shapes.
        return activations, embedding.tpu_sparse_dense_matmul_grad(
            activations, inputs, variables, specs, **options
        )

    parts = (PartitionSpec(_AXIS), PartitionSpec(_AXIS, None))
    shardings = (NamedSharding(mesh, parts[0]), utils.embedding_table_format(mesh, parts[1]))
    return jax.jit(
        jax.shard_map(step, mesh=mesh, in_specs=parts, out_specs=parts, check_vma=False),
        in_shardings=shardings,
        out_shardings=shardings,
        donate_argnums=1,  # Training updates its tables in place, so they count once.
    ).lower(_inputs(plan), _variables(plan, optimizer.slot_variables_count()))


def _inputs(plan: Plan) -> embedding.PreprocessedInput:
    def over_cores(size: int, dtype: type) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((plan.topology.num_cores * size,), dtype)

    sizes = {
        name: buffer_size(name, limits, plan.topology, plan.layout)
        for name, limits in plan.limits.items()
    }
    pointers = over_cores(pointers_per_core(plan.topology, plan.layout), np.int32)
    ids = {name: over_cores(size, np.int32) for name, size in sizes.items()}
    gains = {name: over_cores(size, np.float32) for name, size in sizes.items()}
    buffers = embedding.SparseDenseMatmulInput(dict.fromkeys(sizes, pointers), ids, ids, gains)
    return embedding.PreprocessedInput(buffers, over_cores(1, np.int32))


def _variables(plan: Plan, slots: int) -> _Variables:
    variables = {}
    for name, stack in plan.stacks.items():
        table = jax.ShapeDtypeStruct((stack.padded_vocabulary_size, stack.padded_dim), np.float32)
        variables[name] = embedding.EmbeddingVariables(table, (table,) * slots)
    return variables


if __name__ == "__main__":
    main(*sys.argv[1:])
