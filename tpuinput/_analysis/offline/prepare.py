"""`prepare`: parses once, and writes shuffled shards with a config and limits for them."""

import os
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tpuinput._analysis.profile import STEPS
from tpuinput._config.limits_file import save_limits
from tpuinput._config.loading import as_config, load_config
from tpuinput._config.model import Config, default_split
from tpuinput._pack.fit import check_headroom
from tpuinput._spec.checks import one_of, whole_number
from tpuinput._spec.errors import BatchError
from tpuinput._storage.documents import PathLike

FORMATS = ("arrow", "parquet", "tfrecord")
_MAX_SHARDS = 99_999
_SAMPLE = 100_000


def prepare(
    config: Config | PathLike,
    files: Any,
    out: PathLike,
    *,
    format: str = "arrow",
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
    filesystem: Any = None,
) -> dict[str, Any]:
    """Parses and cleans every row, shuffles them all, and writes even shards of integer ids.

    `out` gets `data/`, a `config.toml` that reads it, copies of the vocabularies, and for a TPU
    with SparseCores `limits.json`. It appears whole or not at all.

    Args:
        config: A config from `load_config`, or its path.
        files: A path, glob, folder, URI or table in memory, or a list of them.
        out: A folder that is new or empty, or such a URI.
        format: `"arrow"`, the fastest to read; `"parquet"`; or `"tfrecord"`, for a TensorFlow pod.
        seed: Decides the order. Threads and workers have no say.
        shards: The files to write. By default each has about 64 MiB. One is held in memory whole.
        tpu: As for the config's `plan`.
        num_hosts: Likewise.
        global_batch_size: Likewise.
        steps: As for `profile`.
        headroom: Likewise.
        num_threads: The threads that work. By default one for each CPU, up to 64.
        runner: The name of an Apache Beam runner. None works in this process.
        beam_flags: The flags of its pipelines.
        filesystem: A `pyarrow.fs.FileSystem` that holds the files, in place of a URI.

    Returns:
        The figures, as `tpuinput prepare --json` prints them.
    """
    # Arrow comes with these, and `import tpuinput` must not load it.
    from tpuinput._analysis.offline import prepared_config
    from tpuinput._analysis.offline.draft import LAST_FILE, drafting
    from tpuinput._analysis.offline.shards import SHARD_BYTES, Sharding, table_of
    from tpuinput._analysis.runners import pieces
    from tpuinput._analysis.runners.choice import beam_runner
    from tpuinput._analysis.runners.runner import LocalRunner
    from tpuinput._analysis.survey import check_steps, survey
    from tpuinput._order.corpus import Corpus

    one_of("format", format, FORMATS)
    seed = whole_number("seed", seed, minimum=0, maximum=2**63 - 1)
    shards = None if shards is None else whole_number("shards", shards, maximum=_MAX_SHARDS)
    check_steps(steps)
    check_headroom(headroom)
    config = as_config(config)
    plan = config.plan(tpu, num_hosts=num_hosts, global_batch_size=global_batch_size)
    top = {"tpu": tpu or config.tpu, "num_hosts": plan.topology.num_hosts}
    top["global_batch_size"] = plan.global_batch_size
    # Each row's side of a holdout is stored, since the ids no longer tell its raw values.
    has_split, raw = bool(config.data.split_by), config.prepared_from
    split_by = raw.data.split_by if raw else config.data.split_by or default_split(config)
    config = replace(config, data=replace(config.data, split_by=split_by))
    corpus = Corpus(config, files, filesystem, num_threads)
    cluster = beam_runner(runner, beam_flags)
    text = prepared_config.text_of(corpus.config, top, format, has_split=has_split)

    with drafting(os.fspath(out)) as draft, tempfile.TemporaryDirectory() as scratch:
        (own := Path(scratch, LAST_FILE)).write_text(text, "utf-8")
        prepared = load_config(own)
        work = cluster or LocalRunner(corpus.num_threads, draft.path if draft.is_local else None)
        rows = pieces.count_rows(corpus, work)
        tasks = pieces.pieces_of(corpus)
        if shards is None:
            sample = table_of(corpus.config, next(tasks[0].blocks(config)))
            shards = min(-(-rows * sample.nbytes // (len(sample) * SHARD_BYTES)), _MAX_SHARDS)
        folder, count = f"{draft.path}/data", min(shards, rows)
        sharding = Sharding(
            work.shared(corpus.config), rows, count, seed, format, draft.system, folder
        )
        if (written := sum(work.shuffle(sharding.scatter, tasks, sharding.gather))) != rows:
            raise BatchError(f"Only {written} of {rows} rows were written. Run it again.")

        output = Corpus(
            replace(prepared, prepared_from=raw or config), folder, draft.system, num_threads
        )
        found, fitted, packing = survey(
            output, prepared.plan(), steps=steps, headroom=headroom, sample=None, runner=cluster
        )
        if found["problems"]:  # The raw rows can say more.
            again = survey(corpus, plan, steps=steps, headroom=headroom, sample=_SAMPLE).results
            raise BatchError("\n".join(again["problems"] or found["problems"]))
        if packing:
            save_limits(fitted, limits := Path(scratch, "limits.json"))
            draft.write(limits.name, limits.read_bytes())
        for name, vocabulary in prepared_config.copies_of(config).values():
            draft.write(name, vocabulary.lines())
        draft.write(LAST_FILE, text.encode())
    size = sum(file.size for file in output.files)
    return {
        "rows": rows,
        "shards": count,
        "format": format,
        "bytes": size,
        "limits": found["limits"],
    }
