"""`tpuinput.feed` as a Grain dataset of global arrays."""

import collections
import dataclasses
import functools
import reprlib
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tpuinput._config.model import Config
from tpuinput._feed.dense import dense_features
from tpuinput._feed.feed import feed as host_feed
from tpuinput._feed.narrowing import check_sequences_fit_int32
from tpuinput._pack.minibatches import Agree
from tpuinput._plan.plan import Plan, view_of
from tpuinput._spec.checks import whole_number
from tpuinput._spec.errors import SpecError
from tpuinput._storage.documents import Files, PathLike
from tpuinput.jax._agreement import agree
from tpuinput.jax._converters import to_input
from tpuinput.jax._meshes import check_devices

if TYPE_CHECKING:
    import grain

_MAX_AHEAD = 64


def feed(
    config: Config | PathLike,
    files: Files,
    plan: Plan,
    mesh: Mesh | None = None,
    *,
    ahead: int = 1,
    **options: Any,
) -> "grain.IterDataset":
    """Returns a `grain.IterDataset` of batches that are on the devices, ready for the step.

    Every array is global, and split by rows over all the mesh's axes. The processes must make
    their iterators, and take each batch, together. An iterator has Grain's `get_state`,
    `set_state` and `close`, and the `stats` of `tpuinput.feed`.

    Args:
        config: A config from `load_config`, or its path.
        files: As for `tpuinput.feed`.
        plan: A plan of the config's features. The mesh's processes take the place of its hosts.
        mesh: A `jax.sharding.Mesh` with one device for each of the plan's cores. With SparseCores,
            they must be of one slice, and in the order of `jax.devices()`. By default it has all
            the devices, on one axis named `"cores"`.
        ahead: The batches that are copied to the devices before they are asked for.
        **options: The keywords of `tpuinput.feed`, but for `host_index` and `agree`.

    Returns:
        A dataset of the dicts of `tpuinput.feed`. With SparseCores, `"packed"` is
        jax-tpu-embedding's `PreprocessedInput`, and `"replicated"` has `Packed.replicated`.
        Without, `"features"` has clean `(ids, weights)` for each feature, whose width is its
        `max_length`, or else the next power of two. Unless JAX has 64-bit types enabled, integer
        `"sequences"` are int32, and a batch with a larger number raises `BatchError`.
    """
    from tpuinput.jax._grain import FeedDataset  # Grain is slow to load; only this needs it.

    view_of(plan)
    mesh = Mesh(np.array(jax.devices()), ("cores",)) if mesh is None else mesh
    if not isinstance(mesh, Mesh):
        raise SpecError(f"mesh must be a jax.sharding.Mesh, not {reprlib.repr(mesh)}.")
    if plan.topology.sparsecores_per_core:
        check_devices("The mesh", list(mesh.devices.flat))
    if mesh.size != plan.topology.num_cores:
        raise SpecError(
            f"The plan is for {plan.topology.num_cores} cores, and the mesh has {mesh.size} "
            "devices. With no TPU, call tpuinput.jax.emulate before any other use of JAX."
        )
    if given := sorted(options.keys() & {"host_index", "agree"}):
        raise SpecError(f"{given[0]} follows from the mesh. Leave it out.")
    shares = collections.Counter(device.process_index for device in mesh.devices.flat)
    hosts, cores = len(shares), shares[jax.process_index()]
    if set(shares.values()) != {cores} or hosts not in (1, jax.process_count()):
        raise SpecError("The mesh must hold this process's devices, or as many of every process.")
    topology = dataclasses.replace(plan.topology, num_hosts=hosts, cores_per_host=cores)
    if topology != plan.topology:  # Limits are for a partition, and so hold on any hosts.
        plan = dataclasses.replace(plan, topology=topology)
    pooled = agree if hosts > 1 else None
    index = jax.process_index() if hosts > 1 else 0
    open_feed = functools.partial(
        host_feed, config, files, plan, host_index=index, agree=pooled, **options
    )
    rows = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    ahead = whole_number("ahead", ahead, minimum=0, maximum=_MAX_AHEAD)
    return FeedDataset(open_feed, functools.partial(_on_devices, plan, rows, pooled), ahead)


def _on_devices(
    plan: Plan, rows: NamedSharding, pooled: Agree | None, batch: dict[str, Any]
) -> dict[str, Any]:
    if not jax.config.jax_enable_x64:
        check_sequences_fit_int32(batch, pooled)
    if "packed" in batch:
        packed = batch["packed"]
        batch = batch | {"packed": to_input(packed), "replicated": packed.replicated}
    else:
        batch = batch | {"features": _dense(plan, batch, pooled)}
    kept = {key: batch.pop(key) for key in batch.keys() & {"keep"}}  # It stays on its host.
    placed: dict[str, Any] = jax.make_array_from_process_local_data(rows, batch)
    return placed | kept


def _dense(plan: Plan, batch: dict[str, Any], pooled: Agree | None) -> Any:
    view = view_of(plan)
    ids = view.structure.match(batch["features"], "the batch")
    return view.structure.unflatten(
        dense_features(view.paths, view.specs, ids, batch["mask"], pooled)
    )
