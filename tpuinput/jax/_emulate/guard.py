"""Stops a running step whose buffers the chip would misread."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tpuinput._spec.errors import BatchError, CapacityError
from tpuinput.jax._emulate.partitions import Input, Partitions, Site


class _Findings(NamedTuple):
    """Each is the largest over all partitions, minibatches and cores."""

    bad_pointers: int | Array
    spare_ids: int | Array
    outside_table: int | Array
    outside_batch: int | Array
    ids: int | Array
    unique_ids: int | Array


def checked(site: Site, given: Input) -> Input:
    """Returns the input, in such a way that nothing reads it before the check has passed."""
    room = given.max_minibatches(site)
    count = given.minibatches if site.contiguous else jnp.int32(1)

    def look(minibatch: int | Array, so_far: Array) -> Array:
        found = _findings(site, given.partitions(site, minibatch))
        return jnp.maximum(so_far, jnp.array(found, jnp.int32))

    nothing = jnp.zeros(len(_Findings._fields), jnp.int32)
    found = site.each_minibatch(jnp.minimum(count, room), look, nothing)
    # Every core learns of a fault, so that none is left waiting in an exchange.
    report = site.maximum(jnp.concatenate([jnp.stack([count, -count]), found]))
    allowed = _Findings(0, 0, 0, 0, site.max_ids, site.max_unique_ids)
    broken = (report > jnp.array([room, -1, *allowed])).any() | (report[0] != -report[1])
    zero = jax.ShapeDtypeStruct((), jnp.int32)
    refuse = partial(jax.pure_callback, partial(_refuse, site, room), zero)
    passed = jax.lax.cond(broken, refuse, lambda _: jnp.int32(0), report)
    return given._replace(pointers=given.pointers + passed, minibatches=count + passed)


def _findings(site: Site, found: Partitions) -> _Findings:
    def any_outside(values: Array, size: int) -> Array:
        return (found.real & ((values < 0) | (values >= size // site.per_core))).any()

    # An id's entries are adjacent. In jax-tpu-embedding's minibatches, the ids are not in order.
    is_new = jnp.diff(found.local_rows, prepend=-1) != 0
    return _Findings(
        (found.sizes < 0).any(),
        (found.sizes[:, site.shards :] > 0).any(),
        any_outside(found.local_rows, site.rows),
        any_outside(found.sample_ids, site.samples),
        found.sizes.max(),
        (found.real & is_new).sum(-1).max(),
    )


def _refuse(site: Site, room: int, report: Array) -> None:
    most, least, *rest = np.asarray(report).tolist()
    found = _Findings(*rest)
    table = f"The buffers for the stack of {site.rows * site.cores} rows"
    if not 0 < -least == most <= room:
        raise BatchError(
            f"{table} have from {-least} to {most} minibatches. All cores need the same number, "
            f"from 1 to the {room} that they have row pointers for: pack each step with agree, or "
            "all_reduce_interface."
        )
    faults = {
        "have row pointers that fall, or leave the buffer": found.bad_pointers,
        f"ask more than the {site.shards} SparseCores that run the operation": found.spare_ids,
        "hold ids outside the table": found.outside_table,
        "hold sample ids outside the batch": found.outside_batch,
    }
    for fault, present in faults.items():
        if present:
            raise BatchError(f"{table} {fault}. Pack with the specs and the devices of this step.")
    key, needed, limit = "max_ids_per_partition", found.ids, site.max_ids
    if needed <= limit:
        key, needed, limit = "max_unique_ids_per_partition", found.unique_ids, site.max_unique_ids
    raise CapacityError(
        f"{table} need {key}={needed}, and the step was compiled for {limit}. Pack with the "
        "step's limits, or compile it again after you change them."
    )
