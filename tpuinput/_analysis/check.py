"""`check`: whether a job is fit to launch."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tpuinput._analysis.words import count_of, percent, size_of
from tpuinput._config.limits_file import load_limits
from tpuinput._config.model import Config
from tpuinput._pack.pack import check_packable
from tpuinput._plan.limits import ORDERS
from tpuinput._plan.memory import OPTIMIZER_SLOTS, memory_of
from tpuinput._plan.plan import Plan, check_tpu_of, coverage_of, view_of
from tpuinput._spec.checks import one_of
from tpuinput._spec.errors import Error
from tpuinput._spec.rules import REFIT
from tpuinput._spec.topology import Topology, parse_tpu
from tpuinput._storage.documents import PathLike

_LARGEST_SLICE = 16384  # The number in a TPU's name.


class Finding(NamedTuple):
    """The result of one of the checks that `check` makes.

    Attributes:
        name: What was checked: `"batch"`, `"memory"` or `"limits"`.
        ok: Whether the check passed.
        message: The figures that were checked. After a failure, it also says how to fix the job.
        warning: Whether the check passed without assuring that the job will run, as it does for a
            plan with no limits. The message then says how to get that assurance.

    Example:
        >>> import tpuinput
        >>> plan = tpuinput.load_config("configs/movielens.toml").plan()
        >>> [(one.name, one.ok, one.warning) for one in tpuinput.check(plan, "v5p-8")]
        [('batch', True, False), ('memory', True, False), ('limits', True, True)]
    """

    name: str
    ok: bool
    message: str
    warning: bool = False


def check(plan: Plan, tpu: str, *, optimizer: str = "sgd") -> list[Finding]:
    """Says whether a plan is fit to launch on a TPU, as `tpuinput check` does.

    It needs no TPU and reads no data.

    - `"batch"` passes if the plan's topology is that of the TPU.
    - `"memory"` passes if the padded float32 tables and the optimizer's state fit, spread evenly
      over the chips. Replicated tables count once for each copy. The rest of the model and its
      activations are not counted. A failure names a slice that is large enough.
    - `"limits"` is checked only for a TPU with SparseCores. It fails if `pack` would refuse the
      limits. It passes with a warning if there are none, if they cover file order only, as those of
      `fit_limits` do, or if they were fitted on a sample.

    Args:
        plan: The job's plan, with its limits if it has any.
        tpu: The slice's name, such as `"v5p-8"`.
        optimizer: The optimizer whose state counts as memory: `"sgd"`, `"adagrad"`,
            `"adagrad_momentum"`, `"adam"` or `"ftrl"`.

    Returns:
        A `Finding` for each check. The job is fit to launch if all are `ok`, and its limits hold
        for a whole run if none is a `warning`.

    Raises:
        SpecError: The name of the TPU or of the optimizer is unknown. A failed check raises
            nothing.

    Example:
        >>> from tpuinput import FeatureSpec, Plan, TableSpec, Topology, check
        >>> features = FeatureSpec(TableSpec("users", 2**31 - 2**20, 128))
        >>> plan = Plan(features, Topology.from_name("v6e-4"), global_batch_size=1024)
        >>> [finding.name for finding in check(plan, "v6e-4") if not finding.ok]
        ['memory']
    """
    view_of(plan)
    parse_tpu(tpu)
    one_of("optimizer", optimizer, list(OPTIMIZER_SLOTS))
    findings = [attempt("batch", lambda: _batch(plan, tpu))]
    findings += _memory_findings(plan, tpu, optimizer)
    return [*findings, _limits(plan)] if plan.topology.sparsecores_per_core else findings


def check_config(
    config: Config,
    tpu: str | None,
    num_hosts: int | None,
    global_batch_size: int | None,
    limits: Sequence[PathLike],
    optimizer: str,
) -> tuple[list[Finding], Plan | None]:
    """Like `check`, for a job that may not even have a plan. Returns the plan too, if it has."""
    name = tpu or config.tpu or ""
    try:
        plan = config.plan(tpu, num_hosts=num_hosts, global_batch_size=global_batch_size)
    except Error as error:
        # Memory does not depend on the batch, so one run can show both failures.
        memory = _memory_findings(config, name, optimizer)
        return [Finding("batch", False, str(error)), *memory], None
    try:
        plan = load_limits(plan, *limits) if limits else plan
    except Error as error:
        others = [one for one in check(plan, name, optimizer=optimizer) if one.name != "limits"]
        return [*others, Finding("limits", False, str(error))], plan
    return check(plan, name, optimizer=optimizer), plan


def attempt(name: str, function: Callable[[], str]) -> Finding:
    try:
        return Finding(name, True, function())
    except Error as error:
        return Finding(name, False, str(error))


def _batch(plan: Plan, tpu: str) -> str:
    check_tpu_of(plan, tpu)
    return (
        f"{count_of(plan.global_batch_size, 'row')} a step on {tpu}: "
        f"{plan.per_host_batch_size:,} a host, {plan.per_core_batch_size:,} a core."
    )


def _limits(plan: Plan) -> Finding:
    def warning(text: str) -> Finding:
        return Finding("limits", True, f"{text} {REFIT} fits limits for a whole run.", warning=True)

    if not plan.limits:
        return warning("There are no limits, so nothing says that a batch fits the SparseCores.")
    try:
        check_packable(plan)
    except Error as error:
        return Finding("limits", False, str(error))
    stacks, coverage = count_of(len(plan.limits), "stack"), coverage_of(plan.limits)
    if coverage is None or not set(coverage.orders).issuperset(ORDERS):
        return warning(
            f"The limits of {stacks} cover file order only, or the batches that fit_limits was "
            "given. Under another shuffle, any step may overflow."
        )
    holds = f"The limits of {stacks} hold for {count_of(coverage.steps, 'step')} in any order"
    if coverage.rows < coverage.total_rows:
        seen = f"{coverage.rows:,} of {count_of(coverage.total_rows, 'row')}"
        return warning(f"{holds}, but rest on a sample of {seen}. Without --sample,")
    rows = count_of(coverage.rows, "row")
    return Finding("limits", True, f"{holds}, of data like the {rows} profiled.")


def _smallest_plan(job: Plan | Config, tpu: str) -> Plan | None:
    """Returns a plan for the TPU with a batch that divides, or None if it can have no plan."""
    try:
        topology = Topology.from_name(tpu)
        size = topology.num_cores * max(topology.sparsecores_per_core, 1)
        return Plan(
            job.features, topology, global_batch_size=size, replicate_below=job.replicate_below
        )
    except Error:
        return None


def _memory_findings(job: Plan | Config, tpu: str, optimizer: str) -> list[Finding]:
    def need(name: str) -> int:
        other = _smallest_plan(job, name)
        return sum(memory_of(other, name, optimizer)[:2]) if other else 0

    if not (plan := _smallest_plan(job, tpu)):
        return []
    generation, chips = parse_tpu(tpu)
    used, capacity = need(tpu), generation.hbm_bytes_per_chip
    summary = (
        f"The tables take {size_of(used)} a chip with {optimizer}: {percent(used / capacity)} of "
        f"its {size_of(capacity)}."
    )
    if used <= capacity:
        return [Finding("memory", True, summary)]
    kind = tpu.strip().rpartition("-")[0]
    sizes = (2**power for power in range(_LARGEST_SLICE.bit_length()))
    larger = (f"{kind}-{size}" for size in sizes if size > chips * generation.count_per_chip)
    roomy = next((name for name in larger if 0 < need(name) <= capacity), None)
    table = max(view_of(plan).tables.values(), key=lambda t: t.vocabulary_size * t.dim)
    slices = f"{roomy} or larger" if roomy else "a TPU with more memory"
    largest = f'"{table.name}" ({table.vocabulary_size:,} x {table.dim})'
    message = f"{summary} Use {slices}; or cut the tables, of which the largest is {largest}."
    return [Finding("memory", False, message)]
