"""`pack`, for a `Plan`."""

from functools import partial

from numpy.typing import ArrayLike

from tpuinput._batch.id_batch import RowsLike
from tpuinput._batch.ids import read_feature, read_features
from tpuinput._batch.lengths import cleaned_lengths, sequences_among
from tpuinput._pack.engine import Engine
from tpuinput._pack.machine import MAX_THREADS
from tpuinput._pack.minibatches import Agree
from tpuinput._pack.results import Packed, Stats
from tpuinput._plan.plan import Plan, view_of
from tpuinput._spec.checks import quoted
from tpuinput._spec.errors import SpecError
from tpuinput._spec.nest import Nest


def pack(
    plan: Plan,
    batch: Nest[RowsLike],
    *,
    weights: Nest[RowsLike] | None = None,
    mask: ArrayLike | None = None,
    agree: Agree | None = None,
    num_threads: int | None = None,
) -> Packed:
    """Checks and cleans one host's batch of ids, and packs it into SparseCore buffers.

    It releases the GIL, and may be called from several threads and after a fork.

    Examples:
        >>> from tpuinput import FeatureSpec, Limits, TableSpec, Topology
        >>> features = {"item": FeatureSpec(TableSpec("items", 100, 8))}
        >>> limits = {"items": Limits(8, 8)}
        >>> plan = Plan(features, Topology(1, 1, 2), global_batch_size=2, limits=limits)
        >>> buffers = pack(plan, {"item": [[4, 10], [7]]}).buffers["items"]
        >>> buffers.embedding_ids[0, :2].tolist(), buffers.gains[0, :2].tolist()
        ([2, 5], [0.5, 0.5])

    Args:
        plan: A plan with limits for every stack.
        batch: `plan.per_host_batch_size` rows of ids for each feature, as for `to_ids`.
        weights: One weight for each id, as for `to_ids`.
        mask: The bool mask from `pad`. Rows marked False give no ids, and are not checked.
        agree: For `on_overflow="split"` on several hosts, a function that takes a small integer
            array and returns its element-wise maximum over all hosts. `tpuinput.tf.agree` and
            `tpuinput.jax.agree` supply one. All hosts must pack their steps in the same order.
        num_threads: The most threads to use. By default, the CPUs this process may run on.

    Returns:
        The buffers and statistics of each stack, the number of minibatches, and the lengths of
        sequence features. They are the caller's to keep: no later call writes to them.

    Raises:
        BatchError: An id or a weight breaks its feature's rules.
        ShapeError: The batch does not follow the features, or has the wrong number of rows.
        CapacityError: The batch passes a limit. The message gives the value it needs.
    """
    view = view_of(plan)
    engine: Engine = view.cache.get("engine") or engine_of(plan)
    threads = 0 if num_threads is None else num_threads
    is_sound = num_threads is None or (type(threads) is int and 0 < threads <= MAX_THREADS)
    short_cut = engine.pack_plain if is_sound and weights is None and mask is None else None
    leaves = view.structure.match(batch, "the batch") if short_cut else []
    if short_cut and (packed := short_cut(leaves, threads)):
        for leaf, path, spec in engine.sequences:
            packed.lengths[path] = cleaned_lengths(spec, read_feature(path, leaves[leaf]))
        return packed
    read = partial(read_features, view.structure, batch, weights)
    return engine.pack(read, mask, agree=agree, num_threads=num_threads)


def measure(plan: Plan, batch: Nest[RowsLike], mask: ArrayLike | None = None) -> dict[str, Stats]:
    """Returns the statistics that `pack` would, with no limits and no buffers."""
    check_packable(plan, needs_limits=False)
    view = view_of(plan)
    if "measurer" not in view.cache:
        view.cache["measurer"] = Engine(plan.topology, [*plan.stacks.values()], None)
    engine: Engine = view.cache["measurer"]
    return engine.pack(read_features(view.structure, batch, None), mask).stats


def engine_of(plan: Plan) -> Engine:
    engine: Engine | None = view_of(plan).cache.get("engine")
    if engine is None:
        check_packable(plan)
        engine = view_of(plan).cache["engine"] = Engine(
            plan.topology,
            [*plan.stacks.values()],
            plan.limits,
            layout=plan.layout,
            drop=plan.on_overflow == "drop",
            split=plan.on_overflow == "split",
            replicated=view_of(plan).replicated,
            sequences=sequences_among(view_of(plan).paths, view_of(plan).specs),
        )
    return engine


def check_packable(plan: Plan, *, needs_limits: bool = True) -> None:
    view_of(plan)
    if not plan.topology.sparsecores_per_core:
        raise SpecError(
            f"{plan.topology} has no SparseCores to pack for; v5p, v6e and TPU7x have them. On "
            "other TPUs, to_ids and shard prepare the input."
        )
    if needs_limits and len(plan.limits) < len(plan.stacks):
        missing = [name for name in plan.stacks if name not in plan.limits]
        raise SpecError(
            f"The plan has no limits for {quoted(missing)}, and they set the buffers' sizes. Use "
            "plan = fit_limits(plan, batches), or pass limits= to Plan."
        )
