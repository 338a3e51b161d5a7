"""Asks the real TPU compiler about a plan, and finds what would pass when it says no."""

import contextlib
import dataclasses
import pickle
import re
import reprlib
import time
from collections.abc import Callable, Mapping
from numbers import Real

from tpuinput._pack.pack import check_packable
from tpuinput._plan.limits import Limits, full_buffer_size
from tpuinput._plan.plan import Plan, check_tpu_of
from tpuinput._plan.stack import members_of
from tpuinput._spec.checks import one_of, quoted
from tpuinput._spec.errors import CapacityError, Error, SpecError
from tpuinput.jax._compile.process import OPTIMIZERS, Compiler, Step, compiler_version

_MAX_TIMEOUT = 7 * 24 * 3600  # Seconds. Far more would overflow the system's poll call.
_OUT_OF_ROOM = re.compile("No viable logical replica count|RESOURCE_EXHAUSTED|of HBM per tensor")


@dataclasses.dataclass(frozen=True)
class CompileResult:
    """What `compile_check` compiled.

    Attributes:
        tpu: The slice's name.
        stacks: The names of the stacks in the program.
        optimizer: The update's optimizer.
        compiler: The compiler's name and version.
        seconds: How long the check took.
        hbm_bytes_per_core: The memory that the program needs on one core, by the compiler's count:
            tables, optimizer slots, buffers, activations and scratch space.
    """

    tpu: str
    stacks: tuple[str, ...]
    optimizer: str
    compiler: str
    seconds: float
    hbm_bytes_per_core: int


def compile_check(
    plan: Plan,
    tpu: str,
    *,
    optimizer: str = "sgd",
    timeout: float = 3600.0,
    step: Step | None = None,
) -> CompileResult:
    """Compiles the plan's lookup and gradient update for a TPU, with no TPU and no network.

    The TPU compiler refuses limits that a SparseCore's memory cannot hold, and tables that a chip
    cannot hold. This function finds that out before you rent a v5p, v6e or TPU7x slice. It compiles
    all stacks as one program, which can take minutes, and longer with more stacks.

    The compiler is libtpu, which the `compile` extra installs on x86-64 Linux. Use Python 3.12 or
    later: Python 3.11 gets libtpu 0.0.42, which can take minutes on a single stack. The compiler
    runs in a child process, so its aborts become errors, and it is told not to query a cloud
    metadata server. `LIBTPU_INIT_ARGS` reaches it, so set that variable as you would at launch.

    The program is jax-tpu-embedding's. Unless you pass `step`, your dense model is not in it, so
    leave memory for that. TensorFlow's SparseCore ops and other versions of libtpu may have other
    bounds. The one-chip slices, v6e-1 and tpu7x-2, have not been tried with the real compiler.

    Args:
        plan: A plan with limits.
        tpu: The name of the slice that the plan is for, such as `"v5p-128"`.
        optimizer: The update's optimizer: `"sgd"`, `"adagrad"`, `"adagrad_momentum"`, `"adam"` or
            `"ftrl"`.
        timeout: The seconds allowed for the whole check. If they run out during the search for the
            largest limit, the error gives the largest one found so far.
        step: A function that builds your whole training step, to compile that too. It gets a `Mesh`
            of the slice's devices with the one axis `"cores"`, and returns
            `jax.jit(...).lower(...)` for shapes alone. The child process must be able to import it,
            so define it in a module. The result then gives the memory of this step.

    Returns:
        What was compiled, how long it took, and the memory that it needs on each core.

    Raises:
        CapacityError: A stack's limits are too large, and the message gives the largest limit that
            compiles. Or a stack is too large for any limits, or the stacks or `step` need more
            memory than a chip has.
        SpecError: The plan has no limits or is for another slice. Or `step` reorders the mesh's
            devices, leaves an axis out of a `shard_map`, or splits a table over the wrong axes.
        Error: libtpu is missing, the time ran out, or the compiler failed for another reason.

    Example:
        >>> import tpuinput.jax
        >>> features = {"item": tpuinput.FeatureSpec(tpuinput.TableSpec("items", 1000, 16))}
        >>> topology = tpuinput.Topology.from_name("v5p-8")
        >>> plan = tpuinput.Plan(features, topology, global_batch_size=64)
        >>> tpuinput.jax.compile_check(plan, "v5p-8")
        Traceback (most recent call last):
        tpuinput.SpecError: The plan has no limits for "items"...
        >>> plan = tpuinput.fit_limits(plan, [{"item": list(range(64))}])
        >>> tpuinput.jax.compile_check(plan, "v5p-8", optimizer="adagrad").stacks  # doctest: +SKIP
        ('items',)
    """
    check_packable(plan)
    check_tpu_of(plan, tpu)
    one_of("optimizer", optimizer, list(OPTIMIZERS))
    if not isinstance(timeout, Real) or not 0 < float(timeout) <= _MAX_TIMEOUT:
        raise SpecError(
            f"timeout must be above 0 and at most {_MAX_TIMEOUT} seconds, "
            f"not {reprlib.repr(timeout)}."
        )
    if step is not None:
        _check_step(step)
    tpu, version, start = tpu.strip().lower(), compiler_version(), time.monotonic()
    with contextlib.closing(Compiler(tpu, optimizer, float(timeout))) as compiler:
        try:
            verdict = compiler.compile(_part(plan, plan.limits))
            if step and not verdict.refusal and (verdict := compiler.compile(step)).refusal:
                kind = CapacityError if _OUT_OF_ROOM.search(verdict.refusal) else Error
                raise kind(
                    f"The step does not compile for {tpu}, although its lookups and updates do "
                    f"alone. The compiler said: {_summary(verdict.refusal)}"
                )
        except TimeoutError:
            raise Error(
                f"The TPU compiler did not finish in {timeout:g} seconds. Allow a longer timeout. "
                "The time grows with the number of stacks, so stacking tables also helps."
            ) from None
        if verdict.refusal:
            raise _Diagnosis(plan, tpu, compiler, verdict.refusal).error()
    seconds = time.monotonic() - start
    return CompileResult(tpu, tuple(plan.stacks), optimizer, version, seconds, verdict.hbm_bytes)


def _check_step(step: Step) -> None:
    advice = "step must be a function that another process can import, or a partial of one"
    try:
        pickle.dumps(step)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise SpecError(f"{advice}. {error}") from None
    if not callable(step) or getattr(step, "func", step).__module__ == "__main__":
        raise SpecError(f"{advice}, not {reprlib.repr(step)}.")


def _part(plan: Plan, limits: Mapping[str, Limits]) -> Plan:
    """Returns a plan of the stacks in `limits`, free of nest types that a child cannot import."""
    stacks = [plan.stacks[name] for name in limits]
    return dataclasses.replace(
        plan,
        features=[member.spec for stack in stacks for member in members_of(stack)],
        stacking={stack.name: [table.name for table in stack.tables] for stack in stacks},
        limits=limits,
    )


class _Diagnosis:
    """Narrows a refusal down to a stack, and then to a limit."""

    def __init__(self, plan: Plan, tpu: str, compiler: Compiler, refusal: str) -> None:
        self._plan, self._tpu, self._compiler, self._refusal = plan, tpu, compiler, refusal
        self._refused: list[str] = []
        self._passed: Limits | None = None  # The largest limits known to compile.

    def error(self) -> Error:
        try:
            self._find_stacks()
            if self._refused:
                self._find_limits(self._refused[0])
        except TimeoutError:
            return self._worded(finished=False)
        return self._worded(finished=True)

    def _refusal_of(self, name: str, limits: Limits) -> str | None:
        return self._compiler.compile(_part(self._plan, {name: limits})).refusal

    def _find_stacks(self) -> None:
        limits = self._plan.limits
        if len(limits) == 1:
            self._refused = list(limits)
            return
        # A refusal is quick and a success is slow, so the likeliest stacks go first.
        for name in sorted(limits, key=lambda name: -_distinct_ids(limits[name])):
            refusal = self._refusal_of(name, limits[name])
            if refusal:
                self._refusal = self._refusal if self._refused else refusal
                self._refused.append(name)
            elif self._refused:
                return

    def _find_limits(self, name: str) -> None:
        given = self._plan.limits[name]

        def fewer_unique(most: int) -> Limits:
            return dataclasses.replace(given, max_unique_ids_per_partition=most)

        def fewer_of_both(most: int) -> Limits:
            full = full_buffer_size(most, self._plan.topology, self._plan.layout)
            size = given.buffer_size_per_core and min(given.buffer_size_per_core, full)
            return Limits(most, min(most, given.max_unique_ids_per_partition), size)

        # The unique ids must fit a SparseCore's own memory, which is far the tighter bound.
        if not self._bisect(name, fewer_unique, _distinct_ids(given)):
            self._bisect(name, fewer_of_both, given.max_ids_per_partition + 1)

    def _bisect(self, name: str, limits_at: Callable[[int], Limits], refused: int) -> bool:
        """Keeps the largest limits below `refused` that compile, and tells if there are any."""
        passed, trial = 0, 1
        while refused - passed > 1:
            if self._refusal_of(name, limits_at(trial)):
                refused = trial
            else:
                passed, self._passed = trial, limits_at(trial)
            trial = (passed + refused) // 2
        return passed > 0

    def _worded(self, finished: bool) -> Error:
        said = f"The compiler said: {_summary(self._refusal)}"
        if self._passed is not None:
            return CapacityError(f"{self._limits_advice(self._passed, finished)} {said}")
        what = f'stack "{self._refused[0]}"' if self._refused else "The plan"
        kind = CapacityError if _OUT_OF_ROOM.search(self._refusal) else Error
        if not finished:
            why = ", and the time ran out in the search for the cause. Allow a longer timeout."
        elif kind is Error:
            why = "."
        elif self._refused:
            stack = self._plan.stacks[self._refused[0]]
            why = (
                f" with any limits: it has {stack.padded_vocabulary_size} rows of dim "
                f"{stack.padded_dim}. Use a larger slice, smaller tables, or smaller stacks."
            )
        else:
            why = (
                ", although each stack does alone. Use a larger slice, smaller tables, smaller "
                "limits, or an optimizer with fewer slots."
            )
        return kind(f"{what} does not compile for {self._tpu}{why} {said}")

    def _limits_advice(self, passed: Limits, finished: bool) -> str:
        name, *others = self._refused
        given, largest = vars(self._plan.limits[name]), vars(passed)
        keys = [key for key in given if given[key] != largest[key]]
        before, after = (
            " and ".join(f"{key}={values[key]}" for key in keys) for values in (given, largest)
        )
        found = "that compiles" if finished else "found to compile before the time ran out"
        way_out = (
            'Set that; on_overflow="split" then makes more minibatches and loses no id.'
            if self._plan.on_overflow == "split"
            else 'Set that with on_overflow="split" and layout="contiguous", which makes '
            "minibatches and loses no id; or use a smaller batch."
        )
        also = f" Also refused: {quoted(others)}." if others else ""
        return (
            f'stack "{name}" does not compile for {self._tpu} with {before}. '
            f"The largest limit {found} is {after}. {way_out}{also}"
        )


def _distinct_ids(limits: Limits) -> int:
    return min(limits.max_ids_per_partition, limits.max_unique_ids_per_partition)


def _summary(refusal: str) -> str:
    """Cuts a message short before the program text and the lists of allocations that follow."""
    words = " ".join(re.split(r"\n\s*\n| (?:in|for) %| \(last tried", refusal)[0].split())
    return words if len(words) <= 400 else f"{words[:400]}..."
