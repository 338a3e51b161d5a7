"""Finds a plan's limits from sample batches."""

import dataclasses
import math
import reprlib
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

from tpuinput._batch.id_batch import RowsLike
from tpuinput._pack.pack import check_packable, measure
from tpuinput._pack.results import Stats
from tpuinput._plan.limits import ALIGNMENT, Limits, full_buffer_size
from tpuinput._plan.plan import Plan
from tpuinput._spec.checks import round_up
from tpuinput._spec.errors import BatchError, SpecError, within
from tpuinput._spec.nest import Nest
from tpuinput._spec.topology import num_sparsecores

MAX_HEADROOM = 1000
# A plan that splits gets a buffer with room for this many times the ids, and for the gaps of this
# many minibatches. Room for all 64 full minibatches would be sent to the TPU at every step.
_SPLIT_GROWTH = 2
_SPLIT_MINIBATCHES = 16


def fit_limits(plan: Plan, batches: Iterable[Nest[RowsLike]], *, headroom: float = 0.1) -> Plan:
    """Returns a copy of the plan, with limits that hold each of the given batches.

    Each limit is the largest that any batch needs, plus the headroom. Another batch may need
    more, so for training use `profile`, which fits limits for a whole run.

    If the plan has `on_overflow="split"`, each buffer gets room for twice as many ids, in 16
    minibatches.

    Args:
        plan: A `Plan` for a TPU with SparseCores. Any limits that it has are replaced.
        batches: An iterable of batches, each with one host's rows of ids, as `pack` takes them.
            The `(batch, mask)` pairs from `pad` and the dicts from `read` are accepted too.
        headroom: The fraction to add to each limit, from 0 to 1000. 0.1 adds a tenth.

    Returns:
        A `Plan` with `Limits` for every stack.

    Raises:
        BatchError: There are no batches, or an id breaks its feature's rules.
        ShapeError: A batch's structure or number of rows does not match the plan.
        SpecError: The plan has no SparseCores, or an argument is wrong.

    Example:
        >>> import tpuinput
        >>> from tpuinput import FeatureSpec, Plan, TableSpec, Topology
        >>> features = {"movie": FeatureSpec(TableSpec("movies", 100, 8))}
        >>> plan = Plan(features, Topology(1, 1, 2), global_batch_size=2)
        >>> batches = [{"movie": [[2, 4, 6], [1]]}, {"movie": [[5], [8]]}]
        >>> tpuinput.fit_limits(plan, batches, headroom=0).limits["movies"]
        Limits(max_ids_per_partition=3, max_unique_ids_per_partition=3, buffer_size_per_core=16)
    """
    check_packable(plan, needs_limits=False)
    check_headroom(headroom)
    if isinstance(batches, Mapping) or not isinstance(batches, Iterable):
        raise SpecError("batches must be an iterable of batches. For one batch, pass [batch].")
    peaks: dict[str, Stats] = {}
    for number, element in enumerate(batches):
        batch, mask = _batch_and_mask(element)
        with within(f"batch {number}"):
            stats = measure(plan, batch, mask)
        peaks = {name: peak(needs, peaks.get(name, needs)) for name, needs in stats.items()}
    if not peaks:
        raise BatchError("There are no batches to fit limits on. Was the iterator already used?")
    limits = {name: fitted_limits(plan, stats, headroom) for name, stats in peaks.items()}
    return dataclasses.replace(plan, limits=limits)


def check_headroom(headroom: object) -> None:
    if not isinstance(headroom, Real) or not 0 <= float(headroom) <= MAX_HEADROOM:
        raise SpecError(
            f"headroom must be a number from 0 to {MAX_HEADROOM}, such as 0.1 for a tenth more, "
            f"not {reprlib.repr(headroom)}."
        )


def peak(a: Stats, b: Stats) -> Stats:
    """Returns the larger of each need."""
    return Stats(
        max(a.max_ids_per_partition, b.max_ids_per_partition),
        max(a.max_unique_ids_per_partition, b.max_unique_ids_per_partition),
        max(a.buffer_size_per_core, b.buffer_size_per_core),
    )


def fitted_limits(plan: Plan, needs: Stats, headroom: float) -> Limits:
    """Returns the limits of one stack of `plan` for the peak of its needs."""

    def grown(size: int) -> int:
        # Rounded first, as 10 * 1.1 is a little over 11 in floating point.
        return max(1, math.ceil(round(size * (1 + float(headroom)), 6)))

    topology = plan.topology
    step = ALIGNMENT * topology.sparsecores_per_core
    max_ids, size = grown(needs.max_ids_per_partition), grown(needs.buffer_size_per_core)
    if plan.on_overflow == "split":
        size = _SPLIT_GROWTH * size + _SPLIT_MINIBATCHES * num_sparsecores(topology) * step
    size = min(round_up(size, step), full_buffer_size(max_ids, topology, plan.layout))
    return Limits(max_ids, grown(needs.max_unique_ids_per_partition), size)


def _batch_and_mask(element: Any) -> tuple[Any, Any]:
    # Ids are never bool, so no batch can be mistaken for either of these.
    if isinstance(element, tuple) and len(element) == 2 and _is_mask(element[1]):
        return element
    if isinstance(element, Mapping) and "features" in element and _is_mask(element.get("mask")):
        return element["features"], element["mask"]
    return element, None


def _is_mask(value: Any) -> bool:
    dtype = getattr(value, "dtype", None)
    return getattr(dtype, "name", None) == "bool"
