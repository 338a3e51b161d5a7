"""Runs TensorFlow's TPU bridge on a traced step, and reads what would go to the compiler."""

import re
from typing import NamedTuple

import tensorflow as tf

_HOST = "/job:localhost/replica:0/task:0/device:"
_PIPELINES = ("tf-replicated-clustering-bridge-v2", "tf-cluster-tpu-bridge-v2")  # Newest first.
_OPERATION = re.compile(r'"tf\.(\w+)"')
_CALL = re.compile(r'"tf_device\.cluster_func"\((?P<inputs>[^)]*)\).*?func = @(?P<name>\w+)')
_ARGUMENT = re.compile(r"%arg\d+: (tensor<(?:[^<>]|<[^<>]*>)*)")


class BridgedProgram(NamedTuple):
    text: str  # The whole module, in MLIR.
    operations: frozenset[str]  # Those that the cores run.
    round_trips: int  # How often the cores stop and wait for their host.
    unbounded: list[str]  # The cores' inputs whose size nothing bounds.


def program_of(step: tf.types.experimental.ConcreteFunction, cores: int) -> BridgedProgram:
    """Returns the program of a step that was traced under `stand_in.strategy`."""
    module = tf.mlir.experimental.convert_function(step, pass_pipeline="")
    module = re.sub(r"device:CPU:([1-9]\d*)", lambda cpu: f"device:TPU:{int(cpu[1]) - 1}", module)
    names = ["CPU:0", "TPU_SYSTEM:0", *(f"TPU:{core}" for core in range(cores))]
    devices = ", ".join(f'"{_HOST}{name}"' for name in names)
    module = module.replace(
        "module attributes {", f"module attributes {{tf.devices = [{devices}], ", 1
    )
    text = _bridged(module)
    operations, unbounded = [], []
    for call in _CALL.finditer(text):
        start = text.index(f"func.func private @{call['name']}(")
        heading, _, body = text[start:].partition("\n  }\n")[0].partition("\n")
        operations += _OPERATION.findall(body)
        caller = text[text.rindex("func.func", 0, call.start()) : call.start()]
        kinds = _ARGUMENT.findall(heading)
        for value, kind in zip(re.findall(r"%[\w#]+", call["inputs"]), kinds, strict=True):
            # A variable's shape is static, but is not in the module.
            is_variable = f'{value} = "tf.ReadVariableOp"' in caller
            if re.search(r"[?*]", kind) and "bounds" not in kind and not is_variable:
                unbounded.append(kind)
    return BridgedProgram(
        text, frozenset(operations), operations.count("_XlaHostComputeMlir"), unbounded
    )


def _bridged(module: str) -> str:
    *newer, oldest = _PIPELINES
    for pipeline in newer:
        try:
            return str(tf.mlir.experimental.run_pass_pipeline(module, pipeline))
        except tf.errors.InvalidArgumentError as error:
            if pipeline not in error.message:  # The bridge itself refused the step.
                raise
    return str(tf.mlir.experimental.run_pass_pipeline(module, oldest))
