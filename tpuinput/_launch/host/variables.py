"""The environment variables of each kind of process on a host. --env overrides any of them.

In TensorFlow, one process on each host holds the chips: the trainer, or on a pod the server. It
gets:

- PJRT_DEVICE=TPU and NEXT_PLUGGABLE_DEVICE_USE_C_API=true.
- TF_PLUGGABLE_DEVICE_LIBRARY_PATH and TPU_LIBRARY_PATH: the `libtpu.so` of its Python's `libtpu`
  package; or else the host's value of the first variable; or else /lib/libtpu.so.
- TF_XLA_FLAGS: `--tf_mlir_enable_mlir_bridge=true`, before the host's flags. With no libtpu to be
  found, only this one is set.

A server also gets its place in the slice, and never TPU_LOAD_LIBRARY, even from --env. The trainer
on a pod gets TF_XLA_FLAGS and TPU_LOAD_LIBRARY=0. A JAX trainer gets only its place in the cluster.
"""

from __future__ import annotations

import re
from collections.abc import Mapping

_PLUGIN = ("PJRT_DEVICE", "NEXT_PLUGGABLE_DEVICE_USE_C_API", "TF_PLUGGABLE_DEVICE_LIBRARY_PATH")
_BRIDGE = "--tf_mlir_enable_mlir_bridge"
_MESH_PORT = "8476"


def for_chips(inherited: Mapping[str, str], libtpu: str | None) -> dict[str, str]:
    """For the one process that holds a host's chips: the trainer, or on a pod the server."""
    result = _with_bridge(inherited)
    result.pop("TPU_LOAD_LIBRARY", None)
    if libtpu:
        result.update(zip(_PLUGIN, ("TPU", "true", libtpu)))  # noqa: B905 (Python 3.8)
        result["TPU_LIBRARY_PATH"] = libtpu  # Or TensorFlow may also load the runtime's copy.
    return result


def for_client(inherited: Mapping[str, str]) -> dict[str, str]:
    """For the trainer on a pod, which must leave the chips to the server beside it."""
    result = {name: value for name, value in _with_bridge(inherited).items() if name not in _PLUGIN}
    return {**result, "TPU_LOAD_LIBRARY": "0", "TPU_WORKER_ID": "0"}


def for_import(inherited: Mapping[str, str]) -> dict[str, str]:
    """For trying an environment by itself, without touching the chips."""
    result = for_client(inherited)
    result.pop("PYTHONPATH", None)
    return {**result, "TPU_SKIP_MDS_QUERY": "1", "TF_USE_LEGACY_KERAS": "1", "JAX_PLATFORMS": "cpu"}


def of_place(tpu: str, addresses: list[str], index: int) -> dict[str, str]:
    """Tells libtpu where a server stands in its slice, as TensorFlow's own worker does."""
    result = {
        "CLOUD_TPU_TASK_ID": str(index),
        "TPU_HOSTNAME_OVERRIDE": addresses[index],
        "TPU_LOCK_DEVICE": "true",
        "TPU_MESH_CONTROLLER_ADDRESS": f"{addresses[0]}:{_MESH_PORT}",
        "TPU_MESH_CONTROLLER_PORT": _MESH_PORT,
    }
    if re.match(r"v[23]-", tpu):  # From v4 on, libtpu finds the shape itself.
        columns = 1 << (len(addresses).bit_length() - 1) // 2
        result["TPU_HOST_BOUNDS"] = f"{columns},{len(addresses) // columns},1"
        result["TPU_CHIPS_PER_HOST_BOUNDS"] = "2,2,1"
    return result


def of_jax_process(coordinator: str, count: int, index: int) -> dict[str, str]:
    """Tells JAX's trainer its place among the processes."""
    return {
        "JAX_COORDINATOR_ADDRESS": coordinator,
        "JAX_NUM_PROCESSES": str(count),
        "JAX_PROCESS_ID": str(index),
    }


def _with_bridge(inherited: Mapping[str, str]) -> dict[str, str]:
    flags = inherited.get("TF_XLA_FLAGS", "")
    if _BRIDGE not in flags:
        flags = f"{_BRIDGE}=true {flags}".strip()
    return {**inherited, "TF_XLA_FLAGS": flags}
