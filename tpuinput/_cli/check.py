"""`tpuinput check`: whether a job is fit to launch."""

from absl import flags

from tpuinput._analysis.check import attempt, check_config
from tpuinput._analysis.words import count_of, size_of
from tpuinput._cli import output
from tpuinput._cli.target import define_memory_flags
from tpuinput._config.loading import load_config
from tpuinput._console import tell
from tpuinput._plan.plan import Plan
from tpuinput._spec.errors import SpecError

HELP = output.CommandHelp(
    about="""
Tells you whether a job is ready to launch, with no data, framework or TPU.

It checks that the batch divides over the TPU, that the tables fit the chips' memory, and that the
limits files were fitted for this job. Each failure comes with a fix.
""",
    notes="""
Memory is the padded float32 tables and the optimizer's state, spread evenly over the chips. It
leaves out the rest of the model and its activations.

A job for SparseCores passes with a warning if it has no limits, or if they hold only for file order
or were fitted on a sample. --json gives ok, and under checks each one's name, ok, message, warning.

Exit codes: 0 if no check fails, 1 for a failed check or bad input, 2 for a wrong command line.
""",
    example="""
tpuinput profile configs/movielens.toml ratings.csv --tpu=v5p-8 --out=limits.json
tpuinput check configs/movielens.toml --tpu=v5p-8 --limits=limits.json --optimizer=adagrad
""",
)


def define_flags(options: flags.FlagValues) -> None:
    define_memory_flags(options)
    what = (
        "Also compiles the lookup and the update with the TPU's compiler, and reports the memory "
        "that they need. It needs --limits and tpuinput[compile], and can take minutes."
    )
    flags.DEFINE_bool("compile", False, what, options)


def run(options: flags.FlagValues, path: str) -> int:
    config = load_config(path)
    tpu = options.tpu or config.tpu
    findings, plan = check_config(
        config,
        options.tpu,
        options.num_hosts,
        options.global_batch_size,
        options.limits,
        options.optimizer,
    )
    if options.compile and plan is not None and all(finding.ok for finding in findings):
        findings.append(attempt("compile", lambda: _check_compiles(plan, tpu, options.optimizer)))
    failed = [finding for finding in findings if not finding.ok]
    if options.json:
        output.show_json({"ok": not failed, "checks": [finding._asdict() for finding in findings]})
    else:
        for name, ok, message, warning in findings:
            output.show_text(message, f"{'warn' if warning else 'ok' if ok else 'FAIL':6}{name:9}")
        but = ", but it may overflow" * any(finding.warning for finding in findings)
        output.show_text("Not fit to launch." if failed else f"Fit to launch{but}.")
    for finding in failed:
        tell(f"error: {finding.message}")
    return 1 if failed else 0


def _check_compiles(plan: Plan, tpu: str | None, optimizer: str) -> str:
    if tpu is None:
        raise SpecError("The compile check needs a TPU's name. Pass --tpu.")
    if plan.topology.sparsecores_per_core and not plan.limits:
        raise SpecError(
            "The compile check needs limits. Fit them with `tpuinput profile CONFIG FILE --out "
            "limits.json`, and pass --limits limits.json."
        )
    try:
        from tpuinput.jax import compile_check
    except ImportError:
        raise SpecError('The compile check needs: pip install "tpuinput[compile]"') from None
    tell(f"Compiling {count_of(len(plan.stacks), 'stack')} for {tpu}; it can take minutes.")
    result = compile_check(plan, tpu, optimizer=optimizer)
    return (
        f"{result.compiler} compiled the lookup and the {optimizer} update in "
        f"{result.seconds:.0f} s. They need {size_of(result.hbm_bytes_per_core)} a core."
    )
