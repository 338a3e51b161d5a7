"""Refuses devices on which SparseCores would look ids up in the wrong place.

A buffer names an id's owner by its number in the slice, and the chips know nothing of a mesh. So
part `i` of a stack must be on device `i` of one slice.
"""

import os
import reprlib
from collections.abc import Sequence

import jax

from tpuinput._spec.errors import SpecError

_ONE_SLICE = "Chips exchange ids only within a slice, so run the job on one"
HOW_TO_SPLIT = (
    "Split a table's rows over all the mesh's axes in their order, with "
    "PartitionSpec(mesh.axis_names, None)"
)


def check_one_slice(devices: Sequence[jax.Device] = ()) -> None:
    """Refuses devices of several slices. Where there is no TPU to ask, the environment decides."""
    is_tpu = any(device.platform == "tpu" for device in devices)
    slices = {getattr(device, "slice_index", 0) for device in devices}
    # Other devices get a slice_index for each machine, and several machines can emulate one slice.
    if len(slices) > 1 and (is_tpu or jax.process_count() == 1):
        raise SpecError(f"The devices belong to {len(slices)} slices. {_ONE_SLICE}.")
    count = os.environ.get("MEGASCALE_NUM_SLICES", "").strip()
    if not is_tpu and count.isdecimal() and int(count) > 1:
        raise SpecError(
            f"MEGASCALE_NUM_SLICES says that this job has {count} slices. {_ONE_SLICE}, without "
            "that variable."
        )


def check_devices(
    what: str, devices: Sequence[jax.Device], known: Sequence[jax.Device] = (), advice: str = ""
) -> None:
    """Refuses devices of several slices, or in another order than `known`, by default JAX's own.

    Some of JAX's devices may be missing, as jax-tpu-embedding's layers allow.
    """
    check_one_slice(devices)
    known = known or jax.devices(devices[0].platform)
    ids = [device.id for device in devices]
    used = set(ids)
    wanted = [device.id for device in known if device.id in used]
    if ids != wanted:
        ordered = "jax.devices()"
        if len(ids) < len(known):
            ordered = "sorted(mesh.devices.flat, key=jax.devices().index)"
        advice = advice or (
            f'Build the mesh as jax.sharding.Mesh(np.array({ordered}), ("cores",)). '
            "jax.make_mesh and mesh_utils.create_device_mesh reorder a TPU's devices."
        )
        raise SpecError(
            f"{what} is on the devices {reprlib.repr(ids)}, and SparseCores need them in the order "
            f"{reprlib.repr(wanted)}, or ids get other ids' vectors. {advice}"
        )
