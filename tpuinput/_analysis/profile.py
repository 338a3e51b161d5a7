"""`profile`: what a job's data needs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tpuinput._config.loading import as_config
from tpuinput._config.model import Config, check_plan_of
from tpuinput._plan.plan import Plan
from tpuinput._spec.errors import BatchError
from tpuinput._storage.documents import Files, PathLike

if TYPE_CHECKING:
    from pyarrow import fs

STEPS = 1_000_000


@dataclass(frozen=True)
class Profile:
    """What `profile` found.

    Attributes:
        plan: The plan with fitted limits. One with no SparseCores needs none, and is unchanged.
        advice: Sentences on what to change, with their numbers.
        results: The figures, as `tpuinput profile --json` prints them.
    """

    plan: Plan
    advice: tuple[str, ...]
    results: dict[str, Any]


def profile(
    config: Config | PathLike,
    files: Files,
    plan: Plan,
    *,
    steps: int = STEPS,
    headroom: float = 0.1,
    sample: int | None = None,
    runner: str | None = None,
    beam_flags: Sequence[str] = (),
    filesystem: "fs.FileSystem | None" = None,
) -> Profile:
    """Reads, checks and measures every row of the files, and fits limits for a whole run.

    For data like these files, the chance that any step on any host overflows is under 1%: in file
    order, under any `shuffle_buffer_size`, and under `shuffle=True`.

    Args:
        config: A config from `load_config`, or its path.
        files: A path, glob, folder, URI or table in memory, or a list of them.
        plan: A plan of the config's features, such as `config.plan()`.
        steps: The steps of the run.
        headroom: The fraction to add to each limit, as room for data that drifts.
        sample: The rows to read, in runs from all over the files. None reads them all.
        runner: The name of an Apache Beam runner. None reads in this process.
        beam_flags: The flags of its pipelines.
        filesystem: A `pyarrow.fs.FileSystem` that holds the files, in place of a URI.

    Returns:
        A record with `plan`, which has the limits, `advice` and `results`.

    Raises:
        BatchError: Some ids are bad, or a vocabulary knows none of its table's values. The message
            has each feature's count and first example.
    """
    # Arrow comes with these, and `import tpuinput` must not load it.
    from tpuinput._analysis.runners.choice import beam_runner
    from tpuinput._analysis.survey import survey
    from tpuinput._order.corpus import Corpus

    config = as_config(config)
    check_plan_of(config, plan)
    results, plan, _ = survey(
        Corpus(config, files, filesystem),
        plan,
        steps=steps,
        headroom=headroom,
        sample=sample,
        runner=beam_runner(runner, beam_flags),
    )
    if results["problems"]:
        raise BatchError("\n".join(results["problems"]))
    return Profile(plan, tuple(results["advice"]), results)
