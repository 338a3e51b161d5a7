"""`prepare`: parses once, and writes shuffled shards with a config and limits for them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tpuinput._analysis.prepared.names import MAX_SHARDS
from tpuinput._analysis.profile import STEPS
from tpuinput._config.loading import as_config
from tpuinput._config.model import Config
from tpuinput._pack.fit import check_headroom
from tpuinput._spec.checks import one_of, whole_number
from tpuinput._storage.documents import Files, PathLike
from tpuinput._storage.places import Place

if TYPE_CHECKING:
    from pyarrow import fs

FORMATS = ("arrow", "parquet", "tfrecord")


def prepare(
    config: Config | PathLike,
    files: Files,
    out: PathLike,
    *,
    format: str = "arrow",
    period: str | None = None,
    seed: int = 0,
    shards: int | None = None,
    tpu: str | None = None,
    num_hosts: int | None = None,
    global_batch_size: int | None = None,
    steps: int = STEPS,
    headroom: float = 0.1,
    num_threads: int | None = None,
    runner: str | None = None,
    beam_flags: Sequence[str] = (),
    filesystem: "fs.FileSystem | None" = None,
) -> dict[str, Any]:
    r"""Parses and shuffles the rows once, and writes shards of integer ids for training to read.

    | In `out` | Content |
    |---|---|
    | `data/` | Shards of clean ids, transformed dense values and each row's side of a holdout |
    | `config.toml` | A config that reads the shards. It also keeps the raw config, for serving. |
    | `limits.json` | Limits as `profile` fits them, if the TPU has SparseCores |
    | `vocabularies/`, `joins/` | Copies of the vocabularies, and of side tables' used columns |

    Set `split_by` before you prepare. Under `on_bad_row = "skip"`, bad rows are left out. Shards
    carry checksums, and the vocabularies' copies are checked against their digests. `config.toml`
    and `limits.json` have no checksum, so you may edit them. A warning names a join in which 10% of
    a sample has no match, a column of times that are all near 1970, and a value of a history's
    `where` that no sampled row has.

    **Disk and memory.** Rows are first scattered to one file for each shard, and each shard is then
    shuffled in memory. So the disk needs room for the rows twice, and each thread needs memory for
    about three shards. If `out` is in a bucket and there is no `runner`, the scattered rows go in
    the temporary folder, which `TMPDIR` moves. On S3 a shard must be under 5 GB.

    **The folder appears whole.** On a disk it is built in `_NAME.unfinished-*` beside `out`, and
    renamed last; after a kill, delete that draft. In a bucket `config.toml` arrives last, and the
    next run removes what a killed one left. Of two runs that make one folder, the later is refused.

    **Histories.** Each shard has all the rows of some users, and their events are stored once in
    `data/_events`. One user's rows must fit a shard, which may take 4 GiB while it is sorted. All
    histories must have one column of `by` in common. The limits are fitted on a sample of about 2
    billion ids. With no histories and no periods, shards differ by at most one row.

    **Periods.** With `period`, a later call with the same `out` adds the files that are new, and
    rewrites no shard. It replaces `config.toml` and `limits.json`, and fits the limits on all the
    periods, by a sample once they have over 2 billion ids. `additions.json` lists the input files,
    each with a checksum of all its bytes. One call may write 20,000 periods.

    - A file that was added before is skipped, and so is a copy under any name, and an empty file.
    - A file or table that has grown or was edited, or a file that was rewritten or compressed in
      place, is an error. A copy with both a new name and other bytes, such as a CSV file saved as
      `new.parquet`, counts as new rows.
    - Late rows go in the folder of their period. Their events enter the histories of the rows that
      are added from then on.
    - A changed config is an error. But a vocabulary or a table of integer ids may grow, and you may
      relax a rule that raised an error, such as `on_invalid`.
    - A row's own features keep the ids that they got when the row was added, so extend the
      vocabularies first. Histories get the ids of the latest vocabularies and side tables, as a
      request does. For that `data/_events` holds raw values, so keep the folder whole.
    - It is an error if a history's `by` or `where` reads a side table that has changed, or if
      `missing` gains a value while a history has a hashed feature.
    - A call locks the folder, and one that overlaps it is refused. After a kill, call it again. In
      a bucket, that call first waits up to a minute for the lock to run out.
    - To delete old periods, delete their `period=N` folders and keep `data/_events`.
    - With histories, a reader merges the events of each earlier call that they reach, so reading
      slows as calls pile up. For a large log, use the longest period that suits the model, and now
      and then prepare all the files again in one call.

    Args:
        config: A config from `load_config`, or its path or URI.
        files: A path, glob, folder, URI or table in memory, or a list of them.
        out: The path or URI of a folder that is new or empty. With `period`, it may also be a
            folder that an earlier call wrote with the same period and format.
        format: `"arrow"`, which needs no decoding; `"parquet"`, which is smaller; or `"tfrecord"`,
            which a TensorFlow pod needs and which cannot hold histories. In the first two, a
            feature with at most one id a row is a plain column, where -1 stands for none.
        period: A number of days, hours, minutes or seconds, such as `"1d"`, `"6h"`, `"30m"` or
            `"90s"`. Each row goes in `data/period=N` by its `data.time`, for `order_by="period"`.
            Period 0 starts with 1970, in UTC.
        seed: The seed of the shuffle. The order does not depend on threads or workers.
        shards: The number of files to write. By default each has about 64 MiB.
        tpu: The TPU to fit limits for, in place of the config's.
        num_hosts: That TPU's number of hosts, where its name allows several.
        global_batch_size: The rows of one step over all hosts, in place of the config's.
        steps: The number of training steps that the limits must hold for.
        headroom: The fraction to add to each limit, as room for data that drifts.
        num_threads: The threads that work. By default there is one for each CPU, up to 64.
        runner: The name of an Apache Beam runner, such as `"DataflowRunner"`. It needs the `beam`
            extra. With None, the work is done in this process.
        beam_flags: Beam's own flags for the runner, such as `["--temp_location=gs://BUCKET/tmp"]`.
        filesystem: A `pyarrow.fs.FileSystem` that holds `files`, in place of a URI.

    Returns:
        The figures that `tpuinput prepare --json` prints.

        - `rows`, `shards`, `bytes`, `format`: what this call wrote.
        - `bad_rows`, `bad_row_errors`: how many rows were skipped, and the first five errors.
        - `limits`: the fields of `Limits` for each stack.
        - `limits_sample`: the rows that the limits were fitted on, if those were a sample.
        - `short_histories`: the rows that `min_length` left out, if there are any.
        - `periods`, `new_files`: with `period`, the periods that got rows, and the files added.

    Raises:
        SpecError: `out` is not empty, cannot be written or is locked; or adding to it would repeat
            rows or change what its ids mean.
        BatchError: The input has no rows, or a bad row that may not be skipped; a vocabulary knows
            none of its table's values; or no row is an event of a history.

    Example:
        >>> from pathlib import Path
        >>> import tpuinput
        >>> _ = Path("ratings.csv").write_text("userId,movieId,rating\n1,2,3.5\n4,5,1.0\n")
        >>> tpuinput.prepare("configs/movielens.toml", "ratings.csv", "ready")["rows"]
        2
        >>> sorted(path.name for path in Path("ready").iterdir())
        ['config.toml', 'data', 'limits.json']
    """
    # Arrow comes with these, and `import tpuinput` must not load it.
    from tpuinput._analysis.prepared.periods import seconds_in
    from tpuinput._analysis.prepared.preparation import Preparation
    from tpuinput._analysis.runners.choice import beam_runner
    from tpuinput._analysis.survey import check_steps

    one_of("format", format, FORMATS)
    seed = whole_number("seed", seed, minimum=0, maximum=2**63 - 1)
    shards = None if shards is None else whole_number("shards", shards, maximum=MAX_SHARDS)
    seconds = 0 if period is None else seconds_in(period)
    check_steps(steps)
    check_headroom(headroom)
    config = as_config(config)
    plan = config.plan(tpu, num_hosts=num_hosts, global_batch_size=global_batch_size)
    work = Preparation(
        Place.of(out),
        plan,
        tpu or config.tpu,
        format,
        seed,
        shards,
        seconds,
        steps,
        headroom,
        beam_runner(runner, beam_flags),
    )
    return work.run(config, files, filesystem, num_threads)
