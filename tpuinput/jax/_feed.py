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
    r"""Returns a `grain.IterDataset` of batches that are already on the devices.

    It is `tpuinput.feed` for JAX. Every array of a batch is global, and is split by rows over all
    the mesh's axes. A Keras 3 model accepts the dataset as it is. All processes must create their
    iterators, and take each batch, together. An error in one process is raised in all.

    A batch is a dict with these keys:

    - `"packed"`, with SparseCores: the `PreprocessedInput` that the lookup and the update take.
    - `"replicated"`, with SparseCores: `(ids, weights)` by path, for the tables under
      `replicate_below`.
    - `"features"`, without SparseCores: clean `(ids, weights)` for each feature. Their width is the
      feature's `max_length`, or else the batch's longest row rounded up to a power of two. JAX
      compiles the step again for each new width.
    - `"sequences"`: a history's numbers. Integers are int32 unless `JAX_ENABLE_X64=1` is set. A
      larger number, such as a time in milliseconds, raises `BatchError` on all hosts.
    - The other keys of `tpuinput.feed`, such as `"dense"`, `"label"`, `"lengths"` and `"mask"`.
      Only `"keep"` stays on the host, with that host's rows.

    An iterator has Grain's `get_state`, `set_state` and `close`, and the `stats` of
    `tpuinput.feed`. Its state counts only the batches that you have taken, and resumes on any
    slice. Store the state with `ocp.args.JsonSave`. `grain.checkpoint` also works, but restores
    only on the same number of processes.

    In JAX's profiler, the background threads show as `tpuinput.read`, `tpuinput.gather` and
    `tpuinput.pack`. Your own thread shows `tpuinput.wait` and `tpuinput.to_devices`.

    SparseCores find an id's owner by its number in the slice, so the mesh must keep the order of
    `jax.devices()`. Build it as `jax.sharding.Mesh(np.array(jax.devices()), ("cores",))`, or
    reshape that array for several axes. `jax.make_mesh` and `mesh_utils.create_device_mesh` reorder
    a TPU's devices. `feed` cannot see your `shard_map`, so run a new model under `emulate` once.

    Args:
        config: A config from `load_config`, or its path.
        files: A path, glob, folder, URI or table in memory, or a list of them. Every process must
            get the same files.
        plan: A plan from `config.plan()`. With SparseCores it needs limits. The mesh's processes
            replace the plan's hosts, so one process can stand for a whole slice.
        mesh: A `jax.sharding.Mesh` with one device for each of the plan's cores. The default has
            all the devices, on one axis named `"cores"`. Without SparseCores, any order is allowed.
        ahead: How many batches to copy to the devices before you ask for them, from 0 to 64.
        **options: The keywords of `tpuinput.feed`, such as `epochs`, `shuffle` and `seed`. The mesh
            decides `host_index` and `agree`, so leave those out.

    Returns:
        A dataset of batches. Each iterator over it reads the files independently.

    Raises:
        SpecError: The mesh has another number of devices than the plan has cores, or the processes
            have unequal shares of it. With SparseCores, also: the devices are in another order than
            `jax.devices()`, or belong to several slices. Where there is no TPU to ask, a
            `MEGASCALE_NUM_SLICES` above 1 counts as several slices.

    Example:
        >>> import jax, numpy as np, tpuinput.jax
        >>> from pathlib import Path
        >>> mesh = jax.sharding.Mesh(np.array(tpuinput.jax.emulate("v5p-16")), ("cores",))
        >>> _ = Path("ratings.csv").write_text("userId,movieId,rating\n" + "1,2,4.5\n" * 40)
        >>> config = tpuinput.load_config("configs/movielens.toml")
        >>> limits = dict.fromkeys(["users", "movies"], tpuinput.Limits(8, 8))
        >>> plan = config.plan("v5p-16", global_batch_size=32, limits=limits)
        >>> batches = list(tpuinput.jax.feed(config, "ratings.csv", plan, mesh))
        >>> [int(batch["mask"].sum()) for batch in batches]
        [32, 8]
        >>> sorted(batches[0]["packed"].lhs_gains), len(batches[0]["label"].devices())
        (['movies', 'users'], 8)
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
        raise SpecError(f"The mesh decides {given[0]}, so leave that argument out.")
    shares = collections.Counter(device.process_index for device in mesh.devices.flat)
    hosts, cores = len(shares), shares[jax.process_index()]
    if set(shares.values()) != {cores} or hosts not in (1, jax.process_count()):
        raise SpecError(
            "The mesh must have only this process's devices, or the same number of devices from "
            "every process."
        )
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
