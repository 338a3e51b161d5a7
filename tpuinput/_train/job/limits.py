"""Limits that the trainer fits itself, raises when a batch passes them, and remembers."""

import contextlib
import dataclasses
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from tpuinput import CapacityError, Limits, Plan, profile
from tpuinput._batch.id_batch import Array
from tpuinput._console import tell
from tpuinput._pack.fit import fitted_limits
from tpuinput._pack.minibatches import Agree
from tpuinput._pack.pack import measure
from tpuinput._pack.results import Stats
from tpuinput._plan.limits import buffer_size
from tpuinput._storage.documents import Files
from tpuinput._storage.listing import Listing
from tpuinput._train.job.job import Job, rows_to_sample

_HEADROOM = 0.25  # More than `profile` adds, since each raise costs a compilation.
_KEYS = [field.name for field in dataclasses.fields(Limits)]
_UNIQUE = _KEYS.index("max_unique_ids_per_partition")
# Only the text of a framework's error tells that the device or its compiler ran out of room.
_NO_ROOM = re.compile("RESOURCE_EXHAUSTED|ResourceExhausted|No viable logical replica count")


def with_fitted_limits(job: Job) -> Job:
    """Returns the job with limits from a sample of its files, if it needs some and has none."""
    if not job.fits_limits:
        return job
    if job.plan.on_overflow == "drop":
        tell('with no --limits, on_overflow = "drop" drops nothing: the limits are raised instead.')
        job = job.with_plan(on_overflow="error")
    files: Files = job.files + [file for file in job.options.eval_files if file not in job.files]
    if job.time_split:  # A sample always has the last rows.
        files = Listing([*job.time_split.training, *job.time_split.held_out])
    found = profile(job.config, files, job.plan, sample=rows_to_sample(job.config, job.plan))
    tell(f"fitted the limits on {found.results['rows']:,} of {found.results['total_rows']:,} rows")
    return dataclasses.replace(job, plan=found.plan)


def raised_for(job: Job, batches: Iterable[tuple[Any, Array]], agree: Agree) -> Job | None:
    """Returns the job with limits that hold some batches, or None if it has such limits already.

    Args:
        job: One that fits its own limits.
        batches: The ids and the mask of each, from the hosts that this process reads for.
        agree: The maximum over the processes, which all call this together.
    """
    plan, limits = job.plan, _numbers(job.plan)
    needs = np.zeros_like(limits)
    for ids, mask in batches:
        found = measure(plan, ids, mask)
        needs = np.maximum(needs, [[getattr(found[s], key) for key in _KEYS] for s in plan.stacks])
    needs = agree(needs.astype(np.int32).ravel()).reshape(needs.shape)
    passed = needs > limits
    if not passed.any():
        return None
    if plan.on_overflow == "split":
        # A job splits because the unique ids must fit a SparseCore's own memory. So their limit is
        # raised only when nothing else is left to raise, and then by steps.
        needs[:, _UNIQUE] = np.minimum(needs, 2 * limits)[:, _UNIQUE]
        if np.delete(passed, _UNIQUE, axis=1).any():
            needs[:, _UNIQUE] = passed[:, _UNIQUE] = 0
    wanted = {
        name: dataclasses.astuple(fitted_limits(plan, Stats(*of_stack), _HEADROOM))
        for name, of_stack, over in zip(plan.stacks, needs.tolist(), passed, strict=True)
        if over.any()
    }
    return _at_least(job, wanted)


def changes(before: Plan, after: Plan) -> str:
    """Describes how the limits of a plan were raised."""
    stacks = []
    for name, old, new in zip(before.stacks, _numbers(before), _numbers(after), strict=True):
        raised = [f"{key} {a} to {b}" for key, a, b in zip(_KEYS, old, new, strict=True) if a < b]
        stacks += [f'stack "{name}": {", ".join(raised)}'] if raised else []
    return "; ".join(stacks)


def to_remember(plan: Plan) -> dict[str, Any]:
    """Returns raised limits as a checkpoint's record holds them, with what they hold for."""
    holds_for = {
        "cores": plan.topology.num_cores,
        "sparsecores_per_core": plan.topology.sparsecores_per_core,
        "global_batch_size": plan.global_batch_size,
        "on_overflow": plan.on_overflow,
        "stacks": {name: [t.name for t in stack.tables] for name, stack in plan.stacks.items()},
    }
    by_stack = dict(zip(plan.stacks, _numbers(plan).tolist(), strict=True))
    return {"holds_for": holds_for, "by_stack": by_stack}


def with_remembered(job: Job, saved: Mapping[str, Any] | None) -> Job:
    """Returns the job with the limits that an earlier run raised, if they are for its slice."""
    if saved and job.fits_limits and saved["holds_for"] == to_remember(job.plan)["holds_for"]:
        return _at_least(job, saved["by_stack"])
    return job


@contextlib.contextmanager
def advising(job: Job) -> Iterator[None]:
    """Adds to an error for lack of room what the trainer's user can do about the limits."""
    try:
        yield
    except Exception as error:
        ours = isinstance(error, CapacityError)
        if job.raised_limits and (ours or _NO_ROOM.search(f"{type(error).__name__} {error}")):
            may_split = job.plan.on_overflow != "split" and not job.drives_remote_hosts
            split = ', or set on_overflow = "split" and layout = "contiguous" in the config'
            raise CapacityError(
                "The limits were raised to hold a large batch, and now the job does not fit the "
                f"hardware. Use a smaller --global_batch_size{split * may_split}. Or "
                "start a new model, with a max_length and a truncate rule on the long features. "
                f"The cause: {str(error)[:1000]}"
            ) from None
        if ours and job.options.limits:
            error.args = (
                f"{error} The limits from --limits stay as they are. Without that flag, the "
                "trainer fits its own, and raises them as needed.",
            )
        raise


def _numbers(plan: Plan) -> Array:
    """Returns the limits as `[stacks, _KEYS]`."""
    rows = []
    for name, one in plan.limits.items():
        size = buffer_size(name, one, plan.topology, plan.layout)
        rows.append([one.max_ids_per_partition, one.max_unique_ids_per_partition, size])
    return np.array(rows)


def _at_least(job: Job, wanted: Mapping[str, Iterable[int]]) -> Job:
    limits = {
        name: Limits(*map(max, now, wanted.get(name, now)))
        for name, now in zip(job.plan.stacks, _numbers(job.plan).tolist(), strict=True)
    }
    job = dataclasses.replace(job, raised_limits=True)
    with advising(job):
        return job.with_plan(limits=limits)
