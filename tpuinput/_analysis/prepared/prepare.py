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
    """Parses and cleans every row, shuffles them all, and writes even shards of integer ids.

    `out` gets `data/`, a `config.toml` that reads it, copies of the vocabularies and side tables,
    and for a TPU with SparseCores `limits.json`. It appears whole or not at all. With histories, a
    shard has all the rows of some users, and each of their events is stored once beside it.

    Args:
        config: A config from `load_config`, or its path or URI.
        files: A path, glob, folder, URI or table in memory, or a list of them.
        out: A folder that is new or empty, or such a URI. With `period`, also one that has periods.
        format: `"arrow"`, the fastest to read; `"parquet"`; or `"tfrecord"`, for a TensorFlow pod.
        period: A length of time, such as `"1d"` or `"6h"`. The rows go in `data/period=N` by
            `data.time`, for `order_by="period"`. A later call adds the files that are new.
        seed: Decides the order. Threads and workers have no say.
        shards: The files to write. By default each has about 64 MiB. One is held in memory whole.
        tpu: The TPU to fit limits for, in place of the config's.
        num_hosts: That TPU's hosts, where its name allows several numbers.
        global_batch_size: The rows of one step over all hosts, in place of the config's.
        steps: The steps of the run that the limits must hold for.
        headroom: The fraction to add to each limit, as room for data that drifts.
        num_threads: The threads that work. By default one for each CPU, up to 64.
        runner: The name of an Apache Beam runner. None works in this process.
        beam_flags: The flags of its pipelines.
        filesystem: A `pyarrow.fs.FileSystem` that holds the files, in place of a URI.

    Returns:
        The figures, as `tpuinput prepare --json` prints them.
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
