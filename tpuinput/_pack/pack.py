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

    The buffers equal those of jax-tpu-embedding and of TensorFlow's kernels. `pack` does the work
    of `to_ids` itself, so there is no need to call both.

    **Minibatches.** With `on_overflow="split"`, a batch that exceeds a limit is split by id. A
    hash puts each id in one of 64 buckets, and a minibatch is a range of buckets, so each id is
    updated once per step. `pack` makes the fewest minibatches that fit, and sorts such a batch
    twice. The hash is not jax-tpu-embedding's, so the minibatches differ from that library's but
    give the same activations. A split still fails if one bucket alone exceeds a limit, as a very
    common id can, or if the minibatches together exceed the buffer.

    **Threads.** `pack` releases the GIL. You may call it from several threads at once, and after
    `fork`. One large table keeps up to 16 threads busy for each of the host's SparseCores. The
    result is the same for any number of threads.

    **Memory.** A result's buffers are views of one block of memory. The block is reused only
    after its last view is gone, so you may keep a result for as long as you like, but keeping one
    array keeps the whole block. Freed blocks are cached, up to 1/16 of the machine's memory.

    Args:
        plan: A `Plan` for a TPU with SparseCores, with limits for every stack.
        batch: `plan.per_host_batch_size` rows of ids for each feature, in the structure of
            `plan.features` and in any form that `to_ids` accepts. `pad` fills up a short batch.
        weights: One weight for each id, in the same structure and forms. A feature that is None
            or left out has weights of 1.
        mask: A bool array that is True for real rows, as `pad` returns it. The other rows give no
            ids and are not checked.
        agree: Needed for `on_overflow="split"` on several hosts, which must all make the same
            minibatches. It is a function that returns the element-wise maximum of a small int32
            array over all hosts: pass `tpuinput.tf.agree(strategy)` or `tpuinput.jax.agree`. It
            is called once per step, and again if the step is split, so all hosts must pack their
            steps in the same order. If one host's batch is bad, every host raises an error and
            none is left waiting.
        num_threads: The most threads to use. The default is one for each CPU that this process
            may run on.

    Returns:
        A `Packed`, with each stack's buffers and statistics.

    Raises:
        BatchError: An id or a weight breaks its feature's rules.
        ShapeError: The batch's structure or number of rows does not match the plan.
        CapacityError: The batch exceeds a limit, and the message gives the limit that it needs.
            Or the buffers do not fit in memory.
        SpecError: The plan has no SparseCores or lacks limits, or `agree` is needed and missing.

    Example:
        >>> import tpuinput
        >>> from tpuinput import FeatureSpec, Limits, Plan, TableSpec, Topology
        >>> features = {"movie": FeatureSpec(TableSpec("movies", 100, 8))}
        >>> limits = {"movies": Limits(8, 8)}
        >>> plan = Plan(features, Topology(1, 1, 2), global_batch_size=2, limits=limits)
        >>> buffers = tpuinput.pack(plan, {"movie": [[4, 10], [7]]}).buffers["movies"]

        There are two SparseCores, so ids 4 and 10 are rows 2 and 5 of the first. The combiner is
        `"mean"`, so each has a gain of 0.5.

        >>> buffers.embedding_ids[0, :2].tolist(), buffers.gains[0, :2].tolist()
        ([2, 5], [0.5, 0.5])
    """
    view = view_of(plan)
    engine: Engine = view.cache.get("engine") or engine_of(plan)
    threads = 0 if num_threads is None else num_threads
    valid_threads = num_threads is None or (type(threads) is int and 0 < threads <= MAX_THREADS)
    short_cut = engine.pack_plain if valid_threads and weights is None and mask is None else None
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
