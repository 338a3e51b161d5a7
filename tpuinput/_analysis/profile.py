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
    """What `profile` found: a plan with limits, advice, and the figures behind them.

    `results` has these keys:

    - `rows`, `total_rows`: the rows that were read, and those that the files have. They differ only
      under `sample`.
    - `bad_rows`, `bad_row_errors`: how many rows were skipped, and the first five errors.
    - `files`, `packed_batches`: how many files there are, and how many batches were measured.
    - `global_batch_size`, `per_host_batch_size`, `steps`, `headroom`: what the limits are for.
    - `features`: for each feature's path, the figures in the table below.
    - `joins`: for each join, `unmatched_rows`, whose key is empty or not in the side table;
      `unmatched_share`; and `first_unmatched`, the file and line of the first such row.
    - `limits`: for each stack, the fields of its fitted `Limits`, headroom included.
    - `stacks`: for each stack, the same fields as the measured batches needed them. `file_order`
      and `shuffled` have them for the whole run, with no headroom. `entries` counts the packed ids,
      and `buffer_fill` is the share of the buffers that they fill. `skew` is the busiest
      SparseCore's load over the mean, so 1 is even.
    - `replicate`: None, or a recommended `replicate_below`. `below` is the value, `tables` those
      that it replicates, `skew` the skew that it removes, and `bytes_per_core` its cost, at most
      32 MiB. `max_lengths` and `to_unstack` are the other changes that the config then needs.
    - `held_out`: every fifth batch, tested against the largest needs of the others plus the
      headroom. It has `order`, `batches`, `overflowing_batches`, `overflow_rate`,
      `overflowing_batches_by_stack` and `worst_need_over_limit`. It shows how uneven the files are
      in file order, and is not a test of the fitted limits.
    - `advice`, `problems`: lists of sentences. `profile` raises an error if there is a problem.

    | Key of a feature | Meaning |
    |---|---|
    | `table` | The name of its table |
    | `ids`, `empty_rows`, `min_id`, `max_id` | Counts and the range of ids, after cleaning |
    | `min_length`, `mean_length`, `max_length` | The ids in a row, after cleaning |
    | `rows_by_length` | The number of rows in each range of lengths, such as `"2-3"` |
    | `invalid_ids` | Ids that cannot be read, or are outside the table and not wrapped |
    | `wrapped_ids` | Ids that `on_invalid = "mod"` wrapped into the table |
    | `truncated_ids` | Ids past the spec's `max_length` |
    | `unknown_share` | The share of values that are not in the vocabulary, if it has one |
    | `odd_words` | Counts of values that look like a null, or have spaces at an end |
    | `commonest_id`, `commonest_id_count` | The most frequent id, and a lower bound on its uses |

    Attributes:
        plan: The plan with fitted limits. A plan with no SparseCores needs none, and is unchanged.
        advice: Sentences on what to change, with their numbers. They cover an id so frequent that
            it sets a limit, an oversized table, ids lost to cleaning, unknown values, too few rows,
            a dense column too large to train on, small tables to replicate, joins with no match,
            times near 1970, and a value of a history's `where` that no sampled row has.
        results: The figures that `tpuinput profile --json` prints, with the keys above.

    Example:
        >>> import pyarrow as pa
        >>> import tpuinput
        >>> config = tpuinput.load_config("configs/movielens.toml")
        >>> log = pa.table({"userId": [1, 7], "movieId": [2, 5], "rating": [3.5, 1.0]})
        >>> found = tpuinput.profile(config, log, config.plan())
        >>> found.results["rows"], found.results["features"]["user"]["max_id"]
        (2, 7)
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

    For data like these files, the chance that any of `steps` steps overflows on any host is under
    1%: in file order, under any `shuffle_buffer_size`, and under `shuffle=True`. The needs in file
    order are counted, and those under a shuffle come from a Chernoff bound. It takes one pass, in
    memory that does not grow with the rows, unless a raw log has histories. On a TPU without
    SparseCores, it only reads and checks.

    The bound assumes that:

    - The run's rows are like the profiled ones. Only `headroom` covers a row longer than any seen,
      or an id that becomes more frequent.
    - The order is that of the files, or one of tpuinput's shuffles. Sorting or bucketing the rows
      afterwards is not covered, and nor is a batch that spans two files in another order.
    - Samples give the mean number of unique ids, so that limit is an estimate and not a strict
      bound.

    Under `on_bad_row = "skip"`, bad rows are left out of the features' figures, and count as empty
    rows for the limits. To count bad ids by feature, profile with `on_bad_row = "error"`.

    Args:
        config: A config from `load_config`, or its path or URI.
        files: A path, glob, folder, URI or table in memory, or a list of them.
        plan: A plan of the config's features, such as `config.plan()`.
        steps: The number of steps of the run. Limits grow only with its logarithm, so round it up.
        headroom: The fraction to add to each limit, as room for data that drifts. The 1% bound
            holds even with no headroom.
        sample: The number of rows to read, or None for all. They come from up to 64 places between
            the first row and the last, or 256 with histories. A sample cannot see a burst or a very
            long row in what it skips, so `check` warns of such limits.
        runner: The name of an Apache Beam runner, such as `"DataflowRunner"`. It needs the `beam`
            extra. With None, the work is done in this process. A runner's limits hold as well but
            can differ a little, since each worker cuts its own batches.
        beam_flags: Beam's own flags for the runner, such as `["--temp_location=gs://BUCKET/tmp"]`.
        filesystem: A `pyarrow.fs.FileSystem` that holds `files`, in place of a URI.

    Returns:
        A `Profile`, whose `plan` has the limits.

    Raises:
        BatchError: Some ids are bad, or a vocabulary knows none of its table's values. All rows are
            read first, and the message has each feature's count and first example.
        SpecError: The plan is for other features, or a `runner` is given a raw log with histories.

    Example:
        >>> import pyarrow as pa
        >>> import tpuinput
        >>> config = tpuinput.load_config("configs/movielens.toml")
        >>> log = pa.table({"userId": [1, 7], "movieId": [2, 5], "rating": [3.5, 1.0]})
        >>> plan = tpuinput.profile(config, log, config.plan(), steps=10_000).plan
        >>> sorted(plan.limits)
        ['movies', 'users']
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
