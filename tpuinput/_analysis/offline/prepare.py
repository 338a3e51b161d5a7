"""`prepare`: parses once, and writes shuffled shards with a config and limits for them."""

import tempfile
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tpuinput._analysis.profile import STEPS
from tpuinput._config.columns import default_split
from tpuinput._config.limits_file import save_limits
from tpuinput._config.loading import as_config, load_config
from tpuinput._config.model import Config
from tpuinput._pack.fit import check_headroom
from tpuinput._spec.checks import one_of, whole_number
from tpuinput._spec.errors import BatchError
from tpuinput._storage import objects
from tpuinput._storage.documents import Files, PathLike
from tpuinput._storage.drafts import drafted_folder
from tpuinput._storage.places import Place

if TYPE_CHECKING:
    from pyarrow import fs

FORMATS = ("arrow", "parquet", "tfrecord")
CONFIG_FILE, DATA_FOLDER, LIMITS_FILE = "config.toml", "data", "limits.json"
_MAX_SHARDS = 99_999
_SAMPLE = 100_000


def prepare(
    config: Config | PathLike,
    files: Files,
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
    filesystem: "fs.FileSystem | None" = None,
) -> dict[str, Any]:
    """Parses and cleans every row, shuffles them all, and writes even shards of integer ids.

    `out` gets `data/`, a `config.toml` that reads it, copies of the vocabularies and side tables,
    and for a TPU with SparseCores `limits.json`. It appears whole or not at all.

    Args:
        config: A config from `load_config`, or its path or URI.
        files: A path, glob, folder, URI or table in memory, or a list of them.
        out: A folder that is new or empty, or such a URI.
        format: `"arrow"`, the fastest to read; `"parquet"`; or `"tfrecord"`, for a TensorFlow pod.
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
    from tpuinput._analysis.derived.sample import doubts_about
    from tpuinput._analysis.offline import prepared_config
    from tpuinput._analysis.offline.shards import Sharding, shards_needed
    from tpuinput._analysis.runners import pieces
    from tpuinput._analysis.runners.choice import beam_runner
    from tpuinput._analysis.runners.runner import LocalRunner
    from tpuinput._analysis.survey import check_steps, survey
    from tpuinput._order.corpus import Corpus
    from tpuinput._parse.joins.copies import used_cells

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
    side_tables = used_cells(raw or config)
    for doubt in doubts_about(corpus):
        warnings.warn(doubt, stacklevel=2)
    names = {join: name for join, (name, _) in side_tables.items()}
    text = prepared_config.text_of(corpus.config, top, format, names, has_split=has_split)

    target = Place.of(out)
    with drafted_folder(target, CONFIG_FILE) as draft, tempfile.TemporaryDirectory() as scratch:
        (config_path := Path(scratch, CONFIG_FILE)).write_text(text, "utf-8")
        prepared = load_config(config_path)
        work = cluster or LocalRunner(corpus.num_threads, draft.path if draft.is_local else None)
        rows = pieces.count_rows(corpus, work, draft)
        tasks = pieces.pieces_of(corpus)
        if shards is None:
            sample = next(tasks[0].blocks(config))
            shards = min(shards_needed(corpus.config, sample, rows), _MAX_SHARDS)
        folder, count = draft / DATA_FOLDER, min(shards, rows)
        with work.shared(corpus.config) as shared:
            count, bad = Sharding(shared, rows, count, seed, format, folder).write(work, tasks)

        with_origin = replace(prepared, prepared_from=raw or config)
        output = Corpus(with_origin, folder.full, None, num_threads)
        surveyed = partial(survey, steps=steps, headroom=headroom)
        found, fitted, packing = surveyed(output, prepared.plan(), sample=None, runner=cluster)
        if found["problems"]:  # The raw rows can say more.
            again = surveyed(corpus, plan, sample=_SAMPLE).results
            raise BatchError("\n".join(again["problems"] or found["problems"]))
        with objects.naming(target, " cannot be written"):
            if packing:
                save_limits(fitted, limits := Path(scratch, LIMITS_FILE))
                objects.put(draft / LIMITS_FILE, limits.read_bytes())
            for name, content in chain(
                side_tables.values(), prepared_config.vocabulary_files(config)
            ):
                objects.put(draft / name, content)
            objects.put(draft / CONFIG_FILE, text.encode())
    size = sum(file.size for file in output.files)
    return {
        "rows": rows - bad.count,
        **bad.results(),
        "shards": count,
        "format": format,
        "bytes": size,
        "limits": found["limits"],
    }
