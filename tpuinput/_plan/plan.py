"""The plan: specs, a topology and a batch size, with everything that follows from them."""

import reprlib
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any, TypeVar

from tpuinput._plan.limits import Coverage, Limits, buffer_size
from tpuinput._plan.stack import Replicated, Stack, lay_out, replicated_features
from tpuinput._plan.stacking import Groups, Stacking, automatic_groups, explicit_groups
from tpuinput._spec.checks import check_divides, one_of, quoted, suggest, whole_number
from tpuinput._spec.errors import SpecError
from tpuinput._spec.nest import Structure
from tpuinput._spec.specs import Features, FeatureSpec, TableSpec, flatten_features, tables_of
from tpuinput._spec.topology import Topology, num_sparsecores

OVERFLOW_MODES = ("error", "drop", "split")
LAYOUTS = ("sliced", "contiguous")

_V = TypeVar("_V")


class FrozenMap(Mapping[str, _V]):
    """A dict that cannot change. Unlike `MappingProxyType`, it hashes and pickles."""

    def __init__(self, items: Mapping[str, _V]) -> None:
        self._items = dict(items)

    def __getitem__(self, key: str) -> _V:
        return self._items[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __hash__(self) -> int:
        return hash(frozenset(self._items.items()))

    def __repr__(self) -> str:
        return repr(self._items)


class FittedLimits(FrozenMap[Limits]):
    """A plan's limits with their `Coverage`, which `dataclasses.replace` keeps too."""

    def __init__(self, items: Mapping[str, Limits], coverage: Coverage | None) -> None:
        super().__init__(items)
        self.coverage = coverage


def coverage_of(limits: Mapping[str, Limits] | None) -> Coverage | None:
    return limits.coverage if isinstance(limits, FittedLimits) else None


@dataclass(frozen=True, eq=False)
class PlanView:
    """The parts of a plan that only other layers of the library read. `view_of` returns it."""

    structure: Structure
    specs: tuple[FeatureSpec, ...]  # In leaf order.
    tables: Mapping[str, TableSpec]  # In order of first use.
    replicated: tuple[Replicated, ...]  # In leaf order.
    cache: dict[str, Any]  # For what they derive, such as the kernel's form of the plan.

    @property
    def paths(self) -> tuple[str, ...]:
        return self.structure.paths


class _Derived:
    """What a plan computes. It is a base class so that `Plan`'s fields are only its arguments."""

    _view: PlanView
    _stacks: Mapping[str, Stack]

    @property
    def features(self) -> Any:
        return self._view.structure.unflatten(self._view.specs)


@dataclass(frozen=True, init=False, eq=False)
class Plan(_Derived):
    """How a job's batch is split over the cores, and how its ids are laid out for the SparseCores.

    A plan is frozen, hashable and picklable. Its arguments are also its attributes, and
    `dataclasses.replace` makes a changed copy. All hosts of a job must use the same plan.

    **Stacking.** A stack is one lookup on the chip, however many tables it has. Its tables must
    have the same combiner, and the same `dim` once that is padded to a multiple of 8. `"auto"`
    makes the same stacks as jax-tpu-embedding, with the same names: each table joins the first
    compatible stack whose activations stay within 2 MiB per SparseCore, and whose rows stay
    within int32. A stack has one optimizer, so list the stacks yourself if your tables have
    different ones. Limits belong to stacks, so fit them again after you change the stacking.

    **Overflow.** `on_overflow` says what `pack` does with a batch that exceeds a limit:

    | `on_overflow` | Effect |
    |---|---|
    | `"error"` | Raises `CapacityError`, with the limit that the batch needs. |
    | `"drop"` | Drops and counts the ids past the end of a full partition or buffer. |
    | `"split"` | Splits the batch into up to 64 minibatches, and loses no id. See `pack`. |

    **Small tables.** A table of 3 rows puts all its load on 3 SparseCores, and the step waits for
    them. `replicate_below` keeps such tables off the SparseCores: every core holds a copy and
    gathers from it. A replicated table is in no stack and needs no limits. Its features have a
    fixed width: `max_length`, or one id per row if that is None. `profile` recommends a value.

    | Caller | What it does with a replicated feature |
    |---|---|
    | `lookup`, `keras.TPUEmbedding(plan=)`, the trainer | Gives the same activations. |
    | `pack`, `feed` | Puts it in `Packed.replicated`. |
    | `tf.pack` | Makes `buffers` the pair `(buffers, replicated)`. |
    | `tf.to_feature_configs` | Leaves it out, and returns the other configs as a list. |
    | `jax.to_feature_specs` | Gives None for it, which JAX's trees skip. |
    | `keras.to_keras_rs_configs` | Gives it the placement `"default_device"`. |

    With a replicated table, tf-keras's `TPUEmbedding` on SparseCores accepts only packed input.

    Args:
        features: Any nest of `FeatureSpec`. Batches must have the same structure.
        topology: The `Topology` of the slice. Its SparseCores must number 0 or a power of two.
        global_batch_size: The rows of one step, over all hosts. It must be a multiple of the
            number of SparseCores, or of cores where there are no SparseCores.
        limits: `{stack name: Limits}`. `pack` needs them; `profile` and `fit_limits` find them.
        stacking: None for one stack per table, `"auto"`, or `{stack name: [table names]}`. A
            table that is not listed is a stack by itself, with the table's name.
        on_overflow: `"error"`, `"drop"` or `"split"`. `"split"` needs `layout="contiguous"`.
        layout: The arrangement of a core's buffer. `"sliced"` gives each SparseCore an equal
            part, and is what jax-tpu-embedding reads by default. `"contiguous"` puts them end to
            end, and is what it reads with `enable_minibatching`. Buffers for TensorFlow are
            always contiguous, whatever this says.
        replicate_below: Tables with fewer rows than this are copied to every core. At least one
            table must stay on the SparseCores. It has no effect on a TPU without SparseCores.

    Raises:
        SpecError: An argument is wrong, two different tables have one name, or the tables of a
            stack are not compatible.
        ShapeError: `global_batch_size` cannot be divided evenly.
        CapacityError: The limits make a buffer of more than 2³¹ - 1 entries.

    Example:
        >>> from tpuinput import FeatureSpec, Plan, TableSpec, Topology
        >>> features = {
        ...     "user": FeatureSpec(TableSpec("users", 50_000, 16)),
        ...     "movie": FeatureSpec(TableSpec("movies", 9_000, 16)),
        ... }
        >>> plan = Plan(features, Topology.from_name("v5p-32"), global_batch_size=4096)
        >>> plan.per_host_batch_size, plan.per_core_batch_size, list(plan.stacks)
        (1024, 256, ['movies', 'users'])
        >>> list(Plan(features, plan.topology, global_batch_size=4096, stacking="auto").stacks)
        ['movies_users']
    """

    features: Any
    topology: Topology
    global_batch_size: int
    limits: Mapping[str, Limits]
    stacking: Stacking
    on_overflow: str
    layout: str
    replicate_below: int

    def __init__(
        self,
        features: Features,
        topology: Topology,
        *,
        global_batch_size: int,
        limits: Mapping[str, Limits] | None = None,
        stacking: Stacking = None,
        on_overflow: str = "error",
        layout: str = "sliced",
        replicate_below: int = 0,
    ) -> None:
        structure, specs = flatten_features(features)
        global_batch_size = whole_number("global_batch_size", global_batch_size)
        _check_topology(topology, global_batch_size)
        one_of("on_overflow", on_overflow, OVERFLOW_MODES)
        one_of("layout", layout, LAYOUTS)
        if on_overflow == "split" and layout != "contiguous":
            raise SpecError(
                'on_overflow="split" needs layout="contiguous": only that layout has minibatches.'
            )
        tables, state = FrozenMap(tables_of(structure.paths, specs)), vars(self)
        replicate_below = whole_number("replicate_below", replicate_below, minimum=0)
        least = replicate_below if topology.sparsecores_per_core else 0
        replicated = replicated_features(structure.paths, specs, least)
        stacked = {name: table for name, table in tables.items() if table.vocabulary_size >= least}
        state.update(
            replicate_below=replicate_below,
            topology=topology,
            global_batch_size=global_batch_size,
            on_overflow=on_overflow,
            layout=layout,
            _view=PlanView(structure, tuple(specs), tables, replicated, {}),
        )
        groups: Groups = {}
        if stacking == "auto":
            groups = automatic_groups(stacked, specs, topology, self.per_core_batch_size)
        elif stacking is not None:
            groups = explicit_groups(stacking, tables, topology)
            _check_none_replicated(groups, stacked, least)
            stacking = FrozenMap(groups)
        state.update(stacking=stacking, _stacks=FrozenMap(self._lay_out(stacked, groups)))
        checked = self._checked_limits({} if limits is None else limits)
        state.update(limits=FittedLimits(checked, coverage_of(limits)))

    @property
    def per_host_batch_size(self) -> int:
        """The rows that one host prepares in one step."""
        return self.global_batch_size // self.topology.num_hosts

    @property
    def per_core_batch_size(self) -> int:
        """The rows that one core takes in one step."""
        return self.global_batch_size // self.topology.num_cores

    @property
    def stacks(self) -> Mapping[str, Stack]:
        """Each `Stack` by name. A table that is not stacked is a stack with the table's name."""
        return self._stacks

    def _lay_out(self, stacked: Mapping[str, TableSpec], groups: Groups) -> dict[str, Stack]:
        stack_of = {table: stack for stack, tables in groups.items() for table in tables}
        members: dict[str, list[tuple[int, str, FeatureSpec]]] = {}
        for index, (path, spec) in enumerate(zip(self._view.paths, self._view.specs, strict=True)):
            if (table := spec.table.name) in stacked:
                members.setdefault(stack_of.get(table, table), []).append((index, path, spec))
        stacks = {}
        for name, features in members.items():
            tables = [stacked[table] for table in groups.get(name, [name])]
            stacks[name] = lay_out(name, tables, features, self.topology, self.per_core_batch_size)
        return stacks

    def _checked_limits(self, limits: Mapping[str, Limits]) -> dict[str, Limits]:
        if not isinstance(limits, Mapping):
            raise SpecError(
                f"limits must be {{stack name: Limits}}, not {reprlib.repr(limits)}. "
                f"The stacks are {quoted(self.stacks)}."
            )
        for name, value in limits.items():
            if name not in self.stacks:
                raise SpecError(
                    f'There are limits for "{name}", which is not a stack of this plan.'
                    f"{suggest(name, self.stacks)} The stacks are {quoted(self.stacks)}."
                )
            if not isinstance(value, Limits):
                raise SpecError(
                    f'The limits of stack "{name}" must be a Limits, not {reprlib.repr(value)}.'
                )
            if self.topology.sparsecores_per_core:
                buffer_size(name, value, self.topology, self.layout)
        return {name: limits[name] for name in self.stacks if name in limits}

    def _identity(self) -> tuple[Hashable, ...]:
        settings = (getattr(self, field.name) for field in fields(self) if field.name != "features")
        return (self._view.structure, self._view.specs, *settings)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plan) and self._identity() == Plan._identity(other)

    def __hash__(self) -> int:
        return hash(self._identity())

    # A pickle holds the arguments alone, so it opens whatever a later release derives from them.
    def __getstate__(self) -> dict[str, Any]:
        state = {field.name: getattr(self, field.name) for field in fields(self)}
        plain = {k: dict(v) if isinstance(v, FrozenMap) else v for k, v in state.items()}
        return plain | ({"limits": self.limits} if coverage_of(self.limits) else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        Plan.__init__(self, **state)


def _check_none_replicated(groups: Groups, stacked: Mapping[str, TableSpec], least: int) -> None:
    for stack, names in groups.items():
        if small := [name for name in names if name not in stacked]:
            raise SpecError(
                f'stack "{stack}" lists {quoted(small)}, but replicate_below={least} keeps tables '
                "that small off the SparseCores. Remove them from the stack, or lower "
                "replicate_below."
            )


def view_of(plan: Plan) -> PlanView:
    """Returns a plan's internal view. Raises `SpecError` if the user passed something else."""
    if not isinstance(plan, Plan):
        raise SpecError(
            f"plan must be a Plan, not {type(plan).__name__}. Make one with "
            "Plan(features, topology, global_batch_size=...), or a config's plan()."
        )
    return plan._view  # noqa: SLF001


def check_tpu_of(plan: Plan, tpu: str) -> None:
    """Refuses a plan that is for another slice. The name does not determine the hosts."""
    named = Topology.from_name(tpu)
    ours = plan.topology
    if (named.num_cores, named.sparsecores_per_core) != (ours.num_cores, ours.sparsecores_per_core):
        raise SpecError(
            f'The plan is for {ours}, but "{tpu}" is {named}. Make the plan with '
            f'Topology.from_name("{tpu}"), and fit its limits again.'
        )


def _check_topology(topology: Topology, global_batch_size: int) -> None:
    if not isinstance(topology, Topology):
        raise SpecError(
            f"topology must be a Topology, not {reprlib.repr(topology)}. "
            'For a TPU name, use Topology.from_name("v5p-8").'
        )
    sparsecores = num_sparsecores(topology)
    if sparsecores & (sparsecores - 1):
        below = 1 << sparsecores.bit_length() - 1
        raise SpecError(
            f"{topology} has {sparsecores} SparseCores, and the buffer format needs a power of "
            f"two, such as {below} or {2 * below}. Use another slice. To split batches without "
            "packing them, give Plan a Topology with sparsecores_per_core=0."
        )
    parts = f"{sparsecores} SparseCores" if sparsecores else f"{topology.num_cores} cores"
    check_divides("global_batch_size", global_batch_size, sparsecores or topology.num_cores, parts)
